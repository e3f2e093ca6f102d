"""The options that several commands share."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal, Self

from rlcore._base.checks import UsageError
from rlcore.data.validation import Count
from rlcore.experiments.cli import config_file
from rlcore.experiments.cli.flags import SETTING, Command, Natural, Parser, Words, option
from rlcore.experiments.recipes import keywords
from rlcore.experiments.recipes.settings import ADDED
from rlcore.experiments.runs.config import RunConfig
from rlcore.experiments.runs.folder import begun_as
from rlcore.experiments.runs.recipe import Recipe, reopened

_NOT_IN_FILES = {"config", "trust", "inexact", "reference"}
_GIVING_WAY = {*_NOT_IN_FILES, *ADDED, "track"}
"""A recipe's setting may have the name of one of these options, and then takes its place."""


@dataclasses.dataclass(kw_only=True)
class MayTrust(Command):
    """A command that may meet someone else's code."""

    trust: bool = False
    """Run the code that a folder or a dataset names, even if someone else made it."""


@dataclasses.dataclass(kw_only=True)
class UsesThreads(MayTrust):
    """A command that trains."""

    threads: Count = 1
    """How many threads torch uses. More of them help only large networks."""


@dataclasses.dataclass(kw_only=True)
class MakesAnEnv(Command):
    """A command that makes the env which the user names."""

    env_kwargs: Words = option("KEY=VALUE", ())
    """Give these keywords to the env."""
    wrapper: Words = option("FILE.py:NAME", ())
    """Wrap the env in these classes or functions. The first is innermost."""


@dataclasses.dataclass(kw_only=True)
class OpensARun(MayTrust):
    """A command that builds a stored run again."""

    folder: Path = option("DIR")
    """The run's folder."""
    recipe: str | None = option("FILE.py:NAME", None)
    """Say where the run's recipe is now, if its file has moved."""
    env: str | None = option("FILE.py:NAME", None)
    """Say where the run's env is now, if its file has moved."""
    wrapper: Words = option("FILE.py:NAME", ())
    """Say where the run's wrappers are now, if their files have moved."""

    def reopened(self) -> tuple[Recipe, RunConfig]:
        """Load the run's recipe and its config."""
        moved = {name: at for name in ("recipe", "env", "wrapper") if (at := getattr(self, name))}
        return reopened(self.folder, moved, self.trust)


@dataclasses.dataclass(kw_only=True)
class TakesARecipe(MakesAnEnv, UsesThreads):
    """A command whose first argument is a recipe, and whose flags include that recipe's settings.

    Attributes:
        given: The settings that flags give.
        from_file: The settings that `--config` gives.
        file_grid: The grid that `--config` gives.
    """

    reference: str = option("RECIPE")
    """A name from `rlcore list`, or my_file.py:function. Add --help to see its settings."""
    config: Path | None = option("FILE.toml", None)
    """Read values for any of these flags from this file. A flag wins over the file."""
    init_from: str | None = option("DIR", None)
    """Start from the weights of the agent in this run folder or file."""
    track: Literal["wandb", "mlflow"] | None = None
    """Log to this tracker too."""
    test_episodes: Natural = 20
    """How many unseen episodes score the final agent and the kept one."""
    checkpoint_every: Natural = 10_000
    """How many steps lie between two checkpoints. With 0 there are none."""
    recipe: Recipe = dataclasses.field(init=False)
    given: dict[str, Any] = dataclasses.field(init=False)
    from_file: dict[str, Any] = dataclasses.field(init=False)
    file_grid: dict[str, Any] = dataclasses.field(init=False)

    @classmethod
    def read(cls, name: str, argv: Sequence[str]) -> Self:
        parser = Parser(name, cls)
        if not argv or argv[0].startswith("-"):
            if {"-h", "--help"} & {*argv}:
                parser.read(["--help"])
            raise UsageError(f"Name the recipe first, as in `{parser.prog} dqn-cartpole`.")
        recipe = Recipe(argv[0])
        for taken in recipe.settings.keys() & parser.options.keys() - _GIVING_WAY:
            raise UsageError(
                f"{recipe.name} has a setting {taken!r}, but that is an option of `{parser.prog}` "
                "itself. Rename the setting."
            )
        parser.description = recipe.about.partition("\n\n")[0].replace("%(", "% (")
        parser.add_settings(f"settings of {recipe.name}", recipe.settings)
        flags, in_file = parser.read(argv), {}
        if "config" in flags:
            options = {n: each for n, each in parser.options.items() if n not in _NOT_IN_FILES}
            in_file = config_file.read(Path(flags["config"]).expanduser(), recipe, options)
        command = cls(**parser.checked(in_file | flags))
        given = _under(SETTING, flags)
        lists = ((name, words) for name, words in given.items() if isinstance(words, list))
        given |= {name: ",".join(words or ["true"]) for name, words in lists}  # A bare flag is on.
        given |= keywords.from_words(command.env_kwargs)
        if command.wrapper:
            given["wrapper"] = [] if command.wrapper in (("none",), ("[]",)) else command.wrapper
        if "init_from" in flags:
            given["init_from"] = command.init_from
        command.recipe, command.given = recipe, given
        command.from_file = _under(SETTING, in_file)
        command.file_grid = _under(config_file.GRID, in_file)
        return command

    def shared(self, seed: int, stored: Path | None) -> RunConfig:
        """Make the config that the options give, with the defaults that the file `stored` keeps."""
        sizes = self.threads, self.test_episodes, self.checkpoint_every
        given, reference = self.from_file | self.given, self.recipe.reference
        config = RunConfig(reference, given, seed, *sizes, track=self.track)
        return begun_as(stored, config) if stored else config


def _under(prefix: str, given: dict[str, Any]) -> dict[str, Any]:
    return {name.removeprefix(prefix): v for name, v in given.items() if name.startswith(prefix)}
