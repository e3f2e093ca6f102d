"""Three laws, tried on generated programs.

1. A resumed run equals the whole run.
2. An evaluation changes nothing.
3. No illegal action reaches the innermost env.

A warning excuses nothing. A run may be refused only by an error that names the culprit: an
attribute that Python can't store or copy, or a wrapper that sends illegal actions.

`RLCORE_LAWS=3000 pytest tests/laws` tries that many programs on each law, and `RLCORE_LAWS=17:18`
tries the one whose seed is 17. With `--junitxml`, each refusal is listed as a property.
"""

import contextlib
import dataclasses
import os
import re
import warnings

import pytest

from rlcore import AbstractHook, StopAfterNEpisodes, current_run, evaluate, run
from rlcore._base.checks import MistakeError
from rlcore.hooks import Checkpoint, DoEveryNSteps, Evaluate, StepsPerEpisode
from tests.laws import parts, programs, values
from tests.laws.programs import AWKWARD, STEPS, draw_program
from tests.laws.scripts import Script

SEEDS = range(*map(int, os.environ.get("RLCORE_LAWS", "20").split(":")))
CULPRIT = re.compile(
    rf"{AWKWARD}|[.`](first|second)"
)  # The part's attribute, or that of a nest in it.
UNSTORABLE = {*values.UNSTORABLE}
UNCOPYABLE = {*values.UNSTORABLE, "lock", "event", "open file"}


class Crash(Exception):
    pass


class CrashAt(AbstractHook):
    batched = True

    def __init__(self, step):
        self.step = step

    def post_act(self, agent, env):
        if current_run().step >= self.step:
            raise Crash


@dataclasses.dataclass
class Result:
    outcome: dict | None = None  # None if the run crashed or was refused.
    refusal: str | None = None
    warnings: list = dataclasses.field(default_factory=list)


def play(program, *hooks, steps=STEPS):
    """Start the program's script once. The third law is checked on every start."""
    parts.ILLEGAL.clear()
    result = Result()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        warnings.simplefilter("ignore", ResourceWarning)
        try:
            script = Script(program, steps)
            every_hook = [*script.hooks, *hooks]
            with script.env as env, contextlib.suppress(Crash):
                run(script.agent, env, script.stop, every_hook, script.reset, seed=program.seed)
                result.outcome = script.outcome()
        except MistakeError as error:
            result.refusal = str(error)
        except SystemExit as ending:  # From a Checkpoint on SIGTERM. pytest would go on.
            pytest.exit("A signal ended the run.", ending.code)
    result.warnings = [str(warning.message) for warning in caught]
    assert not parts.ILLEGAL, f"The illegal action {parts.ILLEGAL[0]} got through in {program}"
    return result


def require_reasons(program, result, kinds):
    """Each warning and refusal must be about a value of these kinds, and name its attribute."""
    for message in filter(None, [result.refusal, *result.warnings]):
        assert program.holds(kinds), f"Needless: {message!r} for {program}"
        assert CULPRIT.search(message), f"No culprit is named in {message!r} for {program}"


def require_same_or_refused(program, result, expected, kinds):
    require_reasons(program, result, kinds)
    if result.refusal is None:
        differing = [name for name in expected if expected[name] != result.outcome.get(name)]
        assert not differing, f"Wrong: {differing} of {program}"


def whole_run(program, *hooks):
    """The run to compare with. Only the copy for a league or a target network may be refused."""
    whole = play(program, *hooks)
    require_reasons(program, whole, UNSTORABLE)
    makes_copies = program.in_league or "OwnNetwork" in program.policies
    assert makes_copies or whole.refusal is None, f"{whole.refusal!r} for {program}"
    return whole


def evaluation(way, every):
    match way:
        case "run":
            return DoEveryNSteps(
                every, lambda t, agent, env: run(agent, env, StopAfterNEpisodes(2))
            )
        case "sampling":
            return DoEveryNSteps(every, lambda t, agent, env: evaluate(agent, env, 2, greedy=False))
        case "snapshot":
            return DoEveryNSteps(every, lambda t, agent, env: evaluate(agent.snapshot(), env, 1))
        case "hook":
            return Evaluate(every=every, episodes=1)
    ends = {"at_start": way == "named at start", "at_end": way == "named at end"}
    return Evaluate(every=13, episodes=1, name="fixed", seed=3, hook=StepsPerEpisode(), **ends)


def check_resuming(program, folder):
    """Each check returns the refusal, if there was one."""

    def scoring():
        if program.evaluates_while_saving and not program.holds(UNCOPYABLE):
            return [evaluation("named at start", program.every)]
        return []

    def start(crash_at=10 * STEPS, steps=STEPS):
        saving = Checkpoint(folder, program.every)
        return play(program, *scoring(), saving, CrashAt(crash_at), steps=steps)

    whole = whole_run(program, *scoring())
    if whole.refusal:
        return whole.refusal
    first = start(crash_at=program.cut) if program.crashes else start(steps=program.cut)
    require_reasons(program, first, UNSTORABLE)
    assert first.refusal is None, f"Saving ended the run with {first.refusal!r} in {program}"
    second = start()
    require_same_or_refused(program, second, whole.outcome, UNSTORABLE)
    assert first.warnings or not second.refusal, f"No save warned of the refusal of {program}"
    return second.refusal


def check_evaluating(program):
    whole = whole_run(program)
    if whole.refusal:
        return whole.refusal
    evaluated = play(program, evaluation(program.evaluation, program.every))
    require_same_or_refused(program, evaluated, whole.outcome, UNCOPYABLE)
    return evaluated.refusal


def check_legality(program):
    result = play(program, evaluation(program.evaluation, program.every))
    if result.refusal is None or program.careless not in result.refusal:
        require_reasons(program, result, UNCOPYABLE)
    return result.refusal


@pytest.mark.parametrize("seed", SEEDS)
def test_a_resumed_run_equals_a_whole_one(seed, tmp_path, record_property):
    if refusal := check_resuming(draw_program(seed), tmp_path):
        record_property("refusal", refusal)


@pytest.mark.parametrize("seed", SEEDS)
def test_a_run_with_evaluation_equals_one_without(seed, record_property):
    if refusal := check_evaluating(draw_program(seed)):
        record_property("refusal", refusal)


@pytest.mark.parametrize("seed", SEEDS)
def test_the_innermost_env_sees_only_legal_actions(seed, record_property):
    if refusal := check_legality(draw_program(seed, careless=True)):
        record_property("refusal", refusal)


def test_the_programs_cover_every_kind_of_value_and_part():
    drawn = [draw_program(seed) for seed in range(400)]
    plans = [plan for one in drawn for own in one.plans.values() for plan in own.values()]
    assert set().union(*(plan.kinds() for plan in plans)) >= {*values.LEAVES, *values.NESTS}
    assert any(one.shows_sets for one in drawn[:20])
    holders = {name for one in drawn for name, own in one.plans.items() if own}
    named = {*programs.ENVS, *programs.OWN_WRAPPERS, *programs.POLICIES, *programs.HOOKS}
    assert holders >= (named | {"ArrayMaze", "BatchedBonus", "GymBonus"}) - programs.HOLD_NOTHING


@pytest.mark.parametrize("kind", sorted({*values.STORABLE, *values.UNSTORABLE} - {"lambda"}))
def test_losing_a_change_to_a_value_would_show(kind):
    plan = values.Plan(kind)
    changed = values.change(plan, values.make(plan), 1)
    assert values.show(plan, changed) != values.show(plan, values.make(plan))
