"""Leagues and team values: python -m benchmarks.leagues [JOB]."""

import functools
import statistics

from benchmarks.jobs import UNSEEN, experiment_of, main
from rlcore import MultiAgentPolicy, RandomPolicy, StopAfterNSteps, current_run, evaluate, run
from rlcore.algorithms import PPO, QMIX, VDN
from rlcore.envs import KuhnPokerEnv, OpenSpielEnv, TwoStepGameEnv, make_vec
from rlcore.experiments.runs.recipe import Recipe
from rlcore.games import MCTS, League, exploitability
from rlcore.hooks import DoEveryNSteps, History


def connect4(seed):
    """The share of games that the final agent wins in each seat. It draws elo-SEED.png."""
    experiment, history = experiment_of("ppo-league-connect4", seed), History(every=10_000)
    experiment.hook += history
    experiment.run(seed=seed)
    history.plot("league/elo").savefig(f"elo-{seed}.png")
    agent, shares = experiment.agent.agent, {"elo": experiment.agent.elo}
    for name, opponent, games in [("random", RandomPolicy(), 1_000), ("MCTS(25)", MCTS(25), 200)]:
        for seat in (0, 1):
            match = MultiAgentPolicy({seat: agent, 1 - seat: opponent})
            game = OpenSpielEnv("connect_four")
            returns = evaluate(match, game, games, seed=UNSEEN + seed, player=seat).returns
            shares[f"{name}, seat {seat}"] = returns.count(1) / games
    return shares


def kuhn(seed, steps=200_000):
    """The exploitability of PPO's sampled play: its mean over the second half, and its last."""
    make, results = functools.partial(KuhnPokerEnv, chance=True), {}

    def log(t, agent, env):
        current_run().log("exploitability", exploitability(agent, make()))

    for name in ("self-play", "league"):
        env = make_vec(make, 64)
        config = Recipe("ppo-league").config({"ent_coef": 0.1, "learning_rate": 1e-3}, None)
        agent = config.agent(PPO, env)
        history = History(every=1)
        trained = League(agent, every=10_000) if name == "league" else agent
        run(trained, env, StopAfterNSteps(steps), DoEveryNSteps(5_000, log) + history, seed=seed)
        rows = history.columns()
        curve = [v for n, v in zip(rows["name"], rows["value"], strict=True) if "exploit" in n]
        results |= {name: statistics.fmean(curve[len(curve) // 2 :]), f"{name}, last": curve[-1]}
    return results


def twostep(seed):
    """The greedy return after exploring at random throughout, as in QMIX's paper."""
    at_random = {"exploration_initial_eps": 1.0, "exploration_final_eps": 1.0}
    returns = {}
    for algorithm in (VDN, QMIX):
        agent = algorithm(env := TwoStepGameEnv(), **at_random)
        run(agent, env, StopAfterNSteps(10_000), seed=seed)
        returns[algorithm.__name__] = evaluate(agent, env, 1, player=0).mean
    return returns


if __name__ == "__main__":
    main({"connect4": (connect4, 2), "kuhn": (kuhn, 3), "twostep": (twostep, 3)})
