"""Logs as plants have them, and where other programs' episodes end."""

import datetime
import gzip
import json

import gymnasium
import h5py
import numpy as np
import openpyxl
import pandas as pd
import polars as pl
import pytest
from gymnasium.spaces import Box, Discrete

from rlcore import RandomPolicy, StopAfterNSteps, run
from rlcore._base.checks import MistakeError
from rlcore.envs import make
from rlcore.hooks import RecordDataset
from rlcore.offline import AppDataLoader, D4rlDataLoader, MinariDataLoader

LOG = {
    "Time": [datetime.datetime(2025, 1, 1, 8, m) for m in (0, 1, 2, 3, 9, 10, 11)],
    "Mode": ["manual", "Auto", "auto ", "manual", "auto", "auto", "auto"],
    "Set point": [5.0, 5, 6, 6, 7, 7, 7],
    "Level": [1.5, 2, 3, 4, 10, 11, 12],
    "Valve": [10.0, 20, 30, 40, 50, 60, 70],
}
CSV = pl.DataFrame(LOG).write_csv(datetime_format="%Y-%m-%d %H:%M:%S")


def load(source, state=("Level", "Set point"), reward="Level", **keywords):
    return AppDataLoader(source, list(state), ["Valve"], reward, time="Time", **keywords).load()


def workbook(path):
    book = openpyxl.Workbook()
    for row in (["Tank 3"], [], list(LOG), *zip(*LOG.values(), strict=True)):
        book.active.append(row)
    book.create_sheet("Empty")
    book.save(path := path.with_suffix(".xlsx"))
    return path


def written(path, content):
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def as_r_writes(path, gap):
    lines = [gap.join(f'"{name}"' for name in LOG)]
    for i, (time, mode, *rest) in enumerate(zip(*LOG.values(), strict=True), 1):
        lines.append(gap.join([f'"{i}"', f'"{time}"', f'"{mode}"', *map(str, rest)]))
    return written(path, "\n".join(lines))


SOURCES = {
    "polars": lambda _: pl.DataFrame(LOG),
    "lazy": lambda _: pl.DataFrame(LOG).lazy(),
    "pandas": lambda _: pd.DataFrame(LOG),
    "pandas with its own types": lambda _: (
        pd.DataFrame(LOG).convert_dtypes().astype({"Mode": "category"})
    ),
    "pandas by time": lambda _: pd.DataFrame(LOG).set_index("Time").tz_localize("UTC"),
    "xlsx": workbook,
    "gz": lambda path: written(path.with_suffix(".csv.gz"), gzip.compress(CSV.encode())),
    "R": lambda path: as_r_writes(path, " "),
    "R with commas": lambda path: as_r_writes(path, ","),
}


@pytest.mark.parametrize("kind", SOURCES)
def test_each_source_gives_the_clean_files_result(kind, tmp_path):
    state = "Mode", "Level", "Set point"
    clean, data = (
        load(s, state) for s in (written(tmp_path / "a.csv", CSV), SOURCES[kind](tmp_path / "b"))
    )
    assert data.state_names == ["Mode=Auto", "Mode=manual", "Level", "Set point"]
    assert data.observations[:2].tolist() == [[0, 1, 1.5, 5], [1, 0, 2, 5]]
    assert np.array_equal(data.next_observations, clean.next_observations)
    assert (len(data), data.dropped) == (5, clean.dropped)


def test_history_never_crosses_a_break():
    seen = []
    data = load(
        pl.DataFrame(LOG), ["Level"], lambda p, s, a, n: seen.append((s, n)) or s[:, 0], history=2
    )
    assert data.state_names == ["Level", "Level[t-1]", "Level[t-2]", "Valve[t-1]", "Valve[t-2]"]
    assert data.observations.tolist() == [
        [1.5, 1.5, 1.5, 10, 10],
        [2, 1.5, 1.5, 10, 10],
        [3, 2, 1.5, 20, 10],
        [10, 10, 10, 50, 50],
        [11, 10, 10, 50, 50],
    ]
    assert data.next_observations[[2, 4]].tolist() == [[4, 3, 2, 30, 20], [12, 11, 10, 60, 50]]
    assert [part.shape for part in seen[0]] == [(5, 1), (5, 1)]


def test_moves_past_max_change_are_kept():
    data = load(pl.DataFrame(LOG), max_change=1)
    assert data.actions[:, 0].tolist() == [10, 20, 30, 50, 60]
    assert data.state_names == ["Level", "Set point", "Valve[t-1]"]


def test_a_function_gets_one_column_for_a_text():
    data = load(pl.DataFrame(LOG), ["Mode", "Level"], lambda p, s, a, n: 100 * s[:, 0] + s[:, 1])
    assert data.rewards.tolist() == [101.5, 2, 3, 10, 11]


def test_labels_are_gathered_over_all_files():
    parts = [pl.DataFrame(LOG | {"Mode": modes}) for modes in (["off"] * 7, [None, *["eco"] * 6])]
    data = load(parts, ["Mode"])
    assert data.state_names == ["Mode=eco", "Mode=off"] and data.dropped["with missing values"] == 1
    assert data.observations.tolist() == [[0, 1]] * 5 + [[1, 0]] * 4
    switches = [pl.DataFrame(LOG | {"Mode": [mode] * 7}) for mode in ("on", "0")]
    assert load(switches, ["Mode"]).observations[:, 0].tolist() == [1] * 5 + [0] * 5


@pytest.mark.parametrize("error", ["#DIV/0!", "#VALUE!", "#REF!", "#NUM!", "#NAME?", "#WERT!"])
def test_a_spreadsheets_error_is_a_missing_value(error, tmp_path):
    data = load(written(tmp_path / "a.csv", CSV.replace("1.5", error)))
    assert (len(data), data.dropped["with missing values"]) == (4, 1)


@pytest.mark.parametrize(
    ("changes", "keywords", "message"),
    [
        ({}, {"history": -1}, "history must be a whole number"),
        ({}, {"history": 10**9}, "the limit is 1,000"),
        ({}, {"max_change": 0}, "above 0"),
        ({}, {"max_change": [1, 2]}, "one for each of"),
        ({}, {"max_change": 1, "action_space": Discrete(99)}, "continuous actions"),
        ({}, {"max_change": [None]}, "For no limit"),
        ({}, {"max_change": 1, "action_space": (0, 100)}, "a Gymnasium space"),
        ({}, {"exogenous": ["Valve"]}, "It is an action"),
        ({}, {"exogenous": ["Mode"]}, "not in state"),
        ({}, {"exogenous": ["Setpont"]}, "Did you mean 'Set point'"),
        ({"Level": [f"{n} bar" for n in range(7)]}, {}, "'0 bar' is not a number"),
        ({"Level": ["1", "2", "Bad", "4", "5", "6", "7"]}, {}, "The frame, row 2, column 'Level'"),
    ],
)
def test_a_mistake_is_named(changes, keywords, message):
    with pytest.raises(MistakeError, match=message):
        load(pl.DataFrame(LOG | changes), **keywords)


def test_damaged_files_are_named(tmp_path):
    unquoted = "Time,Level,Set point,Valve\n1,0,1,5,10\n2,1,2,5,20\n"
    contents = {
        "damaged gzip": gzip.compress(CSV.encode())[:-20],
        "not a whole .xlsx": workbook(tmp_path / "a").read_bytes()[:-50],
        "row names": unquoted,
        "line over the limit": gzip.compress(b"1," * 20_000_000, 1),
    }
    for message, content in contents.items():
        with pytest.raises(MistakeError, match=message):
            load(written(tmp_path / "log", content))


def flat(path, states, **arrays):
    size = len(states)
    usual = {"actions": np.zeros((size, 1)), "rewards": np.ones(size), "terminals": np.zeros(size)}
    with h5py.File(path, "w") as file:
        file.update({"observations": np.array(states, float)[:, None]} | usual | arrays)
    return D4rlDataLoader(path).load()


def test_d4rl_without_timeouts(tmp_path):
    states = np.array([0, 1, 2, 10, 11, 12])
    data = flat(tmp_path / "a.h5", states, next_observations=states[:, None] + 1.0)
    assert data.episode_lengths.tolist() == [3, 3]
    assert flat(tmp_path / "pen-human-v0.h5", range(250)).episode_lengths.tolist() == [99, 99, 49]


@pytest.mark.parametrize("name", ["antmaze-umaze-v2.hdf5", "a.h5"])
@pytest.mark.parametrize("more", [{}, {"timeouts": [0, 0, 0, 0, 0, 1] * 2}])
def test_a_stay_at_antmazes_goal_ends_one_episode(tmp_path, name, more):
    at_goal = np.array([0, 0, 0, 1, 1, 1] * 2)
    data = flat(tmp_path / name, range(12), terminals=at_goal, rewards=at_goal, **more)
    assert data.episode_lengths.tolist() == [6, 6] and data.terminated.sum() == 2


def test_episodes_of_one_step_stay_apart(tmp_path):
    data = flat(tmp_path / "a.h5", range(6), terminals=[0, 1, 1, 1, 0, 1], timeouts=np.zeros(6))
    assert data.episode_lengths.tolist() == [2, 1, 1, 2]


def test_d3rlpy_1(tmp_path):
    ends = {"terminals": [0, 0, 1, 1] * 2, "episode_terminals": [0, 0, 0, 1] * 2}
    assert flat(tmp_path / "a.h5", range(8), **ends).episode_returns().tolist() == [4, 4]


def test_d3rlpy_2(tmp_path):
    with h5py.File(path := tmp_path / "a.h5", "w") as file:
        file.update({"num_episodes": 2, "version": "2.1"})
        for i in range(2):
            file[f"observations_{i}"] = 10.0 * i + np.arange(3)[:, None]
            file[f"actions_{i}"], file[f"rewards_{i}"] = [[0], [1], [2]], np.ones((3, 1))
            file[f"terminated_{i}"] = i == 0
    data = D4rlDataLoader(path).load()
    assert data.observations[:, 0].tolist() == [0, 1, 2, 10, 11]
    assert data.terminated.tolist() == [0, 0, 1, 0, 0] and data.action_space() == Discrete(3)
    with h5py.File(path, "a") as file:
        del file["actions_1"]
    with pytest.raises(MistakeError, match="no 'actions_1'"):
        D4rlDataLoader(path).load()


def test_minari_with_an_advisory_mask_and_an_old_spec(tmp_path):
    taxi = next(name for name in gymnasium.registry if name.startswith("Taxi"))
    run(RandomPolicy(), make(taxi), StopAfterNSteps(20), RecordDataset(tmp_path / "a-v0"), seed=0)
    assert MinariDataLoader(tmp_path / "a-v0").load().masks is not None
    with h5py.File(tmp_path / "a-v0/data/main_data.hdf5", "a") as file:
        file["episode_0/actions"][0] = file["episode_0/infos/action_mask"][0].argmin()
    data = MinariDataLoader(tmp_path / "a-v0").load()
    assert data.masks is not None and data.dropped == {"that break their mask": 1}
    with h5py.File(tmp_path / "a-v0/data/main_data.hdf5", "a") as file:
        file["episode_0/actions"][5] = file["episode_0/infos/action_mask"][5].argmin()
    about = json.loads((path := tmp_path / "a-v0/data/metadata.json").read_text())
    old = json.loads(about["env_spec"]) | {"autoreset": False, "apply_api_compatibility": False}
    where = "gymnasium.wrappers.record_episode_statistics:RecordEpisodeStatistics"
    old["additional_wrappers"] = [{"name": "R", "entry_point": where, "kwargs": {"deque_size": 9}}]
    path.write_text(json.dumps(about | {"env_spec": json.dumps(old)}))
    data = (loader := MinariDataLoader(tmp_path / "a-v0")).load()
    assert (len(data), data.masks, loader.make_env().action_space()) == (20, None, Discrete(6))


def test_an_inferred_space_is_continuous_under_max_change():
    source = pl.DataFrame(LOG | {"Valve": [0, 1, 2, 1, 0, 1, 2]})
    assert load(source, max_change=1).action_space() == Box(0, 2, (1,))


def test_labels_that_differ_by_a_final_stop_are_one():
    data = load(pl.DataFrame(LOG | {"Mode": ["auto", "auto."] * 3 + ["eco"]}), ["Mode"])
    assert data.state_names == ["Mode=auto", "Mode=eco"]


def test_a_function_that_indexes_by_name_is_told_how_to():
    with pytest.raises(IndexError, match=r"states of shape \(5, 2\).*s\[:, 0\]"):
        load(pl.DataFrame(LOG), reward=lambda p, s, a, n: s["Level"])
    with pytest.raises(MistakeError, match="pandas.DataFrame"):
        load(LOG)
