"""`AppDataLoader`: a plant's or an application's own log."""

from __future__ import annotations

import dataclasses
import math
import warnings
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium.spaces import Box, Discrete, MultiBinary, MultiDiscrete

from rlcore._base import checks
from rlcore._base.checks import UsageError, UsageTypeError
from rlcore._base.files import PathLike
from rlcore.core.stages import check_parameters
from rlcore.data import dataset_checks, signature
from rlcore.data.dataset import Dataset, RowFunction
from rlcore.data.framing import Framing, checked_history, checked_max_change
from rlcore.envs.spaces import AnySpace
from rlcore.offline.loaders import cells, stamps, table
from rlcore.offline.loaders.base import BaseDataLoader
from rlcore.offline.loaders.sources import Frame, frame_table, is_frame
from rlcore.offline.loaders.steps import END, FILE_END, JOINED, REASONS, REPEAT, Steps
from rlcore.offline.loaders.table import Column, Table
from rlcore.offline.loaders.text import read_text
from rlcore.offline.loaders.texts import Texts

Columns = Column | Sequence[Column]
_MOST_INFERRED_CHOICES = 16


def read_table(path: Path, wanted: Sequence[str] = ()) -> Table:
    """The table in a file of any kind that a log may be."""
    return table.read_parquet(path) if table.is_parquet(path) else read_text(path, wanted)


class AppDataLoader(BaseDataLoader):
    """Reads logs in which a row holds a state, the action taken in it, and that action's reward.

    Columns go by name, in any case and spacing, or by position from 0.

    Args:
        path: A CSV, TSV, Parquet, `.xlsx` or `.gz` file, a folder of them, a pattern such as
            `"logs/*.csv"`, a pandas or polars frame, or a list. No transition spans two of them.
        state: The state's columns, and `action` the action's. A text state column is one-hot.
        reward: A column, or a function `(past_a, s, a, next_s)` of batches in raw units.
        done: The same, for the rows whose action ended the episode. Not for time limits.
        episode: A column whose value changes when a new episode begins.
        time: A column of numbers or time stamps, or a date column and a time column. With it,
            no transition spans a gap.
        action_space: A Gymnasium space. By default it is a Box round the logged actions, but
            `Discrete(n)` for one column that holds each of 0 to n - 1 and no more (n up to 16).
        timeout: A column that marks the last row of each episode that was cut short.
        next_state: The next state's columns, if the log has them.
        max_gap: The longest time between joined rows, in seconds or in the time column's own
            unit. By default, 1.5 times the median.
        time_format: A format such as `"%d/%m/%Y %H:%M"`, for stamps that are ambiguous.
        decimal: `"."` or `","`, for numbers that are ambiguous.
        history: The state also holds this many earlier states and actions, as dead time needs.
        max_change: The most that a policy's action may move in a step: a number, or one for each
            column. The state then holds the last action.
        exogenous: The state columns that actions don't move, such as a set point.
        randomized: For each action column, the column that holds the part of it which was drawn at
            random, such as a dither. With it, a cause that was not logged can't mislead `assess`.
        propensity: The same for discrete actions: the column of the chance that the action had.
        trust: Every loader takes it. A log can't name code, so it is read the same either way.
    """

    def __init__(
        self,
        path: PathLike | Frame | Sequence[PathLike | Frame],
        state: Columns,
        action: Columns,
        reward: Column | RowFunction,
        done: Column | RowFunction | None = None,
        episode: Column | None = None,
        time: Columns | None = None,
        action_space: AnySpace | None = None,
        *,
        timeout: Column | None = None,
        next_state: Columns | None = None,
        max_gap: float | None = None,
        time_format: str | None = None,
        decimal: str | None = None,
        history: int = 0,
        max_change: float | Sequence[float] | None = None,
        exogenous: Columns | None = None,
        randomized: Columns | None = None,
        propensity: Column | None = None,
        trust: bool = False,
    ) -> None:
        self.path, self.action_space = path, action_space
        self.time_format, self.decimal = time_format, decimal
        self.max_gap = None if max_gap is None else checks.positive("max_gap", max_gap)
        self._columns: dict[str, list[Column]] = {}
        self._functions: dict[str, RowFunction] = {}
        required = {"state": state, "action": action, "reward": reward}
        optional = {"done": done, "episode": episode, "time": time, "timeout": timeout}
        optional |= {"next_state": next_state, "randomized": randomized, "propensity": propensity}
        for role, value in (required | optional).items():
            if callable(value) and role in ("reward", "done"):
                check_parameters(value, f"The {role} function", ["past_a", "s", "a", "next_s"])
                self._functions[role] = value
            elif value is not None or role in required:
                self._columns[role] = table.as_columns(role, value)
        if exogenous is not None and (np.ndim(exogenous) == 0 or np.size(exogenous)):
            self._columns["exogenous"] = table.as_columns("exogenous", exogenous)
        self.history, self.max_change = history, max_change
        self._check_arguments()

    def _check_arguments(self) -> None:
        counts = {role: len(columns) for role, columns in self._columns.items()}
        for role in ("reward", "done", "episode", "timeout", "time", "propensity"):
            if counts.get(role, 0) > (2 if role == "time" else 1):
                raise UsageError(f"{role} takes one column, got {self._columns[role]}.")
        for role, like in {"next_state": "state", "randomized": "action"}.items():
            if counts.get(role, counts[like]) != counts[like]:
                raise UsageError(
                    f"{role} needs one column for each of {like}'s, in the same order."
                )
        if self.decimal not in (None, ".", ","):
            raise UsageError(f'decimal must be "." or ",", got {self.decimal!r}.')
        if "time" not in counts and (self.max_gap or self.time_format):
            raise UsageError("max_gap and time_format are about the time column; name it as time.")
        checked_history(self.history)
        is_limited = bool(checked_max_change(self.max_change, self._columns["action"]))
        if (space := self.action_space) is None:
            return
        if not isinstance(space, Box | Discrete | MultiDiscrete | MultiBinary):
            raise UsageTypeError(
                f"action_space must be a Gymnasium space, such as Box(0, 100, (2,)) or "
                f"Discrete(5), got {space!r}."
            )
        if is_limited and not isinstance(space, Box):
            raise UsageError(f"max_change needs continuous actions, not {space}. Leave it out.")
        shape = space.shape or ()
        if len(shape) > 1 or math.prod(shape) != counts["action"]:
            raise UsageError(
                f"action names {counts['action']} columns, which does not fit {space}. Give a "
                f"space of shape ({counts['action']},)."
            )

    def load(self) -> Dataset:
        """Read the files. `dropped` counts every row that gave no transition."""
        parts, skipped, texts = [], Counter[str](), Texts()
        names: dict[str, list[str]] = {}
        for log in self._tables():
            places = {role: list(map(log.find, cs)) for role, cs in self._columns.items()}
            names = names or _names(log, places)
            _require_same_columns(log, places, names)
            parts.append(self._steps(log, places, texts))
            skipped.update(log.skipped)
            del log
        steps = Steps.join(parts)
        del parts
        labels = texts.settle(names["state"])
        steps.states = texts.expanded(steps.states, labels)
        if steps.next_states is not None:
            steps.next_states = texts.expanded(steps.next_states, labels)
        state_names, framing = self._framing(names, labels)
        space = self.action_space
        if space is None:
            may_choose = self.max_change is None and steps.randomized is None
            space = _infer_space(steps.actions, may_choose)
        if space is not None and not isinstance(space, Box):
            steps.incomplete |= np.isnan(steps.actions).any(axis=1)
            choices = np.nan_to_num(steps.actions).astype(np.int64)
            steps.actions = choices.reshape(-1, *space.shape or ())
        dataset = steps.dataset(
            self._functions.get("reward"),
            self._functions.get("done"),
            skipped,
            framing,
            action_space=space,
            state_names=state_names,
            action_names=names["action"],
            has_episodes=bool((steps.breaks == END).any()),
        )
        _warn_of_losses(dataset)
        return dataset

    def _tables(self) -> Iterator[Table]:
        listed: list[Any] = list(self.path) if isinstance(self.path, list | tuple) else [self.path]
        if isinstance(self.path, dict | np.ndarray):
            raise UsageTypeError(
                f"The log must be a path or a data frame, not a {type(self.path).__name__}. Pass "
                "pandas.DataFrame(log)."
            )
        if listed and all(map(is_frame, listed)):
            for i, frame in enumerate(listed):
                yield frame_table(frame, f"Frame {i}" if len(listed) > 1 else "The frame")
            return
        table.require_room_for_tables(paths := table.find_files(listed))
        wanted = [c for columns in self._columns.values() for c in columns if isinstance(c, str)]
        yield from (read_table(path, wanted) for path in paths)

    def _framing(
        self, names: dict[str, list[str]], labels: dict[int, list[str]]
    ) -> tuple[list[str], Framing | None]:
        """The names of a reading's entries; and the framing, unless the columns are the state."""
        outside = names.get("exogenous", [])
        if strays := [name for name in outside if name not in names["state"]]:
            is_action = strays[0] in names["action"]
            fix = "It is an action, so leave it out." if is_action else "Add it there."
            raise UsageError(f"exogenous names {strays[0]!r}, which is not in state. {fix}")
        entries, texts, exogenous = list[str](), [], list[int]()
        for place, name in enumerate(names["state"]):
            own = [f"{name}={label}" for label in labels[place]] if place in labels else [name]
            texts += [(len(entries), len(own))] * (place in labels)
            exogenous += range(len(entries), len(entries) + len(own) * (name in outside))
            entries += own
        bare = Framing(len(entries), len(names["action"]))
        framing = dataclasses.replace(
            bare,
            history=checked_history(self.history),
            max_change=checked_max_change(self.max_change, names["action"]),
            exogenous=tuple(exogenous),
            texts=tuple(texts),
        )
        return entries, None if framing == bare else framing

    def _steps(self, log: Table, places: dict[str, list[int]], texts: Texts) -> Steps:
        size = len(log.rows)
        order, breaks, unplaced = self._timeline(log, places)

        def numbers(role: str) -> Any:
            if role not in places:
                return None
            values = np.empty((size, len(places[role])), np.float32)
            for i, column in enumerate(places[role]):
                found = texts.codes(log, column, i) if role.endswith("state") else None
                if found is None:
                    found = cells.numbers(log, column, self.decimal)
                with np.errstate(over="ignore"):
                    values[:, i] = found
                if size and np.isnan(values[:, i]).all():
                    raise UsageError(f"{log.path}: the column {log.names[column]!r} is empty.")
            values[np.isinf(values)] = np.nan
            if role == "action":
                self._require_in_space(log, places[role], values)
            return values[order]

        ends = {}
        for role in ("done", "timeout"):
            flags = cells.flags(log, places[role][0], self.decimal) if role in places else None
            ends[role] = np.zeros(size) if flags is None else flags[order]
        breaks[ends["timeout"] == 1] = END
        # Where a flag is blank, the episode may have ended, so the row joins nothing.
        unflagged = np.isnan(ends["done"] + ends["timeout"])
        rewards = numbers("reward")
        return Steps(
            numbers("state"),
            numbers("action"),
            None if rewards is None else rewards[:, 0],
            ends["done"] == 1,
            breaks,
            numbers("next_state"),
            unplaced,
            unflagged,
            numbers("randomized"),
            numbers("propensity"),
        )

    def _require_in_space(self, log: Table, columns: list[int], actions: np.ndarray) -> None:
        if self.action_space is not None:
            strays = signature.outside(actions, self.action_space) & ~np.isnan(actions)
            if strays.any():
                row, i = np.argwhere(strays)[0]
                problem = f"is not in {self.action_space}. Correct it, or widen the action space."
                raise log.error(columns[i], row, problem)

    def _timeline(
        self, log: Table, places: dict[str, list[int]]
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The rows in time order, the break below each, and which can't be placed in time."""
        size = len(log.rows)
        order, breaks, unplaced = np.arange(size), np.zeros(size, np.int8), np.zeros(size, bool)
        section = np.searchsorted(log.restarts, order)
        episode = np.zeros(size, np.int64)
        if "episode" in places:
            episode = cells.labels(log, places["episode"][0])
            unplaced, is_merged = episode == 0, np.count_nonzero(episode) == episode.max(initial=0)
            episode = episode[np.maximum.accumulate(np.where(unplaced, 0, order))]
            if is_merged:  # Each label stands only on its first row, as merged cells are saved.
                unplaced = episode == 0
            if 2 * np.count_nonzero(np.diff(episode)) >= size:  # Several units logged in turn.
                _, first, codes = np.unique(episode, return_index=True, return_inverse=True)
                order = np.argsort(first[codes], kind="stable")

        def boundaries() -> np.ndarray:
            breaks[:] = JOINED
            breaks[:-1][np.diff(episode[order]) != 0] = END
            breaks[:-1][np.diff(section[order]) != 0] = FILE_END
            return np.asarray(breaks == JOINED)

        joined = boundaries()
        if "time" in places:
            options = stamps.readings(log, places["time"], self.time_format, self.decimal)
            options = [np.where(np.isfinite(times), times, np.nan) for times in options]
            if stamps.runs_backwards(options[0][order], joined):
                order = order[::-1]
                joined = boundaries()
            unplaced = unplaced | np.isnan(options[0])
            found = self._time_breaks(log, places["time"][0], options, order, joined)
            breaks[joined] = found[joined]
        if "episode" in places:
            breaks[-1:] = END
        return order, breaks, unplaced[order]

    def _time_breaks(
        self,
        log: Table,
        column: int,
        options: list[np.ndarray],
        order: np.ndarray,
        joined: np.ndarray,
    ) -> np.ndarray:
        found = []
        for times in (option[order] for option in options):
            longest = self.max_gap or stamps.GAP_FACTOR * stamps.usual_step(times, joined)
            found.append(stamps.breaks_in(times, longest) * joined)
        if len(differ := np.flatnonzero(found[0] != found[-1])):
            problem = (
                "could have the day or the month first, and the gaps in the log depend on which. "
                'Say it with time_format, such as "%d/%m/%Y %H:%M:%S".'
            )
            raise log.error(column, order[differ[0] + 1], problem)
        repeats = np.flatnonzero(found[0] == REPEAT)
        if 2 * len(repeats) >= max(int(joined[:-1].sum()), 4):
            problem = (
                "is also the time of the row above, as for most rows. If the stamps are too coarse "
                "for the log, leave time out; if several units share it, name theirs as episode."
            )
            raise log.error(column, order[repeats[0] + 1], problem)
        return np.asarray(found[0])

    def __repr__(self) -> str:
        return f"AppDataLoader({'a frame' if is_frame(self.path) else repr(self.path)})"


def _names(log: Table, places: dict[str, list[int]]) -> dict[str, list[str]]:
    """The header's own spelling of each role's columns."""
    used = Counter(places["state"] + places["action"])
    if twice := [log.names[column] for column, count in used.items() if count > 1]:
        raise UsageError(f"state and action name the column {twice[0]!r} twice. Name it once.")
    taken = Counter(log.names[column] for column in used)
    return {
        role: [log.names[c] + f" (column {c})" * (taken[log.names[c]] > 1) for c in columns]
        for role, columns in places.items()
    }


def _require_same_columns(
    log: Table, places: dict[str, list[int]], names: dict[str, list[str]]
) -> None:
    for role, own in _names(log, places).items():
        if list(map(table.key, own)) != list(map(table.key, names[role])):
            raise UsageError(
                f"In {log.path}, the positions given as {role} hold {own}, but in the first file "
                f"{names[role]}. Give the columns by name."
            )


def _infer_space(actions: np.ndarray, may_choose: bool) -> AnySpace | None:
    known = actions[~np.isnan(actions).any(axis=1)]
    if not len(known):
        return None
    low, high = known.min(axis=0), known.max(axis=0)
    if may_choose and len(low) == 1 and low[0] == 0 and 1 <= high[0] < _MOST_INFERRED_CHOICES:
        if np.array_equal(np.unique(known), np.arange(high[0] + 1)):
            return Discrete(int(high[0]) + 1)
    return Box(low, high, dtype=np.float32)


def _warn_of_losses(dataset: Dataset) -> None:
    lost = sum(n for reason, n in dataset.dropped.items() if reason != REASONS[END])
    if lost > max(50, len(dataset) / 3):
        warnings.warn(
            f"Only {len(dataset):,} rows of the log gave a transition. Dropped: "
            f"{dataset_checks.describe_drops(dataset.dropped)}. If the rows are not in time "
            "order, sort them; if their spacing is uneven by design, raise max_gap.",
            stacklevel=3,
        )
