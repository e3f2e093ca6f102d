"""Run and sweep folders that a crash, a full disk or an editor has damaged."""

import contextlib
import csv
import json
import os
import random
import shutil
from pathlib import Path

import pytest

from rlcore._base.checks import UsageError
from rlcore.experiments import load_runs
from rlcore.experiments.reports.comparison import Comparison
from rlcore.experiments.runs.formats import write_stamped
from tests.experiments.test_report import STORED, stored

DAMAGE = {
    "empty": lambda raw: b"",
    "cut": lambda raw: raw[:9],
    "zeros": lambda raw: bytes(len(raw)),
    "zeros at the end": lambda raw: raw[:-20] + bytes(20),
    "zeros within": lambda raw: raw[:30] + bytes(8) + raw[38:],
}


@pytest.fixture
def three(cli):
    for seed in range(3):
        stored(f"s/default/seed-{seed}", seed, seed)
    return Path("s/default/seed-1")


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize("name", ["config.json", "summary.json", "metrics.csv"])
def test_a_report_names_the_damaged_run_and_counts_the_rest(three, name, damage):
    (three / name).write_bytes(DAMAGE[damage]((three / name).read_bytes()))
    report = Comparison([Path("s")])
    ((where, *_, why),) = report.details[-1].rows
    assert where == "default/seed-1" and str(three / name) in why
    assert report.headline.startswith("3 of 3" if name == "metrics.csv" else "2 of 3")
    assert Comparison([Path("s")], "train/loss").headline.startswith("2 of 3")
    with pytest.raises(UsageError, match=name):
        load_runs("s", metrics=True)


def test_each_command_names_each_damaged_run(cli, three):
    stored("s/default/seed-3", 3, 3)
    (three / "config.json").unlink()
    Path("s/default/seed-2/metrics.csv").write_bytes(bytes(50))
    Path("s/sweep.json").write_text("{")
    shown, page = cli("report", "s"), Path("s/report.html").read_text()
    assert all(name in shown and name in page for name in ("seed-1", "seed-2", "sweep.json"))
    with Path("s/report-runs.csv").open() as file:
        assert [row["status"] for row in csv.DictReader(file)] == [*["finished"] * 3, "damaged"]
    assert "seed-1" in load_runs("s")["error"][-1]
    status, out, err = cli.call("plot", "s")
    assert status == 0 and "Drew 2 runs" in out and "seed-1" in err and "seed-2" in err
    assert "config.json is damaged or gone" in cli.refusal("run", "dqn", "--out", three)


def test_a_run_with_nothing_but_zeros_is_found_and_other_programs_files_are_not(three):
    write_stamped(Path("s/sweep.json"), {"trials": ["default/seed-1"]})
    for file in three.iterdir():
        file.write_bytes(bytes(100))
    for name in ("s/theirs", "s/models/theirs"):
        Path(name).mkdir(parents=True)
        Path(name, "config.json").write_text('{"layers": 2}')
    assert [row[:2] for row in Comparison([Path("s")]).details[0].rows] == [
        ["default/seed-1", "damaged"]
    ]


def test_what_an_editor_respells_is_the_same_run_or_is_refused(cli, no_curves):
    flags = "--steps 200 --eval-every 100 --test-episodes 1 --out a"
    cli("run", "qlearning-cliffwalking", *flags.split())
    config, summary = Path("a/config.json"), Path("a/summary.json")
    config.write_text(config.read_text().replace(": 100,", ': "100",').replace(": 1,", ": 1.0,"))
    assert "already finished" in cli("run", "qlearning-cliffwalking", *flags.split())
    summary.write_text(summary.read_text().replace("finished", "Finished"))
    assert "must be 'finished'" in cli.refusal("resume", "a")


ROUNDS = int(os.environ.get("FUZZ_ROUNDS", 40))
ODD = [None, True, -1, 0, 1.5, 10**400, 1e308, float("nan"), "", "x", "\0", "\ud800", "/", "../.."]
ODD += [[], [[]], [1, "a"], {}, {"score": "1"}, {"a": {"b": None}}, "9" * 5000]


def mutated(rng, raw, is_json):
    if is_json and rng.random() < 0.7:
        content = holder = json.loads(raw)
        while True:
            key = rng.choice(list(holder) if isinstance(holder, dict) else range(len(holder)))
            if not (holder[key] and isinstance(holder[key], dict | list) and rng.random() < 0.8):
                break
            holder = holder[key]
        holder[key] = rng.choice(ODD)
        if rng.random() < 0.15:
            del holder[key]
        return json.dumps(content).encode()
    at, pieces = rng.randrange(len(raw)), [b"", b'"', b"\r", b",", b"\0", b"e400", b"\xff", b"-"]
    return raw[:at] + rng.choice(pieces) + raw[at + rng.choice([0, 1, 9, len(raw)]) :]


def test_any_folder_loads_or_is_refused(cli, no_curves):
    run = "s/default/seed-0"
    names = [
        "s/sweep.json",
        *(f"{run}/{n}" for n in ("config.json", "summary.json", "metrics.csv")),
    ]
    statuses = set()
    for seed in range(ROUNDS):
        rng = random.Random(seed)
        shutil.rmtree("s", ignore_errors=True)
        shutil.copytree(STORED, "s")
        shutil.copytree(run, "s/default/seed-1")
        path = Path(rng.choice(names))
        path.write_bytes(mutated(rng, path.read_bytes(), path.suffix == ".json"))
        for read in (
            lambda: load_runs("s"),
            lambda: load_runs("s", metrics=True),
            lambda: [str(Comparison([Path("s")], m)) for m in ("final", "steps", "eval/return")],
        ):
            with contextlib.suppress(UsageError):
                read()
        commands = [["eval", run], ["resume", run], ["resume", run, "--steps", 201]]
        for command in [["report", "s"], ["plot", run]] if seed % 40 == 0 else commands:
            statuses.add(cli.call(*command)[0])
    assert statuses == {0, 2}
