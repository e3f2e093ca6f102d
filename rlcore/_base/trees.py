"""Observations as trees: arrays, possibly nested in dicts and tuples.

A batch of sets or of graphs is one leaf: an array of objects, with a tree for each row.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from math import hypot, inf
from typing import Any, TypeAlias

import numpy as np
from numpy import ndarray
from numpy.typing import ArrayLike

Arrays: TypeAlias = "np.ndarray | dict[str, Arrays] | tuple[Arrays, ...]"
_FLOATS = np.dtype(np.float32), np.dtype(np.float64)


def tree_map(f: Callable[..., Any], tree: Any, *others: Any) -> Any:
    """Apply `f` to each leaf of `tree`, together with the matching leaves of `others`."""
    if type(tree) is ndarray:
        return f(tree, *others)
    if isinstance(tree, dict):
        return {key: tree_map(f, part, *(o[key] for o in others)) for key, part in tree.items()}
    if isinstance(tree, tuple):
        return tuple(tree_map(f, *parts) for parts in zip(tree, *others, strict=True))
    return f(tree, *others)


def leaves(tree: object) -> Iterator[Any]:
    """The leaves, in order."""
    if isinstance(tree, dict | tuple):
        for part in tree.values() if isinstance(tree, dict) else tree:
            yield from leaves(part)
    else:
        yield tree


def paths(tree: object, *keys: object) -> Iterator[list[Any]]:
    """The keys and indices that lead to each leaf, in order."""
    if isinstance(tree, dict | tuple):
        for key, part in tree.items() if isinstance(tree, dict) else enumerate(tree):
            yield from paths(part, *keys, key)
    else:
        yield list(keys)


def take(tree: Any, index: Any) -> Any:
    """Index every leaf along its first axis."""
    if type(tree) is np.ndarray:
        return tree[index]
    return None if tree is None else tree_map(lambda leaf: leaf[index], tree)


def stack(trees: Sequence[Any]) -> Any:
    """Join trees of one shape along a new first axis."""
    return tree_map(lambda *parts: np.array(parts), *trees)


def concatenate(trees: Sequence[Any]) -> Any:
    """Join trees of one shape along their first axis."""
    return tree_map(lambda *parts: np.concatenate(parts), *trees)


def where(rows: np.ndarray, new: ArrayLike, old: ArrayLike) -> np.ndarray:
    """A leaf with `new` in the marked rows and `old` in the others."""
    shape = (-1, *[1] * (max(np.ndim(new), np.ndim(old)) - 1))
    return np.asarray(np.where(rows.reshape(shape), new, old))


def same(a: object, b: object) -> bool:
    """Whether two trees hold equal values."""
    first, second = list(leaves(a)), list(leaves(b))
    return len(first) == len(second) and all(map(_same_leaf, first, second))


def _same_leaf(a: Any, b: Any) -> bool:
    if type(a) is type(b) is ndarray and a.dtype == b.dtype == object:
        return a.shape == b.shape and all(map(same, a.flat, b.flat))
    return np.array_equal(a, b)


def is_finite(array: Any) -> bool:
    """Whether an array, or a tree of arrays, holds neither NaN nor infinity."""
    if type(array) is not ndarray and isinstance(array, dict | tuple):
        return all(map(is_finite, leaves(array)))
    # It runs on every step, and NumPy's own check is five times slower on a few numbers.
    if array.size <= 32 and array.dtype in _FLOATS and hypot(*array.ravel().tolist()) < inf:
        return True
    if array.dtype.hasobject:
        return all(map(is_finite, array))
    return bool(array.dtype.kind != "f" or np.count_nonzero(np.isfinite(array)) == array.size)


def has_nan(tree: object) -> bool:
    """Whether any number in the tree is NaN."""
    if type(tree) is ndarray:
        if tree.ndim == 1 and tree.size <= 32 and tree.dtype in _FLOATS:  # Spares the loop a call.
            return not hypot(*tree.tolist()) < inf and bool(np.isnan(tree).any())
        if tree.dtype.hasobject:
            return any(map(has_nan, tree.flat))
        return not is_finite(tree) and bool(np.isnan(tree).any())
    if isinstance(tree, dict):
        return any(map(has_nan, tree.values()))
    if isinstance(tree, tuple | list):
        return any(map(has_nan, tree))
    return isinstance(tree, float | np.floating) and bool(tree != tree)
