"""Env wrappers. Each works on single-agent, turn-based and simultaneous envs, and on lanes."""

from rlcore.envs.wrapper import AbstractEnvWrapper
from rlcore.wrappers.actions import ActionTransformedEnv, LegalActionsEnv
from rlcore.wrappers.central_critic import central_critic_observer
from rlcore.wrappers.observation_function import ObservationFunction, ObservationFunctionEnv
from rlcore.wrappers.rewards import RewardOverriddenEnv, RewardTransformedEnv
from rlcore.wrappers.states import (
    FlattenStateEnv,
    StackFramesEnv,
    StateCachedEnv,
    StateTransformedEnv,
)
from rlcore.wrappers.timing import MaxTimeoutEnv, RepeatActionEnv

__all__ = [
    "AbstractEnvWrapper",
    "ActionTransformedEnv",
    "FlattenStateEnv",
    "LegalActionsEnv",
    "MaxTimeoutEnv",
    "ObservationFunction",
    "ObservationFunctionEnv",
    "RepeatActionEnv",
    "RewardOverriddenEnv",
    "RewardTransformedEnv",
    "StackFramesEnv",
    "StateCachedEnv",
    "StateTransformedEnv",
    "central_critic_observer",
]
