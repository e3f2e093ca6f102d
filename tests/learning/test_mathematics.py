import numpy as np
import pytest
import torch
from torch import distributions, tensor

from rlcore.learning import (
    Normalizer,
    best_value,
    categorical,
    clipped_surrogate,
    explained_variance,
    gae,
    gaussian,
    huber_loss,
    squashed_gaussian,
    td_target,
)


def randn(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def test_td_target_ignores_even_an_infinite_value_after_termination():
    targets = td_target(tensor([1.0, 1.0]), tensor([0.9, 0.0]), tensor([5.0, -np.inf]))
    assert targets.tolist() == [5.5, 1.0]


def test_a_stray_axis_is_an_error_not_a_broadcast():
    with pytest.raises(ValueError, match=r"\(3, 1\)"):
        td_target(torch.ones(3), torch.ones(3), torch.ones(3, 1))


def test_best_value_honours_the_mask_and_the_chooser():
    q, mask = tensor([[100.0, 1.0, 2.0]]), tensor([[False, True, True]])
    assert best_value(q, mask) == 2
    assert best_value(q, mask, chooser=tensor([[9.0, 5.0, 0.0]])) == 1


def test_huber_loss_weighs_rows():
    values, targets = tensor([0.5, 3.0]), torch.zeros(2)
    assert huber_loss(values, targets) == (0.125 + 2.5) / 2
    assert huber_loss(values, targets, tensor([1.0, 0.5])) == (0.125 + 1.25) / 2


def test_gae_follows_each_lane_and_stops_at_an_episodes_end():
    errors, followers = tensor([1.0, 10.0, 2.0, 20.0, 4.0]), tensor([2, -1, 4, -1, -1])
    assert gae(errors, torch.full((5,), 0.5), followers).tolist() == [3, 10, 4, 20, 4]


def test_the_surrogate_clips_only_what_would_gain():
    loss = clipped_surrogate(tensor([2.0, 2.0, 0.5, 0.5]), tensor([1.0, -1.0, 1.0, -1.0]), 0.25)
    assert loss == -(1.25 - 2 + 0.5 - 0.75) / 4


def test_explained_variance():
    returns = tensor([1.0, 3.0])
    assert explained_variance(returns + 5, returns) == 1
    assert explained_variance(torch.zeros(2), returns) == 0


def test_masked_categorical_is_the_distribution_over_the_legal_actions():
    logits = randn(1, 5).requires_grad_()
    mask = tensor([[True, False, True, False, True]])
    log_prob, entropy = categorical(logits, tensor([[2, 1]]), mask, sizes=[3, 2])
    legal = distributions.Categorical(logits=logits[0, [0, 2]])
    assert log_prob.item() == pytest.approx(legal.log_prob(tensor(1)).item())
    assert entropy.item() == pytest.approx(legal.entropy().item())
    (log_prob + entropy).backward()
    assert logits.grad[0, [1, 3, 4]].tolist() == [0, 0, 0]


def test_gaussians_match_torchs():
    outputs, x = 0.5 * randn(6, 4), randn(6, 2, seed=1)
    normal = distributions.Normal(outputs[:, :2], outputs[:, 2:].exp())
    expected = normal.log_prob(x).sum(1), normal.entropy().sum(1)
    torch.testing.assert_close(gaussian(outputs, x), expected)
    actions, log_probs = squashed_gaussian(outputs, x)
    squashed = distributions.TransformedDistribution(normal, distributions.TanhTransform())
    torch.testing.assert_close(log_probs, squashed.log_prob(actions).sum(1), atol=1e-2, rtol=0)


def test_the_normalizer_matches_the_whole_sample_and_zeroes_a_constant():
    data = np.random.default_rng(0).normal(1e4, 3, (50, 2)).astype(np.float32)
    data[:, 1] = 7
    normalizer = Normalizer((2,))
    for part in np.split(data, [1, 2, 20]):
        normalizer.observe(part)
    column = data[:, 0].astype(float)
    expected = np.stack([(column - column.mean()) / column.std(), np.zeros(50)], axis=1)
    assert normalizer.infer(data) == pytest.approx(expected, abs=1e-5)
    assert normalizer(torch.from_numpy(data)).numpy() == pytest.approx(expected, abs=1e-5)
