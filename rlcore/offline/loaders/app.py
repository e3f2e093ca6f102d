"""`AppDataLoader`: a plant's or an application's own log."""

import itertools
import math
import warnings
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np
from gymnasium.spaces import Box, Discrete, MultiBinary, MultiDiscrete

from rlcore._base import checks
from rlcore._base.checks import UsageError, UsageTypeError
from rlcore._base.files import PathLike
from rlcore.core.stages import check_parameters
from rlcore.data import dataset_checks, signature
from rlcore.data.dataset import Dataset, RowFunction
from rlcore.data.dataset_checks import NoRowsError
from rlcore.data.framing import Framing, checked_history, checked_max_change
from rlcore.envs.spaces import AnySpace, Choices, numbered
from rlcore.offline.loaders import cells, table
from rlcore.offline.loaders.base import COPY, END, REASONS, BaseDataLoader, Steps, clipped
from rlcore.offline.loaders.cells import Texts
from rlcore.offline.loaders.sources import LOG_SUFFIX, Frame, read_tables
from rlcore.offline.loaders.stamps import Places, Times, merged, timeline
from rlcore.offline.loaders.table import Column, Table

Columns = Column | Sequence[Column]
Names = dict[str, list[str]]
Words = str | float | Sequence[str | float]
_MOST_CODES = 16
_OVERSHOOT = 0.01  # The share of its range by which a logged action may pass a bound.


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
            no transition spans a gap, and rows that two exports share count once. Dates also put
            the files, sheets and episodes in order.
        action_space: A Gymnasium space, or a list of codes or labels. By default it is a Box round
            the logged actions, but one column of a few whole numbers below 16 is taken as codes.
        timeout: A column that marks the last row of each episode that was cut short.
        next_state: The next state's columns, if the log has them.
        max_gap: The longest time between joined rows, in seconds or in the time column's own
            unit. By default, 1.5 times the median.
        time_format: A format such as `"%d/%m/%Y %H:%M"`, for stamps that are ambiguous.
        decimal: `"."` or `","`, for numbers that are ambiguous.
        sheet: A workbook's sheet or sheets, by name or position. By default, every visible sheet
            that has the columns.
        missing: More words or numbers that mean a missing value, such as `["Bad", -9999]`.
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
        action_space: AnySpace | list[Any] | range | None = None,
        *,
        timeout: Column | None = None,
        next_state: Columns | None = None,
        max_gap: float | None = None,
        time_format: str | None = None,
        decimal: str | None = None,
        sheet: Columns | None = None,
        missing: Words = (),
        history: int = 0,
        max_change: float | Sequence[float] | None = None,
        exogenous: Columns | None = None,
        randomized: Columns | None = None,
        propensity: Column | None = None,
        trust: bool = False,
    ) -> None:
        is_list = isinstance(action_space, list | range)
        self.action_space: Any = Choices(action_space) if is_list else action_space  # type: ignore[arg-type]
        self.path, self.time_format, self.decimal = path, time_format, decimal
        self.sheets = [] if sheet is None else table.as_columns("sheet", sheet)
        self.missing = np.ravel(np.array(missing, object)).tolist()
        self.max_gap = None if max_gap is None else checks.positive("max_gap", max_gap)
        self._columns: dict[str, list[Column]] = {}
        self._functions: dict[str, RowFunction] = {}
        required = {"state": state, "action": action, "reward": reward}
        optional = {"done": done, "episode": episode, "time": time, "timeout": timeout}
        optional |= {"next_state": next_state, "randomized": randomized, "propensity": propensity}
        for role, value in (required | optional).items():
            if callable(value) and role in ("reward", "done"):
                check_parameters(value, f"The {role} function", ["past_a", "s", "a", "next_s"])
                self._functions[f"{role}_function"] = value
            elif value is not None or role in required:
                self._columns[role] = table.as_columns(role, value)
        if exogenous is not None and (np.ndim(exogenous) == 0 or np.size(exogenous)):
            self._columns["exogenous"] = table.as_columns("exogenous", exogenous)
        self.history = checked_history(history)
        self.max_change = checked_max_change(max_change, self._columns["action"])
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
        if self.action_space is not None:
            self._check_space(self.action_space)

    def _check_space(self, space: AnySpace) -> None:
        if not isinstance(space, Box | Discrete | MultiDiscrete | MultiBinary | Choices):
            raise UsageTypeError(
                f"action_space must be a Gymnasium space, such as Box(0, 100, (2,)) or "
                f"Discrete(5), or a list of the actions; got {space!r}."
            )
        if self.max_change and not isinstance(space, Box):
            raise UsageError(f"max_change needs continuous actions, not {space}. Leave it out.")
        shape, width = numbered(space).shape or (), len(self._columns["action"])
        if len(shape) > 1 or math.prod(shape) != width:
            raise UsageError(
                f"action names {width} columns, which does not fit {space}. Give a space of shape "
                f"({width},)."
            )

    def load(self) -> Dataset:
        """Read the files. `dropped` counts every row that gave no transition."""
        steps, names, skipped, blanks = self._read(texts := Texts())
        labels = texts.settle(names["state"])
        steps.states = texts.expanded(steps.states, labels)
        if steps.next_states is not None:
            steps.next_states = texts.expanded(steps.next_states, labels)
        state_names, framing = self._framing(names, labels)
        if (space := self.action_space) is None:
            may_choose = not self.max_change and steps.randomized is None
            space = _infer_space(steps.actions, may_choose)
        else:
            steps.actions = clipped(steps.actions, space, "the log")
        if space is not None and not isinstance(space, Box):
            steps.incomplete |= np.isnan(steps.actions).any(axis=1)
            codes = np.nan_to_num(steps.actions).astype(np.int64)
            steps.actions = codes.reshape(-1, *space.shape or ())
        if isinstance(self.action_space, Choices):  # Its column was read as places in the list.
            steps.actions = self._members()[steps.actions]
        listed = ", ".join(f"{name!r} ({n:,})" for name, n in (+blanks).most_common(5))
        where = f" Values are missing in {listed}." * bool(listed)
        try:
            dataset = steps.dataset(
                framing,
                **self._functions,
                dropped=skipped,
                action_space=space,
                state_names=state_names,
                action_names=names["action"],
                has_episodes=bool((steps.breaks == END).any()),
            )
        except NoRowsError as error:
            raise NoRowsError(f"{error}{where}") from None
        _warn_of_losses(dataset, where)
        return dataset

    def _members(self) -> np.ndarray:
        """The listed actions, as an array of numbers if they all are, for functions to work on."""
        members = self.action_space.members
        if np.array(members).dtype.kind in "fiu":
            return np.array(members)
        if self.history:
            raise UsageError("history needs actions that are numbers. Give the labels codes.")
        return np.array(members, object)

    def _read(self, texts: Texts) -> tuple[Steps, Names, Counter[str], Counter[str]]:
        """All the tables' rows, each role's columns, and the sums of `skipped` and `blanks`."""
        skipped, blanks = Counter[str](), Counter[str]()
        wanted = [c for columns in self._columns.values() for c in columns if isinstance(c, str)]
        parts, times, names, firsts = [], [], Names(), dict[str, tuple[str, Steps]]()
        for file, log in read_tables(self.path, wanted, self.sheets):
            places = {role: list(map(log.find, cs)) for role, cs in self._columns.items()}
            names = _names(log, places, names)
            log.mark_missing(itertools.chain(*places.values()), self.missing)
            steps, own_times = self._steps(log, places, texts)
            # Without times, only its name shows that log.xlsx is log.csv again.
            other_file, other = firsts.setdefault(LOG_SUFFIX.sub("", file), (file, steps))
            is_twin = other_file != file and not own_times
            if is_twin and np.array_equal(steps.states, other.states, equal_nan=True):
                steps.breaks[:] = COPY
            parts.append(steps)
            times.append(own_times)
            blanks.update(log.blanks)
            skipped.update(log.skipped)
            del log
        return merged(parts, times), names, skipped, blanks

    def _framing(
        self, names: Names, labels: dict[int, list[str]]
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
        widths = len(entries), len(names["action"])
        framing = Framing(*widths, self.history, self.max_change, tuple(exogenous), tuple(texts))
        return entries, None if framing == Framing(*widths) else framing

    def _steps(self, log: Table, places: Places, texts: Texts) -> tuple[Steps, Times]:
        size = len(log.rows)
        order, breaks, times, unplaced = timeline(
            log, places, self.time_format, self.decimal, self.max_gap
        )
        for column in places.get("time", []) + places.get("episode", []):
            lost = log.cells(column).filter(unplaced)
            log.blanks[log.names[column]] = cells.tidy(lost).null_count()

        def numbers(role: str) -> Any:
            if role not in places:
                return None
            values = np.empty((size, len(places[role])), np.float32)
            for i, column in enumerate(places[role]):
                found = texts.codes(log, column, i) if role.endswith("state") else None
                if role == "action" and isinstance(self.action_space, Choices):
                    found = cells.choices(log, column, self.action_space, self.decimal)
                elif found is None:
                    found = cells.numbers(log, column, self.decimal)
                values[:, i] = cells.as_float32(log, column, found)
                log.blanks[log.names[column]] = blank = int(np.isnan(values[:, i]).sum())
                if size and blank == size:
                    raise UsageError(f"{log.path}: the column {log.names[column]!r} is empty.")
            if role == "action":
                self._require_in_space(log, places[role], values)
            if role == "state":  # So that no row leads to one whose time or episode is unknown.
                values[unplaced] = np.nan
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
            unflagged,
            numbers("randomized"),
            numbers("propensity"),
        ), times

    def _require_in_space(self, log: Table, columns: list[int], actions: np.ndarray) -> None:
        if (space := self.action_space) is None:
            return
        allowed = numbered(space)
        if isinstance(space, Box) and space.dtype.kind == "f":  # A little more is clipped later.
            margin = _OVERSHOOT * np.nan_to_num(space.high - space.low, posinf=0)
            allowed = Box(space.low - margin, space.high + margin, dtype=space.dtype.type)
        for row, i in np.argwhere(signature.outside(actions, allowed) & ~np.isnan(actions))[:1]:
            problem = f"is not in {space}. Correct it, list it in missing, or widen the space."
            raise log.error(columns[i], row, problem)


def _names(log: Table, places: Places, first: Names) -> Names:
    """The header's own spelling of each role's columns. It must match the `first` table's."""
    used = Counter(places["state"] + places["action"])
    if twice := [log.names[column] for column, count in used.items() if count > 1]:
        raise UsageError(f"state and action name the column {twice[0]!r} twice. Name it once.")
    taken, names = Counter(log.names[column] for column in used), dict(first)
    for role, columns in places.items():
        own = [log.names[c] + f" (column {c})" * (taken[log.names[c]] > 1) for c in columns]
        if list(map(table.key, own)) != list(map(table.key, names.setdefault(role, own))):
            raise UsageError(
                f"In {log.path}, the positions given as {role} hold {own}, but in the first file "
                f"{names[role]}. Give the columns by name."
            )
    return names


def _infer_space(actions: np.ndarray, may_choose: bool) -> AnySpace | None:
    known = actions[~np.isnan(actions).any(axis=1)]
    if not len(known):
        return None
    low, high = known.min(axis=0), known.max(axis=0)
    if may_choose and len(low) == 1 and -_MOST_CODES < low[0] < high[0] < _MOST_CODES:
        codes = np.unique(known)
        has_gap, are_repeated = (np.diff(codes) > 1).any(), len(known) >= 10 * len(codes)
        if (codes % 1 == 0).all() and (are_repeated or (codes[0] == 0 and not has_gap)):
            listed = codes.astype(int).tolist()
            return Choices(listed) if has_gap else Discrete(len(listed), start=listed[0])
    return Box(low, high, dtype=np.float32)


def _warn_of_losses(dataset: Dataset, where: str) -> None:
    harmless = REASONS[END], REASONS[COPY]
    lost = sum(n for reason, n in dataset.dropped.items() if reason not in harmless)
    if lost > max(50, len(dataset) / 3):
        warnings.warn(
            f"Only {len(dataset):,} rows of the log gave a transition. Dropped: "
            f"{dataset_checks.describe_drops(dataset.dropped)}.{where} If the rows are not in "
            "time order, sort them; if their spacing is uneven by design, raise max_gap.",
            stacklevel=3,
        )
