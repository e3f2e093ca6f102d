import copy
import pickle

import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete, Tuple

from rlcore._base.checks import MistakeError, UsageError
from rlcore.envs import IllegalActionError
from rlcore.policies import Batch, Dataset, ReplayBuffer, Spaces, UniformSampler


def columns(**changes):
    """Two episodes: 0, 1, 2 (terminated) and 10, 11 (cut short)."""
    states = np.array([[0], [1], [2], [10], [11]], np.float32)
    return {
        "observations": states,
        "actions": [0, 1, 0, 2, 1],
        "rewards": [1, 2, 3, 4, 5],
        "next_observations": states + 1,
        "terminated": [0, 0, 1, 0, 0],
        "truncated": [0, 0, 0, 0, 0],
    } | changes


def test_episodes():
    data = Dataset(**columns())
    assert (len(data), data.n_episodes) == (5, 2)
    assert data.truncated.tolist() == [False] * 4 + [True]
    assert data.initial_rows.tolist() == [0, 3]
    assert data.episode_lengths.tolist() == [3, 2]
    assert data.episode_returns().tolist() == [6, 9]
    assert data.episode_returns(0.5).tolist() == [2.75, 6.5]
    assert data.past_actions.tolist() == [0, 0, 1, 2, 2]
    assert Spaces.of(data) == Spaces(Box(-np.inf, np.inf, (1,)), Discrete(3))


def test_a_gap_cuts_the_link_but_not_the_episode():
    data = Dataset(**columns(truncated=[1, 0, 0, 0, 0]), episode_ids=list("aaabb"))
    assert data.initial_rows.tolist() == [0, 3]
    assert data.buffer.followers.tolist() == [-1, 2, -1, 4, -1]


def test_the_buffer_is_the_one_that_adding_the_rows_would_give():
    data = Dataset(**columns())
    added = ReplayBuffer(data, 5)
    added.add(Batch(**{name: getattr(data, name) for name in columns()}))
    samplers = [UniformSampler(50, n_steps=3, gamma=0.5) for _ in range(2)]
    for sampler in samplers:
        sampler.seed(0)
    ours, theirs = samplers[0].sample(data.buffer), samplers[1].sample(added)
    for name, column in vars(ours).items():
        np.testing.assert_array_equal(column, getattr(theirs, name))
    assert ours.rewards.max() == 6.5


def test_the_buffer_shares_the_arrays_and_cannot_change_them():
    given = columns()
    data = Dataset(**given)
    assert np.shares_memory(data.buffer._columns["observations"], given["observations"])
    with pytest.raises(ValueError, match="read-only"):
        data.buffer.add(data.sample(1))
    data.rewards = data.rewards * 0
    assert not data.sample(20).rewards.any()


def test_sampling_is_seeded_and_rows_stay_whole():
    data = Dataset(**columns())
    batch = data.sample(64, 3)
    assert (batch.next_observations == batch.observations + 1).all()
    assert set(batch.indices) == set(range(5))
    for twin in (copy.deepcopy(data), pickle.loads(pickle.dumps(data))):
        assert twin.sample(64, 3).rewards.tolist() == batch.rewards.tolist()


def test_split_keeps_episodes_whole():
    states = np.arange(100.0)
    data = Dataset(states, states, states, states + 1, states % 10 == 9, states < 0)
    train, held = data.split(0.3, seed=1)
    assert (train.episode_lengths.tolist(), held.episode_lengths.tolist()) == ([10] * 7, [10] * 3)
    assert sorted([*train.rewards, *held.rewards]) == states.tolist()
    assert held.action_space() == data.action_space()
    assert data.split(0.3, seed=2)[1].rewards.tolist() != held.rewards.tolist()
    assert [len(part) for part in data.split(0.001)] == [90, 10]


def test_a_log_without_episodes_is_split_in_time():
    states = np.arange(10.0)
    data = Dataset(states, states, states, states + 1, states < 0, states == 3, has_episodes=False)
    train, held = data.split()
    assert held.rewards.tolist() == [8, 9]
    assert np.flatnonzero(train.truncated).tolist() == [3, 7]
    assert not data.truncated[7]


def test_nested_observations():
    tree = {"at": (np.arange(5), np.ones((5, 2)))}
    space = Dict(at=Tuple([Discrete(5), Box(0, 1, (2,))]))
    data = Dataset(**columns(observations=tree, next_observations=tree), state_space=space)
    batch = data.sample(4, 0)
    assert batch.observations["at"][0].tolist() == batch.indices.tolist()
    assert data.split()[0].observations["at"][1].dtype == np.float32


LEGAL = np.ones((5, 3), bool)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"rewards": [1, 2, np.nan, 4, 5]}, "Row 2 of rewards holds NaN"),
        ({"observations": np.full((5, 1), 1e300)}, "too large for float32"),
        ({"actions": [0, 1]}, "actions has 2 rows, but rewards has 5"),
        ({"next_observations": np.zeros((5, 2))}, r"next_observations has shape \(2,\)"),
        ({"terminated": [0, 0, 2, 0, 0]}, "Row 2 of terminated is 2"),
        ({"actions": list("abcde")}, "array of numbers"),
        ({"action_space": Discrete(2)}, r"Row 3 of actions is 2, which is not in Discrete\(2\)"),
        ({"actions": [0, 0.5, 0, 0, 0], "action_space": Discrete(2)}, "Row 1 of actions is 0.5"),
        ({"action_space": Box(0, 1.5, (1,))}, "Row 3 of actions"),
        ({"action_space": MultiDiscrete([3, 3])}, "is needed"),
        ({"masks": LEGAL}, "both masks and next_masks"),
        ({"masks": LEGAL, "next_masks": ~LEGAL}, "Row 0 of next_masks allows no action"),
        ({"state_names": ["a", "b"]}, "1 different names"),
    ],
)
def test_bad_columns_are_named(changes, message):
    with pytest.raises(MistakeError, match=message):
        Dataset(**columns(**changes))


def test_an_action_that_its_mask_forbids_is_refused():
    masks = LEGAL.copy()
    masks[3, 2] = False
    with pytest.raises(IllegalActionError, match="Row 3 takes the action 2"):
        Dataset(**columns(), masks=masks, next_masks=LEGAL)


def test_an_empty_dataset_says_what_was_dropped():
    with pytest.raises(UsageError, match="Dropped: 3 with holes"):
        Dataset([], [], [], [], [], [], dropped={"with holes": 3})
