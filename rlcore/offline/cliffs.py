"""Finding where, beyond a log's range, `done` fires or the reward suddenly gets far worse."""

import contextlib

import numpy as np

from rlcore.data.dataset import Dataset, RowFunction, framing_of
from rlcore.offline.statistics import spread_evenly

_PROBES = np.append(0, 2.0 ** np.arange(-4, 4))  # In widths of the column's logged range.
_MOST_ROWS, _EDGE_ROWS = 50_000, 10
_STEEP = 8.0  # Twice as far out, a quadratic cost is only 4 times as high.


def cliffs(data: Dataset, reward: RowFunction | None, done: RowFunction | None) -> np.ndarray:
    """For each reading, a value past the cliff below it and one past the cliff above it.

    The result has the shape (2, readings), with NaN where there is no cliff. The functions are
    tried on the log's most extreme transitions, with one column moved further and further out.
    """
    if (framing := framing_of(data)) is None:
        return np.zeros((2, 0))
    found = np.full((2, framing.width), np.nan)
    rows = spread_evenly(np.flatnonzero(~data.terminated), _MOST_ROWS)
    if not len(rows) or not (reward or done):
        return found
    readings = data.next_observations[rows, : framing.width]
    labels = [entry for start, size in framing.texts for entry in range(start, start + size)]
    for column in set(range(framing.width)) - {*framing.exogenous, *labels}:
        for side, sign in enumerate((-1, 1)):
            values = readings[:, column]
            edge = rows[np.argsort(-sign * values)[:_EDGE_ROWS]]
            probes = data.next_observations[edge[0], column] + sign * np.ptp(values) * _PROBES
            tried = np.tile(edge, len(probes))
            now, after = data.observations[tried], data.next_observations[tried]
            now[:, column] = after[:, column] = probes.repeat(len(edge))
            actions = data.actions[tried]
            step = actions, framing.named(now), actions, framing.named(after)
            ends, paid = (_by_probe(function, step) for function in (done, reward))
            losses = paid[0] - paid
            is_steep = losses[1:] > _STEEP * np.maximum(losses[:-1], data.rewards[rows].std())
            if (is_past := is_steep | (ends[1:] > ends[0] + 0.5)).any():
                found[side, column] = probes[1 + is_past.argmax()]
    return found


def _by_probe(function: RowFunction | None, step: tuple[np.ndarray, ...]) -> np.ndarray:
    """The function's mean result at each probe."""
    # The user's function may be undefined this far from the log, which is no cliff.
    with contextlib.suppress(IndexError, KeyError, ValueError), np.errstate(all="ignore"):
        if function is not None:
            results = np.asarray(function(*(part.copy() for part in step)), float)
            return np.asarray(results.reshape(len(_PROBES), -1).mean(1))
    return np.zeros(len(_PROBES))
