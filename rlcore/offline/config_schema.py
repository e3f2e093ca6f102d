"""The sections of a config, as typed dataclasses, and how plain values become them."""

import dataclasses
import types
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

from rlcore._base import checks
from rlcore._base.checks import UsageError, UsageTypeError
from rlcore.data.validation import Between, Count, Notation, checked, field_types

T = TypeVar("T")
Phase = Literal["d", "b", "q", "agent"]
Column = str | int
Columns = tuple[Column, ...]
CONFIG_VERSION = 1
_CONFIG_FILE = Notation(words={types.NoneType: ""})


@dataclasses.dataclass(frozen=True)
class AlgorithmConfig:
    """`model.<name>`. With no schedule, the phases are those that the algorithm needs."""

    train_schedule: tuple[Phase, ...] | None = None
    hyper_params: dict[str, Any] = dataclasses.field(default_factory=dict)


@dataclasses.dataclass(frozen=True)
class PartConfig:
    """`model.dynamics`, `model.behaviour` and `model.q`."""

    steps: Count | None = None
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
    data_loader: str | Callable[..., Any] | None = None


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
    sheet: Column | Columns | None = None
    missing: float | str | tuple[float | str, ...] | None = None
    action_low: float | tuple[float, ...] | None = None
    action_high: float | tuple[float, ...] | None = None
    n_actions: Count | None = None
    action_space: list[int | float | str] | None = None
    history: int | None = None
    max_change: float | tuple[float, ...] | None = None
    exogenous: Column | Columns | None = None
    randomized: Column | Columns | None = None
    propensity: Column | None = None


@dataclasses.dataclass(frozen=True)
class TrainConfig:
    """`train`."""

    total_train_steps: Count = 15_000
    batch_size: Count | None = None
    seed: int = 0
    model_dir: Path = Path("models")
    eval_freq: Count = 5_000
    save_freq: Count = 5_000
    device: str = "cpu"


@dataclasses.dataclass(frozen=True)
class EvalConfig:
    """`eval`. `fqe` and `mb_ope` hold keywords for `FQE` and `ModelBasedOPE`."""

    n_eval_episodes: Count = 10
    gamma: Annotated[float, Between(0, 1)] | None = None
    ope: tuple[Literal["fqe", "mb_ope"], ...] | None = None
    fqe: dict[str, Any] = dataclasses.field(default_factory=dict)
    mb_ope: dict[str, Any] = dataclasses.field(default_factory=dict)
    policies: dict[str, Any] = dataclasses.field(default_factory=dict)


@dataclasses.dataclass(frozen=True)
class Config:
    """What `make_config` returns. Read it by attribute, as in `config.train.seed`."""

    version: int = CONFIG_VERSION
    imports: tuple[Path, ...] = ()
    model: ModelConfig = ModelConfig()
    env: EnvConfig = EnvConfig()
    data: DataConfig = DataConfig()
    train: TrainConfig = TrainConfig()
    eval: EvalConfig = EvalConfig()


def _hints(cls: type) -> dict[str, Any]:
    return {name: hint for name, hint in field_types(cls).items() if name[0] != "_"}


def dotted_keys(cls: type, prefix: str = "") -> Iterator[str]:
    """Every key below a section."""
    for name, hint in _hints(cls).items():
        if isinstance(hint, type) and dataclasses.is_dataclass(hint):
            yield from dotted_keys(hint, f"{prefix}{name}.")
        else:
            yield prefix + name


def require_known(given: object, known: list[str], prefix: str, everywhere: list[str]) -> None:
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


def build(cls: type[T], given: Mapping[str, Any], prefix: str, everywhere: list[str]) -> T:
    """A section from plain values, each checked against its type."""
    hints, values = _hints(cls), {}
    require_known(given, list(hints), prefix, everywhere)
    for name, value in given.items():
        hint, key = hints[name], prefix + name
        if isinstance(hint, type) and dataclasses.is_dataclass(hint):
            values[name] = build(hint, value, f"{key}.", everywhere)
        else:
            values[name] = checked(key, hint, value, _CONFIG_FILE)
    return cls(**values)
