"""Agent files and checkpoints of version 2 keep opening.

These samples are of runs that had ended; `tests/release` has the others. None is ever rewritten.
"""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from rlcore import ResetAfterNSteps, StopAfterNSteps, fit, load, run
from rlcore.algorithms import DQN, PPO, QMIX
from rlcore.envs import KuhnPokerEnv, RandomWalk1D, TicTacToeEnv, TwoStepGameEnv, make_vec
from rlcore.games import CFR, League, exploitability
from rlcore.hooks import Checkpoint, Evaluate, History
from rlcore.wrappers import MaxTimeoutEnv
from tests.learning.onnx_check import Exported
from tests.release.facts import learned, require_same
from tests.release.scenarios import shown

SAMPLES = Path(__file__).parents[1] / "stored" / "version-2"
REPLAY = {"hidden": (4,), "learning_starts": 8, "batch_size": 4, "buffer_size": 64, "train_freq": 2}


def walk(saving, steps):
    env, history = MaxTimeoutEnv(RandomWalk1D(), 9), History(every=10)
    agent, hooks = DQN(env, **REPLAY), [history, Evaluate(every=20, episodes=1), saving]
    run(agent, env, StopAfterNSteps(steps), hooks, ResetAfterNSteps(5), seed=0)
    return learned(agent) | {"shown": shown(env), "logged": history.columns()["value"]}


def team(saving, steps):
    env, history = TwoStepGameEnv(), History(every=10)
    agent = QMIX(env, mixing_width=2, **REPLAY)
    run(agent, env, StopAfterNSteps(steps), [history, saving], seed=0)
    return learned(agent) | {"shown": shown(env), "logged": history.columns()["value"]}


def league(saving, steps):
    env = make_vec(TicTacToeEnv, 3)
    league = League(PPO(env, hidden=(4,), n_steps=4, batch_size=8, n_epochs=1), every=20, size=2)
    run(league, env, StopAfterNSteps(steps), saving, seed=0)
    records = [league.elo, *(rival.record for rival in league.pool)]
    return learned(league.agent) | {"shown": shown(env), "records": records}


def solver(saving, steps):
    cfr = CFR(game := KuhnPokerEnv(chance=True))
    fit(cfr, game, StopAfterNSteps(steps), saving, seed=0)
    return {"exploitability": exploitability(cfr, game)}


SCRIPTS = {script.__name__: script for script in (walk, team, league, solver)}
VALUES = {
    "walk": lambda agent: float(agent.value(2)),
    "team": lambda agent: float(agent.value({0: 1, 1: 5, "global_state": [0, 1, 0, 0]})[0]),
    "league": lambda agent: float(agent.value([1.0] + [0.0] * 17)),
}


def expected(name):
    return json.loads((SAMPLES / "expected.json").read_text())[name]


@pytest.mark.parametrize("name", VALUES)
def test_an_agent_opens_with_its_values(name):
    value = VALUES[name](load(SAMPLES / f"{name}.safetensors"))
    assert value == pytest.approx(expected(name)["value"], rel=1e-4)


@pytest.mark.parametrize("name", SCRIPTS)
def test_a_finished_run_is_restored_and_extended(name, tmp_path):
    folder = shutil.copytree(SAMPLES / name, tmp_path / name)
    restored = SCRIPTS[name](saving := Checkpoint(folder), 51)
    assert saving.resumed_from == 51
    require_same(restored, json.loads((SAMPLES / "restored.json").read_text())[name], 1e-6)
    extended = SCRIPTS[name](Checkpoint(folder), 69 if name == "solver" else 120)
    if name == "solver":  # CFR draws nothing at random.
        assert [extended["exploitability"]] == pytest.approx(expected(name)["whole"], rel=1e-3)
    else:
        assert extended["updates"] > restored["updates"]


def test_an_export_with_a_memory_and_mixed_actions_gives_its_actions():
    exported, memories = Exported(SAMPLES / "export.onnx"), {}
    assert exported.metadata["version"] == 2
    for wanted in json.loads((SAMPLES / "export.json").read_text()):
        action = exported(np.eye(3)[:1], None, None, memories)
        assert [action["pick",].item(), action["amount",].item()] == pytest.approx(wanted)
