"""`rlcore tune`."""

import contextlib
import json
import shutil
import sys
import tomllib
from pathlib import Path

import pytest

from rlcore.experiments import load_runs
from rlcore.experiments.recipes import RECIPES
from rlcore.experiments.runs.config import RunConfig
from rlcore.experiments.runs.pruning import bar_from
from rlcore.experiments.runs.recipe import Recipe
from rlcore.experiments.runs.training import PreparedRun
from rlcore.experiments.sweeps.trial import Running
from rlcore.experiments.sweeps.tuning import AdaptiveSweep
from tests.experiments.helpers import ENVS, LEARN, OWN, TABULAR, contents, read

pytestmark = pytest.mark.usefixtures("no_curves")
# The score is highest at aim=0.3, and does not change during a run.
HILL = """
from dataclasses import dataclass
from rlcore import Experiment, RandomPolicy, StopAfterNSteps
from rlcore.envs import make
from rlcore.hooks import Evaluate

@dataclass
class Config:
    aim: float = 1.0
    width: int = 1
    shape: tuple[int, ...] | None = (1,)
    steps: int = 10

def recipe(config: Config):
    hook = Evaluate(every=2, episodes=1, score=lambda _: -abs(config.aim - 0.3), name="hill")
    return Experiment(RandomPolicy(), make("CartPole-v1"), StopAfterNSteps(config.steps), hook)
"""
TUNE = ["tune", "hill.py:recipe", "--search", "aim=0:1", "--test-episodes", 1]


@pytest.fixture
def in_this_process(cli, monkeypatch):
    """Run the trials one by one, without a process for each."""

    def ended(recipe, trial):
        PreparedRun(recipe, trial.config, trial.out).train(trial.out)
        return Running(trial)

    @contextlib.contextmanager
    def run_trials(recipe, shared, trials, jobs, ray):
        yield (ended(recipe, trial) for trial in trials)

    Path("hill.py").write_text(HILL)
    monkeypatch.setattr("rlcore.experiments.sweeps.tuning.run_trials", run_trials)


def trials(folder):
    runs = load_runs(folder)
    return list(zip(runs["aim"], runs["steps_done"], strict=True))


@pytest.mark.usefixtures("in_this_process")
class TestSearches:
    def test_it_closes_in_on_the_best_value_and_prunes_the_worse_trials(self, cli):
        shown = cli(*TUNE, "--trials", 24)
        found = trials("runs/hill-recipe-tuning")
        misses = [abs(aim - 0.3) for aim, _ in found]
        assert sorted(misses[12:])[6] < sorted(misses[:10])[5] / 2
        assert [steps for _, steps in found[:3]] == [10] * 3
        for number in range(3, 24):
            if misses[number] > sorted(misses[:number])[number // 2]:
                assert found[number][1] == 2
            elif misses[number] < min(misses[:number]):
                assert found[number][1] == 10
        best = tomllib.loads(Path("runs/hill-recipe-tuning/best.toml").read_text())
        assert best == {"aim": found[misses.index(min(misses))][0]}
        pruned = sum(steps < 10 for _, steps in found)
        assert f"{24 - pruned} finished, {pruned} pruned" in shown
        assert cli("report", "runs/hill-recipe-tuning").count("It was pruned.") == pruned

    def test_a_search_that_is_cut_short_ends_as_a_whole_one(self, cli):
        cli(*TUNE, "--trials", 13, "--out", "whole")
        cli(*TUNE, "--trials", 11, "--out", "a")
        # These two were killed after their last checkpoint, and this one before it began.
        pruned = next(n for n, (_, steps) in enumerate(trials("a")) if steps < 10)
        for number in (0, pruned):
            Path(f"a/trial-{number}/seed-0/summary.json").unlink()
        shutil.rmtree("a/trial-10")
        assert "Running 5 of 13" in cli(*TUNE, "--trials", 13, "--out", "a")
        assert trials("a") == trials("whole")
        assert read(f"a/trial-{pruned}/seed-0/summary.json")["pruned"]
        before = contents("a")
        assert "Running 0 of 13" in cli(*TUNE, "--trials", 13, "--out", "a")
        for other in "--search width=2:5", "--width 2", "--seed 1":
            assert "Choose another --out" in cli.refusal(*TUNE, *other.split(), "--out", "a")
        assert contents("a") == before

    def test_each_kind_of_range_gives_values_of_the_settings_type(self, cli):
        search = "aim=log:1e-3:1e-1", "width=log:1:1e3", "shape=none,[2,3],[]"
        cli(*TUNE[:3], *search, "--trials", 8, "--steps", 2, "--out", "a")
        chosen = [read(file)["settings"] for file in Path("a").glob("*/*/config.json")]
        assert all(1e-3 <= each["aim"] <= 0.1 and type(each["width"]) is int for each in chosen)
        assert {str(each["shape"]) for each in chosen} == {"None", "[2, 3]", "[]"}

    def test_best_toml_gives_the_best_trial_again(self, cli):
        own = f"--env {ENVS}:Corridor --env-kwargs note=(None,'5') --stop-at none"
        search = "env_kwargs.length=2:6", "env_kwargs.pay=0.0:1", f"wrapper=[],{ENVS}:Doubled"
        cli("tune", *TABULAR, *own.split(), "--search", *search, "--trials", 3, "--out", "a")
        cli("run", TABULAR[0], "--config", "a/best.toml", "--test-episodes", 1, "--out", "again")
        runs = {read(f)["final"]["score"]: f.parent for f in Path("a").glob("*/*/summary.json")}
        best, again = runs[max(runs)], Path("again")
        assert read(again / "config.json")["settings"] == read(best / "config.json")["settings"]
        assert read(again / "summary.json")["final"]["score"] == max(runs)

    def test_a_flag_takes_its_setting_out_of_the_recipes_own_search(self, cli):
        cli("tune", *TABULAR, "--gamma", 0.5, "--trials", 2, "--out", "a")
        runs = load_runs("a")
        assert runs["gamma"] == [0.5, 0.5] and len(set(runs["learning_rate"])) == 2

    def test_a_stored_trial_can_not_bring_its_own_values(self, cli):
        cli(*TUNE[:3], "shape=[1],[2]", "--trials", 1, "--out", "a")
        config = read(file := Path("a/trial-0/seed-0/config.json"))
        file.write_text(json.dumps(config | {"settings": config["settings"] | {"shape": [9]}}))
        assert "another search" in cli.refusal(*TUNE[:3], "shape=[1],[2]", "--out", "a")


def test_trials_run_in_processes_and_a_failed_one_stops_no_other(cli):
    status, shown, errors = cli.call(
        "tune", LEARN, "--search", "fail_at=10,none", "--trials", 3, "--jobs", 3, "--out", "a"
    )
    runs = load_runs("a")
    assert set(zip(runs["fail_at"], runs["status"], strict=True)) == {
        (10, "failed"),
        (None, "finished"),
    }
    assert status == 1 and "KeyError: 'lost'" in errors and "--config a/best.toml" in shown


def test_the_bar_marks_the_top_third_of_the_trials_that_got_that_far():
    curves = [{10: 1, 20: 0, 30: 9, 100: 9}, {10: 2, 20: 7, 30: 5}, {10: 3, 20: 4}, {}]
    assert bar_from(curves) == [(20, 5)]
    assert bar_from(curves[:2]) == bar_from([]) == []


@pytest.mark.parametrize("name", [name for name in RECIPES if RECIPES[name].search])
def test_a_built_in_search_fits_its_recipe(name):
    assert AdaptiveSweep(Recipe(name), RunConfig(name, {}), Path(), RECIPES[name].search).space


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--search lr=0:1", "Use learning_rate"),
        ("--search gamma", "SETTING=LOW:HIGH"),
        ("--search gamma=1:0", "from LOW to HIGH"),
        ("--search gamma=0:2", "gamma must be between"),
        ("--search gamma=log:0:1", "above 0"),
        ("--search gamma=0.1:0.5:0.9", "--gamma takes a number"),
        ("--search n_steps=0.5:3", "whole number"),
        ("--search activation=1:3", "one of relu"),
        ("--search gamma=0:1 --gamma 1", "given twice"),
        ("--search lanes=1:1e7", "limit"),
        ("--env absent.py:Maze", "There is no file"),
        ("--test-episodes 0", "--test-episodes"),
        ("--trials 1e9", "limit"),
    ],
)
def test_a_mistake_is_refused_before_any_trial(cli, flags, message, monkeypatch):
    monkeypatch.setattr("rlcore.experiments.sweeps.tuning.run_trials", None)
    assert message in cli.refusal("tune", "dqn", *flags.split())
    assert list(Path().iterdir()) == []


def test_a_users_recipe_needs_a_search_and_any_needs_the_extra(cli, monkeypatch):
    assert "--search" in cli.refusal("tune", LEARN)
    monkeypatch.setitem(sys.modules, "optuna", None)
    assert '"tune" extra' in cli.refusal("tune", "dqn")


def test_a_stored_pruned_trial_is_read(cli):
    shutil.copytree(OWN.with_name("stored") / "version-3" / "tuning", "a")
    assert "It was pruned." in cli("report", "a")
    assert RunConfig.read(Path("a/trial-3/seed-0")).prune_below


@pytest.mark.usefixtures("in_this_process")
def test_of_equal_trials_the_first_is_the_best_however_often_the_command_is_repeated(cli):
    for _ in range(2):
        cli(*TUNE[:2], "--search", "width=1:99", *TUNE[4:], "--trials", 6, "--out", "t")
        first = read("t/trial-0/seed-0/config.json")["settings"]["width"]
        assert tomllib.loads(Path("t/best.toml").read_text())["width"] == first
