"""The built-in hooks handle all the episodes that end on one step together."""

import gc
import sys

import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete
from gymnasium.vector import AutoresetMode, SyncVectorEnv

from rlcore import PostEpisodeStage, RandomPolicy, StopAfterNSteps, StopOnMetric, on, run
from rlcore.envs import ArrayEnv, TicTacToeEnv, make_vec
from rlcore.hooks import (
    CSVLog,
    History,
    Progress,
    StepsPerEpisode,
    TensorBoard,
    TotalRewardPerEpisode,
)
from tests.hooks.loggers.parts import rows_of
from tests.test_same_episodes import GymnasiumWindy, Windy, WindyArrays


class Instant(ArrayEnv):
    """Each episode is one step, and pays its lane's number."""

    def reset(self, lanes):
        self.over = np.zeros(self.n, bool)

    def act(self, action):
        self.over = np.ones(self.n, bool)

    def state(self):
        return np.zeros((self.n, 1))

    def reward(self):
        return np.arange(self.n)

    def is_terminated(self):
        return self.over

    def info(self):
        return {"is_success": self.over, "distance": np.ones(self.n)}

    def state_space(self):
        return Box(0, 1, (1,))

    def action_space(self):
        return Discrete(2)


def test_more_lanes_cost_no_more_calls(tmp_path):
    def calls(lanes, name):
        hooks = [TotalRewardPerEpisode(), StepsPerEpisode(), History(info_keys=["distance"])]
        hooks += [CSVLog(tmp_path / f"{name}.csv"), TensorBoard(tmp_path / name), Progress()]
        stop, events = StopAfterNSteps(3 * lanes) | StopOnMetric("episode/success", 2, None, 9), []
        gc.collect()  # Otherwise the finalisers of other tests' objects may be counted.
        sys.setprofile(lambda frame, event, arg: events.append(event))
        try:
            run(RandomPolicy(), Instant(lanes), stop, hooks, seed=0)
        finally:
            sys.setprofile(None)
        assert hooks[0].rewards == [*range(lanes)] * 3 and len(rows_of(hooks[2])) == 12 * lanes
        return events.count("call")

    calls(2, "imports")
    assert calls(2_000, "many") < calls(2, "few") + 1_000


@pytest.mark.parametrize(
    "build",
    [
        lambda: make_vec(Windy, 4),
        lambda: WindyArrays(4),
        lambda: make_vec(TicTacToeEnv, 4),
        *[lambda m=m: SyncVectorEnv([GymnasiumWindy] * 4, autoreset_mode=m) for m in AutoresetMode],
    ],
)
def test_they_record_what_they_would_lane_by_lane(build):
    def records(*last):
        keys = [] if getattr(env := build(), "players", list)() else ["start"]
        hooks = [TotalRewardPerEpisode(), StepsPerEpisode(), History(info_keys=keys)]
        run(RandomPolicy(), env, StopAfterNSteps(200), [*hooks, *last], seed=0)
        return hooks[0].rewards, hooks[1].steps, rows_of(hooks[2])

    assert records() == records(on(PostEpisodeStage)(lambda agent, env: None))


def test_a_subclass_and_a_later_hook_see_one_episode_at_a_time():
    class Noting(TotalRewardPerEpisode):
        def post_episode(self, agent, env):
            super().post_episode(agent, env)
            seen.append((env.lane, self.rewards[-1]))

    totals = TotalRewardPerEpisode()
    later = on(PostEpisodeStage)(lambda agent, env: seen.append((env.lane, totals.rewards[-1])))
    for hooks in (Noting(), [totals, later, StepsPerEpisode()]):
        seen = []
        run(RandomPolicy(), Instant(3), StopAfterNSteps(3), hooks)
        assert seen == [(0, 0), (1, 1), (2, 2)]
