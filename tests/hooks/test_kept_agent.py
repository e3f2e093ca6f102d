"""The kept agent is compared with each new one on the same task."""

import contextlib
import sys

import pytest

from rlcore import AbstractPolicy, StopAfterNSteps, current_run, run
from rlcore.algorithms import DQN
from rlcore.envs import make, make_vec
from rlcore.hooks import Checkpoint, DoEveryNSteps, Evaluate
from tests.hooks.resuming import Crash, Trap
from tests.loop_parts import Count, Logged


class Jump(Count):
    """It pays the action, less the level."""

    level = 0

    def act(self, action):
        super().act(action)
        self.pay = action - self.level

    def action_space(self):
        return self.state_space()


class Pupil(AbstractPolicy):
    """Its skill changes every six steps."""

    batched = True

    def __init__(self, *skills):
        self.skills, self.stage = skills, 0

    def plan(self, env):
        current_run().log("skill", skill := self.skills[self.stage])
        return [skill] * env.n if hasattr(env, "n") else skill

    def post_act(self, env):
        self.stage = (current_run().step - 1) // 6

    def save(self, path):
        path.write_text(str(self.skills[self.stage]))


def train(folder, levels, *hooks, env=Jump, **options):
    hook = Evaluate(every=6, episodes=3, keep_best=folder / "best", **options)

    @DoEveryNSteps(6).do
    def curriculum(t, agent, env):
        (hook.env or env).set_attr("level", levels[t // 6 - 1])

    run(Pupil(1, 3, 2, 3), env(), StopAfterNSteps(24), [curriculum, hook, *hooks], seed=0)
    return hook


@pytest.mark.parametrize("levels", [(0, 10, 20, 30), (30, 20, 10, 0), (5, 5, 5, 5)])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"env": lambda: make_vec(Jump, 2)},
        {"agent": lambda agent: agent},
        {"score": lambda result: min(result.returns)},
    ],
)
def test_the_best_agent_is_kept_however_the_task_changes(tmp_path, levels, options):
    hook = train(tmp_path, levels, logged := Logged(), **options)
    assert hook.keep_best.read_text() == "3" and hook.best is hook.history[1]
    assert [r.score for r in hook.history] == [
        3 * (s - n) for s, n in zip((1, 3, 2, 3), levels, strict=True)
    ]
    assert [value for _, name, value in logged.rows if name == "eval/skill"][::9] == [1, 3, 2, 3]


@pytest.mark.parametrize("killed_at", [8, 15, 20])
def test_a_resumed_run_keeps_the_same_agent(tmp_path, killed_at):
    for step in (killed_at, None):
        with contextlib.suppress(Crash):
            hook = train(tmp_path, (30, 20, 10, 0), Trap(step), Checkpoint(tmp_path / "c", every=7))
    assert hook.keep_best.read_text() == "3" and hook.best == hook.history[1]


def test_on_a_steady_task_the_kept_agent_plays_only_one_episode_again(tmp_path, monkeypatch):
    played, evaluate = [], sys.modules["rlcore.hooks.evaluate"]
    play = evaluate.play_episodes
    monkeypatch.setattr(
        evaluate, "play_episodes", lambda *a, **k: played.append(a[2]) or play(*a, **k)
    )
    agent = DQN(env := make("CartPole-v1"), hidden=(4,))
    run(agent, env, StopAfterNSteps(60), Evaluate(None, 20, 4, tmp_path / "best"), seed=0)
    assert played == [4, 1] * 3
