"""The rule by which `rlcore tune` ends a trial early.

As in successive halving, a trial goes on only while its best evaluation is in the top third of what
the earlier trials had reached by the same step. It is given these scores when it starts, so it
needs no contact with the search, and it is pruned at the same step after a resume.
"""

import math
import statistics
from collections.abc import Sequence

from rlcore.experiments.runs.folder import StoredRun

Bar = Sequence[tuple[int, float]]
"""The thresholds for pruning: pairs of a step and the score that a trial must have by then."""

_LEAST_TRIALS = 3
_TWENTIETHS = range(4, 19)  # Early scores are mostly noise, and a late pruning saves little.


def curve_of(run: StoredRun) -> dict[int, float]:
    """Return the finite scores of a run's evaluations, by step."""
    series = run.metrics.get(f"{run.summary.get('kept_by', 'eval')}/score")
    points = () if series is None else zip(*series, strict=True)
    return {int(step): float(score) for step, score in points if math.isfinite(score)}


def bar_from(curves: Sequence[dict[int, float]]) -> Bar:
    """Compute the thresholds for a new trial, from the curves of the earlier ones."""
    steps = sorted({step for curve in curves for step in curve})
    bar = {}
    for twentieths in _TWENTIETHS if steps else ():
        step = next(step for step in steps if step >= steps[-1] * twentieths / 20)
        reached = [curve for curve in curves if curve and min(curve) <= step <= max(curve)]
        if len(reached) >= _LEAST_TRIALS and step < steps[-1]:
            bests = (max(score for at, score in curve.items() if at <= step) for curve in reached)
            bar[step] = statistics.quantiles(bests, n=3, method="inclusive")[-1]
    return list(bar.items())


class BelowTheBar:
    """Stands for an Optuna trial in `Evaluate.pruned_by`, and prunes below the thresholds."""

    def __init__(self, bar: Bar) -> None:
        self._waiting, self._best, self._is_below = list(bar), -math.inf, False

    def report(self, score: float, step: int) -> None:
        """Take an evaluation's score."""
        self._best = max(self._best, score)
        due = [needed for at, needed in self._waiting if at <= step]
        del self._waiting[: len(due)]
        self._is_below = bool(due) and self._best < due[-1]

    def should_prune(self) -> bool:
        """Say whether the trial was behind at the latest evaluation."""
        return self._is_below
