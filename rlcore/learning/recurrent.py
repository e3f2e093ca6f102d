"""Networks with a memory, which take one step at a time or whole sequences."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from rlcore._base.trees import Arrays
from rlcore.learning.layers import Dense
from rlcore.learning.networks import Network


class Sequences(NamedTuple):
    """Each row's step and sequence, and each sequence's first row."""

    steps: Tensor
    members: Tensor
    firsts: Tensor


def chains_of(followers: np.ndarray) -> list[np.ndarray]:
    """Group a rollout's rows into the unbroken stretches of its episodes."""
    chains: list[list[int]] = []
    awaited: dict[int, list[int]] = {}
    for row, follower in enumerate(followers.tolist()):
        if (chain := awaited.pop(row, None)) is None:
            chains.append(chain := [])
        chain.append(row)
        awaited[follower] = chain
        awaited.pop(-1, None)
    return [np.array(chain) for chain in chains]


def sequences_in(rows: np.ndarray, followers: np.ndarray) -> tuple[np.ndarray, ...]:
    """The fields of `Sequences`, for rows in which each stretch stands together and in order."""
    starts = np.concatenate([[True], followers[rows[:-1]] != rows[1:]])
    members, firsts = starts.cumsum() - 1, np.flatnonzero(starts)
    return np.arange(len(rows)) - firsts[members], members, firsts


class Cell(nn.Module):
    """An LSTM (Hochreiter and Schmidhuber 1997) or a GRU (Cho et al. 2014), as torch has them.

    Attributes:
        memory_size: The length of its memory, which starts with its latest output.
    """

    def __init__(self, kind: str, width: int) -> None:
        super().__init__()
        self.is_lstm, self.width = kind == "lstm", width
        self.memory_size = width * (2 if self.is_lstm else 1)
        gates = width * (4 if self.is_lstm else 3)
        # The second gate says how much is kept. With a bias of 0, a cue would halve at each step
        # and leave almost no gradient to learn from, so the units start with longer spans.
        bias = np.zeros(gates)
        if self.is_lstm:
            bias[width : 2 * width] = np.linspace(0, 4, width)
        else:  # A GRU takes in only as much as it forgets, so it also keeps by its reset gate.
            bias[:width], bias[width : 2 * width] = 2, np.linspace(0, 2, width)
        self.of_input = Network(Dense(width, gates, 1.0, bias))
        self.of_memory = Network(Dense(width, gates, 1.0))

    def forward(self, x: Tensor, memory: Tensor) -> Tensor:
        """The memory after one step."""
        gates = self.of_input(x), self.of_memory(memory[:, : self.width])
        return torch.cat(self._next(*gates, memory, torch.tanh), dim=1)

    def infer(self, x: np.ndarray, memory: np.ndarray) -> np.ndarray | None:
        """`forward` in NumPy, or None if it needs torch."""
        new, old = self.of_input.infer(x), self.of_memory.infer(memory[:, : self.width])
        if new is None or old is None:
            return None
        return np.concatenate(self._next(new, old, memory, np.tanh), axis=1)

    def _next(self, new: Any, old: Any, memory: Any, tanh: Callable[[Any], Any]) -> list[Any]:
        n, both = self.width, new + old
        gates = 0.5 + 0.5 * tanh(0.5 * both)  # The sigmoid.
        if self.is_lstm:
            cell = gates[:, n : 2 * n] * memory[:, n:] + gates[:, :n] * tanh(both[:, 2 * n : 3 * n])
            return [gates[:, 3 * n :] * tanh(cell), cell]
        candidate = tanh(new[:, 2 * n :] + gates[:, :n] * old[:, 2 * n :])
        return [candidate + gates[:, n : 2 * n] * (memory - candidate)]

    def along(self, x: Tensor, memory: Tensor, sequences: Sequences) -> Tensor:
        """Each row's output, when each sequence starts from its first row's memory."""
        places = sequences.steps, sequences.members
        shape = int(sequences.steps.max()) + 1, len(sequences.firsts), self.width
        padded, start = x.new_zeros(shape).index_put(places, x), memory[sequences.firsts][None]
        new, old = self.of_input[0], self.of_memory[0]
        rest = [new.weight, old.weight, new.bias, old.bias], True, 1, 0.0, True, False, False
        # cuDNN would copy the weights at each call, and warn of it. `cudnn.flags` is of no use, as
        # it raises once a user has set `fp32_precision`.
        was_enabled = torch.backends.cudnn.enabled
        torch._C._set_cudnn_enabled(False)
        try:
            if self.is_lstm:
                halves = [half.contiguous() for half in start.chunk(2, dim=2)]
                return torch.lstm(padded, halves, *rest)[0][places]
            return torch.gru(padded, start, *rest)[0][places]
        finally:
            torch._C._set_cudnn_enabled(was_enabled)


class RecurrentNetwork(nn.Module):
    """Layers, then a memory, then more layers. It gives its outputs and the next memory."""

    def __init__(self, before: Network, cell: Cell, after: Network) -> None:
        super().__init__()
        self.before, self.cell, self.after = before, cell, after
        self.memory_size = cell.memory_size

    def forward(self, x: object, memory: Tensor) -> tuple[Tensor, Tensor]:
        memory = self.cell(self.before(x), memory)
        return self.after(memory[:, : self.cell.width]), memory

    def infer(self, x: Arrays, memory: np.ndarray) -> tuple[np.ndarray, np.ndarray] | None:
        """`forward` in NumPy, or None if it needs torch."""
        features = self.before.infer(x)
        following = None if features is None else self.cell.infer(features, memory)
        if following is None:
            return None
        outputs = self.after.infer(following[:, : self.cell.width])
        return None if outputs is None else (outputs, following)
