import json
import re
import shutil
from pathlib import Path

import pytest
from PIL import Image

import rlcore
from rlcore.policies import Linear
from tests.experiments.helpers import LEARN, OWN, TABULAR, contents, read, rows


def test_a_run_fills_its_folder_and_eval_repeats_its_score(cli):
    flags = "--steps 3e2 --eval_every=100 --eval-episodes 2 --learning-starts 200 --hidden 8 4"
    flags += " --learning_rate linear:1e-3:0:1e3 --no-double --dueling --max-grad-norm none"
    shown = cli("run", "dqn", *flags.split(), "--seed", 3, "--test-episodes", 2)
    out = Path("runs/dqn-seed3")
    config, summary = read(out / "config.json"), read(out / "summary.json")
    assert (config["format"], config["version"], config["seed"]) == ("rlcore.config", 3, 3)
    assert config["settings"]["learning_rate"] == "linear:0.001:0:1000"
    assert config["versions"]["rlcore"] == rlcore.__version__
    assert not {"seed", "network"} & set(config["settings"])
    assert (summary["status"], summary["steps"]) == ("finished", 300)
    built = rlcore.load(out / "final.safetensors").settings
    assert (built.hidden, built.learning_rate, built.seed) == ((8, 4), Linear(1e-3, 0, 1000), 3)
    assert (built.double, built.dueling, built.max_grad_norm) == (False, True, None)
    assert [step for step, name, _ in rows(out) if name == "eval/score"] == ["100", "200", "300"]
    assert len(list(out.glob("events.out.tfevents.*"))) == 1
    assert Image.open(out / "curve.png").width > 1000
    assert "Kept agent" in shown and f"{out / 'curve.png'}\n" in shown
    assert "Stopped by:     StopAfterNSteps(300)\n" in shown
    assert summary["stopped_by"] == ["StopAfterNSteps(300)"]
    assert re.fullmatch(r"Time spent: .*learning \d+%.*", shown.splitlines()[-1])
    for agent in ("best", "final"):
        again = json.loads(cli("eval", out, "--agent", agent, "--json"))
        assert again.items() <= summary[agent].items()


@pytest.mark.usefixtures("no_curves")
class TestSmallRuns:
    def test_the_kept_agent_is_the_best_not_the_last(self, cli):
        cli("run", f"{OWN}:forgets", "--out", "a")
        summary = read("a/summary.json")
        assert (summary["best"]["score"], summary["best"]["step"]) == (6, 10)
        assert summary["final"]["score"] == 0
        assert "return 6 ± 0 over 20" in cli("eval", "a")
        assert "return 0 ± 0 over 3" in cli("eval", "a", "--agent", "final", "--episodes", 3)
        cli("eval", "a", "--video", "a.gif")
        assert Image.open("a.gif").n_frames == 4

    def test_an_early_stop_is_named_also_when_the_run_is_shown_again(self, cli):
        line = ["run", *TABULAR, "--stop-at", -1e9, "--out", "a"]
        for shown in cli(*line), cli(*line):
            assert re.search(r"Stopped by: +Evaluate\(.*\).reaches\(-1e\+09\)\n", shown)

    def test_without_evaluate_the_final_agent_is_the_best(self, cli):
        cli("run", f"{OWN}:unjudged", "--out", "a")
        assert Path("a/best.safetensors").read_text() == "30"
        assert read("a/summary.json")["best"]["step"] is None

    def test_a_seed_fixes_the_global_generators_and_an_agent_needs_no_save(self, cli):
        for out, seed in ("a", 1), ("b", 1), ("c", 2):
            shown = cli("run", f"{OWN}:draws", "--out", out, "--seed", seed)
        a, b, c = ([value for _, name, value in rows(out) if name == "drawn"] for out in "abc")
        assert a == b and not set(a[:3]) & set(c[:3]) and a[3] == "1.0"
        assert "nothing" in shown and read("a/summary.json")["final"]["score"] == 3
        assert "has no save" in cli.refusal("eval", "a")

    def test_a_game_with_no_player_is_scored_by_player(self, cli):
        cli("run", f"{OWN}:game", "--out", "a")
        final = read("a/summary.json")["final"]
        assert final["score"] is None and len(final["mean"]) == 2
        assert sum(final["mean"].values()) == 0

    def test_an_installed_suite_is_found_by_its_id(self, cli):
        flags = "--steps 8 --n-steps 8 --n-epochs 1 --test-episodes 1 --eval-max-steps 3 --out a"
        flags += " --env-kwargs max_num_frames_per_episode=40 obs_type=ram"
        cli("run", "ppo", "--env", "ALE/Pong-v5", *flags.split(), "--checkpoint-every", 0)
        assert rlcore.load("a/final.safetensors").policy.learner.updates == 1

    def test_self_play_is_saved_and_played_again(self, cli):
        flags = "--steps 200 --learning-starts 100 --eval-every 100 --eval-episodes 5 --out a"
        cli("run", "selfplay-tictactoe", *flags.split())
        again = json.loads(cli("eval", "a", "--json"))
        assert again.items() <= read("a/summary.json")["best"].items()

    def test_no_run_is_overwritten(self, cli):
        cli("run", LEARN)
        before = contents("runs/own_recipes-learn-seed0")
        assert "runs/own_recipes-learn-seed0-2" in cli("run", LEARN, "--rate", 0.1)
        cli.refusal("run", LEARN, "--rate", 0.1, "--out", "runs/own_recipes-learn-seed0")
        assert contents("runs/own_recipes-learn-seed0") == before

    def test_other_files_are_neither_in_the_way_nor_overwritten(self, cli):
        for folder, name in ("a", "job.log"), ("b", "config.json"):
            Path(folder).mkdir()
            Path(folder, name).write_text("{}")
        cli("run", LEARN, "--out", "a")
        cli.refusal("run", LEARN, "--out", "b")
        cli.refusal("run", LEARN, "--out", "a/job.log")
        assert Path("a/job.log").read_text() == Path("b/config.json").read_text() == "{}"

    def test_a_failure_is_recorded_with_its_place(self, cli):
        error = cli.refusal("run", LEARN, "--fail-at", 40, "--out", "a")
        summary = read("a/summary.json")
        assert (summary["status"], summary["steps"]) == ("failed", 40)
        assert "own_recipes.py, line" in summary["error"] and summary["error"] in error
        assert ("39", "episode/length", "3.0") in rows("a")

    def test_eval_finds_a_recipe_that_has_moved(self, cli):
        shutil.copy(OWN, "moving.py")
        cli("run", "moving.py:forgets", "--out", "a")
        Path("moving.py").rename("moved.py")
        assert "--recipe" in cli.refusal("eval", "a")
        assert "return 6" in cli("eval", "a", "--recipe", "moved.py:forgets")

    def test_a_damaged_agent_is_named(self, cli):
        cli("run", LEARN, "--out", "a")
        Path("a/best.safetensors").write_bytes(Path("a/best.safetensors").read_bytes()[:-9])
        assert "best.safetensors is damaged" in cli.refusal("eval", "a")
