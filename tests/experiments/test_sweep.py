import signal
from pathlib import Path

import pytest

from rlcore._base.checks import UsageError
from rlcore.experiments import load_runs, sweep
from rlcore.experiments.sweeps import _folder_name
from tests.experiments.helpers import LEARN, OWN, alone, contents, held, outcome, read, wait_for

pytestmark = pytest.mark.usefixtures("no_curves")


def test_a_failed_trial_stops_no_other_and_a_killed_one_resumes(cli):
    flags = "--seeds 3 --grid fail_at=10,none --kill itself --checkpoint-every 20 --out s"
    status, shown, errors = cli.call("sweep", LEARN, *flags.split())
    assert status == 1 and "1 finished, 0 finished earlier, 1 failed" in shown
    assert "Failed: fail_at=10/seed-3: " in errors and "KeyError: 'lost'" in errors
    assert "Traceback" in Path("s/fail_at=10/seed-3/log.txt").read_text()
    assert Path("killed").exists()
    assert outcome("s/fail_at=none/seed-3") == alone(cli, "--seed", 3)
    assert load_runs("s")["status"] == ["failed", "finished"]
    assert "KeyError: 'lost'" in cli("report", "s")

    before = contents("s/fail_at=none")
    result = sweep(LEARN, "s", seeds=[3], grid={"fail_at": [None]}, settings={"kill": "itself"})
    assert (result.finished, result.skipped, result.failed) == ([], ["fail_at=none/seed-3"], {})
    assert "with rate 0.5, not 0.1" in cli.refusal("sweep", LEARN, *flags.split(), "--rate", 0.1)
    assert contents("s/fail_at=none") == before


def test_a_killed_sweep_leaves_checkpoints_and_its_shard_finishes_later(cli):
    flags = ["sweep", LEARN, "--seeds", "0-2", "--shard", "1/3", "--steps", 3000, "--out", "s"]
    with held(*flags) as process:
        process.send_signal(signal.SIGKILL)
        process.wait()
    wait_for(lambda: read("s/default/seed-1/summary.json")["status"] == "interrupted")
    assert cli("report", "s").count("not started") == 2
    assert "1 finished" in cli(*flags)
    assert outcome("s/default/seed-1") == alone(cli, "--seed", 1, "--steps", 3000)
    assert load_runs("s")["seed"] == [1]


@pytest.mark.parametrize("first", [0, 1])
def test_shards_cover_each_trial_once(cli, handed_out, first):
    flags = "--seeds 0-1,7 --grid hidden=[8,8],4 learning-rate=1e-3,linear:1:0:5 --out s"
    for index in range(first, first + 5):
        cli("sweep", "dqn", *flags.split(), "--shard", f"{index}/5")
    assert sorted(handed_out) == sorted(read("s/sweep.json")["trials"])
    assert len(set(handed_out)) == 12
    assert "hidden=8,8,learning_rate=0.001/seed-7" in handed_out


def test_any_value_gets_a_folder_of_its_own():
    texts = ["a/b", "a-b", "A-b", "../..", "", "a.", "a", "x" * 300, "x" * 301, "a b"]
    names = [_folder_name({"note": text}) for text in texts]
    assert len({name.lower() for name in names}) == len(texts)
    assert all("/" not in name and len(name) < 120 for name in names)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--seeds 5-1", "write them as 0-9"),
        ("--seeds 0-2,2", "2 stands 2 times in seeds"),
        ("--grid rat=1,2", "Did you mean 'rate'"),
        ("--grid rate", "SETTING=A,B"),
        ("--grid rate=fast", "--rate takes a number"),
        ("--grid rate=0.1,1e-1", "0.1 stands 2 times in rate"),
        ("--grid rate=1,2 --rate 3", "given twice"),
        ("--shard 5/4", "no shard 5 of 4"),
        ("--shard 0/0", "at least 1"),
        ("--seed 1", "Did you mean '--seeds'"),
    ],
)
def test_a_mistake_is_refused_before_any_trial(cli, flags, message):
    assert message in cli.refusal("sweep", LEARN, "--out", "s", *flags.split())
    assert not Path("s").exists()


def test_a_function_is_found_by_its_file(cli, handed_out):
    source = OWN.read_text() + "\nfrom rlcore.experiments import sweep\n"
    Path("guarded.py").write_text(source)
    exec(
        source, namespace := {"__file__": str(Path("guarded.py").absolute()), "__name__": __name__}
    )
    sweep(namespace["learn"], "s", seeds=[0], progress=False)
    assert read("s/sweep.json")["recipe"] == f"{Path('guarded.py').resolve()}:learn"
    with pytest.raises(UsageError, match="top level"):
        sweep(lambda: None, "s")
    Path("unguarded.py").write_text(source + "sweep(learn, 's')\n")
    assert "__main__" in cli.refusal("run", "unguarded.py:learn")
