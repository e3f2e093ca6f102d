"""A comparison of runs as an HTML page."""

from rlcore._base import figures, pages
from rlcore._base.pages import Section
from rlcore.experiments.recipes import values
from rlcore.experiments.reports.comparison import Comparison
from rlcore.experiments.runs import curves, groups


def page(report: Comparison) -> str:
    """Return the page: the curves, the tables, and the settings that all runs share."""
    title = ", ".join(folder.resolve().name for folder in report.folders)
    tables = [
        Section(title=t.title, header=t.header, rows=t.rows, numeric=t.numeric, notes=[t.note])
        for t in (*report.results, *report.details)
    ]
    sections = [_curves(report), *tables, _shared_settings(report)]
    return pages.render("report", title, report.headline, sections, advise=figures.print_advice)


def _curves(report: Comparison) -> Section:
    if not (runs := report.counted or report.runs):
        return Section()
    names = curves.default_names(runs)
    if report.metric not in names and any(report.metric in run.metrics for run in runs):
        names = [*names[-1:], report.metric]
    if not names and runs[0].config.is_offline:  # With no simulator there are no returns.
        if not any("train/loss" in run.metrics for run in runs):
            return Section()
        names = ["train/loss"]
    figure = curves.draw(runs, names)
    return Section(figure=figure, alt="Learning curves, with a band over the seeds")


def _shared_settings(report: Comparison) -> Section:
    if not report.runs:
        return Section()
    first, *others = (groups.described(run.config) for run in report.runs)
    rows = [
        [name, values.text(value)]
        for name, value in sorted(first.items())
        if all(name in other and other[name] == value for other in others)
    ]
    title = "Settings that all runs share"
    return Section(title=title, is_folded=True, header=["Name", "Value"], rows=rows)
