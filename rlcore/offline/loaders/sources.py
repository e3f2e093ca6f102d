"""Finding a log's files, and reading each file, workbook or data frame as tables."""

from __future__ import annotations

import csv
import dataclasses
import glob
import gzip
import io
import itertools
import os
import re
import sys
import warnings
import zipfile
import zlib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np

from rlcore._base import checks, files, limits
from rlcore._base.checks import UsageError, UsageTypeError
from rlcore._base.files import PathLike
from rlcore.offline.loaders import cells
from rlcore.offline.loaders.table import Table, key, no_such_file, polars, require_room
from rlcore.offline.loaders.text import SAMPLE_ROWS, read_text

if TYPE_CHECKING:
    from polars import DataFrame, LazyFrame


LOG_SUFFIX = re.compile(r"(\.(csv|tsv|parquet|xlsx)(\.\d+)?(\.gz)?|\.gz)$", re.IGNORECASE)
_CHUNK = 1 << 24
_BYTES_PER_BYTE = 5  # The memory that reading takes for each byte of text.
_BYTES_PER_CELL = 24  # A little above the peak that benchmarks/loading.py measures.
_SMALLER = "Load fewer files, or a copy with fewer rows or columns."
Rows = list[tuple[Any, ...]]


class Frame(Protocol):
    """A pandas or polars data frame."""

    @property
    def columns(self) -> object: ...


def read_tables(
    source: object, wanted: Sequence[str] = (), sheets: Sequence[str | int] = ()
) -> Iterator[tuple[str, Table]]:
    """Read a log's tables one at a time, each with the name of its file.

    Args:
        wanted: Names of columns, by which a header and the right sheets are found.
        sheets: The sheets to read from each workbook, if the user chose them.
    """
    if isinstance(source, dict | np.ndarray):
        raise UsageTypeError(
            f"The log must be a path or a data frame, not a {type(source).__name__}. Pass "
            "pandas.DataFrame(log)."
        )
    listed: list[Any] = list(source) if isinstance(source, list | tuple) else [source]
    if listed and all(map(_is_frame, listed)):
        for i, frame in enumerate(listed):
            title = f"Frame {i}" if len(listed) > 1 else "The frame"
            yield title, _frame_table(frame, title)
        return
    paths = find_files(listed)
    require_room(paths, sum(map(_memory_needed, paths)), _SMALLER)
    for path in paths:
        start = _head(path)
        if start.startswith(b"PK\x03\x04"):
            yield from ((str(path), sheet) for sheet in _read_workbook(path, wanted, sheets))
        elif start.startswith(b"PAR1"):
            table = _frame_table(_parquet(path, lambda scan: scan), str(path))
            yield str(path), dataclasses.replace(table, rows=table.rows + 1, layout="Parquet")
        else:
            yield str(path), read_text(path, _unpacked(path), wanted)


def find_files(source: PathLike | Sequence[PathLike]) -> list[Path]:
    """List the files that a path, a folder, a pattern or a list of these stands for."""
    found: list[Path] = []
    for entry in source if isinstance(source, list | tuple) else [source]:
        path = files.as_path("The log's path", entry)
        if path.is_dir():
            inside = [p for p in path.iterdir() if LOG_SUFFIX.search(p.name)]
            matches = [p for p in inside if p.is_file() and not p.name.startswith((".", "~$"))]
            if not matches:
                raise UsageError(f"The folder {path} holds no .csv, .tsv, .xlsx or .parquet file.")
        elif path.exists():
            matches = [path]
        elif not (matches := [Path(p) for p in glob.glob(str(path)) if os.path.isfile(p)]):
            raise no_such_file(path)
        found += sorted(matches, key=lambda p: re.sub(r"\d+", lambda n: n[0].zfill(20), str(p)))
    if not found:
        raise UsageError("The list of log files is empty.")
    if len({path.resolve() for path in found}) < len(found):
        raise UsageError(f"A file is named twice in {source!r}, so its rows would count double.")
    return found


def _head(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(1 << 16)


def _memory_needed(path: Path) -> float:
    """Estimate it from the file's first bytes, or from a Parquet file's footer."""
    if (head := _head(path)).startswith(b"PAR1"):
        rows: int = _parquet(path, lambda scan: scan.select(polars().len())).item()
        return rows * _parquet(path, lambda scan: scan.head(0)).width * _BYTES_PER_CELL
    cells = max(map(head.count, (b";", b"\t", b"|"))) or head.count(b",")
    per_byte = (cells + head.count(b"\n")) / max(len(head), 1)
    return path.stat().st_size * (2 + per_byte * _BYTES_PER_CELL)


def _parquet(path: Path, query: Callable[[LazyFrame], LazyFrame]) -> DataFrame:
    pl = polars()
    try:
        return query(pl.scan_parquet(path.resolve(), glob=False, hive_partitioning=False)).collect()
    except (pl.exceptions.PolarsError, pl.exceptions.PanicException, OSError) as error:
        reason = str(error).splitlines()[0]
        raise UsageError(f"{path} is a damaged Parquet file ({reason}). Save it again.") from None


def _unpacked(path: Path) -> bytes:
    """A file's bytes, or for a gzip file the bytes inside it."""
    if not _head(path).startswith(b"\x1f\x8b"):
        return path.read_bytes()
    chunks: list[bytes] = []
    try:
        with gzip.open(path) as file:
            while chunk := file.read(_CHUNK):
                chunks.append(chunk)
                require_room([path], _BYTES_PER_BYTE * sum(map(len, chunks)), _SMALLER)
                if len(chunk) >= limits.LINE_BYTES and b"\n" not in chunk and b"\r" not in chunk:
                    chunks.append(file.read(_CHUNK))
                    break  # `read_text` refuses a line this long.
    except (OSError, EOFError, zlib.error) as error:
        raise UsageError(f"{path} is a damaged gzip file ({error}). Pack it again.") from None
    return b"".join(chunks)


def _is_frame(source: object) -> bool:
    """Whether it is a pandas or polars frame. Neither library is imported to find out."""
    kinds = [("pandas", "DataFrame"), ("polars", "DataFrame"), ("polars", "LazyFrame")]
    return any(isinstance(source, getattr(sys.modules.get(m), k, ())) for m, k in kinds)


def _frame_table(source: Any, title: str) -> Table:
    """A frame's table. The named levels of a pandas index count as its last columns."""
    pl, objects = polars(), {}
    if isinstance(source, pl.DataFrame | pl.LazyFrame):
        frame = source.lazy().collect()
        names = frame.columns
    elif source.columns.nlevels > 1:
        raise UsageTypeError(
            "The frame's columns have several levels. Give each one name, as with "
            "frame.columns = [' '.join(map(str, c)) for c in frame.columns]."
        )
    else:
        names, columns = list(source.columns), [column for _, column in source.items()]
        for level, name in enumerate(source.index.names):
            if name is not None and name not in names:
                names.append(name)
                columns.append(source.index.get_level_values(level).to_series())
        # polars' own conversion would need pyarrow.
        for i, column in enumerate(columns):
            if (kind := column.dtype.kind) in "Mm":
                columns[i] = column.to_numpy(f"{kind}8[us]")
            elif kind in "fiub":
                is_plain = isinstance(column.dtype, np.dtype)
                columns[i] = np.array(column) if is_plain else column.to_numpy(float, False, np.nan)
            else:
                codes, values = column.factorize()
                columns[i] = pl.Series([*map(str, values), None], dtype=pl.String).gather(codes)
                if not all(isinstance(value, str) for value in values):
                    objects[i] = column.to_numpy(object)
        frame = pl.DataFrame({str(i): column for i, column in enumerate(columns)})
    names = [str(name).strip() for name in names]
    return Table(title, names, frame, np.arange(len(frame)), "a data frame", objects=objects)


def _read_workbook(
    path: Path, wanted: Sequence[str], chosen: Sequence[str | int]
) -> Iterator[Table]:
    """Read the `chosen` sheets, or else each visible one that has data and the `wanted` columns."""
    try:
        with path.open("rb") as file, warnings.catch_warnings(action="ignore"):  # Of styles.
            size = sum(part.file_size for part in zipfile.ZipFile(file).infolist())
            require_room([path], 4 * size, "Load a copy with fewer rows or columns.")
            excel = checks.import_extra("openpyxl", "offline")
            book = excel.load_workbook(file, read_only=True, data_only=True)
            sheets = {s.title: _rows(s) for s in _select_sheets(path, book.worksheets, chosen)}
    except checks.MistakeError:
        raise
    except (*checks.MISREADINGS, SyntaxError, OSError, zipfile.BadZipFile, zlib.error) as error:
        raise UsageError(
            f"{path} is a zip archive, or a spreadsheet that is not a whole .xlsx file ({error}). "
            "Save it again as .xlsx or CSV."
        ) from None
    filled = [title for title, rows in sheets.items() if chosen or any(map(_is_data, rows))]
    unread = [title for title in filled if not (chosen or _has_columns(sheets[title], wanted))]
    # If no sheet fits, reading the first one with data says what it lacks.
    for title in [t for t in filled if t not in unread] or (filled or list(sheets))[:1]:
        table = _sheet_table(f"{path}, sheet {title!r}", sheets[title], wanted)
        while unread:  # The first table counts their rows.
            reason = f"in the sheet {unread[0]!r}, which lacks the columns"
            table.skipped[reason] = sum(map(_is_data, sheets[unread.pop(0)]))
        yield table


def _select_sheets(path: Path, sheets: list[Any], chosen: Sequence[str | int]) -> list[Any]:
    known = {str(i): sheet for i, sheet in enumerate(sheets)} | {key(s.title): s for s in sheets}
    for name in chosen:
        if key(str(name)) not in known:
            raise UsageError(f"{path} has no sheet {name!r}. It has {[s.title for s in sheets]}.")
    visible = [sheet for sheet in sheets if sheet.sheet_state == "visible"]
    return [known[key(str(name))] for name in chosen] or visible or sheets[:1]


def _has_columns(rows: Rows, wanted: Sequence[str]) -> bool:
    """Whether a sheet has most of the columns. One that lacks the rest is then refused."""
    names, top = set(map(key, wanted)), (map(str, row) for row in rows[:SAMPLE_ROWS])
    return not names or any(2 * len(names & set(map(key, row))) > len(names) for row in top)


def _is_data(row: tuple[Any, ...]) -> bool:
    return sum(cells.looks_like_value(str(cell)) for cell in row) > 1


def _rows(sheet: Any) -> Rows:
    sheet.reset_dimensions()  # Other programs' exports often state them wrongly.
    rows = sheet.iter_rows(values_only=True)
    return [row if any(cell is not None for cell in row) else () for row in rows]


def _sheet_table(title: str, rows: Rows, wanted: Sequence[str]) -> Table:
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
