"""The adapters on real envs of ale-py, MiniGrid, SuperSuit and Shimmy."""

import random
import subprocess
import sys

import gymnasium
import numpy as np
import pytest
import supersuit
from ale_py import AtariVectorEnv
from shimmy import OpenSpielCompatibilityV0

from rlcore import RandomPolicy, StopAfterNEpisodes, StopAfterNSteps, current_run, run
from rlcore._base import seeds, trees
from rlcore._base.checks import MissingExtraError, UsageError, UsageTypeError
from rlcore.envs import as_env, check_env, make, make_atari, make_vec
from rlcore.hooks import Checkpoint, DoEveryNEpisodes, RecordDataset, StepsPerEpisode
from rlcore.offline import MinariDataLoader
from tests.envs import zoo
from tests.envs.toys import GymCounter, assert_twins, play, restored, started


def spiel(name, **config):
    return as_env(OpenSpielCompatibilityV0(game_name=name, config=config or None))


class Reseeding(GymCounter):
    def __init__(self, generator):
        super().__init__()
        self.generator, self.resets = generator, 0

    def reset(self, *, seed=None, options=None):
        self.noise, self.resets = self.generator(seed), self.resets + 1
        return super().reset(seed=seed)

    def step(self, action):
        state, _, *rest = super().step(action)
        return state, self.noise.random(), *rest


BUILDERS = {
    "door and key": lambda: make("MiniGrid-DoorKey-5x5-v0", max_steps=9),
    "obstacles": lambda: make("MiniGrid-Dynamic-Obstacles-5x5-v0"),
    "baby": lambda: make("BabyAI-GoToObj-v0", max_steps=9),
    "leduc": lambda: spiel("leduc_poker"),
    "goofspiel": lambda: spiel("goofspiel", num_cards=4),
    "stacked": lambda: as_env(supersuit.frame_stack_v2(zoo.spread(max_cycles=5), 2)),
    "stacked in turns": lambda: as_env(supersuit.frame_stack_v1(zoo.spread_in_turns(max_cycles=3))),
    "sticky": lambda: as_env(supersuit.sticky_actions_v0(zoo.spread(max_cycles=5), 0.5)),
    "sticky alone": lambda: as_env(supersuit.sticky_actions_v0(gymnasium.make("CartPole-v1"), 0.5)),
    "black death": lambda: as_env(supersuit.black_death_v3(zoo.spread(max_cycles=4))),
    "default_rng": lambda: as_env(Reseeding(np.random.default_rng)),
    "RandomState": lambda: as_env(Reseeding(np.random.RandomState)),
    "Random": lambda: as_env(Reseeding(random.Random)),
}


@pytest.mark.parametrize("name", BUILDERS)
def test_they_pass_the_checker_and_have_twins(name, tmp_path):
    check_env(BUILDERS[name](), steps=25)
    env = started(BUILDERS[name](), 2)
    for _ in range(2):
        assert_twins(env, env.copy(), restored(env, BUILDERS[name](), tmp_path), steps=14)


def returns_of(env, seed, episodes=30):

    found = []
    hook = DoEveryNEpisodes(1, lambda *_: found.append(current_run().finished[0].total_reward))
    run(RandomPolicy(), env, StopAfterNEpisodes(episodes), hook, seed=seed)
    return found


def test_a_seed_fixes_all_episodes_of_leduc_poker_whose_payouts_cancel():
    env = spiel("leduc_poker")
    first = returns_of(env, 0)
    assert first == returns_of(spiel("leduc_poker"), 0) == returns_of(env, 0) != returns_of(env, 1)
    assert all(paid["player_0"] == -paid["player_1"] for paid in first)
    assert len({paid["player_0"] for paid in first}) > 4


def test_a_game_that_was_never_seeded_has_twins():
    env = spiel("leduc_poker")
    env.reset()
    assert_twins(env, env.copy(), steps=30)


def test_finding_out_that_an_env_reseeds_itself_leaves_no_trace():
    env = BUILDERS["default_rng"]()
    assert len(set(returns_of(env, 0, 5))) == 5 and env.resets == 5


def short_pong():
    return make("ALE/Pong-v5", max_num_frames_per_episode=160, obs_type="ram")


def test_atari_has_twins_in_later_episodes_despite_its_sticky_actions(tmp_path):
    env = started(short_pong(), 2 * 41 + 25)
    assert_twins(env, env.copy(), restored(env, short_pong(), tmp_path), steps=60)


def test_atari_passes_the_checker():
    check_env(make("ALE/Pong-v5"), steps=5, seed=3)


def atari_lanes(**settings):
    return AtariVectorEnv("pong", 2, num_threads=1, max_num_frames_per_episode=80, **settings)


def test_ataris_own_lanes_take_any_seed():
    by_size = sorted(range(8), key=lambda seed: seeds.derive(seed, seeds.Stream.LANE, 0))
    assert seeds.derive(by_size[-1], seeds.Stream.LANE, 0) >= 2**31
    with as_env(atari_lanes()) as env:
        for seed in (by_size[0], by_size[-1]):
            hook = run(RandomPolicy(), env, StopAfterNEpisodes(2), StepsPerEpisode(), seed=seed)
            assert len(hook.steps) >= 2


def test_resuming_ataris_own_lanes_says_that_new_episodes_start(tmp_path):
    with as_env(atari_lanes(autoreset_mode="SameStep", noop_max=0)) as env:
        hooks = [StepsPerEpisode(), Checkpoint(tmp_path)]
        with pytest.warns(UserWarning, match="will be refused"):
            run(RandomPolicy(), env, StopAfterNSteps(50), hooks, seed=0)
        hooks[1] = Checkpoint(tmp_path, exact=False)
        with pytest.warns(UserWarning, match="is not exact|will be refused"):
            run(RandomPolicy(), env, StopAfterNSteps(99), hooks, seed=0)
        assert hooks[0].steps == [20] * 4


def test_lanes_that_a_run_can_not_step_say_what_to_pass():
    flat = supersuit.pettingzoo_env_to_vec_env_v1(zoo.spread())
    for env in (flat, supersuit.concat_vec_envs_v1(flat, 2)):
        with pytest.raises(UsageTypeError, match="pass the PettingZoo parallel env itself"):
            run(RandomPolicy(), env)
    with pytest.raises(UsageError, match="batch_size"):
        as_env(atari_lanes(batch_size=1))


def test_minigrids_missions_come_through_lanes():
    env = make_vec("MiniGrid-Empty-5x5-v0", 2)
    run(RandomPolicy(), env, StopAfterNSteps(8), seed=0)
    assert trees.same(env[1].state()["mission"], "get to the green goal square")
    assert len(play(env[1].copy(), 3)) == 4


SCRIPT = """
import sys
from rlcore.envs import make
make("CartPole-v1")
assert not {"ale_py", "minigrid"} & set(sys.modules)
assert make("MiniGrid-Empty-5x5-v0").action_space().n == 7
assert make("Pong-v4").action_space().n == 6
"""


def test_make_imports_a_suite_when_it_is_asked_for_one_of_its_ids():
    subprocess.run([sys.executable, "-c", SCRIPT], check=True)


@pytest.mark.parametrize(
    ("id", "module", "package"),
    [("ALE/Unheard-v5", "ale_py", "ale-py"), ("MiniGrid-Unheard-v0", "minigrid", "minigrid")],
)
def test_a_missing_suite_is_named_with_its_install_command(id, module, package, monkeypatch):
    with pytest.raises(UsageError, match="no Gymnasium env"):
        make(id)
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(MissingExtraError, match=f"pip install {package}"):
        make(id)


def test_the_last_info_of_ataris_own_lanes_is_not_the_next_episodes():
    frames = []
    note = DoEveryNEpisodes(1, lambda t, agent, env: frames.append(dict(env.info())))
    with as_env(atari_lanes(autoreset_mode="SameStep", noop_max=0)) as env:
        run(RandomPolicy(), env, StopAfterNEpisodes(2), note, seed=0)
    assert frames and all("episode_frame_number" not in info for info in frames)


@pytest.mark.parametrize(("game", "pressed"), [("Pong", {"NOOP"}), ("Backgammon", set())])
def test_the_idle_frames_of_make_atari_press_nothing(game, pressed):
    env, seen = make_atari(game), set()
    core = env.env.unwrapped
    step = core.step
    core.step = lambda action: seen.add(core.get_action_meanings()[action]) or step(action)
    env.reset()
    assert seen == pressed


def test_a_recording_of_make_atari_names_an_env_that_can_be_made(tmp_path):
    env, path = make_atari("Pong", max_episode_steps=5), tmp_path / "pong-v0"
    run(RandomPolicy(), env, StopAfterNSteps(3), RecordDataset(path), seed=0)
    again = MinariDataLoader(path).make_env()
    assert again.state_space() == env.state_space()
    assert run(RandomPolicy(), again, hook=StepsPerEpisode()).steps == [5]


@pytest.mark.parametrize(
    ("id", "module", "extra"),
    [
        ("Hopper-v5", "imageio", "mujoco"),
        ("Hopper-v5", "mujoco", "mujoco"),
        ("LunarLander-v3", "Box2D", "box2d"),
        ("MiniGrid-Unheard-v0", "minigrid", "minigrid"),
        ("ALE/Unheard-v5", "ale_py", "atari"),
    ],
)
def test_any_missing_part_of_an_extra_names_that_extra(id, module, extra, monkeypatch):
    for name in [name for name in sys.modules if name.startswith(f"gymnasium.envs.{extra}")]:
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(MissingExtraError, match=f'"{extra}" extra'):
        make(id)
