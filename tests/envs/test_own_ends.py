"""An override of `is_done` gives the same episodes alone, under a wrapper and on lanes."""

import gymnasium
import pytest

from rlcore import AbstractEnv, AbstractHook, RandomPolicy, StopAfterNEpisodes, evaluate, run
from rlcore.envs import check_env, make_vec
from rlcore.envs.adapters.from_gymnasium import GymnasiumEnv
from rlcore.envs.base import ask
from rlcore.wrappers import AbstractEnvWrapper, MaxTimeoutEnv


class Clock(AbstractEnv):
    def reset(self):
        self.t = 0

    def act(self, action):
        self.t += 1

    def state(self, player=None):
        return self.t

    def reward(self, player=None):
        return 0.0

    def is_terminated(self, player=None):
        return self.t >= 5

    def state_space(self, player=None):
        return range(9)

    def action_space(self, player=None):
        return range(2)


class Together(Clock):
    def players(self):
        return ("a", "b")


class InTurn(Together):
    def current_player(self):
        return self.players()[self.t % 2]


class Listed(Together):
    def active_players(self):
        return self.players() if self.t < 5 else ()


class Bare:
    def is_done(self):
        return self.t >= 2


class WithSuper:
    def is_done(self, player=None):
        return super().is_done(player) or self.t >= 2


class WithFlags:
    def is_done(self, player=None):
        return self.is_terminated(player) or self.is_truncated(player) or self.t >= 2


class Terminal(WithSuper):
    def is_terminated(self, player=None):
        return self.t >= 2


class Late:
    def is_done(self, player=None):
        return self.t >= 7


class Ends(AbstractHook):
    def __init__(self):
        self.seen = set()

    def post_episode(self, agent, env):
        for player in env.players() or (None,):
            self.seen.add(
                tuple(ask(f, player) for f in (env.state, env.is_terminated, env.is_truncated))
            )


def ends_of(env):
    with env:
        return run(RandomPolicy(), env, StopAfterNEpisodes(4), Ends(), seed=0).seen


@pytest.mark.parametrize("as_wrapper", [False, True])
@pytest.mark.parametrize("kind", [Clock, Together, InTurn, Listed])
@pytest.mark.parametrize(
    ("rule", "end"),
    [
        (Bare, (2, False, True)),
        (WithSuper, (2, False, True)),
        (WithFlags, (2, False, True)),
        (Terminal, (2, True, False)),
        (Late, (5, True, False)),
    ],
)
def test_the_episodes_are_the_same_everywhere(rule, end, kind, as_wrapper):
    cls = type("Own", (rule, AbstractEnvWrapper if as_wrapper else kind), {})

    def own():
        return cls(kind()) if as_wrapper else cls()

    assert ends_of(own()) == {end}
    assert ends_of(MaxTimeoutEnv(AbstractEnvWrapper(own()), 8)) == {end}
    assert ends_of(make_vec(own, 2)) == {end}


class Short(WithSuper, Clock):
    pass


def test_workers_and_check_env_agree():
    check_env(Short())
    assert ends_of(make_vec(Short, 2, processes=1)) == {(2, False, True)}


def test_a_subclass_may_add_a_truncation():
    class Shorter(Short):
        def is_truncated(self):
            return super().is_truncated() or self.t >= 1

    assert ends_of(make_vec(Shorter, 2)) == {(1, False, True)}


def test_a_batched_wrapper_ends_one_env_as_it_ends_lanes():
    class Cut(AbstractEnvWrapper):
        batched = True

        def is_done(self):
            return super().is_done() | (self.env.state() >= 2)

    assert ends_of(Cut(Clock())) == ends_of(Cut(make_vec(Clock, 2))) == {(2, False, True)}


def test_is_terminated_may_be_written_in_terms_of_is_done():
    class Over(Bare, Clock):
        def is_terminated(self):
            return self.is_done()

    assert ends_of(Over()) == ends_of(make_vec(Over, 2)) == {(2, True, False)}


@pytest.mark.parametrize("name", ["is_done", "is_terminated", "is_truncated"])
def test_a_subclass_of_the_gymnasium_adapter_may_override_any_end(name):
    cls = type("Tilted", (GymnasiumEnv,), {name: lambda self: self.state()[1] > 0.3})

    def own():
        return cls(gymnasium.make("CartPole-v1"))

    for env in (own(), AbstractEnvWrapper(own()), make_vec(own, 2)):
        assert list(evaluate(lambda env: 1, env, 2, seed=0).lengths) == [2, 2]
