"""Bringing what an earlier release stored up to this one. The tables are in the other files."""

from __future__ import annotations

import numbers
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from rlcore._persist import names, nodes
from rlcore._persist.migrations import version_1, version_2_agents, version_2_envs, version_2_runs
from rlcore._persist.migrations.table import VERSION, Change
from rlcore._persist.nodes import SKIP

__all__ = ["SKIP", "VERSION"]

TAGS = {1: version_1.TAGS, 2: version_2_envs.TAGS}
"""For each version, the tags that the next one has changed."""
CHANGES = {
    1: version_1.CHANGES,
    2: version_2_agents.CHANGES | version_2_envs.CHANGES | version_2_runs.CHANGES,
}
"""For each version, how the next one differs, by the new tags."""


def class_name(name: str, version: int) -> str:
    """What a class that `version` stored as `name` is stored as now."""
    if not name.startswith("rlcore." if version == 1 else names.OURS):
        return name
    tag = name.partition(":")[2]
    for step in range(version, VERSION):
        tag = TAGS[step].get(tag, tag)
    return names.OURS + tag


def changes_of(cls: type, version: int) -> list[Change]:
    """What the version after `version` changed, for the bases of `cls` and then for it."""
    tags = (names.tag_of(base) for base in reversed(cls.__mro__) if names.is_ours(base))
    return [CHANGES[version][tag] for tag in tags if tag in CHANGES[version]]


def upgraded(
    cls: type, state: Mapping[str, Any], version: int, now: Mapping[str, object]
) -> Mapping[str, Any]:
    """A state of `version`, for an object of `cls` that has the attributes `now`."""
    for step in range(version, VERSION):
        changes, state = changes_of(cls, step), _renamed(cls, state, step)
        for change in changes:
            state = dict.fromkeys(change.added, SKIP) | state
        for change in changes:
            change.convert(state)
            change.fit(state, now)
        dropped = [key for change in changes for key in change.dropped]
        state = {key: node for key, node in state.items() if key not in dropped}
    if version == 1:  # It left out whatever it could not store, which was never a number or array.
        held = names.keys_of(cls).attributes
        absent = (key for key, name in held.items() if not _is_always_stored(now.get(name)))
        state = {**state, **{key: SKIP for key in absent if key not in state}}
    return state


def upgraded_state_dict(cls: type, state: Mapping[str, Any]) -> dict[str, Any]:
    """What `state_dict()` gave. Before version 3, only its keys show which version it is of."""
    version = state.get(nodes.EXTENDED, VERSION)
    for step in () if nodes.EXTENDED in state else reversed(CHANGES):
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
    return {key for change in changes_of(cls, step) for key in (*change.renamed, *change.dropped)}


def _renamed(cls: type, state: Mapping[str, Any], step: int) -> dict[str, Any]:
    """`state` with its new keys. A user's attribute that would be taken for ours is marked."""
    changes = changes_of(cls, step)
    new = {old: key for change in changes for old, key in change.renamed.items()}
    taken = {*new.values(), *(key for change in changes for key in change.added)}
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


def _is_always_stored(value: object) -> bool:
    return isinstance(value, numbers.Number | str) or hasattr(value, "dtype")
