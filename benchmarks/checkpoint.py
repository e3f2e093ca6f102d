"""The cost of a checkpoint with a million transitions: python -m benchmarks.checkpoint."""

import resource
import tempfile
import time
from pathlib import Path

import numpy as np

from rlcore import StopAfterNSteps, run
from rlcore.algorithms import DQN
from rlcore.envs import make
from rlcore.hooks import Checkpoint
from rlcore.policies import Batch


def peak_mb():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024  # Linux counts in KB.


def main():
    env, rng, rows = make("LunarLander-v3"), np.random.default_rng(0), 10_000
    agent = DQN(env, buffer_size=1_000_000)
    run(agent, env, StopAfterNSteps(10), seed=0)
    for _ in range(100):
        states, no = rng.random((2, rows, 8), np.float32), np.zeros(rows, bool)
        actions, rewards = rng.integers(4, size=rows), rng.random(rows)
        agent.trajectory.buffer.add(Batch(states[0], actions, rewards, states[1], no, no))
    with tempfile.TemporaryDirectory() as folder:
        before, start = peak_mb(), time.perf_counter()
        run(agent, env, StopAfterNSteps(1), Checkpoint(folder), seed=0)  # Saves at start and end.
        seconds = (time.perf_counter() - start) / 2
        size = max(file.stat().st_size for file in Path(folder).iterdir()) / 1e6
    print(f"{size:.0f} MB, {seconds:.2f} s a save, {peak_mb() - before:.0f} MB more peak memory")


if __name__ == "__main__":
    main()
