import pytest

from rlcore import (
    MultiAgentPolicy,
    PostActStage,
    PostEpisodeStage,
    PreActStage,
    PreEpisodeStage,
    StopAfterNEpisodes,
    StopAfterNSteps,
    evaluate,
    run,
)
from rlcore._base.checks import MistakeError, UsageError
from rlcore.envs import RockPaperScissorsEnv, make_vec
from rlcore.hooks import (
    AbstractHook,
    Checkpoint,
    DoEveryNEpisodes,
    DoEveryNSteps,
    DoOnExit,
    MultiAgentHook,
    RewardsPerEpisode,
    StepsPerEpisode,
    TimePerStep,
    TotalRewardPerEpisode,
)
from tests.loop_parts import Count, Events, Noisy, Recorder, Script, Spans, lanes_of, zero


def game():
    return Script(("A", {"A": 1, "B": 10}), ("B", {"A": 2, "B": 20}), ("A", {"A": 4, "B": 40}))


def records(**keywords):
    return TotalRewardPerEpisode(**keywords) + RewardsPerEpisode(**keywords) + StepsPerEpisode()


def results(hook):
    return hook[0].rewards, hook[1].rewards, hook[2].steps


def test_lanes_are_kept_apart():
    hook = run(zero, lanes_of(Count(1, 5), Count(2, 1)), StopAfterNSteps(6), records())
    assert results(hook) == ([5, 5, 2, 5], [[5], [5], [1, 1], [5]], [1, 1, 2, 1])


def test_a_game_gives_dicts_unless_a_player_is_named():
    by_player = {"A": [7], "B": [70]}, {"A": [[1, 2, 4]], "B": [[10, 20, 40]]}, [3]
    assert results(run(zero, game(), None, records())) == by_player
    assert results(run(zero, game(), None, records(player="B"))) == ([70], [[10, 20, 40]], [3])


def test_a_players_hooks_count_its_moves_and_what_came_before_its_first():
    hook = run(zero, game(), StopAfterNSteps(7), MultiAgentHook({"A": records(), "B": records()}))
    assert results(hook["A"]) == ([7, 7], [[3, 4]] * 2, [2, 2])
    assert results(hook["B"]) == ([70, 70], [[70]] * 2, [1, 1])


def test_a_player_that_never_moves_still_has_a_return():
    hook = run(zero, Script(("A", {"B": -1})), None, MultiAgentHook({"B": list(records())}))
    assert results(hook["B"]) == ([-1], [[-1]], [0])


@pytest.mark.parametrize("compose", [False, True])
def test_a_players_hooks_on_lanes(compose):
    env = lanes_of(Spans(A=(0, 4), B=(0, 1)), Spans(A=(0, 4), B=(1, 3)))
    total = TotalRewardPerEpisode()
    run(zero, env, None, MultiAgentHook({"B": total + StepsPerEpisode() if compose else total}))
    assert total.rewards == [1, 2]


def test_a_wrong_player_is_refused():
    with pytest.raises(UsageError, match="no player 'C'"):
        run(zero, game(), None, TotalRewardPerEpisode("C"))
    with pytest.raises(UsageError, match="no player 'C'"):
        run(zero, game(), None, MultiAgentHook({"C": Events()}))
    with pytest.raises(UsageError, match="no players"):
        run(zero, Count(), None, MultiAgentHook({"A": Events()}))
    used = run(zero, Count(), None, TotalRewardPerEpisode())
    with pytest.raises(UsageError, match="Use a new one"):
        run(zero, game(), None, used)
    assert used.rewards == [3]


def test_a_players_post_act_comes_when_it_is_next_to_move_or_cut_off():
    hook = run(zero, game(), StopAfterNSteps(4), MultiAgentHook({"A": Events()}))["A"]
    assert [entry[1:] for entry in hook.log] == [
        ("pre_experiment", None),
        *[("pre_episode", 0), ("pre_act", 0), ("post_act", 2), ("pre_act", 2), ("post_act", 3)],
        ("post_episode", 3),
        *[("pre_episode", 0), ("pre_act", 0), ("post_act", 1)],
        ("post_experiment", None),
    ]


class Agents(AbstractHook):
    def __init__(self):
        self.seen = []

    def post_act(self, agent, env):
        self.seen.append(agent)


@pytest.mark.parametrize("learn", [True, False])
def test_each_players_hook_gets_that_players_policy(learn):
    a, b, env = Recorder(), Recorder(), make_vec(RockPaperScissorsEnv, 2)
    for agent, expected in [
        (a, [a, a]),
        (MultiAgentPolicy({0: zero, 1: b}), [zero, zero]),
        (MultiAgentPolicy(lambda env: {0: (a, zero)[env.lane], 1: b}), [a, zero]),
    ]:
        assert run(agent, env, None, MultiAgentHook({0: Agents()}), learn=learn)[0].seen == expected


def test_a_function_picks_each_episodes_hooks():
    total, events, seats = TotalRewardPerEpisode(), Events(), iter("ABA")
    hook = MultiAgentHook(lambda: {next(seats): total + events})
    run(zero, game(), StopAfterNEpisodes(3), hook)
    assert total.rewards == [7, 70, 7]
    assert events.stages.count("pre_experiment") == events.stages.count("post_experiment") == 1


def test_a_players_hook_that_would_mix_lanes_is_refused():
    class Mixes(Agents):
        def pre_episode(self, agent, env):
            self.seen = []

    with pytest.raises(UsageError, match="PerLane"):
        run(zero, make_vec(RockPaperScissorsEnv, 2), None, MultiAgentHook({0: Events() + Mixes()}))


def test_a_players_hook_sees_an_evaluations_limit():
    hook = MultiAgentHook({"A": StepsPerEpisode(), "B": StepsPerEpisode()})
    evaluate(zero, Script(*[("A", {}), ("B", {})] * 9), 2, max_episode_steps=5, hook=hook)
    assert (hook["A"].steps, hook["B"].steps) == ([3, 3], [2, 2])


@pytest.mark.parametrize("env", [Count, lambda: make_vec(Count, 3)])
def test_time_per_step_has_an_entry_for_each_step(env):
    times = run(zero, env(), StopAfterNSteps(6), TimePerStep()).times
    assert len(times) == 6 and min(times) >= 0


def test_periodic_counts_add_up_over_runs():
    steps, episodes = [], []

    @DoEveryNSteps(4).do
    def every_four(t, agent, env):
        steps.append(t)

    hook = every_four + DoEveryNEpisodes(2, lambda t, a, env: episodes.append((t, env.state())))
    for _ in range(4):
        run(zero, Count(), None, hook)
    assert (steps, episodes) == ([4, 8, 12], [(2, 3), (4, 3)])


def test_one_decorator_can_make_two_hooks():
    every, seen = DoEveryNSteps(3), []
    hooks = [every.do(lambda t, a, e: seen.append(1)), every.do(lambda t, a, e: seen.append(2))]
    run(zero, Count(), None, hooks)
    assert seen == [1, 2]


def test_do_on_exit_runs_after_an_error():
    seen = []
    hook = DoOnExit(lambda: seen.append("bare")) + DoOnExit(lambda agent, env: seen.append(env.t))
    with pytest.raises(ZeroDivisionError):
        run(lambda env: 0 // (2 - env.t), Count(), None, hook)
    assert seen == ["bare", 2]


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: DoEveryNSteps(0), "at least 1"),
        (lambda: DoEveryNSteps(print), "count first"),
        (lambda: DoEveryNEpisodes(1, lambda agent, env: 0), r"\(t, agent, env\)"),
        (lambda: DoEveryNSteps(5), "has no function"),
        (lambda: DoEveryNSteps(10)(print), r"@DoEveryNSteps\(10\)\.do"),
        (lambda: DoEveryNEpisodes()(print), r"@DoEveryNEpisodes\(1\)\.do"),
        (lambda: DoEveryNSteps.do(print), "count before .do"),
        (lambda: DoEveryNSteps(10).do(), "no brackets"),
        (lambda: TimePerStep()(print), "@on"),
        (DoOnExit, "@DoOnExit"),
        (lambda: DoOnExit(None), "must be a function"),
        (lambda: DoOnExit(lambda t: 0), r"\(agent, env\)"),
        (lambda: MultiAgentHook(Events()), "dict of hooks"),
        (lambda: MultiAgentHook({"A": print}), "Expected a hook"),
    ],
)
def test_bad_arguments(build, message):
    with pytest.raises(MistakeError, match=message):
        run(zero, game(), None, build())


@pytest.mark.parametrize("env", [Noisy, game])
def test_a_long_record_of_rewards_is_resumed(tmp_path, env):
    def train(folder, steps):
        hooks = [RewardsPerEpisode(), Checkpoint(tmp_path / folder)]
        return run(zero, env(), StopAfterNSteps(steps), hooks, seed=0)[0]

    train("cut", 2_000)
    assert train("cut", 2_100).rewards == train("whole", 2_100).rewards


@pytest.mark.parametrize(
    ("stage", "expected"),
    [
        (PreEpisodeStage, [(2, 0), (4, 0)]),
        (PostEpisodeStage(), [(2, 3)]),
        (PreActStage, [(2, 0), (4, 1), (6, 2), (8, 0)]),
        (PostActStage, [(2, 1), (4, 2), (6, 3), (8, 1)]),
    ],
)
def test_any_stage_can_be_counted_and_resumed(tmp_path, stage, expected):
    seen = []
    for steps in (4, 8):
        every = DoEveryNEpisodes(2, print, stage=stage)
        hook = every.do(lambda t, agent, env: seen.append((t, env.state())))
        run(zero, make_vec(Count, 2), StopAfterNSteps(steps), [hook, Checkpoint(tmp_path)])
    assert seen == expected
    with pytest.raises(MistakeError, match="PreEpisodeStage"):
        DoEveryNEpisodes(stage="start")
