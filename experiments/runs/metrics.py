"""Reading metrics.csv, also after a spreadsheet or an editor has saved it."""

import csv
import io
import itertools
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from rlcore._base import limits
from rlcore._base.checks import UsageError
from rlcore._base.escaping import unescaped_cell
from rlcore._base.files import decode

_COLUMNS = ("step", "name", "value")


class Series(NamedTuple):
    """The rows of one name, in order of step."""

    steps: np.ndarray
    values: np.ndarray


def read_metrics(path: Path) -> dict[str, Series]:
    """Read the series of each logged name."""
    lines = _lines(path)
    if not any(line.strip() for line in lines):
        return {}
    start, delimiter, places = _find_header(path, lines)
    rows = _rows(path, lines, start, delimiter)
    width = len([cell for cell in next(rows)[1] if cell.strip()])
    found: dict[str, list[tuple[float, float]]] = {}
    marks = {"."} if delimiter == "," else set()  # Other files may have decimal commas.
    for line, row in rows:
        if not "".join(row).strip() or row[0].startswith("#"):
            continue
        try:
            step, name, value = (row[place].strip(" \xa0\t") for place in places)
            if name.lower() == "name" and step.lower() == "step":
                continue
            marks |= {".", ","}.intersection(value)
            if len([cell for cell in row if cell.strip()]) > width or not name or len(marks) > 1:
                raise ValueError(row)
            # 1.000 is a thousand in much of the world, so it is refused, not read as one.
            is_whole = float(step).is_integer() and not re.fullmatch(r"\d{1,3}\.\d{3}", step)
            if not is_whole or abs(float(step)) >= 2**63:
                raise ValueError(step)
            point = float(step), float(value.replace(",", ".").replace("\N{MINUS SIGN}", "-"))
        except (ValueError, IndexError):
            is_unended = line == len(lines) and not lines[-1].endswith(("\n", "\r"))
            if is_unended and len(row) <= max(places):
                break  # A run that was killed in the middle of a row.
            raise UsageError(
                f"{path}, line {line}: can't read {lines[line - 1].strip()[:80]!r}. A row holds a "
                "whole step, a name and a plain number, with no separator of thousands."
            ) from None
        found.setdefault(unescaped_cell(name), []).append(point)
    in_order = {name: sorted(points, key=lambda p: p[0]) for name, points in found.items()}
    return {name: Series(*np.array(points).T) for name, points in in_order.items()}


def _lines(path: Path) -> list[str]:
    with path.open("rb") as file:  # A block at a time, so that one endless line is never held.
        while len(block := file.read(limits.LINE_BYTES)) == limits.LINE_BYTES:
            if b"\n" not in block and b"\r" not in block:
                raise UsageError(
                    f"{path} has a line of more than {limits.LINE_BYTES:,} bytes, which is the "
                    "limit. It is damaged, or is not a log."
                )
    if "\0" in (text := decode(path.read_bytes(), path)):
        line = text.count("\n", 0, text.index("\0")) + 1
        raise UsageError(f"{path}, line {line}: it holds zero bytes, as a crash leaves them.")
    return io.StringIO(text, newline="").readlines()


def _rows(
    path: Path, lines: list[str], start: int, delimiter: str
) -> Iterator[tuple[int, list[str]]]:
    rows = csv.reader(lines[start:], delimiter=delimiter, skipinitialspace=True)
    try:
        for row in rows:
            yield start + rows.line_num, row
    except csv.Error as error:
        raise UsageError(f"{path}, line {start + rows.line_num}: {error}.") from None


def _find_header(path: Path, lines: list[str]) -> tuple[int, str, list[int]]:
    # csv.Sniffer gives up on a title above the header, and on a last row that was cut short.
    for (index, line), delimiter in itertools.product(enumerate(lines[:20]), ",;\t|"):
        rows = csv.reader([line[:2000].rstrip("\r\n")], delimiter=delimiter, skipinitialspace=True)
        names = [cell.strip().lower() for cell in next(rows, [])]
        if all(column in names for column in _COLUMNS):
            return index, delimiter, [names.index(column) for column in _COLUMNS]
    raise UsageError(f"{path} has no header row with the columns {', '.join(_COLUMNS)}.")
