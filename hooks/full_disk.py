"""Writing files so that a full disk neither ends the run nor damages what they already hold."""

from __future__ import annotations

import contextlib
import io
import os
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from rlcore._base.checks import UsageError

if TYPE_CHECKING:
    from _typeshed import ReadableBuffer, WriteableBuffer


_FULL_DISK = (
    "Could not write {where} ({error}). The run goes on, and what is missing will be written if "
    "you make room before it ends."
)


class Attempts:
    """Makes one hook's writes, and warns of the first that fails with an error of this kind."""

    def __init__(self, kind: type[Exception] = OSError, warning: str = _FULL_DISK) -> None:
        self._kind, self._warning = kind, warning
        self._has_tried = self._has_warned = False

    def succeeds(self, write: Callable[[], object], where: object) -> bool:
        """Call `write`, and tell whether it worked."""
        is_first, self._has_tried = not self._has_tried, True
        try:
            write()
        except self._kind as error:
            if isinstance(error, BrokenPipeError) and self._kind is OSError:
                raise  # Whoever read the output has left.
            if isinstance(error, UsageError) and is_first:
                raise  # No later try would do better, and nothing is lost yet.
            if not self._has_warned:
                self._has_warned = True
                warnings.warn(self._warning.format(where=where, error=error), stacklevel=2)
            return False
        return True


def append(path: Path, content: bytes | bytearray) -> None:
    """Add all of `content` to a file, or none of it."""
    size = path.stat().st_size if path.exists() else 0
    try:
        with path.open("ab") as file:
            file.write(content)
    except OSError:
        with contextlib.suppress(OSError):
            os.truncate(path, size)
        raise


class StagedFile(io.RawIOBase):
    """A file whose changes wait in memory for `commit`. HDF5 can't recover from a failed write."""

    def __init__(self, path: Path) -> None:
        self._path, self._position = path, 0
        self._old = path.open("rb") if path.exists() else io.BytesIO()
        self._old_size = self._size = self._old.seek(0, os.SEEK_END)
        self._patches: list[tuple[int, bytes | bytearray]] = []
        self._tail = bytearray()

    def seek(self, offset: int, whence: int = os.SEEK_SET, /) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position

    def truncate(self, size: int | None = None, /) -> int:
        self._size = self._position if size is None else size
        return self._size

    def write(self, content: ReadableBuffer, /) -> int:
        whole, start = bytes(content), self._position
        within = max(self._old_size - start, 0)
        if within:
            self._patches.append((start, whole[:within]))
        if beyond := whole[within:]:
            offset = start + within - self._old_size
            self._tail += bytes(max(offset - len(self._tail), 0))
            self._tail[offset : offset + len(beyond)] = beyond
        self._position += len(whole)
        self._size = max(self._size, self._position)
        return len(whole)

    def readinto(self, buffer: WriteableBuffer, /) -> int:
        view, start = memoryview(buffer).cast("B"), self._position
        self._old.seek(start)
        view[:] = self._old.read(len(view)).ljust(len(view), b"\0")
        for offset, patch in [*self._patches, (self._old_size, self._tail)]:
            low, high = max(offset, start), min(offset + len(patch), start + len(view))
            if low < high:
                view[low - start : high - start] = patch[low - offset : high - offset]
        self._position += (count := max(min(len(view), self._size - start), 0))
        return count

    def commit(self) -> None:
        """Write the changes. The file grows first, since only that can fail and still be undone."""
        append(self._path, self._tail.ljust(self._size - self._old_size, b"\0"))
        with self._path.open("rb+") as file:
            for offset, patch in self._patches:
                file.seek(offset)
                file.write(patch)
            file.truncate(self._size)

    def close(self) -> None:
        self._old.close()
        super().close()
