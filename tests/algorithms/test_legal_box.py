"""SAC and TD3 where the legal actions are a narrower Box."""

import numpy as np
import pytest
from gymnasium.spaces import Box

from rlcore import AbstractEnv, Dataset, StopAfterNSteps, fit, run
from rlcore.algorithms import SAC, TD3
from rlcore.envs import make_vec
from rlcore.offline import CQL, TD3BC

SMALL = {"hidden": (32,), "batch_size": 64, "learning_rate": 5e-3, "tau": 0.1, "gamma": 1.0}


class Narrowing(AbstractEnv):
    """The last step pays its action, of which only -2 to -1 are legal."""

    def __init__(self, steps=2):
        self.last = steps - 1

    def reset(self):
        self.t, self.paid = 0, 0.0

    def act(self, action):
        self.t, self.paid = self.t + 1, float(action[0]) * (self.t == self.last)

    def state(self):
        return np.float32(np.arange(3) == self.t)

    def reward(self):
        return self.paid

    def is_terminated(self):
        return self.t > self.last

    def state_space(self):
        return Box(0, 1, (3,))

    def action_space(self):
        return Box(-2, 2, (1,))

    def legal_action_space(self):
        return Box(-2, -1 if self.t == self.last else 2, (1,))


@pytest.mark.parametrize(("algorithm", "more"), [(SAC, {"ent_coef": 0.001}), (TD3, {})])
def test_targets_keep_to_the_next_states_legal_box(algorithm, more):
    agent = algorithm(env := Narrowing(), learning_starts=400, **SMALL, **more)
    run(agent, env, StopAfterNSteps(800), seed=0)
    assert agent.value([1, 0, 0], env.action_space()) == pytest.approx(-1, abs=0.2)


def test_a_return_of_several_steps_has_the_box_of_its_last_state():
    env = make_vec(lambda: Narrowing(3), 2)
    run(agent := TD3(env, n_steps=2, **SMALL), env, StopAfterNSteps(12), seed=0)
    batch = agent.trajectory.sampler.sample(agent.trajectory.buffer)
    for key, states in ("margins", batch.observations), ("next_margins", batch.next_observations):
        assert (batch.notes[key][:, 1, 0] == 1.5 * states[:, 2]).all() and states[:, 2].any()


@pytest.mark.parametrize("algorithm", [CQL, TD3BC])
def test_logged_rows_join_those_that_have_a_box(algorithm):
    env, states = Narrowing(), np.eye(3, dtype=np.float32)
    spaces = {"state_space": env.state_space(), "action_space": env.action_space()}
    data = Dataset(states[:2], [[0], [-1]], [0, -1], states[1:], [0, 1], [0, 0], **spaces)
    agent = algorithm(data, hidden=(4,), batch_size=8, learning_starts=2)
    fit(agent, data, StopAfterNSteps(2), seed=0)
    run(agent, env, StopAfterNSteps(6), seed=0)
    assert agent.policy.learner.updates > 2
