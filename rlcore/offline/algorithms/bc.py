"""Behaviour cloning."""

from __future__ import annotations

import dataclasses
from typing import cast

import numpy as np
from gymnasium.spaces import Box, Discrete, MultiDiscrete
from torch import Tensor

from rlcore._persist.names import stored
from rlcore.algorithms import configured_by
from rlcore.data.dataset import Dataset
from rlcore.data.framing import Framing
from rlcore.data.guide import is_inside
from rlcore.data.schedules import Rate
from rlcore.learning import Network, Tanh, categorical
from rlcore.offline.algorithms.registry import register_agent
from rlcore.offline.base import BaseAgent, OfflineLearner, OfflineSettings
from rlcore.offline.models.corrected import Corrected
from rlcore.offline.models.whitening import Whitening
from rlcore.policies import Batch, GaussianNoise, Softmax, Spaces

_MOST_FITTED = 100_000


@dataclasses.dataclass(frozen=True, kw_only=True)
class BCSettings(OfflineSettings):
    """The settings of `BC`."""

    learning_rate: Rate = 1e-3
    action_noise: Rate = 0.1
    """The standard deviation of the exploration noise online, with action bounds of -1 and 1."""


@stored("step")
class BCLearner(OfflineLearner):
    """`model.actor` gives a continuous action in [-1, 1], or a logit for each discrete one."""

    settings: BCSettings

    def __init__(self, spaces: Spaces, settings: BCSettings) -> None:
        super().__init__(spaces, settings)
        network = self.network(spaces.n_actions)
        self.model.actor = network if spaces.sizes else Network(network, Tanh())
        self.step = self.gradient_step(self.model.actor)

    def _idle(self) -> tuple[str, ...]:
        of_values = "gamma", "reward_transform", "tau", "n_steps"
        return (*of_values, "action_noise") if self.spaces.sizes else of_values

    def _frame(self, framing: Framing | None) -> None:
        super()._frame(framing)
        actor, n = self.model.actor, self.spaces.n_actions
        is_stock = type(self) is BCLearner and self.settings.network is None
        if is_stock and isinstance(self.model.inputs, Whitening) and type(actor) is Network:
            if self.framing and self.framing.action_lags and not self.spaces.sizes:
                self.model.actor = Corrected(actor[:-1], self.framing.size, n)

    def calibrate(self, dataset: Dataset) -> None:
        super().calibrate(dataset)
        if isinstance(actor := self.model.actor, Corrected):
            rows = np.arange(len(dataset))[:: -(-len(dataset) // _MOST_FITTED)]
            free = is_inside(cast(Box, self.spaces.action), dataset.actions[rows])
            batch = self.prepare(dataset.buffer[rows[free] if free.mean() > 0.3 else rows])
            actor.fit_linear(batch.observations.cpu().numpy(), batch.actions.cpu().numpy())

    def prepare(self, batch: Batch) -> Batch:
        ready = super().prepare(batch)
        if isinstance(actor := self.model.actor, Corrected):
            # Where the line asks for more than an actuator at its end gave, the line is right.
            ends, beyond = (
                self.tensor(self.spaces.encode(batch.actions)),
                actor.line(ready.observations),
            )
            is_met = (ends.abs() >= 1 - 1e-6) & ((beyond - ready.actions) * ends > 0)
            ready.weights = (~is_met).float()
        return ready

    def update(self, batch: Batch) -> dict[str, Tensor]:
        if not isinstance(actor := self.model.actor, Corrected):
            return self.step(self.cloning_loss, batch, learning_rate=self.learning_rate)
        if (spare := batch.indices % 10 == 9).any():
            actor.try_on(batch.observations[spare], batch.actions[spare], batch.weights[spare])
        batch.weights = batch.weights * ~spare[:, None]
        return self.step(self._correcting_loss, batch, learning_rate=self.learning_rate)

    def _correcting_loss(self, batch: Batch) -> Tensor:
        actor, x = self.model.actor, batch.observations
        errors: Tensor = actor.line(x) + actor.network(x) - batch.actions
        return (batch.weights * errors.square()).mean()  # type: ignore[no-any-return]

    def cloning_loss(self, batch: Batch) -> Tensor:
        """The squared error of continuous actions; the cross-entropy over legal discrete ones."""
        outputs: Tensor = self.model.actor(batch.observations)
        if sizes := self.spaces.sizes:
            return -categorical(outputs, batch.actions, batch.masks, sizes)[0].mean()
        errors: Tensor = outputs - batch.actions
        return errors.square().mean()


@register_agent("bc")
class BC(BaseAgent[BCLearner]):
    """Imitates the logged actions, continuous or discrete. Its keywords are `BCSettings`'."""

    @configured_by(BCSettings)
    def __init__(self, spaces: Spaces, settings: BCSettings) -> None:
        self.require_actions(Box, Discrete, MultiDiscrete, bounded=True)
        explorer = Softmax() if spaces.sizes else GaussianNoise(settings.action_noise)
        super().__init__(self.build_learner(BCLearner), explorer)
