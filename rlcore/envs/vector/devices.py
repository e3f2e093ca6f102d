"""Moving values between NumPy and a torch device. Torch is imported only when it is needed."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from rlcore._base import trees
from rlcore._base.checks import UsageError
from rlcore._persist.values import is_tensor

if TYPE_CHECKING:
    from torch import device as Device


def torch_device(name: str | Device) -> Device:
    """The device of that name, having checked that it works. "auto" is a GPU if there is one."""
    import torch

    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        return torch.zeros(1, device=torch.device(name)).device
    except (RuntimeError, AssertionError, TypeError, ImportError) as error:
        reason = str(error).partition("\n")[0]
        raise UsageError(f'The device {name!r} is not available ({reason}). Use "cpu".') from None


def to_numpy(value: object) -> Any:
    """A torch tensor as an array, which may share its memory. Anything else is left as it is."""
    if type(value) is np.ndarray or not is_tensor(value):
        return value
    tensor = value.detach().cpu()
    return (tensor.float() if str(tensor.dtype) == "torch.bfloat16" else tensor).numpy()


def on_host(tree: object) -> Any:
    """`to_numpy` of each leaf."""
    has_tensors = type(tree) is not np.ndarray and any(map(is_tensor, trees.leaves(tree)))
    return trees.tree_map(to_numpy, tree) if has_tensors else tree


def to_tensor(value: object, device: Device, dtype: np.dtype[Any] | None = None) -> Any:
    """Numbers as a tensor on `device`. Anything else, such as a listed action, is left as it is.

    NumPy's float64 becomes float32 unless `dtype` asks for it, since some devices have no other.
    """
    import torch

    if dtype is None and type(value) is torch.Tensor and value.device == device:
        return value
    if not is_tensor(value):
        if (array := np.asarray(value)).dtype.kind not in "biuf":
            return value
        usual = np.float32 if array.dtype == float else array.dtype
        value = torch.from_numpy(np.array(array, usual if dtype is None else dtype, order="C"))
    return value.to(device, None if dtype is None else getattr(torch, dtype.name))
