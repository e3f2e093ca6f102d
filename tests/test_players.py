import gc
import itertools
import weakref

import pytest
from pettingzoo.classic.tictactoe import tictactoe

from rlcore import (
    MultiAgentPolicy,
    RandomPolicy,
    StopAfterNEpisodes,
    StopAfterNSteps,
    evaluate,
    run,
)
from rlcore._base.checks import UsageError, UsageTypeError
from rlcore.envs import RockPaperScissorsEnv, TicTacToeEnv, make_vec
from rlcore.hooks import DoEveryNSteps, Evaluate, MultiAgentHook, TotalRewardPerEpisode
from tests.loop_parts import Bandit, Count, Recorder, Script, Spans, first_legal, lanes_of, zero

ONE_EPISODE = ["pre_experiment", "pre_episode", "post_episode", "post_experiment"]


def play(env, stop=None, choose=zero):
    policies = {player: Recorder(choose) for player in env.players()}
    run(MultiAgentPolicy(policies), env, stop)
    return policies.values()


def test_the_losers_last_transition_is_terminal_and_its_own():
    env = TicTacToeEnv()
    x, o = play(env, choose=first_legal)
    assert [t.reward for t in x.transitions] == [0, 0, 0, 1]
    assert [(t.reward, t.terminated) for t in o.transitions] == [(0, False), (0, False), (-1, True)]
    assert o.transitions[-1].next_state.tolist() == env.state("O").tolist()
    assert x.stages == o.stages == ONE_EPISODE


def test_rewards_between_turns_add_up():
    a, b = play(Script(("A", {"A": 1}), ("B", {"A": 2}), ("A", {}), ("A", {"A": 5, "B": 7})))
    assert [(t.state, t.reward, t.next_state) for t in a.transitions] == [
        (0, 3, 2),
        (2, 0, 3),
        (3, 5, 4),
    ]
    assert [(t.state, t.reward, t.next_state) for t in b.transitions] == [(1, 7, 4)]


@pytest.mark.parametrize("lanes", [0, 2])
@pytest.mark.parametrize(("span", "count"), [((0, 2), 2), ((2, 2), 0), ((1, 4), 3)])
def test_players_that_join_late_or_finish_early(span, count, lanes):
    def build():
        return Spans(A=(0, 5), B=span)

    a, b = play(make_vec(build, lanes) if lanes else build())
    n = max(lanes, 1)
    assert (len(a.transitions), len(b.transitions)) == (5 * n, count * n)
    assert b.stages.count("pre_episode") == b.stages.count("post_episode") == n * bool(count)
    assert sum(t.terminated for t in b.transitions) == n * bool(count)


def test_a_stop_closes_a_waiting_players_transition_without_a_mask():
    env, agent = tictactoe.env(), Recorder(first_legal)
    run(agent, env, StopAfterNSteps(3))
    last = agent.transitions[-1]
    assert len(agent.transitions) == 3 and not agent.open
    assert (last.seat, last.truncated, last.terminated) == ((0, "player_1"), True, False)
    assert last.mask.all() and "post_episode" not in agent.stages


def test_one_policy_takes_every_seat_and_is_set_up_once():
    agent = Recorder(first_legal)
    run(agent, TicTacToeEnv(), seed=0)
    assert sorted(t.seat[1] for t in agent.transitions) == list("OOOXXXX")
    assert agent.stages.count("pre_experiment") == agent.stages.count("post_experiment") == 1
    assert len(agent.seeds) == 1


def test_returns_are_by_player_unless_one_is_named():
    agent = MultiAgentPolicy({0: lambda env: 1, 1: zero})
    for env in (RockPaperScissorsEnv(), make_vec(RockPaperScissorsEnv, 2)):
        result = evaluate(agent, env, 2)
        assert (result.returns, result.mean) == ({0: [1, 1], 1: [-1, -1]}, {0: 1, 1: -1})
        assert evaluate(agent, env, 2, player=0).returns == [1, 1]


def test_a_function_picks_each_episodes_line_up():
    agent, others, episode = Recorder(first_legal), [Recorder(first_legal), first_legal], [0]

    def line_up():
        episode[0] += 1
        return dict(zip("XO" if episode[0] % 2 else "OX", (agent, others[episode[0] % 2])))  # noqa: B905

    team = MultiAgentPolicy(line_up)
    run(team, TicTacToeEnv(), StopAfterNEpisodes(5), seed=0)
    assert [t.reward for t in agent.transitions if t.terminated] == [1, -1, 1, -1, 1]
    assert others[0].stages == ["pre_experiment", *ONE_EPISODE[1:3] * 2, "post_experiment"]
    assert (team["X"], team["O"]) == (agent, first_legal)


def test_each_lane_has_its_own_line_up():
    rock, paper = Recorder(zero), Recorder(lambda env: 1)
    team = MultiAgentPolicy(lambda env: {env.lane % 2: paper, 1 - env.lane % 2: rock})
    env = make_vec(RockPaperScissorsEnv, 3)
    hook = run(team, env, StopAfterNSteps(6), TotalRewardPerEpisode(0))
    assert hook.rewards == [1, -1, 1] * 2
    assert {(t.seat, t.action, t.reward) for t in paper.transitions} == {
        ((0, 0), 1, 1),
        ((1, 1), 1, 1),
        ((2, 0), 1, 1),
    }


def test_lanes_of_a_game_end_apart():
    a, b = play(lanes_of(Spans(A=(0, 2), B=(0, 1)), Spans(A=(0, 3), B=(0, 3))), StopAfterNSteps(12))
    assert [sum(t.seat[0] == lane for t in b.transitions) for lane in (0, 1)] == [3, 6]
    assert {t.next_state - t.state for t in a.transitions + b.transitions} == {1}


def test_a_policy_that_is_picked_again_is_not_seeded_again():
    class Opponent(RandomPolicy):
        def seed(self, seed):
            super().seed(seed)
            self.seeds = [*getattr(self, "seeds", ()), seed]

    a, b = Opponent(), Opponent()
    team = MultiAgentPolicy(lambda: {"X": a, "O": b})
    first = run(team, TicTacToeEnv(), StopAfterNEpisodes(9), TotalRewardPerEpisode(), seed=0)
    assert len({*a.seeds, *b.seeds}) == len(a.seeds + b.seeds) == 2
    again = run(team, TicTacToeEnv(), StopAfterNEpisodes(9), TotalRewardPerEpisode(), seed=0)
    assert first.rewards == again.rewards


def test_dropped_snapshots_are_freed():
    agent, made, alive = Bandit(), weakref.WeakSet(), []

    def line_up():
        made.add(snapshot := agent.snapshot())
        return {"X": agent, "O": snapshot}

    count = DoEveryNSteps(150, lambda t, agent, env: (gc.collect(), alive.append(len(made))))
    run(MultiAgentPolicy(line_up), TicTacToeEnv(), StopAfterNSteps(150), count, seed=0)
    assert alive == [1]


def test_evaluating_another_line_up_leaves_self_play_identical():
    def weights(every):
        agent, count = Bandit(), itertools.count()
        pool = [agent.snapshot()]

        def line_up(env):
            if next(count) % 5 == 0:
                pool.append(agent.snapshot())
            return {"X": agent, "O": pool[env.rng.integers(len(pool))]}

        versus = Evaluate(
            every=every,
            episodes=2,
            agent=lambda: MultiAgentPolicy({"X": agent, "O": RandomPolicy()}),
        )
        run(MultiAgentPolicy(line_up), TicTacToeEnv(), StopAfterNSteps(150), versus, seed=0)
        assert len(versus.history) == 150 // every
        return agent.weights.tolist()

    assert weights(20) == weights(1000)


def test_evaluating_a_line_up_function_changes_none_of_its_policies():
    agent = Recorder(first_legal)
    result = evaluate(MultiAgentPolicy(lambda: {"X": agent, "O": agent}), TicTacToeEnv(), 2, seed=0)
    assert result.mean == {"X": 1, "O": -1}
    assert agent.stages == agent.seeds == agent.transitions == []


def test_bad_line_ups_are_refused():
    with pytest.raises(UsageError, match=r"\['X'\], but .* \['X', 'O'\]"):
        run(MultiAgentPolicy({"X": zero}), TicTacToeEnv())
    with pytest.raises(UsageError, match="has no players"):
        run(MultiAgentPolicy({"X": zero}), Count())
    with pytest.raises(UsageTypeError, match="dict of policies"):
        run(MultiAgentPolicy(lambda: [zero, zero]), TicTacToeEnv())
    with pytest.raises(UsageTypeError, match="dict by player"):
        MultiAgentPolicy([zero, zero])
    with pytest.raises(UsageError, match="Run the whole env"):
        run(zero, TicTacToeEnv().view("X"))


def test_a_team_lists_its_players_as_a_dict_does():
    line_up = {"X": RandomPolicy(), "O": RandomPolicy()}
    fixed, picking = MultiAgentPolicy(line_up), MultiAgentPolicy(lambda: line_up)
    assert picking and not list(picking)
    run(picking, TicTacToeEnv())
    for team in (fixed, picking):
        assert "X" in team and 0 not in team and len(team) == 2
        assert dict(team) == dict(team.items()) == line_up and team.values() == [*line_up.values()]
    hooks = MultiAgentHook({"O": TotalRewardPerEpisode()})
    assert list(hooks) == ["O"] and "X" not in hooks
