"""`Settings`: an agent's hyperparameters, checked against their types.

Each agent has one settings object, which its parts hold by reference. Users see a frozen dataclass.
Assigning a setting on the agent changes that object in place, so every part sees the new value.
"""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import math
import types
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Annotated, Any, ClassVar, Literal, TypeVar

from rlcore._base import checks
from rlcore._base.checks import UsageError, UsageTypeError
from rlcore._persist.names import is_ours, stored
from rlcore._persist.state import ForResume, Saved, Stateful
from rlcore.data import validation
from rlcore.data.following import Follower, follow, parts_of
from rlcore.data.schedules import SCHEDULES, Linear, Rate, check_rate
from rlcore.data.validation import per_class

S = TypeVar("S", bound="Settings")
T = TypeVar("T")

_PYTHON = validation.Notation(
    words={
        bool: "True or False",
        types.NoneType: "None",
        (tuple, (int, ...)): "a tuple of sizes such as (64, 64)",
    },
    choices=str,
    wrong_type=UsageTypeError,
)
_CHECKED = int, float, bool, str, types.NoneType, Literal, Callable, *SCHEDULES


def fixed(default: T) -> T:
    """A setting that shapes the agent, so that assigning it afterwards is an error."""
    return dataclasses.field(default=default, metadata={"fixed": True})


def code(default: object = None, *, fixed: bool = False) -> Any:
    """A setting that is a function or a module, and so stays out of files and off the command line.

    Args:
        fixed: It shapes the agent, so assigning it afterwards is an error.
    """
    return dataclasses.field(default=default, metadata={"code": True, "fixed": fixed})


@dataclasses.dataclass
class _History:
    """What has happened to the settings that belong to an agent.

    Attributes:
        built: Every value as the agent was built with it. It is None until the agent is built.
        before_runs: Every value as the script left it before the first run.
        unread: The settings that none of the agent's parts reads, which can't be assigned.
    """

    built: dict[str, Any] | None = None
    before_runs: dict[str, Any] | None = None
    unread: Collection[str] = ()


_KEYS = "assigned", "assigned by the run", "callables", "values"


@stored(extra=_KEYS, optional=_KEYS)
class _InPlace(Stateful):
    """How `Settings` are assigned and stored. The slot keeps `vars(settings)` to the fields."""

    __slots__ = ("_history",)
    __dataclass_fields__: ClassVar[dict[str, dataclasses.Field[Any]]]
    _history: _History
    _for_parts: ClassVar[tuple[str, ...]] = ()
    """The settings that only an explorer, a sampler or a trajectory reads. Subclasses add more."""

    def __init_subclass__(cls) -> None:
        # A setting is no stored key, so adding one needs no migration.
        cls._unsaved = ("_history", *vars(cls).get("__annotations__", ()))
        # `dataclass(slots=True)` would add its own pair, which leaves the history out.
        for name in ("__getstate__", "__setstate__"):
            setattr(cls, name, getattr(cls, name))

    def __setstate__(self, state: Any) -> None:
        for attributes in state if isinstance(state, tuple) else [state]:
            for name, value in (attributes or {}).items():
                object.__setattr__(self, name, value)

    def _assign_settings(self, changes: Mapping[str, object]) -> None:
        """Check all the changes, and then make them."""
        changes = differences(self, changes)
        for name in changes:
            if name in fixed_names(type(self)):
                raise UsageError(
                    f"{name} is fixed once the agent is built. Pass {name}= when you build it. An "
                    "attribute of your own needs another name than a setting's."
                )
            if name in self._history.unread:
                raise UsageError(
                    f"No part of this agent reads {name}, so assigning it would have no effect. "
                    "Change its explorer, sampler or trajectory itself."
                )
        self._overwrite(changes)

    def _overwrite(self, values: Mapping[str, object]) -> None:
        if values := differences(self, values):
            checked = dataclasses.replace(self, **values)
            vars(self).clear()  # A cached property would keep what the old values gave.
            self.__setstate__(vars(checked) | values_of(checked))

    def _state_to_save(self) -> dict[str, Any]:
        now = values_of(self)
        data = {name: copy.copy(value) for name, value in now.items() if not is_code(value)}
        if not hasattr(self, "_history"):  # These are not an agent's settings.
            return {"values": data}
        # A learner that is part of another is never run itself, so its script only built it.
        by_run = _changed(self._history.before_runs or first_values_of(self), now).items()
        assigned = _changed(first_values_of(self), now)
        return {
            "assigned": {name: data[name] for name in assigned if name in data},
            "assigned by the run": ForResume(
                {k: v if is_code(v) else copy.copy(v) for k, v in by_run}
            ),
            "callables": ForResume(self._callables()),
        }

    def _load_state(self, saved: Saved) -> None:
        if not hasattr(self, "_history"):
            if not vars(self):  # The run itself made this object. Otherwise it is the script's.
                self.__setstate__(saved.take("values", {}))
            return
        first = first_values_of(self)
        saved.take("callables", self._callables())
        assigned = saved.take("assigned", {})
        if "assigned by the run" in saved:  # It is a resume, so the other values are the script's.
            wanted = values_before_runs(self) | saved.take("assigned by the run", {})
        else:  # Only a checkpoint holds code.
            wanted = first | {k: v for k, v in values_of(self).items() if is_code(v)} | assigned
        self._overwrite({name: wanted[name] for name in first})

    def _callables(self) -> dict[str, object]:
        """The functions that the script gave, which may hold state. Networks are the model's."""
        shaping = fixed_names(type(self))
        return {
            name: value
            for name, value in (self._history.before_runs or values_of(self)).items()
            if is_code(value) and not (name in shaping and hasattr(value, "parameters"))
        }


@dataclasses.dataclass(frozen=True, kw_only=True)
class Settings(_InPlace):
    """What every algorithm takes. Subclass it as a frozen dataclass to add settings.

    Values are checked against their types. Whole numbers must be at least 1 and other numbers at
    least 0, unless `limits` says otherwise.
    """

    seed: int | None = dataclasses.field(default=None, kw_only=False, metadata={"fixed": True})
    """The seed of the initial weights. Without it, they follow from the first learning run's
    seed."""
    gamma: float = 0.99
    """The factor by which a reward is discounted for each step that it lies in the future."""
    learning_rate: Rate = 3e-4
    """The learning rate, which sets the size of each update."""
    reward_transform: Callable[[float], float] | None = code()
    """A function that changes each reward before the agent learns from it. Scores are unchanged."""

    limits: ClassVar[dict[str, tuple[float, float]]] = {"seed": (0, math.inf), "gamma": (0, 1)}

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            value = getattr(self, field.name, None)
            object.__setattr__(self, field.name, checked_setting(type(self), field.name, value))


def checked_setting(cls: type[Settings], name: str, value: Any) -> Any:
    """`value` as the setting `name` holds it, or an error that says what the setting takes."""
    if cls.__dataclass_fields__[name].metadata.get("code"):
        if value is not None:
            checks.function(name, value, "or module")
        return value
    if (kind := _type_with_limits(cls, name)) is None:
        return value
    options = validation.options_of(kind)
    if callable(value) and (rate := next((o for o in options if o.origin is Linear), None)):
        if all(option.origin is not Callable for option in options):
            return check_rate(name, value, rate.between.high if rate.between else math.inf)
    return str(value) if kind is str else validation.checked(name, kind, value, _PYTHON)


@per_class
def _type_with_limits(cls: type[Settings], name: str) -> object:
    """None for a type of the user's own, whose values are taken as they come."""
    if not _is_checked(kind := validation.field_types(cls)[name]):
        return None
    origins = {option.origin for option in validation.options_of(kind)}
    limits = [vars(base).get("limits", {}).get(name) for base in cls.__mro__]
    if float in origins or int in origins or kind == tuple[int, ...]:
        limits.append((0 if float in origins else 1, math.inf))
    between = next(filter(None, limits), None)
    return Annotated[kind, validation.Between(*between)] if between else kind


def _is_checked(kind: object) -> bool:
    return all(
        bool(parts) and all(part is ... or _is_checked(part) for part in parts)
        if origin in (tuple, list)
        else origin in _CHECKED
        for origin, parts, _ in validation.options_of(kind)
    )


@per_class
def fixed_names(cls: type) -> frozenset[str]:
    """The settings that can't be assigned. One stays so in a subclass that changes its default."""
    tables = (vars(base).get("__dataclass_fields__", {}) for base in cls.__mro__)
    return frozenset(
        name for table in tables for name in table if table[name].metadata.get("fixed")
    )


@per_class
def names_for_parts(cls: type) -> frozenset[str]:
    """The settings that only an explorer, a sampler or a trajectory reads."""
    return frozenset(name for base in cls.__mro__ for name in vars(base).get("_for_parts", ()))


@per_class
def names_of(cls: type) -> tuple[str, ...]:
    """The names of a class's settings."""
    return tuple(field.name for field in dataclasses.fields(cls) if field.init)


def values_of(settings: _InPlace) -> dict[str, Any]:
    """Each setting's value."""
    return {name: getattr(settings, name) for name in names_of(type(settings))}


def first_values_of(settings: _InPlace) -> dict[str, Any]:
    """Each setting's value before anything was assigned."""
    return settings._history.built or values_of(settings)


def differences(old: _InPlace, new: Settings | Mapping[str, Any]) -> dict[str, Any]:
    """The settings of `new` that `old` lacks, or has another value for."""
    return _changed(values_of(old), new if isinstance(new, Mapping) else values_of(new))


def _changed(old: Mapping[str, Any], new: Mapping[str, Any]) -> dict[str, Any]:
    def is_same(a: object, b: object) -> bool:  # True is not 1, and arrays go by identity.
        return a is b or (isinstance(a, bool) is isinstance(b, bool) and (a == b) is True)

    return {name: v for name, v in new.items() if name not in old or not is_same(old[name], v)}


def is_code(value: object) -> bool:
    """Whether a setting's value is a function or a module, and not data."""
    return callable(value) and not (dataclasses.is_dataclass(value) and is_ours(type(value)))


def own_settings(settings: S) -> S:
    """The settings for a new part: its agent's if that is being built, or else a copy."""
    if hasattr(settings, "_history") and settings._history.built is None:
        return settings
    own = copy.copy(settings)
    object.__setattr__(own, "_history", _History(built=values_of(settings)))
    return own


@contextlib.contextmanager
def assembling(settings: Settings) -> Iterator[None]:
    """Make new settings an agent's own, and let the learners built in the block share them."""
    object.__setattr__(settings, "_history", _History())
    yield
    settings._history.built = values_of(settings)


def give_to_parts(agent: Follower, learner: object, settings: Settings) -> None:
    """Have an agent's parts follow its settings, and note the settings that none of them reads."""
    earlier = differences(settings, first_values_of(settings))
    followed = follow(
        agent, settings, dataclasses.replace(settings, **earlier) if earlier else None
    )
    if "exploration_schedule" in followed:
        followed |= {"exploration_initial_eps", "exploration_final_eps", "exploration_steps"}
    # A user's class that holds the settings may read any of them.
    holders = [learner, agent, *(part for part in parts_of(agent) if _holds(part, settings))]
    is_known = all(is_ours(type(holder)) for holder in holders)
    settings._history.unread = names_for_parts(type(settings)) - followed if is_known else ()


def _holds(part: object, settings: Settings) -> bool:
    attributes = getattr(part, "__dict__", {}).items()
    return any(value is settings and name not in Follower._unsaved for name, value in attributes)


def values_before_runs(settings: _InPlace) -> dict[str, Any]:
    """The values that the script gave. The first call notes them, so every run starts with one."""
    settings._history.before_runs = settings._history.before_runs or values_of(settings)
    return settings._history.before_runs


def set_first_values(settings: Settings, values: Mapping[str, object]) -> None:
    """Make it as if the agent had been built with these values. What was assigned since stays."""
    assigned = differences(settings, first := first_values_of(settings))
    fresh = {name: value for name, value in values.items() if name not in assigned}
    settings._overwrite(fresh)
    first.update(values)
    if before := settings._history.before_runs:
        before.update(fresh)


def undo_assignments(settings: Settings, names: Collection[str]) -> None:
    """Give these settings their first values again."""
    settings._overwrite({k: v for k, v in first_values_of(settings).items() if k in names})
