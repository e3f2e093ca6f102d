"""A user's own distribution, optimiser, layers and explorer, as a run changes them."""

import numpy as np
import pytest
import torch
from torch import nn

from rlcore import AbstractHook, StopAfterNSteps, run
from rlcore.algorithms import DQN, PPO, SAC, TD3
from rlcore.envs import make, make_vec
from rlcore.hooks import Checkpoint, DoEveryNSteps, History
from rlcore.policies import EpsilonGreedy
from tests.algorithms.entries import same_state, weights

SMALL = {"learning_starts": 8, "batch_size": 8, "train_freq": 2, "gradient_steps": 1}


class Cooling:
    def __init__(self, spaces):
        self.size, self.temperature = 2, 1.0

    def sample(self, outputs, mask, rng):
        self.temperature *= 0.99
        return (outputs / self.temperature + rng.gumbel(size=outputs.shape)).argmax(1)

    def log_prob_and_entropy(self, outputs, actions, mask):
        chances = torch.distributions.Categorical(logits=outputs / self.temperature)
        return chances.log_prob(actions), chances.entropy()

    def mode(self, outputs, mask):
        return outputs.argmax(1)


class Slowing(torch.optim.Optimizer):
    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.01})
        self.t, self.norms = 0, []

    @torch.no_grad()
    def step(self):
        self.t += 1
        for p in self.param_groups[0]["params"]:
            self.norms.append(float(p.grad.norm()))
            p -= 0.01 / self.t * p.grad / max(self.norms)


def with_distribution(env):
    return PPO(env, n_steps=8, batch_size=8, n_epochs=1, distribution=Cooling), []


def with_optimizer(env):
    return DQN(env, optimizer=Slowing, **SMALL), []


def with_dropout(env):
    torch.manual_seed(0)
    network = nn.Sequential(nn.Linear(4, 8), nn.Dropout(0.8), nn.Linear(8, 2))

    def halve(t, agent, env):
        network[1].p /= 2

    return DQN(env, network=network, **SMALL), [DoEveryNSteps(15, halve)]


@pytest.mark.parametrize("build", [with_distribution, with_optimizer, with_dropout])
def test_what_the_run_changed_in_it_is_resumed_twice(build, tmp_path):
    def trained(steps, *more):
        agent, hooks = build(env := make("CartPole-v1"))
        run(agent, env, StopAfterNSteps(steps), [*hooks, *more], seed=0)
        return weights(agent)

    for steps in (20, 25):
        trained(steps, Checkpoint(tmp_path))
    assert same_state(trained(50, Checkpoint(tmp_path)), trained(50))


def test_the_learning_rate_follows_a_torch_scheduler():
    def build(parameters):
        made.append(torch.optim.SGD(parameters, lr=0.01))
        return made[0]

    made, history = [], History(every=50)
    agent = DQN(env := make("CartPole-v1"), optimizer=build, **SMALL)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(made[0], 0.1)
    run(agent, env, StopAfterNSteps(50), [DoEveryNSteps(20, lambda *_: scheduler.step()), history])
    logged = dict(zip(*map(history.columns().get, ("name", "value")), strict=True))
    assert logged["train/learning_rate"] == agent.learning_rate == pytest.approx(1e-4)
    agent.learning_rate *= 0.5
    run(agent, env, StopAfterNSteps(4))
    assert made[0].param_groups[0]["lr"] == pytest.approx(5e-5)


@pytest.mark.parametrize("algorithm", [SAC, TD3])
@pytest.mark.parametrize("steps_before", [0, 20])
def test_each_of_several_optimisers_keeps_its_own_schedulers_rate(algorithm, steps_before):
    def build(parameters):
        made.append(torch.optim.SGD(parameters, lr=0.01))
        return made[-1]

    made, env = [], make("Pendulum-v1")
    agent = algorithm(env, hidden=(4,), optimizer=build, **SMALL)
    if steps_before:
        run(agent, env, StopAfterNSteps(steps_before), seed=0)
    for optimizer, factor in zip(made, (0.1, 0.5), strict=True):
        optimizer.param_groups[0]["lr"] *= factor
    run(agent, env, StopAfterNSteps(20), seed=0)
    assert [each.param_groups[0]["lr"] for each in made] == pytest.approx([0.001, 0.005])
    assert agent.learning_rate == pytest.approx(0.001)


def test_a_setting_of_an_explorer_that_was_replaced_is_refused():
    agent = DQN(make("CartPole-v1"))
    agent.policy.explorer = EpsilonGreedy(0.05)
    with pytest.raises(ValueError, match="No part of this agent reads exploration_final_eps"):
        agent.exploration_final_eps = 0.01
    assert agent.policy.explorer.epsilon == 0.05


class Asking(AbstractHook):
    batched = True
    gaps = ()

    def post_act(self, agent, env):
        self.before = agent.prob(env)

    def pre_episode(self, agent, env):
        self.before = None

    def pre_act(self, agent, env, action):
        if self.before is not None:
            self.gaps += (np.abs(agent.prob(env) - self.before).max(),)


@pytest.mark.parametrize("learn", [True, False])
@pytest.mark.parametrize("lanes", [None, 2])
def test_with_a_memory_prob_in_pre_act_is_what_the_action_was_drawn_from(lanes, learn):
    env = make("CartPole-v1") if lanes is None else make_vec("CartPole-v1", lanes)
    agent = PPO(env, memory="gru", n_steps=2, n_epochs=1, learning_rate=0.05, seed=0)
    run(agent, env, StopAfterNSteps(12), seed=0)
    hook = run(
        agent.for_evaluation(False) if not learn else agent, env, StopAfterNSteps(12), Asking()
    )
    assert len(hook.gaps) > 3 and max(hook.gaps) == 0
