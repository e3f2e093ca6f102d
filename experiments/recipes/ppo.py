"""Recipes for PPO. CartPole and LunarLander use the settings that rl-baselines3-zoo publishes."""

from __future__ import annotations

from dataclasses import dataclass

from rlcore import Experiment
from rlcore.algorithms import PPO, Linear, PPOSettings
from rlcore.data.schedules import Rate
from rlcore.experiments.recipes.training import GymnasiumTraining


@dataclass(frozen=True, kw_only=True)
class PPOConfig(PPOSettings, GymnasiumTraining):
    """PPO on any env."""


@dataclass(frozen=True, kw_only=True)
class PPOCartPole(PPOConfig):
    """PPO on CartPole."""

    lanes: int = 8
    eval_every: int = 10_000
    n_steps: int = 32
    batch_size: int = 256
    n_epochs: int = 20
    gamma: float = 0.98
    gae_lambda: float = 0.8
    learning_rate: Rate = Linear(1e-3, 0, 100_000)
    clip_range: Rate = Linear(0.2, 0, 100_000)


@dataclass(frozen=True, kw_only=True)
class PPOLunarLander(PPOConfig):
    """PPO on LunarLander."""

    env: str = "LunarLander-v3"
    steps: int = 1_000_000
    lanes: int = 16
    eval_every: int = 100_000
    n_steps: int = 1024
    n_epochs: int = 4
    gamma: float = 0.999
    gae_lambda: float = 0.98
    ent_coef: Rate = 0.01


@dataclass(frozen=True, kw_only=True)
class PPOTaxi(PPOConfig):
    """PPO on Taxi."""

    env: str = "Taxi-v4"
    steps: int = 400_000
    lanes: int = 16
    eval_every: int = 40_000
    eval_episodes: int = 50
    hidden: tuple[int, ...] = (64,)
    n_steps: int = 128
    batch_size: int = 256
    n_epochs: int = 6
    gamma: float = 0.95
    gae_lambda: float = 0.8
    learning_rate: Rate = Linear(3e-3, 0, 400_000)
    ent_coef: Rate = 0.02
    normalize_returns: bool = True


@dataclass(frozen=True, kw_only=True)
class PPOHopper(PPOConfig):
    """PPO on Hopper."""

    env: str = "Hopper-v5"
    steps: int = 600_000
    lanes: int = 16
    eval_every: int = 200_000
    eval_episodes: int = 5
    normalize_observations: bool = True
    normalize_returns: bool = True
    n_steps: int = 256
    batch_size: int = 512
    gamma: float = 0.995
    log_std_init: float = -0.7
    learning_rate: Rate = Linear(1e-3, 1e-4, 600_000)


def ppo_hopper(config: PPOHopper) -> Experiment:
    """PPO on Hopper."""
    return config.train(PPO)


def ppo(config: PPOConfig) -> Experiment:
    """PPO on any env."""
    return config.train(PPO)


def ppo_cartpole(config: PPOCartPole) -> Experiment:
    """PPO on CartPole."""
    return config.train(PPO)


def ppo_lunarlander(config: PPOLunarLander) -> Experiment:
    """PPO on LunarLander."""
    return config.train(PPO)


def ppo_taxi(config: PPOTaxi) -> Experiment:
    """PPO on Taxi, whose mask applies to sampling, log-probabilities and entropy."""
    return config.train(PPO)
