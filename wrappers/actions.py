"""Wrappers that change the actions, or which of them are legal."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from itertools import compress
from typing import Any

import numpy as np
from gymnasium.spaces import MultiDiscrete

from rlcore._base.checks import UsageError, name_of
from rlcore.envs import guard, masks, queries, spaces
from rlcore.envs.adapters.adapt import EnvLike, as_env
from rlcore.envs.base import SEQUENTIAL, Player, ask, forwarding, query
from rlcore.envs.masks import IllegalActionError
from rlcore.envs.queries import for_player, is_legal, per_player
from rlcore.envs.spaces import AnySpace
from rlcore.envs.vector import answers
from rlcore.envs.vector.base import VectorEnv, backend_of
from rlcore.envs.vector.devices import on_host
from rlcore.envs.vector.legality import require_legal_batch
from rlcore.envs.wrapper import AbstractEnvWrapper
from rlcore.wrappers import _common, lanewise
from rlcore.wrappers._common import FunctionWrapper, SharingWrapper, Spaces, whose

MAX_ACTIONS = 100_000
"""The most actions that are put through `f` to find one mask."""


class ActionTransformedEnv(FunctionWrapper):
    """Passes `f(action)` to the env. An action is legal exactly when `f(action)` is.

    Args:
        env: The env to wrap.
        f: Turns one player's action into the env's. It is also called to work out masks, so it
            should keep no state.
        action_space: The space of the actions that `f` takes, or a dict of them by player. By
            default, the env's.
    """

    _unsaved = ("_spaces",)
    _masked = vars(AbstractEnvWrapper)["_masked"]  # Defining a mask would otherwise make it true.

    def __init__(self, env: EnvLike, f: Callable[[Any], Any], action_space: Spaces = None) -> None:
        env = as_env(env)
        self._spaces = _common.given_spaces("action_space", action_space, env)
        super().__init__(env, f, "f(action)")

    @forwarding
    def act(self, action: object, *args: object, **kwargs: object) -> None:
        # An `f` that draws at random can defeat the mask, so what it sends is then checked.
        (self._send_guarded if self._masked else self._send)(action, *args, **kwargs)

    def _send(self, action: Any, *args: object, **kwargs: object) -> None:
        env: Any = self.env
        action = on_host(action) if self._vector else action
        if env.dynamic_style is SEQUENTIAL:
            inner = self._inner(action, whose(env, None), lanewise.active(env))
        else:
            each = action if self._vector else queries.by_player(env, action)
            lanes = lanewise.playing(env)
            inner = {p: self._inner(own, p, lanes[p]) for p, own in each.items()}
        if self._vector and lanewise.is_batched(self._f):
            try:
                require_legal_batch(env, inner)
            except IllegalActionError as error:
                raise IllegalActionError(f"{self!r} sent an illegal action. {error}") from None
        env.act(inner, *args, **kwargs)

    _send_guarded = guard.guarded(_send)

    def _inner(self, action: object, player: Player, lanes: lanewise.Marks) -> Any:
        if self._vector and lanewise.is_batched(self._f):
            return self._f(action)
        space = ask(self.env.action_space, player)

        def checked(action: object) -> object:
            if not spaces.contains(space, inner := self._f(action)):
                raise IllegalActionError(
                    f"{self!r} turned the action {action!r}{for_player(player)} into {inner!r}, "
                    f"which is not in the env's action space, {space}. Make f return a member of "
                    "that, or pass the action_space= that f is meant for."
                )
            return inner

        blank, own = functools.partial(spaces.placeholder, space), self._spaces.get(player, space)
        return lanewise.each_lane(checked, action, lanes, blank, own)

    @query
    def action_space(self, player: Player = None) -> AnySpace | Any:
        if self._spaces:
            return self._spaces[whose(self.env, player)]
        return ask(super().action_space, player)

    @per_player
    def legal_action_space_mask(self, player: Player) -> Any:
        space, rows = self.action_space(player), (self.n,) if self._vector else ()
        if not self._masked:
            return np.ones((*rows, masks.mask_size(space)), bool)
        actions = self._every_action(space)
        if self._vector and lanewise.is_batched(self._f):
            sent = self._f(spaces.stack(space, actions))
            sent = spaces.unstack(ask(self.env.action_space, player), sent)
        else:
            sent = [self._f(action) for action in actions]
        allowed = self._allowed(sent, player).reshape(-1, len(sent))
        if isinstance(space, MultiDiscrete):
            each = [masks.mask_from_legal(space, compress(actions, row)) for row in allowed]
            allowed = np.array(each)
        return allowed.reshape(*rows, -1)

    def _allowed(self, actions: list[Any], player: Player) -> np.ndarray:
        """Whether each of these actions is legal in the inner env, or in each of its lanes."""
        env, space = self.env, ask(self.env.action_space, player)
        if (mask := queries.mask_of(env, player)) is None:
            lanes = env if isinstance(env, VectorEnv) else [env]
            return np.array([[is_legal(lane, each, player) for each in actions] for lane in lanes])
        if mask.ndim == 1:  # For one mask, this is quicker than the arrays below.
            return np.array([masks.allows(space, mask, action) for action in actions])
        allowed = np.zeros((len(mask), len(actions)), bool)
        if known := [i for i, action in enumerate(actions) if spaces.contains(space, action)]:
            places = masks.positions(space, spaces.stack(space, [actions[i] for i in known]))
            allowed[:, known] = mask[:, places].all(axis=-1)
        return allowed

    def _every_action(self, space: AnySpace) -> Sequence[Any]:
        sizes = masks.part_sizes(space)
        if not sizes or np.prod(sizes, dtype=float) > MAX_ACTIONS:
            raise UsageError(
                f"{self.env!r} restricts its actions, and {space} can't be listed, or has too many "
                "to try each with f. Pass a Discrete action_space=, or write a wrapper with its "
                "own legal_action_space() or legal_action_space_mask()."
            )
        every: Sequence[Any] = masks.legal_from_mask(space, np.ones(sum(sizes), bool))
        return every

    def _forwarded_members(self) -> frozenset[str]:
        is_as_built = type(self).action_space is ActionTransformedEnv.action_space
        keeps_space = is_as_built and not (self._spaces or "action_space" in vars(self))
        return super()._forwarded_members() | ({"action_space"} if keeps_space else set())


class LegalActionsEnv(FunctionWrapper, SharingWrapper):
    """Allows only the actions that are legal in the env and true in the mask `f(env)`.

    With several players, `f` is called with one player's view.
    """

    def __init__(self, env: EnvLike, f: Callable[[Any], Any]) -> None:
        super().__init__(env, f, "f(env) that returns a mask")
        for player in queries.seats(self.env):
            masks.mask_size(ask(self.env.action_space, player))

    @per_player
    def legal_action_space_mask(self, player: Player) -> Any:
        def narrowed() -> np.ndarray:
            own, inner = self._own_mask(player), queries.any_mask_of(self.env, player)
            return own if inner is None else own & inner

        if self._shared is None:  # `f` may read the inner mask too, which then costs nothing more.
            return self._sharing(LegalActionsEnv, narrowed)
        if player not in self._shared:
            self._shared[player] = narrowed()
        return self._shared[player].copy()

    def _own_mask(self, player: Player) -> np.ndarray:
        space, env = ask(self.action_space, player), _common.seat_env(self.env, player)
        source = f"The mask from {type(self).__name__}'s {name_of(self._f)}"
        if not self._vector:
            return masks.as_mask(space, self._f(env), source)
        blank = functools.partial(np.ones, masks.mask_size(space), bool)
        rows = lanewise.apply(self._f, env, lanewise.being_read(self), blank)
        return answers.legal_masks(backend_of(self), space, rows, source)
