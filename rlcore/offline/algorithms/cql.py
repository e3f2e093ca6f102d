"""Conservative Q-learning (Kumar et al. 2020), for continuous and for discrete actions."""

import dataclasses
import math

import torch
from gymnasium.spaces import Box, Discrete
from torch import Tensor

from rlcore._base.checks import UsageError
from rlcore._base.limits import LOOK_AHEAD
from rlcore._persist.names import stored
from rlcore.algorithms import SACSettings, configured_by
from rlcore.algorithms.sac import SACLearner
from rlcore.data.schedules import Rate, rate_at
from rlcore.learning import Target, best_value, masked, squashed_gaussian, td_target, value_of
from rlcore.learning.legal_box import NEXT_MARGINS, nearest_legal
from rlcore.offline.base import BaseAgent, OfflineLearner, OfflineSettings, register_agent
from rlcore.policies import Batch, EpsilonGreedy, Gaussian, Spaces


@dataclasses.dataclass(frozen=True, kw_only=True)
class CQLSettings(OfflineSettings, SACSettings):
    """The settings of `CQL`. Those of SAC and `action_samples` apply to continuous actions."""

    learning_rate: Rate = 1e-3
    hidden: tuple[int, ...] = (128, 128)
    batch_size: int = 128
    conservative_weight: float = 1.0
    """How hard the values of actions that the data lacks are pushed down."""
    action_samples: int = 3
    """How many uniform actions, and how many of the actor's, stand for all the actions."""
    epsilon: Rate = 0.05
    """The probability of a random discrete action when the agent trains online."""

    limits = {"epsilon": (0, 1), "action_samples": (1, LOOK_AHEAD)}

    @property
    def exploration_schedule(self) -> Rate:
        """What the explorer of discrete actions follows."""
        return self.epsilon

    def _epsilon_at(self, step: int) -> float:
        return rate_at(self.epsilon, step)


class CQLLearner(OfflineLearner, SACLearner):
    """SAC, whose critics also lower the soft maximum of their values towards the data's."""

    settings: CQLSettings

    def _idle(self) -> tuple[str, ...]:
        return ("epsilon",)

    def update(self, batch: Batch) -> dict[str, Tensor]:
        rate, shape, n = self.learning_rate, batch.actions.shape, self.settings.action_samples
        uniform = self.tensor(self.rng.uniform(-1, 1, (n, *shape)))
        args = batch, self.noise(n + 1, *shape), uniform
        report = self.critic_step(self.conservative_loss, *args, learning_rate=rate)
        noise = self.noise(*shape)
        actor_report = self.actor_step(self.actor_loss, batch, noise, learning_rate=rate)
        self.model.target.follow(self.settings.tau)
        return actor_report | report

    def conservative_loss(
        self, batch: Batch, noise: Tensor, uniform: Tensor
    ) -> tuple[Tensor, dict[str, Tensor]]:
        """The squared TD error, plus the gap between all actions' values and the logged one's."""
        model, (n, _, size) = self.model, uniform.shape
        with torch.no_grad():
            following = squashed_gaussian(model.actor(batch.next_observations), noise[0])[0]
            following = nearest_legal(following, batch, NEXT_MARGINS)
            next_values = model.target(batch.next_observations, following).amin(0)
            targets = td_target(batch.rewards, batch.discounts, next_values)
            drawn, log_probs = squashed_gaussian(model.actor(batch.observations), noise[1:])
            densities = torch.cat([log_probs, torch.full_like(log_probs, -size * math.log(2))])
        actions = torch.cat([batch.actions[None], drawn, uniform])
        all_values = model.critics.of_several(batch.observations, actions)
        values = all_values[:, 0]
        # The log of the integral of exp(Q) over the actions, by importance sampling.
        gap = ((all_values[:, 1:] - densities).logsumexp(1) - math.log(2 * n) - values).mean()
        loss = (values - targets).square().mean() + self.settings.conservative_weight * gap
        return loss, {"q": values, "gap": gap}


@stored("step")
class DiscreteCQLLearner(OfflineLearner):
    """Double DQN with the same penalty, summed exactly over the legal actions."""

    settings: CQLSettings

    def __init__(self, spaces: Spaces, settings: CQLSettings) -> None:
        super().__init__(spaces, settings)
        self.model.actor = self.network(spaces.n_actions)
        self.model.target = Target(self.model.actor)
        self.step = self.gradient_step(self.model.actor)

    def _idle(self) -> tuple[str, ...]:
        return "ent_coef", "target_entropy", "action_samples"

    def update(self, batch: Batch) -> dict[str, Tensor]:
        report = self.step(self.conservative_loss, batch, learning_rate=self.learning_rate)
        self.model.target.follow(self.settings.tau)
        return report

    def conservative_loss(self, batch: Batch) -> tuple[Tensor, dict[str, Tensor]]:
        """The squared TD error, plus the gap between legal actions' values and the logged one's."""
        q, ahead = self.model.actor, batch.next_observations
        with torch.no_grad():
            next_values = best_value(self.model.target(ahead), batch.next_masks, q(ahead))
            targets = td_target(batch.rewards, batch.discounts, next_values)
        all_values = q(batch.observations)
        values = value_of(all_values, batch.actions)
        gap = (masked(all_values, batch.masks).logsumexp(1) - values).mean()
        loss = (values - targets).square().mean() + self.settings.conservative_weight * gap
        return loss, {"q": values, "gap": gap}


@register_agent("cql")
class CQL(BaseAgent[CQLLearner | DiscreteCQLLearner]):
    """Conservative Q-learning, for bounded Box or Discrete actions. See `CQLSettings`."""

    @configured_by(CQLSettings)
    def __init__(self, spaces: Spaces, settings: CQLSettings) -> None:
        self.require_actions(Box, Discrete, bounded=True)
        if spaces.sizes:
            if settings.critic is not None:
                raise UsageError("For Discrete actions, CQL has no critic. Pass network= instead.")
            learner = self.build_learner(DiscreteCQLLearner)
            super().__init__(learner, EpsilonGreedy(settings.epsilon))
        else:
            super().__init__(self.build_learner(CQLLearner), Gaussian(squash=True))
