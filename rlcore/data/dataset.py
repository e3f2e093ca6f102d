"""`Dataset`: logged transitions, in time order and in raw units."""

from __future__ import annotations

import copy
import dataclasses
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
from gymnasium.spaces import Box, Discrete
from numpy.typing import ArrayLike

from rlcore._base import checks, limits, trees
from rlcore._base.checks import UsageError
from rlcore._persist.names import stored
from rlcore.data import dataset_checks as checked
from rlcore.data.batch import Batch
from rlcore.data.buffer import ReplayBuffer, buffer_over
from rlcore.data.framing import Framed, Framing, give_framing
from rlcore.data.guide import guided
from rlcore.data.samplers import check_batch_size
from rlcore.data.signature import Spaces
from rlcore.envs.base import ExperienceSource
from rlcore.envs.spaces import AnySpace, SpaceLike, as_space, numbered

RowFunction = Callable[[Any, Any, Any, Any], Any]
Rows: TypeAlias = "ArrayLike | Mapping[Any, Rows] | tuple[Rows, ...]"
_COLUMNS = tuple(field.name for field in dataclasses.fields(Batch)[:8])  # Up to `next_masks`.
_FACTS = "dropped", "state_names", "action_names", "has_episodes"
_RECORDS = "randomized", "propensity"


@stored(
    *_COLUMNS,
    *_FACTS,
    "reward_function",
    "done_function",
    *_RECORDS,
    spaces="_spaces",
    starts="_starts",
    framing="_framing",
    optional=["framing", *_RECORDS],
)
class Dataset(Framed, ExperienceSource):
    """Transitions, one to a row: a state, the action taken in it, its reward and the next state.

    A row is followed by the one that continues it, unless it is terminated or truncated. The very
    last row is marked truncated if it is neither. Floats are kept as float32; arrays that already
    have the right dtype are not copied.

    Args:
        observations: An array with a row for each transition, or a dict or tuple of such arrays.
        masks: The legal actions in each state, and `next_masks` those in the next state.
        state_space: By default, an unbounded Box.
        action_space: By default `Discrete` for one integer a row, else a Box round the actions.
            With a list, tuple or range, `actions` are its members.
        dropped: How many rows of the source were left out, by reason.
        state_names: A name for each state column, and `action_names` for each action column.
        episode_ids: For each row, a label of its episode; needed only where a gap splits one.
        has_episodes: False for a continuous log, whose unbroken stretches stand in for episodes.
        reward_function: The function `(past_a, s, a, next_s)` that gave the rewards, if one did.
        done_function: The same for `terminated`.
        randomized: The part of each continuous action that was drawn at random, such as a dither.
        propensity: The chance that each discrete action had, given all that its chooser knew.
    """

    randomized: np.ndarray | None = None
    propensity: np.ndarray | None = None

    def __init__(
        self,
        observations: Rows,
        actions: ArrayLike | Sequence[object],
        rewards: ArrayLike,
        next_observations: Rows,
        terminated: ArrayLike,
        truncated: ArrayLike,
        masks: ArrayLike | None = None,
        next_masks: ArrayLike | None = None,
        *,
        state_space: AnySpace | None = None,
        action_space: SpaceLike | None = None,
        dropped: Mapping[str, int] | None = None,
        state_names: Sequence[str] | None = None,
        action_names: Sequence[str] | None = None,
        episode_ids: ArrayLike | None = None,
        has_episodes: bool = True,
        reward_function: RowFunction | None = None,
        done_function: RowFunction | None = None,
        randomized: ArrayLike | None = None,
        propensity: ArrayLike | None = None,
    ) -> None:
        self.dropped = {reason: int(n) for reason, n in (dropped or {}).items() if n}
        self.rewards = checked.rewards(rewards, self.dropped)
        size = len(self.rewards)
        if state_space is None:
            state_space = checked.infer_state_space(observations)
        self.observations = checked.states("observations", observations, state_space, size)
        self.next_observations = checked.states(
            "next_observations", next_observations, state_space, size
        )
        declared = None if action_space is None else as_space(action_space)
        self.actions, action_space = checked.actions(actions, declared, size)
        self._spaces = Spaces(state_space, action_space)
        self.terminated = checked.flags("terminated", terminated, size)
        self.truncated = checked.flags("truncated", truncated, size).copy()
        self.masks, self.next_masks = checked.masks(
            masks, next_masks, action_space, self.actions, self.terminated
        )
        self.state_names = checked.names("state_names", state_names, state_space)
        self.action_names = checked.names("action_names", action_names, numbered(action_space))
        self.has_episodes = bool(has_episodes)
        self.reward_function, self.done_function = reward_function, done_function
        if randomized is not None:
            self.randomized = checked.randomized(randomized, action_space, size)
        if propensity is not None:
            self.propensity = checked.propensity(propensity, action_space, size)

        self._starts = np.ones(size, bool)
        if episode_ids is None:
            self._starts[1:] = (self.terminated | self.truncated)[:-1]
        else:
            ids = checked.shaped("episode_ids", np.atleast_1d(episode_ids), size, ())
            self._starts[1:] = (ids[1:] != ids[:-1]) | self.terminated[:-1]
        self._close_episodes()

    def _close_episodes(self) -> None:
        self.truncated[np.append(self._starts[1:], True) & ~self.terminated] = True

    def __len__(self) -> int:
        return len(self.rewards)

    @property
    def spaces(self) -> Spaces:
        """Both spaces. Agents are built from a dataset through this, as they are from an env."""
        return self._spaces

    def state_space(self) -> AnySpace:
        """The space of `observations`."""
        return self._spaces.state

    def action_space(self) -> AnySpace:
        """The space of `actions`."""
        return self._spaces.action

    @property
    def initial_rows(self) -> np.ndarray:
        """The rows that start an episode."""
        return np.flatnonzero(self._starts)

    @property
    def n_episodes(self) -> int:
        """How many episodes there are; in a log without episodes, how many unbroken stretches."""
        return int(np.count_nonzero(self._starts))

    @property
    def episode_lengths(self) -> np.ndarray:
        """How many transitions each episode has."""
        return np.diff(self.initial_rows, append=len(self))

    def episode_returns(self, gamma: float = 1.0) -> np.ndarray:
        """Each episode's sum of rewards, discounted by `gamma`."""
        rewards, first = self.rewards.astype(float), self.initial_rows
        if checks.number("gamma", gamma, 0, 1) < 1:
            rewards *= float(gamma) ** (np.arange(len(self)) - first.repeat(self.episode_lengths))
        return np.asarray(np.add.reduceat(rewards, first))

    @property
    def past_actions(self) -> np.ndarray:
        """The action before each row's. The first row of a stretch repeats its own."""
        return previous_rows(self.actions, self.terminated | self.truncated)

    @functools.cached_property
    def buffer(self) -> ReplayBuffer:
        """A full `ReplayBuffer` over these very arrays, for any sampler. It is read-only."""
        return buffer_over(self._spaces, {name: getattr(self, name) for name in _COLUMNS})

    def sample(self, batch_size: int, rng: np.random.Generator | int | None = None) -> Batch:
        """Rows drawn uniformly, with replacement. `rng` is a generator or a seed."""
        size = check_batch_size(batch_size)
        return self.buffer[np.random.default_rng(rng).integers(len(self), size=size)]

    def split(self, fraction: float = 0.2, seed: int | None = 0) -> tuple[Dataset, Dataset]:
        """Return `(train, held_out)`, with about `fraction` of the data held out.

        Whole episodes are drawn by `seed`. A log without episodes, or with only one, is cut in
        time, and its end is held out. Neither part is ever empty.
        """
        if not 0 < checks.number("fraction", fraction) < 1:
            raise UsageError(f"fraction must be above 0 and below 1, got {fraction!r}.")
        if len(self) < 2:
            raise UsageError("A dataset of one transition can't be split. Log more data.")
        by_episode = self.has_episodes and self.n_episodes > 1
        units = self.n_episodes if by_episode else len(self)
        held = np.arange(units) >= units - min(max(round(fraction * units), 1), units - 1)
        if by_episode:
            held = np.random.default_rng(seed).permutation(held).repeat(self.episode_lengths)
        return self._subset(np.flatnonzero(~held)), self._subset(np.flatnonzero(held))

    def _subset(self, rows: np.ndarray) -> Dataset:
        part = copy.copy(self)
        for name in (*_COLUMNS, "_starts", *(vars(self).keys() & _RECORDS)):
            vars(part)[name] = trees.take(getattr(self, name), rows)
        part._starts[0], part.dropped = True, {}
        part._close_episodes()
        return part

    def __setattr__(self, name: str, value: object) -> None:
        if name in _COLUMNS:  # The buffer would go on serving the old column.
            vars(self).pop("buffer", None)
        moves_ends = name in ("terminated", "truncated") and "_starts" in vars(self)
        if not moves_ends or np.asarray(value).shape != self._starts.shape:
            return super().__setattr__(name, value)
        gaps = ~self._starts[1:] & self.truncated[:-1]  # Within an episode, by `episode_ids`.
        super().__setattr__(name, checked.flags(name, value, len(self._starts)))
        self._starts = np.append(True, self.terminated[:-1] | (self.truncated[:-1] & ~gaps))
        vars(self)["truncated"] = self.truncated.copy()
        return self._close_episodes()

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "buffer"}

    def __repr__(self) -> str:
        unit = ("episode", "episodes") if self.has_episodes else ("stretch", "stretches")
        parts = [f"{len(self):,} transition{'s' * (len(self) != 1)}"]
        parts.append(f"{self.n_episodes:,} {unit[self.n_episodes != 1]}")
        if isinstance(space := numbered(self.action_space()), Discrete):
            parts.append(f"{space.n} discrete actions")
        if (framing := self.framing) is not None:
            parts += [f"history {framing.history}"] * bool(framing.history)
            most = " and ".join(f"{limit:g}" for limit in framing.max_change)
            parts += [f"max_change {most}"] * bool(most)
        if self.dropped:
            parts.append(f"dropped: {checked.describe_drops(self.dropped)}")
        return f"Dataset({', '.join(parts)})"


def with_framing(data: Dataset, framing: Framing, guides: bool = False) -> Dataset:
    """The same transitions, with states that `framing` makes of their current readings."""
    framed, ends = copy.copy(data), data.terminated | data.truncated
    now, after = (x[:, : framing.width] for x in (data.observations, data.next_observations))
    framed.observations, framed.next_observations = framing.stacked(now, data.actions, after, ends)
    if (framing.size,) != data.state_space().shape:
        framed._spaces = Spaces(Box(-np.inf, np.inf, (framing.size,)), data.action_space())
        if data.state_names:
            actions = data.action_names or [f"action {i}" for i in range(framing.action_width)]
            framed.state_names = framing.state_names(data.state_names[: framing.width], actions)
    if framing.action_lags:
        usual = np.quantile(data.actions.reshape(len(data), -1), 0.5, axis=0, method="lower")
        framing = dataclasses.replace(framing, usual_action=tuple(usual.tolist()))
    framing = dataclasses.replace(framing, guide=(), leeway=())
    if guides and framing.max_change and isinstance(space := data.action_space(), Box):
        framing = guided(framing, space, framed.observations, data.actions, ends)
    give_framing(framed, framing)
    return framed


def framing_of(data: Dataset) -> Framing | None:
    """The dataset's framing; or one with no history, if its states are flat rows of floats."""
    space = data.state_space()
    if data.framing is None and isinstance(space, Box) and len(space.shape) == 1:
        width = math.prod(data.actions.shape[1:])
        is_plain = data.observations.dtype.kind == "f" and space.shape[0] <= limits.COLUMNS
        return Framing(space.shape[0], width) if is_plain else None
    return data.framing


def previous_rows(values: np.ndarray, ends: np.ndarray) -> np.ndarray:
    """Each row's previous value; or its own value, if the row before it ends an episode."""
    rows = np.arange(len(values))
    rows[1:] -= ~ends[:-1]
    return np.asarray(values[rows])
