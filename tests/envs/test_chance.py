"""Chance turns, with everything else."""

import numpy as np
import pytest
from gymnasium.spaces import Discrete

from rlcore import (
    AbstractHook,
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
from rlcore._base.checks import UsageError
from rlcore.algorithms import QLearning
from rlcore.envs import (
    CHANCE,
    EnvCheckError,
    KuhnPokerEnv,
    OpenSpielEnv,
    check_env,
    make_vec,
    to_gymnasium,
    to_pettingzoo,
)
from rlcore.games import CFR, MCTS, Minimax, exploitability
from rlcore.hooks import Checkpoint, Evaluate, MultiAgentHook, TotalRewardPerEpisode
from rlcore.wrappers import (
    AbstractEnvWrapper,
    FlattenStateEnv,
    MaxTimeoutEnv,
    RewardTransformedEnv,
    StackFramesEnv,
    StateTransformedEnv,
)
from tests.games.parts import Gamble, Nim, Script


class Watcher(AbstractHook):
    def __init__(self):
        self.totals, self.returns, self.paid = [], [], []

    def pre_episode(self, agent, env):
        self.paid.append(0)

    def pre_act(self, agent, env, action):
        assert env.current_player() is not CHANCE

    def post_act(self, agent, env):
        self.paid[-1] += env.reward(0)

    def post_episode(self, agent, env):
        self.totals.append(env.total())
        self.returns.append(current_run().finished[0].total_reward)


class Counting(AbstractEnvWrapper):
    acts = 0

    def act(self, action):
        assert self.env.current_player() is not CHANCE
        self.acts += 1
        self.env.act(action)


class Subclass(Script):
    def reset(self):
        super().reset()
        assert not self.picks

    def act(self, action):
        before = len(self.picks)
        super().act(action)
        assert len(self.picks) == before + 1

    def reward(self, player=None):
        return super().reward(player) + 0


BUILDS = [
    Script,
    Subclass,
    lambda turns: Counting(Script(turns)),
    lambda turns: RewardTransformedEnv(StackFramesEnv(Counting(Script(turns)), 2), float),
]


@pytest.mark.parametrize("turns", ["??0??1?0?", "01", "?10", "0?1???", "1?1?0"])
@pytest.mark.parametrize("build", BUILDS)
def test_every_reward_is_paid_once_and_chance_is_no_step(build, turns):
    seats, watcher = {0: TotalRewardPerEpisode(), 1: TotalRewardPerEpisode()}, Watcher()
    env, steps = build(turns), 8 * len(turns.replace("?", ""))
    run(RandomPolicy(), env, StopAfterNSteps(steps), [watcher, MultiAgentHook(seats)], seed=0)
    assert len(watcher.totals) == 8
    assert watcher.paid == seats[0].rewards == watcher.totals
    assert watcher.returns == [{0: total, 1: -total} for total in watcher.totals]
    assert seats[1].rewards == [-total for total in watcher.totals]
    check_env(env, steps=20)


def test_a_policy_is_paid_all_since_its_move():
    class Learner(AbstractPolicy):
        def __init__(self):
            self.got = []

        def plan(self, env):
            return 0

        def post_act(self, env):
            self.got.append(env.reward())

    first, env = Learner(), Script("0??1?0?")
    run(MultiAgentPolicy({0: first, 1: RandomPolicy()}), env, seed=0)
    assert first.got == [env.total() % 10**5, env.total() // 10**5 * 10**5]


def test_by_hand_a_game_shows_each_turn_and_what_it_paid():
    env = Script("?0?")
    run(RandomPolicy(), env, seed=0)
    env.reset()
    assert env.current_player() is CHANCE
    paid = []
    for action in (1, 0, 1):
        env.act(action)
        paid.append(env.reward(0))
    assert paid == [2, 10, 200]
    assert (env.view(0).reward(), env.view(1).reward()) == (210, -212)


def test_outcomes_come_with_their_probabilities_from_the_seed():
    def firsts(seed):
        watcher = run(RandomPolicy(), Script("?0"), StopAfterNEpisodes(800), Watcher(), seed=seed)
        return [total % 10 - 1 for total in watcher.totals]

    assert firsts(0) == firsts(0) != firsts(1)
    assert np.mean(firsts(2)) == pytest.approx(0.75, abs=0.06)


def test_a_time_limit_counts_moves_and_a_state_wrapper_sees_no_chance_turn():
    seen = []
    inner = StateTransformedEnv(Script(), lambda state: seen.append(state) or np.float32([state]))
    assert evaluate(RandomPolicy(), MaxTimeoutEnv(inner, 2), 3).lengths == [2, 2, 2]
    assert {2, 5} <= set(seen) <= {2, 5, 7}


def test_an_agent_can_be_built_on_a_wrapped_game_that_waits_for_its_deal():
    env = FlattenStateEnv(KuhnPokerEnv(chance=True))
    assert env.state_space().shape == (27,)


@pytest.mark.parametrize("workers", [None, False, 1])
def test_a_single_agent_learns_from_chances_rewards_on_lanes_too(workers):
    class Local(Gamble):  # It travels to a worker by value.
        def act(self, action):
            super().act(action)

        def reward(self):
            return self.paid

    env = Local() if workers is None else make_vec(Local, 4, processes=workers)
    with env:
        result = evaluate(lambda env: "roll", env, 400, seed=0)
    assert set(result.lengths) == {2} and set(result.returns) == {0, 10, 20}
    assert result.mean == pytest.approx(5, abs=1.2)


def test_q_learning_finds_the_mean_of_a_roll():
    class Numbered(Gamble):
        def act(self, action):
            super().act(action if self.rolling else ["keep", "roll"][action])

        def action_space(self):
            return Discrete(2)

    agent = QLearning(Numbered(0.5), seed=0, learning_rate=0.05, exploration_steps=1_000)
    run(agent, Numbered(0.5), StopAfterNSteps(1_500), seed=0)
    assert [agent.predict(0), agent.predict(1)] == [1, 1]


def test_the_exports_take_the_chance_turns():
    exported, total = to_pettingzoo(game := Script()), 0
    exported.reset(seed=0)
    for player in exported.agent_iter():
        _, reward, over, *_ = exported.last()
        total += reward * (player == 0)
        exported.step(None if over else 1)
    assert total == game.total()
    single = to_gymnasium(Gamble(1.0))
    single.reset(seed=0)
    assert single.step(1)[:3] == (1, 10.0, False)


@pytest.mark.filterwarnings("ignore::UserWarning:pettingzoo", "ignore::DeprecationWarning")
def test_pettingzoo_accepts_a_game_with_chance():
    from pettingzoo.test import api_test

    api_test(to_pettingzoo(OpenSpielEnv("leduc_poker")), 50)


@pytest.mark.parametrize("stop", [4, 5, 9])
@pytest.mark.parametrize(
    "build",
    [
        Script,
        Gamble,
        lambda: MaxTimeoutEnv(KuhnPokerEnv(chance=True), 2),
        lambda: OpenSpielEnv("leduc_poker"),
        lambda: OpenSpielEnv("negotiation"),
        lambda: make_vec(lambda: OpenSpielEnv("goofspiel", num_cards=4), 2),
    ],
)
def test_a_run_with_evaluations_and_a_resume_is_the_plain_run(build, stop, tmp_path):
    def returns(steps, *hooks):
        hook = TotalRewardPerEpisode()
        run(RandomPolicy(), build(), StopAfterNSteps(steps), [hook, *hooks], seed=3)
        return hook.rewards

    returns(stop, Evaluate(every=3, episodes=1), Checkpoint(tmp_path))
    assert returns(40, Evaluate(every=3, episodes=1), Checkpoint(tmp_path)) == returns(40)


class Natural(Script):
    """A quarter of the deals end the game, and pay 1. In the others, action 0 is the only one."""

    def __init__(self):
        super().__init__("?00")

    def is_terminated(self, player=None):
        return self.picks[:1] == [0] or len(self.picks) == 2

    def legal_action_space(self, player=None):
        return [] if self.is_terminated() else [0]

    def state(self, player=None):
        return 2 if self.is_terminated() else 1

    def information_state(self, player):
        return 0


@pytest.mark.parametrize(
    "build",
    [
        Natural,
        lambda: make_vec(Natural, 3),
        lambda: MaxTimeoutEnv(Natural(), 5),
        lambda: to_pettingzoo(Natural()),
    ],
)
def test_a_game_that_chance_ends_before_any_move_counts_and_takes_a_pass(build):
    result = evaluate(RandomPolicy(), build(), 200, seed=0)
    assert set(result.returns[0]) == {1, 12} and set(result.lengths) == {1}
    assert result.mean[0] == pytest.approx(0.25 * 1 + 0.75 * 12, abs=1)


def test_such_a_game_is_checked_solved_searched_and_resumed(tmp_path):
    def returns(policy, steps, *hooks):
        hook = TotalRewardPerEpisode(player=0)
        run(policy, Natural(), StopAfterNSteps(steps), [hook, *hooks], seed=0)
        return hook.rewards

    check_env(Natural())
    fit(solver := CFR(Natural()), Natural(), StopAfterNSteps(1))
    assert exploitability(solver, Natural()) == exploitability(RandomPolicy(), Natural()) == 0
    returns(solver, 7, Checkpoint(tmp_path))
    whole = returns(solver, 20, Checkpoint(tmp_path))
    assert whole == returns(MCTS(3), 20) == returns(Minimax(), 20) and set(whole) == {1, 12}


def test_the_pass_shows_the_state_that_the_game_ended_in():
    seen = set()
    run(lambda view: seen.add(view.state()) or 0, Natural(), StopAfterNEpisodes(30), seed=0)
    assert seen == {1, 2}


@pytest.mark.parametrize(
    "outcomes", [[], [0, 1], [(0, 0.5)], [(0, 2), (1, -1)], [(0, np.nan)], None, [(0, "x")]]
)
def test_bad_outcomes_are_named(outcomes):
    class Bad(Script):
        def chance_outcomes(self):
            return outcomes

    with pytest.raises(UsageError, match="chance_outcomes.*add up to 1"):
        run(RandomPolicy(), Bad())
    with pytest.raises(EnvCheckError, match="chance_outcomes"):
        check_env(Bad())


def test_chance_without_outcomes_or_without_end_is_named():
    class Without(Nim):
        def current_player(self):
            return CHANCE

    class Endless(Gamble):
        def current_player(self):
            return CHANCE

        def is_terminated(self):
            return False

    with pytest.raises(NotImplementedError, match="must define `def chance_outcomes"):
        run(RandomPolicy(), Without())
    with pytest.raises(UsageError, match="100,000 chance turns"):
        run(RandomPolicy(), Endless())


def test_kuhn_poker_deals_in_reset_unless_asked():
    plain, env = KuhnPokerEnv(), KuhnPokerEnv(chance=True)
    assert plain.current_player() == 0 and env.current_player() is CHANCE
    assert env.chance_outcomes() == [(0, 1 / 3), (1, 1 / 3), (2, 1 / 3)]
    assert env.child(2).chance_outcomes() == [(0, 0.5), (1, 0.5)]
    with pytest.raises(UsageError, match="can't be dealt"):
        env.child(2).child(2)
    dealt = env.child(2).child(0).child(1)
    assert [dealt.information_state(0), dealt.information_state()] == ["K1", "J1"]
    fixed = evaluate(lambda env: 1, KuhnPokerEnv((0, 1), chance=True), 3)
    assert fixed.mean == {0: -2, 1: 2}
