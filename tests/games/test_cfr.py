"""`CFR` and `exploitability`."""

import numpy as np
import pyspiel
import pytest

from rlcore import (
    AbstractPolicy,
    MultiAgentPolicy,
    RandomPolicy,
    StopAfterNEpisodes,
    StopAfterNSteps,
    current_run,
    evaluate,
    fit,
    run,
)
from rlcore._base import limits
from rlcore._base.checks import MistakeError, UsageError
from rlcore.algorithms import DQN, PPO
from rlcore.envs import KuhnPokerEnv, OpenSpielEnv, RockPaperScissorsEnv, make, make_vec
from rlcore.games import CFR, League, exploitability
from rlcore.hooks import Checkpoint, DoEveryNSteps, Evaluate
from rlcore.wrappers import FlattenStateEnv, MaxTimeoutEnv, RewardTransformedEnv
from tests.games.parts import Gamble, Nim, Script


def kuhn():
    return KuhnPokerEnv(chance=True)


def solve(env, iterations, plus=False):
    fit(solver := CFR(env, plus), env, StopAfterNSteps(iterations))
    return solver


@pytest.mark.parametrize(
    ("build", "plus", "expected"),
    [
        (kuhn, False, [0.458333, 0.00822598, 0.000937617]),
        (kuhn, True, [0.458333, 0.0011944, 0.0000873653]),
        (lambda: OpenSpielEnv("leduc_poker"), False, [2.373611, 0.0957164, 0.0118178]),
        (lambda: OpenSpielEnv("leduc_poker"), True, [2.373611, 0.013416, 0.000257152]),
    ],
)
def test_the_known_exploitabilities(build, plus, expected):
    solver = CFR(env := build(), plus)
    found = [exploitability(solver, env)]
    for iterations in (100, 900):
        fit(solver, env, StopAfterNSteps(iterations))
        found.append(exploitability(solver, env))
    assert found == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("plus", [False, True])
@pytest.mark.parametrize(
    "name",
    [
        "kuhn_poker(players=3)",
        "liars_dice(dice_sides=3)",
        "tiny_hanabi",
        "first_sealed_auction(players=3,max_value=3)",
        "goofspiel(num_cards=3,imp_info=True)",
        "matching_pennies_3p",
        "matrix_brps",
    ],
)
def test_it_agrees_with_open_spiels_solvers(name, plus):
    game = pyspiel.load_game_as_turn_based(name)
    theirs = (pyspiel.CFRPlusSolver if plus else pyspiel.CFRSolver)(game)
    for _ in range(30):
        theirs.evaluate_and_update_policy()
    expected = pyspiel.nash_conv(game, theirs.average_policy()) / game.num_players()
    ours = solve(pyspiel.load_game(name), 30, plus)
    assert exploitability(ours, OpenSpielEnv(name)) == pytest.approx(expected, rel=1e-6, abs=1e-12)


def test_it_plays_its_mix_and_earns_the_games_value():
    solver = solve(kuhn(), 300, plus=True)
    assert solver.prob(kuhn().child(1).child(0).child(0)) == pytest.approx([2 / 3, 1 / 3], abs=0.02)
    result = evaluate(solver, KuhnPokerEnv(), 1_500, seed=0)
    assert result.mean[0] == pytest.approx(-1 / 18, abs=0.11)
    assert exploitability(solver.snapshot(), kuhn()) == pytest.approx(
        exploitability(solver, kuhn())
    )


def test_it_takes_games_with_no_keys_no_turns_or_one_agent():
    assert solve(Nim(6), 100, plus=True).prob(run_to_start(Nim(6))).argmax() == 1
    assert exploitability(solve(RockPaperScissorsEnv(), 5), RockPaperScissorsEnv()) == 0
    assert CFR(RockPaperScissorsEnv()).prob(RockPaperScissorsEnv())[1].tolist() == [1 / 3] * 3
    assert exploitability(CFR(Gamble()), Gamble()) == pytest.approx(5 - 3.5)
    solver = solve(Gamble(), 200, plus=True)
    assert solver.prob(run_to_start(make_vec(Gamble, 2))).argmax(1).tolist() == [1, 1]
    assert evaluate(solver, make_vec(Gamble, 2), 200, seed=0).mean == pytest.approx(5, abs=1.5)
    assert exploitability(CFR(Script("?0")), Script("?0")) == pytest.approx(5 / 2)


def run_to_start(env):
    env.reset()
    return env


def test_wrappers_are_part_of_the_game():
    doubled = RewardTransformedEnv(FlattenStateEnv(kuhn()), lambda reward: 2 * reward)
    assert exploitability(solve(doubled, 100), doubled) == pytest.approx(2 * 0.00822598)
    cut = MaxTimeoutEnv(Script("0?1?0"), 2)
    assert exploitability(CFR(cut), cut) == pytest.approx((0.5 + 50) / 2)


def test_fit_has_hooks_evaluations_and_exact_resume(tmp_path):
    def train(steps, *hooks):
        solver, env, seen = CFR(kuhn(), plus=True), kuhn(), []
        note = DoEveryNSteps(10, lambda t, agent, env: seen.append(exploitability(agent, env)))
        scores = Evaluate(every=10, episodes=3, player=0)
        fit(solver, env, StopAfterNSteps(steps), [note, scores, *hooks], seed=0)
        return solver.iterations, seen[-1], [record.returns for record in scores.history]

    train(15, Checkpoint(tmp_path))
    assert train(40, Checkpoint(tmp_path)) == train(40)
    assert train(40)[:2] == (40, exploitability(solve(kuhn(), 40, plus=True), kuhn()))


def test_a_game_that_was_never_reset_is_fitted_until_a_condition_holds(tmp_path):
    solver = CFR(env := Nim(5), plus=True)
    fit(solver, env, lambda agent, env: exploitability(agent, env) < 0.01, Checkpoint(tmp_path))
    assert exploitability(solver, env) < 0.01 and not hasattr(env, "stones")


class Always(AbstractPolicy):
    def __init__(self, chances):
        self.chances = chances

    def plan(self, env):
        return int(np.argmax(self.chances))

    def prob(self, env):
        return self.chances


def test_any_policy_with_prob_is_measured():
    assert exploitability(Always([0.5, 0.5]), kuhn()) == pytest.approx(11 / 24)
    assert exploitability(Always([0, 1]), kuhn()) == pytest.approx(1 / 3)
    mixed = MultiAgentPolicy({0: Always([1, 0, 0]), 1: Always([0, 1, 0])})
    assert exploitability(mixed, RockPaperScissorsEnv()) == 1
    assert exploitability(RandomPolicy(), OpenSpielEnv("kuhn_poker")) == pytest.approx(11 / 24)


@pytest.mark.parametrize("algorithm", [DQN, PPO])
def test_a_hook_measures_an_agent_without_changing_its_training(algorithm):
    def train(*hooks):
        sizes = {"n_steps": 16} if algorithm is PPO else {"learning_starts": 10}
        agent = algorithm(kuhn(), hidden=(8,), **sizes)
        run(agent, kuhn(), StopAfterNSteps(60), list(hooks), seed=0)
        return exploitability(agent, kuhn())

    seen = {}
    note = DoEveryNSteps(
        20, lambda t, agent, env: seen.update({current_run().step: exploitability(agent, env)})
    )
    assert train(note) == train() > 0
    assert list(seen) == [20, 40, 60] and seen[20] != seen[60]


def test_a_changed_env_is_walked_again():
    solver = solve(env := Gamble(), 50, plus=True)
    env.odds = 0.0
    assert exploitability(solver, env) == pytest.approx(2, abs=0.01)
    env.odds = 0.3
    assert exploitability(solver, env) == exploitability(solver, Gamble(0.3))


def test_the_walk_stops_at_the_limit_where_the_estimate_missed(monkeypatch):
    monkeypatch.setattr(limits, "TREE_POSITIONS", 57)
    with pytest.raises(UsageError, match="too large"):
        CFR(kuhn())
    monkeypatch.setattr(limits, "TREE_POSITIONS", 58)
    assert CFR(kuhn()).iterations == 0


class Peeking(KuhnPokerEnv):
    def state(self, player=None):
        return self.cards[0]


class Curious(Always):
    def prob(self, env):
        return np.eye(2)[env.state() % 2]


class Forgetful(Nim):
    def information_state(self, player):
        return 0


class Listing(Nim):
    def information_state(self, player):
        return [self.stones]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: CFR(OpenSpielEnv("chess")), "too large.*2,000,000 positions.*MCTS"),
        (lambda: CFR(OpenSpielEnv("pig")), "too large"),
        (lambda: CFR(Nim(30)), "too large"),
        (lambda: exploitability(RandomPolicy(), OpenSpielEnv("connect_four")), "too large"),
        (lambda: CFR(KuhnPokerEnv()), r"draws random.*chance=True"),
        (lambda: CFR(make("FrozenLake-v1", max_episode_steps=3)), "draws random"),
        (lambda: CFR(make("Pendulum-v1")), "Discrete actions"),
        (lambda: CFR(make_vec(Gamble, 2)), "not lanes"),
        (lambda: CFR(Forgetful()), "legal actions.*all that the player knows"),
        (lambda: CFR(Listing()), "hashable"),
        (lambda: fit(CFR(kuhn()), Nim(3), StopAfterNSteps(1)), "another game"),
        (lambda: fit(CFR(Gamble()), Gamble(0.3), StopAfterNSteps(1)), "another game"),
        (lambda: fit(CFR(kuhn()), kuhn(), StopAfterNEpisodes(1)), "fit plays none"),
        (lambda: run(solve(kuhn(), 1), OpenSpielEnv("kuhn_poker")), "another game"),
        (lambda: exploitability(kuhn(), RandomPolicy()), "swapped"),
        (lambda: exploitability(lambda env: 0, kuhn()), "prob"),
        (lambda: exploitability(Always([1, 1]), kuhn()), "adding up to 1"),
        (lambda: exploitability(Always([0, 0, 1]), Nim(4)), "legal"),
        (lambda: exploitability(Curious(None), Peeking(chance=True)), "show no more"),
    ],
)
def test_mistakes_are_named(call, message):
    with pytest.raises(MistakeError, match=message):
        call()


@pytest.mark.parametrize("steps", [0, 60, 70, 80, 90])
def test_a_league_is_as_exploitable_as_its_agent(steps):
    league = League(PPO(kuhn(), seed=0, n_steps=8, batch_size=8, n_epochs=1), every=20)
    if steps:
        run(league, kuhn(), StopAfterNSteps(steps), seed=0)
    assert exploitability(league, kuhn()) == exploitability(league.agent, kuhn())


def test_run_says_that_it_does_not_train_a_solver():
    with pytest.raises(UsageError, match=r"Train it by fit\("):
        run(CFR(kuhn()), kuhn(), StopAfterNEpisodes(1))


class Glimpse(Script):
    """Two coins are tossed, and player 0 sees one of them."""

    def __init__(self, coin):
        super().__init__("??0")
        self.coin = coin

    def chance_outcomes(self):
        return [(0, 0.5), (1, 0.5)]

    def information_state(self, player):
        return self.picks[self.coin]


def test_games_that_differ_only_in_what_is_known_are_told_apart():
    saved = solve(Glimpse(0), 1).state_dict()
    CFR(Glimpse(0)).load_state_dict(saved)
    with pytest.raises(UsageError, match="another game"):
        CFR(Glimpse(1)).load_state_dict(saved)
    with pytest.raises(UsageError, match="another game"):
        fit(CFR(Glimpse(0)), Glimpse(1), StopAfterNSteps(1))
