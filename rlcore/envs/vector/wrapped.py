"""The backend of a wrapper round lanes."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from rlcore._base.checks import UsageError
from rlcore._persist.names import is_ours
from rlcore.envs.base import AbstractEnv, Player, is_masked
from rlcore.envs.spaces import AnySpace
from rlcore.envs.vector.backend import Attribute
from rlcore.envs.vector.base import VectorEnv, backend_of, batch_of, latest_batch, truncate_lanes
from rlcore.envs.vector.batch import Columns, LaneBatch, Outcome
from rlcore.envs.vector.querying import QueryBackend


class Reading(NamedTuple):
    """One round of asking a wrapper's queries.

    Attributes:
        lanes: The lanes whose answers are taken. The others go on showing what they did.
        answers: Where the wrapper may keep what it works out, until the round is over.
    """

    lanes: np.ndarray
    answers: dict[Player, Any]


class WrapperBackend(QueryBackend):
    """Asks the queries that a wrapper overrides, and takes the other columns from its inner env.

    So each layer of a stack works a thing out once a step, and tensors that it leaves alone stay
    on their device.

    Args:
        copy_lane: Gives one lane as a single env under a wrapper of its own, or None.
    """

    def __init__(
        self,
        wrapper: AbstractEnv,
        inner: VectorEnv,
        written: frozenset[str],
        copy_lane: Callable[[int], AbstractEnv | None],
    ) -> None:
        super().__init__(wrapper, inner.n, written)
        self.inner, self._copy_lane = inner, copy_lane
        self._core = inner.unwrapped
        self.can_pause = backend_of(self._core).can_pause
        self.passes_tensors = is_ours(type(wrapper).act)
        self._may_end_early = not written.isdisjoint({"is_terminated", "is_truncated", "is_done"})
        self._reading: Reading | None = None
        self._is_out_of_date = False

    @property
    def active(self) -> np.ndarray:  # type: ignore[override]
        return backend_of(self._core).active

    def set_active(self, lanes: np.ndarray) -> None:
        backend_of(self._core).set_active(lanes)

    def reading(self) -> Reading:
        """The round that is under way. A query that is asked outside one is for all lanes."""
        return self._reading or Reading(self._everywhere, {})

    def step(self, batch: LaneBatch, actions: Any) -> LaneBatch:
        batch = super().step(batch, actions)
        for player, own in batch.on_host.items() if self._may_end_early else ():
            if np.count_nonzero((own.terminated | own.truncated) & ~self.inner.is_done(player)):
                self.require_lane_resets()
                self._may_end_early = False  # One check is enough.
        return batch

    def _changed_by(self, lanes: np.ndarray) -> np.ndarray | None:
        lanes = lanes & self.active  # A noisy state must not change between two steps.
        return None if np.count_nonzero(lanes) == self.n else lanes

    def _read(
        self, old: Any, lanes: np.ndarray | None, outcomes: dict[Player, Outcome]
    ) -> LaneBatch:
        self._reading = Reading(self._everywhere if lanes is None else lanes, {})
        try:
            return super()._read(old, lanes, outcomes)
        finally:
            self._reading = None

    def _unwritten(self, player: Player) -> Columns:
        columns = batch_of(self.inner).columns[player]
        if columns.legal is not None and not self._has_own_rules:
            inner = self.inner.action_space(player)
            require_same_actions(self.env, inner, self.spaces.actions[player])
        return columns

    def _legal(self, player: Player) -> Any:
        return super()._legal(player) if self._has_own_rules else self._unwritten(player).legal

    def _global_states(self) -> Any:
        if "global_state" in self._written:
            return super()._global_states()
        return batch_of(self.inner).global_states

    def truncate(self, batch: LaneBatch, lanes: np.ndarray) -> LaneBatch:
        truncate_lanes(self.inner, lanes)
        return super().truncate(batch, lanes)

    def require_lane_resets(self) -> None:
        backend_of(self._core).require_lane_resets()

    def will_be_masked(self) -> bool:
        return is_masked(self.env)

    def _is_own(self, name: str) -> bool:
        # Gymnasium's envs often keep data in `state`, which is no method of the wrapper then.
        is_of_class = hasattr(type(self.env), name) and not hasattr(AbstractEnv, name)
        return is_of_class or name in vars(self.env)

    def get_attr(self, name: str, lanes: list[int]) -> list[Any]:
        if self._is_own(name):
            return super().get_attr(name, lanes)
        return self.inner.get_attr(name, lanes)

    def peek(self, name: str, lane: int) -> Attribute:
        if self._is_own(name):
            return super().peek(name, lane)
        return backend_of(self.inner).peek(name, lane)

    def set_attr(self, name: str, value: object, lanes: list[int]) -> None:
        if self._is_own(name):
            super().set_attr(name, value, lanes)
            self._is_out_of_date = True
        else:
            before = latest_batch(self.inner)
            self.inner.set_attr(name, value, lanes)
            self._is_out_of_date = latest_batch(self.inner) is not before

    def refreshed(self, batch: LaneBatch, lanes: np.ndarray) -> LaneBatch:
        return super().refreshed(batch, lanes) if self._is_out_of_date else batch

    def call(
        self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any], lanes: list[int]
    ) -> list[Any]:
        is_query = hasattr(AbstractEnv, name) and name != "render"
        if is_query or self._is_own(name) or name in self._written:
            return super().call(name, args, kwargs, lanes)
        return backend_of(self.inner).call(name, args, kwargs, lanes)

    def copy_lane(self, lane: int) -> AbstractEnv | None:
        return self._copy_lane(lane)


def require_same_actions(wrapper: AbstractEnv, inner: AnySpace, outer: AnySpace) -> None:
    """Refuse a wrapper that passes on a mask which does not describe its own actions."""
    if inner is not outer and inner != outer:
        raise UsageError(
            f"{type(wrapper).__name__} changes the action space from {inner} to {outer}, but "
            "leaves the inner env's mask. Override legal_action_space_mask() or "
            "legal_action_space() too, or use ActionTransformedEnv."
        )
