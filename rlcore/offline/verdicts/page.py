"""A verdict as an HTML page, with its figures."""

import math
import warnings
from collections.abc import Iterator, Sequence

import numpy as np
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from rlcore._base import figures, pages
from rlcore._base.escaping import printable
from rlcore._base.pages import Section
from rlcore.offline.verdicts import wording
from rlcore.offline.verdicts.examples import Examples
from rlcore.offline.verdicts.wording import Findings

_LIMITS = "The log can't show a plant that has changed since, or what happens outside its range."
_COLOURS = {
    wording.BETTER: "#1a7f4b",
    wording.SAME: "#2b6cb0",
    wording.WORSE: "#b7591a",
    wording.UNKNOWN: "#8a8f99",
}
_TEXT_COLOURS = _COLOURS | {wording.UNKNOWN: "#5c626e"}  # The lines' grey is too pale.
_INK, _POLICY, _GIVEN, _BEYOND = "#1c2330", "#2b6cb0", "#b7591a", "#fbe9e7"
_WIDTH, _MOST_READINGS, _MOST_ACTIONS = 10.5, 6, 4


def page(findings: Findings) -> str:
    """Return the page: the advice, each policy's value, the failed checks and the rollouts."""
    if wording.best_of(findings) is not None:
        tone = wording.BETTER
    elif any(found.estimate.trusted for found in findings.policies.values()):
        tone = wording.SAME
    else:
        tone = wording.WORSE
    with figures.styled():
        sections = list(_sections(findings))
    return pages.render(
        "verdict",
        *wording.headline(findings),
        sections,
        advise=warnings.warn,
        accent=_COLOURS[tone],
        colours=_TEXT_COLOURS,
    )


def _sections(findings: Findings) -> Iterator[Section]:
    header, *rows = wording.table(findings)
    yield Section(
        title="Each policy beside the log",
        figure=_values_figure(findings),
        alt="Each policy's value and interval, beside the log's",
        header=header,
        rows=rows,
        numeric=range(1, len(header) - 1),
        notes=findings.notes,
    )
    if failures := list(wording.failed_checks(findings)):
        yield Section(title="Failed checks")
        yield from (Section(subtitle=name, bullets=reasons) for name, reasons in failures)
    if findings.examples is not None:
        yield from _sections_on_the_model(findings, findings.examples)
    yield Section(title="The log", notes=[findings.data, _LIMITS])


def _sections_on_the_model(findings: Findings, examples: Examples) -> Iterator[Section]:
    yield Section(
        title="What each policy would do",
        introduction=(
            "Each is played in the learned model, from where a logged stretch began. Its lines are "
            "the model's members: where they fan out, the model is unsure or the plant is noisy. "
            "A line that levels off far outside the logged range has met the model's own limit, "
            "and the plant would go further."
        ),
    )
    for name in wording.ranked(findings):
        found = findings.policies[name]
        yield Section(
            subtitle=name,
            badge=wording.standing(found.estimate),
            figure=_rollouts_figure(examples, found.traces),
            alt=f"Rollouts of {name} over logged ones",
        )
    if (errors := _errors_figure(findings, examples)) is not None:
        yield Section(
            title="How far ahead the model is right",
            introduction=(
                "The model's error over many steps from the logged starts, in each column's own "
                "units. A clone of the logged behaviour acts, and nothing corrects the model."
            ),
            figure=errors,
            alt="The model's error against the steps ahead",
        )


def _label(name: str) -> str:
    return text if len(text := printable(name)) <= 32 else f"{text[:31]}…"


def _values_figure(findings: Findings) -> Figure:
    """Each policy's value and interval, beside the log's."""
    names, logged = wording.ranked(findings), findings.log.estimate.value
    figure = Figure((_WIDTH, 1.1 + 0.34 * len(names)), layout="constrained")
    panel, each = figure.add_subplot(), [findings.policies[name].estimate for name in names]
    # A runaway's interval would squeeze the ones that matter into a line.
    shown = [e for e in each if e.trusted] or each
    ends = [logged, *(e.low for e in shown), *(e.high for e in shown)]
    pad = 0.35 * (max(ends) - min(ends)) + 0.02 * abs(logged) or 1.0
    low, high = min(ends) - pad, max(ends) + pad
    for row, estimate in enumerate(each):
        colour, value = _COLOURS[wording.standing(estimate)], min(max(estimate.value, low), high)
        style = "-" if estimate.trusted else ":"
        panel.plot([estimate.low, estimate.high], [row, row], style, color=colour, linewidth=2.5)
        marker = "o" if value == estimate.value else "<" if value == low else ">"
        fill = colour if estimate.trusted else "white"
        panel.plot(value, row, marker, color=colour, markerfacecolor=fill, ms=8, clip_on=False)
    panel.axvline(logged, color=_INK, linewidth=1.2)
    caption, above = f"the log: {wording.number(logged)}", ("data", "axes fraction")
    panel.annotate(caption, (logged, 1), (0, 4), above, "offset points", ha="center")
    panel.set_yticks(range(len(names)), list(map(_label, names)))
    panel.set(xlim=(low, high), ylim=(len(names) - 0.4, -0.6), xlabel="value (higher is better)")
    panel.tick_params(axis="y", length=0, pad=10)
    panel.spines["left"].set_visible(False)
    return figure


def _drawn_columns(examples: Examples) -> list[int]:
    """The readings that vary and have no place in another's panel, then the actions."""
    varies = examples.ranges[1] > examples.ranges[0]
    own = [i for i in range(examples.readings) if varies[i] and examples.partners.get(i) is None]
    moves = np.any([np.ptp(trace, axis=0) > 0 for trace in examples.traces], axis=0)
    own = [i for i in own if i not in examples.partners or moves[i]]
    own.sort(key=lambda i: i in examples.partners)
    return [*own[:_MOST_READINGS], *range(examples.readings, len(varies))[:_MOST_ACTIONS]]


def _rollouts_figure(examples: Examples, traces: Sequence[np.ndarray]) -> Figure:
    """A policy's rollouts, over what the log did from the same starts."""
    columns, count = _drawn_columns(examples), len(traces)
    figure = Figure((_WIDTH, 0.9 + 1.45 * len(columns)), layout="constrained")
    grid = figure.subplots(len(columns), count, sharex="col", sharey="row", squeeze=False)
    kinds = ["A poor", "A typical", "A good"] if count == 3 else ["A"] * count
    for panels, column in zip(grid, columns, strict=True):
        look = "steps-post" if column >= examples.readings else "default"
        for panel, logged, played in zip(panels, examples.traces, traces, strict=True):
            panel.plot(played[:, :, column].T, color=_POLICY, lw=1, alpha=0.55, drawstyle=look)
            panel.plot(logged[:, column], color=_INK, linewidth=1.1, drawstyle=look)
            for given in (i for i, partner in examples.partners.items() if partner == column):
                panel.plot(logged[:, given], "--", color=_GIVEN, lw=1.1, drawstyle="steps-post")
        bottom, top = panels[0].get_ylim()
        low, high = examples.ranges[:, column]
        for panel in panels:
            panel.axhspan(min(bottom, low), low, color=_BEYOND, lw=0)
            panel.axhspan(high, max(top, high), color=_BEYOND, lw=0)
        panels[0].set_ylim(bottom, top)
        panels[0].set_ylabel(_label(examples.names[column]).replace(" (", "\n("))
    for place, row in enumerate(examples.rows):
        grid[0, place].set_title(f"{kinds[place]} stretch, from transition {row:,}", fontsize=10)
        grid[-1, place].set_xlabel("steps")
    key = {"logged": Line2D([], [], color=_INK), "this policy": Line2D([], [], color=_POLICY)}
    if given_names := [examples.names[i] for i, p in examples.partners.items() if p in columns]:
        key[", ".join(map(_label, given_names[:3]))] = Line2D([], [], color=_GIVEN, linestyle="--")
    key["never logged"] = Line2D([], [], color=_BEYOND, linewidth=9)
    figure.legend(key.values(), key, loc="outside upper center", ncols=len(key))
    figure.align_ylabels()
    return figure


def _errors_figure(findings: Findings, examples: Examples) -> Figure | None:
    """The model's error against the steps ahead, beside that of assuming no change."""
    readings = (i for i in _drawn_columns(examples) if i < examples.readings)
    columns = [i for i in readings if i not in examples.partners]
    if not columns or findings.foresight is None:
        return None
    across, steps = min(len(columns), 3), 1 + np.arange(findings.foresight.shape[1])
    down = math.ceil(len(columns) / across)
    figure = Figure((_WIDTH, 0.5 + 2.3 * down), layout="constrained")
    for place, column in enumerate(columns):
        panel = figure.add_subplot(down, max(across, 2), place + 1)
        own, none = findings.foresight[:, :, column]
        lines = panel.plot(steps, own, ".-", color=_POLICY, ms=4)
        lines += panel.plot(steps, none, ".:", color=_COLOURS[wording.UNKNOWN], ms=4)
        panel.set(xlabel="steps ahead", ylabel="RMS error", ylim=(0, None))
        panel.set_title(_label(examples.names[column]), fontsize=10)
    figure.legend(lines, ["the model", "assuming no change"], loc="outside upper left", ncols=2)
    return figure
