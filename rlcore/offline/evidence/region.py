"""The region of readings and actions that a log covers, and how far rollouts leave it."""

from __future__ import annotations

import numpy as np
import torch

from rlcore.data.dataset import Dataset
from rlcore.offline.ensembles import action_vectors
from rlcore.offline.evidence.checks import action_name, state_name, unless
from rlcore.offline.evidence.rollouts import Rollouts
from rlcore.offline.statistics import spread_evenly

_MOST_ROWS, _QUERIES = 20_000, 500
_SLACK, _NEAR, _APART, _MOST_OUTSIDE = 0.05, 0.5, 20, 0.2


class Region:
    """A point is inside if each column is within its range, and a logged point lies near.

    Args:
        cloned: The clone's rollouts. As far as those leave the region, the model is to blame.
    """

    def __init__(self, data: Dataset, cloned: Rollouts, gamma: float) -> None:
        self.data, self.gamma = data, gamma
        self._width = data.framing.width if data.framing else data.observations[0].size
        rows = spread_evenly(np.arange(len(data)), _MOST_ROWS)
        now = self._points(data.observations[rows], data.actions[rows])
        both = np.vstack([now, self._points(data.next_observations[rows], data.actions[rows])])
        self._low, self._high = both.min(0), both.max(0)
        self._shift, self._deviation = now.mean(0), np.where(now.std(0) > 0, now.std(0), np.inf)
        self._logged = self._scaled(now)
        asked = spread_evenly(np.arange(len(rows)), _QUERIES)
        gaps = torch.cdist(self._logged[asked], self._logged).numpy()
        # A row's neighbours in time are always near, and say nothing of how dense the log is.
        gaps[abs(rows[asked, None] - rows) <= min(_APART, len(data) // 10)] = 1e9
        self._near = max(float(np.quantile(gaps.min(1), 0.95)), _NEAR)
        self._allowed = _MOST_OUTSIDE + min(self._outside(cloned)[0], _MOST_OUTSIDE)

    def _points(self, states: np.ndarray, actions: np.ndarray) -> np.ndarray:
        spaces, readings = self.data.spaces, states.reshape(len(states), -1)[:, : self._width]
        if spaces.sizes:
            actions = action_vectors(spaces, torch.from_numpy(spaces.encode(actions))).numpy()
        return np.hstack([readings, actions.reshape(len(actions), -1)], dtype=float)

    def _scaled(self, points: np.ndarray) -> torch.Tensor:
        return torch.from_numpy((points - self._shift) / self._deviation).float()

    def _outside(self, rollouts: Rollouts) -> tuple[float, str]:
        """The share of steps outside, weighted by the discount, and the column most to blame."""
        moments = rollouts.visits(self.gamma, _QUERIES)
        points = self._points(rollouts.states[moments], rollouts.actions[moments])
        slack = _SLACK * (self._high - self._low) + 1e-6 * abs(self._high)
        excess = np.maximum(self._low - points, points - self._high) - slack
        is_far = (torch.cdist(self._scaled(points), self._logged).amin(1) > self._near).numpy()
        share, each = float((is_far | (excess > 0).any(1)).mean()), (excess > 0).mean(0)
        i = int(each[: self._width if self.data.spaces.sizes else None].argmax())
        if each[i] <= share / 3:
            return share, ""
        action, reached = i - self._width, points[excess[:, i].argmax(), i]
        name = state_name(self.data, i) if action < 0 else action_name(self.data, action)
        logged = f"{self._low[i]:.4g} to {self._high[i]:.4g}"
        return share, f" ({name} reaches {reached:.4g}, and the log has {logged})"

    def faults_of(self, rollouts: Rollouts) -> list[str]:
        """The reason, if a policy's rollouts leave the region much more than the clone's do."""
        share, example = self._outside(rollouts)
        return unless(
            share <= self._allowed,
            f"The policy's rollouts leave the logged states or actions in {share:.0%} of their "
            f"steps{example}, and the log can't say what happens there.",
        )
