"""`Batch`: some transitions, as columns."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from rlcore._base import trees
from rlcore._persist.values import is_tensor
from rlcore.envs.vector.devices import on_host, to_tensor

BLANKS = {"masks": True, "next_masks": True, "notes": 0}
"""The fields that may first appear in mid-run, and the value for the rows that lack them."""


@dataclasses.dataclass
class Batch:
    """Transitions, one to a row.

    Stores hold NumPy arrays in the env's units. A learner's `update` gets tensors: observations
    ready for a network, discrete actions as indices from 0, and bounded ones scaled to [-1, 1].

    Attributes:
        masks: The legal actions in `observations`; None if the env has no masks.
        next_masks: The same for `next_observations`.
        discounts: What the next state's value is multiplied by: 0 after termination, else gamma
            (to the power n, for n-step returns). Always there in `update`.
        weights: Importance weights, from prioritised replay.
        indices: The rows' places in the replay buffer.
        next_actions: The actions that followed, from `OneStep(with_next_action=True)`.
        followers: In a rollout, the row that continues each row's episode, or -1.
        notes: What the learner's `note` returned. In an n-step return, those whose keys begin with
            "next_" are from its last step, and the others from its first.
    """

    # A column is an array in a store and a tensor in `update`; a union would suit neither's code.
    observations: Any
    actions: Any
    rewards: Any
    next_observations: Any
    terminated: Any
    truncated: Any
    masks: Any = None
    next_masks: Any = None
    discounts: Any = None
    weights: Any = None
    indices: Any = None
    next_actions: Any = None
    followers: Any = None
    notes: Any = None

    def __len__(self) -> int:
        return len(self.rewards)

    def __getitem__(self, rows: slice | ArrayLike) -> Batch:
        """Some rows, by a slice or an array of indices."""
        return self.map(lambda column: column[rows])

    def map(self, f: Callable[[Any], Any]) -> Batch:
        """A batch of `f` applied to every array."""
        columns = vars(self).items()
        return Batch(**{k: None if v is None else trees.tree_map(f, v) for k, v in columns})

    @staticmethod
    def join(batches: Sequence[Batch]) -> Batch:
        """The rows of all `batches`, in order."""
        joined = {}
        for name in vars(batches[0]):
            parts = [getattr(batch, name) for batch in batches]
            if (some := next((part for part in parts if part is not None), None)) is None:
                continue
            for index, batch in enumerate(batches):
                if parts[index] is None and name in BLANKS:
                    like = trees.take(on_host(some), [0] * len(batch))
                    blank = functools.partial(np.full_like, fill_value=BLANKS[name])
                    parts[index] = trees.tree_map(blank, like)
            joined[name] = trees.tree_map(_concatenate, *parts)
        return Batch(**joined)


def _concatenate(*parts: Any) -> Any:
    """Arrays end to end. If some are tensors, the result is a tensor on their device."""
    kinds = {type(part): part for part in parts}
    if (tensor := next(filter(is_tensor, kinds.values()), None)) is None:
        return np.concatenate(parts)
    import torch

    return torch.cat([to_tensor(part, tensor.device) for part in parts])
