"""`Progress`, which shows how far a run has come, and its bars for a terminal and a notebook."""

from __future__ import annotations

import html
import importlib
import statistics
import sys
import time
from collections import deque
from collections.abc import Sequence
from typing import Any, TextIO

from rlcore._base import checks
from rlcore._persist.names import stored
from rlcore.core.context import Episode, current_run, is_replaying
from rlcore.core.policy import AbstractPolicy
from rlcore.core.stop import StopAfterNSteps, leaves_of
from rlcore.envs.base import AbstractEnv, Player
from rlcore.hooks.full_disk import Attempts
from rlcore.hooks.records import Tally, returns_of

_RECENT_EPISODES = 20
_REDRAW_SECONDS = 0.2


@stored(recent="_recent", score="_score", named_scores="_named_scores")
class Progress(Tally):
    """Shows the steps so far, steps a second, the recent return and the time left.

    On a terminal or in a notebook it is a bar; elsewhere it prints plain lines. The end
    comes from the run's stop condition. The recent return is the mean of the last 20. The
    latest score of each `Evaluate` is shown too.

    Args:
        seconds: The time between two plain lines.
        file: Where to write. By default, standard output.
    """

    _unsaved = ("seconds", "file", "_live", "_origin", "_due", "_attempts")

    def __init__(self, seconds: float = 10, file: TextIO | None = None) -> None:
        super().__init__()
        self.seconds = checks.number("seconds", seconds, low=0)
        self.file = file
        self._recent: deque[dict[Player, float]] = deque(maxlen=_RECENT_EPISODES)
        self._score: float | None = None
        self._named_scores: dict[str, float] = {}
        self._attempts = Attempts()
        self._live: _OnTerminal | _InNotebook | None = None
        self._origin: tuple[float, int, float] | None = None  # Time, step and share done.
        self._due = 0.0

    def pre_experiment(self, agent: AbstractPolicy, env: AbstractEnv) -> None:
        self._recent.clear()
        self._named_scores = {}
        self._score, self._origin, self._due = None, None, 0.0

    def on_log(self, name: str, value: float, step: int) -> None:
        if name == "eval/score":
            self._score = value
        elif name.startswith("eval/") and name.endswith("/score"):
            self._named_scores[name.removesuffix("/score")] = value

    def post_act(self, agent: AbstractPolicy, env: AbstractEnv) -> None:
        Tally.post_act(self, agent, env)
        if (now := time.monotonic()) >= self._due:
            # The clock starts at the first step, so that a resumed run's rate is its own.
            if self._origin is None:
                self._open_display(now)
            else:
                self._show()
            self._due = now + (self.seconds if self._live is None else _REDRAW_SECONDS)

    def _add_episodes(self, env: AbstractEnv, ended: Sequence[Episode]) -> None:
        # The episodes of one step count alike, so that the last lanes don't stand for them all.
        means = {player: sum(each) / len(each) for player, each in returns_of(ended).items()}
        self._recent.extend([means] * len(ended))

    def post_experiment(self, agent: AbstractPolicy, env: AbstractEnv) -> None:
        try:
            if self._origin is not None and not is_replaying():
                self._show(final=True)
        finally:
            if self._live is not None:
                self._live.stop()
            self._live = self._origin = None

    def _open_display(self, now: float) -> None:
        run = current_run()
        self._origin = now, run.step, run.progress or 0.0
        self._live = _bar_for(self.file or sys.stdout) if run.parent is None else None
        if self._live is not None:
            self._show()

    def _show(self, final: bool = False) -> None:
        share = current_run().progress
        text = "  ".join(self._fields(share, final))
        if self._live is None:
            file = self.file or sys.stdout
            self._attempts.succeeds(lambda: print(text, file=file, flush=True), "the progress")
        else:
            self._live.show(share, text)

    def _fields(self, share: float | None, final: bool) -> list[str]:
        assert self._origin is not None
        run, (began, first_step, first_share) = current_run(), self._origin
        elapsed = time.monotonic() - began
        budgets = [c.n for c in leaves_of(run.stop_condition) if isinstance(c, StopAfterNSteps)]
        fields = [] if share is None else [f"{int(share * 100):3}%"]
        fields.append(f"step {run.step:,}" + (f"/{budgets[0]:,}" if len(budgets) == 1 else ""))
        if run.step > first_step and elapsed > 0:
            fields.append(f"{(run.step - first_step) / elapsed:,.0f} steps/s")
        if self._recent:
            means = {p: statistics.fmean(r[p] for r in self._recent) for p in self._recent[0]}
            shown = [short(m) if p is None else f"{p}={short(m)}" for p, m in means.items()]
            fields.append(" ".join(["return", *shown[:3], *["..."] * (len(shown) > 3)]))
        if self._score is not None:
            fields.append(f"eval {short(self._score)}")
        fields += [f"{name} {short(score)}" for name, score in self._named_scores.items()]
        if final:
            fields.append(f"took {_clock(elapsed)}")
        elif share is not None and share > first_share:
            fields.append(f"{_clock(elapsed * (1 - share) / (share - first_share))} left")
        return fields


def short(number: float) -> str:
    """Write a score with the digits that a reader wants."""
    return f"{number:,.1f}" if abs(number) >= 10 else f"{number:.3g}"


def _clock(seconds: float) -> str:
    minutes, second = divmod(round(seconds), 60)
    hours, minute = divmod(minutes, 60)
    return f"{hours}:{minute:02}:{second:02}" if hours else f"{minute}:{second:02}"


def _bar_for(file: TextIO) -> _OnTerminal | _InNotebook | None:
    """Return a bar for `file`, if one can be drawn there."""
    # If the user has redirected the output, it is no longer of ipykernel's class.
    if file is sys.stdout and type(file).__module__.startswith("ipykernel."):
        return _InNotebook()
    if not file.isatty():
        return None
    from rich.console import Console

    console = Console(file=file)
    return _OnTerminal(console) if console.is_interactive else None


class _OnTerminal:
    def __init__(self, console: Any) -> None:
        from rich.live import Live

        self._live = Live(console=console, auto_refresh=False)
        self._live.start()

    def show(self, share: float | None, text: str) -> None:
        from rich.progress_bar import ProgressBar
        from rich.table import Table
        from rich.text import Text

        row, room = Table.grid(padding=(0, 1)), self._live.console.width - len(text) - 1
        bar = [] if share is None or room < 5 else [ProgressBar(1, share, width=min(room, 30))]
        row.add_row(*bar, Text(text))
        self._live.update(row, refresh=True)

    def stop(self) -> None:
        self._live.stop()


class _InNotebook:
    """Plain HTML, which needs no widgets and stays in the saved notebook."""

    def __init__(self) -> None:
        display = importlib.import_module("IPython.display").display
        self._output = display({"text/plain": ""}, raw=True, display_id=True)

    def show(self, share: float | None, text: str) -> None:
        bar = "" if share is None else f'<progress value="{share:.3f}" max="1"></progress> '
        line = f'<span style="font-family: monospace; white-space: pre">{html.escape(text)}</span>'
        self._output.update({"text/plain": text, "text/html": bar + line}, raw=True)

    def stop(self) -> None:
        pass
