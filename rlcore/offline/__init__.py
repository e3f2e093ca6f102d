"""Offline RL: from logged data to a policy, and to an estimate of its value."""

from rlcore.offline.data import (
    AppDataLoader,
    BaseBMLoader,
    BaseDataLoader,
    D4rlDataLoader,
    MinariDataLoader,
    write_sample_log,
)

__all__ = [
    "AppDataLoader",
    "BaseBMLoader",
    "BaseDataLoader",
    "D4rlDataLoader",
    "MinariDataLoader",
    "write_sample_log",
]
