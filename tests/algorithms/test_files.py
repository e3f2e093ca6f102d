import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
import torch
from gymnasium.spaces import Box, Discrete

from rlcore import Agent, StopAfterNSteps, load, run
from rlcore.algorithms import DQN, PPO, DQNSettings, Linear
from rlcore.algorithms.dqn import DQNLearner
from rlcore.policies import LearnedPolicy, Spaces
from tests.algorithms.entries import ENTRIES, label, same_state, weights
from tests.probes import Anything, Probe, Wander

SAMPLES = Path(__file__).parent / "samples"


@pytest.fixture
def saved(tmp_path):
    path = tmp_path / "agent.safetensors"
    DQN(Wander(), 0, hidden=(4,), learning_rate=Linear(1, 0, 10)).save(path)
    return path


def test_settings_and_schedules_come_back_and_can_be_replaced(saved):
    assert load(saved).settings == DQNSettings(0, hidden=(4,), learning_rate=Linear(1, 0, 10))
    changed = load(saved, learning_rate=0.5, exploration_final_eps=0.7)
    assert (changed.policy.learner.learning_rate, changed.policy.explorer.epsilon.end) == (0.5, 0.7)
    with pytest.raises(ValueError, match=r"actor.1.weight is \(4, 3\) there and \(5, 3\) here"):
        load(saved, hidden=(5,))


def test_a_run_does_not_redraw_loaded_weights(tmp_path):
    DQN(Wander()).save(tmp_path / "a")
    agent = load(tmp_path / "a")
    before = weights(agent)
    run(agent, Wander(), StopAfterNSteps(1), seed=0)
    assert same_state(before, weights(agent))


def test_the_normalizer_is_saved_with_the_agent(tmp_path):
    class Alternating(Anything):
        def state(self):
            return np.float32([12 if self.t % 2 else 8])

    env = Alternating(Box(0, 20, (1,)), Discrete(2))
    agent = DQN(env, normalize_observations=True, network=torch.nn.Linear(1, 2))
    run(agent, env, StopAfterNSteps(4))
    agent.save(tmp_path / "a")
    script = (
        "import sys, torch, rlcore; net = torch.nn.Linear(1, 2); "
        "agent = rlcore.load(sys.argv[1], network=net); "
        "net.register_forward_pre_hook(lambda _, x: print(x[0].item())); agent.predict([14])"
    )
    assert float(subprocess.check_output([sys.executable, "-c", script, tmp_path / "a"])) == 2


def test_a_missing_reward_transform_matters_only_for_learning(tmp_path):
    DQN(Wander(), reward_transform=np.sign).save(tmp_path / "a")
    agent = load(tmp_path / "a")
    assert agent.predict([0, 0, 1]) in (0, 1)
    with pytest.raises(ValueError, match=r"load\(path, reward_transform=\.\.\.\)"):
        run(agent, Wander())


def test_an_agent_assembled_by_hand_loads_into_another(tmp_path, saved):
    def assemble():
        spaces, settings = Spaces.of(Wander()), DQNSettings(hidden=(4,))
        return Agent(LearnedPolicy(DQNLearner(spaces, settings)), settings.trajectory(spaces))

    first = assemble()
    first.save(tmp_path / "a")
    assert same_state(weights(load(tmp_path / "a", into=assemble())), weights(first))
    with pytest.raises(ValueError, match="into=agent"):
        load(tmp_path / "a")
    with pytest.raises(ValueError, match="holds a DQN"):
        load(saved, into=PPO(Wander()))


def test_damage_anywhere_in_the_file_is_reported(saved):
    whole = saved.read_bytes()
    for place in range(0, len(whole), 37):
        saved.write_bytes(whole[:place])
        with pytest.raises(ValueError, match="damaged"):
            load(saved)
        saved.write_bytes(whole[:place] + bytes([whole[place] ^ 1]) + whole[place + 1 :])
        with pytest.raises(ValueError, match="damaged|not an rlcore|is needed"):
            load(saved)


def test_foreign_missing_and_newer_files_are_named(saved, tmp_path):
    torch.save({"weight": torch.ones(3)}, tmp_path / "model.pt")
    safetensors.numpy.save_file({"weight": np.ones(3)}, tmp_path / "other")
    for name in ("model.pt", "other"):
        with pytest.raises(ValueError, match="not an rlcore agent file"):
            load(tmp_path / name)
    with pytest.raises(FileNotFoundError, match="no agent file"):
        load(tmp_path / "absent")
    saved.write_bytes(saved.read_bytes().replace(b'"version":"3"', b'"version":"9"'))
    with pytest.raises(ValueError, match="version 9.*Upgrade"):
        load(saved)


def test_a_failed_save_leaves_the_old_file_and_nothing_else(saved, monkeypatch):
    def full_disk(descriptor):
        raise OSError("No space left on device")

    before = saved.read_bytes()
    monkeypatch.setattr("os.fsync", full_disk)
    with pytest.raises(OSError, match="No space"):
        DQN(Wander()).save(saved)
    assert saved.read_bytes() == before
    assert list(saved.parent.iterdir()) == [saved]


@pytest.mark.parametrize("name", ["DQN", "PPO", "SAC", "TD3", "QLearning", "SARSA", "MAPPO"])
def test_a_version_1_file_opens_acts_as_it_did_and_goes_on_learning(name):
    entry = next(entry for entry in ENTRIES if label(entry) == name)
    agent, probe = load(SAMPLES / f"{name}-v1.safetensors"), Probe(entry.actions, entry.states)
    expected = json.loads((SAMPLES / "actions-v1.json").read_text())[name]
    actions = np.ravel([entry.predict(agent, probe.show(s)) for s in range(3)])
    assert actions == pytest.approx(expected, abs=1e-5)
    updates = agent.policy.learner.updates
    run(agent, entry.env(Wander), StopAfterNSteps(210), seed=0)
    assert 0 < updates < agent.policy.learner.updates
