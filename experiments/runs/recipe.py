"""A recipe, built in or a user's: its settings, and the experiment that it builds."""

import dataclasses
import inspect
import random
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from rlcore._base import limits, seeds
from rlcore._base.checks import UsageError, UsageTypeError, count, suggestion
from rlcore.core.stop import StopAfterNSteps, leaves_of
from rlcore.envs import as_env
from rlcore.experiment import Experiment
from rlcore.experiments.recipes import RECIPES, envs, keywords, settings, sources, values
from rlcore.experiments.runs.folder import RunConfig, trusted_config


class Recipe:
    """The recipe that a built-in name, `my_file.py:function` or `my.module:function` stands for.

    Attributes:
        reference: Its name, or its file's absolute path and function.
        name: A short name, for folders and titles.
        settings: What can be set, by name. A config's `seed` is the run's, and is not among them.
        added: The settings that the command line adds to any recipe, such as `wrapper`.
    """

    def __init__(self, reference: str) -> None:
        source, name = sources.split(reference)
        if reference in RECIPES:
            self.function = sources.find(RECIPES[reference][0])
        elif sources.names_config(reference):
            raise UsageError(
                f"{reference} is an offline config, not a recipe. `rlcore fit` and `rlcore sweep` "
                "train it, and go on with it; `rlcore assess` judges what they made."
            )
        elif name or source.endswith(".py"):
            self.function = sources.find(reference)
        else:
            raise UsageError(
                f"There is no recipe {reference!r}.{suggestion(reference, RECIPES)} "
                "`rlcore list` shows the built-in ones; your own is my_file.py:function."
            )
        if source.endswith(".py"):
            reference = f"{Path(source).expanduser().resolve()}:{name}"
        self.reference, self.name = reference, sources.short_name(reference)
        self._config = self._config_class()
        found = settings.settings_of(self._config) if self._config else ()
        self.settings = {setting.name: setting for setting in found}
        self._takes_seed = self.settings.pop("seed", None) is not None
        own = {name.partition(".")[0] for name in self.settings}
        self.added = {name: added for name, added in settings.ADDED.items() if name not in own}
        self._names_env = self._config is not None and issubclass(self._config, envs.NamesItsEnv)

    @property
    def description(self) -> str:
        if self.reference in RECIPES:
            return RECIPES[self.reference][1]
        return (inspect.getdoc(self.function) or "").split("\n\n")[0]

    def is_keyword(self, name: str) -> bool:
        """Whether this name stands for one of the env's keywords, as `env_kwargs.size` does."""
        return name.startswith(keywords.PREFIX) and "env_kwargs" in self.added

    def has(self, name: str) -> bool:
        """Whether `setting` knows this name."""
        return name in self.settings or name in self.added or self.is_keyword(name)

    def setting(self, name: str) -> settings.Setting:
        """The setting of this name, written with dashes or underscores."""
        if not self.has(key := name.replace("-", "_")):
            hint = suggestion(name, self.settings | self.added)
            raise UsageError(f"{self.name} has no setting {name!r}.{hint}")
        if key in self.settings:
            return self.settings[key]
        if key != "init_from" and not self._names_env:
            raise self._makes_its_own_env()
        if key == "env_kwargs":
            raise UsageError("Name each of the env's keywords, as in env_kwargs.size.")
        return self.added.get(key) or settings.Keyword(key, object, settings.REQUIRED, "")

    def spread(self, given: Mapping[str, Any]) -> dict[str, Any]:
        """Turn a dict of `env_kwargs` in `given` into one setting for each keyword."""
        if "env_kwargs" not in self.added or not isinstance(given.get("env_kwargs"), Mapping):
            return dict(given)
        spread = {
            f"{keywords.PREFIX}{k}": keywords.plain(v) for k, v in given["env_kwargs"].items()
        }
        return spread | {name: value for name, value in given.items() if name != "env_kwargs"}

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
        chosen = self.complete(given)
        usual = [n for n, each in self.settings.items() if chosen[n] == values.plain(each.default)]
        return dataclasses.replace(options, recipe=self.reference, settings=chosen, usual=usual)

    def with_paths(self, chosen: Mapping[str, Any], move: Callable[[Path], Path]) -> dict[str, Any]:
        """Apply `move` to each path in the settings `env`, `wrapper` and `init_from`."""
        moved = dict(chosen)
        if self._names_env and isinstance(chosen.get("env"), str):
            moved["env"] = sources.relocated(chosen["env"], move)
        if "wrapper" in self.added and chosen.get("wrapper"):
            moved["wrapper"] = [sources.relocated(each, move) for each in chosen["wrapper"]]
        if source := self.init_from(chosen):
            moved["init_from"] = str(move(Path(source).expanduser()))
        return moved

    def init_from(self, chosen: Mapping[str, Any]) -> str | None:
        """The value of `--init-from`, unless the recipe has its own setting of that name."""
        return chosen.get("init_from") if "init_from" in self.added else None

    def env_files(self, chosen: Mapping[str, Any]) -> Iterator[tuple[str, Path]]:
        """Yield the setting's name and the file, for the env and each wrapper that is in a file."""
        if self._names_env:
            wrappers = [("wrapper", each) for each in self._extras(chosen).wrappers]
            for name, reference in [("env", str(chosen.get("env"))), *wrappers]:
                if file := sources.file_of(reference):
                    yield name, file

    def try_env(self, chosen: Mapping[str, Any]) -> None:
        """Make a user's env, or one with keywords or wrappers, to find what is wrong with it."""
        extras = self._extras(chosen)
        if extras != envs.Extras() or any(self.env_files(chosen)):
            with seeds.globals_kept():
                extras(chosen["env"]).lanes(1, chosen.get("arrays") is True).close()

    def _extras(self, chosen: Mapping[str, Any]) -> envs.Extras:
        given = {
            n.removeprefix(keywords.PREFIX): v for n, v in chosen.items() if self.is_keyword(n)
        }
        wrappers = chosen.get("wrapper", ()) if "wrapper" in self.added else ()
        return envs.Extras({key: keywords.read(value) for key, value in given.items()}, wrappers)

    def _makes_its_own_env(self) -> UsageError:
        return UsageError(
            f"{self.name} makes its own env, so --env-kwargs and --wrapper can't reach it. Put "
            "them in the recipe, or use one that takes --env, such as dqn or ppo."
        )

    def build(self, config: RunConfig) -> Experiment:
        """Build the run's experiment. An extended run is built as at first, with a higher limit."""
        prepare(config.seed, config.threads)
        if config.first_budget is not None:
            # Whatever the recipe derives from `steps`, such as a schedule, then stays as it was.
            experiment = self._call(config, config.settings | {"steps": config.first_budget})
            for leaf in leaves_of(experiment.stop_condition):
                if isinstance(leaf, StopAfterNSteps) and leaf.n == config.first_budget:
                    leaf.n = count("steps", config.settings["steps"])
                    return experiment
            as_env(experiment.env).close()
            prepare(config.seed, config.threads)
        return self._call(config, config.settings)

    def require_within_limits(self, given: Mapping[str, Any]) -> None:
        """Refuse sizes past the limits. Other errors are left, as a worker may not meet them."""
        if self.reference not in RECIPES:  # To build a user's recipe may have effects.
            return
        here = {**given, "device": "cpu"} if "device" in given else given
        try:
            with seeds.globals_kept(), warnings.catch_warnings(action="ignore"):
                as_env(self._call(RunConfig(self.reference, {}), here).env).close()
        except Exception as error:
            if isinstance(error, limits.LimitError):
                raise

    def _call(self, config: RunConfig, given: Mapping[str, Any]) -> Experiment:
        given = self.complete(given)
        chosen = {name: setting.read(given[name]) for name, setting in self.settings.items()}
        if has_extras := (extras := self._extras(given)) != envs.Extras():
            chosen[envs.EXTRAS] = extras
        if self._takes_seed:
            chosen["seed"] = config.seed
        arguments = [settings.build(self._config, chosen)] if self._config else []
        if not isinstance(experiment := self.function(*arguments), Experiment):
            raise UsageTypeError(
                f"{self.name} returned {experiment!r}. End it with "
                "`return Experiment(agent, env, stop_condition, hook)`."
            )
        if has_extras and not extras.was_used:
            raise self._makes_its_own_env()
        return experiment

    def _config_class(self) -> type | None:
        form = "A recipe is `def recipe(config: MyDataclass) -> Experiment`, or takes nothing."
        if not callable(self.function) or isinstance(self.function, type):
            raise UsageTypeError(f"{self.name} is not a function. {form}")
        parameters = list(inspect.signature(self.function).parameters.values())
        if not parameters:
            return None
        config = parameters[0].annotation
        if isinstance(config, str):
            config = inspect.signature(self.function, eval_str=True).parameters[parameters[0].name]
            config = config.annotation
        others_needed = any(other.default is other.empty for other in parameters[1:])
        if others_needed or not (isinstance(config, type) and dataclasses.is_dataclass(config)):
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


def _recipe_of(config: RunConfig, moved_to: str | None) -> Recipe:
    """The recipe of a stored run."""
    source = sources.split(config.recipe)[0]
    if moved_to is None and source.endswith(".py") and not Path(source).is_file():
        raise UsageError(
            f"The run's recipe was in {source}, which is gone. Say where it is now, as in "
            f"--recipe {config.name}."
        )
    return Recipe(moved_to or config.recipe)


def reopened(
    folder: Path,
    recipe_at: str | None,
    env_at: str | None,
    wrappers_at: Sequence[str] | None,
    *,
    trust: bool,
) -> tuple[Recipe, RunConfig]:
    """Load a stored run's recipe and config. The `_at` arguments say where moved files are now."""
    config = trusted_config(folder, trust)
    recipe = _recipe_of(config, recipe_at)
    moved = {name: at for name, at in {"env": env_at, "wrapper": wrappers_at}.items() if at}
    chosen = recipe.complete(config.settings | moved)
    for name, file in recipe.env_files(chosen):
        if name not in moved and not file.is_file():
            was = chosen[name] if name == "wrapper" else [chosen[name]]
            raise UsageError(
                f"The run's {name} was in {file}, which is gone. Say where it is now, as in "
                f"--{name} {' '.join(map(sources.shown, was))}."
            )
    # A file that has been renamed is still this run's recipe, under the name that it had.
    reference = recipe.reference if recipe.name == config.name else config.recipe
    stored = config.settings | {name: chosen[name] for name in moved}
    return recipe, dataclasses.replace(config, recipe=reference, settings=stored)
