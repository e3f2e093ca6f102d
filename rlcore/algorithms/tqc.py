"""TQC (Kuznetsov et al. 2020): SAC whose critics learn quantiles, and drop the highest ones."""

from __future__ import annotations

import dataclasses
import math
from typing import Any

import torch
from gymnasium.spaces import Box
from torch import Tensor, nn

from rlcore._base.checks import UsageError
from rlcore.algorithms.base import Algorithm, configured_by
from rlcore.algorithms.sac import SACLearner, SACSettings
from rlcore.learning import fixed, quantile_huber_loss
from rlcore.policies import Batch, Gaussian, LearnedPolicy, Spaces


@dataclasses.dataclass(frozen=True, kw_only=True)
class TQCSettings(SACSettings):
    """The settings of `TQC`. A `critic` of your own gives (rows, n_quantiles)."""

    n_critics: int = fixed(2)
    """How many critics there are."""
    n_quantiles: int = fixed(25)
    """How many quantiles of the return each critic learns."""
    top_quantiles_to_drop_per_net: int = 2
    """The targets leave out this many of the highest quantiles for each critic."""

    limits = {
        "n_critics": (1, 256),
        "n_quantiles": (2, 1_024),
        "top_quantiles_to_drop_per_net": (0, math.inf),
    }

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.top_quantiles_to_drop_per_net >= self.n_quantiles:
            raise UsageError("top_quantiles_to_drop_per_net must be less than n_quantiles.")


class TQCLearner(SACLearner):
    """`model.critics` give (critics, rows, quantiles)."""

    settings: TQCSettings

    def build_critics(self) -> nn.Module:
        return self.critics(self.settings.n_critics, self.settings.n_quantiles)

    def q_values(self, observations: Any, actions: Tensor) -> Tensor:
        """The mean of all the critics' quantiles, with none dropped."""
        return torch.mean(self.model.critics(observations, actions), (0, 2))

    def critic_loss(self, batch: Batch, noise: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
        """Each critic's quantile loss against the lowest of all the targets' quantiles."""
        s = self.settings
        n_kept = s.n_critics * (s.n_quantiles - s.top_quantiles_to_drop_per_net)
        actions, bonus = self.next_actions(batch, noise)
        with torch.no_grad():
            pooled = self.model.target(batch.next_observations, actions).transpose(0, 1).flatten(1)
            soft_values = pooled.sort(dim=1).values[:, :n_kept] + bonus[:, None]
            targets = batch.rewards[:, None] + batch.discounts[:, None] * soft_values
        quantiles = self.model.critics(batch.observations, batch.actions)
        losses = quantile_huber_loss(quantiles.flatten(0, 1), targets.repeat(s.n_critics, 1))
        return losses.mean() / s.n_quantiles, {"q": quantiles.mean(2)}


class TQC(Algorithm[LearnedPolicy[TQCLearner]]):
    """Truncated quantile critics, for bounded Box actions. Its keywords are `TQCSettings`'."""

    @configured_by(TQCSettings)
    def __init__(self, spaces: Spaces, settings: TQCSettings) -> None:
        self.require_actions(Box, bounded=True)
        trajectory, learner = settings.trajectory(spaces), self.build_learner(TQCLearner)
        policy = LearnedPolicy(learner, Gaussian(squash=True), settings.learning_starts)
        super().__init__(policy, trajectory)
