"""Known answers for each built-in wrapper."""

import threading

import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete, MultiDiscrete, Sequence
from hypothesis import given, settings
from hypothesis import strategies as st

from rlcore import RandomPolicy, run
from rlcore._base.checks import UsageError, UsageTypeError
from rlcore.envs import (
    FULL_ACTION_SET,
    MINIMAL_ACTION_SET,
    IllegalActionError,
    RockPaperScissorsEnv,
    TicTacToeEnv,
    make,
)
from rlcore.wrappers import (
    ActionTransformedEnv,
    FlattenStateEnv,
    LegalActionsEnv,
    MaxTimeoutEnv,
    RepeatActionEnv,
    RewardOverriddenEnv,
    RewardTransformedEnv,
    StackFramesEnv,
    StateCachedEnv,
    StateTransformedEnv,
)
from tests.envs.toys import SPACES, Counter, Masked, Noise, Shifts, assert_twins, started


def after(env, *actions):
    env.reset()
    for action in actions:
        env.act(action)
    return env


def test_a_timeout_truncates_every_episode_and_never_terminates():
    env = MaxTimeoutEnv(Counter(9), 2)
    for _ in range(2):
        assert not after(env, 0).is_done()
        env.act(0)
        assert (env.is_truncated(), env.is_terminated(), env.is_done()) == (True, False, True)


def test_a_timeout_truncates_only_the_players_still_in_the_game():
    env = after(MaxTimeoutEnv(Shifts(a=(0, 1), b=(0, 9)), 2), {"a": 0, "b": 0}, {"b": 0})
    assert (env.is_truncated("a"), env.is_truncated("b"), env.is_done()) == (False, True, True)


def test_limits_come_from_the_script_and_progress_from_the_state():
    env = MaxTimeoutEnv(Counter(9), 3)
    env.load_state_dict(after(MaxTimeoutEnv(Counter(9), 2), 0, 0).state_dict())
    assert not env.is_done() and env.child(0).is_done()


@pytest.mark.parametrize("wrapper", [MaxTimeoutEnv, RepeatActionEnv, StackFramesEnv])
@pytest.mark.parametrize("n", [0, -1, 1.5, "3"])
def test_counts_are_checked(wrapper, n):
    with pytest.raises((UsageError, UsageTypeError), match="whole number of at least 1"):
        wrapper(Counter(), n)


@pytest.mark.parametrize("wrapper", [RewardTransformedEnv, StateTransformedEnv, LegalActionsEnv])
def test_functions_are_checked(wrapper):
    with pytest.raises(UsageTypeError, match="must be a function"):
        wrapper(Counter(), 3)
    with pytest.raises(UsageTypeError, match="Expected an env"):
        wrapper(abs, Counter())


def test_repeating_stops_at_the_end_of_the_episode():
    env = after(RepeatActionEnv(Counter(2), 4), 0)
    assert (env.state(), env.reward()) == (2, 2)


def test_repeating_stops_when_the_action_turns_illegal():
    env = after(RepeatActionEnv(Masked([1, 1], [1, 1], [0, 1], length=9), 4), 0)
    assert (env.received, env.reward(), env.is_done()) == ([0, 0], 2, False)


def test_repeating_stops_when_the_players_change():
    env = after(RepeatActionEnv(Shifts(a=(0, 9), b=(2, 9)), 4), {"a": 0})
    assert (env.t, env.reward()) == (2, {"a": 2, "b": 0})


def test_repeating_refuses_turns():
    with pytest.raises(UsageError, match="take turns"):
        RepeatActionEnv(TicTacToeEnv(), 2)


def test_a_reward_function_runs_once_a_step():
    counts = iter(range(10, 99))
    env = after(RewardTransformedEnv(Counter(), lambda r: r + next(counts)), 0, 0)
    assert (env.reward(), env.reward()) == (12, 12)
    assert after(RewardOverriddenEnv(Counter(), lambda e: -e.state()), 0, 0).reward() == -2


def test_a_step_cost_spares_absent_players():
    env = RewardTransformedEnv(Shifts(a=(0, 1), b=(0, 9), c=(5, 9)), lambda r: r - 3)
    after(env, {"a": 0, "b": 0}, {"b": 0})
    assert [env.reward(player) for player in "abc"] == [0, -2, 0]


def test_an_overridden_reward_counts_each_step_once():
    env = RewardTransformedEnv(TicTacToeEnv(), lambda reward: 1)
    env = after(RewardOverriddenEnv(env, lambda view: view.reward() * (view.player == "X")), 0, 1)
    assert (env.view("X").reward(), env.view("O").reward()) == (2, 0)


def test_the_mask_follows_reversed_actions():
    env = ActionTransformedEnv(Masked([1, 1, 0]), lambda a: 2 - a)
    assert env.legal_action_space_mask().tolist() == [False, True, True]
    assert after(env, 2).received == [0]


def test_the_mask_follows_into_another_space():
    env = ActionTransformedEnv(Masked([0, 1, 1]), lambda a: abs(a), Discrete(6, start=-3))
    assert env.legal_action_space() == [-2, -1, 1, 2]
    env = ActionTransformedEnv(Masked([0, 0, 1, 1]), lambda a: a @ [2, 1], MultiDiscrete([2, 2]))
    assert env.legal_action_space_mask().tolist() == [False, True, True, True]
    env.masks = ([1, 0, 0, 1],)
    with pytest.raises(UsageError, match="use a Discrete space"):
        env.legal_action_space_mask()


def test_a_mask_that_can_not_follow_is_an_error():
    env = ActionTransformedEnv(Masked([0, 1]), lambda a: int(a[0] > 0), Box(-1, 1, (1,)))
    with pytest.raises(UsageError, match="too many to try"):
        run(RandomPolicy(), env)


def test_discretised_actions_are_checked_before_they_reach_the_env():
    torques = np.array([[-2.0], [2.0], [7.0]], np.float32)
    env = after(ActionTransformedEnv(make("Pendulum-v1"), torques.__getitem__, Discrete(3)), 1)
    assert env.action_style is MINIMAL_ACTION_SET and env.last_u == 2
    with pytest.raises(IllegalActionError, match="turned the action 2 into"):
        env.act(2)


def test_each_players_action_is_transformed():
    by_player = {0: Discrete(3), 1: Discrete(2)}
    env = ActionTransformedEnv(RockPaperScissorsEnv(), lambda a: 2 - a, by_player)
    assert after(env, {0: 0, 1: 1}).picks == [2, 1] and env.action_space(1) == Discrete(2)
    with pytest.raises(UsageError, match="no entry for player 1"):
        ActionTransformedEnv(RockPaperScissorsEnv(), abs, {0: Discrete(3)})
    with pytest.raises(UsageTypeError, match="must be a Gymnasium space"):
        ActionTransformedEnv(Counter(), abs, 3)


def test_legal_actions_narrow_and_never_widen():
    env = LegalActionsEnv(Masked([1, 1, 0]), lambda env: [0, 1, 1])
    assert env.legal_action_space() == [1]
    assert LegalActionsEnv(Counter(), lambda env: [0, 1, 1]).action_style is FULL_ACTION_SET
    env = LegalActionsEnv(RockPaperScissorsEnv(), lambda view: np.arange(3) != view.player)
    assert env.legal_action_space() == {0: [1, 2], 1: [0, 2]}
    with pytest.raises(UsageError, match=r"LegalActionsEnv.*needs a mask of shape \(3,\)"):
        LegalActionsEnv(Counter(), lambda env: [1]).legal_action_space()


@settings(derandomize=True, deadline=None, max_examples=60, database=None)
@given(st.data())
def test_masks_hold_under_any_stack_of_wrappers(data):
    def flags(n):
        return data.draw(st.lists(st.booleans(), min_size=n, max_size=n))

    start, mask = data.draw(st.integers(-2, 2)), flags(4)
    env = Masked(mask, actions=Discrete(4, start=start))
    arrives = {start + i: start + i if legal else None for i, legal in enumerate(mask)}
    plain = [
        StateCachedEnv,
        FlattenStateEnv,
        lambda env: MaxTimeoutEnv(env, 5),
        lambda env: RepeatActionEnv(env, 2),
        lambda env: RewardTransformedEnv(env, abs),
    ]
    for kind in data.draw(st.lists(st.sampled_from(["map", "narrow", *plain]), max_size=5)):
        if kind == "map":
            images = data.draw(st.lists(st.sampled_from([*arrives]), min_size=1, max_size=5))
            table = dict(enumerate(images, start := data.draw(st.integers(-2, 2))))
            env = ActionTransformedEnv(env, table.__getitem__, Discrete(len(table), start=start))
            arrives = {outer: arrives[inner] for outer, inner in table.items()}
        elif kind == "narrow":
            keep = flags(len(arrives))
            env = LegalActionsEnv(env, lambda env, keep=keep: keep)
            arrives = {a: arrives[a] if k else None for a, k in zip(arrives, keep, strict=True)}
        else:
            env = kind(env)
    legal = [action for action, inner in arrives.items() if inner is not None]
    assert env.legal_action_space() == legal
    assert env.legal_action_space_mask().tolist() == [action in legal for action in arrives]
    assert [env.child(action).received[0] for action in legal] == [arrives[a] for a in legal]


def test_a_transformed_space_is_inferred_without_disturbing_the_env():
    def build():
        env = StateTransformedEnv(make("CartPole-v1"), lambda s: {"ends": s[[0, -1]]})
        env.seed(3)
        return env

    asked, left = build(), build()
    assert asked.state_space()["ends"] == Box(-np.inf, np.inf, (2,), np.float32)
    assert asked.env.env.unwrapped.state is None
    assert_twins(after(asked), after(left))


def test_a_space_is_inferred_for_an_env_that_can_not_be_copied():
    inner = Noise(SPACES["box"])
    inner.lock = threading.Lock()
    assert StateTransformedEnv(inner, np.transpose).state_space().shape == (3, 2)
    assert StateTransformedEnv(inner, np.sign, Discrete(2)).state_space() == Discrete(2)


def test_a_noisy_or_in_place_transform_changes_nothing_when_read():
    rng = np.random.default_rng(0)

    def noisy(state):
        state += rng.normal(size=state.shape)
        return state

    env = started(StateTransformedEnv(Noise(SPACES["box"]), noisy))
    inner, first = env.env.state().copy(), env.state().copy()
    assert np.array_equal(env.state(), first) and np.array_equal(env.env.state(), inner)
    env.shown = inner + 100
    assert env.state().min() > 90


def test_a_cached_state_is_read_once_a_step():
    class Costly(Counter):
        reads = 0

        def state(self):
            self.reads += 1
            return self.t

    env = after(StateCachedEnv(Costly()), 0)
    assert (env.state(), env.state(), env.reads) == (1, 1, 1)
    env.t = 2
    assert (env.state(), after(env).state()) == (2, 0)


def test_flattening_makes_discrete_one_hot():
    env = FlattenStateEnv(Noise(SPACES["tuple"]))
    env.shown = 1, np.array([0.5, 0.25], np.float32)
    assert env.state().tolist() == [0, 1, 0, 0.5, 0.25]


@pytest.mark.parametrize("wrap", [FlattenStateEnv, lambda env: StackFramesEnv(env, 2)])
def test_states_of_no_fixed_size_are_refused(wrap):
    with pytest.raises(UsageError, match="fixed size"):
        wrap(Noise(Sequence(Discrete(2))))


@pytest.mark.parametrize("space", ["box", "discrete", "dict"])
def test_too_many_frames_are_refused_at_once(space):
    with pytest.raises(UsageError, match="stacked frames .* limit is 67,108,864"):
        StackFramesEnv(Noise(SPACES[space]), 10**9)


def test_the_first_state_fills_the_stack_after_every_reset():
    env = StackFramesEnv(Counter(9, first=7), 3)
    for _ in range(2):
        assert after(env).state().tolist() == [7, 7, 7]
        assert after(env, 0).state().tolist() == [7, 7, 8]
        assert after(env, 0, 0, 0, 0).state().tolist() == [9, 10, 11] == env.state().tolist()
    assert env.state_space() == MultiDiscrete([100] * 3)
    assert after(StackFramesEnv(Counter(), 1), 0).state().tolist() == [1]


def test_stacking_survives_an_env_that_reuses_its_array():
    class InPlace(Noise):
        def act(self, action):
            self.shown += 1

    env = after(StackFramesEnv(InPlace(Box(0, 0, (1,))), 3), 0, 0)
    assert env.state().tolist() == [[0], [1], [2]]


def test_each_player_stacks_the_states_at_its_own_moves():
    env = after(StackFramesEnv(TicTacToeEnv(), 3), 0, 1, 2, 3)
    assert env.state("X").sum(axis=1).tolist() == [0, 2, 4]
    assert env.state("O").sum(axis=1).tolist() == [1, 3, 4]
