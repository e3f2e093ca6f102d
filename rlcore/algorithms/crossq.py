"""CrossQ (Bhatt et al. 2024): SAC with batch normalisation in place of target networks."""

from __future__ import annotations

import dataclasses
import math
from typing import Any, ClassVar

import numpy as np
import torch
from gymnasium.spaces import Box
from torch import Tensor, nn
from torch.nn import functional

from rlcore._base import trees
from rlcore._base.limits import BATCH_SIZE
from rlcore._persist.names import stored
from rlcore.algorithms.base import Algorithm, configured_by
from rlcore.algorithms.sac import SACLearner, SACSettings
from rlcore.data.schedules import Rate
from rlcore.learning import Dense, Network, changing, mlp, td_target
from rlcore.policies import Batch, Gaussian, LearnedPolicy, Spaces


@dataclasses.dataclass(frozen=True, kw_only=True)
class CrossQSettings(SACSettings):
    """The settings of `CrossQ`. A `critic` of your own needs its own `nn.BatchNorm1d` layers."""

    learning_rate: Rate = 1e-3
    batch_size: int = 128
    learning_starts: int = 5_000
    policy_delay: int = 3
    """How many times the critics are updated for each update of the actor and the temperature."""
    renorm_warmup_steps: int = 100_000
    """How many updates use plain batch normalisation before batch renormalisation takes over."""
    tau: ClassVar[float] = 1.0  # type: ignore[misc]  # It is no setting, as there are no targets.

    limits = {"batch_size": (2, BATCH_SIZE), "renorm_warmup_steps": (0, math.inf)}


class BatchRenorm(nn.Module):
    """Batch normalisation that, once `corrects` is set, is batch renormalisation (Ioffe 2017)."""

    corrects = False

    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm: Any = nn.BatchNorm1d(width, eps=1e-3, momentum=0.01)

    def forward(self, x: Tensor) -> Tensor:
        norm = self.norm
        mean, variance, weight, bias = norm.running_mean, norm.running_var, norm.weight, norm.bias
        if norm.training and self.corrects:
            with torch.no_grad():
                deviation = (variance + norm.eps).sqrt()
                scale = ((x.var(0, correction=0) + norm.eps).sqrt() / deviation).clamp(1 / 3, 3)
                shift = ((x.mean(0) - mean) / deviation).clamp(-5, 5)
            weight, bias = weight * scale, bias + weight * shift
        return functional.batch_norm(x, mean, variance, weight, bias, norm.training, 0.01, norm.eps)

    def infer(self, x: np.ndarray) -> Any:
        """`forward` in evaluation mode, in NumPy."""
        norm = self.norm
        scale = norm.weight.detach().numpy() / np.sqrt(norm.running_var.numpy() + norm.eps)
        return (x - norm.running_mean.numpy()) * scale + norm.bias.detach().numpy()


def with_batch_norm(network: Network) -> Network:
    """The network with the inputs of each of its fully connected layers normalised."""
    return Network(
        *(Network(BatchRenorm(x.in_features), x) if isinstance(x, Dense) else x for x in network)
    )


@stored("actor_report")
class CrossQLearner(SACLearner):
    """The critics value the next states too, in the same batch as the states."""

    settings: CrossQSettings
    actor_report: dict[str, Tensor] = changing()
    adam_beta1 = 0.5
    first_temperature = 0.1  # It is tuned only at every third update, so it would fall slowly.

    def __init__(self, spaces: Spaces, settings: CrossQSettings) -> None:
        super().__init__(spaces, settings)
        del self.model.target
        self.actor_report = {}

    def build_actor(self) -> Network:
        actor = super().build_actor()
        return with_batch_norm(actor) if self.settings.network is None else actor

    def build_critics(self) -> nn.Module:
        hidden, layer_norm = self.settings.hidden, self.settings.layer_norm
        return self.critics(
            body=lambda width: with_batch_norm(mlp(width, hidden, 1, layer_norm=layer_norm))
        )

    def update(self, batch: Batch) -> dict[str, Tensor]:
        for layer in self.model.modules():
            if isinstance(layer, BatchRenorm):
                layer.corrects = self.updates >= self.settings.renorm_warmup_steps
        rate, shape = self.learning_rate, batch.actions.shape
        report = self.critic_step(self.critic_loss, batch, self.noise(*shape), learning_rate=rate)
        if (self.updates + 1) % self.settings.policy_delay == 0:
            args = batch, self.noise(*shape)
            self.actor_report = self.actor_step(self.actor_loss, *args, learning_rate=rate)
        return self.actor_report | report

    def critic_loss(self, batch: Batch, noise: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
        """SAC's loss. One pass takes both states, so that both have the same statistics."""
        next_actions, bonus = self.next_actions(batch, noise)
        now, then = (batch.observations, batch.actions), (batch.next_observations, next_actions)
        both = trees.tree_map(lambda *halves: torch.cat(halves), now, then)
        values, next_values = self.model.critics(*both).chunk(2, dim=1)
        targets = td_target(batch.rewards, batch.discounts, next_values.detach().amin(0) + bonus)
        return (values - targets).square().mean(), {"q": values}


class CrossQ(Algorithm[LearnedPolicy[CrossQLearner]]):
    """CrossQ, for bounded Box actions. Its keywords are those of `CrossQSettings`."""

    @configured_by(CrossQSettings)
    def __init__(self, spaces: Spaces, settings: CrossQSettings) -> None:
        self.require_actions(Box, bounded=True)
        trajectory, learner = settings.trajectory(spaces), self.build_learner(CrossQLearner)
        policy = LearnedPolicy(learner, Gaussian(squash=True), settings.learning_starts)
        super().__init__(policy, trajectory)
