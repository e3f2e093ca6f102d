"""Experience that is not learned from is warned of."""

import contextlib
import inspect

import numpy as np
import pytest

from rlcore import Agent, StopAfterNSteps, StopSignal, evaluate, run
from rlcore.algorithms import DQN, PPO, DQNSettings, Linear
from rlcore.algorithms.dqn import DQNLearner
from rlcore.envs import make
from rlcore.hooks import DoEveryNSteps
from rlcore.policies import LearnedPolicy, PrioritizedSampler, Spaces
from tests.probes import Tempting

pytestmark = pytest.mark.filterwarnings("error")


@pytest.mark.parametrize(
    ("algorithm", "settings", "named"),
    [
        (PPO, {}, "n_steps=2,048"),
        (DQN, {}, "learning_starts=1,000"),
        (DQN, {"learning_starts": 0, "train_freq": 500}, "train_freq=500"),
    ],
)
def test_a_run_too_short_for_any_update_warns_once(algorithm, settings, named):
    agent = algorithm(env := Tempting(), hidden=(4,), **settings)
    with pytest.warns(UserWarning, match=f"learned nothing in its 100 steps.*{named}"):
        run(agent, env, StopAfterNSteps(100))
    run(agent, env, StopAfterNSteps(100))


def test_playing_and_interrupted_runs_are_quiet():
    agent, signal = PPO(env := Tempting(), hidden=(4,)), StopSignal()
    evaluate(agent, env, 100)
    run(agent, env, StopAfterNSteps(100), learn=False)
    run(agent.snapshot(), env, StopAfterNSteps(100))
    run(agent, env, StopAfterNSteps(9_999) | signal, DoEveryNSteps(100, lambda *_: signal.set()))
    assert agent.policy.learner.steps == 100


def test_a_run_after_the_learning_rate_has_reached_zero_warns():
    agent = PPO(env := Tempting(), hidden=(4,), n_steps=8, learning_rate=Linear(1e-3, 0, 16))
    run(agent, env, StopAfterNSteps(24))
    with pytest.warns(UserWarning, match="whole run had a learning_rate of 0"):
        run(agent, env, StopAfterNSteps(64))


class Noting(DQNLearner):
    def note(self, env, earlier):
        return {"time": "noon"}


class Silent(DQNLearner):
    def update(self, batch):
        return super().update(batch)["loss"]


def train_with_priorities(learner):
    spaces = Spaces.of(env := Tempting())
    settings = DQNSettings(hidden=(4,), learning_starts=4, buffer_size=9)
    replay = settings.trajectory(spaces, PrioritizedSampler(4))
    run(Agent(LearnedPolicy(learner(spaces, settings)), replay), env, StopAfterNSteps(9))


def test_priorities_that_go_nowhere_warn_once():
    with pytest.warns(UserWarning, match='no "errors"') as caught:
        train_with_priorities(Silent)
    assert len(caught) == 1


def test_notes_that_replay_cannot_keep_are_refused():
    with pytest.raises(ValueError, match="note must return a dict of arrays of numbers"):
        train_with_priorities(Noting)


def test_a_numpy_function_whose_signature_was_read_is_copied_quietly():
    agent = PPO(make("CartPole-v1"), hidden=(2,))
    agent.policy.squash, agent.policy.form = np.tanh, inspect.signature(run)
    with contextlib.suppress(ValueError):  # Older NumPy has none.
        inspect.signature(np.tanh)
    assert agent.snapshot().policy.squash is np.tanh
