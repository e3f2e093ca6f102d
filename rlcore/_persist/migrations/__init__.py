"""Bringing what an earlier release stored up to this one. The tables are in the other files."""

from __future__ import annotations

import numbers
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

from rlcore._persist import names, nodes
from rlcore._persist.migrations import version_1, version_2_agents, version_2_envs, version_2_runs
from rlcore._persist.migrations.table import SKIP, VERSION

__all__ = ["SKIP", "VERSION"]

T = TypeVar("T")

MIGRATIONS = {
    1: [version_1.MIGRATION],
    2: [version_2_agents.MIGRATION, version_2_envs.MIGRATION, version_2_runs.MIGRATION],
}
"""What leads from each version to the next."""


def class_name(name: str, version: int) -> str:
    """What a class that `version` stored as `name` is stored as now."""
    if not name.startswith("rlcore." if version == 1 else names.OURS):
        return name
    tag = name.partition(":")[2]
    for step in range(version, VERSION):
        for migration in MIGRATIONS[step]:
            tag = migration.tags.get(tag, tag)
    return names.OURS + tag


def upgraded(
    cls: type, state: Mapping[str, Any], version: int, now: Mapping[str, object]
) -> Mapping[str, Any]:
    """A state of `version`, for an object of `cls` that has the attributes `now`."""
    for step in range(version, VERSION):
        state = _renamed(cls, state, step)
        for migration in MIGRATIONS[step]:
            for added in _entries(migration.added, cls):
                state = dict.fromkeys(added, SKIP) | state
            for convert in _entries(migration.converted, cls):
                convert(state)
            for fit in _entries(migration.fitted, cls):
                fit(state, now)
            for dropped in _entries(migration.dropped, cls):
                state = {key: node for key, node in state.items() if key not in dropped}
    if version == 1:  # It left out whatever it could not store, which was never a number or array.
        held = names.keys_of(cls).attributes
        absent = (key for key, name in held.items() if not _is_always_stored(now.get(name)))
        state = {**state, **{key: SKIP for key in absent if key not in state}}
    return state


def upgraded_state_dict(cls: type, state: Mapping[str, Any]) -> dict[str, Any]:
    """What `state_dict()` gave. Before version 3, only its keys show which version it is of."""
    version = state.get(nodes.EXTENDED, VERSION)
    for step in () if nodes.EXTENDED in state else reversed(MIGRATIONS):
        if not (_keys_that_go(cls, step) - names.keys_of(cls).all).isdisjoint(state):
            version = step
    own = {key: node for key, node in state.items() if key != nodes.EXTENDED}
    return dict(upgraded(cls, own, version, {}))


def dated(cls: type, state: Any, version: int) -> Any:
    """What a user's `state_dict` returned, with the version of those keys in it that are ours."""
    has_ours = isinstance(state, dict) and not names.keys_of(cls).all.isdisjoint(state)
    return state | {nodes.EXTENDED: version} if has_ours and version < 3 else state


def upgraded_checkpoint(saved: dict[str, Any], version: int) -> None:
    """Bring a checkpoint's layout up to date. Its parts are migrated as they are restored."""
    if version < 3:
        version_2_runs.convert_checkpoint(saved, version)


def upgraded_agent_header(header: dict[str, Any], version: int) -> dict[str, Any]:
    """An agent file's header, with the settings that build the agent as it was trained."""
    return version_2_agents.with_image_rule(header) if version < 3 else header


def upgraded_outline(
    outline: Mapping[str, str], now: Mapping[str, str], version: int
) -> Mapping[str, str]:
    """What a checkpoint requires of the script, with today's names for the layers of its env."""
    outline = {name: value for name, value in outline.items() if name != "list of hooks"}
    return version_2_envs.upgraded_outline(outline, now) if version < 3 else outline


def other_roots(
    version: int, pickers: Sequence[object], is_member: Callable[[object], bool]
) -> dict[str, object]:
    """The objects that a checkpoint of `version` stored under names that are no longer in use."""
    return version_2_runs.line_up_roots(pickers, is_member) if version < 3 else {}


def _keys_that_go(cls: type, step: int) -> set[str]:
    dropped = (keys for each in MIGRATIONS[step] for keys in _entries(each.dropped, cls))
    return set(_new_keys(cls, step)).union(*dropped)


def _new_keys(cls: type, step: int) -> dict[str, str]:
    tables = (keys for each in MIGRATIONS[step] for keys in _entries(each.renamed, cls))
    return {old: new for keys in tables for old, new in keys.items()}


def _renamed(cls: type, state: Mapping[str, Any], step: int) -> dict[str, Any]:
    new = _new_keys(cls, step)
    added = (keys for each in MIGRATIONS[step] for keys in _entries(each.added, cls))
    taken = set(new.values()).union(*added)
    later = (_keys_that_go(cls, each) for each in range(step, VERSION))
    ours = names.keys_of(cls).all.union(*later)

    def key_now(key: str) -> str:
        if key in new:
            return new[key]
        is_users = key in taken or (step == 1 and key not in ours and key != nodes.UNCHANGED)
        needs_mark = names.is_ours(cls) or key in ours
        return names.USERS + key if is_users and needs_mark else key

    renamed = {key_now(key): node for key, node in state.items()}
    if nodes.UNCHANGED in state:  # The classes that it names may have other tags by now.
        forms = state[nodes.UNCHANGED].items()
        renamed[nodes.UNCHANGED] = {key_now(k): v for k, v in forms if not str(v).startswith("a ")}
    return renamed


def _entries(table: Mapping[str, T], cls: type) -> Iterator[T]:
    tags = (names.tag_of(base) for base in reversed(cls.__mro__) if names.is_ours(base))
    return (table[tag] for tag in tags if tag in table)


def _is_always_stored(value: object) -> bool:
    return isinstance(value, numbers.Number | str) or hasattr(value, "dtype")
