"""Wrappers that change what is observed."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable
from typing import Any, ClassVar

import numpy as np
from gymnasium import spaces as gym
from numpy.typing import ArrayLike

from rlcore._base import checks, limits, trees
from rlcore._base.checks import UsageError
from rlcore._persist.names import stored
from rlcore.envs import masks, spaces
from rlcore.envs.adapters.adapt import EnvLike
from rlcore.envs.base import Player, ask, forwarding, query
from rlcore.envs.queries import per_player, seats
from rlcore.envs.spaces import AnySpace
from rlcore.envs.vector import answers
from rlcore.envs.vector.base import Lanes, VectorEnv, backend_of
from rlcore.envs.vector.batch import with_rows
from rlcore.wrappers import _common, lanewise
from rlcore.wrappers._common import RememberingWrapper, Spaces, detached, whose
from rlcore.wrappers.central_critic import flatten
from rlcore.wrappers.lanewise import Marks, where

_ARRAY_SPACES = gym.Box, gym.Discrete, gym.MultiDiscrete, gym.MultiBinary


class StateTransformedEnv(_common.FunctionWrapper, RememberingWrapper):
    """Shows `f(state)`. `f` runs once for each state, so it may add noise.

    Args:
        env: The env to wrap.
        f: Turns one player's state into what it should see.
        state_space: The space of `f`'s results, or a dict of them by player. By default, the
            widest space of their shape, found by trying `f` on a copy of the env.
    """

    _unsaved = ("_spaces",)

    def __init__(self, env: EnvLike, f: Callable[[Any], Any], state_space: Spaces = None) -> None:
        super().__init__(env, f, "f(state)")
        self._spaces = _common.given_spaces("state_space", state_space, self.env)

    @per_player
    def state(self, player: Player) -> Any:
        state, shown = ask(self.env.state, player), self._remembered()
        # The env may have been changed since the last step.
        if player not in shown or not trees.same(state, shown[player][0]):
            shown[player] = detached(state), self._transformed(player, detached(state))
        return shown[player][1]

    def _transformed(self, player: Player, state: object) -> Any:
        if not self._vector:  # It needs no spaces, which may take a copy of the env to find.
            return self._f(state)
        inner, own = ask(self.env.state_space, player), self._space_of(player)
        lanes, blank = lanewise.being_read(self), functools.partial(spaces.placeholder, own)
        results = lanewise.apply(self._f, state, lanes, blank, inner)
        return answers.states(backend_of(self), own, results)

    @query
    def state_space(self, player: Player = None) -> AnySpace:
        return self._space_of(whose(self.env, player))

    def _space_of(self, player: Player) -> AnySpace:
        def infer(f: Callable[..., object], env: object, states: dict[Player, object]) -> Any:
            return {p: spaces.infer(self._try(f, p, state)) for p, state in states.items()}

        if not self._spaces:
            single = self.env[0] if isinstance(self.env, VectorEnv) else self.env
            self._spaces = _common.try_out(single, self._f, infer)
        return self._spaces[player]

    def _try(self, f: Callable[..., object], player: Player, state: object) -> object:
        """What `f` makes of one state."""
        if not self._vector:
            return f(detached(state))
        space = ask(self.env.state_space, player)
        states, first = spaces.stack(space, [state] * self.n), np.arange(self.n) == 0
        results = lanewise.apply(f, states, first, lambda: None, space)
        return trees.take(results, 0) if lanewise.is_batched(f) else results[0]


class StateCachedEnv(RememberingWrapper):
    """Reads the env's state once a step and keeps a copy, for a `state()` that is slow or noisy."""

    def set_attr(self, name: str, value: object, lanes: Lanes = None) -> None:
        super().set_attr(name, value, lanes)
        self._shown = {}

    @per_player
    def state(self, player: Player) -> Any:
        if player not in (shown := self._remembered()):
            shown[player] = detached(ask(self.env.state, player))
        return shown[player]


class _Reshaping(_common.EpisodicWrapper):
    """Shows states in a space that follows from the env's."""

    _unsaved: ClassVar[tuple[str, ...]] = ("_inner", "_spaces")

    def __init__(self, env: EnvLike, reshape: Callable[[AnySpace], AnySpace]) -> None:
        super().__init__(env)
        self._inner = {player: ask(self.env.state_space, player) for player in seats(self.env)}
        self._spaces = {player: reshape(space) for player, space in self._inner.items()}

    @query
    def state_space(self, player: Player = None) -> AnySpace:
        return self._spaces[whose(self.env, player)]

    def _unsuitable(self, space: AnySpace) -> UsageError:
        return UsageError(
            f"{type(self).__name__} needs states of a fixed size, not {space}. Turn them into "
            "arrays with StateTransformedEnv first."
        )


class FlattenStateEnv(_Reshaping):
    """Shows each state as one vector, as `gymnasium.spaces.flatten` does: Discrete is one-hot."""

    def __init__(self, env: EnvLike) -> None:
        super().__init__(env, self._flattened)

    def _flattened(self, space: AnySpace) -> AnySpace:
        with contextlib.suppress(NotImplementedError):
            if space.is_np_flattenable:
                return gym.flatten_space(space)
        raise self._unsuitable(space)

    @per_player
    def state(self, player: Player) -> Any:
        space = self._inner[player]
        state = ask(self.env.state, player)
        if not self._vector:  # A batch has the space's types already.
            state = spaces.conform(space, state)
        elif all(isinstance(leaf, _ARRAY_SPACES) for leaf, _ in masks.leaves_of(space)):
            return flatten(space, state, self._spaces[player].dtype)
        flatten_one, lanes = functools.partial(gym.flatten, space), lanewise.everywhere(self.env)
        return np.asarray(lanewise.each_lane(flatten_one, state, lanes, lambda: None, space))


@stored(past="_past", is_new="_is_new")
class StackFramesEnv(_Reshaping, _common.SharingWrapper):
    """Shows the last `n` states on a new first axis, oldest first.

    An episode's first state fills the stack. A player's past states are those at its own moves.
    Discrete states become MultiDiscrete; the parts of a Dict or Tuple are stacked one by one.
    """

    _unsaved = ("_n", "_filled_with")
    _filled_with: object = None
    """The state from which the past of the new lanes was last filled."""

    def __init__(self, env: EnvLike, n: int) -> None:
        self._n = checks.count("n, the number of frames,", n)
        self._past: dict[Player, list[Any]] = {}
        self._is_new: dict[Player, Marks] = {}  # Where `_past` is that of an earlier episode.
        super().__init__(env, self._stacked)

    def _stacked(self, space: AnySpace) -> AnySpace:
        def repeated(value: ArrayLike) -> Any:
            return np.repeat(np.asarray(value)[None], self._n, axis=0)

        what = f"The number of values in {self._n:,} stacked frames"
        limits.within(what, self._n * math.prod(space.shape or ()), limits.SPACE_SIZE)
        if isinstance(space, gym.Dict):
            return gym.Dict([(key, self._stacked(part)) for key, part in space.spaces.items()])
        if isinstance(space, gym.Tuple):
            return gym.Tuple(map(self._stacked, space.spaces))
        if isinstance(space, gym.Box):
            return gym.Box(repeated(space.low), repeated(space.high), dtype=space.low.dtype.type)
        if isinstance(space, gym.Discrete | gym.MultiDiscrete):
            sizes = repeated(space.n if isinstance(space, gym.Discrete) else space.nvec)
            return gym.MultiDiscrete(sizes, sizes.dtype.type, start=repeated(space.start))
        if isinstance(space, gym.MultiBinary):
            return gym.MultiBinary((self._n, *space.shape))
        raise self._unsuitable(space)

    def _forget_episode(self, lanes: Marks) -> None:
        if lanewise.all_of(lanes):
            self._past, self._is_new = {}, {}
        else:
            self._is_new = {p: lanes | self._is_new.get(p, False) for p in self._past}
        self._shared = self._filled_with = None

    @forwarding
    def act(self, action: object, *args: object, **kwargs: object) -> None:
        def step() -> dict[Player, list[Any]]:
            seen = {}
            for player in movers:  # A single env may reuse its array, unlike a batch.
                state = self._inner_state(player)
                seen[player] = self._frames(player, state if self._vector else detached(state))
            self.env.act(action, *args, **kwargs)
            return seen

        movers = lanewise.moving(self.env)
        seen = self._sharing(StackFramesEnv, step)
        if self._shared is not None:  # It holds the states from before this step.
            self._shared = None
        for player, frames in seen.items():
            lanes, past = movers[player], frames[1:]
            if lanewise.all_of(lanes):
                self._is_new.pop(player, None)
            else:
                past = [where(lanes, *pair) for pair in zip(past, frames, strict=False)]
                was_new = self._is_new.get(player, player not in self._past)
                self._is_new[player] = where(lanes, False, was_new)
            self._past[player] = past

    @per_player
    def state(self, player: Player) -> Any:
        frames = self._frames(player, self._inner_state(player))
        if not self._vector:
            return spaces.stack(self._inner[player], frames)
        return trees.tree_map(lambda *own: np.concatenate([x[:, None] for x in own], 1), *frames)

    def _inner_state(self, player: Player) -> Any:
        if self._shared is None:
            return ask(self.env.state, player)
        if player not in self._shared:
            self._shared[player] = ask(self.env.state, player)
        return self._shared[player]

    def _frames(self, player: Player, state: object) -> list[Any]:
        """The player's `n` frames, of which `state` is the last."""
        past = self._past.get(player, [])
        if player in self._is_new and state is not self._filled_with:
            first = trees.take(state, lanes := self._is_new[player].nonzero()[0])
            past = self._past[player] = [with_rows(frame, lanes, first) for frame in past]
            self._filled_with = state
        frames = [*past, state][-self._n :]
        return frames[:1] * (self._n - len(frames)) + frames

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.env!r}, {self._n})"
