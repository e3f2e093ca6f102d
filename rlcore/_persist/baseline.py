"""How the script left a run's objects, by which a checkpoint tells what the run has changed."""

from __future__ import annotations

import dataclasses
from collections.abc import Hashable, Iterator, Mapping
from typing import Any

import numpy as np

from rlcore._persist import names, values
from rlcore._persist.values import MISSING, Kind, Place, Variable

Path = tuple[Any, ...]
"""The name of one of the run's parts, and then the keys that lead from it to an object."""


@dataclasses.dataclass(slots=True)
class Original:
    """An object that the script made.

    Attributes:
        holds: What it held at first, by key.
        forms: The shapes or classes of those values, and in an env also their `fingerprints`.
        mark: For a value with no plain form, what stays the same for as long as it does.
    """

    value: object
    path: Path
    holds: dict[Any, object] = dataclasses.field(default_factory=dict)
    forms: Mapping[str, str] | None = None
    fingerprints: Mapping[str, int] | None = None
    mark: Hashable = None


@dataclasses.dataclass
class FollowedVariable:
    """A variable of the script's code, with the place and fingerprint of its first value."""

    variable: Variable
    place: Place
    path: Path
    fingerprint: int = 0


class Baseline:
    """The objects that the first capture met. It keeps them alive, so their ids stay theirs."""

    def __init__(self) -> None:
        self.is_taken = False
        self.originals: dict[int, Original] = {}
        self.variables: list[FollowedVariable] = []

    def __contains__(self, value: object) -> bool:
        return id(value) in self.originals

    def record(self, place: Place) -> bool:
        """Note where the script put a value, and say whether it is new here."""
        path: Path = (place.key,)
        if (holder := self.originals.get(id(place.holder))) is not None:
            holder.holds[place.key] = place.value
            path = (*holder.path, place.key)
        if is_new := place.value not in self:
            self.originals[id(place.value)] = Original(place.value, path)
        return is_new

    def first(self, holder: object, key: object) -> Any:
        """What the script had put under that key of `holder`, or `MISSING`."""
        original = self.originals.get(id(holder))
        return MISSING if original is None else original.holds.get(key, MISSING)

    def find(self, path: Path, roots: Mapping[str, object]) -> Any:
        """The script's object at `path`, or `MISSING`."""
        found = roots.get(path[0], MISSING) if path else MISSING
        for key in path[1:]:
            found = self.first(found, key)
        return found

    def of_class(self, name: str) -> Iterator[Any]:
        """The script's parts whose class is stored under `name`."""
        for original in self.originals.values():
            if values.kind_of(part := original.value) is Kind.PART and is_of_class(part, name):
                yield part


def is_of_class(value: object, name: str) -> bool:
    """Whether `name` is that of its class. A script's module has another name when imported."""
    return names.class_name(type(value)).partition(":")[2] == name.partition(":")[2]


def form_of(value: Any) -> str:
    """What must stay the same of an attribute that is not a setting: its shape, or its class."""
    kind = values.kind_of(value)
    if kind is Kind.ARRAY or (kind is Kind.SPACE and value.shape) or isinstance(value, np.ndarray):
        return f"of shape {tuple(value.shape)}"
    return f"a {names.tag_of(type(value))}"


def is_same_setting(a: object, b: object) -> bool:
    """Whether two values are one, or are equal settings. 1 and 1.0 differ, and NaN equals NaN."""
    return a is b or (type(a) is type(b) and is_fixed(a) and repr(a) == repr(b))


def is_fixed(value: object) -> bool:
    """Whether `value` is a setting, or a frozen record of them, as a schedule is."""
    if values.is_frozen(value) and values.kind_of(value) is Kind.OBJECT:
        return all(map(is_fixed, values.attributes(value).values()))
    return values.is_setting(value)
