"""The small single-agent envs give their known answers."""

import numpy as np
import pytest

from benchmarks import bandits
from rlcore import IllegalActionError, RandomPolicy, StopAfterNSteps, evaluate, run
from rlcore._base.checks import MistakeError
from rlcore.algorithms import QLearning
from rlcore.envs import (
    BitFlippingEnv,
    MultiArmBanditsEnv,
    RandomWalk1D,
    SchedulingEnv,
    check_env,
    make_vec,
)
from rlcore.hooks import Checkpoint, Evaluate, RewardsPerEpisode
from tests.envs.toys import assert_twins, restored, started

each_env = pytest.mark.parametrize(
    "kind", [RandomWalk1D, MultiArmBanditsEnv, BitFlippingEnv, SchedulingEnv]
)


@each_env
def test_it_is_a_sound_env(kind, tmp_path):
    check_env(kind(), steps=50)
    env = started(kind(), 5)
    assert_twins(env, env.copy(), restored(env, kind(), tmp_path))
    for action in (-1, 99, 0.5):
        with pytest.raises(IllegalActionError):
            env.act(action)


@each_env
@pytest.mark.parametrize("lanes", [None, 2])
def test_one_seed_fixes_a_run_through_evaluation_and_resuming(kind, lanes, tmp_path):
    def rewards(folder, stops, evaluating):
        for steps in stops:
            env, record = make_vec(kind, lanes) if lanes else kind(), RewardsPerEpisode()
            hooks = [record, *[Evaluate(env, every=20, episodes=2)] * evaluating]
            run(RandomPolicy(), env, StopAfterNSteps(steps), [*hooks, Checkpoint(folder)], seed=0)
        return record.rewards

    assert rewards(tmp_path / "cut", (30, 60), True) == rewards(tmp_path / "whole", (60,), False)


@pytest.mark.parametrize(
    ("kind", "arguments"),
    [
        (RandomWalk1D, {"N": 2}),
        (RandomWalk1D, {"start_pos": 6}),
        (RandomWalk1D, {"rewards": 1}),
        (RandomWalk1D, {"actions": []}),
        (MultiArmBanditsEnv, {"k": 0}),
        (MultiArmBanditsEnv, {"rng": "a"}),
        (MultiArmBanditsEnv, {"true_reward": np.nan}),
        (BitFlippingEnv, {"n_bits": 10**12}),
        (BitFlippingEnv, {"max_steps": 0}),
        (SchedulingEnv, {"max_jobs": 4}),
        (SchedulingEnv, {"capacity": 9}),
    ],
)
def test_a_bad_argument_is_named(kind, arguments):
    with pytest.raises(MistakeError, match=next(iter(arguments))):
        kind(**arguments)


def test_a_walk_stops_at_the_ends():
    env = RandomWalk1D(rewards=(2, 5), N=5, actions=(-9, 1), start_pos=3)
    assert (env.state(), env.reward(), env.is_terminated()) == (3, 0, False)
    ends = [(e.state(), e.reward(), e.is_terminated()) for e in map(env.child, (0, 1))]
    assert ends == [(0, 2, True), (4, 5, True)]
    assert (RandomWalk1D().state(), RandomWalk1D(N=4).state()) == (3, 1)


def test_q_learning_finds_the_walks_known_values():
    env = RandomWalk1D()
    agent = QLearning(env, gamma=0.9, learning_rate=0.5, exploration_final_eps=1.0)
    run(agent, env, StopAfterNSteps(2000), seed=0)
    best = [0.9 ** (5 - square) for square in range(1, 6)]
    left = [-1, *(0.9 * value for value in best[:-1])]
    learned = [agent.action_values(square) for square in range(1, 6)]
    np.testing.assert_allclose(learned, np.transpose([left, best]), atol=1e-6)
    assert evaluate(agent, env, 1).returns == [1]


def test_a_bandit_keeps_its_problem():
    env = MultiArmBanditsEnv(true_reward=4, k=1000)
    env.seed(0)
    twin = env.copy()
    twin.seed(1)
    assert np.array_equal(twin.true_values, env.true_values)
    assert (env.true_values.mean(), env.true_values.std()) == pytest.approx((4, 1), abs=0.1)
    pulls = evaluate(lambda env: 7, env, 1000, seed=2).returns
    assert (np.mean(pulls), np.std(pulls)) == pytest.approx((env.true_values[7], 1), abs=0.1)
    firsts = [started(MultiArmBanditsEnv(), seed=seed).true_values[0] for seed in (0, 0, 1)]
    assert firsts[0] == firsts[1] != firsts[2]
    lanes = make_vec(lambda: MultiArmBanditsEnv(rng=np.random.default_rng(3)), 2)
    lanes.seed(0)
    assert np.array_equal(*lanes.get_attr("true_values"))


def test_a_nested_evaluation_plays_the_runs_own_bandit():
    class Noting(MultiArmBanditsEnv):
        def act(self, action):
            super().act(action)
            problems.append(self.true_values[0])

    problems, env = [], Noting()
    run(RandomPolicy(), env, StopAfterNSteps(4), Evaluate(env, every=2, episodes=2), seed=0)
    assert len(problems) > 4 and len(set(problems)) == 1


def test_flipping_the_differing_bits_succeeds():
    env = started(BitFlippingEnv(6))
    first, paid = env.state(), []
    differing = np.flatnonzero(first["achieved_goal"] != first["desired_goal"])
    for bit in differing:
        assert not env.info()["is_success"] and not env.is_done()
        env.act(bit)
        paid.append(env.reward())
    assert paid == [-1] * (len(differing) - 1) + [0]
    assert env.info() == {"is_success": True} and env.is_terminated() and not env.is_truncated()
    assert not np.array_equal(first["observation"], env.state()["observation"])


def test_bit_flipping_has_a_time_limit_and_never_starts_at_its_goal():
    env = started(BitFlippingEnv(50))
    assert evaluate(lambda env: 0, env, 1, seed=0).returns == [-50]
    assert evaluate(lambda env: 0, BitFlippingEnv(1), 20, seed=0).returns == [0] * 20


def test_goals_are_judged_in_batches():
    env, achieved = BitFlippingEnv(2), np.array([[[0, 1], [1, 1]]], np.float32)
    assert env.compute_reward(achieved, np.ones((1, 2, 2)), None).tolist() == [[-1, 0]]
    assert env.compute_terminated(achieved, [0, 1], [{}, {}]).tolist() == [[True, False]]


def test_ucb_beats_epsilon_greedy_on_the_testbed():
    found = bandits.compare(bandits.SampleAverages, 0, problems=25, weights=[2])
    assert found["UCB(2)"] > found["EpsilonGreedy(0.1)"] > 1


def test_a_schedules_return_is_minus_the_weighted_sum_of_finishing_times():
    env, total = SchedulingEnv(), 0.0
    env.jobs = np.array([[0.5, 1.0], [0.25, 0.5], [1.0, 0.25]], np.float32)
    for action in (1, 1, 0):
        env.act(action)
        total += env.reward()
    assert env.is_terminated() and total == -(0.25 * 0.5 + 1.25 * 0.25 + 1.75 * 1.0)
