"""Loaders that turn logs and benchmark files into a `Dataset`."""

from rlcore.offline.data.app import AppDataLoader
from rlcore.offline.data.base import BaseBMLoader, BaseDataLoader
from rlcore.offline.data.d4rl import D4rlDataLoader
from rlcore.offline.data.minari import MinariDataLoader
from rlcore.offline.data.sample import write_sample_log

__all__ = [
    "AppDataLoader",
    "BaseBMLoader",
    "BaseDataLoader",
    "D4rlDataLoader",
    "MinariDataLoader",
    "write_sample_log",
]
