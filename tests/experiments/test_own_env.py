"""`--env`, `--env-kwargs` and `--wrapper`."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from rlcore._base.checks import UsageError
from rlcore.experiments import load_runs, sweep
from rlcore.experiments.recipes import keywords
from rlcore.experiments.recipes.envs import EnvMaker
from rlcore.experiments.reports.comparison import Comparison
from tests.experiments.helpers import ENVS, LEARN, TABULAR, outcome, read, rows

pytestmark = pytest.mark.usefixtures("no_curves")
OWN_ENV = "--env code/mine.py:Corridor --env-kwargs length=4 pay=0.5 --wrapper code/mine.py:Doubled"


@pytest.fixture(autouse=True)
def mine(cli):
    Path("code").mkdir()
    shutil.copy(ENVS, "code/mine.py")


@pytest.mark.parametrize(
    ("flags", "score"),
    [
        ("Corridor", 3),
        ("made", 2),
        ("made --lanes 2", 2),
        ("corridor --env-kwargs length=5", 5),
        ("Forwards --env-kwargs length=2 --env_kwargs pay=1 colour=blue --lanes 3", 4),
        ("Corridor --wrapper code/mine.py:Doubled code/mine.py:plus_one", 9),
        ("Corridor --wrapper code/mine.py:plus_one --wrapper code/mine.py:Doubled --lanes 2", 12),
        ("Corridor --wrapper code/mine.py:Tripled code/mine.py:two_steps", 6),
        ("Plain --eval-max-steps 7", 7),
        ("Plain --wrapper code/mine.py:two_steps code/mine.py:Doubled", 4),
    ],
)
def test_the_env_is_trained_and_scored_as_named(cli, flags, score):
    cli("run", *TABULAR, "--env", *f"code/mine.py:{flags}".split(), "--out", "a")
    assert read("a/summary.json")["final"]["score"] == score


REMEMBERING = """
from rlcore import Experiment, StopAfterNSteps
from rlcore.algorithms import QLearning
from rlcore.hooks import Evaluate
from rlcore.wrappers import AbstractEnvWrapper
from mine import Corridor

class Counts(AbstractEnvWrapper):
    def __init__(self, env, count=None):
        super().__init__(env)
        self.count = count or [0]

    def act(self, action):
        self.env.act(action)
        self.count[0] += 1

    def reward(self):
        return self.count[0]

def sharing():
    env = Counts(Corridor())
    hook = Evaluate(Counts(Corridor(), env.count), every=30, episodes=1)
    return Experiment(QLearning(env), env, StopAfterNSteps(30), hook)
"""


def test_each_test_starts_from_the_env_as_it_was_built(cli):
    Path("code/counts.py").write_text(REMEMBERING)
    flags = "--env code/mine.py:Corridor --wrapper code/counts.py:Counts --out a"
    cli("run", *TABULAR, *flags.split())
    summary, again = read("a/summary.json"), json.loads(cli("eval", "a", "--json"))
    assert summary["final"]["score"] == summary["best"]["score"] == again["score"] == 1 + 2 + 3


def test_what_the_tests_env_shares_with_the_runs_follows_the_training(cli):
    Path("code/counts.py").write_text(REMEMBERING)
    cli("run", "code/counts.py:sharing", "--test-episodes", 1, "--out", "a")
    summary = read("a/summary.json")
    assert summary["final"]["score"] == summary["best"]["score"] > 3 * 30


def test_an_id_takes_keywords_and_a_librarys_wrapper(cli):
    flags = "--env FrozenLake-v1 --env-kwargs map_name=8x8 is_slippery=false max_episode_steps=3"
    cli(
        "run",
        *TABULAR,
        *flags.split(),
        "--wrapper",
        "gymnasium.wrappers:OrderEnforcing",
        "--out",
        "a",
    )
    logs = load_runs("a", metrics=True)
    assert {v for n, v in zip(logs["name"], logs["value"], strict=True) if "length" in n} == {3}
    assert (logs["env_kwargs.map_name"][0], logs["env_kwargs.is_slippery"][0]) == ("8x8", False)


def test_a_suites_text_is_left_out_with_a_word(cli):
    flags = "--env MiniGrid-Empty-5x5-v0 --env-kwargs max_steps=5 --steps 8 --n-steps 4 --lanes 2"
    status, _, errors = cli.call("run", "ppo", *flags.split(), "--test-episodes", 1, "--out", "a")
    assert status == 0 and errors.count("not shown 'mission'") == 1
    cli("resume", "a", "--steps", 16)


WITH_SETS = """
import gymnasium
from gymnasium.spaces import Dict, Discrete, Graph, Sequence, Text

class Sets(gymnasium.Env):
    action_space = Discrete(2)
    observation_space = Dict(a=Sequence(action_space), b=Graph(action_space, None), c=Text(2))
"""


def test_sets_and_graphs_of_numbers_are_not_left_out(tmp_path):
    (tmp_path / "with_sets.py").write_text(WITH_SETS)
    assert list(EnvMaker(f"{tmp_path}/with_sets.py:Sets")().state_space()) == ["a", "b"]


def test_every_command_keeps_them_from_another_folder(cli, monkeypatch):
    cli("run", *TABULAR, *OWN_ENV.split(), "--steps", 400, "--out", "whole")
    cli("run", *TABULAR, *OWN_ENV.split(), "--out", "a")
    assert read("a/config.json")["version"] == 3
    assert "already finished" in cli("run", *TABULAR, *OWN_ENV.split(), "--out", "a")
    other = OWN_ENV.replace("length=4", "length=5").split()
    assert "env_kwargs.length 4, not 5" in cli.refusal("run", *TABULAR, *other, "--out", "a")
    assert "not unset" in cli.refusal("run", *TABULAR, *OWN_ENV.split()[:-2], "--out", "a")
    monkeypatch.chdir("whole")
    cli("resume", "../a", "--steps", 400)
    assert outcome("../a") == outcome(".")
    assert json.loads(cli("eval", "../a", "--agent", "final", "--json"))["score"] == 12
    assert "best.onnx" in cli("export", "../a")


def test_files_that_have_moved_are_asked_for(cli):
    cli("run", *TABULAR, *OWN_ENV.split(), "--out", "a")
    Path("code").rename("new")
    assert "as in --env mine.py:Corridor" in cli.refusal("eval", "a")
    moved = ["--env", "new/mine.py:Corridor"]
    assert "as in --wrapper mine.py:Doubled" in cli.refusal("resume", "a", *moved)
    cli("resume", "a", *moved, "--wrapper", "new/mine.py:Doubled", "--steps", 300)
    assert "return 12" in cli("eval", "a", "--agent", "final")


def test_a_sweep_varies_them_and_its_report_keeps_them_apart(cli):
    grid = "--grid", "wrapper=[],code/mine.py:Doubled", "env_kwargs.length=2"
    cli("sweep", *TABULAR, "--env", "code/mine.py:Corridor", *grid, "--seeds", 0, "--out", "s")
    scores = Comparison([Path("s")]).results[0]
    assert scores.title == "Scores on mine.py:Corridor"
    assert [row[:3] for row in scores.rows] == [
        ["wrapper=mine.py:Doubled", "1", "4"],
        ["qlearning-cliffwalking", "1", "2"],
    ]
    settings = {"env": "code/mine.py:Corridor", "env_kwargs": {"lenght": 2}}
    with pytest.raises(UsageError, match="Did you mean 'length'"):
        sweep(TABULAR[0], "t", settings=settings)


def test_check_takes_them(cli):
    flags = "--env-kwargs", "length=2", "--wrapper", "code/mine.py:plus_one", "--steps", 20
    assert "passed" in cli("check", "code/mine.py:corridor", *flags)
    assert "Did you mean 'length'" in cli.refusal(
        "check", "code/mine.py:Corridor", "--env-kwargs", "len=2"
    )


@pytest.mark.parametrize("command", ["run", "sweep"])
@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--env code/mien.py:Corridor", "Did you mean 'mine.py'"),
        ("--env cod/mine.py:Corridor", "Did you mean 'code'"),
        ("--env code/mine.py:Coridor", "Did you mean 'Corridor'"),
        ("--env code/mine.py", "code/mine.py:NAME"),
        ("--env code/mine.py:number", "Name an env"),
        ("--env code/mine.py:corridor", "--env-kwargs KEY=VALUE"),
        ("--env code/mine.py:corridor --env-kwargs lenght=2", "Did you mean 'length'"),
        ("--env code/mine.py:Forwards --env-kwargs lenght=2", "Did you mean 'length'"),
        ("--env code/mine.py:made --env-kwargs length=2", "already made"),
        ("--env FrozenLake-v1 --env-kwargs slippery=true", "Did you mean 'is_slippery'"),
        ("--env-kwargs length", "KEY=VALUE"),
        ("--env-kwargs names=[a,b]", "quotes"),
        ("--wrapper code/mine.py:Dubled", "Did you mean 'Doubled'"),
        ("--wrapper code/mien.py:Doubled", "Did you mean 'mine.py'"),
        ("--wrapper code/mine.py:forgetful", "returned None"),
        ("--wrapper rlcore.wrappers:MaxTimeoutEnv", "with an env alone"),
        ("--wrapper code/mine.py:unannotated", "env: gymnasium.Env"),
        ("--wrapper Doubled", "my_file.py:name"),
        ("--init-from cdoe", "Did you mean 'code'"),
        ("--init-from code", "not a run folder"),
        ("--track wanbd", "wandb"),
        ("--config absent.toml", "There is no file absent.toml"),
    ],
)
def test_a_mistake_is_named_before_anything_is_written(cli, command, flags, message):
    assert message in cli.refusal(command, *TABULAR, *flags.split(), "--out", "a")
    assert [path.name for path in Path().iterdir()] == ["code"]


OWN_SETTINGS = """
from dataclasses import dataclass
from rlcore.algorithms import QLearning, TabularSettings
from rlcore.experiments.recipes.any_env import AnyEnv

@dataclass(frozen=True, kw_only=True)
class Config(TabularSettings, AnyEnv):
    env: str = "FrozenLake-v1"
    wrapper: str = "x"
    env_kwargs: str = "x"
    config: str = "x"
    init_from: str = "x"
    track: bool = False

def recipe(config: Config):
    print(config.wrapper, config.env_kwargs, config.config, config.init_from, config.track)
    return config.train(QLearning)
"""


def test_a_recipes_own_setting_wins_and_a_flag_with_no_effect_is_refused(cli):
    Path("own.py").write_text(OWN_SETTINGS)
    flags = "--wrapper a.py:b --env-kwargs c --config d --init-from e --track --steps 5 --out a"
    assert "a.py:b c d e True" in cli("run", "own.py:recipe", *flags.split(), "--test-episodes", 0)
    assert "a.py:b c d e True" in cli("resume", "a", "--steps", 9)
    for recipe in (LEARN, "selfplay-tictactoe"):
        assert "makes its own env" in cli.refusal(
            "run", recipe, "--wrapper", "code/mine.py:Doubled"
        )


@pytest.mark.parametrize(
    ("written", "value"),
    [
        *[("5", 5), ("5.0", 5.0), ("1e-3", 0.001), ("-inf", -np.inf), ("False", False)],
        *[("true", True), ("none", None), ("8x8", "8x8"), ("007", "007"), ("'5'", "5")],
        *[("2,3", (2, 3)), ("[(1, 2)]", [(1, 2)]), ('{"a": [true]}', {"a": [True]}), ("", "")],
        *[("a=b", "a=b"), ("'none'", "none"), ("'[a'", "[a"), ("maps/a.txt", "maps/a.txt")],
    ],
)
def test_a_keyword_keeps_its_type_through_the_config(written, value):
    assert repr(keywords.read(written)) == repr(value)
    stored = json.loads(json.dumps(keywords.plain(value), allow_nan=False))
    assert repr(keywords.read(stored)) == repr(value)


def test_arrays_take_the_envs_keywords(cli):
    flags = "--arrays --lanes 4 --env-kwargs max_episode_steps=3 --steps 48 --eval-every 24"
    cli("run", "ppo", *flags.split(), "--n-steps", 6, "--test-episodes", 1, "--out", "a")
    assert {value for _, name, value in rows("a") if name == "episode/length"} <= {"3", "3.0"}
    assert read("a/summary.json")["final"]["score"] == 3


def test_an_array_env_gets_the_number_of_lanes(cli):
    flags = "--env tests.envs.arrays:Corridors --lanes 4 --steps 30 --test-episodes 1"
    cli("run", "ppo", *flags.split(), "--n-steps", 4, "--out", "a")
    assert read("a/summary.json")["steps"] == 32


@pytest.mark.parametrize("home", ["project", "venv/site-packages"])
def test_an_error_in_a_named_package_has_its_line_wherever_that_is_installed(
    cli, monkeypatch, home
):
    name = f"mazes_in_{Path(home).parts[0]}"
    Path(home, name).mkdir(parents=True)
    Path(home, name, "__init__.py").write_text("from .parts import make\n")
    Path(home, name, "parts.py").write_text("def make():\n    return 1 / 0\n")
    monkeypatch.syspath_prepend(home)
    assert "parts.py, line 2: ZeroDivisionError" in cli.refusal("check", f"{name}:make")


def test_a_run_goes_on_with_a_copy_of_its_env_file_only_if_that_is_unchanged(cli):
    cli("run", *TABULAR, "--env", "code/mine.py:Corridor", "--out", "a")
    for name, edit in ("same", ""), ("other", "\nEDITED = True\n"):
        Path(name).mkdir()
        Path(name, "mine.py").write_text(Path("code/mine.py").read_text() + edit)
    assert "holds another run" in cli.refusal("resume", "a", "--env", "other/mine.py:Corridor")
    cli("resume", "a", "--env", "same/mine.py:Corridor", "--steps", 300)
    assert Path(read("a/config.json")["settings"]["env"]).parent.name == "same"
