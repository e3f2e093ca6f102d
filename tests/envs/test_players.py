"""Several players: the built-in games, views, and PettingZoo both ways."""

import functools
import itertools

import numpy as np
import pytest
from gymnasium.spaces import Discrete
from pettingzoo import ParallelEnv
from pettingzoo.utils import parallel_to_aec

from rlcore import RandomPolicy, StopAfterNEpisodes, run
from rlcore._base import trees
from rlcore._base.checks import UsageError
from rlcore.envs import (
    FULL_ACTION_SET,
    SEQUENTIAL,
    SIMULTANEOUS,
    IllegalActionError,
    KuhnPokerEnv,
    RockPaperScissorsEnv,
    TicTacToeEnv,
    TwoStepGameEnv,
    as_env,
    check_env,
    to_pettingzoo,
)
from rlcore.wrappers import MaxTimeoutEnv, RewardOverriddenEnv
from tests.envs import zoo
from tests.envs.toys import Shifts, pick, play, started

GAMES = [TicTacToeEnv, KuhnPokerEnv, RockPaperScissorsEnv, TwoStepGameEnv, Shifts]


def after(env, *actions):
    return functools.reduce(lambda env, action: env.child(action), actions, env)


def test_tic_tac_toes_tree():
    known = {}

    def walk(env):
        """X's wins, O's wins and draws from here, and the value for X."""
        if env.board not in known:
            if env.is_done():
                value = env.reward("X")
                known[env.board] = np.array([value > 0, value < 0, value == 0], int), value
            else:
                counts, values = zip(
                    *map(walk, map(env.child, env.legal_action_space())), strict=True
                )
                known[env.board] = (
                    sum(counts),
                    (max if env.current_player() == "X" else min)(values),
                )
        return known[env.board]

    counts, value = walk(TicTacToeEnv())
    assert (len(known), counts.tolist(), value) == (5478, [131_184, 77_904, 46_080], 0)


def kuhn_tree(env):
    if env.is_done():
        return env.reward(0)
    return env.current_player(), env.state(), [kuhn_tree(env.child(action)) for action in (0, 1)]


def kuhn_value(trees, bets):
    """The first player's value if `bets(player, state)` is the chance of action 1."""

    def value(node):
        if not isinstance(node, tuple):
            return node
        chance = bets(*node[:2])
        return (1 - chance) * value(node[2][0]) + chance * value(node[2][1])

    return np.mean([value(tree) for tree in trees])


def kuhn_best_responses(bets):
    """The game's value under `bets`, and what each player gets at best against it."""
    deals = [kuhn_tree(KuhnPokerEnv(deal)) for deal in itertools.permutations(range(3), 2)]
    best = []
    for me, sign, places in ((0, 1, (0, 3)), (1, -1, (1, 2))):
        states = [9 * card + place for card in range(3) for place in places]
        plans = (dict(zip(states, p, strict=True)) for p in itertools.product((0, 1), repeat=6))
        best += [
            max(
                sign
                * kuhn_value(
                    deals, lambda p, s, plan=plan, me=me: plan[s] if p == me else bets(p, s)
                )
                for plan in plans
            )
        ]
    return kuhn_value(deals, bets), best


def test_kuhn_pokers_value_and_the_uniform_policys_nash_conv():
    bets = {"": (0, 0, 0), "0": (1 / 3, 0, 1), "1": (0, 1 / 3, 1), "01": (0, 1 / 3, 1)}
    value, best = kuhn_best_responses(lambda p, s: bets[KuhnPokerEnv.HISTORIES[s % 9]][s // 9])
    assert [value, *best] == pytest.approx([-1 / 18, -1 / 18, 1 / 18])
    assert sum(kuhn_best_responses(lambda p, s: 0.5)[1]) == pytest.approx(11 / 12)


def test_kuhn_poker_deals_every_hand_from_its_seed():
    assert len({tuple(started(KuhnPokerEnv(), seed=seed).cards) for seed in range(60)}) == 6
    with pytest.raises(UsageError, match="two different cards"):
        KuhnPokerEnv((1, 1))


def test_the_simultaneous_games_payoffs():
    paid = [
        [RockPaperScissorsEnv().child({0: a, 1: b}).reward(0) for b in range(3)] for a in range(3)
    ]
    assert paid == [[0, -1, 1], [1, 0, -1], [-1, 1, 0]]
    for branch, table in enumerate([[[7, 7], [7, 7]], [[0, 1], [1, 8]]]):
        for a, b in itertools.product((0, 1), repeat=2):
            env = after(TwoStepGameEnv(), {0: branch, 1: a}, {0: a, 1: b})
            assert env.is_done() and env.reward() == {0: table[a][b], 1: table[a][b]}


@pytest.mark.parametrize(
    ("env", "action"),
    [
        (after(TicTacToeEnv(), 4), 4),
        (after(KuhnPokerEnv(), 0, 0), 0),
        (RockPaperScissorsEnv(), {0: 3, 1: 0}),
        (RockPaperScissorsEnv(), 1),
        (after(RockPaperScissorsEnv(), {0: 0, 1: 0}), {0: 0, 1: 0}),
        (TwoStepGameEnv(), {0: -1, 1: 0}),
        (after(TwoStepGameEnv(), *[{0: 0, 1: 0}] * 2), {0: 0, 1: 0}),
    ],
)
def test_the_games_refuse_illegal_moves(env, action):
    with pytest.raises(IllegalActionError):
        env.act(action)


@pytest.mark.parametrize("game", GAMES[:4])
@pytest.mark.parametrize("query", ["state", "reward", "view"])
def test_an_unknown_player_is_named(game, query):
    with pytest.raises(UsageError, match="has no player 'Z'"):
        getattr(game(), query)("Z")


def test_the_losers_view_is_terminal_and_its_own():
    view = after(TicTacToeEnv(), 0, 3, 1, 4, 2).view("O")
    assert (view.player, view.reward(), view.is_terminated(), view.players()) == ("O", -1, True, ())
    assert view.state().nonzero()[0].tolist() == [3, 4, 9, 10, 11]


def test_a_view_adds_up_the_rewards_between_turns():
    env = RewardOverriddenEnv(TicTacToeEnv(), lambda view: 9 - view.board.count("."))
    assert [after(env, *range(n)).view("X").reward() for n in range(4)] == [0, 1, 3, 3]


def test_a_view_moves_only_on_its_turn():
    env = TicTacToeEnv()
    assert env.view("X").child(4).game.board == "....X...." and env.board == "." * 9
    with pytest.raises(UsageError, match="can't drive the game"):
        env.view("O").act(0)


def test_a_waiting_player_that_is_cut_off_has_no_mask():
    env = started(MaxTimeoutEnv(zoo.connect_four(), 1), steps=1)
    assert not env.legal_action_space_mask("player_0").any()
    view = env.view("player_0")
    assert view.legal_action_space_mask().all() and view.legal_action_space() == [*range(7)]


@pytest.mark.parametrize("game", GAMES)
def test_our_games_pass_both_checkers_and_come_back_unchanged(game):
    check_env(game(), steps=30)
    zoo.pettingzoo_check(to_pettingzoo(game()))
    ours, back, rng = (
        started(game()),
        started(as_env(to_pettingzoo(game()))),
        np.random.default_rng(0),
    )
    while not ours.is_done():
        action, present = pick(ours, rng), ours.active_players()
        ours.act(action)
        back.act(action)
        assert back.active_players() == ours.active_players()
        for p in present:
            assert trees.same((ours.state(p), ours.reward(p)), (back.state(p), back.reward(p)))


def test_a_mask_in_the_infos_shows_before_a_reset():
    assert as_env(to_pettingzoo(TicTacToeEnv())).action_style is FULL_ACTION_SET


def test_connect_four_comes_in_with_its_masks():
    env = as_env(zoo.connect_four())
    assert env.players() == ("player_0", "player_1") and env.action_style is FULL_ACTION_SET
    assert env.dynamic_style is SEQUENTIAL and not hasattr(env, "global_state")
    with pytest.raises(UsageError, match=r"call reset\(\) first"):
        env.state("player_0")
    assert after(started(env), *[0] * 6).legal_action_space() == [1, 2, 3, 4, 5, 6]
    won = after(env, 0, 1, 0, 1, 0, 1, 0)
    assert won.is_terminated() and [won.view(p).reward() for p in env.players()] == [1, -1]
    assert won.state("player_1")["observation"].sum(axis=(0, 1)).tolist() == [3, 4]
    check_env(env, steps=40)


def test_spread_comes_in_with_its_global_state():
    env = started(as_env(zoo.spread(max_cycles=4)), steps=4)
    assert env.dynamic_style is SIMULTANEOUS and env.global_state().shape == (54,)
    assert env.is_truncated() and env.is_done() and not env.is_terminated()
    check_env(env, steps=10)
    zoo.pettingzoo_check(to_pettingzoo(env))


def test_both_forms_of_spread_pay_the_same():
    at_once, in_turns = (
        started(as_env(f(max_cycles=2))) for f in (zoo.spread, zoo.spread_in_turns)
    )
    for _ in range(2):
        at_once.act(dict.fromkeys(at_once.players(), 1))
        for _ in range(3):
            in_turns.act(1)
        for p in at_once.players():
            assert in_turns.view(p).reward() == at_once.reward(p)
    assert in_turns.is_done()


class Visitor(ParallelEnv):
    """A plays five steps. B is reported at step 2, already done."""

    metadata, render_mode, possible_agents = {"name": "visitor"}, None, ["A", "B"]

    def observation_space(self, agent):
        return Discrete(9)

    action_space = observation_space

    def reset(self, seed=None, options=None):
        self.t, self.agents = 0, ["A"]
        return {"A": 0}, {"A": {}}

    def step(self, actions):
        assert [*actions] == ["A"]
        self.t += 1
        ends = {"A": self.t == 5} | ({"B": True} if self.t == 2 else {})
        self.agents = ["A"] * (self.t < 5)
        states, rewards, cuts, infos = (dict.fromkeys(ends, v) for v in (self.t, 1, False, {}))
        return states, rewards, ends, cuts, infos


@pytest.mark.parametrize(
    ("build", "expected"),
    [
        (Visitor, {"A": 5}),
        (lambda: Shifts(A=(0, 2), B=(0, 5)), {"A": 2, "B": 5}),
        (lambda: to_pettingzoo(Shifts()), {"a": 2, "b": 5, "c": 1}),
        (lambda: parallel_to_aec(to_pettingzoo(Shifts(A=(0, 2), B=(0, 5)))), {"A": 2, "B": 5}),
    ],
)
def test_players_that_join_late_or_leave_early_move_only_while_in_the_game(build, expected):
    moves = []
    run(lambda view: moves.append(view.player) or 0, build(), StopAfterNEpisodes(2))
    assert {player: moves.count(player) / 2 for player in moves} == expected


def test_a_game_that_only_inherits_its_players_keeps_views_right():
    class Loud(TicTacToeEnv):
        def act(self, action):
            super().act(action)

    assert after(Loud(), 0, 3, 1, 4, 2).view("X").reward() == 1
    assert trees.same(play(Loud(), 20), play(TicTacToeEnv(), 20))
    run(RandomPolicy(), Loud())


def test_an_exported_game_has_a_space_for_its_global_state():
    env = to_pettingzoo(TwoStepGameEnv())
    space = env.state_space
    env.reset()
    assert env.state() in space and not hasattr(to_pettingzoo(TicTacToeEnv()), "state_space")
