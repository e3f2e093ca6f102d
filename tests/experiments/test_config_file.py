"""`--config FILE.toml`."""

import shutil
from pathlib import Path

import pytest

from tests.experiments.helpers import ENVS, read

pytestmark = pytest.mark.usefixtures("no_curves")
RECIPE = "qlearning-cliffwalking"
FILE = """
env = "mine.py:Corridor"
wrapper = ["mine.py:Doubled"]
steps = 2e2
eval-every = 100
learning_rate = "linear:1:0.5:100"
seed = 3
test_episodes = 1
out = "a"

[env_kwargs]
length = 4
pay = 0.5
note = "5"
"""


@pytest.fixture(autouse=True)
def mine(cli):
    Path("code").mkdir()
    shutil.copy(ENVS, "code/mine.py")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_the_file_gives_any_flag_and_a_flag_wins(cli, encoding):
    Path("code/job.toml").write_text(FILE, encoding, newline="\r\n")
    flags = "--seed 4 --config code/job.toml --eval-every 50 --env-kwargs length=2"
    cli("run", RECIPE, *flags.split())
    config = read("a/config.json")
    assert (config["seed"], config["test_episodes"]) == (4, 1)
    assert (
        config["settings"].items()
        >= {
            "env": f"{Path('code/mine.py').resolve()}:Corridor",
            "steps": 200,
            "eval_every": 50,
            "learning_rate": "linear:1:0.5:100",
            "env_kwargs.length": 2,
            "env_kwargs.pay": 0.5,
            "env_kwargs.note": "'5'",
        }.items()
    )
    Path("code/job.toml").unlink()
    cli("resume", "a", "--steps", 300)
    assert read("a/summary.json")["final"]["score"] == 6


def test_a_sweep_takes_its_seeds_and_grid_from_it(cli, handed_out):
    text = "out = 's'\nseeds = [1, 5]\nray = false\ngamma = 0.5\n[grid]\n"
    Path("job.toml").write_text(text + "lanes = [1, 2]\nenv_kwargs.is_slippery = [true]\n")
    cli("sweep", RECIPE, "--config", "job.toml")
    assert handed_out == [
        f"env_kwargs.is_slippery=true,lanes={n}/seed-{seed}" for seed in (1, 5) for n in (1, 2)
    ]
    cli(
        "sweep",
        RECIPE,
        *["--config", "job.toml", "--lanes", "3", "--grid", "gamma=0.9", "--seeds", "0"],
    )
    assert handed_out[4:] == ["env_kwargs.is_slippery=true,gamma=0.9/seed-0"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("gama = 1", "There is no key 'gama'. Did you mean 'gamma'"),
        ("lr = 1", "Use learning_rate."),
        ("trust = true", "There is no key 'trust'"),
        ("sede = 1", "Did you mean 'seed'"),
        ("[env_kwarg]\na = 1", "'env_kwargs'"),
        ("[grid]\ngamma = [1]", "There is no key"),
        ("steps = 'many'", "--steps takes a whole number"),
        ("seed = -1", "at least 0"),
        ("track = 'other'", "wandb"),
        ("eval_every = 1\neval-every = 2", "given twice"),
        ("env_kwargs = 5", "env_kwargs.size"),
        ("env_kwargs.when = 2020-01-01", "write a function"),
        ("steps = ", "not valid TOML"),
        ("a = " + "[" * 5000, "limit"),
        ("a" + ".a" * 5000 + " = 1", "limit"),
        ("a = " + "9" * 5000, "limit"),
        ("#" * 2**21, "limit"),
    ],
    ids=lambda text: text[:20],
)
def test_a_mistake_names_the_file_and_the_key(cli, text, message):
    Path("job.toml").write_text(text)
    error = cli.refusal("run", RECIPE, "--config", "job.toml")
    assert message in error and "job.toml" in error and not Path("runs").exists()


@pytest.mark.parametrize(
    ("flags", "wanted"),
    [
        ("", ["jobs"]),
        ("--normalize-observations", True),
        ("--normalize-observations false", False),
        ("--no-normalize-observations", False),
        ("--normalize-observations jobs jobs", ["jobs", "jobs"]),
    ],
)
def test_normalize_observations_is_a_switch_or_a_list_of_keys(cli, flags, wanted):
    Path("job.toml").write_text('normalize_observations = ["jobs"]\nsteps = 8\nn_steps = 1')
    cli("run", "ppo-scheduling", *f"--config job.toml {flags} --test-episodes 0 --out a".split())
    assert read("a/config.json")["settings"]["normalize_observations"] == wanted
