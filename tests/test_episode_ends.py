"""The runner decides once whether an episode has ended, and every part reads that decision."""

import pytest

from rlcore import (
    AbstractHook,
    MultiAgentPolicy,
    PostActStage,
    PostEpisodeStage,
    RandomPolicy,
    StopAfterNEpisodes,
    StopAfterNSteps,
    StopIfEnvTerminated,
    StopOnReturn,
    current_run,
    evaluate,
    on,
    run,
)
from rlcore._runner import nesting
from rlcore.envs import TicTacToeEnv, make_vec
from rlcore.hooks import (
    DoEveryNEpisodes,
    DoEveryNSteps,
    MultiAgentHook,
    StepsPerEpisode,
    TimePerStep,
    TotalRewardPerEpisode,
)
from rlcore.wrappers import MaxTimeoutEnv
from tests.loop_parts import Count, first_legal, zero

ENVS = pytest.mark.parametrize(
    "build",
    [Count, lambda n: MaxTimeoutEnv(Count(n), 99), lambda n: make_vec(lambda: Count(n), 1)],
    ids=["single", "wrapped", "lanes"],
)
BUDGET = 200


@on(PostEpisodeStage)
def lengthen(agent, env):
    env.set_attr("length", env.get_attr("length") + 1)


@ENVS
def test_a_curriculum_does_not_hide_an_end_from_later_parts(build):
    ends = []
    note = on(PostEpisodeStage)(lambda agent, env: ends.append(env.is_terminated()))
    stop = StopAfterNEpisodes(3) | StopAfterNSteps(BUDGET)
    assert run(zero, build(2), stop, [StepsPerEpisode(), lengthen, note])[0].steps == [2, 3, 4]
    assert ends == [True] * 3


@ENVS
@pytest.mark.parametrize("stop", [StopIfEnvTerminated(), lambda agent, env: env.is_done()])
def test_a_stop_condition_reads_the_end_that_was_decided(build, stop):
    hooks = run(zero, build(2), stop | StopAfterNSteps(BUDGET), [StepsPerEpisode(), lengthen])
    assert hooks[0].steps == [2]


def test_a_hook_that_resets_a_game_does_not_hide_its_end():
    again = DoEveryNEpisodes(1, lambda t, agent, env: env.reset())
    stop = StopAfterNEpisodes(2) | StopAfterNSteps(BUDGET)
    assert run(first_legal, TicTacToeEnv(), stop, [StepsPerEpisode(), again])[0].steps == [7, 7]


@ENVS
@pytest.mark.parametrize("length", [1, 5])
def test_post_act_may_end_an_episode_or_let_it_go_on(build, length):
    @on(PostActStage)
    def change(agent, env):
        if env.state() == min(length, 3):
            env.set_attr("length", length)

    counted = on(PostEpisodeStage)(lambda agent, env: counts.append(current_run().episodes))
    counts, hooks = [], [StepsPerEpisode(), change, counted]
    assert run(zero, build(3), StopAfterNEpisodes(2), hooks)[0].steps == [length] * 2
    assert counts == [1, 2]


@pytest.mark.parametrize(
    "stop",
    [
        StopIfEnvTerminated(),
        StopOnReturn(99, 1),
        lambda agent, env: False,
        StopAfterNSteps(10) & StopIfEnvTerminated(),
    ],
    ids=["terminated", "return", "function", "budget used up"],
)
def test_an_evaluation_that_would_never_stop_is_ended(stop, monkeypatch):
    monkeypatch.setattr(nesting, "EVALUATION_LIMIT", 2_000)
    played = StepsPerEpisode()
    look = DoEveryNSteps(1, lambda t, agent, env: run(agent, env, stop, played))
    with pytest.warns(UserWarning, match=r"ended after 2,000 steps.*StopAfterNSteps\(n\)"):
        run(zero, MaxTimeoutEnv(Count(99), 50), StopAfterNSteps(1), look)
    assert played.steps == [50] * 40


def test_an_evaluation_with_a_budget_uses_all_of_it(monkeypatch):
    monkeypatch.setattr(nesting, "EVALUATION_LIMIT", 2_000)
    played = StepsPerEpisode()

    @DoEveryNSteps(1).do
    def look(t, agent, env):
        run(agent, env, StopAfterNEpisodes(70) | StopIfEnvTerminated(), played)
        evaluate(agent, env, 70, hook=played)

    run(zero, MaxTimeoutEnv(Count(99), 50), StopAfterNSteps(1), look)
    assert played.steps == [50] * 140


def so_far(env, total, steps, *hooks, agent=zero):
    seen = []
    note = DoEveryNSteps(1, lambda t, agent, env: seen.append((total.reward, steps.count)))
    run(agent, env, StopAfterNSteps(4), [*(hooks or [total, steps]), note], seed=0)
    return seen


def test_the_return_and_length_so_far_can_be_read_during_an_episode():
    total, steps = TotalRewardPerEpisode(), StepsPerEpisode()
    assert so_far(Count(pay=2), total, steps) == [(2, 1), (4, 2), (6, 3), (2, 1)]
    assert (total.reward, steps.count) == (0, 0)
    seen = so_far(make_vec(Count, 2), total, steps)
    assert [(paid.tolist(), count.tolist()) for paid, count in seen] == [
        ([1, 1], [1, 1]),
        ([2, 2], [2, 2]),
    ]


def test_in_a_game_they_are_by_player_or_the_players_own():
    team = MultiAgentPolicy({"X": RandomPolicy(), "O": RandomPolicy()})
    whole = so_far(TicTacToeEnv(), TotalRewardPerEpisode(), StepsPerEpisode(), agent=team)
    assert whole[-1] == ({"X": 0, "O": 0}, 4)
    total, steps = TotalRewardPerEpisode(), StepsPerEpisode()
    own = so_far(TicTacToeEnv(), total, steps, MultiAgentHook({"X": total + steps}), agent=team)
    assert own[-1] == (0, 2)


def test_a_subclass_may_use_those_names_itself():
    class Counting(StepsPerEpisode):
        def pre_experiment(self, agent, env):
            self.count = "mine"

    assert run(zero, Count(), hook=Counting()).count == "mine"


def test_time_per_step_keeps_the_latest_times():
    assert len(run(zero, make_vec(Count, 3), StopAfterNSteps(60), TimePerStep(20)).times) == 20


class Ends(AbstractHook):
    def __init__(self):
        self.seen = []

    def __call__(self, stage: PostEpisodeStage, agent, env):
        self.seen.append(stage)


class StepsAndEnds(Ends):
    def __call__(self, stage: "PostActStage | PostEpisodeStage", agent, env, *args):
        self.seen.append(stage)


def test_a_hook_gets_the_stages_that_it_is_annotated_with():
    hooks = run(zero, Count(2), None, [Ends(), StepsAndEnds()])
    assert hooks[0].seen == [PostEpisodeStage]
    assert hooks[1].seen == [PostActStage, PostActStage, PostEpisodeStage]
    assert hooks[0].seen[0] in {PostEpisodeStage} and hooks[0].seen[0] != PostActStage
