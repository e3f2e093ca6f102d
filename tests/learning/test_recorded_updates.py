"""Updates that are replayed from a record give what plain updates give, to the bit."""

import pytest
import torch
from torch import nn

from rlcore import StopAfterNSteps, run
from rlcore.algorithms import DQN, PPO, SAC, DQNLearner
from rlcore.envs import make
from rlcore.hooks import Checkpoint, DoEveryNSteps
from rlcore.learning import DivergedError, GradientStep, changing, losses, step
from rlcore.policies import Linear
from tests.algorithms.entries import same_state, weights
from tests.algorithms.test_conformance import neural, trained
from tests.offline.test_conformance import each, fitted
from tests.probes import Tempting
from tests.programs import no_host_reads, plainly, replaying

REPLAY = {"learning_starts": 8, "batch_size": 8, "train_freq": 1}


def assert_replays_match(train):
    with plainly():
        expected = weights(train())
    with replaying() as replays:
        assert same_state(weights(train()), expected)
    assert replays


@pytest.fixture
def as_on_a_gpu(monkeypatch):
    for module in step, losses:
        monkeypatch.setattr(module, "reads_are_slow", lambda device: True)


@neural
def test_every_algorithm_is_replayed(entry):
    if "memory" in entry.settings:
        pytest.skip("Its batches keep changing shape, so it is never recorded.")
    assert_replays_match(
        lambda: trained(entry, steps=entry.settings.get("learning_starts", 32) + 32)
    )


@each
def test_every_offline_algorithm_is_replayed(cls):
    assert_replays_match(lambda: fitted(cls))


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(3, 8), nn.BatchNorm1d(8), nn.Dropout(0.2))
        self.is_squashed = False

    def forward(self, x):
        return self.body(x).tanh() if self.is_squashed else self.body(x)


class Annealing(DQNLearner):
    calls = changing()

    def update(self, batch):
        self.calls = getattr(self, "calls", 0) + 1
        return super().update(batch)

    def td_loss(self, batch):
        loss, report = super().td_loss(batch)
        return loss * self.gamma * (1 if self.gamma < 0.9 and self.steps > 45 else 0.5), report


def interfere(t, agent, env):
    agent.gamma, agent.max_grad_norm = 0.8, 0.1
    for layer in agent.policy.learner.model.modules():
        if isinstance(layer, Gated):
            layer.is_squashed = True


@pytest.mark.parametrize(
    ("cls", "settings"),
    [
        (DQN, REPLAY | {"learner": Annealing, "normalize_observations": True}),
        (DQN, REPLAY | {"optimizer": "rmsprop", "prioritized": True}),
        (PPO, {"n_steps": 8, "clip_range": Linear(0.3, 0.1, 60), "ent_coef": Linear(0.1, 0, 40)}),
    ],
)
def test_users_networks_and_learners_are_replayed_through_changes(cls, settings):
    def train():
        torch.manual_seed(0)
        agent = cls(env := Tempting(), network=Gated(), **settings)
        run(agent, env, StopAfterNSteps(56), DoEveryNSteps(30, interfere), seed=0)
        return agent

    assert_replays_match(train)


def test_a_large_update_resumes_exactly_though_its_record_is_lost(tmp_path):
    def train(folder, steps):
        agent = SAC(env := make("Pendulum-v1"), batch_size=64, learning_starts=4)
        run(agent, env, StopAfterNSteps(steps), Checkpoint(tmp_path / folder), seed=0)
        return weights(agent)

    train("parts", 10)
    assert same_state(train("parts", 14), train("whole", 14))


@pytest.mark.parametrize("way", [plainly, replaying])
@pytest.mark.parametrize("optimizer", ["adam", "sgd"])
def test_a_hook_reads_each_parameters_latest_gradient(way, optimizer):
    net, x = nn.Linear(3, 2), torch.ones(3)
    descend, loss = GradientStep(net, optimizer=optimizer), lambda x: net(x).sum()
    with way():
        for scale in range(6):
            descend(loss, x * scale, learning_rate=0.1)
            assert net.weight.grad.tolist() == [[scale] * 3] * 2
            net.zero_grad()
    descend.max_grad_norm = 0.5
    net.weight.requires_grad_(False)
    descend(loss, x, learning_rate=0.1)
    assert net.weight.grad is None and net.bias.grad.norm().item() == pytest.approx(0.5)


@pytest.mark.parametrize("cls", [DQN, SAC, PPO])
def test_an_update_reads_nothing_on_the_host(cls, as_on_a_gpu, monkeypatch):
    monkeypatch.setattr("rlcore.learning.actor_critic.reads_are_slow", lambda device: True)
    env = make("Pendulum-v1" if cls is SAC else "CartPole-v1")
    agent = cls(env, hidden=(8,), **({"n_steps": 8, "n_epochs": 2} if cls is PPO else REPLAY))
    run(agent, env, StopAfterNSteps(8), seed=0)
    update, calls = agent.policy.learner.update, []

    def checked(batch):
        calls.append(batch)
        with no_host_reads():
            return update(batch)

    agent.policy.learner.update = checked
    run(agent, env, StopAfterNSteps(8), seed=0)
    assert calls


def test_on_a_gpu_no_weight_moves_from_a_divergence_until_it_is_raised(as_on_a_gpu):
    net = nn.Linear(1, 1)
    descend, loss = GradientStep(net), lambda x: net(x).sum()
    descend(loss, torch.ones(1), learning_rate=0.1)
    before = net.weight.item()
    for x in torch.nan, 1.0, 1.0:
        descend(loss, torch.tensor([x]), learning_rate=0.1)
    with pytest.raises(DivergedError, match="at update 2; the weights are as they were"):
        descend.state_dict()
    assert net.weight.item() == before and descend.counts.tolist() == [1, 1]


def test_the_gpus_projection_is_the_cpus():
    generator, support = torch.Generator().manual_seed(0), torch.linspace(0, 6, 7)
    chances, points = torch.rand(2, 5, 7, generator=generator)
    points = (points * 18 - 3).round() / 2
    dense = losses._project_densely(chances, points.clamp(0, 6), 7)
    torch.testing.assert_close(dense, losses.project(chances, points, support))
