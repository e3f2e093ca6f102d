"""Changing an object in place, so that whoever holds it sees the restored contents."""

from __future__ import annotations

import io
from collections import OrderedDict, deque
from typing import Any

import numpy as np

from rlcore._persist import values
from rlcore._persist.values import Kind


def fill(target: Any, restored: Any) -> bool:
    """Give `target` the contents of `restored`, and say whether it could take them."""
    if isinstance(target, np.ndarray) or values.is_tensor(target):
        return _fill_array(target, restored)
    # Through the built-in base, since a subclass's own methods may count or need its attributes.
    if isinstance(target, OrderedDict) and isinstance(restored, dict):
        OrderedDict.clear(target)
        for key, item in restored.items():
            OrderedDict.__setitem__(target, key, item)
        return True
    for base in (list, deque, bytearray, dict, set):
        if isinstance(target, base) and isinstance(restored, list | base):
            builtin: Any = base
            builtin.clear(target)
            (builtin.update if base in (dict, set) else builtin.extend)(target, restored)
            return True
    return type(target) is type(restored) and _fill_object(target, restored)


def _fill_array(target: Any, restored: Any) -> bool:
    form = getattr(restored, "shape", None), getattr(restored, "dtype", None)
    if form != (target.shape, target.dtype):
        return False
    if values.is_tensor(target) and 0 in target.stride():  # Its entries share their memory.
        return bool(target.cpu().equal(restored.cpu()))
    if values.is_tensor(target):
        target.detach().copy_(restored)
    elif target.flags.writeable:
        target[...] = restored
    return values.is_tensor(target) or bool(target.flags.writeable)


def _fill_object(target: Any, restored: Any) -> bool:
    if isinstance(target, io.StringIO | io.BytesIO):
        target.__setstate__(restored.__getstate__())  # type: ignore[union-attr]
        return True
    if values.kind_of(target) not in (Kind.OBJECT, Kind.OPAQUE) or values.hides_state(type(target)):
        return False
    # Attributes that lead back to `restored` can't be handed to another object.
    held = values.walk(values.attributes(restored), lambda place: place.value is not restored)
    if any(place.value is restored for place in held):
        return False
    for name in values.attributes(target):
        object.__delattr__(target, name)
    take_attributes(target, restored)
    return True


def take_attributes(target: object, source: object) -> None:
    """Give `target` what `source` holds, such as the handles that no state has."""
    for name, value in values.attributes(source).items():
        object.__setattr__(target, name, value)
