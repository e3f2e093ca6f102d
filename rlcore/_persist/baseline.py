"""How the script left a run's objects, by which a checkpoint tells what the run has changed."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Hashable, Iterator, Mapping
from typing import Any

import numpy as np

from rlcore._persist import names, nodes, values
from rlcore._persist.nodes import State
from rlcore._persist.values import MISSING, Kind, Place, Variable

_FORMLESS = Kind.CODE, Kind.HANDLE

Path = tuple[Any, ...]
"""The name of one of the run's parts, and then the keys that lead from it to an object."""


@dataclasses.dataclass(slots=True)
class Original:
    """An object that the script made.

    Attributes:
        holds: What it held at first, by key.
        forms: The shapes or classes of those values, and in an env also their `fingerprints`.
        progress: The keys whose values have been seen to change.
        mark: For a value with no plain form, what stays the same for as long as it does.
    """

    value: object
    path: Path
    holds: dict[Any, object] = dataclasses.field(default_factory=dict)
    forms: Mapping[str, str] = dataclasses.field(default_factory=dict)
    fingerprints: Mapping[str, int] = dataclasses.field(default_factory=dict)
    progress: set[str] = dataclasses.field(default_factory=set)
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
        self.envs: list[Original] = []
        self.variables: list[FollowedVariable] = []
        self.variable_of: dict[tuple[int, str], Variable] = {}
        """Each variable by its name and the id of a function, or other object, that holds it."""
        self.aliases: list[tuple[Path, Path]] = []
        """The path of some code or of a variable, and a path to it from another part."""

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
        elif place.kind is Kind.CODE:
            self.note_alias(self.originals[id(place.value)].path, path)
        return is_new

    def note_alias(self, path: Path, other: Path) -> None:
        """Note a second way to something, since a script that resumes may lack the first's hook."""
        if path[0] != other[0]:
            self.aliases.append((path, other))

    def other_paths(self, path: Path) -> list[Path]:
        """The paths by which other parts reach the variable at `path`."""
        return [
            other + path[len(head) :] for head, other in self.aliases if path[: len(head)] == head
        ]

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

    def marks(
        self, owner: object, live: Mapping[str, object], state: State, is_whole: bool
    ) -> State:
        """What the run has left alone, and what it has deleted, of an object of the script's.

        Args:
            live: Its values by key, of which `state` has the nodes.
            is_whole: Whether it belongs to an env.
        """
        if (original := self.originals.get(id(owner))) is None:
            return {}
        cls: type = type(owner)
        live = {key: value for key, value in live.items() if not _is_always_progress(cls, key)}
        settings = {key for key, value in live.items() if values.is_setting(value)}
        held = {k: v for k, v in live.items() if k in state and k not in settings}
        forms = {k: form_of(v) for k, v in held.items() if values.kind_of(v) not in _FORMLESS}
        users = (key for key in held if is_whole and key not in names.keys_of(cls).all)
        tables = {k: mark for k in users if (mark := _table_mark(held[k], state[k])) is not None}
        if not self.is_taken:
            original.holds |= live
            original.forms, original.fingerprints = dict.fromkeys(live, "") | forms, tables
            self.envs += [original] if is_whole else []
        unchanged: State = {k: form for k, form in forms.items() if original.forms.get(k) == form}
        for key in sorted(settings & state.keys() if state else settings):
            is_same = values.is_same_setting(original.holds.get(key, MISSING), live[key])
            if is_same and key not in original.progress:
                unchanged[key] = None
        gone = original.forms.keys() - live.keys() - names.keys_of(cls).all
        marks = {
            nodes.UNCHANGED: unchanged,
            nodes.BUILT: {k: v for k, v in tables.items() if original.fingerprints.get(k) == v},
            nodes.DELETED: sorted(gone),
        }
        return {key: mark for key, mark in marks.items() if mark}

    def notice_progress(self) -> None:
        """Note which values of envs have changed, since a save may find one back where it began."""
        for original in self.envs:
            now = values.attributes(original.value)
            for key in original.forms.keys() & now.keys():
                if not values.is_same_setting(original.holds[key], now[key]):
                    original.progress.add(key)

    def of_class(self, name: str) -> Iterator[Any]:
        """The script's parts whose class is stored under `name`."""
        for original in self.originals.values():
            if values.kind_of(part := original.value) is Kind.PART and names.is_of_class(
                part, name
            ):
                yield part


@functools.cache
def _is_always_progress(cls: type, key: str) -> bool:
    """Whether it is one of our keys that no script can set, such as a seed that the run drew."""
    declared = names.keys_of(cls)
    is_private = declared.attributes.get(key, "").startswith("_")
    return key in declared.extra or (is_private and not isinstance(getattr(cls, key, 0), property))


def _table_mark(value: object, node: Any) -> int | None:
    """The fingerprint of data that a constructor may have been given, if this node holds it."""
    if nodes.tag_of_node(node) in ("same", "inside"):
        return node.get("mark")  # type: ignore[no-any-return]
    is_table = values.kind_of(value) in (Kind.ARRAY, Kind.CONTAINER)
    return nodes.fingerprint(node) if is_table else None


def form_of(value: Any) -> str:
    """What must stay the same of an attribute that is not a setting: its shape, or its class."""
    kind = values.kind_of(value)
    if kind is Kind.ARRAY or (kind is Kind.SPACE and value.shape) or isinstance(value, np.ndarray):
        return f"of shape {tuple(value.shape)}"
    return f"a {names.tag_of(type(value))}"
