"""`check_agent` finds each kind of mistake, raises no false alarm, and changes nothing."""

import random
import warnings

import pytest
import torch
from torch import nn

from rlcore import RandomPolicy, StopAfterNSteps, check_agent, offline, run
from rlcore.algorithms import DQN, PPO, SAC, TD3, PPOLearner
from rlcore.envs import TicTacToeEnv, make, make_vec
from rlcore.games import League
from rlcore.hooks import DoEveryNSteps
from rlcore.learning.checking import has_own_code
from rlcore.wrappers import StateTransformedEnv
from tests.algorithms.entries import ENTRIES, label, same_state, weights
from tests.algorithms.test_own_critics_and_learners import Critic, logged
from tests.probes import Matching

SMALL = {"hidden": (8,), "batch_size": 16}
CALLS = []


class Net(nn.Module):
    def __init__(self, last=lambda x: x, inputs=4, outputs=2, **extras):
        super().__init__()
        self.layer, self.last = nn.Linear(inputs, outputs), last
        for name, value in extras.items():
            setattr(self, name, value)

    def forward(self, *inputs):
        return self.last(self.layer(torch.cat(inputs, dim=1)))


def problems(agent, env):
    with pytest.raises(ValueError, match="would not learn") as caught:
        check_agent(agent, env)
    return str(caught.value).split("\n- ")[1:]


@pytest.mark.parametrize("algorithm", [DQN, PPO])
@pytest.mark.parametrize(
    ("network", "message"),
    [
        (lambda: Net(spare=nn.Linear(1, 1)), "No loss has a gradient for model.actor.0.spare."),
        (lambda: Net(more=[nn.Linear(2, 2)]), "layers in Net.more are never trained"),
        (lambda: Net(more={"a": [nn.Linear(2, 2)]}), "layers in Net.more are never trained"),
        (lambda: Net(lambda x: (-x.abs() - 1).log()), "actor's outputs are NaN"),
        (lambda: Net(lambda x: x - x.mean(0)), "affect each other in the actor"),
        (lambda: Net(lambda x: x.softmax(1)), "gives probabilities"),
    ],
)
def test_a_mistake_in_a_network_is_named(algorithm, network, message):
    agent = algorithm(env := make("CartPole-v1"), network=network(), **SMALL)
    first, *others = problems(agent, env)
    assert message in first and all("short run failed" in other for other in others)


def test_every_problem_is_listed_also_in_a_league():
    network = Net(lambda x: (x - x.mean(0)).softmax(1), 1, 9, spare=nn.Linear(1, 1))
    network.layer, network.more = nn.Sequential(nn.Flatten(), nn.LazyLinear(9)), [nn.Linear(1, 1)]
    league = League(PPO(game := TicTacToeEnv(), network=network, **SMALL))
    assert len(problems(league, game)) == 4 and has_own_code(league)


@pytest.mark.parametrize(("algorithm", "inputs"), [(PPO, 3), (SAC, 4), (TD3, 4)])
def test_a_critic_is_checked_too(algorithm, inputs):
    env = make_vec("Pendulum-v1", 3)
    agent = algorithm(env, critic=lambda: Net(lambda x: x.cumsum(0), inputs, 1), **SMALL)
    (problem,) = problems(agent, env)
    assert "affect each other in the critic" in problem


@pytest.mark.parametrize("algorithm", [SAC, TD3])
def test_a_critic_that_ignores_its_actions_is_found(algorithm):
    class Blind(Net):
        def forward(self, observations, actions):
            return self.layer(observations)

    agent = algorithm(env := make("Pendulum-v1"), critic=lambda: Blind(None, 3, 1), **SMALL)
    assert any("don't depend on the actions" in problem for problem in problems(agent, env))


def test_a_learners_unused_and_misplaced_modules_are_named():
    class Forgetful(PPOLearner):
        def __init__(self, spaces, settings):
            super().__init__(spaces, settings)
            self.model.head, self.decoder = nn.Linear(4, 1), nn.Linear(4, 1)

    misplaced, unused = problems(PPO(env := make("CartPole-v1"), learner=Forgetful), env)
    assert "Forgetful.decoder" in misplaced and "self.model" in misplaced and "model.head" in unused


def test_an_offline_agent_is_checked_on_its_dataset():
    check_agent(offline.CQL(data := logged(), critic=lambda: Critic(4), **SMALL), data)
    agent = offline.BC(data, network=Net(inputs=3, outputs=1, spare=nn.Linear(1, 1)), **SMALL)
    assert "spare" in problems(agent, data)[0]


@pytest.mark.parametrize("entry", ENTRIES, ids=label)
def test_no_built_in_algorithm_raises_an_alarm_or_is_changed(entry):
    agent = entry.agent(env := entry.env(Matching))
    if "hidden" in entry.settings and entry.algorithm.__name__ != "Munchausen":
        assert not has_own_code(agent)
        agent = entry.agent(env, learner=type("Own", (type(agent.policy.learner),), {}))
    before = agent.state_dict()
    with warnings.catch_warnings(action="error"):
        check_agent(agent, env)
    assert same_state(agent.state_dict(), before)


def test_sound_networks_raise_no_alarm():
    last = nn.Linear(8, 2)
    nn.init.zeros_(last.weight)
    layers = nn.Linear(4, 8).requires_grad_(False), nn.BatchNorm1d(8), nn.Dropout(0.5), last
    noisy = Net(lambda x: (x + torch.randn_like(x)).log_softmax(1), activations=[nn.ReLU()])
    for network in (nn.Sequential(*layers), noisy):
        check_agent(PPO(env := make("CartPole-v1"), network=network, **SMALL), env)
    check_agent(RandomPolicy(), env)


def test_it_warns_of_scales_that_the_agent_does_not_undo():
    env = StateTransformedEnv(make("CartPole-v1"), lambda state: state * 1e5)
    settings = SMALL | {"reward_transform": lambda reward: 1e4 * reward}
    with pytest.warns(UserWarning, match="stall learning") as caught:
        check_agent(PPO(env, **settings), env)
    assert ["observations" in str(warning.message) for warning in caught] == [True, False]
    with warnings.catch_warnings(action="error"):
        check_agent(PPO(env, normalize_observations=True, normalize_returns=True, **settings), env)


def test_a_run_is_the_same_with_checks_before_it_and_within_it():
    class Noting(Net):
        @classmethod
        def draw(cls):
            return random.random()

        def forward(self, x):
            CALLS.append(self.draw())
            return super().forward(x)

    def train(check):
        def shaped(reward):
            nonlocal count
            count += 1
            return reward + count / 100

        count, env = 0, make_vec("CartPole-v1", 2)
        CALLS.clear()
        torch.manual_seed(0)
        random.seed(0)
        settings = {"prioritized": True, "learning_starts": 8, "reward_transform": shaped}
        check(agent := DQN(env, network=Noting(), **SMALL, **settings), env)
        hook = DoEveryNSteps(30, lambda t, agent, env: check(agent, env))
        run(agent, env, StopAfterNSteps(50), hook, seed=0)
        return weights(agent), list(CALLS)

    assert same_state(train(check_agent), train(lambda agent, env: None))
