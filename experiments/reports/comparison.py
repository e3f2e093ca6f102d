"""The content of `rlcore report`: runs compared by their scores, as tables of text."""

import dataclasses
import itertools
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from rich.cells import cell_len

from rlcore._base.checks import UsageError, suggestion
from rlcore._base.escaping import printable
from rlcore.experiments.recipes import values
from rlcore.experiments.reports import estimates
from rlcore.experiments.reports.estimates import Scores, Statistic
from rlcore.experiments.runs import folder, groups
from rlcore.experiments.runs.curves import LARGEST
from rlcore.experiments.runs.folder import StoredRun
from rlcore.experiments.runs.mistakes import describe

_MEANINGS = {
    "final": "the final agent's score on unseen episodes",
    "best": "the kept agent's score on unseen episodes",
    "seconds": "the seconds of training",
    "steps": "the steps of training",
}
_ALL_PAIRS_UP_TO = 5


@dataclasses.dataclass(frozen=True)
class TextTable:
    """A titled table. `numeric` holds the indices of the columns that are numbers."""

    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    numeric: Sequence[int] = ()
    note: str = ""

    def __str__(self) -> str:
        columns = zip(self.header, *self.rows, strict=True)
        rule = ["-" * min(max(map(cell_len, column)), 60) for column in columns]
        lines = aligned([self.header, rule, *self.rows], self.numeric)
        return "\n".join([printable(self.title), *lines, *filter(None, [self.note])])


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
        results: The tables of scores and of the probability of improvement.
        details: The tables of the settings that differ, and of the trials left out.
    """

    def __init__(
        self, folders: Sequence[Path], metric: str = "final", lower_is_better: bool | None = None
    ) -> None:
        self.folders, self.metric = folders, metric
        is_lower = metric.endswith("loss") if lower_is_better is None else lower_is_better
        self.lower_is_better = is_lower
        self.runs, self.damaged = folder.sound_runs(folders)
        self._logs = {
            run.path: why for run in self.runs if (why := run.pass_over_damaged_metrics())
        }
        self._unread = [[self._name(path), why] for path, why in self._logs.items()]
        self.meaning = _MEANINGS.get(metric, f"the last logged {metric}")
        judged = [run for run in self.runs if run.summary.get("estimate")]
        if metric == "final" and judged and not any(r.summary["final"]["episodes"] for r in judged):
            self.meaning = "the value that the log supports, where its checks pass"
        self._require_metric()
        self.counted: list[StoredRun] = []
        self._left_out = [[self._name(path), "damaged", why] for path, why in self.damaged.items()]
        self._left_out += self._not_started()
        self._groups = groups.group(self.runs)
        tasks: dict[str, dict[str, np.ndarray]] = {}
        for group in self._groups:
            if scores := self._scores(group):
                tasks.setdefault(group.task, {})[group.method] = np.array(scores)
        self.results = [
            table
            for task, methods in tasks.items()
            for table in _compare(
                task, {method: [scores] for method, scores in methods.items()}, is_lower
            )
        ]
        self.results += _overall(tasks, is_lower)
        self.results += [self._verdicts(judged)] * bool(judged)
        unread = TextTable("Damaged logs and lists, left out", ["Where", "Why"], self._unread)
        self.details = [
            table for table in (self._settings(), self._missing(), unread) if table.rows
        ]

    @property
    def headline(self) -> str:
        """What was counted, and how."""
        total = len(self.counted) + len(self._left_out)
        return (
            f"{len(self.counted)} of {total} runs, compared by {self.meaning}. "
            f"{'Lower' if self.lower_is_better else 'Higher'} is better. "
            "Brackets hold 95% bootstrap intervals."
        )

    def __str__(self) -> str:
        return "\n\n".join([self.headline, *map(str, [*self.results, *self.details])])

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
            elif (score := self._score(run)) is None or not abs(score) < LARGEST:
                reason = f"It has no finite {self.metric!r}; --metric picks another."
                if self.metric not in _MEANINGS:
                    reason = self._logs.get(run.path, reason)
            elif self.metric == "final" and run.doubts:
                reason = f"The log can't tell. {run.doubts[0]}"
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
                trials = [file.parent / name for name in folder.read_stamped(file)["trials"]]
            except (UsageError, OSError) as error:
                self._unread.append([self._name(file), describe(error)])
                continue
            for trial in trials:
                if trial not in self.damaged and not os.path.exists(trial / folder.CONFIG):
                    yield [self._name(trial), "not started", ""]

    def _name(self, path: Path) -> str:
        inside = len(self.folders) == 1 and self.folders[0] in path.parents
        return (path.relative_to(self.folders[0]) if inside else path).as_posix()

    def _verdicts(self, runs: list[StoredRun]) -> TextTable:
        rows = []
        for run in runs:
            found = run.summary["estimate"]
            value, low, high, logged = (
                found[k] for k in ("value", "low", "high", "behaviour_value")
            )
            known = (
                "better" if low > logged else "worse" if high < logged else "no clear difference"
            )
            shown = _shown(Statistic(value, (low, high))), values.short(logged)
            rows.append([self._name(run.path), *shown, known if found["trusted"] else "can't tell"])
        note = (
            "`rlcore assess` picks one of the runs that load the log in the same way, and draws "
            "what each would do."
        )
        return TextTable(
            "Verdicts from the log", ["Run", "Value", "The log", "Verdict"], rows, (1, 2), note
        )

    def _settings(self) -> TextTable:
        configs = [group.runs[0].config for group in self._groups]
        names = groups.differing(configs)
        rows = [
            [group.method, *(values.text(groups.described(config).get(n, "")) for n in names)]
            for group, config in zip(self._groups, configs, strict=True)
        ]
        return TextTable("Settings that differ", ["Setting", *names], rows if names else [])

    def _missing(self) -> TextTable:
        rows = sorted(self._left_out, key=lambda row: folder.natural_order(row[0]))
        return TextTable("Failed, unfinished and uncounted runs", ["Run", "Status", "Why"], rows)


def _compare(
    task: str, methods: dict[str, Scores], lower_is_better: bool, note: str = ""
) -> Iterator[TextTable]:
    iqms = {method: estimates.interquartile_mean(scores) for method, scores in methods.items()}
    ranked = sorted(methods, key=lambda method: iqms[method].value, reverse=not lower_is_better)
    rows = [
        [m, str(sum(map(len, methods[m]))), _shown(estimates.mean(methods[m])), _shown(iqms[m])]
        for m in ranked
    ]
    place = f" on {task}" if task else ""
    header = ["Setting", "Runs", "Mean", "Interquartile mean"]
    yield TextTable(f"Scores{place}", header, rows, (1, 2, 3), note)
    pairs = list(itertools.combinations(ranked, 2))
    if len(ranked) > _ALL_PAIRS_UP_TO:
        pairs = pairs[: len(ranked) - 1]
    contests = [(b, a) for a, b in pairs] if lower_is_better else pairs
    chances = [estimates.probability_of_improvement(methods[a], methods[b]) for a, b in contests]
    if pairs:
        rows = [[*pair, _shown(chance, ".2f")] for pair, chance in zip(pairs, chances, strict=True)]
        header = [
            "A",
            "B",
            f"P(a run of A scores {'below' if lower_is_better else 'above'} one of B)",
        ]
        yield TextTable(f"Probability of improvement{place}", header, rows, (2,))


def _overall(tasks: dict[str, dict[str, np.ndarray]], lower_is_better: bool) -> Iterator[TextTable]:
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
        values.short(number) if form is None else format(number, form)
        for number in (estimate.value, *(estimate.interval or ()))
    )
    return f"{value} [{ends[0]}, {ends[1]}]" if ends else value
