"""A `Program` gives its function's plain results, whatever the function does."""

import array
import copy
import itertools
import random
import shutil
import threading
import types
from contextvars import ContextVar

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from rlcore import StopAfterNSteps, current_run, run
from rlcore._programs import Program, changing, kernels
from rlcore.envs import make
from rlcore.hooks import DoEveryNSteps
from tests.programs import no_host_reads, replaying

X = torch.linspace(-3, 3, 12).reshape(4, 3)
SCALE = 1.0
needs_compiler = pytest.mark.skipif(shutil.which("g++") is None, reason="needs a C++ compiler")


def scaled(x):
    return x * SCALE


class Counts:
    calls, last = changing(), changing()

    def __init__(self):
        self.calls, self.last = 0, None


class Net(nn.Module):
    shift = 0.0

    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(3, 5), nn.BatchNorm1d(5), nn.Dropout(), nn.Tanh())
        self.options = types.SimpleNamespace(powers=[1], weights=np.ones(5, np.float32))
        self.is_flipped, self.counts, self.gain = False, Counts(), torch.ones(())
        self.generator, self.rng = torch.Generator().manual_seed(0), np.random.default_rng(0)

    def forward(self, x):
        y = self.layers(scaled(x)) ** self.options.powers[0] * self.gain + self.shift
        y = y * torch.from_numpy(self.options.weights) + torch.rand(5, generator=self.generator)
        return -y if self.is_flipped else y

    def gradient(self, x):
        loss = self(x).square().mean()
        (slope,) = torch.autograd.grad(loss, self.layers[0].weight)
        return {"loss": loss.detach(), "slope": (slope, 3)}


def results(call, function, change=None, calls=8):
    """What `call` gives for new inputs each time, and the state that it leaves."""
    torch.manual_seed(0), random.seed(0), np.random.seed(0)  # noqa: NPY002
    net, found = Net(), []
    for index in range(calls):
        net.counts.calls += 1
        if change and index == calls // 2:
            change(net)
        found.append(call(function, net, X + index**2 * X.flip(0)))
    return found, net.state_dict(), torch.rand(2), net.generator.get_state()


def plain(function, *args):
    return function(*args)


CHANGES = {
    "nothing": lambda net, patch: None,
    "a flag": lambda net, patch: setattr(net, "is_flipped", True),
    "a nested list": lambda net, patch: net.options.powers.__setitem__(0, 2),
    "an array": lambda net, patch: net.options.weights.fill(3),
    "a tensor": lambda net, patch: setattr(net, "gain", torch.tensor(2.0)),
    "a tensor's values": lambda net, patch: net.gain.mul_(2),
    "a weight's memory": lambda net, patch: setattr(net.layers[0].weight, "data", torch.eye(5, 3)),
    "a layer": lambda net, patch: net.layers.append(nn.ReLU()),
    "the mode": lambda net, patch: net.eval(),
    "a hook": lambda net, patch: net.layers.register_forward_hook(lambda _, x, y: y + 1),
    "a weight's hook": lambda net, patch: net.layers[0].weight.register_hook(lambda g: 2 * g),
    "a new attribute": lambda net, patch: setattr(net, "shift", 1.0),
    "the class": lambda net, patch: patch.setattr(Net, "shift", 1.0),
    "a global": lambda net, patch: patch.setitem(globals(), "SCALE", -2.0),
    "a seed": lambda net, patch: net.generator.manual_seed(5),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_replay_follows_a_change_of(name):
    def after(call):
        with pytest.MonkeyPatch.context() as patch:
            return results(call, Net.gradient, lambda net: CHANGES[name](net, patch))

    with replaying() as replays:
        torch.testing.assert_close(after(Program()), after(plain), atol=0, rtol=0)
    assert len(replays) >= 4


def step_of_the_run(x):
    return x * current_run().step


def counting(net, x):
    net.seen = getattr(net, "seen", 0) + 1
    return x * net.seen


def checkpointed(net, x):
    y = checkpoint(net.layers, x, use_reentrant=False)
    return torch.autograd.grad(y.square().sum(), net.layers[0].weight)


UNRECORDABLE = {
    "branches on a value": lambda net, x: x + 1 if x[0, 0] > 0 else x,
    "reads a list": lambda net, x: x * (x.tolist()[0][0] > 0),
    "reads an array": lambda net, x: x * bool(np.asarray(x.numpy())[0, 0] > 0),
    "selects by a mask": lambda net, x: x.new_ones(len(x[x > 2])),
    "draws from its generator": lambda net, x: x * (net.rng.random() < 0.5),
    "draws from Python's": lambda net, x: x * (random.random() < 0.8),
    "draws from NumPy's": lambda net, x: x * (np.random.rand() < 0.8),  # noqa: NPY002
    "counts its calls": counting,
    "reads what changes often": lambda net, x: x * (net.counts.calls // 5),
    "assigns what it never reads": lambda net, x: setattr(net.counts, "last", x) or x,
    "rewinds a generator": checkpointed,
    "writes into its argument": lambda net, x: x.add_(1),
}


@pytest.mark.parametrize("name", UNRECORDABLE)
def test_a_function_stays_plain_if_it(name):
    function = UNRECORDABLE[name]
    with replaying() as replays:
        torch.testing.assert_close(results(Program(), function), results(plain, function))
    assert not replays


def test_a_function_that_reads_the_run_stays_plain():
    program, found = Program(), []

    def thrice(t, agent, env):
        found.extend(program(step_of_the_run, torch.ones(())).item() for _ in range(3))

    with replaying():
        run(lambda env: 0, make("CartPole-v1"), StopAfterNSteps(2), DoEveryNSteps(1, thrice))
    assert found == [1, 1, 1, 2, 2, 2]


@pytest.mark.parametrize("mode", [torch.inference_mode, lambda: torch.autocast("cpu")])
def test_torchs_modes_apply_to_a_function_that_has_a_record(mode):
    program, square = Program(), lambda x: x @ x.T
    with replaying():
        for _ in range(3):
            with mode():
                torch.testing.assert_close(made := program(square, X + 0), square(X))
            torch.testing.assert_close(program(square, made), square(made))
            torch.testing.assert_close(program(square, X), square(X))


def test_hidden_state_is_not_frozen():
    for numbers in itertools.count(), iter(range(9)):
        program, function = Program(), lambda x, numbers=numbers: x * next(numbers)
        with replaying():
            assert [program(function, torch.ones(())).item() for _ in range(6)] == [*range(6)]


def test_other_arguments_and_shapes_get_records_of_their_own():
    program, function = Program(), lambda x, y, power: (x - 2 * y) ** power
    with replaying() as replays:
        for args in [(X, X, 1), (X, -X, 1), (X, -X, 2), (X[:2], X[2:], 2), (X.T, -X.T, 2)]:
            for _ in range(3):
                assert torch.equal(program(function, *args), function(*args))
    assert len(replays) == 7 and not copy.deepcopy(program)._records


def test_one_early_change_does_not_put_off_the_next_record(monkeypatch):
    program = Program()
    for call in range(14):
        monkeypatch.setitem(globals(), "SCALE", 2.0 if call < 6 else 3.0)
        program(scaled, X, is_large=True)
    assert all(record.replay for record in program._records.values())


def test_a_short_run_records_nothing():
    program = Program()
    for _ in range(50):
        program(scaled, X)
    assert [record.watch for record in program._records.values()] == [None]


def test_the_quick_kernels_give_torchs_results_and_replay_to_the_bit(monkeypatch):
    monkeypatch.setattr(kernels, "prefers_onednn", torch.backends.mkldnn.is_available)
    generator = torch.Generator().manual_seed(0)
    x, w, thin = (torch.randn(*s, generator=generator) for s in [(256, 96), (2, 96, 96), (256, 3)])

    def products(x):
        stacked = torch.baddbmm(w[:, :1], x.expand(2, -1, -1), w.mT)
        return torch.addmm(w[0, 0], x, w[1]).tanh(), stacked, x.T @ x, x.T @ thin, x.addmm(x, w[0])

    program = Program()
    first, *_, last = (program(products, x, is_large=True) for _ in range(8))
    assert all(record.replay for record in program._records.values())
    torch.testing.assert_close(first, last, atol=0, rtol=0)
    torch.testing.assert_close(last, products(x), atol=1e-4, rtol=1e-4)


@needs_compiler
def test_a_compiled_program_has_the_plain_draws_and_statistics():
    compiled, expected = (results(call, Net.gradient) for call in (Program(compile=True), plain))
    torch.testing.assert_close(compiled, expected, atol=1e-4, rtol=1e-4)


def test_what_cannot_be_compiled_is_warned_of_once():
    function = UNRECORDABLE["branches on a value"]
    with pytest.warns(UserWarning, match="reads a tensor's values in Python") as said:
        found = results(Program(compile=True), function, calls=20)
    torch.testing.assert_close(found, results(plain, function, calls=20))
    assert len(said) == 1


@pytest.mark.parametrize("read", [bool, torch.Tensor.nonzero, lambda x: x.tolist()])
def test_the_check_for_host_reads_finds_them(read):
    with pytest.raises(AssertionError, match="on the host"), no_host_reads():
        read(X[0, 0])


@pytest.mark.parametrize(
    ("make", "read", "change"),
    [
        (itertools.count, next, lambda held: None),
        (lambda: array.array("d", [0]), lambda held: held[0], lambda held: held.insert(0, 1)),
        (threading.Event, threading.Event.is_set, threading.Event.set),
        (lambda: ContextVar("x", default=0), ContextVar.get, lambda held: held.set(1)),
    ],
    ids=["count", "array", "event", "context"],
)
def test_a_value_that_python_keeps_out_of_sight_is_not_frozen(make, read, change):
    def results(call):
        held, found = make(), []

        def function(x):
            return x + (read(held) in (1, 90))

        for step in range(100):
            if step == 80:
                change(held)
            found.append(call(function, torch.zeros(())).item())
        return found

    assert results(Program()) == results(lambda function, x: function(x))


def test_a_function_can_catch_the_error_of_a_factorisation():
    def root(matrix):
        try:
            return torch.linalg.cholesky(matrix)
        except RuntimeError:
            return -matrix

    program = Program()
    for _ in range(100):
        program(root, torch.eye(2))
    assert program(root, -torch.eye(2)).tolist() == torch.eye(2).tolist()
