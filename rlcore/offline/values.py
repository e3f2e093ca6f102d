"""Fitted values of a fixed policy: the logged behaviour's, or one whose actions are given."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from gymnasium.spaces import Box, Discrete
from torch import Tensor, nn

from rlcore._base import trees
from rlcore._base.checks import UsageError
from rlcore._base.limits import MEMBERS
from rlcore._base.trees import Arrays
from rlcore._persist.names import stored
from rlcore.algorithms import configured_by
from rlcore.data.columns import by_name
from rlcore.data.signature import action_rows, as_rows, has_rows
from rlcore.envs.spaces import Choices
from rlcore.learning import Target, code, encoder, fixed, td_target
from rlcore.offline.base import OfflineLearner, Part
from rlcore.offline.ensembles import (
    IDLE,
    EnsembleSettings,
    action_vectors,
    bootstrap_weights,
    ensemble,
)
from rlcore.policies import Batch, Dataset, Spaces
from rlcore.policies.fitting import shaped
from rlcore.policies.learned import require_finite

_MOST_FEATURES = 512


@dataclasses.dataclass(frozen=True, kw_only=True)
class ValueSettings(EnsembleSettings):
    """The settings of `BehaviourQ`, and of `FQE`'s networks."""

    gamma: float = fixed(0.99)
    reward_transform: Callable[[float], float] | None = code(fixed=True)
    tau: float = 0.1
    members: int = fixed(1)
    """How many Q functions there are."""

    limits = {"members": (1, MEMBERS)}


class _Values(nn.Module):
    """Several Q functions, and last the logged behaviour's V, which is shown no action."""

    sees_action: Tensor

    def __init__(self, spaces: Spaces, settings: ValueSettings) -> None:
        super().__init__()
        self.features, width = encoder(spaces.state)
        self.body = ensemble(width + spaces.n_actions, settings.hidden, 1, settings.members + 1)
        sees = torch.tensor([1.0] * settings.members + [0.0])[:, None, None]
        self.register_buffer("sees_action", sees, persistent=False)
        # Values are many rewards large, and a network learns outputs near 1 fastest.
        self.gain = math.sqrt(1 / max(1 - settings.gamma, 0.01))

    def forward(self, observations: object, actions: Tensor) -> Tensor:
        features = self.features(observations).expand(len(self.sees_action), -1, -1)
        values: Tensor = self.body(torch.cat([features, actions * self.sees_action], dim=2))
        return values.squeeze(2) * self.gain

    def last_layers(self, observations: object, actions: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Each Q function's values, its last hidden layer, and plain terms of the inputs."""
        features = self.features(observations)
        hidden = inputs = torch.cat([features, actions], dim=1)
        *layers, last = self.body
        for layer in layers:
            hidden = layer(hidden)
        values = last(hidden)[:-1, :, 0] * self.gain
        plain = [torch.ones_like(inputs[:, :1]), inputs[:, : _MOST_FEATURES // 4]]
        if inputs.shape[1] * actions.shape[1] <= _MOST_FEATURES // 4:
            plain.append((inputs[:, :, None] * actions[:, None]).flatten(1))
        hidden = hidden.expand(len(values) + 1, -1, -1)[:-1]
        return values, hidden[..., : max(_MOST_FEATURES // len(values), 1)], torch.cat(plain, dim=1)


@stored("step", "bounds")
class ValueLearner(OfflineLearner):
    """Fitted Q evaluation (Le et al. 2019), of the logged behaviour unless `next_actions` is set.

    Attributes:
        next_actions: For each row of the dataset, the evaluated policy's action in its next state.
        row_weights: How much each row counts in an ensemble's Q functions, if not all alike.
    """

    settings: ValueSettings
    next_actions: np.ndarray | None = None
    row_weights: np.ndarray | None = None
    _unsaved = ("next_actions", "row_weights")

    def __init__(self, spaces: Spaces, settings: ValueSettings) -> None:
        super().__init__(spaces, settings)
        self.model.values = _Values(spaces, settings)
        self.model.target = Target(self.model.values)
        self.step = self.gradient_step(self.model.values)
        self.bounds = [-1e30, 1e30]

    def _idle(self) -> tuple[str, ...]:
        return IDLE

    def calibrate(self, dataset: Dataset) -> None:
        super().calibrate(dataset)
        if (gamma := self.settings.gamma) < 1:
            # No return lies outside these, so holding targets to them rules out divergence.
            rewards = shaped(self.settings.reward_transform, dataset.rewards) / self.reward_scale
            ends = [float(rewards.min()), float(rewards.max())]
            ends += [0.0] * bool(dataset.terminated.any())
            self.bounds = [min(ends) / (1 - gamma), max(ends) / (1 - gamma)]
        elif not dataset.terminated.any():
            raise UsageError("No episode here terminates, so values need a gamma below 1.")

    def prepare(self, batch: Batch) -> Batch:
        members = self.settings.members
        weights = np.ones((len(batch), members + 1), np.float32)
        if members > 1:
            weights[:, :-1] = bootstrap_weights(batch.indices, members, self.row_weights)
        following = None if self.next_actions is None else self.next_actions[batch.indices]
        return super().prepare(dataclasses.replace(batch, weights=weights, next_actions=following))

    def update(self, batch: Batch) -> dict[str, Tensor]:
        report = self.step(self.td_loss, batch, *self.bounds, learning_rate=self.learning_rate)
        self.model.target.follow(self.settings.tau)
        return report

    def td_loss(self, batch: Batch, low: float, high: float) -> tuple[Tensor, dict[str, Tensor]]:
        """The squared error against the value of the next state."""
        actions = action_vectors(self.spaces, batch.actions)
        with torch.no_grad():
            if batch.next_actions is None:
                ahead = self.model.target(batch.next_observations, actions)
                ahead = ahead[-1].expand_as(ahead)
            else:
                following = action_vectors(self.spaces, batch.next_actions)
                ahead = self.model.target(batch.next_observations, following)
            rewards, discounts = batch.rewards.expand_as(ahead), batch.discounts.expand_as(ahead)
            targets = td_target(rewards, discounts, ahead.clamp(low, high))
        values = self.model.values(batch.observations, actions)
        return (batch.weights.T * (values - targets).square()).mean(), {"q": values}

    def _inputs(self, observations: object, actions: np.ndarray) -> tuple[object, Tensor]:
        nothing = np.zeros(len(actions), bool)
        rows = Batch(observations, actions, nothing * 0.0, observations, nothing, nothing)
        ready = super().prepare(rows)
        return ready.observations, action_vectors(self.spaces, ready.actions)

    def features(self, observations: object, actions: np.ndarray) -> tuple[np.ndarray, ...]:
        """The members' mean Q in scaled units; what it is linear in; and whose each feature is."""
        with torch.no_grad():
            found = self.model.target.network.last_layers(*self._inputs(observations, actions))
        values, hidden, plain = (part.cpu().numpy().astype(float) for part in found)
        owners = np.append(np.arange(len(hidden)).repeat(hidden.shape[2]), [-1] * plain.shape[1])
        return values.mean(0), np.hstack([*hidden, plain]), owners

    def values(self, observations: object, actions: np.ndarray) -> np.ndarray:
        """In raw units, (members + 1, rows): each Q function's values, then the behaviour's V."""
        values = self.model.target(*self._inputs(observations, actions))
        return np.asarray(values.clamp(*self.bounds).cpu().numpy() * self.reward_scale, float)

    def estimate_action_values(self, observations: Arrays) -> np.ndarray:
        if not self.spaces.sizes:
            return super().estimate_action_values(observations)
        rows = len(next(trees.leaves(observations)))
        each = (self.spaces.decode(np.full(rows, a)) for a in range(self.spaces.n_actions))
        values = [self.values(observations, actions)[:-1].mean(0) for actions in each]
        return np.asarray(np.stack(values, axis=1) / self.reward_scale)


class BehaviourQ(Part[ValueLearner]):
    """The discounted value of the logged behaviour. Its keywords are those of `ValueSettings`."""

    @configured_by(ValueSettings)
    def __init__(self, spaces: Spaces, settings: ValueSettings) -> None:
        self.require_actions(Box, Discrete)
        super().__init__(ValueLearner(spaces, settings))

    def value(self, observation: object, action: object = None) -> Any:
        """What the behaviour earns from a state, or each of a batch; after `action`, if any."""
        observation = by_name(self.state_names, observation)
        space, is_batch = self.spaces.action, has_rows(self.spaces.state, observation)
        observations = as_rows(self.spaces.state, observation, is_batch)
        require_finite(observations)
        if action is None:
            actions = placeholders(self.spaces, observations)
        else:
            to_rows = action_rows if isinstance(space, Choices) else as_rows
            actions = to_rows(space, action, is_batch)
        values = self.policy.learner.values(observations, actions)
        chosen = values[-1] if action is None else values[:-1].mean(0)
        return chosen if is_batch else float(chosen[0])


def placeholders(spaces: Spaces, observations: object) -> np.ndarray:
    """Some action for each row, where only the state matters."""
    rows = len(next(trees.leaves(observations)))
    zeros = np.zeros(rows, int) if spaces.sizes else np.zeros((rows, spaces.n_actions))
    return spaces.decode(zeros)
