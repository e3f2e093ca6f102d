"""The file that `keep_best` names."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable
from pathlib import Path
from typing import cast

from rlcore._base import files
from rlcore._base.checks import UsageError
from rlcore._persist.copying import twin_of
from rlcore._runner.players import MultiAgentPolicy, sole_learner
from rlcore.hooks.full_disk import Attempts


def saver_of(agent: object) -> Callable[[Path], object]:
    """Return the agent's `save` method, after checking that one file can hold the agent."""
    if isinstance(agent, MultiAgentPolicy) and isinstance(agent.policies, dict):
        sole_learner(agent)
    if not callable(save := getattr(agent, "save", None)):
        raise UsageError(
            f"keep_best needs an agent with a save(path) method, and {agent!r} has none. "
            "Define one, or leave keep_best out."
        )
    return cast(Callable[[Path], object], save)


class BestAgentFile:
    """Saves the best agent. While the disk is full, it holds a copy of it."""

    def __init__(self) -> None:
        self._attempts = Attempts()
        self._owed: Callable[[Path], object] | None = None

    def keep(self, agent: object, path: Path) -> None:
        """Save `agent` as it is now."""
        self._owed = None
        if not self._saves(saver_of(agent), path):
            with contextlib.suppress(TypeError, RuntimeError):  # Not every agent can be copied.
                self._owed = saver_of(twin_of(agent, shared=[]))

    def catch_up(self, path: Path) -> None:
        """Retry a save that failed."""
        if self._owed is not None and self._saves(self._owed, path):
            self._owed = None

    def put_back(self, content: bytes, path: Path) -> None:
        """Make the file what it was at a checkpoint."""
        self._owed = None if content == content_of(path) else functools.partial(_write, content)
        self.catch_up(path)

    def _saves(self, save: Callable[[Path], object], path: Path) -> bool:
        before = content_of(path)
        if self._attempts.succeeds(lambda: save(path), path):
            return True
        if content_of(path) != before:  # A user's save() may have written half a file.
            with contextlib.suppress(OSError):
                path.unlink() if before is None else path.write_bytes(before)
        return False


def content_of(path: Path) -> bytes | None:
    """What the file holds, if there is one."""
    return path.read_bytes() if path.is_file() else None


def _write(content: bytes, path: Path) -> None:
    with files.replacing(path) as scratch:
        scratch.write_bytes(content)
