"""The point between two steps, and resuming a run whose stop conditions have counted its step."""

import pytest

from rlcore import (
    AbstractHook,
    AbstractStopCondition,
    PostActStage,
    PostEpisodeStage,
    PostExperimentStage,
    PreExperimentStage,
    StopAfterNEpisodes,
    StopAfterNSteps,
    current_run,
    on,
    run,
)
from rlcore.envs import make_vec
from rlcore.hooks import Checkpoint
from tests.loop_parts import Count, zero


def test_it_follows_the_stop_check_of_every_step():
    events = []

    def stop(agent, env):
        events.append("check")
        return env.is_done()

    @on(PreExperimentStage)
    def register(agent, env):
        current_run().between_steps(lambda: events.append(current_run().stopping))

    end = on(PostEpisodeStage)(lambda agent, env: events.append("end"))
    run(zero, Count(2), stop, [register, end])
    assert events == ["check", False, "end", "check", True]


@pytest.mark.parametrize("env", [Count, lambda: make_vec(Count, 1)])
def test_stopped_by_lists_the_single_conditions_that_held(env):
    def at_three(agent, env):
        return env.state() == 3

    seen, steps = [], StopAfterNSteps(2)
    note = on(PostExperimentStage)(lambda agent, env: seen.extend(current_run().stopped_by))
    run(zero, env(), (steps & at_three) | StopAfterNEpisodes(2), note)
    assert seen == [steps, at_three]


def test_around_stop_changes_the_decision():
    class Overtime(AbstractHook):
        def pre_experiment(self, agent, env):
            current_run().around_stop(lambda check: lambda a, e: check(a, e) and e.is_done())

    run(zero, env := Count(), StopAfterNSteps(4), Overtime())
    assert env.acts == 6


class AtTheNthEnd(AbstractStopCondition):
    """Holds on one step only, so it must not count a step twice."""

    def __init__(self, n):
        self.n = n

    def reset(self):
        self.ends = 0

    def __call__(self, agent, env):
        self.ends += env.is_done()
        return self.ends == self.n


def after_ends(n):
    return lambda agent, env: current_run().episodes >= n


@pytest.mark.parametrize("stop", [AtTheNthEnd, after_ends, StopAfterNEpisodes])
def test_a_finished_run_stays_finished_until_its_limit_is_raised(tmp_path, stop):
    def last_step(n):
        run(zero, env := Count(), stop(n) | StopAfterNSteps(99), Checkpoint(tmp_path))
        return env.acts

    assert [last_step(n) for n in (2, 2, 3, 3, 5)] == [6, 6, 9, 9, 15]


def test_a_stop_conditions_state_is_taken_only_for_a_save(tmp_path):
    taken = []

    class Counted(AtTheNthEnd):
        def state_dict(self):
            taken.append(current_run().step)
            return super().state_dict()

    run(zero, Count(), Counted(10), Checkpoint(tmp_path, every=20))
    assert set(taken) == {0, 20, 30}


def test_a_crash_resumes_without_asking_a_condition_twice(tmp_path, capsys):
    def talkative(agent, env):
        print(step := current_run().step)
        return step >= 6

    crash = on(PostActStage)(lambda agent, env: 1 / (current_run().step - 5))
    with pytest.raises(ZeroDivisionError):
        run(zero, Count(), talkative, [crash, Checkpoint(tmp_path, every=4)])
    run(zero, Count(), talkative, [on(PostActStage)(lambda a, e: None), Checkpoint(tmp_path)])
    assert capsys.readouterr().out.split() == list("123456")
