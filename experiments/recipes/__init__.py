"""The built-in recipes, as `built_in.toml` lists them. Reading the list needs no torch."""

import tomllib
from pathlib import Path
from typing import Any, NamedTuple


class BuiltInRecipe(NamedTuple):
    """A recipe's function, as "module:name", and the defaults that replace its config's own."""

    function: str
    defaults: dict[str, Any]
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
            recipes[name] = BuiltInRecipe(f"{__name__}.{function}", defaults, group, about)
    return recipes


RECIPES = _read_recipes()
