"""Reading a column's cells as numbers, times, flags or labels. NaN stands for a missing value.

A cell that has a type keeps it, and only text is parsed.
"""

from __future__ import annotations

import datetime as dt
import re
import unicodedata
from collections.abc import Iterable, Sequence
from numbers import Number
from typing import TYPE_CHECKING, Any

import numpy as np

from rlcore._base import limits
from rlcore._base.checks import UsageError
from rlcore.data.columns import WORDS
from rlcore.envs.spaces import Choices
from rlcore.offline.loaders.table import Table, key, polars

if TYPE_CHECKING:
    from polars import Series


# A spreadsheet's errors, in English, German, French, Spanish and Dutch, are missing values too.
_ERRORS = (
    "n/a div/0! value! ref! name? num! null! spill! calc! error! nv wert! bezug! zahl! valeur! "
    "nom? nombre! n/d ¡div/0! ¡valor! ¡ref! ¡num! ¿nombre? n/b deel/0! waarde! verw! naam? getal!"
)
_BLANKS = ("", "na", "n/a", "n.a.", "<na>", "nan", "nat", "null", "none", "-", "--", "?")
_BLANKS += tuple(f"#{error}" for error in _ERRORS.split())  # type: ignore[assignment]
_OTHER = {".": ",", ",": "."}
_NUMBER = re.compile(r"[-+\u2212(]?[.,]?\d[\d.,'\u2019\s]*([eE][-+\u2212]?\d+)?[-)]?")
STAMP = re.compile(
    r"\d{1,4}[-/.: ](\d{1,2}|[A-Za-z]{3,9})[-/.: ]\d[\d\s:.,T+-]*(Z|UTC|[AaPp][Mm])?"
    r"|[A-Za-z]{3,9} \d{1,2},? \d{4}[\d\s:.,]*([AaPp][Mm])?|\d+:\d\d(\.\d+)?"
)
_MEASURE = re.compile(r"\W{0,2}\d[\d.,]*(\D*)")


def _plain(mark: str) -> str:
    """The pattern of a number that has this decimal mark, or none, and no grouping."""
    return rf"^[-+]?(\d+([{mark}]\d*)?|[{mark}]\d+)(e[-+]?\d+)?$"


def _grouped(mark: str) -> str:
    """The pattern of a number that has this decimal mark, or none, and groups of thousands."""
    return rf"^[-+]?[1-9]\d{{0,2}}([{_OTHER[mark]} ']\d{{3}})+([{mark}]\d*)?$"


_FITS = {mark: f"{_plain(mark)}|{_grouped(mark)}" for mark in _OTHER}


def looks_like_word(cell: str) -> bool:
    """Whether a cell is neither a value nor one of the ways to say that a value is missing."""
    return cell.lower() not in _BLANKS and not looks_like_value(cell)


def looks_like_number(cell: str) -> bool:
    """Whether a cell seems meant as a number, in whatever style."""
    return bool(_NUMBER.fullmatch(cell))


def looks_like_value(cell: str) -> bool:
    """Whether a cell seems to be data and not a name."""
    return cell.lower() in ("true", "false") or any(p.fullmatch(cell) for p in (_NUMBER, STAMP))


def decimal_shown(sample: Iterable[str]) -> str | None:
    """The decimal mark, if some cells can be read only with it and none only with the other."""
    fits = {mark: re.compile(pattern).match for mark, pattern in _FITS.items()}
    shown = set()
    for cell in set(sample):
        cell = unicodedata.normalize("NFKC", cell).lower()
        marks = [mark for mark in fits if fits[mark](cell)]
        if len(marks) == 1 and marks[0] in cell:
            shown.add(marks[0])
    return shown.pop() if len(shown) == 1 else None


def tidy(cells: Series) -> Series:
    """Strings in lower case and plain characters, with null for every kind of blank."""
    text = cells.cast(polars().String).str.strip_chars()
    if text.str.len_bytes().sum() != text.str.len_chars().sum():
        text = text.str.normalize("NFKC").str.replace_all("[\u2212\u2013]", "-")
        text = text.str.replace_all("\u2019", "'").str.strip_chars()
    text = text.str.to_lowercase()
    return text.scatter(text.is_in(_BLANKS).arg_true(), None)


def numbers(table: Table, column: int, decimal: str | None = None) -> np.ndarray:
    """A column as float64. `decimal` is the mark that the user named, if any."""
    pl, cells = polars(), table.cells(column)
    if cells.dtype.is_numeric() or cells.dtype in (pl.Boolean, pl.Null):
        return floats(cells)
    if column not in table.objects:
        return _parse_numbers(table, column, cells, decimal)
    typed, text = _split(table, column, (Number, np.bool_, dt.timedelta))
    return np.asarray(np.fmax(typed, _parse_numbers(table, column, text, decimal)))


def typed_times(table: Table, column: int) -> tuple[np.ndarray | float, Series]:
    """The seconds of the cells that are typed as dates or times, and the column without them."""
    if (cells := table.cells(column)).dtype.is_temporal():
        return seconds(cells), cells.clear(len(cells))
    if column not in table.objects:
        return np.nan, cells
    return _split(table, column, (dt.date, dt.time, dt.timedelta))


def _split(table: Table, column: int, types: tuple[type, ...]) -> tuple[np.ndarray, Series]:
    """The values of the cells that have one of these types, and the text of the others."""
    text, objects = table.cells(column), table.objects[column]
    is_typed = np.array([isinstance(cell, types) for cell in objects], bool)
    rows = np.flatnonzero(is_typed & text.is_not_null().to_numpy())
    values = np.full(len(text), np.nan)
    values[rows] = list(map(_value_of, objects[rows]))
    return values, text.clone().scatter(rows, None)


def _value_of(cell: Any) -> float:
    """A typed cell as a number. Dates and times count seconds, as `seconds` does."""
    if isinstance(cell, dt.time):
        cell = dt.datetime.combine(dt.date(1970, 1, 1), cell)
    if isinstance(cell, dt.datetime):
        return cell.replace(tzinfo=cell.tzinfo or dt.UTC).timestamp()
    if isinstance(cell, dt.date):
        cell -= dt.date(1970, 1, 1)
    return cell.total_seconds() if isinstance(cell, dt.timedelta) else float(cell)


def seconds(times: Series) -> np.ndarray:
    """A column of dates as seconds since 1970, or one of times or durations as seconds."""
    pl = polars()
    if times.dtype in (pl.Time, pl.Duration):
        times = times.cast(pl.Duration("us")).to_physical().cast(pl.Datetime("us"))
    return np.asarray(floats(times.dt.epoch("us")) / 1e6)


def _parse_numbers(table: Table, column: int, cells: Series, decimal: str | None) -> np.ndarray:
    pl = polars()
    if cells.dtype not in (pl.String, pl.Categorical, pl.Enum):
        first = int(cells.is_not_null().arg_max() or 0)
        raise table.error(column, first, f"is a {cells.dtype}, not a number. Use plain columns.")
    cells = cells.cast(pl.String)
    if (decimal or table.decimal) != ",":
        for quick in (cells, cells.str.strip_chars()):
            if (values := quick.cast(pl.Float64, strict=False)).null_count() == cells.null_count():
                return floats(values)
    text = tidy(cells)
    mark = decimal or _decimal_of(table, column, text)
    if (grouped := text.str.contains(_grouped(mark))).any():
        rows = grouped.arg_true()
        text = text.scatter(rows, text.gather(rows).str.replace_all(f"[{_OTHER[mark]} ']", ""))
    stray = text.str.contains(_OTHER[mark], literal=True)
    values = text.replace(WORDS).str.replace(",", ".", literal=True).cast(pl.Float64, strict=False)
    if len(bad := (text.is_not_null() & (values.is_null() | stray)).arg_true()):
        words = cells.gather(bad).str.strip_chars().unique(maintain_order=True).head(10).to_list()
        problem = f"is not a number. Correct it, or pass missing={words} to drop such rows."
        if _MEASURE.fullmatch(words[0]) and looks_like_word(words[0]):
            problem = "is not a number, since it has a unit. Move the unit to the column's name."
        if re.match(_FITS[_OTHER[mark]], text[bad[0]]):
            problem = f"does not have the decimal mark {mark!r} as the rest do. Keep to one mark."
        more = f" The column has {len(bad):,} such cells." if len(bad) > 1 else ""
        raise table.error(column, bad[0], problem + more)
    return floats(values)


def floats(cells: Series) -> np.ndarray:
    """Typed numbers as float64."""
    return np.asarray(cells.cast(polars().Float64).to_numpy(), float)


def as_float32(table: Table, column: int, values: np.ndarray) -> np.ndarray:
    """A column as agents keep it, with NaN for infinity. Refuse one that would lose its changes."""
    with np.errstate(over="ignore"):
        rounded = values.astype(np.float32)
    if not (is_known := np.isfinite(rounded)).all():
        rounded[~is_known], values = np.nan, values[is_known]
    # Only a column that is far from zero for its range can be helped by an offset.
    if len(values) and 1e-12 * abs(values[0]) < np.ptp(values) < abs(values[0]) / 50:
        if abs(rounded[is_known] - values).mean() > 0.05 * abs(np.diff(values)).mean():
            problem = (
                "is so large beside its changes that float32, in which agents work, would lose "
                f"them. Subtract {values[0]:.15g} from the column, or use its change in each row."
            )
            raise table.error(column, int(is_known.argmax()), problem)
    return rounded


def _decimal_of(table: Table, column: int, text: Series) -> str:
    """The column's decimal mark: by its own cells, else by the file's."""
    marked = {mark: text.str.contains(mark, literal=True) for mark in _OTHER}
    if not marked["."].any() and table.decimal == ",":
        return ","
    point, comma = (text.str.contains(_FITS[mark]) for mark in ".,")
    only_point, only_comma = (point & ~comma).sum(), (comma & ~point).sum()
    if only_point or only_comma:
        return "." if only_point >= only_comma else ","
    if table.decimal is None and len(unclear := (marked[","] & comma).arg_true()):
        problem = "could have a decimal comma or a thousands comma. Say which decimal mark the "
        raise table.error(column, unclear[0], problem + 'file has, with decimal="," or ".".')
    return table.decimal or "."


def flags(table: Table, column: int, decimal: str | None = None) -> np.ndarray:
    """A column of 1, 0 and NaN. In a column that never says false, a blank means false."""
    values = numbers(table, column, decimal)
    if len(bad := np.flatnonzero((values != 0) & (values != 1) & ~np.isnan(values))):
        raise table.error(column, bad[0], "is neither true nor false. Use these, or 1 and 0.")
    return values if (values == 0).any() else np.nan_to_num(values)


def choices(table: Table, column: int, space: Choices, decimal: str | None) -> np.ndarray:
    """A column of listed actions, as their places in the list. Text matches in any case."""
    pl, cells, fix = polars(), table.cells(column), "Add it there, or to missing."
    if all(isinstance(member, Number) for member in space.members):
        ends = f"{min(space.members)}, {max(space.members)}"
        fix += f" A list holds every action; for a range, give action_space=Box({ends}, (1,))."
        cells = pl.Series(numbers(table, column, decimal), nan_to_null=True).cast(pl.Float32)
        known = {float(np.float32(member)): i for i, member in enumerate(space.members)}
    else:
        cells, listed = cells.cast(pl.String), {key(str(m)): i for i, m in enumerate(space.members)}
        known = {c: listed[key(c)] for c in cells.drop_nulls().unique() if key(c) in listed}
    places = cells.replace_strict(known, default=None, return_dtype=pl.Float64)
    rest = places.is_null().arg_true()
    if len(bad := rest.filter(tidy(cells.gather(rest)).is_not_null())):
        raise table.error(column, bad[0], f"is not in {space}. {fix}")
    return floats(places)


def labels(table: Table, column: int) -> np.ndarray:
    """A column of names or numbers as codes from 1, whatever the case or spacing; 0 if missing."""
    cells = table.cells(column)
    if cells.dtype.is_nested():
        raise table.error(column, 0, "is not a label. Use a column of names or numbers.")
    # Labels come in long runs, so only the first of each run needs tidying.
    is_new = cells.ne_missing(cells.shift()).to_numpy()
    starts = np.flatnonzero(is_new | (np.arange(len(cells)) == 0))
    text = tidy(cells.gather(starts)).str.replace_all(r"[\s\p{Cf}]+", " ").str.strip_chars()
    text = text.str.replace(r"^(-?\d+)[.,]0$", "${1}")
    codes = text.rank("dense").fill_null(0).to_numpy().astype(np.int64)
    return np.repeat(codes, np.diff(starts, append=len(cells)))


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
        for cell, form in zip(distinct, tidy(distinct), strict=True):
            form = "none" if cell.strip().lower() == "none" else form  # As in "Alarm: none".
            if form is None or form.lstrip("+-") in ("inf", "infinity"):
                continue
            if form not in WORDS and looks_like_value(form):
                return None
            # A stop at the end is a slip of the hand, and makes no other label.
            found[cell] = form.rstrip(".,;:") or form, cell.strip()
    units = {(m := _MEASURE.fullmatch(form)) and m[1] for form, _ in found.values()}
    are_measures = len(units) == 1 and None not in units  # Such as "12.5 bar".
    return None if are_measures or not found else found
