"""The actions of all lanes, in the form that a backend takes, however they were given."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import numpy as np
from gymnasium.spaces import Dict, Tuple

from rlcore._persist.values import is_tensor
from rlcore.envs import spaces
from rlcore.envs.base import Player
from rlcore.envs.masks import IllegalActionError
from rlcore.envs.spaces import AnySpace
from rlcore.envs.vector.backend import Backend
from rlcore.envs.vector.batch import LaneBatch
from rlcore.envs.vector.devices import on_host, to_tensor


def action_rows(env: Backend, batch: LaneBatch, actions: Any) -> list[Any]:
    """A list with what each lane's `act` takes."""
    each = env.spaces.actions
    if None in each or env.takes_turns:
        if None not in each and not isinstance(actions, list) and not env.spaces.are_alike:
            raise IllegalActionError(
                f"The players of {env!r} have different spaces, so it needs a list with the "
                f"action of each lane's player to move, got {actions!r}."
            )
        return unstacked(env, next(iter(each.values())), actions)
    rows: list[Any] = [{} for _ in range(env.n)]
    for player in _movers(env, batch, actions):
        own = unstacked(env, each[player], actions[player])
        for lane in batch.on_host[player].playing.nonzero()[0].tolist():
            rows[lane][player] = own[lane]
    return rows


def action_arrays(env: Backend, batch: LaneBatch, actions: Any) -> Any:
    """Arrays or tensors with a row for each lane. With several players, a dict of them."""
    each = env.spaces.actions
    if None in each:
        return _placed(env, each[None], _stacked(env, each[None], actions))
    _movers(env, batch, actions)
    given = ((p, space) for p, space in each.items() if p in actions)
    return {p: _placed(env, space, _stacked(env, space, actions[p])) for p, space in given}


def unstacked(env: Any, space: AnySpace, actions: object) -> list[Any]:
    """Each lane's member of `space`, from a batch."""
    rows = []
    with suppress(TypeError, KeyError, IndexError):
        rows = spaces.unstack(space, on_host(actions))
    if len(rows) != env.n:
        raise IllegalActionError(
            f"{env!r} needs an action for each of its {env.n} lanes, got {actions!r}. A "
            "policy with batched = True returns them all at once."
        )
    return rows


def _stacked(env: Backend, space: AnySpace, actions: object) -> Any:
    if type(actions) is np.ndarray and space.dtype is not None and space.shape is not None:
        if actions.shape == (env.n, *space.shape) and actions.dtype.kind == space.dtype.kind:
            return actions
    elif is_tensor_of(space, actions, env.n):
        stays = env.passes_tensors or env.device is not None
        return actions if stays else _stacked(env, space, on_host(actions))
    elif isinstance(space, Dict | Tuple) and isinstance(actions, dict | tuple):
        if spaces.has_parts(space, actions):
            parts = [_stacked(env, *part) for part in spaces.parts(space, actions)]
            return spaces.joined(space, parts)
    return spaces.stack(space, unstacked(env, space, actions))


def is_tensor_of(space: AnySpace, actions: object, n: int) -> bool:
    """Whether `actions` is a tensor with the shape and the kind of number that `n` lanes take."""
    if not is_tensor(actions) or space.dtype is None or space.shape is None:
        return False
    is_float = space.dtype.kind == "f"
    return actions.shape == (n, *space.shape) and actions.is_floating_point() == is_float


def _placed(env: Backend, space: AnySpace, actions: Any) -> Any:
    """A batch of actions on the backend's device, if it has one."""
    if env.device is None:
        return actions
    if isinstance(space, Dict | Tuple):
        return spaces.joined(space, [_placed(env, *part) for part in spaces.parts(space, actions)])
    return to_tensor(actions.detach() if is_tensor(actions) else actions, env.device, space.dtype)


def _movers(env: Backend, batch: LaneBatch, actions: object) -> list[Player]:
    """The players that are to act in some lane, having checked that `actions` has theirs."""
    movers = [p for p, own in batch.on_host.items() if (own.playing & env.active).any()]
    if not isinstance(actions, Mapping) or not all(player in actions for player in movers):
        raise IllegalActionError(
            f"{env!r} needs a dict with a batch of actions for each of the players "
            f"{movers}, got {actions!r}."
        )
    return movers
