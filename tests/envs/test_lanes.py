"""`make_vec` in one process, and Gymnasium's vector envs."""

import copy
import functools
import gc
import multiprocessing
import pickle
import tracemalloc

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.spaces import Box
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv
from gymnasium.wrappers import vector as gym

from rlcore import AbstractHook, RandomPolicy, StopAfterNEpisodes, StopAfterNSteps, evaluate, run
from rlcore._base import trees
from rlcore._base.checks import UsageError, UsageTypeError
from rlcore.envs import (
    FULL_ACTION_SET,
    MINIMAL_ACTION_SET,
    IllegalActionError,
    TwoStepGameEnv,
    as_env,
    check_env,
    make_vec,
    to_pettingzoo,
)
from rlcore.envs.adapters.foreign import NotRestoredError
from rlcore.wrappers import MaxTimeoutEnv, ObservationFunctionEnv
from tests.envs import zoo
from tests.envs.toys import SPACES, TAXI, Counter, GymCounter, Masked, Noise, Shifts, restored

MODES = list(AutoresetMode)


class Record(AbstractHook):
    """Each finished episode as a lane and a list of (state, action, reward, next state)."""

    lane_aware = True

    def __init__(self, read=lambda env: env.state()):
        self.read, self.open, self.episodes = read, {}, []

    def pre_episode(self, agent, env):
        self.open[env.lane] = []

    def pre_act(self, agent, env, action):
        self.open[env.lane].append((self.read(env), action))

    def post_act(self, agent, env):
        self.open[env.lane][-1] += (env.reward(), self.read(env))

    def post_episode(self, agent, env):
        self.episodes.append((env.lane, self.open.pop(env.lane)))


def counters(mode, lengths=(3, 2, 3), kind=SyncVectorEnv, mask_in=None):
    return kind([functools.partial(GymCounter, n, mask_in) for n in lengths], autoreset_mode=mode)


def assert_counted(env, lengths=(3, 2, 3), masked=False):
    def read(lane):
        t = int(
            next(trees.leaves(lane.state() if "t" not in lane.state() else lane.state()["t"]))[0]
        )
        assert lane.info()["t"] == t
        assert not masked or lane.is_done() or lane.legal_action_space() == [t % 3]
        return t

    for _ in range(2):
        episodes = run(RandomPolicy(), env, StopAfterNSteps(40), Record(read), seed=0).episodes
        assert {lane for lane, _ in episodes} == {0, 1, 2}
        for lane, steps in episodes:
            expected = [(t, 1, t + 1) for t in range(lengths[lane])]
            assert [(state, reward, after) for state, _, reward, after in steps] == expected


@pytest.mark.parametrize("lengths", [(3, 3, 3), (3, 2, 3), (1, 1, 4)])
@pytest.mark.parametrize("wrapped", [False, True])
@pytest.mark.parametrize("mode", MODES)
def test_no_transition_spans_a_reset_in_any_autoreset_mode(mode, wrapped, lengths):
    env = counters(mode, lengths)
    assert_counted(gym.ClipReward(env, -5, 5) if wrapped else env, lengths)


@pytest.mark.parametrize("mask_in", ["info", "observation", "method"])
@pytest.mark.parametrize("wrapped", [False, True])
@pytest.mark.parametrize("mode", MODES)
def test_masks_come_through_gymnasiums_lanes(mode, wrapped, mask_in):
    env = counters(mode, mask_in=mask_in)
    env = as_env(gym.ClipReward(env, -5, 5) if wrapped else env)
    assert env.action_style is FULL_ACTION_SET
    assert_counted(env, masked=True)


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
@pytest.mark.parametrize("mode", MODES)
def test_gymnasiums_async_lanes(mode):
    with as_env(counters(mode, kind=AsyncVectorEnv, mask_in="info")) as env:
        assert_counted(env, masked=True)
        env.set_attr("gravity", 4, lanes=[0])
        assert env.call("scaled", 2) == [8, 2, 2] and env[0].copy().gravity == 4
        with pytest.raises(AttributeError, match="nothing"):
            env.get_attr("nothing")
        with pytest.raises(NotRestoredError, match="make_vec's can"):
            env.load_state_dict(env.state_dict())


@pytest.mark.parametrize("mode", MODES)
def test_an_observation_function_keeps_gymnasiums_episodes(mode):
    inner = gym.ClipReward(counters(mode), -5, 5)
    assert_counted(ObservationFunctionEnv(inner, lambda obs: obs))


def test_our_own_lanes_keep_episodes_apart():
    lengths = iter((3, 2, 3))
    assert_counted(make_vec(lambda: GymCounter(next(lengths), "info"), 3), masked=True)


@pytest.mark.parametrize(
    "wrap", [lambda e: e, gym.RecordEpisodeStatistics, gym.NormalizeObservation]
)
def test_native_cartpole_spends_a_step_on_a_reset_that_counts_nowhere(wrap):
    env = wrap(gymnasium.make_vec("CartPole-v1", 3))
    hook = Record(lambda lane: lane.get_attr("steps"))
    run(RandomPolicy(), env, StopAfterNSteps(300), hook, seed=0)
    played = [steps for _, steps in hook.episodes] + [*hook.open.values()]
    assert 300 <= sum(map(len, played)) < 303 and len(hook.episodes) > 5
    for steps in played:
        assert [(s[0], *s[2:]) for s in steps] == [(t, 1, t + 1) for t in range(len(steps))]


def test_a_lane_of_native_cartpole_plays_alone():
    env = as_env(gymnasium.make_vec("CartPole-v1", 3))
    check_env(env, steps=40)
    assert all(7 < n < 12 for n in evaluate(lambda env: 0, env[1].copy(), 4, seed=0).lengths)


LANES = {
    "ours": lambda: make_vec("CartPole-v1", 3),
    "ours, masked": lambda: make_vec(TAXI, 2),
    "ours, box2d": lambda: make_vec("LunarLander-v3", 2),
    "ours, dicts": lambda: make_vec(lambda: Noise(SPACES["dict"]), 2),
    "native": lambda: as_env(gymnasium.make_vec("CartPole-v1", 3)),
    "normalised": lambda: as_env(gym.NormalizeObservation(gymnasium.make_vec("CartPole-v1", 3))),
    **{
        mode.value: lambda mode=mode: as_env(
            gymnasium.make_vec("CartPole-v1", 3, "sync", {"autoreset_mode": mode})
        )
        for mode in MODES
    },
}


def drive(env, steps):
    seen = []
    for _ in range(steps):
        if (idle := env.is_done() | ~env.active).any():
            env.reset(idle)
        env.act(env.legal_action_space_mask().argmax(axis=1))
        seen.append((env.state(), env.reward(), env.is_done(), env.active, tuple(env.info())))
    return tuple(seen)


def driven(env, steps, seed=0):
    env.seed(seed)
    env.reset()
    drive(env, steps)
    return env


@pytest.mark.parametrize("steps", [4, 9, 10])
@pytest.mark.parametrize("kind", LANES)
def test_lanes_are_copied_and_restored(kind, steps, tmp_path):
    env = driven(LANES[kind](), steps)
    twins = [env.copy(), restored(env, LANES[kind](), tmp_path)]
    if kind.startswith(("ours", "native")):
        twins.append(pickle.loads(pickle.dumps(env)))
    futures = [drive(twin, 14) for twin in twins]
    expected = drive(env, 14)
    assert all(trees.same(expected, future) for future in futures)


@pytest.mark.parametrize("kind", ["ours", "native", "NextStep"])
def test_a_seed_fixes_the_lanes_and_neighbouring_seeds_share_none(kind):
    firsts = [{*map(tuple, driven(LANES[kind](), 0, seed).state())} for seed in (0, 0, 1)]
    assert firsts[0] == firsts[1] and len(firsts[0] | firsts[2]) == 6


def test_values_have_a_leading_axis_and_views_do_not():
    env = make_vec(lambda: Masked([1, 0, 1], [0, 1, 0], length=1), 2)
    assert env.action_style is FULL_ACTION_SET
    assert make_vec(Counter, 2).action_style is MINIMAL_ACTION_SET
    env.reset()
    env.act([0, 2])
    env.reset(1)
    assert (env.state().tolist(), env.reward().tolist()) == ([1, 0], [1, 0])
    assert env.is_done().tolist() == [True, False] and env.info() == [{}, {}]
    assert env.legal_action_space() == [[1], [0, 2]] and env.state_space().shape == ()
    assert [(lane.lane, lane.state(), lane.is_done()) for lane in env] == [
        (0, 1, True),
        (1, 0, False),
    ]
    assert env[1].child(2).received == [2] and env[1].received == []
    with pytest.raises(UsageError, match="is a view"):
        env[0].act(0)
    with pytest.raises(UsageError, match="lanes 0 to 1"):
        env.reset([2])
    with pytest.raises(IllegalActionError, match="each of its 2 lanes"):
        env.act([0])


def test_earlier_states_survive_an_env_that_reuses_its_array():
    class InPlace(Noise):
        def act(self, action):
            self.shown += 1

    env = driven(make_vec(lambda: InPlace(Box(0, 0, (1,))), 2), 0)
    assert [step[0].tolist() for step in drive(env, 2)] == [[[1], [1]], [[2], [2]]]


@pytest.mark.parametrize(
    "build",
    [
        lambda: make_vec(lambda: MaxTimeoutEnv(Counter(), 9), 3),
        lambda: make_vec(GymCounter, 3),
        lambda: as_env(gym.ClipReward(counters(AutoresetMode.NEXT_STEP), -5, 5)),
        lambda: ObservationFunctionEnv(make_vec(Counter, 3), lambda obs: obs),
    ],
)
def test_attributes_reach_the_lanes(build):
    env = build()
    env.gravity = 2
    env.set_attr("gravity", 3, lanes=1)
    env[2].gravity += 2
    assert env.get_attr("gravity") == [2, 3, 4] and "gravity" not in vars(env)
    assert env.call("scaled", by=2) == [4, 6, 8] and env[1].scaled(2) == 6
    with pytest.raises(AttributeError, match="Did you mean 'gravity'"):
        env.get_attr("gravty")
    with pytest.raises(AttributeError, match=r"env.get_attr\('gravity'\)"):
        _ = env.gravity


def different_bounds():
    highs = iter([1, 2])
    return make_vec(lambda: Counter(actions=Box(0, next(highs), (1,))), 2)


def ragged_states():
    env = make_vec(Counter, 2)
    env.set_attr("first", np.zeros(2, int), lanes=1)
    env.reset()


def one_env_twice():
    env = Counter()
    return make_vec(lambda: MaxTimeoutEnv(env, 3), 2)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (different_bounds, "action space of lane 1"),
        (ragged_states, "Lane 1 of .* not in Discrete"),
        (one_env_twice, "same env twice"),
        (lambda: make_vec(Counter, 1e7), "limit is 65,536"),
        (lambda: make_vec(Counter, 5000, processes=5000), "limit is 1,024"),
        (lambda: make_vec(Counter, 0), "at least 1"),
        (lambda: make_vec(Counter(), 2), "a function that makes a new env"),
        (lambda: make_vec(lambda: make_vec(Counter, 2), 2), "a single env"),
        (lambda: make_vec("Cartpole", 2, processes=True), "Did you mean"),
        (lambda: make_vec(Counter, 2).state(), r"call reset\(\) first"),
        (lambda: make_vec(Counter, 2).act([0, 0]), r"call reset\(\) first"),
        (lambda: make_vec(Shifts, 2).is_done(), r"call reset\(\) first"),
        (
            lambda: make_vec(Counter, 2).load_state_dict(make_vec(Counter, 3).state_dict()),
            "3 lanes",
        ),
    ],
)
def test_mistakes_name_the_fix(mistake, message):
    with pytest.raises((UsageError, UsageTypeError), match=message):
        mistake()


def test_players_come_and_go_in_each_lane():
    ends = iter([2, 3])
    env, moves = make_vec(lambda: Shifts(a=(0, next(ends)), b=(1, 4)), 2), []
    run(lambda view: moves.append((view.lane, view.player)) or 0, env, StopAfterNEpisodes(2))
    assert {m: moves.count(m) for m in moves} == {
        (0, "a"): 2,
        (1, "a"): 3,
        (0, "b"): 3,
        (1, "b"): 3,
    }


def test_pettingzoos_parallel_envs_make_lanes():
    env = make_vec(lambda: zoo.spread(max_cycles=2), 2)
    run(RandomPolicy(), env, StopAfterNEpisodes(2), seed=0)
    assert env.global_state().shape == (2, 54) and env[1].global_state().shape == (54,)
    assert env.is_truncated().all() and env.view("agent_1").state().shape == (2, 18)
    with pytest.raises(IllegalActionError, match="a dict with a batch of actions"):
        env.act([0, 0])


def memory_used(kind):
    env = driven(LANES[kind](), 50)
    tracemalloc.start()
    try:
        sizes = []
        for steps in (20, 200):
            drive(env, steps)
            for _ in range(steps):
                env.reset(0)
            gc.collect()
            sizes.append(tracemalloc.get_traced_memory()[0])
    finally:
        tracemalloc.stop()
    return sizes


@pytest.mark.parametrize("kind", ["ours", "native", "SameStep", "Disabled"])
def test_memory_is_flat(kind):
    # In a process of its own, since tracemalloc also counts what other threads allocate.
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        sizes = pool.apply(memory_used, [kind])
    assert sizes[1] - sizes[0] < 20_000


@pytest.mark.parametrize("mode", MODES)
def test_infos_as_a_list_and_tuple_states_come_through(mode):
    assert_counted(gym.DictInfoToList(counters(mode)))
    env = gymnasium.make_vec("Blackjack-v1", 3, "sync", {"autoreset_mode": mode})
    episodes = run(RandomPolicy(), env, StopAfterNEpisodes(20), Record(), seed=0).episodes
    for _, steps in episodes:
        assert steps[-1][1] == 0 or steps[-1][3][0] > 21  # It ends by sticking or going bust.


@pytest.mark.parametrize("mode", [AutoresetMode.NEXT_STEP, AutoresetMode.DISABLED])
def test_a_vector_wrapper_transforms_final_states_too(mode):
    env = gym.TransformObservation(counters(mode), lambda state: state + 50)
    episodes = run(RandomPolicy(), env, StopAfterNSteps(20), Record(), seed=0).episodes
    assert all(step[3] == step[0] + 1 >= 51 for _, steps in episodes for step in steps)


@pytest.mark.parametrize("kind", LANES)
def test_a_nested_evaluation_leaves_the_lanes_alone(kind):
    class Evaluating(Record):
        def post_episode(self, agent, env):
            super().post_episode(agent, env)
            evaluate(agent, env, 1, max_episode_steps=3)

    def trained(hook):
        env = LANES[kind]()
        run(RandomPolicy(), env, StopAfterNEpisodes(2), hook, seed=0)
        return env.state()

    assert trees.same(trained(Evaluating()), trained(Record()))


def test_an_exported_game_has_a_global_state_only_if_the_game_does():
    assert not hasattr(make_vec(lambda: to_pettingzoo(Shifts()), 2), "global_state")
    env = make_vec(lambda: to_pettingzoo(TwoStepGameEnv()), 2)
    env.reset()
    assert env.global_state().tolist() == [[1, 0, 0, 0]] * 2


class Strict(gymnasium.Env):
    def __init__(self, states, actions):
        self.observation_space, self.action_space = states, actions

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.observation_space.seed(int(self.np_random.integers(99)))
        self.steps = 0
        return self.observation_space.sample(), {"level": 1}

    def step(self, action):
        assert action in self.action_space
        self.steps += 1
        return self.observation_space.sample(), 0.0, self.steps == 3, False, {}


NARROW = (
    spaces.Discrete(3, dtype=np.int32) if gymnasium.__version__ >= "1.2.2" else spaces.Discrete(3)
)


@pytest.mark.parametrize("actions", [NARROW, spaces.Dict(pick=NARROW, push=Box(0, 1, (1,)))])
def test_gymnasiums_lanes_get_actions_of_their_spaces_dtype(actions):
    env = as_env(SyncVectorEnv([lambda: Strict(spaces.Discrete(2), actions)] * 2))
    run(RandomPolicy(), env, StopAfterNSteps(4), seed=0)
    if isinstance(actions, spaces.Dict):
        env.act({"pick": np.array([0, 1]), "push": np.zeros((2, 1))})
    assert min(env.get_attr("steps")) >= 2


POINT = Box(0, 1, (2,))


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(
    "states",
    [
        spaces.Sequence(POINT),
        spaces.Graph(POINT, spaces.Discrete(2)),
        spaces.Dict(at=POINT, words=spaces.Text(5)),
    ],
)
def test_states_of_changing_size_come_through_gymnasiums_lanes(states, mode):
    lanes = [lambda: Strict(copy.deepcopy(states), spaces.Discrete(2))] * 2
    env = gym.ClipReward(SyncVectorEnv(lanes, autoreset_mode=mode), -1, 1)
    hook = Record(lambda lane: (lane.state() in states, lane.is_done(), "level" in lane.info()))
    episodes = run(RandomPolicy(), env, StopAfterNSteps(20), hook, seed=0).episodes
    assert len(episodes) >= 4 and all(steps[0][0] == (True, False, True) for _, steps in episodes)
    assert all(steps[-1][3] == (True, True, False) for _, steps in episodes)


@pytest.mark.parametrize("inside", [False, True])
def test_an_action_wrapper_above_the_masks_of_gymnasiums_lanes_is_refused(inside):
    def flipped():
        return gymnasium.wrappers.TransformAction(GymCounter(mask_in="info"), np.negative, None)

    outside = gym.TransformAction(counters(MODES[0], mask_in="info"), np.negative)
    with pytest.raises(UsageError, match="TransformAction changes the actions"):
        as_env(SyncVectorEnv([flipped]) if inside else outside).reset()


class Geared(GymCounter):
    """Its mask has the parts of a Dict, and it shows one only at times."""

    def __init__(self):
        super().__init__()
        self.action_space = spaces.Dict(gear=spaces.Discrete(2), push=Box(0, 1, (1,)))

    def step(self, action):
        assert action["gear"] == 1 or self.t != 1
        *result, _ = super().step(0)
        return *result, {"action_mask": {"gear": np.int8([0, 1])}} if self.t == 1 else {}


@pytest.mark.parametrize("mode", MODES)
def test_a_mask_with_named_parts_comes_through_gymnasiums_lanes(mode):
    env = as_env(SyncVectorEnv([Geared] * 2, autoreset_mode=mode))
    run(RandomPolicy(), env, StopAfterNSteps(62), seed=0)
    assert env.legal_action_space_mask().tolist() == [[False, True]] * 2
