"""Finding the table in a text file, from its first lines: the separator, header and first row."""

from __future__ import annotations

import csv
import dataclasses
import io
import re
import statistics
from collections.abc import Collection

from rlcore.offline.loaders import cells
from rlcore.offline.loaders.table import key

SEPARATORS = {"\t": "tabs", ";": "semicolons", "|": "bars", ",": "commas"}
_UNIT = re.compile(
    r"[\[(].*[\])]|.*[%°/].*|-|units?|deg ?[cf]?|[mkµu]?(s|m|g|l|w|v|a|pa|hz|wh|bar|n)"
    r"|sec|min|h|c|f|k|rpm|psi|ppm|cm|rad",
    re.IGNORECASE,
)
SAMPLE_ROWS = 300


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


def find_separator(head: str) -> str | None:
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


def find_layout(head: str, separator: str, wanted: Collection[str]) -> Layout:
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
    return {cell for cell in row if not cells.looks_like_value(cell) and not cells.is_blank(cell)}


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
