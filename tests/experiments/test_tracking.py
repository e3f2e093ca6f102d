"""`--track`, against the real libraries and no network."""

from pathlib import Path

import pytest
import wandb

from tests.experiments.helpers import LEARN, read, rows
from tests.hooks.loggers.test_trackers import read_mlflow, read_wandb

pytestmark = pytest.mark.usefixtures("no_curves")


def logged(folder):
    return sorted((int(step), name, float(value)) for step, name, value in rows(folder))


def test_wandb_goes_on_in_one_run_from_another_folder(cli, monkeypatch, request):
    request.addfinalizer(wandb.teardown)
    cli("run", LEARN, "--track", "wandb", "--steps", 40, "--noise", 2, "--out", "a")
    monkeypatch.chdir("a/checkpoints")
    cli("resume", "..", "--steps", 90)
    ids, config, found = read_wandb("..")
    assert [project for project, _ in ids] == ["rlcore"] and sorted(found) == logged("..")
    assert (config["recipe"], config["noise"]) == ("own_recipes.py:learn", 2)


def test_a_run_goes_on_in_the_mlflow_store_that_it_began_in(cli, monkeypatch):
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", "store")
    cli("run", LEARN, "--track", "mlflow", "--steps", 40, "--out", "s/default/seed-0")
    store = str(Path("store").absolute())
    monkeypatch.chdir("s/default")
    cli("run", LEARN, "--out", "seed-0")
    run, found = read_mlflow(store, "Default")
    assert found == logged("seed-0") and found[-1][0] == 90
    assert run.data.params["noise"] == "1.0" and not Path("store").exists()
    assert read("seed-0/config.json")["version"] == 3


def test_a_run_that_has_begun_takes_no_tracker(cli):
    cli("run", LEARN, "--out", "a")
    assert "track none, not wandb" in cli.refusal("run", LEARN, "--track", "wandb", "--out", "a")
