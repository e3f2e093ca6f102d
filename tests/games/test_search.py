"""`Minimax` and `MCTS`."""

import functools
import random
import subprocess
import sys
import types

import numpy as np
import pytest
from gymnasium.spaces import Discrete
from pettingzoo.classic.tictactoe import tictactoe

from rlcore import (
    AbstractEnv,
    AbstractPolicy,
    MultiAgentPolicy,
    RandomPolicy,
    ResetAfterNSteps,
    StopAfterNEpisodes,
    StopAfterNSteps,
    evaluate,
    run,
)
from rlcore._base.checks import MistakeError, UsageError
from rlcore.algorithms import DQN, PPO, QLearning
from rlcore.envs import (
    KuhnPokerEnv,
    OpenSpielEnv,
    RockPaperScissorsEnv,
    TicTacToeEnv,
    make,
    make_vec,
)
from rlcore.games import MCTS, League, Minimax, exploitability
from rlcore.games.positions import reseed
from rlcore.hooks import Checkpoint, Evaluate, StepsPerEpisode, TotalRewardPerEpisode
from rlcore.wrappers import MaxTimeoutEnv, StackFramesEnv
from tests.algorithms.entries import same_state, weights
from tests.games.parts import Gamble, Nim, Script

SEARCHES = [Minimax, functools.partial(MCTS, 150)]


def after(env, *moves):
    env.reset()
    return functools.reduce(lambda env, move: env.child(move), moves, env)


def test_the_package_imports_no_torch():
    code = "import sys, rlcore.games; assert not {'torch', 'pyspiel'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


@functools.cache
def worth(board):
    """To the player that is to move, by plain negamax."""
    env = TicTacToeEnv()
    env.board = board
    children = map(env.child, env.legal_action_space())
    mover = env.current_player()
    return max(c.reward(mover) if c.is_done() else -worth(c.board) for c in children)


def test_minimax_picks_only_best_moves_at_tic_tac_toe():
    rng, policy = random.Random(0), Minimax()
    for _ in range(8):
        env = after(TicTacToeEnv(), *rng.sample(range(9), 3))
        while not env.is_done():
            for move in [*np.flatnonzero(policy.prob(env)), policy.plan(env)]:
                child = env.child(move)
                got = child.reward(env.current_player()) if child.is_done() else -worth(child.board)
                assert got == worth(env.board)
            env.act(rng.choice(env.legal_action_space()))


@pytest.mark.parametrize("search", SEARCHES)
@pytest.mark.parametrize("build", [TicTacToeEnv, lambda: OpenSpielEnv("tic_tac_toe")])
def test_it_wins_at_once_and_blocks(search, build):
    policy = search()
    policy.seed(0)
    assert policy.plan(after(build(), 0, 3, 4, 5)) == 8  # Other moves win too, but later.
    assert policy.plan(after(build(), 0, 4, 1)) == 2
    assert policy.prob(after(build(), 0, 4, 1)).tolist() == np.eye(9)[2].tolist()


def test_minimax_cant_be_exploited_and_shares_among_equals():
    assert exploitability(Minimax(), Nim(7)) == 0
    assert Minimax().prob(after(Nim(8))) == pytest.approx([1 / 3] * 3)


def test_keys_let_minimax_solve_a_game_whose_tree_is_huge():
    class Keyed(Nim):
        def information_state(self, player):
            return self.stones

    assert Minimax().plan(after(Keyed(63))) == 3


def test_minimax_uses_the_movers_value_where_it_stops():
    policy = Minimax(1, lambda view: 1 if view.state() % 4 else -1)
    assert [policy.plan(after(Nim(stones))) for stones in (41, 42, 43)] == [1, 2, 3]


@pytest.mark.parametrize("wrap", [lambda env: env, lambda env: MaxTimeoutEnv(env, 9)])
@pytest.mark.parametrize("search", SEARCHES)
@pytest.mark.parametrize(("sure", "best"), [(0.2, 1), (0.8, 0)])
def test_chance_is_weighed_by_its_probabilities(search, wrap, sure, best):
    class Bet(Script):
        def reward(self, player=None):
            paid = (2 * self.picks[1] - 1 if self.picks[0] else sure) if self.is_done() else 0
            return -paid if player == 1 else paid

    result = evaluate(search(), wrap(Bet("0?")), 5, seed=0).returns[0]
    assert all((paid != sure) == best for paid in result)


def test_mcts_proves_nothing_from_a_lucky_draw_or_a_small_win():
    class Hidden(Script):  # Move 1 wins one time in five, by a draw of its own.
        def act(self, action):
            self.picks.append(action)
            self.paid = (1 if self.rng.random() < 0.2 else -1) * action

        def reward(self, player=None):
            return self.paid * (-1 if player == 1 else 1)

    class Jackpot(Nim):  # One long line, which random games miss, wins more.
        def reset(self):
            super().reset()
            self.ones = 0

        def act(self, action):
            super().act(action)
            self.ones += action == 1

        def current_player(self):
            return "a"

        def reward(self, player=None):
            return (
                self.is_terminated() * (9 if self.ones == 8 else 1) * (1 if player == "a" else -1)
            )

    assert evaluate(MCTS(60), Hidden("0"), 20, seed=0).returns[0] == [0] * 20
    assert MCTS(30).plan(after(Jackpot(8), *[1] * 6)) == 1


def test_a_player_may_move_twice_running():
    assert evaluate(Minimax(), Script("0011"), 1).mean[0] == 1122


def test_mcts_beats_random_play_at_connect_four():
    match = MultiAgentPolicy({0: RandomPolicy(), 1: MCTS(200)})
    assert evaluate(match, OpenSpielEnv("connect_four"), 3, seed=0).mean[1] == 1


@pytest.mark.parametrize(("odds", "best"), [(0.6, "roll"), (0.0, "keep")])
def test_mcts_plays_a_single_agents_env_and_its_lanes(odds, best):
    policy = MCTS(100)
    policy.seed(0)
    assert policy.plan(after(Gamble(odds))) == best
    mean = evaluate(policy, make_vec(lambda: Gamble(odds), 2), 6, seed=0).mean
    assert mean > 2 if odds else mean == 2


def test_mcts_plays_gymnasium_and_three_players():
    assert evaluate(MCTS(20), make("CartPole-v1", max_episode_steps=25), 1, seed=0).mean == 25
    assert evaluate(MCTS(60), OpenSpielEnv("catch"), 3, seed=0).mean == {0: 1}
    assert len(evaluate(MCTS(2), OpenSpielEnv("pig", players=3, winscore=6), 1, seed=0).mean) == 3


class Guess(AbstractEnv):
    """Pays for calling a coin that is tossed afterwards."""

    def __init__(self, is_own):
        self.own = random.Random(0) if is_own else None

    def reset(self):
        self.paid = None

    def act(self, action):
        self.paid = float(action == ((self.own or self.rng).random() < 0.5))

    def state(self):
        return 0

    def reward(self):
        return self.paid

    def is_terminated(self):
        return self.paid is not None

    def state_space(self):
        return Discrete(1)

    def action_space(self):
        return Discrete(2)


@pytest.mark.parametrize("is_own", [False, True])
def test_search_cant_see_the_envs_next_draws(is_own):
    assert evaluate(MCTS(4), Guess(is_own), 200, seed=0).mean == pytest.approx(0.5, abs=0.12)


@pytest.mark.parametrize("name", ["FrozenLake-v1", "LunarLander-v3"])
def test_a_copy_of_a_gymnasium_env_is_reseeded_in_mid_episode(name):
    def nexts(seed):
        twin = env.copy()
        reseed(twin, seed)
        return np.ravel(twin.child(2).state()).tolist()

    env = make(name)
    env.seed(0)
    env.reset()
    env.act(0)
    assert nexts(0) == nexts(0)
    assert any(nexts(seed) != nexts(0) for seed in range(1, 8))


class Guide(AbstractPolicy):
    def prob(self, env):
        return env.legal_action_space_mask() / env.legal_action_space_mask().sum()

    def value(self, stones):
        return 1.0 if stones % 4 else -1.0


def test_an_agents_values_and_priors_guide_the_search():
    class Stubborn(Guide):
        value = None

        def prob(self, env):
            return np.eye(3)[min(env.state(), 2) - 1]

    assert [MCTS(12, Guide()).plan(after(Nim(n))) for n in (101, 102, 103)] == [1, 2, 3]
    assert MCTS(1, Stubborn()).plan(after(Nim(99))) == 2
    assert MCTS(60, Stubborn()).plan(after(Nim(3))) == 3


@pytest.mark.parametrize("algorithm", [DQN, PPO])
def test_a_built_in_agent_guides_the_search_and_is_not_changed(algorithm, monkeypatch):
    agent = algorithm(TicTacToeEnv(), hidden=(8,), seed=0)
    before = repr(agent.state_dict())
    monkeypatch.setattr("rlcore.games.mcts._SearchTree._play_out", None)
    assert MCTS(80, agent).snapshot().plan(after(TicTacToeEnv(), 0, 3, 1, 4)) == 2
    evaluate(MCTS(5, agent), TicTacToeEnv(), 1, seed=0)
    assert repr(agent.state_dict()) == before


@pytest.mark.parametrize("build", [lambda: Nim(5), lambda: make_vec(lambda: Nim(5), 3)])
def test_a_guide_learns_from_the_moves_of_the_search(build):
    agent = QLearning(Nim(5), learning_rate=1.0)
    run(MCTS(30, agent), build(), StopAfterNEpisodes(9), seed=0)
    assert agent.action_values(5, [1, 1, 1])[0] > 0.9


def test_a_guides_training_is_resumed_and_untouched_by_evaluation(tmp_path):
    def trained(steps, *hooks):
        agent = DQN(Nim(), hidden=(4,), learning_starts=4, batch_size=4)
        run(MCTS(3, agent), Nim(), StopAfterNSteps(steps), hooks, seed=0)
        assert agent.policy.learner.updates
        return weights(agent)

    trained(13, Checkpoint(tmp_path), Evaluate(every=8, episodes=1))
    assert same_state(trained(24, Checkpoint(tmp_path), Evaluate(every=8, episodes=1)), trained(24))


def test_a_guide_that_learns_only_from_its_own_moves_must_be_fixed():
    agent = PPO(Nim(), hidden=(4,), seed=0)
    for guide in (agent, League(agent)):
        with pytest.raises(UsageError, match=r"own moves.*snapshot"):
            run(MCTS(2, guide), Nim())
    run(MCTS(2, agent.snapshot(greedy=False)), Nim())
    run(MCTS(2, agent), Nim(), learn=False)
    assert agent.policy.learner.steps == 0


def test_a_guide_that_was_trained_with_masks_still_gives_its_values(monkeypatch):
    run(agent := QLearning(Nim(5), learning_rate=1.0), Nim(5), StopAfterNEpisodes(5), seed=0)
    guide = types.SimpleNamespace(prob=agent.prob, value=agent.value)
    monkeypatch.setattr("rlcore.games.mcts._SearchTree._play_out", None)
    assert MCTS(40, guide).plan(after(Nim(5))) == 1


def test_a_guide_with_a_memory_is_refused():
    with pytest.raises(UsageError, match="has a memory"):
        evaluate(MCTS(2, PPO(Nim(), hidden=(4,), memory="gru")), Nim(), 1)


class NowOrLater(Script):
    """Player 0 takes 1 and ends the game, or waits. Its third wait pays 10."""

    def __init__(self):
        super().__init__("0000")

    def reward(self, player=None):
        paid = 1 if 0 in self.picks else 10 * (len(self.picks) == 3)
        return -paid if player == 1 else paid

    def is_terminated(self, player=None):
        return 0 in self.picks or len(self.picks) == 3


@pytest.mark.parametrize("search", [*SEARCHES, lambda: Minimax(2, lambda view: 10)])
@pytest.mark.parametrize("build", [NowOrLater, lambda: make_vec(NowOrLater, 2)])
@pytest.mark.parametrize(("limit", "best"), [(2, 1), (3, 10)])
def test_it_plans_within_the_steps_that_the_run_allows(search, build, limit, best):
    totals = TotalRewardPerEpisode(player=0)
    run(search(), build(), StopAfterNEpisodes(4), totals, ResetAfterNSteps(limit), seed=0)
    assert set(totals.rewards) == {best}
    assert evaluate(search(), build(), 2, seed=0, max_episode_steps=limit).mean[0] == best


def test_a_reset_condition_that_it_cant_foresee_is_refused():
    with pytest.raises(UsageError, match="can't foresee.*is_truncated"):
        run(MCTS(5), Nim(), reset_condition=lambda agent, env: env.stones < 5)


@pytest.mark.parametrize("search", [lambda: Minimax(2), lambda: MCTS(5)])
def test_a_search_resumes_exactly_and_evaluation_changes_nothing(search, tmp_path):
    def lengths(steps, *hooks):
        env, hook = OpenSpielEnv("pig", winscore=8), StepsPerEpisode()
        run(search(), env, StopAfterNSteps(steps), [hook, *hooks], seed=0)
        return hook.steps, env.spiel_state.history()

    lengths(7, Checkpoint(tmp_path), Evaluate(every=15, episodes=1))
    assert lengths(30, Checkpoint(tmp_path), Evaluate(every=15, episodes=1)) == lengths(30)


def test_prob_changes_nothing_and_foretells_the_plan():
    policy, env = MCTS(3), after(TicTacToeEnv())
    policy.seed(0)
    for _ in range(5):
        assert policy.prob(env).argmax() == policy.prob(env).argmax() == policy.plan(env)


class FaceDown(Script):
    """Nobody sees the first card until the end."""

    def reward(self, player=None):
        return self.is_terminated() * self.total() * (-1 if player == 1 else 1)

    def information_state(self, player):
        return tuple(self.picks[1:])


class Secretive(Nim):
    perfect_information = False


@pytest.mark.parametrize("search", SEARCHES)
@pytest.mark.parametrize(
    "build",
    [
        KuhnPokerEnv,
        lambda: StackFramesEnv(KuhnPokerEnv(chance=True), 2),
        lambda: OpenSpielEnv("phantom_ttt"),
        lambda: OpenSpielEnv("blackjack"),
        RockPaperScissorsEnv,
        lambda: MaxTimeoutEnv(FaceDown("?01"), 5),
        Secretive,
    ],
)
def test_hidden_information_is_refused_before_the_first_step(search, build):
    with pytest.raises(UsageError, match="hidden information.*CFR"):
        run(search(), build(), hook=(steps := StepsPerEpisode()))
    assert not steps.steps


def test_it_searches_a_pettingzoo_game():
    assert evaluate(MCTS(3), tictactoe.env(), 1, seed=0).lengths[0] >= 5


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: run(Minimax(), Nim(loser_pays=0)), "zero-sum.*Use MCTS"),
        (lambda: run(Minimax(), Gamble()), "two players.*Use MCTS"),
        (lambda: run(Minimax(), OpenSpielEnv("connect_four")), "too large.*depth=.*MCTS"),
        (lambda: run(Minimax(), OpenSpielEnv("pig")), "too large.*depth=.*MCTS"),
        (lambda: run(MCTS(5), make("Pendulum-v1")), "Discrete actions"),
        (lambda: run(Minimax(1, lambda view: np.nan), Nim()), "value must be"),
        (lambda: MCTS(5).plan(after(Script())), "No one player is to move"),
        (lambda: MCTS(0), "simulations"),
        (lambda: MCTS(5, agent=len), "prob"),
        (lambda: Minimax(0), "depth"),
        (lambda: Minimax(value=len), "give a depth"),
    ],
)
def test_mistakes_are_named(call, message):
    with pytest.raises(MistakeError, match=message):
        call()


class Doors(AbstractEnv):
    """A prize is behind a door. Nobody sees which, unless it is `shown` or drawn `late`."""

    def __init__(self, shown=False, late=None):
        self.shown, self.late = shown, late

    def reset(self):
        self.door, self.pick = int(self.rng.integers(4)), None

    def act(self, action):
        self.pick = action
        self.door = self.late(self) if self.late else self.door

    def state(self):
        return self.door if self.shown else 4

    def reward(self):
        return float(self.pick == self.door)

    def is_terminated(self):
        return self.pick is not None

    def state_space(self):
        return Discrete(5)

    def action_space(self):
        return Discrete(4)


def test_what_reset_hides_from_everyone_is_a_secret():
    with pytest.raises(UsageError, match=r"hidden information.*reset\(\) drew"):
        evaluate(MCTS(20), Doors(), 1)
    assert evaluate(MCTS(20), Doors(shown=True), 5, seed=0).mean == 1
    for late in (lambda env: int(env.rng.integers(4)), lambda env: random.randrange(4)):
        assert evaluate(MCTS(8), Doors(late=late), 30, seed=0).mean < 0.6
