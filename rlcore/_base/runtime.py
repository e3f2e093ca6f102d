"""Two workarounds, for CPython and glibc, that speed up small steps and change no result."""

from __future__ import annotations

import functools

import numpy as np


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
