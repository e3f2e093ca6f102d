"""Keeping continuous actions within an env's legal Box."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from gymnasium.spaces import Box

from rlcore.envs import masks
from rlcore.envs.base import AbstractEnv, has_lanes, is_masked
from rlcore.envs.spaces import AnySpace


class Bounds(NamedTuple):
    """The lowest and highest legal action, with a row for each lane."""

    low: np.ndarray
    high: np.ndarray
    is_narrower: np.ndarray
    """For each row, whether its bounds are narrower than the action space's."""

    def clip(self, actions: np.ndarray) -> np.ndarray:
        """The nearest legal actions."""
        return np.asarray(np.clip(actions, self.low, self.high), actions.dtype)

    def spread(self, actions: np.ndarray, uniform: np.ndarray) -> np.ndarray:
        """Where the bounds are narrower, map the draws from [-1, 1] onto them. Keep the rest."""
        low, high = self.low.astype(float), self.high.astype(float)
        is_finite = self.is_narrower & (low > -1e30) & (high < 1e30)
        low, high = np.where(is_finite, low, 0), np.where(is_finite, high, 0)
        drawn = low + (uniform.reshape(actions.shape) + 1) / 2 * (high - low)
        return np.where(is_finite, drawn, actions).astype(actions.dtype)


def bounds_of(space: AnySpace, legal: list[object]) -> Bounds | None:
    """The bounds of each of these legal sets, or None if none is a Box narrower than `space`."""
    if not isinstance(space, Box):
        return None
    boxes = [box if isinstance(box, Box) else space for box in legal]
    for box in boxes:
        masks.check_subset(space, box)
    low, high = np.array([box.low for box in boxes]), np.array([box.high for box in boxes])
    is_narrower = ((low > space.low) | (high < space.high)).reshape(len(boxes), -1).any(axis=1)
    if not is_narrower.any():
        return None
    inner = low.astype(space.dtype), high.astype(space.dtype)
    if space.low.dtype.kind == "f":  # A wider float's bound may have been rounded outwards.
        ends = np.full_like(inner[0], np.inf), np.full_like(inner[0], -np.inf)
        raised = np.where(inner[0] < low, np.nextafter(inner[0], ends[0]), inner[0])
        inner = raised, np.where(inner[1] > high, np.nextafter(inner[1], ends[1]), inner[1])
    return Bounds(*inner, is_narrower.reshape(-1, *[1] * len(space.shape)))


def legal_bounds(env: AbstractEnv) -> Bounds | None:
    """The bounds of what an env with continuous actions allows now, if they are narrower."""
    if not is_masked(env):
        return None
    legal = env.legal_action_space()
    return bounds_of(env.action_space(), legal if has_lanes(env) else [legal])
