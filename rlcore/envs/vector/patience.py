"""Waiting for a worker's reply for as long as it takes, unless the run has been told to end."""

from __future__ import annotations

import select
import threading
import time
import warnings
from collections.abc import Callable, Mapping, Sequence

GRACE = 16.0
"""The seconds that a step may take once the run should end. Closing down gets the rest of 20."""
SLOWER = 9
"""Or this many times the slowest step so far, if that is longer."""

Ending = Callable[[], BaseException | None]
"""Gives what to raise if the run should end now, else None."""
Lanes = Mapping[int, Sequence[int]]
Far = Callable[[], list[int]]


class _Endings(threading.local):
    def __init__(self) -> None:
        self.stack: list[Ending] = []


_endings = _Endings()


def watch(ending: Ending) -> None:
    """Have waits on this thread ask `ending` whether to give up."""
    _endings.stack.append(ending)


def unwatch(ending: Ending) -> None:
    """Undo `watch`, if it was called."""
    _endings.stack[:] = [other for other in _endings.stack if other != ending]


class Patience:
    """Waits for the workers of one env, and knows how long their steps take."""

    _slowest = 0.0

    def wait(self, lanes: Lanes, kill: Callable[[], None], is_step: bool, far: Far = list) -> None:
        """Return once each worker has replied or died.

        Args:
            lanes: The lanes of each worker, by the file descriptor on which it replies.
            kill: Ends all workers, if one has to be given up.
            is_step: Whether to remember how long this took.
            far: Waits a moment for the workers that have no descriptor, and gives the lanes of
                those that have yet to reply.
        """
        pending, poll, start = dict(lanes), select.poll(), time.monotonic()
        for descriptor in pending:
            poll.register(descriptor, select.POLLIN)
        while True:
            for descriptor, _ in poll.poll(100) if pending else ():
                del pending[descriptor]
                poll.unregister(descriptor)
            if not (silent := [lane for own in pending.values() for lane in own] or far()):
                break
            if (waited := time.monotonic() - start) > max(GRACE, SLOWER * self._slowest):
                for ending in reversed(_endings.stack):
                    if (error := ending()) is not None:
                        kill()
                        _warn(sorted(silent), waited)
                        raise error
        if is_step:
            self._slowest = max(self._slowest, time.monotonic() - start)


def _warn(lanes: list[int], waited: float) -> None:
    which = f"lane {lanes[0]}" if len(lanes) == 1 else f"lanes {lanes}"
    warnings.warn(
        f"The worker process for {which} hangs: it has not answered for {waited:.0f} s, and "
        "the run should end. The workers were killed and that step is lost; checkpoints are as "
        "they were. To find out where it hangs, run the lanes in this process and press Ctrl-C.",
        stacklevel=2,
    )
