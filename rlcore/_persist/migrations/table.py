"""`Migration`: how the stored keys change from one version to the next."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

from rlcore._persist import names
from rlcore._persist.nodes import SKIP, State

__all__ = ["SKIP", "VERSION", "Migration", "State", "part"]

VERSION = 3
"""The version of agent files and checkpoints that this release writes."""


@dataclasses.dataclass(frozen=True)
class Migration:
    """From one version to the next. Each entry is by tag, and holds for subclasses too.

    Attributes:
        tags: The new tag for each old one.
        removed: The tags of classes that are gone, whose states their owners convert.
        renamed: The new key for each old one.
        added: New keys. Their attributes stay as the constructor made them.
        converted: Changes the state in place, once it has its new keys. It may rebuild the whole
            subtree. Each part in there is migrated later, from the version that its node names.
        consumed: Keys that `converted` takes out. Unlike dropped ones, users may name theirs so.
        fitted: As `converted`, and after it, where the old state is unclear without the object.
            It also gets that object's attributes.
        dropped: Keys that are read no more. They go last, so `converted` still sees them.
    """

    tags: Mapping[str, str] = dataclasses.field(default_factory=dict)
    removed: tuple[str, ...] = ()
    renamed: Mapping[str, Mapping[str, str]] = dataclasses.field(default_factory=dict)
    added: Mapping[str, list[str]] = dataclasses.field(default_factory=dict)
    converted: Mapping[str, Callable[[State], None]] = dataclasses.field(default_factory=dict)
    consumed: Mapping[str, list[str]] = dataclasses.field(default_factory=dict)
    fitted: Mapping[str, Callable[[State, Mapping[str, Any]], None]] = dataclasses.field(
        default_factory=dict
    )
    dropped: Mapping[str, list[str]] = dataclasses.field(default_factory=dict)


def part(state: State, version: int, tag: str | None = None) -> State:
    """The node of a part whose keys are those of `version`.

    Without a tag, it is loaded into whichever object stands in its place.
    """
    named = {} if tag is None else {"class": names.OURS + tag}
    return {"@": "part", "state": state, "version": version} | named
