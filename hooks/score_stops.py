"""The stop conditions that judge the scores of an `Evaluate`."""

from __future__ import annotations

import math
from typing import Any, ClassVar, Protocol

from rlcore._base import checks
from rlcore._base.checks import UsageError
from rlcore._persist.names import stored
from rlcore.core.policy import AbstractPolicy
from rlcore.core.stop import AbstractStopCondition
from rlcore.envs.base import AbstractEnv


class Evaluator(Protocol):
    """What these conditions use of an `Evaluate`, which makes them."""

    history: list[Any]
    _log_prefix: str | None

    def _require_score(self, env: AbstractEnv, what: str, /) -> None: ...


@stored(first="_first")
class _OnScores(AbstractStopCondition):
    """Judges the scores that an `Evaluate` has recorded during this run."""

    batched = True
    _unsaved: ClassVar[tuple[str, ...]] = ("hook", "_seen", "_answer")

    def __init__(self, hook: Evaluator) -> None:
        self.hook = hook
        self.reset()

    def reset(self) -> None:
        self._first, self._seen, self._answer = len(self.hook.history), 0, False

    def __call__(self, agent: AbstractPolicy, env: AbstractEnv) -> bool:
        if self.hook._log_prefix is None:
            raise UsageError(f"{self!r} would never fire. Pass its Evaluate to the run as a hook.")
        if len(history := self.hook.history) != self._seen:
            self._seen, records = len(history), history[self._first :]
            self._answer = bool(records) and self._judge(records)
        return self._answer

    def _judge(self, records: list[Any]) -> bool:
        raise NotImplementedError

    def _check_env(self, env: AbstractEnv) -> None:
        self.hook._require_score(env, "stop condition")


@stored(tag="_Plateau")
class Plateau(_OnScores):
    """What `Evaluate.plateau` returns."""

    _unsaved = ("patience", "delta")

    def __init__(self, hook: Evaluator, patience: int, delta: float) -> None:
        super().__init__(hook)
        self.patience = checks.count("patience", patience)
        self.delta = checks.number("delta", delta, low=0)

    def _judge(self, records: list[Any]) -> bool:
        best, misses = -math.inf, 0
        for record in records:
            is_better = record.score > best + self.delta
            best, misses = (record.score, 0) if is_better else (best, misses + 1)
        return misses >= self.patience

    def __repr__(self) -> str:
        return f"{self.hook!r}.plateau({self.patience})"


@stored(tag="_Reaches")
class Reaches(_OnScores):
    """What `Evaluate.reaches` returns."""

    _unsaved = ("score",)

    def __init__(self, hook: Evaluator, score: float) -> None:
        super().__init__(hook)
        self.score = checks.number("score", score)

    def _judge(self, records: list[Any]) -> bool:
        return bool(records[-1].score >= self.score)

    def __repr__(self) -> str:
        return f"{self.hook!r}.reaches({self.score:g})"


@stored(tag="_Pruned")
class Pruned(_OnScores):
    """What `Evaluate.pruned_by` returns."""

    _unsaved = ("trial", "_reported")

    def __init__(self, hook: Evaluator, trial: Any) -> None:
        super().__init__(hook)
        self.trial = trial

    def reset(self) -> None:
        super().reset()
        self._reported = 0

    def _judge(self, records: list[Any]) -> bool:
        new, self._reported, is_pruned = records[self._reported :], len(records), self._answer
        for record in new:
            self.trial.report(record.score, record.step)
            is_pruned = bool(self.trial.should_prune()) or is_pruned
        return is_pruned

    def __repr__(self) -> str:
        return f"{self.hook!r}.pruned_by(trial)"
