"""What a model gets wrong one step ahead, and whether that shows dead time or a changed plant."""

from typing import Any, NamedTuple

import numpy as np

from rlcore.data.dataset import Dataset
from rlcore.offline.evidence.clone import can_deepen, deepened
from rlcore.offline.learned_env import LeaEnv
from rlcore.offline.statistics import regression, spread_evenly, unexplained
from rlcore.policies.fitting import shaped

MOST_ROWS = 20_000
_MORE_LAGS, _WORTH_MORE_LAGS = (1, 2, 4, 8, 16, 32), 0.08
_NEGLIGIBLE = 0.05  # Of a column's usual change in a step.
_BLOCKS, _FEWEST_BLOCKS, _FEWEST_BLOCK_ROWS, _SIGNIFICANT = 60, 8, 25, 5.0


class Residuals(NamedTuple):
    """The model's errors in some rows, for each reading that it predicts and for a learned reward.

    Attributes:
        inputs: The state and the action, as the model reads them.
        changes: What was to be predicted, and `errors` what the members' mean missed of it.
        rounding: For each of those columns, the size of error that float32 alone explains.
    """

    rows: np.ndarray
    inputs: np.ndarray
    changes: np.ndarray
    errors: np.ndarray
    rounding: np.ndarray

    @property
    def negligible(self) -> np.ndarray:
        """For each column, a size of error that is too small to matter."""
        return np.asarray(_NEGLIGIBLE * self.changes.std(0) + self.rounding)

    def lose_to_a_line(self) -> bool:
        """Whether least squares predicts some column clearly better than the model does."""
        columns = self.errors, unexplained(self.inputs, self.changes), self.changes
        own, line, spread = (np.sqrt(np.square(x).mean(0)) for x in columns)
        return not (own <= 1.2 * line + 0.15 * spread + self.rounding).all()


def residuals_of(env: LeaEnv, data: Dataset, rows: np.ndarray | None = None) -> Residuals:
    """The residuals in these rows or in all; of very many, in some that are spread over them."""
    rows = spread_evenly(np.arange(len(data)) if rows is None else rows, MOST_ROWS)
    learner: Any = env.dynamics.policy.learner
    now, actions = learner.states(data.observations[rows]), learner.vectors(data.actions[rows])
    step = learner.model.dynamics(now, actions)
    parts = now, actions, step.states.mean(0), step.rewards.mean(0)
    now, actions, predicted, paid = (part.cpu().numpy().astype(float) for part in parts)
    after, own = data.next_observations[rows].reshape(now.shape), np.arange(now.shape[1])
    if data.framing is not None:
        own = np.delete(own[: data.framing.width], data.framing.exogenous)
    changes, errors = (after - now)[:, own], (after - predicted)[:, own]
    rounding = 1e-6 * abs(now[:, own]).max(0)
    if env.reward_function is None:
        rewards = shaped(learner.settings.reward_transform, data.rewards[rows])
        changes = np.column_stack([changes, rewards])
        errors = np.column_stack([errors, rewards - paid])
        rounding = np.append(rounding, 1e-6 * abs(rewards).max())
    return Residuals(rows, np.hstack([now, actions]), changes, errors, rounding)


def history_needed(found: Residuals, data: Dataset) -> int:
    """A longer history, if that explains much of what the model misses, as with dead time; or 0."""
    errors, rows = found.errors[:, found.errors.std(0) > found.negligible], found.rows
    is_test, left = np.arange(len(rows)) // 50 % 3 == 2, {}
    if data.framing is None or not errors.size or not is_test.any():
        return 0
    for history in (data.framing.history + more for more in _MORE_LAGS):
        if not can_deepen(data, history):
            break
        states = deepened(data, history).observations[rows]
        if 10 * states.shape[1] > len(rows):
            break
        inputs = np.hstack([states, found.inputs[:, data.framing.size :]])
        guesses = regression(inputs[~is_test], errors[~is_test])(inputs[is_test])
        left[history] = (errors[is_test] - guesses).var(0) / (errors[is_test].var(0) + 1e-30)
    if not left or (least := np.min(list(left.values()), axis=0)).min() > 1 - _WORTH_MORE_LAGS:
        return 0
    enough = (history for history, own in left.items() if (own <= least * 1.03 + 0.005).all())
    return next(enough, max(left))


def steady_since(found: Residuals) -> int | None:
    """The row from which the plant has been as it is at the log's end; None if that is too few."""
    count = min(_BLOCKS, len(found.rows) // _FEWEST_BLOCK_ROWS)
    if count < _FEWEST_BLOCKS:
        return int(found.rows[0])
    blocks = np.array_split(np.arange(len(found.rows)), count)
    while count >= _FEWEST_BLOCKS:
        if not _has_changed(found, blocks[-count:]):
            return int(found.rows[blocks[-count][0]])
        count = count * 4 // 5
    return None


def _has_changed(found: Residuals, blocks: list[np.ndarray]) -> bool:
    """Whether the first or the last of these blocks of rows call for another model than the rest.

    It is a score test for a break in a regression of the errors on the inputs. The noise is taken
    from the differences between neighbouring blocks, which a change hardly adds to, and which
    include whatever varies from batch to batch.
    """
    first, count = blocks[0][0], len(blocks)
    inputs = found.inputs[first:] - found.inputs[first:].mean(0)
    errors = unexplained(inputs, found.errors[first:])
    axes, sizes, _ = np.linalg.svd(inputs / (inputs.std(0) + 1e-30), full_matrices=False)
    axes = axes[:, sizes > 1e-4 * sizes[0]] * np.sqrt(len(axes))
    axes = np.column_stack([np.ones(len(axes)), axes])
    scores = np.array([axes[rows - first].T @ errors[rows - first] / len(rows) for rows in blocks])
    noise = np.sqrt(np.square(np.diff(scores, axis=0)).mean(0) / 2) + 1e-30
    for size in {max(count // parts, 2) for parts in (2, 4, 8, 16)}:
        for end in (scores[:size], scores[-size:]):
            z = abs(end.mean(0)) / (noise * np.sqrt(1 / size - 1 / count))
            shift = np.sqrt(np.square(end.mean(0) * (z > 3)).sum(0))
            if ((z.max(0) > _SIGNIFICANT) & (shift > found.negligible)).any():
                return True
    return False
