"""The logged starts from which policies are compared, and their episodes in a learned env."""

import math
from typing import NamedTuple

import numpy as np
from gymnasium.spaces import Box

from rlcore._base import trees
from rlcore.data.dataset import Dataset, with_framing
from rlcore.offline.dynamics import LONGEST_HORIZON
from rlcore.offline.evidence.players import Playing
from rlcore.offline.learned_env import LeaEnv, advance, with_pins
from rlcore.offline.statistics import spread_evenly

_MOST_EPISODES, _MOST_WINDOWS = 500, 100
_NEGLIGIBLE = 0.005  # Steps whose discount is below this are not played.
_MOST_KEPT = 1_000


class Starts(NamedTuple):
    """Logged stretches: whole episodes or, in a log without any, windows spread over it.

    Attributes:
        rows: Where each begins, and `lengths` how many of its steps count.
        limits: The steps that count for a policy: more, where the logged episode terminated.
        ended: Which of them terminated within those steps.
        returns: The discounted return of each.
        scale: The size of a difference in value that matters, whatever the rewards' offset.
    """

    rows: np.ndarray
    lengths: np.ndarray
    limits: np.ndarray
    ended: np.ndarray
    returns: np.ndarray
    scale: float


def horizon_of(gamma: float) -> int:
    """The steps after which rewards hardly count."""
    steps = math.log(_NEGLIGIBLE) / math.log(gamma) if 0 < gamma < 1 else gamma * 1e9
    return min(max(math.ceil(steps), 1), LONGEST_HORIZON)


def starts_of(data: Dataset, rewards: np.ndarray, gamma: float, most: int | None = None) -> Starts:
    """The starts of `data`, whose rows pay `rewards`, with at most `most` steps each."""
    ends = (data.initial_rows + data.episode_lengths).repeat(data.episode_lengths)
    horizon, room = min(horizon_of(gamma), most or LONGEST_HORIZON), ends - np.arange(len(data))
    if data.has_episodes:
        rows = spread_evenly(data.initial_rows, _MOST_EPISODES)
    else:
        horizon = min(horizon, max(int(room.max()) // 2, 1))
        rows = spread_evenly(np.flatnonzero(room >= horizon), _MOST_WINDOWS)
    lengths = np.minimum(room[rows], horizon)
    ended = data.terminated[rows + lengths - 1]
    limits = np.where(ended, lengths.max(), lengths)
    ages = np.arange(lengths.max())
    weights = float(gamma) ** ages * (ages < lengths[:, None])
    paid = rewards[np.minimum(rows[:, None] + ages, len(data) - 1)].astype(float)
    returns = (weights * paid).sum(1)
    spread = (weights * abs(paid - rewards.mean(dtype=float))).sum(1).mean()
    scale = max(float(spread), float(returns.std()), 0.25 * abs(float(returns.mean())), 1e-12)
    return Starts(rows, lengths, limits, ended, returns, scale)


class Rollouts(NamedTuple):
    """Episodes, grouped by member. Arrays that go by step have that axis first.

    Attributes:
        origins: For each episode, which of the starts it had.
        rewards: They are 0 once an episode is over, and `alive` is false from then on.
        kept: The episodes whose `states` and `actions` are kept. States have one step more, and
            stay as they were once an episode is over.
        ended: Which of those terminated.
    """

    members: int
    origins: np.ndarray
    rewards: np.ndarray
    alive: np.ndarray
    kept: np.ndarray
    states: np.ndarray
    actions: np.ndarray
    ended: np.ndarray

    def returns(self, gamma: float, steps: int | None = None) -> np.ndarray:
        """The discounted returns, or those of the first steps, as (members, episodes)."""
        weights = float(gamma) ** np.arange(len(rewards := self.rewards[:steps]))
        return np.asarray((weights @ rewards).reshape(self.members, -1))

    def by_start(self, values: np.ndarray) -> np.ndarray:
        """The mean over each start's episodes."""
        return np.asarray(np.bincount(self.origins, values.ravel()) / np.bincount(self.origins))

    def visits(self, gamma: float, size: int) -> tuple[np.ndarray, np.ndarray]:
        """The steps and kept episodes of `size` moments, drawn by how much they count."""
        weights = gamma ** np.arange(len(self.actions))[:, None] * self.alive[:, self.kept]
        chances = weights.ravel() / weights.sum()
        drawn = np.random.default_rng(0).choice(weights.size, size, p=chances)
        return drawn // weights.shape[1], drawn % weights.shape[1]

    def as_log(self, like: Dataset) -> Dataset:
        """The kept episodes as a dataset with the states of `like`, and no rewards."""
        alive = self.alive[:, self.kept].T
        now, after = (x.swapaxes(0, 1)[alive] for x in (self.states[:-1], self.states[1:]))
        never, episodes = np.zeros(len(now), bool), np.nonzero(alive)[0]
        actions, framing = self.actions.swapaxes(0, 1)[alive], like.framing
        if isinstance(space := like.action_space(), Box):
            actions = actions.clip(space.low, space.high)
        if framing is not None:
            now, after = now[:, : framing.width], after[:, : framing.width]
        columns = now, actions, never * 0.0, after, never, never
        log = Dataset(*columns, action_space=space, episode_ids=episodes)
        return log if framing is None else with_framing(log, framing)


def origins_for(env: LeaEnv, starts: int, fewest: int) -> np.ndarray:
    """Each episode's start: every start equally often, and `fewest` or more for each member."""
    return np.tile(np.arange(starts), env.dynamics.settings.members * -(-fewest // starts))


def roll_out(
    env: LeaEnv,
    playing: Playing,
    starts: np.ndarray,
    origins: np.ndarray,
    steps: np.ndarray | int,
    seed: int,
    replay: tuple[Dataset, np.ndarray],
    is_limited: bool = True,
) -> Rollouts:
    """Play from `starts[origins]`.

    Args:
        steps: The most steps of an episode, or of each one.
        replay: A log, and each start's row in it, from which the exogenous columns go on.
        is_limited: Whether `max_change` holds. The logged behaviour may not have kept to it.
    """
    rng, framing = np.random.default_rng(seed), env.dynamics.policy.learner.framing
    states = with_pins(env, starts[origins], throughout=True)
    # The episodes from one start are kept together, so that their mean can be taken.
    order = np.random.default_rng(0).permutation(len(starts))[origins]
    kept = np.sort(np.argsort(order, kind="stable")[:_MOST_KEPT])
    log, rows = replay[0], replay[1][origins]
    lasts = (log.initial_rows + log.episode_lengths - 1).repeat(log.episode_lengths)[rows]
    alive, ended = np.ones(len(states), bool), np.zeros(len(states), bool)
    played, trail, past, outside = list[tuple[np.ndarray, ...]](), [states[kept]], None, None
    while alive.any():
        actions, t = playing(states), len(played)
        if framing is not None and is_limited:
            actions = framing.limited(states, actions)
        if framing is not None and framing.exogenous:
            outside = log.next_observations[np.ix_(np.minimum(rows + t, lasts), framing.exogenous)]
        before = actions if past is None else past
        following, rewards, ends, _ = advance(env, states, actions, before, rng, outside)
        played.append((rewards * alive, alive, actions[kept]))
        ended |= alive & ends
        states, past = trees.where(alive & ~ends, following, states), actions
        alive = alive & ~ends & (t + 1 < steps)
        trail.append(states[kept])
    paid, went_on, taken = map(np.array, zip(*played, strict=True))
    trace = kept, np.array(trail), taken, ended[kept]
    return Rollouts(env.dynamics.settings.members, origins, paid, went_on, *trace)
