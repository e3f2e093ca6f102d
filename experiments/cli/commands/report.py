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
    direction = parser.add_mutually_exclusive_group().add_argument
    for word, is_lower, names in (
        ("lower", True, "a name that ends in loss"),
        ("higher", False, "any other"),
    ):
        flag, text = f"--{word}-is-better", f"the default for {names}"
        direction(flag, dest="is_lower", action="store_const", const=is_lower, help=text)
    add("--out", type=Path, metavar="FILE", help="the page (default: DIR/report.html)")
    options = parser.read(argv)

    from rlcore._base.files import write_bytes
    from rlcore.experiments.reports import columns, comparison, page

    out = options.out or options.folders[0] / "report.html"
    if out.suffix.lower() not in (".html", ".htm"):
        raise UsageError(f"The page's name must end in .html, got {out}.")
    report = comparison.Comparison(options.folders, options.metric, options.is_lower)
    print(report, flush=True)
    write_bytes(out, page.page(report).encode())
    table = out.with_name(f"{out.stem}-runs.csv")
    columns.write_csv(columns.columns_of(report.runs, report.damaged), table)
    print(f"\nPage: {out}\nRuns: {table}")
