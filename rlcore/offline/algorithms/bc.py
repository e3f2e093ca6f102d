"""Behaviour cloning."""

import dataclasses
from typing import cast

import numpy as np
import torch
from gymnasium.spaces import Box, Discrete, MultiDiscrete
from torch import Tensor, nn

from rlcore._persist.names import stored
from rlcore.algorithms import configured_by
from rlcore.data.framing import Framing
from rlcore.data.guide import is_inside, least_squares
from rlcore.data.schedules import Rate
from rlcore.learning import Network, Tanh, categorical
from rlcore.offline.base import BaseAgent, OfflineLearner, OfflineSettings, register_agent
from rlcore.offline.whitening import Whitening
from rlcore.policies import Batch, Dataset, GaussianNoise, Softmax, Spaces

_MEMORY = 0.995  # The decay of the running means in `Corrected.trials`.
_MOST_FITTED = 100_000


class Corrected(nn.Module):
    """An actor that is a linear controller, which a network corrects as far as that helps.

    A network alone would learn the log's noise too. Each action depends on the last, so that noise
    would add up.

    Attributes:
        trials: Over rows that the network never trains on, the running means of its correction
            times the residual, and of that correction's square.
    """

    linear: Tensor
    trials: Tensor

    def __init__(self, network: nn.Module, inputs: int, outputs: int) -> None:
        super().__init__()
        self.network = network
        self.register_buffer("linear", torch.zeros(inputs + 1, outputs))
        self.register_buffer("trials", torch.zeros(2, outputs))

    def line(self, x: Tensor) -> Tensor:
        """The linear part."""
        return x @ self.linear[:-1] + self.linear[-1]

    def try_on(self, x: Tensor, targets: Tensor, weights: Tensor) -> None:
        """Note how the network does on rows that it never trains on."""
        with torch.no_grad():
            own, left = self.network(x), targets - self.line(x)
            found = torch.stack([own * left, own.square()]) * weights
            self.trials.lerp_(found.mean(1), 1 - _MEMORY)

    def forward(self, x: Tensor) -> Tensor:
        """The action, from -1 to 1."""
        share = (self.trials[0] / (self.trials[1] + 1e-12)).clamp(0, 1)
        outputs: Tensor = self.line(x) + share * self.network(x)
        return outputs.clamp(-1, 1)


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
            weights = least_squares(batch.observations.cpu().numpy(), batch.actions.cpu().numpy())
            actor.linear.copy_(torch.from_numpy(weights))

    def prepare(self, batch: Batch) -> Batch:
        ready = super().prepare(batch)
        if isinstance(actor := self.model.actor, Corrected):
            # A saturated action is no error of a linear part that asks for even more.
            ends = self.tensor(self.spaces.encode(batch.actions))
            beyond = actor.line(ready.observations)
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
