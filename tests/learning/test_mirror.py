"""Replay's observations on a device. Where there is no GPU, the CPU stands in for one."""

import copy

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Discrete

from rlcore import StopAfterNSteps, run
from rlcore.algorithms import DQN
from rlcore.algorithms.dqn import DQNLearner
from rlcore.envs import make_vec
from rlcore.hooks import Checkpoint, Evaluate
from rlcore.learning import mirror
from rlcore.policies import UniformSampler
from tests.algorithms.entries import weights
from tests.algorithms.test_conformance import STATE_SPACES
from tests.hooks.resuming import Crash, Trap
from tests.probes import Anything

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
FLOATS = Box(-1, 1, (3,))


@pytest.fixture(autouse=True)
def kinds(monkeypatch):
    """The types of the observations that samplers gave."""
    seen, sample = set(), UniformSampler.sample

    def watched(self, buffer):
        batch = sample(self, buffer)
        seen.update(map(type, torch.utils._pytree.tree_leaves(batch.observations)))
        return batch

    monkeypatch.setattr(UniformSampler, "sample", watched)
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)
    monkeypatch.setattr(mirror, "_LEAST_BATCH", 0)
    monkeypatch.setattr(mirror, "_AT_ONCE", 7)
    monkeypatch.setattr(mirror, "room_on", lambda device: 10**7)
    return seen


def made(space=FLOATS, mirrored=True, **settings):
    env = make_vec(lambda: Anything(copy.deepcopy(space), Discrete(2)), 3)
    small = {"buffer_size": 20, "batch_size": 4, "learning_starts": 25, "hidden": (8,)}
    learner = (agent := DQN(env, 0, device=DEVICE, **small | settings)).policy.learner
    learner._on_cpu, learner._mirror = False, mirror.Mirror(learner.device) if mirrored else None
    return agent, env


def trained(agent, env, hook=None):
    run(agent, env, StopAfterNSteps(60), hook, seed=0)
    return weights(agent)


@pytest.mark.parametrize("kind", STATE_SPACES)
@pytest.mark.parametrize("settings", [{"n_steps": 1}, {"n_steps": 3, "prioritized": True}])
def test_a_run_is_the_one_without_a_mirror(kind, settings, kinds):
    agent, env = made(STATE_SPACES[kind], **settings)
    mirrored = trained(agent, env, Evaluate(every=21, episodes=1))
    assert kinds == {np.ndarray if agent.spaces.has_sets else torch.Tensor}
    torch.testing.assert_close(mirrored, trained(*made(STATE_SPACES[kind], False, **settings)))
    assert type(agent.trajectory.buffer[:2].next_observations) in (np.ndarray, dict)


def test_loading_a_state_replaces_what_was_mirrored():
    (agent, env), (other, elsewhere) = made(), made()
    run(agent, env, StopAfterNSteps(60), seed=1)
    trained(other, elsewhere)
    agent.load_state_dict(other.state_dict())
    torch.testing.assert_close(trained(agent, env), trained(other, elsewhere))


def test_a_run_resumes_exactly(tmp_path):
    with pytest.raises(Crash):
        trained(*made(), [Checkpoint(tmp_path, every=15), Trap(50)])
    resumed = trained(*made(), [Checkpoint(tmp_path, every=15), Trap()])
    torch.testing.assert_close(resumed, trained(*made()), rtol=0, atol=0)


def test_a_buffer_that_does_not_fit_stays_in_main_memory(kinds):
    trained(*made(buffer_size=10**6))
    assert kinds == {np.ndarray}


def test_a_users_sampler_or_prepare_still_gets_arrays(kinds, monkeypatch):
    agent, env = made()
    agent.trajectory.sampler = type("Mine", (UniformSampler,), {})(4)
    trained(agent, env)
    prepare = DQNLearner.prepare
    monkeypatch.setattr(DQNLearner, "prepare", lambda self, batch: prepare(self, batch))
    trained(*made())
    assert kinds == {np.ndarray}
