"""A folder of checkpoints: their names, its lock, and which of them to keep."""

from __future__ import annotations

import os
import re
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from rlcore._base import checks, files
from rlcore._base.checks import UsageError
from rlcore._persist import archive, migrations

_NAME = re.compile(r"run-(\d+)-step-(\d+)(-end)?\.safetensors")


class Entry(NamedTuple):
    """A checkpoint: which of the script's runs it is of, its step, and whether the run ended."""

    call: int
    step: int
    is_end: bool = False

    @property
    def name(self) -> str:
        """Its file's name."""
        return f"run-{self.call}-step-{self.step:09}{'-end' * self.is_end}.safetensors"


def _entries_in(folder: Path) -> list[Entry]:
    found = (_NAME.fullmatch(name) for name in os.listdir(folder))
    return sorted(Entry(int(m[1]), int(m[2]), bool(m[3])) for m in found if m)


def _newest_sound(
    folder: Path, entries: list[Entry], trust: bool, doing: str
) -> tuple[Entry, archive.Contents]:
    """The last of `entries` that is not damaged. It is mapped, so a buffer is not held twice."""
    faults = []
    for entry in reversed(entries):
        path = folder / entry.name
        try:
            contents = archive.read(path, "checkpoint", mapped=True, is_trusted=trust)
        except archive.DamagedFileError as error:
            # The error itself would keep the file mapped, and Windows renames no such file.
            faults.append(str(error))
            continue
        for bad in entries[entries.index(entry) + 1 :]:
            warnings.warn(f"{folder / bad.name} is damaged; {doing} {entry.name}.", stacklevel=4)
        with checks.reading(path):
            migrations.upgraded_checkpoint(contents.state, contents.version)
        return entry, contents
    raise archive.DamagedFileError(
        f"{faults[0]} No earlier checkpoint in {folder} is sound. To start again, empty the folder "
        "or choose another."
    )


def latest_in(folder: Path, trust: bool) -> archive.Contents:
    """The newest sound checkpoint. It takes no lock and changes nothing, so a run may go on."""
    if not (entries := _entries_in(folder)):
        raise FileNotFoundError(
            f"{folder} holds no checkpoints. Pass the folder that Checkpoint was given, or a file."
        )
    return _newest_sound(folder, entries, trust, "using")[1]


class Folder:
    """Holds the folder's lock until `close()`. The system frees it if the process dies."""

    def __init__(self, path: Path) -> None:
        import filelock  # Importing it takes a tenth of a second.

        self.path = path
        files.require_writable(path / ".lock")
        self._lock = filelock.FileLock(path / ".lock", thread_local=False, fallback_to_soft=False)
        try:
            self._lock.acquire(blocking=False)
        except filelock.Timeout:
            raise UsageError(
                f"Another run is using {path}. Wait for it to end, or choose another folder."
            ) from None
        except (OSError, NotImplementedError) as error:  # Some network file systems have no locks.
            warnings.warn(f"Can't lock {path} ({error}); going on without.", stacklevel=2)
        for kind in ("run", "constant"):  # From a kill during a save.
            for scratch in path.glob(f".partial-*-{kind}-*.safetensors"):
                scratch.unlink()

    def close(self) -> None:
        """Free the lock."""
        self._lock.release()

    def entries(self, call: int | None = None) -> list[Entry]:
        """The checkpoints of one run, or of all, oldest first."""
        return [entry for entry in _entries_in(self.path) if call in (None, entry.call)]

    def read_latest(self, call: int, trust: bool) -> tuple[Entry, archive.Contents]:
        """The newest sound checkpoint of a run. Damaged ones after it are set aside."""
        entries = self.entries(call)
        latest, contents = _newest_sound(self.path, entries, trust, "resuming from")
        for damaged in (self.path / entry.name for entry in entries if entry > latest):
            damaged.replace(damaged.with_suffix(".damaged"))
        return latest, contents

    def write(
        self,
        entry: Entry,
        header: Mapping[str, str],
        state: object,
        lasting: archive.LastingArrays,
        keep: int,
    ) -> None:
        """Add a checkpoint, and only then drop those of its run beyond the newest `keep`."""
        archive.write(self.path / entry.name, "checkpoint", header, state, lasting)
        older = [other for other in self.entries(entry.call) if other != entry]
        for other in older[::-1][keep - 1 :]:
            (self.path / other.name).unlink(missing_ok=True)
        archive.drop_unused_constants(self.path, (self.path / kept.name for kept in self.entries()))

    def mark(self, entry: Entry, is_end: bool) -> None:
        """Rename a checkpoint to say whether its run ended there."""
        (self.path / entry.name).replace(self.path / entry._replace(is_end=is_end).name)
