"""The logged stretches that the page shows, and a policy's rollouts from the same starts."""

from __future__ import annotations

import numpy as np

from rlcore.data.dataset import Dataset
from rlcore.offline.evidence.rollouts import Rollouts
from rlcore.offline.evidence.starts import Starts
from rlcore.offline.verdicts.findings import Examples

_QUANTILES, _MOST_DRAWN = (0.1, 0.5, 0.9), 5


def _columns(data: Dataset, states: np.ndarray, actions: np.ndarray) -> np.ndarray:
    readings = states.reshape(len(states), -1)[:, : data.framing.width if data.framing else None]
    numbers = data.spaces.encode(actions) if actions.dtype == object else actions
    return np.hstack([readings, numbers.reshape(len(actions), -1)], dtype=float)


def chosen(starts: Starts, rollouts: Rollouts) -> list[int]:
    """A bad, a middling and a good stretch of the log, among those whose rollouts are kept."""
    kept = np.unique(rollouts.origins[rollouts.kept])
    order = kept[np.argsort(starts.returns[kept], kind="stable")]
    return list(dict.fromkeys(int(order[round(q * (len(order) - 1))]) for q in _QUANTILES))


def examples_of(data: Dataset, starts: Starts, places: list[int]) -> Examples:
    """The stretches that begin at these of the starts."""
    stride = -(-len(data) // 100_000)
    logged = _columns(data, data.observations[::stride], data.actions[::stride])
    actions = data.actions[:1].size
    readings = logged.shape[1] - actions
    names = [*(data.state_names or (f"state {i}" for i in range(readings)))][:readings]
    names += data.action_names or [f"action {i}" for i in range(actions)]
    spans = [slice(starts.rows[i], starts.rows[i] + starts.lengths[i]) for i in places]
    traces = [_columns(data, data.observations[span], data.actions[span]) for span in spans]
    outside = data.framing.exogenous if data.framing else ()
    partners = {i: _partner(logged[:, :readings], i, outside) for i in outside}
    ranges = np.array([logged.min(0), logged.max(0)])
    return Examples(names, readings, [int(s.start) for s in spans], traces, ranges, partners)


def _partner(logged: np.ndarray, column: int, outside: tuple[int, ...]) -> int | None:
    """The reading that keeps near to an exogenous column, as one does to its set point."""
    gaps = abs(logged - logged[:, [column]]).mean(0) / (np.ptp(logged, axis=0) + 1e-12)
    gaps[list(outside)] = np.inf
    return int(gaps.argmin()) if gaps.min() < 0.4 else None


def traces_of(
    data: Dataset, starts: Starts, places: list[int], played: Rollouts
) -> list[np.ndarray]:
    """For each example, some of the rollouts from its start."""
    traces = []
    for place in places:
        own = np.flatnonzero(played.origins[played.kept] == place)
        own, steps = own[:: -(-len(own) // _MOST_DRAWN)], starts.limits[place]
        actions = played.actions[:steps]
        each = [_columns(data, played.states[: len(actions), i], actions[:, i]) for i in own]
        alive = played.alive[:steps, played.kept[own]].T[:, :, None]
        traces.append(np.where(alive, each, np.nan))
    return traces
