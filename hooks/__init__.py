"""Hooks that record, log, evaluate and save while a run goes on."""

from rlcore.core.hook import AbstractHook
from rlcore.hooks.checkpoint import Checkpoint
from rlcore.hooks.evaluate import Evaluate, EvaluationRecord
from rlcore.hooks.loggers.base import AbstractLogger
from rlcore.hooks.loggers.history import History
from rlcore.hooks.loggers.stop_on_metric import StopOnMetric
from rlcore.hooks.loggers.to_files import CSVLog, TensorBoard
from rlcore.hooks.loggers.trackers import MLflow, WandB
from rlcore.hooks.multi_agent import MultiAgentHook
from rlcore.hooks.periodic import DoEveryNEpisodes, DoEveryNSteps, DoOnExit
from rlcore.hooks.profile import Profile
from rlcore.hooks.progress import Progress
from rlcore.hooks.record_dataset import RecordDataset
from rlcore.hooks.records import (
    RewardsPerEpisode,
    StepsPerEpisode,
    TimePerStep,
    TotalRewardPerEpisode,
)
from rlcore.hooks.video import RecordVideo

__all__ = [
    "AbstractHook",
    "AbstractLogger",
    "CSVLog",
    "Checkpoint",
    "DoEveryNEpisodes",
    "DoEveryNSteps",
    "DoOnExit",
    "Evaluate",
    "EvaluationRecord",
    "History",
    "MLflow",
    "MultiAgentHook",
    "Profile",
    "Progress",
    "RecordDataset",
    "RecordVideo",
    "RewardsPerEpisode",
    "StepsPerEpisode",
    "StopOnMetric",
    "TensorBoard",
    "TimePerStep",
    "TotalRewardPerEpisode",
    "WandB",
]
