"""Kill a run at 100 random moments, and resume it each time: python -m benchmarks.kills [N]."""

import csv
import multiprocessing
import random
import sys
import tempfile
import time
from pathlib import Path

import torch

from rlcore import StopAfterNSteps, run
from rlcore.algorithms import DQN
from rlcore.envs import make_vec
from rlcore.hooks import Checkpoint, CSVLog, Evaluate


def script(folder):
    env = make_vec("CartPole-v1", 2)
    agent = DQN(env, hidden=(16,), batch_size=16, learning_starts=50, prioritized=True, n_steps=3)
    hooks = [
        Checkpoint(folder / "checkpoints", every=50),
        CSVLog(folder / "metrics.csv", every=20),
        Evaluate(every=150, episodes=1, keep_best=folder / "best"),
    ]
    run(agent, env, StopAfterNSteps(600), hooks, seed=0)
    agent.save(folder / "final")


def start(folder, kill_after=None):
    """Run the script in a process, forked to spare it the imports. Return whether it finished."""
    process = multiprocessing.get_context("fork").Process(target=script, args=(folder,))
    process.start()
    process.join(kill_after)
    process.kill()
    process.join()
    return process.exitcode == 0


def result(folder):
    with open(folder / "metrics.csv", newline="") as file:
        log = [(row["step"], row["name"], row["value"]) for row in csv.DictReader(file)]
    return log, (folder / "final").read_bytes(), (folder / "best").read_bytes()


def main(kills=100):
    torch.set_num_threads(1)
    rng, outcomes, in_a_save = random.Random(0), [], 0
    with tempfile.TemporaryDirectory() as root:
        began = time.monotonic()
        start(Path(root, "whole"))
        seconds, expected = time.monotonic() - began, result(Path(root, "whole"))
        while len(outcomes) < kills:
            folder = Path(tempfile.mkdtemp(dir=root))
            if not start(folder, rng.uniform(0, seconds)):  # A kill after the end does not count.
                in_a_save += any(folder.rglob(".partial-*"))
                outcomes.append(start(folder) and result(folder) == expected)
    print(f"{sum(outcomes)} of {kills} identical; {in_a_save} were killed while writing a file")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
