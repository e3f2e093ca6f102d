"""A replay buffer's observations on a GPU, where batches are then gathered."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch

from rlcore._base import trees
from rlcore.data.buffer import ReplayBuffer, origin_of, with_columns
from rlcore.data.protocols import Sampler, Storage
from rlcore.data.samplers import PrioritizedSampler, UniformSampler

_NAMES = "observations", "next_observations"
_LEAST_BATCH = 2**16
"""A batch of fewer bytes is copied to the GPU faster than it could be gathered there."""
_AT_ONCE = 1024


def room_on(device: torch.device) -> int:
    """The bytes that a mirror may take. Networks and other programs need the rest."""
    return torch.cuda.mem_get_info(device)[0] // 4


class Mirror:
    """Copies each new row's observations to the device once, and not each time that it is drawn.

    The buffer stays whole in main memory, for checkpoints and for users' code, which reads arrays.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._origin: object = None
        self._columns: dict[str, Any] = {}
        self._added = 0

    def __reduce__(self) -> tuple[type[Mirror], tuple[torch.device]]:
        return Mirror, (self._device,)

    def __call__(self, buffer: Storage, sampler: Sampler) -> Storage:
        """What `sampler` should draw from: `buffer`, or a view of it that gives tensors."""
        is_ours = type(sampler) is UniformSampler or type(sampler) is PrioritizedSampler
        if type(buffer) is not ReplayBuffer or not is_ours or buffer.spaces.has_sets:
            return buffer
        if origin_of(buffer) is not self._origin:
            self._origin, self._columns, self._added = origin_of(buffer), {}, 0
            self._allocate(buffer, sampler.batch_size)  # type: ignore[attr-defined]
        if not self._columns:
            return buffer
        new = np.arange(max(self._added, buffer.added - buffer.capacity), buffer.added)
        for start in range(0, len(new), _AT_ONCE):
            self._copy(buffer, new[start : start + _AT_ONCE] % buffer.capacity)
        self._added = buffer.added
        return with_columns(buffer, self._columns)

    def _allocate(self, buffer: ReplayBuffer, batch_size: int) -> None:
        row = {name: buffer.column(name, np.zeros(1, int)) for name in _NAMES}
        size = sum(leaf.nbytes for leaf in trees.leaves(row))
        # Torch can't index unsigned integers wider than a byte.
        if any(leaf.dtype.kind == "u" and leaf.itemsize > 1 for leaf in trees.leaves(row)):
            return
        if size * batch_size >= _LEAST_BATCH and size * buffer.capacity <= room_on(self._device):
            self._columns = trees.tree_map(
                lambda leaf: self._tensor(leaf).new_empty(buffer.capacity, *leaf.shape[1:]), row
            )

    def _copy(self, buffer: ReplayBuffer, rows: np.ndarray) -> None:
        index, new = self._tensor(rows), {name: buffer.column(name, rows) for name in _NAMES}
        trees.tree_map(
            lambda mine, leaf: mine.index_copy_(0, index, self._tensor(leaf)), self._columns, new
        )

    def _tensor(self, array: np.ndarray) -> torch.Tensor:
        return torch.from_numpy(array).to(self._device)
