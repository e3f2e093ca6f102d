"""`CSVLog` and `TensorBoard`: the loggers that write files."""

import contextlib
import csv
import functools
import io
import itertools
import os
import re
import struct
import time
import uuid
import warnings
from collections.abc import Iterable
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from rlcore._base import escaping, files
from rlcore._base.checks import UsageError
from rlcore._base.files import PathLike
from rlcore._persist.names import stored
from rlcore._persist.state import Saved
from rlcore.core.context import current_run, is_replaying
from rlcore.core.policy import AbstractPolicy
from rlcore.hooks.full_disk import append
from rlcore.hooks.loggers.base import Rows, learners_in
from rlcore.hooks.loggers.buffered import BufferedLogger
from rlcore.hooks.loggers.media import histogram, is_picture

_HEADER = b"step,time,name,value\n"
_EVENT_FILE = re.compile(r"events\.out\.tfevents\.\d+\.[0-9a-f]{8}")
_TAIL_BYTES = 65_536


@stored(extra=["size", "pending"])
class _FileLog(BufferedLogger):
    """Appends records to `_file`, and cuts it back to where it was when a state is loaded."""

    _unsaved: ClassVar[tuple[str, ...]] = ("_file", "_owns_file")

    def __init__(self, file: Path, every: int, info_keys: Iterable[str], speed: bool) -> None:
        super().__init__(every, info_keys, speed)
        self._file, self._pending = file, bytearray()
        self._owns_file = False  # While this is false, the file may hold another run's log.

    def _preamble(self) -> bytes:
        """Return what must be written before the next records, such as a header."""
        raise NotImplementedError

    def _last_row(self) -> tuple[int, float] | None:
        """The step and the seconds of the last row that is there already, if there is one."""
        raise NotImplementedError

    def _set_aside(self) -> None:
        """Keep an earlier run's log under another name."""
        raise NotImplementedError

    def _begin_run(self, agent: AbstractPolicy) -> None:
        if not self._owns_file:
            files.require_writable(self._file)
            run, last = current_run(), self._last_row()
            trained = max((getattr(one, "steps", 0) for *_, one in learners_in(agent)), default=0)
            if last is None or run.parent is not None:
                self._owns_file = last is None or last[0] <= run.outermost.step
            elif trained and run.learning:  # The log goes on with the agent's training.
                self._earlier_steps, self._earlier_seconds = max(trained, last[0]), last[1]
                self._owns_file = True
        super()._begin_run(agent)

    def _deliver(self) -> None:
        if not self._owns_file:
            self._set_aside()
            self._owns_file = True
        self._file.parent.mkdir(parents=True, exist_ok=True)
        append(self._file, self._preamble() + self._pending)
        self._pending.clear()

    def _size(self) -> int:
        return self._file.stat().st_size if self._file.exists() else 0

    def _state_to_save(self) -> dict[str, Any]:
        size = self._size() if self._owns_file or self._last_row() is None else None
        return super()._state_to_save() | {"size": size, "pending": bytes(self._pending)}

    def _load_state(self, saved: Saved) -> None:
        size, self._pending = saved.take("size"), bytearray(saved.take("pending"))
        super()._load_state(saved)
        self._owns_file = size is not None or is_replaying()
        if size is None or is_replaying():
            return
        if self._size() < size:
            warnings.warn(
                f"{self._file} has lost rows since it was checkpointed; the log will have a gap.",
                stacklevel=2,
            )
        elif self._size() > size:
            os.truncate(self._file, size)


class CSVLog(_FileLog):
    """Appends every logged number to a CSV file with the header `step,time,name,value`.

    It logs what any `AbstractLogger` does. `time` is in seconds of running. Rows reach the file
    within about a second.

    Args:
        path: The file. If it holds a log, a trained agent's steps go on in it. For any other run,
            the old log is renamed to `<name>.1.csv` or the next free number.
        every: See `AbstractLogger` for this, `info_keys` and `speed`.
    """

    _unsaved = ("path",)

    def __init__(
        self,
        path: PathLike,
        every: int = 1_000,
        *,
        info_keys: Iterable[str] = (),
        speed: bool = False,
    ) -> None:
        self.path = files.as_path("CSVLog's path", path)
        super().__init__(self.path, every, info_keys, speed)

    def _begin_run(self, agent: AbstractPolicy) -> None:
        if self.path.is_file() and self._size():
            with self.path.open("rb") as file:
                first = file.readline(100).removeprefix(b"\xef\xbb\xbf")
            if first.strip() != _HEADER.strip():
                raise UsageError(
                    f"{self.path} exists and is not a log with the header step,time,name,value. "
                    "Give CSVLog another path."
                )
        super()._begin_run(agent)

    def _tail(self, count: int) -> bytes:
        if not (size := self._size()):
            return b""
        with self.path.open("rb") as file:
            file.seek(max(size - count, 0))
            return file.read()

    def _preamble(self) -> bytes:
        return {b"": _HEADER, b"\n": b""}.get(self._tail(1), b"\n")  # A kill may leave half a row.

    def _last_row(self) -> tuple[int, float] | None:
        rows = re.findall(rb"\n(\d+),(\d+\.?\d*),", self._tail(_TAIL_BYTES))
        return (int(rows[-1][0]), float(rows[-1][1])) if rows else None

    def _set_aside(self) -> None:
        if self._last_row() is not None:
            old = self.path.resolve()
            names = (f"{old.stem}.{n}{old.suffix}" for n in itertools.count(1))
            old.rename(_unused(map(old.with_name, names)))

    def _encode(self, rows: Rows, step: int) -> bytes:
        start = f"{step},{self._seconds_run():.3f}"
        text = "".join([f"{start},{_cell(name)},{value}\n" for name, value in rows])
        return text.encode(errors="backslashreplace")

    def __repr__(self) -> str:
        return f"CSVLog({str(self.path)!r})"


@stored(extra=["file"])
class TensorBoard(_FileLog):
    """Writes what `CSVLog` does as TensorBoard scalars; also text, images, and arrays' histograms.

    Args:
        logdir: The folder for the event file. Where `CSVLog` would rename an old log, its event
            files move to the subfolder `earlier-1`, or the next free number.
        every: See `AbstractLogger` for this, `info_keys` and `speed`.
    """

    _unsaved = ("logdir",)

    def __init__(
        self,
        logdir: PathLike,
        every: int = 1_000,
        *,
        info_keys: Iterable[str] = (),
        speed: bool = False,
    ) -> None:
        self.logdir = files.as_path("TensorBoard's logdir", logdir)
        name = f"events.out.tfevents.{int(time.time())}.{uuid.uuid4().hex[:8]}"
        super().__init__(self.logdir / name, every, info_keys, speed)

    def write_media(self, name: str, value: str | np.ndarray, step: int) -> None:
        entry = {"tag": name.encode(errors="backslashreplace")} | _summary_of(value)
        self._pending += _event(step=step, summary={"value": [entry]})

    def _preamble(self) -> bytes:
        return b"" if self._size() else _event(file_version="brain.Event:2")

    def _event_files(self) -> list[Path]:
        return [path for path in self.logdir.glob("events.*") if _EVENT_FILE.fullmatch(path.name)]

    def _last_row(self) -> tuple[int, float] | None:
        from google.protobuf.message import DecodeError
        from tensorboardX.proto.event_pb2 import Event

        for path in sorted(self._event_files(), key=os.path.getmtime, reverse=True):
            content, start, last = path.read_bytes(), 0, b""
            while start + 12 <= len(content):
                end = start + 12 + struct.unpack_from("<Q", content, start)[0]
                if end <= len(content):  # A killed run may leave half an event.
                    last = content[start + 12 : end]
                start = end + 4
            with contextlib.suppress(DecodeError):
                if (event := Event.FromString(last)).HasField("summary"):
                    return event.step, 0.0
        return None

    def _set_aside(self) -> None:
        if self._last_row() is not None:
            folder = _unused(self.logdir / f"earlier-{n}" for n in itertools.count(1))
            folder.mkdir()
            for path in self._event_files():
                path.rename(folder / path.name)

    def _encode(self, rows: Rows, step: int) -> bytes:
        entries = [{"tag": n.encode(errors="backslashreplace"), "simple_value": v} for n, v in rows]
        return _event(step=step, summary={"value": entries})

    def _state_to_save(self) -> dict[str, Any]:
        return super()._state_to_save() | {"file": self._file.name}

    def _load_state(self, saved: Saved) -> None:
        file = self.logdir / Path(saved.take("file")).name
        if file != self._file and "tfevents" in file.name:
            self._file.unlink(missing_ok=True)  # What it holds is in the saved run's file too.
            self._file = file
        super()._load_state(saved)

    def __repr__(self) -> str:
        return f"TensorBoard({str(self.logdir)!r})"


def _unused(paths: Iterable[Path]) -> Path:
    return next(path for path in paths if not os.path.lexists(path))


@functools.lru_cache(maxsize=4_096)
def _cell(name: str) -> str:
    """A name as a cell of a CSV file."""
    row = io.StringIO()
    csv.writer(row).writerow([escaping.escaped_cell(name), ""])
    return row.getvalue().removesuffix(",\r\n")


def _summary_of(value: str | np.ndarray) -> dict[str, Any]:
    if isinstance(value, str):
        tensor = {"dtype": "DT_STRING", "string_val": [value.encode(errors="backslashreplace")]}
        return {"tensor": tensor, "metadata": {"plugin_data": {"plugin_name": "text"}}}
    if is_picture(value):
        from tensorboardX.summary import make_image

        return {"image": make_image(value)}
    counts, edges = histogram(value)
    numbers = value[np.isfinite(value)].astype(float)
    sums = {"num": len(numbers), "sum": numbers.sum(), "sum_squares": numbers @ numbers}
    bins = {"min": edges[0], "max": edges[-1], "bucket_limit": edges[1:], "bucket": counts.tolist()}
    return {"histo": sums | bins}


def _event(**fields: object) -> bytes:
    """Encode one event record. tensorboardX's own writer could not be rewound on a resume."""
    from tensorboardX.proto.event_pb2 import Event
    from tensorboardX.record_writer import masked_crc32c

    event: bytes = Event(wall_time=time.time(), **fields).SerializeToString()
    parts = struct.pack("<Q", len(event)), event
    return b"".join(part + struct.pack("<I", masked_crc32c(part)) for part in parts)
