"""What a hook or policy asks of the loop has its effect, or is told otherwise."""

import numpy as np
import pytest

from rlcore import (
    AbstractHook,
    Experiment,
    MultiAgentPolicy,
    PerLane,
    PostActStage,
    RandomPolicy,
    StopAfterNSteps,
    on,
    run,
)
from rlcore.envs import RockPaperScissorsEnv, TicTacToeEnv, make_vec
from rlcore.hooks import DoEveryNSteps
from tests.loop_parts import Count


class Callback(AbstractHook):
    answer = False

    def post_act(self, agent, env):
        return self.answer


class Catching(AbstractHook):
    def __call__(self, stage, agent, env, *args):
        return np.False_


def decorated():
    @on(PostActStage)
    def go_on(agent, env):
        return False

    return go_on


@pytest.mark.parametrize("lanes", [False, True])
@pytest.mark.parametrize("hook", [Callback, Catching, decorated, lambda: PerLane(Callback)])
def test_a_hook_that_returns_false_is_told_once_of_stop_conditions(hook, lanes):
    stop = StopAfterNSteps(6)
    with pytest.warns(UserWarning, match="returned False.*stop condition") as said:
        run(RandomPolicy(), make_vec(Count, 1) if lanes else Count(), stop, hook())
    assert (len(said), stop.count) == (1, 6)


@pytest.mark.parametrize("answer", [True, None, 0, [], np.zeros(2)], ids=repr)
def test_other_results_are_quiet(answer):
    (hook := Callback()).answer = answer
    assert run(RandomPolicy(), Count(), hook=hook) is hook


def test_a_helper_that_sounds_like_a_stage_is_the_hooks_own():
    class Tidy(AbstractHook):
        ended = 0

        def post_act(self, agent, env):
            self.end_episode(env)

        def end_episode(self, env):
            self.ended += env.is_done()

        def end_run(self):
            return self.ended

    assert run(RandomPolicy(), Count(), hook=Tidy()).end_run() == 1


@pytest.mark.parametrize("name", ["_on_step", "on_training_end", "post_epsiode"])
def test_a_misspelt_stage_with_no_parameters_is_still_refused(name):
    hook = type("Misspelt", (AbstractHook,), {name: lambda self: None})()
    with pytest.raises(TypeError, match="would never be called"):
        run(RandomPolicy(), Count(), hook=hook)


def test_a_stage_that_would_never_run_is_refused():
    class Waiting(AbstractHook):
        async def post_act(self, agent, env):
            pass

    class Yielding(AbstractHook):
        def post_act(self, agent, env):
            yield

    for hook in (Waiting(), Yielding()):
        with pytest.raises(TypeError, match="post_act .* would never run"):
            run(RandomPolicy(), Count(), hook=hook)


@pytest.mark.parametrize("picked", [False, True])
def test_a_team_plans_outside_a_run(picked):
    line_up = {"X": lambda env: env.legal_action_space()[0], "O": lambda env: 8}
    team, env = MultiAgentPolicy((lambda: line_up) if picked else line_up), TicTacToeEnv()
    for _ in range(3):
        env.act(team.plan(env))
    assert env.board == "XX......O"


def test_a_team_plans_for_players_that_act_at_once():
    team = MultiAgentPolicy({0: lambda env: 1, 1: lambda env: 2})
    assert team.plan(RockPaperScissorsEnv()) == {0: 1, 1: 2}
    (lanes := make_vec(RockPaperScissorsEnv, 2)).reset()
    assert {p: list(actions) for p, actions in team.plan(lanes).items()} == {0: [1, 1], 1: [2, 2]}
    with pytest.raises(ValueError, match="Give each of them a policy"):
        team.plan(TicTacToeEnv())


@pytest.mark.parametrize(
    ("mistake", "fix"),
    [
        (lambda: run(Experiment(RandomPolicy(), Count())), r"experiment\.run\(\)"),
        (lambda: DoEveryNSteps(lambda t, agent, env: None, n=2), "count first"),
        (lambda: run(RandomPolicy(), Count(), hook=Pushed()), "def __call__"),
        (lambda: run(RandomPolicy(), Count(), hook=Unrelated()), "Subclass AbstractHook"),
    ],
)
def test_habits_from_julia_are_told_what_to_write(mistake, fix):
    with pytest.raises(TypeError, match=fix):
        mistake()


class Pushed(AbstractHook):
    def push(self, stage, agent, env, *args):
        pass


class Unrelated:
    def __call__(self, stage, agent, env, *args):
        pass
