import shutil
from pathlib import Path

import numpy as np
import pytest

from rlcore import load
from rlcore.algorithms import DQN
from rlcore.envs import make
from tests.experiments.helpers import OWN
from tests.learning.onnx_check import Exported, random_masks, random_observations

pytestmark = pytest.mark.usefixtures("no_curves")

USERS = """
from torch import nn
from rlcore import Experiment, RandomPolicy, StopAfterNSteps
from rlcore.algorithms import DQN
from rlcore.envs import make

def own_network():
    env, network = make("CartPole-v1"), nn.Linear(4, 2)
    network.bias.data[1] = 1e6
    return Experiment(DQN(env, network=network), env, StopAfterNSteps(5))

def unsaved():
    return Experiment(RandomPolicy(), make("CartPole-v1"), StopAfterNSteps(5))
"""


def assert_acts_as_saved(onnx_file, agent_file):
    agent, rng = load(agent_file), np.random.default_rng(0)
    observations = random_observations(agent.spaces.state, 200, rng)
    masks = random_masks(agent.spaces.action, 200, rng)
    actions = Exported(onnx_file)(observations, masks)
    assert actions.tolist() == agent.predict(observations, masks).tolist()


@pytest.mark.parametrize("recipe", ["pipeline-cartpole", "selfplay-tictactoe"])
def test_a_runs_best_agent_is_exported(cli, recipe):
    quick = "--steps 60 --eval-every 30 --eval-episodes 1 --test-episodes 0 --hidden 8"
    cli("run", recipe, "--out", "run", *quick.split(), "--learning-starts", 20)
    assert "best.onnx" in cli("export", "run")
    assert_acts_as_saved("run/best.onnx", "run/best.safetensors")


def test_the_options_and_the_mistakes(cli):
    cli("run", f"{OWN}:learn", "--out", "run", "--test-episodes", 0)
    cli("export", "run", "--agent", "final", "--out", "new/policy.onnx", "--mask", "required")
    assert_acts_as_saved("new/policy.onnx", "run/final.safetensors")
    assert not Exported("new/policy.onnx").metadata["inputs"][1]["optional"]
    shutil.copy("run/final.safetensors", "alone.safetensors")
    cli("export", "alone.safetensors", "--mask", "none")
    assert Exported("alone.onnx").names == ["observation"]

    assert "does not exist" in cli.refusal("export", "nowhere")
    assert "not an rlcore agent" in cli.refusal("export", "run/config.json")
    assert "for a run folder" in cli.refusal("export", "alone.safetensors", "--agent", "best")
    assert "is a folder" in cli.refusal("export", "run", "--out", "new")
    assert "overwrite" in cli.refusal("export", "run", "--out", "run/final.safetensors")
    assert Path("run/final.safetensors").read_bytes() == Path("alone.safetensors").read_bytes()


def test_a_users_network_comes_from_the_recipe(cli):
    Path("exported_recipes.py").write_text(USERS)
    cli("run", "exported_recipes.py:own_network", "--out", "run", "--test-episodes", 0)
    Path("run/best.safetensors").unlink(missing_ok=True)
    assert "final.onnx" in cli("export", "run")
    assert Exported("run/final.onnx")(np.ones((2, 4))).tolist() == [1, 1]
    assert "no best.safetensors" in cli.refusal("export", "run", "--agent", "best")
    cli("run", "exported_recipes.py:unsaved", "--out", "random", "--test-episodes", 0)
    assert "was not saved" in cli.refusal("export", "random")


def test_the_policy_is_found_in_an_offline_model_folder(cli):
    agent = DQN(make("CartPole-v1"), seed=0, hidden=(8,))
    agent.save("models/dynamics.safetensors")
    agent.save("models/policy.safetensors")
    assert "Name the file" in cli.refusal("export", "models")
    Path("models/policy.summary.json").write_text("{}")
    assert "policy.onnx" in cli("export", "models")
    assert_acts_as_saved("models/policy.onnx", "models/policy.safetensors")
