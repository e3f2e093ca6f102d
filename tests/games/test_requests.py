"""What the solvers can't honour, they say."""

import pytest
from gymnasium.spaces import Discrete

from rlcore import MultiAgentPolicy, RandomPolicy, StopAfterNEpisodes, StopAfterNSteps, fit, run
from rlcore._base.checks import MistakeError
from rlcore.algorithms import DQN
from rlcore.envs import KuhnPokerEnv, TicTacToeEnv
from rlcore.games import CFR, MCTS, League, Minimax, exploitability
from rlcore.hooks import Checkpoint, Evaluate
from rlcore.wrappers import RewardTransformedEnv, StateTransformedEnv
from tests.algorithms.entries import same_state, weights


def test_a_wrapper_that_hides_what_a_solver_sees_is_refused():
    def blind(game):
        return StateTransformedEnv(game, lambda state: 0, Discrete(1))

    with pytest.raises(MistakeError, match="CFR would see all the same.*information_state"):
        CFR(blind(KuhnPokerEnv(chance=True)))
    with pytest.raises(MistakeError, match="hides part of the game's state"):
        run(Minimax(1, lambda *_: 0), blind(TicTacToeEnv()), StopAfterNSteps(1))
    CFR(StateTransformedEnv(KuhnPokerEnv(chance=True), lambda state: 1 - state))


def test_a_solver_is_not_resumed_on_another_game(tmp_path):
    def solve(sign, steps):
        game = RewardTransformedEnv(KuhnPokerEnv(chance=True), lambda reward: sign * reward)
        fit(solver := CFR(game), game, StopAfterNSteps(steps), Checkpoint(tmp_path))
        return solver.iterations

    assert (solve(1, 2), solve(1, 4)) == (2, 4)
    with pytest.raises(MistakeError, match="another game"):
        solve(-1, 6)


def test_a_runs_seed_reaches_the_agent_in_a_search_and_an_evaluations_does_not():
    def played(*hooks):
        agent = DQN(env := TicTacToeEnv(), hidden=(4,))
        run(MCTS(2, agent), env, StopAfterNEpisodes(1), hooks, seed=0)
        return weights(agent), agent.policy.rng.random()

    assert same_state(played(), played(Evaluate(every=3, episodes=1, player="X")))


def test_mistakes_name_their_fix():
    with pytest.raises(MistakeError, match="Give League the agent"):
        League(MCTS(3, RandomPolicy()))
    team = MultiAgentPolicy(lambda env: dict.fromkeys(env.players(), RandomPolicy()))
    with pytest.raises(MistakeError, match="of a dict"):
        exploitability(team, KuhnPokerEnv(chance=True))
