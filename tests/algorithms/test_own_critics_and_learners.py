"""`critic=` and `learner=`: a user's critic or subclass, in every algorithm that takes one."""

import functools

import numpy as np
import pytest
import torch
from torch import nn

from rlcore import Dataset, StopAfterNSteps, fit, load, offline, run
from rlcore.algorithms import (
    DQN,
    MAPPO,
    PPO,
    PQN,
    SAC,
    TD3,
    TQC,
    CrossQ,
    DQNLearner,
    PPOLearner,
    Rainbow,
    SACLearner,
)
from rlcore.envs import make
from rlcore.policies import Agent
from tests.algorithms.entries import ENTRIES, label, same_state, weights
from tests.algorithms.test_seams import resumed_like_whole
from tests.probes import Matching

REPLAY = {"hidden": (8,), "batch_size": 8, "learning_starts": 10, "buffer_size": 100}
ROLLOUT = {"hidden": (8,), "n_steps": 16, "n_epochs": 2}
NEURAL = [e for e in ENTRIES if "hidden" in e.settings and e.algorithm.__name__ != "Munchausen"]
pendulum = functools.partial(make, "Pendulum-v1")


class Critic(nn.Module):
    def __init__(self, inputs, outputs=1):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(inputs, 8), nn.Dropout(0.1), nn.Linear(8, outputs))

    def forward(self, *inputs):
        return self.layers(torch.cat(inputs, dim=1))


def logged(rows=40):
    rng = np.random.default_rng(0)
    states, ends = rng.normal(size=(rows + 1, 3)), np.arange(rows) % 10 == 9
    actions = rng.uniform(-1, 1, (rows, 1))
    return Dataset(states[:-1], actions, rng.normal(size=rows), states[1:], ends, ends & False)


@pytest.mark.parametrize(
    ("algorithm", "settings", "critic", "count"),
    [
        (PPO, ROLLOUT, lambda: Critic(3), 1),
        (SAC, REPLAY, lambda: Critic(4), 2),
        (TD3, REPLAY, lambda: Critic(4), 2),
        (CrossQ, REPLAY, lambda: Critic(4), 2),
        (TQC, REPLAY | {"n_critics": 3, "n_quantiles": 4}, lambda: Critic(4, 4), 3),
    ],
)
def test_a_critic_is_seeded_trained_resumed_and_loaded(
    algorithm, settings, critic, count, tmp_path
):
    def build(env):
        return algorithm(env, critic=critic, **settings)

    agent = resumed_like_whole(build, pendulum, tmp_path / "checkpoints")
    own = {n: p for n, p in agent.policy.learner.model.named_parameters() if n.startswith("critic")}
    first = weights(build(pendulum()))
    assert len(own) == 4 * count and not any(torch.equal(p, first[n]) for n, p in own.items())
    assert len({float(p.sum()) for name, p in first.items() if name in own}) == len(own)
    agent.save(path := tmp_path / "agent.safetensors")
    with pytest.raises(ValueError, match="critic="):
        load(path)
    assert load(path, critic=critic).value(np.ones(3)) == agent.value(np.ones(3))


def test_mappos_critic_reads_the_whole_team():
    class TeamCritic(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = nn.LazyLinear(1)

        def forward(self, seen):
            return self.layer(torch.cat([*seen["all"], seen["seat"]], dim=1))

    entry = next(entry for entry in ENTRIES if entry.algorithm is MAPPO)
    agent = entry.agent(env := entry.env(Matching), critic=TeamCritic)
    before = agent.policy.learner.model.critic.layer.weight.clone()
    run(agent, env, StopAfterNSteps(40), seed=0)
    assert not torch.equal(agent.policy.learner.model.critic.layer.weight, before)


@pytest.mark.parametrize("algorithm", [offline.CQL, offline.TD3BC, offline.MOPO])
def test_offline_algorithms_take_a_critic(algorithm):
    agent = algorithm(data := logged(), critic=lambda: Critic(4), hidden=(8,), batch_size=8)
    before = agent.policy.learner.model.critics[1].layers[0].weight.clone()
    fit(agent, data, StopAfterNSteps(2), seed=0)
    assert not torch.equal(agent.policy.learner.model.critics[1].layers[0].weight, before)


SAME = Critic(4)


@pytest.mark.parametrize(
    ("algorithm", "settings", "message"),
    [
        (SAC, {"critic": SAME}, "a function that makes a new"),
        (SAC, {"critic": lambda: SAME}, "a function that makes a new"),
        (PPO, {"critic": lambda: None}, "a function that makes a new"),
        (SAC, {"critic": lambda: Critic(3)}, r"critic failed.*actions shaped \(rows, 1\)"),
        (TQC, {"critic": lambda: Critic(4)}, r"must give \(rows, 25\)"),
        (PPO, {"critic": lambda: Critic(3), "memory": "gru"}, "memory can't reach"),
        (SAC, {"critic": lambda: Critic(4), "share_features": True}, "share_features can't"),
        (PPO, {"learner": DQNLearner}, "subclass of PPOLearner, got DQNLearner"),
        (TQC, {"learner": SACLearner}, "subclass of TQCLearner"),
        (CrossQ, {"tau": 0.1}, "no setting 'tau'"),
    ],
)
def test_what_cannot_work_is_refused_when_built(algorithm, settings, message):
    with pytest.raises((ValueError, TypeError), match=message):
        algorithm(pendulum(), **settings)


def counting(usual):
    class Counting(usual):
        calls = 0

        def update(self, batch):
            self.calls += 1
            return super().update(batch)

    return Counting


@pytest.mark.parametrize("entry", NEURAL, ids=label)
def test_every_neural_algorithm_takes_a_learner(entry, tmp_path):
    env = entry.env(Matching)
    learner = counting(type(entry.agent(env).policy.learner))
    agent = entry.agent(env, learner=learner, learning_rate=1e-3)
    run(agent, env, StopAfterNSteps(entry.settings.get("learning_starts", 32) + 8), seed=0)
    assert agent.policy.learner.calls == agent.policy.learner.updates > 0
    agent.save(path := tmp_path / "agent.safetensors")
    with pytest.raises(ValueError, match="learner="):
        load(path)
    loaded = load(path, learner=learner)
    assert loaded.policy.learner.calls and same_state(weights(loaded), weights(agent))


@pytest.mark.parametrize("name", ["BC", "CQL", "IQL", "TD3BC", "MOPO", "MOPP"])
def test_every_offline_algorithm_takes_a_learner(name):
    learner = counting(getattr(offline, f"{name}Learner"))
    agent = getattr(offline, name)(data := logged(), learner=learner, hidden=(8,), batch_size=8)
    fit(agent, data, StopAfterNSteps(2), seed=0)
    assert agent.policy.learner.calls == 2
    fit(agent, data, StopAfterNSteps(1), seed=0)
    assert agent.policy.learner.calls == 3


class WithHead(PPOLearner):
    def __init__(self, spaces, settings, weight=1.0):
        super().__init__(spaces, settings)
        self.model.head, self.weight = nn.Linear(3, 1), weight

    def ppo_loss(self, rows, *args):
        loss, report = super().ppo_loss(rows, *args)
        return loss + self.weight * self.model.head(rows["observations"]).square().mean(), report


def test_a_module_that_a_learner_adds_is_seeded_trained_and_resumed(tmp_path):
    def build(env):
        return PPO(env, learner=functools.partial(WithHead, weight=0.5), **ROLLOUT)

    agent = resumed_like_whole(build, pendulum, tmp_path)
    assert not torch.equal(weights(agent)["head.weight"], weights(build(pendulum()))["head.weight"])


def test_an_algorithm_that_would_ignore_learner_refuses_it():
    entry = next(entry for entry in ENTRIES if entry.algorithm.__name__ == "Munchausen")
    with pytest.raises(ValueError, match="build_learner"):
        entry.agent(entry.env(Matching), learner=DQNLearner)


@pytest.mark.parametrize(
    ("algorithm", "method"),
    [(PPO, "update"), (PPO, "ppo_loss"), (SAC, "critic_loss"), (TD3, "actor_loss")],
)
def test_a_learners_method_on_the_agent_is_refused(algorithm, method):
    subclass = type("Mine", (algorithm,), {method: lambda self, *args: None})
    with pytest.raises(ValueError, match=rf"Mine\.{method} would never be called.*learner="):
        subclass(pendulum())


@pytest.mark.parametrize(
    "head", [nn.Linear(3, 1), nn.Parameter(torch.zeros(1)), {"heads": [nn.Linear(3, 1)]}]
)
def test_layers_outside_the_model_are_refused_before_the_first_step(head):
    online = PPO(pendulum(), learner=counting(PPOLearner), **ROLLOUT)
    cloning = offline.BC(data := logged(), hidden=(8,))
    online.policy.learner.head = cloning.policy.learner.head = head
    message = r"\.head are never trained.*self\.model\.head"
    for agent in (online, Agent(online.policy, online.trajectory)):
        with pytest.raises(ValueError, match=message):
            run(agent, pendulum(), StopAfterNSteps(1))
    with pytest.raises(ValueError, match=message):
        fit(cloning, data, StopAfterNSteps(1))
    assert online.policy.learner.steps == cloning.policy.learner.updates == 0


def test_layers_outside_the_model_may_be_frozen_or_have_an_optimiser():
    class Careful(PPOLearner):
        def __init__(self, spaces, settings):
            super().__init__(spaces, settings)
            self.alias, self.frozen = self.model.actor, nn.Linear(3, 1).requires_grad_(False)
            self.first, self.second, self.third = (nn.Linear(3, 1) for _ in range(3))
            self.first_step = self.gradient_step(self.first)
            self.optimisers = [torch.optim.SGD(self.second.parameters())]
            self.third.optimiser = torch.optim.SGD(self.third.parameters())
            self.cycle = []
            self.cycle.append(self.cycle)

    run(agent := PPO(pendulum(), learner=Careful, **ROLLOUT), pendulum(), StopAfterNSteps(16))
    assert agent.policy.learner.updates == 1


@pytest.mark.parametrize(
    ("algorithm", "usual", "names", "meant"),
    [
        (PPO, PPOLearner, "ppo_los", "ppo_loss"),
        (PPO, PPOLearner, "PPO_loss columns", "ppo_loss"),
        (PPO, PPOLearner, "udpate ppo_loss", "update"),
        (PPO, PPOLearner, "loss", "ppo_loss"),
        (SAC, SACLearner, "compute_loss", "critic_loss or actor_loss"),
        (SAC, SACLearner, "build_critic", "build_critics"),
    ],
)
def test_a_misnamed_override_is_refused(algorithm, usual, names, meant):
    mixin = type("Mixin", (), dict.fromkeys(names.split(), lambda self: None))
    with pytest.raises(ValueError, match=rf"Mine\.{names.split()[0]} .*Name it {meant}"):
        algorithm(pendulum(), learner=functools.partial(type("Mine", (mixin, usual), {})))


@pytest.mark.parametrize(
    "names", ["ppo_loss ppo_loss2 compute_loss", "update ppg_loss", "_ppo_los", "aux_loss"]
)
def test_a_learners_helpers_are_not_taken_for_misnamed_overrides(names):
    learner = type("Mine", (PPOLearner,), dict.fromkeys(names.split(), lambda self: None))
    assert type(PPO(pendulum(), learner=learner).policy.learner) is learner


def trained_reporting(report, algorithm, method, **settings):
    """The learner after a run in which its loss reports `report(loss, the usual report)`."""
    env = pendulum() if algorithm in (SAC, TD3) else make("CartPole-v1")
    usual = type(algorithm(env, **settings).policy.learner)

    def own_loss(self, *args):
        loss, usual_report = getattr(usual, method)(self, *args)
        return loss, report(loss, usual_report)

    agent = algorithm(env, learner=type("Mine", (usual,), {method: own_loss}), **settings)
    run(agent, env, StopAfterNSteps(64), seed=0)
    return agent.policy.learner


@pytest.mark.parametrize(
    ("algorithm", "method", "settings"),
    [
        (PPO, "ppo_loss", ROLLOUT),
        (PQN, "td_loss", ROLLOUT),
        (DQN, "td_loss", REPLAY),
        (SAC, "critic_loss", REPLAY),
        (TD3, "critic_loss", REPLAY),
    ],
)
@pytest.mark.parametrize("convert", [lambda x: x, lambda x: x.item()])
def test_a_loss_may_report_a_dict_of_its_own_and_numbers(algorithm, method, settings, convert):
    def report(loss, _):
        return {"mine": convert(loss), "constant": 3}

    learner = trained_reporting(report, algorithm, method, **settings)
    assert learner.metrics["mine"] == pytest.approx(learner.loss)
    assert learner.metrics["constant"] == 3


@pytest.mark.parametrize(
    ("algorithm", "method", "settings", "report", "message"),
    [
        (PPO, "ppo_loss", ROLLOUT | {"target_kl": 0.1}, {}, "'log_ratios'.*Extend"),
        (Rainbow, "c51_loss", REPLAY, {}, "'clipped'.*Extend"),
        (DQN, "td_loss", REPLAY, {"mine": "text"}, "'mine' as a tensor or a number"),
    ],
)
def test_a_report_that_cant_be_used_is_refused(algorithm, method, settings, report, message):
    with pytest.raises(ValueError, match=message):
        trained_reporting(lambda *_: report, algorithm, method, **settings)


def test_an_algorithms_load_leads_to_the_function():
    with pytest.raises(ValueError, match=r"rlcore\.load\(path\)"):
        PPO.load("agent.safetensors")
