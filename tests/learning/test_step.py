import copy
import shutil

import numpy as np
import pytest
import torch
from torch.utils.checkpoint import checkpoint

from rlcore import StopAfterNSteps, run
from rlcore.algorithms import DQN, PPO
from rlcore.hooks import Checkpoint, DoEveryNSteps
from rlcore.learning import DivergedError, GradientStep, Network, Target, mlp
from rlcore.learning.layers import seed_weights
from rlcore.policies import Linear
from tests.algorithms.entries import same_state, weights
from tests.probes import Tempting

X = torch.linspace(-3, 3, 12).reshape(4, 3)


def network():
    made = mlp(3, [5], 2)
    seed_weights(made, 0)
    return made


def square(net):
    return net(X).square().sum()


@pytest.mark.parametrize("clip", [None, 0.1])
def test_matches_torchs_adam_and_clipping(clip):
    ours, plain = network(), network()
    step, adam = GradientStep(ours, max_grad_norm=clip), torch.optim.Adam(plain.parameters(), 0.01)
    for _ in range(20):
        step(square, ours, learning_rate=0.01)
        adam.zero_grad()
        square(plain).backward()
        torch.nn.utils.clip_grad_norm_(plain.parameters(), clip or np.inf)
        adam.step()
    torch.testing.assert_close(ours.state_dict(), plain.state_dict())


def test_a_copy_trains_its_own_weights_and_acts_on_them():
    net = network()
    step = GradientStep(net)
    step(square, net, learning_rate=0.1)
    before = net.infer(X.numpy())
    twin, twin_step = copy.deepcopy((net, step))
    twin.infer(X.numpy())
    twin_step(square, twin, learning_rate=0.1)
    assert np.array_equal(net.infer(X.numpy()), before)
    step(square, net, learning_rate=0.1)
    assert same_state(net.state_dict(), twin.state_dict())
    assert twin.infer(X.numpy()) == pytest.approx(net(X).detach().numpy(), abs=1e-6)


@pytest.mark.parametrize("loss", [lambda n: square(n) * np.nan, lambda n: (square(n) * 0).sqrt()])
def test_a_nan_loss_or_gradient_is_an_error_that_leaves_the_weights(loss):
    net = network()
    step = GradientStep(net)
    with pytest.raises(DivergedError, match="NaN or infinite at update 1.*in the network"):
        step(loss, net, learning_rate=0.1)
    step(square, net, learning_rate=0.0)
    with pytest.raises(DivergedError, match="NaN or infinite at update 2.*learning_rate"):
        step(loss, net, learning_rate=0.1)
    assert same_state(net.state_dict(), network().state_dict())


def test_frozen_parameters_stay_as_they_are():
    net = network()
    net[0].requires_grad_(False)
    GradientStep(net)(square, net, learning_rate=0.1)
    assert torch.equal(net[0].weight, network()[0].weight)
    assert not torch.equal(net[2].weight, network()[2].weight)


def after_training(algorithm, **settings):
    agent = algorithm(Tempting(), hidden=(8,), **settings)
    run(agent, Tempting(), StopAfterNSteps(64), seed=0)
    return weights(agent)


@pytest.mark.skipif(shutil.which("g++") is None, reason="needs a C++ compiler")
def test_a_compiled_step_matches_the_plain_one_with_schedules_and_masks():
    # At a clip range of exactly 0, rounding alone would decide which rows have a gradient.
    settings = {"n_steps": 16, "learning_rate": 0.02, "clip_range": Linear(0.2, 0.01, 64)}
    compiled, plain = (after_training(PPO, compile=c, **settings) for c in (True, False))
    torch.testing.assert_close(compiled, plain, atol=1e-4, rtol=1e-4)


def test_batches_of_too_many_sizes_are_warned_of_once(monkeypatch):
    monkeypatch.setattr("torch._inductor.compile", lambda graph, *_: graph)
    monkeypatch.setattr("rlcore._programs.program._MOST_COMPILED", 1)

    def trained(net, compile):
        step, loss = GradientStep(net, compile=compile), lambda x: net(x).square().sum()
        for rows in (4, 3, 2, 4):
            step(loss, X[:rows], learning_rate=0.01)
        return net.state_dict()

    with pytest.warns(UserWarning, match="sizes of batch") as said:
        torch.testing.assert_close(trained(network(), True), trained(network(), False))
    assert len(said) == 1


def test_with_no_compiler_it_warns_and_goes_on():
    from torch._inductor import config

    settings = {"learning_starts": 32, "batch_size": 7}
    no_compiler = config.patch({"cpp.cxx": ("no-such-compiler",), "fx_graph_cache": False})
    with no_compiler, pytest.warns(UserWarning, match="going on without"):
        fallen_back = after_training(DQN, compile=True, **settings)
    assert same_state(fallen_back, after_training(DQN, **settings))


@pytest.mark.parametrize("at_first", [True, False])
def test_freezing_and_thawing_match_torchs_adam(at_first):
    ours, plain = network(), network()
    ours[0].requires_grad_(at_first)
    step, adam = GradientStep(ours), torch.optim.Adam(plain.parameters(), 0.01)
    for first, last in [
        (at_first, True),
        (False, True),
        (False, False),
        (True, False),
        (True, True),
    ]:
        before = copy.deepcopy(ours)
        for net in (ours, plain):
            net[0].requires_grad_(first), net[2].requires_grad_(last)
        for _ in range(4):
            step(square, ours, learning_rate=0.01)
            adam.zero_grad()
            if first or last:
                square(plain).backward()
            adam.step()
        moved = [not torch.equal(ours[i].weight, before[i].weight) for i in (0, 2)]
        assert moved == [first, last]
    torch.testing.assert_close(ours.state_dict(), plain.state_dict())


def test_a_hook_that_freezes_and_thaws_is_resumed_exactly(tmp_path):
    def script(folder, steps):
        features = Network(mlp(3, [], 3).requires_grad_(False))
        agent = DQN(env := Tempting(), network=features, learning_starts=4, batch_size=4)

        def swap(t, agent, env):
            for layer in agent.policy.learner.model.actor:
                layer.requires_grad_(not layer.weight.requires_grad)

        hooks = [DoEveryNSteps(10, swap), Checkpoint(tmp_path / folder)]
        run(agent, env, StopAfterNSteps(steps), hooks, seed=0)
        return weights(agent)

    early, later = script("parts", 10), script("parts", 17)
    assert torch.equal(early["actor.1.weight"], later["actor.1.weight"])
    assert not torch.equal(early["actor.0.weight"], later["actor.0.weight"])
    assert same_state(script("parts", 36), script("whole", 36))


@pytest.mark.parametrize("name", ["adam", "rmsprop"])
def test_adding_and_replacing_layers_matches_torchs_optimiser(name):
    ours, plain = network(), network()
    kind = {"adam": torch.optim.Adam, "rmsprop": torch.optim.RMSprop}[name]
    step, theirs = GradientStep(ours, optimizer=name), kind(plain.parameters(), 0.01)
    new = mlp(2, [], 2)
    seed_weights(new, 1)
    for change in (
        len,
        lambda net: net.append(copy.deepcopy(new[0])),
        lambda net: net.__setitem__(0, network()[0]),
    ):
        change(ours), change(plain)
        known = {p for group in theirs.param_groups for p in group["params"]}
        if added := [p for p in plain.parameters() if p not in known]:
            theirs.add_param_group({"params": added})
        for _ in range(4):
            step(square, ours, learning_rate=0.01)
            theirs.zero_grad()
            square(plain).backward()
            theirs.step()
    torch.testing.assert_close(ours.state_dict(), plain.state_dict())


def test_a_layers_own_train_method_is_called():
    class FrozenNorm(torch.nn.Sequential):
        def train(self, mode=True):
            super().train(mode)
            self[0].eval()
            return self

    net = FrozenNorm(torch.nn.BatchNorm1d(3), torch.nn.BatchNorm1d(3)).eval()
    GradientStep(net)(square, net, learning_rate=0.1)
    assert [norm.num_batches_tracked.item() for norm in net] == [0, 1]
    assert not any(layer.training for layer in net.modules())


def test_the_backward_pass_is_in_training_mode_too():
    def gradient(call):
        torch.manual_seed(0)
        net = torch.nn.Sequential(torch.nn.Linear(3, 5), torch.nn.Dropout(), torch.nn.Tanh()).eval()
        GradientStep(net)(lambda: call(net).sum(), learning_rate=0.1)
        return net[0].weight.grad.tolist()

    recomputed = gradient(lambda net: checkpoint(net, X, use_reentrant=False))
    assert recomputed == gradient(lambda net: net(X))


def test_a_torch_optimiser_leaves_alone_what_the_loss_does_not_use():
    used, idle = network(), network()
    before, step = idle(X).tolist(), GradientStep(used, idle, optimizer="adamw")
    for _ in range(70):  # The last of them are replayed.
        step(square, used, learning_rate=0.1)
    assert idle(X).tolist() == before != used(X).tolist()


def test_a_sparse_gradient_is_taken_like_a_dense_one():
    def trained(sparse):
        table = torch.nn.Embedding.from_pretrained(X.clone(), freeze=False, sparse=sparse)
        GradientStep(table)(lambda: table(torch.tensor([1])).square().sum(), learning_rate=0.1)
        return table.weight.tolist()

    assert trained(True) == trained(False) != X.tolist()


def test_a_target_takes_a_buffer_that_is_made_later():
    (net := torch.nn.Linear(1, 1)).register_buffer("mean", None)
    target = Target(net)
    for net.mean in (torch.ones(1), torch.zeros(1), torch.ones(2)):
        target.follow(0.5)
        assert target.network.mean.tolist() == net.mean.tolist()
