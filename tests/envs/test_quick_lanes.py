"""Each quick path of `make_vec`'s lanes, against the plain one."""

import gymnasium
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete

from rlcore import MultiAgentPolicy, RandomPolicy, ResetAfterNSteps, StopAfterNSteps, run
from rlcore._base.checks import UsageTypeError
from rlcore.envs import IllegalActionError, KuhnPokerEnv, TicTacToeEnv, as_env, base, make_vec
from rlcore.envs.vector.separate import SeparateBackend, TurnsBackend
from rlcore.hooks import MultiAgentHook, RewardsPerEpisode
from rlcore.wrappers import AbstractEnvWrapper
from tests.wrappers.test_round_lanes import Seen, played


class Loose(gymnasium.Env):
    """It pays and ends in arrays of one number, and shows a mask at times."""

    observation_space = Discrete(9)

    def __init__(self, actions=None, pay=np.ones):
        self.action_space, self.pay = actions or Discrete(3), pay

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        return 0, {}

    def step(self, action):
        draw = int(self.np_random.integers(9))
        info = {"action_mask": [1, 0, 1]} if draw < 2 and self.action_space == Discrete(3) else {}
        return draw, self.pay(1), np.array([draw == 8]), int(draw == 7), info


@pytest.mark.parametrize("build", [Loose, lambda: gymnasium.make("CartPole-v1")])
def test_a_gymnasium_step_taken_whole_equals_its_queries(build):
    assert played(make_vec(build, 3), steps=90) == played(
        make_vec(lambda: AbstractEnvWrapper(as_env(build())), 3), steps=90
    )


def test_a_reward_that_is_no_number_names_its_lane():
    with pytest.raises(UsageTypeError, match="None in lane 0"):
        played(make_vec(lambda: Loose(pay=lambda _: None), 2))


@pytest.mark.parametrize("game", [TicTacToeEnv, KuhnPokerEnv])
def test_one_table_of_all_seats_equals_columns_by_player(game, monkeypatch):
    def outcome():
        env = make_vec(game, 4)
        by_seat = {player: [Seen(), RewardsPerEpisode()] for player in env.players()}
        team = MultiAgentPolicy(dict.fromkeys(by_seat, RandomPolicy()))
        run(team, env, StopAfterNSteps(80), MultiAgentHook(by_seat), ResetAfterNSteps(7), seed=0)
        return [(seen.lines, paid.rewards) for seen, paid in by_seat.values()]

    quick = outcome()
    monkeypatch.setattr(TurnsBackend, "_by_player", SeparateBackend._by_player)
    monkeypatch.setattr(base, "written_act", lambda env: None)
    assert outcome() == quick


@pytest.mark.parametrize(
    ("space", "good", "bad"),
    [
        (Discrete(4, start=-1), [-1, 2], [2, -2]),
        (Discrete(4), [0, 3], [0, -1]),
        (MultiDiscrete([2, 3], start=[1, 0]), [[1, 2], [2, 0]], [[1, 2], [3, 0]]),
        (MultiBinary(2), [[0, 1], [1, 1]], [[0, 1], [1, 2]]),
        (Box(0, 1, (1,)), [[0.0], [1.0]], [[0.5], [np.nan]]),
        (Dict(a=Discrete(2)), {"a": [0, 1]}, {"a": [0, 2]}),
    ],
)
def test_a_whole_batch_is_checked_as_each_lane_would_be(space, good, bad):
    def play(batch):
        def policy(env):
            return {"a": np.array(batch["a"])} if isinstance(batch, dict) else np.array(batch)

        policy.batched = True
        return run(policy, make_vec(lambda: Loose(space), 2), StopAfterNSteps(2), Seen(), seed=0)

    assert play(good).lines
    with pytest.raises(IllegalActionError, match="in lane 1"):
        play(bad)
