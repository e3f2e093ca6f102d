"""`load_runs`: stored runs as plain columns."""

import csv
import io
import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from rlcore._base.escaping import escaped_cell
from rlcore._base.files import PathLike, write_bytes
from rlcore.experiments.recipes import values
from rlcore.experiments.runs.folder import StoredRun, find_runs, readable_runs

Columns = dict[str, list[Any]]
_OF_METRICS = ("step", "name", "value")


def load_runs(folders: PathLike | Iterable[PathLike], *, metrics: bool = False) -> Columns:
    """The runs in one or several folders, at any depth, as columns for a data frame.

    The columns are `run` (its folder), `recipe`, `seed`, `status`, `steps_done`, `seconds`,
    `final_score`, `best_score` and `error`, then one for each setting. What is missing is None.
    A run that can't be read has the status "damaged"; with `metrics`, it is an error.

    Args:
        folders: Run folders, or folders that hold them.
        metrics: Give a row for each logged number, not each run, with `step`, `name` and `value`.
    """
    paths = [folders] if isinstance(folders, str | os.PathLike) else folders
    if not metrics:
        return columns_of(*readable_runs(paths))
    by_run = columns_of(runs := find_runs(paths), {})
    long: Columns = {name: [] for name in (*by_run, *_OF_METRICS)}
    for index, run in enumerate(runs):
        for logged, series in run.metrics.items():
            for name, column in by_run.items():
                long[name] += [column[index]] * len(series.steps)
            long["step"] += series.steps.astype(int).tolist()
            long["name"] += [logged] * len(series.steps)
            long["value"] += series.values.tolist()
    return long


def columns_of(runs: Sequence[StoredRun], damaged: Mapping[Path, str]) -> Columns:
    """A row for each run, and then one for each that is damaged."""
    columns: Columns = {
        "run": [str(run.path) for run in runs],
        "recipe": [run.config.name for run in runs],
        "seed": [run.config.seed for run in runs],
        "status": [run.summary["status"] for run in runs],
        "steps_done": [run.summary.get("steps") for run in runs],
        "seconds": [run.summary.get("seconds") for run in runs],
        "final_score": [run.score("final") for run in runs],
        "best_score": [run.score("best") for run in runs],
        "error": [run.summary.get("error") for run in runs],
    }
    if any(estimates := [run.summary.get("estimate") for run in runs]):
        columns["trusted"] = [estimate and estimate["trusted"] for estimate in estimates]
    for name in dict.fromkeys(name for run in runs for name in run.config.settings):
        column = _of_one_type([run.config.settings.get(name) for run in runs])
        columns[f"settings.{name}" if name in (*columns, *_OF_METRICS) else name] = column
    for path, why in damaged.items():
        for name, column in columns.items():
            column.append({"run": str(path), "status": "damaged", "error": why}.get(name))
    return columns


def _of_one_type(column: list[Any]) -> list[Any]:
    """Give a column one type, as data frames need. Lists and mixed values become text."""
    kinds = {type(cell) for cell in column if cell is not None}
    if len(kinds) == 1 and not kinds & {list, dict}:
        return column
    are_numbers = kinds == {int, float} and all(abs(c) < 2**63 for c in column if type(c) is int)
    convert = float if are_numbers else values.text
    return [None if cell is None else convert(cell) for cell in column]


def write_csv(columns: Columns, path: Path) -> None:
    """Write the columns so that a spreadsheet shows users' text, and never runs it as a formula."""
    writer = csv.writer(text := io.StringIO())
    for row in [columns, *zip(*columns.values(), strict=True)]:
        writer.writerow(escaped_cell(cell) if isinstance(cell, str) else cell for cell in row)
    write_bytes(path, text.getvalue().encode(errors="backslashreplace"))
