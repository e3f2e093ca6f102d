"""Keeping the actions that a critic is asked about within the legal Box of their state."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from torch import Tensor

from rlcore.data.batch import Batch
from rlcore.envs.base import has_lanes, is_masked
from rlcore.learning.learner import Learner
from rlcore.policies.legality import legal_bounds

MARGINS, NEXT_MARGINS = "margins", "next_margins"
"""Keys of `batch.notes`: how far the legal Box lies above -1 and below 1, as (rows, 2, n)."""


class LegalBoxLearner(Learner):
    """Notes the legal Box before and after each step, since no other action can be taken."""

    def note(self, env: Any, earlier: Any) -> Any:
        if not is_masked(env):
            return None
        margins = np.zeros((env.n if has_lanes(env) else 1, 2, self.spaces.n_actions), np.float32)
        is_over = not has_lanes(env) and env.is_terminated()
        if not is_over and (bounds := legal_bounds(env)) is not None:
            margins[:, 0] = 1 + self.spaces.encode(bounds.low)
            margins[:, 1] = 1 - self.spaces.encode(bounds.high)
        return {MARGINS: margins} if earlier is None else earlier | {NEXT_MARGINS: margins}


def nearest_legal(actions: Tensor, batch: Batch, key: str = MARGINS) -> Tensor:
    """The actions that the env would be sent. Gradients pass as if none had been moved."""
    if batch.notes is None or key not in batch.notes:
        return actions
    above, below = batch.notes[key].unbind(1)
    return actions + (torch.clamp(actions, above - 1, 1 - below) - actions).detach()
