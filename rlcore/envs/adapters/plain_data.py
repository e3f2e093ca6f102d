"""The plain data in another library's env, which such an env mixes with a simulator.

Only the env's constructor and `reset` can make the simulator. So the data is captured without it,
and is later patched into a second env that has one of its own.
"""

from __future__ import annotations

import copy
import inspect
import pathlib
import types
from collections.abc import Collection, Iterator
from typing import Any

import cloudpickle
from gymnasium.utils import EzPickle

from rlcore._persist import names, pickling, values
from rlcore._persist.capturing import NOT_AN_ENVS_STATE, Capture, Replayed
from rlcore._persist.state import restore
from rlcore._persist.values import Kind, Place
from rlcore.envs.adapters import simulators

# The most that one attribute may hold, to be noted before every reset.
_LIGHT_ITEMS, _LIGHT_ARRAY = 48, 4096
_IDLE_HANDLES = "_io", "_thread", "threading", "logging"
_FUNCTIONS_OWN = "__dict__", "__kwdefaults__", "keywords"


def held_by(layers: list[Any]) -> Iterator[Place]:
    """The env under all the wrappers, and the data and handles that it holds."""
    wrappers = set(map(id, layers[:-1]))

    def is_state(place: Place) -> bool:
        return place.key not in NOT_AN_ENVS_STATE and id(place.value) not in wrappers

    def enters(place: Place) -> bool:
        is_users = place.kind is Kind.OPAQUE and values.is_only_attributes(type(place.value))
        return (_is_opened(place) or is_users) and is_state(place)

    return filter(is_state, values.walk(layers[-1], enters))


def _is_hidden(place: Place) -> bool:
    """Whether it is something that only the env itself can make."""
    value, kind = place.value, place.kind
    if kind is Kind.HANDLE:
        is_spec = names.package_of(type(value)) == "gymnasium"
        return not (is_spec or is_display(value) or isinstance(value, types.ModuleType))
    if kind is Kind.OPAQUE:
        return values.hides_state(type(value)) and not _can_be_pickled(value)
    return kind is Kind.SIMULATOR or values.shows_foreign_memory(value)


def _can_be_pickled(value: object) -> bool:
    try:
        pickling.dump(value, "", [{}], lambda _: None)
    except Exception:  # Pickling runs the value's own code, which may raise anything.
        return False
    return True


def holds_more_than_data(layers: list[Any]) -> bool:
    """Whether the env holds something, such as a simulator, that is not plain data."""
    return any(map(_is_hidden, held_by(layers)))


def is_rebuilt(layers: list[Any]) -> bool:
    """Whether a deep copy builds the env, or one that it holds, anew."""
    return any(isinstance(o, EzPickle) for o in (*layers, *(p.value for p in held_by(layers))))


def hidden_state(layers: list[Any], lasting: Collection[int] = ()) -> str | None:
    """The name of an attribute whose state only a replay can bring back, if the env has one.

    Args:
        lasting: The ids of handles that a second env has too, since its constructor makes them.
    """
    held = (place for place in held_by(layers) if id(place.value) not in lasting)
    return next((p.name for p in held if _is_hidden(p) or isinstance(p.value, EzPickle)), None)


def idle_handles(layers: list[Any]) -> set[int]:
    """The ids of the env's locks, loggers and output files, which can't lead to a simulator."""
    handles = (place.value for place in held_by(layers) if place.kind is Kind.HANDLE)
    idle = (handle for handle in handles if names.package_of(type(handle)) in _IDLE_HANDLES)
    return {id(handle) for handle in idle if not values.is_being_read(handle)}


def copies_itself(core: object) -> bool:
    """Whether the env defines how it is copied or pickled, so that a copy may lack some data."""
    return values.pickles_itself(type(core))


def light_state(layers: list[Any], heavy: set[str]) -> tuple[Any, frozenset[int]]:
    """The data that is cheap enough to take before each reset, and its iterators' ids.

    Args:
        heavy: The env's attributes that are too large. Those that are found now are added.
    """
    iterators, known = [], set(map(id, layers))
    for name, value in vars(layers[-1]).items():
        if type(value) in values.SCALARS or name in heavy or name in NOT_AN_ENVS_STATE:
            continue
        size = 0
        for place in values.walk(value, lambda at: _is_opened(at) and id(at.value) not in known):
            size += 0 if id(place.value) in known else _size(place)
            if size > _LIGHT_ITEMS:
                heavy.add(name)
                break
            if isinstance(place.value, Iterator):
                iterators.append(place.value)
    capture = Capture(leave_out={id(layers[-1]): heavy})
    return capture.tree_of(Replayed(layers)), frozenset(map(id, iterators))


def _is_opened(place: Place) -> bool:
    return place.kind in (Kind.OBJECT, Kind.CONTAINER)


def _size(place: Place) -> int:
    value = place.value
    if place.kind is Kind.CONTAINER:
        return len(value) if isinstance(value, values.CONTAINERS) else 1
    if place.kind is Kind.OBJECT:
        return len(values.attributes(value))
    is_table = place.kind is Kind.OPAQUE and not values.hides_state(type(value))
    is_large = place.kind is Kind.ARRAY and value.reshape(-1).shape[0] > _LIGHT_ARRAY
    return _LIGHT_ITEMS + 1 if is_table or is_large or place.kind is Kind.PART else 0


class Carried:
    """What a deep copy of an env would lose, where that builds the env anew."""

    def __init__(self, layers: list[Any]) -> None:
        self.is_rebuilt = is_rebuilt(layers)
        self.data = Capture(carries=_is_portable).tree_of(Replayed(layers))
        self.model = simulators.mujoco_model(layers[-1]) if self.is_rebuilt else None
        self.emulator = simulators.emulator_state(layers[-1])

    def __deepcopy__(self, memo: dict[int, Any]) -> Carried:
        vars(twin := object.__new__(Carried)).update(vars(self))  # The data is a copy already.
        twin.model = copy.deepcopy(self.model, memo)
        return twin

    def __getstate__(self) -> bytes:
        return bytes(cloudpickle.dumps(vars(self)))  # It may hold lambdas.

    def __setstate__(self, pickled: bytes) -> None:
        vars(self).update(cloudpickle.loads(pickled))

    def give_to(self, layers: list[Any]) -> None:
        """Put all of it into the copy."""
        simulators.adopt_mujoco_model(layers[-1], self.model)
        simulators.set_emulator_state(layers[-1], self.emulator)
        self.put_data(layers)

    def put_data(self, layers: list[Any]) -> None:
        """Put the plain data into the copy."""
        restore(list(layers), self.data)


def _is_portable(place: Place) -> bool:
    """Whether a copy can be given it: a space, a path, or code that holds only constants."""
    if place.kind is not Kind.CODE:
        return place.kind is Kind.SPACE or isinstance(place.value, pathlib.PurePath)

    def is_closure(at: Place) -> bool:
        is_global = inspect.isfunction(at.holder) and at.holder.__globals__.get(at.key) is at.value
        return not is_global and not isinstance(at.value, type)

    held = filter(is_closure, values.walk(place.value, is_closure))
    return all(
        at.kind in (Kind.CODE, Kind.VALUE) or type(at.value) is tuple or at.key in _FUNCTIONS_OWN
        for at in held
    )


def is_display(value: object) -> bool:
    """Whether `value` is a window, picture, font or clock, which an env makes again on use."""
    if isinstance(value, list | dict) and value:
        return is_display(next(iter(values.items_of(value)))[1])
    return names.package_of(type(value)) == "pygame" and values.kind_of(value) is Kind.HANDLE


def without_display(layers: list[Any]) -> Any:
    """The same stack, less the windows and clocks that can't be copied and are remade on use."""
    displays = [name for name, value in vars(layers[-1]).items() if is_display(value)]
    if not displays:
        return layers[0]
    top = copy.copy(layers[-1])
    vars(top).update(dict.fromkeys(displays))
    for layer in reversed(layers[:-1]):
        inner, top = top, copy.copy(layer)
        vars(top)["env" if "env" in vars(top) else "aec_env"] = inner
    return top
