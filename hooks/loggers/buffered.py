"""The base of the loggers that write to a file or to a tracker."""

import math
import time
from collections.abc import Iterable
from typing import Any, ClassVar

from rlcore.core.context import current_run, is_replaying
from rlcore.core.policy import AbstractPolicy
from rlcore.envs.base import AbstractEnv
from rlcore.hooks.full_disk import Attempts
from rlcore.hooks.loggers.base import AbstractLogger, Rows

_FLUSH_SECONDS = 1.0


class BufferedLogger(AbstractLogger):
    """Collects records and delivers them about once a second. What fails waits for a later try.

    It delivers nothing until the run has started, since a resume may yet change where they go.
    """

    _unsaved: ClassVar[tuple[str, ...]] = ("_pending", "_due", "_attempts", "_is_failing")

    def __init__(self, every: int, info_keys: Iterable[str], speed: bool) -> None:
        super().__init__(every, info_keys=info_keys, speed=speed)
        self._pending: Any = []
        self._due, self._is_failing = math.inf, False
        self._attempts = Attempts()

    def _encode(self, rows: Rows, step: int) -> Iterable[object]:
        """What to add to `_pending` for these numbers."""
        raise NotImplementedError

    def _deliver(self) -> None:
        """Write or send the records, and remove from `_pending` those that have arrived."""
        raise NotImplementedError

    def _write_rows(self, rows: Rows, step: int) -> None:
        self._pending += self._encode(rows, step)
        if time.monotonic() >= self._due:
            self._flush()

    def post_act(self, agent: AbstractPolicy, env: AbstractEnv) -> None:
        AbstractLogger.post_act(self, agent, env)
        if self._pending and time.monotonic() >= self._due:
            self._flush()

    def post_experiment(self, agent: AbstractPolicy, env: AbstractEnv) -> None:
        if self._due < math.inf:  # Otherwise the run failed before it started.
            self._flush()

    def _begin_run(self, agent: AbstractPolicy) -> None:
        super()._begin_run(agent)
        current_run().on_start(self._start, early=True)
        current_run().outermost.on_exit(self._finish)

    def _start(self) -> None:
        if self._due == math.inf:
            self._flush()

    def _finish(self) -> None:
        """Deliver what later hooks have logged, and then wait for another run to start."""
        if self._pending and self._due < math.inf:
            self._flush()
        self._due = math.inf

    def _flush(self) -> None:
        began = time.monotonic()
        if is_replaying():
            self._pending.clear()
        else:
            self._is_failing = not self._attempts.succeeds(self._deliver, self)
        # Retries to a server that is down take at most a tenth of the run's time.
        now = time.monotonic()
        self._due = now + max(_FLUSH_SECONDS, 10 * (now - began) if self._is_failing else 0)
