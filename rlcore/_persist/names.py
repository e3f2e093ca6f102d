"""The names under which classes and their attributes are stored.

A class of ours is stored under a tag, and its attributes under the keys that `stored` declares.
So moving a class or renaming an attribute changes no file. Users' classes go by their own names.
"""

from __future__ import annotations

import dataclasses
import sys
from collections.abc import Callable, Collection, Mapping
from functools import cache
from types import FunctionType, ModuleType
from typing import NamedTuple, TypeVar

from rlcore._base.checks import UsageError, suggestion

C = TypeVar("C", bound=type)
T = TypeVar("T")

OURS = "rlcore:"
USERS = "."
"""Marks an attribute that a user put on an object of ours, or named like one of our keys."""
SIMULATORS = "mujoco", "mujoco_py", "Box2D", "ale_py", "pybullet_utils", "pymunk", "dm_control"
_LIBRARIES = {"rlcore", "numpy", "torch", "gymnasium", "pettingzoo"}
_LIBRARIES |= {"scipy", "pandas", "polars", "pydantic", *SIMULATORS, *sys.stdlib_module_names}


class Keys(NamedTuple):
    """What a class declares, together with its bases."""

    attributes: Mapping[str, str]
    """The attribute that each key holds."""
    extra: frozenset[str]
    """The keys that its own `_state_to_save` adds."""
    optional: frozenset[str]
    """The keys that are there only at times."""
    all: frozenset[str] = frozenset()


_declared: dict[type, Keys] = {}
_tags: dict[type, str] = {}
_found: dict[str, type] = {}


def stored(
    *keys: str,
    tag: str | None = None,
    extra: Collection[str] = (),
    optional: Collection[str] = (),
    **attributes: str,
) -> Callable[[C], C]:
    """Declare the keys that a class adds to its bases'. Any change to them needs a migration.

    Args:
        *keys: Those that hold the attribute of the same name.
        tag: What the class is stored as. A class that is renamed gives its old name here.
        extra: Those that its own `_state_to_save` adds.
        optional: Those of all these that are there only at times.
        **attributes: Those that hold an attribute of another name, as in `open="_open"`.
    """

    def declare(cls: C) -> C:
        held = {key: key for key in keys} | attributes
        _declared[cls] = Keys(held, frozenset(extra), frozenset(optional))
        _tags[cls] = tag or cls.__name__
        return cls

    return declare


def is_ours(thing: object) -> bool:
    """Whether a class or function is rlcore's."""
    return str(getattr(thing, "__module__", "")).startswith("rlcore.")


def is_library(thing: object) -> bool:
    """Whether a class, function or module is Python's, rlcore's or that of a library it knows.

    This goes by the module's name alone, so it holds wherever the code is installed.
    """
    return package_of(thing) in _LIBRARIES


def is_released(thing: object) -> bool:
    """Whether a class, function or module is of a package that has a `__version__`."""
    package = package_of(thing)
    members = getattr(sys.modules.get(package), "__dict__", ())
    return package != "__main__" and "__version__" in members


def package_of(thing: object) -> str:
    """The top-level package of a class, function or module. Some C types name none."""
    name = thing.__name__ if isinstance(thing, ModuleType) else getattr(thing, "__module__", None)
    if isinstance(thing, FunctionType) and name in (None, "builtins"):
        return "__main__"  # `exec` made it, in a namespace that has no name.
    return str(name or "builtins").partition(".")[0]


@cache
def keys_of(cls: type) -> Keys:
    """The keys of `cls` and its bases. The fields of a dataclass of ours count as declared."""
    attributes: dict[str, str] = {}
    for base in reversed(cls.__mro__):
        if base in _declared:
            attributes |= _declared[base].attributes
        elif is_ours(base) and dataclasses.is_dataclass(base):
            attributes |= {field.name: field.name for field in dataclasses.fields(base)}
    attributes = {key: name for key, name in attributes.items() if name not in unsaved(cls)}
    declared = [_declared[base] for base in cls.__mro__ if base in _declared]
    extra = frozenset(key for own in declared for key in own.extra)
    optional = frozenset(key for own in declared for key in own.optional)
    return Keys(attributes, extra, optional, extra.union(attributes))


@cache
def unsaved(cls: type) -> frozenset[str]:
    """The attributes that `cls` and its bases list in `_unsaved`."""
    return frozenset(name for base in cls.__mro__ for name in vars(base).get("_unsaved", ()))


@cache
def key_for(cls: type, attribute: str) -> str:
    """The key under which an object of `cls` stores one of its attributes."""
    keys = keys_of(cls)
    for key, name in keys.attributes.items():
        if name == attribute:
            return key
    return USERS + attribute if is_ours(cls) or attribute in keys.all else attribute


def attribute_for(cls: type, key: str) -> str:
    """The reverse of `key_for`."""
    return keys_of(cls).attributes.get(key) or key.removeprefix(USERS)


def require_keys(cls: type, saved: Collection[str]) -> None:
    """Refuse a saved state that lacks a declared key or, for a class of ours, has another."""
    keys = keys_of(cls)
    missing = sorted(keys.all - keys.optional - set(saved))
    others = (key for key in saved if key not in keys.all and not key.startswith((USERS, "@")))
    unknown = sorted(others) if is_ours(cls) else []
    faults = [f"no {key} key" for key in missing]
    faults += [f"the unknown key {key!r}" for key in unknown]
    if faults:
        near = suggestion(unknown[0], keys.all) if unknown and not missing else ""
        raise UsageError(
            f"The saved {tag_of(cls)} has {' and '.join(faults)}.{near} It was saved from another "
            "kind of object, or the file was changed. Build it the same way, or use another copy."
        )


def tag_of(cls: type) -> str:
    """The short name that `cls` is stored under."""
    return _tags.get(cls, cls.__name__)


def class_name(cls: type) -> str:
    """The name under which `find_class` finds `cls`."""
    if is_ours(cls):
        return OURS + tag_of(cls)
    return f"{getattr(cls, '__module__', '')}:{cls.__qualname__}"


def is_of_class(value: object, name: str) -> bool:
    """Whether `name` is that of its class. A script's module has another name when imported."""
    return class_name(type(value)).partition(":")[2] == name.partition(":")[2]


def find_class(name: str, base: type[T]) -> type[T]:
    """Find a subclass of `base` among those already imported: a file never causes an import."""
    module, _, path = name.partition(":")
    found: object = _found.get(name)
    if not name.startswith(OURS):
        found = sys.modules.get(module)
        for part in path.split("."):
            found = getattr(found, "__dict__", {}).get(part)
    if isinstance(found, type) and issubclass(found, base):
        return found
    unseen = [base]  # One of ours, or defined inside a function or in an unregistered module.
    while unseen:
        cls = unseen.pop()
        if class_name(cls) == name:
            _found[name] = cls
            return cls
        unseen.extend(type.__subclasses__(cls))
    raise UsageError(f"The saved state needs the class {name}; import its module first.")
