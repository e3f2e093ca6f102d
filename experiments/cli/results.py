"""The commands that show runs' results: `rlcore plot` and `rlcore report`."""

import sys
from pathlib import Path

from rlcore._base import figures, files
from rlcore._base.checks import UsageError
from rlcore.experiments.cli.flags import Command, Words, option, page_file
from rlcore.experiments.reports import columns, comparison
from rlcore.experiments.runs import curves, folder


class PlotCommand(Command):
    """`rlcore plot`.

    Each env gets a row. A picture holds up to 30 envs with 56 lines each. Damaged runs are named
    and left out.
    """

    folders: Words = option("DIR")
    """A run's folder, or any folder that holds runs."""
    metric: Words = option("NAME", (), action="append", nargs=None)
    """Draw this logged number in place of the returns. Repeat the flag to draw several."""
    out: Path = option("FILE", Path("curves.png"))
    """The picture to write, which is a .png, .svg or .pdf file."""

    def main(self) -> None:
        runs, damaged = folder.readable_runs(self.folders)
        damaged |= {run.path: why for run in runs if (why := run.pass_over_damaged_metrics())}
        if damaged and not (runs := [run for run in runs if run.path not in damaged]):
            raise UsageError("\n".join(damaged.values()))
        for why in damaged.values():
            print(f"rlcore: Left out a damaged run. {why}", file=sys.stderr)
        figures.save(curves.draw(runs, self.metric), self.out)
        print(f"Drew {len(runs)} run{'s' * (len(runs) > 1)} in {self.out}")


class ReportCommand(Command):
    """`rlcore report`."""

    folders: tuple[Path, ...] = option("DIR")
    """A sweep's folder, or any folder that holds runs."""
    metric: str = option("NAME", "final")
    """What to compare: the final or the best agent's score, seconds, steps, or a logged name."""
    lower_is_better: bool = False
    """Rank the lowest first. This is the default for a name that ends in "loss"."""
    higher_is_better: bool = False
    """Rank the highest first. This is the default for any other name."""
    out: Path | None = option("FILE", None)
    """The page to write. The default is report.html in the first folder."""

    def main(self) -> None:
        out = page_file(self.out or self.folders[0] / "report.html")
        if self.lower_is_better and self.higher_is_better:
            raise UsageError("Give only one of --lower-is-better and --higher-is-better.")
        is_lower = False if self.higher_is_better else self.lower_is_better or None
        report = comparison.Comparison(self.folders, self.metric, is_lower)
        print(report, flush=True)
        files.write_bytes(out, report.page().encode())
        table = out.with_name(f"{out.stem}-runs.csv")
        columns.write_csv(columns.columns_of(report.runs, report.damaged), table)
        print(f"\nPage: {out}\nRuns: {table}")
