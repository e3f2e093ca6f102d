"""Operations that mean the same on a single env and on lanes, so that a wrapper is written once.

A single env counts as one lane without the leading axis. So where lanes are marked by a bool
array, it is marked by a bool.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from rlcore._base import trees
from rlcore._base.checks import name_of
from rlcore.envs import masks, spaces
from rlcore.envs.base import AbstractEnv, Player, has_lanes, has_players, movers_of
from rlcore.envs.ledger import as_reward
from rlcore.envs.queries import by_player, is_legal
from rlcore.envs.spaces import AnySpace
from rlcore.envs.vector import answers, batch
from rlcore.envs.vector.base import backend_of, columns_of, lane_actions

Marks = Any
"""Some lanes: a bool array or, for a single env, a bool."""


def where(lanes: Marks, new: Any, old: Any) -> Any:
    """`new` in the marked lanes, and `old` in the others."""
    if type(lanes) is np.ndarray and lanes.ndim:
        return batch.where(lanes, new, old)
    return new if lanes else old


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
    return backend_of(wrapper).reading().lanes if has_lanes(wrapper) else True  # type: ignore[attr-defined]


def leave_active(env: AbstractEnv, lanes: Marks) -> None:
    """Have only the marked lanes take the steps that follow."""
    if has_lanes(env):
        backend_of(env).set_active(lanes)


def allowing(env: Any, action: object, lanes: Marks) -> Marks:
    """Those of the marked lanes in which `act` may take `action`."""
    if has_lanes(env):
        rows = zip(env, lane_actions(env, action), lanes.tolist(), strict=True)
        return np.array([allowing(*row) for row in rows])
    if not lanes:
        return False
    each = by_player(env, action) if has_players(env) else {None: action}
    return all(is_legal(env, own, player) for player, own in each.items())


def is_batched(f: object) -> bool:
    """Whether a user's function takes all lanes at once."""
    return bool(getattr(f, "batched", False)) or (isinstance(f, np.ufunc) and f.signature is None)


def apply(
    f: Callable[[Any], Any],
    env: AbstractEnv,
    argument: Any,
    lanes: Marks,
    blank: Callable[[], object],
    space: AnySpace | None = None,
) -> Any:
    """A user's function of `argument`: `each_lane`, unless it takes all lanes at once."""
    if not has_lanes(env) or is_batched(f):
        return f(argument)
    try:
        return each_lane(f, env, argument, lanes, blank, space)
    except Exception as error:
        error.add_note(
            f"{name_of(f)} got one lane's value. To get all lanes at once, set its `batched` "
            "to True."
        )
        raise


def each_lane(
    f: Callable[[Any], Any],
    env: AbstractEnv,
    argument: Any,
    lanes: Marks,
    blank: Callable[[], object],
    space: AnySpace | None = None,
) -> Any:
    """`f` of a single env's value, or a list with `f` of each marked lane's row.

    Args:
        blank: Makes the result for the lanes that are not marked.
        space: What `argument` is a batch of, unless it is numbers or an env.
    """
    if not has_lanes(env):
        return f(argument)
    if space is not None:
        argument = spaces.unstack(space, argument)
    elif type(argument) is np.ndarray:
        argument = argument.tolist()
    results = [None if all_of(lanes) else blank()] * len(lanes)
    for lane in lanes.nonzero()[0].tolist():
        results[lane] = f(argument[lane])
    return results


def as_rewards(env: Any, f: object, rewards: object) -> Any:
    """What `apply` gave for the function `f`, as `reward()` gives it."""
    if not has_lanes(env):
        return as_reward(rewards, env)
    if isinstance(rewards, list):
        rewards = [as_reward(reward, env) for reward in rewards]
    return answers.numbers(backend_of(env), name_of(f), rewards, float)


def as_masks(env: Any, space: AnySpace, source: str, mask: object) -> np.ndarray:
    """What `apply` gave, as `legal_action_space_mask()` gives it."""
    if has_lanes(env):
        return answers.legal_masks(backend_of(env), space, mask, source)
    return masks.as_mask(space, mask, source)


def stacked(env: AbstractEnv, space: AnySpace, states: Sequence[Any]) -> Any:
    """Several states of `env` on a new axis, which comes after that of the lanes."""
    if not has_lanes(env):
        return spaces.stack(space, states)
    return trees.tree_map(lambda *parts: np.concatenate([p[:, None] for p in parts], 1), *states)
