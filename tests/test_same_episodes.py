"""With a seed, every policy meets the same episodes, whatever is drawn during play."""

import random
import threading

import gymnasium
import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete
from gymnasium.vector import AutoresetMode, SyncVectorEnv

from rlcore import MultiAgentPolicy, RandomPolicy, StopAfterNSteps, evaluate, run
from rlcore.algorithms import PPO
from rlcore.envs import ArrayEnv, RockPaperScissorsEnv, TicTacToeEnv, as_env, make, make_vec
from rlcore.hooks import Evaluate, StepsPerEpisode
from rlcore.wrappers import MaxTimeoutEnv, RepeatActionEnv
from tests.loop_parts import Count, first_legal, zero


def one(env):
    return 1


class Windy(Count):
    """Action 1 draws more numbers than action 0, and ends the episodes in another order."""

    start = 0.0

    def draw(self):
        return self.rng.random()

    def reset(self):
        super().reset()
        self.start = self.draw()

    def act(self, action):
        super().act(action)
        self.length = 1 + int(6 * abs(action - self.start))
        for _ in range(1 + action):
            self.draw()

    def info(self):
        return {"start": self.start}


class GloballyWindy(Windy):
    def draw(self):
        return np.random.random() * random.random()  # noqa: NPY002


class GymnasiumWindy(gymnasium.Env):
    observation_space, action_space = Discrete(9), Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t, self.start = 0, self.np_random.random()
        return 0, {"start": self.start}

    def step(self, action):
        self.t += 1
        self.np_random.random(1 + action)
        return self.t, 1.0, self.t > 6 * abs(action - self.start), False, {"start": self.start}


class WindyArrays(ArrayEnv):
    """Its lanes share one generator."""

    def __init__(self, n):
        super().__init__(n)
        self.t, self.start, self.over = np.zeros(n), np.zeros(n), np.zeros(n, bool)
        self.second = np.zeros(n)

    def reset(self, lanes):
        self.t[lanes], self.over[lanes] = 0, False
        self.start[lanes] = self.rng.random(lanes.sum())

    def act(self, action):
        self.t += 1
        self.second = np.where(self.t == 2, self.rng.random(self.n), self.second)
        self.rng.random(action.sum())
        self.over = self.t > 6 * abs(action - self.start)

    def state(self):
        return self.t[:, None]

    def reward(self):
        return 1.0

    def is_terminated(self):
        return self.over

    def info(self):
        return {"start": self.start, "second": self.second}

    def state_space(self):
        return Box(0, 9, (1,))

    def action_space(self):
        return Discrete(2)


def gymnasium_lanes(mode):
    return lambda: SyncVectorEnv([GymnasiumWindy] * 3, autoreset_mode=mode)


ENVS = {
    "single": Windy,
    "global generators": GloballyWindy,
    "gymnasium": GymnasiumWindy,
    "lanes": lambda: make_vec(Windy, 3),
    "lanes with global generators": lambda: make_vec(GloballyWindy, 3),
    "more lanes than episodes": lambda: make_vec(Windy, 9),
    "wrapped lanes": lambda: MaxTimeoutEnv(RepeatActionEnv(make_vec(Windy, 3), 2), 2),
    "workers": lambda: make_vec(GymnasiumWindy, 3, processes=1),
    "arrays": lambda: WindyArrays(3),
    "wrapped arrays": lambda: RepeatActionEnv(WindyArrays(3), 2),
    **{f"gymnasium's {mode.name}": gymnasium_lanes(mode) for mode in AutoresetMode},
    "gymnasium's wrapped": lambda: gymnasium.wrappers.vector.RecordEpisodeStatistics(
        SyncVectorEnv([GymnasiumWindy] * 3)
    ),
}


def starts(result):
    return [info["start"] for info in result.infos]


@pytest.mark.parametrize("build", ENVS.values(), ids=ENVS)
def test_every_policy_meets_the_same_episodes(build):
    with as_env(build()) as env:
        first, *others = (evaluate(p, env, 8, seed=1) for p in (zero, one, RandomPolicy()))
        assert len(set(starts(first))) == 8 and first.lengths != others[0].lengths
        assert starts(first) == starts(others[0]) == starts(others[1])
        assert not set(starts(first)) & set(starts(evaluate(zero, env, 8, seed=2)))
        assert len(evaluate(zero, env, 8).returns) == 8
        assert sum(run(zero, env, StopAfterNSteps(90), StepsPerEpisode(), seed=0).steps) > 40


def test_separate_lanes_play_the_episodes_of_a_single_env_and_show_a_hook_no_others():
    alone, lengths = evaluate(zero, Windy(), 6, seed=1), StepsPerEpisode()
    assert evaluate(zero, make_vec(Windy, 3), 6, seed=1, hook=lengths) == alone
    assert sorted(lengths.steps) == sorted(alone.lengths)


def test_lanes_that_share_a_generator_keep_their_noise_when_another_ends():
    results = [evaluate(policy, WindyArrays(20), 40, seed=1) for policy in (zero, one)]
    lasting = np.minimum(results[0].lengths, results[1].lengths) > 1
    first, second = (np.array([info["second"] for info in r.infos])[lasting] for r in results)
    assert len(first) > 10 and np.array_equal(first, second)


@pytest.mark.parametrize("build", [Windy, lambda: make_vec(Windy, 3), lambda: WindyArrays(3)])
@pytest.mark.parametrize("has_own_env", [True, False])
def test_so_does_each_evaluation_in_a_run(build, has_own_env):
    seen, policies = [], iter([zero, one])
    options = {"agent": lambda: next(policies), "score": lambda r: seen.append(starts(r)) or 0}
    hook = Evaluate(build() if has_own_env else None, 3, 5, seed=1, **options)
    run(zero, build(), StopAfterNSteps(6), hook)
    assert seen[0] == seen[1] and len(set(seen[0])) == 5
    assert not has_own_env or seen[0] == starts(evaluate(zero, build(), 5, seed=1))


def test_the_global_generators_are_left_as_they_were():
    before = random.getstate()
    evaluate(zero, GloballyWindy(), 3, seed=1)
    assert random.getstate() == before


def test_an_opponent_opens_each_game_in_the_same_way():
    def openings(pick):
        seen = []

        def policy(env):
            legal = list(env.legal_action_space())
            if len(legal) == 8:
                seen.append(legal)
            return pick(legal)

        evaluate(MultiAgentPolicy({"X": RandomPolicy(), "O": policy}), TicTacToeEnv(), 9, seed=1)
        return seen

    assert openings(min) == openings(max) and len(set(map(tuple, openings(min)))) > 1


@pytest.mark.parametrize("game", [TicTacToeEnv, RockPaperScissorsEnv])
def test_games_on_lanes_go_on_while_one_lane_waits(game):
    env = make_vec(game, 4)
    a, b = env.players()
    line_up = {a: PPO(env, hidden=(4,)), b: RandomPolicy()}
    for agent in (line_up[a], first_legal, *map(MultiAgentPolicy, (line_up, lambda: line_up))):
        result = evaluate(agent, env, 10, seed=1, greedy=False)
        assert len(result.lengths) == 10 and result == evaluate(
            agent, env, 10, seed=1, greedy=False
        )
        assert result.returns[a] == [-reward for reward in result.returns[b]]


@pytest.mark.parametrize(
    "build",
    [Windy, lambda: make_vec(Windy, 2), lambda: as_env(gymnasium.make("CartPole-v1"))],
    ids=["ours", "lanes", "gymnasium"],
)
def test_runs_between_seeded_evaluations_meet_new_episodes_that_the_first_seed_fixes(build):
    def starts(seed):
        env, found = build(), []
        run(zero, env, seed=seed)
        for _ in range(3):
            evaluate(zero, env, 2, seed=7)
            env.reset()
            lane = env[0] if hasattr(env, "n") else env
            found.append(str([lane.state(), lane.info()]))
        return found

    assert len({*starts(0), *starts(1)}) == 6
    assert starts(0) == starts(0)


@pytest.mark.parametrize("lanes", [None, 2])
def test_nor_does_a_bare_gymnasium_env_keep_the_evaluations_seed(lanes):
    env = gymnasium.make("CartPole-v1") if lanes is None else gymnasium.make_vec("CartPole-v1", 2)
    starts = set()
    for _ in range(3):
        evaluate(zero, env, 2, seed=7)
        run(lambda env: starts.add(str(env.state())) or 0, env, StopAfterNSteps(1))
    assert len(starts) == 3 * (lanes or 1)


@pytest.mark.parametrize(
    "build", [make, gymnasium.make, lambda id: gymnasium.make_vec(id, 2, "sync")]
)
def test_an_evaluations_seed_fixes_what_an_env_with_no_seed_shows_afterwards(build):
    def script(seed):
        evaluate(zero, env := build("CartPole-v1"), 2, seed=seed)
        starts = []
        run(lambda env: starts.append(str(env.state())) or 0, env, StopAfterNSteps(1))
        return starts

    assert script(0) == script(0) != script(1)


def test_a_bare_env_is_left_as_its_last_episode_ended_with_only_its_new_generators_reseeded():
    class Market(gymnasium.Env):
        observation_space = action_space = gymnasium.spaces.Discrete(2)

        def __init__(self):
            self.levels, self.starts = np.random.default_rng(1), 0

        def reset(self, seed=None, options=None):
            self.noise, self.trades = np.random.default_rng(seed), []
            self.starts += 1
            return 0, {}

        def step(self, action):
            self.trades.append(action)
            return 0, 0.0, len(self.trades) == 3, False, {}

    env, draws = Market(), set()
    for _ in range(2):
        evaluate(zero, env, 2, seed=7)
        draws.add(env.noise.random())
    assert (env.trades, env.starts, len(draws)) == ([0, 0, 0], 4, 2)
    assert env.levels.random() == np.random.default_rng(1).random()


def test_an_evaluation_shares_the_factories_of_gymnasiums_lanes():
    class Maker:
        lock = None

        def make(self):
            return gymnasium.make("CartPole-v1")

    (maker := Maker()).lock = threading.Lock()
    lanes = gymnasium.wrappers.vector.ClipReward(SyncVectorEnv([maker.make] * 2), 0, 0.5)
    hook = run(zero, lanes, StopAfterNSteps(10), Evaluate(every=10, episodes=1), seed=0)
    assert hook.history[0].returns == [hook.history[0].lengths[0] / 2]
    assert lanes.unwrapped.env_fns == [maker.make] * 2
