"""What functions and callable settings hold is state, if the run changes it."""

import collections
import functools
import itertools
import sys
import textwrap

import numpy as np
import pytest
import torch

from rlcore import AbstractHook, RandomPolicy, StopAfterNSteps, current_run, load, run
from rlcore._base.checks import UsageError
from rlcore.algorithms import DQN, PPO, QLearning
from rlcore.envs import make, make_vec
from rlcore.hooks import Checkpoint, DoEveryNSteps, TotalRewardPerEpisode
from tests.loop_parts import Count, zero

CALLS = 0


def in_a_list():
    seen = []
    return lambda: seen.append(1) or len(seen)


def in_a_nonlocal():
    calls = 0

    def count():
        nonlocal calls
        calls += 1
        return calls

    return count


def in_a_global():
    global CALLS
    CALLS = 0
    return lambda: add_to_the_global()


def add_to_the_global():
    global CALLS
    CALLS += 1
    return CALLS


def in_a_default():
    def count(seen=collections.Counter()):  # noqa: B006
        seen["calls"] += 1
        return seen["calls"]

    return count


def in_a_class():
    class Tally:
        calls = 0

    def count():
        Tally.calls += 1
        return Tally.calls

    return count


def in_an_attribute():
    def count():
        count.calls += 1
        return count.calls

    count.calls = 0
    return count


COUNTERS = [
    *(in_a_list, in_a_nonlocal, in_a_global, in_a_default, in_a_class, in_an_attribute),
    lambda: itertools.count(1).__next__,
    lambda: functools.partial(next, itertools.count(1)),
    lambda: functools.partial(lambda seen: seen.append(1) or len(seen), []),
]


@pytest.mark.parametrize("counter", COUNTERS)
def test_what_a_hooks_function_counts_is_resumed_without_also(tmp_path, counter):
    def script(steps):
        env, count = Count(), counter()
        pay = DoEveryNSteps(1, lambda t, agent, env: env.set_attr("pay", count()))
        run(zero, env, StopAfterNSteps(steps), [pay, Checkpoint(tmp_path)])
        return env.pay

    assert [script(steps) for steps in (4, 7, 9)] == [4, 7, 9]


def test_a_variable_that_the_run_left_alone_is_the_scripts_and_is_not_stored(tmp_path):
    def script(steps, wage):
        table = np.full(100_000, wage)
        pay = DoEveryNSteps(1, lambda t, agent, env: env.set_attr("pay", int(table[0] + wage)))
        run(zero, env := Count(), StopAfterNSteps(steps), [pay, Checkpoint(tmp_path)])
        return env.pay

    assert (script(2, wage=1), script(4, wage=5)) == (2, 10)
    assert sum(file.stat().st_size for file in tmp_path.iterdir()) < 200_000


def test_a_closure_and_an_attribute_go_on_sharing_an_iterator(tmp_path):
    def script(steps):
        ticks, seen = itertools.cycle(range(100)), TotalRewardPerEpisode()
        seen.ticks = ticks
        tick = DoEveryNSteps(1, lambda t, agent, env: next(ticks))
        run(zero, Count(), StopAfterNSteps(steps), [seen, tick, Checkpoint(tmp_path)])
        return next(seen.ticks)

    assert (script(3), script(8)) == (3, 8)


@pytest.mark.parametrize("folder", ["project", "site-packages"])
def test_it_does_not_matter_where_a_hook_is_installed(tmp_path, monkeypatch, folder):
    (tmp_path / folder).mkdir()
    source = """
        import threading
        from rlcore import AbstractHook
        __version__, STEPS = "1.0", []

        class Helper:
            def __init__(self):
                self.lock, self.steps = threading.Lock(), 0

        class Counting(AbstractHook):
            def __init__(self):
                self.helper = Helper()

            def post_act(self, agent, env):
                self.helper.steps += 1
                STEPS.append(1)
    """
    (tmp_path / folder / "counting_hooks.py").write_text(textwrap.dedent(source))
    monkeypatch.syspath_prepend(tmp_path / folder)
    for steps in (3, 8):
        module = __import__("counting_hooks")
        hook = module.Counting()
        run(zero, Count(), StopAfterNSteps(steps), [hook, Checkpoint(tmp_path / "saved")])
        del sys.modules["counting_hooks"]
    assert hook.helper.steps == len(module.STEPS) == 8


@pytest.mark.parametrize("counter", COUNTERS)
def test_a_stop_function_that_counts_stays_finished_until_its_limit_is_raised(tmp_path, counter):
    def last_step(limit):
        count = counter()
        run(zero, env := Count(), lambda agent, env: count() == limit, Checkpoint(tmp_path))
        return env.acts

    assert [last_step(limit) for limit in (4, 4, 7, 7)] == [4, 4, 7, 7]


class Patient(StopAfterNSteps):
    def __init__(self, n, spare):
        super().__init__(n)
        self.spare = spare

    def state_dict(self):
        return super().state_dict() | {"note": "mine"}

    def load_state_dict(self, state):
        super().load_state_dict({key: value for key, value in state.items() if key != "note"})


def test_a_part_that_extends_state_dict_keeps_the_scripts_settings(tmp_path):
    for steps in (3, 5):
        run(zero, env := Count(), stop := Patient(steps, spare=steps), Checkpoint(tmp_path))
    assert (env.acts, stop.spare) == (5, 5)


class Novelty(torch.nn.Module):
    """A bonus from a predictor that learns to match a fixed random network."""

    def __init__(self):
        super().__init__()
        self.fixed, self.guess = torch.nn.Linear(4, 8).requires_grad_(False), torch.nn.Linear(4, 8)
        self.optimizer = torch.optim.Adam(self.guess.parameters(), 0.05)

    def forward(self, batch):
        seen = torch.as_tensor(batch.next_observations)
        errors = (self.guess(seen) - self.fixed(seen)).pow(2).mean(1)
        self.optimizer.zero_grad()
        errors.mean().backward()
        self.optimizer.step()
        batch.rewards = batch.rewards + 10 * errors.detach().numpy()
        return batch


class ExtendedPPO(PPO):
    def state_dict(self):
        return super().state_dict()


@pytest.mark.parametrize("kind", [PPO, ExtendedPPO])
def test_a_setting_that_learns_is_resumed(tmp_path, kind):
    def script(folder, steps):
        torch.manual_seed(0)
        env = make_vec("CartPole-v1", 2)
        agent = kind(env, postprocess=Novelty(), hidden=(4,), n_steps=8, batch_size=16, n_epochs=1)
        run(agent, env, StopAfterNSteps(steps), Checkpoint(tmp_path / folder), seed=0)
        return [weight.tolist() for weight in agent.policy.learner.model.parameters()]

    assert script("parts", 40) != script("parts", 80) == script("whole", 80)


def test_a_lambda_that_a_hook_assigned_as_a_setting_is_resumed(tmp_path):
    def script(folder, steps):
        agent = QLearning(env := make("FrozenLake-v1"))

        def shape(t, agent, env):
            if t == 10:
                agent.reward_transform = lambda reward: reward - t

        hooks = [DoEveryNSteps(10, shape), Checkpoint(tmp_path / folder)]
        run(agent, env, StopAfterNSteps(steps), hooks, seed=0)
        return agent.action_values(0).tolist()

    assert script("parts", 20) != script("parts", 99) == script("whole", 99)


class Tempered(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.temperature = torch.nn.Linear(4, 2), 1.0

    def forward(self, x):
        return self.layer(x) / self.temperature


def test_an_agent_file_keeps_a_networks_plain_attributes(tmp_path):
    network, seen = Tempered(), [0.1, 0.2, 0.0, -0.1]
    agent = DQN(make("CartPole-v1"), network=network, seed=0)
    network.temperature = 0.1
    agent.save(tmp_path / "agent")
    loaded = load(tmp_path / "agent", network=Tempered())
    assert loaded.action_values(seen).tolist() == agent.action_values(seen).tolist()


def test_another_algorithms_state_is_refused_by_name():
    env = make("CartPole-v1")
    with pytest.raises(UsageError, match="where this PPO has a"):
        PPO(env, hidden=(4,)).load_state_dict(DQN(env, hidden=(4,)).state_dict())


def test_a_graph_is_resumed_without_looking_into_its_library(tmp_path):
    networkx = pytest.importorskip("networkx")  # Torch needs it.
    for steps in (3, 6, 8):
        graph = networkx.Graph()
        grow = DoEveryNSteps(
            1, lambda t, agent, env, g=graph: g.add_edge(t, g.number_of_edges() + 9)
        )
        run(zero, Count(), StopAfterNSteps(steps), [grow, Checkpoint(tmp_path)])
    assert sorted(map(sorted, graph.edges)) == [[t, t + 8] for t in range(1, 9)]


def test_a_global_that_cannot_be_looked_at_does_not_end_the_run(tmp_path):
    class Touchy:
        def __getattribute__(self, name):
            raise RuntimeError("not yet")

    class Noting(AbstractHook):
        def post_act(self, agent, env):
            self.step = current_run().step if touchy is not None else None

    touchy = Touchy()
    for steps in (2, 4):
        run(
            RandomPolicy(),
            Count(),
            StopAfterNSteps(steps),
            [hook := Noting(), Checkpoint(tmp_path)],
        )
    assert hook.step == 4
