"""Drawing learning curves."""

import itertools
import re
from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure, SubFigure
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter

from rlcore._base import figures
from rlcore._base.checks import UsageError, suggestion
from rlcore._base.escaping import printable
from rlcore.experiments.runs.folder import StoredRun
from rlcore.experiments.runs.groups import Group, group
from rlcore.experiments.runs.metrics import Series

# Okabe and Ito's colours, which stay apart for colour-blind readers.
_COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
_TITLES = {"episode/return": "Training return", "eval/return": "Evaluation return"}
_POINTS, _MOST_ROWS, _MOST_LINES, _LONGEST_LABEL = 300, 30, 56, 120
LARGEST = 1e150
"""A larger number counts as not finite, since its squares and sums would overflow."""


def default_names(runs: Sequence[StoredRun]) -> list[str]:
    """List the names of the returns that these runs logged."""
    return [name for name in _TITLES if any(_matching(run, name) for run in runs)]


@figures.styled()
def draw(runs: Sequence[StoredRun], names: Sequence[str] = ()) -> Figure:
    """A row for each env and a panel for each name, with a line for each group of seeds."""
    if not runs:
        raise UsageError("No run has started yet, so there is nothing to draw.")
    logged = sorted({name for run in runs for name in run.metrics})
    for name in names:
        if not any(_matching(run, name) for run in runs):
            hint = suggestion(name, logged) or f" They logged: {', '.join(logged) or 'nothing'}."
            raise UsageError(f"No run logged {name!r}.{hint}")
    names = names or default_names(runs) or ["episode/return"]
    by_task: dict[str, list[Group]] = {}
    for each in group(runs):
        by_task.setdefault(each.task, []).append(each)
    rows = list(by_task.values())[:_MOST_ROWS]
    lines = sum(min(len(groups), _MOST_LINES) for groups in rows)
    size = max(7.5, 5.5 * len(names)), 3.9 * len(rows) + 0.12 * lines
    figure = Figure(size, dpi=130, layout="constrained")
    if len(rows) < len(by_task):
        figure.suptitle(f"The first {len(rows)} of {len(by_task):,} envs")
    for groups, row in zip(rows, figure.subfigures(len(rows), squeeze=False).flat, strict=True):
        _draw_row(row, groups, names)
    return figure


def _draw_row(row: SubFigure, groups: list[Group], names: Sequence[str]) -> None:
    alone = groups[0].runs[0] if len(groups) == len(groups[0].runs) == 1 else None
    returns_only = all(name in _TITLES for name in names)
    panels = row.subplots(1, len(names), sharex=True, squeeze=False)[0]
    styles = itertools.cycle(itertools.product(("-", "--", ":", "-."), _COLOURS))
    style_of: dict[str, tuple[str, str]] = {}
    legend: dict[str, Line2D] = {}
    for panel, name in zip(panels, names, strict=True):
        for each in groups[:_MOST_LINES]:
            found = [_matching(run, name) for run in each.runs]
            seeds = f" ({len(found)} seeds)" if len(found) > 1 else ""
            for player in list({key: 0 for series in found for key in series})[:_MOST_LINES]:
                label = ", ".join(filter(None, ["" if alone else each.method + seeds, player]))
                if not label and len(found[0]) > 1:
                    label = name
                style_of[label] = style_of.get(label) or next(styles)
                lines = [series[player] for series in found if player in series]
                legend[label] = _draw_line(panel, lines, *style_of[label], raw=alone is not None)
                if alone and name == "eval/return" and player == _kept_by(alone, found[0]):
                    legend |= _mark_kept(panel, alone, lines[0])
        if not panel.lines:
            panel.text(0.5, 0.5, "Nothing logged", ha="center", transform=panel.transAxes)
        panel.set(title=_TITLES.get(name, name), xlabel="Env steps")
        panel.grid(alpha=0.25)
        panel.set_xlim(left=0)
        panel.xaxis.set_major_formatter(EngFormatter(sep=""))
    panels[0].set_ylabel("Return" if returns_only else "")
    if alone:
        title = [groups[0].method, groups[0].task, f"seed {alone.config.seed}"]
    else:
        banded = any(len(each.runs) > 1 for each in groups)
        title = [groups[0].task, "mean over seeds, with the lowest and highest" if banded else ""]
    if len(groups) > _MOST_LINES:
        title.append(f"the first {_MOST_LINES} of {len(groups):,} settings")
    row.suptitle("  ·  ".join(_shortened(part) for part in title if part))
    # A leading space keeps matplotlib from hiding a name that starts with an underscore.
    if shown := [(f" {_shortened(label)}", line) for label, line in legend.items() if label]:
        labels, handles = zip(*shown, strict=True)
        columns = max(1, min(len(shown), 55 * len(names) // (8 + max(map(len, labels)))))
        row.legend(handles, labels, loc="outside lower center", ncols=columns)


def _shortened(label: str) -> str:
    """Shorten a label so that it leaves room for the curves."""
    label, half = printable(label), _LONGEST_LABEL // 2
    return label if len(label) <= _LONGEST_LABEL else f"{label[:half]}…{label[-half:]}"


def _draw_line(panel: Axes, lines: list[Series], dashes: str, colour: str, raw: bool) -> Line2D:
    steps, table = aligned(lines)
    if raw and len(lines[0].steps) > 100:
        every = slice(None, None, len(lines[0].steps) // 5000 + 1)
        points = lines[0].steps[every], lines[0].values[every]
        panel.scatter(*points, s=5, color=colour, alpha=0.2, linewidths=0)
    if len(lines) > 1:
        low, high = np.nanmin(table, axis=0), np.nanmax(table, axis=0)
        panel.fill_between(steps, low, high, color=colour, alpha=0.16, linewidth=0)
    marker = "o" if len(steps) <= 40 else ""
    mean = np.nanmean(table, axis=0)
    return panel.plot(steps, mean, color=colour, ls=dashes, marker=marker, ms=3.5, lw=1.8)[0]


def _kept_by(run: StoredRun, lines: dict[str, Series]) -> str:
    """Return the key in `lines` of the `Evaluate` hook that chose the kept agent."""
    if len(lines) == 1:
        return next(iter(lines))
    return str(run.summary.get("kept_by")).removeprefix("eval").removeprefix("/")


def _mark_kept(panel: Axes, run: StoredRun, series: Series) -> dict[str, Line2D]:
    step = (run.summary.get("best") or {}).get("step")
    if step is None or not (at := series.steps == step).any():
        return {}
    star = panel.plot(step, series.values[at][-1], "*", ms=15, color=_COLOURS[1], clip_on=False)
    return {f"Kept agent, from step {step:,}": star[0]}


def aligned(lines: Sequence[Series]) -> tuple[np.ndarray, np.ndarray]:
    """Put smoothed lines on common steps, a row for each, with NaN outside a line's own range."""
    smooth = [_smoothed(line) for line in lines]
    steps = np.unique(np.concatenate([line.steps for line in smooth]))
    if len(steps) > _POINTS:
        steps = steps[np.linspace(0, len(steps) - 1, _POINTS).round().astype(int)]
    rows = [np.interp(steps, line.steps, line.values, np.nan, np.nan) for line in smooth]
    return steps, np.array(rows)


def _smoothed(line: Series) -> Series:
    """Keep one value a step. A long series is averaged over the latest thirtieth of the run."""
    steps = np.unique(line.steps)
    span, least = (steps[-1] / 30, 10) if len(line.steps) > 100 else (0, 1)
    last = np.searchsorted(line.steps, steps, "right")
    first = np.searchsorted(line.steps, steps - span, "left")
    first = np.minimum(first, np.maximum(last - least, 0))
    sums = np.concatenate([[0], np.cumsum(line.values)])
    return Series(steps, (sums[last] - sums[first]) / (last - first))


def _matching(run: StoredRun, name: str) -> dict[str, Series]:
    """Find the finite series logged as `name`, keyed by evaluation and player, or by ""."""
    head, _, tail = name.partition("/")
    # Further Evaluate hooks log eval/NAME/return. The episodes of a nested run are not theirs.
    middle = "(?:(?!episode/)(.+?)/)??" if head == "eval" and tail else "()"
    pattern = f"{re.escape(head)}{'/' * bool(tail)}{middle}{re.escape(tail)}(?:/(.+))?"
    found = {}
    for logged, series in run.metrics.items():
        match = re.fullmatch(pattern, logged, re.DOTALL)
        if match and (finite := np.abs(series.values) < LARGEST).any():
            key = ", ".join(filter(None, match.groups()))
            found[key] = Series(series.steps[finite], series.values[finite])
    return found
