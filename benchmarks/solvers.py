"""Search and CFR, beside OpenSpiel's own: the figures in docs/scores.md. Times are CPU time.

python -m benchmarks.solvers [cfr] [agreement] [minimax] [mcts]
"""

import statistics
import sys
import time

import numpy as np
import pyspiel
from open_spiel.python.algorithms import mcts

from rlcore import MultiAgentPolicy, RandomPolicy, StopAfterNSteps, evaluate, fit
from rlcore.envs import OpenSpielEnv, TicTacToeEnv
from rlcore.games import CFR, MCTS, Minimax, exploitability


def ours(name, iterations, plus):
    env = OpenSpielEnv(name)
    fit(solver := CFR(env, plus), env, StopAfterNSteps(iterations))
    return lambda: exploitability(solver, env)


def theirs(name, iterations, plus):
    game = pyspiel.load_game_as_turn_based(name)
    solver = (pyspiel.CFRPlusSolver if plus else pyspiel.CFRSolver)(game)
    for _ in range(iterations):
        solver.evaluate_and_update_policy()
    return lambda: pyspiel.nash_conv(game, solver.average_policy()) / game.num_players()


def cfr(rounds=3):
    """1,000 iterations on Leduc poker, with loading the game and building the tree."""
    times = {ours: [], theirs: []}
    for _ in range(rounds):
        for solve, seconds in times.items():
            start = time.process_time()
            measure = solve("leduc_poker", 1_000, False)
            seconds.append(time.process_time() - start)
            print(f"{solve.__name__:6} {seconds[-1]:6.2f} s, exploitability {measure():.7f}")
    print(f"{statistics.median(times[theirs]) / statistics.median(times[ours]):.1f} times as fast")


def agreement():
    for name in (
        "kuhn_poker(players=3)",
        "kuhn_poker(players=4)",
        "liars_dice(dice_sides=4)",
        "goofspiel(num_cards=4,imp_info=True)",
        "first_sealed_auction(players=3,max_value=4)",
    ):
        for plus in (False, True):
            both = (solve(name, 100, plus)() for solve in (ours, theirs))
            print(f"{name:45} CFR{'+' * plus:1}", *(f"{value:.9g}" for value in both))


def play(policy, opponent, env, games):
    """The policy's wins, draws and losses, over as many games from each seat."""
    returns = []
    for seed, (own, other) in enumerate([env.players(), env.players()[::-1]]):
        match = MultiAgentPolicy({own: policy, other: opponent})
        returns += evaluate(match, env, games // 2, seed=seed, player=own).returns
    return "{} wins, {} draws, {} losses".format(*map(returns.count, (1, 0, -1)))


def minimax():
    """Every line of tic-tac-toe: each move that Minimax might make, against each reply."""
    policy, start = Minimax(), time.process_time()

    def worst(env, player, known):
        if env.is_done():
            return env.reward(player)
        if env.board not in known:
            is_own = env.current_player() == player
            moves = np.flatnonzero(policy.prob(env) if is_own else env.legal_action_space_mask())
            known[env.board] = min(worst(env.child(int(move)), player, known) for move in moves)
        return known[env.board]

    for player in "XO":
        print(f"Minimax's worst result as {player}:", worst(TicTacToeEnv(), player, {}))
    print(f"{time.process_time() - start:.0f} s")


def monte_carlo(games=100, simulations=200):
    env, rng, seconds = OpenSpielEnv("connect_four"), np.random.RandomState(0), []
    game = env.spiel_state.get_game()
    bot = mcts.MCTSBot(game, 2, simulations, mcts.RandomRolloutEvaluator(1, rng), random_state=rng)

    def open_spiels(view):
        start = time.process_time()
        action = bot.step(view.spiel_state)
        seconds.append(time.process_time() - start)
        return int(action)

    print("MCTS against random play:", play(MCTS(simulations), RandomPolicy(), env, games))
    start = time.process_time()
    print("MCTS against MCTSBot:", play(MCTS(simulations), open_spiels, env, games))
    own = time.process_time() - start - sum(seconds)
    print(f"A move: {own / len(seconds) * 1e3:.0f} ms, and the bot's {np.mean(seconds) * 1e3:.0f}")


if __name__ == "__main__":
    parts = {"cfr": cfr, "agreement": agreement, "minimax": minimax, "mcts": monte_carlo}
    for part in sys.argv[1:] or parts:
        parts[part]()
