"""Reading a CSV or TSV file, however it was saved, as a `Table` of strings."""

from __future__ import annotations

import csv
import io
import re
from collections.abc import Callable, Collection
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from rlcore._base import files, limits
from rlcore._base.checks import UsageError
from rlcore.data.memory import require_memory
from rlcore.offline.loaders.layout import SEPARATORS, Layout, find_layout, find_separator
from rlcore.offline.loaders.table import Table, polars

if TYPE_CHECKING:
    from polars import DataFrame, Series

_HEAD_BYTES, _BYTES_PER_CELL = 1 << 20, 16
_OTHER_FORMATS = {
    b"\xd0\xcf\x11\xe0": "an old or locked Excel workbook. Save it as .xlsx or CSV",
    b"\x1f\x8b": "compressed twice. Unpack it first",
    b"PAR1": "a compressed Parquet file. Unpack it first",
    b"PK\x03\x04": "a compressed workbook. Unpack it first",
    b"\x89HDF": "an HDF5 file. Read it with D4rlDataLoader",
    b"\x93NUMPY": "a NumPy file. Pass its arrays to BaseDataLoader.from_steps",
}
_SUMMARY = re.compile(r"(grand )?(totals?|sum|summe|average|avg|mean):?", re.IGNORECASE)
_COMMENT = r"^(#( |$)|```)"


def read_text(
    path: Path | str, data: bytes, wanted: Collection[str], separator: str | None = None
) -> Table:
    """Find the table in a file's bytes. `wanted` are names by which its header can be told."""
    data = _as_utf8(path, data)
    _require_width(path, data)
    if not (separator := separator or find_separator(_head(data))):  # Lined up with spaces.
        data, separator = _with_tabs(data), "\t"
        _require_width(path, data)
    layout = find_layout(_head(data), separator, wanted)
    start = 0
    for _ in range(layout.lines_above):
        start = data.index(b"\n", start) + 1
    body = _with_plain_quotes(path, data[start:], layout)
    del data
    needed = body.count(b"\n") * layout.width * _BYTES_PER_CELL  # Short rows are filled up.
    require_memory(needed, f"Loading {path}", "Load a copy with fewer rows or columns.")

    # One spare column catches the rows that have more cells than the header.
    header = separator.join(map(str, range(layout.width + 1))) + "\n"
    body = header.encode() + body
    frame = polars().read_csv(
        body, separator=separator, infer_schema=False, truncate_ragged_lines=True
    )
    del body
    given = layout.names or [""] * layout.width
    names = [" ".join(name.split()) or f"column {i}" for i, name in enumerate(given)]
    words = f"separated by {SEPARATORS[separator]}" + ", decimal commas" * (layout.decimal == ",")
    words += f", data from row {layout.rows_above + 1}" if layout.names else ", no header"
    rows = np.arange(len(frame)) + layout.rows_above + 1
    table = Table(path, names, frame, rows, words, decimal=layout.decimal)
    _keep_data_rows(table, layout)
    if layout.has_row_names:
        table.names, table.frame = names[1:], table.frame.drop(table.frame.columns[0])
    return table


def _as_utf8(path: Path | str, data: bytes) -> bytes:
    """The file as UTF-8, with a newline at the end of every line."""
    for magic, what in _OTHER_FORMATS.items():
        if data.startswith(magic):
            raise UsageError(f"{path} is {what}.")
    _require_lines(path, data)
    if b"\0" in data or not data.isascii():
        # Zeros pad a log after a crash.
        data = files.decode(data, path).replace("\0", "").replace("\ufeff", "").encode()
    if b"\r" in data:
        data = data.replace(b"\r\r\n", b"\n").replace(b"\r\n", b"\n").replace(b"\r", b"\n")
    if not data or data.isspace():
        raise UsageError(f"{path} is empty. Export the log again.")
    if len(re.findall(rb"[\x01-\x08\x0e-\x19]", data[:1000])) > 10:
        raise UsageError(f"{path} is not text. A log must be CSV, TSV, .xlsx or Parquet.")
    return data if data.endswith(b"\n") else data + b"\n"


def _with_tabs(data: bytes) -> bytes:
    """Tabs for the spaces between cells. Those within quotes stay."""
    gap = rb"(?<=[^\s#]) +(?=\S)"
    if b'"' not in data:
        return re.sub(gap, b"\t", data)
    return re.sub(rb'((?<!\S)"[^"\n]*")|' + gap, lambda found: found[1] or b"\t", data)


def _require_lines(path: Path | str, data: bytes) -> None:
    start, most = 0, limits.LINE_BYTES
    while len(data) - start > most:
        start = max(data.rfind(end, start, start + most + 1) for end in (b"\n", b"\r")) + 1
        if not start:
            raise UsageError(
                f"{path} has a line over the limit of {most:,} bytes. Write each row on its own."
            )


def _require_width(path: Path | str, data: bytes) -> None:
    lines = (line for line in _head(data).split("\n") if len(line) >= limits.COLUMNS)
    if any(line.count(mark) >= limits.COLUMNS for line in lines for mark in SEPARATORS):
        raise UsageError(
            f"{path} has more than the limit of {limits.COLUMNS:,} columns. A log has a line for "
            "each row."
        )


def _head(data: bytes) -> str:
    end = data.find(b"\n", _HEAD_BYTES) + 1
    return (data[:end] if end else data).decode()


def _with_plain_quotes(path: Path | str, body: bytes, layout: Layout) -> bytes:
    """Rewrite quotes that polars would misread, as in `1, "a, b"` or `5" pipe`."""
    if b'"' not in body:
        return body
    text, separator = np.frombuffer(body, np.uint8), layout.separator
    quotes, edges = np.flatnonzero(text == ord('"')), list(f'{separator}\n"'.encode())
    neighbours = np.concatenate([text[quotes[::2] - 1], text[quotes[1::2] + 1]])
    if len(quotes) % 2 == 0 and np.isin(neighbours, edges).all():
        return body
    source = re.sub(rf'" +(?=[{separator}\n])', '"', body.decode())
    out, count = io.StringIO(), 0
    writer = csv.writer(out, delimiter=separator, lineterminator="\n")
    reader = csv.reader(
        io.StringIO(source), delimiter=separator, skipinitialspace=True, strict=True
    )
    try:
        for row in reader:
            writer.writerow(row)
            count += 1
    except csv.Error:
        raise UsageError(
            f'{path}, row {layout.rows_above + count + 1}: a quote (") opens a cell and does not '
            "close at the cell's end. Close it or remove it."
        ) from None
    return out.getvalue().encode()


def _keep_data_rows(table: Table, layout: Layout) -> None:
    """Take out empty rows, comments, repeated headers and closing totals."""
    frame = table.frame

    def rows_where(test: Callable[[int, Series], Series]) -> np.ndarray:
        """The rows in which each cell passes. Few pass the first, so the rest cost little."""
        found = np.arange(len(frame))
        for i, column in enumerate(frame.iter_columns()):
            stripped = (column.gather(found) if i else column).str.strip_chars().fill_null("")
            if not len(found := found[test(i, stripped).to_numpy()]):
                break
        return found

    keep = np.ones(len(frame), bool)
    marked = frame.to_series(0).str.contains(_COMMENT).arg_true().to_numpy()
    # A row that is mostly filled is data, with a label such as "# 3".
    keep[marked] = frame.to_series(layout.width // 2 + 1).gather(marked).is_not_null().to_numpy()
    keep[rows_where(lambda _, cells: cells == "")] = False
    headers = np.zeros(0, int)
    if layout.names:
        names = [*layout.names, ""]
        headers = rows_where(lambda i, cells: cells == names[i])
        keep[headers], table.skipped["repeating the header"] = False, len(headers)
    kept, totals = np.flatnonzero(keep), 0
    while totals < len(kept) and _is_summary(frame, kept[: len(kept) - totals]):
        totals += 1
    kept, table.skipped["of totals"] = kept[: len(kept) - totals], totals
    if not len(kept):
        raise UsageError(f"{table.path} has no rows of numbers below its header.")
    if len(kept) < len(frame):
        frame, table.rows = frame[kept], table.rows[kept]
    before = np.searchsorted(kept, headers) - 1
    table.restarts = before[before >= 0]

    spare = frame.to_series(layout.width).str.strip_chars().fill_null("")
    if len(extra := (spare != "").arg_true()):
        hint = " If its numbers have decimal commas, save it with semicolons."
        hint *= layout.separator == ","
        if len(extra) == len(frame):
            hint += " If the first cells are row names, as R writes them, use row.names=FALSE."
        raise UsageError(
            f"{table.path}, row {table.rows[extra[0]]}: it has more cells than the {layout.width} "
            f"columns of the table. Name every column, and put quotes round text that holds "
            f"{SEPARATORS[layout.separator]}.{hint}"
        )
    table.frame = frame.drop(frame.columns[-1])


def _is_summary(frame: DataFrame, rows: np.ndarray) -> bool:
    """Whether the last of `rows` has a label such as "Total" where the first row has none."""
    pairs = zip(frame.row(int(rows[0])), frame.row(int(rows[-1])), strict=True)
    return any(
        _SUMMARY.fullmatch((last or "").strip()) and not _SUMMARY.fullmatch((first or "").strip())
        for first, last in pairs
    )
