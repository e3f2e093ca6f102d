"""The replay buffer's columns of images and of sets, which store each distinct one only once."""

from __future__ import annotations

import functools
import math
from typing import Any

import numpy as np

from rlcore._base import trees
from rlcore._persist.names import stored
from rlcore._persist.state import Saved, Stateful
from rlcore.data.signature import as_rows, entry_tree, stored_dtype
from rlcore.envs.spaces import AnySpace


@stored(extra=["data", "uses", "free"])
class Frames(Stateful):
    """Frames by content, each kept for as long as some row refers to it.

    Going by content finds every repeat (in a stack, between an observation and the next) without
    knowing which wrapper stacked them or which lane they came from.
    """

    def __init__(self) -> None:
        self.data: list[bytes] = []
        self.uses: list[int] = []
        self.free: list[int] = []
        self._ids: dict[bytes, int] = {}

    def __len__(self) -> int:
        return len(self._ids)

    def acquire(self, frame: bytes) -> int:
        """The id of `frame`, which now has one more user."""
        if (index := self._ids.get(frame)) is None:
            if not self.free:
                self.free.append(len(self.data))
                self.data.append(b"")
                self.uses.append(0)
            index = self._ids[frame] = self.free.pop()
            self.data[index] = frame
        self.uses[index] += 1
        return index

    def release(self, index: int) -> None:
        """Drop one use of a frame."""
        self.uses[index] -= 1
        if not self.uses[index]:
            del self._ids[self.data[index]]
            self.data[index] = b""
            self.free.append(index)

    def _state_to_save(self) -> dict[str, Any]:
        return {"data": self.data, "uses": self.uses, "free": self.free}

    def _load_state(self, saved: Saved) -> None:
        self.data, self.uses, self.free = (saved.take(key) for key in ("data", "uses", "free"))
        self._ids = {frame: index for index, frame in enumerate(self.data) if frame}


class FrameColumn:
    """Indexed like an array of images, but holds ids into `Frames`."""

    def __init__(
        self, frames: Frames, rows: int, shape: tuple[int, ...], dtype: np.dtype[Any], depth: int
    ) -> None:
        self.frames, self.shape, self.dtype = frames, (rows, *shape), dtype
        self.ids = np.full((rows, depth), -1, np.int32)

    def __getitem__(self, rows: slice | np.ndarray) -> np.ndarray:
        data = self.frames.data
        joined = bytearray().join([data[index] for index in self.ids[rows].ravel().tolist()])
        return np.frombuffer(joined, self.dtype).reshape(-1, *self.shape[1:])

    def __setitem__(self, rows: slice, images: np.ndarray) -> None:
        old = self.ids[rows].ravel().tolist()
        new = [self.frames.acquire(frame) for frame in self._frames_of(images, len(old))]
        self.ids[rows] = np.reshape(new, (-1, self.ids.shape[1]))
        for index in old:
            if index >= 0:
                self.frames.release(index)

    def _frames_of(self, images: np.ndarray, n: int) -> list[bytes]:
        return [part.tobytes() for part in np.asarray(images, self.dtype).reshape(n, -1)]


class SetColumn(FrameColumn):
    """Indexed like a batch of sets or graphs. Each is one frame, which is as long as it needs.

    A frame holds the length of each of the entry's arrays, and then the arrays.
    """

    def __init__(self, frames: Frames, rows: int, space: AnySpace) -> None:
        super().__init__(frames, rows, (), np.dtype(object), 1)
        self.tree = entry_tree(space)
        self.parts = [(stored_dtype(part), part.shape) for part in trees.leaves(self.tree)]

    def __getitem__(self, rows: slice | np.ndarray) -> np.ndarray:
        frames = map(self.frames.data.__getitem__, self.ids[rows].ravel().tolist())
        return np.fromiter(map(self._entry, frames), object)

    def _entry(self, frame: bytes) -> Any:
        lengths, arrays = np.frombuffer(frame, np.int64, len(self.parts)), []
        start = lengths.nbytes
        for length, (dtype, shape) in zip(lengths.tolist(), self.parts, strict=True):
            flat = np.frombuffer(frame, dtype, length * math.prod(shape), start)
            arrays.append(flat.reshape(length, *shape).copy())
            start += flat.nbytes
        return trees.tree_map(lambda _: arrays.pop(0), self.tree)

    def fitted(self, entries: Any) -> np.ndarray:
        """The entries in this column's dtypes. One of other shapes is refused."""
        cast = functools.partial(as_rows, rows=True)
        return np.fromiter((trees.tree_map(cast, self.tree, entry) for entry in entries), object)

    def _frames_of(self, entries: np.ndarray, n: int) -> list[bytes]:
        return [_set_as_bytes(list(trees.leaves(entry))) for entry in entries]


def _set_as_bytes(arrays: list[np.ndarray]) -> bytes:
    lengths = np.array([len(array) for array in arrays], np.int64)
    return b"".join(array.tobytes() for array in [lengths, *arrays])
