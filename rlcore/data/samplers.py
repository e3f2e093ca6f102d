"""Ways to read a `ReplayBuffer`: uniformly or by priority, one step or several at a time."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from rlcore._base import checks, limits
from rlcore._base.checks import UsageError
from rlcore._persist.names import stored
from rlcore._persist.state import Seeded
from rlcore.data.batch import Batch
from rlcore.data.buffer import ReplayBuffer
from rlcore.data.following import Follower, SameAsSetting
from rlcore.data.protocols import Storage, require_members
from rlcore.data.schedules import Rate, check_rate, rate_at

if TYPE_CHECKING:
    from torch import Tensor

OUTCOME = "next_observations", "next_masks", "terminated", "truncated"
"""The fields that a return over several steps takes from its last step."""
_BLOCK = 256


def check_batch_size(size: int) -> int:
    """`size` as an int within the limit."""
    return limits.within("batch_size", checks.count("batch_size", size), limits.BATCH_SIZE)


def n_step(buffer: Any, rows: np.ndarray, n_steps: int, gamma: float) -> Batch:
    """The transitions from `rows` to `n_steps` later, or to where their episodes stop."""
    if type(buffer) is ReplayBuffer:
        column: Any = buffer.column
    else:
        require_members(buffer, ["followers"], "n_steps above 1")
        column = lambda name, rows: getattr(buffer[rows], name)  # noqa: E731
    rewards, discounts = column("rewards", rows), np.full(len(rows), gamma)
    last, weight = rows, gamma
    for _ in range(n_steps - 1):
        following = buffer.followers[last]
        if not np.count_nonzero(goes_on := following >= 0):
            break
        last = np.where(goes_on, following, last)
        rewards = rewards + goes_on * weight * column("rewards", last)
        discounts[goes_on] = weight = weight * gamma
    starts = {name: column(name, rows) for name in ("observations", "actions", "masks", "notes")}
    ends = {name: column(name, last) for name in OUTCOME}
    if notes := starts["notes"]:
        later = column("notes", last)
        starts["notes"] = notes | {key: later[key] for key in notes if key.startswith("next_")}
    discounts *= ~ends["terminated"]
    return Batch(**starts, **ends, rewards=rewards, discounts=discounts, indices=rows)


class UniformSampler(Follower, Seeded):
    """Draws rows uniformly, with replacement.

    Args:
        batch_size: Rows in a batch.
        n_steps: Above 1, each row spans that many steps, with its rewards discounted by `gamma`.
    """

    _unsaved: ClassVar[tuple[str, ...]] = ("batch_size", "n_steps", "gamma")
    batch_size, n_steps, gamma = SameAsSetting(), SameAsSetting(), SameAsSetting()

    def __init__(self, batch_size: int, n_steps: int = 1, gamma: float | None = None) -> None:
        self.batch_size = check_batch_size(batch_size)
        self.n_steps = checks.count("n_steps", n_steps)
        if gamma is None and n_steps > 1:
            raise UsageError("An n-step sampler discounts rewards, so pass the learner's gamma.")
        self.gamma = None if gamma is None else checks.number("gamma", gamma, 0, 1)

    def sample(self, buffer: Storage) -> Batch:
        """A batch."""
        if not (size := len(buffer)):
            raise UsageError("The replay buffer is empty; add transitions before sampling.")
        rows, weights = self._draw(buffer, size)
        s = self._sole_source or self
        batch = n_step(buffer, rows, s.n_steps, s.gamma) if s.n_steps > 1 else buffer[rows]
        batch.weights, batch.indices = weights, rows
        return batch

    def _draw(self, buffer: Storage, size: int) -> tuple[np.ndarray, np.ndarray | None]:
        # `rng.integers` would spend longer on its arguments than this does on the draw.
        draws = self.rng.random((self._sole_source or self).batch_size)
        return (draws * size).astype(np.int64), None

    def reprioritize(self, rows: np.ndarray, errors: np.ndarray | Tensor) -> None:
        """Called with the learner's error on each of `rows`."""


@stored(priorities="_priorities", sums="_sums", highest="_highest", seen="_seen")
class PrioritizedSampler(UniformSampler):
    """Draws rows in proportion to `|error| ** alpha` (Schaul et al. 2016).

    New rows get the highest priority so far. `beta` is the strength of the importance weights,
    which are scaled so that a batch's largest is 1.
    """

    _unsaved = ("alpha", "beta", "_beta_step")
    alpha, beta = SameAsSetting("priority_alpha"), SameAsSetting("priority_beta")
    _beta_step: int | None = None  # In `fit` the buffer does not grow, so `beta` goes by this.

    def __init__(
        self,
        batch_size: int,
        n_steps: int = 1,
        gamma: float | None = None,
        alpha: float = 0.6,
        beta: Rate = 0.4,
    ) -> None:
        super().__init__(batch_size, n_steps, gamma)
        self.alpha, self.beta = checks.number("alpha", alpha, low=0), check_rate("beta", beta, 1)
        self._forget()

    def _forget(self) -> None:
        # Blocks with their sums: a two-level sum tree, which NumPy searches in a few calls.
        self._priorities, self._sums = np.zeros((0, _BLOCK)), np.zeros(0)
        self._highest, self._seen = 1.0, 0

    def _draw(self, buffer: Any, size: int) -> tuple[np.ndarray, np.ndarray | None]:
        if not len(self._sums):
            require_members(buffer, ["capacity"], "Prioritised replay")
            self._priorities = np.zeros((-(-buffer.capacity // _BLOCK), _BLOCK))
            self._sums = np.zeros(len(self._priorities))
        new = np.arange(max(self._seen, buffer.added - buffer.capacity), buffer.added)
        self._set(new % buffer.capacity, self._highest)
        self._seen = buffer.added
        draws = self.rng.random((2, self.batch_size))
        totals = self._sums.cumsum()
        blocks = totals.searchsorted((1 - draws[0]) * totals[-1])
        within = self._priorities[blocks].cumsum(axis=1)
        rows = blocks * _BLOCK + (within < (1 - draws[1][:, None]) * within[:, -1:]).sum(axis=1)
        beta = rate_at(self.beta, buffer.added if self._beta_step is None else self._beta_step)
        weights = self._priorities.ravel()[rows] ** -beta
        return rows, weights / weights.max()

    def reprioritize(self, rows: np.ndarray, errors: np.ndarray | Tensor) -> None:
        sizes = np.abs(np.ravel(errors.tolist()))
        if len(sizes) != len(rows) or not np.isfinite(sizes).all():
            raise UsageError(
                f'Prioritised replay needs one finite number under "errors" for each of the '
                f"batch's {len(rows)} rows, got {sizes}. If the loss has diverged, lower the "
                "learning rate."
            )
        priorities = (sizes + 1e-6) ** self.alpha
        self._highest = max(self._highest, float(priorities.max()))
        self._set(rows, priorities)

    def _set(self, rows: np.ndarray, priorities: np.ndarray | float) -> None:
        self._priorities.ravel()[rows] = priorities
        blocks = np.unique(rows // _BLOCK)
        self._sums[blocks] = self._priorities[blocks].sum(axis=1)
