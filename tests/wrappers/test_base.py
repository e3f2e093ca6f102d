"""`AbstractEnvWrapper`: what is forwarded, and what follows a wrapper's own overrides."""

import numpy as np
import pytest
from gymnasium.spaces import Discrete

from rlcore._base.checks import UsageError, UsageTypeError
from rlcore.envs import FULL_ACTION_SET, MINIMAL_ACTION_SET, TicTacToeEnv, TwoStepGameEnv, make
from rlcore.wrappers import AbstractEnvWrapper, MaxTimeoutEnv, StateCachedEnv
from tests.envs.toys import Counter, GymCounter, Masked, Shifts, started


class ClipRewardWrapper(AbstractEnvWrapper):
    def reward(self):
        return min(max(self.env.reward(), -0.1), 0.1)


def test_an_override_applies_and_the_rest_is_forwarded():
    env = ClipRewardWrapper(Masked([1, 0, 1]))
    child = env.child(0)
    assert (type(child), child.reward(), child.state()) == (ClipRewardWrapper, 0.1, 1)
    assert (env.state(), env.legal_action_space(), env.length) == (0, [0, 2], 3)
    assert env.action_style is FULL_ACTION_SET
    assert ClipRewardWrapper(Counter()).action_style is MINIMAL_ACTION_SET
    assert repr(MaxTimeoutEnv(env, 5)) == "MaxTimeoutEnv(ClipRewardWrapper(Masked()), 5)"


def test_the_mask_follows_the_wrappers_legal_actions_and_the_reverse():
    class NoZero(AbstractEnvWrapper):
        def legal_action_space(self):
            return [a for a in self.env.legal_action_space() if a]

    class NoTwo(AbstractEnvWrapper):
        def legal_action_space_mask(self):
            return super().legal_action_space_mask() & [True, True, False, True]

    env = NoZero(Counter(actions=Discrete(4)))
    assert env.action_style is FULL_ACTION_SET
    assert env.legal_action_space_mask().tolist() == [False, True, True, True]
    assert StateCachedEnv(NoTwo(env)).legal_action_space() == [1, 3]


def test_is_done_and_views_follow_the_wrapper():
    class Doubled(AbstractEnvWrapper):
        def reward(self, player=None):
            return 2 * self.env.reward(player)

        def is_terminated(self, player=None):
            return self.env.t >= 1

    env = Doubled(Shifts(a=(0, 5)))
    env.act({"a": 0})
    assert (env.is_done(), env.env.is_done()) == (True, False)
    assert (env.view("a").reward(), env.env.view("a").reward()) == (2, 1)


def test_changing_the_actions_but_not_the_mask_is_an_error():
    class Fewer(AbstractEnvWrapper):
        def action_space(self):
            return Discrete(2)

    with pytest.raises(UsageError, match="Fewer changes the action space.*ActionTransformedEnv"):
        Fewer(Masked([1, 0, 1])).legal_action_space_mask()
    assert Fewer(Counter()).legal_action_space() == [0, 1]


def test_a_single_agent_wrapper_on_a_game_says_what_to_write():
    with pytest.raises(UsageTypeError, match=r"def reward\(self, player=None\)"):
        ClipRewardWrapper(TicTacToeEnv()).reset()


@pytest.mark.parametrize("kind", [Counter, GymCounter])
def test_attributes_reach_the_layer_that_owns_them(kind):
    inner = kind()
    env = ClipRewardWrapper(MaxTimeoutEnv(inner, 5))
    env.gravity = 5
    assert (inner.gravity, env.get_attr("gravity"), env.call("scaled", 2)) == (5, 5, 10)
    env.set_attr("max_steps", 7)
    assert env.env.max_steps == 7
    assert not {"gravity", "max_steps"} & vars(env).keys()
    with pytest.raises(AttributeError, match="Did you mean 'gravity'"):
        env.set_attr("gravty", 1)
    with pytest.raises(AttributeError, match="nothing"):
        _ = env.nothing


def test_a_wrappers_own_attribute_leaves_the_envs_alone():
    class Timed(AbstractEnvWrapper):
        def __init__(self, env):
            self.env, self.t = env, 50

    env = Timed(Counter())
    env.t += 1
    assert (env.t, env.env.t) == (51, 0)


def test_attributes_reach_through_gymnasiums_wrappers():
    env = started(ClipRewardWrapper(make("CartPole-v1")))
    env.gravity = 0.5
    assert env.env.env.unwrapped.gravity == 0.5
    env.set_attr("state", np.zeros(4))
    assert env.get_attr("state").tolist() == [0] * 4
    assert env.call("state").dtype == np.float32


def test_optional_methods_show_through_only_where_the_env_has_them():
    assert StateCachedEnv(TwoStepGameEnv()).global_state().tolist() == [1, 0, 0, 0]
    assert StateCachedEnv(TicTacToeEnv()).current_player() == "X"
    assert not hasattr(StateCachedEnv(TicTacToeEnv()), "global_state")
    assert not hasattr(StateCachedEnv(TwoStepGameEnv()), "current_player")


def test_each_layer_draws_its_own_seeded_numbers():
    def draws():
        env = started(StateCachedEnv(StateCachedEnv(Counter())))
        return [layer.rng.random() for layer in (env, env.env, env.env.env)]

    assert draws() == draws() and len({*draws()}) == 3


def test_copy_uses_the_inner_envs_own_way():
    class Rebuilt(Counter):
        def copy(self):
            return Rebuilt(length=99)

    assert StateCachedEnv(StateCachedEnv(Rebuilt())).copy().length == 99
