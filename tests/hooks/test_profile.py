import sys

import pytest

from rlcore import AbstractHook, AbstractPolicy, StopAfterNSteps, current_run, fit, run
from rlcore.envs import RockPaperScissorsEnv, make_vec
from rlcore.games import CFR
from rlcore.hooks import Checkpoint, DoEveryNSteps, Evaluate, Profile, StepsPerEpisode
from tests.loop_parts import Count, zero

WAITS = []  # The clock. An evaluation would put a number back, but adds to a list.


@pytest.fixture(autouse=True)
def clock(monkeypatch):
    monkeypatch.setattr(sys.modules["rlcore.hooks.profile"], "perf_counter", lambda: sum(WAITS))


class SlowEnv(Count):
    def reset(self):
        super().reset()
        WAITS.append(0.5)

    def act(self, action):
        super().act(action)
        WAITS.append(1)


class SlowAgent(AbstractPolicy):
    def plan(self, env):
        WAITS.append(10)
        return 0

    def post_act(self, env):
        WAITS.append(100)


class SlowHook(AbstractHook):
    def pre_experiment(self, agent, env):
        current_run().between_steps(self.rest)

    def rest(self):
        WAITS.append(1_000)

    def post_episode(self, agent, env):
        WAITS.append(10_000)


@pytest.mark.parametrize(("env", "lanes"), [(SlowEnv, 1), (lambda: make_vec(SlowEnv, 2), 2)])
def test_each_second_is_counted_once(env, lanes):
    hooks = [SlowHook(), profile := Profile(), Evaluate(every=6, episodes=1), StepsPerEpisode()]
    run(SlowAgent(), env(), StopAfterNSteps(6), hooks)
    assert profile.seconds == {
        **{"env": 7, "acting": 60, "learning": 600, "evaluation": 33.5},
        **{"SlowHook": 20_000 + 6_000 / lanes, "Evaluate": 0, "StepsPerEpisode": 0},
    }
    header, first, *_ = (line.split() for line in str(profile).splitlines())
    assert header == ["part", "seconds", "share"] and first[0] == "SlowHook"


def test_it_times_fit_and_checkpoints_and_may_be_added_to_a_resumed_run(tmp_path, monkeypatch):
    ticks = iter(range(10**6))
    monkeypatch.setattr(sys.modules["rlcore.hooks.profile"], "perf_counter", ticks.__next__)
    game, tick = RockPaperScissorsEnv(), DoEveryNSteps(1, lambda *_: None)
    seconds = fit(CFR(game), game, StopAfterNSteps(3), [Profile(), tick])[0].seconds
    assert (seconds["learning"], seconds["DoEveryNSteps"], seconds["env"]) == (3, 3, 0)
    run(zero, Count(), StopAfterNSteps(2), Checkpoint(tmp_path))
    hooks = run(zero, Count(), StopAfterNSteps(6), [Checkpoint(tmp_path), Profile()])
    assert hooks[1].seconds["Checkpoint"] >= hooks[1].seconds["acting"] == 4
