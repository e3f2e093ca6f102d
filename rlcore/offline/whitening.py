"""Inputs for states whose columns nearly repeat each other, as a reading and its history do."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from rlcore.data.framing import Framing

# What matters in a history is small differences between large columns. They are brought up to the
# columns' own size, but by no more than 1 / sqrt(_FLOOR), or noise would be too.
_FLOOR, _CLIP = 0.01, 10.0
_ROUNDING = 1e-9  # A variance this small is that of columns which follow exactly from others.
_MOST_ROWS, _MOST_MIXED = 100_000, 1_024


class Whitening(nn.Module):
    """Standardises flat rows and decorrelates their columns. A constant column gives 0."""

    mean: Tensor
    gain: Tensor
    mixing: Tensor
    in_numpy = True
    normalizes = False  # It is fitted once, and not by `observe`.

    def __init__(self, size: int) -> None:
        super().__init__()
        self.mixes = size <= _MOST_MIXED
        self.register_buffer("mean", torch.zeros(size))
        self.register_buffer("gain", torch.ones(size))
        self.register_buffer("mixing", torch.eye(size * self.mixes))

    def fit(self, rows: np.ndarray, framing: Framing | None, doubting: bool = False) -> None:
        """Take the statistics of these rows, which begin with states.

        A column that never varied is scaled to 0. So is the history of a column that was constant
        within each episode, as a set point may be.

        Args:
            doubting: Keep the other differences that never varied, for an ensemble to disagree on.
        """
        varies = rows.max(0) > rows.min(0)
        if framing is not None and (n := framing.width) < (end := framing.readings_end):
            moves = [(rows[:, at : at + n] != rows[:, :n]).any(0) for at in range(n, end, n)]
            varies[n:end] &= np.concatenate(moves)
        mean, deviation = rows.mean(0, dtype=float), rows.std(0, dtype=float)
        gain = varies / np.where(varies, deviation, 1)
        self.mean.copy_(torch.from_numpy(mean))
        self.gain.copy_(torch.from_numpy(gain))
        if self.mixes:
            scaled = (rows[:: -(-len(rows) // _MOST_ROWS)] - mean) * gain
            sizes, axes = np.linalg.eigh(scaled.T @ scaled / len(scaled))
            gains = (doubting | (sizes > _ROUNDING)) / np.sqrt(sizes.clip(0) + _FLOOR)
            self.mixing.copy_(torch.from_numpy(axes * gains @ axes.T))

    def observe(self, observations: object) -> None:
        """Do nothing, since only `fit` sets the statistics."""

    def forward(self, x: Tensor) -> Tensor:
        """Scale and clip."""
        return self.unclipped(x).clamp(-_CLIP, _CLIP)

    def unclipped(self, x: Tensor) -> Tensor:
        """Scale."""
        scaled = (x.float() - self.mean) * self.gain
        return scaled @ self.mixing if self.mixes else scaled

    def infer(self, x: np.ndarray) -> np.ndarray:
        """`forward`, in NumPy."""
        buffers: Any = self._buffers.values()
        mean, gain, mixing = (buffer.numpy() for buffer in buffers)
        scaled = (np.asarray(x, np.float32) - mean) * gain
        return np.asarray((scaled @ mixing if self.mixes else scaled).clip(-_CLIP, _CLIP))
