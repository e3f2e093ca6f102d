"""Whether `rlcore tune dqn --env Acrobot-v1` beats the defaults: python -m benchmarks.tuning.

The target is a higher mean score on three new seeds, from a search of 30 trials that takes at most
half the steps of 30 whole runs. Run again with the same folder, it goes on where it stopped.
"""

import argparse
import json
import os
import statistics
from pathlib import Path

from rlcore.experiments import load_runs
from rlcore.experiments.cli import main

TRIALS, NEW_SEEDS = 30, (101, 102, 103)


def rlcore(*words):
    assert main(list(map(str, words))) == 0


def scores(out, *flags):
    """Train on the new seeds, and score each final agent on 100 unseen episodes."""
    for seed in NEW_SEEDS:
        rlcore(
            "run", "dqn", *flags, "--seed", seed, "--test-episodes", 100, "--out", out / str(seed)
        )
    return load_runs(out)["final_score"]


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--steps", type=int, default=100_000, help="the steps of a whole run")
    parser.add_argument("--out", type=Path, default=Path("runs/tuning-benchmark"))
    args = parser.parse_args()
    task = ["--env", "Acrobot-v1", "--steps", args.steps, "--eval-every", args.steps // 10]
    task += ["--eval-episodes", 5]
    search = args.out / "search"
    rlcore("tune", "dqn", *task, "--trials", TRIALS, "--jobs", 1, "--out", search)
    found = {
        "tuned": scores(args.out / "tuned", "--config", search / "best.toml"),
        "defaults": scores(args.out / "defaults", *task),
    }
    means = {f"mean {name}": statistics.fmean(each) for name, each in found.items()}
    share = sum(load_runs(search)["steps_done"]) / (TRIALS * args.steps)
    print(json.dumps({**found, **means, "share of steps": share, "cpu_s": sum(os.times()[:4])}))
