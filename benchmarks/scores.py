"""The single-agent recipes' scores over 100 unseen episodes: python -m benchmarks.scores [JOB]."""

import functools
import tempfile
from pathlib import Path

from benchmarks.jobs import UNSEEN, experiment_of, main
from rlcore import evaluate, load

SEEDS = {
    "dqn-cartpole": 10,
    "pipeline-cartpole": 3,
    "dqn-acrobot": 3,
    "dqn-taxi": 3,
    "ppo-cartpole": 5,
    "ppo-lunarlander": 3,
    "ppo-taxi": 3,
    "sac-pendulum": 5,
    "td3-pendulum": 5,
    "qlearning-cliffwalking": 5,
}


def score(recipe, seed, **settings):
    experiment = experiment_of(recipe, seed, **settings)
    with tempfile.TemporaryDirectory() as folder:
        experiment.hook.keep_best = Path(folder, "best.safetensors")
        experiment.run(seed=seed)
        agents = {"final": experiment.agent, "kept": load(experiment.hook.keep_best)}
    env = experiment.hook.env
    return {k: evaluate(agent, env, 100, seed=UNSEEN + seed).mean for k, agent in agents.items()}


if __name__ == "__main__":
    main({recipe: (functools.partial(score, recipe), n) for recipe, n in SEEDS.items()})
