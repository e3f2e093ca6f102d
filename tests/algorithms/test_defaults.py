"""The defaults that an agent gets: DQN's own, an older run's, and those of `fit`."""

import pytest

from rlcore import StopAfterNSteps, fit, run
from rlcore._persist import archive
from rlcore.algorithms import DQN, DQNSettings, Rainbow
from rlcore.experiments.runs.recipe import Recipe
from rlcore.hooks import Checkpoint
from tests.algorithms.entries import same_state, weights
from tests.probes import Wander
from tests.release.agents import lever_log

SMALL = {"hidden": (4,), "learning_starts": 8}
FIRST = {"learning_rate": 1e-3, "n_steps": 1, "batch_size": 128, "exploration_final_eps": 0.05}


def train(folder, steps, **settings):
    agent = DQN(env := Wander(), **SMALL, **settings)
    run(agent, env, StopAfterNSteps(steps), Checkpoint(folder), seed=0)
    return agent


def store_as_version_2(folder, defaults):
    """Version 2 noted only which release's defaults a run had, and version 1 not even that."""

    def visit(node):
        if isinstance(node, dict):
            if isinstance(node.get("state"), dict) and "other defaults" in node["state"]:
                del node["state"]["other defaults"]
                node["state"] |= defaults
                node["version"] = 2
            for part in node.values():
                visit(part)

    for path in folder.glob("*.safetensors"):
        header, saved, _ = archive.read(path, "checkpoint")
        visit(saved)
        archive.write(path, "checkpoint", header, saved)


@pytest.mark.parametrize("noted", [{}, {"defaults": 1}], ids=str)
@pytest.mark.parametrize(
    "passed", [{}, {"n_steps": 2}, {"learning_rate": DQNSettings.learning_rate}], ids=str
)
def test_what_the_script_does_not_pass_is_the_first_releases_through_every_resume(
    passed, noted, tmp_path
):
    train(tmp_path / "old", 30, **FIRST | passed)
    store_as_version_2(tmp_path / "old", noted)
    for steps in (50, 70):
        resumed = train(tmp_path / "old", steps, **passed)
    assert {name: getattr(resumed.settings, name) for name in FIRST} == FIRST | passed
    assert same_state(weights(resumed), weights(train(tmp_path / "whole", 70, **FIRST | passed)))
    later = train(tmp_path / "old", 80, learning_rate=0.5, batch_size=3)
    assert (later.learning_rate, later.trajectory.sampler.batch_size) == (0.5, 3)


def test_a_new_run_keeps_the_new_defaults_through_a_resume(tmp_path):
    train(tmp_path, 30)
    assert train(tmp_path, 50).settings == DQNSettings(**SMALL)


@pytest.mark.parametrize(("passed", "used"), [({}, 1), ({"n_steps": 3}, 3)])
@pytest.mark.parametrize("algorithm", [DQN, Rainbow])
def test_fit_looks_one_step_ahead_unless_told_otherwise(algorithm, passed, used):
    fit(
        agent := algorithm(data := lever_log(), **SMALL, **passed), data, StopAfterNSteps(2), seed=0
    )
    assert agent.trajectory.sampler.n_steps == agent.settings.n_steps == used
    assert agent.settings.learning_rate == algorithm.settings_class.learning_rate


def test_fit_takes_an_assigned_n_steps_as_given():
    agent = DQN(data := lever_log(), **SMALL)
    agent.n_steps = DQNSettings.n_steps
    fit(agent, data, StopAfterNSteps(2), seed=0)
    assert agent.trajectory.sampler.n_steps == DQNSettings.n_steps


def test_the_general_recipe_has_the_defaults_of_dqn():
    config = vars(Recipe("dqn").config({}, None))
    assert {name: config[name] for name in vars(DQNSettings())} == vars(DQNSettings())
