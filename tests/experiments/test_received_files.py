"""Run folders, model folders and datasets from other people run no code until they are trusted."""

import contextlib
import json
import pickle
import shutil
import subprocess
import sys
from pathlib import Path

import gymnasium
import numpy as np
import pytest

from rlcore import RandomPolicy, StopAfterNSteps, load, run
from rlcore._base.checks import UsageError
from rlcore._persist.trust import UntrustedError
from rlcore.experiments import load_runs
from rlcore.experiments.sweeps import offline, on_ray
from rlcore.experiments.sweeps.trial import Running
from rlcore.hooks import RecordDataset
from rlcore.offline import AppDataLoader, D4rlDataLoader, MinariDataLoader, write_sample_log
from tests.experiments.helpers import OWN, TABULAR, contents, read

pytestmark = pytest.mark.usefixtures("no_curves")
# Whatever imports this leaves a file named "called".
THEIRS = """
import pathlib
import gymnasium
from rlcore.experiments.recipes.any_env import q_learning as recipe

pathlib.Path("called").touch()

def env(**keywords):
    return gymnasium.make("CliffWalking-v1").unwrapped

def wrap(env):
    return env

def reward(past_a, s, a, next_s):
    return -s[:, 0]
"""
LAKE = [*TABULAR[1:], "--env", "FrozenLake-v1"]


@pytest.fixture(autouse=True)
def theirs(cli):
    Path("theirs.py").write_text(THEIRS)
    sys.path.insert(0, str(Path.cwd()))
    yield
    was_called()


def was_called():
    """Whether `theirs` has been imported since this was last asked."""
    called = Path("called").exists()
    Path("called").unlink(missing_ok=True)
    for name in ("theirs", "_rlcore_theirs"):
        sys.modules.pop(name, None)
    return called


@contextlib.contextmanager
def as_someone_else():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("RLCORE_KEY_FILE", str(Path("other.key").absolute()))
        yield
    was_called()


def change(file, **keys):
    Path(file).write_text(json.dumps(read(file) | keys))


class TestRunFolders:
    @pytest.mark.parametrize("command", ["eval", "play", "export", "resume"])
    def test_a_command_that_builds_the_run_refuses_it(self, cli, command):
        with as_someone_else():
            cli("run", "theirs.py:recipe", *LAKE, "--out", "got")
        before = contents("got")
        message = cli.refusal(command, "got")
        assert "theirs.py:recipe" in message and "--trust" in message
        assert not was_called() and contents("got") == before

    @pytest.mark.parametrize(
        "settings",
        [
            {"env": "theirs.py:env"},
            {"env": "theirs.py"},
            {"env": "theirs:env"},
            {"env": "theirs:CliffWalking-v1"},
            {"env": "rlcore.envs:make", "env_kwargs.id": "CliffWalking-v1"},
            {"wrapper": ["gymnasium.wrappers:OrderEnforcing", "theirs:wrap"]},
            {"wrapper": "theirs.py:wrap"},
            {"env-kwargs.env_id": "'theirs\\x3aCliffWalking-v1'"},
            {"game": "theirs:Pong-v5"},
        ],
    )
    def test_our_own_recipe_is_refused_if_a_setting_names_code(self, cli, settings):
        cli("run", *TABULAR, "--out", "got")
        change("got/config.json", settings=read("got/config.json")["settings"] | settings)
        assert "--trust" in cli.refusal("eval", "got")
        assert not was_called()

    def test_what_only_reads_it_needs_no_trust(self, cli):
        with as_someone_else():
            cli("run", "theirs.py:recipe", *LAKE, "--out", "got")
        cli("plot", "got")
        cli("report", "got")
        assert load_runs("got")["status"] == ["finished"]
        assert load("got/best.safetensors").predict(3) in range(4)
        assert not was_called()

    def test_our_own_envs_and_wrappers_need_no_trust(self, cli):
        with as_someone_else():
            wrapper = "gymnasium.wrappers:OrderEnforcing"
            cli("run", *TABULAR, "--wrapper", wrapper, "--out", "got")
            quick = "--steps", 1, "--test-episodes", 0, "--eval-episodes", 1
            cli("run", "ppo-league", *quick, "--out", "league")
        assert read("league/config.json")["settings"]["env"] == "rlcore.envs:TicTacToeEnv"
        for folder in ("got", "league"):
            cli("eval", folder, "--episodes", 1)

    def test_trust_signs_it_and_the_variable_does_not(self, cli, monkeypatch):
        with as_someone_else():
            cli("run", "theirs.py:recipe", *LAKE, "--out", "got")
        with monkeypatch.context() as patch:
            patch.setenv("RLCORE_TRUST", "1")
            cli("eval", "got")
        cli.refusal("eval", "got")
        assert cli("eval", "got", "--trust") == cli("eval", "got")
        cli("resume", "got", "--steps", 210)
        cli("eval", shutil.move("got", "moved"))

    @pytest.mark.parametrize("key", ["recipe", "settings"])
    def test_an_edit_breaks_the_signature(self, cli, key):
        cli("run", "theirs.py:recipe", *LAKE, "--out", "mine")
        settings = read("mine/config.json")["settings"] | {"gamma": 0.5}
        edits = {"recipe": "theirs:recipe", "settings": settings}
        change("mine/config.json", **{key: edits[key]})
        assert "--trust" in cli.refusal("eval", "mine")

    def test_a_signed_relative_name_does_not_find_another_file(self, cli, monkeypatch):
        cli("run", *TABULAR, "--out", "mine")
        change("mine/config.json", recipe="theirs.py:recipe")
        cli("eval", "mine", "--trust")
        Path("elsewhere").mkdir()
        shutil.copy("theirs.py", "elsewhere")
        monkeypatch.chdir("elsewhere")
        assert "--trust" in cli.refusal("eval", "../mine")
        assert not was_called()

    def test_its_stored_defaults_can_not_name_code(self, cli):
        cli("run", *TABULAR, "--out", "got")
        change("got/config.json", defaults={"env": "theirs.py:env"})
        assert "defaults.env" in cli.refusal("run", *TABULAR, "--out", "got")
        assert not was_called()

    def test_its_checkpoints_need_trust_even_if_the_recipe_is_the_users_own(self, cli):
        line = ["run", f"{OWN}:with_a_pickle", "--test-episodes", 1, "--out"]
        with as_someone_else():
            cli(*line, "got", "--steps", 9)
        shutil.copytree("got", "copy")
        assert "pickled values" in cli.refusal(*line, "got", "--steps", 12)
        cli(*line, "got", "--steps", 12, "--trust")
        cli("eval", "copy", "--trust")
        for folder in ("got", "copy"):
            assert "Resuming" in cli("resume", folder, "--steps", 15)

    def test_a_resume_writes_to_no_file_that_a_log_links_to(self, cli):
        cli("run", *TABULAR, "--out", "got")
        (events,) = Path("got").glob("events.*")
        Path("notes").write_text("mine")
        events.unlink()
        events.symlink_to(Path("notes").absolute())
        assert "is a link" in cli.refusal("resume", "got", "--steps", 210)
        assert Path("notes").read_text() == "mine"

    def test_a_recipes_own_setting_named_trust_trusts_nothing(self, cli):
        Path("region.py").write_text(
            "import dataclasses, rlcore\n"
            "@dataclasses.dataclass\n"
            "class Config:\n    trust: float = 0.1\n"
            "def recipe(config: Config):\n"
            "    env, stop = rlcore.envs.make('CartPole-v1'), rlcore.StopAfterNSteps(1)\n"
            "    return rlcore.Experiment(rlcore.RandomPolicy(), env, stop)\n"
        )
        cli("run", "region.py:recipe", "--trust", 0.5, "--test-episodes", 0, "--out", "a")
        assert read("a/config.json")["settings"] == {"trust": 0.5}


def test_load_imports_the_module_of_an_agents_class_only_with_trust():
    source = "from rlcore.algorithms import QLearning\nclass Received(QLearning): ...\n"
    Path("theirs.py").write_text(THEIRS + source)
    # In a process of its own, so that this one has never seen the class.
    script = "import theirs, rlcore.envs as e; theirs.Received(e.make('Taxi-v4')).save('agent')"
    subprocess.run([sys.executable, "-c", script], check=True)
    was_called()
    with pytest.raises(UsageError, match="import its module first"):
        load("agent")
    assert not was_called()
    assert type(load("agent", trust=True)).__name__ == "Received"


class TestDatasets:
    @pytest.fixture(autouse=True)
    def dataset(self, theirs):
        env = gymnasium.wrappers.ClipReward(gymnasium.make("CliffWalking-v1"), -2, 0)
        run(RandomPolicy(), env, StopAfterNSteps(30), RecordDataset("set-v0"), seed=0)

    def change_spec(self, without=(), **keys):
        metadata = read(file := Path("set-v0/data/metadata.json"))
        metadata["env_spec"] = json.dumps(json.loads(metadata["env_spec"]) | keys)
        file.write_text(json.dumps({k: v for k, v in metadata.items() if k not in without}))

    def test_a_registered_env_in_gymnasiums_wrappers_needs_no_trust(self):
        env = MinariDataLoader("set-v0").make_env()
        env.reset()
        env.act(1)  # Off the cliff, which costs 100.
        assert env.reward() == -2

    @pytest.mark.parametrize(
        "keys",
        [
            {"entry_point": "theirs:env"},
            {"id": "Theirs-v0", "entry_point": "theirs:env"},
            {"additional_wrappers": [{"name": "w", "entry_point": "theirs:wrap", "kwargs": {}}]},
        ],
    )
    def test_any_other_env_is_made_only_with_trust(self, keys):
        self.change_spec(**keys)
        assert len(MinariDataLoader("set-v0").load()) == 30
        with pytest.raises(UntrustedError, match="theirs:.*trust=True"):
            MinariDataLoader("set-v0").make_env()
        assert not was_called()
        assert MinariDataLoader("set-v0", trust=True).make_env().action_space().n == 4
        assert was_called()

    @pytest.mark.parametrize(
        "keys",
        [
            {"kwargs": {"inner": ["theirs:CliffWalking-v1"]}},
            {
                "additional_wrappers": [
                    {
                        "name": "RecordVideo",
                        "entry_point": "gymnasium.wrappers.rendering:RecordVideo",
                        "kwargs": {"video_folder": "called"},
                    }
                ]
            },
        ],
    )
    def test_so_are_arguments_that_may_import_or_write(self, keys):
        self.change_spec(**keys)
        with pytest.raises(UntrustedError):
            MinariDataLoader("set-v0").make_env()

    def test_without_its_spaces_it_needs_its_env_to_be_read(self, cli):
        self.change_spec(without=["action_space"])
        assert MinariDataLoader("set-v0").load().action_space().n == 4
        self.change_spec(entry_point="theirs:env")
        assert "--trust" in cli.refusal("data", "set-v0")
        assert not was_called()
        assert "Discrete(4)" in cli("data", "set-v0", "--trust")

    def test_fit_goes_on_without_its_env_unless_it_is_trusted(self, cli):
        self.change_spec(entry_point="theirs:env", max_episode_steps=5)
        write_job({"env": {"external": {"data_file_path": "set-v0"}}})
        assert "without a simulator" in (out := cli("fit", "job.json5")) and "--trust" in out
        assert not was_called()
        assert "Simulator: return" in cli("fit", "job.json5", "--trust")
        with pytest.raises(UntrustedError):  # The trust has ended with the command.
            MinariDataLoader("set-v0").make_env()


class Touches:
    def __reduce__(self):
        return Path.touch, (Path("called"),)


@pytest.mark.parametrize("name", ["log.npz", "log.npy", "log.pkl"])
def test_pickled_arrays_are_never_opened(cli, name):
    array = np.array([Touches()])
    np.savez("log.npz", observations=array)
    np.save("log.npy", array)
    Path("log.pkl").write_bytes(pickle.dumps(array))
    cli.refusal("data", name)
    for loader in AppDataLoader(name, "s", "a", "r", trust=True), D4rlDataLoader(name, trust=True):
        with pytest.raises(UsageError):
            loader.load()
    assert not was_called()


def write_job(more, file="job.json5"):
    quick = {"model.model_name": "bc", "train.total_train_steps": 2, "eval.ope": []}
    Path(file).write_text(json.dumps(quick | more))


class TestModelFolders:
    LOG = {
        "env.external.data_file_path": "log.csv",
        "data": {"state": ["Temperature"], "action": ["Heater"], "reward": "Reward"},
    }

    @pytest.fixture(autouse=True)
    def no_verdict(self, theirs, monkeypatch):
        """Judging takes seconds, and by then any code has run."""

        def refuse(*arguments):
            raise UsageError("It got as far as the verdict.")

        write_sample_log("log.csv", batches=2, rows=20)
        monkeypatch.setattr("rlcore.experiments.runs.offline_job.verdict_on", refuse)

    def is_assessed(self, cli, *arguments):
        message = cli.refusal("assess", *arguments)
        assert "as far as the verdict" in message or "--trust" in message
        return "as far as the verdict" in message

    @pytest.mark.parametrize(
        "code",
        [
            {"imports": ["theirs.py"]},
            {"data.reward": "theirs.py:reward"},
            {"eval": {"policies": {"own": "theirs.py:wrap"}}},
            {"env": {"external.data_loader": "theirs.py:env"}},
            {"env.external.env_name": "theirs:Pendulum-v1"},
        ],
    )
    @pytest.mark.parametrize("place", ["file", "overrides"])
    def test_code_that_its_job_names_is_refused(self, cli, code, place):
        write_job(self.LOG)
        with as_someone_else():
            cli("fit", "job.json5")
        assert self.is_assessed(cli, "models")
        if place == "file":
            write_job(self.LOG | code)
        else:
            job = read("models/bc.summary.json")["job"]
            change("models/bc.summary.json", job=job | {"overrides": code})
            assert not self.is_assessed(cli, "models", "--config", "job.json5")
        assert not self.is_assessed(cli, "models")
        assert not was_called()

    def test_a_trial_that_comes_back_from_another_machine_is_signed(self, cli, monkeypatch):
        @contextlib.contextmanager
        def on_another_machine(recipe, shared, trials, jobs, ray):
            (trial,) = trials
            with as_someone_else():
                offline.train(trial.config, scratch := Path("far/away/run").absolute())
            on_ray._store(trial, on_ray.pack(scratch), None)
            yield [Running(trial)]

        monkeypatch.setattr("rlcore.experiments.sweeps.run_trials", on_another_machine)
        write_job(self.LOG | {"imports": ["theirs.py"]})
        cli("sweep", "job.json5", "--seeds", 0, "--out", "s")
        assert self.is_assessed(cli, "s")

    def test_its_signature_holds_only_for_the_files_that_were_signed(self, cli):
        write_job(self.LOG | {"imports": ["theirs.py"]})
        cli("fit", "job.json5")
        assert self.is_assessed(cli, "models") and was_called()
        # The summary names its config by a relative path, which now finds other files.
        shutil.copytree("models", "returned/models")
        for name in ("job.json5", "log.csv", "theirs.py"):
            shutil.copy(name, "returned")
        assert not self.is_assessed(cli, "returned/models") and not was_called()
        assert self.is_assessed(cli, "returned/models", "--trust")
        assert self.is_assessed(cli, "returned/models")
