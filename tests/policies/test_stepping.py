"""A step does each thing once, and still records what the env showed when the agent acted."""

import sys
from pathlib import Path

import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete

import rlcore
from rlcore import AbstractEnv, AbstractPolicy, StopAfterNSteps, run
from rlcore.algorithms import DQN
from rlcore.envs import make
from rlcore.hooks import DoEveryNSteps

PACKAGE = str(Path(rlcore.__file__).parent)


def calls_in(steps):
    calls = 0

    def count(frame, event, _):
        nonlocal calls
        calls += event == "call" and frame.f_code.co_filename.startswith(PACKAGE)

    agent = DQN(env := make("CartPole-v1"), seed=0)
    sys.setprofile(count)
    try:
        run(agent, env, StopAfterNSteps(steps), seed=0)
    finally:
        sys.setprofile(None)
    return calls


@pytest.mark.filterwarnings("ignore:DQN learned nothing")
def test_a_dqn_step_without_an_update_makes_at_most_60_calls():
    calls_in(100)  # This fills the caches.
    assert 20 < (calls_in(900) - calls_in(100)) / 800 <= 60


class Dial(AbstractEnv):
    """It changes its observation and its mask in place, and notes what stood at each action."""

    def __init__(self):
        self.shown, self.legal, self.met = np.zeros(1, np.float32), np.ones(3, bool), []

    def reset(self):
        pass

    def turn(self):
        self.shown += 1
        self.legal[:] = np.arange(3) != self.shown[0] % 3

    def act(self, action):
        self.met.append((self.shown.tolist(), self.legal.tolist()))
        self.turn()

    def state(self):
        return self.shown

    def reward(self):
        return 0.0

    def is_terminated(self):
        return False

    def state_space(self):
        return Box(0, 100, (1,))

    def action_space(self):
        return Discrete(3)

    def legal_action_space_mask(self):
        return self.legal


class Scripted(DQN):
    def plan(self, env):
        if env.shown[0] % 4:
            return super().plan(env)
        return int(env.legal.argmax())


class Overruling(AbstractPolicy):
    def __init__(self, agent):
        for stage in ("pre_experiment", "pre_episode", "pre_act", "post_act", "post_experiment"):
            setattr(self, stage, getattr(agent, stage))

    def plan(self, env):
        return int(env.legal.argmax())


@pytest.mark.parametrize("way", ["plain", "own plan", "overruled", "own outputs"])
def test_what_a_hook_changes_between_steps_is_recorded(way):
    agent = (Scripted if way == "own plan" else DQN)(env := Dial(), hidden=(4,))
    if way == "own outputs":
        outputs = agent.policy.learner.outputs
        agent.policy.learner.outputs = lambda rows: outputs(np.negative(rows, out=rows))

    def meddle(t, _, env):
        agent.plan(env)
        env.turn()

    player = Overruling(agent) if way == "overruled" else agent
    run(player, env, StopAfterNSteps(8), DoEveryNSteps(1, meddle), seed=0)
    rows = agent.trajectory.buffer[:]
    assert list(zip(rows.observations.tolist(), rows.masks.tolist(), strict=True)) == env.met
