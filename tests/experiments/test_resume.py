import json
import shutil
import signal
from pathlib import Path

import pytest

import rlcore
from rlcore.experiments import load_runs
from rlcore.policies import Linear
from tests.experiments.helpers import LEARN, OWN, contents, held, outcome, read, rows
from tests.release.run_folders import RUNS

pytestmark = pytest.mark.usefixtures("no_curves")


@pytest.mark.parametrize(("number", "status"), [(signal.SIGINT, 130), (signal.SIGTERM, 143)])
def test_a_signal_saves_everything_and_the_run_goes_on_exactly(cli, number, status):
    with held("run", LEARN, "--out", "a") as process:
        assert "Another run is using a" in cli.refusal("run", LEARN, "--out", "a")
        process.send_signal(number)
    assert process.returncode == status
    assert "rlcore resume a" in process.output[1] and "Traceback" not in process.output[1]
    summary = read("a/summary.json")
    assert (summary["status"], summary["steps"]) == ("interrupted", 50)
    assert ("48", "episode/length", "3.0") in rows("a")
    assert "return" in cli("eval", "a", "--agent", "final")
    again = ["resume", "a"] if number == signal.SIGINT else ["run", LEARN, "--out", "a"]
    assert "Resuming" in cli(*again)
    cli("run", LEARN, "--out", "whole")
    assert outcome("a") == outcome("whole")
    assert len(list(Path("a").glob("events.*"))) == 1


def test_a_finished_run_is_left_alone(cli):
    first = cli("run", LEARN, "--out", "a")
    before = contents("a")
    for again in (["run", LEARN, "--out", "a"], ["resume", "a"]):
        shown = cli(*again)
        assert "already finished" in shown and shown.splitlines()[-5:] == first.splitlines()[-6:-1]
    assert "with seed 0, not 1" in cli.refusal("run", LEARN, "--out", "a", "--seed", 1)
    assert "with steps 90, not 60" in cli.refusal("run", LEARN, "--out", "a", "--steps", 60)
    assert "only raise" in cli.refusal("resume", "a", "--steps", 60)
    assert contents("a") == before


def test_more_steps_extend_a_run_exactly(cli):
    flags = "run dqn --learning-starts 40 --hidden 8 --eval-every 50 --eval-episodes 1"
    flags = [*flags.split(), "--test-episodes", 2, "--batch-size", 8]
    cli(*flags, "--steps", 200, "--out", "whole")
    cli(*flags, "--steps", 75, "--out", "a")
    cli(*flags, "--steps", 130, "--out", "a")
    cli("resume", "a", "--steps", "2e2")
    assert outcome("a") == outcome("whole")
    assert read("a/config.json")["settings"]["steps"] == 200


def test_a_schedule_tied_to_the_old_budget_keeps_its_length(cli):
    cli("run", f"{OWN}:scheduled", "--steps", 20, "--out", "a")
    for steps in (40, 60):
        cli("resume", "a", "--steps", steps)
        assert read("a/summary.json")["steps"] == steps
        assert rlcore.load("a/final.safetensors").settings.learning_rate == Linear(1, 0.1, 20)


def test_a_recipes_own_checkpoint_is_used(cli):
    cli("run", f"{OWN}:with_own_checkpoint", "--steps", 25, "--out", "a")
    cli("resume", "a", "--steps", 40)
    assert [value for _, name, value in rows("a") if name == "seen"] == ["1.0", "2.0", "3.0", "4.0"]
    assert not Path("elsewhere").exists()


def test_a_failed_run_goes_on_once_its_code_is_mended(cli):
    shutil.copy(OWN, "mine.py")
    flags = ["run", "mine.py:learn", "--fail-at", 70, "--checkpoint-every", 20]
    cli.refusal(*flags, "--out", "a")
    Path("mine.py").write_text(OWN.read_text().replace('raise KeyError("lost")', "pass"))
    cli("resume", "a")
    cli(*flags, "--out", "whole")
    assert outcome("a") == outcome("whole")


def test_a_checkpoint_that_does_not_fit_changes_nothing(cli):
    shutil.copy(OWN, "mine.py")
    cli("run", "mine.py:learn", "--out", "a")
    before = {name: Path("a", name).read_bytes() for name in ("config.json", "summary.json")}
    logged = outcome("a")
    Path("mine.py").write_text(OWN.read_text().replace("Discrete(3)", "Discrete(5)"))
    assert "action space was Discrete(3)" in cli.refusal("resume", "a", "--steps", 200)
    assert {name: Path("a", name).read_bytes() for name in before} == before
    assert outcome("a") == logged


def test_without_checkpoints_a_finished_run_is_not_redone(cli):
    cli("run", LEARN, "--out", "a", "--checkpoint-every", 0)
    before = contents("a")
    assert "no checkpoint" in cli.refusal("resume", "a", "--steps", 200)
    assert contents("a") == before


def test_a_run_that_never_started_does_not_hold_its_folder(cli):
    Path("mine.py").write_text(OWN.read_text().replace("def post_act(", "def post_step("))
    assert "post_act" in cli.refusal("run", "mine.py:forgets", "--out", "a")
    cli("run", LEARN, "--out", "a")
    assert read("a/summary.json")["status"] == "finished"


def test_a_setting_that_is_newer_than_the_run_counts_as_its_default(cli):
    cli("run", LEARN, "--out", "a")
    config = read("a/config.json")
    del config["settings"]["noise"]
    Path("a/config.json").write_text(json.dumps(config))
    assert "already finished" in cli("run", LEARN, "--out", "a")
    assert "with noise unset, not 2" in cli.refusal("run", LEARN, "--out", "a", "--noise", 2)


def test_a_reset_condition_ends_the_episodes_of_training_and_scoring(cli):
    cli("run", f"{OWN}:cut_short", "--out", "whole")
    cli("run", f"{OWN}:cut_short", "--steps", 31, "--out", "a")
    cli("resume", "a", "--steps", 90)
    assert outcome("a") == outcome("whole")
    assert [value for _, name, value in rows("a") if name == "episode/length"] == ["7.0"] * 12
    assert abs(read("a/summary.json")["final"]["score"]) < 20


def test_a_config_of_version_2_builds_its_run_again(cli):
    shutil.copytree(OWN.with_name("stored") / "version-2", "a")
    assert load_runs("a")["env_kwargs.is_slippery"] == [False]
    logged = rows("a")
    Path("a/summary.json").unlink()  # As if it had been killed before any checkpoint.
    cli("resume", "a")
    lengths = [row for row in logged if row[1] == "episode/length"]
    assert len(lengths) > 5 and lengths == [row for row in rows("a") if row[1] == "episode/length"]


def test_a_signed_sweep_of_version_3_builds_its_run_again(cli, monkeypatch):
    shutil.copytree(OWN.with_name("stored") / "version-3" / "sweep", "s")
    trial = Path("s/default/seed-0")
    assert "1 of 1 runs" in cli("report", "s")
    assert "--trust" in cli.refusal("resume", trial)
    Path("key").write_text("the key that signed the stored samples")
    monkeypatch.setenv("RLCORE_KEY_FILE", "key")
    assert "already finished" in cli("resume", trial)


@pytest.mark.parametrize("command", ["run", "sweep"])
def test_a_folder_keeps_the_defaults_that_it_began_with(cli, handed_out, command):
    sample = OWN.parents[1] / "stored" / "version-2" / "runs" / "dqn_finished" / "run"
    home = Path("a/default/seed-0" if command == "sweep" else "a")
    shutil.copytree(sample, home)
    line = [command, *RUNS["dqn_finished"].split()[1:], "--out", "a"]
    if command == "sweep":
        listing = {"format": "rlcore.sweep", "version": 1, "recipe": "dqn", "trials": []}
        Path("a/sweep.json").write_text(json.dumps(listing))
        line += ["--seeds", "0-1"]
    for steps in (130, 140):  # The second time, the folder is of the latest version.
        cli(*line, "--steps", steps)
    assert read(home / "config.json")["settings"]["n_steps"] == 1
    assert read("a/sweep.json" if command == "sweep" else "a/config.json")["defaults"] == {
        "learning_rate": 1e-3,
        "n_steps": 1,
        "batch_size": 128,
        "exploration_final_eps": 0.05,
    }
    assert "n_steps 1, not 2" in cli.refusal(*line, "--steps", 140, "--n-steps", 2)


def test_a_resume_that_can_not_be_exact_needs_the_flag(cli):
    with pytest.warns(UserWarning, match="draws"):
        cli("run", f"{OWN}:with_a_generator", "--steps", 9, "--out", "a")
    assert "--inexact" in cli.refusal("resume", "a", "--steps", 12)
    assert read("a/summary.json")["status"] == "finished"
    with pytest.warns(UserWarning, match="draws"):
        cli("resume", "a", "--steps", 12, "--inexact")
    assert read("a/summary.json")["steps"] == 12
