"""`TensorEnv`: a simulator that holds all its lanes in torch tensors on one device."""

from __future__ import annotations

from typing import TYPE_CHECKING, ClassVar

import numpy as np

from rlcore._base import seeds
from rlcore._base.checks import UsageTypeError
from rlcore._persist.names import stored
from rlcore.envs.vector.arrays import ArrayBackend, ArrayEnv
from rlcore.envs.vector.batch import LaneBatch
from rlcore.envs.vector.devices import to_tensor, torch_device

if TYPE_CHECKING:
    import torch


@stored("generator")
class TensorEnv(ArrayEnv):
    """An `ArrayEnv` whose `act(action)` and `reset(lanes)` get tensors on its `device`.

    Its queries return tensors, which stay on the device. Hooks get NumPy copies when they ask.

    Attributes:
        device: Where its tensors live.
        generator: The `torch.Generator` to draw all randomness from, so that one seed fixes a run.
    """

    _unsaved: ClassVar[tuple[str, ...]] = ("device",)

    def __init__(self, n: int, device: str | torch.device = "cpu") -> None:
        import torch

        super().__init__(n)
        self.device = torch_device(device)
        self.generator = torch.Generator(self.device).manual_seed(seeds.fresh())

    def _new_backend(self) -> ArrayBackend:
        if "generator" not in vars(self):
            name = type(self).__name__
            raise UsageTypeError(f"{name}.__init__ must call super().__init__(n, device) first.")
        return TensorBackend(self)


class TensorBackend(ArrayBackend):
    """Steps a `TensorEnv`."""

    device: torch.device

    def __init__(self, env: TensorEnv) -> None:
        super().__init__(env)
        self.device = env.device
        self.blank = self.blank.on(self.device)

    def seed(self, seed: int) -> None:
        self.env.generator.manual_seed(seeds.derive(seed, seeds.Stream.LANE))

    def reset(self, batch: LaneBatch | None, lanes: np.ndarray) -> LaneBatch:
        return super().reset(batch, to_tensor(lanes, self.device))
