"""A state tree as JSON and arrays. Each JSON object has one key that says what it stands for."""

from __future__ import annotations

import contextlib
import importlib
import itertools
import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from rlcore._base.checks import UsageError, UsageTypeError
from rlcore._persist.nodes import SKIP, Pickled, bytes_of, tag_of_node
from rlcore._persist.values import is_constant, is_tensor

TREE = "tree.json"
_PACKED = "small arrays"
_LONG = 256
# The header lists each array, and its size is limited. So beyond this many, small ones are packed.
_NAMED_ARRAYS, _SMALL_BYTES = 2_000, 1 << 20
STORABLE = {"bool": "BOOL", "float16": "F16", "float32": "F32", "float64": "F64"} | {
    f"{kind}{bits}": f"{kind[0].upper()}{bits}"
    for kind in ("int", "uint")
    for bits in (8, 16, 32, 64)
}
DTYPE_NAMES = {np.dtype(name): name for name in STORABLE}
"""NumPy works out a dtype's `name` anew each time, which is slow."""
_JSON = frozenset({type(None), bool, int, float, str})


class Encoder:
    """Makes JSON of a state, and collects its arrays.

    Args:
        store_apart: May put an array in a file of its own, and then returns its name there.

    Attributes:
        apart: Those arrays, by their names.
        pickled: The attributes whose pickles it has met.
    """

    def __init__(self, store_apart: Callable[[np.ndarray], str | None]) -> None:
        self.arrays: dict[str, np.ndarray] = {}
        self.apart: dict[str, np.ndarray] = {}
        self.pickled: list[str] = []
        self._store_apart = store_apart
        self._packed = bytearray()

    def encode(self, state: object) -> dict[str, np.ndarray]:
        """The arrays of a file, among which is the tree."""
        tree = json.dumps(self.of(state, ""), separators=(",", ":"))
        packed = {_PACKED: np.frombuffer(self._packed, np.uint8)} if self._packed else {}
        return self.arrays | packed | {TREE: np.frombuffer(tree.encode(), np.uint8)}

    def of(self, node: object, where: str) -> object:
        """The JSON for `node`. `where` is its path, by which its arrays are named."""
        if type(node) in _JSON:
            return node
        if isinstance(node, dict):
            node = SKIP if tag_of_node(node) == "copy" else node  # It has no plain form.
            return {"dict": [[self.of(k, where), self._at(where, k, v)] for k, v in node.items()]}
        if isinstance(node, list | tuple):
            items = self._items(node, where)
            return items if isinstance(node, list) else {"tuple": items}
        if isinstance(node, bytes):
            return {"bytes": self._store(np.frombuffer(node, np.uint8), where)}
        if isinstance(node, np.generic):
            if node.dtype in DTYPE_NAMES:
                return {"scalar": [DTYPE_NAMES[node.dtype], node.item()]}
            return {"item": self.of(np.asarray(node), where)}
        if isinstance(node, np.ndarray):
            if (name := self._store_apart(node)) is not None:
                self.apart[name] = node
                return {"constant" if is_constant(node) else "lasting": name}
            if node.dtype in DTYPE_NAMES:
                return {"array": self._store(node, where)}
            layout = np.lib.format.dtype_to_descr(node.dtype)
            return {"raw": self.of([node.tobytes(), layout, node.shape], where)}
        if is_tensor(node):
            dtype = str(node.dtype).removeprefix("torch.")
            exact = node.float() if dtype == "bfloat16" else node
            return {"tensor": [self.of(exact.detach().cpu().numpy(), where), dtype]}
        if isinstance(node, Pickled):
            self.pickled.append(node.name)
            return {"pickle": self.of([node.name, node.pieces], where)}
        raise UsageTypeError(
            f"Can't save the {type(node).__name__} at {where}. A state_dict() may hold numbers, "
            "strings, arrays, tensors and containers of them."
        )

    def _at(self, where: str, key: object, node: object) -> object:
        """The JSON for the node under a key of the container at `where`."""
        if type(node) in _JSON:
            return node
        path = f"{where}.{key!a}".replace("'", "").lstrip(".")[-200:]
        return self.of(node, where if key == "state" else path)

    def _items(self, items: Sequence[Any], where: str) -> object:
        kinds = set(map(type, items))
        # Records grow with the run, and JSON would take ten times as long over their numbers.
        if len(items) > _LONG and kinds == {list}:
            flat, lengths = list(itertools.chain.from_iterable(items)), list(map(len, items))
            return {"rows": [self._items(flat, where), self._items(lengths, where)]}
        if len(items) > _LONG and kinds in ({float}, {int}):
            with contextlib.suppress(OverflowError):
                array = np.fromiter(items, type(items[0]), len(items))
                return {"numbers": self._store(array, where)}
        if kinds <= _JSON:
            return list(items)
        return [self._at(where, index, item) for index, item in enumerate(items)]

    def _store(self, array: np.ndarray, where: str) -> object:
        """The name of an array in the file, or its place among the small ones."""
        if len(self.arrays) >= _NAMED_ARRAYS and array.nbytes < _SMALL_BYTES:
            start = len(self._packed)
            self._packed += bytes_of(array)
            return [DTYPE_NAMES[array.dtype], list(array.shape), start]
        is_free = where not in self.arrays and where not in (TREE, _PACKED, "__metadata__")
        name = where if is_free else f"{where}#{len(self.arrays)}"
        self.arrays[name] = np.require(array, requirements="C")
        return name


class Decoder:
    """Makes the state that `Encoder` was given.

    Args:
        read_apart: Gives an array that lies in a file of its own, by its name.
        may_unpickle: Whether the file is trusted.
    """

    def __init__(
        self,
        arrays: Mapping[str, np.ndarray],
        read_apart: Callable[[str], np.ndarray],
        may_unpickle: bool,
    ) -> None:
        self.arrays, self.read_apart, self.may_unpickle = arrays, read_apart, may_unpickle
        self._constants: dict[str, np.ndarray] = {}

    def decode(self) -> Any:
        """The whole state."""
        return self.of(json.loads(self.arrays[TREE].tobytes()))

    def _array(self, name: Any) -> np.ndarray:
        if isinstance(name, str):
            return self.arrays[name]
        dtype, shape, start = name
        if dtype not in STORABLE:
            raise TypeError(f"{dtype!r} is not a type of number")
        return np.ndarray(shape, dtype, self.arrays.get(_PACKED, np.empty(0)).data, start)

    def of(self, node: object) -> Any:
        """The value of one piece of JSON."""
        if isinstance(node, list):
            return [item if type(item) in _JSON else self.of(item) for item in node]
        if not isinstance(node, dict):
            return node
        ((kind, body),) = node.items()
        if kind == "dict":  # In one go, so that reading needs no deeper a stack than writing did.
            return {self.of(key): self.of(value) for key, value in body}
        body = self.of(body)
        match kind:
            case "tuple":
                return tuple(body)
            case "numbers":
                return self._array(body).tolist()
            case "rows":
                items = iter(body[0])
                return [list(itertools.islice(items, length)) for length in body[1]]
            case "lasting":
                return self.read_apart(body)
            case "constant":
                if body not in self._constants:  # A copy, since the restored env keeps it.
                    self._constants[body] = self.read_apart(body).copy()
                    self._constants[body].flags.writeable = False
                return self._constants[body]
            case "array":
                return self._array(body)
            case "bytes":
                return self._array(body).tobytes()
            case "scalar":
                return np.dtype(body[0]).type(body[1])
            case "item":
                return body[()]
            case "raw":
                dtype = np.lib.format.descr_to_dtype(body[1])
                return np.frombuffer(body[0], dtype).reshape(body[2]).copy()
            case "tensor":
                tensor = importlib.import_module("torch").from_numpy(body[0])
                return tensor.bfloat16() if body[1] == "bfloat16" else tensor
            case "pickle":
                if not self.may_unpickle:
                    raise TypeError("it holds a pickle that its header does not declare")
                return Pickled(*body)
        raise UsageError(f"The file has a part of unknown kind {kind!r}; upgrade rlcore.")
