"""Checking a batch of actions, on whole arrays where the space allows it."""

from __future__ import annotations

from typing import Any

import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple

from rlcore.envs import masks, spaces
from rlcore.envs.base import Player, has_players, is_masked
from rlcore.envs.queries import require_legal
from rlcore.envs.spaces import AnySpace
from rlcore.envs.vector.base import (
    VectorEnv,
    active_lanes,
    are_players_alike,
    columns_of,
    has_turn_lanes,
    lane_actions,
)


def require_legal_batch(env: VectorEnv, actions: object) -> None:
    """Raise `IllegalActionError`, naming the lane, unless each active lane may take its action."""
    if not _surely_legal(env, actions):
        rows = lane_actions(env, actions)
        for lane in active_lanes(env):
            require_legal(env[lane], rows[lane])


def _surely_legal(env: VectorEnv, actions: object) -> bool:
    if not has_players(env):
        return _allows(env, None, actions)
    if has_turn_lanes(env):
        if type(actions) is list and {int}.issuperset(map(type, actions)):
            actions = np.array(actions)
        return are_players_alike(env) and _allows(env, None, actions)
    return isinstance(actions, dict) and all(
        player in actions and _allows(env, player, actions[player]) for player in columns_of(env)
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
        return spaces.has_parts(space, batch) and all(
            _holds(*part, n) for part in spaces.parts(space, batch)
        )
    if space.shape is None or batch.shape != (n, *space.shape):
        return False
    kind = batch.dtype.kind
    if type(space) is Discrete and kind == "i":
        places = batch - space.start if space.start else batch
        # As unsigned numbers, the negative ones are too large.
        unsigned = places.view(np.uint64) if places.itemsize == 8 else places.astype(np.uint64)
        return int(unsigned[unsigned.argmax()]) < int(space.n)
    if type(space) is Box and kind == space.low.dtype.kind:
        inside = (batch >= space.low) & (batch <= space.high)
    elif type(space) is MultiDiscrete and kind == "i":
        inside = (batch >= space.start) & (batch - space.start < space.nvec)
    elif type(space) is MultiBinary and kind in "ib":
        inside = (batch == 0) | (batch == 1)
    else:
        return False
    return bool(np.count_nonzero(inside) == batch.size)
