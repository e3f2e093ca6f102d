"""Operations that mean the same on a single env and on lanes, so that a wrapper is written once.

A single env counts as one lane without the leading axis. So where lanes are marked by a bool
array, it is marked by a bool.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from rlcore._base.checks import name_of
from rlcore.envs import spaces
from rlcore.envs.base import AbstractEnv, Player, has_lanes, has_players, movers_of
from rlcore.envs.queries import by_player, is_legal
from rlcore.envs.vector import batch
from rlcore.envs.vector.base import backend_of, columns_of, lane_actions

Marks = Any
"""Some lanes: a bool array or, for a single env, a bool."""
Function = Callable[..., Any]


def where(lanes: Marks, new: Any, old: Any) -> Any:
    """`new` in the marked lanes, and `old` in the others."""
    if type(lanes) is np.ndarray and lanes.ndim:
        return batch.where(lanes, new, old)
    return new if lanes else old


def without(lanes: Marks, others: Marks) -> Marks:
    """The marked lanes, less those that are marked in `others`."""
    return lanes & ~others if type(lanes) is np.ndarray else bool(lanes) and not others


def any_of(lanes: Marks) -> bool:
    """Whether any lane is marked."""
    return bool(np.count_nonzero(lanes) if type(lanes) is np.ndarray else lanes)


def all_of(lanes: Marks) -> bool:
    """Whether every lane is marked."""
    return bool(np.count_nonzero(lanes) == lanes.size if type(lanes) is np.ndarray else lanes)


def everywhere(env: Any) -> Marks:
    """All lanes."""
    return np.ones(env.n, bool) if has_lanes(env) else True


def active(env: AbstractEnv) -> Marks:
    """The lanes that take part in this step."""
    return backend_of(env).active if has_lanes(env) else True


def playing(env: Any) -> dict[Player, Marks]:
    """For each player, the active lanes in which it is in the game. A single agent is None."""
    if not has_players(env):
        return {None: active(env)}
    if has_lanes(env):
        return {player: own.playing & active(env) for player, own in columns_of(env).items()}
    present = env.active_players()
    return {player: player in present for player in env.players()}


def moving(env: AbstractEnv) -> dict[Player, Marks]:
    """For each player that the next `act` takes an action of, the lanes in which it does."""
    if has_players(env) and not has_lanes(env):
        return dict.fromkeys(movers_of(env), True)
    return playing(env)


def being_read(wrapper: AbstractEnv) -> Marks:
    """The lanes for which a wrapper's query is being asked. The other rows go unread."""
    return backend_of(wrapper).being_read if has_lanes(wrapper) else True


def leave_active(env: AbstractEnv, lanes: Marks) -> None:
    """Have only the marked lanes take the steps that follow."""
    if has_lanes(env):
        backend_of(env).set_active(lanes)


def allowing(env: Any, action: object, lanes: Marks) -> Marks:
    """Those of the marked lanes in which `act` may take `action`."""
    if has_lanes(env):
        rows = zip(env, lane_actions(env, action), lanes.tolist(), strict=True)
        return np.array([allowing(*row) for row in rows])
    return lanes and all(is_legal(env, own, p) for p, own in by_player(env, action).items())


def is_batched(f: object) -> bool:
    """Whether a user's function takes all lanes at once."""
    return bool(getattr(f, "batched", False)) or (isinstance(f, np.ufunc) and f.signature is None)


def apply(f: Function, value: Any, lanes: Marks, blank: Function, space: Any = None) -> Any:
    """A user's function of `value`: `each_lane`, unless it takes all lanes at once."""
    if type(lanes) is not np.ndarray or is_batched(f):
        return f(value)
    try:
        return each_lane(f, value, lanes, blank, space)
    except Exception as error:
        fix = "To get all lanes at once, set its `batched` to True."
        error.add_note(f"{name_of(f)} got one lane's value. {fix}")
        raise


def each_lane(f: Function, value: Any, lanes: Marks, blank: Function, space: Any = None) -> Any:
    """`f` of a single env's value, or a list with `f` of each marked lane's row.

    Args:
        blank: Makes the result for the lanes that are not marked.
        space: What `value` is a batch of, unless it is numbers or an env.
    """
    if type(lanes) is not np.ndarray:
        return f(value)
    if space is not None:
        value = spaces.unstack(space, value)
    elif type(value) is np.ndarray:
        value = value.tolist()
    results = [None if all_of(lanes) else blank()] * len(lanes)
    for lane in lanes.nonzero()[0].tolist():
        results[lane] = f(value[lane])
    return results
