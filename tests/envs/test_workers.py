"""Lanes in worker processes."""

import gc
import os
import select
import signal
import subprocess
import sys
import threading
import traceback
import weakref

import gymnasium
import numpy as np
import pytest

from rlcore import RandomPolicy, StopAfterNSteps, run
from rlcore._base import trees
from rlcore._base.checks import UsageError
from rlcore.envs import make, make_vec
from rlcore.envs.vector.workers import WorkerError
from rlcore.hooks import Evaluate, StepsPerEpisode
from rlcore.wrappers import AbstractEnvWrapper, RewardTransformedEnv
from tests.envs.toys import TAXI, Counter, GymCounter, Shifts, restored


class Fragile(Counter):
    def act(self, action):
        if action == 1:
            raise KeyError("a loose screw")
        if action == 2:
            os._exit(7)

    def pid(self):
        return os.getpid()

    def a_lock(self):
        return threading.Lock()


def test_workers_give_what_one_process_gives(tmp_path):
    def build():
        return RewardTransformedEnv(make(TAXI), lambda reward: reward / 2)

    def seen(env):
        return env.state(), env.reward(), env.legal_action_space_mask()

    here = make_vec(build, 3)
    with make_vec(build, 3, processes=2) as there:
        for env in (here, there):
            run(RandomPolicy(), env, StopAfterNSteps(60), seed=0)
        assert trees.same(seen(here), seen(there))
        assert there[2].copy().state() == here[2].state()
        twins = there.copy(), restored(there, make_vec(build, 3), tmp_path)
        there.reset()
        for env in (here, restored(here, there, tmp_path), *twins):
            env.reset(1)
            assert trees.same(seen(here), seen(env))
    with pytest.raises(WorkerError, match="is closed"):
        there.reset()


def test_a_worker_gives_its_own_traceback_and_its_death_an_error():
    env = make_vec(Fragile, 2, processes=2)
    pids = env.call("pid")
    env.reset()
    with pytest.raises(KeyError, match="a loose screw") as caught:
        env.act([0, 1])
    assert 'raise KeyError("a loose screw")' in "".join(traceback.format_exception(caught.value))
    with pytest.raises(TypeError, match="pickle"):
        env.call("a_lock")
    env[1].gravity = 5
    assert env.call("scaled", 2) == [2, 10] and len({*pids, os.getpid()}) == 3
    with pytest.raises(WorkerError, match=r"lanes \[1\] died with exit status 7"):
        env.act([0, 2])
    for pid in pids:
        with pytest.raises(ProcessLookupError):
            os.kill(pid, 0)


def test_classes_that_a_script_defines_travel_whole():
    class Walk(Counter):  # Local classes are sent by value, as a script's are.
        def act(self, action):
            super().act(action)

        def action_space(self):
            return ["left", "right"]

        def legal_action_space(self):
            return ["right"]

    class Doubled(AbstractEnvWrapper):
        def act(self, action):
            self.env.act(action)

        def reward(self):
            return 2 * self.env.reward()

    class Game(Shifts):
        def act(self, action):
            super().act(action)

    with make_vec(lambda: Doubled(Walk()), 2, processes=1) as env:
        run(RandomPolicy(), env)
        assert env.reward().tolist() == [2, 2] and env[1].copy().received == ["right"] * 3
    with make_vec(Game, 1, processes=1) as env:
        run(RandomPolicy(), env)
        assert env[0].copy().view("b").reward() == 1


def test_a_factory_that_fails_or_can_not_travel_is_reported():
    with pytest.raises(ZeroDivisionError):
        make_vec(lambda: 1 / 0, 1, processes=True)
    lock = threading.Lock()
    with pytest.raises(UsageError, match="can't be sent to a worker"):
        make_vec(lambda: lock, 1, processes=True)


def test_an_id_that_only_this_process_registered_reaches_the_workers(monkeypatch):
    spec = gymnasium.envs.registration.EnvSpec("Local-v0", GymCounter, max_episode_steps=2)
    monkeypatch.setitem(gymnasium.registry, spec.id, spec)
    with make_vec(spec.id, 1, processes=True) as env:
        run(RandomPolicy(), env)
        assert env.is_truncated().tolist() == [True] and env.get_attr("t") == [2]


SCRIPT = """
import os, time
from rlcore.envs import TwoStepGameEnv, make_vec

class Stuck(TwoStepGameEnv):
    def hang(self):
        os.write(1, b"stuck")
        time.sleep(60)

make_vec(Stuck, 1, processes=True).call("hang")
"""


def test_a_script_needs_no_main_guard_and_no_worker_outlives_it(tmp_path):
    (script := tmp_path / "script.py").write_text(SCRIPT)
    with subprocess.Popen([sys.executable, script], stdout=subprocess.PIPE, bufsize=0) as parent:
        assert parent.stdout.read(5) == b"stuck"
        parent.send_signal(signal.SIGKILL)
        # The worker shares the pipe, so that ends only when the worker has gone too.
        assert select.select([parent.stdout], [], [], 30)[0] and parent.stdout.read() == b""


class Shop(Counter):
    stock = owner = None

    def act(self, action):
        super().act(action)
        self.stock["apples"] -= 1


@pytest.mark.parametrize("processes", [False, 1])
def test_each_lane_gets_its_own_copy_of_the_data_that_is_set(processes):
    with make_vec(Shop, 3, processes) as env:
        env.set_attr("stock", stock := {"apples": np.array([10])})
        env.reset()
        env.act([0] * 3)
        assert [own["apples"].item() for own in [*env.get_attr("stock"), stock]] == [9, 9, 9, 10]


def test_another_object_that_is_set_stays_the_callers():
    (env := make_vec(Shop, 2)).set_attr("owner", [owner := RandomPolicy()])
    assert [own[0] is owner for own in env.get_attr("owner")] == [True, True]


def test_a_lanes_state_is_the_callers_to_change():
    (env := make_vec("CartPole-v1", 2)).reset()
    before = env.state().tolist()
    env[0].state()[:] = 9
    assert env.state().tolist() == before


class Body(Counter):
    def __init__(self):
        super().__init__()
        self.whole = np.zeros((2, 2))
        self.row, self.own = self.whole[0], weakref.ref(self)

    def act(self, action):
        super().act(action)
        self.own().row += 1


def test_a_copy_of_a_workers_env_keeps_its_views_and_weak_references():
    with make_vec(Body, 1, processes=1) as env:
        env.reset()
        assert env[0].copy().child(0).whole.tolist() == [[1, 1], [0, 0]]


def test_the_lanes_outlive_the_refusal_to_copy_them():
    def locked():
        (env := Counter()).lock = threading.Lock()
        return env

    with make_vec(locked, 1, processes=1) as env:
        with pytest.raises(UsageError, match="can't be copied.*lock"):
            run(RandomPolicy(), env, StopAfterNSteps(2), Evaluate(every=1))
        gc.collect()
        assert run(RandomPolicy(), env, hook=StepsPerEpisode()).steps
