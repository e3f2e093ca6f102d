"""The commands that run many trials: `rlcore sweep` and `rlcore tune`."""

import contextlib
import re
import shlex
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from rlcore._base import limits, sources
from rlcore._base.checks import UsageError
from rlcore._base.escaping import printable
from rlcore._persist.trust import trusting
from rlcore.data.validation import Count
from rlcore.experiments.cli.flags import Natural, UsesThreads, Words, option
from rlcore.experiments.cli.recipe_flags import TakesARecipe
from rlcore.experiments.recipes import RECIPES, values
from rlcore.experiments.runs.config import names_config
from rlcore.experiments.runs.folder import LOG, run_name
from rlcore.experiments.sweeps import sweep
from rlcore.experiments.sweeps.tuning import BEST, AdaptiveSweep
from rlcore.hooks.progress import short


class RunsTrials(UsesThreads):
    """A command that runs many trials into one folder."""

    out: Path = option("DIR", None)
    """The folder for the trials, which is required. Trials that it already holds are resumed."""
    jobs: Count | None = None
    """How many trials run at once. The default is one for each core. On Ray, it is as many as the
    cluster has cores for, up to 200."""
    ray: bool | str = option("ADDRESS", False, nargs="?", const="true")
    """Run the trials on Ray, in the cluster at this address if one is given."""

    def __post_init__(self) -> None:
        if self.out is None:
            raise UsageError("Say which folder gets the trials, with --out DIR.")
        self.out = self.out.expanduser()

    def status(self, summary: str, failed: dict[str, str]) -> int:
        """Print the summary and the failed trials, and return the exit status."""
        print(f"{summary} To compare: rlcore report {shlex.quote(str(self.out))}", flush=True)
        for name, error in failed.items():
            log = self.out / name / LOG
            print(f"Failed: {name}: {printable(error)}\n  See {log}", file=sys.stderr)
        return 1 if failed else 0


@contextlib.contextmanager
def _resumable() -> Iterator[None]:
    try:
        yield
    except (KeyboardInterrupt, SystemExit):
        print("Interrupted. The same command finishes what is missing.", file=sys.stderr)
        raise


class SweepsAGrid(RunsTrials):
    """What the sweeps of a recipe and of an offline config share."""

    seeds: str | tuple[int, ...] = option("SEEDS", "0-4", action="store", nargs=None)
    """The seeds to run, such as 0-9 or 1,5,7-9."""
    grid: Words = option("SETTING=A,B", ())
    """Try each of these values of a setting, in every combination with the other settings."""
    shard: str = option("I/N", "0/1")
    """Run only the Ith of N shares of the trials, as one job of a job array does. I may count from
    0 or from 1."""

    def sweep(self, reference: str, **more: Any) -> int:
        """Run the sweep, say how it went, and return the exit status."""
        more |= {"jobs": self.jobs, "ray": self.ray, "threads": self.threads, "trust": self.trust}
        seeds, shard = _seeds(values.text(values.plain(self.seeds))), _shard(self.shard)
        with _resumable():
            result = sweep(reference, self.out, seeds=seeds, shard=shard, **more)
        counts = f"{len(result.finished)} finished, {len(result.skipped)} finished earlier"
        return self.status(f"{counts}, {len(result.failed)} failed.", result.failed)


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
        same = {n: getattr(self, n) for n in ("test_episodes", "checkpoint_every", "track")}
        return self.sweep(self.recipe.reference, grid=grid, settings=given, **same)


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


class TuneCommand(RunsTrials, TakesARecipe):
    """`rlcore tune`."""

    search: Words = option("SETTING=VALUES", ())
    """Search this setting. Write VALUES as LOW:HIGH, as log:LOW:HIGH for a log scale, or as A,B,C.
    Most built-in recipes have a search of their own, which is the default."""
    trials: Count = 30
    """How many trials to run in all."""
    seed: Natural = 0
    """The seed of the search, and of every trial."""
    out: Path = option("DIR", None)
    """The trials' folder. Those that it holds are resumed. The default is runs/RECIPE-tuning."""
    jobs: Count | None = None
    """How many trials run at once. The default is one for each core, up to a fifth of them."""

    def __post_init__(self) -> None:
        name = run_name(sources.short_name(self._reference))
        self.out = (self.out or Path("runs", f"{name}-tuning")).expanduser()

    def main(self) -> int:
        limits.within("The number of trials", self.trials, limits.TRIALS)
        search = AdaptiveSweep(self.recipe, self.shared(self.seed), self.out, self._space())
        with trusting(self.trust), _resumable():
            search.run(self.trials, self.jobs, self.ray)
        if (best := search.best) is not None:
            score = short(best.summary["final"]["score"])
            print(f"The best trial scored {score}, with {printable(search.shown(best.config))}.")
            words = ["rlcore", "run", self._reference, "--config", str(self.out / BEST)]
            print(f"To train with these settings: {shlex.join(words)} --seed {self.seed + 1}")
        elif not search.failed:
            raise UsageError("No trial has a score. Give the recipe's Evaluate player= or score=.")
        runs = search.finished.values()
        pruned = sum(run.summary["pruned"] for run in runs)
        counts = f"{len(runs) - pruned} finished, {pruned} pruned, {len(search.failed)} failed"
        steps = sum(run.summary["steps"] or 0 for run in runs)
        return self.status(f"{counts}, in {steps:,} steps.", search.failed)

    def _space(self) -> dict[str, str]:
        """Return the values to search, by setting."""
        space: dict[str, str] = {}
        for written, choices in _axes("--search", "SETTING=LOW:HIGH or SETTING=A,B", self.search):
            if (name := self.recipe.setting(written).name) in space | self.given:
                raise UsageError(f"{name} is given twice. Either search it or set it.")
            space[name] = choices
        usual = RECIPES[self._reference].search if self._reference in RECIPES else {}
        space = space or {n: usual[n] for n in usual if n not in self.given | self.from_file}
        if not space:
            raise UsageError("Say what to search, as in --search learning_rate=log:1e-4:1e-2.")
        return space


def _seeds(written: str) -> list[int]:
    seeds: list[int] = []
    for part in written.split(","):
        found = re.fullmatch(r"\s*(\d+)(?:\s*(?:-|\.\.)\s*(\d+))?\s*", part)
        if not found or not (span := range(int(found[1]), int(found[2] or found[1]) + 1)):
            raise UsageError(f"Can't read the seeds {written!r}; write them as 0-9 or 1,5,7-9.")
        limits.within("The number of seeds", len(seeds) + span.stop - span.start, limits.SEEDS)
        seeds += span
    return seeds


def _shard(written: str) -> tuple[int, int]:
    if not (found := re.fullmatch(r"(\d+)/(\d+)", written)):
        raise UsageError(f"Write --shard as 0/4, not {written!r}.")
    return int(found[1]), int(found[2])


def _axes(flag: str, form: str, words: Words) -> Iterator[tuple[str, str]]:
    """Split each word of `--grid` or `--search` into a setting's name and its values."""
    for word in words:
        name, _, choices = word.partition("=")
        if not all(values.split(choices)):
            raise UsageError(f"Write {flag} as {form} with no spaces, not {word!r}.")
        yield name.strip(), choices


def _grid(words: Words) -> dict[str, list[str]]:
    grid: dict[str, list[str]] = {}
    for name, choices in _axes("--grid", "SETTING=A,B", words):
        grid.setdefault(name, []).extend(values.split(choices))
    return grid
