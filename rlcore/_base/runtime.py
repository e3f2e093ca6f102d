"""The cores that a process may use, and two workarounds that speed up small steps."""

import functools
import os

import numpy as np

CORES_VARIABLE = "RLCORE_CORES"
"""Names the most cores that a process is to use. A sweep sets it for its trials."""


def allotted_cores() -> int:
    """The cores that this process may use, which in a sweep or under a scheduler are not all."""
    if (given := os.environ.get(CORES_VARIABLE, "")).isdecimal():
        return max(int(given), 1)
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def restore_quick_attributes(*objects: object) -> None:
    """Undo what `vars()` costs: CPython 3.11 then reads the object's attributes the slow way.

    A dict of its own, in place of one that shares its keys with the class, is quick again.
    Users' objects are left alone, as their code may hold on to the old dict.
    """
    for part in objects:
        if type(part).__module__.startswith(("rlcore.", "gymnasium.")):
            object.__setattr__(part, "__dict__", dict(vars(part).items()))


@functools.cache
def keep_freed_memory() -> None:
    """Stop glibc from giving each update's temporaries back to the system, to fault in again.

    Freeing one large block raises its thresholds for that (see mallopt(3)), unless the user has
    set them. The block is never touched, so it takes no memory.
    """
    np.empty(30 << 20, np.uint8)
