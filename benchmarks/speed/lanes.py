"""The cost of a CartPole step from 1 to 256 lanes: python -m benchmarks.speed.lanes."""

import time

import gymnasium
import numpy as np
import torch

from benchmarks.speed.with_rlcore import balancing
from benchmarks.speed.work import peak_memory
from rlcore import StopAfterNSteps, run
from rlcore.algorithms import PPO
from rlcore.envs import as_env, make_vec

LANES, STEPS, REPEATS = (1, 4, 16, 64, 256), 8_192, 5


def native(n):
    return as_env(gymnasium.make_vec("CartPole-v1", n, "vector_entry_point"))


def ppo(env, seed):
    return PPO(env, seed, n_steps=2_048 // env.n, batch_size=256, n_epochs=4)


def main():
    torch.set_num_threads(1)
    rows = {
        "DQN acts and stores, `make_vec`": (balancing, lambda n: make_vec("CartPole-v1", n)),
        "The same, on Gymnasium's native vector env": (balancing, native),
        "PPO learns, `make_vec`": (ppo, lambda n: make_vec("CartPole-v1", n)),
        "The same, on the native one": (ppo, native),
    }
    times = {(name, n): [] for name in rows for n in LANES}
    for seed in range(REPEATS):
        for (name, n), record in times.items():
            env = rows[name][1](n)
            agent, start = rows[name][0](env, seed), time.perf_counter()
            run(agent, env, StopAfterNSteps(STEPS), seed=seed)
            record.append((time.perf_counter() - start) / STEPS * 1e6)
    print(f"| Lanes | {' | '.join(map(str, LANES))} |\n" + "|---" * (1 + len(LANES)) + "|")
    for name in rows:
        print(f"| {name} | {' | '.join(f'{np.median(times[name, n]):.1f}' for n in LANES)} |")
    print(f"\nMicroseconds a step, the median of {REPEATS}. Peak memory: {peak_memory():.0f} MB.")


if __name__ == "__main__":
    main()
