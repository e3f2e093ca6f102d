"""Explorers turn a network's outputs into actions."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.random import Generator

from rlcore._base import checks
from rlcore._persist.names import stored
from rlcore._persist.state import Stateful
from rlcore.data.following import Follower, FromSettings
from rlcore.data.schedules import Rate, check_rate, rate_at

LOG_STD_RANGE = (-20.0, 2.0)
Mask = np.ndarray | None


class AbstractExplorer(Stateful):
    """Picks an action for each row of `outputs`.

    For discrete actions the outputs are a score for each action, and the result is an index.
    For continuous ones the result is a vector in which [-1, 1] spans the action space.
    """

    def greedy(self, outputs: np.ndarray, mask: Mask = None) -> np.ndarray:
        """The best action. By default, the legal one with the highest score."""
        return np.asarray((outputs if mask is None else _legal_scores(outputs, mask)).argmax(-1))

    def explore(self, outputs: np.ndarray, mask: Mask, rng: Generator, step: int) -> np.ndarray:
        """The action to take in training, after `step` env steps. By default, the best."""
        return self.greedy(outputs, mask)

    def probabilities(self, outputs: np.ndarray, mask: Mask, step: int) -> np.ndarray:
        """The chance that `explore` has of each discrete action. Define it with `explore`."""
        return one_hot(self.greedy(outputs, mask), [outputs.shape[1]])


def one_hot(picks: np.ndarray, sizes: Sequence[int]) -> np.ndarray:
    """For each row, a chance of 1 for its pick in each part of the action, laid out as a mask."""
    parts = zip(picks.reshape(-1, len(sizes)).T, sizes, strict=True)
    return np.hstack([part[:, None] == np.arange(size) for part, size in parts], dtype=float)


def _normalized(chosen: np.ndarray) -> np.ndarray:
    return np.asarray(chosen / chosen.sum(axis=-1, keepdims=True))


def _best(scores: np.ndarray, mask: Mask) -> np.ndarray:
    scores = _legal_scores(scores, mask)
    return np.asarray(scores == scores.max(axis=-1, keepdims=True))


def _legal_scores(scores: np.ndarray, mask: Mask) -> np.ndarray:
    if mask is None:
        return scores
    # A legal action that scores -inf must still beat an illegal one.
    return np.where(mask, np.maximum(scores, np.float32(-3e38)), -np.inf)


def uniform_choice(allowed: np.ndarray, rng: Generator) -> np.ndarray:
    """For each row, the index of one of its true entries."""
    return np.asarray(np.where(allowed, rng.random(allowed.shape), -1.0).argmax(axis=-1))


class Greedy(AbstractExplorer):
    """Always takes the best legal action."""


@stored("epsilon")
class EpsilonGreedy(Follower, AbstractExplorer):
    """Takes a random legal action with probability `epsilon`, else the best.

    Args:
        epsilon: A number or a schedule.
        random_ties: Draw among equally good actions. A table that starts at zero needs this.
    """

    _unsaved = ("random_ties",)
    epsilon: Rate = FromSettings("exploration_schedule")  # type: ignore[assignment]

    def __init__(self, epsilon: Rate = 0.1, random_ties: bool = False) -> None:
        self.epsilon = check_rate("epsilon", epsilon, high=1)
        self.random_ties = random_ties

    def explore(self, outputs: np.ndarray, mask: Mask, rng: Generator, step: int) -> np.ndarray:
        if self.random_ties:
            actions = uniform_choice(_best(outputs, mask), rng)
        else:
            actions = self.greedy(outputs, mask)
        is_own = self._sole_source is None or "epsilon" in self.__dict__
        epsilon = rate_at(self.epsilon, step) if is_own else self._sole_source._epsilon_at(step)
        draws = rng.random(len(outputs))
        if min(draws.tolist()) < epsilon:
            allowed = np.ones(outputs.shape, bool) if mask is None else mask
            actions = np.where(draws < epsilon, uniform_choice(allowed, rng), actions)
        return actions

    def probabilities(self, outputs: np.ndarray, mask: Mask, step: int) -> np.ndarray:
        best = _best(outputs, mask) if self.random_ties else super().probabilities(outputs, mask, 0)
        allowed = np.ones(outputs.shape, bool) if mask is None else mask
        epsilon = rate_at(self.epsilon, step)
        return np.asarray((1 - epsilon) * _normalized(best) + epsilon * _normalized(allowed))


@stored("c", "counts")
class UCB(AbstractExplorer):
    """Takes the legal action with the highest `score + c * sqrt(log(t) / n)` (Auer et al. 2002).

    `n` counts the times that it took the action, in any state, and `t` is all of those and one.
    Untried actions come first, and ties are drawn. Lanes choose at once, by the same counts.

    Args:
        c: The weight of the bonus: a number or a schedule.

    Attributes:
        counts: Each action's `n`; empty until it has acted.
    """

    def __init__(self, c: Rate = 1.0) -> None:
        self.c = check_rate("c", c)
        self.counts: list[int] = []

    def explore(self, outputs: np.ndarray, mask: Mask, rng: Generator, step: int) -> np.ndarray:
        actions = uniform_choice(self._candidates(outputs, mask, step), rng)
        taken = np.bincount(actions, minlength=outputs.shape[1])
        self.counts = (taken + (self.counts or 0)).tolist()
        return actions

    def probabilities(self, outputs: np.ndarray, mask: Mask, step: int) -> np.ndarray:
        return _normalized(self._candidates(outputs, mask, step))

    def _candidates(self, outputs: np.ndarray, mask: Mask, step: int) -> np.ndarray:
        counts = np.array(self.counts or [0] * outputs.shape[1])
        if len(counts) != outputs.shape[1]:
            raise checks.UsageError(
                f"This UCB has counted {len(counts)} actions, and now there are "
                f"{outputs.shape[1]}. Give each agent its own."
            )
        bonus = np.sqrt(math.log(counts.sum() + 1) / np.maximum(counts, 1))
        return _best(np.where(counts, outputs + rate_at(self.c, step) * bonus, np.inf), mask)


@stored("temperature")
class Softmax(Follower, AbstractExplorer):
    """Samples legal actions in proportion to `exp(score / temperature)`."""

    temperature = FromSettings()

    def __init__(self, temperature: Rate = 1.0) -> None:
        self.temperature = check_rate("temperature", temperature)

    def explore(self, outputs: np.ndarray, mask: Mask, rng: Generator, step: int) -> np.ndarray:
        noise = rng.gumbel(0.0, rate_at(self.temperature, step), outputs.shape)
        return self.greedy(outputs + noise, mask)

    def probabilities(self, outputs: np.ndarray, mask: Mask, step: int) -> np.ndarray:
        if not (temperature := rate_at(self.temperature, step)):
            return super().probabilities(outputs, mask, step)
        scores = _legal_scores(outputs, mask).astype(float)
        with np.errstate(over="ignore"):
            return _normalized(np.exp((scores - scores.max(axis=-1, keepdims=True)) / temperature))


@stored("sigma")
class GaussianNoise(Follower, AbstractExplorer):
    """For outputs that are a continuous action: adds noise of deviation `sigma`, and clips."""

    sigma = FromSettings("action_noise")

    def __init__(self, sigma: Rate = 0.1) -> None:
        self.sigma = check_rate("sigma", sigma)

    def greedy(self, outputs: np.ndarray, mask: Mask = None) -> np.ndarray:
        return outputs

    def explore(self, outputs: np.ndarray, mask: Mask, rng: Generator, step: int) -> np.ndarray:
        noisy = outputs + rng.normal(0.0, rate_at(self.sigma, step), outputs.shape)
        return np.asarray(noisy.clip(-1.0, 1.0))


class Gaussian(AbstractExplorer):
    """For outputs that are means, then log deviations: samples, and with `squash` applies tanh."""

    _unsaved = ("squash",)

    def __init__(self, squash: bool = False) -> None:
        if not isinstance(squash, bool):
            raise checks.UsageTypeError(f"squash must be True or False, got {squash!r}.")
        self.squash = squash

    def greedy(self, outputs: np.ndarray, mask: Mask = None) -> np.ndarray:
        mean = outputs[:, : outputs.shape[1] // 2]
        return np.tanh(mean) if self.squash else mean

    def explore(self, outputs: np.ndarray, mask: Mask, rng: Generator, step: int) -> np.ndarray:
        half = outputs.shape[1] // 2
        mean, log_std = outputs[:, :half], outputs[:, half:].clip(*LOG_STD_RANGE)
        sample: np.ndarray = mean + np.exp(log_std) * rng.standard_normal(mean.shape)
        return np.tanh(sample) if self.squash else sample


class FromDistribution(AbstractExplorer):
    """Draws from a `rlcore.learning.Distribution`, all parts of an action at once."""

    _unsaved = ("distribution",)

    def __init__(self, distribution: Any) -> None:
        self.distribution = distribution

    def greedy(self, outputs: np.ndarray, mask: Mask = None) -> np.ndarray:
        return self.distribution.mode(outputs, mask)  # type: ignore[no-any-return]

    def explore(self, outputs: np.ndarray, mask: Mask, rng: Generator, step: int) -> np.ndarray:
        return self.distribution.sample(outputs, mask, rng)  # type: ignore[no-any-return]

    def probabilities(self, outputs: np.ndarray, mask: Mask, step: int) -> np.ndarray:
        if (chances := getattr(self.distribution, "probabilities", None)) is None:
            raise checks.UsageError(
                f"prob needs the chances of {type(self.distribution).__name__}. Define `def "
                "probabilities(self, outputs, mask)` on it."
            )
        return np.asarray(chances(outputs, mask))
