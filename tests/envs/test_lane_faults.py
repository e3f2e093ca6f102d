"""Lanes that are cut short, pay oddly, fail or hang."""

import functools
import os
import signal
import threading
import time
import traceback
import warnings

import gymnasium
import numpy as np
import pytest
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv
from gymnasium.wrappers import vector as gym

from rlcore import (
    AbstractHook,
    RandomPolicy,
    ResetAfterNSteps,
    StopAfterNSeconds,
    StopAfterNSteps,
    run,
)
from rlcore._base.checks import UsageError, UsageTypeError
from rlcore.envs import as_env, make_vec
from rlcore.envs.vector import patience
from rlcore.envs.vector.base import require_lane_resets, reread_ends, truncate_lanes
from rlcore.hooks import Checkpoint, Evaluate, TotalRewardPerEpisode
from rlcore.wrappers import MaxTimeoutEnv, ObservationFunctionEnv, RewardTransformedEnv
from tests.envs.arrays import Corridors
from tests.envs.moods import Moody, OddError, fail
from tests.envs.test_lanes import MODES, Record, assert_counted, counters
from tests.envs.toys import Counter, GymCounter, Shifts

pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
unshared = functools.partial(AsyncVectorEnv, shared_memory=False)


def sums_are_right(mode):
    """Before 1.4, Gymnasium's own statistics miss a step under same-step autoreset."""
    return mode is not AutoresetMode.SAME_STEP or not gymnasium.__version__.startswith("1.3")


@pytest.mark.parametrize(
    ("mode", "wrapped", "lengths"),
    [
        *((mode, False, (2, 5, 5)) for mode in MODES),
        (AutoresetMode.NEXT_STEP, False, (3, 3, 3)),
        (AutoresetMode.NEXT_STEP, True, (1, 1, 4)),
    ],
)
def test_no_transition_spans_a_reset_without_shared_memory(mode, wrapped, lengths):
    env = counters(mode, lengths, unshared)
    with as_env(gym.ClipReward(env, -5, 5) if wrapped else env) as lanes:
        assert_counted(lanes, lengths)


@pytest.mark.parametrize("mode", MODES)
def test_gymnasiums_episode_statistics_are_in_the_last_info_alone(mode):
    class Infos(AbstractHook):
        lane_aware, ends = True, []

        def pre_episode(self, agent, env):
            assert env.info() == {"t": 0}

        def post_episode(self, agent, env):
            self.ends.append((env.info()["t"], env.info()["episode"]["r"], (3, 2, 3)[env.lane]))

    run(RandomPolicy(), gym.RecordEpisodeStatistics(counters(mode)), StopAfterNSteps(40), Infos())
    assert len(Infos.ends) > 10 and all(t == length for t, _, length in Infos.ends)
    assert all(paid == length for _, paid, length in Infos.ends) == sums_are_right(mode)


def long_counters(mode, kind=SyncVectorEnv):
    return counters(mode, (9, 3, 9), kind)


CUT = {
    "ours": lambda: make_vec([GymCounter(n) for n in (9, 3, 9)].pop, 3),
    **{f"sync {m.value}": lambda m=m: long_counters(m) for m in MODES},
    "unshared": lambda: long_counters(AutoresetMode.NEXT_STEP, unshared),
    **{
        f"sums {m.value}": lambda m=m: gym.RecordEpisodeStatistics(long_counters(m))
        for m in MODES
        if sums_are_right(m)
    },
}


@pytest.mark.parametrize("observed", [False, True])
@pytest.mark.parametrize("kind", CUT)
def test_a_lane_is_cut_and_reset_while_the_others_go_on(kind, observed):
    with as_env(CUT[kind]()) as inner:
        env = ObservationFunctionEnv(inner, lambda obs: obs) if observed else inner
        require_lane_resets(env)
        env.reset()
        ends = set()
        for _ in range(21):
            before = env.state()[:, 0]
            env.act([0, 0, 0])
            now = env.state()[:, 0]
            assert (now == before + 1)[env.active].all() and env.active[[0]].all()
            truncate_lanes(env, (now == 2) & [True, False, False])
            for lane in env.is_done().nonzero()[0]:
                ends.add((lane, now[lane], env[lane].is_truncated()))
                assert env[lane].info().get("episode", {"l": now[lane]})["l"] == now[lane]
            if (idle := env.is_done() | ~env.active).any():
                env.reset(idle)
                assert not env.state()[idle & env.active].any() and not env.is_done()[0]
        assert ends == {(0, 2, True), (1, 3, False), (2, 9, False)}


def test_a_cut_lane_stays_cut_until_it_is_reset():
    env = make_vec(Shifts, 3)
    env.reset()
    truncate_lanes(env, np.array([True, True, False]))
    env.reset(0)
    assert env.is_truncated().tolist() == env.is_done().tolist() == [False, True, False]


@pytest.mark.parametrize(
    "build",
    [
        lambda: gymnasium.make_vec("CartPole-v1", 2),
        lambda: gym.NormalizeObservation(counters(AutoresetMode.NEXT_STEP)),
        lambda: ObservationFunctionEnv(gymnasium.make_vec("CartPole-v1", 2), lambda obs: obs),
    ],
)
def test_lanes_that_only_reset_together_refuse_to_be_cut(build):
    require_lane_resets(Counter())
    with pytest.raises(UsageError, match="can't reset one lane"):
        require_lane_resets(as_env(build()))


def paying(base, reward):
    class Ours(Counter):
        def reward(self):
            return reward

    class Game(Shifts):
        def reward(self, player=None):
            return reward

    class Theirs(GymCounter):
        def step(self, action):
            state, _, *rest = super().step(action)
            return state, reward, *rest

    return {"ours": Ours, "theirs": Theirs, "game": lambda: Game(a=(0, 3))}[base]


@pytest.mark.parametrize("reward", [np.array([1.0]), np.array([[1]]), np.array(1.0), [1.0]])
@pytest.mark.parametrize("lanes", [None, 2])
@pytest.mark.parametrize("base", ["ours", "theirs", "game"])
def test_an_array_of_one_reward_counts_as_that_number(base, lanes, reward):
    build = paying(base, reward)
    env = build() if lanes is None else make_vec(build, lanes)
    hook = TotalRewardPerEpisode(player="a") if base == "game" else TotalRewardPerEpisode()
    assert set(run(RandomPolicy(), env, StopAfterNSteps(6), hook).rewards) == {3.0}


def test_an_array_of_one_reward_passes_wrappers_learners_and_gymnasiums_workers():
    from rlcore.algorithms import QLearning

    env = RewardTransformedEnv(paying("ours", np.array([1.0]))(), lambda reward: 2 * reward)
    assert run(QLearning(env), env, hook=TotalRewardPerEpisode()).rewards == [6.0]
    with as_env(AsyncVectorEnv([paying("theirs", np.array([1.0]))] * 2)) as lanes:
        hook = run(RandomPolicy(), lanes, StopAfterNSteps(6), TotalRewardPerEpisode())
        assert hook.rewards == [3.0, 3.0]


@pytest.mark.parametrize("lanes", [None, 2])
@pytest.mark.parametrize("base", ["ours", "theirs"])
def test_two_rewards_are_refused(base, lanes):
    build = paying(base, np.ones(2))
    with pytest.raises(UsageTypeError, match="must return one number"):
        run(RandomPolicy(), build() if lanes is None else make_vec(build, lanes))


@pytest.mark.parametrize("processes", [False, 2])
def test_an_error_keeps_its_type_and_names_its_lane(processes):
    with make_vec(Moody, 4, processes) as env:
        for lane, kind, args in [
            (2, ValueError, ["no"]),
            (3, KeyError, ["k"]),
            (1, OSError, [2, ""]),
        ]:
            env.set_attr("mood", None)
            env.set_attr("mood", functools.partial(fail, kind, *args), lanes=lane)
            with pytest.raises(kind) as caught:
                run(RandomPolicy(), env)
            assert f"lane {lane}" in "".join(traceback.format_exception_only(caught.value))
            assert kind is not ValueError or str(caught.value) == "no (in lane 2)"
            assert kind is not KeyError or caught.value.args == ("k",)
        env.set_attr("mood", functools.partial(fail, OddError, 1, 2), lanes=0)
        with pytest.raises(Exception, match=r"1 and 2 \(in lane 0\)"):
            run(RandomPolicy(), env)
        env.set_attr("mood", functools.partial(warnings.warn, "a rattle"))
        with pytest.warns(UserWarning, match="a rattle"):
            run(RandomPolicy(), env)


def hanging(seconds=600):
    env = make_vec(Moody, 2, processes=1)
    env.set_attr("mood", functools.partial(time.sleep, seconds), lanes=1)
    return env


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr(patience, "GRACE", 0.3)


class Stuck(GymCounter):
    def step(self, action):
        time.sleep(600 * self.t)
        return super().step(action)


@pytest.mark.usefixtures("impatient")
@pytest.mark.parametrize("where", ["ours", "gymnasium's", "evaluation"])
def test_a_deadline_ends_a_run_whose_worker_hangs(where):
    env = as_env(AsyncVectorEnv([GymCounter, Stuck])) if where == "gymnasium's" else hanging()
    nested = where == "evaluation"
    hooks = [Record(), Evaluate(env, every=1)] if nested else [Record()]
    with env, pytest.warns(UserWarning, match=r"(lane 1|lanes \[0, 1\]) hangs"):
        run(RandomPolicy(), Counter() if nested else env, StopAfterNSeconds(0.5), hooks)
    assert len(hooks[0].open[0]) == 2 - nested


@pytest.mark.usefixtures("impatient")
def test_sigterm_ends_a_run_whose_worker_hangs_and_the_checkpoint_resumes(tmp_path):
    class Terminate(AbstractHook):
        batched = True

        def pre_act(self, agent, env, action):
            if env.state()[0] == 1 and env.get_attr("mood")[1]:
                threading.Timer(0.1, os.kill, (os.getpid(), signal.SIGTERM)).start()

    def train(env):
        hooks = [Terminate(), Checkpoint(tmp_path, every=2)]
        return run(RandomPolicy(), env, StopAfterNSteps(6), hooks, seed=0)[1]

    with (
        hanging() as env,
        pytest.warns(UserWarning, match="hangs"),
        pytest.raises(SystemExit, match="143"),
    ):
        train(env)
    env = make_vec(Moody, 2)
    assert train(env).resumed_from == 2 and env.is_done().all()


@pytest.mark.usefixtures("impatient")
def test_a_slow_step_is_awaited_if_the_run_may_go_on_or_one_before_was_as_slow():
    with hanging(0.6) as env:
        run(RandomPolicy(), env, StopAfterNSteps(6) | StopAfterNSeconds(99))
        run(RandomPolicy(), env, StopAfterNSeconds(0.3))
        assert env.state().tolist() == [2, 2]


def test_an_action_wrapper_above_a_mask_is_refused():
    inner = GymCounter(mask_in="info")
    env = as_env(gymnasium.wrappers.TransformAction(inner, lambda a: 2 - a, None))
    with pytest.raises(ValueError, match="TransformAction changes the actions"):
        env.reset()


@pytest.mark.parametrize("kind", CUT)
def test_a_reset_condition_cuts_each_lane_as_a_time_limit_would(kind):
    with as_env(CUT[kind]()) as env:
        hook = run(RandomPolicy(), env, StopAfterNSteps(60), Record(), ResetAfterNSteps(5), seed=0)
    for lane, steps in hook.episodes:
        assert [(s[0][0], s[3][0]) for s in steps] == [(t, t + 1) for t in range((5, 3, 5)[lane])]
    assert len(hook.episodes) > 10


@pytest.mark.parametrize("wrapped", [False, True])
@pytest.mark.parametrize(
    ("build", "name", "action"),
    [
        (lambda: make_vec(Counter, 3), "t", [0] * 3),
        (lambda: make_vec(Counter, 3, processes=1), "t", [0] * 3),
        (lambda: make_vec(Shifts, 3), "t", {"a": [0] * 3, "b": [0] * 3}),
        (lambda: Corridors(3), "place", [2] * 3),
    ],
)
def test_an_end_that_set_attr_brings_about_is_read_again(build, name, action, wrapped):
    with build() as inner:
        env = MaxTimeoutEnv(inner, 9) if wrapped else inner
        env.reset()
        env.act(action)
        truncate_lanes(env, np.array([True, False, False]))
        inner.set_attr(name, 5, lanes=1)
        env[0].set_attr(name, 1)
        reread_ends(env)
        assert env.is_terminated().tolist() == [False, True, False]
        assert env.is_done().tolist() == [True, True, False]


@pytest.mark.parametrize("wrapped", [False, True])
def test_a_termination_that_set_attr_undoes_is_read_again(wrapped):
    inner = make_vec(lambda: Counter(1), 2)
    env = MaxTimeoutEnv(inner, 9) if wrapped else inner
    env.reset()
    env.act([0, 0])
    env[1].length = 2
    reread_ends(env)
    assert env.is_done().tolist() == [True, False]
