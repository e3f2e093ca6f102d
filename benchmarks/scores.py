"""The single-agent recipes' scores over 100 unseen episodes: python -m benchmarks.scores [JOB]."""

import functools
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.jobs import UNSEEN, experiment_of, main
from rlcore import StopAfterNSteps, evaluate, load, run
from rlcore.algorithms import DQN
from rlcore.envs import make, make_vec
from rlcore.hooks import Evaluate

RECIPES = [
    *("dqn-cartpole", "pipeline-cartpole", "dqn-acrobot", "dqn-taxi", "qlearning-cliffwalking"),
    *("ppo-cartpole", "ppo-lunarlander", "ppo-taxi", "sac-pendulum", "td3-pendulum"),
    *("ppo-memory-cartpole", "dqn-bitflipping", "ppo-doorkey", "ppo-hopper"),
    *(f"{a}-{task}" for a in ("qrdqn", "rainbow", "pqn") for task in ("cartpole", "acrobot")),
]
WITHOUT = {
    "without-memory": ("ppo-memory-cartpole", {"memory": None}),
    "without-hindsight": ("dqn-bitflipping", {"hindsight": 0}),
}


def score(recipe, seed, **settings):
    experiment = experiment_of(recipe, seed, **settings)
    with tempfile.TemporaryDirectory() as folder:
        experiment.hook.keep_best = Path(folder, "best.safetensors")
        experiment.run(seed=seed)
        agents = {"final": experiment.agent, "kept": load(experiment.hook.keep_best)}
    env, scores = experiment.hook.env, {}
    if experiment.hook.best is experiment.hook.history[-1]:
        del agents["kept"]  # It is the final one.
    for name, agent in agents.items():
        result = evaluate(agent, env, 100, seed=UNSEEN + seed)
        scores[name] = result.mean
        if "is_success" in result.infos[0]:
            scores[f"{name} success"] = float(np.mean([i["is_success"] for i in result.infos]))
    return scores


def default_dqn(env_id, steps, seed, **settings):
    """`DQN(env)`, evaluated as in the README. The best evaluation's agent is scored too."""
    agent = DQN(env := make(env_id), **settings)
    with tempfile.TemporaryDirectory() as folder:
        hook = Evaluate(every=2_000, episodes=5, keep_best=Path(folder, "best"))
        run(agent, env, StopAfterNSteps(steps), hook, seed=seed)
        agents = {"final": agent, "kept": load(hook.keep_best)}
    lanes = make_vec(env_id, 100, arrays=True)
    scores = {
        k: evaluate(agent, lanes, 100, seed=UNSEEN + seed).mean for k, agent in agents.items()
    }
    return scores | {"best evaluation": hook.best.score}


if __name__ == "__main__":
    jobs = {recipe: (functools.partial(score, recipe), 3) for recipe in RECIPES}
    jobs["dqn-cartpole"] = functools.partial(score, "dqn-cartpole"), 10
    for name, (recipe, changes) in WITHOUT.items():
        jobs[name] = functools.partial(score, recipe, **changes), 3
    acrobot = functools.partial(default_dqn, "Acrobot-v1", 30_000)
    jobs["default-cartpole"] = functools.partial(default_dqn, "CartPole-v1", 30_000), 10
    jobs["default-acrobot"] = acrobot, 3
    main(jobs)
