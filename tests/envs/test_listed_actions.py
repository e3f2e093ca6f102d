"""A list, tuple or range as `action_space()`."""

import dataclasses
import enum
import json
import sys
from collections import namedtuple

import numpy as np
import pytest
from gymnasium.spaces import Discrete
from gymnasium.utils.env_checker import check_env as gymnasium_check

from rlcore import IllegalActionError, RandomPolicy, StopAfterNSteps, run
from rlcore._base.checks import UsageError, UsageTypeError
from rlcore.envs import as_env, check_env, make_vec, masks, spaces, to_gymnasium, to_pettingzoo
from rlcore.hooks import Checkpoint
from rlcore.wrappers import (
    AbstractEnvWrapper,
    ActionTransformedEnv,
    LegalActionsEnv,
    RepeatActionEnv,
    StateCachedEnv,
)
from tests.envs.toys import Counter, Masked, Shifts

Move = namedtuple("Move", "x y")
Side = enum.Enum("Side", "LEFT MIDDLE RIGHT")


@dataclasses.dataclass
class Bid:
    amount: int


LISTS = {
    "names": ["left", "stay", "right"],
    "tuples": ((0, 1), (1, 0), (1, 1)),
    "range": range(10, 0, -4),
    "mixed": [None, "pass", (1, "a")],
    "flags": [True, None, False],
    "floats": [-0.5, 0.0, 0.5],
    "records": [Move(0, 1), Move(1, 0), Move(1, 1)],
    "enums": list(Side),
    "unhashable": [Bid(1), Bid(2), Bid(3)],
    "dicts": [{"go": 1}, {"go": 2}, {}],
    "arrays": list(np.eye(3, dtype=np.float32)),
}
each_list = pytest.mark.parametrize("actions", LISTS.values(), ids=LISTS)


class Endless(Masked):
    def __init__(self, actions):
        super().__init__([1, 0, 1], actions=actions, length=99)


def shown(actions):
    return {repr(action) for action in actions}


@each_list
def test_the_members_are_played_and_masks_run_over_them_in_order(actions):
    env, free = Endless(actions), Counter(99, actions=actions)
    assert list(map(repr, env.legal_action_space())) == [repr(actions[0]), repr(actions[2])]
    for each in (env, free):
        check_env(each, steps=5)
        run(RandomPolicy(), StateCachedEnv(each), StopAfterNSteps(40), seed=0)
    assert shown(env.received) == shown(actions[::2]) and shown(free.received) == shown(actions)
    with pytest.raises(IllegalActionError, match="not legal now"):
        run(lambda env: actions[1], env)
    with pytest.raises(IllegalActionError, match="member itself"):
        run(lambda env: 7, free)


@each_list
def test_the_mask_follows_from_the_legal_members(actions):
    class Listing(Counter):
        def legal_action_space(self):
            return [self.action_space()[2], actions[0]]

    assert Listing(actions=actions).legal_action_space_mask().tolist() == [True, False, True]


@each_list
def test_lanes_get_members(actions):
    lanes = make_vec(lambda: Endless(actions), 2)
    run(RandomPolicy(), lanes, StopAfterNSteps(60), seed=0)
    assert [shown(each) for each in lanes.get_attr("received")] == [shown(actions[::2])] * 2
    assert shown(lanes[1].legal_action_space()) == shown(actions[::2])
    with pytest.raises(IllegalActionError, match="lane 0"):
        run(lambda env: actions[1], lanes)


def test_workers_get_members_from_the_rows_of_an_array():
    with make_vec(lambda: Counter(actions=[(0, 1), (1, 0)]), 2, processes=1) as lanes:
        lanes.reset()
        lanes.act(np.array([[1, 0], [0, 1]]))
        assert lanes.get_attr("received") == [[(1, 0)], [(0, 1)]]


@each_list
def test_a_list_comes_back_from_json_with_its_types(actions):
    space = Counter(actions=actions).action_space()
    back = spaces.from_json(json.loads(json.dumps(spaces.to_json(space))))
    assert back == space and list(map(repr, back)) == list(map(repr, actions))
    assert back.encode(back.decode([2, 0])).tolist() == [2, 0]


def test_the_space_reads_as_the_list_did():
    space = Counter(actions=["a", "b"]).action_space()
    assert space == ["a", "b"] and space != ["b", "a"] and space != Discrete(2)
    assert (len(space), space[-1], space.index("b"), space + ["c"]) == (2, "b", 1, [*"abc"])  # noqa: RUF005
    assert space.sample(np.array([0, 1], np.int8)) == "b"
    assert [Counter(actions=[one]).action_space()[0] is one for one in (1, True)] == [True, True]
    assert Counter(actions=range(10**12)).action_space().index(np.int64(7)) == 7
    assert "a" not in Counter(actions=range(10**12)).action_space()


def test_a_list_that_can_not_serve_is_refused():
    with pytest.raises(UsageError, match="'a' is listed twice"):
        Counter(actions=["a", "b", "a"]).action_space()
    with pytest.raises(UsageTypeError, match="or a list of the actions"):
        run(RandomPolicy(), Counter(actions={"a", "b"}))
    with pytest.raises(UsageError, match="Can't save <built-in function min>"):
        spaces.to_json(Counter(actions=[min, max]).action_space())


def test_wrappers_speak_in_members():
    class WithPass(AbstractEnvWrapper):
        def action_space(self):
            return [*self.env.action_space(), "pass"]

        def act(self, action):
            self.env.act("left" if action == "pass" else action)

    names = ["left", "right"]
    for wrap, expected in [
        (lambda env: ActionTransformedEnv(env, lambda i: names[i], Discrete(2)), {*names}),
        (lambda env: ActionTransformedEnv(env, str.lower, ["RIGHT"]), {"right"}),
        (lambda env: LegalActionsEnv(RepeatActionEnv(env, 2), lambda env: [1, 0]), {"left"}),
        (WithPass, {*names}),
    ]:
        inner = Counter(99, actions=names)
        run(RandomPolicy(), wrap(inner), StopAfterNSteps(30), seed=0)
        assert set(inner.received) == expected
    named = ActionTransformedEnv(Masked([0, 1]), names.index, names)
    assert named.legal_action_space() == ["right"]
    numbers = ActionTransformedEnv(Masked([0, 1], actions=names), names.__getitem__, Discrete(2))
    assert numbers.legal_action_space() == [1]


def test_other_libraries_get_the_members_places():
    inner = Endless(LISTS["names"])
    exported = to_gymnasium(inner)
    assert exported.action_space == Discrete(3)
    gymnasium_check(to_gymnasium(Counter(actions=LISTS["tuples"])), skip_render_check=True)
    exported.reset()
    assert exported.step(np.int64(2))[4]["action_mask"].tolist() == [1, 0, 1]
    assert inner.received == ["right"]
    with pytest.raises(UsageError, match="numbered 0 to 2"):
        exported.step(-1)


@pytest.mark.parametrize("takes_turns", [False, True])
def test_a_game_with_a_list_for_each_player(takes_turns):
    class Named(Shifts):
        def action_space(self, player=None):
            return [f"{player} waits", None]

        def act(self, action):
            got.update(action.values() if isinstance(action, dict) else [action])
            self.t += 1

    if takes_turns:
        Named.current_player = lambda self: "ab"[self.t % 2]
    for wrap in (as_env, lambda game: as_env(to_pettingzoo(game))):
        got = set()
        run(RandomPolicy(), wrap(Named(a=(0, 4), b=(0, 4))), StopAfterNSteps(40), seed=0)
        assert got == {"a waits", "b waits", None}


def test_an_env_that_keeps_its_space_resumes(tmp_path):
    def play(folder, *stops):
        for steps in stops:
            env = Counter(99, actions=LISTS["mixed"])
            env.actions = env.action_space()
            run(RandomPolicy(), env, StopAfterNSteps(steps), Checkpoint(folder, every=5), seed=0)
        assert env.action_space() == LISTS["mixed"]
        return env.received

    assert play(tmp_path / "cut", 10, 20) == play(tmp_path / "whole", 20)


@pytest.mark.parametrize(
    ("states", "space"),
    [(range(4), Discrete(4)), (range(2, 6), Discrete(4, start=2)), (["a", "b", "c", "d"], None)],
)
def test_states_may_be_listed_too(states, space):
    class Named(Counter):
        def state(self):
            return states[self.t]

        def state_space(self):
            return states

    check_env(Named(), steps=9)
    (lanes := make_vec(Named, 2)).reset()
    lanes.act([0, 0])
    assert lanes.state_space() == (space or states) and lanes[1].state() == states[1]


def test_a_mask_over_many_listed_tuples_takes_no_python_call_for_each():
    space, calls = spaces.Choices([(i // 100, i % 100) for i in range(10_000)]), []
    legal = space[::2]
    sys.setprofile(lambda frame, event, arg: calls.append(event))
    try:
        found = masks.legal_from_mask(space, masks.mask_from_legal(space, legal))
    finally:
        sys.setprofile(None)
    assert found == legal and len(calls) < 200
