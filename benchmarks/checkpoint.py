"""The cost of a checkpoint with a million transitions: python -m benchmarks.checkpoint."""

import tempfile
import time
from pathlib import Path

import numpy as np

from benchmarks.speed.work import peak_memory
from rlcore import StopAfterNSteps, run
from rlcore.algorithms import SAC
from rlcore.envs import make
from rlcore.hooks import Checkpoint
from rlcore.policies import Batch


def built():
    env = make("HalfCheetah-v5")
    agent = SAC(env, learning_starts=2_000_000)
    run(agent, env, StopAfterNSteps(10), seed=0)  # So that the timings hold no start-up costs.
    return agent, env


def timed(agent, env, folder):
    start = time.perf_counter()
    run(agent, env, StopAfterNSteps(1), Checkpoint(folder), seed=0)
    return time.perf_counter() - start


def main():
    (agent, env), rng, rows = built(), np.random.default_rng(0), 10_000
    for _ in range(100):
        states, no = rng.random((2, rows, 17), np.float32), np.zeros(rows, bool)
        actions, rewards = rng.random((rows, 6), np.float32), rng.random(rows)
        agent.trajectory.buffer.add(Batch(states[0], actions, rewards, states[1], no, no))
    with tempfile.TemporaryDirectory() as folder:
        before = peak_memory()
        save = timed(agent, env, folder) / 2  # It saves at the start and at the end.
        growth = peak_memory() - before
        size = max(file.stat().st_size for file in Path(folder).iterdir()) / 1e6
        agent, env = built()
        resume = timed(agent, env, folder)
    assert len(agent.trajectory.buffer) == 1_000_000
    print(f"{size:.0f} MB; a save takes {save:.2f} s and {growth:.0f} MB more at the peak")
    print(f"A resume takes {resume:.2f} s")


if __name__ == "__main__":
    main()
