"""Checking a batch of actions, on whole arrays where the space allows it."""

from __future__ import annotations

from typing import Any

import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple

from rlcore.envs import masks, spaces
from rlcore.envs.base import Player, has_players, is_masked
from rlcore.envs.queries import require_legal
from rlcore.envs.spaces import AnySpace
from rlcore.envs.vector import base
from rlcore.envs.vector.backend import is_batch_of
from rlcore.envs.vector.base import VectorEnv
from rlcore.envs.vector.devices import on_host, to_tensor


def require_legal_batch(env: VectorEnv, actions: object) -> None:
    """Raise `IllegalActionError`, naming the lane, unless each active lane may take its action."""
    if not _surely_legal(env, actions := on_host(actions)):
        rows = base.lane_actions(env, actions)
        for lane in base.active_lanes(env):
            require_legal(env[lane], rows[lane])


class DeviceCheck:
    """Checks a single agent's tensor of actions on its device, without waiting for the answer.

    The env steps before the answer is read, so it gets a legal action in place of an illegal one.
    """

    def __init__(self, env: VectorEnv) -> None:
        self._env, self._space = env, env.action_space()
        self._bounds = [] if has_players(env) else _exact_bounds(self._space)

    def covers(self, actions: object) -> bool:
        """Whether it can check these actions, which are no NumPy array."""
        if not self._bounds or not is_batch_of(self._space, actions, self._env.n):
            return False
        return type(self._space) is Discrete or not is_masked(self._env)

    def __call__(self, actions: Any) -> tuple[Any, Any]:
        """Actions that are legal, and a tensor with a true entry if they are not the given ones."""
        device, dtype = actions.device, self._space.dtype
        self._bounds = low, high = [to_tensor(end, device, dtype) for end in self._bounds]
        legal = (actions.nan_to_num() if actions.is_floating_point() else actions).clamp(low, high)
        legal = legal.to(low.dtype)
        if (mask := base.batch_of(self._env).columns[None].legal) is None:
            return legal, (legal != actions).any()[None]
        mask = to_tensor(mask, device)
        is_allowed = mask.gather(1, (legal - low).long()[:, None])[:, 0] & (legal == actions)
        return legal.where(is_allowed, mask.byte().argmax(1) + low), ~is_allowed


def _exact_bounds(space: AnySpace) -> list[Any]:
    """A subclass may leave out some of the numbers within its bounds."""
    is_plain = type(space) in (Box, Discrete, MultiDiscrete, MultiBinary)
    return spaces.bounds(space) if is_plain else []


def _surely_legal(env: VectorEnv, actions: object) -> bool:
    if not has_players(env):
        return _allows(env, None, actions)
    if base.has_turn_lanes(env):
        if type(actions) is list and {int}.issuperset(map(type, actions)):
            actions = np.array(actions)
        return base.are_players_alike(env) and _allows(env, None, actions)
    return isinstance(actions, dict) and all(
        player in actions and _allows(env, player, actions[player]) for player in env.players()
    )


def _allows(env: VectorEnv, player: Player, actions: Any) -> bool:
    space = env.action_space(player)
    if not _holds(space, actions, env.n):
        return False
    if not is_masked(env):
        return True
    if type(space) is Discrete:
        chosen = env.legal_action_space_mask(player)[np.arange(env.n), actions - space.start]
    elif type(space) is MultiDiscrete:
        places = masks.positions(space, actions)
        chosen = np.take_along_axis(env.legal_action_space_mask(player), places, axis=1)
    else:
        return False
    return bool(np.count_nonzero(chosen) == chosen.size)


def _holds(space: AnySpace, batch: object, n: int) -> bool:
    if type(batch) is not np.ndarray:
        if not (isinstance(space, Dict | Tuple) and isinstance(batch, dict | tuple)):
            return False
        is_whole = spaces.has_parts(space, batch)
        return is_whole and all(_holds(*part, n) for part in spaces.parts(space, batch))
    if space.shape is None or batch.shape != (n, *space.shape):
        return False
    kind = batch.dtype.kind
    if type(space) is Discrete and kind == "i":
        places = batch - space.start if space.start else batch
        # As unsigned numbers, the negative ones are too large.
        unsigned = places.view(np.uint64) if places.itemsize == 8 else places.astype(np.uint64)
        return int(unsigned[unsigned.argmax()]) < int(space.n)
    kinds = "ib" if type(space) is MultiBinary else "i" + np.dtype(space.dtype).kind
    if kind not in kinds or not (ends := _exact_bounds(space)):
        return False
    return bool(np.count_nonzero((batch >= ends[0]) & (batch <= ends[1])) == batch.size)
