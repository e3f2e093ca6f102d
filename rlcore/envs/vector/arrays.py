"""`ArrayEnv`: a simulator that holds all its lanes in arrays."""

from __future__ import annotations

import inspect
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from rlcore._base import checks, limits
from rlcore._base.checks import UsageTypeError
from rlcore._persist.names import is_ours
from rlcore.envs.base import AbstractEnv, Player, delegated, forwarding, missing_method, query
from rlcore.envs.vector import answers, attributes, querying
from rlcore.envs.vector.base import Lanes, VectorEnv
from rlcore.envs.vector.batch import LaneBatch
from rlcore.envs.vector.devices import to_numpy
from rlcore.envs.vector.querying import QueryBackend, name_is_taken


class ArrayEnv(VectorEnv):
    """A simulator that steps all its lanes at once, in NumPy arrays. For torch, see `TensorEnv`.

    Set `self.n`, or call `super().__init__(n)`. Define the seven methods of any env, with a leading
    axis of lanes on values and none on spaces. `reset(lanes)` gets a bool array, and must leave
    the other lanes alone; `act` never resets. `info()` may be a dict of arrays. Draw randomness
    from `self.rng`.

    The queries are asked once after each `reset` and `act`. Callers get NumPy copies of those
    answers, so arrays may be changed in place.

    For `get_attr` and `set_attr`, an array or list with `n` rows has one entry for each lane. All
    lanes share any other attribute, so keep a shared pair in a tuple. `call` calls a method once,
    and splits a result of `n` rows among the lanes. If the method has a parameter `lanes`, it gets
    a bool array.
    """

    _unsaved: ClassVar[tuple[str, ...]] = ("_array_backend", "_is_simulating")
    _is_simulating = False
    _multiplayer = _masked = False
    _steps_taken = delegated("n")
    players = AbstractEnv.players
    state_space, action_space = AbstractEnv.state_space, AbstractEnv.action_space
    is_done = query(querying.done_lanes)
    __setattr__ = object.__setattr__  # type: ignore[assignment]

    def __init_subclass__(cls, **kwargs: object) -> None:
        if callable(getattr(cls, "current_player", None)):
            raise UsageTypeError(
                f"The players of {cls.__name__} take turns, and those of an ArrayEnv act at once. "
                "Write one game as an AbstractEnv, and get its lanes from make_vec."
            )
        querying.route_through_batch(cls, ArrayEnv)
        super().__init_subclass__(**kwargs)

    def __init__(self, n: int | None = None) -> None:
        if n is not None:
            self.n = lane_count(n)

    @forwarding
    def reset(self, lanes: Lanes = None) -> None:
        """Start a new episode in the lanes that are true in `lanes`.

        Callers may also give an index, indices, or nothing for all.
        """
        raise missing_method(self, "reset(self, lanes)")

    def act(self, action: Any) -> None:
        """Take one step in every lane."""
        raise missing_method(self, "act(self, action)")

    @query
    def is_truncated(self, player: Player = None) -> Any:
        if self._is_simulating or self._lane_batch is None:
            return answers.copied(self._lane_backend.blank.truncated)
        return VectorEnv.is_truncated(self, player)

    @query
    def info(self, player: Player = None) -> Any:
        return {} if self._is_simulating else VectorEnv.info(self, player)

    @forwarding
    def render(self) -> Any:
        """The first lane's picture, or None. Take a parameter `lane=0` to draw the others too."""
        return None

    @property
    def active(self) -> np.ndarray:
        """True in every lane, unless a wrapper has paused those whose episodes have ended."""
        return self._lane_backend.active

    @active.setter
    def active(self, value: object) -> None:
        raise name_is_taken(self, "active")

    def __repr__(self) -> str:
        return f"{type(self).__name__}({vars(self).get('n', '')})"

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any:
            if name == "n":
                raise UsageTypeError(
                    f"{type(self).__name__} does not say how many lanes it has. Set self.n in its "
                    "__init__, or call super().__init__(n)."
                )
            return object.__getattribute__(self, name)  # Raises the usual error.

    @property
    def _lane_backend(self) -> ArrayBackend:  # type: ignore[override]
        # It is made late, as a subclass need not call `__init__`, and anew for a user's own copy.
        backend: ArrayBackend | None = self.__dict__.get("_array_backend")
        if backend is None or backend.env is not self:
            backend = self._array_backend = self._new_backend()
        return backend

    def _new_backend(self) -> ArrayBackend:
        return ArrayBackend(self)


class ArrayBackend(QueryBackend):
    """Steps an `ArrayEnv`.

    All its lanes take every step. A lane can be paused only at the end of its episode. It then
    plays on unseen, and gets its attributes back when it is active again.
    """

    def __init__(self, env: ArrayEnv) -> None:
        written = querying.written_queries(type(env), ArrayEnv) | {"info"}
        super().__init__(env, lane_count(env.n), written)
        self.active = self.everywhere
        self._paused: list[tuple[np.ndarray, attributes.SavedRows]] = []
        self._just_paused = ~self.everywhere

    def set_active(self, lanes: np.ndarray) -> None:
        if len(stopping := (self.active > lanes).nonzero()[0]):
            self._paused.append((stopping, attributes.save_rows(self.env, self.n, stopping)))
            self._just_paused[stopping] = True
        while self._paused and lanes[self._paused[-1][0]].all():
            attributes.restore_rows(self.env, *self._paused.pop())
        self.active = lanes

    def step(self, batch: LaneBatch, actions: Any) -> LaneBatch:
        if self._paused:
            self._restart_paused()
        return super().step(batch, actions)

    @querying.simulating
    def _restart_paused(self) -> None:
        """`act` must never meet a lane whose episode is over."""
        over = (self._just_paused | to_numpy(self.env.is_done())) & ~self.active
        self._just_paused[:] = False
        if np.count_nonzero(over):
            self.env.reset(over)

    def _check_definition(self) -> None:
        super()._check_definition()
        for name in ("state", "reward", "is_terminated"):
            if name not in self._written:
                raise missing_method(self.env, f"{name}(self)")
        classes = (cls for cls in type(self.env).__mro__ if not is_ours(cls))
        own = [*vars(self.env), *(name for cls in classes for name in vars(cls))]
        if taken := _RESERVED.intersection(own):
            raise name_is_taken(self.env, min(taken))


_RESERVED = {
    name
    for cls in (VectorEnv, ArrayEnv)
    for name, member in vars(cls).items()
    if name[0] == "_" and name[1] != "_" and inspect.isfunction(member)
} | {"_holder", "_lane_backend", "_wrapper", "_takes_turns"}


def lane_count(n: int) -> int:
    """`n`, having checked that it can be a number of lanes."""
    count = checks.count("n, the number of lanes,", n)
    return limits.within("The number of lanes", count, limits.LANES)
