"""The picture that `rlcore data` draws."""

import itertools
import math
import textwrap
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from rlcore._base import figures
from rlcore.experiments.reports.data_report import DataColumn, DataReport

_MOST_PANELS, _ACROSS, _BINS = 12, 3, 600
_COLOURS = {"state": "#2b6cb0", "action": "#dd6b20", "reward": "#2f855a"}
_GREY = "#718096"


@figures.styled()
def save(report: DataReport, path: Path) -> None:
    """Draw the returns, lengths and drops, and each column by row."""
    numeric = (column for column in report.columns if column.values is not None)
    drawable = [column for column in numeric if column.role.rstrip("?") not in ("time", "episode")]
    chosen = _choose(drawable)
    above = _ACROSS * (report.dataset is not None)
    rows = max(math.ceil((above + len(chosen)) / _ACROSS), 1)
    figure = Figure((13, 0.5 + 2.5 * rows), dpi=110, layout="constrained")
    more = f" ({len(chosen)} of {len(drawable)} columns)" * (len(chosen) < len(drawable))
    figure.suptitle(report.title[-100:] + more)
    panels = [figure.add_subplot(rows, _ACROSS, i + 1) for i in range(above + len(chosen))]
    if above:
        _draw_episodes(report, *panels[:above])
    for panel, column in zip(panels[above:], chosen, strict=True):
        _draw_column(panel, column)
    figures.save(figure, path)


def _choose(columns: list[DataColumn]) -> list[DataColumn]:
    """Choose the columns to draw. If there are too many, take the first few of each role."""
    counters = {column.role: itertools.count() for column in columns}
    ranks = [next(counters[column.role]) for column in columns]
    return [columns[i] for i in sorted(np.argsort(ranks, kind="stable")[:_MOST_PANELS])]


def _draw_episodes(report: DataReport, returns: Axes, lengths: Axes, drops: Axes) -> None:
    data = report.dataset
    assert data is not None
    unit = "episodes" if data.has_episodes else "unbroken stretches"
    if report.has_rewards:
        _histogram(returns, data.episode_returns(), _COLOURS["reward"])
        returns.set(xlabel="return", ylabel=unit)
    else:
        returns.text(0.5, 0.5, "no reward column", ha="center", color=_GREY)
        returns.axis("off")
    returns.set_title("Returns")
    _histogram(lengths, data.episode_lengths, _GREY)
    lengths.xaxis.set_major_locator(MaxNLocator(4, integer=True))
    lengths.set(title="Lengths", xlabel="steps", ylabel=unit)
    counts = {"kept": len(data)} | data.dropped
    labels = [textwrap.fill(label, 26) for label in counts]
    colours = [_GREY] + ["#c53030"] * len(data.dropped)
    bars = drops.barh(labels, list(counts.values()), color=colours)
    drops.bar_label(bars, [f"{count:,}" for count in counts.values()], padding=3)
    drops.set(title="Rows kept and dropped", xticks=[], xlim=(0, 1.35 * max(counts.values())))
    drops.set_ylim(max(len(counts), 3) - 0.5, -0.5)


def _histogram(panel: Axes, values: np.ndarray, colour: str) -> None:
    low, high = float(values.min()), float(values.max())
    pad = 0.0 if high - low > 1e-9 * abs(high) else max(1.0, 0.1 * abs(high))
    panel.hist(values, bins=25, range=(low - pad, high + pad), color=colour)
    panel.xaxis.set_major_locator(MaxNLocator(4))  # More labels of many digits would collide.
    panel.yaxis.set_major_locator(MaxNLocator(5, integer=True))


def _draw_column(panel: Axes, column: DataColumn) -> None:
    assert column.values is not None
    values = np.where(np.isfinite(column.values), column.values, np.nan).astype(float)
    colour = _COLOURS.get(column.role.rstrip("?"), _GREY)
    if len(values) <= 5 * _BINS:
        panel.plot(values, color=colour, linewidth=0.8, marker="." * (len(values) < 50))
    else:  # A band from each bin's least to its greatest value keeps the outliers in view.
        starts = np.linspace(0, len(values), _BINS, endpoint=False).astype(int)
        low, high = np.fmin.reduceat(values, starts), np.fmax.reduceat(values, starts)
        sums = np.add.reduceat(np.nan_to_num(values), starts)
        known = np.add.reduceat(~np.isnan(values), starts)
        means = sums / np.where(known, known, np.nan)
        panel.fill_between(starts, low, high, color=colour, alpha=0.25, linewidth=0)
        panel.plot(starts, means, color=colour, linewidth=0.8)
    role = f" ({column.role})" if column.role else ""
    panel.set(title=column.name[:40] + role, xlabel="row")
    panel.xaxis.set_major_locator(MaxNLocator(5, integer=True))
