"""Every neural agent with `device="cuda"`. These skip where there is no GPU."""

import json
import os
import subprocess
import sys

import numpy as np
import pytest
import torch

from rlcore import StopAfterNSteps, evaluate, fit, load, run
from rlcore.algorithms import DQN, PPO, SAC, TD3
from rlcore.envs import make, make_vec
from rlcore.experiments.recipes.pipeline import PipelineDQN
from rlcore.hooks import Checkpoint, DoEveryNSteps
from rlcore.learning import DivergedError, GradientStep
from rlcore.offline import BC, CQL, FQE, MOPO, LeaEnv, ModelBasedOPE
from rlcore.policies import Batch
from tests.algorithms import test_on_device
from tests.algorithms.entries import label, weights
from tests.algorithms.test_conformance import STATE_SPACES, choices, neural, trained
from tests.envs.arrays import Drift
from tests.hooks.resuming import Crash, Trap
from tests.learning.onnx_check import assert_export_matches
from tests.learning.test_recorded_updates import Gated, interfere
from tests.offline.logs import three_steps, two_steps
from tests.offline.test_conformance import ALL, TANK, each, fitted
from tests.offline.test_evaluators import MODEL, rest, zero_then_one
from tests.probes import Anything, Matching, Tempting, Wander
from tests.programs import plainly, replaying

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def assert_near(on_gpu, on_cpu, tolerance=2e-3):
    torch.testing.assert_close(
        weights(on_gpu), weights(on_cpu), atol=tolerance, rtol=tolerance, check_device=False
    )


@pytest.fixture
def devices_seen(monkeypatch):
    """The device of every tensor that a gradient step is given."""
    seen, step = set(), GradientStep.__call__

    def watched(self, loss, *args, **keywords):
        parts = [vars(arg) if isinstance(arg, Batch) else arg for arg in args]
        leaves = torch.utils._pytree.tree_leaves(parts)
        assert not any(isinstance(leaf, np.ndarray) for leaf in leaves)
        seen.update(leaf.device.type for leaf in leaves if isinstance(leaf, torch.Tensor))
        return step(self, loss, *args, **keywords)

    monkeypatch.setattr(GradientStep, "__call__", watched)
    return seen


@neural
def test_learns_with_its_batches_on_the_gpu(entry, devices_seen):
    agent = trained(entry, Matching, entry.steps, device="cuda")
    assert choices(entry, agent, [0, 1]) == pytest.approx([0, 1], abs=0.25)
    assert devices_seen == {"cuda"}
    assert_export_matches(agent, rows=100)


@each
def test_a_fit_matches_the_cpus(cls, devices_seen):
    agent = fitted(cls, device="cuda")
    assert devices_seen == {"cuda"}
    assert_near(agent, on_cpu := fitted(cls))
    states = TANK.observations[:5]
    assert agent.predict(states) == pytest.approx(on_cpu.predict(states), abs=0.5)


@neural
@pytest.mark.parametrize("kind", ["image", "nested"])
def test_takes_images_and_nested_observations_on_lanes(entry, kind):
    env = make_vec(lambda: entry.wrap(Anything(STATE_SPACES[kind], entry.actions)), 2)
    agent = entry.agent(env, device="cuda")
    run(agent, env, StopAfterNSteps(210), seed=0)
    assert np.isfinite(agent.policy.learner.loss)


@pytest.mark.parametrize("cls", [DQN, PPO, PipelineDQN])
def test_honours_masks_with_a_users_network(cls):
    network = torch.nn.Sequential(torch.nn.Linear(3, 8), torch.nn.BatchNorm1d(8))
    pace = {"n_steps": 32} if cls is PPO else {"learning_starts": 32}
    agent = cls(env := Tempting(), network=network, device="cuda", **pace)
    run(agent, env, StopAfterNSteps(100), seed=0)
    assert agent.policy.learner.updates and all(action != s for s, action in env.taken)


@neural
def test_resumes_exactly_and_nested_evaluation_changes_nothing(entry, tmp_path):
    def finish(*hooks):
        env = entry.env(Wander, 2)
        agent = entry.agent(env, device="cuda")
        run(agent, env, StopAfterNSteps(260), hooks, seed=0)
        return weights(agent)

    def hooks(trap):
        nested = DoEveryNSteps(50, lambda t, agent, env: evaluate(agent, env, 1))
        return Checkpoint(tmp_path, every=70), nested, trap

    with pytest.raises(Crash):
        finish(*hooks(Trap(230)))
    torch.testing.assert_close(finish(*hooks(Trap())), finish(), atol=0, rtol=0)


def assert_all_captured(replays):
    assert replays and {replay.__name__ for replay in replays} == {"launch"}


@neural
def test_captured_updates_are_the_plain_ones(entry):
    with plainly():
        expected = weights(trained(entry, device="cuda"))
    with replaying() as replays:
        found = weights(trained(entry, device="cuda"))
    torch.testing.assert_close(found, expected, atol=0, rtol=0)
    if "memory" not in entry.settings:
        assert_all_captured(replays)


@pytest.mark.parametrize("case", test_on_device.CASES)
def test_a_captured_run_on_tensors_is_the_plain_one(case, tmp_path):
    assert_all_captured(test_on_device.assert_exact(case, tmp_path, "cuda"))


@pytest.mark.parametrize("compile", [False, True])
def test_a_users_network_is_captured_through_changes(compile):
    def train(compile):
        torch.manual_seed(0)
        settings = {"learning_starts": 8, "optimizer": "sgd", "device": "cuda", "compile": compile}
        agent = DQN(env := Tempting(), network=Gated(), train_freq=1, **settings)
        run(agent, env, StopAfterNSteps(56), DoEveryNSteps(30, interfere), seed=0)
        return agent

    with replaying() as replays:
        agent = train(compile)
    assert sum(replay.__name__ == "launch" for replay in replays) > 40
    with plainly():
        assert_near(agent, train(False), 1e-4 * compile)


def test_a_divergence_moves_no_weight_and_is_raised_when_the_run_ends():
    agent = DQN(env := Tempting(), learning_starts=4, train_freq=1, device="cuda")
    run(agent, env, StopAfterNSteps(20), seed=0)
    before = weights(agent)
    agent.policy.learner.model.target.network[-1].bias.fill_(np.inf)
    with pytest.raises(DivergedError, match="at update 18"):
        run(agent, env, StopAfterNSteps(10))
    assert torch.equal(weights(agent)["actor.1.weight"], before["actor.1.weight"])


@pytest.mark.parametrize("cls", [PPO, DQN, SAC])
def test_a_compiled_step_matches_the_plain_one(cls):
    def after(compile):
        env = make("Pendulum-v1" if cls is SAC else "CartPole-v1")
        pace = {"n_steps": 16} if cls is PPO else {"learning_starts": 32}
        agent = cls(env, hidden=(8,), device="cuda", compile=compile, **pace)
        run(agent, env, StopAfterNSteps(48), seed=0)
        return agent

    assert_near(after(True), after(False), 1e-4)


@pytest.mark.parametrize("cls", [BC, CQL])
def test_discrete_offline_agents_match_the_cpus(cls):
    assert_near(*(fitted(cls, data=two_steps(), device=d) for d in ("cuda", "cpu")))


def test_the_estimators_give_the_known_answers():
    estimate = FQE(zero_then_one, two_steps(), 0.9, batch_size=32, device="cuda").eval()
    assert estimate.value == pytest.approx(2.8, abs=0.01)
    env = LeaEnv(data := three_steps(), device="cuda", **MODEL).train(600)
    assert env.errors(2).one_step.max() < 0.1
    estimate = ModelBasedOPE(rest, data, env, 0.9, 10).eval()
    assert estimate.value == pytest.approx(2.71, abs=0.01)


def test_a_model_from_the_cpu_serves_an_agent_on_the_gpu():
    agent = MOPO(TANK, device="cuda").use(dynamics=LeaEnv(TANK, seed=0).train(5))
    fit(agent, TANK, StopAfterNSteps(3), seed=0)
    assert np.isfinite(agent.policy.learner.loss)


WITH_NO_GPU = """
import json, sys, rlcore, torch
assert not torch.cuda.is_available()
agents = map(rlcore.load, sys.argv[1:])
print(json.dumps([a.predict([a.spaces.state.high.clip(0, 1)]).item() for a in agents]))
"""


def test_opens_where_there_is_no_gpu(tmp_path):
    agents = [fitted(cls, device="cuda") for cls in ALL]
    for cls, pace in {DQN: {}, PPO: {"n_steps": 500}, SAC: {}, TD3: {}}.items():
        env = make("CartPole-v1" if cls is DQN else "Pendulum-v1")
        agents.append(cls(env, hidden=(8,), device="cuda", normalize_observations=True, **pace))
        run(agents[-1], env, StopAfterNSteps(110 if cls is SAC else 1_010), seed=0)
    paths = [tmp_path / type(agent).__name__ for agent in agents]
    for agent, path in zip(agents, paths, strict=True):
        agent.save(path)
    command = [sys.executable, "-c", WITH_NO_GPU, *paths]
    found = subprocess.check_output(command, env=os.environ | {"CUDA_VISIBLE_DEVICES": ""})
    expected = [a.predict([a.spaces.state.high.clip(0, 1)]).item() for a in agents]
    assert json.loads(found) == pytest.approx(expected, abs=0.01)


@neural
def test_goes_on_learning_on_the_other_device(entry, tmp_path):
    trained(entry, device="cuda").save(path := tmp_path / label(entry))
    for device in ("cpu", "cuda"):
        agent = load(path, device=device)
        before = agent.policy.learner.updates
        run(agent, entry.env(Wander), StopAfterNSteps(250), seed=1)
        assert agent.policy.learner.updates > before
        agent.save(path)


def test_an_array_env_may_keep_its_tensors_on_the_gpu(tmp_path):
    def train(*hooks):
        env = Drift(8, "cuda")
        agent = PPO(env, hidden=(4,), n_steps=4, batch_size=16, n_epochs=1, device="cuda")
        judge = DoEveryNSteps(40, lambda t, agent, env: evaluate(agent, env, 1))
        run(agent, env, StopAfterNSteps(160), [judge, *hooks], seed=0)
        assert env.x.is_cuda
        return env.state()["x"]

    with pytest.raises(Crash):
        train(Checkpoint(tmp_path, 40), Trap(100))
    np.testing.assert_allclose(train(Checkpoint(tmp_path, 40), Trap()), train(), atol=1e-5)
