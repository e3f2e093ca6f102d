"""Whether matrix products are done in bfloat16."""

from __future__ import annotations

import re
from contextvars import ContextVar

import torch

from rlcore._programs.kernels import processor

WIDE = 32
"""Below this width, a product costs less than converting its factors would."""

in_bf16: ContextVar[bool] = ContextVar("in_bf16", default=False)
"""Set during the updates of a learner with `precision="bf16"`."""


def has_bf16(device: torch.device) -> bool:
    """Whether the device multiplies in bfloat16 itself. Emulating that is slower than float32."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device)[0] >= 8
    return device.type == "cpu" and bool(re.search(r"\b(avx512_|amx_)?bf16\b", processor()))
