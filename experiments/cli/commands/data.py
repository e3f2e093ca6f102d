"""`rlcore data`."""

import re
from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from rlcore._base.checks import UsageError
from rlcore.experiments.cli.flags import Parser

_SEVERAL = ("state", "action", "time", "next_state")
_SINGLE = ("reward", "done", "timeout", "episode")
_SETTINGS = ("max_gap", "time_format", "decimal")


def main(argv: Sequence[str]) -> None:
    parser = Parser("data", "FILE... [options]")
    parser.epilog = (
        "A COLUMN is a name, or a position from 0. A log's columns are guessed from their names "
        "where they are not given; `none` stops a guess, as in --time none."
    )
    add = parser.add_argument
    add("files", nargs="+", metavar="FILE", help="CSV, TSV, .xlsx, .gz, Parquet, HDF5, or Minari's")
    for role in _SEVERAL:
        add(f"--{role.replace('_', '-')}", nargs="+", action="extend", metavar="COLUMN")
    for role in _SINGLE:
        add(f"--{role}", nargs=1, metavar="COLUMN")
    add("--max-gap", type=float, metavar="T", help="the longest time between joined rows")
    add("--time-format", metavar="FORMAT", help='such as "%%d/%%m/%%Y %%H:%%M"')
    add("--decimal", choices=[".", ","], metavar="MARK", help="a point or a comma")
    add("--out", default="data.png", metavar="FILE", help=".png, .svg or .pdf (%(default)s)")
    parser.switch("trust")
    options = parser.read(argv)

    from rlcore._base import figures
    from rlcore.experiments.reports import data_picture, data_report
    from rlcore.offline.loaders.detect import benchmark_loader

    figures.format_of(Path(options.out))  # A wrong name is refused before a long load.
    roles, settings = _roles(options), {name: getattr(options, name) for name in _SETTINGS}
    if (loader := benchmark_loader(options.files[0], options.trust)) is None:
        report = data_report.of_log(options.files, roles, settings)
    elif len(options.files) > 1 or roles or any(settings.values()):
        raise UsageError(f"{options.files[0]} describes itself. Name it alone, with no columns.")
    else:
        report = data_report.of_benchmark(options.files[0], loader)
    print(report.text())
    data_picture.save(report, Path(options.out))
    print(f"\nDrew {options.out}")


def _roles(options: Namespace) -> dict[str, list[Any]]:
    roles = {}
    for role in (*_SEVERAL, *_SINGLE):
        if words := [word.strip() for word in getattr(options, role) or ()]:
            columns = [int(word) if re.fullmatch(r"-?\d+", word) else word for word in words]
            roles[role] = [] if words == ["none"] else columns
    return roles
