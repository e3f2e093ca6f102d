"""Reading the sheets of an Excel workbook as tables whose cells keep their types."""

from __future__ import annotations

import csv
import io
import itertools
import warnings
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from rlcore._base import checks
from rlcore._base.checks import UsageError
from rlcore.offline.loaders import cells
from rlcore.offline.loaders.layout import SAMPLE_ROWS
from rlcore.offline.loaders.table import Table, key, require_room
from rlcore.offline.loaders.text import read_text

Rows = list[tuple[Any, ...]]


def read_workbook(
    path: Path, wanted: Sequence[str], chosen: Sequence[str | int]
) -> Iterator[Table]:
    """Read the `chosen` sheets, or else each visible one that has data and the `wanted` columns."""
    try:
        with path.open("rb") as file, warnings.catch_warnings(action="ignore"):  # Of styles.
            size = sum(part.file_size for part in zipfile.ZipFile(file).infolist())
            require_room([path], 4 * size, "Load a copy with fewer rows or columns.")
            excel = checks.import_extra("openpyxl", "offline")
            book = excel.load_workbook(file, read_only=True, data_only=True)
            sheets = [(s.title, _rows(s)) for s in _select(path, book.worksheets, wanted, chosen)]
    except checks.MistakeError:
        raise
    except (*checks.MISREADINGS, SyntaxError, OSError, zipfile.BadZipFile, zlib.error) as error:
        raise UsageError(
            f"{path} is a zip archive, or a spreadsheet that is not a whole .xlsx file ({error}). "
            "Save it again as .xlsx or CSV."
        ) from None
    return (_table(f"{path}, sheet {title!r}", rows, wanted) for title, rows in sheets)


def _select(
    path: Path, sheets: list[Any], wanted: Sequence[str], chosen: Sequence[str | int]
) -> list[Any]:
    known = {str(i): sheet for i, sheet in enumerate(sheets)} | {key(s.title): s for s in sheets}
    for name in chosen:
        if key(str(name)) not in known:
            raise UsageError(f"{path} has no sheet {name!r}. It has {[s.title for s in sheets]}.")
    if chosen:
        return list(dict.fromkeys(known[key(str(name))] for name in chosen))
    visible = [sheet for sheet in sheets if sheet.sheet_state == "visible"]
    # If no sheet fits, reading the first one with data says what it lacks.
    fitting = [sheet for sheet in visible if _holds_log(sheet, wanted)]
    return fitting or [sheet for sheet in visible if _holds_log(sheet, ())][:1] or sheets[:1]


def _holds_log(sheet: Any, wanted: Sequence[str]) -> bool:
    """Whether a sheet has data and most of the columns. One that lacks the rest is then refused."""
    rows = [[str(cell) for cell in row] for row in _rows(sheet, SAMPLE_ROWS)]
    names = set(map(key, wanted))
    has_header = not names or any(2 * len(names & set(map(key, row))) > len(names) for row in rows)
    return has_header and any(sum(map(cells.looks_like_value, row)) > 1 for row in rows)


def _rows(sheet: Any, most: int | None = None) -> Rows:
    sheet.reset_dimensions()  # Other programs' exports often state them wrongly.
    rows = itertools.islice(sheet.iter_rows(values_only=True), most)
    return [row if any(cell is not None for cell in row) else () for row in rows]


def _table(title: str, rows: Rows, wanted: Sequence[str]) -> Table:
    """Find the table in the sheet's text, as in a CSV file, and give it the typed cells."""
    text = io.StringIO()
    csv.writer(text, delimiter="\t", lineterminator="\n").writerows(rows)
    has_columns = any(len(row) > 1 for row in rows)  # Otherwise CSV was pasted into one column.
    table = read_text(title, text.getvalue().encode(), wanted, "\t" if has_columns else None)
    if has_columns:
        data = [rows[number - 1] for number in table.rows]
        table.objects = {i: np.array(c, object) for i, c in enumerate(itertools.zip_longest(*data))}
        texts = (cell for row in data[:SAMPLE_ROWS] for cell in row if isinstance(cell, str))
        table.decimal = cells.decimal_shown(cell.strip() for cell in texts)
        table.layout = f"a workbook, data from row {table.rows[0]}"
    return table
