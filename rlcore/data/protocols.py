"""What replay needs of a store of transitions, and of a way to draw from one."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Sequence
from typing import Protocol, runtime_checkable

import numpy as np

from rlcore._base.checks import UsageTypeError, name_of
from rlcore.data.batch import Batch


@runtime_checkable
class Storage(Protocol):
    """Keeps transitions for a `Trajectory`. `ReplayBuffer` is one; yours needs no base class.

    For n-step returns it also has `followers`, and for priorities and hindsight `capacity` too,
    both as `ReplayBuffer` has them.
    """

    @property
    def added(self) -> int:
        """How many transitions have ever been added."""

    def add(self, batch: Batch, streams: Sequence[Hashable] | None = None, /) -> None:
        """Keep these rows. Those with the same entry in `streams` follow each other in time."""

    def cut(self, streams: Iterable[Hashable] | None = None, /) -> None:
        """End the open episodes of some streams, or of all, as truncated."""

    def __len__(self) -> int:
        """How many rows there are to draw from."""

    def __getitem__(self, rows: np.ndarray, /) -> Batch:
        """The rows at these indices."""


@runtime_checkable
class Sampler(Protocol):
    """Draws a `Trajectory`'s batches. `UniformSampler` is one; yours needs no base class.

    Three more methods are called if it has them: `seed(seed)`; `reprioritize(rows, errors)`, with
    the batch's `indices`; and `pre_experiment(env)`, when a learning run starts.
    """

    def sample(self, storage: Storage, /) -> Batch:
        """The next batch."""


def require_members(part: object, names: Sequence[str], who: str) -> None:
    """Refuse a part that lacks something that `who` needs."""
    if isinstance(part, type):
        raise UsageTypeError(f"{who} is a class here. Pass an instance: {part.__name__}(...).")
    if missing := [name for name in names if not hasattr(part, name)]:
        raise UsageTypeError(
            f"{who} needs {' and '.join(missing)}, which {name_of(part)} lacks. See Storage and "
            "Sampler in rlcore.policies."
        )
