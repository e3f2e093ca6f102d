"""`Settings`: an agent's hyperparameters, checked against their types.

Each agent has one settings object, which its parts hold by reference. Users see a frozen dataclass.
Through `HasSettings`, a setting's name on an agent, its policy or its learner means that setting.
Assigning it changes the object in place, so every part sees the new value.
"""

from __future__ import annotations

import copy
import dataclasses
import difflib
import inspect
import math
import types
import warnings
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal, TypeVar

from rlcore._base import checks
from rlcore._base.checks import UsageError, UsageTypeError, name_of
from rlcore._base.other_names import OUR_NAMES, hint_for
from rlcore._persist.names import is_ours, stored
from rlcore._persist.state import ForResume, Saved, Stateful
from rlcore.core.context import active
from rlcore.data import validation
from rlcore.data.following import Follower, follow, parts_of
from rlcore.data.schedules import SCHEDULES, Linear, Rate, check_rate, is_over
from rlcore.data.validation import per_class
from rlcore.envs.base import NoSuchAttributeError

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
# These are settings of some algorithms, so on the others they are surely meant as settings too.
_COMMON = {"ent_coef", "entropy_coef", "vf_coef", "clip_range", "n_epochs", "gae_lambda", "tau"}
_COMMON |= {"batch_size", "buffer_size", "learning_starts", "train_freq", "action_noise"}
_HOW_TO_TRAIN = "Use rlcore.run(agent, env, stop), or rlcore.fit(agent, dataset, stop)."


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
        before_runs: Every value as the script itself last left it, once a run has begun.
        unread: The settings that none of the agent's parts reads, which can't be assigned.
    """

    built: dict[str, Any] | None = None
    before_runs: dict[str, Any] | None = None
    unread: Collection[str] = ()
    _unwatched = ("built", "before_runs", "unread")


_KEYS = "assigned", "assigned by the run", "callables", "values"


@stored(extra=_KEYS, optional=_KEYS)
class _InPlace(Stateful):
    """How `Settings` are assigned and stored."""

    __slots__ = ("_history",)  # It is a slot, so that `vars(settings)` holds only the fields.
    __dataclass_fields__: ClassVar[dict[str, dataclasses.Field[Any]]]
    _history: _History
    _for_parts: ClassVar[set[str]] = set()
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
        for name in differences(self, changes):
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
        if active.run is None and (before := self._history.before_runs):  # It is between two runs.
            before.update(_copies({name: getattr(self, name) for name in changes}))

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
        # A learner inside another is never run itself, so all that changed since is the run's.
        by_run = _changed(self._history.before_runs or first_values_of(self), now)
        by_run = {name: v if is_code(v) else copy.copy(v) for name, v in by_run.items()}
        assigned = _changed(first_values_of(self), now)
        return {
            "assigned": {name: data[name] for name in assigned if name in data},
            "assigned by the run": ForResume(by_run),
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

    limits: ClassVar[dict[str, tuple[float, float]]] = {
        "seed": (0, math.inf),
        "gamma": (0, 1),
        "learning_rate": (0, 1e38),  # Float32 holds little more.
    }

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
    tables = (vars(base).get("__dataclass_fields__", {}).values() for base in cls.__mro__)
    return frozenset(f.name for fields in tables for f in fields if f.metadata.get("fixed"))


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
    return with_history(copy.copy(settings), built=values_of(settings))


def with_history(settings: S, built: dict[str, Any] | None = None) -> S:
    """Make new settings an agent's own. Until `built` is known, new parts share them."""
    object.__setattr__(settings, "_history", _History(built))
    return settings


def give_to_parts(agent: Follower, learner: object, settings: Settings) -> None:
    """Have an agent's parts follow its settings, and note the settings that none of them reads."""
    changed = differences(settings, first_values_of(settings))
    first = dataclasses.replace(settings, **changed) if changed else None
    followed = follow(agent, settings, first)
    if "exploration_schedule" in followed:
        followed |= {"exploration_initial_eps", "exploration_final_eps", "exploration_steps"}
    # A user's class that holds the settings may read any of them.
    holders = [learner, agent, *(part for part in parts_of(agent) if _holds(part, settings))]
    is_known = all(is_ours(type(holder)) for holder in holders)
    tables = (vars(base).get("_for_parts", ()) for base in type(settings).__mro__)
    settings._history.unread = set().union(*tables) - followed if is_known else ()


def _holds(part: object, settings: Settings) -> bool:
    attributes = getattr(part, "__dict__", {}).items()
    return any(value is settings and name not in Follower._unsaved for name, value in attributes)


def values_before_runs(settings: _InPlace) -> dict[str, Any]:
    """The values that the script gave. The first call notes them, so every run starts with one."""
    settings._history.before_runs = settings._history.before_runs or _copies(values_of(settings))
    return settings._history.before_runs


def _copies(values: Mapping[str, Any]) -> dict[str, Any]:
    """The values, with copies of the containers, which a run may change in place."""
    return {k: copy.copy(v) if isinstance(v, list | dict | set) else v for k, v in values.items()}


def set_first_values(settings: Settings, values: Mapping[str, object]) -> None:
    """Make it as if the agent had been built with these values. What was assigned since stays."""
    assigned = differences(settings, first := first_values_of(settings))
    fresh = {name: value for name, value in values.items() if name not in assigned}
    settings._overwrite(fresh)
    first.update(values)
    if before := settings._history.before_runs:
        before.update(fresh)


class HasSettings:
    """The base of agents, policies and learners, whose attributes include the learner's settings.

    Reading one gives its value now, also for a schedule. Assigning one changes it for every part.
    """

    def _learner_now(self) -> Any:
        """The learner, or None if there is none yet."""
        return vars(self).get("learner")

    def _settings_now(self) -> Settings | None:
        """The settings, or None if there are none yet."""
        learner = self._learner_now()
        settings = vars(learner).get("settings") if isinstance(learner, HasSettings) else None
        return settings if isinstance(settings, Settings) else None

    def _assign_settings(self, changes: Mapping[str, Any]) -> None:
        """Change some settings, or raise and change none."""
        self._learner_now()._assign_settings(changes)

    def __setattr__(self, name: str, value: object) -> None:
        is_ordinary = name[0] == "_" or (name in self.__dict__ and name != "settings")
        if is_ordinary or (settings := self._settings_now()) is None:
            return super().__setattr__(name, value)
        known = names_of(type(settings))
        if name == "settings" and isinstance(value, Settings):
            changes = differences(settings, value)
            for unknown in changes.keys() - known:
                raise unknown_setting(name_of(self), unknown, known)
        elif name in known:
            changes = {name: value}
        else:
            if is_ours(type(self)) and not hasattr(self, name):  # A subclass may use any name.
                self._refuse_misspelling(name)
            return super().__setattr__(name, value)
        self._assign_settings(changes)
        if name == "settings" and "learning_rate" in changes:
            # A rate that is assigned by itself leaves `settings.learning_rate` as it was.
            settings._assign_settings({"learning_rate": changes["learning_rate"]})
        warn_if_over(settings, changes, getattr(self._learner_now(), "steps", 0), stacklevel=3)

    if not TYPE_CHECKING:  # So that a type checker finds a misspelling.

        def __getattr__(self, name: str) -> object:
            settings = None if name[0] == "_" or hasattr(type(self), name) else self._settings_now()
            if settings is not None and name == "settings":
                return settings
            # `learner` is the policy's learner, and never the setting that names its class.
            if settings is None or name == "learner" or name not in names_of(type(settings)):
                if settings is not None and name in ("learn", "fit"):
                    raise NoSuchAttributeError(f"{name_of(self)} has no {name}. {_HOW_TO_TRAIN}")
                return getattr(super(), "__getattr__", super().__getattribute__)(name)
            learner, value = self._learner_now(), getattr(settings, name)
            if name == "learning_rate" and hasattr(type(learner), name):
                return learner.learning_rate
            return value(getattr(learner, "steps", 0)) if isinstance(value, SCHEDULES) else value

    def _setting_names(self) -> Collection[str]:
        return () if (settings := self._settings_now()) is None else names_of(type(settings))

    def _refuse_misspelling(self, name: str) -> None:
        """Refuse a name that is nearly a setting's, or is that of another library's setting."""
        known = self._setting_names()
        is_foreign = name in _COMMON or (name in OUR_NAMES and name != "verbose")
        is_anagram = any(sorted(other) == sorted(name) for other in known)
        is_near = bool(difflib.get_close_matches(name.lower(), known, cutoff=0.82))
        if known and (is_foreign or is_anagram or is_near):
            raise unknown_setting(name_of(self), name, known)

    def _claim_setting_names(self, early: Iterable[str]) -> None:
        """Make sure that no attribute of a subclass hides a setting.

        Args:
            early: The attributes that its constructor set before there were settings to assign.
        """
        names = self._setting_names()
        for name in names:
            if not hasattr(inspect.getattr_static(type(self), name, property()), "__get__"):
                raise UsageError(
                    f"The class attribute {name_of(self)}.{name} would hide the setting of that "
                    f"name. Pass {name}= when you build the agent, or rename the attribute."
                )
        for name in [name for name in early if name in names]:
            setattr(self, name, vars(self).pop(name))


def unknown_setting(owner: str, name: str, known: Collection[str]) -> UsageTypeError:
    """The error for a name that is no setting of `owner`."""
    hint = hint_for(name, known, in_python=True)
    return UsageTypeError(f"{owner} has no setting {name!r}.{hint}")


def warn_if_over(
    settings: Settings, changes: Mapping[str, Any], steps: int, stacklevel: int
) -> None:
    """Warn of a new schedule that has only its last value left after the agent's `steps` steps."""
    for name, rate in changes.items():
        if name in ("exploration_initial_eps", "exploration_steps"):
            rate = getattr(settings, "exploration_schedule", None)
        if is_over(rate, steps):
            warnings.warn(
                f"Schedules go by all the agent's steps, and it has taken {steps:,}. So {name}, "
                f"with {rate}, is over already and stays at {rate(steps):g}. Count those steps "
                "in, or give a number.",
                stacklevel=stacklevel,
            )
