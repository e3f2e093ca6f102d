"""The mathematics of QR-DQN, Rainbow and PQN, on numbers worked out by hand."""

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Discrete

from rlcore import StopAfterNSteps, run
from rlcore.algorithms import PQN, QRDQN, Rainbow
from rlcore.learning.layers import Dense
from rlcore.learning.losses import project, quantile_huber_loss
from rlcore.learning.noisy import Noisy
from rlcore.policies import Batch, Spaces
from tests.probes import Endless, Wander

SUPPORT = torch.tensor([-1.0, 0.0, 1.0])


@pytest.mark.parametrize(
    ("points", "expected"),
    [
        ([-1.0, 0.0, 1.0], [0.2, 0.3, 0.5]),  # On the atoms themselves, nothing may be lost.
        ([-0.25, 0.25, 0.75], [0.05, 0.5, 0.45]),
        ([-7.0, 3.0, 1.5], [0.2, 0.0, 0.8]),
        ([0.5, 0.5, 0.5], [0.0, 0.5, 0.5]),  # After termination.
    ],
)
def test_the_projection(points, expected):
    found = project(torch.tensor([[0.2, 0.3, 0.5]]), torch.tensor([points]), SUPPORT)
    assert found[0].tolist() == pytest.approx(expected)


def test_the_quantile_loss_and_its_gradient():
    quantiles = torch.tensor([[0.0, 1.0]], requires_grad=True)
    loss = quantile_huber_loss(quantiles, torch.tensor([[0.5, 3.0]]))
    # At 1/4 the errors are 0.5 and 3; at 3/4, -0.5 and 2.
    assert loss.item() == pytest.approx((0.125 + 2.5) / 8 + (0.125 / 4 + 1.5 * 3 / 4) / 2)
    loss.backward()
    assert quantiles.grad[0].tolist() == pytest.approx([-1.5 / 8, (0.5 / 4 - 3 / 4) / 2])


def test_a_noisy_layer_has_the_factorised_weights():
    layer, x = Noisy(Dense(2, 3), 0.5), torch.tensor([[1.0, -2.0]])
    before, after = torch.tensor([0.5, -1.0]), torch.tensor([2.0, 0.0, -1.0])
    weight = layer.mean.weight + 0.5 / 2**0.5 * torch.outer(after, before)
    expected = x @ weight.T + layer.mean.bias + 0.5 / 2**0.5 * after
    noise = torch.cat([before, after])[None]
    assert torch.allclose(layer(x, noise), expected, atol=1e-6)
    assert layer.infer(x.numpy(), noise.numpy()) == pytest.approx(
        expected.detach().numpy(), abs=1e-6
    )


def test_lambda_returns_follow_each_episode_and_the_legal_actions():
    agent = PQN(Spaces(Box(-9, 9, (2,)), Discrete(2)), hidden=(), gamma=0.5, q_lambda=0.5)
    layer = agent.policy.learner.model.actor[-1]
    layer.weight.data.copy_(torch.eye(2)), layer.bias.data.zero_()  # A state is its Q values.
    now, after = np.float32([[0, 0], [1, 1], [2, 9]]), np.float32([[2, 9], [5, 5], [4, 8]])
    first, both = [True, False], [True, True]
    batch = Batch(
        now, np.zeros(3, int), np.ones(3), after, np.array([0, 1, 0], bool), np.zeros(3, bool)
    )
    batch.masks, batch.next_masks = np.array([both, both, first]), np.array([first, both, both])
    batch.followers = np.array([2, -1, -1])
    returns = agent.policy.learner.lambda_returns(agent.policy.learner.prepare(batch))
    assert returns.tolist() == [1 + 0.5 * (0.5 * 2 + 0.5 * 5), 1, 5]


class Coin(Endless):
    def step(self, choice):
        super().step(choice)
        self.paid = 10.0 * (self.rng.random() < 0.25)


SMALL = {"hidden": (8,), "learning_rate": 0.02, "learning_starts": 200, "train_freq": 2}


def test_both_learn_the_distribution_of_a_gamble():
    def returns(agent):
        run(agent, Coin(truncates=False), StopAfterNSteps(900), seed=0)
        return agent.policy.learner.model.actor[:-1](torch.eye(3)[:1])[0, agent.predict([1, 0, 0])]

    quantiles = returns(QRDQN(Coin(False), n_quantiles=4, **SMALL))
    assert quantiles.tolist() == pytest.approx([0, 0, 0.5, 9.5], abs=1.2)
    shape = {"n_atoms": 3, "v_min": 0, "v_max": 10, "prioritized": False}
    chances = returns(Rainbow(Coin(False), **shape, **SMALL)).softmax(0)
    assert chances.tolist() == pytest.approx([0.75, 0, 0.25], abs=0.08)


def test_rainbow_explores_by_its_noise_alone_and_prob_knows_the_next_draw():
    agent, env = Rainbow(Wander(), seed=0, hidden=(8,), v_min=-5, v_max=5), Wander()
    for mean in agent.policy.learner.model.actor[3].mean.parameters():
        mean.data.zero_()  # So that no action is better.
    pairs = [(agent.prob(env), agent.plan(env)) for _ in range(40)]
    assert {action for _, action in pairs} == {0, 1}
    assert all(chances[action] == 1 for chances, action in pairs)
    assert len({agent.predict(env.state()) for _ in range(20)}) == 1
    assert len({agent.predict(env.state(), greedy=False) for _ in range(40)}) == 2


def test_returns_beyond_the_support_are_warned_of():
    agent = Rainbow(env := Endless(truncates=False), v_min=-1, v_max=0.5, **SMALL)
    with pytest.warns(UserWarning, match="100% of the returns lie beyond v_min=-1 or v_max=0.5"):
        run(agent, env, StopAfterNSteps(210), seed=0)


def test_returns_beyond_the_default_range_are_refused():
    agent = Rainbow(env := Wander(), hidden=(4,), learning_starts=8, reward_transform=lambda r: 500)
    with pytest.raises(ValueError, match="beyond v_min=-100 or v_max=100"):
        run(agent, env, StopAfterNSteps(20), seed=0)
