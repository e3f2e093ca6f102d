"""What the built-in recipes share: a budget of steps, and evaluation during training."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, ClassVar

from rlcore import AbstractEnv, Experiment, StopAfterNSteps
from rlcore.algorithms import Algorithm
from rlcore.core.policy import AgentLike
from rlcore.hooks import Evaluate


@dataclasses.dataclass(frozen=True, kw_only=True)
class Training:
    """How long to train, and how to evaluate meanwhile."""

    steps: int = 100_000
    """How many env steps to train for, counted over all lanes."""
    eval_every: int = 5_000
    """How many steps lie between two evaluations."""
    eval_episodes: int = 10
    """How many episodes each evaluation plays."""
    stop_at: float | None = None
    """Stop early once an evaluation reaches this score."""

    limits: ClassVar[dict[str, tuple[float, float]]] = {"stop_at": (-math.inf, math.inf)}

    def agent(self, algorithm: type[Algorithm], env: AbstractEnv, **replaced: object) -> Any:
        """Build `algorithm` from the fields of this config that are its settings."""
        names = (field.name for field in dataclasses.fields(algorithm.settings_class))
        build: Callable[..., Algorithm] = algorithm
        return build(env, **{name: getattr(self, name) for name in names} | replaced)

    def experiment(self, agent: AgentLike, env: AbstractEnv, /, **evaluation: Any) -> Experiment:
        """Train for the budget, with an `Evaluate` hook that takes these further arguments."""
        hook = Evaluate(every=self.eval_every, episodes=self.eval_episodes, **evaluation)
        budget = StopAfterNSteps(self.steps)
        stop = budget if self.stop_at is None else budget | hook.reaches(self.stop_at)
        return Experiment(agent, env, stop, hook)


@dataclasses.dataclass(frozen=True, kw_only=True)
class TrainingOnLanes(Training):
    """Training on several copies of an env."""

    lanes: int = 8
    """How many copies of the env to step at once."""
