"""PQN (Gallici et al. 2024): Q(lambda) from fresh rollouts, with no replay or target network."""

from __future__ import annotations

import dataclasses
import functools
import math
from typing import Any

import numpy as np
import torch
from gymnasium.spaces import Discrete
from torch import Tensor

from rlcore._base import trees
from rlcore._base.limits import BATCH_SIZE, REPEATS
from rlcore._base.trees import Arrays
from rlcore._persist.names import stored
from rlcore.algorithms.base import Algorithm, configured_by
from rlcore.algorithms.epsilon import EpsilonSettings
from rlcore.data.schedules import Rate
from rlcore.learning import Learner, NeuralSettings, best_value, gae, td_target, value_of
from rlcore.learning.sets import in_parts
from rlcore.policies import Batch, LearnedPolicy, Rollout, Spaces


@dataclasses.dataclass(frozen=True, kw_only=True)
class PQNSettings(EpsilonSettings, NeuralSettings):
    """The settings of `PQN`."""

    learning_rate: Rate = 1e-3
    hidden: tuple[int, ...] = (128, 128)
    layer_norm: bool = True
    max_grad_norm: float | None = 10.0
    exploration_steps: int = 50_000
    n_steps: int = 64
    """How many steps each lane (and each seat, in a game) collects before an update."""
    batch_size: int = 128
    """How many transitions each gradient step uses, at most."""
    n_epochs: int = 4
    """How many passes each update makes over the rollout."""
    q_lambda: float = 0.65
    """How far targets look ahead. With 0 it is one step, and with 1 the whole episode."""

    limits = {"q_lambda": (0, 1), "n_epochs": (1, REPEATS), "batch_size": (1, BATCH_SIZE)}
    _for_parts = {"n_steps"}


@stored("step")
class PQNLearner(Learner):
    """`model.actor` gives Q values."""

    settings: PQNSettings

    def __init__(self, spaces: Spaces, settings: PQNSettings) -> None:
        super().__init__(spaces, settings)
        self.model.actor = self.network(spaces.n_actions)
        self.step = self.gradient_step(self.model.actor)

    def estimate_action_values(self, observations: Arrays) -> np.ndarray:
        return self.outputs(observations)

    def lambda_returns(self, batch: Batch) -> Tensor:
        """Peng's Q(lambda): the best value, plus the decaying sum of the errors that follow."""
        q = functools.partial(in_parts, self.model.actor)
        values = best_value(q(batch.observations), batch.masks)
        next_values = best_value(q(batch.next_observations), batch.next_masks)
        errors = td_target(batch.rewards, batch.discounts, next_values) - values
        return values + gae(errors, batch.discounts * self.settings.q_lambda, batch.followers)

    def update(self, batch: Batch) -> dict[str, Tensor]:
        with torch.no_grad():
            rollout = batch.observations, batch.actions, self.lambda_returns(batch)
        s, rate, reports = self.settings, self.learning_rate, []
        for _ in range(s.n_epochs):
            order = self.tensor(self.rng.permutation(len(batch)))
            for rows in order.tensor_split(math.ceil(len(batch) / s.batch_size)):
                minibatch = trees.take(rollout, rows)
                reports.append(self.step(self.td_loss, *minibatch, learning_rate=rate))
        return {name: torch.stack([r[name] for r in reports]).mean() for name in reports[0]}

    def td_loss(
        self, observations: Any, actions: Tensor, returns: Tensor
    ) -> tuple[Tensor, dict[str, Tensor]]:
        """The squared error of the Q values of the actions that were taken."""
        values = value_of(self.model.actor(observations), actions)
        return (values - returns).square().mean(), {"q": values.mean()}


class PQN(Algorithm[LearnedPolicy[PQNLearner]]):
    """Parallelised Q-learning, for Discrete actions. Its keywords are those of `PQNSettings`."""

    @configured_by(PQNSettings)
    def __init__(self, spaces: Spaces, settings: PQNSettings) -> None:
        self.require_actions(Discrete)
        policy = LearnedPolicy(self.build_learner(PQNLearner), settings.explorer())
        super().__init__(policy, Rollout(settings.n_steps))
