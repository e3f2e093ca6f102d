"""`Baseline`: how the script left a run's objects, which shows what the run has changed since."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np

from rlcore._base.checks import UsageError
from rlcore._persist import names, nodes, values
from rlcore._persist.capturing import capture
from rlcore._persist.nodes import State
from rlcore._persist.values import MISSING, NEVER_STORED, Kind, Place, Variable

Path = tuple[Any, ...]
"""The name of one of the run's parts, and then the keys that lead from it to an object."""


@dataclasses.dataclass(slots=True)
class Original:
    """An object that the script made.

    Attributes:
        holds: What it held at first, by key.
        variables: For a function or a class, its variables by name.
        forms: The shapes or classes of the values that it held.
        is_env: Whether it belongs to an env, which a resume restores whole.
        fingerprints: For an env or a variable, checksums of the arrays and containers that it held.
        progress: For an env, the keys whose values have been seen to change.
        mark: For a value with no plain form, something that changes whenever the value does.
    """

    value: object
    path: Path
    holds: dict[Any, object] = dataclasses.field(default_factory=dict)
    variables: dict[str, Variable] = dataclasses.field(default_factory=dict)
    forms: Mapping[str, str] = dataclasses.field(default_factory=dict)
    is_env: bool = False
    fingerprints: Mapping[str, int] = dataclasses.field(default_factory=dict)
    progress: frozenset[str] = frozenset()
    mark: Hashable = None


@dataclasses.dataclass
class FollowedVariable:
    """A variable of the script's code, with the fingerprint of its first value."""

    variable: Variable
    owner: Place
    path: Path
    fingerprint: int = 0


class Baseline:
    """The objects that the first capture met. It keeps them alive, so their ids are not reused.

    Attributes:
        classes: The users' classes, to which a run may add attributes.
        aliases: Pairs of a path to some code or a variable, and a path to it from another part.
    """

    def __init__(self) -> None:
        self.is_taken = False
        self.originals: dict[int, Original] = {}
        self.variables: list[FollowedVariable] = []
        self.classes: list[Place] = []
        self.aliases: list[tuple[Path, Path]] = []
        self._variable_paths: dict[Hashable, Path] = {}

    def __contains__(self, value: object) -> bool:
        return id(value) in self.originals

    def record(self, place: Place) -> bool:
        """Note where the script put a value, and return whether it is the first time."""
        path: Path = (place.key,)
        if (holder := self.originals.get(id(place.holder))) is not None:
            holder.holds[place.key] = place.value
            path = (*holder.path, place.key)
        if is_new := place.value not in self:
            self.originals[id(place.value)] = Original(place.value, path)
        elif place.kind is Kind.CODE:
            self._note_alias(self.originals[id(place.value)].path, path)
        return is_new

    def follow(self, owner: Place, variable: Variable) -> None:
        """Have every capture check whether this variable has changed."""
        original = self.originals[id(owner.value)]
        original.holds[variable.name], original.variables[variable.name] = variable.get(), variable
        path = *original.path, variable.name
        if variable.key in self._variable_paths:
            self._note_alias(self._variable_paths[variable.key], path)
        else:
            self._variable_paths[variable.key] = path
            self.variables.append(FollowedVariable(variable, owner, path))

    def follow_new_class_attributes(self) -> None:
        """Follow those that the run has added, as `type(self).count += 1` does in a subclass."""
        for place in self.classes:
            for variable in values.variables_of(place.value):
                if variable.name not in self.originals[id(place.value)].variables:
                    self.follow(place, variable)

    def _note_alias(self, path: Path, other: Path) -> None:
        # The script that resumes may no longer have the hook that the first path starts from.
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

    def parts_of_class(self, name: str) -> list[Any]:
        """The script's parts whose class is stored under `name`."""
        made = (original.value for original in self.originals.values())
        return [v for v in made if values.kind_of(v) is Kind.PART and names.is_of_class(v, name)]

    def marks(self, place: Place, live: Mapping[str, object], state: State) -> State:
        """The keys that say what the run left alone, and what it deleted, of the script's object.

        Args:
            live: The object's values by key.
            state: Their nodes. It is empty if the object has a `state_dict` of its own.
        """
        if (original := self.originals.get(id(place.value))) is None:
            return {}
        cls: type = type(place.value)
        ours = names.keys_of(cls).all
        live = {key: value for key, value in live.items() if not _is_always_progress(cls, key)}
        settings = {key for key, value in live.items() if values.is_setting(value)}
        held = {k: v for k, v in live.items() if k in state and k not in settings}
        forms = {k: _form_of(v) for k, v in held.items() if values.kind_of(v) not in NEVER_STORED}
        is_compared = place.scope.is_env or place.scope.is_variable
        users = (key for key in held if is_compared and key not in ours)
        tables = {k: mark for k in users if (mark := _table_mark(held[k], state[k])) is not None}
        if not self.is_taken:
            original.holds |= live
            original.forms, original.fingerprints = dict.fromkeys(live, "") | forms, tables
            original.is_env = place.scope.is_env
        unchanged: State = {k: form for k, form in forms.items() if original.forms.get(k) == form}
        for key in sorted(settings & state.keys() if state else settings):
            is_same = values.is_same_setting(original.holds.get(key, MISSING), live[key])
            if is_same and key not in original.progress:
                unchanged[key] = None
        marks = {
            nodes.UNCHANGED: unchanged,
            nodes.BUILT: {k: v for k, v in tables.items() if original.fingerprints.get(k) == v},
            nodes.DELETED: sorted(original.forms.keys() - live.keys() - ours),
        }
        return {key: mark for key, mark in marks.items() if mark}

    def notice_progress(self) -> None:
        """Note which values of envs have changed, since a save may find one back where it began."""
        for env in (original for original in self.originals.values() if original.is_env):
            now = values.attributes(env.value)
            known = env.forms.keys() & now.keys()
            env.progress |= {k for k in known if not values.is_same_setting(env.holds[k], now[k])}

    def scripts_settings(self, owner: object, state: Mapping[str, Any]) -> State:
        """The script's values for the settings that the saved run left alone. An env keeps none.

        It raises if the script now gives one of the other attributes another shape or class.
        """
        if (original := self.originals.get(id(owner))) is None or original.is_env:
            return {}
        unchanged = {k: v for k, v in state.get(nodes.UNCHANGED, {}).items() if k in original.holds}
        for key, form in unchanged.items():
            now = original.forms.get(key) or _form_of(original.holds[key])
            if form not in (None, now):
                raise UsageError(f"{_attribute(owner, key)} was {form}, and is now {now}.")
        kept = [key for key, form in unchanged.items() if form is None]
        if state.get(nodes.SAME_KEYS) and isinstance(owner, dict):
            kept += [key for key in original.forms if key not in owner]
        return {key: original.holds[key] for key in kept}

    def overruled(self, owner: object, state: Mapping[str, Any]) -> list[str]:
        """The attributes that are restored, though the script now builds them with other values."""
        if (now := self.originals.get(id(owner))) is None:
            return []
        differing = []
        for key, form in state.get(nodes.UNCHANGED, {}).items() if now.is_env else ():
            if form is None and key in now.holds and values.is_setting(now.holds[key]):
                if not nodes.equal(capture(now.holds[key]), state.get(key)):
                    differing.append(key)
        tables = state.get(nodes.BUILT, {}).items()
        differing += [key for key, mark in tables if now.fingerprints.get(key, mark) != mark]
        is_library = names.is_library(type(owner))  # Its private attributes are not the script's.
        return [_attribute(owner, key) for key in differing if not (is_library and key[0] == "_")]


@functools.cache
def _is_always_progress(cls: type, key: str) -> bool:
    """Whether it is one of our keys that no script can set, such as a seed that the run drew."""
    declared = names.keys_of(cls)
    is_private = declared.attributes.get(key, "").startswith("_")
    return key in declared.extra or (is_private and not isinstance(getattr(cls, key, 0), property))


def _table_mark(value: object, node: Any) -> int | None:
    """The fingerprint of an array, container or pickle, which a constructor may have been given."""
    if nodes.tag_of_node(node) in ("same", "inside"):
        return node.get("mark")  # type: ignore[no-any-return]
    is_table = values.kind_of(value) in (Kind.ARRAY, Kind.CONTAINER)
    return nodes.fingerprint(node) if is_table else None


def _form_of(value: Any) -> str:
    """What must stay the same of an attribute that is not a setting: its shape, or its class."""
    kind = values.kind_of(value)
    if kind is Kind.ARRAY or (kind is Kind.SPACE and value.shape) or isinstance(value, np.ndarray):
        return f"of shape {tuple(value.shape)}"
    return f"a {names.tag_of(type(value))}"


def _attribute(owner: object, key: str) -> str:
    cls: type = type(owner)
    if isinstance(owner, dict):
        return f"a dict's {key!r}"
    return f"{cls.__name__}.{names.attribute_for(cls, key)}"
