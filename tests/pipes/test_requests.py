"""What a user asks of a pipeline has its effect, or is refused; what it holds is kept."""

import collections
import threading
import types

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box
from torch import nn

from rlcore import IllegalActionError, StopAfterNSteps, run
from rlcore._base.checks import UsageError
from rlcore.algorithms import DQN
from rlcore.hooks import Checkpoint, DoEveryNSteps, Evaluate, RewardsPerEpisode
from rlcore.pipes import (
    AgentBase,
    AgentHead,
    ArgMaxer,
    Pipe,
    PipelinePolicy,
    SimpleModelRunner,
    SimpleStep,
    StepFieldSelector,
)
from tests.pipes.test_policy import constant, epsilon, pipeline
from tests.probes import CONTINUOUS, Anything, Tempting, Wander


@pytest.mark.parametrize("stage", ["pre_experiment", "pre_act", "post_act", "post_episode"])
def test_a_stage_that_steps_do_not_hear_of_is_named(stage):
    listener = type("Listener", (Pipe,), {stage: lambda self, env: None})
    with pytest.raises(UsageError, match=f"Listener.{stage} would never be called"):
        pipeline(constant(1.0), listener)


@pytest.mark.parametrize("parent", [ArgMaxer, SimpleModelRunner, AgentHead])
def test_so_is_a_process_that_the_parent_does_not_call(parent):
    child = type("Child", (parent,), {"process": lambda self, item: item})
    with pytest.raises(UsageError, match="Child.process would never be called"):
        pipeline(constant(1.0), child)


def test_an_env_beside_a_learner_is_checked():
    head = pipeline(DQN(Tempting(), hidden=(2,)).policy.learner, ArgMaxer)
    PipelinePolicy(head, env=Tempting())
    with pytest.raises(UsageError, match="built for the action space"):
        PipelinePolicy(head, env=Wander())


def test_ndim_beside_a_learner_is_checked():
    source = StepFieldSelector(AgentBase(DQN(Tempting(), hidden=(2,)).policy.learner))
    SimpleModelRunner(source, ndim=1)
    with pytest.warns(UserWarning, match="ndim=2 has no effect"):
        SimpleModelRunner(source, ndim=2)


@pytest.mark.parametrize("actor", [False, True])
def test_another_model_can_be_assigned(actor):
    learner = DQN(Tempting(), hidden=(2,)).policy.learner
    policy = PipelinePolicy(pipeline(learner.model.actor if actor else learner, ArgMaxer), learner)
    for best in (1, 3):
        policy.pipeline.base.model = constant(*np.eye(4)[best])
        assert policy.predict([1, 0, 0]) == best


def test_random_steps_are_random_and_legal():
    policy, env = PipelinePolicy(pipeline(constant(0.0, 0.0, 0.0, 1.0), ArgMaxer)), Tempting()
    policy.random_steps = 40
    run(policy, env, StopAfterNSteps(60), seed=0)
    assert {action for _, action in env.taken[:40]} == {0, 1, 2, 3}
    assert {action for _, action in env.taken[40:]} == {3}
    assert all(state != action for state, action in env.taken)


def test_continuous_ones_span_the_bounds():
    taken = []

    class Noting(Wander):
        def act(self, action):
            taken.append(action.item())
            super().act(action)

    policy = PipelinePolicy(pipeline(constant(2.5)))
    policy.random_steps = 99
    run(policy, Noting(CONTINUOUS), StopAfterNSteps(99), seed=0)
    low, high = CONTINUOUS.low.item(), CONTINUOUS.high.item()
    assert low <= min(taken) < low + 0.5 and high - 0.5 < max(taken) <= high


def test_predict_gives_no_illegal_action():
    policy = PipelinePolicy(pipeline(constant(1)), env=Tempting())
    assert policy.predict([1, 0, 0], [0, 1, 0, 0]) == 1
    with pytest.raises(IllegalActionError, match="SimpleModelRunner, gave .1.*not legal"):
        policy.predict([1, 0, 0], [1, 0, 0, 0])


@pytest.mark.parametrize("record", [types.SimpleNamespace, collections.OrderedDict])
def test_no_step_changes_an_input_of_any_kind_of_record(record):
    given = record(state=torch.zeros(2))
    (copied,) = AgentHead(AgentBase(None))([given])
    (state,) = AgentHead(StepFieldSelector(AgentBase(None)))([given])
    state += 1
    assert type(copied) is record and not (vars(given) or given)["state"].any()


def test_a_long_queue_is_not_moved_for_each_input():
    class Counting(list):
        moved = 0

        def __delitem__(self, part):
            super().__delitem__(part)
            self.moved += len(self)

    moved = []
    for size in (20_000, 200_000):
        base = AgentBase(None)
        queue = base.iterable = Counting(range(size))
        outputs = iter(base)
        assert [next(outputs), next(outputs)] == [0, 1] and base.iterable[0] == 2
        assert list(outputs) == list(range(2, size)) and queue == []
        moved.append(queue.moved)
    assert moved[1] < 10 * moved[0]


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.calls, self.lock = nn.Linear(3, 4), [], threading.Lock()
        self.register_buffer("memory", torch.zeros(1, 4))

    def forward(self, x):
        self.calls.append(1)
        self.memory.mul_(0.9).add_(self.layer(x))
        return self.memory.sin().roll(len(self.calls), 1)


class Counter:
    calls = 0

    def __call__(self, x):
        self.calls += 1
        return torch.eye(4)[[self.calls % 4]]


def actions_of(model, *hooks, steps=40):
    torch.manual_seed(0)
    env, policy = Tempting(), PipelinePolicy(pipeline(model(), epsilon(0.1)))
    run(policy, env, StopAfterNSteps(steps), [RewardsPerEpisode(), *hooks], seed=0)
    return env.taken


@pytest.mark.parametrize("model", [Recurrent, Counter])
def test_a_model_that_remembers_is_untouched_by_evaluation_and_is_resumed(model, tmp_path):
    whole = actions_of(model)
    asking = DoEveryNSteps(3, lambda t, agent, env: agent.predict([1, 0, 0]))
    assert actions_of(model, Evaluate(every=7, episodes=1), asking) == whole
    actions_of(model, Checkpoint(tmp_path), steps=17)
    assert actions_of(model, Checkpoint(tmp_path)) == whole


def test_a_field_that_a_hook_changes_is_resumed(tmp_path):
    def script(steps):
        policy = PipelinePolicy(pipeline(constant(0.5)))
        runner = policy.pipeline.source
        change = DoEveryNSteps(4, lambda t, *_: t == 4 and setattr(runner, "ndim", 1))
        env = Anything(Box(0, 1, (2,)), Box(0, 1, (1,)))
        run(policy, env, StopAfterNSteps(steps), [change, Checkpoint(tmp_path)], seed=0)
        return runner.ndim

    assert (script(5), script(9)) == (1, 1)


def test_a_step_may_hold_a_handle():
    class Locking(Pipe):
        def __init__(self, source):
            super().__init__(source)
            self.lock, self.seen = threading.Lock(), []

        def process(self, item):
            with self.lock:
                self.seen.append(item)
            return item

    policy = PipelinePolicy(pipeline(constant(0.0, 1.0), ArgMaxer, Locking), env=Wander())
    assert policy.predict([1, 0, 0]) == 1 and policy.pipeline.source.seen == []
    assert next(iter(policy.pipeline([SimpleStep(torch.zeros(3))]))) == 1
