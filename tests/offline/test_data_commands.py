"""`rlcore data` and `rlcore fit`."""

import json
import re

import pytest
import torch
from PIL import Image

import rlcore
from rlcore._base import seeds
from rlcore.envs import make
from rlcore.experiments.cli import main
from rlcore.hooks.record_dataset import RecordDataset
from rlcore.offline import AppDataLoader, write_sample_log

JOB = """{
  imports: ["my_cloning.py"],
  env: {external: {data_file_path: "tank.csv"}},
  data: {
    state: ["Temperature", "Set point"], action: "Heater", reward: "Reward",
    episode: "Batch", time: "Time", action_low: 0, action_high: 100,
  },
  model: {
    model_name: "my_cloning",
    my_cloning: {hyper_params: {hidden: [8]}},
    dynamics: {hyper_params: {hidden: [8]}},
  },
  train: {total_train_steps: 5, batch_size: 8},
  eval: {gamma: 0.9, fqe: {steps: 5, hidden: [8]}, mb_ope: {rollouts: 2}},
}"""
AGENT = """
from rlcore.offline import BC, register_agent

@register_agent("my_cloning")
class MyCloning(BC):
    pass
"""


@pytest.fixture
def cli(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(torch, "set_num_threads", lambda n: None)

    def cli(*argv, status=0):
        with seeds.globals_kept():
            assert main(argv) == status, capsys.readouterr().err
        return re.sub(" +", " ", capsys.readouterr()[status != 0])

    return cli


def test_data_prints_and_draws_a_log(cli, tmp_path):
    rows = "0;A;1,5;3;1;x\n1;A;2,5;4;2;x\n2;A;;5;3;x\n3;B;4,5;6;4;x\n4;B;5,5;7;5;x\n"
    (tmp_path / "log.csv").write_text("Time;Episode;T $\\x$;Valve;Reward;Note\n" + rows)
    out = cli("data", "log.csv", "--action", "valve")
    for line in (
        "5 rows; separated by semicolons, decimal commas",
        "T $\\x$ state? 1.5 3.5 5.5 1",
        "Valve action 3 5 7 0",
        "transitions 2",
        "episodes 2, of 1 steps",
        "returns mean 2.5, std 1.5, from 1 to 4",
        "1 with missing values",
    ):
        assert line in out
    assert (
        len(eval(out.split("In Python: ")[1].splitlines()[0], {"AppDataLoader": AppDataLoader}))
        == 2
    )
    with Image.open("data.png") as picture:
        assert len(picture.getcolors(10**6)) > 100
    assert "Did you mean 'Valve'" in cli("data", "log.csv", "--action", "valv", status=2)
    assert "Did you mean 'log.csv'" in cli("data", "lag.csv", status=2)


def test_data_reads_benchmark_data_and_logs_with_no_roles(cli, tmp_path, monkeypatch):
    monkeypatch.setattr("rlcore.experiments.reports.data_picture.save", lambda report, path: None)
    hook = RecordDataset("cards")
    rlcore.run(rlcore.RandomPolicy(), make("Blackjack-v1"), rlcore.StopAfterNSteps(9), hook)
    assert re.search(r"(?s)observations\[2\].*transitions 9.*Discrete\(2\)", cli("data", "cards"))
    assert "describes itself" in cli("data", "cards", "--time", "0", status=2)
    (tmp_path / "bare.csv").write_text("1,5,1\n2,5,2\n3,5,oops\n")
    out = cli("data", "bare.csv")
    for part in ("no header", "never changes", "row 3, column 'column 2'", "transitions 2"):
        assert part in out


def test_fit_ends_with_the_policy_and_its_value(cli, tmp_path, monkeypatch):
    registry = rlcore.offline.base
    monkeypatch.setattr(registry, "_AGENTS", dict(registry._AGENTS))
    write_sample_log("tank.csv", batches=3, rows=10)
    (tmp_path / "job.json5").write_text(JOB)
    (tmp_path / "my_cloning.py").write_text(AGENT)
    argv = "fit", "job.json5", "model.my_cloning.train_schedule=[d,agent]", "train.model_dir=1"
    out = cli(*argv)
    assert "step 5/5" in out
    summary = json.loads((tmp_path / "1" / "my_cloning.summary.json").read_text())
    results, verdict = out.split("\n\nweighing the policy against the log\n")
    saved, *estimates = results.splitlines()[-3:]
    assert "Decide by the verdict below" in verdict
    assert "The log can't tell." in verdict and summary["verdict"]["best"] is None
    for line, name in zip(estimates, ["fqe", "mb_ope"], strict=True):
        assert f"value {summary[name]['value']:.4g}" in line
        assert line.endswith(f"logged behaviour {summary[name]['behaviour_value']:.4g}")
    policy = rlcore.load(saved.removeprefix("Policy saved in "))
    assert 0 <= policy.predict({"Set point": 40, "Temperature": 30})[0] <= 100
    assert cli(*argv, "eval.ope=[]").count("finished earlier") == 2
    assert "differently: data.history." in cli(*argv, "eval.ope=[]", "data.history=1", status=2)
    assert "Did you mean 'train.seed'" in cli("fit", "job.json5", "train.sed=1", status=2)
    assert 'needs "d"' in cli("fit", "job.json5", "eval.ope=[mb_ope]", status=2)
    assert "no dashes" in cli("fit", "job.json5", "--train.seed", "1", status=2)


def test_an_option_that_a_command_lacks_leads_to_the_fix(cli):
    assert "train.total_train_steps=" in cli("fit", "job.json5", "--steps", "500", status=2)
    assert "keeps its settings" in cli("resume", "run", "--gamma", "0.5", status=2)
