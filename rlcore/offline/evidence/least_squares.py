"""The last step of fitted Q evaluation: its fixed point, solved for on the networks' features.

Gradient steps leave a small bias in each backup, which the horizon multiplies. Least-squares
temporal differences (Lagoudakis and Parr 2003) have none, and need no new fit for a new policy.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from rlcore._base import trees
from rlcore.data.dataset import Dataset
from rlcore.offline.statistics import spread_evenly
from rlcore.offline.values import ValueLearner
from rlcore.policies.fitting import shaped

_PARTS, _T_975 = 10, 2.262
_MOST_ROWS, _CHUNK = 200_000, 4_096
_RIDGE, _DAMPING = 1e-3, 0.1


class Solution(NamedTuple):
    """A policy's Q function. Each of `corrections` after the first leaves some evidence out."""

    learner: ValueLearner
    corrections: np.ndarray

    def values(self, states: object, actions: np.ndarray) -> np.ndarray:
        """In raw units, (corrections, rows)."""
        found = []
        for start in range(0, len(actions), _CHUNK):
            rows = slice(start, start + _CHUNK)
            base, features, _ = self.learner.features(trees.take(states, rows), actions[rows])
            found.append(base + self.corrections @ features.T)
        low, high = self.learner.bounds
        return np.asarray(np.hstack(found).clip(low, high) * self.learner.reward_scale)


def radius(values: np.ndarray) -> float:
    """Half of the 95% jackknife interval round the first of `values`, from the others."""
    if len(values) < 3:
        return 0.0
    return float(_T_975 * np.sqrt((len(values) - 2) * values[1:].var()))


class LeastSquares:
    """Solves for the values of any policy, on the features that `learner` has fitted."""

    def __init__(self, learner: ValueLearner, data: Dataset) -> None:
        self.learner, self.data = learner, data
        self.weights = np.ones(len(data)) if learner.row_weights is None else learner.row_weights
        self.rows = spread_evenly(np.flatnonzero(self.weights), _MOST_ROWS)
        self._parts = np.array_split(np.arange(len(self.rows)), min(_PARTS, len(self.rows)))
        self._grams: list[np.ndarray] = []

    def solve(self, next_actions: np.ndarray) -> Solution:
        """The Q function of the policy that takes these actions after each of `rows`."""
        learner, data, gamma = self.learner, self.data, self.learner.settings.gamma
        crosses, errors, grams = list[np.ndarray](), list[np.ndarray](), list[np.ndarray]()
        for part in self._parts:
            sums: list[np.ndarray | float] = [0.0, 0.0, 0.0]
            for chunk in np.array_split(part, -(-len(part) // _CHUNK)):
                rows = self.rows[chunk]
                now = trees.take(data.observations, rows), data.actions[rows]
                after = trees.take(data.next_observations, rows), next_actions[chunk]
                (q, x, owners), (ahead, y, _) = learner.features(*now), learner.features(*after)
                rewards = shaped(learner.settings.reward_transform, data.rewards[rows])
                discounts = gamma * ~data.terminated[rows]
                weighted = x.T * self.weights[rows]
                sums[0] += weighted @ (x - discounts[:, None] * y)
                sums[1] += weighted @ (rewards / learner.reward_scale + discounts * ahead - q)
                sums[2] += 0.0 if self._grams else weighted @ x
            for kept, total in zip((crosses, errors, grams), sums, strict=True):
                kept.append(np.asarray(total))
        self._grams = self._grams or grams
        each = [np.array(sums) for sums in (self._grams, crosses, errors)]
        totals = [sums.sum(0) for sums in each]
        corrections = np.zeros((len(self._parts) + 1, len(owners)))
        corrections[0] = _correction(totals[0], totals[1], totals[2], gamma)
        for i in range(len(self._parts)):
            # Each leaves out a stretch of the log, and one network's features.
            used = np.flatnonzero(owners != i % learner.settings.members)
            is_spared = len(self.rows) >= 10 * _PARTS
            gram, cross, error = (t - s[i] * is_spared for t, s in zip(totals, each, strict=True))
            pair = np.ix_(used, used)
            corrections[i + 1, used] = _correction(gram[pair], cross[pair], error[used], gamma)
        return Solution(learner, corrections)


def _correction(gram: np.ndarray, cross: np.ndarray, error: np.ndarray, gamma: float) -> np.ndarray:
    """The change of weights that zeroes the projected TD error, damped where that is ill-posed."""
    gram = gram + (_RIDGE * np.trace(gram) / len(gram) + 1e-12) * np.eye(len(gram))
    projected = np.linalg.solve(gram, cross).T
    damping = (_DAMPING * max(1 - gamma, 1e-3)) ** 2 * gram
    return np.asarray(np.linalg.solve(projected @ cross + damping, projected @ error))
