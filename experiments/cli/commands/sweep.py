"""`rlcore sweep`."""

import argparse
import re
import shlex
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from rlcore._base import limits
from rlcore._base.checks import UsageError
from rlcore._base.escaping import printable
from rlcore.experiments.cli.flags import Parser
from rlcore.experiments.recipes import sources, values
from rlcore.experiments.runs.folder import LOG


def main(argv: Sequence[str]) -> int:
    parser = Parser("sweep", "RECIPE --out DIR [options] [--SETTING VALUE ...]")
    add = parser.add_argument
    add("--out", type=Path, metavar="DIR", help="the sweep's folder")
    add("--seeds", type=_seeds, default="0-4", help="such as 0-9 or 1,5,7-9 (default: 0-4)")
    add("--grid", nargs="+", action="extend", metavar="SETTING=A,B", help="values to try")
    parser.count("--jobs", 1, "trials at once (default: one a core)")
    add("--ray", nargs="?", const=True, default=False, metavar="ADDRESS", help="run them on Ray")
    add("--shard", type=_shard, metavar="I/N", help="run only the Ith of N shares of the trials")
    if argv and sources.names_config(argv[0]):
        reference, (given, options) = argv[0], _read_for_config(parser, argv[1:])
    else:
        parser.usage = (
            f"{parser.usage}\n       %(prog)s CONFIG.json5 --out DIR [options] [KEY=VALUE ...]"
        )
        recipe, given, options = parser.read_with_recipe(argv, switches=["trust"])
        reference = recipe.reference
    if options.out is None:
        parser.error("the following arguments are required: --out")

    from rlcore.experiments.sweeps import sweep

    names = "seeds", "jobs", "ray", "shard", "threads", "test_episodes", "checkpoint_every", "track"
    same = {name: getattr(options, name) for name in names if name in options}
    same["trust"] = bool(options.trust)
    grid: dict[str, Any] = _grid(options.grid or [])
    flagged = {name.replace("-", "_") for name in (*given, *grid)}  # These win over the file.
    grid = {name: v for name, v in options.file.grid.items() if name not in flagged} | grid
    given = {name: v for name, v in options.file.settings.items() if name not in flagged} | given
    try:
        result = sweep(reference, options.out, grid=grid, settings=given, **same)
    except (KeyboardInterrupt, SystemExit):
        print("Interrupted. The same command finishes what is missing.", file=sys.stderr)
        raise
    print(
        f"{len(result.finished)} finished, {len(result.skipped)} finished earlier, "
        f"{len(result.failed)} failed. To compare: rlcore report {shlex.quote(str(options.out))}",
        flush=True,
    )
    for name, error in result.failed.items():
        print(
            f"Failed: {name}: {printable(error)}\n  See {options.out / name / LOG}",
            file=sys.stderr,
        )
    return 1 if result.failed else 0


def _read_for_config(
    parser: Parser, argv: Sequence[str]
) -> tuple[dict[str, Any], argparse.Namespace]:
    """Return the config keys given as KEY=VALUE or --KEY VALUE, and the other options."""
    from rlcore.experiments.cli.config_file import ConfigFile

    parser.usage = "%(prog)s CONFIG.json5 [KEY=VALUE ...] --out DIR [options]"
    parser.count("--threads", 1, "torch's threads", 1)
    parser.switch("trust")
    parser.add_argument("shared", nargs="*", metavar="KEY=VALUE", help="a key of the config")
    pairs, rest, words, is_grid = [], [], iter(argv), False
    for word in words:
        is_grid = word.partition("=")[0] == "--grid" if word.startswith("--") else is_grid
        if re.match(r"--[\w-]+\.", word):
            pairs.append(word[2:] if "=" in word else f"{word[2:]}={next(words, '')}")
        elif not is_grid and re.match(r"\w+(\.\w+)+=", word):
            pairs.append(word)
        else:
            rest.append(word)
    options = parser.read(rest)
    if strays := [word for word in options.shared if "=" not in word]:
        parser.error(f"write a key of the config as KEY=VALUE, not {strays[0]!r}")
    options.file = ConfigFile()
    return dict(pair.split("=", 1) for pair in (*pairs, *options.shared)), options


def _seeds(written: str) -> list[int]:
    seeds: list[int] = []
    for part in written.split(","):
        found = re.fullmatch(r"\s*(\d+)(?:\s*(?:-|\.\.)\s*(\d+))?\s*", part)
        if not found or not (span := range(int(found[1]), int(found[2] or found[1]) + 1)):
            raise argparse.ArgumentTypeError(f"write them as 0-9 or 1,5,7-9, not {written!r}")
        if len(seeds) + span.stop - span.start > limits.SEEDS:
            raise argparse.ArgumentTypeError(f"the limit is {limits.SEEDS:,} seeds")
        seeds += span
    return seeds


def _shard(written: str) -> tuple[int, int]:
    if not (found := re.fullmatch(r"(\d+)/(\d+)", written)):
        raise argparse.ArgumentTypeError(f"write it as 0/4, not {written!r}")
    return int(found[1]), int(found[2])


def _grid(axes: list[str]) -> dict[str, list[str]]:
    grid: dict[str, list[str]] = {}
    for axis in axes:
        name, _, choices = axis.partition("=")
        if not all(listed := values.split(choices)):
            raise UsageError(f"Write --grid as SETTING=A,B with no spaces, not {axis!r}.")
        grid.setdefault(name.strip(), []).extend(listed)
    return grid
