"""Putting a log's rows in time order, and finding where an episode or the time breaks off."""

from __future__ import annotations

import re
from typing import TYPE_CHECKING

import numpy as np

from rlcore._base import trees
from rlcore._base.checks import UsageError
from rlcore.offline.loaders import cells
from rlcore.offline.loaders.base import COPY, END, FILE_END, GAP, JOINED, REPEAT, RESTART, Steps
from rlcore.offline.loaders.table import Table, polars

if TYPE_CHECKING:
    from polars import Series

Places = dict[str, list[int]]
Times = dict[str, np.ndarray]
"""The time of each row, in seconds if it has a unit, by each date format that fits."""
_GAP_FACTOR = 1.5
_FIRST_DATE = 3e8  # In 1979. A smaller time counts from the start of a run or of a day.
_FEWEST_UNDATED = 20  # Without dates, fewer equal rows may be an episode that was played again.
_MOST_COMPARED = 100  # Simulated episodes may all begin alike, and every pair would be too many.
_DAY = 86_400.0
_CLOCK = r"^(\d+):([0-5]\d)(?::([0-5]\d))?([.,]\d+)? ?([ap]m)?$"
_HOUR = "%[-_0]?[HIklRTXr]"
_CLOCKS = (" %H:%M:%S%.f", " %H:%M:%S%.f%#z", " %H:%M", " %H:%M%#z", " %I:%M:%S%.f %p", " %I:%M %p")


def timeline(
    log: Table, places: Places, time_format: str | None, decimal: str | None, max_gap: float | None
) -> tuple[np.ndarray, np.ndarray, Times, np.ndarray]:
    """One table's rows in order, the break below each, their times, and the rows with no place.

    Args:
        places: The columns of each role. Only "episode" and "time" matter, and may be absent.
    """
    size = len(log.rows)
    order, episode, unplaced = np.arange(size), np.zeros(size, np.int64), np.zeros(size, bool)
    if "episode" in places:
        labels = cells.labels(log, places["episode"][0])
        episode = labels[np.maximum.accumulate(np.where(labels == 0, 0, order))]
        # Merged cells are saved with each label only on its first row.
        is_merged = np.count_nonzero(labels) == labels.max(initial=0)
        unplaced = (episode if is_merged else labels) == 0
        if 2 * np.count_nonzero(np.diff(episode)) >= size:  # Several units are logged in turn.
            _, first, codes = np.unique(episode, return_index=True, return_inverse=True)
            order = np.argsort(first[codes], kind="stable")
    breaks, options = _boundaries(log, episode, order), {}
    if "time" in places:
        options = _readings(log, places["time"], time_format, decimal)
        each = list(options.values())
        steps = np.diff(each[0][order])[breaks[:-1] == JOINED]
        if np.count_nonzero(steps < 0) > 4 * np.count_nonzero(steps > 0):  # The newest is first.
            breaks = _boundaries(log, episode, order := order[::-1])
        joined, unplaced = breaks == JOINED, unplaced | np.isnan(each[0])
        found = [_breaks_in(times[order], joined, max_gap) for times in each]
        if len(differ := np.flatnonzero(found[0] != found[-1])):
            raise log.error(places["time"][0], order[differ[0] + 1], _ambiguous("gaps", options))
        repeats = np.flatnonzero(found[0] == REPEAT)
        if 2 * len(repeats) >= max(int(joined[:-1].sum()), 4):
            problem = (
                "is also the time of the row above, as for most rows. If the stamps are too coarse "
                "for the log, leave time out; if several units share it, name theirs as episode."
            )
            raise log.error(places["time"][0], order[repeats[0] + 1], problem)
        breaks[joined] = found[0][joined]
    if "episode" in places:
        breaks[-1:] = END
    return order, breaks, {form: times[order] for form, times in options.items()}, unplaced


def merged(parts: list[Steps], readings: list[Times]) -> Steps:
    """The rows of all the tables, with copies marked. Dates put the unbroken runs in order."""
    steps = Steps.join(parts)
    if not readings[0]:
        return steps
    # One file's 03/13/2024 shows how to read another's 03/04/2024.
    shown = {form for own in readings if len(own) == 1 for form in own}
    fits = [[own[form] for form in own if form in shown] or [*own.values()] for own in readings]
    times, other = (np.concatenate([own[i] for own in fits]) for i in (0, -1))
    rises = [(np.diff(each) > 0).all() for each in (times, other)]
    if all(rises) or (any(rises) and len(parts) == 1):
        return steps
    tables = np.unique(np.cumsum([0, *(len(part.breaks) for part in parts)]))
    if np.mean(np.fmin.reduceat(times, tables[:-1]) > _FIRST_DATE) < 0.5:
        _mark_copies(steps, times, tables, _FEWEST_UNDATED)
        return steps
    runs = np.append(0, np.flatnonzero(steps.breaks >= END) + 1)
    if not np.array_equal(order := _by_time(times, runs), _by_time(other, runs)):
        raise UsageError(f"The log's dates {_ambiguous('order', max(readings, key=len))}")
    _mark_copies(steps, times, runs, 1)
    return Steps(*(trees.take(column, order) for column in vars(steps).values()))


def _ambiguous(what: str, options: Times) -> str:
    fix = f"Give time_format as {' or '.join(map(repr, options))}."
    return f"could have the day or the month first, which decides the {what} of the log. {fix}"


def _by_time(times: np.ndarray, bounds: np.ndarray) -> np.ndarray:
    """Sort the runs between `bounds` by their middle rows, since a bad stamp may end a run."""
    known = np.flatnonzero(~np.isnan(times))
    middles = np.interp((bounds[:-1] + bounds[1:] - 1) // 2, known, times[known])
    return np.argsort(middles.repeat(np.diff(bounds)), kind="stable")


def _mark_copies(steps: Steps, times: np.ndarray, bounds: np.ndarray, fewest: int) -> None:
    """Where two runs between `bounds` agree for as long as both last, mark one's rows as copies.

    Whole runs are compared because parallel units may agree in single rows by chance.
    """
    columns = [c for c in (times, steps.states, steps.actions, steps.rewards) if c is not None]
    keys = polars().DataFrame(np.column_stack(columns), orient="row").hash_rows().to_numpy()
    # Each run is looked for by its first row, and by its second in case the first was corrected.
    starts = np.union1d(bounds[:-1], np.minimum(bounds[:-1] + 1, len(keys) - 1))
    by_key, sizes = np.argsort(keys, kind="stable"), np.diff(bounds)
    ends, lengths = bounds[1:].repeat(sizes), sizes.repeat(sizes)
    for start, at in zip(starts, np.searchsorted(keys, keys[starts], sorter=by_key), strict=True):
        alike = by_key[at : at + _MOST_COMPARED]
        for row in alike[(keys[alike] == keys[start]) & (ends[alike] != ends[start])]:
            # The run that ends first gives way, so that no transition is lost at its end.
            copy = min(row, start, key=lambda i: (ends[i] - i, lengths[i], -i))
            size = ends[copy] - copy
            same = keys[row : row + size] == keys[start : start + size]
            if size >= fewest and same.mean() >= 0.9:  # A later export may correct a few cells.
                steps.breaks[copy + np.flatnonzero(same)] = COPY


def _boundaries(log: Table, episode: np.ndarray, order: np.ndarray) -> np.ndarray:
    """For the rows in this order, the breaks at a new episode or at a repeated header."""
    breaks = np.full(len(order), JOINED, np.int8)
    breaks[:-1][np.diff(episode[order]) != 0] = END
    breaks[:-1][np.diff(np.searchsorted(log.restarts, order)) != 0] = FILE_END
    return breaks


def _readings(
    log: Table, columns: list[int], time_format: str | None, decimal: str | None
) -> Times:
    """Read a time column, or a date column and a time column."""
    typed, stamps = cells.typed_times(log, columns[0])
    if len(columns) == 1:
        first = _first(stamps)
        if not (time_format or re.match(_CLOCK, first) or _date_formats(first)):
            if np.isnan(typed).all():
                times = cells.numbers(log, columns[0], decimal)
                return {"": np.where(np.isinf(times), np.nan, times)}
        options = _parse_column(log, columns[0], stamps, time_format)
        return {form: _past_midnight(np.fmax(typed, times)) for form, times in options.items()}

    date_format, *clock_format = re.split(f"[ T]*(?={_HOUR})", time_format or "", maxsplit=1)
    days = _parse_column(log, columns[0], stamps, date_format)
    typed_clock, clock = cells.typed_times(log, columns[1])
    # On the first day of 1970, a time of day is its own number of seconds.
    stamps = "1970-01-01 " + cells.tidy(clock).str.to_uppercase()
    (seconds,) = _parse_column(log, columns[1], stamps, " ".join(["%F", *clock_format])).values()
    seconds = np.fmax(typed_clock % _DAY, seconds)
    return {form: np.fmax(typed, day) // _DAY * _DAY + seconds for form, day in days.items()}


def _first(stamps: Series) -> str:
    """The first cell that is not blank, tidied."""
    samples = (cells.tidy(some).drop_nulls() for some in (stamps.head(1000), stamps.drop_nulls()))
    return next((sample[0] for sample in samples if len(sample)), "")


def _parse_column(table: Table, column: int, stamps: Series, time_format: str | None) -> Times:
    """Parse text as seconds, by each date format that fits all of it. Blanks are NaN."""
    if not (first := _first(stamps)):
        return {"": np.full(len(stamps), np.nan)}
    stamps = stamps.cast(polars().String).str.strip_chars()
    if time_format and re.search(f"{_HOUR}|%[Msc+]", time_format):
        options = {time_format: _with_format(stamps, time_format)}
    elif not time_format and re.match(_CLOCK, first):
        options = {"": _clock_seconds(cells.tidy(stamps))}
    else:
        dates = [time_format] if time_format else _date_formats(first) or ["%F"]
        options = {date: _parse(stamps, date) for date in dates}
    failures = {form: _unread(stamps, seconds) for form, seconds in options.items()}
    if all(map(len, failures.values())):
        problem = "is not a time stamp like the others, or does not match time_format. Correct it, "
        fix = "or give time_format in the codes of Python's strptime."
        raise table.error(column, min(failures.values(), key=len)[0], problem + fix)
    return {form: seconds for form, seconds in options.items() if not len(failures[form])}


def _unread(stamps: Series, seconds: np.ndarray) -> np.ndarray:
    rows = np.flatnonzero(np.isnan(seconds))
    return np.asarray(rows[cells.tidy(stamps.gather(rows)).is_not_null().to_numpy()])


def _with_format(stamps: Series, time_format: str) -> np.ndarray:
    try:
        # Python writes a fraction as ".%f", where polars would read whole nanoseconds.
        pattern, others = re.subn("(?<=%S)[,:]%f", "%.f", time_format.replace(".%f", "%.f"))
        if others:
            stamps = stamps.str.replace(r"^(.*\d\d)[,:](\d+)([^,:]*)$", "${1}.${2}${3}")
        if not re.search("%[-_0]?[YyFDdesjc+]", pattern):
            return cells.seconds(stamps.str.to_time(pattern, strict=False))
        return cells.seconds(stamps.str.to_datetime(pattern, time_unit="us", strict=False))
    except polars().exceptions.PolarsError as error:
        reason = str(error).splitlines()[0]
        raise UsageError(f"The time_format {time_format!r} can't be used: {reason}") from None


def _date_formats(stamp: str) -> list[str]:
    """The ways to read the date with which `stamp` begins."""
    if found := re.match(r"\d{4}([-/.])\d{1,2}\1\d", stamp):
        return [found[1].join(["%Y", "%m", "%d"])]
    if found := re.match(r"\d{1,2}([-/.])\d{1,2}\1(\d+)", stamp):
        year = "%y" if len(found[2]) == 2 else "%Y"
        orders = [["%d", "%m", year], ["%m", "%d", year]]
        return [found[1].join(order) for order in orders[: 1 if found[1] == "." else 2]]
    if found := re.match(r"\d{1,2}([-/ ])[a-z]{3,9}\1\d", stamp):
        return [found[1].join(["%d", "%B", "%Y"])]
    if found := re.match(r"[a-z]{3,9} \d{1,2}(,?) \d{4}", stamp):
        return [f"%B %d{found[1]} %Y"]
    return ["%Y%m%d"] if re.match(r"\d{8}[t ]\d\d:", stamp) else []


def _parse(stamps: Series, date: str) -> np.ndarray:
    """Seconds since 1970. Spreadsheets leave out zero seconds and midnight, so forms may mix."""
    seconds, rows = np.full(len(stamps), np.nan), np.arange(len(stamps))
    clocks = [*_CLOCKS, "", *(f"T{clock[1:]}" for clock in _CLOCKS[:4])]
    for _ in range(2):
        # A format that fails is slow, so the one that fits the first rows goes first.
        misses = {c: np.isnan(_with_format(stamps.head(20), date + c)).sum() for c in clocks}
        for clock in sorted(clocks, key=misses.__getitem__):
            seconds[rows] = found = _with_format(stamps, date + clock)
            left = np.flatnonzero(np.isnan(found))
            if not len(left):
                return seconds
            stamps, rows = stamps.gather(left), rows[left]
        stamps = stamps.str.normalize("NFKC").str.replace(r"(:\d\d),(\d)", "${1}.${2}")
        stamps = stamps.str.replace(r" ?UTC$", "Z").str.replace(r", (\d+:)", " ${1}")
    return seconds


def _clock_seconds(text: Series) -> np.ndarray:
    """Seconds from h:mm, h:mm:ss.f, or a spreadsheet's mm:ss.f."""
    *whole, fraction, half = text.str.extract_groups(_CLOCK).struct.unnest().iter_columns()
    first, second, third = map(cells.floats, whole)
    if half.is_not_null().any():
        first = first % 12 + 12 * (half == "pm").fill_null(False).to_numpy()
    rest = np.nan_to_num(cells.floats(fraction.str.replace(",", ".")))
    if np.isnan(third).all() and fraction.is_not_null().any():
        return np.asarray(60 * first + second + rest)
    return np.asarray(3600 * first + 60 * second + np.nan_to_num(third) + rest)


def _past_midnight(seconds: np.ndarray) -> np.ndarray:
    """Times of day, made to go on where the clock comes round."""
    if not (seconds >= _DAY).any():
        known = np.flatnonzero(~np.isnan(seconds))
        turns = np.trunc(np.diff(seconds[known]) / (0.51 * _DAY))
        seconds[known[1:]] -= _DAY * np.cumsum(turns)
    return seconds


def _breaks_in(times: np.ndarray, joined: np.ndarray, max_gap: float | None) -> np.ndarray:
    """For each `joined` row, whether and how the time breaks off below it."""
    steps = np.where(joined, np.append(np.diff(times), np.nan), np.nan)
    if max_gap is None and len(forward := steps[steps > 0]):
        max_gap = _GAP_FACTOR * np.quantile(forward, 0.5, method="lower")
    kinds = [steps < 0, steps == 0, steps > (max_gap or np.inf) * (1 + 1e-6)]
    return np.select(kinds, [RESTART, REPEAT, GAP], JOINED).astype(np.int8)
