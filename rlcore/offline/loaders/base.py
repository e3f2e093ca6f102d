"""The base classes of loaders, and the one place that joins logged rows into transitions."""

from __future__ import annotations

import dataclasses
import warnings
from collections import Counter
from typing import Any

import numpy as np
from gymnasium.spaces import Box
from numpy.typing import ArrayLike

from rlcore._base import checks, trees
from rlcore._base.checks import UsageError, name_of
from rlcore.data import dataset_checks, signature
from rlcore.data.dataset import Dataset, RowFunction, previous_rows, with_framing
from rlcore.data.framing import Framing
from rlcore.envs import AbstractEnv, make
from rlcore.envs.base import MissingMethodError
from rlcore.envs.spaces import AnySpace

# Why a row is not continued by the one below it. From END on, a new episode begins there.
JOINED, GAP, REPEAT, MISSING, END, RESTART, FILE_END, COPY = range(8)
REASONS = {
    GAP: "before a gap in time",
    REPEAT: "before a repeated time stamp",
    MISSING: "before a row with missing values",
    END: "at the end of an episode",
    RESTART: "before the time goes back",
    FILE_END: "at the end of a file",
    COPY: "repeating other rows",
}
INCOMPLETE = "with missing values"


class UnknownEnvError(UsageError):
    """Nothing says which env the data came from."""


class BaseDataLoader:
    """Reads a source of logged experience. A subclass defines `load`."""

    def load(self) -> Dataset:
        """Read the source."""
        raise MissingMethodError(f"{type(self).__name__} must define `def load(self)`.")

    @staticmethod
    def from_steps(
        observations: object,
        actions: ArrayLike,
        rewards: ArrayLike,
        terminated: ArrayLike | None = None,
        truncated: ArrayLike | None = None,
        next_observations: object = None,
        **options: Any,
    ) -> Dataset:
        """A dataset from rows in time order, in which a row's next state is the row below.

        Rows with NaN, and rows whose next state is unknown, are dropped and counted.

        Args:
            terminated: Marks the rows whose action ended the episode.
            truncated: Marks the last row of each episode that was cut short.
            next_observations: The next states, if they were logged.
            options: Passed on to `Dataset`, such as `action_space`.
        """
        rewards = dataset_checks.numbers("rewards", rewards)
        size = len(rewards)

        def rows(name: str, value: object) -> Any:
            def checked(leaf: object) -> np.ndarray:
                array = dataset_checks.numbers(name, leaf)
                return dataset_checks.shaped(name, array, size, array.shape[1:])

            return None if value is None else trees.tree_map(checked, value)

        ended, cut = (
            np.zeros(size, bool) if value is None else dataset_checks.flags(name, value, size)
            for name, value in (("terminated", terminated), ("truncated", truncated))
        )
        states, taken = rows("observations", observations), rows("actions", np.asarray(actions))
        following = rows("next_observations", next_observations)
        steps = Steps(states, taken, rewards, ended, cut * np.int8(END), following)
        options.setdefault("has_episodes", bool(steps.terminated.any() or steps.breaks.any()))
        return steps.dataset(**options)


class BaseBMLoader(BaseDataLoader):
    """A loader of benchmark data, which also knows the env and its reference scores.

    Attributes:
        env_name: A Gymnasium id. Override `make_env` for any other env.
        reference_scores: The returns of a random and of an expert policy, or None.
    """

    env_name: str | None = None
    reference_scores: tuple[float, float] | None = None

    def make_env(self) -> AbstractEnv:
        """A new env of the kind that the data came from."""
        if self.env_name is None:
            raise UnknownEnvError(
                "The data's env is not known. Give the loader an env_name, or in a config set "
                "env.external.env_name."
            )
        return make(self.env_name)

    def normalized_score(self, total_reward: float) -> float:
        """A return on D4RL's scale, on which a random policy has 0 and an expert 100."""
        if self.reference_scores is None:
            raise UsageError(
                "This dataset has no reference scores. Give the loader reference_scores=(random, "
                "expert), or in a config set env.external.reference_scores."
            )
        low, high = self.reference_scores
        if low == high:
            raise UsageError(f"reference_scores must be (random, expert), got {low} twice.")
        return 100 * (total_reward - low) / (high - low)


def clipped(actions: np.ndarray, space: AnySpace | None, source: object) -> np.ndarray:
    """Clip actions to their bounds, as the env or the actuator did, and say how many there were."""
    if not isinstance(space, Box) or np.shape(actions)[1:] != space.shape:
        return actions
    if not (strays := signature.outside(actions, space) & np.isfinite(actions)).any():
        return actions
    rows = np.count_nonzero(strays.reshape(len(strays), -1).any(axis=1))
    warnings.warn(f"{rows:,} actions in {source} were outside {space}: clipped.", stacklevel=3)
    return np.where(strays, np.clip(actions, space.low, space.high), actions)


@dataclasses.dataclass
class Steps:
    """Rows in time order, in which NaN marks a missing value.

    Attributes:
        rewards: None if a function will give them.
        breaks: For each row, `JOINED` or why the row below does not continue it.
        next_states: The next states, where the log has them.
        incomplete: Rows that lack something else which no NaN shows, such as a flag.
        randomized: With `propensity`, as a `Dataset` takes them, where the log has them.
    """

    states: Any
    actions: np.ndarray
    rewards: np.ndarray | None
    terminated: np.ndarray
    breaks: np.ndarray
    next_states: Any = None
    incomplete: np.ndarray | np.bool_ = np.False_
    randomized: np.ndarray | None = None
    propensity: np.ndarray | None = None

    @staticmethod
    def join(parts: list[Steps]) -> Steps:
        """The rows of several files, none of which continues another."""
        for part in parts:
            _close(part.breaks)
        if len(parts) == 1:
            return parts[0]
        columns = zip(*(vars(part).values() for part in parts), strict=True)
        joined: list[Any] = [None if c[0] is None else np.concatenate(c) for c in columns]
        return Steps(*joined)

    def dataset(self, framing: Framing | None = None, **options: Any) -> Dataset:
        """The transitions. Every row becomes one, or is counted in `dropped`.

        Args:
            options: As `Dataset` takes them. Its functions give the rewards and terminations.
        """
        reward_function, done_function = map(options.get, ("reward_function", "done_function"))
        size, counts = len(self.breaks), Counter[str](options.pop("dropped", None))
        breaks = self.breaks.copy()
        _close(breaks)
        has_state = is_finite(self.states, size)
        complete = has_state & is_finite((self.actions, self.rewards, self.next_states), size)
        complete &= ~self.incomplete & is_finite((self.randomized, self.propensity), size)
        breaks[:-1][(breaks[:-1] == JOINED) & ~has_state[1:]] = MISSING
        breaks[self.terminated & (breaks != COPY)] = END

        # A terminal row needs no next state, since nothing is bootstrapped from it.
        usable = (breaks == JOINED) | self.terminated | (self.next_states is not None)
        usable &= breaks != COPY
        counts[INCOMPLETE] += int(np.count_nonzero(~complete))
        for code, count in enumerate(np.bincount(breaks[complete & ~usable]).tolist()):
            if count:
                counts[REASONS[code]] += count
        rows = np.flatnonzero(complete & usable)
        joined = breaks[rows] == JOINED
        stops = ~joined | (np.diff(rows, append=-1) != 1)
        episodes: np.ndarray = np.cumsum(breaks >= END) - (breaks >= END)

        states, actions = trees.take(self.states, rows), self.actions[rows]
        if self.next_states is None:
            next_states = trees.take(self.states, rows + joined)
        else:
            next_states = trees.take(self.next_states, rows)
        terminated, keep = self.terminated[rows], np.ones(len(rows), bool)
        rewards = np.zeros(len(rows)) if self.rewards is None else self.rewards[rows]
        if len(rows) and (reward_function or done_function):
            past = previous_rows(actions, stops)
            now, after = (framing.named(x) if framing else x for x in (states, next_states))
            if done_function is not None:
                terminated = _ended(done_function, past, now, actions, after)
                if self.next_states is None and terminated.any():
                    # A log may hold the final state as a row of its own, with a reset below it.
                    is_final = _ended(done_function, past, now, actions, now)
                    keep[1:] = ~(terminated & ~stops)[:-1] | ~is_final[1:] | terminated[1:]
                    counts[REASONS[END]] += int(np.count_nonzero(~keep))
                past = previous_rows(actions, stops | terminated | ~keep)
            if reward_function is not None:
                rewards = _call("reward", reward_function, past, now, actions, after)
        columns = states, actions, rewards, next_states, terminated, stops & ~terminated
        if not keep.all():
            columns, rows = trees.take(columns, keep), rows[keep]
        options["has_episodes"] = options.get("has_episodes", True) or terminated.any()
        data = Dataset(
            *columns,
            dropped=counts,
            episode_ids=episodes[rows] if options["has_episodes"] else None,
            randomized=trees.take(self.randomized, rows),
            propensity=trees.take(self.propensity, rows),
            **options,
        )
        return data if framing is None else with_framing(data, framing, guides=True)


def _close(breaks: np.ndarray) -> None:
    if len(breaks) and breaks[-1] < END:
        breaks[-1] = FILE_END


def is_finite(tree: object, size: int) -> np.ndarray:
    """Which of the `size` rows hold no NaN or infinity in any array of `tree`."""
    finite = np.ones(size, bool)
    for leaf in trees.leaves(tree):
        if leaf is not None and leaf.dtype.kind == "f":
            finite &= np.isfinite(leaf).all(axis=tuple(range(1, leaf.ndim)))
    return finite


def _ended(function: RowFunction, *batches: np.ndarray) -> np.ndarray:
    values = _call("done", function, *batches)
    return dataset_checks.flags("the done function's result", values, len(values))


def _call(role: str, function: RowFunction, *batches: np.ndarray) -> np.ndarray:
    """One number for each row. The function gets copies, so it can't change the data."""
    size, what = len(batches[0]), f"The {role} function {name_of(function)}"
    try:
        result = function(*(batch.copy() for batch in batches))
    except IndexError as error:
        shapes = f"states of shape {np.shape(batches[1])}, and actions of shape {batches[2].shape}"
        error.add_note(f"{what} gets {shapes}. Index their columns by number, as s[:, 0].")
        raise
    values = np.asarray(result)
    if values.dtype.kind not in "fiub" or values.shape not in ((size,), (size, 1)):
        got = f"shape {values.shape}" if values.ndim else repr(result)
        raise UsageError(
            f"{what} gave {got} for {size:,} rows. It gets whole batches and returns one value "
            "a row, so index columns as s[:, 0]."
        )
    if len(bad := np.flatnonzero(~np.isfinite(values))):
        raise UsageError(
            f"{what} gave {values.ravel()[bad[0]]} for the state {batches[1][bad[0]]} and the "
            f"action {batches[2][bad[0]]}. Make it finite for every row."
        )
    if _mixes_rows(function, batches, values.ravel()):
        raise UsageError(
            f"{what} gives a row another value when it gets fewer rows. Compute each row's value "
            "from that row alone: a sum, mean or norm needs axis=1."
        )
    return values.ravel()


def _mixes_rows(function: RowFunction, batches: tuple[np.ndarray, ...], values: np.ndarray) -> bool:
    """Whether a few rows get other `values` on their own. A random function is not judged."""
    rows = np.arange(0, len(values), max(len(values) // 8, 2))
    try:
        first, again = (np.ravel(function(*trees.take(batches, rows))) for _ in range(2))
        is_same = np.allclose(first, values[rows], rtol=1e-4, atol=1e-4 * values.std())
    except checks.MISREADINGS:  # It works only on the whole log, as with an array of prices.
        return False
    return not is_same and np.array_equal(first, again)
