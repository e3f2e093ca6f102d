"""The content of `rlcore report`: runs compared by their scores, as text and as a page."""

import itertools
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from rich.cells import cell_len

from rlcore._base import figures, pages
from rlcore._base.checks import UsageError, suggestion
from rlcore._base.escaping import printable
from rlcore._base.pages import Section
from rlcore.experiments.recipes import values
from rlcore.experiments.reports import estimates
from rlcore.experiments.reports.estimates import Scores, Statistic
from rlcore.experiments.runs import curves, folder, formats, groups, mistakes
from rlcore.experiments.runs.folder import StoredRun
from rlcore.hooks.progress import short

_MEANINGS = {
    "final": "the final agent's score on unseen episodes",
    "best": "the kept agent's score on unseen episodes",
    "seconds": "the seconds of training",
    "steps": "the steps of training",
}
_ALL_PAIRS_UP_TO = 5


def _as_text(table: Section) -> str:
    columns = zip(table.header, *table.rows, strict=True)
    rule = ["-" * min(max(map(cell_len, column)), 60) for column in columns]
    lines = aligned([table.header, rule, *table.rows], table.numeric)
    return "\n".join([printable(table.title), *lines, *table.notes])


def aligned(rows: Sequence[Sequence[str]], numeric: Sequence[int]) -> Iterator[str]:
    """Pad rows into lines for a terminal, with the `numeric` columns aligned to the right."""
    rows = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(cell_len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        pads = [" " * (width - cell_len(cell)) for cell, width in zip(row, widths, strict=True)]
        padded = (pads[i] + cell if i in numeric else cell + pads[i] for i, cell in enumerate(row))
        yield "  ".join(padded).rstrip()


class Comparison:
    """The comparison of the runs in some folders.

    Args:
        lower_is_better: By default it is, for a metric whose name ends in `loss`.

    Attributes:
        runs: All that can be read.
        damaged: What is wrong with each of the others.
        counted: The finished ones that have a score, each seed once.
        headline: What was counted, and how.
        results: The tables of scores and of the probability of improvement.
        details: The tables of the settings that differ, and of the trials left out.
    """

    def __init__(
        self, folders: Sequence[Path], metric: str = "final", lower_is_better: bool | None = None
    ) -> None:
        self.folders, self.metric = folders, metric
        is_lower = metric.endswith("loss") if lower_is_better is None else lower_is_better
        self.runs, self.damaged = folder.readable_runs(folders)
        self._logs = {r.path: why for r in self.runs if (why := r.pass_over_damaged_metrics())}
        self._unread = [[self._name(path), why] for path, why in self._logs.items()]
        self._require_metric()
        self.counted: list[StoredRun] = []
        self._left_out = [[self._name(path), "damaged", why] for path, why in self.damaged.items()]
        self._left_out += self._not_started()

        grouped, tasks = groups.group(self.runs), dict[str, dict[str, np.ndarray]]()
        for group in grouped:
            if scores := self._scores(group):
                tasks.setdefault(group.task, {})[group.method] = np.array(scores)
        self.results: list[Section] = []
        for task, methods in tasks.items():
            self.results += _compare(task, {m: [methods[m]] for m in methods}, is_lower)
        self.results += _overall(tasks, is_lower)

        meaning = _MEANINGS.get(metric, f"the last logged {metric}")
        if judged := [run for run in self.runs if run.summary.get("estimate")]:
            self.results.append(self._verdicts(judged))
            if metric == "final" and not any(run.summary["final"]["episodes"] for run in judged):
                meaning = "the value that the log supports, where its checks pass"
        self.headline = (
            f"{len(self.counted)} of {len(self.counted) + len(self._left_out)} runs, compared by "
            f"{meaning}. {'Lower' if is_lower else 'Higher'} is better. "
            "Brackets hold 95% bootstrap intervals."
        )

        left_out = sorted(self._left_out, key=lambda row: folder.natural_order(row[0]))
        details = (
            _differing_settings(grouped),
            Section("Failed, unfinished and uncounted runs", ["Run", "Status", "Why"], left_out),
            Section("Damaged logs and lists, left out", ["Where", "Why"], self._unread),
        )
        self.details = [table for table in details if table.rows]

    def __str__(self) -> str:
        return "\n\n".join([self.headline, *map(_as_text, self.results + self.details)])

    def page(self) -> str:
        """Return an HTML page with the curves, the tables and the settings that all runs share."""
        title = ", ".join(home.resolve().name for home in self.folders)
        sections = self.results + self.details
        if self.runs:
            sections = [self._curves(), *sections, _shared_settings(self.runs)]
        return pages.render("report", title, self.headline, sections, advise=figures.print_advice)

    def _curves(self) -> Section:
        runs = self.counted or self.runs
        names = curves.default_names(runs)
        if self.metric not in names and any(self.metric in run.metrics for run in runs):
            names = [*names[-1:], self.metric]
        if not names and runs[0].config.is_offline:  # With no simulator there are no returns.
            if not any("train/loss" in run.metrics for run in runs):
                return Section()
            names = ["train/loss"]
        figure = curves.draw(runs, names)
        return Section(figure=figure, alt="Learning curves, with a band over the seeds")

    def _require_metric(self) -> None:
        if self.metric not in _MEANINGS:
            known = [*_MEANINGS, *sorted({name for run in self.runs for name in run.metrics})]
            if self.metric not in known:
                hint = suggestion(self.metric, known) or f" There are: {', '.join(known)}."
                unread = "".join(f"\n{why}" for why in self._logs.values())
                raise UsageError(f"There is no metric {self.metric!r}.{hint}{unread}")

    def _score(self, run: StoredRun) -> float | None:
        if self.metric in ("final", "best"):
            return run.score(self.metric)
        if self.metric in _MEANINGS:
            return run.summary.get(self.metric)
        if (series := run.metrics.get(self.metric)) is None:
            return None
        with np.errstate(all="ignore"):
            return float(series.values[series.steps == series.steps[-1]].mean())

    def _scores(self, group: groups.Group) -> list[float]:
        scores: dict[int, float] = {}
        for run in group.runs:
            if (status := run.summary["status"]) != "finished":
                reason = str(run.summary.get("error") or "")
            elif run.summary["pruned"]:
                reason = "It was pruned."
            elif (score := self._score(run)) is None or not abs(score) < curves.LARGEST:
                reason = f"It has no finite {self.metric!r}; --metric picks another."
                if self.metric not in _MEANINGS:
                    reason = self._logs.get(run.path, reason)
            elif self.metric == "final" and run.doubts:
                reason = f"Its estimate is not trusted. {run.doubts[0]}"
            elif run.config.seed in scores:
                reason = "It repeats another run's settings and seed."
            else:
                scores[run.config.seed] = score
                self.counted.append(run)
                continue
            self._left_out.append([self._name(run.path), status, reason])
        return list(scores.values())

    def _not_started(self) -> Iterator[list[str]]:
        for file in sorted({file for home in self.folders for file in home.rglob(folder.SWEEP)}):
            try:
                trials = [file.parent / name for name in formats.read_stamped(file)["trials"]]
            except (UsageError, OSError) as error:
                self._unread.append([self._name(file), mistakes.describe(error)])
                continue
            for trial in trials:
                if trial not in self.damaged and not os.path.exists(trial / folder.CONFIG):
                    yield [self._name(trial), "not started", ""]

    def _name(self, path: Path) -> str:
        inside = len(self.folders) == 1 and self.folders[0] in path.parents
        return (path.relative_to(self.folders[0]) if inside else path).as_posix()

    def _verdicts(self, runs: list[StoredRun]) -> Section:
        rows = []
        for run in runs:
            found = run.summary["estimate"]
            low, high, logged = found["low"], found["high"], found["behaviour_value"]
            word = "better" if low > logged else "worse" if high < logged else "no clear difference"
            shown = _shown(Statistic(found["value"], (low, high))), short(logged)
            rows.append([self._name(run.path), *shown, word if found["trusted"] else "can't tell"])
        note = (
            "`rlcore assess` picks one of the runs that load the log in the same way, and draws "
            "what each would do."
        )
        header = ["Run", "Value", "The log", "Verdict"]
        return Section("Verdicts from the log", header, rows, numeric=(1, 2), notes=[note])


def _differing_settings(grouped: list[groups.Group]) -> Section:
    names, rows = groups.differing([group.runs[0].config for group in grouped]), []
    for group in grouped if names else ():
        settings = group.runs[0].config.described()
        rows.append([group.method, *(values.text(settings.get(name, "")) for name in names)])
    return Section("Settings that differ", ["Setting", *names], rows)


def _shared_settings(runs: list[StoredRun]) -> Section:
    first, *others = (run.config.described() for run in runs)
    shared = (item for item in first.items() if all(item in other.items() for other in others))
    rows = sorted([name, values.text(value)] for name, value in shared)
    return Section("Settings that all runs share", ["Name", "Value"], rows, is_folded=True)


def _compare(
    task: str, methods: dict[str, Scores], lower_is_better: bool, *notes: str
) -> Iterator[Section]:
    iqms = {method: estimates.interquartile_mean(scores) for method, scores in methods.items()}
    ranked = sorted(methods, key=lambda method: iqms[method].value, reverse=not lower_is_better)
    rows = [
        [m, str(sum(map(len, methods[m]))), _shown(estimates.mean(methods[m])), _shown(iqms[m])]
        for m in ranked
    ]
    place = f" on {task}" if task else ""
    header = ["Setting", "Runs", "Mean", "Interquartile mean"]
    yield Section(f"Scores{place}", header, rows, numeric=(1, 2, 3), notes=notes)
    pairs = list(itertools.combinations(ranked, 2))
    if len(ranked) > _ALL_PAIRS_UP_TO:
        pairs = pairs[: len(ranked) - 1]
    contests = [(b, a) for a, b in pairs] if lower_is_better else pairs
    chances = [estimates.probability_of_improvement(methods[a], methods[b]) for a, b in contests]
    if pairs:
        rows = [[*pair, _shown(chance, ".2f")] for pair, chance in zip(pairs, chances, strict=True)]
        side = "below" if lower_is_better else "above"
        header = ["A", "B", f"P(a run of A scores {side} one of B)"]
        yield Section(f"Probability of improvement{place}", header, rows, numeric=(2,))


def _overall(tasks: dict[str, dict[str, np.ndarray]], lower_is_better: bool) -> Iterator[Section]:
    """Compare the methods that ran on every task, over all the tasks together."""
    everywhere = [m for m in next(iter(tasks.values()), {}) if all(m in t for t in tasks.values())]
    if len(tasks) < 2 or not everywhere:
        return
    scaled: dict[str, list[np.ndarray]] = {method: [] for method in everywhere}
    for methods in tasks.values():
        pooled = np.concatenate([methods[method] for method in everywhere])
        for method in everywhere:
            scaled[method].append((methods[method] - pooled.min()) / (np.ptp(pooled) or 1))
    note = "Each env's scores are scaled so that its lowest run is 0 and its highest is 1."
    yield from _compare(f"all {len(tasks)} envs", dict(scaled), lower_is_better, note)


def _shown(estimate: Statistic, form: str | None = None) -> str:
    value, *ends = (
        short(number) if form is None else format(number, form)
        for number in (estimate.value, *(estimate.interval or ()))
    )
    return f"{value} [{ends[0]}, {ends[1]}]" if ends else value
