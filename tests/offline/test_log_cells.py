"""Typed cells, missing words, listed actions, and logs in several sheets or files."""

import datetime as dt
import gzip
import re

import h5py
import minari
import numpy as np
import openpyxl
import pandas as pd
import polars as pl
import pytest
from gymnasium.spaces import Box, Dict, Discrete, Text

from rlcore import StopAfterNSteps, fit
from rlcore._base.checks import MistakeError
from rlcore.experiments.cli import main
from rlcore.offline import (
    BC,
    CQL,
    AppDataLoader,
    D4rlDataLoader,
    Data,
    MinariDataLoader,
    make_config,
)

NAMES = ["s", "a", "r"]
# The log passes midnight, and has a gap after its fourth row.
TIMES = [dt.datetime(2024, 2, 1, 23, 58) + dt.timedelta(minutes=m) for m in (0, 1, 2, 3, 9, 10)]


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def workbook(path="log.xlsx", **sheets):
    book = openpyxl.Workbook()
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        sheet.sheet_state = "hidden" if title == "hidden" else "visible"
        for row in rows:
            sheet.append(row)
    book.save(path)
    return path


def text_file(rows, path="log.csv"):
    with (gzip.open if path.endswith("gz") else open)(path, "wt") as file:
        file.writelines(";".join(map(str, row)) + "\n" for row in rows)
    return path


TYPED = {
    "workbook": lambda rows: workbook(log=rows),
    "pandas": lambda rows: pd.DataFrame(rows[1:], columns=rows[0]),
}
SOURCES = TYPED | {"text": text_file}


def counting(first, size=3):
    return [NAMES, *([first + i, 0.5 + i, 1] for i in range(size))]


def load(source, **keywords):
    return AppDataLoader(source, **{"state": "s", "action": "a", "reward": "r"} | keywords).load()


def states(source, **keywords):
    return load(source, **keywords).observations[:, 0].tolist()


@pytest.mark.parametrize("decimal", [None, ","])
@pytest.mark.parametrize("kind", TYPED)
def test_typed_numbers_keep_their_value_among_text(kind, decimal):
    rows = [[s, "10,5", 1, "2,1"] for s in (1.125, "2,5", 3.375, True, 5)]
    data = load(TYPED[kind]([[*NAMES, "firmware"], *rows]), decimal=decimal)
    assert data.observations[:, 0].tolist() == [1.125, 2.5, 3.375, 1]
    assert data.actions[0, 0] == 10.5


DATES = {
    "dates": dt.datetime.date,
    "midnights": lambda t: t.replace(hour=0, minute=0),
    "text": lambda t: f"{t:%d.%m.%Y}",
    "mixed": lambda t: t.date() if t.minute % 2 else f"{t:%d.%m.%Y}",
}
CLOCKS = {
    "times": dt.datetime.time,
    "durations": lambda t: dt.timedelta(hours=t.hour, minutes=t.minute),
    "text": lambda t: f"{t:%H:%M}",
}


@pytest.mark.parametrize("clock", CLOCKS)
@pytest.mark.parametrize("date", DATES)
@pytest.mark.parametrize("kind", TYPED)
def test_a_date_and_a_time_are_joined_whatever_their_types(kind, date, clock):
    rows = [[DATES[date](t), CLOCKS[clock](t), i, 0.5, 1] for i, t in enumerate(TIMES)]
    source = TYPED[kind]([["day", "clock", *NAMES], *rows])
    for form in (None, "%d.%m.%Y %H:%M"):
        assert states(source, time=["day", "clock"], time_format=form, max_gap=60) == [0, 1, 2, 4]


@pytest.mark.parametrize("kind", TYPED)
def test_time_format_is_for_the_stamps_that_are_text(kind):
    rows = [[t if i % 2 else f"{t:%d/%m/%y %H:%M}", i, 0.5, 1] for i, t in enumerate(TIMES)]
    source = TYPED[kind]([["t", *NAMES], *rows])
    assert states(source, time="t", time_format="%d/%m/%y %H:%M") == [0, 1, 2, 4]
    with pytest.raises(MistakeError, match="column 't'.*is not a number"):
        load(source, state="t")


def test_a_frames_time_zone_spans_a_change_of_the_clocks():
    times = pd.date_range("2024-03-31 01:58", periods=4, freq="min", tz="Europe/Paris")
    assert states(pd.DataFrame({"t": times, "s": range(4), "a": 0.5, "r": 1}), time="t") == [
        0,
        1,
        2,
    ]


def test_the_time_formats_that_an_error_suggests_fit_the_file():
    stamps = [f"03/0{d}/21 {h:02}:00 {m}" for d in (4, 5) for m in ("AM", "PM") for h in (12, 6)]
    path = text_file([["t", *NAMES], *([t, i, 0.5, 1] for i, t in enumerate(stamps))])
    with pytest.raises(MistakeError, match="day or the month") as caught:
        load(path, time="t")
    forms = re.findall("'(%.*?)'", str(caught.value))
    assert [len(load(path, time="t", time_format=form)) for form in forms] == [6, 7]


def test_every_visible_sheet_with_the_columns_is_read():
    notes = [["pump", "size"], [1, 2], [3, 4]]
    sheets = {"notes": notes, "jan": counting(0), "hidden": counting(50), "2024": counting(10)}
    path = workbook(**sheets, unused=[NAMES])
    assert states(path) == [0, 1, 10, 11]
    assert states(path, sheet="JAN") == [0, 1]
    assert states(path, sheet=["hidden", 2024, 2]) == [50, 51, 10, 11, 0, 1]
    with pytest.raises(MistakeError, match="no sheet 'feb'. It has .*'jan'"):
        load(path, sheet="feb")
    with pytest.raises(MistakeError, match="sheet 'feb' has no column 's'"):
        load(workbook(jan=counting(0), feb=[["x", "a", "r"], *counting(0)[1:]]))


def test_a_folder_is_read_whole_and_a_copy_counts_once():
    for first, name in enumerate(["a.csv.gz", "b.csv", "b.csv.1", "b.csv.2.gz", "c.log.gz"]):
        text_file(counting(10 * first, 2), name)
    workbook("b.xlsx", log=counting(10, 2))
    workbook("d.xlsx", log=counting(50, 2))
    assert states(".") == [0, 10, 20, 30, 40, 50]
    assert load(".").dropped["repeating other rows"] == 2


@pytest.mark.parametrize("kind", SOURCES)
def test_a_reading_whose_changes_float32_would_lose_is_refused(kind):
    with pytest.raises(MistakeError, match="column 's'.*Subtract 2000000000 from"):
        load(SOURCES[kind](counting(2_000_000_000, 10)))
    assert states(SOURCES[kind](counting(2_000_000))) == [2_000_000, 2_000_001]


@pytest.mark.parametrize("kind", SOURCES)
def test_missing_names_more_words_and_numbers(kind):
    rows = [[s, 0.5, 1] for s in (0, 1, " BAD", 3, 4, -9999.0, 6, 7)]
    source = SOURCES[kind]([NAMES, *rows])
    with pytest.raises(MistakeError, match="'BAD' is not a number.*missing"):
        load(source)
    assert states(source, missing=["Bad", -9999]) == [0, 3, 6]
    assert states(source, missing="Bad") == [0, 3, 4, -9999, 6]


def test_an_action_a_little_past_its_bound_is_clipped_and_counted():
    def valve(*actions):
        frame = pl.DataFrame({"s": [1, 2, 3, 4], "a": [*actions, 1.0], "r": 1})
        return load(frame, action_space=Box(0, 100, (1,))).actions[:, 0].tolist()

    with pytest.warns(UserWarning, match="2 actions .* clipped"):
        assert valve(100.2, -0.9, 50) == [100, 0, 50]
    with pytest.raises(MistakeError, match="row 1, column 'a': 101.5 is not in Box"):
        valve(100.2, 101.5, 50)


def with_actions(codes):
    return [NAMES, *([t % 7, codes[t % len(codes)], 1] for t in range(60))]


@pytest.mark.parametrize("codes", [[100, 0, 50], [0.1, 0.2, 0.3], ["off", "none", "High"]])
@pytest.mark.parametrize("kind", SOURCES)
def test_actions_may_be_a_list(kind, codes):
    source = SOURCES[kind](with_actions(codes))
    data = load(source, action_space=codes, reward=lambda p, s, a, n: a == codes[1])
    assert list(data.action_space()) == codes and data.actions[:3].tolist() == codes
    assert data.rewards[:3].tolist() == [0, 1, 0]
    with pytest.raises(MistakeError, match="column 'a'.*is not in"):
        load(source, action_space=codes[:2])


@pytest.mark.parametrize("history", [0, 1])
def test_a_few_small_whole_numbers_are_codes(history):
    data = load(text_file(with_actions([0, 2, 3])), history=history)
    assert list(data.action_space()) == [0, 2, 3]
    fit(agent := BC(data, hidden=(4,)), data, StopAfterNSteps(2))
    assert agent.controller()([1.0]) in (0, 2, 3)
    assert load(text_file(with_actions([1, 2, 3]))).action_space() == Discrete(3, start=1)


def test_a_config_and_the_command_line_take_the_same_options(capsys):
    rows = with_actions(["off", "low"])
    rows[5][0] = "Bad"
    path = workbook(jan=counting(0), feb=rows)
    options = {"sheet": "feb", "missing": ["Bad", -9999], "action_space": ["off", "low"]}
    columns = {"state": "s", "action": "a", "reward": "r"}
    data = Data(make_config({"env.external.data_file_path": path, "data": columns | options})).data
    assert (len(data), list(data.action_space())) == (57, ["off", "low"])
    flags = "--action a --reward r --sheet feb --missing Bad -9999 --action-space off low"
    assert not main(["data", path, *flags.split()])
    assert re.search(r"(?s)transitions +57.*missing=\['Bad', -9999\]", capsys.readouterr().out)


def test_a_setting_that_has_no_use_on_the_data_is_refused():
    with pytest.raises(MistakeError, match="does not use epsilon"):
        CQL(load(text_file(counting(0))), epsilon=0.5)


def test_d3rlpy_2_actions_that_are_whole_floats_are_discrete():
    with h5py.File("data.h5", "w") as file:
        file.update(num_episodes=1, terminated_0=True, observations_0=np.ones((9, 2)))
        file.update(actions_0=np.arange(9.0)[:, None] % 3, rewards_0=np.ones((9, 1)))
    assert D4rlDataLoader("data.h5").load().action_space() == Discrete(3)


@pytest.mark.parametrize(
    ("name", "expert"),
    [
        ("mini_kitchen_microwave_kettle_light_slider-v0", 4.0),
        ("pen-v0_demos_clipped", 3076.833102),
        ("pen-v0_expert_clipped", 3076.833102),
        ("pen-demos-v0-bc-combined", 3076.833102),
        ("walker_mixed", 4592.3),
        ("maze2d-umaze-sparse-v1", 161.86),
        ("maze2d-eval-large-dense-v1", 303.4857382709002),
        ("bullet-hopper_medium", None),
    ],
)
def test_the_names_that_d4rl_downloads_give_its_scores(name, expert):
    assert (D4rlDataLoader(f"{name}.hdf5").reference_scores or (None, None))[1] == expert


@pytest.mark.filterwarnings("ignore")
def test_a_minari_mission_is_left_out_only_if_it_never_changes(tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    space = Dict(direction=Discrete(4), mission=Text(8))
    for name, missions in {"same-v0": ["goal"] * 3, "varied-v0": ["goal", "key", "key"]}.items():
        episode = minari.data_collector.EpisodeBuffer(
            observations={"direction": np.arange(3), "mission": missions},
            actions=np.zeros(2, int),
            rewards=[0.0, 1.0],
            terminations=[False, True],
            truncations=[False, False],
        )
        spaces = {"observation_space": space, "action_space": Discrete(3)}
        minari.create_dataset_from_buffers(name, [episode], **spaces)
    assert MinariDataLoader("same-v0").load().state_space() == Dict(direction=Discrete(4))
    with pytest.raises(MistakeError, match="the text 'mission', which changes.*encode them"):
        MinariDataLoader("varied-v0").load()


def with_functions(**functions):
    rng = np.random.default_rng(0)
    frame = pl.DataFrame({name: rng.normal(size=200) for name in ("h", "u", "r")})
    return AppDataLoader(frame, "h", "u", **{"reward": "r"} | functions).load()


@pytest.mark.parametrize(
    ("role", "function"),
    [
        ("reward", lambda past_a, s, a, next_s: -abs(next_s[:, 0]) - np.sum(a**2)),
        ("reward", lambda past_a, s, a, next_s: s[:, 0] / np.linalg.norm(s)),
        ("reward", lambda past_a, s, a, next_s: a[:, 0] - np.roll(a[:, 0], 1)),
        ("done", lambda past_a, s, a, next_s: next_s[:, 0] + np.sum(a**2) > 100),
    ],
)
def test_a_function_that_mixes_rows_is_refused(role, function):
    with pytest.raises(MistakeError, match=f"The {role} function .* needs axis=1"):
        with_functions(**{role: function})


def test_a_reward_may_be_random_or_have_a_price_for_each_row():
    rng, prices = np.random.default_rng(0), np.arange(199)
    noisy = with_functions(reward=lambda past_a, s, a, next_s: rng.normal(s[:, 0], 0.1))
    assert noisy.rewards == pytest.approx(noisy.observations[:, 0], abs=0.5)
    priced = with_functions(reward=lambda past_a, s, a, next_s: prices * a[:, 0])
    assert priced.rewards == pytest.approx(prices * priced.actions[:, 0])
