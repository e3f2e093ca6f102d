"""SAC with a tuned temperature (Haarnoja et al. 2018)."""

from __future__ import annotations

import dataclasses
import math
from typing import Any, ClassVar, Literal

import numpy as np
import torch
from gymnasium.spaces import Box
from torch import Tensor, nn

from rlcore._base.trees import Arrays
from rlcore._persist.names import stored
from rlcore.algorithms.base import Algorithm, configured_by
from rlcore.algorithms.replay import TwinSettings
from rlcore.learning import Network, Target, squashed_gaussian, td_target
from rlcore.learning.learner import estimate
from rlcore.learning.legal_box import NEXT_MARGINS, LegalBoxLearner, nearest_legal
from rlcore.policies import Batch, Gaussian, LearnedPolicy, Spaces


@dataclasses.dataclass(frozen=True, kw_only=True)
class SACSettings(TwinSettings):
    """The settings of `SAC`."""

    ent_coef: float | Literal["auto"] = "auto"
    """The temperature, which weighs entropy against reward. With "auto", it is tuned,
    starting from 1, or in CrossQ from 0.1."""
    target_entropy: float | Literal["auto"] = "auto"
    """The entropy that tuning aims for. With "auto", it is minus the number of action
    dimensions."""

    limits = {"target_entropy": (-math.inf, math.inf)}


@stored("critic_step", "actor_step")
class SACLearner(LegalBoxLearner):
    """`model.actor` gives a Gaussian that tanh squashes; `model.critics` are twin Q functions."""

    settings: SACSettings
    adam_beta1: ClassVar[float] = 0.9
    first_temperature: ClassVar[float] = 1.0

    def __init__(self, spaces: Spaces, settings: SACSettings) -> None:
        super().__init__(spaces, settings)
        self.model.actor = self.build_actor()
        self.model.critics = self.build_critics()
        self.model.target = Target(self.model.critics)
        log = nn.Parameter(torch.tensor(math.log(self.first_temperature)))
        self.model.temperature = nn.ParameterDict({"log": log})
        self.critic_step = self.gradient_step(self.model.critics, beta1=self.adam_beta1)
        for_acting = self.model.actor, self.model.temperature
        self.actor_step = self.gradient_step(*for_acting, beta1=self.adam_beta1)

    def build_actor(self) -> Network:
        """The network from observations to the Gaussian's means and log deviations."""
        return self.network(2 * self.spaces.n_actions)

    def build_critics(self) -> nn.Module:
        """The Q functions, as one module."""
        return self.critics()

    def update(self, batch: Batch) -> dict[str, Tensor]:
        rate, shape = self.learning_rate, batch.actions.shape
        report = self.critic_step(self.critic_loss, batch, self.noise(*shape), learning_rate=rate)
        noise = self.noise(*shape)
        actor_report = self.actor_step(self.actor_loss, batch, noise, learning_rate=rate)
        self.model.target.follow(self.settings.tau)
        return actor_report | report

    def estimate_values(self, observations: Arrays, legal: Any = None) -> np.ndarray:
        """The value of the greedy action, kept within the legal ones."""
        ends: Any = (-1, 1) if legal is None else self.tensor(legal)

        def value(x: Any) -> Tensor:
            actions = self.model.actor(x)[:, : self.spaces.n_actions].tanh().clamp(*ends)
            return self.q_values(x, actions)

        return estimate(self, observations, value)

    def q_values(self, observations: Any, actions: Tensor) -> Tensor:
        """What the actor maximises, for each row: the lower of the critics' values."""
        return torch.min(self.model.critics(observations, actions), 0).values

    def next_actions(self, batch: Batch, noise: Tensor) -> tuple[Tensor, Tensor]:
        """A legal action for each next state, and the entropy bonus that it earns."""
        with torch.no_grad():
            actions, log_probs = squashed_gaussian(self.model.actor(batch.next_observations), noise)
            return nearest_legal(actions, batch, NEXT_MARGINS), -self.temperature() * log_probs

    def temperature(self) -> Tensor:
        """The current weight of entropy."""
        log: Tensor = self.model.temperature.log.detach()
        fixed = self.settings.ent_coef
        return log.exp() if fixed == "auto" else torch.full_like(log, fixed)

    def critic_loss(self, batch: Batch, noise: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
        """Each critic's squared error against the soft value of the next state."""
        actions, bonus = self.next_actions(batch, noise)
        with torch.no_grad():
            next_values = self.model.target(batch.next_observations, actions).amin(0)
            targets = td_target(batch.rewards, batch.discounts, next_values + bonus)
        values = self.model.critics(batch.observations, batch.actions)
        return (values - targets).square().mean(), {"q": values}

    def actor_loss(self, batch: Batch, noise: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
        """The actor's loss and the temperature's, which share no parameters."""
        actions, log_probs = squashed_gaussian(self.model.actor(batch.observations), noise)
        values = self.q_values(batch.observations, nearest_legal(actions, batch))
        temperature, entropy = self.temperature(), -log_probs.detach().mean()
        loss = actor_loss = (temperature * log_probs - values).mean()
        if self.settings.ent_coef == "auto":
            aim = self.settings.target_entropy
            surplus = entropy - (-self.spaces.n_actions if aim == "auto" else aim)
            loss = loss + self.model.temperature.log * surplus
        return loss, {"actor_loss": actor_loss, "temperature": temperature, "entropy": entropy}


class SAC(Algorithm[LearnedPolicy[SACLearner]]):
    """Soft actor-critic, for bounded Box actions. Its keywords are those of `SACSettings`."""

    @configured_by(SACSettings)
    def __init__(self, spaces: Spaces, settings: SACSettings) -> None:
        self.require_actions(Box, bounded=True)
        trajectory, learner = settings.trajectory(spaces), self.build_learner(SACLearner)
        policy = LearnedPolicy(learner, Gaussian(squash=True), settings.learning_starts)
        super().__init__(policy, trajectory)
