"""The text that `rlcore data` prints about a log or a benchmark dataset."""

import dataclasses
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium.spaces import Box

from rlcore._base.checks import UsageError
from rlcore.experiments.reports.comparison import aligned
from rlcore.offline import AppDataLoader, BaseBMLoader, D4rlDataLoader
from rlcore.offline.loaders import cells, table
from rlcore.offline.loaders.d4rl import task_of
from rlcore.offline.loaders.sources import find_files, read_tables
from rlcore.policies import Dataset

_MOST_LISTED = 100
_LISTS = "state", "action", "next_state", "missing", "action_space"
_UNIT = r"( ?[(\[].*[)\]])?"
_INDEX = r"s?([ _.\[]?\d+\]?|[ _.].+)?"
_USUAL_NAMES = {
    "time": rf"(time|time[ _]?stamp|date[ _]?time|date|time[ _](s|sec|ms)){_UNIT}",
    "episode": r"(episode|ep|batch|run|trial|traj|trajectory)([ _]?(id|no|number|index))?",
    "reward": rf"(rewards?|rew){_UNIT}",
    "done": r"(is[ _])?(dones?|terminals?|terminated|terminations?)",
    "timeout": r"(is[ _])?(timeouts?|truncated|truncations?)",
    "action": rf"(action|act){_INDEX}",
}


@dataclasses.dataclass
class DataColumn:
    """One column. `values` is None if it holds no numbers, and `note` then says what it holds.

    A log's column also has a `size`, which is its number of rows.
    """

    name: str
    role: str
    values: np.ndarray | None
    note: str = ""
    size: int = 0

    def summary(self) -> list[str]:
        """The minimum, mean, maximum, how many values are missing, and the note."""
        if self.values is None:
            return ["", "", "", "", self.note]
        known = self.values[np.isfinite(self.values)]
        missing = f"{len(self.values) - len(known):,}"
        if not len(known):
            return ["", "", "", missing, "empty"]
        numbers = known.min(), known.mean(dtype=float), known.max()
        note = "never changes" if numbers[0] == numbers[2] else self.note
        return [*(f"{number + 0:.6g}" for number in numbers), missing, note]


@dataclasses.dataclass
class DataReport:
    """The columns of a source, and the dataset that it gives."""

    title: str
    source: str
    columns: list[DataColumn]
    dataset: Dataset | None
    has_rewards: bool = True
    has_actions: bool = True
    remarks: Sequence[str] = ()

    def text(self) -> str:
        """The report, for a terminal."""
        rows = [["", "column", "role", "min", "mean", "max", "missing", ""]]
        listed = self.columns[:_MOST_LISTED]
        rows += [[str(i), c.name, c.role, *c.summary()] for i, c in enumerate(listed)]
        lines = [f"{self.title}: {self.source}", "", *aligned(rows, numeric=(0, 3, 4, 5, 6))]
        if more := len(self.columns) - len(listed):
            lines.append(f"and {more:,} more")
        lines += ["", *(f"{label:<13}{text}" for label, text in self._facts())]
        return "\n".join([*lines, *(f"\n{remark}" for remark in self.remarks)])

    def _facts(self) -> Iterator[tuple[str, str]]:
        if (data := self.dataset) is None:
            return
        lengths, ended = data.episode_lengths, int(np.count_nonzero(data.terminated))
        sizes = f"{lengths.min():,} to {lengths.max():,}" if np.ptp(lengths) else f"{lengths[0]:,}"
        yield "transitions", f"{len(data):,}"
        if data.has_episodes:
            yield "episodes", f"{data.n_episodes:,}, of {sizes} steps; {ended:,} terminated"
        else:
            yield "episodes", f"none; unbroken stretches: {data.n_episodes:,}, of {sizes} steps"
        if self.has_rewards:
            each = data.episode_returns()
            spread = f"std {each.std():.6g}, from {each.min():.6g} to {each.max():.6g}"
            yield "returns", f"mean {each.mean():.6g}, {spread}"
        else:
            yield "returns", "unknown, since there is no reward column"
        if self.has_actions:
            space = data.action_space()
            kind = "continuous, " if isinstance(space, Box) else "discrete, "
            yield "actions", kind + str(space) + ", with masks" * (data.masks is not None)
        drops = [f"{count:,} {reason}" for reason, count in data.dropped.items()]
        for i, drop in enumerate(drops or ["none"]):
            yield "rows dropped" * (i == 0), drop


def of_benchmark(title: str, loader: BaseBMLoader) -> DataReport:
    """The report on D4RL or Minari data."""
    data = loader.load()
    columns = [
        *_columns("observations", "state", data.observations),
        *_columns("actions", "action", data.actions),
        DataColumn("rewards", "reward", data.rewards),
    ]
    remarks = []
    if loader.reference_scores is not None:
        score = loader.normalized_score(float(data.episode_returns().mean()))
        remarks.append(f"The mean return scores {score:.1f}, where random is 0 and an expert 100.")
    elif isinstance(loader, D4rlDataLoader) and (task := task_of(loader.path)):
        remarks.append(f"There are no reference scores for D4RL's {task}, so no normalised score.")
    kind = type(loader).__name__.removesuffix("DataLoader").replace("D4rl", "D4RL")
    return DataReport(title, f"{kind} format", columns, data, remarks=remarks)


def _columns(
    name: str, role: str, tree: np.ndarray | dict[str, Any] | tuple[Any, ...]
) -> Iterator[DataColumn]:
    if isinstance(tree, dict | tuple):
        for key, part in tree.items() if isinstance(tree, dict) else enumerate(tree):
            yield from _columns(f"{name}[{key!r}]", role, part)
    elif tree.ndim > 2:
        means = tree.reshape(len(tree), -1).mean(axis=1)
        yield DataColumn(name, role, means, f"the mean of each {tree.shape[1:]} array")
    elif tree.ndim == 2:
        yield from (DataColumn(f"{name}[{i}]", role, values) for i, values in enumerate(tree.T))
    else:
        yield DataColumn(name, role, tree)


def of_log(
    sources: list[str], given: dict[str, list[Any]], settings: Mapping[str, Any]
) -> DataReport:
    """The report on a log. Roles that are not `given` are guessed from the columns."""
    paths = find_files(sources)
    wanted = [c for columns in given.values() for c in columns if isinstance(c, str)]
    logs = (log for _, log in read_tables(paths, wanted, settings["sheet"] or ()))
    log = next(logs)
    each = [_log_columns(log, settings), *(_log_columns(other, settings) for other in logs)]
    columns = [_joined(i, each) for i in range(len(log.names))]
    roles = {role: list(map(log.find, columns)) for role, columns in given.items()}
    taken = {i for columns in roles.values() for i in columns}
    unset = {role: found for role, found in _guess_roles(log).items() if role not in roles}
    guessed = {role: found for role, found in unset.items() if taken.isdisjoint(found)}
    roles = {role: columns for role, columns in (guessed | roles).items() if columns}
    for role, places in roles.items():
        for i in places:
            columns[i].role = role + "?" * (role in guessed)
    if "state" not in roles:
        # Columns that are mostly blank would cost most of the rows.
        usable = [c.values is not None and np.isfinite(c.values).mean() > 0.5 for c in columns]
        roles["state"] = [i for i, c in enumerate(columns) if usable[i] and not c.role]
        for i in roles["state"]:
            columns[i].role = "state?"

    counts = Counter(map(table.key, log.names))
    arguments: dict[str, Any] = {
        role: [_name_or_position(log.names[i], i, counts) for i in places]
        for role, places in roles.items()
    }
    arguments |= {name: value for name, value in settings.items() if value is not None}
    title, source = str(log.path), f"{sum(own[0].size for own in each):,} rows; {log.layout}"
    if len(each) > 1:
        parts = "files" if len(each) == len(paths) else "sheets"
        title = f"{', '.join(sources[:3])}{', ...' * (len(sources) > 3)} ({len(each):,} {parts})"
        source = source.replace("; ", " in all; the first is ", 1)
    report = DataReport(title, source, columns, None, "reward" in roles, "action" in roles)
    del log, each
    report.remarks = [_advice(sources, arguments, any("?" in c.role for c in columns))]
    if "action" not in roles:  # Which rows join up does not depend on which column is the action.
        *arguments["state"], arguments["action"] = arguments["state"] or [None]
    if arguments["state"]:
        arguments.setdefault("reward", lambda past_a, s, a, next_s: np.zeros(len(s)))
        report.dataset = AppDataLoader(paths, **arguments).load()
    return report


def _guess_roles(log: table.Table) -> dict[str, list[int]]:
    """The columns whose names or time stamps say what they are for. The report shows each guess."""
    roles, names = {}, log.names
    for role, pattern in _USUAL_NAMES.items():
        found = [i for i, name in enumerate(names) if re.fullmatch(pattern, name, re.IGNORECASE)]
        if role == "time" and {names[i].lower() for i in found} == {"date", "time"}:
            roles[role] = sorted(found, key=lambda i: names[i].lower())
        elif found:
            roles[role] = found if role == "action" else found[:1]
    if {*(stamps := _stamp_columns(log))} > {*roles.get("time", ())}:
        roles["time"] = stamps
    return roles


def _stamp_columns(log: table.Table) -> list[int]:
    """The first date column, clock column, or pair of them, whose stamps change in most rows."""
    dates, clocks, top = list[int](), list[int](), log.frame.head(100)
    for i, column in enumerate(top.iter_columns()):
        sample = [str(cell).strip() for cell in column.drop_nulls()]
        if sample and all(map(cells.STAMP.fullmatch, sample)):
            (clocks if re.match(r"\d+:", sample[0]) else dates).append(i)
    for choice in [*([i] for i in dates), dates[:1] + clocks[:1]]:
        if choice and 2 * top[:, choice].n_unique() > len(top):
            return choice
    return []


def _name_or_position(name: str, i: int, counts: Counter[str]) -> str | int:
    """Refer to a column by its name if that is unique, and otherwise by its position."""
    return name if counts[table.key(name)] == 1 and name != f"column {i}" else i


def _log_columns(log: table.Table, settings: Mapping[str, Any]) -> list[DataColumn]:
    log.mark_missing(range(len(log.names)), settings["missing"] or ())
    return [_log_column(log, i, settings["decimal"]) for i in range(len(log.names))]


def _joined(place: int, tables: list[list[DataColumn]]) -> DataColumn:
    """The first table's column at `place`, followed by the column of that name in each other."""
    name, parts = tables[0][place].name, []
    for own in tables:
        alike = (c for c in [*own[place:], *own] if table.key(c.name) == table.key(name))
        parts.append(next(alike, None) or DataColumn(name, "", np.full(own[0].size, np.nan)))
    if texts := [part.note for part in parts if part.values is None]:
        ends = f"{texts[0].partition(' ... ')[0]} ... {texts[-1].rpartition(' ... ')[2]}"
        return DataColumn(name, "", None, next((t for t in texts if t.startswith("unread")), ends))
    return DataColumn(name, "", np.concatenate([p.values for p in parts if p.values is not None]))


def _log_column(log: table.Table, i: int, decimal: str | None) -> DataColumn:
    try:
        cells.as_float32(log, i, values := cells.numbers(log, i, decimal))  # It may be too large.
        return DataColumn(log.names[i], "", values, size=len(log.rows))
    except UsageError as error:
        column = log.cells(i).drop_nulls()
        first, last = (" ".join(str(cell).split())[:30] for cell in (column[0], column[-1]))
        sample = [str(cell).strip() for cell in column.head(50).to_list()]
        numeric = [cell for cell in sample if cells.looks_like_number(cell)]
        note = f"{first} ... {last}"
        if 2 * len(numeric) > len(sample):
            note = f"unreadable: {error}"
        return DataColumn(log.names[i], "", None, note, len(log.rows))


def _advice(sources: list[str], arguments: Mapping[str, Any], guessed: bool) -> str:
    shown = {"state": "[...]", "action": "[...]", "reward": "..."}
    for role, value in arguments.items():
        is_one = isinstance(value, list) and len(value) == 1 and role not in _LISTS
        shown[role] = repr(value[0] if is_one else value)
    listed = ", ".join(f"{role}={value}" for role, value in shown.items())
    path = sources[0] if len(sources) == 1 else sources
    call = f"AppDataLoader({path!r}, {listed}).load()"
    guess = "A role with ? is a guess; set roles with --state, --action, --reward and so on.\n"
    return f"{guess * guessed}In Python: {call}"
