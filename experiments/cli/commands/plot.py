"""`rlcore plot`."""

import sys
from collections.abc import Sequence
from pathlib import Path

from rlcore._base.checks import UsageError
from rlcore.experiments.cli.flags import Parser


def main(argv: Sequence[str]) -> None:
    parser = Parser("plot", "DIR... [options]")
    add = parser.add_argument
    add("folders", nargs="+", metavar="DIR", help="a run folder, or a folder of them")
    add("--metric", action="append", metavar="NAME", help="draw this, not the returns; repeatable")
    add("--out", default="curves.png", metavar="FILE", help=".png, .svg or .pdf (%(default)s)")
    options = parser.read(argv)

    from rlcore._base import figures
    from rlcore.experiments.runs import curves, folder

    runs, damaged = folder.sound_runs(options.folders)
    damaged |= {run.path: why for run in runs if (why := run.pass_over_damaged_metrics())}
    if damaged and not (runs := [run for run in runs if run.path not in damaged]):
        raise UsageError("\n".join(damaged.values()))
    for why in damaged.values():
        print(f"rlcore: Left out a damaged run. {why}", file=sys.stderr)
    figures.save(curves.draw(runs, options.metric or ()), Path(options.out))
    print(f"Drew {len(runs)} run{'s' * (len(runs) > 1)} in {options.out}")
