from pathlib import Path

import numpy as np
import pytest

from rlcore._base.checks import UsageError
from rlcore.experiments import load_runs
from rlcore.experiments.runs import curves
from rlcore.experiments.runs.config import RunConfig
from rlcore.experiments.runs.folder import find_runs
from rlcore.experiments.runs.metrics import Series, read_metrics
from tests.experiments.helpers import OWN, read
from tests.experiments.own_recipes import NAMES

LOG = "step,time,name,value\n10,0.5,eval/return,1.5\n2000,0.7,eval/return,-2.0\n"


def stored(path, values, seed=0, name="eval/return", **settings):
    RunConfig("mine.py:recipe", settings, seed).write(Path(path))
    lines = [f"{10 * (i + 1)},0,{name},{value}\n" for i, value in enumerate(values)]
    Path(path, "metrics.csv").write_text("step,time,name,value\n" + "".join(lines))


def test_seeds_share_a_line_and_settings_are_named(cli):
    stored("s/a", [0, 2], 0, rate=0.1, same=1)
    stored("s/b", [2, 6, 9], 1, rate=0.1, same=1)
    stored("s/c", [5, float("nan"), 5], 0, rate="$x^$", same=1)
    figure = curves.draw(find_runs(["s"]))
    assert [list(line.get_ydata()) for line in figure.axes[0].lines] == [[1, 4, 9], [5, 5]]
    labels = [text.get_text().strip() for text in figure.subfigs[0].legends[0].get_texts()]
    assert labels == ["rate=0.1 (2 seeds)", "rate=$x^$"]
    assert "3 runs" in cli("plot", "s", "s/a", "--out", "p.svg")
    assert "<svg" in Path("p.svg").read_text()
    assert "'eval/return'" in cli.refusal("plot", "s", "--metric", "eval/retrun")
    assert ".png" in cli.refusal("plot", "s", "--out", "p.doc")


def test_envs_and_players_are_kept_apart(cli):
    stored("a", [1], env="A")
    stored("b", [2], name="eval/return/X", env="B")
    stored("c", [], env="C")
    figure = curves.draw(find_runs("abc"))
    assert [len(panel.lines) for panel in figure.axes] == [1, 1, 0]
    assert figure.subfigs[1].legends[0].get_texts()[0].get_text() == " X"


def test_each_evaluate_hook_has_a_line_and_the_one_that_keeps_has_the_star(cli, no_curves):
    cli("run", f"{OWN}:two_judges", "--out", "a")
    summary = read("a/summary.json")
    assert (summary["kept_by"], summary["best"]["score"], summary["final"]["score"]) == (
        "eval/rich",
        36,
        30,
    )
    lines = curves.draw(find_runs(["a"]), ["eval/return"]).axes[0].lines
    assert [list(line.get_ydata()) for line in lines] == [[6, 0, 0], [36, 30, 30], [36], [0, 0]]


def test_a_logged_name_comes_back_as_it_was(cli, no_curves):
    cli("run", f"{OWN}:odd_names", "--out", "a")
    assert set(NAMES) <= set(load_runs("a", metrics=True)["name"])
    cli("plot", "a", *(word for name in NAMES[:2] + NAMES[3:4] for word in ("--metric", name)))


def test_a_long_series_is_smoothed_without_looking_ahead():
    steps = np.arange(1.0, 301)
    at, (line,) = curves.aligned([Series(steps, (steps > 150) * 11.0)])
    assert list(line[np.isin(at, [150, 151, 161])]) == [0, 1, 11]


@pytest.mark.parametrize(
    "raw",
    [
        LOG.encode("utf-8-sig"),
        LOG.encode("utf-16"),
        LOG.replace("\n", "\r\n").encode(),
        LOG.replace(",", ";").replace(".", ",").encode(),
        LOG.replace(",", "\t").encode(),
        LOG.replace(",", ", ").title().replace("Eval/Return", "eval/return").encode(),
        f"My run\n\n{LOG},,,\n".encode(),
        LOG.rstrip().encode(),
        f"{LOG}2010,0.8,eval/re".encode(),
        b"value,name,step\n-2,eval/return,2000\n1.5,eval/return,10\n",
    ],
)
def test_metrics_are_read_however_they_were_saved(tmp_path, raw):
    (tmp_path / "m.csv").write_bytes(raw)
    ((name, series),) = read_metrics(tmp_path / "m.csv").items()
    assert (name, list(series.steps), list(series.values)) == ("eval/return", [10, 2000], [1.5, -2])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (LOG.replace("1.5", "much"), "line 2"),
        (LOG.replace("1.5", "1,5"), "line 2"),
        (LOG.replace("2000", "2.000"), "line 3"),
        (LOG.replace(",", ";").replace("-2.0", "2,000"), "line 3"),
        ("a,b\n1,2\n", "no header"),
    ],
)
def test_doubtful_metrics_are_refused(tmp_path, text, message):
    (tmp_path / "m.csv").write_text(text)
    with pytest.raises(UsageError, match=message):
        read_metrics(tmp_path / "m.csv")


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"version": 3', '"version": 4', "Upgrade rlcore"),
        ('"seed": 0', '"seed": "zero"', '"seed" must be a whole number'),
        ('"seed": 0,', '"seed": 0', "not valid JSON"),
        ('"seed": 0,', "", '"seed" is missing'),
        ("rlcore.config", "other", "is not rlcore's"),
    ],
)
def test_a_changed_config_is_named(cli, old, new, message):
    stored("a", [1])
    assert read("a/config.json")["version"] == 3
    Path("a/config.json").write_text(Path("a/config.json").read_text().replace(old, new))
    assert message in cli.refusal("plot", "a")
