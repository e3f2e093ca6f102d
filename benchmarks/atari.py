"""`make_atari` beside ale-py's own vector env: python -m benchmarks.atari [LANES]."""

import sys
import time

import numpy as np
import psutil
from ale_py import AtariVectorEnv

from rlcore import RandomPolicy, StopAfterNSteps, run
from rlcore.envs import make_atari

STEPS, TURNS = 2_000, 5


def cpu_seconds():
    """Of this process's threads and of its workers."""
    workers = psutil.Process().children(recursive=True)
    return time.process_time() + sum(sum(worker.cpu_times()[:2]) for worker in workers)


def with_ale(lanes):
    env, rng = (
        AtariVectorEnv("pong", lanes, repeat_action_probability=0.25),
        np.random.default_rng(0),
    )
    env.reset(seed=0)

    def play():
        for _ in range(STEPS // lanes):
            env.step(rng.integers(6, size=lanes))

    return play


def with_rlcore(lanes, processes):
    env = make_atari("ALE/Pong-v5", lanes, processes=processes)
    marks = []

    def play():
        # The resets at a run's start are left out, as ale-py's are.
        def stop(agent, env):
            marks or marks.append(cpu_seconds())
            return False

        stop.batched = True
        marks.clear()
        run(RandomPolicy(), env, StopAfterNSteps((STEPS // lanes + 1) * lanes) | stop)
        return marks[0]

    return play


def main(lanes):
    players = {
        "ale-py's vector env": with_ale(lanes),
        "`make_atari`": with_rlcore(lanes, None),
        "`make_atari(processes=False)`": with_rlcore(lanes, False),
    }
    speeds = {name: [] for name in players}
    for _ in range(TURNS):
        for name, play in players.items():
            before = cpu_seconds()
            start = play() or before
            speeds[name].append(STEPS // lanes * lanes / (cpu_seconds() - start))
    print("| Env | Steps a CPU second | Against ale-py |\n|---|--:|--:|")
    best = {name: np.median(each) for name, each in speeds.items()}
    for name, speed in best.items():
        print(f"| {name} | {speed:,.0f} | {speed / next(iter(best.values())):.2f}× |")
    print(f"\nRandom actions on {lanes} lanes of Pong, in the median of {TURNS} turns.")


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 32)
