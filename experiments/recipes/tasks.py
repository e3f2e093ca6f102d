"""The recipes that make their own env, for tasks that need memory, hindsight, pixels or sets."""

from dataclasses import dataclass

import numpy as np
from gymnasium.spaces import Box

from rlcore import AbstractEnv, Experiment
from rlcore.algorithms import DQN, PPO, DQNSettings, PPOSettings
from rlcore.envs import BitFlippingEnv, SchedulingEnv, make, make_atari, make_vec
from rlcore.experiments.recipes.training import Training, TrainingOnLanes
from rlcore.wrappers import StateTransformedEnv


@dataclass(frozen=True, kw_only=True)
class NoVelocities(PPOSettings, TrainingOnLanes):
    """PPO on CartPole, which is shown only the cart's position and the pole's angle."""


def _positions(state: np.ndarray) -> np.ndarray:
    return state[::2]


def _cartpole_without_velocities() -> AbstractEnv:
    space = Box(-np.inf, np.inf, (2,))
    return StateTransformedEnv(make("CartPole-v1"), _positions, state_space=space)


def ppo_memory_cartpole(config: NoVelocities) -> Experiment:
    """Train recurrent PPO on CartPole without velocities."""
    env = make_vec(_cartpole_without_velocities, config.lanes)
    return config.experiment(config.agent(PPO, env), env, env=_cartpole_without_velocities())


@dataclass(frozen=True, kw_only=True)
class BitFlipping(DQNSettings, Training):
    """DQN with hindsight, on flipping bits."""

    bits: int = 10
    """How many bits must match the goal."""


def dqn_bitflipping(config: BitFlipping) -> Experiment:
    """Train DQN with hindsight on `BitFlippingEnv`."""
    env = BitFlippingEnv(config.bits)
    return config.experiment(config.agent(DQN, env), env, env=BitFlippingEnv(config.bits))


@dataclass(frozen=True, kw_only=True)
class Scheduling(PPOSettings, TrainingOnLanes):
    """PPO that picks the next of 5 to 10 jobs."""

    eval_jobs: int = 40
    """How many jobs an evaluation's episodes have."""


def ppo_scheduling(config: Scheduling) -> Experiment:
    """Train PPO on `SchedulingEnv`, and evaluate it on more jobs than it trains on."""
    capacity = max(config.eval_jobs, 10)
    env = make_vec(lambda: SchedulingEnv(5, 10, capacity), config.lanes)
    larger = SchedulingEnv(config.eval_jobs, config.eval_jobs, capacity)
    return config.experiment(config.agent(PPO, env), env, env=larger)


@dataclass(frozen=True, kw_only=True)
class Atari(PPOSettings, TrainingOnLanes):
    """PPO on an Atari game."""

    game: str = "ALE/Pong-v5"
    """The game, as an id of ale-py."""


def ppo_atari(config: Atari) -> Experiment:
    """Train PPO on the signs of a game's rewards. Evaluations report its whole score."""
    env = make_atari(config.game, config.lanes)
    agent = config.agent(PPO, env, reward_transform=np.sign)
    return config.experiment(agent, env, env=make_atari(config.game))
