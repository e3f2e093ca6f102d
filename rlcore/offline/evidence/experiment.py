"""Using a log's record of its random actions, so that a cause that was never logged can't mislead.

An operator who sees a disturbance coming acts on it, and a fit then takes the disturbance's effect
for the action's. What was drawn at random is free of that.
"""

from __future__ import annotations

import copy
import dataclasses
from typing import Any

import numpy as np

from rlcore.data.dataset import Dataset, RowFunction, with_framing
from rlcore.offline.evidence.checks import unless
from rlcore.offline.evidence.clone import deepened
from rlcore.offline.evidence.residuals import MOST_ROWS, residuals_of
from rlcore.offline.learned_env import LeaEnv
from rlcore.offline.statistics import places, regression, spread_evenly, z_scores

_OPERATORS_HISTORY, _MOST_LAGS, _SIGNIFICANT, _MOST_BIAS = 4, 8, 4.5, 0.1


def with_unlogged_causes(data: Dataset) -> Dataset:
    """`data` with one more exogenous reading for each action, if it records its dither.

    The reading is the part of the action that was neither random nor predictable from the log. It
    stands for what the operator knew, as a control function does in instrumental regression. Beside
    it, only the dither is left to show what the action does.
    """
    if data.randomized is None or (framing := data.framing) is None:
        return data
    deep, ends = deepened(data, _OPERATORS_HISTORY), data.terminated | data.truncated
    now, after = (x[:, : framing.width] for x in (data.observations, data.next_observations))
    meant = (data.actions - data.randomized).reshape(len(data), -1)
    past = (deep.framing or framing).stacked(now, meant, after, ends)[0]
    known = np.hstack([deep.observations, past[:, (deep.framing or framing).readings_end :]])
    # A first row's history repeats its own action, so it would teach the regression to copy that.
    is_later = (places(data)[0] > 0) | (not framing.action_lags)
    rows = spread_evenly(np.flatnonzero(is_later | ~is_later.any()), MOST_ROWS)
    causes = (meant - regression(known[rows], meant[rows])(known)) * is_later[:, None]
    wider, added = copy.copy(data), range(framing.width, framing.width + meant.shape[1])
    wider.observations = np.hstack([now, causes], dtype=np.float32)
    wider.next_observations = np.hstack([after, np.roll(causes, -1, axis=0)], dtype=np.float32)
    wider.reward_function = _without_last(data.reward_function, len(added))
    wider.done_function = _without_last(data.done_function, len(added))
    if data.state_names:
        actions = data.action_names or [f"action {i}" for i in range(len(added))]
        names = (f"{name} (unexplained moves)" for name in actions)
        wider.state_names = [*data.state_names[: framing.width], *names]
    exogenous = (*framing.exogenous, *added)
    return with_framing(wider, dataclasses.replace(framing, width=added.stop, exogenous=exogenous))


def _without_last(function: RowFunction | None, count: int) -> RowFunction | None:
    """The user's function, which is not shown the last `count` readings."""

    def narrowed(past_a: Any, s: Any, a: Any, next_s: Any) -> Any:
        return function and function(past_a, s[:, :-count], a, next_s[:, :-count])

    return function and narrowed


def contradictions(env: LeaEnv, data: Dataset, since: int) -> list[str]:
    """The reason, if the model clearly gets a good share of the random actions' effect wrong.

    A true model's errors have nothing to do with what was drawn, at that step or at earlier ones.
    """
    lags = min(data.framing.history if data.framing else 0, _MOST_LAGS)
    before, after = places(data)
    rows = np.flatnonzero((before >= min(lags, 1)) & (after >= lags))
    rows = spread_evenly(rows[rows >= since], MOST_ROWS)
    if not len(rows) or (data.randomized is None and data.propensity is None):
        return []
    if data.propensity is not None:  # Whatever the operator knew, this has a mean of 0.
        taken = data.spaces.encode(data.actions[rows]).reshape(-1, 1)
        draws = (taken == np.unique(taken)) / data.propensity[rows, None] - 1
    else:
        draws = np.asarray(data.randomized)[rows].reshape(len(rows), -1).astype(float)
    draws, effects, biases = draws - draws.mean(0), [], []
    for found in (residuals_of(env, data, rows + lag) for lag in range(lags + 1)):
        changes, errors = (x - x.mean(0) for x in (found.changes, found.errors))
        is_clear = (z_scores(draws, errors) > _SIGNIFICANT) & (errors.std(0) > found.rounding)
        effects.append(abs(draws.T @ changes) / (changes.std(0) + 1e-30))
        biases.append(abs(draws.T @ errors) / (changes.std(0) + 1e-30) * is_clear)
    bias = (np.max(biases, axis=(0, 2)) / (np.max(effects, axis=(0, 2)) + 1e-30)).max()
    return unless(
        bias <= _MOST_BIAS,
        f"The log's random actions contradict the learned model, which gets {bias:.0%} of their "
        "effect wrong. Whoever chose the actions may have known something that the state lacks. "
        "Add that to the state, or raise history.",
    )
