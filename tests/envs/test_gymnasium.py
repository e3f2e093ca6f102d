"""The Gymnasium adapter, both ways."""

import subprocess
import sys

import gymnasium
import numpy as np
import pytest

from rlcore import RandomPolicy, run
from rlcore._base.checks import UsageError, UsageTypeError
from rlcore.envs import (
    FULL_ACTION_SET,
    MINIMAL_ACTION_SET,
    TicTacToeEnv,
    as_env,
    check_env,
    make,
    make_vec,
    to_gymnasium,
    to_pettingzoo,
)
from tests.envs.toys import TAXI, Counter, GymCounter, Masked, started


def test_the_adapter_shows_what_gymnasium_gives():
    theirs, ours = (f("CartPole-v1", max_episode_steps=3) for f in (gymnasium.make, make))
    assert np.array_equal(started(ours, seed=5).state(), theirs.reset(seed=5)[0])
    for _ in range(3):
        state, *rest = theirs.step(1)
        ours.act(1)
        assert np.array_equal(ours.state(), state)
        assert [ours.reward(), ours.is_terminated(), ours.is_truncated(), ours.info()] == rest
    ours.reset()
    assert np.array_equal(ours.state(), theirs.reset()[0]) and not ours.is_done()
    assert ours.action_style is MINIMAL_ACTION_SET


@pytest.mark.parametrize("place", ["info", "observation", "method"])
def test_masks_are_found_even_before_a_reset(place):
    env = as_env(gymnasium.wrappers.TimeLimit(GymCounter(mask_in=place), 9))
    assert env.action_style is FULL_ACTION_SET
    assert started(env).legal_action_space() == [0]
    assert env.child(0).legal_action_space_mask().tolist() == [False, True, False]


@pytest.mark.parametrize("name", ["CartPole-v1", TAXI, "Blackjack-v1", "Pendulum-v1", "Hopper-v5"])
def test_gymnasiums_envs_pass_our_checker(name):
    check_env(make(name), steps=30)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: make("Cartpol-v1"), "Did you mean 'CartPole-v1'"),
        (lambda: make("CartPole-v9"), "no Gymnasium env 'CartPole-v9'"),
        (lambda: make("no_such_module:Env-v0"), "no_such_module"),
        (lambda: make("CartPole-v1", gravty=1), "gravty"),
        (lambda: make(Counter()), "use as_env"),
        (lambda: as_env("CartPole-v1"), "Make it first"),
        (lambda: as_env(Counter), r"Pass an instance: Counter\(\)"),
        (lambda: make("CartPole-v1").state(), r"call reset\(\) first"),
        (lambda: to_gymnasium(TicTacToeEnv()), "to_pettingzoo"),
        (lambda: to_gymnasium(make_vec(Counter, 2)), "one single-agent env"),
        (lambda: to_pettingzoo(Counter()), "to_gymnasium"),
    ],
)
def test_mistakes_name_the_fix(mistake, message):
    with pytest.raises((UsageError, UsageTypeError), match=message):
        mistake()


def test_an_env_made_without_a_render_mode_still_draws():
    with started(make("CartPole-v1")) as env:
        assert env.render().shape == (400, 600, 3) and env.render_mode is None


def test_the_exported_env_offers_its_mask_and_comes_back():
    exported = to_gymnasium(Masked([1, 0, 1], [0, 1, 0]))
    assert exported.reset()[1]["action_mask"].tolist() == [1, 0, 1]
    assert exported.step(0)[:4] == (1, 1.0, False, False)
    assert exported.action_masks().tolist() == [False, True, False]
    run(RandomPolicy(), exported, seed=0)
    assert exported.env.received[1] == 1


def test_maskable_ppo_trains_on_our_env_within_its_mask():
    from sb3_contrib import MaskablePPO

    env = Masked([1, 0, 1], [0, 1, 0], length=99)
    MaskablePPO("MlpPolicy", to_gymnasium(env), n_steps=32, batch_size=32, seed=0).learn(32)
    assert {int(a) for a in env.received[::2]} == {0, 2}
    assert {int(a) for a in env.received[1::2]} == {1}


def test_envs_and_wrappers_do_not_import_torch():
    code = "import sys, rlcore.envs, rlcore.wrappers; assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_a_mask_of_unknown_form_for_mixed_actions_is_refused():
    class Mixed(gymnasium.Env):
        observation_space = gymnasium.spaces.Discrete(1)
        action_space = gymnasium.spaces.Tuple([observation_space, gymnasium.spaces.Box(0, 1)])

        def reset(self, seed=None, options=None):
            return 0, {"action_mask": [1, 0, 1, 1, 0]}

    with pytest.raises(ValueError, match="action_mask"):
        run(RandomPolicy(), Mixed())
