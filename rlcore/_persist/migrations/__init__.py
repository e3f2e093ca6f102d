"""Bringing what an earlier release stored up to this one. The tables are in the other files."""

from __future__ import annotations

import numbers
from collections.abc import Iterator, Mapping
from typing import Any, TypeVar

from rlcore._persist import baseline, names
from rlcore._persist.migrations import version_1, version_2_agents, version_2_envs, version_2_runs
from rlcore._persist.migrations.table import SKIP, VERSION

__all__ = ["SKIP", "VERSION"]

T = TypeVar("T")

MIGRATIONS = {
    1: [version_1.MIGRATION],
    2: [version_2_agents.MIGRATION, version_2_envs.MIGRATION, version_2_runs.MIGRATION],
}
"""What leads from each version to the next."""

DOCUMENTS: dict[str, dict[int, Mapping[str, object]]] = {
    "rlcore.config": {1: {"track": None, "track_in": None}}
}
"""For JSON files, by format and version: the keys that the next version added, and their values."""


def upgraded_document(content: dict[str, Any], version: int) -> dict[str, Any]:
    """A JSON file of `version`, with the keys that it has in the latest."""
    for step, added in DOCUMENTS.get(content["format"], {}).items():
        content = {**content, **added} if version <= step else content
    return content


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
            for dropped in _entries(migration.dropped, cls):
                state = {key: node for key, node in state.items() if key not in dropped}
    if version == 1:  # It left out whatever it could not store, which was never a number or array.
        held = names.keys_of(cls).attributes
        absent = (key for key, name in held.items() if not _is_always_stored(now.get(name)))
        state = {**state, **{key: SKIP for key in absent if key not in state}}
    return state


def respelt(cls: type, state: Mapping[str, Any]) -> dict[str, Any]:
    """A state from `state_dict()`, which names no version: only its keys show that it is old."""
    for version in MIGRATIONS:
        if not (_keys_that_go(cls, version) - names.keys_of(cls).all).isdisjoint(state):
            return dict(upgraded(cls, state, version, {}))
    return dict(state)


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
        is_users = key in taken or (step == 1 and key not in ours and key != baseline.KEY)
        needs_mark = names.is_ours(cls) or key in ours
        return names.USERS + key if is_users and needs_mark else key

    renamed = {key_now(key): node for key, node in state.items()}
    if baseline.KEY in state:
        renamed[baseline.KEY] = {key_now(key): v for key, v in state[baseline.KEY].items()}
    return renamed


def _entries(table: Mapping[str, T], cls: type) -> Iterator[T]:
    tags = (names.tag_of(base) for base in reversed(cls.__mro__) if names.is_ours(base))
    return (table[tag] for tag in tags if tag in table)


def _is_always_stored(value: object) -> bool:
    return isinstance(value, numbers.Number | str) or hasattr(value, "dtype")
