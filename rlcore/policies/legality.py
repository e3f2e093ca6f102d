"""How an agent finds the legal actions, as masks or as the bounds of a Box.

In a run it asks the env. Outside one, it takes the mask that it is given, or else the one in the
observation. With neither, an agent that was trained with masks refuses to answer, since it has
learned nothing about the illegal actions.

With `select_from`, an action that has no item is never legal.
"""

from __future__ import annotations

import contextlib
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from gymnasium.spaces import Box

from rlcore._base import trees
from rlcore._base.checks import UsageError
from rlcore.data.signature import Spaces, count_of
from rlcore.envs import masks
from rlcore.envs.base import AbstractEnv, has_lanes, is_masked
from rlcore.envs.queries import choices_of, mixed_masks_of
from rlcore.envs.spaces import AnySpace
from rlcore.policies.explorers import Mask

KEY = "action_mask"


class Bounds(NamedTuple):
    """The lowest and highest legal action, with a row for each lane."""

    low: np.ndarray
    high: np.ndarray
    is_narrower: np.ndarray
    """For each row, whether its bounds are narrower than the action space's."""

    def clip(self, actions: np.ndarray) -> np.ndarray:
        """The nearest legal actions."""
        return np.asarray(np.clip(actions, self.low, self.high), actions.dtype)

    def spread(self, actions: np.ndarray, uniform: np.ndarray) -> np.ndarray:
        """Where the bounds are narrower, map the draws from [-1, 1] onto them. Keep the rest."""
        low, high = self.low.astype(float), self.high.astype(float)
        is_finite = self.is_narrower & (low > -1e30) & (high < 1e30)
        low, high = np.where(is_finite, low, 0), np.where(is_finite, high, 0)
        drawn = low + (uniform.reshape(actions.shape) + 1) / 2 * (high - low)
        return np.where(is_finite, drawn, actions).astype(actions.dtype)


def bounds_of(space: AnySpace, legal: list[object]) -> Bounds | None:
    """The bounds of each of these legal sets, or None if none is a Box narrower than `space`."""
    if not isinstance(space, Box):
        return None
    boxes = [box if isinstance(box, Box) else space for box in legal]
    for box in boxes:
        masks.check_subset(space, box)
    low, high = np.array([box.low for box in boxes]), np.array([box.high for box in boxes])
    is_narrower = ((low > space.low) | (high < space.high)).reshape(len(boxes), -1).any(axis=1)
    if not is_narrower.any():
        return None
    lowest, highest = low.astype(space.dtype), high.astype(space.dtype)
    if space.low.dtype.kind == "f":  # A wider float's bound may have been rounded outwards.
        infinity = np.full_like(lowest, np.inf)
        lowest = np.where(lowest < low, np.nextafter(lowest, infinity), lowest)
        highest = np.where(highest > high, np.nextafter(highest, -infinity), highest)
    return Bounds(lowest, highest, is_narrower.reshape(-1, *[1] * len(space.shape)))


def legal_bounds(env: AbstractEnv) -> Bounds | None:
    """The bounds of what an env with continuous actions allows now, if they are narrower."""
    if not is_masked(env):
        return None
    legal = env.legal_action_space()
    return bounds_of(env.action_space(), legal if has_lanes(env) else [legal])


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


def mask_entry(spaces: Spaces, observation: Any) -> Any:
    """The part of an observation, or of a tree shaped like one, that holds a mask; or None."""
    own = observation["own"] if spaces.players else observation
    return own.get(KEY) if isinstance(own, Mapping) and masks.choice_sizes(spaces.action) else None


def shown_masks(spaces: Spaces, observations: Any) -> Mask:
    """The masks in a batch of observations, or None if they hold none that fits the actions."""
    if (entry := mask_entry(spaces, observations)) is None:
        return None
    flat = np.hstack([leaf.reshape(len(leaf), -1) for leaf in trees.leaves(entry)])
    if flat.shape[1] == masks.mask_size(spaces.action):
        return np.asarray(flat != 0)
    with contextlib.suppress(UsageError):  # It may be padded, or cover only some parts.
        rows = (trees.take(entry, row) for row in range(len(flat)))
        return np.array([masks.as_mask(spaces.action, row) for row in rows])
    return None


def are_hidden(spaces: Spaces, observations: Any, legal: np.ndarray) -> bool:
    """Whether these masks can't be told from their observations, and so must always be given."""
    shown = spaces.restrict(observations, shown_masks(spaces, observations))
    legal = spaces.restrict(observations, legal)
    return not (legal.all() if shown is None else np.array_equal(shown, legal))


def legal_actions(
    spaces: Spaces, observation: Any, observations: Any, given: Any, rows: bool, is_needed: bool
) -> np.ndarray | Bounds | None:
    """A mask for each observation, or the bounds of continuous actions; None if all is legal.

    Args:
        observation: What the caller passed. It may hold a mask that the state space leaves out.
        observations: The same as the agent reads it, with a batch axis.
        given: The caller's `mask` argument.
        rows: Whether `observation` is a batch.
        is_needed: Whether the agent was trained with masks that its observations did not show.
    """
    size = count_of(observations)
    if given is None and mask_entry(spaces, observations) is None:
        given = mask_entry(spaces, observation)
    if given is None:
        if is_needed:
            raise _missing(spaces)
        if (legal := spaces.restrict(observations, shown_masks(spaces, observations))) is None:
            return None
        if rows:  # A batch from a vectorised env holds the last observations of episodes too.
            legal |= ~masks.has_choice(spaces.action, legal)[:, None]
    elif spaces.sizes or spaces.parts:
        legal = spaces.restrict(observations, _as_masks(spaces, given, size, rows))
    else:
        return _as_bounds(spaces, given, size)
    if not np.all(masks.has_choice(spaces.action, legal)):
        raise _nothing_to_pick(spaces)
    return np.asarray(legal)


def selectable(spaces: Spaces, env: Any, observations: Any, mask: Mask) -> np.ndarray:
    """With `select_from`, the actions in a run that have an item, and that `mask` allows."""
    legal = spaces.restrict(observations, mask)
    is_empty = ~legal.any(axis=1)
    if (is_empty & (env.active if has_lanes(env) else True)).any():
        raise _nothing_to_pick(spaces)
    return np.asarray(legal | is_empty[:, None])


def _nothing_to_pick(spaces: Spaces) -> UsageError:
    if spaces.select_from is None:
        return UsageError("The mask is empty. Allow at least one action.")
    return UsageError(
        f"{spaces.select_from!r} has no item that is legal to pick. End the episode in that state, "
        "or add an item that stands for waiting."
    )


def _missing(spaces: Spaces) -> UsageError:
    what = "with one true or false for each action. All true says"
    if not (spaces.sizes or spaces.parts):
        what = "the legal Box. The whole action space says"
    return UsageError(
        "This agent was trained where only some actions were legal, and its observations don't "
        f"show which. Pass mask=, {what} that every action is legal."
    )


def _as_masks(spaces: Spaces, mask: Any, size: int, rows: bool) -> np.ndarray:
    """A checked mask for each observation, from one for all or one each."""
    is_nested = isinstance(mask, Mapping | tuple) and spaces.parts  # As the action space is.
    is_each = rows and not is_nested and (isinstance(mask[0], Mapping | tuple) or np.ndim(mask[0]))
    each = mask if is_each else [mask] * size
    legal = np.array([masks.as_mask(spaces.action, row, "The mask") for row in each])
    if len(legal) != size:
        raise UsageError(f"Got {len(legal)} masks for {size} observations; give one each.")
    return legal


def _as_bounds(spaces: Spaces, legal: object, size: int) -> Bounds | None:
    boxes = list(legal) if isinstance(legal, list | tuple) else [legal]
    if len(boxes) not in (1, size) or not all(isinstance(box, Box) for box in boxes):
        raise UsageError(
            f"A mask covers Discrete and MultiDiscrete actions, not {spaces.action}. Pass the "
            "legal Box instead, or one for each observation."
        )
    return bounds_of(spaces.action, boxes)
