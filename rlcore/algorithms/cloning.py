"""`fit` for PPO: the actor imitates a dataset's actions, and the critic learns its returns."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch

from rlcore._base import trees
from rlcore.learning import gae
from rlcore.policies.fitting import DatasetFitting, shaped


class Cloning(DatasetFitting):
    """Draws rows with their discounted returns, for `PPOLearner.imitate`."""

    _made_with: object = None

    def _set_up_replay(self) -> None:
        """A rollout has no sampler."""

    def begin(self) -> None:
        learner = self.agent.policy.learner
        is_new = not learner.steps
        learner.calibrated |= is_new
        super().begin()
        self.agent.trajectory._clear()  # Its steps were taken by the policy from before the fit.
        ends = np.flatnonzero(self.dataset.terminated | self.dataset.truncated)
        self._ends = ends.repeat(np.diff(ends, prepend=-1))  # The last row of each row's episode.
        if is_new:
            # Raw returns would give the critic a gradient that, once clipped, leaves none for the
            # actor. Adding their negatives scales them by their size, and not by their spread.
            returns = self._returns()
            learner.model.returns.observe(np.concatenate([returns, -returns]))

    def update(self) -> None:
        learner, data = self.agent.policy.learner, self.dataset
        rows = self._draw(learner)
        batch, ends, returns = data.buffer[rows], self._ends[rows], self._returns()[rows]
        is_cut = ~data.terminated[ends]
        if is_cut.any():  # The critic stands in for the rest of an episode that was not logged.
            ends, ahead = ends[is_cut], (ends - rows + 1)[is_cut]
            values = learner.estimate_values(trees.take(data.next_observations, ends))
            returns[is_cut] += learner.settings.gamma**ahead * values
        batch.notes = {"returns": returns}
        if learner.settings.memory:
            goes_on = rows < self._ends[rows]
            batch.followers = np.where(goes_on, np.arange(1, len(rows) + 1), -1)
        learner.steps += 1
        learner.imitate(batch)

    def _draw(self, learner: Any) -> np.ndarray:
        """A batch's worth of rows. A memory needs whole episodes."""
        size = learner.settings.batch_size
        if not learner.settings.memory:
            return np.asarray(learner.rng.integers(len(self.dataset), size=size))
        lasts = np.unique(self._ends)
        firsts, rows = np.append(0, lasts[:-1] + 1), list[int]()
        while len(rows) < size:
            episode = learner.rng.integers(len(lasts))
            rows += range(firsts[episode], lasts[episode] + 1)
        return np.array(rows)

    def _returns(self) -> np.ndarray:
        """Each row's discounted sum of rewards, up to where its episode ends or is cut."""
        gamma, transform = now = self.agent.settings.gamma, self.agent.reward_transform
        if now != self._made_with:  # A hook may assign either.
            rewards = torch.tensor(shaped(transform, self.dataset.rewards))
            followers = torch.tensor(self.dataset.buffer.followers)
            self._sums = gae(rewards, torch.full_like(rewards, gamma), followers).numpy()
            self._made_with = now
        return self._sums
