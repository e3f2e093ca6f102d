"""MOPO (Yu et al. 2020): SAC in a learned model whose uncertainty is taken off the reward."""

import dataclasses
import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rlcore._base import trees
from rlcore._persist.names import stored
from rlcore.algorithms import SACSettings, configured_by
from rlcore.algorithms.sac import SACLearner
from rlcore.data.schedules import Rate
from rlcore.offline.algorithms.model_based import (
    ModelBasedAgent,
    ModelBasedLearner,
    ModelBasedSettings,
)
from rlcore.offline.base import register_agent
from rlcore.offline.dynamics_models import Step
from rlcore.policies import Batch, Gaussian, Spaces


@dataclasses.dataclass(frozen=True, kw_only=True)
class MOPOSettings(ModelBasedSettings, SACSettings):
    """The settings of `MOPO`."""

    learning_rate: Rate = 1e-3
    hidden: tuple[int, ...] = (128, 128)
    penalty: float = 1.0
    """The reward that is taken off for each unit of the model's uncertainty."""
    rollout_length: int = 5
    """How many steps the model is followed from a logged state."""
    real_share: float = 0.05
    """The share of each batch that is logged, not imagined."""
    dynamics_steps: int = 5_000
    """How many of the first updates also train the dynamics, unless `use` handed them over."""

    limits = {"real_share": (0, 1)}


def uncertainty(step: Step) -> Tensor:
    """For each row, the length of the ensemble's deviation: its widest member's, and their gaps."""
    return (step.spread.square().sum(2).amax(0) + step.centre.var(0).sum(1)).sqrt()


@stored("rollouts", "steps_left")
class MOPOLearner(ModelBasedLearner, SACLearner):
    """SAC on batches that are mostly imagined.

    A batch's worth of rollouts is always under way, and each update advances them by one step, so
    imagined transitions are always fresh and need no buffer.
    """

    settings: MOPOSettings

    def __init__(self, spaces: Spaces, settings: MOPOSettings) -> None:
        super().__init__(spaces, settings)
        self.add_parts(
            dynamics={"hidden": settings.dynamics_hidden, "members": settings.dynamics_members}
        )
        self.rollouts = np.zeros((0, *(spaces.state.shape or ())), np.float32)
        self.steps_left = np.zeros(0, int)

    def learn(self, batch: Batch) -> Any:
        dynamics = self.parts["dynamics"]
        if not self.handed and dynamics.updates < self.settings.dynamics_steps:
            dynamics.learn(batch)
        logged = math.ceil(self.settings.real_share * len(batch))
        if logged < len(batch):
            imagined = self.imagine(batch.observations[logged:].astype(np.float32))
            if batch.discounts is not None:
                imagined.discounts = self.settings.gamma * ~imagined.terminated
            batch = Batch.join([dataclasses.replace(batch[:logged], indices=None), imagined])
        return super().learn(batch)

    def imagine(self, starts: np.ndarray) -> Batch:
        """Advance each rollout by a step of a random member; finished ones restart at `starts`."""
        dynamics, rows, length = self.parts["dynamics"], len(starts), self.settings.rollout_length
        if len(self.rollouts) != rows:  # Staggered, so that every batch holds every depth.
            self.rollouts, self.steps_left = starts, 1 + np.arange(rows) % length
        states = trees.where(self.steps_left == 0, starts, self.rollouts)
        encoded = Gaussian(squash=True).explore(self.outputs(states), None, self.rng, self.steps)
        if (framing := self.framing) is not None and framing.max_change:
            encoded = self.spaces.encode(framing.moved(self.spaces.action, states, encoded))
        flat = dynamics.states(states)
        step = dynamics.model.dynamics(
            flat, self.tensor(encoded), self.noise(rows, flat.shape[1] + 1)
        )
        member = self.tensor(self.rng.integers(len(step.states), size=rows))
        pick = member, torch.arange(rows, device=self.device)
        cost = self.settings.penalty * self.reward_scale * uncertainty(step)
        rewards = (step.rewards[pick] - cost).cpu().numpy()
        ended = self.rng.random(rows) < step.endings[pick].cpu().numpy()
        self.rollouts = step.states[pick].cpu().numpy().reshape(starts.shape)
        self.steps_left = np.where(ended, 0, (self.steps_left - 1) % length)
        actions = self.spaces.decode(encoded)
        return Batch(states, actions, rewards, self.rollouts, ended, np.zeros(rows, bool))


@register_agent("mopo")
class MOPO(ModelBasedAgent[MOPOLearner]):
    """Model-based offline policy optimisation, for Box states and bounded Box actions.

    `use(dynamics=env)` hands it a trained `LeaEnv`; otherwise it learns one as it goes. Its
    keywords are those of `MOPOSettings`.
    """

    needs = ("d",)

    @configured_by(MOPOSettings)
    def __init__(self, spaces: Spaces, settings: MOPOSettings) -> None:
        self.require_spaces(spaces)
        super().__init__(self.build_learner(MOPOLearner), Gaussian(squash=True))
