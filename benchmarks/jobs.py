"""What the learning benchmarks share: training a recipe, and running a job for each seed."""

import argparse
import json
import time

import torch

from rlcore.experiments.runs.recipe import Recipe

FIRST_SEED = 20
"""The reported seeds count up from here. Choose settings on seeds from 100 up."""
UNSEEN = 1_000_000
"""Added to a training seed, it seeds episodes that neither training nor its evaluations played."""


def experiment_of(name, seed, **settings):
    """A built-in recipe's experiment, as `rlcore run` builds it."""
    return Recipe(name).experiment(settings, seed)


def main(jobs):
    """Run the chosen jobs, each a function of the seed, and print a line of JSON for each run."""
    parser = argparse.ArgumentParser()
    parser.add_argument("jobs", nargs="*", metavar="JOB", help=f"any of {', '.join(jobs)}")
    parser.add_argument("--seeds", nargs="+", type=int, help="by default, those of the docs")
    args = parser.parse_args()
    if unknown := set(args.jobs) - set(jobs):
        parser.error(f"no such job: {', '.join(unknown)}")
    torch.set_num_threads(1)
    for name in args.jobs or jobs:
        job, n_seeds = jobs[name]
        for seed in args.seeds or range(FIRST_SEED, FIRST_SEED + n_seeds):
            start = time.process_time()
            result = {key: round(value, 3) for key, value in job(seed).items()}
            seconds = round(time.process_time() - start)
            print(json.dumps({"job": name, "seed": seed, **result, "cpu_s": seconds}), flush=True)
