"""Linking each transition to the one that continues its episode."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Mapping, Sequence

import numpy as np

_FEW = 12
"""Up to this many rows are quicker in a loop than in arrays."""


class Links:
    """Keeps the latest row of each stream's open episode. A stream is one lane and player.

    Args:
        latest: Those rows, by stream.
    """

    def __init__(self, latest: Mapping[Hashable, int] | None = None) -> None:
        self._latest = dict(latest or {})
        # The rows of many lanes stay in an array for as long as the same lanes keep coming.
        self._lanes: Sequence[Hashable] = ()
        self._places: dict[Hashable, int] = {}
        self._rows = np.zeros(0, np.int64)

    def link(
        self, streams: Sequence[Hashable], first: int, ended: np.ndarray
    ) -> list[int] | np.ndarray:
        """For new rows, numbered from `first`: the row that each continues, or -1."""
        if streams is not self._lanes and type(streams) is tuple and len(streams) > _FEW:
            self._hold_in_array(streams)
        if streams is self._lanes:
            rows = np.arange(first, first + len(streams))
            previous, self._rows = self._rows, np.where(ended, -1, rows)
            return previous
        found = []
        for row, (stream, ends) in enumerate(zip(streams, ended.tolist(), strict=True), first):
            found.append(self.link_one(stream, -1 if ends else row))
        return found

    def link_one(self, stream: Hashable, row: int) -> int:
        """Make `row` the stream's latest, or with -1 close its episode. Return the one before."""
        if self._places and (place := self._places.get(stream)) is not None:
            previous, self._rows[place] = self._rows.item(place), row
            return previous
        previous = self._latest.pop(stream, -1)
        if row >= 0:
            self._latest[stream] = row
        return previous

    def _hold_in_array(self, streams: Sequence[Hashable]) -> None:
        if len(places := {stream: place for place, stream in enumerate(streams)}) == len(streams):
            self._latest, self._lanes, self._places = self.latest(), streams, places
            self._rows = np.array([self._latest.pop(stream, -1) for stream in streams], np.int64)

    def close(self, streams: Iterable[Hashable] | None = None) -> list[int]:
        """Close the open episodes of some streams, or of all. Return their latest rows."""
        chosen = self.latest() if streams is None else streams
        return [row for stream in chosen if (row := self.link_one(stream, -1)) >= 0]

    def latest(self) -> dict[Hashable, int]:
        """The latest row of each open episode, in the order of the rows."""
        pairs = [*self._latest.items(), *zip(self._lanes, self._rows.tolist(), strict=True)]
        return {stream: row for stream, row in sorted(pairs, key=lambda pair: pair[1]) if row >= 0}
