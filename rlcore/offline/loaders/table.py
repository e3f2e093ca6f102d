"""`Table`: the cells of a file, a sheet or a frame, and how a message points at one of them."""

from __future__ import annotations

import dataclasses
import functools
import numbers
import os
import unicodedata
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from rlcore._base import checks
from rlcore._base.checks import UsageError, UsageTypeError
from rlcore.data.memory import require_memory

if TYPE_CHECKING:
    from polars import DataFrame, Series

Column = str | int


def polars() -> Any:
    """The polars module."""
    return checks.import_extra("polars", "offline")


def key(name: str) -> str:
    """A name without what people don't see or mean: case, spaces, and how accents are stored."""
    return "".join(unicodedata.normalize("NFKC", name).casefold().split())


@dataclasses.dataclass
class Table:
    """The data rows of one file, sheet or frame.

    Attributes:
        path: The file, or what messages call a sheet or a frame.
        rows: Each row's number in the file, from 1, as a spreadsheet shows it; in a frame, from 0.
        restarts: The rows that come just before a repeated header.
        skipped: Rows below the header that hold no data, by reason.
        blanks: How many values are missing, by the name of each column that has been read.
        decimal: The decimal mark that the file's first rows show, if they show one.
        layout: How the file was understood, in words.
        objects: The cells as Python objects, for the columns in which each cell has its own type.
            `frame` holds their text, by which labels are compared and messages show a cell.
    """

    path: Path | str
    names: list[str]
    frame: DataFrame
    rows: np.ndarray
    layout: str
    restarts: np.ndarray = dataclasses.field(default_factory=lambda: np.zeros(0, int))
    skipped: dict[str, int] = dataclasses.field(default_factory=dict)
    blanks: dict[str, int] = dataclasses.field(default_factory=dict)
    decimal: str | None = None
    objects: dict[int, np.ndarray] = dataclasses.field(default_factory=dict)

    @functools.cached_property
    def _places(self) -> dict[str, list[int]]:
        places: dict[str, list[int]] = {}
        for i, name in enumerate(self.names):
            places.setdefault(key(name), []).append(i)
        return places

    def find(self, column: Column) -> int:
        """The position of a column that is given by name or by position."""
        width = len(self.names)
        if not isinstance(column, str):
            if not -width <= column < width:
                raise UsageError(
                    f"{self.path} has no column {column}: its {width} columns count from 0 to "
                    f"{width - 1}."
                )
            return int(column) % width
        alike = self._places.get(key(column), [])
        found = [i for i in alike if self.names[i] == column.strip()] or alike
        if len(found) > 1:
            raise UsageError(
                f"{self.path} has {len(found)} columns named {column!r}, at the positions {found}. "
                "Give the position of the one you mean, or rename it."
            )
        if not found:
            longer = [name for name in self.names if key(column) and key(column) in key(name)]
            hint = checks.suggestion(column, self.names)
            if not hint and longer:
                hint = f" Did you mean {' or '.join(map(repr, longer[:3]))}?"
            listed = ", ".join(map(repr, self.names[:30])) + ", ..." * (width > 30)
            raise UsageError(f"{self.path} has no column {column!r}.{hint} It has: {listed}.")
        return found[0]

    def cells(self, column: int) -> Series:
        """One column."""
        return self.frame.to_series(column)

    def mark_missing(self, columns: Iterable[int], missing: Iterable[object]) -> None:
        """Empty the cells of these columns that hold one of the words or numbers in `missing`."""
        pl, words = polars(), [str(word).strip().lower() for word in missing]
        codes = pl.Series(words, dtype=pl.String).cast(pl.Float64, strict=False).drop_nulls()
        for cells in map(self.cells, set(columns) if words else ()):
            if not cells.dtype.is_nested() and not cells.dtype.is_temporal():
                text = cells.cast(pl.String).str.strip_chars().str.to_lowercase()
                number = text.str.replace(",", ".").cast(pl.Float64, strict=False)
                is_missing = text.is_in(words) | number.is_in(codes.to_list()).fill_null(False)
                self.frame = self.frame.with_columns(pl.when(~is_missing).then(cells))

    def error(self, column: int, index: int, problem: str) -> UsageError:
        """The error for one cell, which `problem` goes on to describe."""
        cell = self.cells(column)[int(index)]
        shown = repr(cell.strip()[:60]) if isinstance(cell, str) else str(cell)
        place = f"{self.path}, row {self.rows[index]}, column {self.names[column]!r}"
        return UsageError(f"{place}: {shown} {problem}")


def as_columns(role: str, value: Any) -> list[Column]:
    """One column or several, as a list."""
    is_list = isinstance(value, list | tuple | range | np.ndarray)
    listed = list(value) if is_list else [value]
    for column in listed:
        if isinstance(column, bool) or not isinstance(column, str | numbers.Integral):
            raise UsageTypeError(f"{role} takes column names or positions, got {value!r}.")
    if not listed:
        raise UsageError(f"{role} needs at least one column.")
    return [str(column) if isinstance(column, str) else int(column) for column in listed]


class NoSuchFileError(UsageError, FileNotFoundError):
    """A data file that is not there."""


def no_such_file(path: Path) -> NoSuchFileError:
    """The error for a missing file, with its nearest neighbours."""
    beside = os.listdir(path.parent) if path.parent.is_dir() else []
    return NoSuchFileError(f"There is no file {path}.{checks.suggestion(path.name, beside)}")


def require_room(paths: list[Path], needed: float, fix: str) -> None:
    """Refuse, before reading them, files that would take `needed` bytes."""
    size = sum(path.stat().st_size for path in paths)
    shown = f"{size / 1e9:,.1f} GB" if size >= 1e8 else f"{size / 1e6:,.1f} MB"
    what = paths[0] if len(paths) == 1 else f"these {len(paths):,} files"
    require_memory(needed, f"Loading {what} ({shown})", fix)
