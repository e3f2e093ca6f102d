import inspect

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Discrete
from torch import nn

from rlcore import StopAfterNSteps, evaluate, run
from rlcore.algorithms import DQN
from rlcore.envs import make, make_vec
from rlcore.hooks import DoEveryNSteps
from rlcore.policies import Batch
from tests.algorithms.entries import same_state, weights
from tests.probes import Anything, Matching, Tempting, Wander


def with_q(values, env=None, **settings):
    """A DQN whose Q values are `values` in every state."""
    q = nn.Linear(3, len(values))
    q.weight.data.zero_()
    q.bias.data = torch.tensor(values, dtype=torch.float32)
    return DQN(env or Wander(Discrete(len(values))), network=q, **settings)


def target(agent, reward, terminated=False, truncated=False, next_mask=None):
    state, mask = np.zeros((1, 3), np.float32), None if next_mask is None else np.bool([next_mask])
    columns = [0], [reward], state, [terminated], [truncated]
    learner = agent.policy.learner
    batch = learner.prepare(Batch(state, *map(np.array, columns), next_masks=mask))
    report = learner.td_loss(batch)[1]
    return (report["errors"] + report["q"]).item()


@pytest.mark.parametrize(
    ("terminated", "truncated", "expected"), [(False, True, 5.5), (True, False, 1), (True, True, 1)]
)
def test_only_termination_ends_bootstrapping(terminated, truncated, expected):
    assert target(with_q([5, 0], gamma=0.9), 1.0, terminated, truncated) == pytest.approx(expected)


@pytest.mark.parametrize("double", [False, True])
def test_the_target_uses_the_next_mask(double):
    agent = with_q([100, 1, 2], gamma=0.5, double=double)
    assert target(agent, 0.0, next_mask=[0, 1, 1]) == 1
    assert target(agent, 3.0, terminated=True, next_mask=[0, 0, 0]) == 3


@pytest.mark.parametrize("ending", ["terminated", "truncated"])
def test_an_empty_final_mask_is_fine_only_when_terminal(ending):
    class DeadEnd(Matching):
        def step(self, choice):
            setattr(self, ending, True)

        def legal_action_space_mask(self):
            return np.full(2, not self.is_done())

    agent = DQN(DeadEnd(), learning_starts=0, train_freq=1)
    if ending == "terminated":
        run(agent, DeadEnd(), StopAfterNSteps(5))
        assert np.isfinite(agent.policy.learner.loss)
    else:
        with pytest.raises(ValueError, match="mask is empty.*is_terminated"):
            run(agent, DeadEnd(), StopAfterNSteps(5))


@pytest.mark.parametrize("lanes", [1, 2, 4])
def test_updates_and_target_copies_keep_their_own_pace(lanes):
    env, copies = make_vec(Wander, lanes), []
    agent = DQN(env, train_freq=4, target_update_interval=6, learning_starts=0)
    learner = agent.policy.learner
    learner.model.target.follow = copies.append
    assert learner.loss is None
    run(agent, env, StopAfterNSteps(24), seed=0)
    assert (learner.updates, len(copies)) == (6, 4)


def test_evaluation_is_greedy_and_makes_no_update_while_training_explores():
    returns = []

    class PaysTheAction(Matching):
        def step(self, choice):
            self.paid, self.terminated = float(choice), True

    agent = with_q([0, 1], exploration_final_eps=1, learning_starts=0, learning_rate=0)
    hook = DoEveryNSteps(10, lambda t, agent, env: returns.extend(evaluate(agent, env).returns))
    run(agent, PaysTheAction(), StopAfterNSteps(40), hook, seed=0)
    assert returns == [1] * 40
    assert agent.policy.learner.updates == 10
    assert set(agent.trajectory.buffer[:].actions) == {0, 1}


def test_the_target_copy_includes_batch_norm_statistics():
    network = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Dropout(), nn.Linear(4, 2))
    agent = DQN(
        Wander(), network=network, learning_starts=8, train_freq=4, target_update_interval=21
    )
    run(agent, Wander(), StopAfterNSteps(21), seed=0)
    model = agent.policy.learner.model
    assert network[1].running_mean.abs().sum() > 0
    assert same_state(model.target.network.state_dict(), model.actor.state_dict())


def test_learns_from_images():
    class Seen(Matching):
        def state(self):
            image = np.zeros((10, 10, 1), np.uint8)
            image[5 * self.s : 5 * self.s + 5] = 255
            return image

        def state_space(self):
            return Box(0, 255, (10, 10, 1), np.uint8)

    agent = DQN(Seen(), hidden=(), learning_starts=32, batch_size=16, train_freq=2)
    run(agent, Seen(), StopAfterNSteps(150), seed=0)
    assert any(isinstance(layer, nn.Conv2d) for layer in agent.policy.learner.model.modules())
    assert evaluate(agent, Seen(), 20, seed=0).mean == 1


def first_weights(run_seed, change=None, **settings):
    agent = DQN(Wander(), **settings)
    if change:
        change(agent)
    run(agent, Wander(), StopAfterNSteps(1), seed=run_seed)
    return weights(agent)


def test_first_weights_come_from_the_run_unless_seeded_or_changed():
    assert same_state(first_weights(0), first_weights(0, lambda a: evaluate(a, Wander(), seed=5)))
    assert not same_state(first_weights(0), first_weights(1))
    assert same_state(first_weights(0, seed=7), first_weights(1, seed=7))
    zeroed = first_weights(0, lambda agent: agent.policy.learner.model.actor[1].bias.data.zero_())
    assert not zeroed["actor.1.bias"].any()
    found = first_weights(0)
    assert torch.equal(found["actor.1.weight"], found["target.network.1.weight"])


def test_a_second_run_does_not_draw_the_weights_again():
    agent = DQN(Wander())
    run(agent, Wander(), StopAfterNSteps(1), seed=0)
    run(agent, Wander(), StopAfterNSteps(1), seed=1)
    assert same_state(weights(agent), first_weights(0))


def test_a_nested_learning_run_keeps_both_runs_transitions_apart():
    agent = DQN(Anything(Discrete(99), Discrete(2)))
    hook = DoEveryNSteps(3, lambda t, a, env: run(a, env, StopAfterNSteps(2), learn=True))
    run(agent, Anything(Discrete(99), Discrete(2)), StopAfterNSteps(7), hook, seed=0)
    buffer = agent.trajectory.buffer
    rows, followers = buffer[:], buffer.followers[: len(buffer)]
    assert len(buffer) == 11
    linked = followers >= 0
    assert np.array_equal(rows.next_observations[linked], rows.observations[followers[linked]])


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"learning_rat": 1}, "Did you mean 'learning_rate'"),
        ({"exploration_fraction": 0.1}, "Use exploration_steps"),
        ({"batch_size": 0}, "batch_size must be a whole number of at least 1"),
        ({"buffer_size": -5}, "buffer_size must be a whole number"),
        ({"gradient_steps": 0}, "gradient_steps must be"),
        ({"gamma": 1.5}, "gamma must be between 0 and 1"),
        ({"learning_rate": float("nan")}, "learning_rate must be between"),
        ({"learning_rate": float("inf")}, "learning_rate must be between"),
        ({"hidden": 64}, r"tuple of sizes such as \(64, 64\)"),
        ({"double": "no"}, "True or False"),
        ({"activation": "gelu"}, "one of"),
        ({"device": "abacus"}, "not available"),
        ({"network": nn.Linear}, "nn.Module instance"),
        ({"network": nn.Linear(9, 2)}, r"float tensors shaped \['rows', 3\]"),
    ],
)
def test_bad_settings_name_the_fix(settings, message):
    with pytest.raises((TypeError, ValueError), match=message):
        DQN(Wander(), **settings)


def test_bad_envs_name_the_fix():
    with pytest.raises(ValueError, match=r"Box.*continuous.*SAC"):
        DQN(make("Pendulum-v1"))
    with pytest.raises(TypeError, match="no policy name"):
        DQN("MlpPolicy", Wander())
    with pytest.raises(TypeError, match=r"make\('CartPole-v1'\)"):
        DQN("CartPole-v1")


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_an_observation_that_is_not_finite_is_refused_at_its_step(value):
    class Broken(Wander):
        def state(self):
            return np.full(3, value if self.t == 1 else 0, np.float32)

    agent = DQN(Broken())
    with pytest.raises(ValueError, match="NaN or infinit"):
        run(agent, Broken(), StopAfterNSteps(9), seed=0)
    assert len(agent.trajectory) == 0


def test_predict_takes_one_observation_or_a_batch_and_checks_them():
    agent = with_q([9, 1, 2, 0], Tempting())
    assert agent.predict([0, 0, 1]) == 0
    assert agent.predict([0, 0, 1], mask=[0, 1, 1, 0]) == 2
    assert agent.predict(np.eye(3)[:2], [[0, 1, 0, 1], [1, 1, 1, 1]]).tolist() == [1, 0]
    for arguments, message in [
        (([0, 1],), "does not fit"),
        (([0, np.nan, 1],), "NaN"),
        (([0, 0, 1], [0, 0, 0, 0]), "mask is empty"),
        (([0, 0, 1], [1, 1]), r"shape \(4,\)"),
    ]:
        with pytest.raises(ValueError, match=message):
            agent.predict(*arguments)


def test_settings_show_in_the_signature_and_the_repr():
    assert list(inspect.signature(DQN).parameters)[:2] == ["env", "seed"]
    assert inspect.signature(DQN).parameters["gamma"].default == 0.99
    assert repr(DQN(Wander(), 3, dueling=True)) == "DQN(seed=3, dueling=True)"
