"""`check_env` names each kind of fault."""

import itertools

import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete

from rlcore.envs import AbstractEnv, EnvCheckError, TicTacToeEnv, check_env, make_vec
from rlcore.wrappers import AbstractEnvWrapper
from tests.envs.toys import SPACES, Counter, Leaving, Masked, Noise, Shifts

ticks = itertools.count()
fresh = np.random.default_rng(0)


def keeps_state(self):
    Counter.reset(self)
    self.state = 0


def unseeded(self, action):
    self.t += 1
    self.first = int(fresh.integers(90))


def resized(self):
    return Discrete(3 + self.t)


FAULTS = [
    (Counter, {"act": AbstractEnv.act}, r"must define `def act"),
    (Counter, {"reset": keeps_state}, "state must be a method"),
    (Counter, {"reward": property(lambda self: 1)}, "reward must be a method"),
    (Counter, {"state_space": lambda self: 5}, r"state_space\(\) gave 5"),
    (Counter, {"action_space": lambda self: {0, 1}}, r"action_space\(\) gave {0, 1}"),
    (Counter, {"action_space": resized}, r"action_space\(\) changed"),
    (Counter, {"state": lambda self: 100}, r"state\(\) gave 100, which is not in"),
    (Counter, {"state": lambda self: np.array([np.nan])}, r"state\(\) holds NaN"),
    (Counter, {"state": lambda self: next(ticks) % 2}, r"state\(\) changes when it is read"),
    (Counter, {"reward": lambda self: None}, r"reward\(\) gave None"),
    (Counter, {"reward": lambda self: np.inf}, r"reward\(\) gave inf"),
    (Counter, {"reward": lambda self: np.ones(1)}, "Return one finite number"),
    (Counter, {"reward": lambda self: np.str_("1")}, "Return one finite number"),
    (Counter, {"reward": lambda self: next(ticks)}, r"reward\(\) changes when it is read"),
    (Counter, {"is_terminated": lambda self: None}, r"is_terminated\(\) gave None"),
    (Counter, {"is_truncated": lambda self: True}, r"reset\(\) leaves the episode already over"),
    (Counter, {"info": lambda self: None}, r"info\(\) gave None"),
    (Counter, {"act": lambda self, action: 1 / 0}, r"act\(\) raised ZeroDivisionError"),
    (Counter, {"act": unseeded}, r"seed\(\) does not fix the episodes"),
    (Counter, {"copy": lambda self: self}, r"copy\(\) does not give an independent twin"),
    (Counter, {"copy": lambda self: Counter(first=1)}, r"copy\(\) does not give"),
    (Counter, {"copy": lambda self: None}, r"copy\(\) gave None"),
    (Counter, {"legal_action_space": lambda self: []}, "mask is empty"),
    (Counter, {"legal_action_space": lambda self: [7]}, "not within the action space"),
    (Counter, {"legal_action_space_mask": lambda self: [1]}, "needs a mask of shape"),
    (Counter, {"legal_action_space_mask": lambda self: [0, 1, 2]}, "must hold true and false"),
    (
        Counter,
        {"legal_action_space": lambda self: [0], "legal_action_space_mask": lambda self: [1, 1, 0]},
        "disagrees",
    ),
    (TicTacToeEnv, {"players": lambda self: ["X", "X"]}, "distinct players"),
    (TicTacToeEnv, {"current_player": lambda self: "Z"}, r"current_player\(\) gave 'Z'"),
    (
        TicTacToeEnv,
        {"__init__": lambda self: None, "reward": lambda self: 0},
        r"def reward\(self, player=None\)",
    ),
    (TicTacToeEnv, {"state_space": lambda self, player=None: Box(0, 1, (9,))}, "for player 'X'"),
    (Shifts, {"players": lambda self: [*"abc"][:: -1 if self.t else 1]}, r"players\(\) changed"),
    (Shifts, {"global_state": lambda self: np.array([np.nan])}, r"global_state\(\) holds NaN"),
]


@pytest.mark.parametrize(("base", "methods", "message"), FAULTS)
def test_each_fault_is_named(base, methods, message):
    with pytest.raises(EnvCheckError, match=message):
        check_env(type("Faulty", (base,), methods)(), steps=12)


def test_sound_envs_pass():
    for env in (*map(Noise, SPACES.values()), Masked([1, 0], [0, 1]), make_vec(Counter, 2)):
        assert check_env(env, steps=12) is None


def test_a_wrapper_that_resets_every_lane_is_named():
    class Forgetful(AbstractEnvWrapper):
        batched = True

        def reset(self, lanes):
            self.env.reset()

    with pytest.raises(EnvCheckError, match="changes lanes that it was not given"):
        check_env(Forgetful(make_vec("CartPole-v1", 2)), steps=12)


def test_a_reward_for_a_player_who_has_left_is_warned_of():
    class Bonus(Leaving):
        def reward(self, player=None):
            return float(self.t == 4)

    with pytest.warns(UserWarning, match="gave 1.0 for player 'a', who had left"):
        check_env(Bonus(), steps=12)
