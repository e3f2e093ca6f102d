"""The settings that the algorithms with a replay buffer share."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable
from typing import Any

from torch import nn

from rlcore._base import checks
from rlcore._base.limits import BATCH_SIZE, LOOK_AHEAD, REPEATS
from rlcore.data.following import follow
from rlcore.data.hindsight import HindsightSampler, require_goals
from rlcore.data.memory import require_memory
from rlcore.learning import NeuralSettings, code, fixed
from rlcore.policies import Dataset, ReplayBuffer, Sampler, Spaces, Trajectory, UniformSampler
from rlcore.policies.settings import own_settings


@dataclasses.dataclass(frozen=True, kw_only=True)
class ReplaySettings(NeuralSettings):
    """Settings for learning from a replay buffer. Steps are counted over all lanes."""

    buffer_size: int = fixed(1_000_000)
    """How many transitions the replay buffer keeps."""
    batch_size: int = 256
    """How many transitions each update uses."""
    learning_starts: int = 100
    """How many steps are collected before the first update."""
    train_freq: int = 1
    """How many steps pass between two rounds of updates."""
    gradient_steps: int = 1
    """How many updates each round makes. With -1, it makes one for each step collected."""
    n_steps: int = 1
    """How many steps of rewards a target holds before it bootstraps."""
    demonstrations: Dataset | None = fixed(None)
    """A dataset that gives half of each batch. `learning_starts` is then 0, unless it is passed."""

    limits = {
        "batch_size": (1, BATCH_SIZE),
        "learning_starts": (0, math.inf),
        "gradient_steps": (-1, REPEATS),
        "n_steps": (1, LOOK_AHEAD),
    }
    _for_parts = {"batch_size", "n_steps", "learning_starts", "train_freq", "gradient_steps"}

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.gradient_steps != -1:
            checks.count("gradient_steps", self.gradient_steps)

    def trajectory(self, spaces: Spaces, sampler: Sampler | None = None) -> Trajectory:
        """The replay that these settings describe."""
        if self.device == "cpu":
            what = f"A batch of {self.batch_size:,} in these networks"
            require_memory(8 * self.batch_size * sum(self.hidden), what, "Lower batch_size.")
        sampler = sampler or UniformSampler(self.batch_size, self.n_steps, self.gamma)
        pace = self.learning_starts, self.train_freq, self.gradient_steps
        trajectory = Trajectory(ReplayBuffer(spaces, self.buffer_size), sampler, *pace)
        follow(trajectory, own_settings(self))
        return trajectory


@dataclasses.dataclass(frozen=True, kw_only=True)
class GoalSettings(ReplaySettings):
    """Settings for replay that may relabel an episode's goals with hindsight."""

    hindsight: int = fixed(0)
    """How many transitions hindsight replay relabels for each real one. A usual value is 4."""

    limits = {"hindsight": (0, REPEATS)}

    def trajectory(self, spaces: Spaces, sampler: Any = None) -> Trajectory:
        trajectory = super().trajectory(spaces, sampler)
        if self.hindsight:
            require_goals(spaces.state)
            base = trajectory.sampler
            trajectory.sampler = HindsightSampler(base, self.hindsight, self.reward_transform)
        return trajectory


@dataclasses.dataclass(frozen=True, kw_only=True)
class ActorCriticSettings(ReplaySettings):
    """Settings for an actor that learns from twin critics."""

    tau: float = 0.005
    """How far the target networks move towards the online ones at each update, from 0 to 1."""

    limits = {"tau": (0, 1)}
    _for_parts = {"action_noise"}

    @property
    def _random_steps(self) -> int:
        """Until learning starts, these algorithms act at random."""
        return self.learning_starts


@dataclasses.dataclass(frozen=True, kw_only=True)
class TwinSettings(ActorCriticSettings, GoalSettings):
    """What SAC and TD3 share."""

    critic: Callable[[], nn.Module] | None = code(fixed=True)
    """A function that makes your own critic: a module from (observations, actions) to (rows, 1)."""
    share_features: bool = fixed(False)
    """Let the actor and critics share the CNN or your own network, which only the critics train."""
