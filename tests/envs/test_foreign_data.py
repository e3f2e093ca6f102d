"""Whatever plain data another library's env holds is in its copies, and in a resumed run."""

import dataclasses
import datetime
import pickle
import random
import threading

import gymnasium
import numpy as np
import pygame
import pytest
from gymnasium.spaces import Box, Dict, Discrete
from gymnasium.utils import EzPickle
from gymnasium.vector import AutoresetMode, SyncVectorEnv

from rlcore import RandomPolicy, StopAfterNSteps, evaluate, run
from rlcore.envs import as_env, make, make_vec, to_gymnasium
from rlcore.envs.adapters.foreign import NotRestoredError
from rlcore.hooks import Checkpoint, DoEveryNSteps, TotalRewardPerEpisode
from tests.envs import zoo
from tests.envs.toys import Counter, GymCounter, assert_twins, play, restored, started


@dataclasses.dataclass
class Task:
    pay: float = 1.0


class Station:
    """Data beside a handle."""

    def __init__(self):
        self.lock, self.pay = threading.Lock(), 1.0


class Goal(gymnasium.Env, EzPickle):
    """Pays `read(self)` for three steps. With `hidden`, its clock is no plain data."""

    def __init__(self, read=lambda env: env.goal[0], hidden=False):
        EzPickle.__init__(self, read, hidden)
        self.observation_space, self.action_space = Box(0, 9, (1,)), Discrete(2)
        self.read, self.hidden = read, hidden
        self.goal, self.goals, self.table, self.optional = (1, 1), [1], {"a": {"b": 1}}, None
        self.large, self.tags, self.task, self.tasks = np.ones(5000), {1}, Task(), [Task()]
        self.python_rng, self.old_rng = random.Random(0), np.random.RandomState(0)
        if hidden:
            self.station, self.mixed = Station(), {"lock": threading.Lock(), "pay": 1}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.clock = iter(range(1, 9)) if self.hidden else list(range(8, 0, -1))
        return np.float32([0]), {}

    def step(self, action):
        t = next(self.clock) if self.hidden else self.clock.pop()
        return np.float32([t]), float(self.read(self)), t == 3, False, {}


CHANGES = {
    "tuple": (lambda e: e.goal[0], lambda e: setattr(e, "goal", (5, 5))),
    "list": (lambda e: sum(e.goals), lambda e: e.goals.append(4)),
    "long list": (lambda e: e.goals[-1], lambda e: e.goals.extend([5] * 500)),
    "dict": (lambda e: e.table["a"]["b"], lambda e: e.table["a"].update(b=5)),
    "none": (lambda e: (e.optional or [1])[0], lambda e: setattr(e, "optional", [5])),
    "new": (lambda e: getattr(e, "new", [1])[0], lambda e: setattr(e, "new", [5])),
    "large array": (lambda e: e.large[-1], lambda e: e.large.fill(5)),
    "view": (lambda e: e.large[0], lambda e: setattr(e, "large", np.arange(9.0)[5:])),
    "set": (lambda e: max(e.tags), lambda e: e.tags.add(5)),
    "object": (lambda e: e.task.pay, lambda e: setattr(e.task, "pay", 5)),
    "objects": (lambda e: e.tasks[-1].pay, lambda e: e.tasks.append(Task(5))),
    "beside a handle": (lambda e: e.station.pay, lambda e: setattr(e.station, "pay", 5)),
    "among handles": (lambda e: e.mixed["pay"], lambda e: e.mixed.update(pay=5)),
}
CASES = [(n, hidden) for n in CHANGES for hidden in (True, False) if hidden or "handle" not in n]


def nested_return(env):
    found = []
    hook = DoEveryNSteps(2, lambda t, agent, env: found.append(evaluate(agent, env, 1).mean))
    run(RandomPolicy(), env, StopAfterNSteps(2), hook, seed=0)
    return found[0]


@pytest.mark.parametrize(("name", "hidden"), CASES)
def test_a_nested_evaluation_plays_the_env_as_it_was_changed(name, hidden):
    read, change = CHANGES[name]
    change(env := Goal(read, hidden))
    assert nested_return(env) == 15


@pytest.mark.parametrize("steps", [None, 0, 1, 5])
@pytest.mark.parametrize(("name", "hidden"), CASES)
def test_twins_have_a_change_whenever_it_was_made(name, hidden, steps, tmp_path):
    read, change = CHANGES[name]
    env = as_env(Goal(read, hidden))
    if steps is not None:
        started(env, steps)
    change(env.env)
    twins = env.copy(), restored(env, as_env(Goal(read, hidden)), tmp_path)
    if steps is None:
        for each in (env, *twins):
            each.reset()
    assert_twins(env, *twins, steps=5)
    assert started(twins[1], 1).reward() == 5


def draw(env):
    return env.python_rng.random() + env.old_rng.rand()


def test_every_kind_of_generator_goes_on(tmp_path):
    env = started(as_env(Goal(draw, hidden=True)), 6)
    fresh = as_env(Goal(draw, hidden=True))
    assert_twins(env, env.copy(), restored(env, fresh, tmp_path))


def test_a_copy_has_its_own_data():
    env = started(as_env(Goal()), 1)
    twin = env.copy()
    twin.goals.append(2)
    twin.task.pay = twin.large[0] = 7
    assert (env.goals, env.task.pay, env.large[0]) == ([1], 1, 1)


def test_functions_spaces_and_dates_that_were_swapped_in_reach_copies():
    env, pay = as_env(Goal(draw)), 4
    env.env.read = lambda core: pay + core.day.day
    env.env.action_space, env.env.day = Discrete(5), datetime.date(2000, 1, 1)
    started(env, 1)
    for twin in env.copy(), pickle.loads(pickle.dumps(env)):
        assert twin.child(4).reward() == 5 and twin.action_space() == Discrete(5)


def test_a_function_that_the_run_has_swapped_in_is_resumed(tmp_path):
    def swap(t, agent, env):
        if t == 2:
            env.set_attr("read", lambda core: 5)

    for steps in (4, 9):
        hooks = [TotalRewardPerEpisode(), DoEveryNSteps(1, swap), Checkpoint(tmp_path)]
        run(RandomPolicy(), Goal(), StopAfterNSteps(steps), hooks, seed=0)
    assert hooks[0].rewards == [7, 15, 15]


@pytest.mark.parametrize("lanes", [None, 2])
@pytest.mark.parametrize("kind", [Goal, GymCounter])
def test_copies_share_a_large_read_only_array(kind, lanes):
    (table := np.zeros(1 << 18)).flags.writeable = False

    def build():
        env = kind()
        env.table = table
        return env

    env = as_env(build()) if lanes is None else make_vec(build, lanes)
    for each in (env, as_env(SyncVectorEnv([build] * 2))):
        each.reset()
        twin = each.copy()
        assert (twin[1] if hasattr(twin, "n") else twin).get_attr("table") is table


class Holder(gymnasium.Env):
    """It holds an env without being a wrapper."""

    def __init__(self):
        self.inner = gymnasium.make("LunarLander-v3")
        self.observation_space = self.inner.observation_space
        self.action_space = self.inner.action_space

    def reset(self, *, seed=None, options=None):
        return self.inner.reset(seed=seed)

    def step(self, action):
        return self.inner.step(action)


def test_an_env_inside_another_is_replayed_too(tmp_path):
    env = started(as_env(Holder()), 5)
    assert_twins(env, env.copy(), restored(env, as_env(Holder()), tmp_path))


def test_an_exported_env_that_came_back_is_restored(tmp_path):
    env = started(as_env(to_gymnasium(Counter(9))), 4)
    assert_twins(env, restored(env, as_env(to_gymnasium(Counter(9))), tmp_path))


class Forgetful(gymnasium.Env):
    observation_space, action_space = Discrete(1), Discrete(2)

    def __init__(self):
        self.goal = (1,)

    def __reduce__(self):
        return Forgetful, ()

    def reset(self, *, seed=None, options=None):
        return 0, {}

    def step(self, action):
        return 0, 3.0 * self.goal[0], True, False, {}


def test_an_env_that_pickles_itself_by_hand_keeps_its_data():
    env = Forgetful()
    env.goal = (5,)
    assert nested_return(env) == 15


def test_real_envs_keep_a_changed_tuple_and_a_changed_world(tmp_path):
    hopper = make("Hopper-v5")
    hopper.env.unwrapped._healthy_z_range = (5.0, 6.0)
    assert started(hopper).copy().child(np.zeros(3, np.float32)).is_terminated()

    spread = started(as_env(zoo.spread(max_cycles=8)), 2)
    spread.env.unwrapped.world.damping = 0.9
    play(spread, 2)
    assert_twins(
        spread, spread.copy(), restored(spread, as_env(zoo.spread(max_cycles=8)), tmp_path)
    )


def test_a_pygame_rect_is_state_and_no_window():
    env = as_env(GymCounter())
    env.env.player, env.env.screen = pygame.Rect(1, 2, 3, 4), pygame.Surface((1, 1))
    assert started(env).copy().player == env.player


def test_a_copy_leaves_the_global_generators_alone():
    env = started(as_env(Goal(lambda core: random.random())), 2)
    before = random.getstate()
    assert env.copy().reward() == env.reward() and random.getstate() == before


@pytest.mark.parametrize("lanes", [None, 2])
def test_a_curriculum_on_such_an_env_resumes_exactly(lanes, tmp_path):
    def train(steps, folder):
        def build():
            return Goal(hidden=True)

        env = as_env(build()) if lanes is None else make_vec(build, lanes)
        harder = DoEveryNSteps(4, lambda t, agent, env: env.set_attr("goal", (t, t)))
        hooks = [TotalRewardPerEpisode(), harder, Checkpoint(tmp_path / folder)]
        return run(RandomPolicy(), env, StopAfterNSteps(steps), hooks, seed=0)[0].rewards

    train(14, "parts")
    assert train(30, "parts") == train(30, "whole")


def test_an_env_that_only_the_first_script_had_played_resumes(tmp_path):
    env = started(make("Hopper-v5"))
    run(RandomPolicy(), env, StopAfterNSteps(3), Checkpoint(tmp_path), seed=0)
    run(RandomPolicy(), make("Hopper-v5"), StopAfterNSteps(6), hook := Checkpoint(tmp_path), seed=0)
    assert hook.resumed_from == 3


@pytest.mark.parametrize("wrapped", [False, True])
def test_gymnasiums_lanes_of_such_envs_keep_their_data(wrapped):
    env = SyncVectorEnv([lambda: Goal(hidden=True)] * 2)
    env.set_attr("goal", [(5, 5), (5, 5)])
    assert nested_return(gymnasium.wrappers.vector.ClipReward(env, 0, 9) if wrapped else env) == 15


def test_a_copy_of_gymnasiums_lanes_goes_on_or_says_that_it_can_not():
    plain, hidden = (as_env(SyncVectorEnv([lambda h=h: Goal(hidden=h)] * 2)) for h in (False, True))
    for env in (plain, hidden):
        env.reset()
        env.act([0, 0])
    assert plain.child([0, 0]).state().tolist() == [[2], [2]]
    with pytest.warns(UserWarning, match=r"needs a reset\(\)"):
        twin = hidden.copy()
    twin.reset()
    assert twin.state().tolist() == [[0], [0]]
    with pytest.raises(NotRestoredError):
        hidden.load_state_dict(hidden.state_dict())


class MixedAndMasked(gymnasium.Env):
    """Only the choice that equals its step is legal, and it pays for that."""

    observation_space = Box(0, 9, (1,))
    action_space = Dict(choice=Discrete(4), force=Box(-1, 1, (1,)))

    def __init__(self, length, has_method):
        self.length, self.has_method, self.t = length, has_method, 0
        if has_method:
            self.action_masks = self.mask

    def mask(self):
        return np.arange(4) == self.t

    def shown(self):
        return np.float32([self.t]), {} if self.has_method else {"action_mask": self.mask()}

    def reset(self, seed=None, options=None):
        self.t = 0
        return self.shown()

    def step(self, action):
        assert action["choice"] == self.t
        self.t += 1
        state, info = self.shown()
        return state, float(action["force"][0]), self.t == self.length, False, info


@pytest.mark.parametrize("has_method", [False, True])
@pytest.mark.parametrize("mode", AutoresetMode)
def test_a_vector_envs_mask_of_mixed_actions_is_resumed(mode, has_method, tmp_path):
    def returns(steps, *hooks):
        makers = [lambda n=n: MixedAndMasked(n, has_method) for n in (1, 2, 3, 3)]
        env, totals = SyncVectorEnv(makers, autoreset_mode=mode), TotalRewardPerEpisode()
        run(RandomPolicy(), env, StopAfterNSteps(steps), [totals, *hooks], seed=0)
        return totals.rewards

    for steps in range(4, 28, 4):
        assert returns(steps, Checkpoint(tmp_path)) == returns(steps)
