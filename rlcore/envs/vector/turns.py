"""The backend for separate games whose players take turns, so that each has its player to move."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from rlcore._base import trees
from rlcore.envs import spaces
from rlcore.envs.base import Player
from rlcore.envs.vector.batch import Columns, LaneBatch, all_legal, legal_column
from rlcore.envs.vector.driver import Observed, Report
from rlcore.envs.vector.separate import SeparateBackend
from rlcore.envs.vector.workers import LocalPool, RemotePool


class TurnsBackend(SeparateBackend):
    """Where the players' spaces are equal, it stacks all seats at once, in one table."""

    takes_turns = True
    _unsaved = ("_blank_table",)

    def _updated(self, old: Any, lanes: list[int], reports: list[Report]) -> LaneBatch:
        if not lanes:
            return old  # type: ignore[no-any-return]
        seen, paid, ends, _, turns, since_move = zip(*reports, strict=True)
        if (table := self._table_of(seen, paid, ends)) is None:
            batch = super()._updated(old, lanes, reports)
        else:
            count = len(players := self.spaces.actions)
            if len(lanes) < self.n:
                seats = [lane * count + index for lane in lanes for index in range(count)]
                table = old.table.with_rows(seats, table)
            columns = {p: table.rows(slice(i, None, count)) for i, p in enumerate(players)}
            batch = LaneBatch(columns, self._global_states(old, lanes, reports))
            batch.table = table
        batch.turns = self._merged_rows(old, "turns", lanes, np.fromiter(turns, int, len(lanes)))
        batch.since_move = self._merged_rows(old, "since_move", lanes, _matrix(since_move))
        batch.is_whole = False
        return batch

    def _table_of(
        self,
        seen: Sequence[list[Observed | None]],
        paid: Sequence[list[float]],
        ends: Sequence[bytes],
    ) -> Columns | None:
        """Columns with a row for each seat, lane by lane. None if the states don't fit in one."""
        seats = [*itertools.chain.from_iterable(seen)]
        size, places = len(seats), [*itertools.compress(itertools.count(), seats)]
        if not places or self._blank_table is None:
            return None
        state, legal, info = zip(*filter(None, seats), strict=True)
        rows, player = np.fromiter(places, int, len(places)), next(iter(self.spaces.actions))

        def among_blanks(blanks: np.ndarray, some: np.ndarray) -> np.ndarray:
            (whole := blanks[:size].copy())[rows] = some
            if some.shape[1:] != whole.shape[1:]:
                raise ValueError("The states have another shape, and were broadcast.")
            return whole

        try:
            states = spaces.stack(self.spaces.states[player], state)
            states = trees.tree_map(among_blanks, self._blank_table, states)
        except (TypeError, ValueError, KeyError, IndexError):
            return None
        if (sets := legal_column(self.spaces.actions[player], legal)) is not None:
            sets = among_blanks(all_legal(sets, size), sets)
        infos: list[Any] = [{}] * size
        for place, own in itertools.compress(zip(places, info, strict=True), info):
            infos[place] = own
        ended, cut, playing = np.frombuffer(b"".join(ends), bool).reshape(size, 3).T.copy()
        return Columns(states, _matrix(paid).ravel(), ended, cut, playing, sets, infos)

    @functools.cached_property
    def _blank_table(self) -> Any:
        """A placeholder state for each seat, or None if the players' spaces differ."""
        if not self.spaces.are_alike:
            return None
        space, seats = next(iter(self.spaces.states.values())), self.n * len(self.spaces.states)
        return spaces.stack(space, [spaces.placeholder(space)] * seats)

    def _unpaid(self, batch: LaneBatch, lanes: np.ndarray) -> LaneBatch:
        since_move = batch.since_move.copy()
        since_move[lanes, batch.turns[lanes]] = 0.0
        return super()._unpaid(batch, lanes).replace(since_move=since_move)

    def completed(self, batch: LaneBatch) -> LaneBatch:
        columns = dict(batch.columns)
        by_player = zip(*self._send("observe_all"), strict=True)
        for (player, own), seen in zip(batch.columns.items(), by_player, strict=True):
            # A lane that has been cut off keeps what it showed then.
            if lanes := [lane for lane in own.playing.nonzero()[0].tolist() if seen[lane]]:
                state, legal, info = self._observed(player, lanes, [seen[lane] for lane in lanes])
                new = own.rows(np.array(lanes)).replace(state=state, legal=legal, info=info)
                columns[player] = own.with_rows(lanes, new)
        return batch.replace(columns=columns, is_whole=True)

    def head_start(self, lane: int, player: Player) -> float:
        paid: float = self._send("head_start", player, lanes=[lane])[0]
        return paid


def _matrix(rows: Sequence[list[float]]) -> np.ndarray:
    numbers = np.fromiter(itertools.chain.from_iterable(rows), float, len(rows) * len(rows[0]))
    return numbers.reshape(len(rows), -1)


def backend_for(pool: LocalPool | RemotePool, n: int) -> SeparateBackend:
    """The backend for a pool of `n` drivers."""
    return (TurnsBackend if pool.send("takes_turns", [(0, ())])[0] else SeparateBackend)(pool, n)
