"""Peak memory over a run ten times the usual length: python -m benchmarks.memory JOB.

The peak is the whole process's, so name one job at a time.
"""

import functools
import resource

from benchmarks.jobs import experiment_of, main
from rlcore.hooks import DoEveryNSteps

# Each recipe's usual steps, and settings that thin its updates so that the long run stays quick.
RUNS = {
    "dqn-cartpole": (40_000, {"stop_at": None, "train_freq": 100, "eval_every": 25_000}),
    "ppo-cartpole": (100_000, {"n_epochs": 1, "eval_every": 50_000}),
}


def peaks(recipe, seed):
    """The peak in MiB (on Linux) after one, two, five and ten times the usual steps."""
    usual, settings = RUNS[recipe]
    experiment = experiment_of(recipe, seed, steps=10 * usual, eval_episodes=2, **settings)
    found = []
    measure = DoEveryNSteps(usual, lambda *_: found.append(resource.getrusage(0).ru_maxrss / 1024))
    experiment.hook += measure
    experiment.run(seed=seed)
    return {f"{times}x": found[times - 1] for times in (1, 2, 5, 10)}


if __name__ == "__main__":
    main({recipe: (functools.partial(peaks, recipe), 1) for recipe in RUNS})
