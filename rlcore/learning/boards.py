"""A network for OpenSpiel's Connect Four board."""

import itertools

import torch
from torch import Tensor, nn

_ROWS, _COLUMNS = 6, 7
_WIDTH = 48
_KINDS = 7  # An open line is empty, or holds one to three stones of one player.


def _lines() -> Tensor:
    """A row for each of the 69 lines of four, with ones at its cells."""
    lines = []
    starts = itertools.product(range(_ROWS), range(_COLUMNS), [(0, 1), (1, 0), (1, 1), (1, -1)])
    for row, column, (up, right) in starts:
        if row + 3 * up < _ROWS and 0 <= column + 3 * right < _COLUMNS:
            lines.append([(row + i * up) * _COLUMNS + column + i * right for i in range(4)])
    return torch.zeros(len(lines), _ROWS * _COLUMNS).scatter(1, torch.tensor(lines), 1.0)


class ColumnScorer(nn.Module):
    """One small network scores every column, so what it learns in one holds in all.

    It is given the number of open lines of each kind through the cell where a stone would land and
    through the two above it, and the row. What those are worth is learned. A plain network on the
    cells learns the openings of its own league instead, and loses to search.
    """

    lines: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("lines", _lines(), persistent=False)
        self.score = nn.Sequential(
            nn.Linear(3 * _KINDS + _ROWS + 1, _WIDTH), nn.ReLU(), nn.Linear(_WIDTH, 1)
        )

    def forward(self, board: Tensor) -> Tensor:
        first, second, empty = board.chunk(3, dim=1)  # Each goes row by row, from the bottom.
        behind = (first - second).sum(1, keepdim=True)  # 1 if the second player is to move.
        own = torch.lerp(first, second, behind) @ self.lines.T
        other = (1 - empty) @ self.lines.T - own
        kinds = [(own == n) & (other == 0) for n in range(4)]
        kinds += [(other == n) & (own == 0) for n in range(1, 4)]
        counts = (torch.stack(kinds, 1).float() @ self.lines).reshape(-1, _KINDS, _ROWS, _COLUMNS)
        free = empty.reshape(-1, 1, _ROWS, _COLUMNS)
        landing = free - _raised(free, 1)
        cells = [(counts * _raised(landing, n)).sum(2) for n in range(3)]
        seat = behind.unsqueeze(2).expand(-1, 1, _COLUMNS)
        scores: Tensor = self.score(torch.cat([*cells, landing[:, 0], seat], 1).transpose(1, 2))
        return scores.squeeze(2)


def _raised(planes: Tensor, rows: int) -> Tensor:
    return nn.functional.pad(planes, (0, 0, rows, 0))[:, :, :_ROWS]
