"""Converting between a set of legal actions and a mask, and checking both."""

from __future__ import annotations

import contextlib
import itertools
import math
import numbers
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium.spaces import Dict, Discrete, MultiBinary, MultiDiscrete, Space, Tuple

from rlcore._base.checks import UsageError
from rlcore._persist.names import stored
from rlcore.envs.spaces import (
    AnySpace,
    Choices,
    contains,
    each_part,
    is_subset,
    parts,
    sample,
    stack,
)

_OF_SEVERAL_PARTS = MultiDiscrete, MultiBinary, Tuple, Dict


class IllegalActionError(UsageError):
    """An action is outside the action space, or is not legal in the current state."""


def part_sizes(space: AnySpace) -> list[int]:
    """How many choices each part of a maskable space has; empty for any other space."""
    if isinstance(space, Discrete | Choices):
        return [int(space.n)]
    return space.nvec.ravel().tolist() if isinstance(space, MultiDiscrete) else []


def is_mixed(space: AnySpace) -> bool:
    """Whether an action has parts of which only some, or none, may be discrete choices."""
    return isinstance(space, MultiBinary | Tuple | Dict)


def leaves_of(space: AnySpace, value: object = None) -> list[tuple[AnySpace, Any]]:
    """The plain spaces within `space`, each with its part of `value`, if that is given."""
    if not isinstance(space, Tuple | Dict):
        return [(space, value)]
    pairs = parts(space, space.spaces if value is None else value)
    return [leaf for part, own in pairs for leaf in leaves_of(part, None if value is None else own)]


def choice_sizes(space: AnySpace) -> list[int]:
    """`part_sizes`, for mixed actions too. A bit is a choice of two."""
    if isinstance(space, MultiBinary):
        return [2] * math.prod(space.shape)
    if not is_mixed(space):
        return part_sizes(space)
    return [size for leaf, _ in leaves_of(space) for size in choice_sizes(leaf)]


def mask_size(space: AnySpace) -> int:
    """The length of a mask over `space`."""
    if not (size := sum(choice_sizes(space))):
        raise UsageError(
            f"A mask covers Discrete and MultiDiscrete actions, and lists, not {space}. "
            "Define legal_action_space() and return a smaller space from it."
        )
    return size


def split(space: AnySpace, mask: np.ndarray) -> list[np.ndarray]:
    """The mask of each part of the action."""
    if type(space) is Discrete or not isinstance(space, _OF_SEVERAL_PARTS):
        return [mask]
    return np.split(mask, np.cumsum(choice_sizes(space)), axis=-1)[:-1]


def positions(space: AnySpace, actions: Any) -> np.ndarray:
    """Where a batch of actions stands in a mask, with one column for each discrete part."""
    if isinstance(space, Choices):
        return space.encode(actions)[:, None]
    if isinstance(space, Discrete):
        return np.asarray(actions, np.int64).reshape(-1, 1) - int(space.start)
    columns, offset = [], 0
    for leaf, own in leaves_of(space, actions):
        if sizes := choice_sizes(leaf):
            firsts = offset + np.cumsum(sizes) - sizes - np.ravel(getattr(leaf, "start", 0))
            columns.append(np.reshape(own, (-1, len(sizes))) + firsts)
            offset += sum(sizes)
    return np.asarray(np.hstack(columns) if len(columns) > 1 else columns[0], np.int64)


def as_mask(space: AnySpace, mask: object, source: str = "legal_action_space_mask()") -> np.ndarray:
    """Return one state's mask as a bool array, or say what is wrong with it."""
    size = int(space.n) if type(space) is Discrete else mask_size(space)
    if type(space) is not Discrete:
        join = _end_to_end if isinstance(space, MultiDiscrete) else _of_parts
        mask = join(space, mask, source)
    array = np.asarray(mask)
    if array.shape != (size,):
        raise UsageError(
            f"{source} has shape {array.shape}, but {space} needs a mask of shape ({size},): "
            "one true or false for each action."
        )
    if array.dtype == bool:
        return array
    if array.dtype.kind not in "iuf" or not {0, 1}.issuperset(array.tolist()):
        raise UsageError(
            f"{source} must hold true and false (or 1 and 0), got {array}. "
            "To list the legal actions themselves, define legal_action_space()."
        )
    return array.astype(bool)


def _end_to_end(space: AnySpace, mask: object, source: str) -> object:
    """A mask that has a row for each part, as an array or in Gymnasium's nested tuples, joined."""
    rows, sizes = _rows(mask), part_sizes(space)
    if len(rows) == 1 and len(rows[0]) == sum(sizes):
        return rows[0]
    if len(rows) == len(sizes) and all(
        len(row) == size or (len(row) == max(sizes) and not row[size:].any())
        for row, size in zip(rows, sizes, strict=True)
    ):
        return np.concatenate([row[:size] for row, size in zip(rows, sizes, strict=True)])
    raise UsageError(
        f"{source} has rows of lengths {[len(row) for row in rows]}, but {space} needs a mask of "
        f"shape ({sum(sizes)},), or a row for each part, of lengths {sizes}."
    )


def _of_parts(space: AnySpace, mask: object, source: str) -> object:
    """A mask that is nested as the space is, joined. A part that is None or left out is free."""
    if isinstance(space, MultiBinary):
        bits = np.asarray(mask)
        if bits.shape == space.shape and np.isin(bits, (0, 1)).all():  # Which bits may be set.
            return np.stack([np.ones_like(bits), bits], axis=-1).ravel()
        return bits.ravel() if bits.shape == (*space.shape, 2) else bits
    if isinstance(space, Dict) and isinstance(mask, Mapping):
        if outside := [key for key in mask if key not in space.spaces]:
            raise UsageError(f"{source} has the key {outside[0]!r}, which {space} lacks.")
        given = [mask.get(key) for key in space.spaces]
    elif isinstance(space, Tuple) and isinstance(mask, tuple | list) and len(mask) == len(space):
        if all(isinstance(part, int | float | np.generic) for part in mask):
            return mask
        given = list(mask)
    else:
        return mask
    rows = [
        np.ones(sum(choice_sizes(part)), bool) if row is None else as_mask(part, row, source)
        for (part, _), row in zip(parts(space, space.spaces), given, strict=True)
    ]
    return np.concatenate(rows)


def _rows(mask: object) -> list[np.ndarray]:
    if not isinstance(mask, tuple | list):
        mask = np.atleast_1d(np.asarray(mask))
    if len(mask) and (isinstance(mask[0], tuple | list) or np.ndim(mask[0])):
        return [row for part in mask for row in _rows(part)]
    return [np.asarray(mask)]


def has_choice(space: AnySpace, mask: np.ndarray) -> Any:
    """Whether each part of the action has a legal choice; one answer for each row of a batch."""
    if type(space) is Discrete or not isinstance(space, _OF_SEVERAL_PARTS):
        return np.count_nonzero(mask) > 0 if mask.ndim == 1 else mask.any(axis=-1)
    return np.logical_and.reduce([part.any(axis=-1) for part in split(space, mask)])


def empty_mask_error(where: str = "") -> UsageError:
    """The error for a state that has no legal action and yet is not terminal."""
    return UsageError(
        f"The action mask is empty{where}: no action is legal, but the episode has not "
        "terminated. Make is_terminated() true in that state, or allow an action such as a pass."
    )


def check_subset(space: AnySpace, legal: object) -> None:
    """Check that a legal set, which is a space or a collection, lies within `space`."""
    if isinstance(legal, Space) and not isinstance(legal, Choices):
        whole = legal.space if isinstance(legal, Restricted) else legal
        outside = [] if whole is space or is_subset(whole, space) else [legal]
    else:
        outside = [action for action in _listed(legal) if not contains(space, action)]
    if outside:
        raise UsageError(
            f"legal_action_space() gave {outside[0]!r}, which is not within the action space "
            f"{space}. Return only members of action_space(), or widen it."
        )


def _listed(legal: object) -> list[Any]:
    if not isinstance(legal, Iterable):
        raise UsageError(
            f"legal_action_space() gave {legal!r}. Return a list of the legal actions, or a space."
        )
    return list(legal)


def mask_from_legal(space: AnySpace, legal: object) -> np.ndarray:
    """The mask that allows exactly the actions in `legal`."""
    mask = np.zeros(mask_size(space), bool)
    if isinstance(legal, Combinations | Restricted):
        return legal.mask.copy()
    if isinstance(legal, Space) and not isinstance(legal, Choices):
        check_subset(space, legal)
        return np.concatenate([_mask_of_span(*pair) for pair in leaves_of(space, legal)])
    if _is_a_mask(space, legal := _listed(legal), len(mask)):
        raise UsageError(
            "legal_action_space() must list actions, but gave true and false values, or a 0 or 1 "
            "for each action. Return a mask from legal_action_space_mask()."
        )
    if type(space) is Discrete and all(type(action) is int for action in legal):  # A quick way.
        indices = [action - int(space.start) for action in legal]
        if not indices or 0 <= min(indices) <= max(indices) < len(mask):
            mask[indices] = True
            return mask
    if isinstance(space, Choices):
        with contextlib.suppress(UsageError):  # `check_subset` then names the wrong action.
            mask[space.encode(legal)] = True
            return mask
    check_subset(space, legal)
    mask[places := positions(space, stack(space, legal) if is_mixed(space) else legal)] = True
    if not isinstance(space, Discrete):
        is_discrete = all(choice_sizes(leaf) for leaf, _ in leaves_of(space))
        combinations = math.prod(int(part.sum()) for part in split(space, mask))
        if not is_discrete or len(np.unique(places, axis=0)) != combinations:
            raise _no_such_mask(space, legal)
    return mask


def _mask_of_span(space: AnySpace, legal: Any) -> np.ndarray:
    """The mask for a space that lies within `space`, where neither has parts."""
    if not isinstance(space, Discrete | MultiDiscrete):
        if legal != space:
            raise _no_such_mask(space, legal)
        return np.ones(sum(choice_sizes(space)), bool)
    mask = np.zeros(mask_size(space), bool)
    for first, size in zip(positions(space, legal.start)[0], part_sizes(legal), strict=True):
        mask[first : first + size] = True
    return mask


def _no_such_mask(space: AnySpace, legal: object) -> UsageError:
    return UsageError(
        f"No mask over {space} stands for the legal actions {legal}. A mask restricts each "
        "discrete part on its own, so it allows every combination of their legal values, and it "
        "leaves a Box whole. For joint rules, use a Discrete space; to narrow a Box, clip it in "
        "the env."
    )


def _is_a_mask(space: AnySpace, legal: list[Any], size: int) -> bool:
    """Whether a list that should hold actions holds a flag for each of `size` actions."""
    if legal and isinstance(legal[0], bool | np.bool_):
        return not (isinstance(space, Choices) and bool in map(type, space))
    if len(legal) != size:
        return False
    are_flags = all(isinstance(each, numbers.Real) and each in (0, 1) for each in legal)
    return are_flags and len(set(legal)) < size


def legal_from_mask(space: AnySpace, mask: object) -> Any:
    """The actions that `mask` allows: in order or, if they are mixed, as a space."""
    mask = as_mask(space, mask)
    if type(space) is not Discrete and is_mixed(space):
        return Restricted(space, mask)
    if isinstance(space, MultiDiscrete):
        return Combinations(space, mask)
    if isinstance(space, Choices):
        return list(itertools.compress(space.members, mask.tolist()))
    assert isinstance(space, Discrete)
    return (mask.nonzero()[0] + int(space.start)).tolist()


def allows(space: AnySpace, mask: np.ndarray, action: object) -> bool:
    """Whether `action` is in `space` and `mask` allows it."""
    if type(action) is int and type(space) is Discrete:  # A quick way for the usual case.
        index = action - int(space.start)
        return 0 <= index < len(mask) and bool(mask[index])
    if isinstance(space, Choices):
        return action in space and bool(mask[space.index(action)])
    return contains(space, action) and bool(mask[positions(space, action)].all())


class Restricted(Space[Any]):
    """The mixed actions whose discrete parts a mask allows."""

    def __init__(self, space: AnySpace, mask: np.ndarray) -> None:
        super().__init__()
        self.space, self.mask = space, mask

    def contains(self, x: object) -> bool:
        return allows(self.space, self.mask, x)

    def sample(self, mask: object = None, probability: object = None) -> Any:
        if not has_choice(self.space, self.mask):
            raise empty_mask_error()
        rng = self.np_random
        picks = (rng.choice(np.flatnonzero(part)) for part in split(self.space, self.mask))

        def draw(space: AnySpace) -> Any:
            if isinstance(space, Tuple | Dict):
                return each_part(space, draw)
            if not (sizes := choice_sizes(space)):
                return sample(space, rng)
            own = np.reshape([next(picks) for _ in sizes], space.shape or ())
            own = (own + getattr(space, "start", 0)).astype(space.dtype)
            return int(own) if isinstance(space, Discrete) else own

        return draw(self.space)

    def __repr__(self) -> str:
        legal = [np.flatnonzero(part).tolist() for part in split(self.space, self.mask)]
        return f"those of {self.space} whose discrete parts, counted from 0, are in {legal}"


@stored("values", "space", "mask")
class Combinations(Sequence[Any]):
    """The legal actions of a MultiDiscrete space, listed on demand since they can be many."""

    def __init__(self, space: MultiDiscrete, mask: np.ndarray) -> None:
        self.space, self.mask = space, mask
        parts = zip(split(space, mask), space.start.ravel(), strict=True)
        self.values = [np.flatnonzero(part) + start for part, start in parts]

    def __len__(self) -> int:
        return math.prod(map(len, self.values))

    def __getitem__(self, index: int | slice) -> Any:
        if isinstance(place := range(len(self))[index], range):
            return [self[i] for i in place]
        picks = np.unravel_index(place, [len(values) for values in self.values])
        action = [values[pick] for values, pick in zip(self.values, picks, strict=True)]
        return np.array(action, self.space.dtype).reshape(self.space.shape)

    def __contains__(self, action: object) -> bool:
        return allows(self.space, self.mask, action)

    def __repr__(self) -> str:
        return " x ".join(str(values.tolist()) for values in self.values)
