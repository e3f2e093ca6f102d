"""Grids and their scaling, placeholders that are filled, and sizes that are refused."""

from pathlib import Path

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary
from torch.utils._python_dispatch import TorchDispatchMode

from rlcore import AbstractEnv, StopAfterNSteps, load, run
from rlcore._base.checks import UsageError
from rlcore._persist import archive
from rlcore.algorithms import DQN, PPO, PQN, SAC, FillInActions, QLearning
from rlcore.envs import TwoStepGameEnv, make_vec
from rlcore.learning import Normalizer
from rlcore.policies import Spaces
from rlcore.wrappers import ObservationFunctionEnv
from tests.learning.onnx_check import assert_export_matches
from tests.probes import Anything, Tempting


class Thermal(AbstractEnv):
    def reset(self):
        self.act(0)

    def act(self, action):
        self.picture = self.rng.normal(1000, 3, (3, 8, 8)).astype(np.float32)

    def state(self):
        return self.picture

    def reward(self):
        return 0.0

    def is_terminated(self):
        return False

    def state_space(self):
        return Box(-np.inf, np.inf, (3, 8, 8))

    def action_space(self):
        return Discrete(2)


def seen_by(agent, picture):
    return agent.policy.learner.model.inputs(torch.from_numpy(picture[None]))


def test_float_images_are_normalised_and_saved_so(tmp_path):
    agent = PPO(env := Thermal(), hidden=(4,), n_steps=30, n_epochs=1, normalize_observations=True)
    run(agent, env, StopAfterNSteps(30), seed=0)
    seen = seen_by(agent, env.state())
    assert seen.abs().max() < 10 and 0.7 < seen.std() < 1.4
    agent.save(tmp_path / "agent")
    assert torch.equal(seen_by(load(tmp_path / "agent"), env.state()), seen)


def test_weights_that_were_trained_on_raw_images_go_on_getting_them(tmp_path):
    def network():
        return torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(192, 2))

    sample = Path(__file__).with_name("samples") / "float-images-v1.safetensors"
    agent = load(sample, network=network())
    run(agent, env := Thermal(), StopAfterNSteps(4), seed=0)
    agent.save(tmp_path / "agent")
    for one in (agent, load(tmp_path / "agent", network=network())):
        assert one.settings.normalize_observations
        assert np.array_equal(seen_by(one, env.state())[0], env.state())


class Watching(torch.nn.Module):
    def __init__(self, size, outputs=2):
        super().__init__()
        self.layer = torch.nn.Linear(size, outputs)

    def forward(self, x):
        return self.layer(x.flatten(1))


TABLE, CODES = Box(0, 99, (10, 10, 3)), Box(0, 255, (7, 7, 3), np.uint8)
GRIDS = [
    (TABLE, None, lambda x: x),
    (Box(0, 99, (10, 10, 3), np.int32), None, lambda x: x),
    (Box(0, 99, (2, 8, 8, 3)), None, lambda x: x),
    (TABLE, True, lambda x: x.transpose(2, 0, 1)),
    (TABLE, "large", lambda x: x.transpose(2, 0, 1)),
    (Box(0, 255, (10, 10, 3), np.uint8), None, lambda x: x.transpose(2, 0, 1) / 255),
    (CODES, None, lambda x: x),
    (Box(0, 255, (5, 5), np.uint8), None, lambda x: x),
    (Box(0, 255, (128,), np.uint8), None, lambda x: x / 255),
]


@pytest.mark.parametrize(("space", "images", "expected"), GRIDS)
def test_how_a_grid_reaches_a_users_network(space, images, expected, tmp_path):
    env, grid = Anything(space, Discrete(2)), space.sample()
    agent = PPO(env, network=Watching(grid.size), images=images, n_steps=4, n_epochs=1)
    run(agent, env, StopAfterNSteps(4), seed=0)
    agent.save(tmp_path / "agent")
    for each in (agent, load(tmp_path / "agent", network=Watching(grid.size))):
        np.testing.assert_allclose(seen_by(each, grid)[0], expected(grid), rtol=1e-6)
    assert_export_matches(agent, rows=10)


def channels_first_cnn():
    return torch.nn.Sequential(torch.nn.Conv2d(3, 2, 10), torch.nn.Flatten())


def test_a_cnn_for_floats_is_told_how_to_get_images():
    with pytest.raises(UsageError, match="pass images=True"):
        PPO(Spaces(TABLE, Discrete(2)), network=channels_first_cnn())


def test_older_agents_keep_the_conversion_that_they_were_trained_with(tmp_path):
    samples = Path(__file__).with_name("samples")
    for name, space, expected, network in [
        ("float-grid", TABLE, lambda x: x.transpose(2, 0, 1), channels_first_cnn),
        ("codes", CODES, lambda x: x / 255, lambda: None),
    ]:
        old, grid = load(samples / f"{name}-v2.safetensors", network=network()), space.sample()
        old.save(tmp_path / name)
        for agent in (old, load(tmp_path / name, network=network())):
            np.testing.assert_allclose(seen_by(agent, grid)[0], expected(grid), rtol=1e-6)
        assert_export_matches(old, rows=10)


def test_an_older_agent_with_a_frozen_layer_keeps_its_moments():
    sample = Path(__file__).with_name("samples") / "codes-v2.safetensors"
    step = load(sample).policy.learner.step.state_dict()
    assert [name for name, _ in step["layout"]] == [
        "actor.1.weight",
        "actor.1.bias",
        "actor.3.weight",
        "actor.3.bias",
    ]
    assert step["counts"].tolist() == [3, 3, 8, 8]


@pytest.mark.parametrize("value", [0.0, 0.5, 1e4])
def test_a_feature_that_never_moved_is_not_blown_up(value):
    normalizer, rows = Normalizer((1,)), np.full((9, 1), value, np.float32)
    rows[0] = np.nextafter(rows[0], np.float32(np.inf))
    normalizer.observe(rows)
    moved = np.float32([[value + 0.01 * max(value, 1)]])
    for scaled in (normalizer.infer(moved), normalizer(torch.from_numpy(moved))):
        assert scaled.item() == pytest.approx(0.01, rel=0.01)


def test_updates_and_values_need_no_float64():
    class Refusing(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), keywords=None):
            result = function(*args, **keywords or {})
            assert getattr(result, "dtype", None) != torch.float64, function
            return result

    for algorithm, settings in [
        (PPO, {"n_steps": 4, "n_epochs": 1, "normalize_returns": True}),
        (DQN, {"learning_starts": 4, "batch_size": 2, "prioritized": True}),
    ]:
        agent = algorithm(env := Thermal(), 0, hidden=(4,), normalize_observations=True, **settings)
        assert all(x.dtype != torch.float64 for x in agent.policy.learner.model.buffers())
        with Refusing():
            run(agent, env, StopAfterNSteps(4))
            agent.value(env.state())
        assert agent.policy.learner.updates


def test_a_postprocess_may_change_the_batch_in_place():
    def bonus(batch):
        batch.rewards += 7

    agent, batches = PPO(env := Thermal(), hidden=(4,), n_steps=4, postprocess=bonus), []
    agent.policy.learner.update = lambda batch: batches.append(batch) or 0.0
    run(agent, env, StopAfterNSteps(4))
    assert batches[0].rewards.tolist() == [7] * 4
    agent.postprocess = lambda batch: batch.rewards
    with pytest.raises(TypeError, match="postprocess must return a Batch"):
        run(agent, env, StopAfterNSteps(4))


@pytest.mark.parametrize("algorithm", [PPO, PQN])
def test_a_rollout_that_cannot_fit_in_memory_is_refused(algorithm):
    lanes = make_vec("CartPole-v1", 65_536, arrays=True)
    with pytest.raises(UsageError, match="limit.*Lower n_steps"):
        algorithm(lanes, n_steps=10**6)
    with pytest.raises(UsageError, match="limit.*Lower n_steps"):
        run(algorithm(Spaces.of(lanes), n_steps=10**6), lanes, StopAfterNSteps(1))


@pytest.mark.parametrize("huge", [MultiBinary(10**8), Dict(bits=MultiBinary((10**4, 10**4)))])
def test_too_many_bits_are_refused(huge):
    for spaces in (Spaces(Discrete(2), huge), Spaces(huge, Discrete(2))):
        with pytest.raises(UsageError, match="limit"):
            PPO(spaces)


def with_placeholder(placeholder, space=None):
    def observer(agent_obs):
        return {p: {"own_obs": o, "opponent_action": placeholder} for p, o in agent_obs.items()}

    game = TwoStepGameEnv()
    own = game.state_space(game.players()[0])
    spaces = space and Dict({"own_obs": own, "opponent_action": space})
    return ObservationFunctionEnv(game, observer, state_space=spaces)


@pytest.mark.parametrize("lanes", [None, 2])
@pytest.mark.parametrize(("placeholder", "space"), [(0, None), (0, Discrete(2)), ([0.0], None)])
def test_a_placeholder_of_one_number_gets_the_actions_index(placeholder, space, lanes):
    def one():
        return with_placeholder(placeholder, space)

    env, rollouts = one() if lanes is None else make_vec(one, lanes), []
    agent = PPO(env, hidden=(4,), n_steps=8, postprocess=FillInActions())
    prepare = agent.policy.learner.prepare
    agent.policy.learner.prepare = lambda batch: rollouts.append(batch) or prepare(batch)
    run(agent, env, StopAfterNSteps(8 * (lanes or 1)), seed=0)
    filled = FillInActions()(rollouts[0]).observations["opponent_action"]
    by_seat = rollouts[0].actions.reshape(8, 2, -1)
    assert np.array_equal(filled.reshape(by_seat.shape), by_seat[:, ::-1])
    assert filled.any() and agent.policy.learner.updates == 1


def test_a_placeholder_with_no_room_is_refused_before_a_step():
    agent = PPO(env := with_placeholder(np.zeros(5)), postprocess=FillInActions())
    with pytest.raises(UsageError, match=r"np.zeros\(2\)"):
        run(agent, env, StopAfterNSteps(1))


@pytest.mark.parametrize(
    ("algorithm", "settings"),
    [
        (PPO, {"hidden": (10**6, 10**6)}),
        (PPO, {"hidden": (60_000, 60_000)}),
        (PPO, {"hidden": (1,) * 5_000}),
        (PPO, {"n_epochs": 1e10}),
        (DQN, {"batch_size": 1e10}),
        (DQN, {"n_steps": 1e9}),
        (DQN, {"gradient_steps": 1e10}),
    ],
)
def test_huge_settings_are_refused(algorithm, settings):
    with pytest.raises(UsageError, match=f"{next(iter(settings))}.*limit"):
        algorithm(Tempting(), **settings)


@pytest.mark.parametrize("states", [Discrete(10**10), Discrete(10**7)])
def test_huge_spaces_are_refused(states):
    with pytest.raises(UsageError, match="limit"):
        SAC(Spaces(states, Box(-1, 1, (1,))), buffer_size=9)


@pytest.mark.parametrize("algorithm", [DQN, QLearning])
def test_a_header_that_claims_more_than_the_file_holds_is_refused(tmp_path, algorithm):
    algorithm(Spaces(Discrete(3), Discrete(2))).save(path := tmp_path / "agent")
    header, state, _ = archive.read(path, "agent")
    if algorithm is DQN:
        header["settings"]["hidden"] = [10_000, 10_000]
    else:
        header["spaces"]["state"]["n"] = 5 * 10**7
    archive.write(path, "agent", header, state)
    with pytest.raises(UsageError, match="far more weights than the file holds"):
        load(path)


class Named(Thermal):
    def act(self, action):
        self.picture = ("left", "right")[action]

    def state_space(self):
        return ["left", "right"]


@pytest.mark.parametrize("lanes", [None, 2])
@pytest.mark.parametrize(
    ("algorithm", "settings"),
    [(DQN, {"learning_starts": 4}), (PPO, {"n_steps": 4}), (QLearning, {})],
)
def test_listed_states_are_learned_from_and_saved(algorithm, settings, lanes, tmp_path):
    agent = algorithm(env := Named() if lanes is None else make_vec(Named, lanes), **settings)
    run(agent, env, StopAfterNSteps(8), seed=0)
    agent.save(tmp_path / "agent")
    assert agent.policy.learner.updates
    assert load(tmp_path / "agent").value("right") == pytest.approx(
        agent.value(["left", "right"])[1], abs=1e-6
    )
