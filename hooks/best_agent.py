"""The file that `Evaluate(keep_best=...)` writes."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

from rlcore._base import files
from rlcore._base.checks import UsageError
from rlcore._persist.copying import twin_of
from rlcore._runner.players import MultiAgentPolicy, sole_learner
from rlcore.hooks.full_disk import Attempts


def require_save(agent: object) -> None:
    """Check that one file can hold the agent."""
    if isinstance(agent, MultiAgentPolicy) and isinstance(agent.policies, dict):
        sole_learner(agent)
    if not callable(getattr(agent, "save", None)):
        raise UsageError(
            f"keep_best needs an agent with a save(path) method, and {agent!r} has none. "
            "Define one, or leave keep_best out."
        )


class BestAgentFile:
    """Saves the best agent. While the disk is full, it holds a copy of it."""

    def __init__(self) -> None:
        self._attempts = Attempts()
        self._unsaved_best: Callable[[Path], object] | None = None

    def keep(self, agent: Any, path: Path) -> None:
        """Save `agent` as it is now."""
        self._unsaved_best = agent.save
        if not self.catch_up(path):
            self._unsaved_best = None
            with contextlib.suppress(TypeError, RuntimeError):  # Not every agent can be copied.
                self._unsaved_best = twin_of(agent, shared=[]).save

    def put_back(self, content: bytes, path: Path) -> None:
        """Make the file what it was at a checkpoint."""
        if content != content_of(path):
            self._unsaved_best = functools.partial(files.write_bytes, content=content)
            self.catch_up(path)

    def catch_up(self, path: Path) -> bool:
        """Try the save that is still to be done, if any. Return whether the file is up to date."""
        if self._unsaved_best is not None:
            before = content_of(path)
            if self._attempts.succeeds(functools.partial(self._unsaved_best, path), path):
                self._unsaved_best = None
            elif content_of(path) != before:  # A user's save() may have written half a file.
                with contextlib.suppress(OSError):
                    path.unlink() if before is None else path.write_bytes(before)
        return self._unsaved_best is None


def content_of(path: Path) -> bytes | None:
    """What the file holds, if there is one."""
    return path.read_bytes() if path.is_file() else None
