"""Steps a second on a GPU: python -m benchmarks.speed.gpu [JOB ...] [--device cpu].

With `--device cpu` the jobs are small, and only show that the command works.
"""

import argparse
import time

import numpy as np
import torch

from rlcore import StopAfterNSeconds, StopAfterNSteps, run
from rlcore.algorithms import PPO, SAC, Linear
from rlcore.envs import make, make_atari, make_vec
from rlcore.hooks import DoEveryNSteps, TotalRewardPerEpisode


def cartpoles(device, compile):
    lanes = 64 if device == "cpu" else 4096
    env, rows = make_vec("CartPole-v1", lanes, arrays=True, device=device), 32 * lanes
    shape = {"n_steps": 32, "batch_size": rows // 4, "n_epochs": 4, "learning_rate": 2e-3}
    return PPO(env, device=device, compile=compile, **shape), env, 5 * rows, 45 * rows


def pendulum(device, compile):
    agent = SAC(env := make("Pendulum-v1"), learning_rate=1e-3, device=device, compile=compile)
    return agent, env, 200, 400 if device == "cpu" else 8_000


def pong(device, compile):
    lanes, n_steps, rollouts = (2, 16, 6) if device == "cpu" else (32, 128, 1_000)
    env, rows = make_atari("ALE/Pong-v5", lanes), lanes * n_steps
    agent = PPO(
        env,
        n_steps=n_steps,
        batch_size=rows // 4,
        n_epochs=4,
        learning_rate=Linear(7e-4, 0, rollouts * rows),
        clip_range=0.1,
        ent_coef=0.01,
        share_features=True,
        hidden=(),
        device=device,
        compile=compile,
    )
    return agent, env, 2 * rows, rollouts * rows


JOBS = {
    "cartpoles": ("PPO on CartPoles on the device", cartpoles, (False, True)),
    "pendulum": ("SAC on Gymnasium's Pendulum", pendulum, (False, True)),
    "pong": ("PPO on Pong", pong, (False,)),
}


def measure(job, device, compile, seconds):
    """The steps a second after the first few, the seconds that those took, and the last returns."""
    agent, env, first, steps = job(device, compile)
    returns, marks = TotalRewardPerEpisode(), []

    def mark(step, agent, env):
        if device != "cpu":
            torch.cuda.synchronize()
        marks.append(time.perf_counter())

    began, stop = time.perf_counter(), StopAfterNSteps(steps) | StopAfterNSeconds(seconds)
    run(agent, env, stop, [returns, DoEveryNSteps(first, mark)], seed=0)
    env.close()
    if len(marks) < 2:
        raise SystemExit("The job had hardly started. Give it more --seconds.")
    speed = first * (len(marks) - 1) / (marks[-1] - marks[0])
    latest = returns.rewards[-max(getattr(env, "n", 0), 5) :]
    return speed, marks[0] - began, first * len(marks), np.mean(latest) if len(latest) else np.nan


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.speed.gpu")
    parser.add_argument("jobs", nargs="*", metavar="JOB", help=f"any of {', '.join(JOBS)}")
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--seconds", type=float, default=480, help="the most that a job may take")
    parser.add_argument("--no-compile", action="store_true", help="leave out compile=True")
    args = parser.parse_args()
    if unknown := set(args.jobs) - set(JOBS):
        parser.error(f"no such job: {', '.join(unknown)}")
    torch.set_num_threads(1)
    print(
        "| Job | Compiled | Steps a second | Start, s | Steps | Last returns |\n" + "|---" * 6 + "|"
    )
    for title, job, choices in map(JOBS.get, args.jobs or JOBS):
        for compile in choices[: 1 if args.no_compile else None]:
            speed, start, steps, score = measure(job, args.device, compile, args.seconds)
            cells = f"{speed:,.0f} | {start:.1f} | {steps:,} | {score:.1f}"
            print(f"| {title} | {'Yes' if compile else 'No'} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
