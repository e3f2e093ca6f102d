"""The data, the code, the settings and the files that a config names."""

import dataclasses
import inspect
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium.spaces import Box, Discrete

from rlcore._base import checks, files, limits, sources
from rlcore._base.checks import UsageError
from rlcore._base.files import PathLike
from rlcore.envs import make
from rlcore.envs.spaces import AnySpace
from rlcore.offline.base import BaseAgent
from rlcore.offline.config_schema import Config, DataConfig, ExternalConfig
from rlcore.offline.loaders import table
from rlcore.offline.loaders.app import AppDataLoader
from rlcore.offline.loaders.base import BaseBMLoader, BaseDataLoader
from rlcore.offline.loaders.d4rl import D4rlDataLoader, action_width
from rlcore.offline.loaders.minari import MinariDataLoader, find_data
from rlcore.offline.loaders.sources import find_files
from rlcore.policies import Dataset, Exponential, Linear, Piecewise
from rlcore.policies.fitting import require_dataset

FUNCTION = re.compile(r"(.+\.py):(\w+)")
_SPACE_KEYS = ("action_low", "action_high", "n_actions")


def setting_names(cls: type[BaseAgent]) -> list[str]:
    """The keywords that an algorithm or a part takes."""
    return [field.name for field in dataclasses.fields(cls.settings_class)]


def settings_of(config: Config, name: str, cls: type[BaseAgent]) -> dict[str, Any]:
    """The keywords for an algorithm or a part: its `hyper_params` over the general keys."""
    general = {key: getattr(config.train, key) for key in ("seed", "device", "batch_size")}
    if name != "dynamics":
        general["normalize_observations"] = config.env.external.state_normalize
    taken = {k: v for k, v in general.items() if v is not None and k in setting_names(cls)}
    return taken | with_rates(getattr(config.model, name).hyper_params)


def with_rates(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Settings with each table that stands for a schedule as that schedule."""
    return {key: _as_rate(v) if isinstance(v, dict) else v for key, v in settings.items()}


def _as_rate(table: dict[str, Any]) -> object:
    if set(table) == {"points"}:
        return Piecewise(**table)
    if set(table) - {"exponential"} != {"start", "end", "steps"}:
        return table
    if not isinstance(is_exponential := table.get("exponential", False), bool):
        raise UsageError(f"exponential must be true or false, got {is_exponential!r}.")
    kind = Exponential if is_exponential else Linear
    return kind(table["start"], table["end"], table["steps"])


def model_file(config: Config, name: str) -> Path:
    """Where an algorithm or a part is saved."""
    return config.train.model_dir / f"{name}.safetensors"


def _column_or_function(value: object) -> object:
    if not (isinstance(value, str) and (found := FUNCTION.fullmatch(value))):
        return value
    names = vars(sources.run_file(Path(found[1])))
    if not callable(function := names.get(found[2])):
        hint = checks.suggestion(found[2], [name for name in names if callable(names[name])])
        raise UsageError(f"{found[1]} has no function or class {found[2]!r}.{hint}")
    return function


def _users_loader(external: ExternalConfig) -> BaseDataLoader:
    """The loader that the config names. It is given `data_file_path`, if there is one."""
    key, path = "env.external.data_loader", external.data_file_path
    if not callable(make_loader := _column_or_function(external.data_loader)):
        raise UsageError(f'{key} must be "my_file.py:MyLoader", got {external.data_loader!r}.')
    arguments = [] if path is None else [path]
    try:
        inspect.signature(make_loader).bind(*arguments)
    except TypeError as error:
        given = "data_file_path as its one argument" if arguments else "no arguments"
        raise UsageError(f"{key} is called with {given}, which fails: {error}.") from None
    if not isinstance(loader := make_loader(*arguments), BaseDataLoader):
        raise UsageError(f"{key} must make a BaseBMLoader or a BaseDataLoader, not {loader!r}.")
    return loader


def benchmark_of(external: ExternalConfig) -> BaseBMLoader:
    """A loader that knows the env and the reference scores. It can load only benchmark data."""
    path = external.data_file_path
    if external.data_loader is not None:
        found: BaseDataLoader | None = _users_loader(external)
    else:
        found = benchmark_loader(path) if isinstance(path, Path) else None
    loader = found if isinstance(found, BaseBMLoader) else BaseBMLoader()
    loader.env_name = external.env_name or loader.env_name
    if external.reference_scores is not None:
        low, high = external.reference_scores
        loader.reference_scores = low, high
    return loader


def data_of(config: Config, reload: bool = False) -> Dataset:
    """The config's data, read once for all that is built from it."""
    cache: dict[str, Dataset] = vars(config)
    if reload or "_loaded" not in cache:
        cache["_loaded"] = _load(config.env.external, config.data)
    return cache["_loaded"]


def _load(external: ExternalConfig, data: DataConfig) -> Dataset:
    if (path := external.data_file_path) is None and external.data_loader is None:
        raise UsageError("The config names no data. Set env.external.data_file_path.")
    given = {key: value for key, value in vars(data).items() if value is not None}
    columns = {key: value for key, value in given.items() if key not in _SPACE_KEYS}
    loader = _users_loader(external) if external.data_loader else benchmark_of(external)
    if path is None or type(loader) is not BaseBMLoader:
        is_flat = isinstance(loader, D4rlDataLoader) and external.data_loader is None
        if unused := list(columns if is_flat else given):
            source = "The config's data_loader" if external.data_loader else path
            raise UsageError(
                f"{source} describes itself, so data.{unused[0]} has no use. Remove it."
                + " Its load can pass that to an AppDataLoader." * bool(external.data_loader)
            )
        if isinstance(loader, D4rlDataLoader) and is_flat:
            loader.action_space = _action_space(external, data, action_width(loader))
        return require_dataset(loader.load(), f"From {type(loader).__name__}.load, a config")
    find_files(path)
    if missing := [f"data.{key}" for key in ("state", "action", "reward") if key not in columns]:
        raise UsageError(
            f"To read a log, the config needs {' and '.join(missing)}. `rlcore data FILE` lists "
            'its columns; a reward may also be a function, as "my_file.py:reward".'
        )
    for key in {"reward", "done"} & set(columns):
        columns[key] = _column_or_function(columns[key])
    space = _action_space(external, data, len(table.as_columns("data.action", data.action)))
    if data.action_space is None:
        columns["action_space"] = space
    elif given.keys() & _SPACE_KEYS:
        raise UsageError("data.action_space lists the actions. Remove their bounds and number.")
    return AppDataLoader(path, **columns).load()


def _action_space(external: ExternalConfig, data: DataConfig, width: int) -> AnySpace | None:
    """The declared action space, else the simulator's."""
    bounds: tuple[Any, Any] = data.action_low, data.action_high
    if bounds == (None, None):
        if data.n_actions is not None:
            return Discrete(limits.within("data.n_actions", data.n_actions, limits.CHOICES))
        if external.env_name is None:
            return None
        with make(external.env_name) as env:
            return env.action_space()
    if None in bounds or data.n_actions is not None:
        raise UsageError("Give data.action_low with data.action_high, or data.n_actions alone.")
    if not {np.size(bound) for bound in bounds} <= {1, width}:
        raise UsageError(f"data.action_low and data.action_high need one number, or {width}.")
    low, high = (np.full(width, bound, np.float32) for bound in bounds)
    if not (low <= high).all():
        raise UsageError(f"data.action_low {low} must not be above data.action_high {high}.")
    return Box(low, high, dtype=np.float32)


def benchmark_loader(source: PathLike, trust: bool = False) -> BaseBMLoader | None:
    """The loader for D4RL or Minari data; None for anything else, which is taken to be a log."""
    path = files.as_path("The data's path", source)
    is_log = path.is_file() and path.name not in ("main_data.hdf5", "metadata.json")
    is_id = not path.exists() and re.search(r"-v\d+$", path.name)
    if not is_log and (is_id or find_data(path)):
        return MinariDataLoader(source, trust=trust)
    if path.suffix.lower() in (".h5", ".hdf5", ".hdf"):
        return D4rlDataLoader(path)
    if path.is_file():
        with path.open("rb") as file:
            if file.read(4) == b"\x89HDF":
                return D4rlDataLoader(path)
    return None
