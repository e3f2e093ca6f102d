"""A nested evaluation leaves alone the closures and globals that the enclosing run uses."""

import collections
import functools
import itertools
import types
import weakref

import numpy as np
import pytest
import scipy.stats
from gymnasium.spaces import Box

from rlcore import AbstractPolicy, RandomPolicy, StopAfterNSteps, evaluate, run
from rlcore._base.checks import UsageError
from rlcore.envs import make, make_vec
from rlcore.hooks import DoEveryNEpisodes, DoEveryNSteps, Evaluate, TotalRewardPerEpisode
from rlcore.wrappers import AbstractEnvWrapper, RewardTransformedEnv


def pole():
    return make("CartPole-v1")


def count_in(seen, _):
    seen.append(None)
    return len(seen) % 7 % 2


def in_a_closure():
    seen = []
    return lambda value: count_in(seen, value)


def in_a_nonlocal():
    calls = 0

    def count(_):
        nonlocal calls
        calls += 1
        return calls % 7 % 2

    return count


def in_a_global():
    script = {"__name__": "__main__"}
    exec("calls = 0\ndef count(_):\n global calls\n calls += 1\n return calls % 7 % 2", script)
    return script["count"]


class Counter:
    def __init__(self):
        self.seen = []

    def __call__(self, value):
        return count_in(self.seen, value)


class Delegating(AbstractPolicy):
    def __init__(self, function):
        self.function = function

    def plan(self, env):
        return self.function(env)


COUNTERS = {
    "closure": in_a_closure,
    "nonlocal": in_a_nonlocal,
    "global": in_a_global,
    "default": lambda: lambda value, seen=[]: count_in(seen, value),
    "partial": lambda: functools.partial(count_in, []),
    "object": Counter,
    "method": lambda: Counter().__call__,
}
USES = {
    "in a wrapper": lambda f: (RandomPolicy(), RewardTransformedEnv(pole(), f)),
    "round lanes": lambda f: (RandomPolicy(), RewardTransformedEnv(make_vec(pole, 2), f)),
    "in a policy": lambda f: (Delegating(f), pole()),
    "as the policy": lambda f: (f, pole()),
}


def returns(agent, env, *hooks):
    run(agent, env, StopAfterNSteps(60), [total := TotalRewardPerEpisode(), *hooks], seed=0)
    return total.rewards


@pytest.mark.parametrize("use", USES)
@pytest.mark.parametrize("counter", COUNTERS)
def test_a_function_with_state_is_left_as_it_was(counter, use):
    alone, evaluated = COUNTERS[counter](), COUNTERS[counter]()
    evaluation = Evaluate(every=13, episodes=1)
    assert returns(*USES[use](evaluated), evaluation) == returns(*USES[use](alone))
    assert [evaluated(0) for _ in range(7)] == [alone(0) for _ in range(7)]
    assert len(evaluation.history) == 4


def test_a_generator_that_a_method_draws_from_is_left_as_it_was():
    def noisy():
        rng = np.random.default_rng(0)

        class Noisy(AbstractEnvWrapper):
            def act(self, action):
                self.env.act(int(rng.integers(2)))

        return Noisy(pole())

    evaluation = Evaluate(every=13, episodes=1)
    assert returns(RandomPolicy(), noisy(), evaluation) == returns(RandomPolicy(), noisy())


def paid_by_a_class_attribute():
    class Curriculum(AbstractEnvWrapper):
        episodes = 0

        def reset(self):
            Curriculum.episodes += 1
            self.env.reset()

        def reward(self):
            return self.episodes

    return Curriculum(pole())


def paid_by_a_nonlocal():
    steps, level = np.int64(0), "easy"

    class Curriculum(AbstractEnvWrapper):
        def act(self, action):
            nonlocal steps, level
            steps += 1
            level = "hard!" if steps > 20 else level
            self.env.act(action)

        def reward(self):
            return len(level)

    return Curriculum(pole())


@pytest.mark.parametrize("build", [paid_by_a_class_attribute, paid_by_a_nonlocal])
def test_a_counter_that_a_method_changes_is_left_as_it_was(build):
    evaluation = Evaluate(every=13, episodes=1)
    assert returns(RandomPolicy(), build(), evaluation) == returns(RandomPolicy(), build())


def raise_level(config):
    config.level += 1
    return config.level


def count_a_visit(visits):
    visits[key := visits.total() // 5] += 1
    return key + visits[key]


def add_to_the_first(table):
    table[0] += 1
    return float(np.sum(table[0]))


def function_with_a_level():
    def function():
        pass

    function.level = 0
    return function


def seeded_distribution():
    (demand := scipy.stats.norm()).random_state = np.random.default_rng(0)
    return demand


@pytest.mark.parametrize(
    ("build", "change"),
    [
        (lambda: types.SimpleNamespace(level=0), raise_level),
        (
            lambda: types.SimpleNamespace(task=function_with_a_level()),
            lambda v: raise_level(v.task),
        ),
        (function_with_a_level, raise_level),
        (itertools.count, next),
        (collections.Counter, count_a_visit),
        (lambda: collections.defaultdict(int), add_to_the_first),
        (lambda: dict.fromkeys(range(1_000), 0), add_to_the_first),
        (lambda: {n: np.zeros(2) for n in range(500)}, add_to_the_first),
        (lambda: {n: n for n in range(10_000)}, lambda tasks: tasks.popitem()[1]),
        (set, lambda seen: seen.add(len(seen)) or len(seen)),
        (lambda: np.zeros(1), lambda visits: visits.__iadd__(1)[0]),
        (seeded_distribution, lambda demand: demand.rvs()),
        (lambda: Box(0, 1, (), seed=0), lambda space: float(space.sample())),
        (lambda: np.random.default_rng(0).normal, lambda draw: draw()),
        (lambda: {"noise": np.random.default_rng(0)}, lambda rngs: rngs["noise"].random()),
        (lambda: itertools.cycle(range(5)), next),
        (lambda: np.random.SeedSequence(0), lambda seeds: seeds.spawn(1)[0].spawn_key[0]),
    ],
)
def test_so_is_one_within_an_object_that_a_method_reaches(build, change):
    def paid(*hooks):
        held = build()

        class Paying(AbstractEnvWrapper):
            def act(self, action):
                self.env.act(action)
                self.paid = change(held)

            def reward(self):
                return self.paid

        return returns(RandomPolicy(), Paying(pole()), *hooks)

    assert paid(Evaluate(every=13, episodes=1)) == paid()


@pytest.mark.parametrize("link", [weakref.ref, weakref.proxy])
def test_a_weak_reference_to_the_env_leads_to_its_copy(link):
    class Linked(AbstractEnvWrapper):
        def __init__(self, env):
            super().__init__(env)
            self.hits, self.unit = [0], types.SimpleNamespace(world=link(self))

        def act(self, action):
            self.env.act(action)
            (self.unit.world() if link is weakref.ref else self.unit.world).hits[0] += 1

    (env := Linked(pole())).reset()
    assert (env.child(0).hits, env.hits) == ([1], [0])


def test_a_weak_dict_leads_to_the_copies_of_what_the_env_holds():
    class Unit:
        hits = 0

    class Linked(AbstractEnvWrapper):
        def __init__(self, env, stranger):
            super().__init__(env)
            self.unit = Unit()
            self.by_name = weakref.WeakValueDictionary(own=self.unit, other=stranger)
            self.scores = weakref.WeakKeyDictionary({self.unit: 0})

        def act(self, action):
            self.env.act(action)
            self.by_name["own"].hits += 1
            self.scores[self.unit] += 1

    env = Linked(pole(), stranger := Unit())
    returns(RandomPolicy(), env, Evaluate(every=13, episodes=1))
    assert env.unit.hits == env.scores[env.unit] == 60
    child = env.child(0)
    assert child.unit.hits == child.scores[child.unit] == 61
    assert child.by_name["other"] is stranger


def test_a_defaultdict_whose_factory_draws_from_its_owner_is_left_as_it_was():
    class Table(AbstractPolicy):
        def __init__(self):
            self.q = collections.defaultdict(lambda: self.rng.random(2))

        def plan(self, env):
            return int(self.q[tuple(env.state().round(1))].argmax())

    alone, evaluated = Table(), Table()
    assert returns(evaluated, pole(), Evaluate(every=13, episodes=1)) == returns(alone, pole())
    assert evaluated.rng.random() == alone.rng.random()


def test_a_list_that_a_method_fills_gets_the_evaluations_entries():
    log, by_env = [], collections.defaultdict(list)

    class Logged(AbstractEnvWrapper):
        def act(self, action):
            log.append(action)
            by_env[self].append(action)
            self.env.act(action)

    returns(RandomPolicy(), Logged(pole()), Evaluate(every=13, episodes=1))
    assert len(log) == sum(map(len, by_env.values())) > 60


def test_the_evaluation_starts_from_the_present_value_and_an_error_restores_it():
    paid = []

    def pay(reward):
        paid.append(reward)
        return len(paid)

    def fail(env):
        raise KeyError(env.reward())

    def look(t, agent, env):
        assert evaluate(agent, env, 1, hook=(total := TotalRewardPerEpisode())).lengths[0] > 1
        assert total.rewards[0] > 2 * len(paid) > 0
        before = paid
        with pytest.raises(KeyError):
            evaluate(fail, env, 1)
        assert paid is before

    returns(RandomPolicy(), RewardTransformedEnv(pole(), pay), DoEveryNSteps(30, look))


def test_what_only_the_evaluation_uses_or_its_hook_records_is_kept():
    asked, log = [], []

    def note(reward):
        log.append("step")
        return reward

    def look(t, agent, env):
        ended = DoEveryNEpisodes(1, lambda *_: log.append("evaluated"))
        evaluate(lambda env: asked.append(t) or 0, env, 1, hook=ended)

    returns(RandomPolicy(), RewardTransformedEnv(pole(), note), DoEveryNSteps(30, look))
    assert set(asked) == {30, 60} and log.count("evaluated") == 2


def test_a_variable_that_cannot_be_copied_is_refused_by_name():
    wages = (n for n in itertools.count())
    env = RewardTransformedEnv(pole(), lambda reward: next(wages))
    with pytest.raises(UsageError, match="`wages`.*can't be copied"):
        returns(RandomPolicy(), env, Evaluate(every=13, episodes=1))
