"""Sets as an ONNX file takes them: padded items, and a mask of those that are present."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from gymnasium.spaces import Box, Sequence
from torch import Tensor
from torch.nn import functional

from rlcore._base import trees
from rlcore.data.signature import as_rows, entry_tree, space_tree
from rlcore.envs.spaces import AnySpace, placeholder
from rlcore.learning.inputs import sets_of
from rlcore.learning.sets import Sets


def input_tree(state: AnySpace) -> Any:
    """The space of each input, nested as the state is. A `Sequence` stands for an axis of items."""

    def inputs(leaf: AnySpace) -> Any:
        if not isinstance(leaf, Sequence):
            return leaf
        items = trees.tree_map(Sequence, entry_tree(leaf))
        return {"items": items, "present": Sequence(Box(0, 1, (), np.bool_))}

    return trees.tree_map(inputs, space_tree(state))


def padded(space: AnySpace, rows: np.ndarray) -> Any:
    """One leaf of a batch of observations, nested as its inputs are."""
    if not isinstance(space, Sequence):
        return rows
    items, present = trees.tree_map(Tensor.numpy, tuple(sets_of(as_rows(space, rows, True))))
    return {"items": items, "present": present}


def padding_of(space: AnySpace) -> Any:
    """An item of a set, as floats, to stand in its padding. It is None for any other leaf."""
    if not isinstance(space, Sequence):
        return None
    return trees.tree_map(lambda part: torch.tensor(placeholder(part)).float(), entry_tree(space))


def from_inputs(space: AnySpace, padding: Any, given: Any) -> Any:
    """One leaf of an observation as `Inputs` takes it, from the file's inputs for it."""
    if not isinstance(space, Sequence):
        return given
    # With one more slot, no axis is empty, which several of ONNX's operators can't take.
    present = functional.pad(given["present"].float(), (0, 1)) > 0

    def slots(blank: Tensor, items: Tensor) -> Tensor:
        items = functional.pad(items.float(), (0, 0) * blank.ndim + (0, 1))
        return torch.where(_like(present, items), items, blank).flatten(0, 1)

    return _PaddedSets(trees.tree_map(slots, padding, given["items"]), present)


def _like(present: Tensor, items: Tensor) -> Tensor:
    return present[(..., *[None] * (items.ndim - 2))]


class _PaddedSets(Sets):
    """`Sets` whose `values` hold the padding too, so that no shape depends on a value."""

    def __init__(self, values: Any, present: Tensor) -> None:
        super().__init__(values, present.long().sum(1))
        self.present = present

    def with_values(self, values: Any) -> _PaddedSets:
        return _PaddedSets(values, self.present)

    def pad(self, per_item: Tensor) -> Tensor:
        items = per_item.reshape(*self.present.shape, *per_item.shape[1:])
        return torch.where(_like(self.present, items), items, 0.0)

    def spread(self, per_row: Tensor) -> Tensor:
        return per_row[:, None].expand(-1, self.present.shape[1], -1).flatten(0, 1)

    def pool(self, per_item: Tensor, mode: str) -> Tensor:
        items = self.pad(per_item)  # They come from a ReLU, so padding is never above them.
        return items.amax(1) if mode == "max" else items.sum(1) / self.counts[:, None].clamp(min=1)
