"""TD3 (Fujimoto et al. 2018)."""

from __future__ import annotations

import dataclasses
from typing import Any

import numpy as np
import torch
from gymnasium.spaces import Box
from torch import Tensor

from rlcore._base.trees import Arrays
from rlcore._persist.names import stored
from rlcore.algorithms.base import Algorithm, configured_by
from rlcore.algorithms.replay import TwinSettings
from rlcore.data.schedules import Rate
from rlcore.learning import Network, Tanh, Target, changing, td_target
from rlcore.learning.learner import estimate
from rlcore.learning.legal_box import NEXT_MARGINS, LegalBoxLearner, nearest_legal
from rlcore.policies import Batch, GaussianNoise, LearnedPolicy, Spaces


@dataclasses.dataclass(frozen=True, kw_only=True)
class TD3Settings(TwinSettings):
    """The settings of `TD3`. Noise is on the scale where the action bounds are -1 and 1."""

    learning_rate: Rate = 1e-3
    learning_starts: int = 1_000
    action_noise: Rate = 0.1
    """The standard deviation of the exploration noise, where the action bounds are -1 and 1."""
    policy_delay: int = 2
    """How many times the critics are updated for each update of the actor and the targets."""
    target_policy_noise: float = 0.2
    """The standard deviation of the noise that is added to the target actions to smooth them."""
    target_noise_clip: float = 0.5
    """The largest size that the noise on the target actions may have."""


@stored("critic_step", "actor_step", "actor_report")
class TD3Learner(LegalBoxLearner):
    """`model.actor` gives an action in [-1, 1]; `model.critics` are twin Q functions."""

    settings: TD3Settings
    actor_report: dict[str, Tensor] = changing()

    def __init__(self, spaces: Spaces, settings: TD3Settings) -> None:
        super().__init__(spaces, settings)
        self.model.actor = Network(self.network(spaces.n_actions), Tanh())
        self.model.critics = self.critics()
        self.model.target_actor = Target(self.model.actor)
        self.model.target = Target(self.model.critics)
        self.critic_step = self.gradient_step(self.model.critics)
        self.actor_step = self.gradient_step(self.model.actor)
        self.actor_report = {}

    def update(self, batch: Batch) -> dict[str, Tensor]:
        rate, noise = self.learning_rate, self.noise(*batch.actions.shape)
        report = self.critic_step(self.critic_loss, batch, noise, learning_rate=rate)
        if (self.updates + 1) % self.settings.policy_delay == 0:
            actor_loss = self.actor_step(self.actor_loss, batch, learning_rate=rate)["loss"]
            self.actor_report = {"actor_loss": actor_loss}
            self.model.target_actor.follow(self.settings.tau)
            self.model.target.follow(self.settings.tau)
        return report | self.actor_report

    def estimate_values(self, observations: Arrays, legal: Any = None) -> np.ndarray:
        """The lower critic's value of the actor's action, kept within the legal ones."""
        actor, critics = self.model.actor, self.model.critics
        ends: Any = (-1, 1) if legal is None else self.tensor(legal)
        return estimate(self, observations, lambda x: critics(x, actor(x).clamp(*ends)).amin(0))

    def critic_loss(self, batch: Batch, noise: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
        """Each critic's squared error against the lower target value of a noisy next action."""
        with torch.no_grad():
            bound = self.settings.target_noise_clip
            noise = (noise * self.settings.target_policy_noise).clamp(-bound, bound)
            actions = (self.model.target_actor(batch.next_observations) + noise).clamp(-1, 1)
            actions = nearest_legal(actions, batch, NEXT_MARGINS)
            next_values = self.model.target(batch.next_observations, actions).amin(0)
            targets = td_target(batch.rewards, batch.discounts, next_values)
        values = self.model.critics(batch.observations, batch.actions)
        return (values - targets).square().mean(1).sum(), {"q": values}

    def actor_loss(self, batch: Batch) -> Tensor:
        """Minus the first critic's value of the actor's actions."""
        actions = nearest_legal(self.model.actor(batch.observations), batch)
        values: Tensor = self.model.critics.first(batch.observations, actions)
        return -values.mean()


class TD3(Algorithm[LearnedPolicy[TD3Learner]]):
    """Twin delayed DDPG, for bounded Box actions. Its keywords are those of `TD3Settings`."""

    @configured_by(TD3Settings)
    def __init__(self, spaces: Spaces, settings: TD3Settings) -> None:
        self.require_actions(Box, bounded=True)
        trajectory, learner = settings.trajectory(spaces), self.build_learner(TD3Learner)
        explorer = GaussianNoise(settings.action_noise)
        super().__init__(LearnedPolicy(learner, explorer, settings.learning_starts), trajectory)
