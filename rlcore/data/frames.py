"""Image columns for the replay buffer, which keep each distinct frame once."""

from __future__ import annotations

from typing import Any

import numpy as np

from rlcore._persist.names import stored
from rlcore._persist.state import Saved, Stateful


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
        parts = np.asarray(images, self.dtype).reshape(len(old), -1)
        new = [self.frames.acquire(part.tobytes()) for part in parts]
        self.ids[rows] = np.reshape(new, (-1, self.ids.shape[1]))
        for index in old:
            if index >= 0:
                self.frames.release(index)
