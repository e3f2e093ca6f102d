"""Runs that differ only in their seed form a group, named by what sets it apart."""

import dataclasses
from collections.abc import Callable, Sequence

from rlcore._base import sources
from rlcore.experiments.recipes import values
from rlcore.experiments.recipes.settings import is_added
from rlcore.experiments.runs.config import RunConfig
from rlcore.experiments.runs.folder import StoredRun


@dataclasses.dataclass
class Group:
    """One recipe with one choice of settings.

    Attributes:
        task: The `env` setting, or nothing. Scores compare only within a task.
        method: What tells the group from the others on its task.
    """

    task: str
    method: str
    runs: list[StoredRun]


def differing(configs: Sequence[RunConfig]) -> list[str]:
    """List the settings whose values differ between the runs, with "recipe" first if it does."""
    rows = [config.described() for config in configs]
    names = dict.fromkeys(["recipe", *(name for row in rows for name in row)])

    def texts(name: str) -> set[str]:
        # A missing `wrapper` or keyword means that there was none, which is a difference. Any other
        # missing setting was added to the recipe later, which is not.
        return {values.text(row.get(name, "")) for row in rows if name in row or is_added(name)}

    return [name for name in names if len(texts(name)) > 1]


def group(runs: Sequence[StoredRun]) -> list[Group]:
    """Group the runs. The groups are in order of their first run."""
    by_recipe: dict[str, list[RunConfig]] = {}
    for run in runs:
        by_recipe.setdefault(run.config.name, []).append(run.config)
    varied = {name: [n for n in differing(cs) if n != "env"] for name, cs in by_recipe.items()}
    label = _labeller(runs)
    groups: dict[tuple[str, str], Group] = {}
    for run in runs:
        name, settings = run.config.name, run.config.settings
        parts = [f"{key}={label(settings[key])}" for key in varied[name] if key in settings]
        method = " ".join([name, *parts] if len(by_recipe) > 1 or not parts else parts)
        task = label(settings.get("env", ""))
        groups.setdefault((task, method), Group(task, method, [])).runs.append(run)
    return list(groups.values())


def _labeller(runs: Sequence[StoredRun]) -> Callable[[object], str]:
    """Return a function that labels a value, shortening a path if its file's name is unique."""
    places: dict[str, set[str]] = {}
    for run in runs:
        for value in run.config.settings.values():
            for item in value if isinstance(value, list) else [value]:
                if isinstance(item, str):
                    places.setdefault(sources.shown(item), set()).add(item)

    def short(item: object) -> object:
        is_alone = isinstance(item, str) and len(places.get(sources.shown(item), ())) == 1
        return sources.shown(str(item)) if is_alone else item

    return lambda v: values.text(list(map(short, v)) if isinstance(v, list) else short(v))
