"""Telling from a path which loader reads it, and from a header what its columns are for."""

from __future__ import annotations

import re

from rlcore._base import files
from rlcore._base.files import PathLike
from rlcore.offline.loaders.base import BaseBMLoader
from rlcore.offline.loaders.d4rl import D4rlDataLoader
from rlcore.offline.loaders.minari import MinariDataLoader, find_data

_UNIT = r"( ?[(\[].*[)\]])?"
_INDEX = r"s?([ _.\[]?\d+\]?|[ _.].+)?"
_USUAL_NAMES = {
    "time": rf"(time|time[ _]?stamp|date[ _]?time|date|time[ _](s|sec|ms)){_UNIT}",
    "episode": r"(episode|ep|batch|run|trial|traj|trajectory)([ _]?(id|no|number|index))?",
    "reward": rf"(rewards?|rew){_UNIT}",
    "done": r"(is[ _])?(dones?|terminals?|terminated|terminations?)",
    "timeout": r"(is[ _])?(timeouts?|truncated|truncations?)",
    "action": rf"(action|act){_INDEX}",
}


def benchmark_loader(source: PathLike, trust: bool = False) -> BaseBMLoader | None:
    """The loader for D4RL or Minari data; None for anything else, which is taken to be a log."""
    path = files.as_path("The data's path", source)
    is_log = path.is_file() and path.name not in ("main_data.hdf5", "metadata.json")
    is_id = not path.exists() and re.search(r"-v\d+$", path.name)
    if not is_log and (is_id or find_data(path)):
        return MinariDataLoader(source, trust=trust)
    if path.suffix.lower() in (".h5", ".hdf5", ".hdf"):
        return D4rlDataLoader(path)
    if path.is_file():
        with path.open("rb") as file:
            if file.read(4) == b"\x89HDF":
                return D4rlDataLoader(path)
    return None


def guess_roles(names: list[str]) -> dict[str, list[int]]:
    """The columns whose names say what they are for. Only `rlcore data` guesses, and shows it."""
    roles = {}
    for role, pattern in _USUAL_NAMES.items():
        found = [i for i, name in enumerate(names) if re.fullmatch(pattern, name, re.IGNORECASE)]
        if role == "time" and {names[i].lower() for i in found} == {"date", "time"}:
            roles[role] = sorted(found, key=lambda i: names[i].lower())
        elif found:
            roles[role] = found if role == "action" else found[:1]
    return roles
