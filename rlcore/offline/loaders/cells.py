"""Reading a column's cells as numbers, flags or labels. NaN stands for a missing value."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Iterable
from typing import TYPE_CHECKING

import numpy as np

from rlcore.data.columns import WORDS
from rlcore.offline.loaders.table import Table, polars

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
_STAMP = re.compile(
    r"\d{1,4}[-/.: ](\d{1,2}|[A-Za-z]{3,9})[-/.: ]\d[\d\s:.,T+-]*(Z|UTC|[AaPp][Mm])?"
    r"|[A-Za-z]{3,9} \d{1,2},? \d{4}[\d\s:.,]*([AaPp][Mm])?|\d+:\d\d(\.\d+)?"
)


def _plain(mark: str) -> str:
    """The pattern of a number that has this decimal mark, or none, and no grouping."""
    return rf"^[-+]?(\d+([{mark}]\d*)?|[{mark}]\d+)(e[-+]?\d+)?$"


def _grouped(mark: str) -> str:
    """The pattern of a number that has this decimal mark, or none, and groups of thousands."""
    return rf"^[-+]?[1-9]\d{{0,2}}([{_OTHER[mark]} ']\d{{3}})+([{mark}]\d*)?$"


_FITS = {mark: f"{_plain(mark)}|{_grouped(mark)}" for mark in _OTHER}


def is_blank(cell: str) -> bool:
    """Whether a cell says that its value is missing."""
    return cell.lower() in _BLANKS


def looks_like_number(cell: str) -> bool:
    """Whether a cell seems meant as a number, in whatever style."""
    return bool(_NUMBER.fullmatch(cell))


def looks_like_value(cell: str) -> bool:
    """Whether a cell seems to be data and not a name."""
    return (
        cell.lower() in ("true", "false") or looks_like_number(cell) or bool(_STAMP.fullmatch(cell))
    )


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
        return _floats(cells)
    if cells.dtype not in (pl.String, pl.Categorical, pl.Enum):
        first = int(cells.is_not_null().arg_max() or 0)
        raise table.error(column, first, f"is a {cells.dtype}, not a number. Use plain columns.")
    cells = cells.cast(pl.String)
    if (decimal or table.decimal) != ",":
        for quick in (cells, cells.str.strip_chars()):
            if (values := quick.cast(pl.Float64, strict=False)).null_count() == cells.null_count():
                return _floats(values)
    text = tidy(cells)
    mark = decimal or _decimal_of(table, column, text)
    if (grouped := text.str.contains(_grouped(mark))).any():
        rows = grouped.arg_true()
        text = text.scatter(rows, text.gather(rows).str.replace_all(f"[{_OTHER[mark]} ']", ""))
    stray = text.str.contains(_OTHER[mark], literal=True)
    values = text.replace(WORDS).str.replace(",", ".", literal=True).cast(pl.Float64, strict=False)
    if len(bad := (text.is_not_null() & (values.is_null() | stray)).arg_true()):
        problem = "is not a number. Correct it, or empty the cell to have its row dropped."
        if re.match(_FITS[_OTHER[mark]], text[bad[0]]):
            problem = f"does not have the decimal mark {mark!r} as the rest do. Keep to one mark."
        more = f" The column has {len(bad):,} such cells." if len(bad) > 1 else ""
        raise table.error(column, bad[0], problem + more)
    return _floats(values)


def _floats(cells: Series) -> np.ndarray:
    return np.asarray(cells.cast(polars().Float64).to_numpy(), float)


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


def labels(table: Table, column: int) -> np.ndarray:
    """A column of names or numbers as codes from 1, whatever the case or spacing; 0 if missing."""
    cells = table.cells(column)
    if cells.dtype.is_nested():
        raise table.error(column, 0, "is not a label. Use a column of names or numbers.")
    # Labels come in long runs, so only the first of each run needs tidying.
    starts = np.flatnonzero(
        cells.ne_missing(cells.shift()).to_numpy() | (np.arange(len(cells)) < 1)
    )
    text = tidy(cells.gather(starts)).str.replace_all(r"[\s\p{Cf}]+", " ").str.strip_chars()
    text = text.str.replace(r"^(-?\d+)[.,]0$", "${1}")
    codes = text.rank("dense").fill_null(0).to_numpy().astype(np.int64)
    return np.repeat(codes, np.diff(starts, append=len(cells)))
