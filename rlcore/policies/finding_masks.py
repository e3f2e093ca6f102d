"""The one rule by which an agent that is asked outside a run finds the legal actions.

It takes the mask that it is given, or else the one in the observation. With neither, an agent that
was trained with masks refuses to answer, since it has learned nothing about the illegal actions.
With `select_from`, an action that has no item is never legal.
"""

from __future__ import annotations

import contextlib
from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium.spaces import Box

from rlcore._base import trees
from rlcore._base.checks import UsageError
from rlcore.data.signature import Spaces
from rlcore.envs import masks
from rlcore.envs.base import has_lanes
from rlcore.policies.bounds import Bounds, bounds_of
from rlcore.policies.explorers import Mask

KEY = "action_mask"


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
    size = len(next(trees.leaves(observations)))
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
        if spaces.select_from is not None:
            raise _nothing_to_pick(spaces)
        raise UsageError("The mask is empty. Allow at least one action.")
    return np.asarray(legal)


def selectable(spaces: Spaces, env: Any, observations: Any, mask: Mask) -> np.ndarray:
    """With `select_from`, the actions in a run that have an item, and that `mask` allows."""
    legal = spaces.restrict(observations, mask)
    is_empty = ~legal.any(axis=1)
    if (is_empty & (env.active if has_lanes(env) else True)).any():
        raise _nothing_to_pick(spaces)
    return np.asarray(legal | is_empty[:, None])


def _nothing_to_pick(spaces: Spaces) -> UsageError:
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
    if isinstance(mask, Mapping | tuple) and spaces.parts:
        is_each = False  # It is nested as the space is.
    else:
        is_each = rows and (isinstance(mask[0], Mapping | tuple) or np.ndim(mask[0]) > 0)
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
