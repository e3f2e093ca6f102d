"""Agents on an env of tensors choose actions and keep their rollouts on its device."""

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Discrete

from rlcore import ResetAfterNSteps, StopAfterNSteps, evaluate, run
from rlcore.algorithms import DQN, PPO, PQN, SAC, TD3
from rlcore.envs import make_vec
from rlcore.hooks import Checkpoint, DoEveryNSteps, Evaluate
from rlcore.learning.on_device import DeviceActor
from rlcore.policies import Linear, Softmax
from tests.algorithms.entries import weights
from tests.envs.arrays import Ledges
from tests.hooks.resuming import Crash, Trap
from tests.probes import Anything
from tests.programs import no_host_reads, plainly, replaying

ROLLOUT = {"hidden": (8,), "n_steps": 6, "batch_size": 48, "n_epochs": 2}
REPLAY = {"hidden": (8,), "learning_starts": 48, "batch_size": 8, "train_freq": 16}
CASES = {
    "PPO with masks": (PPO, None, ROLLOUT | {"clip_range": Linear(0.3, 0.1, 400)}),
    "PPO with a Box": (PPO, "Pendulum-v1", ROLLOUT | {"normalize_observations": True}),
    "PQN": (PQN, "CartPole-v1", ROLLOUT | {"exploration_steps": 400}),
    "DQN with masks": (DQN, None, REPLAY | {"exploration_steps": 400}),
    "SAC": (SAC, "Pendulum-v1", REPLAY),
    "TD3": (TD3, "Pendulum-v1", REPLAY),
}


def built(case, device="cpu", lanes=16, **more):
    cls, name, settings = CASES[case]
    env = make_vec(name, lanes, arrays=True, device=device) if name else Ledges(lanes, device)
    return cls(env, device=device, **settings | more), env


def trained(case, *hooks, device="cpu", **more):
    agent, env = built(case, device, **more)
    run(agent, env, StopAfterNSteps(480), hooks, seed=0)
    return weights(agent)


def assert_exact(case, folder, device="cpu"):
    """Replaying, evaluating and resuming all leave the plain run's weights."""

    def hooks(trap):
        return Checkpoint(folder, every=128), Evaluate(every=160, episodes=1), trap

    with plainly():
        expected = trained(case, device=device)
    with replaying() as replays:
        with pytest.raises(Crash):
            trained(case, *hooks(Trap(300)), device=device)
        found = trained(case, *hooks(Trap()), device=device)
    torch.testing.assert_close(found, expected, atol=0, rtol=0)
    return replays


@pytest.mark.parametrize("case", CASES)
def test_a_replayed_evaluated_and_resumed_run_is_the_plain_one(case, tmp_path):
    assert assert_exact(case, tmp_path)


@pytest.mark.parametrize("case", CASES)
def test_actions_are_chosen_with_no_read_on_the_host(case, monkeypatch):
    choose, calls = DeviceActor._choose, []

    def checked(*args):
        calls.append(1)
        with no_host_reads():
            return choose(*args)

    monkeypatch.setattr(DeviceActor, "_choose", checked)
    with plainly():
        trained(case)
    assert len(calls) >= 27


@pytest.mark.parametrize("case", ["PPO with masks", "DQN with masks"])
def test_actions_have_the_chances_that_prob_gives(case):
    agent, env = built(case, lanes=20_000, seed=0)
    agent.policy.learner.steps = 200
    if case.startswith("PPO"):
        agent.policy.explorer = Softmax(0.005)
    env.seed(0), env.reset()
    actions, _ = DeviceActor(agent.policy.learner).plan(agent.policy, env)
    shares = np.bincount(actions, minlength=3) / env.n
    assert shares == pytest.approx(agent.prob(env).mean(0), abs=0.015)
    assert env.legal_action_space_mask()[np.arange(env.n), actions].all()


def test_a_rollout_holds_tensors_and_the_unclipped_draws():
    agent, env = built("PPO with a Box", normalize_observations=False, log_std_init=1.0)
    batches = []
    agent.policy.learner.update = lambda batch: batches.append(batch) or 0.0
    seen = DoEveryNSteps(16, lambda t, agent, env: batches.extend(agent.trajectory._steps[:1]))
    run(agent, env, StopAfterNSteps(96), seen, seed=0, reset_condition=ResetAfterNSteps(4))
    step, *_, rollout = batches
    assert type(step.observations) is torch.Tensor
    assert rollout.actions.std().item() == pytest.approx(np.e, rel=0.2)
    links = rollout.followers[rollout.followers >= 0]
    assert (rollout.followers < 0).view(6, 16).all(1).tolist() == [0, 0, 0, 1, 0, 1]
    assert torch.equal(
        rollout.next_observations[rollout.followers >= 0], rollout.observations[links]
    )


def test_a_rollout_may_begin_in_tensors_and_end_in_arrays():
    agent, env = built("PQN")
    run(agent, env, StopAfterNSteps(48), seed=0)
    run(agent, make_vec("CartPole-v1", 16, arrays=True), StopAfterNSteps(48), seed=0)
    assert agent.policy.learner.updates == 1


def test_a_gpu_keeps_the_images_of_an_env_on_the_host(monkeypatch):
    monkeypatch.setattr("rlcore.learning.learner.reads_are_slow", lambda device: True)
    env = make_vec(lambda: Anything(Box(0, 255, (2, 8, 8), np.uint8), Discrete(3)), 2)
    run(agent := PPO(env, **ROLLOUT), env, StopAfterNSteps(16), seed=0)
    assert agent.policy.learner.updates == 1
    assert type(agent.trajectory._steps[0].next_observations) is torch.Tensor


def test_nan_from_the_network_is_an_error():
    agent, env = built("PPO with masks", seed=0)
    agent.policy.learner.model.actor[-1].bias.data.fill_(np.nan)
    with pytest.raises(ValueError, match="The network gave NaN"):
        run(agent, env, StopAfterNSteps(16))


def test_ppo_learns_on_the_device():
    env = make_vec("CartPole-v1", 64, arrays=True, device="cpu")
    agent = PPO(env, n_steps=32, batch_size=512, n_epochs=4, learning_rate=3e-3)
    run(agent, env, StopAfterNSteps(25_000), seed=0)
    assert evaluate(agent, env, 8, seed=0).mean > 150
