"""Hooks that write logged numbers to a file."""

from __future__ import annotations

import contextlib
import csv
import io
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
from rlcore.envs.base import AbstractEnv
from rlcore.hooks.full_disk import Attempts, append
from rlcore.hooks.loggers.base import AbstractLogger, learners_in
from rlcore.hooks.loggers.media import as_png, histogram, is_picture

_FLUSH_SECONDS = 1.0
_HEADER = b"step,time,name,value\n"
_EVENT_FILE = re.compile(r"events\.out\.tfevents\.\d+\.[0-9a-f]{8}")
_TAIL_BYTES = 65_536
_Row = tuple[int, float, str]  # The step, the seconds and the name.


@stored(extra=["size", "pending"])
class _FileLog(AbstractLogger):
    """Appends records to `_file`, and cuts it back to where it was when a state is loaded."""

    _unsaved: ClassVar[tuple[str, ...]] = ("_file", "_flushed", "_pending", "_attempts", "_found")

    def __init__(self, file: Path, every: int, info_keys: Iterable[str], speed: bool) -> None:
        super().__init__(every, info_keys=info_keys, speed=speed)
        self._file = file
        self._flushed = time.monotonic()
        self._pending = bytearray()
        self._attempts = Attempts()
        self._found: dict[str, int] = {}  # By name, the last step that an earlier run logged.

    def _preamble(self) -> bytes:
        """What must be written before the next records."""
        raise NotImplementedError

    def _last_rows(self) -> list[_Row]:
        """Read the last rows that the file already holds."""
        raise NotImplementedError

    def _encode(self, name: str, value: float, step: int) -> bytes:
        raise NotImplementedError

    def pre_experiment(self, agent: AbstractPolicy, env: AbstractEnv) -> None:
        if not self._steps_counted:
            files.require_writable(self._file)
            if current_run().parent is None:
                self._continue_from(self._last_rows(), agent)
        self._flushed = time.monotonic()
        super().pre_experiment(agent, env)

    def _continue_from(self, rows: list[_Row], agent: AbstractPolicy) -> None:
        """Go on from an earlier run's rows, if the agent has been trained before."""
        trained = max((getattr(one, "steps", 0) for *_, one in learners_in(agent)), default=0)
        if rows and trained and current_run().learning:
            self._earlier_steps, self._earlier_seconds = max(trained, rows[-1][0]), rows[-1][1]
        else:
            self._found = {name: step for step, _, name in rows}

    def write(self, name: str, value: float, step: int) -> None:
        # No warning is given before the first step, since a checkpoint may still be restored.
        if step < self._found.get(name, 0) and self._steps_counted:
            last, self._found = self._found[name], {}
            warnings.warn(
                f"{self!r} already holds {name} at step {last:,}, and this run counts its steps "
                "from 0 again. Give each run its own path, or go on with a Checkpoint.",
                stacklevel=2,
            )
        self._pending += self._encode(name, value, step)
        if time.monotonic() - self._flushed >= _FLUSH_SECONDS:
            self._flush()

    def post_act(self, agent: AbstractPolicy, env: AbstractEnv) -> None:
        AbstractLogger.post_act(self, agent, env)
        if self._pending and time.monotonic() - self._flushed >= _FLUSH_SECONDS:
            self._flush()

    def post_experiment(self, agent: AbstractPolicy, env: AbstractEnv) -> None:
        if self._clock_started is not None:  # It is None if the run failed before it began.
            self._flush()

    def _end_run(self) -> None:
        if self._pending:
            self._flush()
        super()._end_run()

    def _size(self) -> int:
        return self._file.stat().st_size if self._file.exists() else 0

    def _flush(self) -> None:
        if is_replaying() or self._attempts.succeeds(self._append, self._file):
            self._pending.clear()
        self._flushed = time.monotonic()

    def _append(self) -> None:
        self._file.parent.mkdir(parents=True, exist_ok=True)
        append(self._file, self._preamble() + self._pending)

    def _state_to_save(self) -> dict[str, Any]:
        return super()._state_to_save() | {"size": self._size(), "pending": bytes(self._pending)}

    def _load_state(self, saved: Saved) -> None:
        size, self._pending = saved.take("size"), bytearray(saved.take("pending"))
        super()._load_state(saved)
        self._found = {}
        if self._size() < size:
            warnings.warn(
                f"{self._file} has lost rows since it was checkpointed; the log will have a gap.",
                stacklevel=2,
            )
        elif self._size() > size and not is_replaying():
            with self._file.open("rb+") as file:
                file.truncate(size)


class CSVLog(_FileLog):
    """Appends every logged number to a CSV file with the header `step,time,name,value`.

    It logs what any `AbstractLogger` does. `time` is in seconds of running. Rows reach the file
    within about a second.

    Args:
        path: The file. An existing log is appended to; a loaded agent's steps go on in it.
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

    def pre_experiment(self, agent: AbstractPolicy, env: AbstractEnv) -> None:
        if self.path.is_file() and self._size():
            with self.path.open("rb") as file:
                first = file.readline(100).removeprefix(b"\xef\xbb\xbf")
            if first.strip() != _HEADER.strip():
                raise UsageError(
                    f"{self.path} exists and is not a log with the header step,time,name,value. "
                    "Give CSVLog another path."
                )
        super().pre_experiment(agent, env)

    def _tail(self, count: int) -> bytes:
        if not (size := self._size()):
            return b""
        with self.path.open("rb") as file:
            file.seek(max(size - count, 0))
            return file.read()

    def _preamble(self) -> bytes:
        return {b"": _HEADER, b"\n": b""}.get(self._tail(1), b"\n")  # A kill may leave half a row.

    def _last_rows(self) -> list[_Row]:
        rows = []
        for line in self._tail(_TAIL_BYTES).decode(errors="replace").split("\n")[1:]:
            with contextlib.suppress(ValueError, csv.Error):
                step, seconds, name, _ = next(csv.reader([line]))
                rows.append((int(step), float(seconds), escaping.unescaped_cell(name)))
        return rows

    def _encode(self, name: str, value: float, step: int) -> bytes:
        row = io.StringIO()
        # The writer quotes a name only for the characters of its own line ending.
        csv.writer(row).writerow(
            [step, f"{self._seconds_run():.3f}", escaping.escaped_cell(name), value]
        )
        return row.getvalue()[:-2].encode(errors="backslashreplace") + b"\n"

    def __repr__(self) -> str:
        return f"CSVLog({str(self.path)!r})"


@stored(extra=["file"])
class TensorBoard(_FileLog):
    """Writes what `CSVLog` does as TensorBoard scalars; also text, images, and arrays' histograms.

    Args:
        logdir: The folder for the event file.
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

    def _last_rows(self) -> list[_Row]:
        from google.protobuf.message import DecodeError
        from tensorboardX.proto.event_pb2 import Event

        ours = (path for path in self.logdir.iterdir() if _EVENT_FILE.fullmatch(path.name))
        newest = max(ours, key=lambda path: path.stat().st_mtime_ns, default=None)
        content = b"" if newest is None else newest.read_bytes()
        rows, start = [], 0
        with contextlib.suppress(DecodeError):  # A killed run may leave half an event.
            while start + 12 <= len(content):
                end = start + 12 + struct.unpack_from("<Q", content, start)[0]
                if len(content) - _TAIL_BYTES < end <= len(content):
                    event = Event.FromString(content[start + 12 : end])
                    rows += [(event.step, 0.0, value.tag) for value in event.summary.value]
                start = end + 4
        return rows

    def _encode(self, name: str, value: float, step: int) -> bytes:
        tag = name.encode(errors="backslashreplace")
        return _event(step=step, summary={"value": [{"tag": tag, "simple_value": value}]})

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


def _summary_of(value: str | np.ndarray) -> dict[str, Any]:
    if isinstance(value, str):
        tensor = {"dtype": "DT_STRING", "string_val": [value.encode(errors="backslashreplace")]}
        return {"tensor": tensor, "metadata": {"plugin_data": {"plugin_name": "text"}}}
    if is_picture(value):
        size = dict(zip(("height", "width", "colorspace"), value.shape, strict=True))
        return {"image": size | {"encoded_image_string": as_png(value)}}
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
