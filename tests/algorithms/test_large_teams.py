"""A team's agent does as much work for each seat, however many seats there are."""

import cProfile
import pstats

import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete

from rlcore import AbstractEnv, StopAfterNSteps, run
from rlcore.algorithms import MAPPO, QMIX
from rlcore.envs import make_vec


class Crowd(AbstractEnv):
    def __init__(self, size):
        self.everyone, self.spaces = list(range(size)), (Box(0, 1, (2,)), Discrete(2))

    def players(self):
        return self.everyone

    def reset(self):
        self.steps, self.places = 0, self.rng.random((len(self.everyone), 2), np.float32)

    def act(self, action):
        self.steps += 1

    def state(self, player=None):
        return self.places[player]

    def reward(self, player=None):
        return 1.0

    def is_terminated(self, player=None):
        return self.steps == 6

    def state_space(self, player=None):
        return self.spaces[0]

    def action_space(self, player=None):
        return self.spaces[1]


@pytest.mark.parametrize("lanes", [0, 2])
@pytest.mark.parametrize(
    ("algorithm", "settings"),
    [(QMIX, {"learning_starts": 8, "batch_size": 4}), (MAPPO, {"n_steps": 8, "n_epochs": 1})],
)
def test_calls_grow_in_proportion_to_the_players(algorithm, settings, lanes):
    def calls(size):
        env = make_vec(lambda: Crowd(size), lanes) if lanes else Crowd(size)
        agent, profile = algorithm(env, hidden=(4,), **settings), cProfile.Profile()
        profile.runcall(run, agent, env, StopAfterNSteps(16), seed=0)
        assert agent.policy.learner.updates
        return pstats.Stats(profile).total_calls

    calls(2)  # The first run also imports.
    assert calls(60) < 10 * calls(6)
