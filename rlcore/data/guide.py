"""The linear controller that best explains a log, and how far its actions stray from that."""

from __future__ import annotations

import dataclasses

import numpy as np
from gymnasium.spaces import Box

from rlcore.data.framing import Framing

_MOST_ROWS, _WIDEST = 50_000, 1_024
_LEAST_LEEWAY = 0.05  # As a share of max_change.


def least_squares(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """The weights from `x` to `y`, with the intercept as the last row."""
    shift, offset, deviation = x.mean(0, dtype=float), y.mean(0, dtype=float), x.std(0, dtype=float)
    gain = (x.max(0) > x.min(0)) / np.where(deviation > 0, deviation, 1)
    z = (x - shift) * gain
    weights = np.linalg.solve(z.T @ z + 1e-8 * len(z) * np.eye(z.shape[1]), z.T @ (y - offset))
    weights *= gain[:, None]
    return np.vstack([weights, offset - shift @ weights])


def is_inside(space: Box, actions: np.ndarray) -> np.ndarray:
    """Which rows have no actuator at an end of its range, where the controller is overruled."""
    inside = ((actions > space.low) & (actions < space.high)) | (space.low == space.high)
    return np.asarray(inside.reshape(len(actions), -1).all(1))


def guided(
    framing: Framing, space: Box, states: np.ndarray, actions: np.ndarray, ends: np.ndarray
) -> Framing:
    """`framing` with a guide, if the log keeps closer to one than `max_change` would hold it.

    Such a log says nothing about actions further away, so policies must stay equally close.
    """
    rows = np.arange(len(states))
    first = np.maximum.accumulate(np.where(np.append(True, ends[:-1]), rows, 0))
    rows = np.flatnonzero(rows - first >= framing.action_lags)  # None has padded history.
    rows = rows[:: -(-len(rows) // _MOST_ROWS) or 1]
    states, actions, limit = states[rows], actions[rows], framing.reach(space)
    if framing.size > _WIDEST or len(rows) < 10 * framing.size:
        return framing
    flat = actions.reshape(len(rows), -1)
    at_limit = np.isclose(abs(flat - states[:, framing.last_action]), limit, 0.01).any(1)
    if (free := is_inside(space, actions) & ~at_limit).sum() < 10 * framing.size:
        return framing
    weights = least_squares(states[free], flat[free])
    aims = (states @ weights[:-1] + weights[-1]).clip(space.low.ravel(), space.high.ravel())
    misses = abs(framing.limited(states, flat) - framing.limited(states, aims))
    leeway = np.maximum(3 * np.sqrt(np.square(misses).mean(0)), np.quantile(misses, 0.999, axis=0))
    if (leeway >= limit).all():
        return framing
    return dataclasses.replace(
        framing,
        guide=tuple(map(tuple, weights.tolist())),
        leeway=tuple(leeway.clip(_LEAST_LEEWAY * limit, limit).tolist()),
    )
