"""State columns that hold text, such as "auto" and "manual", and their one-hot form."""

from __future__ import annotations

import re
from collections.abc import Sequence

import numpy as np

from rlcore._base import limits
from rlcore._base.checks import UsageError
from rlcore.data.columns import WORDS
from rlcore.offline.loaders import cells
from rlcore.offline.loaders.table import Table, polars

_MEASURE = re.compile(r"\W{0,2}\d[\d.,]*(\D*)")


class Texts:
    """The labels of each state column, over all the files of a log."""

    def __init__(self) -> None:
        self._labels: dict[int, dict[str, str]] = {}  # By column: each tidy form's first spelling.
        self._numeric: dict[int, object] = {}  # By column: a file in which it holds numbers.

    def codes(self, log: Table, column: int, place: int) -> np.ndarray | None:
        """For the state's column at `place`, each cell's label as a number; None if it has none."""
        if (found := _labels_in(log, column)) is None:
            self._numeric[place] = log.path
            return None
        known, pl = self._labels.setdefault(place, {}), polars()
        for form, spelling in found.values():
            known.setdefault(form, spelling)
        if len(known) > limits.LABELS:
            raise UsageError(
                f"{log.path}: the column {log.names[column]!r} holds more than the limit of "
                f"{limits.LABELS} different texts. Leave it out of the state, or group them."
            )
        numbers = {form: _code(i) for i, form in enumerate(known)}
        table = {cell: numbers[form] for cell, (form, _) in found.items()}
        text = log.cells(column).cast(pl.String)
        codes = text.replace_strict(table, default=None, return_dtype=pl.Float64)
        return np.asarray(codes.to_numpy(), float)

    def settle(self, names: Sequence[str]) -> dict[int, list[str]]:
        """The sorted labels of each text column. Those such as on and off are numbers."""
        found = {}
        for place, known in sorted(self._labels.items()):
            if not known.keys() <= WORDS.keys() | {"none"}:
                found[place] = [known[form] for form in sorted(known)]
            if place in self._numeric and place in found:
                raise UsageError(
                    f"The column {names[place]!r} holds numbers in {self._numeric[place]}, and "
                    f"text such as {next(iter(known.values()))!r} elsewhere. Keep to one kind."
                )
        return found

    def expanded(self, states: np.ndarray, labels: dict[int, list[str]]) -> np.ndarray:
        """`states`, with each column of codes as one-hot entries. NaN stays NaN."""
        for place in sorted(self._labels, reverse=True):
            column, forms = states[:, place : place + 1], list(self._labels[place])
            if place in labels:
                codes = [_code(forms.index(form)) for form in sorted(forms)]
                entries = np.where(np.isnan(column), np.nan, column == codes).astype(np.float32)
            else:
                entries = column.copy()
                for i, form in enumerate(forms):
                    entries[column == _code(i)] = float(WORDS.get(form, "nan"))
            states = np.hstack([states[:, :place], entries, states[:, place + 1 :]])
        return states


def _code(index: int) -> float:
    """A label's stand-in among float32 readings. Another file may hold 0 and 1 in that column."""
    return -(2.0**100) * (index + 1)


def _labels_in(log: Table, column: int) -> dict[str, tuple[str, str]] | None:
    """Each different cell's tidy form and spelling; None if any cell is meant as a value."""
    pl, series = polars(), log.cells(column)
    if series.dtype not in (pl.String, pl.Categorical, pl.Enum):
        return None
    for some in (series.head(100), series):  # A column of numbers shows itself at once.
        distinct = some.cast(pl.String).drop_nulls().unique(maintain_order=True)
        distinct = distinct.head(100 * limits.LABELS)
        found = {}
        for cell, form in zip(distinct, cells.tidy(distinct), strict=True):
            form = "none" if cell.strip().lower() == "none" else form  # As in "Alarm: none".
            if form is None or form.lstrip("+-") in ("inf", "infinity"):
                continue
            if form not in WORDS and cells.looks_like_value(form):
                return None
            # A stop at the end is a slip of the hand, and makes no other label.
            found[cell] = form.rstrip(".,;:") or form, cell.strip()
    units = {(m := _MEASURE.fullmatch(form)) and m[1] for form, _ in found.values()}
    are_measures = len(units) == 1 and None not in units  # Such as "12.5 bar".
    return None if are_measures or not found else found
