"""Reinforcement-learning experiments as one loop: `run(agent, env, stop_condition, hook)`."""

import importlib
import os
from typing import TYPE_CHECKING, Any

# In a checkout, hooks/, wrappers/ and experiments/ stand beside this package, not inside it.
if not os.path.isdir(os.path.join(__path__[0], "hooks")):
    __path__.append(os.path.dirname(__path__[0]))

if TYPE_CHECKING:
    from rlcore._base.checks import UsageError, UsageTypeError
    from rlcore._runner.per_lane import PerLane
    from rlcore._runner.players import MultiAgentPolicy
    from rlcore.core.context import Run, current_run
    from rlcore.core.hook import AbstractHook, ComposedHook, on
    from rlcore.core.policy import AbstractPolicy
    from rlcore.core.reset import ResetAfterNSteps
    from rlcore.core.stages import (
        PostActStage,
        PostEpisodeStage,
        PostExperimentStage,
        PreActStage,
        PreEpisodeStage,
        PreExperimentStage,
    )
    from rlcore.core.stop import (
        AbstractStopCondition,
        StopAfterNEpisodes,
        StopAfterNoImprovement,
        StopAfterNSeconds,
        StopAfterNSteps,
        StopIfAll,
        StopIfAny,
        StopIfEnvTerminated,
        StopOnReturn,
        StopSignal,
    )
    from rlcore.envs import FULL_ACTION_SET, MINIMAL_ACTION_SET, AbstractEnv, IllegalActionError
    from rlcore.evaluation import evaluate
    from rlcore.experiment import Experiment
    from rlcore.hooks import StopOnMetric
    from rlcore.learning.checking import check_agent
    from rlcore.loading import load
    from rlcore.loop import fit, run
    from rlcore.policies import Agent, Dataset, RandomPolicy

__version__ = "0.2.0"

__all__ = [
    "FULL_ACTION_SET",
    "MINIMAL_ACTION_SET",
    "AbstractEnv",
    "AbstractHook",
    "AbstractPolicy",
    "AbstractStopCondition",
    "Agent",
    "ComposedHook",
    "Dataset",
    "Experiment",
    "IllegalActionError",
    "MultiAgentPolicy",
    "PerLane",
    "PostActStage",
    "PostEpisodeStage",
    "PostExperimentStage",
    "PreActStage",
    "PreEpisodeStage",
    "PreExperimentStage",
    "RandomPolicy",
    "ResetAfterNSteps",
    "Run",
    "StopAfterNEpisodes",
    "StopAfterNSeconds",
    "StopAfterNSteps",
    "StopAfterNoImprovement",
    "StopIfAll",
    "StopIfAny",
    "StopIfEnvTerminated",
    "StopOnMetric",
    "StopOnReturn",
    "StopSignal",
    "UsageError",
    "UsageTypeError",
    "check_agent",
    "current_run",
    "evaluate",
    "fit",
    "load",
    "on",
    "run",
]

# Names are imported on first use, lightest module first, so that `rlcore --help` starts at once.
_HOMES = (
    "_base.checks",
    "core.stages",
    "core.context",
    "envs",
    "core.hook",
    "core.policy",
    "core.stop",
    "core.reset",
    "_runner.players",
    "_runner.per_lane",
    "loop",
    "evaluation",
    "experiment",
    "hooks",
    "policies",
    "learning.checking",
    "loading",
)

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name in __all__:
            for home in _HOMES:
                module = importlib.import_module(f"rlcore.{home}")
                if hasattr(module, name):
                    globals()[name] = getattr(module, name)
                    return globals()[name]
        raise AttributeError(f"module 'rlcore' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
