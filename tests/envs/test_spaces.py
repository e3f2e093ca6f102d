"""Spaces come back from a file as they were, and no cast loses a value unnoticed."""

import json

import numpy as np
import pytest
from gymnasium import spaces as gym
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple

from rlcore import RandomPolicy, StopAfterNSteps, run
from rlcore._base.checks import UsageError
from rlcore.envs import check_env, make_vec, masks, spaces, to_gymnasium
from rlcore.wrappers import FlattenStateEnv, StackFramesEnv, StateTransformedEnv
from tests.envs.toys import SPACES, Counter, Masked

BYTES = Box(0, 255, (1,), np.uint8)
KINDS = [
    *SPACES.values(),
    *(Discrete(3, start=2, dtype=kind) for kind in (np.int32, np.uint8, np.uint64)),
    MultiDiscrete([[2, 3], [4, 5]], np.int8, start=[[1, -1], [0, 2]]),
    MultiBinary([3]),
    MultiBinary([2, 3]),
    Box(-np.inf, np.inf, (), np.float64),
    Box(0, np.inf, (2,), np.int32),
    Box(np.array([-np.inf, 0.1], np.float16), np.array([1, np.inf], np.float16), dtype=np.float16),
    Box(0, 1, (2,), bool),
    Box(0, 1, (0, 3)),
    Box(0, 2**63 - 2, (1,), np.int64),
    Dict([("z", Discrete(2)), (3, Discrete(3)), (("a", 1), Discrete(4, dtype=np.int16))]),
    gym.Text(5, min_length=2, charset="zéa"),
    gym.Sequence(Discrete(2), stack=True),
    gym.OneOf([Discrete(2), Box(0, 1, (1,))]),
    gym.Graph(Box(0, 1, (2,)), Discrete(3)),
    gym.Graph(Discrete(3), None),
]


@pytest.mark.parametrize("space", KINDS, ids=str)
def test_a_space_comes_back_as_it_was(space):
    back = spaces.from_json(json.loads(json.dumps(spaces.to_json(space), sort_keys=True)))
    assert back == space and back.dtype == space.dtype
    assert list(back.spaces) == list(space.spaces) if isinstance(space, Dict) else True
    drawn = [repr(spaces.sample(each, np.random.default_rng(0))) for each in (back, space)]
    assert drawn[0] == drawn[1]


def test_a_space_that_can_not_be_saved_or_read_says_so():
    with pytest.raises(UsageError, match="none of Gymnasium's own"):
        spaces.to_json(Tuple([gym.Space()]))
    for damaged in ({"type": "Ball"}, {"type": "Discrete", "n": -1, "start": 0}, {}, None, [1]):
        with pytest.raises(UsageError, match="can't be read"):
            spaces.from_json(damaged)
    with pytest.raises(UsageError, match="the limit is"):
        spaces.from_json(spaces.to_json(BYTES) | {"shape": [10**6, 10**6]})


@pytest.mark.parametrize("kind", [np.int8, np.int32, np.uint8, np.uint64])
def test_narrow_integer_actions_are_played(kind):
    space = Discrete(3, start=1, dtype=kind)
    assert spaces.contains(space, np.int64(3)) and not spaces.contains(space, np.int64(257))
    assert spaces.contains(MultiDiscrete([2, 2], kind), [1, 0])
    env = Masked([1, 0, 1], actions=space, length=99)
    check_env(env, steps=5)
    run(lambda env: np.int64(env.legal_action_space()[-1]), env, StopAfterNSteps(2))
    assert env.received == [3, 3]


def showing(value, space=BYTES):
    return StateTransformedEnv(Counter(), lambda state: value, space)


CASTS = {
    "lanes": lambda value: make_vec(lambda: showing(value), 2).reset(),
    "frames": lambda value: StackFramesEnv(showing(value), 2).state(),
    "flattened": lambda value: FlattenStateEnv(showing({"x": value}, Dict(x=BYTES))).state(),
    "exported": lambda value: to_gymnasium(showing(value)).reset(),
}


@pytest.mark.parametrize("cast", CASTS.values(), ids=CASTS)
def test_a_cast_that_loses_a_value_says_so(cast):
    cast(np.array([3.0]))
    for beyond in (0.9, 300, -1, np.nan, np.inf, 256.0):
        with pytest.raises(UsageError, match="uint8"):
            cast(np.array([beyond]))


def test_each_kind_of_space_keeps_its_values():
    for space, value in [(Box(-np.inf, np.inf, ()), 1e40), (Box(0, 1, (), bool), 2), (BYTES, 1j)]:
        with pytest.raises(UsageError, match="does not fit"):
            spaces.cast(space, value)
    for space, value in [(Discrete(3), 1.5), (MultiBinary(1), [0.5]), (MultiDiscrete([3]), [1.2])]:
        with pytest.raises(UsageError, match="does not fit"):
            spaces.conform(space, value)
    assert spaces.cast(Box(-np.inf, np.inf, (3,)), [np.inf, 1e-60, 0.1])[:2].tolist() == [np.inf, 0]


@pytest.mark.parametrize(
    ("sizes", "mask", "legal"),
    [
        ([3, 3], np.array([[1, 0, 0], [0, 0, 1]]), [0, 2]),
        ([3, 3], [[True, False, False], [False, False, True]], [0, 2]),
        ([2, 3], np.array([[0, 1, 0], [0, 0, 1]], bool), [1, 2]),
        ([2, 3], (np.int8([0, 1]), np.int8([0, 0, 1])), [1, 2]),
        ([[2, 2], [2, 2]], np.eye(2)[[[0, 1], [1, 0]]], [[0, 1], [1, 0]]),
        ([[2, 1], [1, 2]], (([0, 1], [1]), ([1], [1, 0])), [[1, 0], [0, 0]]),
    ],
)
def test_a_mask_may_have_a_row_for_each_part(sizes, mask, legal):
    class Rows(Counter):
        def legal_action_space_mask(self):
            return mask

    env, lanes = (
        Rows(9, actions=MultiDiscrete(sizes)),
        make_vec(lambda: Rows(9, actions=MultiDiscrete(sizes)), 2),
    )
    check_env(env, steps=3)
    run(RandomPolicy(), env, StopAfterNSteps(6), seed=0)
    run(RandomPolicy(), lanes, StopAfterNSteps(6), seed=0)
    played = env.received + lanes.get_attr("received")[1]
    assert [action.tolist() for action in played] == [legal] * 9


@pytest.mark.parametrize("mask", [np.ones((3, 2)), np.ones((2, 3)), ([1, 1, 1], [1, 1]), None, []])
def test_rows_that_do_not_match_the_parts_are_refused(mask):
    with pytest.raises(UsageError, match=r"a row for each part, of lengths \[2, 3\]"):
        masks.as_mask(MultiDiscrete([2, 3]), mask)
