"""What a wrapper does either has its effect or is named: actions, spellings, arguments, copies."""

import dataclasses
import sys

import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete

from rlcore import RandomPolicy, StopAfterNSteps, evaluate, run
from rlcore._base.checks import MistakeError, UsageTypeError
from rlcore.envs import (
    AbstractEnv,
    IllegalActionError,
    RandomWalk1D,
    TicTacToeEnv,
    check_env,
    make,
    make_vec,
)
from rlcore.wrappers import (
    AbstractEnvWrapper,
    ActionTransformedEnv,
    FlattenStateEnv,
    LegalActionsEnv,
    MaxTimeoutEnv,
    ObservationFunctionEnv,
    RepeatActionEnv,
    RewardOverriddenEnv,
    RewardTransformedEnv,
    StackFramesEnv,
    StateCachedEnv,
    StateTransformedEnv,
)
from tests.envs.toys import Counter, GymCounter, Masked, Shifts, started


class Plain(AbstractEnvWrapper):
    batched = True


class Summing(AbstractEnvWrapper):
    batched = True

    def act(self, action, **kwargs):
        self.env.act(action, **kwargs)
        self.seen = [self.env.is_terminated(*p) for p in [(p,) for p in self.players()] or [()]]


WRAPS = {
    "plain": Plain,
    "summing": Summing,
    "action": lambda env: ActionTransformedEnv(env, int),
    "flatten": FlattenStateEnv,
    "legal": lambda env: LegalActionsEnv(env, lambda env: [1] * env.action_space().n),
    "legal, reading": lambda env: LegalActionsEnv(env, lambda env: env.legal_action_space_mask()),
    "timeout": lambda env: MaxTimeoutEnv(env, 2),
    "observed": lambda env: ObservationFunctionEnv(env, lambda seen: seen),
    "repeat": lambda env: RepeatActionEnv(env, 1),
    "overridden": lambda env: RewardOverriddenEnv(env, lambda env: env.reward()),
    "reward": lambda env: RewardTransformedEnv(env, float),
    "frames": lambda env: StackFramesEnv(env, 1),
    "cached": StateCachedEnv,
    "state": lambda env: StateTransformedEnv(env, lambda state: state),
}
each_wrap = pytest.mark.parametrize("wrap", WRAPS.values(), ids=WRAPS)


def play(env, steps=30):
    run(RandomPolicy(), env, StopAfterNSteps(steps), seed=0)


class Mirror(AbstractEnvWrapper):
    def act(self, action):
        if isinstance(action, dict):
            self.env.act({player: 1 - each for player, each in action.items()})
        else:
            self.env.act(2 - action)


class Careful(Mirror):
    def legal_action_space_mask(self):
        return self.env.legal_action_space_mask()[::-1]


class Unmasking(AbstractEnvWrapper):
    def legal_action_space(self):
        return [0, 1, 2]


class Opening(AbstractEnvWrapper):
    def reset(self):
        self.env.reset()
        self.unwrapped.act(2)


@pytest.mark.parametrize("careless", [Mirror, Unmasking, Opening])
@each_wrap
def test_an_illegal_action_from_a_wrapper_is_refused_in_any_stack(careless, wrap):
    inner = Masked([1, 1, 0])
    with pytest.raises(
        IllegalActionError, match=f"{careless.__name__}.* sent .* an illegal action"
    ):
        play(wrap(careless(wrap(inner))))
    assert 2 not in inner.received


def test_it_is_refused_on_lanes_games_copies_and_other_libraries_envs():
    class Fussy(Shifts):
        def legal_action_space(self, player=None):
            return [0]

    class Shifted(AbstractEnvWrapper):
        def act(self, action):
            self.env.act(action + 1)

    for env in (
        make_vec(lambda: Mirror(Masked([1, 1, 0])), 2),
        Mirror(Fussy()),
        make_vec(lambda: Mirror(Fussy()), 2),
        Mirror(Masked([1, 1, 0])).copy(),
        Mirror(GymCounter(mask_in="info")),
        Mirror(LegalActionsEnv(Counter(), lambda env: [1, 1, 0])),
        Careful(
            LegalActionsEnv(
                Mirror(LegalActionsEnv(Counter(), lambda env: [1, 1, 0])), lambda env: [1] * 3
            )
        ),
        Shifted(Counter()),
        Shifted(Counter(actions=Box(0, 1, (2,)))),
    ):
        with pytest.raises(IllegalActionError, match="(Mirror|Shifted) sent .* an illegal action"):
            play(env)
    for seed in range(5):
        rng, inner = np.random.default_rng(seed), Masked([1, 1, 0], length=99)
        with pytest.raises(IllegalActionError):
            play(
                ActionTransformedEnv(
                    inner, lambda a, rng=rng: a + int(rng.random() < 0.3) * (a < 2)
                ),
                99,
            )
        assert 2 not in inner.received


def test_a_second_step_is_checked_and_a_callers_own_mistake_is_not_blamed_on_a_wrapper():
    class Twice(AbstractEnvWrapper):
        def act(self, action):
            self.env.act(action)
            self.env.act(action)

    with pytest.raises(IllegalActionError, match="Twice sent"):
        Twice(Masked([1, 0], [0, 1])).act(0)
    Summing(inner := Masked([1, 0])).act(1)
    assert inner.received == [1]


def test_a_wrapper_whose_mask_matches_its_actions_is_quiet():
    class Looking(AbstractEnvWrapper):
        def act(self, action):
            self.env.child(2)
            self.env.act(action)

    inner = Masked([1, 1, 0], length=99)
    play(Looking(Careful(inner)))
    assert set(inner.received) == {0, 1}
    inner.act(2)  # On its own, the env takes what it is given.


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ("step", "act"),
        ("action", "act"),
        ("observation", "state"),
        ("observation_space", "state_space"),
        ("action_masks", "legal_action_space_mask"),
        ("legal_actions", "legal_action_space"),
    ],
)
def test_another_librarys_spelling_is_named(theirs, ours):
    members = {theirs: lambda self, *args: self.env.step(*args)}
    message = rf"Foreign\.{theirs} has no effect.*\b{ours}\("
    with pytest.raises(UsageTypeError, match=message):
        type("Foreign", (AbstractEnvWrapper,), members)(Counter())
    for use in (play, check_env):
        with pytest.raises(MistakeError, match=message):
            use(Plain(type("Foreign", (RandomWalk1D,), members)()))


def test_it_is_only_a_warning_where_a_users_base_class_might_call_it():
    with pytest.warns(UserWarning, match=r"Foreign\.step has no effect"):
        play(type("Foreign", (Counter,), {"step": lambda self, action: None})())


@pytest.mark.parametrize(
    ("typo", "ours"),
    [
        ("legal_actions_space_mask", "legal_action_space_mask"),
        ("legal_actions_space", "legal_action_space"),
        ("is_terminatd", "is_terminated"),
        ("is_trunkated", "is_truncated"),
        ("rewrad", "reward"),
    ],
)
def test_a_typo_in_a_methods_name_is_refused(typo, ours):
    members = {typo: lambda self: True}
    message = rf"Typo\.{typo} has no effect.*\b{ours}\("
    with pytest.raises(UsageTypeError, match=message):
        type("Typo", (AbstractEnvWrapper,), members)(Counter())
    with pytest.raises(UsageTypeError, match=message):
        play(type("Typo", (Counter,), members)())


def test_a_name_that_is_only_near_ours_is_quiet():
    names = """states rewards reset_level rest preset stage clone reader player active_player
        global_stats state_shape action_scale real_action_space action_space_n _is_terminated"""
    members = dict.fromkeys(names.split(), lambda self: None) | {"actions_space": [0, 1]}
    play(type("Near", (AbstractEnvWrapper,), members)(type("Near", (Counter,), members)()))


def test_a_wrapper_that_never_sets_its_env_is_told_how():
    class Forgetful(AbstractEnvWrapper):
        def __init__(self, env): ...

    for use in (play, check_env, Plain, lambda env: make_vec(lambda: env, 1)):
        with pytest.raises(MistakeError, match=r"Forgetful has no env.*super\(\).__init__\(env\)"):
            play(use(Forgetful(Counter())))


def test_gymnasiums_habits_are_named():
    class Spaced(AbstractEnvWrapper):
        def __init__(self, env):
            super().__init__(env)
            self.observation_space = Discrete(5)

    class Scaled(AbstractEnvWrapper):
        def reward(self, reward):
            return 2 * reward

    class Stepping(AbstractEnv):
        def reset(self): ...
        def step(self, action): ...

    with pytest.raises(UsageTypeError, match=r"Spaced\.observation_space has no effect"):
        play(Spaced(make("CartPole-v1")))
    with pytest.raises(UsageTypeError, match=r"Write `def reward\(self\)`"):
        play(Scaled(Counter()))
    with pytest.raises(NotImplementedError, match="def act.*our name for `step`"):
        play(Stepping())


def test_a_helper_or_data_of_such_a_name_is_quiet():
    class Helped(AbstractEnvWrapper):
        step = 0

        def observation(self):
            return self.env.state()

        def reward(self):
            return sum(self.observation() for _ in range(2))

        def legal_action_space_mask(self):
            return [1, 0, 0]

        def action_masks(self):
            return self.legal_action_space_mask()

        @property
        def action(self):
            return self.received[-1]

    play(env := Helped(Counter()), 2)
    assert (env.reward(), env.action) == (4, 0)

    class Template(Counter):
        def act(self, action):
            self.step(action + 1)

    class Filled(Template):
        def step(self, stride):
            self.t += stride

    play(Filled())


@each_wrap
def test_further_arguments_are_forwarded(wrap):
    class Striding(Counter):
        def reset(self, at=0):
            self.t, self.received = at, []

        def act(self, action, stride=1):
            self.t += stride

        def info(self, full=False):
            return {"full": full}

    env = wrap(Plain(Striding(99)))
    env.reset(at=5)
    env.act(0, stride=2)
    env.act(action=0)
    assert (env.t, env.info(full=True)) == (8, {"full": True})
    env.reset(1)
    assert env.t == 1


@each_wrap
@pytest.mark.parametrize("lanes", [None, 2])
def test_reset_options_reach_the_adapter(wrap, lanes):
    class Levelled(GymCounter):
        def reset(self, *, seed=None, options=None):
            self.level = (options or {}).get("level")
            return super().reset(seed=seed)

    def build():
        return wrap(Plain(wrap(Levelled())))

    env = make_vec(build, lanes) if lanes else build()
    env.set_attr("reset_options", {"level": 3})
    for each in (env.copy(), env):
        each.reset()
        assert each.get_attr("level") == ([3, 3] if lanes else 3)


def test_a_games_further_arguments_are_forwarded():
    class Bidding(TicTacToeEnv):
        def act(self, square, bid=0):
            super().act(square)
            self.bid = bid

    env = MaxTimeoutEnv(Bidding(), 9)
    env.view("X").act(0, bid=2)
    env.unwrapped.act(square=1, bid=env.bid + 1)
    assert (env.board[:2], env.bid) == ("XO", 3)


def set_count(env):
    env.t = 99


@pytest.mark.parametrize("lanes", [None, 2])
@pytest.mark.parametrize("by_helper", [False, True])
@pytest.mark.parametrize("method", ["__init__", "reset", "act", "reward", "tune"])
def test_a_wrapper_owns_what_is_assigned_while_its_method_runs(method, by_helper, lanes):
    def assigning(self, *args):
        result = getattr(AbstractEnvWrapper, method, lambda self: None)(self, *args)
        if by_helper:
            set_count(self)
        else:
            self.t = 99
        return result

    inner = make_vec(Counter, lanes) if lanes else Counter()
    env = type("Mine", (AbstractEnvWrapper,), {method: assigning, "batched": True})(inner)
    play(env, 1)
    getattr(env, "tune", list)()
    assert env.t == 99 and np.all(np.equal(inner.get_attr("t"), 1))


def test_a_property_or_a_mixins_method_assigns_to_the_wrapper_and_a_function_outside_does_not():
    class Tuning:
        def tune(self):
            self.first = 99

    class Mine(Tuning, AbstractEnvWrapper):
        @property
        def pull(self):
            return self.gravity

        @pull.setter
        def pull(self, value):
            self.gravity = value

    env = Mine(inner := Counter())
    env.tune()
    env.pull = 99
    set_count(env)
    assert (env.first, env.pull, inner.first, inner.gravity, inner.t) == (99, 99, 0, 1, 99)


@pytest.mark.parametrize("members", [{}, {"__post_init__": lambda self: self.env.length}])
@pytest.mark.parametrize("build", [Counter, Shifts])
def test_a_wrapper_may_be_a_frozen_dataclass(build, members):
    def reward(self, player=None):
        return self.scale * self.env.reward(*[player] * bool(self.players()))

    fields = [("env", AbstractEnv), ("scale", float)]
    namespace = members | {"reward": reward}
    cls = dataclasses.make_dataclass(
        "Scaled", fields, bases=(AbstractEnvWrapper,), namespace=namespace, frozen=True
    )
    (inner := build()).length = 3
    result = evaluate(RandomPolicy(), env := cls(inner, 0.5), 2, seed=0)
    assert result.mean == (1.5 if build is Counter else {"a": 1, "b": 2.5, "c": 0.5})
    assert env.copy().scale == 0.5


def test_a_copy_made_in_act_passes_assignments_inward_and_checks_nothing():
    class Forking(AbstractEnvWrapper):
        def act(self, action):
            twins.append(self.copy())
            self.env.act(action)

    twins = []
    Forking(Masked([1, 0])).act(0)
    twins[0].gravity = 5
    twins[0].env.act(1)
    assert (twins[0].env.gravity, twins[0].env.received) == (5, [1])


def test_a_stack_that_is_rearranged_answers_from_its_new_layers():
    env = Plain(Plain(Plain(Counter(first=1))))
    assert env.state() == 1
    env.env.env.env = Counter(first=2)
    assert env.state() == 2
    env.env.state = lambda: 3
    assert env.state() == 3
    env.env = GymCounter()
    assert started(env).state().tolist() == [0]


@pytest.mark.parametrize("kind", [Counter, GymCounter])
def test_what_a_wrapper_holds_of_deeper_layers_follows_the_copy(kind):
    inner = kind()

    class Peeking(AbstractEnvWrapper):
        def __init__(self, env):
            super().__init__(env)
            self.core = inner

    twin = started(Plain(Peeking(Plain(inner)))).child(0)
    assert (twin.core.t, inner.t) == (1, 0)


@pytest.mark.parametrize("kind", [Counter, GymCounter])
def test_copies_share_a_large_read_only_array(kind):
    inner = kind()
    inner.table, inner.scratch = np.zeros(1 << 18), np.zeros(1 << 18)
    inner.table.flags.writeable = False
    wrapped = started(MaxTimeoutEnv(inner, 5))
    for twin in (wrapped.copy(), wrapped.child(0), wrapped.env.copy()):
        assert twin.table is inner.table and twin.scratch is not inner.scratch


def test_a_function_that_closes_over_the_env_follows_the_copy():
    inner = Counter()
    twin = RewardOverriddenEnv(inner, lambda _: inner.t).child(0)
    assert (twin.reward(), inner.t) == (1, 0)


def test_a_deep_stack_is_copied():
    env = Counter()
    for _ in range(300):
        env = Plain(env)
    assert (env.child(0).state(), env.state()) == (1, 0)


def calls_made(use):
    count = 0

    def note(frame, event, arg):
        nonlocal count
        count += 1

    sys.setprofile(note)
    try:
        use()
    finally:
        sys.setprofile(None)
    return count


INNER = {
    "single": lambda: Masked([1, 1, 0]),
    "at once": lambda: Shifts(a=(0, 3), b=(0, 3)),
    "turns": TicTacToeEnv,
    "lanes": lambda: make_vec(lambda: Masked([1, 1, 0]), 2),
    "arrays": lambda: make_vec("CartPole-v1", 2, arrays=True),
}
STACKS = [(w, e) for w in WRAPS for e in INNER if (w, e) != ("repeat", "turns")]


@pytest.mark.parametrize(("name", "inner"), STACKS)
def test_the_work_grows_in_line_with_the_wrappers(name, inner):
    def work(n):
        def build():
            env = INNER[inner]()
            for _ in range(n):
                env = WRAPS[name](env)
            return env

        def use(env):
            play(env, 3)
            attribute = "gravity" if inner in ("single", "lanes", "arrays") else "rng"
            env.set_attr(attribute, np.ravel(env.copy().get_attr(attribute))[0])

        if inner not in ("lanes", "arrays"):
            return calls_made(lambda: use(build()))
        (env := build()).reset()  # Lanes need each layer's space, which is found once on a copy.
        return calls_made(lambda: use(env))

    assert work(30) < 11 * work(3)


class Listing(Mirror):
    def legal_action_space(self):
        return [2 - action for action in self.env.legal_action_space()]


@pytest.mark.parametrize("wraps", [[Careful], [Listing], [Careful, WRAPS["legal"]]])
def test_so_it_does_where_each_changes_both_the_actions_and_the_mask(wraps):
    def work(n):
        env = Masked([1, 1, 0], length=99)
        for wrap in wraps * n:
            env = wrap(env)
        return calls_made(lambda: play(env, 10))

    assert work(40) < 4.1 * work(10)


def test_an_earlier_mask_does_not_excuse_an_action_that_has_turned_illegal():
    class Twice(AbstractEnvWrapper):
        def act(self, action):
            self.env.act(action)
            self.env.act(action)

    env = Twice(LegalActionsEnv(Counter(), lambda env: [env.state() == 0, 1, 1]))
    assert env.legal_action_space() == [0, 1, 2]
    with pytest.raises(IllegalActionError, match="Twice sent LegalActionsEnv"):
        env.act(0)


@pytest.mark.parametrize("lanes", [None, 2])
def test_a_run_asks_for_each_space_once_and_leaves_it_free_to_change(lanes):
    class Asked(Masked):
        def action_space(self):
            asked.append(self)
            return self.actions

    def build():
        return Summing(ActionTransformedEnv(MaxTimeoutEnv(Asked([1, 1, 0]), 9), int))

    asked = []
    env = make_vec(build, lanes) if lanes else build()
    asked.clear()
    play(env, 60)
    assert len(asked) == (lanes or 1)
    env.set_attr("actions", Discrete(4))
    assert asked[0].action_space() == Discrete(4)


def test_a_wrapper_with_its_env_in_a_slot_is_refused():
    with pytest.raises(TypeError, match="Leave out slots=True"):

        @dataclasses.dataclass(slots=True)
        class Slotted(AbstractEnvWrapper):
            env: object
