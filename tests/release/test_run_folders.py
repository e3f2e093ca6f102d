"""Run folders of every release are read, resumed and extended, with the settings that they had."""

import json
import shutil
from pathlib import Path

import pytest

from rlcore import load
from rlcore.experiments import load_runs
from rlcore.experiments.cli import main
from tests.release.facts import STORED, label, recorded, require_same, samples
from tests.release.mixed_envs import Mixed
from tests.release.run_folders import RUNS, SAVED_AT, STEPS, log_up_to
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
    assert (
        main(["resume", str(run), "--trust", *(["--steps", str(steps)] if finished else [])]) == 0
    )

    kept = STEPS - 1 if finished else SAVED_AT
    assert log_up_to(kept, run) == recorded(sample)["log"] != []
    summary, agent = read(run / "summary.json"), describe(load(run / "final.safetensors"))
    assert (summary["status"], summary["steps"], agent["steps"]) == ("finished", steps, steps)
    require_same(agent["settings"], expected["settings"], tolerance=1e-6)
    require_same(read(run / "config.json")["settings"], settings | {"steps": steps}, tolerance=1e-6)


class TestARunThatWasNotShownSetsAndGraphs:
    LINE = RUNS["dqn_with_sets_finished"].split()

    @pytest.fixture
    def run(self, tmp_path):
        sample = STORED / "version-2" / "runs" / "dqn_with_sets_finished" / "run"
        return shutil.copytree(sample, tmp_path / "s" / "default" / "seed-0")

    def fields(self, run):
        return list(load(run / "final.safetensors").spaces.state)

    def test_it_scores_as_it_did_and_goes_on_by_either_command(self, run, capsys):
        assert main(["eval", str(run), "--trust", "--json"]) == 0
        score = json.loads(capsys.readouterr().out)["score"]
        assert score == pytest.approx(read(run / "summary.json")["best"]["score"])
        assert main([*self.LINE, "--steps", "130", "--out", str(run)]) == 0
        assert main(["resume", str(run), "--steps", "140"]) == 0
        assert read(run / "summary.json")["steps"] == 140 and self.fields(run) == ["grid"]

    def test_a_new_seed_of_its_sweep_is_not_shown_them_either(self, run):
        home = run.parents[1]
        listing = {"format": "rlcore.sweep", "version": 1, "recipe": "dqn", "trials": []}
        (home / "sweep.json").write_text(json.dumps(listing))
        assert main(["sweep", *self.LINE[1:], "--seeds", "0-1", "--out", str(home)]) == 0
        assert self.fields(run.with_name("seed-1")) == ["grid"]
        assert read(home / "sweep.json")["hides_sets"]

    @pytest.mark.parametrize("source", ["", "best.safetensors"])
    def test_a_run_that_starts_from_it_computes_what_it_did(self, run, source, tmp_path):
        flags = ["--init-from", str(run / source), "--learning-rate", "0", "--steps", "1"]
        assert main([*self.LINE, *flags, "--out", str(tmp_path / "next")]) == 0
        seen = {"grid": Mixed().reset()[0]["grid"]}
        old, new = load(run / "best.safetensors"), load(tmp_path / "next" / "final.safetensors")
        assert new.action_values(seen).tolist() == old.action_values(seen).tolist()

    def test_a_new_run_is_shown_them(self, tmp_path):
        assert main([*self.LINE, "--steps", "1", "--out", str(tmp_path)]) == 0
        assert self.fields(tmp_path) == ["grid", "items", "links"]
        assert "hides_sets" not in read(tmp_path / "config.json")
