"""`QueryBackend`: makes batches by asking the queries of one object that holds all lanes."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any, TypeVar, cast

import numpy as np

from rlcore._base import trees
from rlcore._base.checks import UsageError, UsageTypeError
from rlcore._persist.values import is_tensor
from rlcore.envs.base import Player, ask, is_masked, require_owner
from rlcore.envs.queries import require_space, seats
from rlcore.envs.spaces import AnySpace
from rlcore.envs.vector import answers, attributes
from rlcore.envs.vector.backend import Backend, LaneSpaces
from rlcore.envs.vector.batch import Columns, LaneBatch, aligned, only_in
from rlcore.envs.vector.routing import LEGAL_SET, MASK

M = TypeVar("M", bound=Callable[..., Any])
_OUTCOME_QUERIES = (
    ("reward", "reward", float),
    ("is_terminated", "terminated", bool),
    ("is_truncated", "truncated", bool),
)
Outcomes = dict[Player, dict[str, Any]]
"""Each player's columns of rewards and flags, by their names in `Columns`."""


def _simulating(method: M) -> M:
    """For a backend's method that runs the env's own code, to which queries answer as written."""

    @functools.wraps(method)
    def run(self: QueryBackend, *args: Any) -> Any:
        own = self.env.__dict__
        was, own["_is_simulating"] = own.get("_is_simulating", False), True
        try:
            return method(self, *args)
        finally:
            own["_is_simulating"] = was

    return cast(M, run)


class QueryBackend(Backend):
    """Runs the `reset` or `act` of an `ArrayEnv` or a wrapper, and then asks each query once.

    Args:
        written: The queries that the env's class has of its own. The others are not asked.
    """

    def __init__(self, env: Any, n: int, written: frozenset[str]) -> None:
        self.env, self.n, self._written = env, n, written
        self._everywhere, nowhere = _constant(n, True), _constant(n, False)
        self._blank = Columns(None, _constant(n, 0.0), nowhere, nowhere, self._everywhere, None, ())

    @functools.cached_property
    @_simulating
    def spaces(self) -> LaneSpaces:  # type: ignore[override]
        def by_player(name: str) -> dict[Player, AnySpace]:
            method = getattr(self.env, name)
            return {p: require_space(self.env, name, ask(method, p)) for p in seats(self.env)}

        has_global_state = hasattr(self.env, "global_state")
        return LaneSpaces(by_player("state_space"), by_player("action_space"), has_global_state)

    @_simulating
    def reset(self, batch: LaneBatch | None, lanes: np.ndarray) -> LaneBatch:
        if batch is not None:
            self.env.reset(lanes)
            outcomes = {p: own.outcome_without(lanes) for p, own in batch.columns.items()}
            return self._read(batch, self._changed_by(lanes), outcomes)
        self._check_definition()
        self.env.reset(lanes)
        self._check_definition()  # Attributes are often made in `reset`.
        outcomes = dict.fromkeys(self.spaces.states, self._blank.outcome_without(lanes))
        return self._read(None, None, outcomes)

    @_simulating
    def step(self, batch: LaneBatch, actions: Any) -> LaneBatch:
        self._act(actions)
        outcomes = {player: self._outcome(player) for player in batch.columns}
        if (active := self.active) is self._everywhere or np.count_nonzero(active) == self.n:
            return self._read(batch, None, outcomes)
        for (
            player,
            outcome,
        ) in outcomes.items():  # The other lanes get nothing, and stay as they are.
            outcome |= batch.columns[player].merged(active, outcome)
            if "reward" in outcome:
                outcome["reward"] = only_in(active, outcome["reward"])
        return self._read(batch, active, outcomes)

    @_simulating
    def refreshed(self, batch: LaneBatch, lanes: np.ndarray) -> LaneBatch:
        outcomes = {p: own.outcome_without(~self._everywhere) for p, own in batch.columns.items()}
        return self._read(batch, self._changed_by(lanes), outcomes)

    def _act(self, actions: object) -> None:
        self.env.act(actions)

    def _changed_by(self, lanes: np.ndarray) -> np.ndarray | None:
        """The lanes to observe again after `lanes` have been reset or set, or None for all."""
        return None

    def _unwritten(self, player: Player) -> Columns:
        """The answers to the queries that the env's class leaves out."""
        return self._blank

    def _read(self, old: Any, lanes: np.ndarray | None, outcomes: Outcomes) -> LaneBatch:
        """A batch with these outcomes, and new observations in `lanes`, or with None in all."""
        columns, has_tensors = {}, False
        for player, outcome in outcomes.items():
            observed = self._observed(player)
            if lanes is not None:
                observed = old.columns[player].merged(lanes, observed)
            new = columns[player] = self._unwritten(player).replace(**outcome, **observed)
            if player is not None:
                playing, terminated, truncated = aligned(new.playing, new.terminated, new.truncated)
                new.playing = playing & ~(terminated | truncated)
            has_tensors = has_tensors or new.has_tensors()
        return LaneBatch(columns, self._global_states(), has_tensors)

    def _outcome(self, player: Player) -> dict[str, Any]:
        """The columns of rewards and flags that the class has queries for."""
        env, written, found = self.env, self._written, {}
        args = () if player is None else (player,)
        for name, column, dtype in _OUTCOME_QUERIES:
            if name in written:
                found[column] = answers.numbers(env, name, getattr(env, name)(*args), dtype)
        if "is_done" in written:  # An end that is no termination is a truncation.
            done = answers.numbers(env, "is_done", env.is_done(*args), bool)
            ends = self._unwritten(player).replace(**found)
            done, terminated, truncated = aligned(done, ends.terminated, ends.truncated)
            found["truncated"] = truncated | (done & ~terminated)
        return found

    def _observed(self, player: Player) -> dict[str, Any]:
        """The columns of states, legal actions and infos that the class has queries for."""
        env, written, found = self.env, self._written, {}
        args = () if player is None else (player,)
        if "state" in written or "state_space" in written:
            found["state"] = answers.states(env, self.spaces.states[player], env.state(*args))
        if (MASK in written or LEGAL_SET in written) and is_masked(env):
            found["legal"] = self._legal(player)
        if "info" in written:
            found["info"] = answers.infos(env, env.info(*args))
        return found

    def _legal(self, player: Player) -> Any:
        env, space = self.env, self.spaces.actions[player]
        if MASK in self._written:
            return answers.legal_by_masks(env, space, ask(env.legal_action_space_mask, player))
        return answers.legal_sets(env, space, ask(env.legal_action_space, player))

    def _global_states(self) -> Any:
        if not self.spaces.has_global_state:
            return None
        return trees.tree_map(_as_array, self.env.global_state())

    @_simulating
    def with_legal_sets(self, batch: LaneBatch) -> LaneBatch:
        columns = {p: own.replace(legal=self._legal(p)) for p, own in batch.columns.items()}
        return batch.replace(columns=columns)

    @_simulating
    def get_attr(self, name: str, lanes: list[int]) -> list[Any]:
        return attributes.split(getattr(require_owner(self.env, name), name), self.n, lanes)

    @_simulating
    def set_attr(self, name: str, value: object, lanes: list[int]) -> None:
        attributes.assign(require_owner(self.env, name), name, value, self.n, lanes)

    @_simulating
    def call(
        self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any], lanes: list[int]
    ) -> list[Any]:
        if name in ("reset", "act", "seed", "copy", "close"):
            raise UsageError(f"Call {name}() on the whole of {self.env!r}, not on its lanes.")
        return attributes.call(require_owner(self.env, name), name, args, kwargs, self.n, lanes)

    @_simulating
    def run(self, function: Callable[[], object]) -> Any:
        """Call a function that runs the env's own code."""
        return function()

    def __repr__(self) -> str:
        return repr(self.env)

    def _check_definition(self) -> None:
        try:
            inspect.signature(self.env.reset).bind(None)
        except TypeError:
            raise UsageTypeError(
                f"{type(self.env).__name__}.reset() takes no lanes. Write `def reset(self, "
                "lanes)`, and start new episodes in those that are true in that array."
            ) from None


def _constant(n: int, value: float) -> np.ndarray:
    (column := np.full(n, value)).flags.writeable = False
    return column


def _as_array(leaf: object) -> object:
    return answers.copied(leaf) if is_tensor(leaf) else np.array(leaf)
