"""No cast loses a value unnoticed, between an env and an agent's stores, `predict` or files."""

import contextlib
import json
import warnings

import numpy as np
import onnxruntime
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete

from rlcore import Agent, Dataset, StopAfterNSteps, load, run
from rlcore._base.checks import UsageError
from rlcore._persist.state import equal
from rlcore.algorithms import DQN, PPO
from rlcore.policies import Batch, OneStep, PrioritizedSampler, ReplayBuffer, Spaces, UniformSampler
from tests.probes import Anything

BYTES, FLOATS = Box(0, 255, (1,), np.uint8), Box(-np.inf, np.inf, (1,), np.float64)
LOSSY = [
    (BYTES, [0.9]),
    (BYTES, [300]),
    (BYTES, np.array([300])),
    (BYTES, np.array([-1])),
    (BYTES, [np.nan]),
    (Box(0, 1, (1,), bool), [0.5]),
    (Discrete(3), 1.5),
    (Discrete(3, dtype=np.int8), np.int64(257)),
    (MultiDiscrete([3]), [1.5]),
    (MultiBinary(1), [0.5]),
    (FLOATS, np.array([1e39])),
    (Dict(x=BYTES), {"x": [0.9]}),
]


@contextlib.contextmanager
def noticed():
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        with pytest.raises((UsageError, UserWarning)):
            yield


def rows(value):
    if isinstance(value, dict):
        return {key: rows(part) for key, part in value.items()}
    return np.array([value])


def row(**changes):
    given = {"observations": [[1]], "actions": [0], "rewards": [0.0], "next_observations": [[1]]}
    given |= {"terminated": [False], "truncated": [False]}
    return {name: np.array(value) for name, value in given.items()} | changes


@pytest.mark.parametrize(("space", "value"), LOSSY)
def test_an_observation_that_its_space_cannot_hold_is_noticed_everywhere(space, value):
    class Showing(Anything):
        def state(self):
            return value

    spaces = Spaces(space, Discrete(2))
    agent = DQN(spaces, hidden=(2,), buffer_size=4)
    columns = row(observations=rows(value), next_observations=rows(value))
    for use in (
        lambda: run(agent, Showing(space, Discrete(2))),
        lambda: agent.predict(value),
        lambda: agent.predict(rows(value)),
        lambda: ReplayBuffer(spaces, 4).add(Batch(**columns)),
        lambda: Dataset(**columns, state_space=space),
    ):
        with noticed():
            use()


@pytest.mark.parametrize(
    ("space", "value", "kept"),
    [(BYTES, [3.0], [3]), (Discrete(3), 2.0, 2), (FLOATS, np.array([0.1]), [np.float32(0.1)])],
)
def test_one_that_loses_nothing_but_rounding_passes(space, value, kept):
    spaces = Spaces(space, Discrete(2))
    buffer = ReplayBuffer(spaces, 4)
    buffer.add(Batch(**row(observations=rows(value), next_observations=rows(value))))
    assert buffer[:].observations.tolist() == [kept]
    assert DQN(spaces, hidden=(2,), buffer_size=4).predict(value) in (0, 1)


@pytest.mark.parametrize(
    "changes",
    [
        {"actions": np.array([0.5])},
        {"rewards": np.array([1e39])},
        {"terminated": np.array([0.5])},
        {"next_observations": np.array([[1, 2]])},
        {"next_observations": None},
        {"masks": np.array([[True]])},
    ],
    ids=str,
)
def test_a_row_that_does_not_fit_leaves_the_buffer_as_it_was(changes):
    buffer = ReplayBuffer(Spaces(BYTES, Discrete(2)), 1)
    buffer.add(Batch(**row(observations=np.array([[7]]), masks=np.ones((1, 2), bool))))
    before = buffer.state_dict()
    with noticed():
        buffer.add(Batch(**row(**changes)))
    assert equal(buffer.state_dict(), before)


def test_one_number_is_not_spread_over_a_row():
    with pytest.raises(UsageError, match=r"observations have the shape \(1, 1\).*\(1, 4\)"):
        ReplayBuffer(Spaces(Box(0, 1, (4,)), Discrete(2)), 4).add(Batch(**row()))


def test_rows_that_were_never_added_are_not_read():
    buffer = ReplayBuffer(Spaces(BYTES, Discrete(2)), 9)
    for reward in (1.0, 2.0):
        buffer.add(Batch(**row(rewards=np.array([reward]))), np.array([0]))
    assert buffer[[-1, 0]].rewards.tolist() == [2, 1] and buffer[[False, True]].rewards == [2]
    with pytest.raises(IndexError):
        buffer[[2]]
    with pytest.raises(UsageError, match="2 streams for 1"):
        buffer.add(Batch(**row()), [0, 1])


@pytest.mark.parametrize("action", [[0.9], [300], np.array([-1])], ids=str)
def test_an_action_that_its_space_cannot_hold_is_not_recorded_as_another(action):
    with noticed():
        run(Agent(lambda env: action, OneStep()), Anything(FLOATS, BYTES))
    with noticed():
        Dataset(**row(actions=rows(action)), action_space=BYTES)


def test_whole_actions_are_rounded_and_do_not_wrap_round():
    spaces = Spaces(FLOATS, BYTES)
    assert spaces.decode(np.array([[-1.2], [0.999], [1.2]])).tolist() == [[0], [255], [255]]
    every = np.arange(256, dtype=np.uint8)[:, None]
    assert (spaces.decode(spaces.encode(every)) == every).all()
    wide = Spaces(FLOATS, Discrete(120, start=-100, dtype=np.int8))
    assert wide.encode(np.int8([19])) == [119] and wide.decode(np.array([119])).dtype == np.int8
    with noticed():
        wide.encode(np.array([1.5]))


def test_values_that_float32_cannot_tell_apart_are_noticed():
    stamps = 1.7e9 + np.arange(3.0)
    box = Box(np.array([0, 1.7e9]), np.array([1, 1.7e9 + 60]), dtype=np.float64)
    with pytest.raises(UsageError, match="Entry 1 of .*Subtract an offset"):
        Spaces.of(Anything(box, Discrete(2)))
    with pytest.warns(UserWarning, match="observations runs from 1700000000 to 1700000002"):
        Dataset(stamps, [0] * 3, [0] * 3, stamps, [0] * 3, [0] * 3)
    Dataset(stamps - 1.7e9, [0] * 3, [0.1] * 3, stamps * 0 + 1.7e9, [0] * 3, [0] * 3)


def test_masked_entries_are_not_read():
    with pytest.raises(UsageError, match="rewards has masked entries"):
        Dataset(**row(rewards=np.ma.array([1.0], mask=[True])))


def test_new_ends_make_new_episodes():
    data = Dataset(*[np.zeros(4)] * 6)
    data.terminated = [0, 1, 0, 0]
    assert data.episode_lengths.tolist() == [2, 2]
    assert data.buffer.followers.tolist() == [1, -1, 3, -1]


@pytest.mark.parametrize(
    "space", [Discrete(2, dtype=np.int32), MultiDiscrete([2, 3], np.uint8)], ids=repr
)
def test_a_spaces_dtype_lasts_through_agent_files_and_onnx(space, tmp_path):
    env = Anything(space, space)
    agent = PPO(env, seed=0, hidden=(2,), n_steps=4)
    run(agent, env, StopAfterNSteps(4), seed=0)
    agent.save(tmp_path / "agent")
    loaded, states = load(tmp_path / "agent"), np.zeros((3, *space.shape), space.dtype)
    spaces = loaded.policy.spaces
    assert spaces.state.dtype == spaces.action.dtype == loaded.predict(states).dtype == space.dtype
    loaded.export(tmp_path / "agent.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "agent.onnx")
    assert session.run(None, {"observation": states})[0].dtype == space.dtype
    described = json.loads(session.get_modelmeta().custom_metadata_map["action_space"])
    assert described["dtype"] == space.dtype.name


def test_an_agent_whose_file_lost_that_dtype_still_fits_its_env():
    narrow = Discrete(2, dtype=np.int32)
    agent = DQN(Spaces(Discrete(2), Discrete(2)), hidden=(2,), buffer_size=9)
    run(agent, Anything(narrow, narrow))
    assert agent.policy.learner.steps == 5


@pytest.mark.parametrize("errors", [torch.tensor(1.0), torch.tensor([1.0, torch.nan])], ids=str)
def test_priorities_need_a_finite_error_for_each_row(errors):
    buffer, sampler = ReplayBuffer(Spaces(BYTES, Discrete(2)), 4), PrioritizedSampler(2)
    buffer.add(Batch(**row()))
    with pytest.raises(UsageError, match="one finite number"):
        sampler.reprioritize(sampler.sample(buffer).indices, errors)


def test_a_return_costs_no_more_steps_than_its_episode_has(monkeypatch):
    buffer, reads = ReplayBuffer(Spaces(BYTES, Discrete(2)), 4), []
    buffer.add(Batch(**row()))
    column = buffer.column
    monkeypatch.setattr(buffer, "column", lambda *args: reads.append(1) or column(*args))
    assert UniformSampler(1, 1_000, 0.5).sample(buffer).discounts == [0.5] and len(reads) < 20
