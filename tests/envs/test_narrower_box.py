"""A narrower Box as `legal_action_space()`, through wrappers, lanes and games."""

import numpy as np
import pytest
from gymnasium.spaces import Box

from rlcore import IllegalActionError, RandomPolicy, StopAfterNSteps, run
from rlcore._base.checks import UsageError
from rlcore.envs import EnvCheckError, check_env, make_vec
from rlcore.hooks import Checkpoint
from rlcore.wrappers import (
    AbstractEnvWrapper,
    ActionTransformedEnv,
    MaxTimeoutEnv,
    ObservationFunctionEnv,
    RepeatActionEnv,
    StackFramesEnv,
)
from tests.envs.toys import Counter, Shifts

WHOLE = Box(0, 100, (1,))


class Rising(Counter):
    """At step t, only actions from t to t + 1 are legal."""

    def __init__(self):
        super().__init__(7, actions=WHOLE)

    def legal_action_space(self):
        return Box(self.t, self.t + 1, (1,))

    def act(self, action):
        assert self.t <= action[0] <= self.t + 1
        super().act(action)


class Rivals(Shifts):
    def action_space(self, player=None):
        return WHOLE

    def legal_action_space(self, player=None):
        return Box(low := self.t + 10 * "abc".index(player), low + 1, (1,))

    def act(self, action):
        assert all(each in self.legal_action_space(player) for player, each in action.items())
        super().act(action)


def stacked(env):
    return StackFramesEnv(RepeatActionEnv(MaxTimeoutEnv(env, 6), 2), 2)


BUILDS = {
    "bare": lambda kind: kind(),
    "wrapped": lambda kind: stacked(kind()),
    "lanes": lambda kind: make_vec(lambda: stacked(kind()), 2),
    "observed lanes": lambda kind: ObservationFunctionEnv(make_vec(kind, 2), lambda seen: seen),
}


@pytest.mark.parametrize("kind", [Rising, Rivals])
@pytest.mark.parametrize("build", BUILDS.values(), ids=BUILDS)
def test_it_holds_through_a_run_and_a_resume(build, kind, tmp_path):
    def sent(folder, *stops):
        actions = []

        class Noting(RandomPolicy):
            def pre_act(self, env, action):
                actions.append(repr(action))

        for steps in stops:
            run(Noting(), build(kind), StopAfterNSteps(steps), Checkpoint(folder), seed=0)
        return actions

    check_env(build(kind), steps=10)
    assert sent(tmp_path / "cut", 4, 20) == sent(tmp_path / "whole", 20) != []
    with pytest.raises(IllegalActionError, match="not legal now"):
        run(lambda env: np.float32([50]), build(kind))


def test_workers_give_each_lanes_box():
    with make_vec(Rising, 2, processes=1) as lanes:
        lanes.reset()
        lanes.act(np.zeros((2, 1), np.float32))
        lanes.reset(0)
        assert lanes.legal_action_space() == [Box(0, 1, (1,)), Box(1, 2, (1,))]
        assert lanes.copy()[1].legal_action_space() == Box(1, 2, (1,))


def test_a_wrapper_that_rescales_must_rescale_the_legal_box_too():
    class Halving(AbstractEnvWrapper):
        def act(self, action):
            self.env.act(action / 2)

    class Careful(Halving):
        def legal_action_space(self):
            legal = self.env.legal_action_space()
            return Box(2 * legal.low, 2 * legal.high)

    run(RandomPolicy(), env := Careful(Rising()), seed=0)
    assert len(env.received) == 7
    with pytest.raises(UsageError, match="Halving sent"):
        run(RandomPolicy(), Halving(Rising()), seed=0)
    with pytest.raises(UsageError, match="own legal_action_space"):
        run(RandomPolicy(), ActionTransformedEnv(Rising(), lambda action: action / 2))


def test_a_box_beyond_the_action_space_is_a_fault():
    env = Rising()
    env.actions = Box(0, 3, (1,))
    with pytest.raises(EnvCheckError, match="not within the action space"):
        check_env(env)
