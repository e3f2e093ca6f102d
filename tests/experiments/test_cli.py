import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from rlcore.experiments.cli import COMMANDS, main
from rlcore.experiments.recipes import RECIPES
from tests.experiments.helpers import COMMAND, OWN

pytestmark = pytest.mark.usefixtures("no_curves")


def test_help_and_list_import_no_torch():
    program = (
        "import sys; from rlcore.experiments.cli import COMMANDS, main\n"
        "assert not main(['--help']) and not main(['list'])\n"
        "assert not any(main([name, '--help']) for name in COMMANDS)\n"
        "assert 'torch' not in sys.modules"
    )
    out = subprocess.check_output([sys.executable, "-c", program], text=True)
    assert all(name in out for name in [*RECIPES, *COMMANDS])


def test_the_list_groups_the_recipes(cli):
    groups = {block.split("\n")[0]: block.split() for block in cli("list").split("\n\n")}
    assert "dqn" in groups["For any env"] and "mappo-spread" in groups["Several players"]


@pytest.mark.parametrize("command", [*COMMANDS, "sweep job.json5"])
def test_every_argument_is_explained_in_sentences(cli, command, monkeypatch):
    monkeypatch.setenv("COLUMNS", "500")
    entries = re.findall(r"^  (\S.*(?:\n {3,}.*)?)", cli(*command.split(), "--help"), re.MULTILINE)
    assert entries and [entry for entry in entries if not re.search(r"  [A-Z].*\.$", entry)] == []


@pytest.mark.parametrize("name", RECIPES)
def test_every_setting_of_a_built_in_recipe_is_explained(cli, name):
    from rlcore.experiments.runs.recipe import Recipe

    recipe, shown = Recipe(name), cli("run", name, "--help")
    flags = [s for s in recipe.settings.values() if s.name != "demonstrations"]
    assert [s.name for s in flags if not s.help or s.flag not in shown] == []
    assert shown.count("--seed") == 1
    assert "--network" not in shown and "--demonstrations" not in shown


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("rnu", "Did you mean 'run'"),
        ("run", "Name the recipe first"),
        ("run dqn-cartpol", "Did you mean 'dqn-cartpole'"),
        ("run dqn --lerning-rate 1", "Did you mean '--learning-rate'"),
        ("run dqn --lr 1", "Use --learning-rate."),
        ("run ppo --total-timesteps 1", "Use --steps."),
        ("run ppo --num_envs=4", "Use --lanes."),
        ("sweep ppo --out s --env-id Taxi-v4", "Use --env."),
        ("sweep ppo --out s --grid lr=1,2", "Use learning_rate."),
        ("sweep ppo", "--out DIR"),
        ("run dqn --steps many", "--steps takes a whole number; got 'many'"),
        ("run dqn --steps 1.5", "--steps takes a whole number"),
        ("run dqn --steps 0", "at least 1"),
        ("run dqn --steps", "expected one argument"),
        ("run dqn --seed -1", "at least 0; got '-1'"),
        ("run dqn --gamma -1e3", "gamma must be between"),
        ("run dqn --learning-rate linear:1:0", "linear:1e-3:0:100000"),
        ("run dqn --activation gelu", "one of relu, tanh"),
        ("run dqn --env CartPol-v1", "Did you mean 'CartPole-v1'"),
        ("run dqn --env Pendulum-v1", "continuous"),
        ("run absent.py:recipe", "There is no file absent.py"),
        ("run absent:recipe", "write absent.py"),
        ("eval nowhere", "does not exist"),
        ("plot nowhere", "does not exist"),
        ("plot .", "There is no run in"),
        ("check CartPol-v1", "Did you mean 'CartPole-v1'"),
    ],
)
def test_a_mistake_gives_one_line_and_leaves_nothing(cli, arguments, message):
    error = cli.refusal(*arguments.split())
    assert message in error and error.count("\n") == 1
    assert list(Path().iterdir()) == []


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("x = 1\ndef recipe(:\n", "mine.py, line 2: SyntaxError"),
        ("import no_such_thing\n", "mine.py, line 1: ModuleNotFoundError"),
        ("def recipe():\n    return 1 / 0\n", "mine.py, line 2: ZeroDivisionError"),
        ("import rlcore\ndef recipe():\n    rlcore.StopAfterNSteps(0)\n", "mine.py, line 3: Stop"),
        ("def recipe():\n    pass\n", "returned None"),
        ("def recipe(config):\n    pass\n", "must take one dataclass"),
        ("def recipes():\n    pass\n", "Did you mean 'recipes'"),
        ("recipe = 3\n", "is not a function"),
        (
            "import dataclasses\n@dataclasses.dataclass\nclass C:\n    out: str = ''\n"
            "def recipe(config: C): ...",
            "Rename the setting",
        ),
        (
            "import dataclasses\n@dataclasses.dataclass\nclass C:\n    size: int\n"
            "def recipe(config: C): ...",
            "needs --size",
        ),
    ],
)
def test_a_mistake_in_a_recipe_file_is_placed(cli, source, message):
    Path("mine.py").write_text(source)
    assert message in cli.refusal("run", "mine.py:recipe")


def test_a_recipe_file_imports_its_neighbours_and_shadows_nothing(cli):
    Path("code").mkdir()
    Path("code/neighbour_of_json.py").write_text("def fail():\n    raise ValueError('here')\n")
    Path("code/json.py").write_text("from neighbour_of_json import fail\ndef recipe():\n    fail()")
    error = cli.refusal("run", "code/json.py:recipe")
    assert "neighbour_of_json.py, line 2: ValueError: here" in error
    assert hasattr(sys.modules["json"], "dumps")


def test_the_traceback_can_be_asked_for(cli, monkeypatch):
    monkeypatch.setenv("RLCORE_TRACEBACK", "1")
    with pytest.raises(KeyError, match="lost"):
        main(["run", f"{OWN}:learn", "--fail-at", "5"])


def test_a_fault_of_ours_keeps_its_traceback(cli, monkeypatch):
    monkeypatch.setattr("rlcore.experiments.cli.listing.RECIPES", None)
    with pytest.raises(TypeError):
        main(["list"])


def test_a_closed_pipe_is_no_error_message():
    reader, writer = os.pipe()
    os.close(reader)
    done = subprocess.run([*COMMAND, "list"], stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert (done.returncode, done.stderr) == (141, b"")


def test_check(cli):
    assert "passed" in cli("check", "CartPole-v1", "--steps", "20")
    assert "passed" in cli("check", f"{OWN}:Guess")
    assert "passed" in cli("check", "rlcore.envs:TicTacToeEnv", "--steps", "20")
    assert "state()" in cli.refusal("check", f"{OWN}:Escapes")
    assert "without arguments" in cli.refusal("check", f"{OWN}:learn")
    assert "Guess" in cli.refusal("check", OWN)
