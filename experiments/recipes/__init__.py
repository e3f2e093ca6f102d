"""The built-in recipes, as `built_in.toml` lists them. Reading the list needs no torch."""

import tomllib
from pathlib import Path
from typing import Any, NamedTuple


class BuiltInRecipe(NamedTuple):
    """One row of the table.

    Attributes:
        function: The recipe's function, as "module:name".
        defaults: The defaults that replace those of its config.
        search: What `rlcore tune` tries by default, as for `--search`.
    """

    function: str
    defaults: dict[str, Any]
    search: dict[str, str]
    group: str
    about: str


def _read_recipes() -> dict[str, BuiltInRecipe]:
    recipes = {}
    tables: dict[str | None, dict[str, Any]] = {None: {}}
    groups = tomllib.loads(Path(__file__).with_name("built_in.toml").read_text("utf-8"))
    for group, members in groups.items():
        for name, own in members.items():
            tables[name] = tables[own.pop("base", None)] | own
            defaults = dict(tables[name])
            function, about = defaults.pop("function"), defaults.pop("about")
            search = defaults.pop("search", {})
            recipes[name] = BuiltInRecipe(f"{__name__}.{function}", defaults, search, group, about)
    return recipes


RECIPES = _read_recipes()
