import json
import logging
import sys

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple
from torch import nn

from rlcore import Agent, RandomPolicy, StopAfterNSteps, fit, load, run
from rlcore._base import seeds, trees
from rlcore._base.checks import MissingExtraError, UsageError
from rlcore.algorithms import (
    DQN,
    MAPPO,
    PPO,
    QMIX,
    SAC,
    SARSA,
    TD3,
    TQC,
    VDN,
    CrossQ,
    FillInActions,
    QLearning,
)
from rlcore.envs import TicTacToeEnv, TwoStepGameEnv, make, spaces
from rlcore.learning import Learner
from rlcore.learning.export import ExportError, export
from rlcore.learning.export import onnx_file as exporting
from rlcore.offline import BC, CQL, IQL, MOPO, MOPP, TD3BC, BehaviourQ
from rlcore.policies import AbstractExplorer, Dataset, LearnedPolicy, OneStep, Softmax, Spaces
from rlcore.wrappers import ObservationFunctionEnv, central_critic_observer
from tests.learning.onnx_check import Exported, assert_export_matches

VECTOR = Box(-np.inf, np.inf, (4,))
IMAGE = Box(0, 255, (12, 12, 3), np.uint8)
NESTED = Dict(
    {
        "camera": IMAGE,
        "gear": Discrete(3, start=-1),
        "parts": Tuple([Box(-5, 5, (2, 2), np.float64), MultiDiscrete([2, 3]), MultiBinary(3)]),
    }
)
TORQUES = Box(np.float32([0, -2]), np.float32([100, 6]))
SMALL = {"seed": 0, "hidden": (16,)}


def dqn_with(network):
    return DQN(Spaces(VECTOR, Discrete(3)), seed=0, network=network)


class Through(nn.Module):
    def __init__(self, f):
        super().__init__()
        torch.manual_seed(0)
        self.f, self.layer = f, nn.Linear(4, 3)

    def forward(self, x):
        return self.layer(self.f(x))


@pytest.mark.parametrize(
    ("algorithm", "state", "action", "settings"),
    [
        (DQN, VECTOR, Discrete(3, start=-1), {"dueling": True}),
        (DQN, Discrete(7, start=2), Discrete(4), {}),
        (DQN, IMAGE, Discrete(4), {}),
        (DQN, Box(0, 255, (2, 16, 16, 1), np.uint8), Discrete(4), {}),
        (DQN, NESTED, Discrete(4), {"normalize_observations": True}),
        (DQN, Box(-1, 1, ()), Discrete(2), {}),
        (DQN, Box(-9, 9, (3,), np.int16), Discrete(1), {"normalize_observations": True}),
        (PPO, VECTOR, Discrete(5), {}),
        (PPO, VECTOR, MultiDiscrete([[2, 3], [4, 2]], np.int32, start=[[0, -1], [5, 0]]), {}),
        (PPO, VECTOR, Box(-np.inf, np.inf, (2, 2)), {}),
        (PPO, NESTED, Box(0, 1, (), np.float64), {}),
        (SAC, VECTOR, TORQUES, {}),
        (TD3, NESTED, TORQUES, {}),
        (TQC, NESTED, TORQUES, {}),
        (CrossQ, NESTED, TORQUES, {}),
    ],
)
def test_every_kind_of_space(algorithm, state, action, settings):
    assert_export_matches(algorithm(Spaces(state, action), **SMALL, **settings))


@pytest.mark.parametrize(
    ("algorithm", "env", "settings"),
    [
        (DQN, "Taxi-v4", {"learning_starts": 100}),
        (DQN, "CartPole-v1", {"learning_starts": 100}),
        (PPO, "Pendulum-v1", {"n_steps": 64, "n_epochs": 1}),
    ],
)
def test_trained_then_loaded(algorithm, env, settings, tmp_path):
    agent = algorithm(make(env), **SMALL, normalize_observations=True, **settings)
    run(agent, make(env), StopAfterNSteps(150), seed=0)
    agent.save(tmp_path / "agent.safetensors")
    assert_export_matches(load(tmp_path / "agent.safetensors"))


@pytest.mark.parametrize(("algorithm", "env"), [(QLearning, "Taxi-v4"), (SARSA, "Blackjack-v1")])
def test_tables(algorithm, env):
    agent = algorithm(make(env))
    run(agent, make(env), StopAfterNSteps(500), seed=0)
    assert_export_matches(agent)


def test_known_answers_for_masks():
    agent = QLearning(Spaces(Discrete(3), Discrete(3, start=-1)))
    q = [[9, 1, 2], [-np.inf] * 3, [1, 1 + 1e-12, 1]]
    agent.policy.learner.model.table.values[:] = torch.tensor(q, dtype=torch.float64)
    exported = assert_export_matches(agent)
    assert exported([0, 1, 2], [[0, 1, 1], [0, 0, 1], [1, 1, 1]]).tolist() == [1, 1, 0]
    assert exported([0]).tolist() == [-1]


def test_normalisation_is_inside_and_actions_are_in_the_envs_units():
    network = nn.Linear(1, 1, bias=False)
    nn.init.constant_(network.weight, 0.25)
    signature = Spaces(Box(-np.inf, np.inf, (1,)), Box(0, 100, (1,)))
    agent = PPO(signature, network=network, normalize_observations=True)
    agent.policy.learner.model.inputs.observe(np.array([[8.0], [12.0]]))
    actions = assert_export_matches(agent)([[14], [10], [1000]])
    assert actions[:, 0] == pytest.approx([75, 50, 100])


def plant_log(discrete=False):
    """States far from 0, so that a file without their normalisation would act otherwise."""
    rng = np.random.default_rng(0)
    states = rng.normal([300, -40], [20, 0.5], (1_001, 2))
    actions = rng.integers(3, size=1_000) if discrete else rng.uniform(0, 100, (1_000, 1))
    ends = np.arange(1_000) % 50 == 49
    columns = states[:-1], actions, rng.random(1_000), states[1:], ends, ends & False
    return Dataset(*columns, state_names=["T1", "T2"], action_names=["heat"])


@pytest.mark.parametrize(
    ("algorithm", "discrete"),
    [*((each, False) for each in (BC, TD3BC, IQL, CQL, MOPO)), (BC, True), (CQL, True)],
)
def test_offline_agents(algorithm, discrete):
    dataset = plant_log(discrete)
    agent = algorithm(dataset, **SMALL, batch_size=16)
    fit(agent, dataset, StopAfterNSteps(2), seed=0)
    metadata = assert_export_matches(agent, dataset.observations).metadata
    assert (metadata["state_names"], metadata["action_names"]) == (["T1", "T2"], ["heat"])


@pytest.mark.parametrize(("algorithm", "why"), [(MOPP, "planning"), (BehaviourQ, "no actions")])
def test_offline_planners_and_parts_say_why_not(algorithm, why, tmp_path):
    with pytest.raises(ExportError, match=f"{algorithm.__name__} can't be exported.*{why}"):
        algorithm(plant_log(), **SMALL).export(tmp_path / "agent.onnx")


class Mixer(nn.Module):
    def forward(self, x):
        return x + 3 * x.mean(1, keepdim=True)


@pytest.mark.parametrize("algorithm", [MAPPO, VDN, QMIX])
def test_a_team_needs_only_a_players_own_observation(algorithm):
    env = TwoStepGameEnv()
    exported = assert_export_matches(algorithm(env, **SMALL))
    assert exported.names == ["observation", "player", "mask"]
    assert exported.metadata["players"] == list(env.players())
    assert spaces.from_json(exported.metadata["state_space"]) == Spaces.of(env).state


def test_a_team_with_an_observer_needs_everyones():
    env = TwoStepGameEnv()
    exported = assert_export_matches(MAPPO(env, **SMALL, observer=Mixer()))
    assert exported.names == [*(f"observation.{p}" for p in env.players()), "player", "mask"]


def test_a_central_critic_is_left_behind():
    env = ObservationFunctionEnv(TwoStepGameEnv(), central_critic_observer)
    exported = assert_export_matches(PPO(env, **SMALL, postprocess=FillInActions()))
    assert exported.names == ["observation.own_obs", "mask"]


def test_a_snapshot_and_a_bare_policy():
    agent = DQN(TicTacToeEnv(), **SMALL)
    assert_export_matches(agent.snapshot())
    assert_export_matches(agent.policy)


def test_metadata_is_strict_json_that_describes_the_inputs():
    state = Dict({"a": Tuple([VECTOR, Discrete(2)]), "a.0": IMAGE})
    exported = assert_export_matches(DQN(Spaces(state, Discrete(3)), **SMALL))
    assert [list(entry.values()) for entry in exported.metadata["inputs"]] == [
        ["observation.a.0", "float32", [4], ["a", 0], False],
        ["observation.a.1", "int64", [], ["a", 1], False],
        ["observation.a.0_", "uint8", [12, 12, 3], ["a.0"], False],
        ["mask", "bool", [3], True],
    ]
    json.dumps(exported.metadata, allow_nan=False)
    assert spaces.from_json(exported.metadata["state_space"]) == state
    assert spaces.from_json(exported.metadata["action_space"]) == Discrete(3)
    assert exported.session.get_outputs()[0].shape == ["batch"]


def test_the_mask_can_be_required_or_dropped(tmp_path):
    agent, x = DQN(Spaces(VECTOR, Discrete(3)), **SMALL), np.ones((1, 4))
    export(agent, tmp_path / "with.onnx", mask=True)
    export(agent, tmp_path / "without.onnx", mask=False)
    required, dropped = Exported(tmp_path / "with.onnx"), Exported(tmp_path / "without.onnx")
    assert [required(x, [row])[0] for row in np.eye(3)] == [0, 1, 2]
    with pytest.raises(ValueError, match="mask"):
        required(x)
    assert dropped.names == ["observation"] and dropped(x) == agent.predict(x)
    with pytest.raises(UsageError, match="no mask"):
        export(SAC(Spaces(VECTOR, TORQUES), **SMALL), tmp_path / "sac.onnx", mask=True)


def test_exporting_changes_nothing_and_prints_nothing(capfd):
    torch.manual_seed(0)
    network = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(), nn.Linear(8, 3))
    agent = dqn_with(network)
    network.train()

    def everything():
        weights = tuple(w.tolist() for w in agent.policy.learner.model.state_dict().values())
        generators = seeds.global_state(), agent.policy.rng.bit_generator.state
        modes = tuple(module.training for module in network.modules())
        flat = trees.leaves((weights, generators, modes, logging.root.manager.disable))
        return [leaf.tolist() if hasattr(leaf, "tolist") else leaf for leaf in flat]

    before = everything()
    assert_export_matches(agent)
    assert everything() == before
    assert capfd.readouterr() == ("", "")


def test_it_works_without_torchs_tracing_exporter(monkeypatch, capfd):
    monkeypatch.setattr(exporting, "_by_tracing", None)
    env = ObservationFunctionEnv(TwoStepGameEnv(), central_critic_observer)
    assert assert_export_matches(PPO(env, **SMALL)).names == ["observation.own_obs", "mask"]
    assert capfd.readouterr() == ("", "")


def test_what_the_tracer_cannot_convert_is_exported_as_quietly(capfd):
    state = Tuple([Box(0, 9, (3,), np.uint16), IMAGE])
    assert_export_matches(SAC(Spaces(state, TORQUES), **SMALL, normalize_observations=True))
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize(
    "f",
    [
        lambda x: -x if x.abs().max() > 1e3 else x,  # No probe takes this branch.
        lambda x: x.reshape(len(x), 4),
        lambda x: x + 5 * torch.randn_like(x),
    ],
    ids=["branch", "fixed batch", "random"],
)
def test_a_network_that_would_convert_wrongly_is_refused(f, tmp_path, capfd):
    path = tmp_path / "agent.onnx"
    path.write_text("the old one")
    with pytest.raises(ExportError, match="DQN can't be exported.*does not convert"):
        export(dqn_with(Through(f)), path)
    assert path.read_text() == "the old one" and list(tmp_path.iterdir()) == [path]
    assert capfd.readouterr() == ("", "")


class Mine(Learner):
    def __init__(self):
        super().__init__(Spaces(VECTOR, Discrete(3)))
        self.model.actor = self.network(3)
        self.seed(0)


class Negating(Mine):
    def outputs(self, observations):
        return -super().outputs(observations)


class Negate(nn.Module):
    def forward(self, x):
        return -x


class NegatingInTorchToo(Negating):
    def outputs_module(self):
        return nn.Sequential(self.model.inputs, self.model.actor, Negate())


class Contrary(AbstractExplorer):
    def greedy(self, outputs, mask=None):
        return (-outputs - 1e9 * ~mask if mask is not None else -outputs).argmax(1)


class Planner(LearnedPolicy):
    def choose(self, observations, mask, pick):
        return np.zeros(len(observations), int)


def test_users_own_learners_and_explorers():
    assert_export_matches(Agent(LearnedPolicy(Mine(), Softmax()), OneStep()))
    assert_export_matches(Agent(LearnedPolicy(NegatingInTorchToo()), OneStep()))
    assert_export_matches(Agent(LearnedPolicy(Mine(), Contrary()), OneStep()))


@pytest.mark.parametrize(
    ("policy", "why"),
    [
        (RandomPolicy, "RandomPolicy picks its actions by code"),
        (lambda: Planner(Mine()), "Planner picks its actions by code"),
        (lambda: LearnedPolicy(Negating()), "Negating.outputs.*outputs_module"),
    ],
)
def test_the_rest_say_why_not(policy, why, tmp_path):
    with pytest.raises(ExportError, match=why):
        export(Agent(policy(), OneStep()), tmp_path / "agent.onnx")
    assert not list(tmp_path.iterdir())


def test_bad_paths_and_a_missing_extra(tmp_path, monkeypatch):
    agent = LearnedPolicy(Mine())
    with pytest.raises(UsageError, match="is a folder"):
        export(agent, tmp_path)
    export(agent, tmp_path / "new" / "agent.onnx")
    assert (tmp_path / "new" / "agent.onnx").is_file()
    monkeypatch.setitem(sys.modules, "onnx", None)
    with pytest.raises(MissingExtraError, match='"export" extra'):
        export(agent, tmp_path / "agent.onnx")
