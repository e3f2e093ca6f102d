"""A dict of arrays as a dict for each lane, split only when someone asks."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from rlcore._persist.names import stored
from rlcore.envs.vector.devices import on_host, to_numpy

_LONGEST_CHAIN = 8


@stored("info", "n", tag="_Infos")
@dataclasses.dataclass(eq=False)
class Infos(Sequence[Any]):
    """One step's infos, from a dict of arrays or tensors in Gymnasium's vector format."""

    info: dict[str, Any]
    n: int
    _unsaved = ("_split",)

    def __len__(self) -> int:
        return self.n

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Sequence) and list(self) == list(other)

    def __getitem__(self, lane: int) -> Any:  # type: ignore[override]
        if not is_split(self):
            vars(self).update(info=on_host(self.info), _split={})
        split = vars(self)["_split"]  # It is kept, since users may add to a lane's dict.
        if (lane := range(self.n)[lane]) not in split:
            split[lane] = self._of(lane)
        return split[lane]

    def _of(self, lane: int) -> dict[str, Any]:
        info, found = self.info, {}
        for key, value in info.items():
            is_flag = str(key).startswith("_") and key[1:] in info
            is_absent = f"_{key}" in info and not info[f"_{key}"][lane]
            if is_flag or is_absent or key in ("final_obs", "final_info"):
                continue
            if isinstance(value, dict):
                value = Infos(value, self.n)[lane]
            elif isinstance(value, list | tuple):
                value = value[lane] if len(value) == self.n else value
            elif np.shape(value)[:1] == (self.n,):
                value = value[lane]
            found[key] = value
        return found


def is_split(infos: Infos) -> bool:
    """Whether someone has been given a lane's dict, and so may have changed it."""
    return "_split" in vars(infos)


@stored("lanes", "new", "old", tag="_Mixed")
@dataclasses.dataclass(eq=False)
class MixedInfos(Sequence[Any]):
    """`new` in the marked lanes and `old` in the others."""

    lanes: np.ndarray
    new: Sequence[Any]
    old: Sequence[Any]

    def __len__(self) -> int:
        return len(self.lanes)

    __eq__ = Infos.__eq__

    def __getitem__(self, lane: int) -> Any:  # type: ignore[override]
        return (self.new if self.lanes[lane] else self.old)[lane]


def mixed_infos(lanes: np.ndarray, new: Sequence[Any], old: Sequence[Any]) -> MixedInfos:
    """`MixedInfos`, which never grows into a long chain of earlier ones."""
    link, length = old, 0
    while isinstance(link, MixedInfos):
        link, length = link.old, length + 1
    return MixedInfos(lanes, new, list(old) if length >= _LONGEST_CHAIN else old)


def entries_of(infos: Sequence[Any], key: str, lanes: Sequence[int]) -> list[Any]:
    """Some lanes' entries under `key`, with None where there is none. Arrays are read whole."""
    if isinstance(infos, MixedInfos):
        old, new = entries_of(infos.old, key, lanes), entries_of(infos.new, key, lanes)
        return [(new if infos.lanes[lane] else old)[i] for i, lane in enumerate(lanes)]
    if isinstance(infos, Infos):
        column = to_numpy(infos.info.get(key, np.full(infos.n, None)))
        if isinstance(column, np.ndarray) and column.shape == (infos.n,):
            column = np.where(to_numpy(infos.info.get(f"_{key}", True)), column, np.array(None))
            split = vars(infos).get("_split", {})
            return [split[lane].get(key) if lane in split else column[lane] for lane in lanes]
    chosen = [infos[lane] for lane in lanes]
    return [i.get(key) if type(i) is dict or isinstance(i, Mapping) else None for i in chosen]
