"""Reading a CSV or TSV file, however it was saved: finding its table, and reading that as text."""

from __future__ import annotations

import csv
import dataclasses
import io
import re
import statistics
from collections.abc import Collection
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from rlcore._base import files, limits
from rlcore._base.checks import UsageError
from rlcore.data.memory import require_memory
from rlcore.offline.loaders import cells
from rlcore.offline.loaders.table import Table, key, polars

if TYPE_CHECKING:
    from polars import DataFrame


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
_STATISTIC = re.compile(r"(min|max)(imum)?|median|count|std?[ .]*(dev)?", re.IGNORECASE)
_COMMENT = r"^(#( |$)|```)"
SEPARATORS = {"\t": "tabs", ";": "semicolons", "|": "bars", ",": "commas"}
_UNIT = re.compile(
    r"[\[(].*[\])]|.*[%°/].*|-|units?|deg ?[cf]?|[mkµu]?(s|m|g|l|w|v|a|pa|hz|wh|bar|n)"
    r"|sec|min|h|c|f|k|rpm|psi|ppm|cm|rad",
    re.IGNORECASE,
)
SAMPLE_ROWS = 300


def read_text(
    path: Path | str, data: bytes, wanted: Collection[str], separator: str | None = None
) -> Table:
    """Find the table in a file's bytes. `wanted` are names by which its header can be told."""
    data = _as_utf8(path, data)
    _require_width(path, data)
    if not (separator := separator or _find_separator(_head(data))):  # Lined up with spaces.
        data, separator = _with_tabs(data), "\t"
        _require_width(path, data)
    layout = _find_layout(_head(data), separator, wanted)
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

    def rows_like(row: list[str]) -> np.ndarray:
        """The rows that hold these cells. Few match the first, so the rest cost little."""
        found = np.arange(len(frame))
        for i, column in enumerate(frame.iter_columns()):
            stripped = (column.gather(found) if i else column).str.strip_chars().fill_null("")
            if not len(found := found[(stripped == row[i]).to_numpy()]):
                break
        return found

    keep = np.ones(len(frame), bool)
    marked = frame.to_series(0).str.contains(_COMMENT).arg_true().to_numpy()
    # A row that is mostly filled is data, with a label such as "# 3".
    keep[marked] = frame.to_series(layout.width // 2 + 1).gather(marked).is_not_null().to_numpy()
    keep[rows_like([""] * frame.width)] = False
    headers = np.zeros(0, int)
    if layout.names:
        headers = rows_like([*layout.names, ""])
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
    """Whether the last of `rows` has a label, such as "Total", that the data rows don't have."""
    top, last = ([(cell or "").strip() for cell in frame.row(int(i))] for i in rows[[0, -1]])
    for i, (first, label) in enumerate(zip(top, last, strict=True)):
        # Any word is a label if it begins the row in place of a value. A bad stamp is no word.
        is_word = cells.looks_like_word(label) and sum(map(str.isdigit, label)) < 3
        leads = is_word and not any(last[:i]) and not cells.looks_like_word(first)
        if _SUMMARY.fullmatch(label) and not _SUMMARY.fullmatch(first):
            return True
        if leads or _STATISTIC.fullmatch(label.rstrip(".:")):
            return (frame.to_series(i).str.strip_chars() == label).sum() == 1
    return False


@dataclasses.dataclass(frozen=True)
class Layout:
    """Where a file's table is.

    Attributes:
        names: The header's cells; None if the file has no header.
        rows_above: How many rows come before the data, and `lines_above` how many lines.
        decimal: The decimal mark that the first rows show, if any.
    """

    separator: str
    names: list[str] | None
    width: int
    rows_above: int
    lines_above: int
    decimal: str | None
    has_row_names: bool = False


def _records(head: str, separator: str) -> list[tuple[list[str], int]]:
    """The first rows' cells, each with the number of lines before it."""
    reader = csv.reader(io.StringIO(head), delimiter=separator, skipinitialspace=True)
    records, line = [], 0
    try:
        for row in reader:
            records.append(([cell.strip() for cell in row], line))
            line = reader.line_num
            if len(records) == SAMPLE_ROWS:
                break
    except csv.Error:  # An unclosed quote. Reading the body reports it, with its row.
        pass
    return [*records, ([], line)]


def _values(row: list[str]) -> int:
    return sum(map(cells.looks_like_value, row))


def _find_separator(head: str) -> str | None:
    """The separator under which most cells are values; None if none makes two columns."""
    if told := re.match(r'"?sep=([\t;|,])', head, re.IGNORECASE):
        return told[1]
    scores = {}
    for separator in SEPARATORS:
        rows = [row for row, _ in _records(head, separator) if any(row)]
        rows = rows[len(rows) // 2 :]  # The lower half is clear of titles.
        if rows and statistics.median_high(map(len, rows)) > 1:
            filled = sum(bool(cell) for row in rows for cell in row)
            scores[separator] = sum(map(_values, rows)) / filled
    return max(scores, key=scores.__getitem__, default=None)


def _find_layout(head: str, separator: str, wanted: Collection[str]) -> Layout:
    """The layout of a file that begins with `head`. `wanted` names columns that it should have."""
    records = _records(head, separator)
    rows = [row for row, _ in records]
    counts = [count for row in rows if (count := _values(row))]
    usual = statistics.median_high(counts[len(counts) // 2 :]) if counts else 1
    width = statistics.median_high([len(row) for row in rows if _values(row) >= usual] or [1])

    def is_data(row: list[str]) -> bool:
        return 2 * _values(row) > usual and 2 * len(row) > width

    first = next((i for i, row in enumerate(rows) if is_data(row)), len(rows) - 1)
    header = _named_header(rows, wanted)
    if header is None:
        header = _likeliest_header(rows, first, width)
    if header is None and not _is_sparse_data(rows[first]):  # It may be a title with numbers.
        header = next((i for i, row in enumerate(rows[:30]) if len(_words(row)) == width), None)
    if header is None and _is_numbering(rows[first], rows[first + 1 : first + 2]):
        header = first
    if header is None:
        start, names, has_row_names = first, None, False
        while start and len(rows[start - 1]) == width and _is_sparse_data(rows[start - 1]):
            start -= 1
    else:
        start, names = header + 1, [rows[header][0].removeprefix("#").strip(), *rows[header][1:]]
        labels = 0  # Any more than two rows of text are bad cells, to be reported.
        while start < first and labels < 2 and _is_label_row(rows[start]):
            start, labels = start + 1, labels + any(rows[start])
        if has_row_names := _has_row_names(head, separator, len(names), records[start:-1]):
            names = ["", *names]
        width = len(names)
    decimal = cells.decimal_shown(cell for row in rows[start:] for cell in row)
    return Layout(separator, names, width, start, records[start][1], decimal, has_row_names)


def _has_row_names(
    head: str, separator: str, named: int, records: list[tuple[list[str], int]]
) -> bool:
    """Whether rows begin with a quoted number that has no header cell, as R's write.table has."""
    lines, rows = head.split("\n"), [(row, line) for row, line in records if any(row)]
    start = re.compile(rf'"\d+"{re.escape(separator)}')
    return bool(rows) and all(
        len(row) == named + 1 and start.match(lines[line]) and lines[line].count('"') < 2 * len(row)
        for row, line in rows
    )


def _named_header(rows: list[list[str]], wanted: Collection[str]) -> int | None:
    """The fullest row that has all the wanted names."""
    keys = set(map(key, wanted))
    found = [i for i, row in enumerate(rows) if keys and keys <= {key(c.lstrip("#")) for c in row}]
    return max(found, key=lambda i: sum(map(bool, rows[i])), default=None)


def _likeliest_header(rows: list[list[str]], first: int, width: int) -> int | None:
    """Of the rows above the data, the one with the most distinct names that are not units."""

    def score(index: int) -> tuple[int, bool, int]:
        words = _words(rows[index])
        is_units = 2 * sum(bool(_UNIT.fullmatch(word)) for word in words) > len(words)
        return len(words), not is_units, index

    above = [i for i in range(first) if score(i)[0] >= min(2, width)]
    return max(above, key=score, default=None)


def _words(row: list[str]) -> set[str]:
    return set(filter(cells.looks_like_word, row))


def _is_numbering(row: list[str], below: list[list[str]]) -> bool:
    """Whether `row` is 0, 1, 2, ..., which pandas writes above unnamed columns of floats."""
    names = row[1:] if row[:1] == [""] else row
    counts = len(names) > 2 and names == [str(i) for i in range(len(names))]
    return counts and any(all(re.search("[.,]", c) for c in r[-len(names) :]) for r in below)


def _is_sparse_data(row: list[str]) -> bool:
    return any(row) and not _words(row)


def _is_label_row(row: list[str]) -> bool:
    """Whether a row between the header and the data is empty, or holds units or the like."""
    return set(row) <= {"", "-"} or not (_values(row) or _is_sparse_data(row))
