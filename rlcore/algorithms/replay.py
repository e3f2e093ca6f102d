"""The settings that the algorithms with a replay buffer share."""

from __future__ import annotations

import dataclasses
import math

from rlcore.learning import NeuralSettings
from rlcore.policies import ReplayBuffer, Spaces, Trajectory, UniformSampler


@dataclasses.dataclass(frozen=True, kw_only=True)
class ReplaySettings(NeuralSettings):
    """Settings for learning from a replay buffer. Steps are counted over all lanes."""

    buffer_size: int = 1_000_000
    """How many transitions the replay buffer keeps."""
    batch_size: int = 256
    """Transitions in each update."""
    learning_starts: int = 100
    """Steps to collect before the first update."""
    train_freq: int = 1
    """Steps between rounds of updates."""
    gradient_steps: int = 1
    """Updates in each round; -1 for one for each step."""
    n_steps: int = 1
    """How many steps of rewards a target holds before it bootstraps."""

    limits = {"learning_starts": (0, math.inf), "gradient_steps": (-1, math.inf)}

    def trajectory(self, spaces: Spaces, sampler: UniformSampler | None = None) -> Trajectory:
        """The replay that these settings describe."""
        sampler = sampler or UniformSampler(self.batch_size, self.n_steps, self.gamma)
        pace = self.learning_starts, self.train_freq, self.gradient_steps
        return Trajectory(ReplayBuffer(spaces, self.buffer_size), sampler, *pace)


@dataclasses.dataclass(frozen=True, kw_only=True)
class ActorCriticSettings(ReplaySettings):
    """Settings for an actor that learns from twin critics."""

    tau: float = 0.005
    """The share of the way that the targets move towards their networks at each update."""

    limits = {"tau": (0, 1)}
