"""`Checkpoint`: saving a whole run, and resuming it exactly."""

from __future__ import annotations

import contextlib
import functools
import os
import signal
import threading
import warnings
from collections import deque
from collections.abc import Mapping
from typing import Any

import numpy as np

from rlcore._base import checks, files
from rlcore._base.checks import UsageError, UsageTypeError
from rlcore._base.files import PathLike
from rlcore._persist import values
from rlcore.core.context import current_run
from rlcore.core.hook import AbstractHook
from rlcore.core.policy import AbstractPolicy
from rlcore.envs.base import AbstractEnv
from rlcore.envs.vector import patience
from rlcore.hooks.checkpoint_folder import Entry, Folder
from rlcore.hooks.checkpoint_state import InexactError, RunState


class Checkpoint(AbstractHook):
    """Saves the whole run between two steps. The same script, started again, goes on from there.

    It also saves at the start, at the end, and on SIGTERM or Ctrl-C, after which it exits with
    143 or 130. Progress comes from the checkpoint, and limits and settings from the script, so
    a larger step budget extends a finished run.

    Args:
        path: The folder.
        every: The env steps between two checkpoints.
        keep: How many to keep. A damaged one falls back to the one before.
        also: Objects by name that the run changes, but that none of its parts or their functions
            hold. They are restored in place.
        exact: If false, a run that held something that can't be stored is resumed all the same.
            It keeps the script's object, and starts a new episode.
        trust: Whether to open a checkpoint with pickled values that another account wrote.
            Unpickling runs code, so pass it only if you trust whoever made the folder.

    Attributes:
        resumed_from: The step at which the latest run was resumed, or None if it began afresh.
    """

    batched = True

    def __init__(
        self,
        path: PathLike,
        every: int = 10_000,
        keep: int = 2,
        also: Mapping[str, Any] | None = None,
        *,
        exact: bool = True,
        trust: bool = False,
    ) -> None:
        self.path = files.as_path("Checkpoint's path", path)
        self.every = checks.count("every", every)
        self.keep = checks.count("keep", keep)
        if also is not None and not isinstance(also, Mapping):
            raise UsageTypeError(
                f'also takes objects by name, as in {{"pool": pool}}, not {also!r}.'
            )
        self.also = dict(also or {})
        for name, flag in (("exact", exact), ("trust", trust)):
            if not isinstance(flag, bool):
                raise UsageTypeError(f"{name} must be True or False, got {flag!r}.")
        self.exact, self.trust = exact, trust
        self.resumed_from: int | None = None
        self._calls = 0
        self._folder: Folder | None = None
        self._signals = _Signals()

    def pre_experiment(self, agent: AbstractPolicy, env: AbstractEnv) -> None:
        run = current_run()
        mine = [hook for hook in run.hooks if isinstance(hook, Checkpoint)]
        if run.parent is not None or mine != [self]:
            raise UsageError(
                "A Checkpoint saves the whole run, so give the outermost run just one, directly "
                "among its hooks."
            )
        for name, value in self.also.items():
            if not _can_be_restored_in_place(value):
                raise UsageTypeError(
                    f"also[{name!r}] is {value!r}, which can't be restored in place. Keep the "
                    "value in a list, a dict or an object's attribute, and pass that."
                )
        self._folder = Folder(self.path)
        run.on_resume(functools.partial(self._take_over, agent, self._folder))

    def _take_over(self, agent: AbstractPolicy, folder: Folder) -> bool:
        self._signals.catch()
        self.resumed_from = None
        saver = _Saver(self, agent, folder, self._calls + 1)
        self.resumed_from = saver.start()
        self._calls += 1
        current_run().between_steps(saver.save_if_due, hook=self)
        current_run().on_exit(saver.mark_if_unmoved, early=True)
        return saver.state.is_checked

    def post_experiment(self, agent: AbstractPolicy, env: AbstractEnv) -> None:
        if self._folder is not None:
            self._folder.close()
            self._folder = None
        ending, error = self._signals.release(), current_run().error
        # The signal came after the last step, or in a step that failed. It still ends the script.
        if ending is not None and not isinstance(error, SystemExit | KeyboardInterrupt):
            try:
                if error is not None:  # Python prints no traceback for a SystemExit.
                    warnings.warn(f"The run failed after a signal to stop: {error!r}", stacklevel=2)
            finally:
                raise ending

    def _state_to_save(self) -> dict[str, Any]:
        return {}

    def __repr__(self) -> str:
        return f"Checkpoint({str(self.path)!r}, every={self.every})"


def _can_be_restored_in_place(value: object) -> bool:
    """Whether `value` has state that can be changed without replacing it."""
    kind, cls = values.kind_of(value), type(value)
    if kind is values.Kind.CONTAINER:
        return isinstance(value, list | dict | set | deque | bytearray | np.ndarray)
    is_fixed = kind in (values.Kind.VALUE, values.Kind.HANDLE, values.Kind.SIMULATOR)
    return not is_fixed and not (kind is values.Kind.OPAQUE and values.hides_state(cls))


class _Saver:
    """Saves and restores the `call`th run of a script."""

    def __init__(self, hook: Checkpoint, agent: AbstractPolicy, folder: Folder, call: int) -> None:
        self.hook, self.folder, self.call = hook, folder, call
        self.run = current_run()
        self.latest = folder.read_latest(call, hook.trust) if folder.entries(call) else None
        earlier = self.latest[1].state.get("settings", {}) if self.latest else {}
        with checks.reading(folder.path) if earlier else contextlib.nullcontext():
            self.state = RunState(self.run, agent, hook, hook.also, earlier)
        self.due, self.looks_left = hook.every, 16
        self.resumed: Entry | None = None  # Set until the resumed run has taken a step.

    def start(self) -> int | None:
        """Resume, or save the start, so that a killed run's log rows can be taken back."""
        # If the script had got to a later run, this one only passes through, and writes nothing.
        self.run.replaying = any(entry.call > self.call for entry in self.folder.entries())
        if self.latest is None:
            if not self.run.replaying:
                self._write()
            return None
        (entry, (outline, saved, version)), self.latest = self.latest, None
        try:
            with checks.reading("Its state"):
                self.state.require_fit(outline, version)
                self.state.restore(saved, version, self.hook.exact)
        except InexactError as error:
            raise InexactError(
                f"The run in {self.folder.path / entry.name} can't be resumed exactly. {error}"
            ) from None
        except UsageError as error:
            raise UsageError(
                f"The checkpoint {self.folder.path / entry.name} does not fit this script. {error} "
                "Undo that change, or give Checkpoint another folder."
            ) from error
        if entry.is_end:
            self.state.reconsider_stops()
        self.resumed, self.due = entry, self._next_due()
        self.run.stopping = entry.is_end and self.run.replaying
        return self.run.step

    def save_if_due(self) -> None:
        """Save every so many steps, after the last, and before a signal ends the run."""
        self._mark_resumed(is_end=False)
        if self.looks_left:  # So that a resume does not take an env's progress for its settings.
            self.looks_left -= 1
            self.state.keeper.baseline.notice_progress()
        ending = self.hook._signals.ending()
        is_due = self.run.stopping or ending is not None or self.run.step >= self.due
        if is_due and not self.run.replaying:
            self._save()
            self.due = self._next_due()
        if ending is not None:
            raise ending

    def mark_if_unmoved(self) -> None:
        """If the run stopped where it was resumed, have that checkpoint's name say so."""
        run = self.run
        if run.stopping and run.replaying and not run.stopped_by:
            warnings.warn(
                f"Run {self.call} of this script stays ended at step {run.step:,}, whatever its "
                f"stop condition says, because {self.folder.path} holds a later run.",
                stacklevel=2,
            )
        if run.stopping:
            self._mark_resumed(is_end=True)

    def _mark_resumed(self, is_end: bool) -> None:
        entry, self.resumed = self.resumed, None
        if entry is not None and entry.is_end != is_end and not self.run.replaying:
            self.folder.mark(entry, is_end)

    def _next_due(self) -> int:
        return (self.run.step // self.hook.every + 1) * self.hook.every

    def _write(self) -> None:
        entry = Entry(self.call, self.run.step, self.run.stopping)
        state = self.state
        self.folder.write(entry, state.outline, state.capture(), state.lasting, self.hook.keep)

    def _save(self) -> None:
        try:
            self._write()
        except (OSError, RecursionError, ValueError) as error:  # It must not cost the training too.
            warnings.warn(
                f"Could not save a checkpoint at step {self.run.step:,} ({error}). "
                f"The last good one stays in {self.folder.path}.",
                stacklevel=2,
            )


class _Signals:
    """Holds SIGTERM and Ctrl-C back until the step ends. A second Ctrl-C does not wait."""

    def __init__(self) -> None:
        self._came: int | None = None
        self._handlers: dict[int, Any] = {}

    def catch(self) -> None:
        """Start holding them back. Python gives signals to the main thread alone."""
        patience.watch(self.ending)
        if threading.current_thread() is threading.main_thread():
            note = functools.partial(self._note, os.getpid())
            for number in (signal.SIGTERM, signal.SIGINT):
                if signal.getsignal(number) not in (signal.SIG_IGN, None):
                    self._handlers[number] = signal.signal(number, note)

    def _note(self, process: int, number: int, frame: object) -> None:
        if os.getpid() != process:  # A forked child inherits the handler, but has no run to end.
            self.release()
            signal.raise_signal(number)
        elif number == self._came == signal.SIGINT:
            raise KeyboardInterrupt
        self._came = number

    def ending(self) -> BaseException | None:
        """What to raise for the signal that came, if one did."""
        if self._came is None:
            return None
        return KeyboardInterrupt() if self._came == signal.SIGINT else SystemExit(128 + self._came)

    def release(self) -> BaseException | None:
        """Put the earlier handlers back, and return the `ending`."""
        patience.unwatch(self.ending)
        while self._handlers:
            signal.signal(*self._handlers.popitem())
        ending, self._came = self.ending(), None
        return ending
