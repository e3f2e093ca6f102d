"""`Change`: how the stored keys of one class differ from one version to the next."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from rlcore._persist import names
from rlcore._persist.nodes import State

VERSION = 3
"""The version of agent files and checkpoints that this release writes."""


class Change(NamedTuple):
    """An entry in a table of changes by tag. It holds for subclasses too, and acts in this order.

    Attributes:
        renamed: The new key for each old one.
        added: New keys. Their attributes stay as the constructor made them.
        convert: Changes the state in place, and may rebuild the whole subtree. Each part in there
            is migrated later, from the version that its node names.
        fit: As `convert`, where the old state is unclear without the object. It also gets that
            object's attributes.
        dropped: Keys that are read no more.
    """

    renamed: Mapping[str, str] = {}
    added: Sequence[str] = ()
    convert: Callable[[State], None] = lambda state: None
    fit: Callable[[State, Mapping[str, Any]], None] = lambda state, attributes: None
    dropped: Sequence[str] = ()


def part(state: State, version: int, tag: str | None = None) -> State:
    """The node of a part whose keys are those of `version`.

    Without a tag, it is loaded into whichever object stands in its place.
    """
    named = {} if tag is None else {"class": names.OURS + tag}
    return {"@": "part", "state": state, "version": version} | named
