"""The flags of the commands that take a recipe, and `--config`, which reads them from a file."""

import dataclasses
import tomllib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, Self

from rlcore._base import files, limits, sources
from rlcore._base.checks import UsageError, suggestion
from rlcore._base.other_names import hint_for
from rlcore.experiments.cli.flags import Command, Natural, Parser, UsesThreads, Words, option
from rlcore.experiments.recipes import keywords, values
from rlcore.experiments.recipes.settings import ADDED, Setting
from rlcore.experiments.runs.config import RunConfig
from rlcore.experiments.runs.recipe import Recipe

_NOT_IN_FILES = {"config", "trust", "inexact", "_reference"}
_GIVING_WAY = {*_NOT_IN_FILES, *ADDED, "track"}
"""A recipe's setting may have the name of one of these options, and then takes its place."""


class MakesAnEnv(Command):
    """A command that makes the env which the user names."""

    env_kwargs: Words = option("KEY=VALUE", ())
    """Give these keywords to the env."""
    wrapper: Words = option("FILE.py:NAME", ())
    """Wrap the env in these classes or functions. The first is innermost."""


class TakesARecipe(MakesAnEnv, UsesThreads):
    """A command whose first argument is a recipe, and whose flags include that recipe's settings.

    Attributes:
        given: The settings that flags give.
        from_file: The settings that `--config` gives.
        file_grid: The grid that `--config` gives.
    """

    _reference: str = option("RECIPE")
    """A name from `rlcore list`, or my_file.py:function. Add --help to see its settings."""
    config: Path | None = option("FILE.toml", None)
    """Read values for any of these flags from this file. A flag wins over the file."""
    init_from: str | None = option("DIR", None)
    """Start from the weights of the agent in this run folder or file."""
    track: Literal["wandb", "mlflow"] | None = None
    """Log to this tracker too."""
    test_episodes: Natural = 20
    """How many unseen episodes score the final agent and the kept one. With 0, none do."""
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
        if "config" in flags and "config" in parser.options:
            options = {n: each for n, each in parser.options.items() if n not in _NOT_IN_FILES}
            in_file = _read_config(Path(flags["config"]).expanduser(), recipe, options)
        command = cls(**parser.checked(in_file | flags))
        if command.wrapper in (("none",), ("[]",)):
            flags["wrapper"] = []
        command.recipe = recipe
        command.given = recipe.spread({n: v for n, v in flags.items() if recipe.has(n)})
        command.from_file = {n: v for n, v in in_file.items() if recipe.has(n)}
        axes = (name for name in in_file if name.startswith("grid."))
        command.file_grid = {name.removeprefix("grid."): in_file[name] for name in axes}
        return command

    def shared(self, seed: int) -> RunConfig:
        """Make the config that the options and the given settings describe."""
        sizes = self.threads, self.test_episodes, self.checkpoint_every
        given = self.from_file | self.given
        return RunConfig(self.recipe.reference, given, seed, *sizes, track=self.track)


def _read_config(path: Path, recipe: Recipe, options: Mapping[str, Setting]) -> dict[str, Any]:
    """Read and check the file of `--config`. Its keys come back dotted, as in `grid.gamma`."""
    content: dict[str, Any] = {}
    for key, value in _flattened(path, _parsed(path), ""):
        try:
            if key in content:
                raise UsageError(f"{key} is given twice.")
            if key == "env_kwargs" and key in recipe.added and isinstance(value, list):
                content |= {n: recipe.setting(n).read(v) for n, v in keywords.named(value).items()}
            elif recipe.has(key):
                content[key] = _setting(recipe, key, value, path.parent)
            elif key.partition(".")[0] == "grid" and "grid" in options:
                if key == "grid" or not isinstance(value, list):
                    raise UsageError("Write the grid as a table: [grid], then SETTING = [A, B].")
                name = key.removeprefix("grid.")
                content[key] = [_setting(recipe, name, each, path.parent) for each in value]
            elif key in options:
                content[key] = value
                options[key].read(value)
            else:
                known = [*options, *recipe.settings, *recipe.added]
                hint = hint_for(key, known) or suggestion(key.partition(".")[0], known)
                raise UsageError(f"There is no key {key!r}.{hint or ' The keys are the flags.'}")
        except UsageError as error:
            raise UsageError(f"{path}: {error}") from None
    return content


def _parsed(path: Path) -> dict[str, object]:
    sources.require_file(path)
    limits.within(f"The size of {path}", path.stat().st_size, limits.CONFIG_BYTES)
    try:
        return tomllib.loads(files.decode(path.read_bytes()))
    except ValueError as error:
        raise UsageError(f"{path} is not valid TOML: {error}.") from None
    except RecursionError:
        raise UsageError(f"{path} nests deeper than the limit of {limits.NESTING}.") from None


def _flattened(path: Path, table: dict[str, Any], prefix: str) -> Iterator[tuple[str, object]]:
    limits.within(f"The depth of {path}", prefix.count("."), limits.NESTING)
    for key, value in table.items():
        name = prefix + key.strip().replace("-", "_")
        if isinstance(value, dict) and not prefix.endswith(keywords.PREFIX):
            yield from _flattened(path, value, f"{name}.")
        else:
            yield name, value


def _setting(recipe: Recipe, name: str, value: object, home: Path) -> object:
    """Check a setting's value. A file that it names is looked for beside the TOML file first."""
    if recipe.is_keyword(name):
        value = keywords.plain(value)  # TOML has types, so "5" is text.
    checked = {name: values.plain(recipe.setting(name).read(value))}
    found = recipe.with_paths(checked, lambda path: home / path if (home / path).exists() else path)
    return found[name]
