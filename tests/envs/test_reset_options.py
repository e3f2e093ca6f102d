"""`reset_options` reach every reset, and stay with copies and checkpoints."""

import functools
import pickle

import gymnasium
import numpy as np
import pytest
from gymnasium.spaces import Discrete
from gymnasium.utils import EzPickle
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv
from gymnasium.wrappers import vector as gym
from pettingzoo import ParallelEnv
from pettingzoo.utils import parallel_to_aec

from rlcore import AbstractHook, RandomPolicy, StopAfterNSteps, current_run, evaluate, run
from rlcore._base.checks import UsageError, UsageTypeError
from rlcore.envs import TicTacToeEnv, as_env, make, make_vec, to_gymnasium, to_pettingzoo
from rlcore.hooks import Checkpoint, DoEveryNSteps
from rlcore.wrappers import MaxTimeoutEnv, ObservationFunctionEnv
from tests.envs.toys import Counter, GymCounter, assert_twins, restored, started

pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
ONE = {"level": 1}


class Levels(GymCounter):
    """Pays its level for three steps, and spoils the options that it gets."""

    def reset(self, *, seed=None, options=None):
        self.level = (options or {}).get("level", 0)
        if options:
            options["spoilt"] = True
        return super().reset(seed=seed)

    def step(self, action):
        state, _, *rest = super().step(action)
        return state, float(self.level), *rest


class Simulated(GymCounter, EzPickle):
    """The same, but only a replay brings its level back."""

    def __init__(self):
        GymCounter.__init__(self)
        EzPickle.__init__(self)

    def reset(self, *, seed=None, options=None):
        self.pay = iter([float((options or {}).get("level", 0))] * 3)
        return super().reset(seed=seed)

    def step(self, action):
        state, _, *rest = super().step(action)
        return state, next(self.pay), *rest


class Duo(ParallelEnv):
    metadata, render_mode, possible_agents = {"name": "duo"}, None, ["a"]
    space = Discrete(9)

    def observation_space(self, agent):
        return self.space

    action_space = observation_space

    def reset(self, seed=None, options=None):
        self.level, self.t, self.agents = (options or {}).get("level", 0), 0, ["a"]
        return {"a": 0}, {"a": {}}

    def step(self, actions):
        self.t += 1
        self.agents = ["a"] * (self.t < 3)
        return {"a": self.t}, {"a": self.level}, {"a": self.t == 3}, {"a": False}, {"a": {}}


def theirs(mode, kind=SyncVectorEnv, wrap=lambda env: env):
    return lambda: as_env(wrap(kind([Levels] * 2, autoreset_mode=mode)), reset_options=ONE)


SINGLE = {
    "gymnasium": lambda: as_env(Levels(), reset_options=ONE),
    "replayed": lambda: as_env(Simulated(), reset_options=ONE),
    "wrapped": lambda: as_env(MaxTimeoutEnv(Simulated(), 9), reset_options=ONE),
    "parallel": lambda: as_env(Duo(), reset_options=ONE),
    "in turns": lambda: as_env(parallel_to_aec(Duo()), reset_options=ONE),
}
RESUMED = SINGLE | {
    "lanes": lambda: make_vec(lambda: MaxTimeoutEnv(Simulated(), 9), 2, reset_options=ONE),
    "lanes of a game": lambda: make_vec(Duo, 2, reset_options=ONE),
    "observed": lambda: ObservationFunctionEnv(make_vec(Levels, 2, reset_options=ONE), dict),
    **{f"sync {m.value}": theirs(m) for m in AutoresetMode},
    **{f"sums {m.value}": theirs(m, wrap=gym.RecordEpisodeStatistics) for m in AutoresetMode},
}
unshared = functools.partial(AsyncVectorEnv, shared_memory=False)
ALL = RESUMED | {
    "workers": lambda: make_vec(Levels, 2, processes=1, reset_options=ONE),
    "async NextStep": theirs(AutoresetMode.NEXT_STEP, unshared),
}


def level_of(total):
    return (total["a"] if isinstance(total, dict) else total) / 3


class Curriculum(AbstractHook):
    """In the middle of each episode, it sets the next one's level one higher."""

    batched = True

    def __init__(self, evaluates=False):
        self.steps, self.levels, self.judged, self.evaluates = 0, [], [], evaluates

    def post_act(self, agent, env):
        self.steps += 1
        self.levels += [level_of(episode.total_reward) for episode in current_run().finished]
        if self.steps % 3 == 1:
            env.set_attr("reset_options", {"level": self.steps // 3 + 2})
            if self.evaluates:
                player = {"player": "a"} if env.players() else {}
                self.judged.append(evaluate(agent, env, 2, **player).mean / 3)


@pytest.mark.parametrize("kind", ALL)
def test_a_curriculum_reaches_the_next_episodes_and_nested_evaluations(kind):
    with ALL[kind]() as env:
        n = len(env) if hasattr(env, "__len__") else 1
        hook = run(RandomPolicy(), env, StopAfterNSteps(9 * n), Curriculum(True), seed=0)
    assert hook.levels == [level for level in (1, 2, 3) for _ in range(n)]
    assert hook.judged == [2, 3, 4] and list(ONE) == ["level"]


@pytest.mark.parametrize("kind", RESUMED)
def test_a_curriculum_resumes_in_mid_episode(kind, tmp_path):
    for steps in (4, 12):
        env = RESUMED[kind]()
        n = len(env) if hasattr(env, "__len__") else 1
        hooks = [Curriculum(), Checkpoint(tmp_path)]
        run(RandomPolicy(), env, StopAfterNSteps(steps * n), hooks, seed=0)
    assert hooks[0].levels == [level for level in (1, 2, 3, 4) for _ in range(n)]


def test_lanes_that_start_new_episodes_on_resuming_keep_their_options(tmp_path):
    build = ALL["async NextStep"]
    with build() as env, pytest.warns(UserWarning, match="will be refused"):
        run(RandomPolicy(), env, StopAfterNSteps(8), [Curriculum(), Checkpoint(tmp_path)], seed=0)
    hooks = [Curriculum(), Checkpoint(tmp_path, exact=False)]
    with build() as env, pytest.warns(UserWarning, match="is not exact|will be refused"):
        run(RandomPolicy(), env, StopAfterNSteps(10), hooks, seed=0)
    assert env.reward().tolist() == [3, 3]


@pytest.mark.parametrize("kind", SINGLE)
def test_twins_finish_the_episode_with_the_old_options_and_go_on_with_the_new(kind, tmp_path):
    env = started(SINGLE[kind](), 1)
    env.reset_options = {"level": 5}
    twins = env.copy(), pickle.loads(pickle.dumps(env)), restored(env, SINGLE[kind](), tmp_path)
    assert_twins(env, *twins, steps=5)
    twins[0].reset_options["level"] = 7
    assert env.reset_options == {"level": 5} and env.reward(*env.players()) == 5


@pytest.mark.parametrize("kind", ["lanes", "sync NextStep", "sums SameStep", "async NextStep"])
def test_each_lane_may_have_its_own(kind):
    with ALL[kind]() as env:
        env[1].reset_options = {"level": 4}
        assert env.get_attr("reset_options") == [ONE, {"level": 4}]
        for steps in (2, 14):
            run(RandomPolicy(), env, StopAfterNSteps(steps), seed=0)
            assert env.reward().tolist() == [1, 4]
        assert evaluate(RandomPolicy(), env[1].copy(), 2).mean == 12


@pytest.mark.parametrize(
    "build",
    [
        functools.partial(make, "CartPole-v1"),
        functools.partial(make_vec, "CartPole-v1", 3),
        lambda **options: as_env(gymnasium.make_vec("CartPole-v1", 3), **options),
    ],
)
def test_cartpole_starts_where_its_options_say(build):
    class Starts(AbstractHook):
        seen = []

        def pre_episode(self, agent, env):
            self.seen.append(round(float(np.mean(env.state())), 3))

    move = DoEveryNSteps(90, lambda t, _, env: env.set_attr("reset_options", {"low": 0, "high": 0}))
    env = build(reset_options={"low": 0.02, "high": 0.02})
    run(RandomPolicy(), env, StopAfterNSteps(300), [Starts(), move], seed=0)
    assert Starts.seen == sorted(Starts.seen, reverse=True) and set(Starts.seen) == {0.02, 0}


def test_a_function_among_the_options_is_resumed(tmp_path):
    class Asking(Simulated):
        def reset(self, *, seed=None, options=None):
            return super().reset(seed=seed, options={"level": options["pick"]()})

    def train(steps, *hooks):
        env = as_env(Asking(), reset_options={"pick": lambda: 2})
        run(
            RandomPolicy(),
            env,
            StopAfterNSteps(steps),
            [*hooks, Checkpoint(tmp_path / str(len(hooks)))],
            seed=0,
        )
        return env.reward()

    assert train(1) == train(2) == train(5) == 2
    swap = DoEveryNSteps(1, lambda t, _, env: env.set_attr("reset_options", {"pick": lambda: 4}))
    assert [train(steps, swap) for steps in (2, 3, 5)] == [2, 2, 4]


def test_an_envs_own_attribute_of_that_name_still_works(monkeypatch):
    class Own(Levels):
        def __init__(self, reset_options=None):
            super().__init__()
            self.reset_options = reset_options

    spec = gymnasium.envs.registration.EnvSpec("Own-v0", Own)
    monkeypatch.setitem(gymnasium.registry, spec.id, spec)
    env = make(spec.id, reset_options=["east"])
    assert env.reset_options == ["east"]
    env.set_attr("reset_options", "west")
    assert env.env.unwrapped.reset_options == env.get_attr("reset_options") == "west"


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: make("CartPole-v1", reset_options=3), "must be a dict"),
        (lambda: make_vec(Levels, 2).set_attr("reset_options", [ONE]), "must be a dict"),
        (lambda: as_env(Counter(), reset_options=ONE), "is neither"),
        (lambda: make_vec(Counter, 2, reset_options=ONE), "is neither"),
        (theirs(AutoresetMode.NEXT_STEP, wrap=gym.NormalizeObservation), "can't reach"),
        (lambda: as_env(SyncVectorEnv([Levels]), reset_options={"reset_mask": 1}), "reset_mask"),
    ],
)
def test_mistakes_name_the_fix(mistake, message):
    with pytest.raises((UsageError, UsageTypeError), match=message):
        mistake()


def test_exports_pass_options_on_for_one_reset():
    single = to_gymnasium(MaxTimeoutEnv(SINGLE["gymnasium"](), 9))
    game = to_pettingzoo(SINGLE["parallel"]())
    for options, level in (({"level": 6}, 6), (None, 1)):
        single.reset(options=options)
        game.reset(options=options)
        assert single.step(0)[1] == game.step({"a": 0})[1]["a"] == level


def test_exports_say_when_options_go_nowhere():
    for exported in (to_gymnasium(Counter()), to_pettingzoo(TicTacToeEnv())):
        exported.reset(options={})
        with pytest.warns(UserWarning, match="have no effect") as caught:
            exported.reset(options=ONE)
        assert caught[0].filename == __file__
