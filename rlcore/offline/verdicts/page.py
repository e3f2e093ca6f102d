"""A verdict as an HTML page."""

from __future__ import annotations

import warnings
from collections.abc import Iterator

from rlcore._base import figures, pages
from rlcore._base.pages import Section
from rlcore.offline.verdicts import pictures, wording
from rlcore.offline.verdicts.findings import Examples, Findings

_TEXT_COLOURS = pictures.COLOURS | {wording.UNKNOWN: "#5c626e"}  # The lines' grey is too pale.
_LIMITS = "The log can't show a plant that has changed since, or what happens outside its range."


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
        accent=pictures.COLOURS[tone],
        colours=_TEXT_COLOURS,
    )


def _sections(findings: Findings) -> Iterator[Section]:
    header, *rows = wording.table(findings)
    yield Section(
        title="Each policy beside the log",
        figure=pictures.values(findings),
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
            figure=pictures.rollouts(examples, found.traces),
            alt=f"Rollouts of {name} over logged ones",
        )
    if (errors := pictures.errors(findings, examples)) is not None:
        yield Section(
            title="How far ahead the model is right",
            introduction=(
                "The model's error over many steps from the logged starts, in each column's own "
                "units. A clone of the logged behaviour acts, and nothing corrects the model."
            ),
            figure=errors,
            alt="The model's error against the steps ahead",
        )
