"""Linking each transition to the one that continues its episode."""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Sequence

import numpy as np


def predecessors(
    latest: dict[Hashable, int], streams: Sequence[Hashable], first: int, ended: np.ndarray
) -> list[int]:
    """For new rows, numbered from `first`: the row that each continues, or -1.

    Args:
        latest: The last row of each stream's open episode. It is brought up to date.
    """
    if len(streams) > 8 and len(set(streams)) == len(streams):  # A quick path for many lanes.
        found = list(map(latest.pop, streams, itertools.repeat(-1)))
        rows = zip(streams, itertools.count(first))
        latest.update(itertools.compress(rows, np.logical_not(ended).tolist()))
        return found
    found = []
    for row, (stream, ends) in enumerate(zip(streams, ended.tolist(), strict=True), first):
        found.append(latest.pop(stream, -1))
        if not ends:
            latest[stream] = row
    return found
