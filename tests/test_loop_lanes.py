import gymnasium
import numpy as np
import pytest
from gymnasium.vector import AutoresetMode, SyncVectorEnv

from rlcore import (
    AbstractHook,
    AbstractPolicy,
    IllegalActionError,
    PerLane,
    RandomPolicy,
    StopAfterNEpisodes,
    StopAfterNSteps,
    StopIfEnvTerminated,
    StopOnReturn,
    evaluate,
    run,
)
from rlcore._base.checks import UsageError, UsageTypeError
from rlcore.envs import make_vec, to_gymnasium
from rlcore.hooks import DoEveryNSteps, RewardsPerEpisode, StepsPerEpisode, TotalRewardPerEpisode
from tests.loop_parts import Count, Events, Noisy, Recorder, lanes_of, zero


class Lengths(AbstractHook):
    """Written for one env."""

    def pre_experiment(self, agent, env):
        self.lengths = []

    def pre_episode(self, agent, env):
        self.length = 0

    def post_act(self, agent, env):
        self.length += 1

    def post_episode(self, agent, env):
        self.lengths.append(self.length)


class Clock(AbstractPolicy):
    """Written for one env: it checks its own count against the env's."""

    def pre_episode(self, env):
        self.t = 0

    def plan(self, env):
        assert env.state() == self.t
        self.t += 1
        self.draw = self.rng.random()
        return 0


@pytest.mark.parametrize("mode", AutoresetMode)
def test_no_transition_spans_a_reset(mode):
    env = SyncVectorEnv([lambda: to_gymnasium(Count())] * 2, autoreset_mode=mode)
    agent, hooks = Recorder(), [TotalRewardPerEpisode(), StepsPerEpisode()]
    run(agent, env, StopAfterNSteps(24), hooks, seed=0)
    assert hooks[0].rewards == hooks[1].steps == [3] * 8
    assert [t.next_state - t.state for t in agent.transitions] == [1] * 24


def test_a_step_spent_on_a_reset_counts_nowhere():
    agent, counter = Recorder(), DoEveryNSteps(10**6, lambda t, agent, env: None)
    hooks = [TotalRewardPerEpisode(), StepsPerEpisode(), RewardsPerEpisode(), counter]
    run(agent, gymnasium.make_vec("CartPole-v1", 3), StopAfterNEpisodes(12), hooks, seed=0)
    assert hooks[0].rewards == hooks[1].steps == [len(r) for r in hooks[2].rewards]
    assert 12 <= len(hooks[1].steps) == sum(t.terminated for t in agent.transitions) < 15
    assert counter.t == len(agent.transitions) == sum(t.reward for t in agent.transitions)


def test_steps_are_counted_over_all_lanes():
    fired, env = [], make_vec(Count, 4)
    run(zero, env, StopAfterNSteps(39), DoEveryNSteps(10, lambda t, a, e: fired.append(t)))
    assert fired == [12, 20, 32, 40] and env.get_attr("acts") == [10] * 4


def test_a_lane_is_reset_only_after_its_post_episode():
    hook = run(zero, lanes_of(Count(1), Count(2)), StopAfterNSteps(4), Events())
    assert [(stage, state) for _, stage, state in hook.log] == [
        ("pre_experiment", None),
        *[("pre_episode", 0)] * 2,
        *[("pre_act", 0)] * 2,
        *[("post_act", 1)] * 2,
        ("post_episode", 1),
        ("pre_episode", 0),
        ("pre_act", 0),
        ("pre_act", 1),
        ("post_act", 1),
        ("post_act", 2),
        ("post_episode", 1),
        ("post_episode", 2),
        ("post_experiment", None),
    ]


def test_batched_parts_get_the_whole_env_once():
    seen = []

    class Whole(AbstractHook):
        batched = True

        def pre_act(self, agent, env, action):
            seen.append(np.shape(action))

        def post_episode(self, agent, env):
            seen.append(env.lane)

    run(zero, make_vec(lambda: Count(1), 2), StopAfterNSteps(2), Whole())
    run(zero, Count(1), None, Whole())
    assert seen == [(2,), 0, 1, (), 0]


def test_stop_conditions_on_lanes():
    def steps(stop):
        env = lanes_of(Count(5, pay=1), Count(2, pay=3))
        run(zero, env, stop)
        return env.get_attr("acts")[0]

    assert steps(lambda agent, env: env.lane == 0 and env.state() == 4) == 4
    assert steps(StopIfEnvTerminated()) == 2
    assert steps(StopIfEnvTerminated() & (lambda agent, env: env.lane == 0)) == 5
    assert steps(StopAfterNEpisodes(3)) == 5
    assert steps(StopOnReturn(6, 2)) == 4


@pytest.mark.parametrize(("agent", "hook"), [(zero, Lengths()), (Clock(), None)])
def test_a_class_that_would_mix_lanes_is_refused(agent, hook):
    run(agent, make_vec(Count, 1), None, hook)
    with pytest.raises(UsageError, match=r"rlcore.PerLane\((Lengths|Clock)\)"):
        run(agent, make_vec(Count, 2), None, hook)


def test_per_lane_gives_each_lane_its_own():
    agent = PerLane(Clock)
    hook = run(agent, lanes_of(Count(2), Count(3)), StopAfterNSteps(12), PerLane(Lengths), seed=0)
    assert [lane.lengths for lane in hook] == [[2, 2, 2], [3, 3]]
    draws = [policy.draw for policy in agent]
    assert len(set(draws)) == len(agent) == 2
    assert evaluate(agent, lanes_of(Count(1), Count(2), Count(4)), 3).lengths == [1, 2, 4]
    assert [policy.draw for policy in agent] == draws
    run(agent, lanes_of(Count(2), Count(3)), StopAfterNSteps(12), seed=0)
    assert [policy.draw for policy in agent] == draws
    assert run(agent, Count(), None, PerLane(lambda: [Lengths()]))[0][0].lengths == [3]


def test_per_lane_needs_a_factory_of_new_objects():
    hook = Lengths()
    with pytest.raises(UsageTypeError, match="class or function"):
        PerLane(hook)
    with pytest.raises(UsageError, match="a new one each call"):
        run(zero, make_vec(Count, 2), None, PerLane(lambda: hook))


def test_evaluate_gives_each_lane_an_equal_share():
    assert np.mean(evaluate(zero, lanes_of(Count(1), Count(10)), 4).lengths) == 5.5
    assert evaluate(zero, lanes_of(Count(4), Count(2), Count(1)), 2).lengths == [4, 2]


def test_runs_seeded_0_and_1_share_no_lane():
    def returns(seed):
        return evaluate(RandomPolicy(), make_vec(Noisy, 4), 4, seed=seed).returns

    assert returns(0) == returns(0) and len({*returns(0), *returns(1)}) == 8


@pytest.mark.parametrize("actions", [np.array([0, 2]), np.array([0, 0.5]), [0, -1], 0, [0]])
def test_an_illegal_batch_never_reaches_the_lanes(actions):
    def policy(env):
        return actions

    policy.batched, env = True, make_vec(Count, 2)
    with pytest.raises(IllegalActionError, match="lane|action space"):
        run(policy, env)
    assert env.get_attr("acts") == [0, 0]


def test_a_nan_reward_names_its_lane():
    with pytest.raises(UsageError, match="reward in lane 1"):
        run(zero, lanes_of(Count(), Count(pay=np.nan)))
