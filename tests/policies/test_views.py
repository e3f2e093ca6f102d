"""Evaluation leaves alone whatever a user's subclass holds."""

import collections
import threading
import types

import numpy as np
import pytest
import torch
from torch import nn

from rlcore import Agent, StopAfterNSteps, evaluate, run
from rlcore.algorithms import DQN, DQNSettings
from rlcore.algorithms.dqn import DQNLearner
from rlcore.envs import make
from rlcore.hooks import Evaluate, TotalRewardPerEpisode
from rlcore.policies import EpsilonGreedy, LearnedPolicy, Spaces
from rlcore.policies.views import view_of, viewing
from tests.algorithms.entries import same_state, weights

SMALL = {"hidden": (4,), "batch_size": 4, "learning_starts": 4, "buffer_size": 100}


class Counting:
    def count(self):
        if "held" not in vars(self):
            self.held = {"deep": [types.SimpleNamespace(n=np.zeros(1), lock=threading.Lock())]}
        self.held["deep"][0].n += 1

    def visits(self):
        return int(self.held["deep"][0].n[0])


class Policy(Counting, LearnedPolicy):
    def plan(self, env):
        self.count()
        self.learner.rng.random()
        return super().plan(env)


class Explorer(Counting, EpsilonGreedy):
    def greedy(self, outputs, mask=None):
        self.count()
        return super().greedy(outputs, mask)


class NoisyLearner(Counting, DQNLearner):
    def outputs(self, observations):
        self.count()
        return super().outputs(observations) + self.noise(2).numpy()


class CountingAgent(Counting, Agent):
    def plan(self, env):
        self.count()
        return super().plan(env)


class Network(nn.Linear):
    def __init__(self):
        super().__init__(4, 2)
        self.register_buffer("calls", torch.zeros(()))
        self.rows = collections.Counter()
        nn.init.constant_(self.weight, 0.1), nn.init.zeros_(self.bias)

    def forward(self, x):
        self.calls += 1
        self.rows[len(x)] += 1
        self.last = super().forward(x)
        return self.last


def assembled():
    spaces, settings = Spaces.of(make("CartPole-v1")), DQNSettings(**SMALL, network=Network())
    policy = Policy(NoisyLearner(spaces, settings), Explorer(0.3))
    agent = CountingAgent(policy, settings.trajectory(spaces))
    policy.agent, agent.buffer = agent, agent.trajectory.buffer
    return agent


def test_a_run_with_evaluations_equals_one_without():
    plain, watched = assembled(), assembled()
    run(plain, make("CartPole-v1"), StopAfterNSteps(60), seed=0)
    run(watched, make("CartPole-v1"), StopAfterNSteps(60), Evaluate(every=20, episodes=1), seed=0)
    policy = watched.policy
    assert [p.visits() for p in (watched, policy, policy.learner, policy.explorer)] == [60] * 4
    assert policy.learner.model.actor[0].rows == plain.policy.learner.model.actor[0].rows
    assert same_state(weights(plain), weights(watched))


def test_a_view_shares_the_weights_and_the_buffer_and_a_snapshot_has_its_own_weights():
    run(agent := assembled(), make("CartPole-v1"), StopAfterNSteps(8), seed=0)
    view, snapshot = agent.for_evaluation(), agent.snapshot()
    first, shared, own = (a.policy.learner.model.actor[0].weight for a in (agent, view, snapshot))
    assert shared is first and torch.equal(own, first) and own.data_ptr() != first.data_ptr()
    assert view.buffer is agent.buffer and view.policy.agent is view
    built_in = DQN(make("CartPole-v1"), **SMALL)
    assert built_in.for_evaluation().policy.learner is built_in.policy.learner


def test_what_cannot_be_copied_is_named():
    agent = assembled()
    agent.policy.feed = types.SimpleNamespace(ticks=(n for n in range(9)))
    with pytest.raises(ValueError, match=r"can't be copied.*because of SimpleNamespace\.ticks"):
        evaluate(agent, make("CartPole-v1"), 1)


@pytest.mark.parametrize("part", [lambda agent: agent, lambda agent: agent.policy])
def test_a_snapshot_that_explores_does_so_in_an_evaluation(part):
    agent, env = DQN(make("CartPole-v1"), 0, **SMALL), make("CartPole-v1")
    exploring, greedy = (evaluate(agent, env, 5, seed=0, greedy=g).lengths for g in (False, True))
    snapshot = part(agent).snapshot(greedy=False)
    assert evaluate(snapshot, env, 5, seed=0).lengths == exploring != greedy
    assert evaluate(snapshot.snapshot(), env, 5, seed=0).lengths == greedy
    # An evaluation seeds each episode anew, so only its first is that of a run with the seed.
    played, explored, exploited = (
        run(policy, env, StopAfterNSteps(sum(exploring)), TotalRewardPerEpisode(), seed=0).rewards
        for policy in (snapshot, agent.for_evaluation(greedy=False), agent.for_evaluation())
    )
    assert played == explored != exploited and played[0] == exploring[0]


def test_a_view_is_not_mixed_up_with_what_an_earlier_one_has_freed():
    with viewing(None):
        for _ in range(20):
            owner = types.SimpleNamespace(rows=[{"n": n} for n in range(100)])
            assert view_of(owner, None).rows == owner.rows
