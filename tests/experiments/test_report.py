import csv
import json
import shutil
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import polars
import pytest

import rlcore
from rlcore.experiments import load_runs
from rlcore.experiments.cli import main
from rlcore.experiments.reports import estimates
from rlcore.experiments.reports.comparison import Comparison
from rlcore.experiments.runs.config import RunConfig
from rlcore.experiments.runs.formats import write_stamped
from tests.experiments.helpers import read, rows

STORED = Path(__file__).with_name("stored") / "version-1"


def stored(path, score, seed=0, status="finished", error=None, **settings):
    RunConfig("mine.py:recipe", settings, seed).write(Path(path))
    scores = {"final": {"score": score}, "best": {"score": score + 100}}
    summary = {"status": status, "steps": 20, "error": error, **scores}
    write_stamped(Path(path, "summary.json"), summary)
    lines = f"10,0,eval/return,0\n20,0,eval/return,{score}\n20,0,train/loss,{-score}\n"
    Path(path, "metrics.csv").write_text("step,time,name,value\n" + lines)


def arrays(*tasks):
    return [np.array(task, float) for task in tasks]


def test_the_statistics_on_numbers_worked_by_hand():
    assert estimates.interquartile_mean(arrays([100, 1, 2, 3, 4, 5, 6, -50])).value == 3.5
    assert estimates.interquartile_mean(arrays([0, 1, 2], [6, 99])).value == 3
    assert estimates.mean(arrays([0, 0, 0], [2])) == estimates.Statistic(1, None)
    # Of the six pairs, three are wins and one is a tie.
    chance = estimates.probability_of_improvement(arrays([1, 2, 5]), arrays([1, 3]))
    assert chance.value == pytest.approx(3.5 / 6)
    both = estimates.probability_of_improvement(arrays([1, 1], [0, 0]), arrays([0, 0], [0, 0]))
    assert both == estimates.Statistic(0.75, (0.75, 0.75))


def test_the_probability_of_improvement_counts_every_pair_of_many_runs():
    rng = np.random.default_rng(0)
    ours, theirs = rng.integers(9, size=400) + 0.0, rng.integers(8, size=200) + 0.0
    chance = estimates.probability_of_improvement([ours], [theirs])
    assert chance.value == pytest.approx((np.sign(ours[:, None] - theirs).mean() + 1) / 2)
    assert (
        0.02 < chance.value - chance.interval[0] < 0.07 > chance.interval[1] - chance.value > 0.02
    )


def test_the_bootstrap_resamples_within_each_task():
    assert estimates.mean(arrays([0, 0], [10, 10])).interval == (5, 5)
    assert estimates.mean(arrays([0, 1])).interval == (0, 1)
    scores = np.random.default_rng(0).normal(size=200)
    low, high = estimates.mean([scores]).interval
    assert high - low == pytest.approx(2 * 1.96 * scores.std() / 200**0.5, rel=0.05)


def test_a_report_ranks_settings_and_lists_what_it_left_out(cli):
    for seed, score in enumerate([0, 1, 2, 3, 94]):
        stored(f"s/a/{seed}", score, seed, rate=1, same=0)
        stored(f"s/b/{seed}", 10, seed, rate=2, same=0)
    stored("s/b/5", 1000, 5, "failed", "It broke.", rate=2, same=0)
    stored("s/b/6", 1000, 6, "unfinished", rate=2, same=0)
    stored("s/copy", 1000, 0, rate=2, same=0)
    report = Comparison([Path("s")])
    (scores, chances), (differing, left_out) = report.results, report.details
    assert scores.rows[0] == ["rate=2", "5", "10.0 [10.0, 10.0]", "10.0 [10.0, 10.0]"]
    assert [cell.split()[0] for cell in scores.rows[1]] == ["rate=1", "5", "20.0", "2"]
    assert chances.rows == [["rate=2", "rate=1", "0.80 [0.40, 1.00]"]]
    assert differing.header == ["Setting", "rate"]
    assert [row[:2] for row in left_out.rows] == [
        ["b/5", "failed"],
        ["b/6", "unfinished"],
        ["copy", "finished"],
    ]
    assert Comparison([Path("s")], "best").results[0].rows[0][2].startswith("110.0")
    assert Comparison([Path("s")], "train/loss").results[0].rows[0][3].startswith("-10.0 ")
    assert "Did you mean 'train/loss'" in cli.refusal("report", "s", "--metric", "train/los")


@pytest.mark.parametrize(
    ("flags", "direction", "ranking"),
    [
        ([], "Higher", ["rate=2", "rate=1"]),
        (["--lower-is-better"], "Lower", ["rate=1", "rate=2"]),
        (["--metric", "train/loss"], "Lower", ["rate=2", "rate=1"]),
        (["--metric", "train/loss", "--higher-is-better"], "Higher", ["rate=1", "rate=2"]),
    ],
)
def test_the_best_comes_first_in_either_direction(tmp_path, capsys, flags, direction, ranking):
    for rate in (1, 2):
        stored(tmp_path / str(rate), rate, rate=rate)
    assert main(["report", str(tmp_path), *flags]) == 0
    text = capsys.readouterr().out
    assert f"{direction} is better." in text and sorted(ranking, key=text.index) == ranking
    assert [*ranking, "1.00"] in [line.split() for line in text.splitlines()]


def test_envs_are_scaled_before_they_are_pooled(cli):
    for env, unit in ("A", 1), ("B", 1000):
        for seed in (0, 1):
            stored(f"s/{env}/low/{seed}", 0, seed, env=env, rate=1)
            stored(f"s/{env}/high/{seed}", unit, seed, env=env, rate=2)
    overall = Comparison([Path("s")]).results[-2]
    assert overall.title == "Scores on all 2 envs"
    assert [row[:3] for row in overall.rows] == [
        ["rate=2", "4", "1 [1, 1]"],
        ["rate=1", "4", "0 [0, 0]"],
    ]


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.texts, self.links = set(), [], []
        self.feed(Path(path).read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.links += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.texts.append(data)


def test_users_text_stays_text(cli):
    markup, formula = "<b>bold</b> & $x^$ {0}", "=1+1"
    stored("s/a", -5, note=markup)
    stored("s/b", 2, note=formula)
    stored("s/c", 0, 1, "failed", "<i>lost</i>\x1b[2J", note=formula)
    shown = cli("report", "s")
    assert markup in shown and "\x1b" not in shown
    page = Page("s/report.html")
    assert not page.tags & {"b", "i", "script", "link"} and markup in page.texts
    assert [link[:18] for link in page.links] == ["data:image/svg+xml"]
    with Path("s/report-runs.csv").open() as file:
        table = [(row["note"], row["final_score"]) for row in csv.DictReader(file)]
    assert table[:2] == [(markup, "-5.0"), ("'=1+1", "2.0")]


def test_load_runs_gives_columns_for_a_data_frame(cli):
    stored("s/2", 5, 2, rate=0.5, hidden=[8, 8], status_quo=1, name="x")
    stored("s/10", 7, 10, rate="linear:1:0:5", hidden=[4], status_quo=1.5)
    frame = polars.DataFrame(load_runs("s"))
    assert frame.select("seed", "final_score", "rate", "hidden", "settings.name").rows() == [
        (2, 5.0, "0.5", "8,8", "x"),
        (10, 7.0, "linear:1:0:5", "4", None),
    ]
    long = polars.DataFrame(load_runs(["s/10"], metrics=True))
    assert long.select("seed", "step", "name", "value").rows()[1] == (10, 20, "eval/return", 7.0)


def test_a_sweep_stored_by_the_first_release_still_opens(cli):
    shutil.copytree(STORED, "s")
    run = Path("s/default/seed-0")
    summary, logged = read(run / "summary.json"), rows(run)
    assert load_runs("s")["final_score"] == [summary["final"]["score"]]
    assert "1 of 1 runs" in cli("report", "s")
    assert rlcore.load(run / "best.safetensors").predict(36) in range(4)
    assert json.loads(cli("eval", run, "--json")).items() <= summary["best"].items()
    cli("resume", run, "--steps", 400)
    assert read(run / "summary.json")["steps"] == 400
    assert rows(run)[: len(logged)] == logged != rows(run)
