"""Quicker ways to do some of torch's operations on a CPU.

The choice depends on shapes and on the processor's model, and never on timing, so that one seed
fixes a run.
"""

from __future__ import annotations

import contextlib
import functools
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

aten = torch.ops.aten
_THIN = 8
_LARGE_PRODUCT = 2**21
"""With fewer multiplications, setting oneDNN up costs more than it saves."""
_ZEN_5 = 26
_IN_CACHE = 2**17
"""The most entries in a right factor, since it is read again for each group of rows."""


@functools.cache
def processor() -> str:
    """Linux's description of the first core; empty elsewhere."""
    with contextlib.suppress(OSError):
        return Path("/proc/cpuinfo").read_text().partition("\n\n")[0]
    return ""


@functools.cache
def prefers_onednn() -> bool:
    """Whether this is an AMD processor with AVX-512, of which torch's products use half."""
    is_wide = torch.backends.cpu.get_cpu_capability() == "AVX512"
    return "AuthenticAMD" in processor() and is_wide and torch.backends.mkldnn.is_available()  # type: ignore[no-untyped-call]


def prefers_sums() -> bool:
    """Whether compiled sums beat torch's products, as they do from AMD's Zen 5 on."""
    family = re.search(r"cpu family\s*: (\d+)", processor())
    return prefers_onednn() and family is not None and int(family[1]) >= _ZEN_5


def onednn_product(*factors: Tensor) -> Tensor:
    """`mm`, `addmm`, `bmm` or `baddbmm`, by oneDNN. A bias has one row for all."""
    *bias, a, b = factors
    if a.ndim == 3:
        members = zip(*(x.expand(len(a), -1, -1) for x in factors), strict=True)
        return torch.stack([onednn_product(*member) for member in members])
    row, weight = bias[0].flatten().contiguous() if bias else None, b.t()
    if not (b.is_contiguous() or weight.is_contiguous()):
        weight = b.contiguous().t()
    return torch.ops.mkldnn._linear_pointwise.default._op(a, weight, row, "none", [], "")  # type: ignore[no-any-return]


def turned_product(a: Tensor, b: Tensor) -> Tensor:
    """`a @ b` by its transpose, which is several times quicker for a first layer's gradient."""
    return (torch.mm if a.ndim == 2 else torch.bmm)(b.mT, a.mT).mT.contiguous()


def _is_turned(a: Tensor, b: Tensor) -> bool:
    return b.shape[-1] <= _THIN < a.shape[-2] and a.stride(-2) == 1


def numpy_tanh(x: Tensor) -> Tensor:
    """NumPy's is up to ten times quicker than torch's."""
    result = torch.empty_like(x)
    np.tanh(torch._C.TensorBase.numpy(x.detach()), out=torch._C.TensorBase.numpy(result))
    return result


_PRODUCTS = {aten.mm.default, aten.bmm.default, aten.addmm.default, aten.baddbmm.default}


def quicker(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """What does the work of `op` on arguments of these shapes most quickly."""
    if (op not in _PRODUCTS and op is not aten.tanh.default) or kwargs:
        return op
    if not all(type(x) in (Tensor, torch.nn.Parameter) and _is_dense_float(x) for x in args):
        return op
    if op is aten.tanh.default:
        return numpy_tanh if args[0].numel() >= 4096 else op
    *bias, a, b = args
    if not bias and _is_turned(a, b):
        return turned_product
    (rows, inner), columns = a.shape[-2:], b.shape[-1]
    is_large = rows * inner * columns >= _LARGE_PRODUCT and min(rows, inner, columns) > _THIN
    has_rows = any(x.shape[-2:] not in ((columns,), (1, columns)) for x in bias)
    return onednn_product if is_large and not has_rows and prefers_onednn() else op


def _is_dense_float(x: Tensor) -> bool:
    return x.is_cpu and x.dtype is torch.float32 and x.layout is torch.strided


class QuickKernels(TorchDispatchMode):  # type: ignore[no-untyped-call]
    """Within it, each operation is done by `quicker`. That adds some microseconds to each."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Otherwise the first operation would import the compiler, for two seconds.

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return quicker(op, args, kwargs)(*args, **kwargs or {})


def _stored(x: Tensor, in_rows: bool = True) -> Tensor:
    """Make Inductor keep `x` in memory. Otherwise it would compute it again in each sum."""
    from torch._inductor.inductor_prims import force_stride_order

    is_transposed = not in_rows and x.mT.is_contiguous() and not x.is_contiguous()
    stride = x.stride() if is_transposed else torch.empty(x.shape, device="meta").stride()
    return force_stride_order(x, stride)  # type: ignore[no-any-return]


def _product(a: Tensor, b: Tensor) -> Any:
    """A quicker form of `a @ b` for a compiled graph, or NotImplemented.

    Inductor fuses the sums for several rows into one loop, which loads each part of `b` once.
    """
    (rows, inner), columns = a.shape[-2:], b.shape[-1]
    if not a.is_cpu or a.dtype != torch.float32:
        return NotImplemented
    if _is_turned(a, b):
        return turned_product(a, b)
    if not prefers_sums() or inner * columns > _IN_CACHE:
        return NotImplemented
    together = 1 if min(inner, columns) <= _THIN else max(n for n in range(1, 9) if not rows % n)
    if together < 4 and min(rows, inner, columns) > _THIN:  # Each sum would wait for its last term.
        return NotImplemented
    if columns <= _THIN:
        return (_stored(a).unsqueeze(-2) * _stored(b.mT).unsqueeze(-3)).sum(-1)
    a, b = _stored(a, in_rows=False), _stored(b).unsqueeze(-3)
    sums = [(a[..., row::together, :, None] * b).sum(-2) for row in range(together)]
    return torch.stack(sums, -2).flatten(-3, -2)


def _product_then_bias(bias: Tensor, a: Tensor, b: Tensor, **scales: float) -> Any:
    """Add the bias separately, so that it fuses with the activation that follows."""
    return NotImplemented if scales else (torch.mm if a.ndim == 2 else torch.bmm)(a, b) + bias


def decompositions() -> dict[Any, Callable[..., Any]]:
    """The replacements for torch's matrix products in a compiled record."""
    plain = dict.fromkeys((aten.mm.default, aten.bmm.default), _product)
    return plain | dict.fromkeys((aten.addmm.default, aten.baddbmm.default), _product_then_bias)
