"""The legal choices in an env, and other helpers for the policies' `prob` methods."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from rlcore._base.checks import UsageError
from rlcore.envs import masks
from rlcore.envs.base import AbstractEnv, has_lanes, movers_of
from rlcore.envs.queries import choices_of, mixed_masks_of
from rlcore.envs.spaces import AnySpace


def for_movers(prob: Callable[[AbstractEnv], Any], game: AbstractEnv) -> Any:
    """`prob` of the view of the player who is to move; a dict by player if all move at once."""
    if hasattr(game, "current_player"):
        return prob(game.view(game.current_player()))
    return {player: prob(game.view(player)) for player in movers_of(game)}


def choices_in(env: Any, is_mixed: bool) -> np.ndarray | None:
    """A copy of the mask with a row for each lane, in which each part of each row has a choice."""
    if (mask := mixed_masks_of(env) if is_mixed else choices_of(env)) is None:
        return None
    if is_mixed:
        stuck = ~masks.has_choice(env.action_space(), mask)
        if (stuck & (env.active if has_lanes(env) else True)).any():
            raise masks.empty_mask_error()
        mask = mask | stuck[:, None]
    return np.array(mask, ndmin=2)


def allowed_in(env: Any) -> np.ndarray:
    """The mask, with a row for each lane, even where all is legal."""
    space = env.action_space()
    if not (size := sum(masks.choice_sizes(space))):
        raise UsageError(f"prob gives the chances of discrete actions, and these are {space}.")
    if (mask := choices_in(env, masks.is_mixed(space))) is None:
        return np.ones((env.n if has_lanes(env) else 1, size), bool)
    return mask


def evenly(space: AnySpace, allowed: np.ndarray) -> np.ndarray:
    """The same chance for each legal choice of each part."""
    return np.hstack([part / part.sum(1, keepdims=True) for part in masks.split(space, allowed)])


def is_outdone(part: object, method: str, by: str) -> bool:
    """Whether a subclass overrides `by` but not `method`, so that `method` may be out of date."""
    if by in vars(part):
        return method not in vars(part)
    nearest = next(cls for cls in type(part).__mro__ if {method, by} & vars(cls).keys())
    return method not in vars(nearest)


def require_own_prob(policy: object) -> None:
    """Refuse a subclass that overrides `plan` but not `prob`, as it may choose other actions."""
    if is_outdone(policy, "prob", "plan"):
        raise UsageError(
            f"{type(policy).__name__} has a plan of its own, and prob would give the chances of "
            "the one that it inherits. Define prob too, if only to return super().prob(env)."
        )
