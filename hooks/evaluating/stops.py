"""Stop conditions that judge the scores of an `Evaluate`."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import ClassVar, NamedTuple, Protocol

from rlcore._base import checks
from rlcore._base.checks import UsageError
from rlcore._persist.names import stored
from rlcore.core.policy import AbstractPolicy
from rlcore.core.stop import AbstractStopCondition
from rlcore.envs.base import AbstractEnv
from rlcore.hooks.evaluating.history import EvaluationRecord


class HasHistory(Protocol):
    """An `Evaluate`."""

    @property
    def history(self) -> Sequence[EvaluationRecord]: ...


class Scores(NamedTuple):
    """The parts of an `Evaluate` hook that its stop conditions use."""

    hook: HasHistory
    is_running: Callable[[], bool]
    require_one: Callable[[AbstractEnv, str], None]


@stored(first="_first")
class _OnScores(AbstractStopCondition):
    """Judges the scores that an `Evaluate` records during this run, each once."""

    batched = True
    _unsaved: ClassVar[tuple[str, ...]] = ("hook", "_scores", "_seen", "_fired")

    def __init__(self, scores: Scores) -> None:
        self.hook, self._scores = scores.hook, scores
        self.reset()

    def reset(self) -> None:
        self._first, self._seen, self._fired = len(self.hook.history), 0, False

    def __call__(self, agent: AbstractPolicy, env: AbstractEnv) -> bool:
        if not self._scores.is_running():
            raise UsageError(f"{self!r} would never fire. Pass its Evaluate to the run as a hook.")
        if len(history := self.hook.history) > self._seen:
            for record in history[max(self._seen, self._first) :]:
                self._fired = self._judge(record.score)
            self._seen = len(history)
        return self._fired

    def _judge(self, score: float) -> bool:
        raise NotImplementedError

    def _check_env(self, env: AbstractEnv) -> None:
        self._scores.require_one(env, "stop condition")


class _Plateau(_OnScores):
    _unsaved = ("patience", "delta", "_best", "_misses")

    def __init__(self, scores: Scores, patience: int, delta: float) -> None:
        super().__init__(scores)
        self.patience = checks.count("patience", patience)
        self.delta = checks.number("delta", delta, low=0)

    def reset(self) -> None:
        super().reset()
        self._best, self._misses = -math.inf, 0

    def _judge(self, score: float) -> bool:
        improved = score > self._best + self.delta
        self._best, self._misses = (score, 0) if improved else (self._best, self._misses + 1)
        return self._misses >= self.patience

    def __repr__(self) -> str:
        return f"{self.hook!r}.plateau({self.patience})"


class _Reaches(_OnScores):
    _unsaved = ("score",)

    def __init__(self, scores: Scores, score: float) -> None:
        super().__init__(scores)
        self.score = checks.number("score", score)

    def _judge(self, score: float) -> bool:
        return self._fired or score >= self.score

    def __repr__(self) -> str:
        return f"{self.hook!r}.reaches({self.score:g})"


def plateau(scores: Scores, patience: int, delta: float) -> AbstractStopCondition:
    """What `Evaluate.plateau` returns."""
    return _Plateau(scores, patience, delta)


def reaches(scores: Scores, score: float) -> AbstractStopCondition:
    """What `Evaluate.reaches` returns."""
    return _Reaches(scores, score)
