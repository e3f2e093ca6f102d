"""TD3+BC (Fujimoto and Gu 2021)."""

import dataclasses

from gymnasium.spaces import Box
from torch import Tensor

from rlcore.algorithms import TD3Settings, configured_by
from rlcore.algorithms.td3 import TD3Learner
from rlcore.data.schedules import Rate
from rlcore.learning.legal_box import nearest_legal
from rlcore.offline.base import BaseAgent, OfflineLearner, OfflineSettings, register_agent
from rlcore.policies import Batch, GaussianNoise, Spaces


@dataclasses.dataclass(frozen=True, kw_only=True)
class TD3BCSettings(OfflineSettings, TD3Settings):
    """The settings of `TD3BC`."""

    learning_rate: Rate = 1e-3
    hidden: tuple[int, ...] = (128, 128)
    alpha: float = 2.5
    """The weight of the critic's opinion against imitation; 0 is plain cloning."""


class TD3BCLearner(OfflineLearner, TD3Learner):
    """TD3, whose actor is also drawn towards the logged actions."""

    settings: TD3BCSettings

    def actor_loss(self, batch: Batch) -> Tensor:
        """The distance from the logged actions, less the value scaled to a size of `alpha`."""
        actions = self.model.actor(batch.observations)
        values = self.model.critics.first(batch.observations, nearest_legal(actions, batch))
        weight = self.settings.alpha / (values.detach().abs().mean() + 1e-6)
        loss: Tensor = (actions - batch.actions).square().mean() - weight * values.mean()
        return loss


@register_agent("td3_bc")
class TD3BC(BaseAgent[TD3BCLearner]):
    """TD3 with a cloning term, for bounded Box actions. Its keywords are `TD3BCSettings`'."""

    @configured_by(TD3BCSettings)
    def __init__(self, spaces: Spaces, settings: TD3BCSettings) -> None:
        self.require_actions(Box, bounded=True)
        super().__init__(self.build_learner(TD3BCLearner), GaussianNoise(settings.action_noise))
