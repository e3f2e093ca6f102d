"""One trial of a sweep, in a process of its own, so that nothing carries over between trials."""

import contextlib
import itertools
import json
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Generator, Iterable, Mapping
from pathlib import Path
from typing import NamedTuple

from rlcore._base.runtime import CORES_VARIABLE
from rlcore.experiments.runs import folder
from rlcore.experiments.runs.config import RunConfig
from rlcore.experiments.runs.formats import write_stamped
from rlcore.hooks.checkpoint_folder import Folder

RETRIES = 2
"""How often a trial that was killed is started again."""

_THREAD_LIMITS = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS", CORES_VARIABLE)
ERROR = "The trial failed: "


class Trial(NamedTuple):
    """A run of a sweep, and its folder."""

    config: RunConfig
    out: Path

    @property
    def name(self) -> str:
        """Its folder within the sweep's."""
        return f"{self.out.parent.name}/{self.out.name}"


class Running:
    """A trial that has been started.

    Attributes:
        error: Why it failed, if it has.
        was_killed: Whether something else ended it, so that another try may succeed.
    """

    error: str | None = None
    was_killed = False

    def __init__(self, trial: Trial) -> None:
        self.trial = trial

    def has_ended(self) -> bool:
        """Say whether it is over."""
        raise NotImplementedError

    def stop(self) -> None:
        """Ask it to end."""

    def wait(self) -> None:
        """Wait until it has ended, after `stop`."""


def as_they_end(
    start: Callable[[Trial], Running], trials: Iterable[Trial], jobs: int
) -> Generator[Running, None, None]:
    """Keep `jobs` trials running, and yield each as it ends. Closing this stops the others."""
    waiting = iter(trials)
    running: dict[Running, int] = {}  # Each trial, with how often it has been started again.
    try:
        while True:
            running.update((start(t), 0) for t in itertools.islice(waiting, jobs - len(running)))
            if not running:
                return
            time.sleep(0.05)
            for each in filter(lambda each: each.has_ended(), list(running)):
                if (retries := running.pop(each)) < RETRIES and each.was_killed:
                    running[start(each.trial)] = retries + 1
                    continue
                if each.error is not None:
                    _record_failure(each.trial, each.error)
                yield each
    finally:
        for each in running:
            each.stop()
        for each in running:
            each.wait()


class TrialProcess(Running):
    """Runs a trial in a new process, which checkpoints and ends if it is stopped or orphaned.

    Args:
        sent_to: On a Ray worker, the folder with the files that the sweep has sent.
        env: More environment variables.
    """

    def __init__(
        self, trial: Trial, sent_to: str = "", cwd: str = ".", env: Mapping[str, str] = {}
    ) -> None:
        super().__init__(trial)
        job = {"config": vars(trial.config), "out": trial.out.absolute(), "sent_to": sent_to}
        threads = dict.fromkeys(_THREAD_LIMITS, str(trial.config.threads))
        modules = os.pathsep.join(map(os.path.abspath, sys.path))
        trial.out.mkdir(parents=True, exist_ok=True)
        with (trial.out / folder.LOG).open("ab") as log:
            self._log_start = log.tell()
            self._process = subprocess.Popen(
                [sys.executable, "-Pum", f"{__package__}.worker", json.dumps(job, default=str)],
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                cwd=cwd,
                env={**os.environ, **threads, "PYTHONPATH": modules, **env},
                start_new_session=True,  # Ctrl-C then reaches it once, through `stop`.
            )

    def has_ended(self) -> bool:
        if (status := self._process.poll()) is None:
            return False
        self.stop()
        self.was_killed = status in (130, 143) or status < 0
        if self.was_killed:
            cause = signal.strsignal(-status if status < 0 else status - 128)
            self.error = f"Its process was ended {RETRIES + 1} times ({cause})."
            if status == -9:
                self.error += " The system does that when memory runs out; try fewer --jobs."
        elif status or not folder.is_done(self.trial.out, self.trial.config):
            log = (self.trial.out / folder.LOG).read_bytes()[self._log_start :]
            _, found, message = log.decode(errors="replace").rpartition(ERROR)
            exited = f"Its process exited with status {status} before it had finished."
            self.error = message.splitlines()[0] if found else exited
        return True

    def stop(self) -> None:
        assert self._process.stdin is not None
        self._process.stdin.close()

    def wait(self) -> None:
        try:
            self._process.wait()
        finally:
            self._process.kill()  # If the wait is interrupted.


def sent_name(path: Path) -> Path:
    """Return where a file goes within a Ray worker's scratch folder: its path without the root."""
    return path.relative_to(path.anchor)


def _record_failure(trial: Trial, error: str) -> None:
    """Mark a trial as failed if it could not do so itself: it never started, or was killed."""
    config, out = trial
    # If the folder is locked or can't be written, only the sweep's result lists the failure.
    with contextlib.suppress(OSError, ValueError), contextlib.closing(Folder(out)):
        if folder.earlier_run(out, config) is None and not folder.has_checkpoints(out):
            config.write(out)
            summary = {"status": "failed", "steps": 0}
        elif (summary := folder.read_summary(out))["status"] in ("finished", "failed"):
            return
        else:
            # The summary has the step count of the trial's start. A 0 would mark the folder as
            # having nothing to resume.
            summary |= {"status": "failed", "steps": summary.get("steps") or None}
        write_stamped(out / folder.SUMMARY, summary | {"error": error})
