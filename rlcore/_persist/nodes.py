"""The state tree, which a capture makes and a restore reads.

It consists of scalars, arrays, tensors, lists, tuples and dicts. Anything else is a tagged dict,
`{"@": kind, "state": ...}`. A value that is held twice is stored once with a `"label"`, and
elsewhere as `{"@": "same", "state": label}`. In a checkpoint, the label of an object that the
script made is its path from one of the run's parts, so that the resumed script can find its own.
"""

from __future__ import annotations

import dataclasses
import marshal
import pickle
import zlib
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import numpy as np

from rlcore._persist.values import SCALARS, is_tensor

TAG = "@"
SKIP = {TAG: "skip"}
"""It leaves whatever stands in its place as it is."""

# The keys that an object's state may have beside its attributes.
UNCHANGED = "@unchanged"
"""The attributes that the run left alone: None for a setting, or else the class or shape."""
BUILT = "@built"
"""In an env or a variable, the fingerprints of the arrays and containers that were left alone."""
SAME_KEYS = "@same keys"
"""That the run added no key to a dict and removed none, so that the script's new keys stay."""
DELETED = "@deleted"
"""The attributes that the run deleted."""
ONLY = "@only"
"""All the attributes of an object that the run made, which may be rebuilt from one with more."""
EXTENDED = "@version"
"""The format's version, in what `super().state_dict()` gives to a user's override."""

State = dict[str, Any]


@dataclasses.dataclass(frozen=True)
class Pickled:
    """A value's pickle. Only a capture, or the reading of a trusted file, makes one.

    Attributes:
        name: The attribute that held the value.
        pieces: The pickle, and then its arrays, all as bytes.
    """

    name: str
    pieces: list[np.ndarray]


def tagged(kind: str, state: object) -> State:
    """A node of that kind."""
    return {TAG: kind, "state": state}


def document(
    roots: State,
    variables: Sequence[object] = (),
    spare: Sequence[object] = (),
    lost: Sequence[str] = (),
    has_paths: bool = True,
) -> State:
    """The node of a whole capture. Its labels are separate from those of any tree around it.

    Args:
        variables: The closures and globals that changed, each as its path and its node.
        spare: Nodes that stand in no place of their own, such as pickles.
        lost: The attributes that could not be stored.
        has_paths: Whether the objects that the script made have their paths as labels.
    """
    lists = {"variables": list(variables), "spare": list(spare), "lost": list(lost)}
    return {TAG: "apart", "roots": roots, "has paths": has_paths} | lists


def tag_of_node(node: object) -> Any:
    """The kind of a tagged node, or else None."""
    return node.get(TAG) if type(node) is dict else None


def is_skip(node: object) -> bool:
    """Whether `node` stands for something that was left out."""
    return bool(tag_of_node(node) == "skip")


def bare(node: Any) -> Any:
    """A list, dict or array, unwrapped from the node that labels it, if there is one."""
    return node["state"] if tag_of_node(node) == "held" else node


def _branches(node: object) -> Any:
    found = node.values() if isinstance(node, dict) else node if type(node) in (list, tuple) else ()
    return () if SCALARS.issuperset(map(type, found)) else found  # type: ignore[call-overload]


def nodes_in(tree: object, is_closed: Callable[[object], bool] = lambda _: False) -> Iterator[Any]:
    """The nodes of a tree that are no scalars, less what lies beneath those that are closed."""
    waiting = [tree]
    while waiting:
        yield (node := waiting.pop())
        if node is tree or not is_closed(node):
            waiting += [branch for branch in _branches(node) if type(branch) not in SCALARS]


def labelled_nodes(tree: object) -> dict[Hashable, State]:
    """The nodes that have labels. What another process captured has labels of its own."""
    nodes = nodes_in(tree, lambda node: tag_of_node(node) == "apart")
    return {n["label"]: n for n in nodes if tag_of_node(n) and n.get("label") is not None}


def rewritten(tree: Any, change: Callable[[Any, Any], Any]) -> Any:
    """`tree`, with `change(node, new)` for each node, where `new` has its branches rewritten."""
    new = tree
    if _branches(tree):
        if isinstance(tree, dict):
            new = {k: v if type(v) in SCALARS else rewritten(v, change) for k, v in tree.items()}
        else:
            new = type(tree)([v if type(v) in SCALARS else rewritten(v, change) for v in tree])
    return change(tree, new)


def equal(a: object, b: object) -> bool:
    """Whether two captured states hold the same values."""
    if isinstance(a, dict) and isinstance(b, dict):
        if tag_of_node(a) == "copy":
            return fingerprint(a) == fingerprint(b)
        return a.keys() == b.keys() and all(equal(a[key], b[key]) for key in a)
    if isinstance(a, list | tuple) and isinstance(b, list | tuple):
        return len(a) == len(b) and all(map(equal, a, b))
    if isinstance(a, str) or isinstance(b, str):  # NumPy 2.0 can't compare text with a number.
        return isinstance(a, str) and isinstance(b, str) and a == b
    if type(a) is type(b) is float:
        return a == b or (a != a and b != b)
    pair: list[Any] = [x.cpu() if is_tensor(x) else x for x in (a, b)]
    return bool(np.array_equal(*pair))


def comparable(tree: object) -> Any:
    """`tree` with each value in full wherever it is held, and without what no file can hold."""
    labelled = labelled_nodes(tree)

    def in_full(old: object, node: Any) -> Any:
        if tag_of_node(node) == "same":
            return bare(labelled.get(node["state"], SKIP))
        if tag_of_node(node) in ("object", "record", "enum", "subclass"):
            return node["state"]
        return SKIP if tag_of_node(node) == "copy" else bare(node)

    return rewritten(tree, in_full)


def fingerprint(tree: object) -> int:
    """A checksum of the values in a tree, which is the same in every process."""
    crc = 0
    for node in nodes_in(tree, lambda node: tag_of_node(node) in ("set", "frozenset")):
        if is_tensor(node):
            node = (node.float() if node.dtype.itemsize == 2 else node).numpy(force=True)
        if isinstance(node, np.ndarray | np.generic):
            crc = zlib.crc32(f"{node.dtype} {node.shape}".encode(), crc)
            crc = zlib.crc32(bytes_of(node), crc)
        else:
            crc = zlib.crc32(_outline(node), crc)
    return crc


def _outline(node: Any) -> bytes:
    """A node's own scalars, as bytes."""
    if isinstance(node, Pickled):
        return marshal.dumps([zlib.crc32(piece.data) for piece in node.pieces], 2)
    if tag_of_node(node) in ("set", "frozenset"):  # Their order differs between processes.
        return marshal.dumps(sorted(map(fingerprint, node["state"])), 2)
    if type(node) in SCALARS:
        return marshal.dumps(node, 2)
    if type(node) not in (dict, list, tuple):
        try:
            return pickle.dumps(node)
        except Exception:  # Its own code runs, and may raise anything.
            return repr(node).encode()
    items = [*node, *node.values()] if isinstance(node, dict) else node
    return marshal.dumps([item if type(item) in SCALARS else ... for item in items], 2)


def bytes_of(array: np.ndarray | np.generic) -> memoryview:
    """An array's contents, with no copy if it is contiguous."""
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8).data
