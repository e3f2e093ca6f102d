"""What `assess` found, as plain data for the text and the page."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence

import numpy as np

from rlcore.offline.evaluators import Estimate


@dataclasses.dataclass(frozen=True)
class Finding:
    """One policy's result.

    Attributes:
        by_model: Each estimator's own value, if it ran.
        traces: Its rollouts from the example starts, each (members, steps, columns): the readings,
            then the actions. NaN follows an episode's end.
    """

    estimate: Estimate
    by_model: float | None
    by_fqe: float
    traces: Sequence[np.ndarray] = ()


@dataclasses.dataclass(frozen=True)
class Examples:
    """A few logged stretches, to draw rollouts over.

    Attributes:
        names: Of the columns: the readings, then the actions.
        rows: Where each stretch begins, and `traces` what it holds, (steps, columns).
        ranges: Each column's lowest and highest value in the whole log.
        partners: For an exogenous column, the reading that it is drawn with, or None.
    """

    names: Sequence[str]
    readings: int
    rows: Sequence[int]
    traces: Sequence[np.ndarray]
    ranges: np.ndarray
    partners: Mapping[int, int | None]


@dataclasses.dataclass(frozen=True)
class Findings:
    """Everything that a verdict shows.

    Attributes:
        log: The logged behaviour: what it earned, and the estimators' values for its clone.
        data: The dataset, in words.
        notes: What a value is, and what the estimators made of the log.
        is_randomized: Whether the estimates were checked against a record of random actions.
        can_fail: Whether an episode can end by `done`.
        foresight: As `Simulation.foresight`.
    """

    gamma: float
    log: Finding
    policies: Mapping[str, Finding]
    data: str
    notes: Sequence[str]
    is_randomized: bool
    can_fail: bool = False
    examples: Examples | None = None
    foresight: np.ndarray | None = None
