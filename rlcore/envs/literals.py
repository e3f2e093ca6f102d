"""The values inside a space, such as listed actions and a Dict's keys, as JSON and back."""

from __future__ import annotations

import dataclasses
import enum
from typing import Any

import numpy as np

from rlcore._base.checks import UsageError
from rlcore._persist.names import class_name, find_class

_CONTAINERS: dict[str, type] = {kind.__name__: kind for kind in (tuple, list, set, frozenset)}


def to_json(value: object) -> Any:
    """`value` as JSON that keeps its type: a tuple comes back a tuple, and an enum an enum."""
    kind = type(value)
    if value is None or kind in (bool, int, float, str):
        return value
    if isinstance(value, enum.Enum):
        return {"kind": "enum", "class": class_name(kind), "name": value.name}
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biufU":
        name = "array" if isinstance(value, np.ndarray) else "scalar"
        return {"kind": name, "dtype": value.dtype.str, "items": value.tolist()}
    if isinstance(value, bytes):
        return {"kind": "bytes", "hex": value.hex()}
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return {"kind": "record", "class": class_name(kind), "items": [*map(to_json, value)]}
    if isinstance(value, tuple | list | set | frozenset) and kind in _CONTAINERS.values():
        return {"kind": kind.__name__, "items": [*map(to_json, value)]}
    if isinstance(value, dict):
        return {"kind": "dict", "items": [*map(to_json, value.items())]}
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        fields = [(field.name, getattr(value, field.name)) for field in dataclasses.fields(value)]
        return {"kind": "dataclass", "class": class_name(kind), "items": [*map(to_json, fields)]}
    raise UsageError(
        f"Can't save {value!r} as part of a space. Use strings, numbers, None, enums, or tuples "
        "or dataclasses of them."
    )


def from_json(data: object) -> Any:
    """The value that `to_json` described. Its classes must have been imported."""
    if isinstance(data, list):  # A plain list is a tuple, as JSON has none.
        return tuple(map(from_json, data))
    if not isinstance(data, dict):
        return data
    match data["kind"]:
        case "enum":
            return find_class(data["class"], enum.Enum)[data["name"]]
        case "array" | "scalar":
            array = np.array(data["items"], data["dtype"])
            return array if data["kind"] == "array" else array[()]
        case "bytes":
            return bytes.fromhex(data["hex"])
        case "record":
            return tuple.__new__(find_class(data["class"], tuple), map(from_json, data["items"]))
        case "dict":
            return dict(map(from_json, data["items"]))
        case "dataclass" if dataclasses.is_dataclass(cls := find_class(data["class"], object)):
            value = object.__new__(cls)
            for name, item in map(from_json, data["items"]):
                object.__setattr__(value, name, item)
            return value
    return _CONTAINERS[data["kind"]](map(from_json, data["items"]))
