"""`rlcore report`."""

from collections.abc import Sequence
from pathlib import Path

from rlcore._base.checks import UsageError
from rlcore.experiments.cli.flags import Parser


def main(argv: Sequence[str]) -> None:
    parser = Parser("report", "DIR... [options]")
    add = parser.add_argument
    add("folders", nargs="+", type=Path, metavar="DIR", help="a sweep, or any folder of runs")
    add("--metric", default="final", help="final (default), best, seconds, steps or a logged name")
    add("--out", type=Path, metavar="FILE", help="the page (default: DIR/report.html)")
    options = parser.read(argv)

    from rlcore._base.files import write_bytes
    from rlcore.experiments.reports import columns, comparison, page

    out = options.out or options.folders[0] / "report.html"
    if out.suffix.lower() not in (".html", ".htm"):
        raise UsageError(f"The page's name must end in .html, got {out}.")
    report = comparison.Comparison(options.folders, options.metric)
    print(report, flush=True)
    write_bytes(out, page.page(report).encode())
    table = out.with_name(f"{out.stem}-runs.csv")
    columns.write_csv(columns.columns_of(report.runs, report.damaged), table)
    print(f"\nPage: {out}\nRuns: {table}")
