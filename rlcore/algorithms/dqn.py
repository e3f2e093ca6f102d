"""DQN (Mnih et al. 2015), with double, dueling, n-step and prioritised replay as options."""

from __future__ import annotations

import dataclasses
from typing import ClassVar

import torch
from gymnasium.spaces import Discrete
from torch import Tensor

from rlcore._persist.names import stored
from rlcore.algorithms.base import Algorithm, configured_by
from rlcore.algorithms.epsilon import EpsilonSettings
from rlcore.algorithms.replay import GoalSettings
from rlcore.data.schedules import Rate
from rlcore.learning import Dueling, Learner, Network, Target, fixed
from rlcore.learning.losses import best_value, huber_loss, td_target, value_of
from rlcore.policies import Batch, LearnedPolicy, PrioritizedSampler, Sampler, Spaces, Trajectory


@dataclasses.dataclass(frozen=True, kw_only=True)
class QSettings(EpsilonSettings, GoalSettings):
    """The settings of Q-learning from replay, with a target network."""

    learning_rate: Rate = 1e-3
    hidden: tuple[int, ...] = (128, 128)
    max_grad_norm: float | None = 10.0
    buffer_size: int = 100_000
    batch_size: int = 128
    learning_starts: int = 1_000
    train_freq: int = 4
    target_update_interval: int = 500
    """How many steps pass between two copies of the network to its target."""
    tau: float = 1.0
    """How far the target network moves towards the online one at each copy, from 0 to 1."""
    double: bool = True
    """Use double Q-learning: the online network picks the next action, and the target values it."""
    dueling: bool = fixed(False)
    """Use a dueling network, which learns a state's value and its actions' advantages
    separately."""
    prioritized: bool = fixed(False)
    """Replay transitions with large errors more often."""
    priority_alpha: float = 0.6
    """How strongly prioritised replay favours large errors. With 0, it samples uniformly."""
    priority_beta: Rate = 0.4
    """How fully importance weights correct the bias of prioritised replay, from 0 to 1."""

    limits = {"tau": (0, 1), "priority_beta": (0, 1)}
    _for_parts = {"priority_alpha", "priority_beta"}

    def trajectory(self, spaces: Spaces, sampler: Sampler | None = None) -> Trajectory:
        if sampler is None and self.prioritized:
            strengths = self.priority_alpha, self.priority_beta
            sampler = PrioritizedSampler(self.batch_size, self.n_steps, self.gamma, *strengths)
        return super().trajectory(spaces, sampler)


@dataclasses.dataclass(frozen=True, kw_only=True)
class DQNSettings(QSettings):
    """The settings of `DQN`."""

    learning_rate: Rate = 3e-3
    n_steps: int = 5
    batch_size: int = 64
    exploration_final_eps: float = 0.02
    select_from: str | None = fixed(None)
    """The key of a Sequence in the observation. Action i picks item i, and is scored from it."""


@stored("step")
class DQNLearner(Learner):
    """`model.actor` gives Q values, and `model.target` is its delayed copy."""

    settings: QSettings
    adam_eps: ClassVar[float] = 1e-8

    def __init__(self, spaces: Spaces, settings: QSettings) -> None:
        super().__init__(spaces, settings)
        self.model.actor = self.build_actor()
        self.model.target = Target(self.model.actor)
        self.step = self.gradient_step(self.model.actor, eps=self.adam_eps)

    def build_actor(self) -> Network:
        """The network from observations to Q values."""
        q = self.network(self.spaces.n_actions + self.settings.dueling)
        return Network(q, Dueling()) if self.settings.dueling else q

    def observe(self, batch: Batch) -> None:
        super().observe(batch)
        if self.steps % self.settings.target_update_interval < len(batch.rewards):
            self.model.target.follow(self.settings.tau)

    def update(self, batch: Batch) -> dict[str, Tensor]:
        return self.step(self.td_loss, batch, learning_rate=self.learning_rate)

    def td_loss(self, batch: Batch) -> tuple[Tensor, dict[str, Tensor]]:
        """The Huber loss between Q values and their bootstrapped targets."""
        q, target = self.model.actor, self.model.target
        with torch.no_grad():
            chooser = q(batch.next_observations) if self.settings.double else None
            next_values = best_value(target(batch.next_observations), batch.next_masks, chooser)
            targets = td_target(batch.rewards, batch.discounts, next_values)
        values = value_of(q(batch.observations), batch.actions)
        loss = huber_loss(values, targets, batch.weights)
        return loss, {"q": values, "errors": targets - values.detach()}


class DQN(Algorithm[LearnedPolicy[DQNLearner]]):
    """Deep Q-learning, for Discrete actions. Its keywords are those of `DQNSettings`."""

    @configured_by(DQNSettings)
    def __init__(self, spaces: Spaces, settings: DQNSettings) -> None:
        self.require_actions(Discrete)
        trajectory, learner = settings.trajectory(spaces), self.build_learner(DQNLearner)
        super().__init__(LearnedPolicy(learner, settings.explorer()), trajectory)
