"""Lanes on the Ray cluster at the given address. `test_ray_lanes.py` runs it, under the guard."""

import os
import signal
import sys
import tempfile

import pytest
import ray

from rlcore import RandomPolicy, StopAfterNSteps, run
from rlcore._base.checks import UsageError
from rlcore.envs import TicTacToeEnv, make_vec
from rlcore.envs.vector import ray_actors
from rlcore.envs.vector.base import backend_of
from rlcore.envs.vector.workers import WorkerError
from rlcore.hooks import (
    Checkpoint,
    DoEveryNSteps,
    Evaluate,
    MultiAgentHook,
    RewardsPerEpisode,
    StepsPerEpisode,
)
from tests.envs.arrays import Corridor


class Mortal(Corridor):
    is_doomed = False

    def reset(self):
        self.start = int(self.rng.integers(3))
        super().reset()

    def act(self, action):
        if self.is_doomed:
            os._exit(1)
        super().act(action)

    def home(self):
        return os.getpid(), ray.get_runtime_context().get_node_id()


class Game(TicTacToeEnv):
    home = Mortal.home


def played(env, steps, *hooks):
    hooks = [RewardsPerEpisode(), Evaluate(every=30, episodes=2), *hooks]
    hooks = run(RandomPolicy(), env, StopAfterNSteps(steps), hooks, seed=0)
    return hooks[0].rewards, hooks[1].history


def kill_at(step, lane):
    def kill(t, agent, env):
        if t == step:
            os.kill(env[lane].home()[0], signal.SIGKILL)

    return DoEveryNSteps(step, kill)


def main(address, folder):
    attach = ray_actors.RayPool._attach  # The first actor is called as one on another machine is.
    ray_actors.RayPool._attach = lambda pool, actor: attach(pool, actor) if actor else None
    env = make_vec(lambda: Mortal(0), 3, processes=2, ray=address)
    assert list(backend_of(env)._pool._links) == [1]
    assert len({node for _, node in env.call("home")}) == 2
    with pytest.raises(UsageError, match="one Ray at a time"):
        make_vec(Game, 1, ray="127.0.0.1:1")

    whole = played(make_vec(lambda: Mortal(0), 3), 90)
    assert played(env, 90) == whole
    played(env, 42, Checkpoint(folder))
    env.reset()
    assert played(env, 90, Checkpoint(folder)) == whole

    env.set_attr("prize", 5.0, lanes=2)
    hooks = [RewardsPerEpisode(), kill_at(3, lane=0)]
    with pytest.warns(UserWarning, match=r"actor for lanes \[0, 2\] was lost"):
        rewards = run(lambda env: 2, env, StopAfterNSteps(6), hooks, seed=0)[0].rewards
    assert rewards == [[-0.125, 0.0]] * 2 and env.is_truncated().tolist() == [True, False, True]
    assert env.get_attr("prize") == [1, 1, 5] and played(env, 30)[0]

    hooks = [StepsPerEpisode(), MultiAgentHook({"O": RewardsPerEpisode()}), kill_at(4, lane=0)]
    with make_vec(Game, 2, processes=1, ray=address) as games, pytest.warns(match="was lost"):
        steps, by_seat, _ = run(RandomPolicy(), games, StopAfterNSteps(30), hooks, seed=0)
    assert steps.steps[:2] == [3, 3] and min(steps.steps[2:]) >= 5
    assert by_seat["O"].rewards[:2] == [[0.0]] * 2

    ray_actors.LOSSES = 2  # Each takes a second.
    env.set_attr("is_doomed", True, lanes=1)
    with pytest.warns(match="was lost"), pytest.raises(WorkerError, match="can't be kept alive"):
        played(env, 30)
    with pytest.raises(WorkerError, match="is closed"):
        env.reset()
    assert not ray.is_initialized()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(sys.argv[1], scratch)
