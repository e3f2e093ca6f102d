"""The sections of a config, as typed dataclasses, and how plain values become them."""

from __future__ import annotations

import dataclasses
import numbers
import os
import types
import typing
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, Literal, TypeVar

from rlcore._base import checks
from rlcore._base.checks import UsageError, UsageTypeError

T = TypeVar("T")
Phase = Literal["d", "b", "q", "agent"]
Column = str | int
Columns = tuple[Column, ...]
_WORDS = {bool: "true or false", int: "a whole number", float: "a number", str: "a string"}


def _at_least(minimum: int, default: Any) -> Any:
    return dataclasses.field(default=default, metadata={"minimum": minimum})


@dataclasses.dataclass(frozen=True)
class AlgorithmConfig:
    """`model.<name>`. With no schedule, the phases are those that the algorithm needs."""

    train_schedule: tuple[Phase, ...] | None = None
    hyper_params: dict[str, Any] = dataclasses.field(default_factory=dict)


@dataclasses.dataclass(frozen=True)
class PartConfig:
    """`model.dynamics`, `model.behaviour` and `model.q`."""

    steps: int | None = _at_least(1, None)
    hyper_params: dict[str, Any] = dataclasses.field(default_factory=dict)


@dataclasses.dataclass(frozen=True)
class ModelConfig:
    """`model`. Each algorithm's section is an attribute too, such as `model.td3_bc`."""

    model_name: str = "td3_bc"
    dynamics: PartConfig = PartConfig()
    behaviour: PartConfig = PartConfig()
    q: PartConfig = PartConfig()
    _algorithms: dict[str, AlgorithmConfig] = dataclasses.field(default_factory=dict)

    @property
    def chosen(self) -> AlgorithmConfig:
        """The section of `model_name`."""
        return self._algorithms[self.model_name]

    def __getattr__(self, name: str) -> AlgorithmConfig:
        if name.startswith("_") or name not in self._algorithms:
            raise AttributeError(f"The config has no model.{name}.")
        return self._algorithms[name]


@dataclasses.dataclass(frozen=True)
class ExternalConfig:
    """`env.external`: the data's file, and the simulator if there is one."""

    env_name: str | None = None
    data_file_path: Path | tuple[Path, ...] | None = None
    state_normalize: bool = True
    reference_scores: tuple[float, ...] | None = None


@dataclasses.dataclass(frozen=True)
class EnvConfig:
    """`env`."""

    external: ExternalConfig = ExternalConfig()


@dataclasses.dataclass(frozen=True)
class DataConfig:
    """`data`: how to read a log. The names are those of `AppDataLoader`."""

    state: Column | Columns | None = None
    action: Column | Columns | None = None
    reward: Column | Callable[..., Any] | None = None
    done: Column | Callable[..., Any] | None = None
    episode: Column | None = None
    time: Column | Columns | None = None
    timeout: Column | None = None
    next_state: Column | Columns | None = None
    max_gap: float | None = None
    time_format: str | None = None
    decimal: Literal[".", ","] | None = None
    action_low: float | tuple[float, ...] | None = None
    action_high: float | tuple[float, ...] | None = None
    n_actions: int | None = _at_least(1, None)


@dataclasses.dataclass(frozen=True)
class TrainConfig:
    """`train`."""

    total_train_steps: int = _at_least(1, 15_000)
    batch_size: int | None = _at_least(1, None)
    seed: int = _at_least(0, 0)
    model_dir: Path = Path("models")
    eval_freq: int = _at_least(1, 5_000)
    save_freq: int = _at_least(1, 5_000)
    device: str = "cpu"


@dataclasses.dataclass(frozen=True)
class EvalConfig:
    """`eval`. `fqe` and `mb_ope` hold keywords for `FQE` and `ModelBasedOPE`."""

    n_eval_episodes: int = _at_least(1, 10)
    gamma: float | None = None
    ope: tuple[Literal["fqe", "mb_ope"], ...] | None = None
    fqe: dict[str, Any] = dataclasses.field(default_factory=dict)
    mb_ope: dict[str, Any] = dataclasses.field(default_factory=dict)


def _hints(cls: type) -> dict[str, Any]:
    return {name: hint for name, hint in typing.get_type_hints(cls).items() if name[0] != "_"}


def dotted_keys(cls: type, prefix: str = "") -> Iterator[str]:
    """Every key below a section."""
    for name, hint in _hints(cls).items():
        if isinstance(hint, type) and dataclasses.is_dataclass(hint):
            yield from dotted_keys(hint, f"{prefix}{name}.")
        else:
            yield prefix + name


def require_known(given: Any, known: list[str], prefix: str, everywhere: list[str]) -> None:
    """Refuse a section with an unknown key, suggesting a near one here or the same elsewhere."""
    if not isinstance(given, Mapping):
        raise UsageTypeError(
            f"{prefix[:-1]} is a section, so it takes keys such as {known[0]}; got {given!r}."
        )
    for name, value in given.items():
        if name not in known:
            last = next(iter(value), name) if isinstance(value, Mapping) else name
            near = checks.suggestion(name, known).replace(" '", f" '{prefix}")
            if moved := [key for key in everywhere if key.rpartition(".")[2] == name][:3]:
                near = f" Did you mean {' or '.join(map(repr, moved))}?"
            near = near or checks.suggestion(f"{prefix}{name}.{last}", everywhere)
            listed = f" The keys there are {', '.join(known)}."
            raise UsageError(f"There is no config key {prefix + name!r}.{near or listed}")


def build(cls: type[T], given: Any, prefix: str, everywhere: list[str]) -> T:
    """A section from plain values, each checked against its type."""
    hints, values = _hints(cls), {}
    require_known(given, list(hints), prefix, everywhere)
    for name, value in given.items():
        hint, key = hints[name], prefix + name
        if isinstance(hint, type) and dataclasses.is_dataclass(hint):
            values[name] = build(hint, value, f"{key}.", everywhere)
            continue
        try:
            values[name] = _convert(value, hint)
        except _MisfitError:
            raise UsageError(f"{key} must be {_describe(hint)}, got {value!r}.") from None
        minimum = vars(cls)["__dataclass_fields__"][name].metadata.get("minimum")
        if value is not None and minimum is not None:
            checks.count(key, value, minimum)
    return cls(**values)


class _MisfitError(Exception):
    """A value is not of the type that was tried."""


def _convert(value: Any, hint: Any) -> Any:
    origin, parts = typing.get_origin(hint), typing.get_args(hint)
    is_number = isinstance(value, numbers.Real) and not isinstance(value, bool)
    if origin in (types.UnionType, typing.Union):
        for part in parts:
            try:
                return _convert(value, part)
            except _MisfitError:
                continue
    elif origin is Literal:
        if isinstance(value, str) and value in parts:
            return value
    elif origin is tuple:
        if isinstance(value, list | tuple):
            return tuple(_convert(item, parts[0]) for item in value)
    elif hint is Path:
        if isinstance(value, str | os.PathLike) and os.fspath(value):
            return Path(value).expanduser().absolute()
    elif hint in (int, float):
        if is_number and (hint is float or value % 1 == 0):
            return hint(value)
    elif isinstance(value, origin or hint):
        return value
    raise _MisfitError


def _describe(hint: Any) -> str:
    origin, parts = typing.get_origin(hint), typing.get_args(hint)
    if origin in (types.UnionType, typing.Union):
        return " or ".join(_describe(part) for part in parts if part is not type(None))
    if origin is Literal:
        return f"one of {', '.join(map(repr, parts))}"
    if origin is tuple:
        return f"a list in which each is {_describe(parts[0])}"
    others = {Path: "a path", dict: "a section of keys", Callable: "a function"}
    return (_WORDS | others)[origin or hint]
