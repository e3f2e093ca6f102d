"""The learned model in which policies are played, how it is fitted to a log, and its checks."""

import copy
import dataclasses
import functools
import itertools
from typing import Any, NamedTuple

import numpy as np
from gymnasium.spaces import Box

from rlcore._base.checks import UsageError
from rlcore.data.dataset import Dataset, RowFunction, framing_of, with_framing
from rlcore.offline.dynamics import FEWEST_TO_SPLIT, require_modelled, require_unmasked
from rlcore.offline.evidence import checks
from rlcore.offline.evidence.clone import Clone, deepened, narrowing
from rlcore.offline.evidence.coverage import Region, risks_of
from rlcore.offline.evidence.experiment import Excitation, contradictions
from rlcore.offline.evidence.players import Player, Playing
from rlcore.offline.evidence.residuals import MOST_ROWS, history_needed, residuals_of, steady_since
from rlcore.offline.evidence.rollouts import Rollouts, origins_for, roll_out, starts_of
from rlcore.offline.learned_env import LeaEnv
from rlcore.offline.statistics import (
    jackknife_radius,
    places,
    regression,
    spread_evenly,
    t_radius,
    unexplained,
    z_scores,
)
from rlcore.policies import Linear
from rlcore.policies.fitting import shaped

_FEWEST_ROLLOUTS, _FEWEST_UPDATES, _MOST_ERROR = 50, 100, 1.5
_OPERATORS_HISTORY = 4  # The earlier steps from which the operator's actions are predicted.
# A set point jumps at least so often, in at most this share of the rows, and by at least this share
# of its deviation. Nothing else predicts its jumps by more than so many standard errors.
_FEWEST_JUMPS, _RARE, _LARGE, _SIGNIFICANT = 30, 0.2, 0.25, 4.0


def can_model(data: Dataset) -> bool:
    """Whether a `LeaEnv` takes this dataset."""
    try:
        require_modelled(data.spaces)
        require_unmasked(data)
    except UsageError:
        return False
    return True


def rewards_in(env: object, data: Dataset) -> np.ndarray:
    """The logged rewards, transformed as they were for the env if it learned to pay them."""
    is_learned = isinstance(env, LeaEnv) and env.reward_function is None
    return shaped(env.dynamics.reward_transform if is_learned else None, data.rewards)  # type: ignore[attr-defined]


class Value(NamedTuple):
    """A policy's value in the model, with the two parts of the half-width of its 95% interval.

    Attributes:
        doubt: What comes from the differences between the model's members.
        luck: What comes from the noise, and from the exogenous values that happened to be logged.
    """

    mean: float
    doubt: float
    luck: float


class Simulation:
    """Plays policies from the log's starts. `assess`, `FQE` and `ModelBasedOPE` all check by it.

    Args:
        data: The log, with the env's states. They may hold more than a policy's do.
        horizon: The most steps that count.
        since: The first of the rows that the env stands for, if the plant changed within the log.
    """

    def __init__(
        self,
        env: LeaEnv,
        data: Dataset,
        clone: Clone,
        gamma: float,
        seed: int,
        horizon: int | None = None,
        since: int = 0,
    ) -> None:
        self.env, self.data, self.clone = env, data, clone
        self.gamma, self.seed, self.since = gamma, seed, since
        self.starts = starts_of(data, rewards_in(env, data), gamma, horizon)
        self.is_recent = self.starts.rows >= min(since, self.starts.rows[-1])
        self._origins = origins_for(env, len(self.starts.rows), _FEWEST_ROLLOUTS)
        self._residuals = residuals_of(env, data, np.arange(since, len(data)))
        self._excitation: Excitation | None = None
        self._is_short = len(data) < FEWEST_TO_SPLIT  # Too few rows for statistical tests.
        space, framing = data.action_space(), clone.data.framing
        if isinstance(space, Box) and framing is not None and not self._is_short:
            self._excitation = Excitation(clone, framing, space)

    def play(self, player: Player) -> Rollouts:
        """The policy's episodes."""
        playing = player.playing(self._origins, self.starts.rows)
        seen = narrowing(self.data.framing, framing_of(player.data))
        return self._rolled(lambda states: playing(states[:, seen]), is_limited=True)

    @functools.cached_property
    def cloned(self) -> Rollouts:
        """The clone's episodes."""
        return self._rolled(self.cloning(self._origins), is_limited=False)

    def cloning(self, origins: np.ndarray | None) -> Playing:
        """The clone, with a history of its own. From the log's starts it has the log's noise."""
        framing, rng = self.clone.data.framing, np.random.default_rng([self.seed, 1])
        rows = None if origins is None else self.starts.rows[origins]
        last: list[np.ndarray] = []
        ages = itertools.count()

        def play(states: np.ndarray) -> np.ndarray:
            if framing is not None and (framing.size,) != states.shape[1:]:
                readings = states[:, : framing.width]
                if last:
                    states = framing.following(last[0], last[1], readings)
                elif rows is None:
                    states = framing.first(readings)
                else:
                    states = self.clone.data.observations[rows]
            actions, age = self.clone.noisy(states, None, rng), next(ages)
            if rows is not None and (logged := age < self.starts.lengths[origins]).any():
                actions[logged] = self.clone.retracing(states[logged], rows[logged] + age)
            last[:] = states, actions
            return actions

        return play

    def _rolled(self, playing: Playing, is_limited: bool) -> Rollouts:
        rows, steps = self.starts.rows, self.starts.limits[self._origins]
        course = self.data.observations[rows], self._origins, steps, self.seed, (self.data, rows)
        return roll_out(self.env, playing, *course, is_limited)

    def failures(self, rollouts: Rollouts) -> tuple[float, float]:
        """The share of these episodes that terminate, and that of the log's."""
        return float(rollouts.ended.mean()), float(self.starts.ended[self.is_recent].mean())

    def value_of(self, rollouts: Rollouts) -> Value:
        """The rollouts' mean return, and how far off it may be."""
        returns = rollouts.returns(self.gamma)
        each, (members, episodes) = rollouts.by_start(returns), returns.shape
        scatter = returns.ravel() - each[rollouts.origins]
        # The members' means would differ by this variance even if the members were the same.
        noise = np.square(scatter).sum() / (returns.size - len(each)) / episodes
        spread = returns.mean(1).var(ddof=1)
        # A few members estimate their spread badly, so a quarter of it always counts.
        doubt = t_radius(max(spread - noise, spread / 4), members)
        # The starts are given, so the luck is in what the first rewards do not explain.
        early = rollouts.returns(self.gamma, len(rollouts.rewards) // 20 + 1)
        later = unexplained(rollouts.by_start(early)[:, None], each[:, None])
        variance = max(later.var() / max(len(each) - 2, 1), noise / members)
        return Value(float(each.mean()), doubt, 2 * float(np.sqrt(variance)))

    def compared(self, rollouts: Rollouts, by_fqe: np.ndarray) -> list[str]:
        """The check of the rollouts' value against FQE's, which comes with its jackknife."""
        value, doubt, luck = self.value_of(rollouts)
        # FQE's values shrink toward the log's, so they may lack half of a gain or a loss.
        slack = (
            jackknife_radius(by_fqe) + doubt + luck + abs(value - self.starts.returns.mean()) / 2
        )
        scale, fqe = self.starts.scale, by_fqe[0]
        return checks.unless(
            abs(value - fqe) <= checks.DISAGREEMENT * scale + min(slack, 0.5 * scale),
            f"The estimators disagree: the learned model gives {value:.4g}, and FQE {fqe:.4g}.",
        )

    @functools.cached_property
    def _region(self) -> Region:
        return Region(self.data, self.cloned, self.gamma)

    @functools.cached_property
    def foresight(self) -> np.ndarray:
        """The errors of the clone's mean rollout against the log, then those of assuming no change.

        They are root mean squares, of the shape (2, steps, readings). The loop is closed for both,
        since no model can follow a noisy integrator from the logged actions alone.
        """
        cloned, data, starts = self.cloned, self.data, self.starts
        origins = np.unique(cloned.origins[cloned.kept])
        ages = np.arange(len(cloned.actions))[:, None]
        width = data.framing.width if data.framing else None
        states = cloned.states.reshape(*cloned.states.shape[:2], -1)[..., :width]
        is_from = np.equal.outer(origins, cloned.origins[cloned.kept])
        means = (is_from / is_from.sum(1, keepdims=True)) @ states
        rows = np.minimum(starts.rows[origins] + ages, len(data) - 1)
        logged = data.next_observations[rows].reshape(*rows.shape, -1)[..., :width]
        counts = ((ages < starts.lengths[origins]) & self.is_recent[origins])[..., None]
        squares = np.square([logged - means[1:], logged - means[0]]) * counts
        return np.asarray(np.sqrt(squares.sum(2) / counts.sum(1).clip(1))[:, counts.any((1, 2))])

    def faults_of(self, rollouts: Rollouts) -> list[str]:
        """The reasons why the log does not support a policy's rollouts."""
        if self._is_short:
            return []
        found = self._region.faults_of(rollouts)
        found += risks_of(rollouts, self.env, self.data, self.starts, self.gamma)
        if self._excitation:
            found += self._excitation.faults_of(rollouts, self.gamma)
        return found

    def log_faults(self) -> list[str]:
        """Why nothing that is fitted to these rows can be trusted."""
        if self._is_short:
            return []
        found = contradictions(self.env, self.data, self.since)
        if not self.since and (since := steady_since(self._residuals)) != 0:
            fix = "Log more of it as it is now."
            if since is not None:
                fix = f"Use it from transition {since:,} on."
            found.append(f"The plant changed within the log. {fix}")
        return found + (self._excitation.faults if self._excitation else [])

    def model_faults(self) -> list[str]:
        """Why the model can't be trusted with any policy."""
        unfinished = f"The learned model's {checks.UNCONVERGED}: {{}}. Give it more steps."
        if (updates := self.env.dynamics.policy.learner.updates) < _FEWEST_UPDATES:
            return [unfinished.format(f"it took {updates} of at least {_FEWEST_UPDATES} steps")]
        if self._residuals.lose_to_a_line():
            return [unfinished.format("a straight line predicts the next state better")]
        if self._is_short or self.env.exogenous:  # With a pinned column, it plays another task.
            return []
        model, unchanged = np.sqrt(np.square(self.foresight).mean(1))
        found = [
            f"The learned model can't predict {checks.state_name(self.data, i)} under the logged "
            f"behaviour: it is off by {model[i]:.3g}, and assuming no change by {unchanged[i]:.3g}."
            " If actions don't move that column, name it in exogenous; otherwise log more data."
            for i in np.flatnonzero(model > _MOST_ERROR * unchanged + 1e-3 * model.max())[:1]
        ]
        if self.env.reward_function not in (None, self.data.reward_function):
            return found
        values = self.cloned.by_start(self.cloned.returns(self.gamma))
        return found + checks.misjudged("The learned model", self.gaps(values), self.starts)

    def gaps(self, values: np.ndarray) -> np.ndarray:
        """Values of the clone from each start, less the logged returns, where they should agree."""
        return np.asarray(values - self.starts.returns)[self.is_recent & self.clone.is_faithful]


def model_steps(data: Dataset) -> int:
    """How many updates the model takes by default."""
    return min(max(len(data) // 10, 1_000), 5_000)


def trained(
    data: Dataset, weights: np.ndarray | None, steps: int, seed: int, **settings: Any
) -> LeaEnv:
    """A small learned env, which is fitted to all the rows, each with its weight."""
    settings |= {"hidden": (48, 48), "batch_size": 128, "learning_rate": Linear(5e-3, 1e-4, steps)}
    env = LeaEnv(data, seed=seed, held_out=0, **settings)
    env.dynamics.policy.learner.row_weights = weights
    return env.train(steps, seed=seed)


def best_simulation(given: Dataset, gamma: float, steps: int | None, seed: int) -> Simulation:
    """The simulation that `assess` uses, which makes up for what it can of the log's faults.

    It replays set points that were not declared, and what the operator knew. It takes as much
    history as the plant needs, and learns from the rows since the plant last changed.
    """
    steps = steps or model_steps(given)
    data = _with_unlogged_causes(_with_set_points(deepened(given, 1)))
    clone = Clone(data, seed, steps)
    env = trained(data, clone.weights(), steps, seed)
    if history := history_needed(residuals_of(env, data), data):
        env = trained(data := deepened(data, history), clone.weights(), steps, seed)
    if since := steady_since(residuals_of(env, data)) or 0:
        env = trained(data, clone.weights(since), steps, seed)
    return Simulation(env, data, clone, gamma, seed, since=since)


def _with_set_points(data: Dataset) -> Dataset:
    """`data`, with the readings that behave as set points do declared exogenous.

    Such a reading holds still between large jumps, which neither the actions nor the other readings
    predict. A Gaussian model would make it wander at every step.
    """
    if (framing := data.framing) is None:
        return data
    rows, found = spread_evenly(np.arange(len(data)), MOST_ROWS), []
    states = data.observations[rows].astype(float)
    changes = (data.next_observations[rows] - states)[:, : framing.width]
    labels = [entry for start, size in framing.texts for entry in range(start, start + size)]
    for column in sorted(set(range(framing.width)) - {*framing.exogenous, *labels}):
        change = changes[:, column]
        jumps = abs(change[change != 0])
        if not _FEWEST_JUMPS <= len(jumps) <= _RARE * len(rows):
            continue
        own = np.arange(column, framing.readings_end, framing.width)
        actions = data.spaces.encode(data.actions[rows]).reshape(len(rows), -1)
        others = unexplained(states[:, own], np.hstack([np.delete(states, own, 1), actions]))
        outcomes = unexplained(states[:, own], np.column_stack([change, change != 0]))
        is_moved = z_scores(np.hstack([others, abs(others)]), outcomes).max() > _SIGNIFICANT
        if np.median(jumps) > _LARGE * states[:, column].std() and not is_moved:
            found.append(column)
    if not found:
        return data
    return with_framing(data, dataclasses.replace(framing, exogenous=(*framing.exogenous, *found)))


def _with_unlogged_causes(data: Dataset) -> Dataset:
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


def _without_last(function: RowFunction | None, n: int) -> RowFunction | None:
    """The user's function, which is not shown the last `n` readings."""
    if function is None:
        return None
    return lambda past_a, s, a, next_s: function(past_a, s[:, :-n], a, next_s[:, :-n])
