"""Run folders of every release are read, resumed and extended, with the settings that they had."""

import json
import shutil
from pathlib import Path

import pytest

from rlcore import load
from rlcore.experiments import load_runs
from rlcore.experiments.cli import main
from tests.release.facts import label, recorded, require_same, samples
from tests.release.run_folders import SAVED_AT, STEPS, log_up_to
from tests.release.saved_agents import describe


@pytest.fixture(autouse=True)
def no_curves(monkeypatch):
    """Drawing takes longer than the runs do."""
    monkeypatch.setattr("matplotlib.figure.Figure.savefig", lambda _, to, **__: Path(to).touch())


def read(file):
    return json.loads(file.read_text())


@pytest.mark.parametrize("sample", samples("runs"), ids=label)
def test_a_run_folder_goes_on(sample, tmp_path):
    run = shutil.copytree(sample / "run", tmp_path / "run")
    expected, settings = recorded(sample)["final"], read(run / "config.json")["settings"]
    if (run / "final.safetensors").exists():
        require_same(describe(load(run / "final.safetensors")), expected, tolerance=1e-6)
    assert load_runs(run)["status"] == [read(run / "summary.json")["status"]]

    finished = sample.name.endswith("finished")
    steps = STEPS + 40 if finished else STEPS
    assert main(["resume", str(run), *(["--steps", str(steps)] if finished else [])]) == 0

    kept = STEPS - 1 if finished else SAVED_AT
    assert log_up_to(kept, run) == recorded(sample)["log"] != []
    summary, agent = read(run / "summary.json"), describe(load(run / "final.safetensors"))
    assert (summary["status"], summary["steps"], agent["steps"]) == ("finished", steps, steps)
    require_same(agent["settings"], expected["settings"], tolerance=1e-6)
    require_same(read(run / "config.json")["settings"], settings | {"steps": steps}, tolerance=1e-6)
