"""Implicit Q-learning (Kostrikov et al. 2022)."""

import dataclasses

import numpy as np
import torch
from gymnasium.spaces import Box
from torch import Tensor

from rlcore._base.trees import Arrays
from rlcore._persist.names import stored
from rlcore.algorithms import configured_by
from rlcore.data.schedules import Rate
from rlcore.learning import Network, Tanh, Target, td_target
from rlcore.learning.learner import estimate
from rlcore.offline.base import BaseAgent, OfflineLearner, OfflineSettings, register_agent
from rlcore.policies import Batch, GaussianNoise, Spaces


@dataclasses.dataclass(frozen=True, kw_only=True)
class IQLSettings(OfflineSettings):
    """The settings of `IQL`."""

    learning_rate: Rate = 1e-3
    hidden: tuple[int, ...] = (128, 128)
    expectile: float = 0.7
    """Where a state's value lies among its logged actions': 0.5 is the mean, and 1 the best."""
    beta: float = 3.0
    """How strongly the actor prefers actions with an advantage; 0 is plain cloning."""
    max_weight: float = 100.0
    """The most that one logged action can count for."""
    action_noise: Rate = 0.1
    """The standard deviation of the exploration noise online, with action bounds of -1 and 1."""

    limits = {"expectile": (0.01, 0.99), "max_weight": (1, 1e30)}


def expectile_loss(errors: Tensor, expectile: float) -> Tensor:
    """The mean square, with positive errors weighed by `expectile` and others by the rest."""
    return (torch.where(errors > 0, expectile, 1 - expectile) * errors.square()).mean()


@stored("step")
class IQLLearner(OfflineLearner):
    """`model.value` is V, `model.critics` are twin Q functions, and `model.actor` acts."""

    settings: IQLSettings

    def __init__(self, spaces: Spaces, settings: IQLSettings) -> None:
        super().__init__(spaces, settings)
        model = self.model
        model.actor = Network(self.network(spaces.n_actions), Tanh())
        model.critics, model.value = self.critics(), self.network(1)
        model.target = Target(model.critics)
        self.step = self.gradient_step(model.actor, model.critics, model.value)

    def update(self, batch: Batch) -> dict[str, Tensor]:
        report = self.step(self.joint_loss, batch, learning_rate=self.learning_rate)
        self.model.target.follow(self.settings.tau)
        return report

    def estimate_values(self, observations: Arrays) -> np.ndarray:  # type: ignore[override]
        return estimate(self, observations, self.model.value)[:, 0]

    def joint_loss(self, batch: Batch) -> tuple[Tensor, dict[str, Tensor]]:
        """The three losses, which share no parameters. None asks the value of an unseen action."""
        model, settings = self.model, self.settings
        with torch.no_grad():
            logged_values = model.target(batch.observations, batch.actions).amin(0)
            next_values = model.value(batch.next_observations).squeeze(1)
            targets = td_target(batch.rewards, batch.discounts, next_values)
        advantages = logged_values - model.value(batch.observations).squeeze(1)
        values = model.critics(batch.observations, batch.actions)
        weights = (settings.beta * advantages.detach()).exp().clamp(max=settings.max_weight)
        distances = (model.actor(batch.observations) - batch.actions).square().sum(1)
        losses = {
            "value_loss": expectile_loss(advantages, settings.expectile),
            "critic_loss": (values - targets).square().mean(),
            "actor_loss": (weights * distances).mean(),
        }
        return torch.stack(list(losses.values())).sum(), losses | {"q": values}


@register_agent("iql")
class IQL(BaseAgent[IQLLearner]):
    """Implicit Q-learning, for bounded Box actions. Its keywords are those of `IQLSettings`."""

    @configured_by(IQLSettings)
    def __init__(self, spaces: Spaces, settings: IQLSettings) -> None:
        self.require_actions(Box, bounded=True)
        super().__init__(self.build_learner(IQLLearner), GaussianNoise(settings.action_noise))
