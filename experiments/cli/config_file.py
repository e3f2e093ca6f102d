"""Reads `--config FILE.toml`, whose keys are the command's flags."""

import tomllib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from rlcore._base import files, limits, sources
from rlcore._base.checks import UsageError, suggestion
from rlcore._base.other_names import hint_for
from rlcore.experiments.cli.flags import SETTING
from rlcore.experiments.recipes import keywords, values
from rlcore.experiments.recipes.settings import Setting
from rlcore.experiments.runs.recipe import Recipe

GRID = "grid."


def read(path: Path, recipe: Recipe, options: Mapping[str, Setting]) -> dict[str, Any]:
    """Read and check the file. Keys are as from `Parser.read`, and a grid's start with `GRID`."""
    content: dict[str, Any] = {}
    for key, value in _flattened(path, _parsed(path), ""):
        try:
            if {key, SETTING + key} & content.keys():
                raise UsageError(f"{key} is given twice.")
            if key == "env_kwargs" and key in recipe.added and isinstance(value, list):
                words = keywords.from_words(list(map(str, value)))
                content |= {SETTING + n: recipe.setting(n).read(words[n]) for n in words}
            elif recipe.has(key):
                content[SETTING + key] = _setting(recipe, key, value, path.parent)
            elif key.partition(".")[0] == "grid" and "grid" in options:
                if key == "grid" or not isinstance(value, list):
                    raise UsageError("Write the grid as a table: [grid], then SETTING = [A, B].")
                name = key.removeprefix(GRID)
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
