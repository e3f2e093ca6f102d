import dataclasses
import itertools
import pickle

import numpy as np
import pytest
import torch
from torch import nn

from rlcore._base import seeds
from rlcore._base.checks import UsageError, UsageTypeError
from rlcore.algorithms import DQN, Linear
from rlcore.envs import make
from rlcore.pipes import (
    AgentBase,
    AgentHead,
    ArgMaxer,
    EpsilonSelector,
    ExplorerSelector,
    LegalActionMasker,
    NumpyConverter,
    Pipe,
    SimpleModelRunner,
    SimpleStep,
    StepFieldSelector,
    StepModelFeeder,
    traverse,
)
from rlcore.policies import Softmax

X = torch.tensor([1.0, 2.0, 3.0, 4.0])
Q = torch.tensor([9.0, 1.0, 2.0])


def known_model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 512), nn.ReLU(), nn.Linear(512, 2))


def chain(model, *steps):
    pipe = AgentBase(model)
    for step in steps:
        pipe = step(pipe)
    return AgentHead(pipe)


def on_values(*steps):
    """A pipeline whose values are the step's state."""
    return chain(nn.Identity(), StepFieldSelector, SimpleModelRunner, *steps)


@pytest.mark.parametrize(
    ("steps", "item"),
    [
        ([SimpleModelRunner], X),
        ([SimpleModelRunner], torch.tensor([1, 2, 3, 4])),
        ([SimpleModelRunner], X.double()),
        ([StepFieldSelector, SimpleModelRunner], SimpleStep.random(state=X)),
        ([StepFieldSelector, SimpleModelRunner], {"state": X}),
        ([lambda s: StepModelFeeder(s, ["state"])], SimpleStep.random(state=X)),
        (
            [lambda s: StepModelFeeder(s, ["state", "action", "reward"])],
            SimpleStep(X[:2], action=torch.tensor([3]), reward=torch.tensor(4.0)),
        ),
    ],
)
def test_the_known_answer(steps, item):
    agent = chain(known_model(), *steps)
    for count in (1, 3, 0, 1):
        outputs = list(agent([item] * count))
        assert len(outputs) == count and agent.base.iterable == []
        for output in outputs:
            assert output.grad_fn is not None
            torch.testing.assert_close(
                output, torch.tensor([[-0.2909, -1.0357]]), atol=1e-4, rtol=0
            )


@dataclasses.dataclass(frozen=True)
class Record:
    state: torch.Tensor


class Spoil(Pipe):
    def process(self, item):
        return item.mul_(-1)


@pytest.mark.parametrize("record", [SimpleStep, Record, dict])
def test_inputs_never_change_and_gradients_reach_them(record):
    x = X.clone().requires_grad_()
    inputs = [record(state=x)]
    (output,) = chain(nn.ELU(inplace=True), StepFieldSelector, Spoil, SimpleModelRunner)(inputs)
    output.sum().backward()
    assert len(inputs) == 1 and torch.equal(x, X)
    torch.testing.assert_close(x.grad, -(-X).exp())


def test_the_queue():
    first = [1, 2]
    base = AgentBase(None, first)
    agent = AgentHead(base)
    assert agent([3]) is agent and base.iterable == [1, 2, 3]
    assert next(iter(agent)) == 1
    assert list(agent(iter([4]))) == [2, 3, 4] and first == [1, 2]
    endless = AgentHead(AgentBase(None, itertools.count()))
    assert list(itertools.islice(endless, 3)) == [0, 1, 2]


def test_a_failed_call_leaves_nothing_to_answer_the_next():
    agent = chain(known_model(), SimpleModelRunner)
    with pytest.raises(RuntimeError) as caught:
        list(agent([X[:3], X, X]))
    assert "SimpleModelRunner" in caught.value.__notes__[0]
    assert len(list(agent([X]))) == 1


@pytest.mark.parametrize(
    ("model", "shape", "ndim", "expected"),
    [
        (nn.Identity(), (), None, (1,)),
        (nn.Identity(), (5, 4), None, (5, 4)),
        (nn.Flatten(), (3, 3), 2, (1, 9)),
        (nn.Flatten(), (5, 3, 3), 2, (5, 9)),
        (nn.Sequential(nn.Conv2d(1, 2, 3), nn.Flatten()), (1, 4, 4), None, (1, 8)),
        (nn.Sequential(nn.Conv2d(1, 2, 3), nn.Flatten()), (5, 1, 4, 4), None, (5, 8)),
    ],
)
def test_only_a_single_input_gains_a_batch_axis(model, shape, ndim, expected):
    (output,) = chain(model, lambda s: SimpleModelRunner(s, ndim))([torch.zeros(shape)])
    assert output.shape == expected


def test_inputs_go_to_the_models_device_and_indices_stay_indices():
    (output,) = chain(nn.Embedding(5, 2, device="meta"), SimpleModelRunner)([torch.tensor(3)])
    assert output.is_meta and output.shape == (1, 2)


def test_the_feeder_joins_batches():
    step = SimpleStep(torch.zeros(2, 3), reward=torch.tensor([1.0, 2.0]))
    (joined,) = chain(nn.Identity(), lambda s: StepModelFeeder(s, ["reward", "state"]))([step])
    assert joined.tolist() == [[1, 0, 0, 0], [2, 0, 0, 0]]


def test_a_learner_as_the_model_converts_observations_and_keeps_gradients():
    learner = DQN(make("Taxi-v4"), seed=0, hidden=(8,)).policy.learner
    one, three = chain(learner, SimpleModelRunner)([torch.tensor(7), torch.tensor([7, 8, 9])])
    assert one.grad_fn is not None and three.shape == (3, 6)
    np.testing.assert_allclose(one.detach(), learner.outputs(np.array([7])), atol=1e-6)


def test_numpy_converter_takes_any_iterable_and_shares_no_memory():
    tensors = [X.clone().requires_grad_(), torch.eye(2, dtype=torch.bfloat16), torch.tensor(3)]
    arrays = list(NumpyConverter(iter(tensors)))
    assert all(type(array) is np.ndarray for array in arrays)
    assert [array.tolist() for array in arrays] == [[1, 2, 3, 4], [[1, 0], [0, 1]], 3]
    arrays[0][0] = 7
    assert tensors[0][0] == 1


def test_random_steps_keep_given_fields_and_leave_the_global_generators():
    before = pickle.dumps(seeds.global_state()["numpy"]), torch.get_rng_state()
    a, b = SimpleStep.random(state=X), SimpleStep.random(state=X)
    assert a.state is X and a.mask is None and a.next_state.shape == X.shape
    assert not torch.equal(a.next_state, b.next_state)
    assert before[0] == pickle.dumps(seeds.global_state()["numpy"])
    assert torch.equal(before[1], torch.get_rng_state())


def always_explore(source):
    return EpsilonSelector(source, 1.0, seed=0)


@pytest.mark.parametrize("convert", [[], [NumpyConverter]])
@pytest.mark.parametrize("masker", [[], [LegalActionMasker]])
@pytest.mark.parametrize(
    ("selectors", "picks"),
    [
        ([ArgMaxer], {2}),
        ([lambda s: EpsilonSelector(s, 0.0)], {2}),
        ([ArgMaxer, lambda s: EpsilonSelector(s, 0.0)], {2}),
        ([always_explore], {1, 2}),
        ([ArgMaxer, always_explore], {1, 2}),
        ([always_explore, ArgMaxer], {1, 2}),
        ([lambda s: ExplorerSelector(s, Softmax(), seed=0)], {1, 2}),
    ],
)
def test_only_legal_actions_are_picked(convert, masker, selectors, picks):
    agent = on_values(*convert, *masker, *selectors)
    outputs = list(agent([SimpleStep(Q, mask=[0, 1, 1])] * 40))
    assert {output.item() for output in outputs} == picks
    assert isinstance(outputs[0], np.ndarray if convert else torch.Tensor)
    assert agent([SimpleStep(torch.full((3,), -torch.inf), mask=[0, 0, 1])] * 9)
    assert {output.item() for output in agent} == {2}


class ReadAhead:
    """A step that is no `Pipe`."""

    def __init__(self, source):
        self.source = source

    def __iter__(self):
        yield from list(self.source)


def test_each_value_meets_its_own_steps_mask():
    steps = [SimpleStep(Q.clone().requires_grad_(), mask=mask) for mask in (None, [0, 1, 1])]
    free, masked = on_values(ReadAhead, LegalActionMasker)(steps)
    assert free.tolist() == [[9, 1, 2]] and masked.tolist() == [[-np.inf, 1, 2]]
    assert masked.grad_fn is not None


def test_selectors_take_any_iterable_and_follow_schedules():
    assert [x.tolist() for x in ArgMaxer([Q, torch.eye(2)])] == [0, [0, 1]]
    picks = [int(x) for x in EpsilonSelector([Q] * 60, Linear(1.0, 0.0, 30), seed=0)]
    assert set(picks[:30]) == {0, 1, 2} and set(picks[30:]) == {0}


def test_traverse_and_printing():
    agent = on_values(ReadAhead, EpsilonSelector)
    graph, names = traverse(agent), []
    while graph:
        ((step, graph),) = graph.items()
        names.append(type(step).__name__)
    assert names[::-1] == [part.partition("(")[0] for part in str(agent).split(" -> ")]
    assert str(agent) == (
        "AgentBase(Identity) -> StepFieldSelector('state') -> SimpleModelRunner -> ReadAhead -> "
        "EpsilonSelector(0.1) -> AgentHead"
    )
    assert str(pickle.loads(pickle.dumps(on_values()))) == str(on_values())


class Drop(Pipe):
    def __iter__(self):
        yield from itertools.islice(self.source, 1, None)


def feeder(*keys):
    return chain(nn.Identity(), lambda s: StepModelFeeder(s, keys))


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: AgentHead([1]), "AgentHead needs a pipeline that starts with AgentBase"),
        (lambda: AgentHead(NumpyConverter([X])), "AgentHead needs .* AgentBase"),
        (lambda: SimpleModelRunner([X]), "SimpleModelRunner needs .* AgentBase"),
        (lambda: SimpleModelRunner(nn.Identity()), "SimpleModelRunner reads from the step before"),
        (lambda: SimpleModelRunner(AgentBase(None)), "SimpleModelRunner needs a model"),
        (lambda: AgentBase(nn.Identity), "AgentBase takes an nn.Module"),
        (lambda: on_values()(SimpleStep(X)), "AgentHead takes a list"),
        (lambda: on_values()(X), "AgentHead takes a list"),
        (lambda: on_values()([X]), "StepFieldSelector needs steps, but got a Tensor"),
        (lambda: on_values()([SimpleStep([1.0])]), "SimpleModelRunner needs a tensor.*list"),
        (lambda: chain(nn.Identity(), SimpleModelRunner)([SimpleStep(X)]), "Put StepFieldSel"),
        (lambda: StepFieldSelector([SimpleStep()], "stat"), "StepFieldSelector.*mean 'state'"),
        (lambda: SimpleStep.random(stat=X), "SimpleStep.random.*mean 'state'"),
        (lambda: feeder("obs")([SimpleStep(X)]), "StepModelFeeder was given the field 'obs'"),
        (lambda: feeder("reward")([SimpleStep(X)]), "StepModelFeeder needs a tensor in .*'reward'"),
        (lambda: feeder("state", "action")([SimpleStep(torch.eye(2), X)]), "can't join"),
        (lambda: NumpyConverter([[1]]), "NumpyConverter needs a tensor"),
        (lambda: ArgMaxer(["a"]), "ArgMaxer needs a tensor or array"),
        (lambda: ArgMaxer([Q * torch.nan]), "ArgMaxer got values with NaN"),
        (lambda: on_values(ArgMaxer, LegalActionMasker), "put it before ArgMaxer"),
        (lambda: ExplorerSelector(ArgMaxer([Q]), Softmax()), "already picked"),
        (lambda: on_values(ArgMaxer)([SimpleStep(Q, mask=[1, 1])]), "ArgMaxer .* mask is shaped"),
        (lambda: on_values(ArgMaxer)([SimpleStep(Q, mask=[0, 1, 2])]), "true and false"),
        (lambda: on_values(LegalActionMasker)([SimpleStep(Q, mask=[0] * 3)]), "empty mask"),
        (lambda: on_values(Drop, ArgMaxer)([SimpleStep(Q)] * 2), "ArgMaxer got fewer items"),
        (lambda: EpsilonSelector([Q], 2), "epsilon must be between 0 and 1"),
    ],
)
def test_mistakes_name_the_step(mistake, message):
    with pytest.raises((UsageError, UsageTypeError), match=message):
        list(mistake())
