"""Agent files and checkpoints of version 3 keep opening.

`python -m tests.persist.test_version_3` writes the samples. Once the version is released, they are
never rewritten.
"""

import io
import json
import shutil
from pathlib import Path

import pytest

from rlcore import RandomPolicy, StopAfterNSteps, load, run
from rlcore.algorithms import DQN
from rlcore.envs import RandomWalk1D, make_vec
from rlcore.hooks import Checkpoint, DoEveryNSteps
from tests.persist import test_version_2
from tests.release.facts import require_same

SAMPLES = Path(__file__).parents[1] / "stored" / "version-3"


def variables(saving, steps):
    """Has a closure, two pickled values, and lanes."""
    seen, text, latest = [], io.StringIO(), None

    def note(t, agent, env):
        nonlocal latest
        seen.append(t)
        text.write(".")
        latest = iter(range(t, t + 2))

    hooks = [DoEveryNSteps(9, note), saving]
    run(RandomPolicy(), make_vec(RandomWalk1D, 3), StopAfterNSteps(steps), hooks, seed=0)
    return {"seen": seen, "text": text.getvalue(), "latest": list(latest)}


SCRIPTS = test_version_2.SCRIPTS | {"variables": variables}


def expected(name):
    return json.loads((SAMPLES / "expected.json").read_text())[name]


def test_an_agent_opens_with_its_values():
    assert float(load(SAMPLES / "agent.safetensors").value(2)) == pytest.approx(expected("agent"))


@pytest.mark.parametrize("name", SCRIPTS)
def test_a_finished_run_is_restored_and_extended(name, tmp_path):
    folder = shutil.copytree(SAMPLES / name, tmp_path / name)
    restored = SCRIPTS[name](saving := Checkpoint(folder, trust=name == "variables"), 51)
    assert saving.resumed_from == 51
    require_same(restored, expected(name), 1e-6)
    assert repr(SCRIPTS[name](Checkpoint(folder, trust=True), 69)) != repr(restored)


def write_samples():
    shutil.rmtree(SAMPLES, ignore_errors=True)
    found = {name: play(Checkpoint(SAMPLES / name, keep=1), 51) for name, play in SCRIPTS.items()}
    for lock in SAMPLES.glob("*/.lock"):
        lock.unlink()
    agent = DQN(env := RandomWalk1D(), **test_version_2.REPLAY)
    run(agent, env, StopAfterNSteps(30), seed=0)
    agent.save(SAMPLES / "agent.safetensors")
    found["agent"] = float(agent.value(2))
    text = json.dumps(found, default=lambda value: value.tolist())
    (SAMPLES / "expected.json").write_text(text + "\n")


if __name__ == "__main__":
    write_samples()
