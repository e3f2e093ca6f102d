"""Logs in several parts: their order, their copies, their footers, and what is said of them."""

import datetime as dt
import itertools

import numpy as np
import polars as pl
import pytest
from matplotlib.backends.backend_agg import FigureCanvasAgg

from rlcore._base import figures
from rlcore._base.checks import UsageError
from rlcore.experiments.reports import data_picture, data_report
from tests.offline.test_log_cells import load, states, text_file, workbook

HEADER = ["t", "s", "a", "r"]
COPIES = "repeating other rows"
CLOCKS = {
    "dates": lambda i: dt.datetime(2024, 3, 30) + dt.timedelta(hours=i),
    "unix": lambda i: 1_700_000_000 + 60 * i,
    "elapsed": lambda i: 5 * i,
    "times of day": lambda i: f"{8 + i // 60}:{i % 60:02}",
}


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def rows(start, stop, clock=CLOCKS["dates"], offset=0):
    return [[clock(i), offset + i, 0.5 + i % 3, 1] for i in range(start, stop)]


def as_files(*parts):
    return [text_file([HEADER, *part], f"{i}.csv") for i, part in enumerate(parts)]


def as_sheets(*parts):
    return workbook(**{f"s{i}": [HEADER, *part] for i, part in enumerate(parts)})


def as_one_file(*parts):
    return text_file([HEADER, *itertools.chain(*parts)])


def as_frames(*parts):
    return [pl.DataFrame(part, HEADER, orient="row") for part in parts]


FORMS = [as_files, as_sheets, as_one_file, as_frames]


@pytest.mark.parametrize("clock", ["dates", "unix"])
@pytest.mark.parametrize("form", FORMS)
def test_dated_parts_are_put_in_time_order(form, clock):
    source = form(*(rows(start, start + 3, CLOCKS[clock]) for start in (20, 10, 0)))
    assert states(source, time="t") == [0, 1, 10, 11, 20, 21]


@pytest.mark.parametrize("step", [1, -1])
@pytest.mark.parametrize("batches", [(2, 1, 0), (0, 1, 2), (1, 2, 0)])
def test_batches_are_put_in_time_order_however_they_are_listed(batches, step):
    listed = [[*row, b] for b in batches for row in rows(3 * b, 3 * b + 3)[::step]]
    data = load(text_file([[*HEADER, "e"], *listed]), time="t", episode="e")
    assert data.observations[:, 0].tolist() == [0, 1, 3, 4, 6, 7]
    assert data.next_observations[:, 0].tolist() == [1, 2, 4, 5, 7, 8]
    assert data.episode_lengths.tolist() == [2, 2, 2]


@pytest.mark.parametrize("clock", ["elapsed", "times of day"])
def test_parts_whose_clocks_restart_keep_their_order(clock):
    source = as_files(rows(1, 5, CLOCKS[clock], 10), rows(0, 3, CLOCKS[clock]))
    assert states(source, time="t") == [11, 12, 13, 0, 1]


def test_one_bad_stamp_does_not_move_the_rows_after_it():
    log = rows(0, 10)
    log[5][0] = dt.datetime(2000, 1, 1)
    assert states(as_one_file(log), time="t") == [0, 1, 2, 3, 6, 7, 8]


def test_an_order_that_depends_on_the_date_format_is_not_guessed():
    def day(date, offset):
        return rows(0, 2, lambda i: f"{date}/2024 08:0{i}", offset)

    parts = day("03/04", 10), day("04/01", 20)
    with pytest.raises(UsageError, match="day or the month first.*order.*time_format"):
        load(as_files(*parts), time="t")
    assert states(as_files(*parts), time="t", time_format="%d/%m/%Y") == [20, 10]
    assert states(as_files(*parts, day("03/13", 30)), time="t") == [10, 30, 20]


@pytest.mark.parametrize(
    "spans",
    [
        [(0, 100), (0, 100)],
        [(0, 70), (30, 100)],
        [(30, 100), (0, 70)],
        [(0, 40), (0, 100)],
        [(20, 60), (0, 100), (0, 100)],
        [(0, 70), (30, 90), (50, 100)],
    ],
    ids=str,
)
@pytest.mark.parametrize(
    ("form", "clock"), [*((form, "dates") for form in FORMS), (as_files, "elapsed")]
)
def test_rows_that_exports_share_count_once(form, clock, spans):
    data = load(form(*(rows(*span, CLOCKS[clock]) for span in spans)), time="t")
    found = data.observations[:, 0]
    assert (found if clock == "dates" else np.sort(found)).tolist() == list(range(99))
    assert (data.next_observations == data.observations + 1).all()
    repeated = sum(stop - start for start, stop in spans) - 100
    assert (data.dropped[COPIES], sum(data.dropped.values())) == (repeated, repeated + 1)


def test_a_batch_that_one_export_cuts_short_is_taken_whole_from_the_other():
    def export(start, stop):
        listed = [[*row, row[1] // 10, row[1] % 10 == 9] for row in rows(start, stop)]
        return text_file([[*HEADER, "e", "d"], *listed], f"{start}.csv")

    data = load([export(0, 25), export(15, 40)], time="t", episode="e", done="d")
    assert data.observations[:, 0].tolist() == list(range(40))
    assert (data.episode_lengths.tolist(), data.dropped) == ([10] * 4, {COPIES: 10})


@pytest.mark.parametrize("row", [0, 20])
def test_a_copy_is_found_despite_a_corrected_cell(row):
    corrected = rows(0, 50)
    corrected[row][1] = ""
    assert load(as_files(rows(0, 50), corrected), time="t").dropped[COPIES] == 49


@pytest.mark.parametrize("form", FORMS)
def test_parallel_units_stay_though_some_rows_agree(form):
    other = [*rows(0, 10), *rows(10, 30, offset=100), *rows(30, 40)]
    assert len(load(form(rows(0, 40), other), time="t")) == 78


def test_a_short_episode_that_was_played_again_is_no_copy():
    episode = rows(0, 5, CLOCKS["elapsed"])
    assert len(load(as_files(episode, episode), time="t")) == 8
    assert len(load(as_one_file(*[rows(0, 50, CLOCKS["elapsed"])] * 2), time="t")) == 98


@pytest.mark.parametrize("form", [as_files, as_sheets])
@pytest.mark.parametrize(
    "labels",
    [["Average", "Min", "Max"], ["Max", "Total"], ["Mittelwert", "Std.abw."], ["mean", "25%"]],
)
def test_a_footer_is_not_data_whatever_its_words(form, labels):
    source = form([*rows(0, 5), *([label, 2, 1.5, 1] for label in labels)])
    for time in (None, "t"):
        data = load(source, time=time)
        assert (len(data), data.dropped["of totals"]) == (4, len(labels))


def test_among_names_only_a_statistic_that_occurs_once_is_a_footer():
    def log(*names):
        return as_one_file([[name, i, 0.5, 1] for i, name in enumerate(names)])

    assert states(log("Ann", "Ann", "Ann", "Average", "Min", "Max")) == [0, 1]
    assert states(log("Ann", "Ann", "Max", "Max")) == [0, 1, 2]
    assert states(log("Ann", "Ann", "Bob")) == [0, 1]


def test_a_sheet_of_numbers_that_is_not_read_is_named():
    path = workbook(jan=[HEADER, *rows(0, 5)], feb=rows(5, 8), notes=[["Checked", "by Ann"]])
    assert "3 in the sheet 'feb', which lacks the columns" in repr(load(path))
    assert "notes" not in repr(load(path)) and "feb" not in repr(load(path, sheet="jan"))


@pytest.mark.parametrize(
    ("cells", "keywords", "message"),
    [
        (["40.5%", "41%", "42%"], {}, "'40.5%' is not a number, since it has a unit"),
        ([1, "Bad", "I/O Timeout", "Bad"], {}, r"missing=\['Bad', 'I/O Timeout'\]"),
        ([0, 40.5], {"action_space": [0, 100]}, r"action_space=Box\(0, 100, \(1,\)\)"),
        (["", "", 1], {}, r"2 with missing values.*missing in 'a' \(2\)"),
    ],
)
def test_a_bad_column_is_reported_with_its_fix(cells, keywords, message):
    with pytest.raises(UsageError, match=message):
        load(as_one_file([[i, i, cell, 1] for i, cell in enumerate(cells)]), **keywords)


def test_the_warning_of_losses_names_a_blank_time_column():
    log = [[t if i < 9 else "", *rest] for i, (t, *rest) in enumerate(rows(0, 100))]
    with pytest.warns(UserWarning, match=r"missing in 't' \(91\)"):
        load(as_one_file(log), time="t")


def report_on(path, **given):
    settings = dict.fromkeys(["sheet", "missing", "decimal"])
    return data_report.of_log([path], {"action": ["a"]} | given, settings)


def test_the_report_describes_every_sheet_by_its_columns_names():
    second = [row[::-1] for row in [HEADER, *rows(5, 10, offset=-100)]]
    report = report_on(workbook(jan=[HEADER, *rows(0, 5)], feb=second))
    assert report.text().startswith("log.xlsx (2 sheets): 10 rows in all")
    assert report.columns[1].values.tolist() == [*range(5), *range(-95, -90)]


@pytest.mark.parametrize("write", [text_file, lambda log: workbook(log=log)])
def test_the_report_finds_the_time_by_its_cells(write):
    log = rows(0, 5) + rows(9, 14)
    whole = [["Zeit", *HEADER[1:]], *log]
    split = [["Datum", "Uhr", *HEADER[1:]], *([t.date(), t.time(), *rest] for t, *rest in log)]
    for table, time in ((whole, "time='Zeit'"), (split, "time=['Datum', 'Uhr']")):
        report = report_on(write(table))
        assert time in report.text() and report.dataset.dropped["before a gap in time"] == 1
    coarse = [["Datum", *HEADER[1:]], *([t.date(), *rest] for t, *rest in log)]
    assert "time=" not in report_on(write(coarse)).text()


def test_the_pictures_tick_labels_do_not_collide(monkeypatch):
    def check(figure, path):
        FigureCanvasAgg(figure).draw()
        boxes = [label.get_window_extent() for label in figure.axes[0].get_xticklabels()]
        gaps.extend(right.x0 - left.x1 for left, right in itertools.pairwise(boxes))

    gaps = []
    monkeypatch.setattr(figures, "save", check)
    log = [[t, t, 0.5, reward] for reward in (-133_000, -100) for t in range(2)]
    data_picture.save(report_on(as_one_file(log), time=["t"], reward=["r"]), "data.png")
    assert min(gaps) > 5
