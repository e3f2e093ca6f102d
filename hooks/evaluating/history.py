"""The records of an `Evaluate`: finding the best, and storing many quickly."""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np


@dataclasses.dataclass(frozen=True)
class EvaluationRecord:
    """One entry of `Evaluate.history`.

    For a game with neither `player=` nor `score=`, `score` is None. With no `player=`, `mean`,
    `std` and `returns` are dicts by player.
    """

    step: int
    score: Any
    mean: Any
    std: Any
    returns: Any
    lengths: list[int]


class Leader:
    """Finds the best record of a growing history, looking at each once."""

    def __init__(self) -> None:
        self._seen = 0
        self._last: EvaluationRecord | None = None
        self._best: EvaluationRecord | None = None

    def of(self, history: Sequence[EvaluationRecord]) -> EvaluationRecord | None:
        """The first record with the top score."""
        if not 0 < self._seen <= len(history) or history[self._seen - 1] is not self._last:
            self._seen, self._best = 0, None
        for record in history[self._seen :]:
            self._seen, self._last = self._seen + 1, record
            if record.score is not None and not math.isnan(record.score):
                if self._best is None or record.score > self._best.score:
                    self._best = record
        return self._best


_BY_PLAYER = ("mean", "std", "returns")


def packed(history: Sequence[EvaluationRecord]) -> list[Any]:
    """Pack the records into arrays, with one table for each series of records of one shape."""
    if not {EvaluationRecord}.issuperset(map(type, history)):  # A subclass keeps its own.
        return list(history)
    tables = []
    for (players, is_scored, _), group in itertools.groupby(history, _shape):
        records = list(group)
        table: dict[str, Any] = {"players": players}
        for name in ("step", "lengths", *["score"] * is_scored, *_BY_PLAYER):
            column = [getattr(record, name) for record in records]
            by_player = players and name in _BY_PLAYER
            table[name] = np.array([list(c.values()) for c in column] if by_player else column)
        tables.append(table)
    return tables


def _shape(record: EvaluationRecord) -> tuple[tuple[object, ...], bool, int]:
    players = tuple(record.mean) if isinstance(record.mean, dict) else ()
    return players, record.score is not None, len(record.lengths)


def unpacked(tables: Sequence[Any]) -> list[EvaluationRecord]:
    """The records that `packed` was given, or that were stored one by one."""
    history: list[Any] = []
    for table in tables:
        if not isinstance(table, dict) or "players" not in table:
            history.append(table)
            continue
        players = table["players"]
        columns = {name: array.tolist() for name, array in table.items() if name != "players"}
        for name in _BY_PLAYER if players else ():
            columns[name] = [dict(zip(players, row, strict=True)) for row in columns[name]]
        columns.setdefault("score", [None] * len(columns["step"]))
        history += map(
            EvaluationRecord, *(columns[f.name] for f in dataclasses.fields(EvaluationRecord))
        )
    return history
