"""The versions of the JSON files in run, sweep and model folders, and how to read older ones."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

from rlcore._base.checks import UsageError

VERSIONS = {
    "rlcore.config": 3,
    "rlcore.summary": 2,
    "rlcore.sweep": 2,
    "rlcore.fit": 3,
    "rlcore.phase": 1,
}
"""The version of each format that this release writes."""

_ADDED: dict[str, dict[int, Mapping[str, object]]] = {
    "rlcore.config": {
        2: {"track": None, "track_in": None},
        3: {"signature": None, "hides_sets": True},
    },
    "rlcore.sweep": {2: {"hides_sets": True}},
    "rlcore.summary": {2: {"stopped_by": [], "pruned": False}},
    "rlcore.fit": {2: {"job": None}, 3: {"signature": None}},
}
"""The keys that each version added, with the values that they have in older files.

The first release left `Sequence` and `Graph` fields out of a `Dict` observation, as it did text.
"""

_DEFAULTS_OF_0_1 = {
    "dqn": {"learning_rate": 1e-3, "n_steps": 1, "batch_size": 128, "exploration_final_eps": 0.05}
}
"""By recipe, the defaults that have changed since. A folder goes on with those it began with."""

NOT_IN_EVERY_PHASE_NOTE = ("held_out",)
"""The first release left these out of a phase's note, which then fits any value of them."""

_LATER_FIELDS_OF_SPACES = re.compile(r"('start': -?\d+), 'dtype': '\w+'|, 'bounded': \(.*?\)(?=})")


def stamp(format: str) -> dict[str, Any]:
    """Return the keys that a new file of this format begins with."""
    return {"format": format, "version": VERSIONS[format]}


def upgraded(path: object, content: Mapping[str, Any]) -> dict[str, Any]:
    """Return a file's content as the latest version has it. A later version is refused."""
    format, version = content["format"], content.get("version")
    if type(version) is not int or version < 1:
        raise UsageError(
            f'{path} is damaged: "version" must be a whole number, but it is {version!r:.60}.'
        )
    if version > VERSIONS[format]:
        raise UsageError(
            f"{path} has format version {version}, and this rlcore reads up to "
            f"{VERSIONS[format]}. Upgrade rlcore."
        )
    content = dict(content)
    for added_in, keys in _ADDED.get(format, {}).items():
        if version < added_in:
            content |= keys
    if version < {"rlcore.config": 3, "rlcore.sweep": 2}.get(format, 0):
        content["defaults"] = dict(_DEFAULTS_OF_0_1.get(str(content.get("recipe")), {}))
    return content | stamp(format)


def checksummed_text(spaces: Mapping[str, Any]) -> str:
    """Return the spaces' JSON as the first release wrote it, which a dataset's checksum covers.

    A checksum can't be migrated, so fields that spaces have gained since are left out of it.
    """
    return _LATER_FIELDS_OF_SPACES.sub(r"\1", repr(spaces))
