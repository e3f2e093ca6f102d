import copy
import itertools
import threading

import pytest

from rlcore import (
    AbstractStopCondition,
    PerLane,
    PostActStage,
    StopAfterNEpisodes,
    StopAfterNoImprovement,
    StopAfterNSeconds,
    StopAfterNSteps,
    StopIfAll,
    StopIfAny,
    StopIfEnvTerminated,
    StopOnReturn,
    StopSignal,
    current_run,
    on,
    run,
)
from rlcore._base.checks import MistakeError, UsageError
from rlcore.core import stop
from rlcore.envs import TicTacToeEnv, make_vec
from rlcore.hooks import Checkpoint, DoEveryNEpisodes, Evaluate, StopOnMetric
from rlcore.wrappers import MaxTimeoutEnv
from tests.loop_parts import Count, Script, first_legal, zero


def steps(condition, env=None, hook=None):
    env = Count() if env is None else env
    run(zero, env, condition, hook)
    return env.acts


def test_either_side_may_be_a_function():
    def at_two(agent, env):
        return env.state() == 2

    assert isinstance(at_two | StopAfterNSteps(9), StopIfAny)
    assert isinstance(at_two & StopAfterNSteps(9), StopIfAll)
    assert steps(at_two | StopAfterNSteps(9)) == steps(StopAfterNSteps(9) | at_two) == 2
    assert steps(at_two & StopAfterNSteps(9)) == steps(StopAfterNSteps(9) & at_two) == 11


def test_every_part_is_asked_at_every_step():
    asked = []
    assert steps(StopAfterNSteps(4) | (lambda agent, env: asked.append(1))) == len(asked) == 4
    assert steps(StopAfterNEpisodes(1) & StopAfterNSteps(4)) == 4


def test_or_and_and_point_to_the_operators():
    with pytest.raises(TypeError, match=r"\| and &"):
        _ = StopAfterNSteps(1) or StopAfterNSteps(2)


def test_plus_points_to_the_operators():
    for left in (StopAfterNSteps(1), lambda agent, env: True):
        with pytest.raises(TypeError, match=r"a \| b.*a & b"):
            _ = left + StopAfterNSteps(2)


def counting_to(n):
    calls = itertools.count(1)
    return lambda agent, env: next(calls) >= n


@pytest.mark.parametrize(
    "build",
    [
        lambda: StopAfterNSteps(12),
        lambda: counting_to(12),
        lambda: StopAfterNSteps(99) | counting_to(12),
        lambda: StopOnReturn(0, window=4),
        lambda: StopAfterNoImprovement(lambda: 0, 3),
        lambda: StopOnMetric("episode/return", above=0, window=4),
    ],
)
def test_a_condition_that_stands_twice_counts_once(build):
    twice, ends = build(), []
    either = (StopAfterNSteps(99) & twice) | (StopAfterNSteps(2) & twice)
    note = on(PostActStage)(lambda agent, env: ends.append(current_run().step))
    run(zero, Count(3), either, note)
    assert ends[-1] == 12


def test_a_metric_that_is_asked_through_a_function_is_refused():
    metric = StopOnMetric("episode/return", above=0)
    with pytest.raises(UsageError, match="would never fire"):
        run(zero, Count(3), lambda agent, env: metric(agent, env))


@pytest.mark.parametrize("base", [AbstractStopCondition, object])
def test_a_users_condition_is_reset_by_each_run(base):
    class Four(base):
        def reset(self):
            self.count = 0

        def __call__(self, agent, env):
            self.count += 1
            return self.count >= 4

    four = Four()
    assert [steps(four), steps(four), steps(four | StopAfterNSteps(9))] == [4, 4, 4]


class Fourth(AbstractStopCondition):
    def reset(self):
        self.count = 0

    def __call__(self, agent, env):
        self.count += 1
        return self.count >= 4


def fourth():
    count = itertools.count(1)
    return lambda agent, env: next(count) >= 4


def last_step(condition, *hooks):
    seen = []
    note = on(PostActStage)(lambda agent, env: seen.append(current_run().step))
    run(zero, make_vec(Count, 2), condition, [note, *hooks])
    return seen[-1]


@pytest.mark.parametrize("factory", [Fourth, fourth, lambda: StopAfterNSteps(4)])
def test_lanes_share_a_stop_condition_unless_it_is_per_lane(factory):
    assert last_step(factory()) == 4
    each = PerLane(factory)
    assert [last_step(each), last_step(each | StopAfterNSteps(99))] == [8, 8]
    assert len(each) == 2


def test_a_condition_for_each_lane_resumes(tmp_path):
    assert last_step(PerLane(Fourth) | StopAfterNSteps(4), Checkpoint(tmp_path)) == 4
    assert last_step(PerLane(Fourth) | StopAfterNSteps(99), Checkpoint(tmp_path)) == 8


def test_a_spent_closure_warns():
    count = itertools.count(1)

    def after_three(agent, env):
        return next(count) >= 3

    assert steps(after_three) == 3
    with pytest.warns(UserWarning, match="after_three was used before"):
        assert steps(after_three | StopAfterNSteps(9)) == 1
    assert steps(lambda agent, env: True) == 1


def test_the_clock_starts_with_each_run(monkeypatch):
    now = [0.0]
    monkeypatch.setattr(stop, "time", type("Clock", (), {"monotonic": lambda: now[0]}))
    tick = on(PostActStage)(lambda agent, env: now.append(now.pop() + 1))
    condition = StopAfterNSeconds(4.5)
    now[0] = 100
    assert [steps(condition, hook=tick), steps(condition, hook=tick)] == [5, 5]


@pytest.mark.parametrize(
    ("scores", "delta", "episodes"),
    [([1, 2, 2, 2, 9], 0, 4), ([1, 1.1, 1.2, 9], 0.5, 3), ([None, None, None, 1, 0, 0], 0, 6)],
)
def test_no_improvement(scores, delta, episodes):
    assert steps(StopAfterNoImprovement(iter(scores).__next__, 2, delta)) == 3 * episodes


def test_stop_on_return_waits_for_a_full_window():
    assert steps(StopOnReturn(3, 4)) == 12
    env = Count(1, pay=0)
    raise_pay = DoEveryNEpisodes(1, lambda t, agent, env: env.set_attr("pay", t))
    assert steps(StopOnReturn(2.5, 2), env, raise_pay) == 4


def test_stop_on_return_needs_a_player_in_a_game():
    game = Script(("A", {"B": 1}))
    run(zero, game, StopOnReturn(1, 2, player="B"))
    with pytest.raises(UsageError, match="Pass player="):
        run(zero, game, StopOnReturn(1, 2) | StopAfterNSteps(1))
    with pytest.raises(UsageError, match="no player 'C'"):
        run(zero, game, StopOnReturn(1, 2, player="C"))


def test_truncation_is_not_termination():
    assert steps(StopIfEnvTerminated() | StopAfterNSteps(9)) == 3
    assert steps(StopIfEnvTerminated() | StopAfterNSteps(9), MaxTimeoutEnv(Count(), 2)) == 9
    game = TicTacToeEnv()
    run(first_legal, game, StopIfEnvTerminated())
    assert game.winner == "X"


def test_a_signal_comes_from_any_thread_and_stays_set():
    signal = StopSignal()

    @on(PostActStage)
    def send(agent, env):
        if env.acts == 5:
            thread = threading.Thread(target=signal.set)
            thread.start()
            thread.join()

    assert [steps(signal, hook=send), steps(signal)] == [5, 1]
    assert copy.deepcopy(signal).is_set()
    signal.clear()
    assert steps(signal | StopAfterNSteps(3)) == 3


@pytest.mark.parametrize(
    "build",
    [
        lambda: StopAfterNSteps(0),
        lambda: StopAfterNSteps(1.5),
        lambda: StopAfterNSteps("10"),
        lambda: StopAfterNEpisodes(-1),
        lambda: StopAfterNSeconds(0),
        lambda: StopAfterNSeconds(float("nan")),
        lambda: StopAfterNoImprovement(3.0, 1),
        lambda: StopAfterNoImprovement(lambda agent: 0, 1),
        lambda: StopAfterNoImprovement(lambda: 0, 0),
        lambda: StopOnReturn(1, 0),
        lambda: StopAfterNSteps(1) | 5,
        StopIfAny,
    ],
)
def test_bad_limits_are_refused_when_built(build):
    with pytest.raises(MistakeError):
        build()


def test_a_whole_float_is_a_count():
    assert steps(StopAfterNSteps(1e1)) == 10


def test_a_hook_in_a_combination_is_led_to_its_stop_conditions():
    with pytest.raises(TypeError, match=r"\.reaches\(\) or \.plateau"):
        StopAfterNSteps(9) | Evaluate(every=5)
