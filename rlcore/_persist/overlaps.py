"""Keeping arrays together that share memory, as a state and its named columns do."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import byte_bounds

from rlcore._persist.values import is_tensor

_ALIGNMENT = 64


def copy_overlapping(held: Sequence[Any], memo: dict[int, Any]) -> None:
    """Put into `memo` a copy of each array or tensor that overlaps another.

    `deepcopy` would give each its own memory, unless all are tensors.
    """
    if len(held) < 2 or all(type(x) is np.ndarray and x.base is None for x in held):
        return
    for group in _groups(held):
        if len(group) < 2 or all(map(is_tensor, group)):
            continue
        arrays = list(map(_as_array, group))
        lows, highs = zip(*map(byte_bounds, arrays), strict=True)
        start = min(lows) - min(lows) % _ALIGNMENT
        memory = np.zeros(max(highs) - start, np.uint8)
        for original, array in zip(group, arrays, strict=True):
            offset = array.ctypes.data - start
            twin = np.ndarray(array.shape, array.dtype, memory, offset, array.strides)
            twin[...] = array
            twin.flags.writeable = array.flags.writeable
            memo[id(original)] = _as_tensor(twin) if is_tensor(original) else twin


def views_among(held: Sequence[Any]) -> Iterator[tuple[Any, Any]]:
    """Each array or tensor that lies within a contiguous one, together with that one."""
    for group in _groups(held):
        if len(group) > 1 and (dense := [x for x in group if _as_array(x).flags.c_contiguous]):
            whole = max(dense, key=lambda x: (x.nbytes, _owns_memory(x)))
            start, end = _bounds(whole)
            for view in group:
                low, high = _bounds(view)
                if view is not whole and start <= low and high <= end:
                    yield view, whole


def layout_in(whole: object, view: object) -> tuple[object, ...]:
    """The arguments with which `view_of` makes `view` again."""
    array, start = _as_array(view), _as_array(whole).ctypes.data
    dtype = np.lib.format.dtype_to_descr(array.dtype)
    return array.shape, dtype, array.ctypes.data - start, array.strides, is_tensor(view)


def view_of(
    whole: Any, shape: Any, dtype: Any, offset: int, strides: Any, as_tensor: bool = False
) -> Any:
    """A view of an array or a tensor. The offset and the strides are in bytes.

    Stored pickles call this, so it must keep its name and its module.
    """
    memory, dtype = _as_array(whole), np.lib.format.descr_to_dtype(dtype)
    if dtype.hasobject or memory.dtype.hasobject:
        raise ValueError("an array of objects can't be a view")
    view = np.ndarray(shape, dtype, memory, offset, strides)
    if as_tensor and is_tensor(whole) and view.dtype == memory.dtype:  # Torch then knows its base.
        steps, first = [step // view.itemsize for step in strides], offset // view.itemsize
        return whole.as_strided(shape, steps, whole.storage_offset() + first)
    return _as_tensor(view) if as_tensor else view


def may_overlap(value: object) -> bool:
    """Whether it is a plain array of numbers, or a tensor that NumPy could share memory with."""
    if type(value) is np.ndarray:
        return bool(value.size) and not value.dtype.hasobject
    if not is_tensor(value) or type(value).__name__ != "Tensor" or value.requires_grad:
        return False
    is_dense = value.is_cpu and str(value.layout) == "torch.strided" and not value.is_nested
    has_array_form = not (value.is_conj() or value.is_neg() or "bfloat" in str(value.dtype))
    return is_dense and has_array_form and value.numel() > 0


def _groups(held: Sequence[Any]) -> Iterator[list[Any]]:
    group: list[Any] = []
    end = 0
    for low, high, i in sorted((*_bounds(x), i) for i, x in enumerate(held)):
        if low >= end and group:
            yield group
            group = []
        group.append(held[i])
        end = max(end, high)
    yield group


def _bounds(value: Any) -> tuple[int, int]:
    if not is_tensor(value):
        return byte_bounds(value)
    last = sum((size - 1) * step for size, step in zip(value.shape, value.stride(), strict=True))
    return value.data_ptr(), value.data_ptr() + (last + 1) * value.element_size()


def _owns_memory(value: Any) -> bool:
    return (value._base if is_tensor(value) else value.base) is None


def _as_array(value: Any) -> np.ndarray:
    return value.numpy() if is_tensor(value) else value


def _as_tensor(array: np.ndarray) -> object:
    import torch

    return torch.from_numpy(array)
