"""Refusing a store that the machine can't hold."""

from __future__ import annotations

import contextlib
import math
import os
from pathlib import Path

from rlcore._base.checks import UsageError

_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def total_memory() -> float:
    """The bytes of memory that this process may use; infinite if unknown."""
    limits = [math.inf]
    with contextlib.suppress(AttributeError, ValueError, OSError):
        limits.append(os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"))
    for path in _CONTAINER_LIMITS:
        with contextlib.suppress(ValueError, OSError):
            limits.append(int(Path(path).read_text()))
    with contextlib.suppress(ImportError):  # Windows has no such cap.
        import resource

        if (cap := resource.getrlimit(resource.RLIMIT_AS)[0]) != resource.RLIM_INFINITY:
            limits.append(cap)
    return min(limits)


def require_memory(needed: float, what: str, fix: str) -> None:
    """Refuse an allocation now, or the process would be killed hours later as it fills."""
    if needed > (available := total_memory()):
        size = f"{needed / 1e9:,.1f}" if needed < 10**30 else "far more than a billion"
        raise UsageError(
            f"{what} would take {size} GB, and the limit is the {available / 1e9:,.1f} GB of "
            f"memory that this machine has. {fix}"
        )
