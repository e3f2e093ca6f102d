"""`AbstractEnv`: what a subclass inherits, legal actions, and spaces."""

import json

import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete, MultiDiscrete

from rlcore import RandomPolicy, StopAfterNSteps, run
from rlcore._base import trees
from rlcore._base.checks import UsageError
from rlcore.envs import (
    FULL_ACTION_SET,
    MINIMAL_ACTION_SET,
    SEQUENTIAL,
    AbstractEnv,
    IllegalActionError,
    make_vec,
    spaces,
)
from tests.envs.toys import SPACES, Counter, Masked, Noise, assert_twins, restored, started


class Listed(Counter):
    def __init__(self, legal, actions):
        super().__init__(actions=actions)
        self.legal = legal

    def legal_action_space(self):
        return self.legal


def test_what_is_inherited():
    env = Counter(1)
    assert (env.is_truncated(), env.is_done(), env.info(), env.render()) == (False, False, {}, None)
    assert (env.lane, env.players(), env.dynamic_style) == (0, (), SEQUENTIAL)
    assert env.action_style is MINIMAL_ACTION_SET and env.legal_action_space() == [0, 1, 2]
    assert env.child(0).is_done() and not env.is_done() and env.unwrapped is env
    with pytest.raises(UsageError, match="has no players"):
        env.view("a")


def test_a_missing_method_is_named():
    with pytest.raises(NotImplementedError, match=r"must define `def act\(self, action\)`"):
        AbstractEnv().act(0)


@pytest.mark.parametrize("legal", [[2, 0], (0, 2), {0, 2}, np.array([0, 2]), range(0, 3, 2)])
def test_the_mask_follows_from_any_collection_of_legal_actions(legal):
    env = Listed(legal, Discrete(4, start=-1))
    assert env.action_style is FULL_ACTION_SET
    assert env.legal_action_space_mask().tolist() == [False, True, False, True]


def test_the_mask_follows_from_a_smaller_space():
    assert Listed(Discrete(2, start=1), Discrete(3)).legal_action_space_mask().tolist() == [0, 1, 1]


@pytest.mark.parametrize("lanes", [False, True])
def test_a_mask_counts_from_the_spaces_start(lanes):
    env = Masked([1, 0, 0], actions=Discrete(3, start=-1))
    assert env.legal_action_space() == [-1]
    run(RandomPolicy(), make_vec(lambda: env, 1) if lanes else env)
    assert env.received == [-1] * 3


def test_multidiscrete_masks_lie_end_to_end():
    space = MultiDiscrete([2, 3], start=[0, 5])
    legal = Masked([0, 1, 1, 0, 1], actions=space).legal_action_space()
    assert [action.tolist() for action in legal] == [[1, 5], [1, 7]]
    assert [1, 7] in legal and [1, 6] not in legal
    assert Listed([(1, 5), (1, 7)], space).legal_action_space_mask().tolist() == [0, 1, 1, 0, 1]


def test_a_subclass_narrows_its_parent_by_the_other_method():
    class Fewer(Masked):
        def legal_action_space(self):
            return super().legal_action_space()[1:]

    assert Fewer([1, 0, 1]).legal_action_space_mask().tolist() == [False, False, True]


def test_a_mixin_restricts_actions():
    class OnlyOne:
        def legal_action_space(self):
            return [1]

    class Mixed(OnlyOne, Counter):
        pass

    assert Mixed().action_style is FULL_ACTION_SET
    assert Mixed().legal_action_space_mask().tolist() == [False, True, False]


@pytest.mark.parametrize("lanes", [False, True])
def test_the_legal_set_of_a_box_is_a_space(lanes):
    env = Listed(Box(0.5, 1, (1,)), Box(-1, 1, (1,)))
    played = make_vec(lambda: env, 1) if lanes else env
    run(RandomPolicy(), played, seed=0)
    assert min(env.received) >= 0.5
    with pytest.raises(IllegalActionError, match="not legal now"):
        run(lambda env: np.zeros(1), played)


@pytest.mark.parametrize("lanes", [False, True])
@pytest.mark.parametrize("action", [1, 3, -1, 0.5, None, "0", np.int64(1), [0]])
def test_an_illegal_action_never_reaches_the_env(action, lanes):
    env = Masked([1, 0, 1])
    with pytest.raises(IllegalActionError):
        run(lambda env: action, make_vec(lambda: env, 1) if lanes else env)
    assert env.received == []


@pytest.mark.parametrize(
    ("env", "message"),
    [
        (Masked([0, 0]), "mask is empty"),
        (Masked([1, 1], actions=Discrete(3)), r"needs a mask of shape \(3,\)"),
        (Masked([1, 1, 0, 0], actions=MultiDiscrete([2, 2])), "mask is empty"),
        (Listed([3], Discrete(3)), "not within the action space"),
        (Listed([True, False], Discrete(2)), "must list actions"),
        (Listed([0, 0, 1, 1], Discrete(4)), "must list actions"),
        (Listed(np.array([0.0, 1.0, 1.0]), Discrete(3)), "must list actions"),
        (Listed([1, 1], [1, 0]), "must list actions"),
        (Listed([], Box(0, 1, (1,))), "no action is legal"),
        (Listed(Box(0, 2, (1,)), Box(0, 1, (1,))), "not within the action space"),
        (Listed([(0, 0), (1, 1)], MultiDiscrete([2, 2])), "every combination"),
        (Listed(None, Discrete(3)), r"legal_action_space\(\) gave None"),
        (Masked([1], actions=Box(0, 1, (1,))), "A mask covers Discrete and MultiDiscrete"),
    ],
)
def test_bad_legal_actions_are_explained(env, message):
    with pytest.raises(UsageError, match=message):
        run(RandomPolicy(), env)


@pytest.mark.parametrize("kind", SPACES)
def test_every_kind_of_space_is_sampled_stacked_and_saved(kind):
    space, rng = SPACES[kind], np.random.default_rng(0)
    values = [spaces.sample(space, rng), spaces.placeholder(space)]
    assert all(spaces.contains(space, v) and spaces.conform(space, v) in space for v in values)
    assert all(map(trees.same, values, spaces.unstack(space, spaces.stack(space, values))))
    assert spaces.from_json(json.loads(json.dumps(spaces.to_json(space)))) == space
    assert spaces.contains(spaces.infer(values[0]), values[0])
    assert not spaces.contains(space, None)


@pytest.mark.parametrize("lanes", [False, True])
@pytest.mark.parametrize("kind", SPACES)
def test_every_kind_of_space_is_played(kind, lanes):
    env = Noise(SPACES[kind], actions=SPACES[kind])
    run(RandomPolicy(), make_vec(lambda: env, 1) if lanes else env, StopAfterNSteps(3), seed=0)
    assert [spaces.contains(SPACES[kind], action) for action in env.received] == [True] * 3


def test_a_users_env_is_copied_and_restored_with_its_generator(tmp_path):
    env = started(Noise(SPACES["dict"]), steps=2)
    assert_twins(env, env.copy(), restored(env, Noise(SPACES["dict"]), tmp_path))


@pytest.mark.parametrize("legal", [[1, 1], [0, 1, 1, 0], [0, 2, 2]])
def test_a_list_of_actions_may_repeat_one(legal):
    mask = Listed(legal, Discrete(3)).legal_action_space_mask()
    assert set(mask.nonzero()[0]) == set(legal)
