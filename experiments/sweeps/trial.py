"""One trial of a sweep, in a process of its own, so that nothing carries over between trials."""

import contextlib
import dataclasses
import json
import os
import signal
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path

from rlcore.experiments.runs import folder
from rlcore.experiments.runs.folder import RunConfig

RETRIES = 2
"""How often a trial that was killed is started again."""

_THREAD_LIMITS = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS")
ERROR = "The trial failed: "


@dataclasses.dataclass(frozen=True)
class Trial:
    """A run of a sweep. `name` is its folder within the sweep's."""

    name: str
    config: RunConfig


class TrialProcess:
    """Runs a trial in `out`. It checkpoints and ends when told to, or when its parent dies.

    On a Ray worker, `here` is the config with the paths that the files have there.
    """

    def __init__(
        self,
        config: RunConfig,
        out: Path,
        here: RunConfig | None = None,
        cwd: Path | None = None,
        env: Mapping[str, str] | None = None,
    ) -> None:
        self.config, self.out, self._cwd = config, out.absolute(), cwd
        job = {"config": vars(config), "out": str(self.out), "here": here and vars(here)}
        self._command = [sys.executable, "-Pum", f"{__package__}.worker", json.dumps(job)]
        self._env = {**os.environ, **dict.fromkeys(_THREAD_LIMITS, str(config.threads))}
        self._env |= {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)), **(env or {})}
        self._retries = RETRIES
        self.error: str | None = None
        self._start()

    def _start(self) -> None:
        self.out.mkdir(parents=True, exist_ok=True)
        with (self.out / folder.LOG).open("ab") as log:
            self._log_start = log.tell()
            # In its own session, so that Ctrl-C reaches it once, through `stop`.
            self._process = subprocess.Popen(
                self._command,
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                cwd=self._cwd,
                env=self._env,
                start_new_session=True,
            )

    def has_ended(self) -> bool:
        """Whether it is over; `error` then says what went wrong, if anything."""
        if (status := self._process.poll()) is None:
            return False
        self.stop()
        if status in (130, 143) or status < 0:
            if self._retries:
                self._retries -= 1
                self._start()
                return False
            cause = signal.strsignal(-status if status < 0 else status - 128)
            self.error = f"Its process was ended {RETRIES + 1} times ({cause})."
            if status == -9:
                self.error += " The system does that when memory runs out; try fewer --jobs."
        elif status or not folder.is_done(self.out, self.config):
            log = (self.out / folder.LOG).read_bytes()[self._log_start :].decode(errors="replace")
            _, found, message = log.rpartition(ERROR)
            exited = f"Its process exited with status {status} before it had finished."
            self.error = message.splitlines()[0] if found else exited
        return True

    def stop(self) -> None:
        """Ask it to checkpoint and end."""
        assert self._process.stdin is not None
        self._process.stdin.close()

    def wait(self) -> None:
        """Wait for the process to end. An interruption of the wait kills it."""
        try:
            self._process.wait()
        finally:
            self._process.kill()


def record_failure(config: RunConfig, out: Path, error: str) -> None:
    """Mark a trial as failed if it could not do so itself: it never started, or was killed."""
    from rlcore.hooks.checkpoint_folder import Folder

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
        folder.write_stamped(out / folder.SUMMARY, summary | {"error": error})
