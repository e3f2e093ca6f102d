import os
import shutil
from pathlib import Path
from unittest import mock

import pytest

from rlcore._base.checks import UsageError
from rlcore.experiments.runs.config import RunConfig
from rlcore.experiments.sweeps import on_ray
from tests.experiments import ray_cluster
from tests.experiments.helpers import (
    ENVS,
    LEARN,
    OWN,
    TABULAR,
    alone,
    outcome,
    read,
    start,
    wait_for,
)

pytestmark = pytest.mark.usefixtures("no_curves")
PLACED = """
import dataclasses, os
from rlcore.algorithms import QLearning, TabularSettings
from rlcore.experiments.recipes.any_env import AnyEnv

@dataclasses.dataclass(frozen=True, kw_only=True)
class Config(TabularSettings, AnyEnv):
    device: str = "cpu"

def recipe(config: Config):
    print("GPUs:", os.environ.get("CUDA_VISIBLE_DEVICES"))
    return config.train(QLearning)
"""


def sweep(env, address, *flags, command="sweep"):
    process = start(command, *flags, "--ray", address, env=env)
    try:
        output = "".join(process.communicate(timeout=300))
    finally:
        process.kill()
    return process.returncode, output


def test_ray_gives_the_same_results_retries_a_killed_worker_and_hands_out_gpus(cli):
    Path("code").mkdir()
    shutil.copy(OWN, "code/neighbour.py")
    Path("code/mine.py").write_text(
        "import neighbour\nfrom neighbour import learn\nprint('from', neighbour.__file__)\n"
    )
    # One trial is there in part, so its checkpoint has to reach a worker.
    flags = ["code/mine.py:learn", "--kill", "its worker"]
    cli("run", *flags, "--steps", 40, "--seed", 1, "--out", "s/default/seed-1")
    for name, source in ("placed/mine", PLACED), ("worlds/mine", ENVS.read_text()):
        Path(name).parent.mkdir()
        Path(f"{name}.py").write_text(source + "\nprint('from', __file__)\n")
    own = [
        "--env",
        "worlds/mine.py:Corridor",
        "--env-kwargs",
        "length=4",
        "--wrapper",
        "worlds.mine:Doubled",
    ]
    cli("run", *TABULAR, *own, "--out", "first")
    own += ["--init-from", "first", "--track", "wandb", "--steps", 1, "--test-episodes", 1]
    # The workers have another key. Seed 0 has our own checkpoint, and seed 1 someone else's.
    their_key = {"RLCORE_KEY_FILE": str(Path("their.key").absolute())}
    pickling = [f"{OWN}:with_a_pickle", "--test-episodes", 1]
    cli("run", *pickling, "--steps", 9, "--out", "p/default/seed-0")
    with mock.patch.dict(os.environ, their_key):
        cli("run", *pickling, "--steps", 9, "--seed", 1, "--out", "p/default/seed-1")
    (scratch := Path("scratch").absolute()).mkdir()
    with ray_cluster.environment() as env:
        env["TMPDIR"] = str(scratch)
        with ray_cluster.two_nodes(env | their_key) as address:
            status, output = sweep(env, address, *pickling, "--seeds", "0-1", "--out", "p")
            assert status == 1 and "1 finished" in output, output
            assert "seed-1: Opening" in output and "pickled values" in output
            search = "--search", "rate=0.1:0.9", "--trials", 1, "--out", "t"
            status, output = sweep(env, address, LEARN, *search, command="tune")
            assert status == 0 and Path("t/best.toml").read_text().startswith("rate = 0."), output
            status, output = sweep(env, address, *flags, "--seeds", "0-1", "--out", "s")
            assert status == 0, output
            wait_for(lambda: not list(scratch.glob("rlcore-trial-*")))
            status, output = sweep(
                env,
                address,
                "placed/mine.py:recipe",
                *own,
                "--seeds",
                0,
                "--device",
                "cuda",
                "--out",
                "gpu",
            )
            assert status == 0, output
    assert "Resuming" in cli("resume", "p/default/seed-0", "--steps", 99)
    log = Path("gpu/default/seed-0/log.txt").read_text()
    assert list(Path("gpu/default/seed-0").glob("wandb/offline*/*.wandb"))
    assert "GPUs: 0" in log and log.count(f"from {scratch}") == 3  # Recipe, env and wrapper.
    assert read("gpu/default/seed-0/summary.json")["final"]["score"] == 8
    assert read("gpu/default/seed-0/config.json")["settings"]["init_from"] == str(
        Path("first").resolve()
    )
    assert Path("killed").exists()
    for seed in (0, 1):
        trial = Path(f"s/default/seed-{seed}")
        assert outcome(trial) == alone(cli, "--seed", seed)
        assert "rlcore-trial-" in (trial / "log.txt").read_text()
        assert read(trial / "config.json")["recipe"] == f"{Path('code/mine.py').resolve()}:learn"
        assert (trial / "curve.png").exists() and len(list(trial.glob("events.*"))) == 1
    assert read("s/default/seed-1/config.json")["first_budget"] == 40


def test_a_trial_killed_for_memory_fails_with_the_cause(cli):
    (scratch := Path("scratch").absolute()).mkdir()
    with ray_cluster.environment() as env:
        # To Ray the node is always full, so it kills every task.
        env |= {"RAY_memory_usage_threshold": "0.001", "TMPDIR": str(scratch)}
        with ray_cluster.two_nodes(env) as address:
            status, output = sweep(env, address, LEARN, "--seeds", 0, "--steps", 1e9, "--out", "s")
            wait_for(lambda: not list(scratch.glob("rlcore-trial-*")))
    assert status == 1 and "ran out of memory; try fewer --jobs" in output
    assert "ran out of memory" in read("s/default/seed-0/summary.json")["error"]


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (RunConfig("dqn", {"device": "cuda"}), "cluster has none"),
        (RunConfig("dqn", {"agent.device": "cuda:1"}), 'write "cuda"'),
    ],
)
def test_what_no_node_has_is_not_waited_for(config, message):
    nodes = [{"CPU": 2.0}]
    with pytest.raises(UsageError, match=message):
        on_ray._gpus(nodes, config)
    with pytest.raises(UsageError, match="Lower --threads"):
        on_ray._require_cores(nodes, 3, can_grow=False)
