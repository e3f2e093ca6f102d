import math
import threading

import pytest

from rlcore import MultiAgentPolicy, RandomPolicy, StopAfterNSteps, StopSignal, current_run, run
from rlcore._base.checks import MistakeError, UsageError
from rlcore.envs import make_vec
from rlcore.hooks import Evaluate, MultiAgentHook
from tests.loop_parts import Bandit, Count, Logged, Noisy, Script, zero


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
