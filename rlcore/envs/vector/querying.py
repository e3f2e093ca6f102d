"""The backends of an `ArrayEnv` and of a wrapper around lanes, which ask one object for all lanes.

Users write `reset`, `act` and the queries of such a class for whole arrays. Its callers need more:
checked copies, the same answer until the next step, and a `reset` that takes any form of lanes. So
those methods are wrapped when the class is made, to go through the env's batch. They do just what
was written while the backend runs them, which is called simulating, and around a single env.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import operator
from collections.abc import Callable, Mapping
from typing import Any, TypeVar, cast

import numpy as np

from rlcore._base import trees
from rlcore._base.checks import UsageError, UsageTypeError
from rlcore._persist.names import is_ours
from rlcore._persist.values import is_tensor
from rlcore.envs import spaces
from rlcore.envs.base import QUERIES, AbstractEnv, Player, ask, is_masked, require_owner
from rlcore.envs.spaces import AnySpace
from rlcore.envs.styles import LEGAL_SET, MASK, legal_methods_of
from rlcore.envs.vector import answers, attributes, base
from rlcore.envs.vector.backend import Backend, LaneSpaces
from rlcore.envs.vector.base import VectorEnv, backend_of, batch_of, latest_batch, marked
from rlcore.envs.vector.batch import Columns, LaneBatch, Outcome, aligned, where
from rlcore.envs.vector.devices import to_numpy

Method = Callable[..., Any]
M = TypeVar("M", bound=Method)
_BATCH = "what the lanes show"
"""The key under which the batch joins a state of the user's own making."""


def simulating(method: M) -> M:
    """For a backend's method that runs the env's own code, to which queries answer as written."""

    @functools.wraps(method)
    def run(self: QueryBackend, /, *args: object, **kwargs: object) -> object:
        own = self.env.__dict__  # A wrapper's `__setattr__` is slow.
        was, own["_is_simulating"] = self.env._is_simulating, True
        try:
            return method(self, *args, **kwargs)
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
        self.everywhere, nowhere = _constant(n, True), _constant(n, False)
        self.blank = Columns(None, _constant(n, 0.0), nowhere, nowhere, self.everywhere, None, ())

    @functools.cached_property
    @simulating
    def spaces(self) -> LaneSpaces:  # type: ignore[override]
        return LaneSpaces.of(self.env, hasattr(self.env, "global_state"))

    @simulating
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

    @simulating
    def step(self, batch: LaneBatch, actions: Any) -> LaneBatch:
        self.env.act(actions)
        outcomes = {player: self._outcome(player) for player in batch.columns}
        if (active := self.active) is self.everywhere or np.count_nonzero(active) == self.n:
            return self._read(batch, None, outcomes)
        for player, (reward, terminated, truncated) in outcomes.items():
            old = batch.columns[player]  # The other lanes get nothing, and stay as they are.
            ended = where(active, terminated, old.terminated)
            cut = where(active, truncated, old.truncated)
            outcomes[player] = where(active, reward, 0.0), ended, cut
        return self._read(batch, active, outcomes)

    @simulating
    def with_ends(self, batch: LaneBatch, lanes: np.ndarray) -> LaneBatch:
        return batch.ending(lanes, {player: self._outcome(player)[1:] for player in batch.columns})

    @simulating
    def with_legal_sets(self, batch: LaneBatch) -> LaneBatch:
        columns = {p: own.replace(legal=self._legal(p)) for p, own in batch.columns.items()}
        return batch.replace(columns=columns)

    def _changed_by(self, lanes: np.ndarray) -> np.ndarray | None:
        """The lanes to observe again after `lanes` have been reset or set, or None for all."""
        return None

    def _unwritten(self, player: Player) -> Columns:
        """The answers to the queries that the env's class leaves out."""
        return self.blank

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

    def _read(self, old: Any, lanes: Any, outcomes: dict[Player, Outcome]) -> LaneBatch:
        """A batch with these outcomes, and new observations in `lanes`, or with None in all."""
        env, columns, has_tensors = self.env, {}, False
        for player, outcome in outcomes.items():
            given, args = self._unwritten(player), () if player is None else (player,)
            new = Columns(given.state, *outcome, given.playing, given.legal, given.info)
            if self._has_own_state:
                new.state = answers.states(self, self.spaces.states[player], env.state(*args))
            if self._has_own_rules and is_masked(env):
                new.legal = self._legal(player)
            if "info" in self._written:
                new.info = answers.infos(self, env.info(*args))
            if lanes is not None:
                new.observe_only(lanes, old.columns[player], given)
            if player is not None:
                playing, terminated, truncated = aligned(new.playing, new.terminated, new.truncated)
                new.playing = playing & ~(terminated | truncated)
            columns[player], has_tensors = new, has_tensors or new.has_tensors()
        whole = self._global_states() if self.spaces.has_global_state else None
        return LaneBatch(columns, whole, has_tensors)

    def _legal(self, player: Player) -> Any:
        env, space = self.env, self.spaces.actions[player]
        if MASK in self._written:
            return answers.legal_by_masks(self, space, ask(env.legal_action_space_mask, player))
        if LEGAL_SET in self._written:
            return answers.legal_sets(self, space, ask(env.legal_action_space, player))
        return self._unwritten(player).legal

    def _global_states(self) -> Any:
        return trees.tree_map(answers.array_copy, self.env.global_state())

    @simulating
    def get_attr(self, lanes: list[int], name: str) -> list[Any]:
        return attributes.split(getattr(require_owner(self.env, name), name), self.n, lanes)

    @simulating
    def set_attr(self, batch: LaneBatch | None, lanes: list[int], name: str, value: object) -> Any:
        attributes.assign(require_owner(self.env, name), name, value, self.n, lanes)
        return batch and self._observed_again(batch, lanes)

    @simulating
    def _observed_again(self, batch: LaneBatch, lanes: list[int]) -> LaneBatch:
        outcomes = {p: own.outcome_without(~self.everywhere) for p, own in batch.columns.items()}
        return self._read(batch, self._changed_by(marked(self.env, lanes)), outcomes)

    @simulating
    def call(self, lanes: list[int], name: str, /, *args: object, **kwargs: object) -> list[Any]:
        """A method learns which lanes are meant by its parameter `lane` or `lanes`."""
        if name in ("reset", "act", "seed", "copy", "close"):
            raise UsageError(f"Call {name}() on the whole of {self!r}, not on its lanes.")
        method, parameters = getattr(owner := require_owner(self.env, name), name), []
        with contextlib.suppress(ValueError):  # Some functions written in C have no signature.
            parameters = list(inspect.signature(method).parameters)
        if "lane" in parameters:
            return [to_numpy(method(*args, **kwargs, lane=lane)) for lane in lanes]
        if "lanes" in parameters:
            marks = self.native(marked(self.env, lanes))
            return attributes.split(method(*args, **kwargs, lanes=marks), self.n, lanes)
        result = to_numpy(method(*args, **kwargs))
        if name == "render" and np.ndim(result) < 4:
            return [result if lane == 0 else None for lane in lanes]
        if result is None and len(lanes) < self.n:
            raise UsageError(
                f"{name}() of {owner!r} was called for some lanes, but acts on all. Give it a "
                "parameter `lanes`, which gets a bool array."
            )
        return attributes.split(result, self.n, lanes)

    @simulating
    def run(self, method: Method, *args: object) -> Any:
        """Call one of the env's methods as it was written."""
        return method(self.env, *args)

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


class WrapperBackend(QueryBackend):
    """Asks the queries that a wrapper overrides, and takes the other columns from its inner env.

    So each layer of a stack works a thing out once a step, and tensors that it leaves alone stay
    on their device.

    Attributes:
        being_read: The lanes whose answers are taken. The others go on showing what they did.
        answers: While the queries are asked, a dict in which the wrapper may keep its results.
    """

    inner: VectorEnv
    answers: dict[Player, Any] | None = None

    def __init__(self, wrapper: AbstractEnv, inner: VectorEnv, written: frozenset[str]) -> None:
        super().__init__(wrapper, inner.n, written)
        self.inner, self._core = inner, cast(VectorEnv, inner.unwrapped)
        self.can_pause = backend_of(self._core).can_pause
        self.passes_tensors = is_ours(type(wrapper).act)
        self._may_end_early = not written.isdisjoint({"is_terminated", "is_truncated", "is_done"})
        self.being_read = self.everywhere

    @property
    def active(self) -> np.ndarray:  # type: ignore[override]
        return self._core._lane_backend.active

    def set_active(self, lanes: np.ndarray) -> None:
        backend_of(self._core).set_active(lanes)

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

    def _read(self, old: Any, lanes: Any, outcomes: dict[Player, Outcome]) -> LaneBatch:
        self.being_read, self.answers = self.everywhere if lanes is None else lanes, {}
        try:
            batch = super()._read(old, lanes, outcomes)
        finally:
            self.being_read, self.answers = self.everywhere, None
        for player, own in batch.columns.items() if self._has_own_state else ():
            if player is not None:  # One that is out of the game shows the plain placeholder.
                was_playing = own.playing if old is None else old.columns[player].playing
                self._blank_out(
                    player, own, ~(to_numpy(own.playing) | to_numpy(was_playing)), lanes
                )
        return batch

    def _blank_out(self, player: Player, own: Columns, absent: np.ndarray, lanes: Any) -> None:
        if np.count_nonzero(absent := absent if lanes is None else absent & lanes):
            space = self.spaces.states[player]
            own.state = where(absent, spaces.stack(space, [spaces.placeholder(space)]), own.state)

    def _unwritten(self, player: Player) -> Columns:
        columns = (latest_batch(self.inner) or batch_of(self.inner)).columns[player]
        if columns.legal is not None and not self._has_own_rules:
            inner = self.inner.action_space(player)
            require_same_actions(self.env, inner, self.spaces.actions[player])
        return columns

    def _global_states(self) -> Any:
        is_own = "global_state" in self._written
        return super()._global_states() if is_own else batch_of(self.inner).global_states

    def require_lane_resets(self) -> None:
        backend_of(self._core).require_lane_resets()

    def _is_own(self, name: str) -> bool:
        # Gymnasium's envs often keep data in `state`, which is no method of the wrapper then.
        is_of_class = hasattr(type(self.env), name) and not hasattr(AbstractEnv, name)
        return is_of_class or name in vars(self.env)

    def get_attr(self, lanes: list[int], name: str) -> list[Any]:
        is_own = self._is_own(name)
        return super().get_attr(lanes, name) if is_own else self.inner.get_attr(name, lanes)

    def peek(self, lane: int, name: str) -> object:
        peek = super().peek if self._is_own(name) else backend_of(self.inner).peek
        return peek(lane, name)

    def set_attr(self, batch: LaneBatch | None, lanes: list[int], name: str, value: object) -> Any:
        if self._is_own(name):
            return super().set_attr(batch, lanes, name, value)
        before = latest_batch(self.inner)
        self.inner.set_attr(name, value, lanes)
        is_current = latest_batch(self.inner) is before
        return batch if is_current or batch is None else self._observed_again(batch, lanes)

    def call(self, lanes: list[int], name: str, /, *args: object, **kwargs: object) -> list[Any]:
        is_query = hasattr(AbstractEnv, name) and name != "render"
        is_own = is_query or self._is_own(name) or name in self._written
        call = super().call if is_own else self.inner._holder._lane_backend.call
        return call(lanes, name, *args, **kwargs)

    def copy_lane(self, lane: int) -> AbstractEnv | None:
        return cast(AbstractEnv | None, self.env._copy_lane(lane))


def require_same_actions(wrapper: AbstractEnv, inner: AnySpace, outer: AnySpace) -> None:
    """Refuse a wrapper that passes on a mask which does not describe its own actions."""
    if inner is not outer and inner != outer:
        raise UsageError(
            f"{type(wrapper).__name__} changes the action space from {inner} to {outer}, but "
            "leaves the inner env's mask. Override legal_action_space_mask() or "
            "legal_action_space() too, or use ActionTransformedEnv."
        )


def name_is_taken(env: object, name: str) -> UsageTypeError:
    """The error for a user's attribute that would hide one of the lanes'."""
    return UsageTypeError(
        f"{type(env).__name__} has its own {name}, and rlcore uses that name for its lanes. "
        "Call yours something else."
    )


def done_lanes(env: Any, player: Player = None) -> Any:
    """`is_done` on lanes. The env's own code gets what follows from the flags as they are now."""
    if not env._is_simulating:
        return VectorEnv.is_done(env._holder, player)
    if player is None and env._multiplayer:
        return functools.reduce(operator.and_, map(env.is_done, env.players()))
    backend = backend_of(env)
    terminated = answers.numbers(backend, "is_terminated", ask(env.is_terminated, player), bool)
    truncated = answers.numbers(backend, "is_truncated", ask(env.is_truncated, player), bool)
    return backend.native(terminated) | backend.native(truncated)


def written_queries(cls: type, root: type) -> frozenset[str]:
    """The queries that `cls` has in place of those of `root`, with one legal method at most."""
    names = (*QUERIES, "is_done", "global_state", "render")
    written = {name for name in names if _is_written(cls, name, root)}
    if {MASK, LEGAL_SET} <= written:  # The nearest class decides, and the other one follows.
        written.remove(LEGAL_SET if MASK in legal_methods_of(cls)[1] else MASK)
    return frozenset(written)


def _is_written(cls: type, name: str, root: type) -> bool:
    member = inspect.getattr_static(cls, name, None)
    is_method = inspect.isfunction(member) or isinstance(member, staticmethod | classmethod)
    return is_method and member is not inspect.getattr_static(root, name, None)


def route_through_batch(cls: type, root: type) -> None:
    """Have the methods that `cls` adds to `root` go through the batch whenever it has lanes."""
    for name in _ROUTES:
        member = inspect.getattr_static(cls, name, None)
        is_routed = hasattr(member, "is_routed") or hasattr(member, "derived")
        if _is_written(cls, name, root) and not is_routed:
            setattr(cls, name, routed(member, name))


def routed(member: Any, name: str = "") -> Method:
    """A method of an env's class, made to go through the batch."""
    name, written = name or member.__name__, member
    if not inspect.isfunction(member):
        written = lambda self, *args: member.__get__(self, type(self))(*args)  # noqa: E731
    method = functools.wraps(written)(_ROUTES[name](written))
    vars(method)["is_routed"] = True
    return method


def _route_query(from_batch: Method, written: Method) -> Method:
    def answer(self: Any, player: Player = None, *args: object, **kwargs: object) -> Any:
        if self._vector and not (self._is_simulating or args or kwargs):
            if (holder := self._holder)._lane_batch is not None:
                return from_batch(holder, player)
        if player is None and not args:
            return written(self, **kwargs)
        return written(self, player, *args, **kwargs)

    return answer


def _route_reset(written: Method) -> Method:
    def reset(self: Any, /, *args: Any, **kwargs: Any) -> object:
        if not self._vector:
            return written(self, *args, **kwargs)
        if not self._is_simulating:
            return VectorEnv.reset(self._holder, *args, **kwargs)
        lanes = args[0] if args else kwargs.pop("lanes", None)
        if not (is_tensor(lanes) and str(lanes.dtype) == "torch.bool"):
            lanes = marked(self._holder, lanes)
        return written(self, backend_of(self).native(lanes), *args[1:], **kwargs)

    return reset


def _route_act(written: Method) -> Method:
    def act(self: Any, /, *args: Any, **kwargs: Any) -> object:
        if self._vector and not self._is_simulating:
            VectorEnv.act(self._holder, *args, **kwargs)
            return None
        return written(self, *args, **kwargs)

    return act


def _route_state_dict(written: Method) -> Method:
    def state_dict(self: Any) -> Any:
        if not self._vector or self._is_simulating:
            return written(self)
        batch = latest_batch(self)
        shown = ({}, None) if batch is None else (batch.columns, batch.global_states)
        return {**backend_of(self).run(written), _BATCH: shown}

    return state_dict


def _route_load_state_dict(written: Method) -> Method:
    def load_state_dict(self: Any, state: Mapping[str, Any]) -> object:
        if not self._vector or _BATCH not in state:
            return written(self, state)
        columns, whole = (own := dict(state)).pop(_BATCH)
        result = backend_of(self).run(written, own)
        has_tensors = any(each.has_tensors() for each in columns.values())
        base.restore_batch(self, LaneBatch(columns, whole, has_tensors) if columns else None)
        return result

    return load_state_dict


_ROUTES: dict[str, Callable[[Method], Method]] = {
    **{q: functools.partial(_route_query, getattr(VectorEnv, q)) for q in (*QUERIES, "is_done")},
    "global_state": functools.partial(_route_query, base.global_states),
    "reset": _route_reset,
    "act": _route_act,
    "state_dict": _route_state_dict,
    "load_state_dict": _route_load_state_dict,
}
