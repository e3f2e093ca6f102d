"""`InPlace`, which keeps a simulator's tensors at fixed addresses, as a recording needs."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

from rlcore._base import trees
from rlcore._persist.values import SCALARS, is_tensor

Path = tuple[object, ...]


class InPlace:
    """Turns assignments of new tensors into copies into the old ones.

    It writes only into tensors that it has made itself, since any other may be held elsewhere. So
    the first assignment to an attribute installs such a tensor.
    """

    def __init__(self) -> None:
        self._own: dict[Path, Any] = {}

    @contextlib.contextmanager
    def keeping(self, attributes: dict[str, Any]) -> Iterator[None]:
        """After the block, put the old objects back in `attributes`, with the new values."""
        before = list(_entries(attributes, ()))
        yield
        assigned = [
            (path, table, old, new)
            for path, table, old in before
            if (new := table.get(path[-1])) is not old and _are_alike(old, new)
        ]
        moved = {
            (*path, index): (old_leaf, new_leaf)
            for path, _, old, new in assigned
            for index, (old_leaf, new_leaf) in enumerate(_pairs(old, new))
            if is_tensor(new_leaf) and new_leaf is not old_leaf
        }
        if not moved or _has_aliases(attributes, [new for _, new in moved.values()]):
            return
        if any(self._own.get(key) is not old for key, (old, _) in moved.items()):
            self._own |= {key: new.clone() for key, (_, new) in moved.items()}
            own = {id(new): self._own[key] for key, (_, new) in moved.items()}
            for path, table, _, new in assigned:
                table[path[-1]] = trees.tree_map(lambda leaf: own.get(id(leaf), leaf), new)
            return
        # After `self.last, self.x = self.x, new`, one target is another's source.
        targets = {_memory_of(old) for old, _ in moved.values()}
        sources = [new.clone() if _memory_of(new) in targets else new for _, new in moved.values()]
        for (old, _), source in zip(moved.values(), sources, strict=True):
            old.copy_(source)
        for path, table, old, _ in assigned:
            table[path[-1]] = old


def _entries(table: dict[Any, Any], path: Path) -> Iterator[tuple[Path, dict[Any, Any], Any]]:
    """Each entry that may hold tensors, also within dicts, with the dict that it is in."""
    for key, value in table.items():
        if type(value) in (dict, tuple) or is_tensor(value):
            yield (*path, key), table, value
        if type(value) is dict:
            yield from _entries(value, (*path, key))


def _pairs(old: object, new: object) -> Iterator[tuple[Any, Any]]:
    return zip(trees.leaves(old), trees.leaves(new), strict=True)


def _are_alike(old: Any, new: Any) -> bool:
    """Whether two values differ only in the numbers within their tensors."""
    if old is new or type(old) is not type(new):
        return old is new
    if type(old) is dict:
        return list(old) == list(new) and all(map(_are_alike, old.values(), new.values()))
    if type(old) is tuple:
        return len(old) == len(new) and all(map(_are_alike, old, new))
    if is_tensor(old):
        is_same_kind = (old.shape, old.dtype, old.device) == (new.shape, new.dtype, new.device)
        return is_same_kind and not new.requires_grad
    return type(old) in SCALARS and bool(old == new)


def _has_aliases(attributes: dict[str, Any], new: list[Any]) -> bool:
    """Whether a new tensor is held twice, or with its base or a view. Copies would part them."""
    held = [*filter(is_tensor, trees.leaves(attributes))]
    ids, bases = [*map(id, held)], {id(tensor._base) for tensor in held}
    return any(ids.count(id(x)) > 1 or id(x) in bases or id(x._base) in ids for x in new)


def _memory_of(tensor: Any) -> int:
    return int(tensor.untyped_storage().data_ptr())
