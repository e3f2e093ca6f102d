"""A user's code inside a package opens by its path, and in the current folder by its name."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from rlcore._base import sources
from rlcore.experiments.runs.config import RunConfig
from rlcore.experiments.runs.recipe import Recipe
from rlcore.experiments.sweeps.on_ray import files_for
from rlcore.experiments.sweeps.trial import Trial
from tests.experiments.helpers import ENVS, TABULAR, read

pytestmark = pytest.mark.usefixtures("no_curves")
WORLD = """
import rlcore.algorithms
from plant.envs import Corridor, Doubled

def build():
    return Corridor(N)

def recipe():
    agent = rlcore.algorithms.QLearning(env := build())
    return rlcore.Experiment(agent, env, rlcore.StopAfterNSteps(9))
"""


def write(files):
    for name, text in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)


def forget():
    """Leave this process as a new one would be."""
    for name in [name for name in sys.modules if name.split(".")[0] in ("plant", "world", "sizes")]:
        del sys.modules[name]
    sys.path[:] = [entry for entry in sys.path if "project" not in Path(entry).parts]


@pytest.fixture(autouse=True)
def project(cli, monkeypatch):
    Path("project").mkdir()
    monkeypatch.chdir("project")
    monkeypatch.setattr(sys, "path", [entry for entry in sys.path if entry not in ("", ".")])
    write({"plant/__init__.py": "", "plant/sizes.py": "N = 4", "plant/envs.py": ENVS.read_text()})
    write({"plant/world.py": f"from .sizes import N{WORLD}"})
    yield
    forget()


@pytest.mark.parametrize(
    "files",
    [
        {},
        {"plant/world.py": f"from plant.sizes import N{WORLD}"},
        {"plant/world.py": f"from sizes import N{WORLD}"},
        {"plant/world.py": f"from shared import N{WORLD}", "shared.py": "N = 4"},
        {"plant/__init__.py": "from .world import build"},
    ],
)
def test_a_file_in_a_package_opens_by_its_path_from_any_folder(cli, files, monkeypatch):
    write(files)
    monkeypatch.chdir("..")
    assert "passed" in cli("check", "project/plant/world.py:build", "--steps", 9)
    assert sources.find("project/plant/world.py:build", again=False).__module__ == "plant.world"


def test_a_deep_file_a_packages_own_file_and_a_module_share_their_classes():
    write({"plant/deep/__init__.py": "from ..envs import *", "plant/deep/a.py": "from . import *"})
    names = "plant/deep/a.py", "plant/deep/__init__.py", "plant/envs.py", "plant.envs"
    assert len({sources.find(f"{name}:Corridor", again=False) for name in names}) == 1


@pytest.mark.parametrize(
    ("world", "has_init"), [("plant/world.py", True), ("plant.world", True), ("plant.world", False)]
)
def test_the_env_is_found_again_from_another_folder(cli, world, has_init, monkeypatch):
    if not has_init:
        Path("plant/__init__.py").unlink()
    cli(
        "run", *TABULAR, "--env", f"{world}:build", "--wrapper", f"{world}:Doubled", "--out", "../a"
    )
    monkeypatch.chdir("..")
    for command in ("resume a --steps 300", "export a", "eval a --agent final --json"):
        forget()
        shown = cli(*command.split())
    assert json.loads(shown)["score"] == 8


def test_the_installed_command_sweeps_a_module_of_the_current_folder(cli, monkeypatch):
    # -P keeps the current folder off sys.path, as it is for the installed `rlcore` command.
    line = "-P -m rlcore.experiments sweep plant.world:recipe --seeds 0 --out ../s"
    path = {"PYTHONPATH": os.pathsep.join(sys.path)}
    subprocess.run([sys.executable, *line.split()], check=True, env=os.environ | path)
    monkeypatch.chdir("..")
    assert "return" in cli("eval", "s/default/seed-0")


def test_a_module_of_the_current_folder_may_register_an_id(cli, monkeypatch):
    monkeypatch.setattr("gymnasium.envs.registration.registry", registry := {})
    monkeypatch.setattr("gymnasium.registry", registry)
    register = "gymnasium.register('Endless-v0', 'plant.envs:Plain', max_episode_steps=5)"
    write({"plant/__init__.py": f"import gymnasium\n{register}"})
    assert "passed" in cli("check", "plant:Endless-v0", "--steps", 9)


def test_a_relative_import_outside_a_package_names_the_fix(cli):
    Path("plant/__init__.py").unlink()
    assert "plant.world:NAME" in cli.refusal("check", "plant/world.py:build")


def test_the_folder_of_a_runs_modules_is_covered_by_its_signature(cli):
    cli("run", "plant.world:recipe", "--test-episodes", 1, "--out", "a")
    cli("run", *TABULAR, "--out", "b")
    for name in ("a/config.json", "b/config.json"):
        Path(name).write_text(json.dumps(read(name) | {"modules_in": str(Path("a").absolute())}))
    assert "--trust" in cli.refusal("eval", "a")
    cli("eval", "b")
    assert str(Path("a").absolute()) not in sys.path


@pytest.mark.parametrize("reference", ["plant/world.py:recipe", "plant.world:recipe"])
def test_ray_is_sent_only_the_files_that_the_recipe_imports(reference):
    lazy = """
def later():
    import tools.scale
    from . import parts
    importlib.import_module("named")
    gymnasium.register("Maze-v0", entry_point="mazes:Maze")
    return "passwords"
"""
    used = [
        "tools/scale.py",
        "plant/parts/__init__.py",
        "plant/parts/bolt.py",
        "named.py",
        "mazes.py",
    ]
    unused = ["passwords.py", "plant/notes.py", "tools/other.py", "other/__init__.py"]
    write(dict.fromkeys(used + unused, ""))
    write({"plant/sizes.py": f"N = 4\n{lazy}", "plant/parts/__init__.py": "from .bolt import *"})
    recipe = Recipe(reference)
    trial = Trial(recipe.configure({}, RunConfig(recipe.reference, {})), Path("s/default/seed-0"))
    sent = {file.relative_to(Path.cwd()).as_posix() for file in files_for(recipe, trial).values()}
    assert sent == {*used, *(f"plant/{n}.py" for n in ("__init__", "world", "sizes", "envs"))}
