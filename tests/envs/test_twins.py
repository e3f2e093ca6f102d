"""Copies and saved states of other libraries' envs go on exactly as the original does."""

import pickle
import threading

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import wrappers as gym

from rlcore import RandomPolicy, StopAfterNSteps, run
from rlcore.envs import as_env, make
from rlcore.envs.adapters import foreign
from rlcore.hooks import Checkpoint, RewardsPerEpisode
from rlcore.wrappers import MaxTimeoutEnv, StackFramesEnv
from tests.envs import zoo
from tests.envs.toys import TAXI, GymCounter, assert_twins, play, restored, started
from tests.loop_parts import Count


def normalised(name):
    return as_env(gym.NormalizeReward(gym.NormalizeObservation(gymnasium.make(name))))


BUILDERS = {
    "cartpole": lambda: make("CartPole-v1"),
    "taxi": lambda: make(TAXI),
    "slippery": lambda: make("FrozenLake-v1"),
    "lander": lambda: make("LunarLander-v3"),
    "windy lander": lambda: make("LunarLander-v3", enable_wind=True, continuous=True),
    "walker": lambda: make("BipedalWalker-v3"),
    "hopper": lambda: make("Hopper-v5"),
    "normalised cartpole": lambda: normalised("CartPole-v1"),
    "normalised lander": lambda: normalised("LunarLander-v3"),
    "their frames": lambda: as_env(gym.FrameStackObservation(gymnasium.make("Hopper-v5"), 2)),
    "our frames": lambda: StackFramesEnv(MaxTimeoutEnv(make("LunarLander-v3"), 9), 2),
    "connect four": lambda: as_env(zoo.connect_four()),
    "spread": lambda: as_env(zoo.spread(max_cycles=8)),
    "spread in turns": lambda: as_env(zoo.spread_in_turns(max_cycles=3)),
}


@pytest.mark.parametrize("episodes", [1, 2])
@pytest.mark.parametrize("name", BUILDERS)
def test_copies_pickles_and_saved_states_are_twins(name, episodes, tmp_path):
    env = started(BUILDERS[name](), steps=5)
    if episodes == 2:
        env.reset()
        play(env, 5)
    loaded = restored(env, BUILDERS[name](), tmp_path)
    twins = env.copy(), env.copy().copy(), pickle.loads(pickle.dumps(env)), loaded, loaded.copy()
    assert_twins(env, *twins, steps=8)
    for each in (env, *twins):
        each.reset()
    assert_twins(env, *twins, steps=2)


@pytest.mark.parametrize("name", ["cartpole", "lander", "hopper", "connect four", "spread"])
def test_an_env_never_seeded_has_twins_and_can_go_back(name):
    env = BUILDERS[name]()
    env.reset()
    play(env, 3)
    twin, saved = env.copy(), env.state_dict()
    play(env, 15)
    env.load_state_dict(saved)
    assert_twins(env, twin, steps=30)


@pytest.mark.parametrize("name", ["cartpole", "lander", "spread"])
def test_a_pending_seed_is_kept(name, tmp_path):
    env = BUILDERS[name]()
    env.seed(4)
    twins = env.copy(), restored(env, BUILDERS[name](), tmp_path)
    for each in (env, *twins):
        each.reset()
    assert_twins(env, *twins, steps=2)


@pytest.mark.parametrize("name", ["cartpole", "taxi", "lander", "walker", "connect four", "spread"])
def test_twins_are_made_after_drawing(name, tmp_path):
    env = started(BUILDERS[name](), steps=3)
    assert env.render().ndim == 3
    play(env, 2)
    twin = env.copy()
    assert twin.render().shape == env.render().shape
    assert_twins(env, twin, restored(env, BUILDERS[name](), tmp_path))


def test_a_walker_has_twins_however_many_episodes_it_has_played():
    env = started(make("BipedalWalker-v3"))
    for episode in range(6):
        env.reset()
        play(env, 40, seed=episode)
        assert_twins(env, env.copy(), steps=60)


@pytest.mark.parametrize("steps", [0, 1])
@pytest.mark.parametrize("name", ["cartpole", "lander", "connect four"])
def test_twins_are_made_at_the_very_start(name, steps, tmp_path):
    env = started(BUILDERS[name](), steps)
    assert_twins(env, env.copy(), restored(env, BUILDERS[name](), tmp_path), steps=3)


def test_a_changed_mujoco_model_is_kept(tmp_path):
    env = make("Hopper-v5")
    env.model.opt.gravity[2] = -3
    env.model.body_mass[1] *= 2
    started(env, steps=5)
    twin = env.copy()
    assert twin.model.opt.gravity[2] == -3 and twin.model is not env.model
    assert_twins(env, twin, restored(env, make("Hopper-v5"), tmp_path))


@pytest.mark.parametrize("name", ["cartpole", "windy lander"])
def test_attributes_set_before_and_during_an_episode_are_kept(name, tmp_path):
    env = BUILDERS[name]()
    env.gravity = -5.0
    started(env, steps=3)
    env.set_attr("force_mag" if name == "cartpole" else "wind_power", 3.0)
    play(env, 3)
    assert_twins(env, env.copy(), restored(env, BUILDERS[name](), tmp_path))


def test_a_replay_that_leads_elsewhere_is_an_error():
    env = started(make("Hopper-v5"), steps=3)
    env.data.qpos[1] += 0.1
    play(env, 1)
    with pytest.raises(foreign.NotRestoredError, match="did not lead to the same observation"):
        env.copy()


def test_an_env_with_a_handle_is_restored_by_replay(tmp_path):
    def build():
        env = GymCounter(9)
        env.lock = threading.Lock()
        return as_env(env)

    env = started(build(), steps=4)
    assert_twins(env, restored(env, build(), tmp_path))


def test_an_endless_episode_keeps_no_endless_log(monkeypatch):
    monkeypatch.setattr(foreign, "MAX_REPLAY", 5)
    env = started(make("LunarLander-v3"), steps=9)
    assert env._events is None
    with pytest.raises(foreign.NotRestoredError):
        env.copy()
    env.reset()
    assert np.array_equal(env.copy().state(), env.state())


class Columns(Count):
    def __init__(self, view):
        super().__init__()
        self.whole, self.apart = np.arange(12.0).reshape(3, 4), np.zeros(4)[:2]
        self.parts = {"part": view(self.whole)}


@pytest.mark.parametrize(
    "view",
    [
        lambda a: a[:, 1],
        lambda a: a[::-1, ::-2],
        lambda a: a.T[1:],
        lambda a: a.view(np.int64)[1],
        lambda a: torch.from_numpy(a)[1:, 2],
    ],
)
def test_a_copys_arrays_are_views_of_each_other_as_the_originals_are(view):
    twin = (env := Columns(view)).copy().copy()
    assert twin.parts["part"].tolist() == env.parts["part"].tolist()
    assert type(twin.parts["part"]) is type(env.parts["part"])
    twin.parts["part"] += 100
    assert env.whole.max() == 11
    env.parts["part"] += 100
    assert twin.whole.tolist() == env.whole.tolist()


class Streaming(gymnasium.Env):
    """Its reward comes from a generator, and its observation shows nothing of that."""

    observation_space = action_space = gymnasium.spaces.Discrete(2)

    def __init__(self, restarts):
        self.restarts, self.stream = restarts, (n for n in range(999))

    def reset(self, seed=None, options=None):
        self.t, self.stream = 0, (n for n in range(999)) if self.restarts else self.stream
        return 0, {}

    def step(self, action):
        self.t += 1
        return 0, next(self.stream), self.t == 4, False, {}


def test_a_generator_that_outlives_a_reset_is_named_and_one_that_reset_makes_resumes(tmp_path):
    def rewards(restarts, steps):
        hooks = [RewardsPerEpisode(), Checkpoint(tmp_path / str(restarts))]
        env = as_env(Streaming(restarts))
        return run(RandomPolicy(), env, StopAfterNSteps(steps), hooks, seed=0)[0].rewards

    rewards(True, 6)
    assert rewards(True, 12) == [[0, 1, 2, 3]] * 3
    with pytest.warns(UserWarning, match="Streaming.stream can't be stored"):
        rewards(False, 6)


def test_a_copy_shares_a_module():
    assert Columns(lambda whole: np).copy().parts["part"] is np
