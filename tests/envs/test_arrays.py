import copy
import itertools
import pickle
import subprocess
import sys

import gymnasium
import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete

from rlcore import (
    AbstractHook,
    PerLane,
    RandomPolicy,
    ResetAfterNSteps,
    StopAfterNEpisodes,
    StopAfterNSteps,
    current_run,
    evaluate,
    run,
)
from rlcore._base.checks import MistakeError, UsageError
from rlcore.algorithms import DQN, MAPPO, PPO, TD3
from rlcore.envs import (
    ArrayEnv,
    EnvCheckError,
    IllegalActionError,
    VectorEnv,
    as_env,
    check_env,
    make,
    make_vec,
)
from rlcore.envs.vector.base import batch_of
from rlcore.hooks import (
    Checkpoint,
    DoEveryNSteps,
    Evaluate,
    History,
    RewardsPerEpisode,
    StepsPerEpisode,
    TotalRewardPerEpisode,
)
from rlcore.wrappers import AbstractEnvWrapper, MaxTimeoutEnv, RepeatActionEnv
from tests.envs.arrays import Auction, Corridor, Corridors, Dials, Drift, Ledges, Panels, Shuffled
from tests.hooks.resuming import Crash, Trap

IDS = "CartPole-v1", "Pendulum-v1", "Acrobot-v1", "MountainCar-v0"
SMALL = {"hidden": (4,), "learning_starts": 8, "batch_size": 4, "train_freq": 8}
TINY = {"hidden": (4,), "n_steps": 4, "batch_size": 16, "n_epochs": 1}
KINDS = {
    "masks": (Shuffled, lambda env: DQN(env, **SMALL)),
    "torch": (Drift, lambda env: PPO(env, **TINY)),
    "tensors": (Ledges, lambda env: DQN(env, **SMALL)),
    "tensors, wrapped": (lambda n: MaxTimeoutEnv(Ledges(n), 4), lambda env: PPO(env, **TINY)),
    "built in tensors": (
        lambda n: make_vec("Pendulum-v1", n, arrays=True, device="cpu"),
        lambda env: TD3(env, **SMALL),
    ),
    "boxes": (Dials, lambda env: TD3(env, **SMALL)),
    "mixed, wrapped": (lambda n: MaxTimeoutEnv(Panels(n), 4), lambda env: PPO(env, **TINY)),
    "players": (Auction, lambda env: MAPPO(env, **TINY)),
    "built in": (lambda n: make_vec("CartPole-v1", n, arrays=True), lambda env: PPO(env, **TINY)),
}
each_kind = pytest.mark.parametrize("kind", KINDS)


def pumping(id, state, rng):
    """Mostly the action that adds energy, so that walls, speed limits and goals are reached."""
    push = np.sign(state[:, -1]) * rng.choice([1, -1], len(state), p=[0.9, 0.1])
    if id == "Pendulum-v1":
        return (push * rng.uniform(0, 2.5, len(state)))[:, None].astype(np.float32)
    return (push > 0).astype(int) if id == "CartPole-v1" else push.astype(int) + 1


@pytest.mark.parametrize("id", [*IDS, "CartPole-v0"])
@pytest.mark.filterwarnings("ignore:.*out of date")
def test_each_step_equals_gymnasiums_from_the_same_state(id):
    env, theirs = make_vec(id, 3, arrays=True), [gymnasium.make(id) for _ in range(3)]
    assert isinstance(env, ArrayEnv) and isinstance(env, VectorEnv)
    assert env.state_space() == theirs[0].observation_space
    assert env.action_space() == theirs[0].action_space
    env.seed(0)
    rng, done, ends = np.random.default_rng(0), np.ones(3, bool), set()
    for _ in range(210):
        env.reset(done)
        actions = pumping(id.replace("Pole-v0", "Pole-v1"), env.state(), rng)
        for lane, (one, state) in enumerate(zip(theirs, env.get_attr("state"), strict=True)):
            if done[lane]:
                one.reset()
            one.unwrapped.state = state
        env.act(actions)
        steps = [one.step(action)[:4] for one, action in zip(theirs, actions, strict=True)]
        state, reward, terminated, truncated = map(np.array, zip(*steps, strict=True))
        assert env.state().dtype == state.dtype and env.info() == [{}] * 3
        np.testing.assert_allclose(env.state(), state, atol=2e-6)
        np.testing.assert_allclose(env.reward(), reward, atol=1e-7)
        assert (env.is_terminated() == terminated).all() and (env.is_truncated() == truncated).all()
        ends |= {"terminated"} if terminated.any() else {"truncated"} if truncated.any() else set()
        done = env.is_done()
    assert ("truncated" if id == "Pendulum-v1" else "terminated") in ends


@pytest.mark.parametrize("id", IDS)
def test_extreme_states_and_changed_constants_step_as_gymnasiums(id):
    env, one, rng = make_vec(id, 40, arrays=True), make(id), np.random.default_rng(0)
    reach = {"Cart": [2.5, 3, 0.22, 3], "Pend": [20, 8], "Acro": [3.1, 3.1, 12, 28]}.get(id[:4])
    states = rng.uniform(
        *((-np.array(reach), reach) if reach else ([-1.2, -0.07], [-1.1, 0.07])),
        (40, len(reach or "xv")),
    )
    env.reset()
    for lane, state in enumerate(states):
        env.set_attr("state", state, lanes=lane)
    for name in env._constants:
        one.set_attr(name, one.get_attr(name) * rng.uniform(0.9, 1.0))
        env.set_attr(name, one.get_attr(name))
    env.act(actions := pumping(id, states, rng))
    for lane, state in enumerate(states):
        one.reset()
        one.set_attr("state", state)
        one.act(actions[lane])
        np.testing.assert_allclose(env[lane].state(), one.state(), atol=1e-5)
        assert env[lane].reward() == pytest.approx(one.reward())
        assert env[lane].is_terminated() == one.is_terminated()


@pytest.mark.parametrize("id", IDS)
def test_episodes_start_as_gymnasiums_do(id):
    options = {"x_init": 0.5} if id == "Pendulum-v1" else {"low": -0.3, "high": -0.25}
    for given in None, options:
        env, one = make_vec(id, 1, arrays=True, reset_options=given), gymnasium.make(id)
        env.seed(3)
        env.reset()
        np.testing.assert_allclose(env.state()[0], one.reset(seed=3, options=given)[0], atol=1e-6)
    check_env(make_vec(id, 2, arrays=True), steps=20)


def test_one_lanes_options_constants_and_picture():
    env = make_vec("CartPole-v1", 3, arrays=True)
    env.set_attr("reset_options", {"low": 0.125, "high": 0.125}, lanes=1)
    env.set_attr("gravity", 5, lanes=[0, 1])
    env.reset()
    assert (env.state() == 0.125).all(axis=1).tolist() == [False, True, False]
    assert env.get_attr("gravity") == [5, 5, 9.8] and env[2].gravity == 9.8
    one = make("CartPole-v1", reset_options=env[1].reset_options)
    one.reset()
    assert (env[1].render() == one.render()).all() and (env.render() != one.render()).any()
    env[1].length = 1.5
    one.length = 1.5
    assert (env[1].render() == one.render()).all()
    with pytest.raises(UsageError, match="span a range"):
        env.set_attr("reset_options", {"low": 1})


@pytest.mark.parametrize(
    ("source", "keywords", "message"),
    [
        ("FrozenLake-v1", {}, "no built-in ArrayEnv .* CartPole-v1"),
        ("CartPol-v1", {}, "no Gymnasium env"),
        ("CartPole-v1", {"processes": 2}, "leave out processes"),
        (lambda: make("CartPole-v1"), {}, "takes an id or a subclass"),
    ],
)
def test_what_has_no_arrays_is_refused(source, keywords, message):
    with pytest.raises(MistakeError, match=message):
        make_vec(source, 2, arrays=True, **keywords)


class Diary(AbstractHook):
    def __init__(self):
        self.lines = []

    def __call__(self, stage, agent, env, *action):
        if "experiment" not in stage.method:
            ends = env.reward(), env.is_terminated(), env.is_truncated()
            seen = env.state().tolist(), env.legal_action_space(), env.info(), env.prize
            self.lines.append((stage.method, env.lane, *action, *ends, *seen))


def corridors(n):
    starts = itertools.count()
    return make_vec(lambda: Corridor(next(starts)), n)


@pytest.mark.parametrize("reset", [None, ResetAfterNSteps(4), lambda agent, env: env.place == 3])
def test_hooks_and_agents_see_what_separate_envs_show(reset):
    def outcome(env):
        raise_prize = DoEveryNSteps(60, lambda t, agent, env: env.set_attr("prize", t, lanes=[1]))
        hooks = [PerLane(Diary), RewardsPerEpisode(), history := History(), raise_prize]
        run(agent := DQN(env, **SMALL), env, StopAfterNSteps(160), hooks, reset, seed=0)
        logged = history.columns()
        assert "episode/success" in logged["name"]
        lines = [diary.lines for diary in hooks[0]]
        return lines, hooks[1].rewards, list(logged["value"]), agent.policy.learner.loss

    assert outcome(make_vec(Corridors, 4)) == outcome(corridors(4))


def trained(kind, *hooks, steps=96):
    build, agent = KINDS[kind]
    agent, rewards = agent(env := build(4)), RewardsPerEpisode()
    stop = StopAfterNSteps(steps) | StopAfterNEpisodes(1_000)
    run(agent, env, stop, [rewards, *hooks], ResetAfterNSteps(5), seed=1)
    weights = agent.policy.learner.model.state_dict().values()
    return rewards.rewards, [each.tolist() for each in weights]


@each_kind
def test_evaluation_changes_nothing_and_a_resume_is_exact(kind, tmp_path):
    def parts(trap=None):
        return Evaluate(every=40, episodes=2), Checkpoint(tmp_path, 20), Trap(trap)

    whole = trained(kind, judge := Evaluate(every=40, episodes=2))
    assert whole == trained(kind) and len(judge.history) == 2
    with pytest.raises(Crash):
        trained(kind, *parts(68))
    assert trained(kind, *(second := parts())) == whole and second[0].history == judge.history


@each_kind
def test_it_passes_the_checker_and_copies_go_on_alike(kind):
    check_env(env := KINDS[kind][0](3), steps=25)
    run(RandomPolicy(), env, StopAfterNSteps(9), seed=0)
    twins = env.copy(), pickle.loads(pickle.dumps(env)), env
    results = [evaluate(RandomPolicy(), each, 4, seed=2).returns for each in twins]
    assert results[0] == results[1] == results[2]


def test_evaluate_reports_success_and_keeps_what_was_set():
    env, history = Corridors(3), History()
    env.set_attr("prize", 8)
    judge = Evaluate(every=3, episodes=1)
    run(lambda env: 2, env, StopAfterNSteps(3), [judge, history])
    logged = dict(zip(history.columns()["name"], history.columns()["value"], strict=True))
    assert (logged["eval/success"], logged["eval/return"]) == (1, 7.5)


def test_answers_are_copies_and_a_reset_leaves_the_other_lanes():
    env = Corridors(3)
    env.reset()
    first, info = env.state(), env.info()
    env.act([2, 2, 2])
    assert first[:, 0].tolist() == [each["place"] for each in info] == [0, 1, 2]
    env.reset(1)
    assert env.state().tolist() == [[1, 1], [1, 0], [3, 1]]
    assert env.reward().tolist() == [-0.125, 0, -0.125]
    with pytest.raises(IllegalActionError, match="each of its 3 lanes"):
        env.act(np.array([2]))
    with pytest.raises(IllegalActionError, match="0 in lane 0 is not legal"):
        run(lambda env: 0, env)


def test_attributes_are_by_lane_or_shared():
    class Kicked(Drift):
        wind = 0.5

        def kick(self, by, lanes):
            self.x[lanes] += by

        def calm(self):
            self.wind = 0.0

    (env := Kicked(3)).reset()
    env[1].x = [0.25, 0.5]
    env.call("kick", 1, lanes=1)
    assert env.get_attr("x")[1].tolist() == [1.25, 1.5]
    (walk := Corridors(3)).set_attr("start", 0.5, lanes=[2])
    assert walk.get_attr("start") == [0, 1, 0.5]
    with pytest.raises(UsageError, match="share 'wind'"):
        env[0].wind = 1
    with pytest.raises(UsageError, match="does not fit 'x'"):
        env.set_attr("x", [1, 2, 3])
    with pytest.raises(AttributeError, match="wind"):
        env.get_attr("wnd")
    with pytest.raises(UsageError, match="acts on all"):
        env[0].calm()
    env.call("calm")
    assert env.get_attr("wind") == [0, 0, 0]


@pytest.mark.parametrize(
    ("members", "message"),
    [
        ({"state": lambda self: self.place}, r"state\(\) .* shape \(3,\), and 3 lanes need \(3, 2"),
        ({"state_space": lambda self: Box(0, 9, (3, 2))}, "spaces describe one lane"),
        ({"reward": lambda self: np.zeros(2)}, r"reward\(\) .* shape \(2,\)"),
        ({"reward": lambda self: None}, "array of 3 numbers"),
        ({"reward": lambda self: np.array([0, np.nan, 0])}, "NaN .* in lane 1"),
        ({"info": lambda self: [{}]}, "entry for each of its 3 lanes"),
        ({"legal_action_space_mask": lambda self: np.full((3, 3), 2)}, "true and false"),
        ({"reset": lambda self: None}, "takes no lanes"),
        ({"__init__": lambda self, n: None}, "how many lanes"),
        ({"_columns": 7}, "its own _columns"),
        ({"reset": lambda self, lanes: setattr(self, "active", lanes)}, "its own active"),
        ({"is_terminated": VectorEnv.is_terminated}, "must define `def is_terminated"),
        ({"current_player": lambda self: 0}, "take turns"),
    ],
)
def test_a_mistake_in_the_class_is_named(members, message):
    with pytest.raises(MistakeError, match=message):
        run(lambda env: 2, type("Mine", (Corridors,), members)(3))


def test_the_checker_finds_a_reset_that_reaches_other_lanes():
    class Careless(Corridors):
        def reset(self, lanes):
            super().reset(None)

    with pytest.raises(EnvCheckError, match="changes lanes that it was not given"):
        check_env(Careless(3), steps=5)


def test_the_least_that_a_class_may_define():
    class Clocks(ArrayEnv):
        n, _time = 4, 0

        def reset(self, lanes=None):
            self._time = np.where(lanes, 0, self._time)

        def act(self, action):
            self._time = self._time + 1

        def state(self):
            return self._time

        def reward(self):
            return 1

        def is_terminated(self):
            return self._time >= 3

        @staticmethod
        def state_space():
            return Discrete(5)

        def action_space(self):
            return ["tick", "tock"]

    check_env(Clocks(), steps=5)
    assert evaluate(RandomPolicy(), Clocks(), 4).returns == [3] * 4


def test_the_python_calls_in_a_step_do_not_grow_with_the_lanes():
    def calls(n):
        def start(*_):
            sys.setprofile(lambda frame, event, arg: events.append(event))

        def policy(env):
            return np.zeros((n, 1), np.float32)

        policy.batched, events = True, []
        hooks = [TotalRewardPerEpisode(), StepsPerEpisode(), History(every=10**6), Evaluate()]
        stop = StopAfterNSteps(6 * n) | StopAfterNEpisodes(1)
        try:
            env = make_vec("Pendulum-v1", n, arrays=True)
            run(policy, env, stop, [*hooks, DoEveryNSteps(3 * n, start)])
        finally:
            sys.setprofile(None)
        return len(events)

    calls(64)
    assert calls(64) == calls(512)


def test_many_lanes_that_end_together_each_find_their_episode():
    class Lengths(AbstractHook):
        def post_episode(self, agent, env):
            found.append(current_run().episode_in(env.lane))

    found = []
    run(lambda env: 2, Corridors(9), StopAfterNEpisodes(9), Lengths())
    assert found == [(i, 5 - i % 3, 0.5 + i % 3 / 8) for i in (2, 5, 8, 1, 4, 7, 0, 3, 6)]


def test_it_needs_no_torch():
    code = "import sys, rlcore.envs as e; e.check_env(e.make_vec('Acrobot-v1', 2, arrays=True), 3)"
    subprocess.run([sys.executable, "-c", f"{code}; assert 'torch' not in sys.modules"], check=True)


class Limited(Corridors):
    def __init__(self, n):
        super().__init__(n)
        self.limits, self.pair = [-1.0, 1.0], np.zeros((n, 2))
        self.goals = [None] * n


@pytest.mark.parametrize("n", [1, 2, 3])
def test_set_attr_gives_each_lane_the_whole_value_however_many_there_are(n):
    env = Limited(n)
    for name in ("limits", "pair", "goals"):
        env.set_attr(name, [-2.0, 2.0])
    assert env.limits == [-2, 2]
    assert env.pair.tolist() == env.get_attr("goals") == [[-2, 2]] * n
    with pytest.raises(UsageError, match="does not fit 'prize'.*one by one"):
        env.set_attr("prize", [5.0, 6.0])


def test_a_native_gymnasium_env_keeps_an_entry_for_each_lane():
    (env := as_env(gymnasium.make_vec("CartPole-v1", 3))).reset()
    env.set_attr("steps", 7)
    env[1].steps = 9
    assert env.get_attr("steps") == [7, 9, 7] and env[1].get_attr("steps") == 9


@pytest.mark.parametrize("repeats", [(5,), (2, 3)])
def test_a_lane_that_ends_within_a_repeated_action_keeps_its_last_attributes(repeats):
    class Clocks(ArrayEnv):
        __init__, reset, state = Corridors.__init__, Corridors.reset, Corridors.state
        reward, is_terminated = Corridors.reward, Corridors.is_terminated
        is_truncated, state_space = Corridors.is_truncated, Corridors.state_space
        action_space = Corridors.action_space

        def act(self, action):
            assert not self.is_done().any()
            self.time += 1

    env = inner = Clocks(3)
    inner.limit = np.array([1, 2, 4])
    for n in repeats:
        env = RepeatActionEnv(env, n)
    env.reset()
    env.act([0, 0, 0])
    assert env.get_attr("time") == [1, 2, 4] == env.state()[:, 1].tolist()
    assert env.reward().tolist() == [-0.125, -0.25, -0.5] and env.is_done().all()
    assert env.active.all()


def test_tensors_stay_tensors_until_someone_reads_them(monkeypatch):
    import torch

    copied, to_numpy = [], torch.Tensor.numpy
    monkeypatch.setattr(torch.Tensor, "numpy", lambda x: copied.append(x) or to_numpy(x))
    inner = Drift(3)
    env = AbstractEnvWrapper(inner)
    env.reset()
    env.act(np.zeros((3, 2), np.float32))
    env.reset(1)
    columns = batch_of(env).columns[None]
    assert not copied and all(map(torch.is_tensor, (columns.state["x"], columns.reward)))
    inner.x += 1  # The batch holds copies.
    assert type(env.reward()) is np.ndarray and env.reward().dtype == float and len(copied) == 1
    np.testing.assert_allclose(env.state()["x"] + 1, inner.x.tolist(), atol=1e-6)


def test_a_users_own_copy_steps_itself():
    class Copying(Corridors):
        def copy(self):
            twin = copy.copy(self)
            twin.place, twin.time = self.place.copy(), self.time.copy()
            return twin

    (env := Copying(2)).reset()
    twin = env.child([2, 2])
    assert (twin.state()[:, 0].tolist(), env.place.tolist()) == ([1, 2], [0, 1])
