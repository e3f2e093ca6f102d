"""`current_run()`: where the run on this thread stands."""

from __future__ import annotations

import dataclasses
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from rlcore._base.checks import UsageError, UsageTypeError


@dataclasses.dataclass(frozen=True)
class Episode:
    """A finished episode. With several players, `total_reward` is a dict by player."""

    lane: int
    length: int
    total_reward: Any

    def reward_of(self, player: Any) -> Any:
        """The total reward of `player`; with None, `total_reward` as it is."""
        return self.total_reward if player is None else self.total_reward[player]


class Run:
    """What `current_run()` returns.

    Attributes:
        step: Env steps so far, over all lanes.
        episodes: Episodes finished so far.
        finished: The episodes that ended on this step.
        learning: False in an evaluation.
        parent: The enclosing run, or None.
        error: The exception that is ending the run, or None.
    """

    def __init__(self, parent: Run | None, learning: bool, seed: int) -> None:
        self.step = 0
        self.episodes = 0
        self.finished: Sequence[Episode] = ()
        self.learning = learning
        self.parent = parent
        self.error: BaseException | None = None
        self._seed = seed
        self._nested = (0, 0)  # A step, and how many runs have been started within it.
        self._loggers: list[Callable[[str, float, int], None]] = []
        self._session: Any = None

    def log(self, name: str, value: Any) -> None:
        """Send a number to every logging hook of this run and of the enclosing ones.

        It is logged at the outermost run's step. From a nested run, the name gains `eval/`.
        """
        try:
            number = float(value.detach() if hasattr(value, "detach") else value)
        except (TypeError, ValueError, RuntimeError):
            raise UsageTypeError(f"log({name!r}, ...) takes one number, got {value!r}.") from None
        runs = list(self._outwards())
        for run in runs:
            for logger in run._loggers:
                logger(self._logged_name(name), number, runs[-1].step)

    def _logged_name(self, name: str) -> str:
        return name if self.parent is None or name.startswith("eval/") else f"eval/{name}"

    def _outwards(self) -> Iterator[Run]:
        run: Run | None = self
        while run is not None:
            yield run
            run = run.parent

    def __repr__(self) -> str:
        return f"Run(step={self.step}, episodes={self.episodes}, learning={self.learning})"


class _Active(threading.local):
    run: Run | None = None


active = _Active()


def current_run() -> Run:
    """The innermost run under way on this thread."""
    if (run := active.run) is None:
        raise UsageError("No run is under way. Call current_run() from a hook, policy or env.")
    return run
