"""Whether a policy stays where the log has been: in its actions, its states and toward failures.

A model knows nothing of an ignition that the log never shows, and a rare one hardly moves a mean
over steps. So the check of failures counts the episodes that get further toward one than the log's.
"""

import numpy as np
import torch

from rlcore._base import trees
from rlcore.data.dataset import Dataset
from rlcore.learning.inputs import Inputs
from rlcore.learning.networks import Join
from rlcore.offline.cliffs import cliffs
from rlcore.offline.ensembles import action_vectors
from rlcore.offline.evidence.checks import action_name, state_name, unless
from rlcore.offline.evidence.players import Actor
from rlcore.offline.evidence.rollouts import Rollouts, Starts
from rlcore.offline.learned_env import LeaEnv
from rlcore.offline.statistics import spread_evenly

_QUERIES, _NEIGHBOURS, _MOST_ROWS, _MOST_NUMBERS = 500, 20, 20_000, 20_000_000
_DISCRETE_NEIGHBOURS = 60  # Enough to hold an action that is tried one time in thirty.
_NEAR_ACTION = 0.2  # Where the action bounds are -1 and 1, this close always counts as near.
# A rollout may pass a column's range by this share of it, and be this many deviations from a logged
# point. Rows this close in time are no neighbours. This share of steps may be outside.
_SLACK, _NEAR_POINT, _APART, _MOST_OUTSIDE = 0.05, 0.5, 20, 0.2
# A limit is set where none of the safe logged episodes went, and then where this share of them did,
# since a single freak episode moves the first.
_FURTHEST = 0.0, 0.05


class FarFromDataWarning(UserWarning):
    """A policy often takes actions that the dataset does not show in similar states."""


def far_share(actor: Actor, dataset: Dataset) -> float:
    """The share of logged states where the policy acts unlike their neighbours.

    An action is far if it is further from all the neighbours' than 95% of logged actions are.
    """
    width = sum(leaf[0].size for leaf in trees.leaves(dataset.observations))
    size = min(len(dataset), _MOST_ROWS, max(_MOST_NUMBERS // width, _QUERIES))
    rows = np.random.default_rng(0).choice(len(dataset), size, replace=False)
    asked, spaces = rows[:_QUERIES], dataset.spaces
    states = trees.tree_map(torch.from_numpy, trees.take(dataset.observations, rows))
    states = Join()(Inputs(spaces.state)(states)).double()
    states = (states - states.mean(0)) / states.std(0, correction=0).clamp(min=1e-30)
    k = min(_DISCRETE_NEIGHBOURS if spaces.sizes else _NEIGHBOURS, max(size // 4, 2), size)
    nearest = torch.cdist(states[:_QUERIES].float(), states.float()).topk(k, largest=False).indices

    def vectors(actions: np.ndarray) -> torch.Tensor:
        return action_vectors(spaces, torch.from_numpy(spaces.encode(actions)))

    def gaps(actions: torch.Tensor) -> torch.Tensor:
        return (logged[nearest] - actions[:, None]).square().mean(2).sqrt()

    logged = vectors(dataset.actions[rows])
    moment = trees.take(dataset.observations, asked), trees.take(dataset.masks, asked)
    chosen = vectors(actor(*moment))
    is_self = nearest == torch.arange(len(asked))[:, None]
    usual = gaps(logged[:_QUERIES]).masked_fill(is_self, 2.0).amin(1)
    if spaces.sizes:  # Among many actions, even a logged one may be missing from its neighbours.
        far = (gaps(chosen).amin(1) > 0) & (usual == 0)
    else:
        far = gaps(chosen).amin(1) > max(float(usual.quantile(0.95)), _NEAR_ACTION)
    return float(far.float().mean())


class Region:
    """A point is inside if each column is within its range, and a logged point lies near.

    Args:
        cloned: The clone's rollouts. As far as those leave the region, the model is to blame.
    """

    def __init__(self, data: Dataset, cloned: Rollouts, gamma: float) -> None:
        self.data, self.gamma = data, gamma
        self._width = data.framing.width if data.framing else data.observations[0].size
        rows = spread_evenly(np.arange(len(data)), _MOST_ROWS)
        now = self._points(data.observations[rows], data.actions[rows])
        both = np.vstack([now, self._points(data.next_observations[rows], data.actions[rows])])
        self._low, self._high = both.min(0), both.max(0)
        self._shift, self._deviation = now.mean(0), np.where(now.std(0) > 0, now.std(0), np.inf)
        self._logged = self._scaled(now)
        asked = spread_evenly(np.arange(len(rows)), _QUERIES)
        gaps = torch.cdist(self._logged[asked], self._logged).numpy()
        # A row's neighbours in time are always near, and say nothing of how dense the log is.
        gaps[abs(rows[asked, None] - rows) <= min(_APART, len(data) // 10)] = 1e9
        self._near = max(float(np.quantile(gaps.min(1), 0.95)), _NEAR_POINT)
        self._allowed = _MOST_OUTSIDE + min(self._outside(cloned)[0], _MOST_OUTSIDE)

    def _points(self, states: np.ndarray, actions: np.ndarray) -> np.ndarray:
        spaces, readings = self.data.spaces, states.reshape(len(states), -1)[:, : self._width]
        if spaces.sizes:
            actions = action_vectors(spaces, torch.from_numpy(spaces.encode(actions))).numpy()
        return np.hstack([readings, actions.reshape(len(actions), -1)], dtype=float)

    def _scaled(self, points: np.ndarray) -> torch.Tensor:
        return torch.from_numpy((points - self._shift) / self._deviation).float()

    def _outside(self, rollouts: Rollouts) -> tuple[float, str]:
        """The share of steps outside, weighted by the discount, and the column most to blame."""
        moments = rollouts.visits(self.gamma, _QUERIES)
        points = self._points(rollouts.states[moments], rollouts.actions[moments])
        slack = _SLACK * (self._high - self._low) + 1e-6 * abs(self._high)
        excess = np.maximum(self._low - points, points - self._high) - slack
        is_far = (torch.cdist(self._scaled(points), self._logged).amin(1) > self._near).numpy()
        share, each = float((is_far | (excess > 0).any(1)).mean()), (excess > 0).mean(0)
        i = int(each[: self._width if self.data.spaces.sizes else None].argmax())
        if each[i] <= share / 3:
            return share, ""
        action, reached = i - self._width, points[excess[:, i].argmax(), i]
        name = state_name(self.data, i) if action < 0 else action_name(self.data, action)
        logged = f"{self._low[i]:.4g} to {self._high[i]:.4g}"
        return share, f" ({name} reaches {reached:.4g}, and the log has {logged})"

    def faults_of(self, rollouts: Rollouts) -> list[str]:
        """The reason, if a policy's rollouts leave the region much more than the clone's do."""
        share, example = self._outside(rollouts)
        return unless(
            share <= self._allowed,
            f"The policy's rollouts leave the logged states or actions in {share:.0%} of their "
            f"steps{example}, and the log can't say what happens there.",
        )


def risks_of(
    rollouts: Rollouts, env: LeaEnv, data: Dataset, starts: Starts, gamma: float
) -> list[str]:
    """The reason, if clearly more of the rollouts than of the log's episodes head for a failure."""
    is_bad = _ending_is_bad(data, gamma)
    is_safe, has_failed = ~(starts.ended & is_bad), rollouts.ended & is_bad
    hazards = np.argwhere(_hazards(env, data, is_bad) & is_safe.any())
    # Overlapping stretches of a log without episodes count as fewer.
    count = min(len(starts.rows), len(data) / starts.lengths.mean())
    ages = np.minimum(np.arange(starts.lengths.max()), starts.lengths[:, None] - 1)
    rows = (starts.rows[:, None] + ages)[is_safe]
    for share in _FURTHEST:
        passed = {}
        for side, column in hazards:
            sign, name = 2 * side - 1, state_name(data, column)
            peaks = (sign * data.next_observations[rows, column]).max(1)
            limit = np.quantile(peaks, 1 - share, method="higher")
            words = f", or take {name} {'above' if side else 'below'} {sign * limit:.4g}"
            passed[words] = (sign * rollouts.states[1:, :, column] > limit).any(0)
        at_risk = np.any([has_failed, *passed.values()], axis=0).mean()
        # Of n episodes, each is as likely as any other to go furthest, so 1 in n passes the rest.
        usual = min(1 - is_safe.mean() + len(passed) * share + max(len(passed), 1) / (count + 1), 1)
        if at_risk > usual + 2 * np.sqrt(usual * (1 - usual) * (1 / count + 1 / len(has_failed))):
            words = max(passed, key=lambda words: passed[words].sum(), default="")
            return [
                f"The policy risks a failure: {at_risk:.0%} of its episodes end by done{words}, "
                f"where {usual:.0%} of the log's would. Try a more cautious policy."
            ]
    return []


def _hazards(env: LeaEnv, data: Dataset, is_bad: bool) -> np.ndarray:
    """For each reading, whether a failure lies below it and whether one lies above it."""
    found = ~np.isnan(cliffs(data, env.reward_function, env.done_function if is_bad else None))
    if found.size and is_bad and data.terminated.any():
        readings = data.next_observations[:, : found.shape[1]]
        low, high = np.quantile(readings, [0.1, 0.9], axis=0)
        failed_at = np.median(readings[data.terminated], axis=0)
        found |= np.array([failed_at < low, failed_at > high])
    return np.asarray(found)


def _ending_is_bad(data: Dataset, gamma: float) -> bool:
    """Whether `done` is a failure, and not a goal: the log never ends so, or loses by it."""
    last, others = data.rewards[data.terminated], data.rewards[~data.terminated]
    if not len(last) or not len(others):
        return not len(last)
    going_on = others.mean() / max(1 - gamma, 1 / data.episode_lengths.max())
    return bool(last.mean() < max(going_on, others.mean() - 2 * others.std()))
