"""The names, commands, flags and recipes that the released docs show are all still there.

Each list in `documented.json` holds lines of words.
"""

import importlib
import json
import re
import shlex
from pathlib import Path

import pytest

from rlcore.experiments.cli import main

DOCUMENTED = json.loads(Path(__file__).with_name("documented.json").read_text())


def words(lines):
    return set(" ".join(lines).split())


@pytest.mark.parametrize("package", DOCUMENTED["names"])
def test_a_package_keeps_its_names(package):
    module = importlib.import_module(package)
    names = words(DOCUMENTED["names"][package])
    assert [name for name in sorted(names) if not hasattr(module, name)] == []
    assert names <= set(getattr(module, "__all__", names))


@pytest.mark.parametrize("command", DOCUMENTED["commands"])
def test_a_command_keeps_its_flags(command, capsys):
    assert main([command, "-h"]) == 0
    shown = re.findall(r"--[a-z][a-z0-9-]*", capsys.readouterr().out)
    assert words(DOCUMENTED["commands"][command]) <= set(shown)


def test_the_recipes_keep_their_names(capsys):
    assert main(["list"]) == 0
    assert words(DOCUMENTED["recipes"]) <= set(capsys.readouterr().out.split())


@pytest.mark.parametrize(
    "line",
    [
        "run dqn --env Absent-v0 --seed 1 --out o --threads 1 --test-episodes 0"
        " --checkpoint-every 0 --hidden 4 4 --learning_rate=linear:1e-3:0:10 --no-double"
        " --dueling --prioritized false --stop-at -1e3 --max-grad-norm none",
        "run ppo --hidden 4,4 --steps 1e3 --env=Absent-v0",
        "run Absent.py:recipe",
        "sweep dqn --out o --seeds 0-1,5 --jobs 1 --shard 1/2 --grid gamma=0.9,1 Absent=1,2",
        "resume Absent --steps 5 --recipe r.py:f",
        "eval Absent --agent final --episodes 1 --seed 1 --video v.gif --json --recipe r.py:f",
        "eval --agent best Absent",
        "plot Absent Absent2 --metric a --metric b --out p.svg",
        "check Absent-v0 --steps 5 --seed 1",
        "report Absent Absent2 --metric best --out r.html",
        "data Absent.csv Absent2.csv --state a b --action c 3 --time d e --next-state f g"
        " --reward h --done i --timeout j --episode none --max-gap 5 --time-format %H:%M"
        " --decimal , --out d.png",
        "fit Absent.json5 train.seed=1 model.model_name=bc --threads 1",
        "export Absent --agent final --out p.onnx --mask required --recipe r.py:f",
        "export Absent --mask none",
        "export --mask optional Absent",
    ],
)
def test_a_command_line_is_read_as_far_as_what_it_names(line, capsys, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    assert main(shlex.split(line)) == 2
    message = capsys.readouterr().err
    assert "Absent" in message and "unrecognized" not in message.lower()


@pytest.mark.parametrize("word", ["-h", "--help", "help"])
def test_the_help_lists_every_command(word, capsys):
    assert main([word]) == 0
    assert set(DOCUMENTED["commands"]) <= set(capsys.readouterr().out.split())
    assert main(["--version"]) == 0 and capsys.readouterr().out.startswith("rlcore ")
