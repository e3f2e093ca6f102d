"""Whatever a user's part holds is resumed exactly, or the resume is refused by its name."""

import argparse
import builtins
import collections
import datetime
import decimal
import enum
import errno
import fractions
import functools
import io
import itertools
import os
import pathlib
import queue
import sys
import threading
import types
import uuid
import weakref
import zoneinfo

import gymnasium
import numpy as np
import pandas
import polars
import pytest
import scipy.stats
import torch
from gymnasium.spaces import Discrete

from rlcore import AbstractHook, MultiAgentPolicy, RandomPolicy, StopAfterNSteps, evaluate, run
from rlcore._base.checks import UsageError
from rlcore._persist.copying import twin_of
from rlcore.algorithms import DQN
from rlcore.envs import TicTacToeEnv, make, make_vec
from rlcore.hooks import Checkpoint, DoEveryNSteps, RewardsPerEpisode, TimePerStep
from rlcore.wrappers import AbstractEnvWrapper
from tests.loop_parts import Count

DAY = datetime.timedelta(days=1)


class Helper:
    def __init__(self, **held):
        self.n = 0
        vars(self).update(held)


class Flags(enum.Flag):
    A, B, C = 1, 2, 4


class Trail(list):
    pass


class Name(str):
    pass


class Counting(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.calls = 0
        self.register_buffer("seen", torch.zeros(1), persistent=False)


class Holder(AbstractHook):
    def __init__(self, value, step):
        self.value, self.step = value, step

    def post_act(self, agent, env):
        result = self.step(self.value)
        self.value = self.value if result is None else result


def count_up(helper):
    helper.n += 1


def called(module):
    module.calls += 1
    module.seen += 1


def play(folder, steps, *hooks, env=None, **options):
    hooks = [*hooks, Checkpoint(folder, every=20, **options)]
    run(RandomPolicy(), Count() if env is None else env, StopAfterNSteps(steps), hooks, seed=0)


def n_of(helper):
    return helper.n


def advance(iterator):
    next(iterator)


def ticker(ticks):
    def tick():
        nonlocal ticks
        ticks += 1
        return ticks

    return tick


def longer_queue(old):
    new = queue.Queue()
    new.queue.extend([*old.queue, 1])
    return new


def move_through_a_view(helper):
    if not hasattr(helper, "whole"):
        helper.whole = np.zeros(4)
        helper.part = helper.whole[1:3]
    helper.part += 1


def moving_through(whole, view):
    def move(helper):
        if not hasattr(helper, "whole"):
            helper.whole = whole()
            helper.part = view(helper.whole)
        helper.part += 1

    return Helper, move, lambda v: (v.whole.tolist(), type(v.part))


def through_a_weak(reference):
    def count(helper):
        if not hasattr(helper, "link"):
            helper.target = Helper()
            helper.link = reference(helper.target)
        count_up(helper.link() if reference is weakref.ref else helper.link)

    return Helper, count, lambda v: v.target.n


def dotted(get):
    class Config(dict):
        __getattr__, __setattr__ = get, dict.__setitem__

    return lambda: Config(n=0), count_up, dict


def spawn_and_draw(helper):
    helper.n += helper.rng.spawn(1)[0].random()


def draw_twice(helper):
    helper.n += helper.demand.rvs() + np.random.random()  # noqa: NPY002


def swap_layers(network):
    network[1] = torch.nn.Dropout(getattr(network[1], "p", 0) / 2 + 0.4)
    if len(network) > 2:
        del network[2]
    network[0] = torch.nn.Linear(1, network[0].out_features + 1)


def raise_class_level(helper):
    type(helper).level += 1


def inheriting():
    class Base:
        level = 0

    class Derived(Base):
        pass

    return Derived()


def step_a_new_gymnasium_env(helper):
    if not helper.n % 7:
        helper.env = gymnasium.make("Pendulum-v1", g=helper.n)
        helper.env.reset(seed=0)
    helper.n, helper.paid = helper.n + 1, helper.env.step(np.ones(1, np.float32))[1]


def linked_to_its_parent(helper):
    helper.child = getattr(helper, "child", None) or Helper(parent=weakref.ref(helper))
    count_up(helper.child.parent())


def with_a_buffer(first):
    def build():
        (module := torch.nn.Module()).register_buffer("seen", first)
        return module

    def grow(module):
        module.seen = torch.ones(1 if module.seen is None else len(module.seen) + 1)

    return build, grow, lambda v: len(v.seen)


def look_up_a_new_key(table):
    table[len(table)]


def with_a_dicts_values():
    return Helper(stock=(stock := {}), amounts=stock.values())


PARIS = zoneinfo.ZoneInfo("Europe/Paris")
KINDS = {
    "beside a date": (lambda: Helper(day=datetime.date(2020, 1, 1)), count_up, n_of),
    "beside a lock": (lambda: Helper(lock=threading.Lock()), count_up, n_of),
    "beside a file": (lambda: Helper(file=io.StringIO()), count_up, n_of),
    "deep": (
        lambda: [{"a": Helper(inner=Helper(lock=threading.Lock()))}],
        lambda v: count_up(v[0]["a"].inner),
        lambda v: v[0]["a"].inner.n,
    ),
    "datetime": (lambda: datetime.datetime(2020, 1, 1), lambda v: v + DAY, repr),
    "in a zone": (lambda: datetime.datetime(2020, 1, 1, tzinfo=PARIS), lambda v: v + DAY, repr),
    "in UTC": (lambda: datetime.datetime(2020, 1, 1, tzinfo=datetime.UTC), lambda v: v + DAY, repr),
    "timedelta": (lambda: DAY, lambda v: v + DAY, repr),
    "decimal": (lambda: decimal.Decimal("0.10"), lambda v: v + 1, repr),
    "fraction": (lambda: fractions.Fraction(1, 3), lambda v: v / 2, repr),
    "path": (lambda: pathlib.Path("a"), lambda v: v / "b", repr),
    "uuid": (lambda: uuid.UUID(int=0), lambda v: uuid.UUID(int=v.int + 1), repr),
    "range": (lambda: range(0), lambda v: range(v.stop + 1), repr),
    "count": (itertools.count, lambda v: (next(v) and None) or None, repr),
    "flags": (lambda: Flags.A, lambda v: Flags(v.value % 7 + 1), repr),
    "masked": (lambda: np.ma.masked_array([0, 0], [0, 1]), lambda v: v + 1, repr),
    "queue": (queue.Queue, lambda v: v.put(1), queue.Queue.qsize),
    "namespace": (lambda: types.SimpleNamespace(n=0), count_up, repr),
    "str subclass": (lambda: Name(), lambda v: Name(v + "a"), lambda v: (type(v), v)),
    "list subclass": (list, lambda v: Trail([*v, 1]), lambda v: (type(v), v)),
    "new Counter": (dict, lambda v: collections.Counter(a=v.get("a", 0) + 1), repr),
    "new defaultdicts": (list, lambda v: v.append(collections.defaultdict(list, a=[1])), repr),
    "a module's own": (Counting, called, lambda v: (v.calls, v.seen.item())),
    "cycle": (lambda: itertools.cycle("abcdefg"), advance, next),
    "iterator in a list": (
        lambda: [1, iter(range(999))],
        lambda v: advance(v[1]),
        lambda v: next(v[1]),
    ),
    "text": (io.StringIO, lambda v: v.write("a") and None, io.StringIO.getvalue),
    "fewer functions": (lambda: [min] * 199, lambda v: v.pop() and None, repr),
    "rotated functions": (lambda: [min, max, n_of], lambda v: [*v[1:], v[0]], repr),
    "a new lambda": (lambda: lambda: 0, lambda v: (lambda n: lambda: n)(v() + 1), lambda v: v()),
    "a new closure": (lambda: ticker(0), lambda v: ticker(v()), lambda v: v()),
    "a closure's own count": (lambda: ticker(0), lambda v: v() and None, lambda v: v()),
    "a frame": (lambda: polars.DataFrame({"a": [1]}), lambda v: v + 1, repr),
    "a frame in place": (lambda: pandas.DataFrame({"a": [1]}), lambda v: v.__iadd__(1), repr),
    "a sparse tensor": (lambda: torch.eye(2).to_sparse(), lambda v: v * 1.01, repr),
    "a space": (lambda: Discrete(1), lambda v: Discrete(v.n + 1), repr),
    "a new queue": (queue.Queue, longer_queue, queue.Queue.qsize),
    "a new network": (lambda: None, lambda v: torch.nn.Linear(1, 1), lambda v: v.weight.item()),
    "deep lists": (list, lambda v: [v], repr),
    "many records": (
        list,
        lambda v: v.extend(Helper(n=len(v)) for _ in range(30)),
        lambda v: [h.n for h in v],
    ),
    "a view": (lambda: Helper(), move_through_a_view, lambda v: v.whole.tolist()),
    "a tensor's view": moving_through(lambda: torch.zeros(3, 4), lambda v: v[1:, ::2]),
    "an array's tensor": moving_through(lambda: np.zeros(4), lambda v: torch.from_numpy(v[1:])),
    "a tensor's array": moving_through(lambda: torch.zeros(4), lambda v: v.numpy()[1:]),
    "a view of a view": moving_through(lambda: np.zeros(9)[2:], lambda v: v[1:3]),
    "a weak reference": through_a_weak(weakref.ref),
    "a weak proxy": through_a_weak(weakref.proxy),
    "a dict with dots": dotted(dict.__getitem__),
    "a dict with dots and defaults": dotted(dict.get),
    "spawned generators": (lambda: Helper(rng=np.random.default_rng(0)), spawn_and_draw, n_of),
    "a SciPy distribution": (lambda: Helper(demand=scipy.stats.norm()), draw_twice, n_of),
    "a module's gradients": (
        lambda: torch.nn.Linear(1, 1),
        lambda v: v(torch.ones(1)).sum().backward(),
        lambda v: v.bias.grad.item(),
    ),
    "a tensor's gradient": (
        lambda: torch.ones(1, requires_grad=True),
        lambda v: v.sum().backward(),
        lambda v: v.grad.item(),
    ),
    "other layers": (
        lambda: torch.nn.Sequential(torch.nn.Linear(1, 1), torch.nn.ReLU(), torch.nn.Tanh()),
        swap_layers,
        lambda v: (repr(v), v[0].weight.tolist()),
    ),
    "a class attribute that was inherited": (inheriting, raise_class_level, lambda v: v.level),
    "a new Gymnasium env": (
        lambda: Helper(env=gymnasium.make("Pendulum-v1")),
        step_a_new_gymnasium_env,
        lambda v: v.paid,
    ),
    "a weak link to its parent": (Helper, linked_to_its_parent, n_of),
    "a buffer that was None": with_a_buffer(None),
    "a buffer that was empty": with_a_buffer(torch.zeros(0)),
    "a lazy layer": (
        lambda: Helper(layer=torch.nn.LazyLinear(1)),
        lambda v: v.layer(torch.ones(2)).sum().backward(),
        lambda v: (v.layer.weight.tolist(), v.layer.weight.grad.tolist()),
    ),
    "beside a torch distribution": (
        lambda: Helper(noise=torch.distributions.Normal(torch.zeros(2), 1.0)),
        lambda v: setattr(v, "n", v.n + v.noise.sample().sum().item()),
        n_of,
    ),
    "a dict's values": (
        with_a_dicts_values,
        lambda v: v.stock.update({len(v.stock): 1}),
        lambda v: sum(v.amounts),
    ),
    "a defaultdict that counts": (
        lambda: collections.defaultdict(itertools.count().__next__),
        look_up_a_new_key,
        lambda v: list(v.values()),
    ),
    "many views of a tensor": (
        lambda: Helper(whole=(whole := torch.zeros(1100, 1)), rows=list(whole)),
        lambda v: v.rows[7].__setitem__(0, v.rows[7][0] + 1),
        lambda v: (v.whole.sum().item(), v.rows[7].item()),
    ),
    "a loss that is only kept": (
        lambda: torch.ones(1, requires_grad=True),
        lambda v: v + 1,
        torch.Tensor.item,
    ),
    "a Gymnasium env": (
        lambda: (env := gymnasium.make("Pendulum-v1"), env.reset(seed=0))[0],
        lambda env: env.step([1.0]) and None,
        lambda env: env.unwrapped.state.tolist(),
    ),
}


@pytest.mark.parametrize("kind", KINDS)
def test_it_is_resumed_exactly(tmp_path, kind):
    build, step, shown = KINDS[kind]

    def script(folder, steps):
        torch.manual_seed(0)
        np.random.seed(0)  # noqa: NPY002
        play(tmp_path / folder, steps, hook := Holder(build(), step))
        return shown(hook.value)

    assert script("parts", 50) != script("parts", 100) == script("whole", 100)


def ticking():
    yield from range(1000)


LOST = {
    "generator": lambda: Holder(ticking(), advance),
    "generator in a list": lambda: Holder([1, ticking()], lambda v: advance(v[1])),
    "new generator": lambda: Holder(None, lambda v: ticking()),
    "new helper with a file": lambda: Holder(None, lambda v: Helper(file=sys.__stderr__)),
    "a new parameter group": lambda: Holder(
        torch.optim.SGD([torch.ones(1, requires_grad=True)]),
        lambda v: v.add_param_group({"params": [torch.ones(1, requires_grad=True)]}),
    ),
    "too deep": lambda: Holder(None, lambda v: functools.reduce(lambda x, _: [x], range(999), v)),
}


@pytest.mark.parametrize("kind", LOST)
def test_what_cannot_be_stored_is_named_once_and_the_resume_is_refused(tmp_path, kind):
    with pytest.warns(UserWarning, match="Holder.value can't be stored.* step 20 will be") as said:
        play(tmp_path, 50, LOST[kind]())
    assert len(said) == 1
    with pytest.raises(UsageError, match=r"Holder.value could not be stored.*exact=False"):
        play(tmp_path, 60, LOST[kind]())


def test_an_inexact_resume_keeps_the_scripts_object_and_starts_a_new_episode(tmp_path):
    with pytest.warns(UserWarning, match="Holder.value"):
        play(tmp_path, 50, Holder(ticking(), advance))
    with pytest.warns(UserWarning, match="Holder.value"):
        play(tmp_path, 51, hook := Holder(ticking(), advance), env=(env := Count()), exact=False)
    assert (next(hook.value), env.acts, env.state()) == (1, 51, 1)


def test_a_file_that_the_run_has_read_from_is_named(tmp_path):
    with open(__file__) as file, pytest.warns(UserWarning, match="Holder.value can't be stored"):
        play(tmp_path, 20, Holder(file, advance))


@pytest.mark.parametrize(
    "value",
    [ticking(), iter([1]), min, polars.DataFrame({"a": [1]})],
    ids=lambda value: type(value).__name__,
)
def test_what_cannot_be_stored_but_stays_as_it_was_is_quiet(tmp_path, value):
    play(tmp_path, 30, Holder(value, lambda v: None))
    play(tmp_path, 50, hook := Holder(value, lambda v: None))
    assert hook.value is value


class Drawing(Count):
    def __init__(self):
        super().__init__()
        self.draws = ticking()

    def act(self, action):
        super().act(action)
        next(self.draws)


@pytest.mark.parametrize("processes", [False, 1])
def test_it_is_named_in_a_lane_too(tmp_path, processes):
    with (
        make_vec(Drawing, 2, processes) as env,
        pytest.warns(UserWarning, match="Drawing.draws can't"),
    ):
        play(tmp_path, 30, env=env)


def test_a_file_that_is_opened_on_first_use_is_opened_again(tmp_path):
    for steps in (30, 50):
        play(tmp_path, steps, hook := Holder(None, lambda v: v or (tmp_path / "log").open("a")))
        hook.value.close()


@pytest.mark.parametrize("build", [lambda: {"n": 0}, lambda: [0], lambda: np.zeros(1)])
def test_what_the_script_shares_stays_shared(tmp_path, build):
    def script(steps):
        shared = build()
        key = "n" if isinstance(shared, dict) else 0

        def add(value):
            value[key] += 1

        play(
            tmp_path,
            steps,
            Holder(shared, add),
            Holder({"nested": shared}, lambda v: add(v["nested"])),
        )
        return shared[key]

    assert (script(30), script(50)) == (60, 100)


def test_what_the_run_shares_stays_shared(tmp_path):
    def grow(tree):
        if not tree:
            tree["root"] = tree["latest"] = {"children": [], "n": 0}
        tree["latest"]["n"] += 1
        tree["root"]["children"].append({"parent": tree["root"]})

    play(tmp_path, 30, Holder({}, grow))
    play(tmp_path, 50, hook := Holder({}, grow))
    root = hook.value["root"]
    assert root["n"] == len(root["children"]) == 50
    assert all(child["parent"] is root for child in root["children"])


def test_a_constant_of_the_script_is_not_written_over(tmp_path):
    default = {"n": 0}
    for steps in (30, 50):
        play(tmp_path, steps, hook := Holder(default, lambda v: {"n": v["n"] + 1}))
    assert (default, hook.value) == ({"n": 0}, {"n": 50})


def test_a_deleted_attribute_stays_deleted(tmp_path):
    def spend(helper):
        helper.n += vars(helper).pop("gift", 0)

    for steps in (30, 50):
        play(tmp_path, steps, hook := Holder(Helper(gift=7), spend))
    assert hook.value.n == 7


def test_a_path_that_the_run_left_alone_is_the_scripts(tmp_path):
    play(tmp_path, 30, Holder(pathlib.Path("old"), lambda v: None))
    play(tmp_path, 50, hook := Holder(pathlib.Path("new"), lambda v: None))
    assert hook.value.name == "new"


def test_our_settings_and_frozen_layers_that_a_hook_changed_are_resumed(tmp_path):
    def script(folder, steps):
        env = make("CartPole-v1")
        agent = DQN(env, hidden=(4,), learning_starts=5, buffer_size=200)

        def change(t, agent, env):
            if t == 10:
                agent.trajectory.sampler.batch_size = 3
                next(agent.policy.learner.model.actor.parameters()).requires_grad_(False)

        hooks = [DoEveryNSteps(10, change), Checkpoint(tmp_path / folder)]
        run(agent, env, StopAfterNSteps(steps), hooks, seed=0)
        return [weight.tolist() for weight in agent.policy.learner.model.parameters()]

    assert script("parts", 30) != script("parts", 60) == script("whole", 60)


def first_free(env):
    return env.legal_action_space()[0]


def test_a_fixed_line_up_with_a_function_is_resumed(tmp_path):
    def script(folder, steps):
        team, hook = MultiAgentPolicy({"X": RandomPolicy(), "O": first_free}), RewardsPerEpisode()
        hooks = [hook, Checkpoint(tmp_path / folder)]
        run(team, TicTacToeEnv(), StopAfterNSteps(steps), hooks, seed=0)
        return hook.rewards

    assert script("parts", 10) != script("parts", 40) == script("whole", 40)


class Mapped(Count):
    def __init__(self, fill=1):
        super().__init__()
        self.terrain = np.full(1 << 18, fill, float)
        self.terrain.flags.writeable = False


def test_a_large_read_only_array_is_stored_once_and_shared(tmp_path):
    play(tmp_path, 50, env=Mapped())
    assert sum(file.stat().st_size for file in tmp_path.iterdir()) < 1.2 * Mapped().terrain.nbytes
    terrain = (env := Mapped()).terrain
    play(tmp_path, 60, env=env)
    assert env.terrain is terrain is twin_of(env).terrain
    with pytest.warns(UserWarning, match="built Mapped.terrain with other values"):
        play(tmp_path, 70, env=(other := Mapped(2)))
    assert other.terrain[0] == 1 and not other.terrain.flags.writeable


def test_read_only_arrays_that_no_checkpoint_needs_are_removed(tmp_path):
    play(tmp_path, 100, Holder(np.zeros(1), lambda v: Mapped(v[0] + 1).terrain))
    assert len(list(tmp_path.glob("constant-*"))) == 2
    for file in tmp_path.glob("constant-*"):
        file.unlink()
    with pytest.raises(UsageError, match="constant-.* is missing"):
        play(tmp_path, 100, Holder(np.zeros(1), lambda v: None))


def test_long_records_come_back_whole(tmp_path):
    def script(steps):
        hooks = RewardsPerEpisode(), TimePerStep(), Holder([], lambda v: v.append(2 ** len(v)))
        hooks = [*hooks, Checkpoint(tmp_path, every=10**6)]
        run(RandomPolicy(), Count(), StopAfterNSteps(steps), hooks, seed=0)
        return hooks[0].rewards, hooks[1].times, hooks[2].value

    assert repr(script(1000)) == repr(script(1000))


def test_a_failed_write_names_the_users_path(tmp_path, monkeypatch):
    def full(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    agent = DQN(make("CartPole-v1"), hidden=(4,))
    with pytest.raises(OSError, match=r"/proc/self/agent'$"):
        agent.save("/proc/self/agent")
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match=r"No space.*/agent'$"):
        agent.save(tmp_path / "agent")


class Tied(RandomPolicy):
    def __init__(self):
        self.seen, self.n = [], 0
        self.note, self.count = self.seen.append, lambda: setattr(self, "n", self.n + 1)

    def plan(self, env):
        self.note(1)
        self.count()
        return super().plan(env)


def test_functions_tied_to_a_policy_are_tied_to_its_copy_in_an_evaluation():
    evaluate(policy := Tied(), Count(), 2)
    assert (policy.seen, policy.n) == ([], 0)
    run(twin := twin_of(policy), Count(), StopAfterNSteps(3))
    assert (twin.seen, twin.n, policy.n) == ([1, 1, 1], 3, 0)


def test_what_keeps_a_policy_from_being_copied_is_named():
    policy = Tied()
    policy.helper = Helper(lock=threading.Lock())
    with pytest.raises(UsageError, match="Tied.helper -> Helper.lock"):
        evaluate(policy, Count())


@pytest.mark.parametrize("per_step", [1, 40])  # A long list would otherwise be pickled.
def test_a_gradient_through_a_tensor_from_before_the_resume_is_refused(tmp_path, per_step):
    def script(steps, **options):
        weight = torch.ones(1, requires_grad=True)
        hook = Holder([], lambda losses: losses.extend(weight * 2 for _ in range(per_step)))
        play(tmp_path, steps, hook, **options)
        torch.stack(hook.value).sum().backward()
        return weight.grad.item() / per_step

    assert script(30) == 60
    with pytest.raises(UsageError, match="Holder.value was computed before.*exact=False"):
        script(35)
    with pytest.warns(UserWarning, match="not exact. Holder.value was computed before"):
        assert script(38, exact=False) == 6


def test_a_layer_that_a_hook_swaps_in_an_agents_network_is_resumed_with_its_target(tmp_path):
    def script(folder, steps):
        torch.manual_seed(0)
        env = make("CartPole-v1")
        network = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.ReLU(), torch.nn.Linear(8, 2))
        agent = DQN(env, network=network, learning_starts=8, target_update_interval=25)

        def swap(t, agent, env):
            if t == 20:
                network[1] = torch.nn.Tanh()

        hooks = [DoEveryNSteps(10, swap), Checkpoint(tmp_path / folder)]
        run(agent, env, StopAfterNSteps(steps), hooks, seed=0)
        return [weights.tolist() for weights in agent.policy.learner.model.parameters()]

    assert script("parts", 40) != script("parts", 48) == script("whole", 48)


def test_a_layer_that_a_hook_resets_follows_from_the_seed(tmp_path):
    def script(folder, steps, seed=0):
        agent = DQN(env := make("CartPole-v1"), hidden=(4,), learning_starts=1)
        head = agent.policy.learner.model.actor[-1]
        hooks = [
            DoEveryNSteps(10, lambda *_: head.reset_parameters()),
            Checkpoint(tmp_path / folder),
        ]
        run(agent, env, StopAfterNSteps(steps), hooks, seed=seed)
        return head.weight.tolist()

    assert script("parts", 10) != script("parts", 20) == script("whole", 20)
    assert script("other", 20, seed=1) != script("whole", 20)


def test_a_lambda_keeps_its_variables_when_another_is_put_before_it(tmp_path):
    def script(steps, has_another):
        seen, others = [], []
        hooks = [DoEveryNSteps(2, lambda t, *_: others.append(t))] * has_another
        play(tmp_path, steps, *hooks, DoEveryNSteps(2, lambda t, *_: seen.append(t)))
        return seen, others

    script(4, has_another=False)
    assert script(8, has_another=True) == ([2, 4, 6, 8], [6, 8])


@pytest.mark.parametrize(
    "register",
    [lambda v: v.register_forward_hook(print), lambda v: v.weight.register_hook(print)],
    ids=["layer", "weight"],
)
def test_a_torch_hook_that_the_run_added_is_named(tmp_path, register):
    def hook():
        return Holder(torch.nn.Linear(1, 1), lambda v: register(v) and None)

    with pytest.warns(UserWarning, match="The torch hooks that the run added"):
        play(tmp_path, 20, hook())
    with pytest.raises(UsageError, match="torch hooks .* could not be stored"):
        play(tmp_path, 30, hook())


def test_a_weak_dict_in_an_env_is_named(tmp_path):
    (env := Count()).units = weakref.WeakValueDictionary(first=(unit := Helper()))
    with pytest.warns(UserWarning, match="Count.units can't be stored"):
        play(tmp_path, 20, env=env)
    assert env.units["first"] is unit


def test_a_dicts_entries_that_the_run_left_alone_come_from_the_script(tmp_path):
    for steps, bonus in (30, 1), (50, 2):
        config = {"bonus": bonus, "paid": 0}
        play(tmp_path, steps, Holder(config, lambda v: v.update(paid=v["paid"] + v["bonus"])))
    assert config == {"bonus": 2, "paid": 30 + 2 * 20}


@pytest.mark.parametrize("kind", [dict, argparse.Namespace])
def test_a_changed_config_keeps_its_new_entries_and_names_those_that_it_restores(tmp_path, kind):
    def script(steps, **entries):
        config = kind(paid=0, same=[1], **entries)

        def pay(t, agent, env):
            (config if kind is dict else vars(config))["paid"] += 1

        play(tmp_path, steps, DoEveryNSteps(1, pay))
        return config if kind is dict else vars(config)

    script(30, milestones=[30])
    with pytest.warns(UserWarning, match=r"built [^,]*milestones'? with other values"):
        config = script(50, milestones=[30, 80], out="plot.png")
    assert config == {"paid": 50, "same": [1], "milestones": [30], "out": "plot.png"}


def test_a_table_that_the_run_adds_keys_to_is_restored_whole(tmp_path):
    for steps, table in (2, {"first": 0}), (3, {"first": 0, "stale": 1}):
        play(tmp_path, steps, Holder(table, lambda v: v.update({str(len(v)): 0})))
    assert [*table] == ["first", "1", "2", "3"]


def test_a_long_list_of_losses_comes_back_exactly(tmp_path):
    def script(folder, steps):
        kinds = torch.float32, torch.float64, torch.float16, torch.int64, torch.bool
        losses = [torch.tensor(i / 7).to(kinds[i % 5]) for i in range(1_100)]
        play(tmp_path / folder, steps, Holder(losses, lambda v: v.append(v[-5] + 0.1)))
        return [(loss.dtype, loss.shape, loss.item()) for loss in losses]

    assert script("parts", 10) != script("parts", 20) == script("whole", 20)


def test_a_function_is_stored_without_the_builtins_of_its_script(tmp_path, monkeypatch):
    monkeypatch.setattr(builtins, "unpicklable", (i for i in range(3)), raising=False)

    def add(made):
        exec("def one(): return len('a')", script := {"__name__": "__main__"})
        made.append(script["one"])

    for steps in 2, 3:
        play(tmp_path, steps, Holder(made := [], add))
    assert [one() for one in made] == [1, 1, 1]
    assert made[0].__builtins__ is vars(builtins)


def test_a_wrapper_may_make_a_new_env_for_each_episode(tmp_path):
    class NewTask(AbstractEnvWrapper):
        def reset(self):
            self.env = make("CartPole-v1")
            self.env.seed(int(self.rng.integers(99)))
            self.env.reset()

    def script(folder, steps):
        play(
            tmp_path / folder, steps, hook := RewardsPerEpisode(), env=NewTask(make("CartPole-v1"))
        )
        return hook.rewards

    assert script("parts", 30) != script("parts", 90) == script("whole", 90)
