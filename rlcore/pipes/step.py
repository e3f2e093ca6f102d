"""`SimpleStep`: the record that goes into a pipeline."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch

from rlcore._base import trees
from rlcore._base.checks import UsageError, UsageTypeError, name_of, suggestion
from rlcore._persist.values import attributes


class SimpleStep(NamedTuple):
    """One step of an env. `PipelinePolicy` fills in `state`, `mask`, `lane` and `player`.

    Attributes:
        mask: Which actions are legal in `state`; None if all are.
    """

    state: Any = None
    action: Any = None
    reward: Any = None
    next_state: Any = None
    terminated: Any = None
    truncated: Any = None
    mask: Any = None
    lane: int = 0
    player: Any = None

    @classmethod
    def random(cls, **fields: Any) -> SimpleStep:
        """A step with these fields, and random tensors for the rest of the transition."""
        for name in fields:
            if name not in cls._fields:
                raise _no_field("SimpleStep.random", name, cls.__name__, cls._fields)
        rng = np.random.default_rng()
        state = fields.get("state", fields.get("next_state"))
        shape = tuple(getattr(state, "shape", (1,)))
        first, second = (rng.standard_normal(shape, np.float32) for _ in range(2))
        drawn: dict[str, Any] = {"state": first, "next_state": second}
        drawn |= {name: rng.random(1) < 0.5 for name in ("terminated", "truncated")}
        drawn |= {"action": rng.integers(2, size=1), "reward": rng.standard_normal(1, np.float32)}
        return cls(**trees.tree_map(torch.tensor, drawn) | fields)


def fields_of(step: object) -> Mapping[str, Any]:
    """The fields of a named tuple, mapping or other record; none for a bare tensor."""
    if isinstance(step, Mapping):
        return step
    if isinstance(step, tuple) and hasattr(step, "_fields"):
        return dict(zip(step._fields, step, strict=True))
    return {} if isinstance(step, torch.Tensor) else attributes(step)


def field_of(step: object, field: str, reader: object) -> Any:
    """One field of a step, or an error that names `reader`."""
    if not (fields := fields_of(step)):
        raise UsageTypeError(
            f"{name_of(reader)} needs steps, but got a {type(step).__name__}. Call the agent with "
            f"[SimpleStep({field}=...)], and put {name_of(reader)} before what unpacks them."
        )
    if field not in fields:
        raise _no_field(name_of(reader), field, type(step).__name__, fields)
    return fields[field]


def _no_field(reader: str, field: str, record: str, known: Iterable[object]) -> UsageError:
    names = list(map(str, known))
    return UsageError(
        f"{reader} was given the field {field!r}, which a {record} does not have."
        f"{suggestion(field, names)} Its fields are {', '.join(names)}."
    )
