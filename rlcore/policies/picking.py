"""`Picker`: applies an explorer to a network's outputs, part by part if the action has several."""

from __future__ import annotations

import dataclasses
import math
from typing import Any

import numpy as np
from gymnasium.spaces import MultiDiscrete

from rlcore._base.checks import UsageError, name_of
from rlcore.data.signature import Spaces
from rlcore.envs import masks
from rlcore.envs.base import has_lanes
from rlcore.policies.explorers import UCB, AbstractExplorer, FromDistribution, Mask, certainly


@dataclasses.dataclass(slots=True)
class Picker:
    """How the actions of one decision are picked. Call it with the outputs and the mask.

    Attributes:
        rng: The generator to explore with, or None to take the best actions.
        step: How many steps the agent has taken, which is what schedules go by.
        env: The env that the actions are for. It is None in `predict`.
    """

    explorer: AbstractExplorer
    spaces: Spaces
    rng: np.random.Generator | None = None
    step: int = 0
    env: Any = None

    def __call__(self, outputs: np.ndarray, mask: Mask) -> Any:
        """The encoded action for each row."""
        explorer, spaces = self.explorer, self.spaces
        # `argmax` stops at the first NaN, and is several times quicker than `isnan(...).any()`.
        if outputs.size and math.isnan(outputs.item(outputs.argmax())):
            self._refuse_nan(outputs, mask)
        if type(explorer) is UCB and len(spaces.sizes) != 1:
            raise UsageError(f"UCB needs Discrete or listed actions, not {spaces.action}.")
        if spaces.parts and not isinstance(explorer, FromDistribution):
            raise UsageError(
                f"{name_of(explorer)} can't pick the actions {spaces.action}. Keep the explorer "
                "that PPO built, or pass PPO a distribution=."
            )
        by_part = isinstance(spaces.action, MultiDiscrete)
        by_part = by_part and not isinstance(explorer, FromDistribution)
        picks = []
        for scores, legal in self._parts(outputs, mask) if by_part else [(outputs, mask)]:
            if self.rng is None:
                picks.append(explorer.greedy(scores, legal))
            else:
                picks.append(explorer.explore(scores, legal, self.rng, self.step))
        return np.stack(picks, axis=1) if by_part else picks[0]

    def chances(self, outputs: np.ndarray, mask: np.ndarray) -> np.ndarray:
        """The chance that a call has of picking each discrete action, laid out as the mask is."""
        if self.rng is None:
            picks = self(outputs, mask).reshape(len(outputs), -1).T
            return np.hstack(list(map(certainly, picks, masks.split(self.spaces.action, mask))))
        self._refuse_nan(outputs, mask)
        is_whole = isinstance(self.explorer, FromDistribution)
        parts = [(outputs, mask)] if is_whole else self._parts(outputs, mask)
        return np.hstack([self.explorer.probabilities(*part, self.step) for part in parts])

    def _parts(self, outputs: np.ndarray, mask: Mask) -> list[tuple[np.ndarray, Mask]]:
        scores = masks.split(self.spaces.action, outputs)
        legal = [None] * len(scores) if mask is None else masks.split(self.spaces.action, mask)
        return list(zip(scores, legal, strict=True))

    def _refuse_nan(self, outputs: np.ndarray, mask: Mask) -> None:
        """NaN does no harm in an illegal action's output, or in a lane that is not to act."""
        is_nan = np.isnan(outputs)
        if mask is not None and mask.shape == outputs.shape:
            is_nan &= mask
        if self.env is not None and has_lanes(self.env):
            is_nan = is_nan[self.env.active]
        if is_nan.any():
            raise nan_outputs_error()


def nan_outputs_error() -> UsageError:
    """The error for a network that gives NaN."""
    return UsageError(
        "The network gave NaN for a finite observation, so no action can be picked. Look in its "
        "forward pass for a division by zero, such as the mean of an empty set, or for the "
        "logarithm or root of a negative number."
    )
