"""The quick ways to act and to learn give what plain torch gives."""

import copy
import shutil

import numpy as np
import pytest
import torch
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx

from rlcore import StopAfterNSteps, run
from rlcore._programs import kernels
from rlcore._programs.backends import compiled
from rlcore.algorithms import DQN, PPO, SAC
from rlcore.data.links import Links
from rlcore.envs import make, make_vec
from rlcore.learning import GradientStep, Network, mlp
from rlcore.learning.layers import Dense, seed_weights

X = torch.linspace(-3, 3, 12).reshape(4, 3)


def seeded(*args, **keywords):
    made = mlp(*args, **keywords)
    seed_weights(made, 0)
    return made


def agrees(net):
    return net.infer(X.numpy()) == pytest.approx(net(X).detach().numpy(), abs=1e-6)


def test_numpy_acting_follows_every_way_of_changing_a_network():
    net = seeded(3, [5], 2)
    changes = [
        lambda: net[0].weight.detach().mul_(2),
        lambda: setattr(net[0].bias, "data", torch.ones(5)),
        lambda: setattr(net[2], "weight", nn.Parameter(torch.ones(2, 5))),
        lambda: net.__setitem__(2, Dense(5, 2)),
        lambda: net.append(Dense(2, 2)),
        lambda: net.double().float(),
        lambda: GradientStep(net)(lambda: net(X).sum(), learning_rate=0.1),
    ]
    for change in changes:
        assert agrees(net)
        change()
    assert agrees(net) and agrees(copy.deepcopy(net))


class Doubled(Dense):
    def forward(self, x):
        return 2 * super().forward(x)


def test_what_numpy_cannot_follow_is_left_to_torch():
    assert Network(Doubled(3, 2)).infer(X.numpy()) is None
    assert Network(nn.Linear(3, 2)).infer(X.numpy()) is None
    normed = seeded(3, [], 2)
    nn.utils.parametrizations.weight_norm(normed[0])
    assert normed.infer(X.numpy()) is None


def test_a_torch_hook_on_a_layer_sees_acting_and_learning():
    agent, rows = DQN(env := make("CartPole-v1"), batch_size=7, learning_starts=4), set()
    agent.predict(np.zeros(4))
    last = agent.policy.learner.model.actor[-1]
    handle = last.register_forward_hook(lambda _, x, y: rows.add(len(y)) or y * 0 + torch.arange(2))
    assert agent.predict(np.linspace(-9, 9, 40).reshape(10, 4)).tolist() == [1] * 10
    run(agent, env, StopAfterNSteps(4), seed=0)
    assert rows == {10, 1, 7}
    handle.remove()
    assert agent.policy.learner.model.actor.infer(np.zeros((1, 4), np.float32)) is not None


def test_no_layer_overwrites_what_a_hook_or_the_caller_holds():
    net, seen = seeded(3, [5], 2), []
    net[0].register_forward_hook(lambda _, x, y: seen.append(y))
    net(X)
    net[1:](seen[0])
    assert seen[0].min() < 0


@pytest.mark.parametrize("outputs", [1, 2])
def test_an_ensemble_has_the_values_and_gradients_of_its_members_apart(outputs):
    net = seeded(3, [5], outputs, members=2)
    w1, b1, w2, b2 = parameters = list(net.parameters())
    apart = torch.stack([(X @ w1[m] + b1[m]).relu() @ w2[m] + b2[m] for m in range(2)])
    torch.testing.assert_close(net(X), apart)
    gradients = (torch.autograd.grad(y.square().sum(), parameters) for y in (net(X), apart))
    torch.testing.assert_close(*gradients)


def test_a_dead_units_moments_never_become_denormal():
    weight = nn.Linear(1, 1, bias=False)
    step = GradientStep(weight)
    for update in range(1_100):
        step(lambda scale: scale * weight.weight.sum(), float(update == 0), learning_rate=0.1)
        assert step.momentum.item() == 0 or step.momentum.item() > 1.2e-38
    assert step.momentum.item() == 0 < step.velocity.item()


@pytest.mark.skipif(shutil.which("g++") is None, reason="needs a C++ compiler")
def test_compiled_gradients_are_the_plain_ones():
    def gradients(compile):
        env = make("Pendulum-v1")
        agent = SAC(env, hidden=(8, 8), batch_size=16, learning_starts=8, compile=compile)
        run(agent, env, StopAfterNSteps(12), seed=0)
        learner = agent.policy.learner
        return learner.metrics, [p.grad for p in learner.model.parameters() if p.requires_grad]

    torch.testing.assert_close(gradients(True), gradients(False), atol=1e-5, rtol=1e-4)


PRODUCTS = [(24, 40, 33), (2, 14, 16, 32), (16, 40, 3), (2, 9, 3, 20), (1, 20, 20), (13, 20, 20)]


@pytest.mark.skipif(shutil.which("g++") is None, reason="needs a C++ compiler")
def test_products_compiled_as_sums_are_the_plain_ones(monkeypatch):
    monkeypatch.setattr(kernels, "prefers_sums", lambda: True)
    generator, factors = torch.Generator().manual_seed(0), []
    for *members, rows, inner, columns in PRODUCTS:
        for shape in (rows, inner), (inner, rows), (columns, inner):
            factors.append(torch.randn(*members, *shape, generator=generator))

    def multiply(*given):
        triples = zip(given[::3], given[1::3], given[2::3], strict=True)
        return [x @ w.mT for a, turned, w in triples for x in (a.tanh(), turned.tanh().mT)]

    code = make_fx(multiply, kernels.decompositions())(*factors).code
    assert code.count("mm.default(") == 2  # Those of thirteen rows, which form no groups.
    torch.testing.assert_close(compiled(multiply, factors)(*factors), multiply(*factors))


def test_bf16_is_near_float32_in_updates_and_leaves_acting_alone(monkeypatch):
    monkeypatch.setattr("rlcore.learning.learner.has_bf16", lambda device: True)
    env, losses, actions = make("Pendulum-v1"), [], []
    for precision in ("float32", "bf16"):
        agent = SAC(env, 0, hidden=(32, 32), batch_size=16, learning_starts=8, precision=precision)
        actions.append(agent.policy.learner.model.actor(X).detach())
        run(agent, env, StopAfterNSteps(12), seed=0)
        losses.append(agent.policy.learner.loss)
    assert losses[0] != losses[1] == pytest.approx(losses[0], rel=0.01)
    assert torch.equal(*actions)
    monkeypatch.setattr("rlcore.learning.learner.has_bf16", lambda device: False)
    with pytest.warns(UserWarning, match="needs a processor that multiplies in bfloat16"):
        SAC(env, precision="bf16")


def test_many_lanes_are_linked_as_a_few_are():
    rng, at_once, in_turn = np.random.default_rng(0), Links(), Links()
    for step in range(30):
        if not step % 4:
            streams = tuple(rng.choice(20, 16, replace=step == 12).tolist())
        ended, cut = rng.random(16) < 0.3, rng.integers(20, size=2).tolist()
        expected = in_turn.link(list(streams), 16 * step, ended)
        assert list(at_once.link(streams, 16 * step, ended)) == expected
        assert at_once.close(cut) == in_turn.close(cut)
        assert list(at_once.latest().items()) == list(in_turn.latest().items())


def test_ppo_takes_next_values_from_the_rows_that_follow():
    agent, batches = PPO(env := make_vec("CartPole-v1", 9), n_steps=64), []
    learner = agent.policy.learner
    learner.update = lambda batch: batches.append(batch) or 0.0
    run(agent, env, StopAfterNSteps(576), seed=0)
    (batch,), model = batches, learner.model
    with torch.no_grad():
        outputs, values = learner.outputs_and_values(vars(batch))
        torch.testing.assert_close(outputs, model.actor(batch.observations))
        expected = model.critic(batch.next_observations).squeeze(1)
        torch.testing.assert_close(learner.next_values(batch, values), expected)
