"""Files that the first release wrote, which every later one must open whole.

Never write the samples again; a new format version gets a folder of its own beside them. The online
agents, the run folder and the plain checkpoint have their samples beside their own tests.
"""

import json
import shutil
from pathlib import Path

import minari
import numpy as np
import pytest

from rlcore import StopAfterNSteps, load, run
from rlcore.algorithms import DQN, PPO, SAC
from rlcore.envs import make, make_vec
from rlcore.hooks import Checkpoint, TotalRewardPerEpisode
from rlcore.offline import Data, LeaEnv, MinariDataLoader, Trainer, make_agent, make_config
from tests.learning.onnx_check import Exported

STORED = Path(__file__).parent / "stored" / "version-1"
TANK_STATES = np.float32([[30, 20, 45], [50, 18, 40]])


@pytest.fixture
def folder(tmp_path):
    return Path(shutil.copytree(STORED, tmp_path / "stored"))


@pytest.fixture
def expected():
    return json.loads((STORED / "expected.json").read_text())


def train(folder, name, steps=6):
    overrides = {"model.model_name": name, "train.total_train_steps": steps}
    config = make_config(overrides, folder / "model_config.json5")
    return Trainer(make_agent(config), Data(config).data, config).train()


@pytest.mark.parametrize("name", ["bc", "td3_bc", "iql", "cql", "mopo", "mopp"])
def test_a_fitted_agent_opens_and_its_job_is_not_repeated(folder, expected, name):
    before = {file: file.stat().st_mtime_ns for file in (folder / "models").glob("*.*")}
    for agent in (load(folder / "models" / f"{name}.safetensors"), train(folder, name)):
        assert agent.predict(TANK_STATES).ravel() == pytest.approx(expected[name], abs=1e-2)
        assert agent.action_names == ("Heater",)
    assert before == {file: file.stat().st_mtime_ns for file in before}


def test_a_fit_is_extended_from_its_checkpoint(folder):
    assert train(folder, "td3_bc", 9).policy.learner.updates == 9
    found = sorted(file.name for file in (folder / "models/checkpoints/td3_bc").glob("run-*"))
    assert [name.split("-")[3][:9] for name in found] == ["000000006", "000000009"]


def test_a_learned_env_opens(expected):
    env = LeaEnv(STORED / "models" / "dynamics.safetensors")
    env.seed(0)
    env.reset()
    env.act([50.0])
    assert [*env.state(), env.reward()] == pytest.approx(expected["dynamics"], abs=1e-3)


def test_an_exported_policy_runs(expected):
    exported = Exported(STORED / "models" / "td3_bc.onnx")
    assert exported(TANK_STATES).ravel() == pytest.approx(expected["td3_bc"], abs=1e-2)
    assert exported.metadata["version"] == 1


def test_a_recorded_dataset_opens(folder, expected):
    data = MinariDataLoader(folder / "taxi-v0").load()
    assert [data.observations.tolist(), data.masks.sum(1).tolist()] == expected["recorded"]
    assert minari.MinariDataset(folder / "taxi-v0" / "data").total_steps == len(data) == 8


def checkpointed(folder, cls, steps):
    env = make_vec("CartPole-v1", 2) if cls is PPO else make(ENVS[cls])
    pace = {"n_steps": 8} if cls is PPO else {"learning_starts": 8, "buffer_size": 20, "n_steps": 2}
    options = {"prioritized": True} if cls is DQN else {}
    agent = cls(env, hidden=(4,), batch_size=4, normalize_observations=True, **pace, **options)
    hooks = TotalRewardPerEpisode(), Checkpoint(folder / cls.__name__, keep=1)
    run(agent, env, StopAfterNSteps(steps), hooks, seed=0)
    weights = [p.sum().item() for p in agent.policy.learner.model.parameters()]
    facts = [*np.ravel(env.state()).tolist(), *hooks[0].rewards, len(agent.trajectory), *weights]
    return facts, agent.policy.learner.updates, hooks[1].resumed_from


ENVS = {DQN: "CartPole-v1", SAC: "Pendulum-v1"}


@pytest.mark.parametrize("cls", [DQN, PPO, SAC])
def test_a_checkpoint_of_a_learning_agent_is_restored_and_extended(folder, expected, cls):
    facts, updates, resumed_from = checkpointed(folder, cls, 42)
    assert resumed_from == 42 and facts == pytest.approx(expected[cls.__name__], abs=1e-5)
    assert checkpointed(folder, cls, 64)[1] > updates > 0
