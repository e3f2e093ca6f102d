"""Hindsight replay."""

import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete

from rlcore import AbstractEnv, StopAfterNSteps, evaluate, load, run
from rlcore.algorithms import DQN, QRDQN, SAC, TD3, VDN
from rlcore.envs import ArrayEnv, BitFlippingEnv, TwoStepGameEnv, make, make_vec, to_gymnasium
from rlcore.hooks import Checkpoint, Evaluate
from rlcore.wrappers import RewardTransformedEnv, StackFramesEnv
from tests.algorithms.entries import same_state, weights

SMALL = {"hidden": (8,), "batch_size": 16, "learning_starts": 20, "buffer_size": 70, "hindsight": 4}


class Count(AbstractEnv):
    """Counts up for six steps from a start that names the episode, towards a goal of -1."""

    def __init__(self, actions=None):
        self.actions = actions or Discrete(2)

    def reset(self):
        self.start = self.at = 10 * int(self.rng.integers(100_000))

    def act(self, action):
        self.at += 1

    def compute_reward(self, achieved, desired, info):
        return 0.0 if float(achieved[0]) == float(desired[0]) else -1.0  # For one goal only.

    def state(self):
        return {"achieved_goal": np.float32([self.at]), "desired_goal": np.float32([-1])}

    def reward(self):
        return -1.0

    def is_terminated(self):
        return False

    def is_truncated(self):
        return self.at == self.start + 6

    def state_space(self):
        return Dict(achieved_goal=Box(-1, 1e7, (1,)), desired_goal=Box(-1, 1e7, (1,)))

    def action_space(self):
        return self.actions


class EndingCount(Count):
    def compute_terminated(self, achieved, desired, info):
        return (achieved == desired).all(axis=-1)


class ArrayCount(ArrayEnv):
    state_space, action_space, actions = Count.state_space, Count.action_space, Discrete(2)

    def reset(self, lanes):
        self.at = np.where(
            lanes, 10 * self.rng.integers(100_000, size=self.n), getattr(self, "at", 0)
        )

    def act(self, actions):
        self.at += 1

    def compute_reward(self, achieved, desired, info):
        return (achieved == desired).all(axis=1) - 1.0  # For rows only.

    def state(self):
        return {"achieved_goal": self.at[:, None], "desired_goal": -np.ones((self.n, 1))}

    def reward(self):
        return -np.ones(self.n)

    def is_terminated(self):
        return np.zeros(self.n, bool)

    def is_truncated(self):
        return self.at % 10 == 6


def drawn(env, **settings):
    agent = DQN(
        env, **SMALL | {"learning_starts": 10**6, "batch_size": 4_000} | settings, gamma=0.5
    )
    for seed in (0, 1):  # The second run fills the ring again, after a draw.
        run(agent, env, StopAfterNSteps(51), seed=seed)
        batch = agent.trajectory.sampler.sample(agent.trajectory.buffer)
    now, goal = (batch.observations[f"{key}_goal"][:, 0] for key in ("achieved", "desired"))
    assert (batch.next_observations["desired_goal"][:, 0] == goal).all()
    return batch, now, goal, goal >= 0


@pytest.mark.parametrize(
    ("kind", "lanes"),
    [(Count, None), (EndingCount, None), (Count, 3), (EndingCount, 3), (ArrayCount, 3)],
)
def test_goals_come_evenly_from_the_rest_of_the_same_episode(kind, lanes):
    batch, now, goal, is_new = drawn(kind() if lanes is None else make_vec(kind, lanes), n_steps=1)
    assert is_new.mean() == pytest.approx(0.8, abs=0.03)
    assert ((goal > now) & (goal // 10 == now // 10))[is_new].all()
    assert set((goal - now)[is_new & (now % 10 == 0)]) == {1, 2, 3, 4, 5, 6}
    assert (batch.rewards == (goal == now + 1) - 1.0).all()
    assert (batch.terminated == ((goal == now + 1) & (kind is EndingCount))).all()


def test_a_return_of_several_steps_stops_at_the_new_goal():
    batch, now, goal, is_new = drawn(
        make_vec(EndingCount, 2), n_steps=3, reward_transform=lambda r: 2 * r
    )
    for away, paid, discount in [(1, 0, 0), (2, -2, 0), (3, -3, 0), (4, -3.5, 0.125)]:
        rows = is_new & (goal - now == away)
        assert rows.any() and (batch.rewards[rows] == paid).all()
        assert (batch.discounts[rows] == discount).all()
        assert (batch.next_observations["achieved_goal"][rows, 0] == now[rows] + min(away, 3)).all()


class Ending(EndingCount):
    """Its sixth step ends the episode: at its own goal, or with a fall that costs 5 more."""

    def __init__(self, falls):
        super().__init__()
        self.falls = falls

    def state(self):
        goal = -1 if self.falls else self.start + 6
        return super().state() | {"desired_goal": np.float32([goal])}

    def reward(self):
        return -1.0 if not self.is_terminated() else -6.0 * self.falls

    def is_terminated(self):
        return self.at == self.start + 6

    def is_truncated(self):
        return False


def test_an_episode_that_reached_its_own_goal_goes_on_under_another():
    class Circling(Ending):
        def compute_terminated(self, achieved, desired, info):
            return bool(achieved == desired and desired[0] % 10 == 6)

    agent = DQN(env := Circling(falls=False), **SMALL | {"learning_starts": 99})
    run(agent, env, StopAfterNSteps(6), seed=0)
    step = agent.trajectory.sampler._step(np.float32([[3]]), agent.trajectory.buffer[5:])
    assert (step.terminated[0], step.truncated[0], step.rewards[0]) == (False, True, -1)


@pytest.mark.parametrize("n_steps", [1, 2])
def test_an_end_and_a_cost_that_no_goal_caused_stay_under_any_goal(n_steps):
    class Falling(Ending):
        def compute_terminated(self, achieved, desired, info):
            return info.get("fell", False)

    batch, now, _, is_new = drawn(Falling(falls=True), n_steps=n_steps)
    assert (batch.terminated == (now % 10 >= 6 - n_steps)).all()
    assert set(batch.rewards[is_new & (now % 10 == 5)]) == {-5}


def test_normalisation_tells_apart_the_goals_that_hindsight_makes():
    agent = DQN(env := Count(), normalize_observations=True, **SMALL)
    run(agent, env, StopAfterNSteps(60), seed=0)
    reached = agent.trajectory.buffer[:].next_observations["achieved_goal"]
    seen = agent.policy.learner.model.inputs.infer(dict.fromkeys(env.state(), reached))
    assert seen["desired_goal"].max() < 5 and seen["desired_goal"].std() > 0.3


def test_only_hindsight_learns_to_flip_bits():
    def success(hindsight):
        env = make_vec(lambda: BitFlippingEnv(6), 4)
        settings = {"hidden": (64,), "batch_size": 64, "learning_starts": 200, "gamma": 0.8}
        settings |= {"learning_rate": 1e-2, "target_update_interval": 100, "n_steps": 1}
        run(agent := DQN(env, hindsight=hindsight, **settings), env, StopAfterNSteps(2_400), seed=0)
        return np.mean([info["is_success"] for info in evaluate(agent, env, 100, seed=1).infos])

    assert success(4) > 0.8 > 0.5 > success(0)


CASES = {
    "DQN": (
        DQN,
        lambda: make_vec(lambda: BitFlippingEnv(4), 2),
        {"prioritized": True, "n_steps": 2},
    ),
    "QRDQN": (QRDQN, lambda: BitFlippingEnv(4), {"n_quantiles": 3}),
    "SAC": (SAC, lambda: Count(Box(-1, 1, (1,))), {"normalize_observations": True}),
    "TD3": (TD3, lambda: EndingCount(Box(-1, 1, (1,))), {"normalize_observations": True}),
}


@pytest.mark.parametrize("name", CASES)
def test_resumes_exactly_beside_evaluations_and_goes_on_after_loading(name, tmp_path):
    algorithm, make_env, settings = CASES[name]

    def train(steps, hooks):
        agent = algorithm(env := make_env(), **SMALL, **settings)
        run(agent, env, StopAfterNSteps(steps), hooks, seed=0)
        return agent

    for steps in (82, 110):
        parts = train(steps, [Checkpoint(tmp_path / "run"), Evaluate(every=30, episodes=1)])
    assert same_state(weights(parts), weights(train(110, None)))
    parts.save(tmp_path / "agent")
    run(loaded := load(tmp_path / "agent"), make_env(), StopAfterNSteps(40), seed=1)
    assert loaded.policy.learner.updates > parts.policy.learner.updates


def test_reaches_the_functions_through_gymnasium_and_a_worker():
    def gymnasium_env():
        env = to_gymnasium(own := BitFlippingEnv(3))
        env.compute_reward = own.compute_reward
        return env

    with make_vec(gymnasium_env, 2, processes=1) as env:
        run(agent := DQN(env, **SMALL), env, StopAfterNSteps(40), seed=0)
    assert agent.policy.learner.updates


def test_what_cannot_work_is_refused_when_the_agent_is_built():
    class Unpaid(Count):
        compute_reward = None

    with pytest.raises(ValueError, match="needs the env's compute_reward"):
        DQN(Unpaid(), hindsight=4)
    for env in (BitFlippingEnv(3), make_vec(lambda: BitFlippingEnv(3), 2)):
        with pytest.raises(ValueError, match=r"gave 2 numbers for one goal of shape \(2, 3\)"):
            DQN(StackFramesEnv(env, 2), hindsight=4)
    for algorithm, env in [(DQN, make("CartPole-v1")), (VDN, TwoStepGameEnv())]:
        with pytest.raises(ValueError, match="achieved_goal and desired_goal"):
            algorithm(env, hindsight=4)


@pytest.mark.parametrize("name", ["compute_reward", "compute_terminated"])
def test_a_function_that_needs_the_info_is_refused_when_the_agent_is_built(name):
    needy = type("Needy", (Count,), {name: lambda self, achieved, desired, info: info["fell"]})
    for env in (needy(), make_vec(needy, 2)):
        with pytest.raises(ValueError, match=rf"{name} reads info\['fell'\]"):
            DQN(env, hindsight=4)


def test_a_function_that_needs_a_reset_first_is_not_taken_to_read_the_info():
    class Late(Count):
        def compute_reward(self, achieved, desired, info):
            return vars(self)["scale"] * super().compute_reward(achieved, desired, info)

    agent = DQN(env := Late(), **SMALL)
    env.scale = 1.0
    run(agent, env, StopAfterNSteps(40), seed=0)
    assert agent.policy.learner.updates


def test_rewards_that_compute_reward_does_not_give_are_refused():
    env = RewardTransformedEnv(BitFlippingEnv(4), lambda reward: reward / 10)
    with pytest.raises(ValueError, match="paid -0.1 where its compute_reward gives -1"):
        run(DQN(env, **SMALL), env, StopAfterNSteps(40), seed=0)
