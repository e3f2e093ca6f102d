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
from rlcore.envs.vector.batch import Columns, LaneBatch, Outcome, aligned, legal_where, where
from rlcore.envs.vector.infos import mixed_infos
from rlcore.envs.vector.routing import LEGAL_SET, MASK

M = TypeVar("M", bound=Callable[..., Any])


def _simulating(method: M) -> M:
    """For a backend's method that runs the env's own code, to which queries answer as written."""

    @functools.wraps(method)
    def run(self: QueryBackend, *args: Any) -> Any:
        own = self.env.__dict__  # A wrapper's `__setattr__` is slow.
        was, own["_is_simulating"] = self.env._is_simulating, True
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
        self._has_own_state = not written.isdisjoint({"state", "state_space"})
        self._has_own_rules = not written.isdisjoint({MASK, LEGAL_SET})
        self._everywhere, nowhere = _constant(n, True), _constant(n, False)
        self.blank = Columns(None, _constant(n, 0.0), nowhere, nowhere, self._everywhere, None, ())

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
        outcomes = dict.fromkeys(self.spaces.states, self.blank.outcome_without(lanes))
        return self._read(None, None, outcomes)

    @_simulating
    def step(self, batch: LaneBatch, actions: Any) -> LaneBatch:
        self._act(actions)
        outcomes = {player: self._outcome(player) for player in batch.columns}
        if (active := self.active) is self._everywhere or np.count_nonzero(active) == self.n:
            return self._read(batch, None, outcomes)
        for player, (reward, terminated, truncated) in outcomes.items():
            old = batch.columns[player]  # The other lanes get nothing, and stay as they are.
            ends = where(active, (terminated, truncated), (old.terminated, old.truncated))
            outcomes[player] = where(active, reward, 0.0), *ends
        return self._read(batch, active, outcomes)

    @_simulating
    def refreshed(self, batch: LaneBatch, lanes: np.ndarray) -> LaneBatch:
        outcomes = {p: own.outcome_without(~self._everywhere) for p, own in batch.columns.items()}
        return self._read(batch, self._changed_by(lanes), outcomes)

    @_simulating
    def with_ends(self, batch: LaneBatch, lanes: np.ndarray) -> LaneBatch:
        return batch.ending(lanes, {player: self._outcome(player)[1:] for player in batch.columns})

    def _act(self, actions: object) -> None:
        self.env.act(actions)

    def _changed_by(self, lanes: np.ndarray) -> np.ndarray | None:
        """The lanes to observe again after `lanes` have been reset or set, or None for all."""
        return None

    def _unwritten(self, player: Player) -> Columns:
        """The answers to the queries that the env's class leaves out."""
        return self.blank

    def _read(
        self, old: Any, lanes: np.ndarray | None, outcomes: dict[Player, Outcome]
    ) -> LaneBatch:
        """A batch with these outcomes, and new observations in `lanes`, or with None in all."""
        columns, has_tensors = {}, False
        for player, outcome in outcomes.items():
            given = self._unwritten(player)
            new = columns[player] = self._observed(player, given, outcome)
            if lanes is not None:
                _keep_observations(~lanes, old.columns[player], new, given)
            if player is not None:
                playing, terminated, truncated = aligned(new.playing, new.terminated, new.truncated)
                new.playing = playing & ~(terminated | truncated)
            has_tensors = has_tensors or new.has_tensors()
        whole = self._global_states() if self.spaces.has_global_state else None
        return LaneBatch(columns, whole, has_tensors)

    def _outcome(self, player: Player) -> Outcome:
        """The rewards and the flags of the step that has just been taken."""
        env, written, given = self.env, self._written, self._unwritten(player)
        args = () if player is None else (player,)
        reward, terminated, truncated = given.reward, given.terminated, given.truncated
        if "reward" in written:
            reward = answers.numbers(self, "reward", env.reward(*args), float)
        if "is_terminated" in written:
            terminated = answers.numbers(self, "is_terminated", env.is_terminated(*args), bool)
        if "is_truncated" in written:
            truncated = answers.numbers(self, "is_truncated", env.is_truncated(*args), bool)
        if "is_done" in written:  # An end that is no termination is a truncation.
            done = answers.numbers(self, "is_done", env.is_done(*args), bool)
            done, terminated, truncated = aligned(done, terminated, truncated)
            truncated = truncated | (done & ~terminated)
        return reward, terminated, truncated

    def _observed(self, player: Player, given: Columns, outcome: Outcome) -> Columns:
        """The columns `given`, with this outcome and with what the env's own queries observe."""
        env, state, legal, info = self.env, given.state, given.legal, given.info
        args = () if player is None else (player,)
        if self._has_own_state:
            state = answers.states(self, self.spaces.states[player], env.state(*args))
        if self._has_own_rules and is_masked(env):
            legal = self._legal(player)
        if "info" in self._written:
            info = answers.infos(self, env.info(*args))
        return Columns(state, *outcome, given.playing, legal, info)

    def _legal(self, player: Player) -> Any:
        env, space = self.env, self.spaces.actions[player]
        if MASK in self._written:
            return answers.legal_by_masks(self, space, ask(env.legal_action_space_mask, player))
        return answers.legal_sets(self, space, ask(env.legal_action_space, player))

    def _global_states(self) -> Any:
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
        owner, marks = require_owner(self.env, name), self.native(np.isin(np.arange(self.n), lanes))
        return attributes.call(owner, name, args, kwargs, self.n, lanes, marks)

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


def _keep_observations(lanes: np.ndarray, old: Columns, new: Columns, given: Columns) -> None:
    """Have the marked lanes of `new` observe what they did. What was `given` does so already."""
    if new.state is not given.state:
        new.state = where(lanes, old.state, new.state)
    if new.legal is not given.legal:
        new.legal = legal_where(lanes, old.legal, new.legal)
    if new.info is not given.info:
        new.info = mixed_infos(~lanes, new.info, old.info)


def _constant(n: int, value: float) -> np.ndarray:
    (column := np.full(n, value)).flags.writeable = False
    return column


def _as_array(leaf: object) -> object:
    return answers.copied(leaf) if is_tensor(leaf) else np.array(leaf)
