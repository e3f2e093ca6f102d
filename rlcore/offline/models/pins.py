"""Holding a learned env's exogenous columns at values of the user's."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Protocol

from rlcore._base.checks import UsageError, UsageTypeError, suggestion
from rlcore.data.columns import by_name
from rlcore.data.framing import Framing


class HasColumns(Protocol):
    """A dataset, or a policy that was fitted to one."""

    @property
    def framing(self) -> Framing | None: ...
    @property
    def state_names(self) -> Sequence[str] | None: ...


def column_entries(source: HasColumns) -> dict[str, range]:
    """Each named column's entries in a reading."""
    framing, names = source.framing, source.state_names or ()
    sizes, found, start = dict(framing.texts if framing else ()), {}, 0
    while start < len(names[: framing.width if framing else None]):
        own = range(start, start + sizes.get(start, 1))
        found[names[start].rpartition("=")[0] if start in sizes else names[start]] = own
        start = own.stop
    return found


def pinned_entries(source: HasColumns, pins: object) -> dict[int, float]:
    """The value of each entry of a reading that `pins` holds, by column name."""
    if not isinstance(pins, Mapping):
        raise UsageTypeError(f'exogenous takes a dict such as {{"Set point": 45}}, got {pins!r}.')
    outside, names = source.framing.exogenous if source.framing else (), source.state_names or ()
    free = {name: own for name, own in column_entries(source).items() if own[0] in outside}
    found: dict[int, float] = {}
    for name, value in pins.items():
        if name not in free:
            raise UsageError(
                f"{name!r} can't be pinned, since only {list(free)} are exogenous."
                f"{suggestion(str(name), free) or ' Load the log with it in exogenous=[...].'}"
            )
        if value is not None:
            values = by_name([names[i] for i in free[name]], {name: value})
            if values.ndim > 1:
                raise UsageError(f"Pin {name!r} to one value, not {value!r}.")
            found |= zip(free[name], values.tolist(), strict=True)
    return found
