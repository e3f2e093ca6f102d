"""Resuming with other hooks, and loading the agent of a checkpoint."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

from rlcore import AbstractHook, Agent, PerLane, RandomPolicy, StopAfterNSteps, load, run
from rlcore.algorithms import DQN, PPO, SAC, CrossQ, Linear, QLearning
from rlcore.envs import make, make_vec
from rlcore.hooks import (
    Checkpoint,
    CSVLog,
    DoEveryNEpisodes,
    DoEveryNSteps,
    Evaluate,
    StepsPerEpisode,
    TotalRewardPerEpisode,
)
from rlcore.policies import LearnedPolicy, Rollout
from tests.algorithms.entries import same_state, weights

REPLAY = {"hidden": (8,), "batch_size": 8, "learning_starts": 10, "buffer_size": 100}
ROLLOUT = {"hidden": (8,), "n_steps": 16, "n_epochs": 2}


def train(steps, hooks, lanes=None):
    env = make_vec("CartPole-v1", lanes) if lanes else make("CartPole-v1")
    run(agent := DQN(env, **REPLAY), env, StopAfterNSteps(steps), hooks, seed=0)
    return agent


class Length(AbstractHook):
    def __init__(self):
        self.lengths = []

    def pre_episode(self, agent, env):
        self.so_far = 0

    def post_act(self, agent, env):
        self.so_far += 1

    def post_episode(self, agent, env):
        self.lengths.append(self.so_far)


@pytest.mark.parametrize("lanes", [None, 2])
def test_hooks_come_and_go_and_the_rest_of_the_run_is_the_same(lanes, tmp_path):
    whole = train(120, every_return := TotalRewardPerEpisode(), lanes)
    folder = tmp_path / "checkpoints"
    train(50, [Evaluate(every=20, episodes=1), TotalRewardPerEpisode(), Checkpoint(folder)], lanes)
    train(50, [kept := TotalRewardPerEpisode(), Checkpoint(folder)], lanes)
    ended, counts = len(kept.rewards), []
    added = [
        StepsPerEpisode(),
        PerLane(Length) if lanes else Length(),
        CSVLog(tmp_path / "log.csv"),
    ]
    added += [DoEveryNEpisodes(1, lambda t, agent, env: counts.append(t))]
    checkpoint = Checkpoint(folder)
    resumed = train(120, [*added, kept := TotalRewardPerEpisode(), checkpoint], lanes)
    assert checkpoint.resumed_from == 50 and same_state(weights(resumed), weights(whole))
    assert kept.rewards == every_return.rewards and added[0].steps == kept.rewards[ended:]
    assert counts == list(range(ended + 1, len(kept.rewards) + 1))


def test_an_added_evaluation_counts_from_the_runs_start(tmp_path):
    train(50, Checkpoint(tmp_path))
    train(80, [hook := Evaluate(every=20, episodes=1), Checkpoint(tmp_path)])
    assert [evaluation.step for evaluation in hook.history] == [60, 80]


@pytest.mark.parametrize("shares", ["a variable", "a function"])
def test_what_a_removed_hook_shared_with_another_is_restored(shares, tmp_path):
    def script(steps, has_first):
        calls = 0

        def count(t, agent, env):
            nonlocal calls
            calls += 1

        def count_too(t, agent, env):
            nonlocal calls
            calls += 1

        first = [DoEveryNSteps(2, count if shares == "a function" else count_too)] * has_first
        hooks = [*first, DoEveryNSteps(5, count), Checkpoint(tmp_path)]
        run(RandomPolicy(), make("CartPole-v1"), StopAfterNSteps(steps), hooks, seed=0)
        return calls

    assert script(10, has_first=True) == 7
    assert script(20, has_first=False) == 9


@pytest.mark.parametrize(
    ("algorithm", "env", "settings"),
    [
        (DQN, "CartPole-v1", REPLAY | {"learning_rate": Linear(1e-3, 0, 100)}),
        (PPO, "Pendulum-v1", ROLLOUT | {"normalize_observations": True, "memory": "gru"}),
        (SAC, "Pendulum-v1", REPLAY | {"optimizer": "adamw"}),
        (CrossQ, "Pendulum-v1", REPLAY),
        (QLearning, "Taxi-v4", {}),
    ],
)
def test_a_folder_loads_as_the_agents_own_file_does(algorithm, env, settings, tmp_path):
    agent, folder = algorithm(env := make(env), **settings), tmp_path / "checkpoints"
    agent.gamma = 0.9
    hooks = [DoEveryNSteps(30, lambda t, agent, env: setattr(agent, "learning_rate", 0.01))]
    run(agent, env, StopAfterNSteps(40), [*hooks, Checkpoint(folder, every=20)], seed=0)
    agent.save(tmp_path / "agent.safetensors")
    files, loaded = sorted(folder.iterdir()), load(folder)
    from_file = load(tmp_path / "agent.safetensors")
    assert same_state(loaded.policy.learner.state_dict(), from_file.policy.learner.state_dict())
    assert (type(loaded), loaded.gamma, loaded.learning_rate) == (algorithm, 0.9, 0.01)
    assert sorted(folder.iterdir()) == files


def test_a_hook_can_load_the_folder_of_its_own_run(tmp_path):
    steps = []
    look = DoEveryNSteps(25, lambda *_: steps.append(load(tmp_path).policy.learner.steps))
    train(50, [look, Checkpoint(tmp_path, every=20)])
    assert steps == [20, 40]


def test_code_is_passed_again_and_a_damaged_checkpoint_is_passed_over(tmp_path):
    def build():
        return DQN(env, network=torch.nn.Linear(4, 2), reward_transform=lambda r: r / 2, **REPLAY)

    env = make("CartPole-v1")
    run(agent := build(), env, StopAfterNSteps(40), Checkpoint(tmp_path, every=20), seed=0)
    with pytest.raises(ValueError, match="network="):
        load(tmp_path)
    assert same_state(weights(load(tmp_path, network=torch.nn.Linear(4, 2))), weights(agent))
    assert same_state(weights(load(tmp_path, into=build())), weights(agent))
    max(tmp_path.glob("run-*")).write_bytes(b"cut short")
    with pytest.warns(UserWarning, match="damaged"):
        assert load(tmp_path, into=build()).policy.learner.steps == 20


def test_an_agent_that_was_assembled_by_hand_is_loaded_into_its_like(tmp_path):
    def build():
        policy = PPO(env, **ROLLOUT).policy
        return Agent(LearnedPolicy(policy.learner, policy.explorer), Rollout(16))

    env = make("CartPole-v1")
    run(agent := build(), env, StopAfterNSteps(20), Checkpoint(tmp_path), seed=0)
    with pytest.raises(ValueError, match="into=agent"):
        load(tmp_path)
    assert same_state(weights(load(tmp_path, into=build())), weights(agent))


def test_a_folder_without_an_agent_is_refused(tmp_path):
    with pytest.raises(FileNotFoundError, match="holds no checkpoints"):
        load(tmp_path)
    run(RandomPolicy(), make("CartPole-v1"), StopAfterNSteps(3), Checkpoint(tmp_path))
    with pytest.raises(ValueError, match="no single Agent"):
        load(tmp_path)


def test_a_checkpoint_of_version_2_is_loaded_into_an_agent(tmp_path):
    stored = Path(__file__).parents[1] / "stored/version-2/runs/dqn_finished/run"
    shutil.copytree(stored / "checkpoints", tmp_path, dirs_exist_ok=True)
    with pytest.raises(ValueError, match="into=agent"):
        load(tmp_path)
    final = load(stored / "final.safetensors")
    blank = DQN(final.spaces, **vars(final.settings))
    assert same_state(weights(load(tmp_path, into=blank)), weights(final))
    assert np.isfinite(blank.policy.learner.loss)
