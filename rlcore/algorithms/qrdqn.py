"""QR-DQN (Dabney et al. 2018): DQN that learns the quantiles of the return."""

from __future__ import annotations

import dataclasses

import torch
from gymnasium.spaces import Discrete
from torch import Tensor, nn

from rlcore.algorithms.base import Algorithm, configured_by
from rlcore.algorithms.dqn import DQNLearner, QSettings
from rlcore.learning import Dueling, Network, fixed, masked
from rlcore.learning.layers import Atoms, Values
from rlcore.learning.losses import atoms_of, quantile_huber_loss
from rlcore.learning.networks import through
from rlcore.policies import Batch, LearnedPolicy, Spaces


@dataclasses.dataclass(frozen=True, kw_only=True)
class QRDQNSettings(QSettings):
    """The settings of `QRDQN`."""

    n_quantiles: int = fixed(32)
    """How many quantiles stand for each action's return."""

    limits = {"n_quantiles": (1, 1_024)}


class QuantileMean(nn.Module):
    """An action's Q value is the mean of its quantiles."""

    def forward(self, quantiles: Values) -> Values:
        values: Values = quantiles.sum(2) / quantiles.shape[2]
        return values

    infer = forward


class QRDQNLearner(DQNLearner):
    """All but the last layer of `model.actor` give (rows, actions, quantiles)."""

    settings: QRDQNSettings

    def build_actor(self) -> Network:
        n, dueling = self.settings.n_quantiles, self.settings.dueling
        body = self.network((self.spaces.n_actions + dueling) * n)
        return Network(body, Atoms(n), *[Dueling()] * dueling, QuantileMean())

    def td_loss(self, batch: Batch) -> tuple[Tensor, dict[str, Tensor]]:
        """The quantile Huber loss against the quantiles of the best next action."""
        online, target = list(self.model.actor)[:-1], list(self.model.target.network)[:-1]
        with torch.no_grad():
            after = batch.next_observations
            following = through(target, after)
            chooser = through(online, after) if self.settings.double else following
            best = masked(chooser.mean(2), batch.next_masks).argmax(1)
            targets = batch.rewards[:, None] + batch.discounts[:, None] * atoms_of(following, best)
        quantiles = atoms_of(through(online, batch.observations), batch.actions)
        losses = quantile_huber_loss(quantiles, targets)
        loss = (losses if batch.weights is None else batch.weights * losses).mean()
        return loss, {"q": quantiles.mean(1), "errors": losses}


class QRDQN(Algorithm[LearnedPolicy[QRDQNLearner]]):
    """Quantile regression DQN, for Discrete actions.

    It takes DQN's options. Its keywords are those of `QRDQNSettings`.
    """

    @configured_by(QRDQNSettings)
    def __init__(self, spaces: Spaces, settings: QRDQNSettings) -> None:
        self.require_actions(Discrete)
        trajectory, learner = settings.trajectory(spaces), self.build_learner(QRDQNLearner)
        super().__init__(LearnedPolicy(learner, settings.explorer()), trajectory)
