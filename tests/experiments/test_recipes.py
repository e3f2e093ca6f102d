import pytest

from benchmarks.jobs import experiment_of
from rlcore import load
from rlcore.experiments.recipes import RECIPES
from tests.experiments.helpers import read, rows


def small(name):
    """Settings that bring a few updates into 160 steps."""
    if name.startswith(("ppo", "mappo", "central", "pqn")):
        return {"n_steps": 8, "n_epochs": 1, "lanes": 2}
    return {} if name.startswith("qlearning") else {"learning_starts": 152, "batch_size": 8}


@pytest.mark.parametrize("name", RECIPES)
def test_the_command_trains_and_keeps_the_best_agent_without_a_warning(name, cli, no_curves):
    settings = {"steps": 160, "eval_every": 160, "eval_episodes": 1, **small(name)}
    flags = [f"--{setting}={value}" for setting, value in settings.items()]
    cli("run", name, *flags, "--test-episodes", 0, "--out", "a")
    assert read("a/summary.json")["status"] == "finished"
    assert "eval/score" in [logged for _, logged, _ in rows("a")]
    assert load("a/best.safetensors").policy.learner.updates > 0


def test_stops_early_at_the_score_asked_for():
    experiment = experiment_of("dqn", 0, eval_every=10, eval_episodes=1, stop_at=5)
    assert [record.step for record in experiment.run(seed=0).history] == [10]


def test_an_env_without_a_time_limit_cannot_hang_the_evaluation():
    settings = {"steps": 5, "eval_every": 5, "eval_episodes": 1, "eval_max_steps": 7}
    hook = experiment_of("dqn", 0, env="CliffWalking-v1", **settings).run(seed=0)
    assert hook.best.lengths == [7]
