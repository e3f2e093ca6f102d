"""Reset conditions."""

import itertools

import gymnasium
import numpy as np
import pytest

from rlcore import (
    AbstractHook,
    AbstractPolicy,
    AbstractStopCondition,
    Experiment,
    PerLane,
    RandomPolicy,
    ResetAfterNSteps,
    StopAfterNEpisodes,
    StopAfterNSteps,
    current_run,
    evaluate,
    run,
)
from rlcore._persist.state import equal
from rlcore.algorithms import DQN, MAPPO, PPO, SAC, SARSA, QLearning
from rlcore.envs import TicTacToeEnv, TwoStepGameEnv, make, make_vec
from rlcore.hooks import (
    Checkpoint,
    DoEveryNEpisodes,
    DoEveryNSteps,
    MultiAgentHook,
    RecordDataset,
    StepsPerEpisode,
    TotalRewardPerEpisode,
)
from rlcore.offline import MinariDataLoader
from rlcore.wrappers import AbstractEnvWrapper, MaxTimeoutEnv
from tests.loop_parts import Count


def after(n):
    """What `ResetAfterNSteps` does, as a user's function."""
    return lambda agent, env: np.atleast_1d(current_run().open_episodes.length)[env.lane] >= n


BOTH = pytest.mark.parametrize("reset", [ResetAfterNSteps, after])


class Events(AbstractHook):
    lane_aware = True

    def __init__(self):
        self.seen = []

    def __call__(self, stage, agent, env, *args):
        if stage.method in ("post_act", "post_episode"):
            self.seen.append((stage.method, env.is_terminated(), env.is_truncated()))


def test_it_is_asked_after_post_act_and_ends_the_episode_as_truncated():
    hook, total = Events(), TotalRewardPerEpisode()

    def at_two(agent, env):
        hook.seen.append("asked")
        return env.state() == 2

    run(RandomPolicy(), Count(), StopAfterNEpisodes(1), [hook, total], at_two)
    step = [("post_act", False, False), "asked"]
    assert hook.seen == [*step, *step, ("post_episode", False, True)]
    assert total.rewards == [2]


@BOTH
@pytest.mark.parametrize("n", [3, 5])
def test_the_envs_own_end_always_resets_and_stays_terminal(reset, n):
    hook = run(RandomPolicy(), Count(), StopAfterNSteps(6), Events(), reset(n))
    ends = [event for event in hook.seen if event[0] == "post_episode"]
    assert ends == [("post_episode", True, False)] * 2


def vector(mode):
    return lambda: gymnasium.make_vec("Pendulum-v1", 3, "sync", {"autoreset_mode": mode})


@BOTH
@pytest.mark.parametrize(
    "lanes",
    [lambda: make_vec("Pendulum-v1", 3), *map(vector, gymnasium.vector.AutoresetMode)],
)
def test_each_lane_counts_its_own_steps(reset, lanes):
    hook = run(RandomPolicy(), lanes(), StopAfterNEpisodes(6), StepsPerEpisode(), reset(4))
    assert hook.steps == [4] * 6


def test_a_function_is_asked_for_each_lane_and_combines():
    reset = ResetAfterNSteps(3) | (lambda agent, env: env.lane == 1)
    stop, env = StopAfterNSteps(6), make_vec("Pendulum-v1", 2)
    assert run(RandomPolicy(), env, stop, StepsPerEpisode(), reset).steps == [1, 1, 3, 1]


NEURAL = {"hidden": (4,), "batch_size": 8}
REPLAY = NEURAL | {"learning_starts": 10, "buffer_size": 500}
LEARNERS = {
    "DQN": ("CartPole-v1", lambda env: DQN(env, n_steps=3, **REPLAY)),
    "PPO": ("CartPole-v1", lambda env: PPO(env, n_steps=16, n_epochs=1, **NEURAL)),
    "SAC": ("Pendulum-v1", lambda env: SAC(env, **REPLAY)),
    "QLearning": ("Taxi-v4", QLearning),
    "SARSA": ("Taxi-v4", SARSA),
    "self-play": (TicTacToeEnv, lambda env: DQN(env, **REPLAY)),
    "MAPPO": (TwoStepGameEnv, lambda env: MAPPO(env, n_steps=8, n_epochs=1, **NEURAL)),
}
PAIRS = [
    (name, lanes, reset)
    for name in LEARNERS
    for lanes in ([None] if name == "self-play" else [None, 2])
    for reset in (ResetAfterNSteps, after)
    # After a function, the players that were waiting hear of the end last.
    if reset is ResetAfterNSteps or name != "self-play"
]


@pytest.mark.parametrize(("name", "lanes", "reset"), PAIRS)
def test_to_a_learner_it_is_exactly_a_time_limit(name, lanes, reset):
    source, build = LEARNERS[name]
    n = 1 if name == "MAPPO" else 5

    def train(wrap, *reset_condition):
        def one():
            return wrap(make(source) if isinstance(source, str) else source())

        env = one() if lanes is None else make_vec(one, lanes)
        run(agent := build(env), env, StopAfterNSteps(64), None, *reset_condition, seed=0)
        return agent.policy.learner.model.state_dict()

    limited = train(lambda env: MaxTimeoutEnv(env, n))
    assert equal(train(AbstractEnvWrapper, reset(n)), limited)
    assert not equal(train(AbstractEnvWrapper), limited)


@BOTH
def test_every_move_in_a_game_gets_its_post_act(reset):
    hooks = {"X": Events(), "O": Events()}
    run(RandomPolicy(), TicTacToeEnv(), StopAfterNEpisodes(1), MultiAgentHook(hooks), reset(3))
    assert [[event[0] for event in hook.seen].count("post_act") for hook in hooks.values()] == [
        2,
        1,
    ]
    assert all(hook.seen[-1] == ("post_episode", False, True) for hook in hooks.values())
    assert hooks["X"].seen[-2] == ("post_act", False, True)


def test_a_users_policy_sees_reset_after_n_steps_as_it_sees_a_time_limit():
    class Noting(AbstractPolicy):
        ends = ()

        def plan(self, env):
            return 0

        def post_act(self, env):
            self.ends += (env.is_truncated(),)

    run(policy := Noting(), Count(), StopAfterNSteps(4), None, ResetAfterNSteps(2))
    assert policy.ends == (False, True, False, True)


@BOTH
@pytest.mark.parametrize("wrap", [lambda env: env, AbstractEnvWrapper])
def test_an_evaluation_at_a_cut_plays_whole_episodes(reset, wrap):
    lengths = []
    hook = DoEveryNEpisodes(
        1, lambda t, agent, env: lengths.extend(evaluate(agent, wrap(env), 2).lengths)
    )
    run(RandomPolicy(), Count(), StopAfterNSteps(4), hook, reset(2))
    assert lengths == [3] * 4


class EveryOther:
    def __init__(self):
        self.asked = 0

    def __call__(self, agent, env):
        self.asked += 1
        return self.asked % 5 == 0


@pytest.mark.parametrize("lanes", [None, 2])
@pytest.mark.parametrize("reset", [lambda: ResetAfterNSteps(4), EveryOther])
@pytest.mark.parametrize("first", [StopAfterNSteps(7), StopAfterNEpisodes(2)], ids=repr)
def test_it_resumes_exactly(tmp_path, lanes, reset, first):
    def script(folder, stop):
        env, total = (
            make_vec("Pendulum-v1", lanes) if lanes else make("Pendulum-v1"),
            TotalRewardPerEpisode(),
        )
        run(RandomPolicy(), env, stop, [total, Checkpoint(tmp_path / folder)], reset(), seed=0)
        return total.rewards

    script("parts", first)
    assert script("parts", StopAfterNEpisodes(6)) == script("whole", StopAfterNEpisodes(6))


@BOTH
def test_a_recorded_dataset_has_the_cuts(tmp_path, reset):
    hook = RecordDataset(tmp_path / "cut-v0")
    run(RandomPolicy(), make("Pendulum-v1"), StopAfterNEpisodes(2), hook, reset(3))
    assert MinariDataLoader(tmp_path / "cut-v0").load().truncated.tolist() == [0, 0, 1] * 2


def test_an_experiment_has_one():
    parts = RandomPolicy(), Count(), StopAfterNEpisodes(2), StepsPerEpisode(), ResetAfterNSteps(2)
    assert Experiment(*parts).run().steps == [2, 2]
    assert "├── reset_condition: ResetAfterNSteps(2)\n" in repr(Experiment(*parts))


@pytest.mark.parametrize(
    ("stop", "reset", "message"),
    [
        (ResetAfterNSteps(2), None, "stands in the stop condition"),
        (None, StopAfterNSteps(2), "whole run.*Use ResetAfterNSteps"),
        (None, 200, r"Expected a reset condition.*ResetAfterNSteps\(200\)"),
        (None, lambda env: True, r"reset condition <lambda> takes \(env\)"),
    ],
)
def test_mistakes(stop, reset, message):
    with pytest.raises(TypeError, match=message):
        run(RandomPolicy(), Count(), stop, None, reset)


class EveryNth(AbstractStopCondition):
    def __init__(self, n=4):
        self.n, self.asked = n, []

    def reset(self):
        self.asked.clear()

    def __call__(self, agent, env):
        self.asked.append(env.state())
        return len(self.asked) % self.n == 0


def every_fourth():
    count = itertools.count(1)
    return lambda agent, env: next(count) % 4 == 0


COUNTING = pytest.mark.parametrize(
    "reset",
    [EveryNth, every_fourth, lambda: PerLane(EveryNth), lambda: ResetAfterNSteps(9) | EveryNth()],
)


def long_lanes():
    return make_vec(lambda: Count(99), 3)


@COUNTING
def test_each_lane_has_its_own_copy_of_a_condition_that_counts(reset):
    hook = run(RandomPolicy(), long_lanes(), StopAfterNSteps(24), StepsPerEpisode(), reset())
    assert hook.steps == [4] * 6


@COUNTING
def test_the_copies_are_resumed(reset, tmp_path):
    for steps in (18, 36):
        hooks = [StepsPerEpisode(), Checkpoint(tmp_path)]
        run(RandomPolicy(), long_lanes(), StopAfterNSteps(steps), hooks, reset())
    assert hooks[0].steps == [4] * 9


@pytest.mark.parametrize("held_in", ["an attribute", "a dict", "a variable"])
def test_a_hook_changes_the_copies_through_the_original(held_in):
    counting, config, limit = EveryNth(), {"limit": 4}, 4

    def shorten(t, agent, env):
        nonlocal limit
        counting.n = config["limit"] = limit = 2

    reset = {
        "an attribute": counting,
        "a dict": lambda agent, env: env.state() >= config["limit"],
        "a variable": lambda agent, env: env.state() >= limit,
    }[held_in]
    hooks = [StepsPerEpisode(), DoEveryNEpisodes(3, shorten)]
    run(RandomPolicy(), long_lanes(), StopAfterNEpisodes(6), hooks, reset)
    assert hooks[0].steps == [4, 4, 4, 2, 2, 2]


@pytest.mark.parametrize("cut", range(3, 30, 3))
def test_the_copies_resume_with_their_own_counts_and_what_a_hook_assigned(cut, tmp_path):
    class Budget:
        def __init__(self):
            self.spent, self.limit = 0.0, 4

        def __call__(self, agent, env):
            self.spent += 1 + env.lane / 2
            is_due = self.spent >= self.limit
            self.spent *= not is_due
            return is_due

    def script(folder, steps):
        budget, lengths = Budget(), StepsPerEpisode()
        loosen = DoEveryNEpisodes(2, lambda t, *_: setattr(budget, "limit", 4 + t))
        hooks = [lengths, loosen, Checkpoint(tmp_path / folder)]
        run(RandomPolicy(), long_lanes(), StopAfterNSteps(steps), hooks, budget, seed=0)
        return lengths.steps

    script("parts", cut)
    assert script("parts", 60) == script("whole", 60)


@COUNTING
@pytest.mark.parametrize("env", [lambda: Count(99), long_lanes])
def test_an_evaluation_has_its_own_copy_of_the_runs_condition(reset, env):
    shared, trained = reset(), StepsPerEpisode()
    look = DoEveryNSteps(6, lambda t, a, e: run(a, e, StopAfterNEpisodes(1), None, shared))
    run(RandomPolicy(), env(), StopAfterNSteps(24), [trained, look], shared)
    assert trained.steps == [4] * 6


@pytest.mark.parametrize("arrays", [False, True])
def test_a_curriculum_by_episodes_reaches_the_lanes_whose_episodes_it_counts(arrays):
    def train(hook_of):
        def lighten(t, agent, env):
            ended.append((env.lane, env.is_done()))
            env.gravity = 5.0

        env, ended = make_vec("CartPole-v1", 3, arrays=arrays), []
        run(RandomPolicy(), env, StopAfterNEpisodes(1), hook_of(lighten), seed=0)
        [(lane, is_done)] = ended
        assert is_done and env[lane].gravity == 5
        return env.get_attr("gravity").count(5)

    assert train(lambda f: DoEveryNEpisodes(1, f)) == 3
    assert train(lambda f: PerLane(lambda: DoEveryNEpisodes(1, f))) == 1


def test_the_copies_share_a_generator_so_that_the_lanes_draw_other_numbers():
    rng, drawn = np.random.default_rng(0), np.random.default_rng(0).random((10, 3)) < 0.3
    ends = np.zeros((10, 3), bool)

    @DoEveryNEpisodes(1).do
    def note(t, agent, env):
        ends[current_run().step // 3 - 1, env.lane] = True

    env = make_vec(lambda: Count(99), 3)
    run(RandomPolicy(), env, StopAfterNSteps(30), note, lambda agent, env: rng.random() < 0.3)
    assert ends.tolist() == drawn.tolist()
