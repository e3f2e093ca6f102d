"""Telling from a path which loader reads it."""

from __future__ import annotations

import re

from rlcore._base import files
from rlcore._base.files import PathLike
from rlcore.offline.loaders.base import BaseBMLoader
from rlcore.offline.loaders.d4rl import D4rlDataLoader
from rlcore.offline.loaders.minari import MinariDataLoader, find_data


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
