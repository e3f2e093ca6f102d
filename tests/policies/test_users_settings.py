"""Settings of other types than numbers, and settings that a script assigns between runs."""

import dataclasses
import enum
from pathlib import Path
from typing import Any

import numpy as np
import pytest

from rlcore import MultiAgentPolicy, StopAfterNSteps, load, run
from rlcore.algorithms import DQN, Algorithm, DQNLearner, DQNSettings, QLearning, configured_by
from rlcore.envs import TicTacToeEnv, make
from rlcore.games import MCTS, League
from rlcore.hooks import Checkpoint, DoEveryNSteps
from rlcore.policies import LearnedPolicy


class Mode(enum.Enum):
    FAST = 1


@dataclasses.dataclass(frozen=True)
class Shape:
    sizes: tuple
    mode: Mode


@dataclasses.dataclass(frozen=True, kw_only=True)
class WithExtra(DQNSettings):
    extra: Any = None


class Mine(Algorithm):
    @configured_by(WithExtra)
    def __init__(self, spaces, settings):
        policy = LearnedPolicy(DQNLearner(spaces, settings), settings.explorer())
        super().__init__(policy, settings.trajectory(spaces))


def built(extra):
    return Mine(make("CartPole-v1"), hidden=(4,), extra=extra)


@pytest.mark.parametrize(
    "extra",
    [{"code": 1.0}, {1: (2, [3])}, Mode.FAST, {1, 2}, Shape((1, 2), Mode.FAST), np.arange(3)],
    ids=repr,
)
def test_a_setting_of_any_plain_type_comes_back_from_a_file(tmp_path, extra):
    built(extra).save(tmp_path / "agent")
    assert repr(load(tmp_path / "agent").extra) == repr(extra)


def test_any_other_setting_is_asked_for_again(tmp_path):
    built(Path("logs")).save(tmp_path / "agent")
    with pytest.raises(ValueError, match=r"Pass it again: load\(path, extra="):
        load(tmp_path / "agent")
    assert load(tmp_path / "agent", extra=Path("here")).extra == Path("here")


def test_numpys_booleans_are_taken():
    assert DQN(make("CartPole-v1"), double=np.False_).double is False


@pytest.mark.parametrize("kind", [list, dict])
def test_a_resume_keeps_a_setting_that_was_changed_in_place(tmp_path, kind):
    def change(t, agent, env):
        agent.extra[0] = 9

    for steps in 20, 25:
        agent = built([1] if kind is list else {0: 1})
        hooks = [DoEveryNSteps(15, change), Checkpoint(tmp_path)]
        run(agent, make("CartPole-v1"), StopAfterNSteps(steps), hooks, seed=0)
    assert agent.extra[0] == 9


def test_what_a_script_assigns_between_runs_comes_from_the_script(tmp_path):
    for steps, gamma in (10, 0.5), (20, 0.7):
        agent, env, checkpoint = built(None), make("CartPole-v1"), Checkpoint(tmp_path)
        halve = DoEveryNSteps(8, lambda t, agent, env: setattr(agent, "tau", agent.tau / 2))
        run(agent, env, StopAfterNSteps(10), [halve, checkpoint], seed=0)
        agent.gamma = gamma
        run(agent, env, StopAfterNSteps(steps), checkpoint, seed=0)
    assert (agent.gamma, agent.tau) == (0.7, built(None).tau / 2)


def test_a_search_and_a_league_pass_settings_on_to_their_agent():
    agent = QLearning(TicTacToeEnv())
    search, league = MCTS(3, agent), League(agent)
    search.gamma = 0.5
    assert (agent.gamma, search.gamma) == (0.5, 0.5)
    league.settings = dataclasses.replace(league.settings, gamma=0.25)
    assert (agent.gamma, league.settings) == (0.25, agent.settings)


def test_a_team_that_has_picked_nobody_refuses_a_setting():
    team = MultiAgentPolicy(lambda env: dict.fromkeys(env.players(), QLearning(env)))
    with pytest.raises(ValueError, match="gamma would reach none of them"):
        team.gamma = 0.5
