"""A plant's config through `rlcore fit`, `assess`, `sweep` and `report`; and D2C's interface."""

import json
import pickle
import shutil
from pathlib import Path

import h5py
import numpy as np
import pytest

from rlcore import RandomPolicy, StopAfterNSteps, run
from rlcore._base.checks import MistakeError
from rlcore.envs import make
from rlcore.experiments import load_runs
from rlcore.experiments.cli import main
from rlcore.experiments.runs import offline_job
from rlcore.hooks import Checkpoint
from rlcore.offline import Data, benchmark_env, bm_eval, make_agent, make_config
from tests.offline.plant import frame

JOB = """{
  env: {external: {data_file_path: "log.csv"}},
  data: {state: ["Temperature", "Set point"], action: "Valve", reward: "own.py:reward",
         episode: "Batch", history: 1, max_change: 3, exogenous: "Set point"},
  model: {model_name: "bc", bc: {hyper_params: {hidden: [8]}},
          iql: {hyper_params: {hidden: [8], gamma: 0.5}}},
  train: {total_train_steps: 3},
  eval: {fqe: {steps: 3, hidden: [8]}},
}"""
OWN = """
import numpy as np
from rlcore.offline import BaseBMLoader

def reward(past_a, s, a, next_s):
    return -abs(next_s[:, 0] - s[:, 1])

def half_open(env):
    return [50.0]

class Mine(BaseBMLoader):
    env_name, reference_scores = "CartPole-v1", (0, 200)

    def __init__(self, path=None):
        self.rows = 4 if path is None else int(path.read_text())

    def load(self):
        return self.from_steps(np.zeros((self.rows, 4)), np.arange(self.rows) % 2, [1] * self.rows)
"""
SAMPLES = Path(__file__).parents[1] / "stored"


@pytest.fixture
def cli(tmp_path, monkeypatch, capsys):
    (home := tmp_path / "project").mkdir()
    monkeypatch.chdir(home)
    frame(episodes=4).write_csv("log.csv")
    (home / "job.json5").write_text(JOB)
    (home / "own.py").write_text(OWN)

    def call(line, status=0):
        assert main(line.split()) == status, capsys.readouterr().err
        return " ".join(capsys.readouterr()[status != 0].split())

    return call


def test_fitted_policies_are_assessed_together_by_one_gamma(cli, tmp_path, monkeypatch):
    for name in ("bc", "iql"):
        assert "The log can't tell." in cli(f"fit job.json5 model.model_name={name}")
        summary = json.loads(Path(f"models/{name}.summary.json").read_text())
        assert summary["fqe"]["gamma"] == summary["verdict"]["gamma"] == 0.5
        assert not summary["fqe"]["trusted"] and Path(f"models/{name}.verdict.html").exists()
    monkeypatch.chdir(tmp_path)
    shutil.move("project", "moved")
    assert "--trust" in cli("assess moved/models", 2)  # Its own.py is now another file.
    out = cli("assess moved/models --trust --policy today=moved/own.py:half_open")
    assert all(part in out for part in ("history 1, max_change 3", " bc ", " iql ", " today "))
    assert "gamma 0.5" in out and "today" in Path("moved/models/verdict.html").read_text()
    assert "no policy in" in cli("assess moved/models/logs", 2)
    Path("moved/job.json5").unlink()
    assert "--config" in cli("assess moved/models", 2)


def test_one_jobs_overrides_do_not_decide_the_log_that_judges_all(cli):
    frame(episodes=2).write_csv("short.csv")
    cli("fit job.json5 env.external.data_file_path=short.csv")
    cli("fit job.json5 model.model_name=iql")
    assert "Assess them apart" in cli("assess models", 2)
    assert "116 transitions" in cli("assess models --config job.json5")


def test_the_summaries_of_each_version_are_read():
    latest = SAMPLES.parent / "experiments" / "stored" / "version-3"
    samples = {SAMPLES / "version-1": False, SAMPLES / "version-2": True, latest: True}
    for folder, has_job in samples.items():
        (home,) = {path.parent for path in folder.rglob("*.summary.json")}
        (summary,) = offline_job.summaries_in(home).values()
        assert (summary["version"], summary["signature"]) == (3, None)
        assert (offline_job.job_in(summary, home) is not None) == has_job


def test_a_sweep_and_its_report_take_a_config(cli):
    line = "sweep job.json5 --out runs --seeds 0 --train.total_train_steps 2"
    line += " --grid model.model_name=iql"
    assert "1 finished, 0 finished earlier" in cli(line)
    assert "0 finished, 1 finished earlier" in cli(line)
    runs = load_runs("runs")
    assert (runs["steps_done"], runs["trusted"], runs["eval.gamma"]) == ([2], [False], [0.5])
    out = cli("report runs")
    assert "0 of 1 runs" in out and "can't tell" in out and Path("runs/report.html").exists()
    assert "Exported" in cli(f"export {runs['run'][0]}")
    assert "offline config" in cli(f"resume {runs['run'][0]}", 2)
    assert "Did you mean 'data.history'" in cli("sweep job.json5 --out b --grid data.histry=1", 2)
    assert "no column 'Level'" in cli("sweep job.json5 data.action=Level --out b", 2)
    assert "--seeds" in cli("sweep job.json5 --out b --grid train.seed=1,2", 2)
    Path("job.json5").write_text(JOB.replace("max_change: 3", "max_change: 4"))
    assert "holds another run" in cli(line, 2)


def test_a_config_names_a_users_own_loader(cli):
    Path("size.txt").write_text("7")
    own = {"env.external.data_loader": "own.py:Mine", "model.model_name": "bc"}
    assert len(Data(make_config(own | {"env.external.data_file_path": "size.txt"})).data) == 6
    config = make_config(own)
    score = bm_eval(make_agent(config), benchmark_env(config), config).eval()
    assert score.normalized == pytest.approx(score.mean / 2)
    for name, message in {"Mien": "Did you mean 'Mine'", "reward": "no arguments"}.items():
        with pytest.raises(MistakeError, match=message):
            Data(make_config({"env.external.data_loader": f"own.py:{name}"}))


def test_the_simulator_is_driven_as_gymnasiums_are_and_is_still_ours(tmp_path):
    config, plain = make_config({"env.external.env_name": "CartPole-v1"}), make("CartPole-v1")
    env = pickle.loads(pickle.dumps(benchmark_env(config)))
    assert env.reset(seed=1)[0].tolist() == plain.env.reset(seed=1)[0].tolist()
    state, *rest = env.step(action := env.action_space.sample())
    assert state.tolist() == plain.env.step(action)[0].tolist() == env.state().tolist()
    assert rest == [1, False, False, {}] and env.action_space() == plain.env.action_space
    for stop, each in ((5, make("CartPole-v1")), (9, env)):
        run(RandomPolicy(), each, StopAfterNSteps(stop), Checkpoint(tmp_path), seed=0)
    run(RandomPolicy(), plain, StopAfterNSteps(9), seed=0)
    assert env.state().tolist() == plain.state().tolist()


def test_a_d4rl_task_with_no_reference_scores_says_so(tmp_path):
    with h5py.File(path := tmp_path / "flow-ring-v0-random.hdf5", "w") as file:
        file.update(
            observations=np.eye(4), actions=[0, 1, 0, 1], rewards=[1] * 4, terminals=[0] * 4
        )
    external = {"data_file_path": path, "env_name": "CartPole-v1"}
    config = make_config({"env.external": external, "model.model_name": "bc"})
    evaluator = bm_eval(make_agent(config), benchmark_env(config), config)
    assert "no reference scores" in str(evaluator.eval())
