"""Layers and networks that are added, replaced or frozen after an agent is built."""

import threading

import numpy as np
import pytest
import torch
from torch import nn

from rlcore import StopAfterNSteps, load, run
from rlcore.algorithms import DQN, PPO, SAC, TD3
from rlcore.envs import make
from rlcore.hooks import Checkpoint, DoEveryNSteps
from tests.algorithms.entries import same_state, weights

REPLAY = {"hidden": (8,), "learning_starts": 8, "batch_size": 8, "train_freq": 2}
ROLLOUT = {"hidden": (8,), "n_steps": 8, "n_epochs": 1}


def built(algorithm, **settings):
    env = make("Pendulum-v1" if algorithm in (SAC, TD3) else "CartPole-v1")
    agent = algorithm(env, 0, **ROLLOUT if algorithm is PPO else REPLAY, **settings)
    return agent, agent.policy.learner, env


def linear(inputs, outputs):
    layer = nn.Linear(inputs, outputs)
    nn.init.constant_(layer.weight, 0.1), nn.init.zeros_(layer.bias)
    return layer


def has_learned(layer):
    return bool((layer.weight != 0.1).any())


@pytest.mark.parametrize("steps_before", [0, 16])
@pytest.mark.parametrize(
    ("algorithm", "part", "sizes", "settings"),
    [
        (PPO, "critic", (4, 1), {}),
        (PPO, "actor", (4, 2), {"share_features": True}),
        (DQN, "actor", (4, 2), {}),
        (DQN, "actor", (4, 2), {"optimizer": lambda p: torch.optim.SGD(p, lr=0.1)}),
        (SAC, "actor", (3, 2), {}),
        (TD3, "actor", (3, 1), {}),
    ],
)
def test_a_replaced_network_learns(algorithm, part, sizes, settings, steps_before):
    agent, learner, env = built(algorithm, **settings)
    if steps_before:
        run(agent, env, StopAfterNSteps(steps_before), seed=0)
    setattr(learner.model, part, mine := linear(*sizes))
    run(agent, env, StopAfterNSteps(16), seed=0)
    assert has_learned(mine)


@pytest.mark.parametrize("replaces", [True, False])
def test_the_target_follows_a_changed_network(replaces):
    agent, learner, env = built(DQN, target_update_interval=17)
    if replaces:
        learner.model.actor = nn.Sequential(linear(4, 2))
    else:
        learner.model.actor.append(linear(2, 2))
    run(agent, env, StopAfterNSteps(17), seed=0)
    assert has_learned(learner.model.actor[-1]) and agent.action_values([0] * 4).shape == (2,)
    assert same_state(learner.model.actor.state_dict(), learner.model.target.network.state_dict())


@pytest.mark.parametrize("optimizer", ["adam", "rmsprop"])
def test_a_layer_that_a_hook_replaces_is_resumed_exactly(optimizer, tmp_path):
    def trained(steps, *more):
        agent, learner, env = built(DQN, optimizer=optimizer)
        learner.model.actor[1] = linear(4, 8)

        def renew(t, agent, env):
            agent.policy.learner.model.actor[1] = linear(4, 8)

        run(agent, env, StopAfterNSteps(steps), [DoEveryNSteps(15, renew), *more], seed=0)
        return weights(agent)

    for steps in (15, 22):
        trained(steps, Checkpoint(tmp_path))
    assert same_state(trained(40, Checkpoint(tmp_path)), trained(40))


def with_extras(algorithm):
    """An agent whose loss also reads a module and a parameter that were added to its model."""
    agent, learner, env = built(algorithm)
    model, name = learner.model, "td_loss" if algorithm is DQN else "critic_loss"
    model.extra, model.scale = linear(1, 1), nn.Parameter(torch.ones(()))
    own = getattr(learner, name)

    def loss(*args):
        value, report = own(*args)
        return value + model.scale * model.extra(torch.ones(1)).sum(), report

    setattr(learner, name, loss)
    return agent, model, env


def test_the_only_optimiser_trains_and_saves_what_is_added_to_the_model(tmp_path):
    agent, model, env = with_extras(DQN)
    run(agent, env, StopAfterNSteps(16), seed=0)
    assert has_learned(model.extra) and model.scale != 1
    agent.save(tmp_path / "agent")
    twin = load(tmp_path / "agent", into=with_extras(DQN)[0])
    for each in (agent, twin):
        each.policy.learner.learn(agent.trajectory.buffer[:8])
    assert same_state(weights(agent), weights(twin))


def test_with_several_optimisers_an_added_module_needs_an_owner():
    agent, model, env = with_extras(SAC)
    with pytest.raises(ValueError, match="model.scale needs gradients.*several optimisers"):
        run(agent, env, StopAfterNSteps(16))
    assert agent.policy.learner.steps == 0
    model.scale.requires_grad_(False)
    model.critics.extra = model.extra
    run(agent, env, StopAfterNSteps(16), seed=0)
    assert has_learned(model.extra)


def test_what_a_learners_own_optimiser_holds_is_left_to_that():
    agent, model, env = with_extras(DQN)
    agent.policy.learner.own = torch.optim.SGD([model.scale, *model.extra.parameters()])
    run(agent, env, StopAfterNSteps(16), seed=0)
    assert agent.policy.learner.updates and not has_learned(model.extra)


def test_the_runs_seed_fixes_dropout_and_leaves_torchs_generator_alone():
    def trained(torchs_seed):
        agent, _, env = built(DQN, network=nn.Sequential(linear(4, 8), nn.Dropout(), linear(8, 2)))
        before = torch.manual_seed(torchs_seed).get_state()
        run(agent, env, StopAfterNSteps(30), seed=0)
        assert torch.equal(torch.get_rng_state(), before)
        return agent.action_values([1.0] * 4)

    assert np.array_equal(trained(1), trained(2))


@pytest.mark.parametrize("algorithm", [DQN, PPO])
def test_a_network_may_hold_a_lock_and_a_function_tied_to_it(algorithm):
    class Locked(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer, self.lock = linear(4, 3), threading.Lock()
            self.apply_layer = lambda x: self.layer(x)

        def forward(self, x):
            with self.lock:
                return self.apply_layer(x)

    agent, learner, env = built(algorithm, network=(mine := Locked()))
    run(agent, env, StopAfterNSteps(16), seed=0)
    twin = (learner.model.critic if algorithm is PPO else learner.model.target.network)[0]
    x = torch.ones(1, 4)
    assert torch.equal(twin(x), twin.layer(x)) and not torch.equal(twin(x), mine(x))
    mine.numbers = (n for n in range(3))
    with pytest.raises(ValueError, match="Locked.numbers can't be copied"):
        built(algorithm, network=mine)


def test_a_file_with_a_swapped_activation_opens_only_into_an_agent_that_has_it(tmp_path):
    (agent, learner, _), (other, others_learner, _) = built(DQN), built(DQN)
    learner.model.actor[2] = nn.Softplus()
    agent.save(path := tmp_path / "agent.safetensors")
    with pytest.raises(ValueError, match=r"a Softplus at model\.actor\.2.*into=agent"):
        load(path)
    others_learner.model.actor[2] = nn.Softplus()
    state = np.ones(4, np.float32)
    assert (load(path, into=other).action_values(state) == agent.action_values(state)).all()
