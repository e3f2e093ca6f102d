"""`History`: a run's numbers in memory."""

from __future__ import annotations

import importlib
import math
import warnings
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import numpy as np

from rlcore._base import checks
from rlcore._base.checks import UsageError
from rlcore._persist.names import stored
from rlcore.hooks.loggers.base import AbstractLogger, Rows

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_MOST_PANELS = 24
_PLAIN_POINTS = 60


@stored(names="_names", row_steps="_at", times="_times", row_names="_which", values="_values")
class History(AbstractLogger):
    """Keeps every logged number in memory, as for a notebook.

    ```python
    history = run(agent, env, stop, History())
    history.plot("episode/return")
    pandas.DataFrame(history.columns())
    ```

    Args:
        every: See `AbstractLogger` for this, `info_keys` and `speed`.
    """

    def __init__(
        self, every: int = 1_000, *, info_keys: Iterable[str] = (), speed: bool = False
    ) -> None:
        super().__init__(every, info_keys=info_keys, speed=speed)
        self._names: dict[str, int] = {}  # Lists of numbers alone are quick to checkpoint.
        self._at: list[int] = []
        self._times: list[float] = []
        self._which: list[int] = []
        self._values: list[float] = []

    def _write_rows(self, rows: Rows, step: int) -> None:
        self._at += [step] * len(rows)
        self._times += [self._seconds_run()] * len(rows)
        self._which += [self._names.setdefault(name, len(self._names)) for name, _ in rows]
        self._values += [value for _, value in rows]

    def columns(self) -> dict[str, list[Any]]:
        """`step`, `time`, `name` and `value`, with a row for each number, as in `CSVLog`."""
        names = list(self._names)
        return {
            "step": list(self._at),
            "time": list(self._times),
            "name": [names[index] for index in self._which],
            "value": list(self._values),
        }

    def plot(self, *names: str) -> Figure:
        """Draw a panel for each name, against the step, and return the pyplot figure.

        A name may be the start of several, as "eval" is. With none, all are drawn. A long curve is
        drawn faintly, under its running mean.
        """
        from matplotlib import pyplot

        from rlcore._base.figures import add_fallback_fonts

        chosen = self._chosen(names)
        across = 2 if len(chosen) == 4 else min(len(chosen), 3)
        down = math.ceil(len(chosen) / across)
        size = (6, 3.6) if len(chosen) == 1 else (3.8 * across, 2.6 * down)
        figure = pyplot.figure(figsize=size, layout="constrained")
        steps, which, values = map(np.array, (self._at, self._which, self._values))
        for place, name in enumerate(chosen, 1):
            rows = which == self._names[name]
            axes = figure.add_subplot(down, across, place, sharex=next(iter(figure.axes), None))
            _draw(axes, name, steps[rows], values[rows])
        add_fallback_fonts(figure)
        if "inline" in pyplot.get_backend():
            _show_once(figure)
        return figure

    def _chosen(self, names: tuple[str, ...]) -> list[str]:
        if not self._names:
            raise UsageError("This History is empty. Pass it to a run as a hook first.")
        known = sorted(self._names, key=lambda name: name.partition("/")[0])
        chosen = [] if names else known
        for name in names:
            if not isinstance(name, str):
                raise UsageError(f'plot takes names, as in plot("a", "b"), got {name!r}.')
            below = [each for each in known if each.startswith(f"{name.rstrip('/')}/")]
            if name not in known and not below:
                raise UsageError(f"Nothing was logged as {name!r}.{checks.suggestion(name, known)}")
            chosen += [name] if name in known else below
        if len(chosen := list(dict.fromkeys(chosen))) > _MOST_PANELS:
            warnings.warn(
                f"Only {_MOST_PANELS} of {len(chosen)} names are drawn. Pass plot those you want.",
                stacklevel=3,
            )
        return chosen[:_MOST_PANELS]


def _draw(axes: Axes, name: str, steps: np.ndarray, values: np.ndarray) -> None:
    from matplotlib.ticker import EngFormatter, MaxNLocator

    if len(values) <= _PLAIN_POINTS:
        axes.plot(steps, values, marker=".")
    elif _is_stairs(values):
        axes.plot(steps, values)
    else:
        axes.plot(steps, values, alpha=0.25, linewidth=0.8)
        finite = np.isfinite(values)
        window, sums = len(values) // 20, np.cumsum([0, *values[finite]])
        means = (sums[window:] - sums[:-window]) / window
        axes.plot(steps[finite][window - 1 :], means, color="C0", label=f"mean of {window:,}")
        axes.legend(fontsize="small", frameon=False, loc="lower right")
    axes.set_title(name, parse_math=False)
    axes.set_xlabel("step")
    axes.xaxis.set_major_locator(MaxNLocator(5, integer=True))
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    axes.grid(alpha=0.3)


def _is_stairs(values: np.ndarray) -> bool:
    """Whether the series changes in rare steps in one direction, which a mean would blur."""
    if np.isin(values, (0, 1)).all():  # Flags, whose mean is a rate.
        return False
    earlier, later = values[:-1], values[1:]
    is_steady = 2 * np.count_nonzero(later == earlier) > len(values)
    return bool(is_steady and ((later >= earlier).all() or (later <= earlier).all()))


def _show_once(figure: Figure) -> None:
    """Keep a notebook from showing the figure twice, as a cell's value and as an open figure."""
    from matplotlib import pyplot

    def show() -> None:
        del vars(figure)["_ipython_display_"]
        importlib.import_module("IPython.display").display(figure)
        pyplot.close(figure)

    vars(figure)["_ipython_display_"] = show
