"""AppDataLoader."""

import datetime
import itertools

import numpy as np
import polars as pl
import pytest
from gymnasium.spaces import Box, Discrete, MultiDiscrete
from hypothesis import given, settings
from hypothesis import strategies as st

from rlcore._base.checks import MistakeError, UsageError
from rlcore.data import memory
from rlcore.offline import AppDataLoader, write_sample_log

CLEAN = """\
time,run,Température,level,valve,reward,done,note
2024-03-14 09:00:00,A,20.5,1200.5,0.25,-1.5,false,ok
2024-03-14 09:01:00,A,21.5,1300.5,0.5,-0.5,false,ok
2024-03-14 09:02:00,A,22.5,1400.5,0.75,0.5,false,ok
2024-03-14 09:03:00,B,23.5,1500.5,0.25,1.5,false,ok
2024-03-14 09:04:00,B,24.5,1600.5,0.5,2.5,true,ok
"""
HEADER, BODY = CLEAN.split("\n", 1)
SEMICOLONS = CLEAN.replace(",", ";")
GERMAN = SEMICOLONS.replace(".", ",")
ROLES = {"state": ["Température", "level"], "action": "valve", "reward": "reward", "done": "done"}
ROLES |= {"episode": "run", "time": "time"}
POSITIONS = {"state": [2, 3], "action": 4, "reward": 5, "done": -2, "episode": 1, "time": 0}


def edited(old, new, text=CLEAN):
    assert old in text
    return text.replace(old, new)


def thousands(text, mark):
    for hundreds in "23456":
        text = edited(f"1{hundreds}00", f"1{mark}{hundreds}00", text)
    return text


def each_line(f, text=CLEAN):
    return "".join(f(line) + "\n" for line in text.splitlines())


@pytest.fixture
def load(tmp_path):
    def load(content, **roles):
        path = tmp_path / "log.csv"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return AppDataLoader(path, **{"state": "s", "action": "a", "reward": "r"} | roles).load()

    return load


def pairs(data):
    return list(zip(data.observations[:, 0], data.next_observations[:, 0], strict=True))


def assert_is_the_clean_log(data):
    assert data.observations.tolist() == [[20.5 + i, 1200.5 + 100 * i] for i in (0, 1, 3, 4)]
    assert data.next_observations[:, 0].tolist() == [21.5, 22.5, 24.5, 24.5]
    assert data.actions.tolist() == [[0.25], [0.5], [0.25], [0.5]]
    assert data.rewards.tolist() == [-1.5, -0.5, 1.5, 2.5]
    assert data.terminated.tolist() == [False, False, False, True]
    assert data.truncated.tolist() == [False, True, False, False]
    assert (data.n_episodes, data.dropped) == (2, {"at the end of an episode": 1})


SAVED = {
    "clean": CLEAN,
    "semicolons": SEMICOLONS,
    "tabs": CLEAN.replace(",", "\t"),
    "decimal commas": GERMAN,
    "quoted decimal commas": each_line(lambda x: '"' + x.replace(";", '","') + '"', GERMAN),
    "thousands points": thousands(GERMAN, "."),
    "thousands spaces": thousands(GERMAN, "\xa0"),
    "thousands commas": thousands(SEMICOLONS, ","),
    "bom": CLEAN.encode("utf-8-sig"),
    "utf-16": CLEAN.replace(",", "\t").replace("\n", "\r\n").encode("utf-16"),
    "utf-16 with no bom": CLEAN.encode("utf-16-be"),
    "windows-1252": GERMAN.encode("cp1252"),
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "no last newline": CLEAN.rstrip(),
    "title": "Line 3, night shift\n\n" + CLEAN,
    "export details": "Plant,7,,,,,,\nExported,2024-03-15,,,,,,\n,,,,,,,\n" + CLEAN,
    "a title with numbers": "Line,3,4,5,6,7,8,9\n" + CLEAN,
    "merged episode cells": edited("1:00,A", "1:00,")
    .replace("2:00,A", "2:00,")
    .replace("4:00,B", "4:00,"),
    "separator line": "sep=;\n" + GERMAN,
    "group names": "When,,State,,Action,,,\n" + CLEAN,
    "units": f"{HEADER}\n,,°C,mm,%,EUR,,\n{BODY}",
    "dashes for units": f"{HEADER}\n,,-,-,-,-,,\n{BODY}",
    "empty rows": each_line(lambda line: line + "\n\n  \n,,,,,,,"),
    "comments": "# saved by hand\n# "
    + edited("ok\n2024-03-14 09:01", "ok\n# hm\n2024-03-14 09:01"),
    "code fence": f"```csv\n{CLEAN}```\n",
    "names in capitals": HEADER.upper().replace(",", " , ") + "\n" + BODY,
    "separate accents": edited("é", "e\u0301"),
    "spaces": CLEAN.replace(",", ", "),
    "spaces before quotes": edited(",ok", ', "a, b"'),
    "inch marks": edited(",ok", ',5" pipe'),
    "line breaks in text": edited(",ok", ',"a\nb"'),
    "semicolons in text": edited(",ok", ",a;b;c"),
    "flags as digits": edited("false", "0").replace("true", "1"),
    "flags in capitals": edited("false", "FALSE").replace("true", "True"),
    "flags only where true": edited("false", ""),
    "minus signs": edited(",-", ",\u2212"),
    "exponents": edited("20.5", "2.05E+01"),
    "iso stamps": edited(" 09", "T09").replace(":00,", ":00.000+01:00,"),
    "day first": edited("2024-03-14", "14/03/2024"),
    "month first": edited("2024-03-14 09", "3/14/24 9").replace(":00,", " AM,"),
    "either first": edited("2024-03-14", "01/02/2024"),
    "dots": edited("2024-03-14", "14.03.2024"),
    "month names": edited("2024-03-14", "14-Mar-2024"),
    "times of day": edited("2024-03-14 ", ""),
    "numbers for time": edited("2024-03-14 09:", "").replace(":00,", ","),
    "newest first": HEADER + "\n" + "\n".join(reversed(BODY.splitlines())),
}


@pytest.mark.parametrize("roles", [ROLES, POSITIONS], ids=["names", "positions"])
@pytest.mark.parametrize("name", SAVED)
def test_a_log_as_people_save_it_gives_the_clean_dataset(load, name, roles):
    data = load(SAVED[name], **roles)
    assert_is_the_clean_log(data)
    assert [name.lower() for name in data.action_names] == ["valve"]


def test_a_file_with_no_header_keeps_its_first_row(load):
    assert_is_the_clean_log(load(BODY, **POSITIONS))
    spaced = load("# s a r\n0.0  1.5 2.0\n1.0  2.5 3.0\n2.0  1.0 1.0\n")
    assert pairs(spaced) == [(0, 1), (1, 2)]
    numbered = load("0,1,2\n0.5,1.5,2.0\n1.5,2.5,3.0\n", state=0, action=1, reward=2)
    assert pairs(numbered) == [(0.5, 1.5)]


def test_parquet_keeps_its_types(tmp_path):
    frame = pl.read_csv(CLEAN.encode(), try_parse_dates=True).cast({"run": pl.Categorical})
    frame.write_parquet(path := tmp_path / "log [1].parquet")
    assert_is_the_clean_log(AppDataLoader(path, **ROLES).load())
    with pytest.raises(UsageError, match="row 1, column 'time'.*not a number"):
        AppDataLoader(path, "time", "valve", "reward").load()
    path.write_bytes(path.read_bytes()[:-30])
    with pytest.raises(UsageError, match="damaged Parquet"):
        AppDataLoader(path, **ROLES).load()


@pytest.mark.parametrize(
    ("content", "roles", "message"),
    [
        (CLEAN, {"state": "temperatur"}, "no column 'temperatur'. Did you mean 'Température'"),
        (CLEAN, {"action": 8}, "count from 0 to 7"),
        (edited("note", "LEVEL"), {"state": "Level"}, r"2 columns named 'Level'.*\[3, 7\]"),
        (CLEAN, {"state": ["level", "valve"]}, "'valve' twice"),
        ("T\n\n" + edited("22.5", "hot"), {}, "row 6, column 'Température': 'hot' is not a num"),
        (edited("true", "2"), {}, "row 6, column 'done': '2' is neither true nor false"),
        (edited("09:03:00", "noon"), {}, "row 5, column 'time'"),
        (edited("22,5", "22.5", GERMAN), {}, "row 4.*decimal mark ','"),
        (edited("22.5", "22,5"), {}, "row 4: it has more cells.*decimal commas"),
        (CLEAN.replace(".", ","), {}, "row 2: it has more cells.*decimal commas"),
        (edited("0.5,false,ok", '0.5,false,"ok'), {}, "row 3: a quote"),
        (CLEAN, {"action_space": Box(0, 0.5, (1,))}, "row 4, column 'valve': '0.75' is not in Box"),
        (CLEAN, {"action_space": Discrete(2)}, "row 2, column 'valve'"),
        (CLEAN, {"action_space": Box(0, 1, (2,))}, "does not fit"),
        (CLEAN, {"action_space": (0, 1)}, "Gymnasium space"),
        (edited(",ok", ","), {"state": "note"}, "the column 'note' is empty"),
        (CLEAN, {"reward": None}, "reward takes column names"),
        (CLEAN, {"reward": lambda s, a: 0}, r"called with \(past_a, s, a, next_s\)"),
        (CLEAN, {"reward": lambda past_a, s, a, next_s: s[0]}, r"index columns as s\[:, 0\]"),
        (CLEAN, {"reward": lambda past_a, s, a, next_s: a * np.nan}, "gave nan for the state"),
        (HEADER, {}, "no rows of numbers"),
        ("", {}, "is empty"),
        (b"PK\x03\x04...", {}, "spreadsheet"),
        (bytes(range(256)) * 3, {}, "is not text|no rows"),
    ],
    ids=lambda value: value if isinstance(value, str) and "\n" not in value else "",
)
def test_a_mistake_is_named(load, content, roles, message):
    with pytest.raises(MistakeError, match=message):
        load(content, **ROLES | roles)


def test_an_ambiguous_number_asks_for_the_decimal_mark(load):
    log = "s;a;r\n1,250;1;1\n2,500;2;1\n"
    with pytest.raises(UsageError, match="row 2, column 's'.*decimal comma or a thousands"):
        load(log)
    assert pairs(load(log, decimal=",")) == [(1.25, 2.5)]
    assert pairs(load(log, decimal=".")) == [(1250, 2500)]
    assert pairs(load(log.replace(";2;", ";2,5;"))) == [(1.25, 2.5)]


def timed(stamps):
    return "t,s,a,r\n" + "".join(f"{t},{i},0.5,1\n" for i, t in enumerate(stamps))


def test_an_ambiguous_date_asks_for_the_format_only_where_it_matters(load):
    log = timed(["01/02/2024 23:58", "01/02/2024 23:59", "02/02/2024", "02/02/2024 00:01"])
    with pytest.raises(UsageError, match="row 4, column 't'.*day or the month first"):
        load(log, time="t")
    log = edited("2024,", "2024 00:00,", log)
    assert len(load(log, time="t", time_format="%d/%m/%Y %H:%M")) == 3
    assert len(load(log, time="t", time_format="%m/%d/%Y %H:%M")) == 2


@pytest.mark.parametrize(
    "stamps",
    [
        [0, 1.02, 2.01, 9, 10],
        [1.7e12 + 100 * i for i in (0, 1, 2, 4, 5)],
        ["23:59:59", "00:00:00", "00:00:01", "00:00:09", "00:00:10"],
        ["11:59 AM", "12:00 PM", "12:01 PM", "1:00 PM", "1:01 PM"],
        ["00:59.5", "01:00.0", "01:00.5", "01:02.0", "01:02.5"],
        ["2024-02-28", "2024-02-29", "2024-03-01", "2024-03-04", "2024-03-05"],
        [f"2024-03-31T{t}" for t in ("01:59+01", "03:00+02", "03:01+02", "04:00+02", "04:01+02")],
        [
            datetime.datetime(2024, 1, 1) + datetime.timedelta(seconds=i / 2)
            for i in (0, 1, 2, 6, 7)
        ],
    ],
    ids=lambda stamps: str(stamps[1]),
)
def test_no_transition_spans_a_gap(load, stamps):
    data = load(timed(stamps), time="t")
    assert pairs(data) == [(0, 1), (1, 2), (3, 4)]
    assert data.dropped == {"before a gap in time": 1, "at the end of a file": 1}
    assert (data.has_episodes, data.n_episodes) == (False, 2)
    assert len(load(timed(stamps), time="t", max_gap=1e6)) == 4


def test_time_that_repeats_or_goes_back_is_a_break(load):
    data = load(timed([0, 1, 1, 2, 0, 1]), time="t")
    assert pairs(data) == [(0, 1), (2, 3), (4, 5)]
    assert data.dropped["before a repeated time stamp"] == 1
    assert data.dropped["before the time goes back"] == 1
    with pytest.raises(UsageError, match="too coarse"):
        load(timed([0, 0, 0, 1, 1, 1]), time="t")
    with pytest.warns(UserWarning, match="not in time order"):
        load(timed(np.random.default_rng(0).permutation(200)), time="t")


def test_a_date_column_and_a_time_column(load):
    log = edited("t,", "d,t,", timed(["31.12.2023,23:59", "01.01.2024,00:00", "02.01.2024,00:01"]))
    assert pairs(load(log, time=["d", "t"])) == [(0, 1)]


@pytest.mark.parametrize("ends", [{"episode": "e"}, {"timeout": "cut"}])
def test_a_time_limit_drops_one_row_and_a_terminal_none(load, ends):
    log = "s,a,r,e,cut,d\n0,0,1,0,0,0\n1,1,1,0,0,0\n2,0,1,0,1,0\n10,1,1,1,0,0\n11,0,1,1,0,1\n"
    data = load(log, done="d", **ends)
    assert pairs(data) == [(0, 1), (1, 2), (10, 11), (11, 11)]
    assert data.dropped == {"at the end of an episode": 1}


def test_next_state_columns_lose_no_row(load):
    data = load("s,a,r,n,e\n0,1,1,1,x\n1,2,1,2,x\n10,1,1,11,y\n", next_state="n", episode="e")
    assert pairs(data) == [(0, 1), (1, 2), (10, 11)]
    assert (data.truncated.tolist(), data.dropped) == ([False, True, True], {})


def test_units_logged_in_turn_are_taken_apart(load):
    rows = [
        f"{t},{unit},{base + t},0.5,1" for t in range(3) for unit, base in (("z", 0), ("b", 10))
    ]
    data = load("t,e,s,a,r\n" + "\n".join(rows), episode="e", time="t")
    assert pairs(data) == [(0, 1), (1, 2), (10, 11), (11, 12)]


def test_a_last_row_that_holds_only_the_final_state_is_used(load):
    assert pairs(load("s,a,r\n0,1,1\n1,0,1\n2,,\n")) == [(0, 1), (1, 2)]


def test_a_label_that_looks_like_a_comment_is_data(load):
    assert pairs(load("e,s,a,r\n# 1,0,1,1\n# paused, briefly\n# 1,1,0,1\n")) == [(0, 1)]


def test_repeated_headers_and_totals_are_not_data(load):
    data = load("n,s,a,r\n,0,1,1\n,1,2,1\nn,s,a,r\n,10,1,1\n,11,1,1\nTotal,22,5,4\n")
    assert pairs(data) == [(0, 1), (10, 11)]
    assert data.dropped == {"repeating the header": 1, "of totals": 1, "at the end of a file": 2}


def test_several_files_never_join(tmp_path):
    (tmp_path / "day2.csv").write_text("s,a,r\n0,1,1\n1,2,1\n")
    (tmp_path / "day10.CSV").write_text("R;A;S\n1;1;10\n1;2,5;11\n")
    for source in (tmp_path, tmp_path / "day*", sorted(tmp_path.iterdir(), reverse=True)):
        data = AppDataLoader(source, "s", "a", "r").load()
        assert (pairs(data), data.dropped) == ([(0, 1), (10, 11)], {"at the end of a file": 2})
    with pytest.raises(UsageError, match="Give the columns by name"):
        AppDataLoader(tmp_path, 0, 1, 2).load()
    with pytest.raises(FileNotFoundError, match="Did you mean 'day2.csv'"):
        AppDataLoader(tmp_path / "day3.csv", 0, 1, 2).load()


def test_functions_get_batches_in_raw_units(load):
    def reward(past_a, s, a, next_s):
        s *= 0  # Which must not reach the dataset.
        return 1000 * past_a[:, 0] + 100 * a[:, 0] + next_s[:, 0]

    data = load("s,a,e\n1,3,x\n2,4,x\n3,5,x\n7,6,y\n8,7,y\n", reward=reward, episode="e")
    assert data.rewards.tolist() == [3302, 3403, 6608]
    assert pairs(data) == [(1, 2), (2, 3), (7, 8)]
    assert data.reward_function is reward


def test_a_done_function_ends_episodes(load):
    log = "s,a,r\n" + "".join(f"{s},0.5,1\n" for s in (0, 1, 2, 0, 1, 2))
    on_arrival = load(log, done=lambda past_a, s, a, next_s: next_s[:, 0] == 2)
    assert pairs(on_arrival) == [(0, 1), (1, 2)] * 2
    assert on_arrival.terminated.tolist() == [False, True] * 2
    assert sum(on_arrival.dropped.values()) == 2
    on_leaving = load(log, done=lambda past_a, s, a, next_s: s[:, 0] == 2)
    assert on_leaving.observations[:, 0].tolist() == [0, 1, 2, 0, 1]
    assert on_leaving.initial_rows.tolist() == [0, 3]


def test_the_declared_action_space_stays(load):
    log = "s,a,b,r\n0,0,1,1\n1,1,0,1\n2,2,1,1\n3,0,0,1\n"
    assert load(log).action_space() == Discrete(3)
    five, continuous = load(log, action_space=Discrete(5)), load(log, action_space=Box(0, 9, (1,)))
    assert (five.action_space(), five.actions.tolist()) == (Discrete(5), [0, 1, 2])
    assert (continuous.action_space(), continuous.actions.dtype) == (Box(0, 9, (1,)), np.float32)
    assert load(edited("2,2", "2,50", log)).action_space() == Box(0, 50, (1,))
    both = load(log, action=["a", "b"], action_space=MultiDiscrete([3, 2]))
    assert both.actions.tolist() == [[0, 1], [1, 0], [2, 1]]


@pytest.mark.parametrize("suffix", ["csv", "parquet"])
def test_a_file_too_large_is_refused_unread(tmp_path, monkeypatch, suffix):
    frame = pl.DataFrame({name: np.arange(50_000) for name in "sar"})
    getattr(frame, f"write_{suffix}")(path := tmp_path / f"log.{suffix}")
    monkeypatch.setattr(memory, "total_memory", lambda: 1e6)
    monkeypatch.setattr("rlcore.offline.loaders.sources.read_text", None)
    with pytest.raises(UsageError, match=r"\(0\.\d MB\) would take"):
        AppDataLoader(path, "s", "a", "r").load()


EVENTS = st.lists(st.sampled_from("......gesrad"), min_size=3, max_size=25)


@settings(derandomize=True, deadline=None, max_examples=60, database=None)
@given(EVENTS)
def test_rows_join_exactly_where_nothing_lies_between(tmp_path_factory, events):
    """Before a row there may be a gap or a new episode; it may lack a cell, or be done."""
    events = [".", ".", *events]
    times = itertools.accumulate(5 if event == "g" else 1 for event in events)
    runs = itertools.accumulate(event == "e" for event in events)
    lines = ["t,e,s,a,r,d"]
    for i, (event, time, run) in enumerate(zip(events, times, runs, strict=True)):
        cells = ["NaN" if event == name else str(i + 0.5) for name in "sar"]
        lines.append(",".join([str(time), str(int(run)), *cells, str(event == "d")]))
    (path := tmp_path_factory.getbasetemp() / "events.csv").write_text("\n".join(lines))
    data = AppDataLoader(path, "s", "a", "r", "d", "e", "t", max_gap=2).load()
    expected = [
        (i + 0.5, i + 0.5 + (event != "d"))
        for i, (event, below) in enumerate(zip(events, [*events[1:], "e"], strict=True))
        if event == "d" or (event not in "sar" and below not in "ges")
    ]
    assert pairs(data) == expected
    assert len(data) + sum(data.dropped.values()) == len(events)
    goes_on = data.buffer.followers >= 0
    assert (data.observations[1:] == data.next_observations[:-1])[goes_on[:-1]].all()


def test_the_sample_log_follows_its_plant(tmp_path):
    path = write_sample_log(tmp_path / "tank.csv")
    states = ["Temperature", "Ambient", "Set point"]
    data = AppDataLoader(path, states, "Heater", "Reward", episode="Batch", time="Time").load()
    distance = abs(data.next_observations[:, 0] - data.observations[:, 2])
    np.testing.assert_allclose(data.rewards, -distance, atol=0.011)
    assert (data.n_episodes, len(data.dropped)) == (40, 4)


@pytest.mark.parametrize("mark", ".,:")
def test_a_fraction_of_a_second_in_a_time_format_counts(tmp_path, mark):
    rows = (f"31.01.2024 10:00:00{mark}{ms};{ms};0.5\n" for ms in (100, 200, 300, 900, 950))
    (path := tmp_path / "a.csv").write_text("t;x;u\n" + "".join(rows))
    stamps = {"time": "t", "time_format": f"%d.%m.%Y %H:%M:%S{mark}%f", "max_gap": 0.2}
    assert AppDataLoader(path, "x", "u", "x", **stamps).load().rewards.tolist() == [100, 200, 900]
