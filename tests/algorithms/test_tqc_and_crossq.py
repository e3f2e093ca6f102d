"""The losses and layers of TQC and CrossQ, against the papers' equations written out plainly."""

import copy

import numpy as np
import pytest
import torch

from rlcore.algorithms import TQC, CrossQ
from rlcore.algorithms.crossq import BatchRenorm
from rlcore.learning import squashed_gaussian
from tests.algorithms.entries import same_state, weights
from tests.algorithms.test_own_critics_and_learners import logged
from tests.programs import plainly, replaying

DATA = logged(12)


def set_up(algorithm, **settings):
    agent = algorithm(DATA, seed=0, hidden=(8,), gamma=0.9, ent_coef=0.3, **settings)
    learner = agent.policy.learner
    batch, noise = learner.prepare(DATA.buffer[:]), learner.noise(12, 1)
    with torch.no_grad():
        following = squashed_gaussian(learner.model.actor(batch.next_observations), noise)
    return agent, batch, noise, *following


def test_tqc_regresses_every_critic_on_the_lowest_of_the_pooled_quantiles():
    settings = {"n_critics": 3, "n_quantiles": 4, "top_quantiles_to_drop_per_net": 1}
    agent, batch, noise, actions, log_probs = set_up(TQC, **settings)
    learner, terms = agent.policy.learner, []
    ahead = learner.model.target(batch.next_observations, actions)
    quantiles = learner.model.critics(batch.observations, batch.actions).detach()
    for row, critic, m in np.ndindex(12, 3, 4):
        for atom in sorted(ahead[:, row].flatten().tolist())[:9]:
            soft = 0 if DATA.terminated[row] else atom - 0.3 * float(log_probs[row])
            error = DATA.rewards[row] + 0.9 * soft - float(quantiles[critic, row, m])
            huber = error**2 / 2 if abs(error) <= 1 else abs(error) - 0.5
            terms.append(abs((2 * m + 1) / 8 - (error < 0)) * huber)
    assert learner.critic_loss(batch, noise)[0].item() == pytest.approx(np.mean(terms), rel=1e-4)
    values = learner.q_values(batch.observations, batch.actions)
    assert torch.allclose(values, quantiles.mean(2).mean(0), atol=1e-6)


def test_crossq_values_both_states_in_one_batch_and_has_no_target():
    agent, batch, noise, actions, log_probs = set_up(CrossQ)
    learner = agent.policy.learner
    states = torch.cat([batch.observations, batch.next_observations])
    both = copy.deepcopy(learner.model.critics).train()(states, torch.cat([batch.actions, actions]))
    targets = batch.rewards + batch.discounts * (both[:, 12:].amin(0) - 0.3 * log_probs)
    loss = learner.critic_step(learner.critic_loss, batch, noise, learning_rate=0.0)["loss"]
    assert loss.item() == pytest.approx((both[:, :12] - targets).square().mean().item(), rel=1e-4)
    assert not hasattr(learner.model, "target") and learner.critic_step.beta1 == 0.5


def test_crossqs_actor_and_its_statistics_change_at_every_third_update():
    agent, changes = set_up(CrossQ)[0], []
    for _ in range(6):
        before = weights(agent)
        agent.policy.learner.learn(DATA.buffer[:])
        changed = [name for name, now in weights(agent).items() if not now.equal(before[name])]
        changes.append({name.partition(".")[0] for name in changed if "running" in name})
    assert changes == [{"critics"}, {"critics"}, {"critics", "actor"}] * 2


@pytest.mark.parametrize(("mean", "deviation"), [(0.5, 2.0), (100.0, 10.0)])
def test_batch_renormalisation_is_ioffes(mean, deviation):
    x = torch.randn(50, 3, generator=torch.Generator().manual_seed(0)) * deviation + mean
    x, layer = x.requires_grad_(), BatchRenorm(3).train()
    layer.corrects, running = True, (1 + 1e-3) ** 0.5
    centre, spread = x.mean(0), (x.var(0, correction=0) + 1e-3).sqrt()
    r, d = (spread / running).clamp(1 / 3, 3), (centre / running).clamp(-5, 5)
    outputs = layer(x), (x - centre) / spread * r.detach() + d.detach()
    gradients = [torch.autograd.grad(each.sin().sum(), x)[0] for each in outputs]
    assert torch.allclose(*outputs, atol=1e-4) and torch.allclose(*gradients, atol=1e-4)
    assert torch.allclose(layer.norm.running_mean, 0.01 * centre)


@pytest.mark.parametrize(
    ("algorithm", "settings"), [(TQC, {}), (CrossQ, {"renorm_warmup_steps": 15})]
)
def test_replayed_updates_are_the_plain_ones(algorithm, settings):
    def trained():
        agent = set_up(algorithm, **settings)[0]
        for _ in range(30):
            agent.policy.learner.learn(DATA.buffer[:])
        return weights(agent)

    with replaying() as replays:
        replayed = trained()
    with plainly():
        assert replays and same_state(trained(), replayed)
