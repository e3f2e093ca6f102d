"""A recipe, built in or a user's: its settings, and the experiment that it builds."""

import dataclasses
import inspect
import os
import random
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from rlcore._base import limits, seeds, sources
from rlcore._base.checks import UsageError, UsageTypeError, count, suggestion
from rlcore._base.other_names import hint_for
from rlcore.core.stop import StopAfterNSteps, leaves_of
from rlcore.envs import as_env
from rlcore.experiment import Experiment
from rlcore.experiments.recipes import RECIPES, envs, keywords, settings, values
from rlcore.experiments.runs.config import CONFIG, RunConfig, names_config, trusted_config
from rlcore.experiments.runs.formats import read_or_nothing


class Recipe:
    """The recipe that a built-in name, `my_file.py:function` or `my.module:function` stands for.

    Attributes:
        reference: Its name, or its file's absolute path and function.
        name: A short name, for folders and titles.
        settings: What can be set, by name. A config's `seed` is the run's, and is not among them.
        added: The settings that the command line adds to any recipe, such as `wrapper`.
    """

    def __init__(self, reference: str) -> None:
        built_in = RECIPES.get(reference)
        if names_config(reference):
            raise UsageError(
                f"{reference} is an offline config, not a recipe. `rlcore fit` and `rlcore sweep` "
                "train it, and go on with it; `rlcore assess` judges what they made."
            )
        if not (built_in or sources.is_code(reference)):
            raise UsageError(
                f"There is no recipe {reference!r}.{suggestion(reference, RECIPES)} "
                "`rlcore list` shows the built-in ones; your own is my_file.py:function."
            )
        self.function = sources.find(built_in.function if built_in else reference)
        self.reference = sources.relocated(reference, Path.resolve)
        self.name = sources.short_name(self.reference)
        self.about = built_in.about if built_in else inspect.getdoc(self.function) or ""
        self._class = self._config_class()
        found = {s.name: s for s in settings.settings_of(self._class)} if self._class else {}
        self.settings = {}
        for name, value in built_in.defaults.items() if built_in else ():
            setting = found.pop(name)
            self.settings[name] = dataclasses.replace(setting, default=setting.read(value))
        self._takes_seed = found.pop("seed", None) is not None
        self.settings |= found
        own = {name.partition(".")[0] for name in self.settings}
        self.added = {name: added for name, added in settings.ADDED.items() if name not in own}
        self._names_env = self._class is not None and issubclass(self._class, envs.NamesItsEnv)

    def is_keyword(self, name: str) -> bool:
        """Say whether a name stands for one of the env's keywords, as `env_kwargs.size` does."""
        return name.startswith(keywords.PREFIX) and "env_kwargs" in self.added

    def has(self, name: str) -> bool:
        """Say whether `setting` knows this name."""
        return name in self.settings or name in self.added or self.is_keyword(name)

    def setting(self, name: str) -> settings.Setting:
        """Return the setting of this name, which may be written with dashes or underscores."""
        if not self.has(key := name.replace("-", "_")):
            hint = hint_for(name, self.settings | self.added)
            raise UsageError(f"{self.name} has no setting {name!r}.{hint}")
        if key in self.settings:
            return self.settings[key]
        if key != "init_from" and not self._names_env:
            raise UsageError(
                f"{self.name} makes its own env, so --env-kwargs and --wrapper can't reach it. Put "
                "them in the recipe, or use one that takes --env, such as dqn or ppo."
            )
        if key == "env_kwargs":
            raise UsageError("Name each of the env's keywords, as in env_kwargs.size.")
        return self.added.get(key) or settings.Keyword(key, object, settings.REQUIRED)

    def spread(self, given: Mapping[str, Any]) -> dict[str, Any]:
        """Turn the dict or the words of `env_kwargs` into one setting for each keyword."""
        if "env_kwargs" in self.added and isinstance(given.get("env_kwargs"), Mapping | list):
            rest = {name: value for name, value in given.items() if name != "env_kwargs"}
            return keywords.named(given["env_kwargs"]) | rest
        return dict(given)

    def complete(self, given: Mapping[str, Any]) -> dict[str, Any]:
        """Check `given`, and return every setting in its JSON form, with absolute paths."""
        chosen = {name: setting.default for name, setting in self.settings.items()}
        for name, value in given.items():
            setting = self.setting(name)
            chosen[setting.name] = setting.read(value)
            if setting.name in self.added and chosen[setting.name] == setting.default:
                del chosen[setting.name]
        if missing := [self.settings[n].flag for n, v in chosen.items() if v is settings.REQUIRED]:
            raise UsageError(f"{self.name} needs {' and '.join(missing)}.")
        return self.with_paths({name: values.plain(v) for name, v in chosen.items()}, Path.resolve)

    def configure(self, given: Mapping[str, Any], options: RunConfig) -> RunConfig:
        """Return the config of a run with these settings, whose other fields are from `options`."""
        chosen = self.complete(options.defaults | options.settings | dict(given))
        usual = [n for n, each in self.settings.items() if chosen[n] == values.plain(each.default)]
        config = dataclasses.replace(options, settings=chosen, usual=usual)
        if source := self.init_from(chosen):  # Its agent must be shown the fields that it knows.
            home = source if os.path.isdir(source) else os.path.dirname(source)
            if read_or_nothing(Path(home, CONFIG)).get("hides_sets"):
                config = dataclasses.replace(config, hides_sets=True)
        modules = filter(None, map(sources.module_of, config.named_code()))
        is_here = any(sources.is_in(Path.cwd(), module) for module in modules)
        return dataclasses.replace(config, modules_in=os.getcwd() if is_here else None)

    def with_paths(self, chosen: Mapping[str, Any], move: Callable[[Path], Path]) -> dict[str, Any]:
        """Apply `move` to each path in the settings `env`, `wrapper` and `init_from`."""
        moved = dict(chosen)
        for name, references in self.env_code(chosen).items():
            paths = [sources.relocated(each, move) for each in references]
            moved[name] = paths[0] if name == "env" else paths
        if source := self.init_from(chosen):
            moved["init_from"] = str(move(Path(source).expanduser()))
        return moved

    def init_from(self, chosen: Mapping[str, Any]) -> Any:
        """Return the value of `--init-from`, unless the recipe has its own setting of that name."""
        return chosen.get("init_from") if "init_from" in self.added else None

    def env_code(self, chosen: Mapping[str, Any]) -> dict[str, list[str]]:
        """Return the references in the settings `env` and `wrapper`, if they name the run's env."""
        found = {"env": [chosen["env"]]} if self._names_env and "env" in chosen else {}
        if "wrapper" in self.added and chosen.get("wrapper"):
            found["wrapper"] = chosen["wrapper"]
        return found

    def build(self, config: RunConfig) -> Experiment:
        """Build the run's experiment. An extended run is built as at first, with a higher limit."""
        prepare(config.seed, config.threads)
        if config.first_budget is not None:
            # Whatever the recipe derives from `steps`, such as a schedule, then stays as it was.
            first = config.settings | {"steps": config.first_budget}
            experiment = self.experiment(first, config.seed, config.hides_sets)
            for leaf in leaves_of(experiment.stop_condition):
                if isinstance(leaf, StopAfterNSteps) and leaf.n == config.first_budget:
                    leaf.n = count("steps", config.settings["steps"])
                    return experiment
            as_env(experiment.env).close()
            prepare(config.seed, config.threads)
        return self.experiment(config.settings, config.seed, config.hides_sets)

    def try_out(self, chosen: Mapping[str, Any]) -> None:
        """Refuse a user's env that can't be made, and sizes past the limits, before any trial."""
        with seeds.globals_kept(), warnings.catch_warnings(action="ignore"):
            here = {**chosen, "device": "cpu"} if "device" in chosen else chosen
            has_extras = chosen.keys() - self.settings
            if self._names_env and (sources.is_code(chosen["env"]) or has_extras):
                self.config(here, 0).env_maker().lanes(1, chosen.get("arrays") is True).close()
            try:
                if self.reference in RECIPES:  # Building a user's recipe may have side effects.
                    as_env(self.experiment(here, 0).env).close()
            except Exception as error:  # Any other is left to the trial, which may not meet it.
                if isinstance(error, limits.LimitError):
                    raise

    def config(self, given: Mapping[str, Any], seed: int | None, hides_sets: bool = False) -> Any:
        """Make the dataclass that the recipe's function takes."""
        given = self.complete(given)
        chosen = {name: setting.read(given[name]) for name, setting in self.settings.items()}
        if self._takes_seed:
            chosen["seed"] = seed
        if self._names_env:
            words = keywords.among({name: given[name] for name in given if self.is_keyword(name)})
            wrappers = self.env_code(given).get("wrapper", [])
            chosen["_maker"] = lambda env: envs.EnvMaker(env, wrappers, words, hides_sets)
        return self._class and settings.build(self._class, chosen)

    def experiment(
        self, given: Mapping[str, Any], seed: int, hides_sets: bool = False
    ) -> Experiment:
        """Call the recipe's function with these settings."""
        config = self.config(given, seed, hides_sets)
        experiment = self.function(config) if self._class else self.function()
        if not isinstance(experiment, Experiment):
            raise UsageTypeError(
                f"{self.name} returned {experiment!r}. End it with "
                "`return Experiment(agent, env, stop_condition, hook)`."
            )
        return experiment

    def _config_class(self) -> type | None:
        form = "A recipe is `def recipe(config: MyDataclass) -> Experiment`, or takes nothing."
        if not callable(self.function) or isinstance(self.function, type):
            raise UsageTypeError(f"{self.name} is not a function. {form}")
        if not (parameters := inspect.signature(self.function).parameters):
            return None
        first, *others = parameters.values()
        if isinstance(first.annotation, str):
            first = inspect.signature(self.function, eval_str=True).parameters[first.name]
        config, needs_more = first.annotation, any(each.default is each.empty for each in others)
        if needs_more or not (isinstance(config, type) and dataclasses.is_dataclass(config)):
            raise UsageTypeError(f"{self.name} must take one dataclass, annotated as such. {form}")
        return config


def prepare(seed: int, threads: int) -> None:
    """Set torch's threads, and seed the global generators, which the user's code may draw on."""
    limits.within("threads", threads, limits.WORKERS)
    import torch

    torch.set_num_threads(threads)
    random.seed(seed)
    np.random.seed(seed % 2**32)  # noqa: NPY002
    torch.manual_seed(seed % 2**64)


def reopened(folder: Path, moved: Mapping[str, Any], trust: bool) -> tuple[Recipe, RunConfig]:
    """Load a stored run's recipe and config.

    `moved` says where the run's "recipe", "env" or "wrapper" is now, if its file has moved.
    """

    def require_files(name: str, references: list[str]) -> None:
        for file in filter(None, map(sources.file_of, references)):
            if name not in moved and not file.is_file():
                raise UsageError(
                    f"The run's {name} was in {file}, which is gone. Say where it is now, as in "
                    f"--{name} {' '.join(map(sources.shown, references))}."
                )

    config = trusted_config(folder, trust)
    if config.modules_in and os.path.isdir(config.modules_in):
        sources.add_to_path(Path(config.modules_in))
    require_files("recipe", [config.recipe])
    recipe = Recipe(moved.get("recipe", config.recipe))
    changed = {name: value for name, value in moved.items() if name != "recipe"}
    chosen = recipe.complete(config.settings | changed)
    for name, references in recipe.env_code(chosen).items():
        require_files(name, references)
    # A file that has been renamed is still this run's recipe, under the name that it had.
    reference = recipe.reference if recipe.name == config.name else config.recipe
    stored = config.settings | {name: chosen[name] for name in changed}
    return recipe, dataclasses.replace(config, recipe=reference, settings=stored)
