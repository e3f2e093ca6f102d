import dataclasses
import math
import threading

import pytest
from gymnasium.spaces import Discrete

from rlcore import (
    MultiAgentPolicy,
    PostEpisodeStage,
    RandomPolicy,
    StopAfterNSteps,
    StopSignal,
    current_run,
    on,
    run,
)
from rlcore._base.checks import MistakeError, UsageError
from rlcore.algorithms import QLearning
from rlcore.envs import TicTacToeEnv, make, make_vec
from rlcore.hooks import (
    Checkpoint,
    DoEveryNSteps,
    Evaluate,
    EvaluationRecord,
    History,
    MultiAgentHook,
    Progress,
)
from tests.loop_parts import Bandit, Count, Logged, Noisy, Script, lanes_of, zero


def scoring(*scores, **keywords):
    scores = iter(scores)
    return Evaluate(every=2, episodes=1, score=lambda result: next(scores), **keywords)


def test_history_and_logs():
    hook = Evaluate(Count(2, 1.5), every=5, episodes=2)
    assert hook.best is None
    logged = run(zero, make_vec(Count, 2), StopAfterNSteps(10), hook + Logged())[1]
    assert [vars(record) for record in hook.history] == [
        {"step": step, "score": 3, "mean": 3, "std": 0, "returns": [3, 3], "lengths": [2, 2]}
        for step in (6, 10)
    ]
    assert logged.rows[:4] == [
        (6, "eval/return", 3),
        (6, "eval/return_std", 0),
        (6, "eval/length", 2),
        (6, "eval/score", 3),
    ]


def test_plateau_and_reaches():
    hook = scoring(1, 2, 2, 2, 0, 0, 0, 5, 9)
    stop = hook.plateau(2)
    run(zero, Count(), stop, hook)
    assert len(hook.history) == 4
    run(zero, Count(), stop, hook)
    assert len(hook.history) == 7
    run(zero, Count(), hook.reaches(2), hook)
    assert hook.history[-1].score == 5
    with pytest.raises(UsageError, match="as a hook"):
        run(zero, Count(), stop)


def test_the_first_best_agent_is_kept(tmp_path):
    hook = scoring(math.nan, 1, 3, 3, 2)
    hook.keep_best = tmp_path / "new" / "best"
    run(Bandit(), Count(), StopAfterNSteps(10), hook)
    assert hook.best.step == 6 and hook.keep_best.read_text().startswith("6 ")


def test_every_evaluation_has_its_own_seed():
    def means():
        hooks = [Evaluate(every=2, episodes=1), Evaluate(Noisy(), every=2, episodes=1)]
        for _ in range(2):
            run(RandomPolicy(), Noisy(), StopAfterNSteps(4), hooks, seed=0)
        return [record.mean for hook in hooks for record in hook.history]

    assert means() == means() and len(set(means())) == 8


def test_an_evaluation_cut_short_is_not_recorded():
    signal = StopSignal()

    def agent(env):
        if current_run().parent and current_run().step == 4:
            signal.set()
        return 0

    hook = run(agent, Count(), signal, Evaluate(every=2, episodes=3) + Logged())
    assert hook[0].history == hook[1].rows == []


def test_players():
    def evaluated(hook):
        logged = run(zero, Script(("A", {"A": 1}), ("B", {"B": 2})), None, hook + Logged())[1]
        return {name: value for _, name, value in logged.rows if "std" not in name}

    both = {"eval/return/A": 1, "eval/return/B": 2, "eval/length": 2}
    only_b = {"eval/return": 2, "eval/length": 2, "eval/score": 2}
    assert evaluated(Evaluate(every=2)) == both
    assert evaluated(Evaluate(every=2, score=lambda r: r.mean["A"])) == both | {"eval/score": 1}
    assert evaluated(Evaluate(every=2, player="B")) == only_b
    assert evaluated(MultiAgentHook({"B": Evaluate(every=1)})) == only_b


def test_agent_builds_what_is_evaluated():
    for agent in (lambda: lambda env: 1, lambda agent: lambda env: 1 - agent(env)):
        hook = run(zero, Noisy(), StopAfterNSteps(1), Evaluate(every=1, agent=agent))
        assert all(r >= n for r, n in zip(hook.best.returns, hook.best.lengths, strict=True))


def test_mistakes_fail_before_the_first_step(tmp_path):
    game, locked, best = Script(("A", {})), Count(), tmp_path / "best"
    locked.lock, plain = threading.Lock(), Evaluate()
    team = MultiAgentPolicy({"A": zero, "B": zero})
    for message, arguments in {
        r"save\(path\)": (zero, Count(), None, Evaluate(keep_best=best)),
        "is a folder": (Bandit(), Count(), None, Evaluate(keep_best=tmp_path)),
        "keep_best needs one number": (Bandit(), game, None, Evaluate(keep_best=best)),
        "0 learning agents": (team, game, None, Evaluate(keep_best=best, player="A")),
        "stop condition needs one number": (zero, game, plain.reaches(1), plain),
        "no player 'C'": (zero, game, None, Evaluate(player="C")),
        "second env": (zero, locked, None, Evaluate()),
    }.items():
        with pytest.raises(UsageError, match=message):
            run(*arguments)
        assert arguments[1].t == 0
    for keywords in ({"env": 100}, {"every": 0}, {"episodes": 0}, {"score": 1}, {"agent": {}}):
        with pytest.raises(MistakeError):
            Evaluate(**keywords)


def test_several_hooks_log_under_several_names(capsys):
    hooks = [Evaluate(Count(1, pay), every=3) for pay in (5, 7)]
    hooks += [Evaluate(Count(1, 9), every=3, name="hard"), logged := Logged(), Progress()]
    run(zero, Count(), None, hooks)
    returns = {name: value for _, name, value in logged.rows if name.endswith("return")}
    assert returns == {"eval/return": 5, "eval/2/return": 7, "eval/hard/return": 9}
    assert "eval 5  eval/2 7  eval/hard 9" in capsys.readouterr().out
    assert run(zero, Count(), None, [hooks[1], Logged()])[1].rows[0] == (3, "eval/return", 7)
    with pytest.raises(UsageError, match="its own name"):
        run(zero, Count(), None, [Evaluate(name="a"), Evaluate(name="a")])
    with pytest.raises(UsageError, match="must be some text"):
        Evaluate(name="")


def test_each_players_hook_has_a_name_of_its_own():
    team = MultiAgentHook({"A": Evaluate(every=1), "B": Evaluate(every=1)})
    rows = run(zero, Script(("A", {"A": 1}), ("B", {"B": 2})), None, team + Logged())[1].rows
    assert {n: v for _, n, v in rows if "score" in n} == {"eval/score": 1, "eval/2/score": 2}


class Wider(Count):
    def action_space(self):
        return Discrete(5)


@pytest.mark.parametrize(
    "keywords",
    [
        lambda: {"env": make("CartPole-v1")},
        lambda: {"env": make_vec("CartPole-v1", 2)},
        lambda: {"env": Wider()},
        lambda: {"env": TicTacToeEnv()},
        lambda: {"agent": lambda agent: None},
        lambda: {"agent": lambda agent: {"A": agent}},
        lambda: {"agent": lambda agent: MultiAgentPolicy({"A": agent})},
        lambda: {"agent": QLearning(Wider())},
    ],
)
def test_what_cannot_be_played_is_refused_before_the_first_step(keywords):
    with pytest.raises(UsageError, match="Evaluate.*can't play"):
        run(QLearning(env := Count()), env, StopAfterNSteps(99), Evaluate(every=50, **keywords()))
    assert env.acts == 0


def test_a_users_policy_that_does_not_fit_is_refused_too():
    with pytest.raises(UsageError, match="Pass an env that fits"):
        run(lambda env: int(env.state()) * 0, Count(), None, Evaluate(make("CartPole-v1")))
    with pytest.warns(UserWarning, match="failed in a trial.*snapshoot"):
        run(Bandit(), Count(), None, Evaluate(agent=lambda agent: agent.snapshoot()))


def test_the_trial_leaves_no_trace():
    def talker(env):
        current_run().log("talk", 1)
        return 0

    env, opponents = Wider(), iter([zero])
    hooks = [Logged(), Evaluate(env), Evaluate(every=3, agent=lambda: next(opponents))]
    run(talker, Count(), None, hooks)
    assert env.acts == 0 and "eval/talk" not in {name for _, name, _ in hooks[0].rows}
    assert hooks[2].best.step == 3


class Rota:
    def __init__(self):
        self.calls, self.lock = 0, threading.Lock()

    def __call__(self, agent):
        self.calls += 1
        return agent

    def score(self, result):
        self.calls += 1
        return self.calls

    def tick(self, t, agent, env):
        self.calls += 1


class Thinning(Evaluate):
    def post_act(self, agent, env):
        self.looks = getattr(self, "looks", 0) + 1
        super().post_act(agent, env)
        self.every = 2 + 3 * len(self.history)


@pytest.mark.parametrize("env", [Noisy, TicTacToeEnv])
def test_a_resume_brings_back_the_history_and_what_the_users_parts_hold(tmp_path, env):
    def train(folder, steps):
        rotas = [Rota(), Rota(), Rota()]
        hooks = [Evaluate(every=3, episodes=2, agent=rotas[0]), DoEveryNSteps(2, rotas[1].tick)]
        hooks += [Evaluate(every=4, episodes=1, score=rotas[2].score), Thinning(every=2)]
        hooks += [Checkpoint(tmp_path / folder)]
        run(RandomPolicy(), env(), StopAfterNSteps(steps), hooks, seed=0)
        histories = [hook.history for hook in hooks if isinstance(hook, Evaluate)]
        return histories, hooks[2].best, hooks[3].looks, [rota.calls for rota in rotas]

    train("cut", 13)
    assert train("cut", 30) == train("whole", 30)


def test_the_best_follows_a_history_that_the_user_edits():
    hook = run(zero, Count(), StopAfterNSteps(6), scoring(1, 3, 2))
    assert hook.best.score == 3
    del hook.history[1]
    assert hook.best.score == 2
    hook.history.clear()
    assert hook.best is None


@dataclasses.dataclass(frozen=True)
class Noted(EvaluationRecord):
    note: str


def test_records_of_a_users_own_kind_are_resumed():
    hook, again = Evaluate(), Evaluate()
    hook.history.append(Noted(1, 2.0, 2.0, 0.0, [2.0], [1], "windy"))
    again.load_state_dict(hook.state_dict())
    assert again.history == hook.history


def test_two_hooks_cannot_keep_their_best_in_one_file(tmp_path):
    hooks = [Evaluate(keep_best=tmp_path / name) for name in ("best", "a/../best")]
    with pytest.raises(UsageError, match="its own keep_best"):
        run(Bandit(), env := Count(), None, hooks)
    assert env.acts == 0


def test_reaches_is_about_the_latest_score():
    hook = scoring(9, 1, 1, 1, 6, 1)
    run(zero, Count(), hook.reaches(5) & hook.plateau(2), hook)
    assert [record.score for record in hook.history] == [9, 1, 1, 1, 6]


def test_a_trial_hears_each_score_once_and_again_after_a_resume(tmp_path):
    class Trial(list):
        def report(self, score, step):
            self.append((step, score))

        def should_prune(self):
            return len(self) == 3

    for budget, count in ((5, 2), (99, 3)):
        hook = Evaluate(every=2, episodes=1)
        stop = hook.pruned_by(trial := Trial()) | StopAfterNSteps(budget)
        run(zero, Count(), stop, [hook, Checkpoint(tmp_path)])
        assert trial == [(2, 3), (4, 3), (6, 3)][:count]


def test_what_is_logged_inside_an_evaluation_carries_its_name():
    def watchers():
        note = on(PostEpisodeStage)(lambda agent, env: current_run().log("cost", env.t))
        return [note, History()]

    names = {"easy": 2, None: 3, "hard": 4}
    inner = {name: watchers() for name in names}
    hooks = [Evaluate(Count(n), 3, 1, name=name, hook=inner[name]) for name, n in names.items()]
    rows = run(zero, Count(), None, [*hooks, Logged()])[3].rows
    costs = {name: value for _, name, value in rows if name.endswith("cost")}
    assert costs == {"eval/easy/cost": 2, "eval/cost": 3, "eval/hard/cost": 4}
    assert "eval/hard/episode/return" in inner["hard"][1].columns()["name"]


def test_the_means_of_info_keys_are_logged():
    hook = Evaluate(lanes_of(Count(2), Count(5)), 3, 2, name="a", info_keys=["t"])
    assert (3, "eval/a/t", 3.5) in run(zero, Count(), None, hook + Logged())[1].rows
    with pytest.warns(UserWarning, match="'tt' in info_keys.*Did you mean 't'"):
        run(zero, Count(), None, Evaluate(every=3, info_keys="tt"))
    with pytest.raises(UsageError, match="eval/score is logged already"):
        Evaluate(info_keys=["score"])
