"""The logged stretches that the page shows, and a policy's rollouts from the same starts."""

import numpy as np

from rlcore.data.dataset import Dataset
from rlcore.offline.evidence.rollouts import Rollouts, Starts

_QUANTILES, _MOST_DRAWN = (0.1, 0.5, 0.9), 5


class Examples:
    """A poor, a typical and a good stretch of the log, among those whose rollouts are kept.

    Attributes:
        names: The names of the columns: first the `readings`, and then the actions.
        rows: Where each stretch begins, and `traces` what it holds, as (steps, columns).
        ranges: Each column's lowest and highest value in the whole log.
        partners: For an exogenous column, the reading that it is drawn with, or None.
    """

    def __init__(self, data: Dataset, starts: Starts, cloned: Rollouts) -> None:
        kept = np.unique(cloned.origins[cloned.kept])
        order = kept[np.argsort(starts.returns[kept], kind="stable")]
        self._places = list(dict.fromkeys(order[round(q * (len(order) - 1))] for q in _QUANTILES))
        self.rows, self._limits = starts.rows[self._places], starts.limits
        spans = map(slice, self.rows, self.rows + starts.lengths[self._places])
        self.traces = [_columns(data, data.observations[s], data.actions[s]) for s in spans]
        stride = -(-len(data) // 100_000)
        logged = _columns(data, data.observations[::stride], data.actions[::stride])
        self.ranges = np.array([logged.min(0), logged.max(0)])
        actions = data.actions[:1].size
        self.readings = n = logged.shape[1] - actions
        self.names = [*(data.state_names or (f"state {i}" for i in range(n)))][:n]
        self.names += data.action_names or [f"action {i}" for i in range(actions)]
        outside = data.framing.exogenous if data.framing else ()
        self.partners = {i: _partner(logged[:, :n], i, outside) for i in outside}

    def traces_of(self, data: Dataset, played: Rollouts) -> list[np.ndarray]:
        """For each stretch, some of the rollouts from its start."""
        traces = []
        for place in self._places:
            own = np.flatnonzero(played.origins[played.kept] == place)
            own, steps = own[:: -(-len(own) // _MOST_DRAWN)], self._limits[place]
            actions = played.actions[:steps]
            each = [_columns(data, played.states[: len(actions), i], actions[:, i]) for i in own]
            alive = played.alive[:steps, played.kept[own]].T[:, :, None]
            traces.append(np.where(alive, each, np.nan))
        return traces


def _columns(data: Dataset, states: np.ndarray, actions: np.ndarray) -> np.ndarray:
    readings = states.reshape(len(states), -1)[:, : data.framing.width if data.framing else None]
    numbers = data.spaces.encode(actions) if actions.dtype == object else actions
    return np.hstack([readings, numbers.reshape(len(actions), -1)], dtype=float)


def _partner(logged: np.ndarray, column: int, outside: tuple[int, ...]) -> int | None:
    """The reading that keeps near to an exogenous column, as one does to its set point."""
    gaps = abs(logged - logged[:, [column]]).mean(0) / (np.ptp(logged, axis=0) + 1e-12)
    gaps[list(outside)] = np.inf
    return int(gaps.argmin()) if gaps.min() < 0.4 else None
