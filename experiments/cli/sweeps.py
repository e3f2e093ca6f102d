"""`rlcore sweep`."""

import dataclasses
import re
import shlex
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from rlcore._base import limits
from rlcore._base.checks import UsageError
from rlcore._base.escaping import printable
from rlcore.data.validation import Count
from rlcore.experiments.cli.flags import Words, option
from rlcore.experiments.cli.options import TakesARecipe, UsesThreads
from rlcore.experiments.recipes import values
from rlcore.experiments.runs.config import names_config
from rlcore.experiments.runs.folder import LOG
from rlcore.experiments.sweeps import sweep


@dataclasses.dataclass(kw_only=True)
class RunsTrials(UsesThreads):
    """A command that runs many trials into one folder."""

    out: Path = option("DIR", None)
    """The folder for all the trials. It is required. If it holds some, the rest are run."""
    jobs: Count | None = None
    """How many trials run at once. The default is one for each core."""
    ray: bool | str = option("ADDRESS", False, nargs="?", const="true")
    """Run the trials on Ray, in the cluster at this address if one is given."""

    def __post_init__(self) -> None:
        if self.out is None:
            raise UsageError("Say which folder gets the trials, with --out DIR.")


@dataclasses.dataclass(kw_only=True)
class SweepsAGrid(RunsTrials):
    """What the sweeps of a recipe and of an offline config share."""

    seeds: str | tuple[int, ...] = option("SEEDS", "0-4", action="store", nargs=None)
    """The seeds to run, such as 0-9 or 1,5,7-9."""
    grid: Words = option("SETTING=A,B", ())
    """Try each of these values of a setting, in every combination with the other settings."""
    shard: str | None = option("I/N", None)
    """Run only the Ith of N shares of the trials, as one job of a job array does."""

    def sweep(self, reference: str, **more: Any) -> int:
        """Run the sweep, say how it went, and return the exit status."""
        more |= {"jobs": self.jobs, "ray": self.ray, "threads": self.threads, "trust": self.trust}
        seeds, shard = _seeds(values.text(values.plain(self.seeds))), _shard(self.shard)
        try:
            result = sweep(reference, self.out, seeds=seeds, shard=shard, **more)
        except (KeyboardInterrupt, SystemExit):
            print("Interrupted. The same command finishes what is missing.", file=sys.stderr)
            raise
        counts = f"{len(result.finished)} finished, {len(result.skipped)} finished earlier"
        compare = f"To compare: rlcore report {shlex.quote(str(self.out))}"
        print(f"{counts}, {len(result.failed)} failed. {compare}", flush=True)
        for name, error in result.failed.items():
            log = self.out / name / LOG
            print(f"Failed: {name}: {printable(error)}\n  See {log}", file=sys.stderr)
        return 1 if result.failed else 0


@dataclasses.dataclass(kw_only=True)
class SweepCommand(SweepsAGrid, TakesARecipe):
    """`rlcore sweep`, for a recipe.

    An offline config can stand in the recipe's place: `rlcore sweep CONFIG.json5 --help`.
    """

    @classmethod
    def read(cls, name: str, argv: Sequence[str]) -> Any:
        if not argv or not names_config(argv[0]):
            return super().read(name, argv)
        pairs, rest, words = [], [], iter(argv[1:])
        for word in words:  # A key of the config may also be written as --KEY VALUE.
            if re.match(r"--[\w-]+\.", word):
                pairs.append(word[2:] if "=" in word else f"{word[2:]}={next(words, '')}")
            else:
                rest.append(word)
        return OfflineSweepCommand.read(name, [argv[0], *pairs, *rest])

    def main(self) -> int:
        grid = _grid(self.grid)
        flagged = {name.replace("-", "_") for name in (*self.given, *grid)}  # They beat the file.
        grid = {name: v for name, v in self.file_grid.items() if name not in flagged} | grid
        given = {name: v for name, v in self.from_file.items() if name not in flagged} | self.given
        same = {
            name: getattr(self, name) for name in ("test_episodes", "checkpoint_every", "track")
        }
        return self.sweep(self.recipe.reference, grid=grid, settings=given, **same)


@dataclasses.dataclass(kw_only=True)
class OfflineSweepCommand(SweepsAGrid):
    """`rlcore sweep`, for an offline config."""

    config: str = option("CONFIG")
    """The offline config, which is a JSON5 file."""
    overrides: Words = option("KEY=VALUE", nargs="*")
    """A value that all trials have for a key of the config, such as train.batch_size=64."""

    def main(self) -> int:
        if strays := [word for word in self.overrides if "=" not in word]:
            raise UsageError(f"Write a key of the config as KEY=VALUE, not {strays[0]!r}.")
        given = dict(word.split("=", 1) for word in self.overrides)
        return self.sweep(self.config, grid=_grid(self.grid), settings=given)


def _seeds(written: str) -> list[int]:
    seeds: list[int] = []
    for part in written.split(","):
        found = re.fullmatch(r"\s*(\d+)(?:\s*(?:-|\.\.)\s*(\d+))?\s*", part)
        if not found or not (span := range(int(found[1]), int(found[2] or found[1]) + 1)):
            raise UsageError(f"Can't read the seeds {written!r}; write them as 0-9 or 1,5,7-9.")
        limits.within("The number of seeds", len(seeds) + span.stop - span.start, limits.SEEDS)
        seeds += span
    return seeds


def _shard(written: str | None) -> tuple[int, int] | None:
    if written is None:
        return None
    if not (found := re.fullmatch(r"(\d+)/(\d+)", written)):
        raise UsageError(f"Write --shard as 0/4, not {written!r}.")
    return int(found[1]), int(found[2])


def _grid(axes: Words) -> dict[str, list[str]]:
    grid: dict[str, list[str]] = {}
    for axis in axes:
        name, _, choices = axis.partition("=")
        if not all(listed := values.split(choices)):
            raise UsageError(f"Write --grid as SETTING=A,B with no spaces, not {axis!r}.")
        grid.setdefault(name.strip(), []).extend(listed)
    return grid
