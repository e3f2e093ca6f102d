"""Starting from a dataset: `fit` on PPO, and `demonstrations=` on agents with replay."""

import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete

from rlcore import Dataset, RandomPolicy, StopAfterNSteps, fit, load, run
from rlcore.algorithms import DQN, PPO, QMIX, QRDQN, SAC, TD3, TQC, CrossQ, DQNLearner, Rainbow
from rlcore.envs import TwoStepGameEnv, make, make_vec
from rlcore.hooks import Checkpoint
from rlcore.policies import Agent, Batch, ReplayBuffer, Spaces, Trajectory, UniformSampler
from tests.algorithms.entries import same_state, weights
from tests.algorithms.test_seams import resumed_like_whole

QUICK = {"hidden": (16,), "learning_rate": 1e-2, "n_steps": 16, "n_epochs": 1}
REPLAY = {"hidden": (8,), "batch_size": 8, "buffer_size": 100}
LINE = Box(-np.inf, np.inf, (1,))


def logged(name, steps=60, reward=None):
    """Random play in an env, with all rewards replaced if `reward` is given."""
    buffer = ReplayBuffer(env := make(name), steps)
    recorder = Agent(RandomPolicy(), Trajectory(buffer, UniformSampler(1)))
    run(recorder, env, StopAfterNSteps(steps), seed=0)
    columns = list(vars(buffer[:]).values())[:8]
    columns[2] = columns[2] if reward is None else np.full(steps, reward)
    return Dataset(*columns, state_space=env.state_space(), action_space=env.action_space())


def pairs(first, second, actions, space, rewards=(0, 1), is_cut=False, **masks):
    """Episodes of two steps: one for each of the states in `first`, and its two `actions`."""
    states = np.float32([[[one], [second]] for one in first]).reshape(-1, 1)
    ends = np.tile([False, True], len(first))
    flags = ends & (not is_cut), ends & is_cut
    columns = np.concatenate(actions), np.tile(rewards, len(first)), np.full_like(states, second)
    return Dataset(states, *columns, *flags, state_space=LINE, action_space=space, **masks)


@pytest.mark.parametrize("normalize_returns", [False, True])
@pytest.mark.parametrize(
    ("space", "low", "high"), [(Discrete(2, start=3), 3, 4), (Box(10, 20, (1,)), [12.0], [18.0])]
)
def test_ppo_clones_the_actions_and_learns_the_returns(space, low, high, normalize_returns):
    data = pairs([1000, 1001], 1002, [[low, low], [high, low]], space)
    settings = {"normalize_observations": True, "normalize_returns": normalize_returns}
    agent = PPO(data, gamma=0.5, reward_transform=lambda reward: 2 * reward, **QUICK, **settings)
    fit(agent, data, StopAfterNSteps(400), seed=0)
    assert agent.predict([[1000], [1001], [1002]]) == pytest.approx(
        np.array([low, high, low]), 0.03
    )
    assert agent.value([[1000], [1002]]) == pytest.approx([1, 2], abs=0.1)
    assert agent.policy.learner.updates == 400


def test_the_critic_looks_beyond_where_an_episode_was_cut():
    data = pairs([0], 1, [[0, 0]], Discrete(2), rewards=(1, 1), is_cut=True)
    fit(agent := PPO(data, gamma=0.5, **QUICK), data, StopAfterNSteps(150), seed=0)
    assert agent.value([[0], [1]]) == pytest.approx([2, 2], abs=0.1)


def test_a_forced_action_teaches_no_preference():
    masks = np.array([[False, True], [True, True]] * 2)
    data = pairs([0, 0], 0, [[1, 0]] * 2, Discrete(2), masks=masks, next_masks=np.ones_like(masks))
    fit(agent := PPO(data, **QUICK), data, StopAfterNSteps(60), seed=0)
    logits = agent.policy.learner.outputs(np.float32([[0]]))[0]
    assert logits[0] - logits[1] > 3 and agent.policy.needs_mask


def test_a_memory_is_cloned_along_whole_episodes():
    data = pairs([-1, 1], 0, [[0, 0], [0, 1]], Discrete(2))
    agent = PPO(data, memory="gru", batch_size=8, **QUICK)
    fit(agent, data, StopAfterNSteps(60), seed=0)
    for cue, answer in [(-1, 0), (1, 1)]:
        controller = agent.controller()
        assert [controller([cue]), controller([0])] == [0, answer]


@pytest.mark.parametrize("memory", [None, "lstm"])
def test_a_run_after_a_fit_keeps_the_datasets_scaling_also_once_loaded(memory, tmp_path):
    data, env = logged("CartPole-v1"), make_vec("CartPole-v1", 2)
    agent = PPO(env, normalize_observations=True, memory=memory, **QUICK)
    fit(agent, data, StopAfterNSteps(3), seed=0)
    agent.save(tmp_path / "agent.safetensors")
    for each in (agent, load(tmp_path / "agent.safetensors")):
        run(each, env, StopAfterNSteps(64), seed=0)
        mean = each.policy.learner.model.inputs.parts[0].mean
        assert mean == pytest.approx(data.observations.mean(0), abs=1e-6)
        assert each.policy.learner.updates == 5


def test_a_fit_drops_the_steps_of_the_policy_before_it():
    agent = PPO(env := make("CartPole-v1"), **QUICK)
    run(agent, env, StopAfterNSteps(20), seed=0)
    fit(agent, logged("CartPole-v1"), StopAfterNSteps(1))
    assert len(agent.trajectory) == 0


def test_a_fit_and_the_run_after_it_resume_exactly(tmp_path):
    def script(updates, steps, hook):
        agent = PPO(
            env := make("Pendulum-v1"), normalize_observations=True, normalize_returns=True, **QUICK
        )
        fit(agent, data, StopAfterNSteps(updates), hook, seed=0)
        if steps:
            run(agent, env, StopAfterNSteps(steps), hook, seed=0)
        return weights(agent)

    data = logged("Pendulum-v1")
    script(3, 0, Checkpoint(tmp_path))
    script(6, 20, Checkpoint(tmp_path))
    assert same_state(script(6, 40, Checkpoint(tmp_path)), script(6, 40, None))


@pytest.mark.parametrize(
    "settings",
    [{}, {"n_steps": 1}, {"prioritized": True}, {"reward_transform": lambda reward: -reward}],
)
def test_half_of_each_batch_is_demonstrations_from_the_first_step_on(settings):
    batches = []

    class Watching(DQNLearner):
        def update(self, batch):
            batches.append(batch)
            return super().update(batch)

    data, env = logged("CartPole-v1", reward=100.0), make("CartPole-v1")
    agent = DQN(env, demonstrations=data, learner=Watching, train_freq=1, **REPLAY, **settings)
    run(agent, env, StopAfterNSteps(12), seed=0)
    assert [int((batch.rewards.abs() >= 100).sum()) for batch in batches] == [4] * 12
    rows = Batch.join([batch.map(np.asarray) for batch in batches])
    assert ((rows.rewards < 0) == ("reward_transform" in settings)).all()
    assert ((rows.discounts == 0) == rows.terminated).all()


@pytest.mark.parametrize(
    ("algorithm", "name"),
    [
        *((each, "Pendulum-v1") for each in (SAC, TD3, TQC, CrossQ)),
        *((each, "Taxi-v4") for each in (DQN, QRDQN)),
        (Rainbow, "CartPole-v1"),
    ],
)
def test_an_agent_with_demonstrations_resumes_and_loads(algorithm, name, tmp_path):
    def build(env):
        return algorithm(env, demonstrations=data, normalize_observations=True, **REPLAY)

    data, path = logged(name), tmp_path / "agent.safetensors"
    agent = resumed_like_whole(build, lambda: make(name), tmp_path / "checkpoints")
    agent.save(path)
    assert same_state(weights(load(path)), weights(agent))
    assert same_state(weights(load(tmp_path / "checkpoints")), weights(agent))
    with pytest.raises(ValueError, match="demonstrations="):
        run(load(path), make(name), StopAfterNSteps(4))
    for given in (data, None):
        run(loaded := load(path, demonstrations=given), make(name), StopAfterNSteps(4), seed=0)
        assert loaded.policy.learner.updates > agent.policy.learner.updates


def test_demonstrations_start_the_statistics_and_leave_a_given_learning_starts():
    data, env = logged("CartPole-v1"), make("CartPole-v1")
    agent = DQN(env, demonstrations=data, normalize_observations=True, learning_starts=7)
    mean = agent.policy.learner.model.inputs.parts[0].mean
    assert mean == pytest.approx(data.observations.mean(0), abs=1e-6)
    assert agent.learning_starts == 7 and agent.snapshot().settings.demonstrations is data


def test_demonstrations_that_do_not_fit_are_refused():
    data, taxi = logged("Taxi-v4"), make("Taxi-v4")
    with pytest.raises(ValueError, match="the dataset"):
        DQN(make("CartPole-v1"), demonstrations=data)
    with pytest.raises(TypeError, match="demonstrations needs a Dataset"):
        DQN(taxi, demonstrations="logs.csv")
    with pytest.raises(ValueError, match="QMIX can't learn from a dataset"):
        QMIX(TwoStepGameEnv(), demonstrations=data)
    data.masks = data.next_masks = None
    with pytest.raises(ValueError, match="has masks and the demonstrations have none"):
        run(DQN(Spaces.of(taxi), demonstrations=data), taxi, StopAfterNSteps(1))
