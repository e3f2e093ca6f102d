"""The package as users get it. Dependencies come from this environment, so no network is needed."""

import json
import os
import shutil
import subprocess
import sys
import sysconfig
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
FOLDERS = ("rlcore", "hooks", "wrappers", "experiments")
PIP = [sys.executable, "-m", "pip", "--disable-pip-version-check", "--quiet"]
OFFLINE = ["--no-deps", "--no-index", "--no-build-isolation"]
NO_TORCH = """
import sys, rlcore, rlcore.envs, rlcore.hooks, rlcore.wrappers
from rlcore import run, evaluate, Experiment, StopAfterNSteps, RandomPolicy
run(RandomPolicy(), rlcore.envs.make("CartPole-v1"), StopAfterNSteps(5))
assert "torch" not in sys.modules
print(rlcore.hooks.__file__)
"""


def call(*command, cwd, env=None):
    done = subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def call_installed(site, *arguments, cwd):
    # -S skips the .pth file through which an editable install would show the checkout.
    paths = [site, sysconfig.get_path("purelib"), sysconfig.get_path("platlib")]
    env = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, paths))}
    return call(sys.executable, "-S", *arguments, cwd=cwd, env=env)


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    call(*PIP, "wheel", *OFFLINE, "--wheel-dir", folder, ROOT, cwd=folder)
    return next(folder.glob("*.whl"))


def test_the_wheel_holds_every_module_under_one_name(wheel):
    with zipfile.ZipFile(wheel) as archive:
        names = {name for name in archive.namelist() if ".dist-info/" not in name}
    sources = {file.relative_to(ROOT) for name in FOLDERS for file in (ROOT / name).rglob("*.py")}
    wanted = {"rlcore/" + file.as_posix().removeprefix("rlcore/") for file in sources}
    assert wanted | {"rlcore/py.typed"} <= names
    assert {name.split("/")[0] for name in names} == {"rlcore"}


def test_a_recipe_runs_from_an_installed_wheel(wheel, tmp_path):
    site, home = tmp_path / "site", tmp_path / "home"
    call(*PIP, "install", *OFFLINE, "--target", site, wheel, cwd=tmp_path)
    # Users have their own modules of these names.
    (home / "experiments").mkdir(parents=True)
    (home / "hooks.py").write_text("raise ImportError('the wrong hooks')")
    assert call_installed(site, "-c", NO_TORCH, cwd=home).startswith(str(site))
    short = ["dqn-cartpole", "--steps", "1200", "--test-episodes", "2", "--out", "run"]
    call_installed(site, site / "bin" / "rlcore", "run", *short, cwd=home)
    assert json.loads((home / "run" / "summary.json").read_text())["status"] == "finished"
    assert (home / "run" / "best.safetensors").is_file()


def test_it_installs_from_a_git_url(tmp_path):
    repository, site = tmp_path / "repository", tmp_path / "site"
    for name in FOLDERS:
        shutil.copytree(ROOT / name, repository / name)
    for name in ("pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(ROOT / name, repository)
    env = {name: value for name, value in os.environ.items() if not name.startswith("GIT_")}
    env |= {"GIT_CONFIG_GLOBAL": os.devnull, "GIT_CONFIG_NOSYSTEM": "1"}
    git = ["git", "-c", "user.name=Test", "-c", "user.email=test@example.com"]
    for step in (["init"], ["add", "."], ["commit", "-m", "All"]):
        call(*git, *step, cwd=repository, env=env)
    url = f"git+{repository.as_uri()}"
    call(*PIP, "install", *OFFLINE, "--target", site, url, cwd=tmp_path, env=env)
    assert call_installed(site, "-c", NO_TORCH, cwd=tmp_path).startswith(str(site))
    assert "dqn-cartpole" in call_installed(site, "-m", "rlcore.experiments", "list", cwd=tmp_path)


def test_the_checkout_imports_without_torch():
    assert call_installed(ROOT, "-c", NO_TORCH, cwd=ROOT).startswith(str(ROOT / "hooks"))
