"""Recipes for DQN."""

from __future__ import annotations

from dataclasses import dataclass

from rlcore import Experiment
from rlcore.algorithms import DQN, DQNSettings, Linear
from rlcore.data.schedules import Rate
from rlcore.experiments.recipes.training import GymnasiumTraining


@dataclass(frozen=True, kw_only=True)
class DQNConfig(DQNSettings, GymnasiumTraining):
    """DQN on an env with Discrete actions."""


@dataclass(frozen=True, kw_only=True)
class CartPole(DQNConfig):
    """DQN on CartPole."""

    steps: int = 40_000
    eval_every: int = 2_000
    eval_episodes: int = 30
    stop_at: float | None = 495
    # The angle varies far less than the speeds. Unscaled, the agent balances but drifts away.
    normalize_observations: bool = True
    learning_rate: Rate = 1e-3
    n_steps: int = 5
    batch_size: int = 128
    dueling: bool = True
    exploration_steps: int = 8_000
    exploration_final_eps: float = 0.05


@dataclass(frozen=True, kw_only=True)
class Acrobot(DQNConfig):
    """DQN on Acrobot."""

    env: str = "Acrobot-v1"
    eval_episodes: int = 20
    learning_rate: Rate = Linear(1e-3, 1e-4, 100_000)
    buffer_size: int = 50_000
    n_steps: int = 3
    batch_size: int = 128
    exploration_final_eps: float = 0.05
    target_update_interval: int = 250


@dataclass(frozen=True, kw_only=True)
class Taxi(DQNConfig):
    """DQN on Taxi."""

    env: str = "Taxi-v4"
    eval_episodes: int = 50
    eval_every: int = 10_000
    hidden: tuple[int, ...] = (64,)
    learning_rate: Rate = Linear(3e-3, 3e-4, 100_000)
    gamma: float = 0.95
    n_steps: int = 1
    batch_size: int = 128
    exploration_steps: int = 40_000
    exploration_final_eps: float = 0.05
    target_update_interval: int = 250


def dqn(config: DQNConfig) -> Experiment:
    """DQN on any env."""
    return config.train(DQN)


def dqn_cartpole(config: CartPole) -> Experiment:
    """DQN on CartPole."""
    return config.train(DQN)


def dqn_acrobot(config: Acrobot) -> Experiment:
    """DQN on Acrobot."""
    return config.train(DQN)


def dqn_taxi(config: Taxi) -> Experiment:
    """DQN on Taxi. The mask in its `info` is found and honoured with no further code."""
    return config.train(DQN)
