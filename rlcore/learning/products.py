"""How matrix products are done: in which precision, and by which code.

The choice depends on the processor's model and never on timing, so that one seed fixes a run.
"""

from __future__ import annotations

import contextlib
import functools
import re
from collections.abc import Callable
from contextvars import ContextVar
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

WIDE = 32
"""Below this width, a product costs less than converting its factors would."""
_THIN = 8
_ZEN_5 = 26
_IN_CACHE = 2**17
"""The most entries in a right factor, since it is read again for each group of rows."""

in_bf16: ContextVar[bool] = ContextVar("in_bf16", default=False)
"""Set during the updates of a learner with `precision="bf16"`."""


@functools.cache
def _processor() -> str:
    """Linux's description of the first core; empty elsewhere."""
    with contextlib.suppress(OSError):
        return Path("/proc/cpuinfo").read_text().partition("\n\n")[0]
    return ""


def has_bf16(device: torch.device) -> bool:
    """Whether the device multiplies in bfloat16 itself. Emulating that is slower than float32."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device)[0] >= 8
    return device.type == "cpu" and bool(re.search(r"\b(avx512_|amx_)?bf16\b", _processor()))


def prefers_sums() -> bool:
    """Whether this is AMD's Zen 5 or later, where torch's products use half of each vector."""
    family = re.search(r"cpu family\s*: (\d+)", _processor())
    is_new = "AuthenticAMD" in _processor() and family is not None and int(family[1]) >= _ZEN_5
    return is_new and torch.backends.cpu.get_cpu_capability() == "AVX512"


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
    if columns <= _THIN < rows and a.stride(-2) == 1:  # A first layer's gradient.
        return (torch.mm if a.ndim == 2 else torch.bmm)(b.mT, a.mT).mT.contiguous()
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
    """The replacements for torch's matrix products in a trace."""
    aten = torch.ops.aten
    plain = dict.fromkeys((aten.mm.default, aten.bmm.default), _product)
    return plain | dict.fromkeys((aten.addmm.default, aten.baddbmm.default), _product_then_bias)
