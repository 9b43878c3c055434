"""Compares the losses on batch statistics with SciPy and with closed-form results."""

import numpy as np
import pytest
import torch
from scipy import stats

from kgmsa.losses import central_moment_discrepancy, information_bound, subspace_overlap


@pytest.fixture(params=range(3))
def batch(request):
    """Return two feature matrices in the range [0, 1], and a sample mask."""
    torch.manual_seed(request.param)
    return torch.rand(20, 4), torch.rand(20, 4) ** 3, torch.rand(20) < 0.7


@pytest.mark.parametrize("moments", [1, 5])
def test_central_moment_discrepancy_matches_scipy(batch, moments):
    x, y, mask = batch
    a, b = x[mask].numpy(), y[mask].numpy()
    differences = [a.mean(0) - b.mean(0)]
    differences += [
        stats.moment(a, order) - stats.moment(b, order) for order in range(2, moments + 1)
    ]
    expected = sum(map(np.linalg.norm, differences))
    assert central_moment_discrepancy(x, y, mask, moments).item() == pytest.approx(expected, 1e-5)


def test_central_moment_discrepancy_is_permutation_invariant(batch):
    x, full_mask = batch[0], torch.ones(20, dtype=torch.bool)
    assert central_moment_discrepancy(x, x.flip(0), full_mask) < 1e-6


def test_subspace_overlap_equals_mean_product_of_cosine_similarities(batch):
    x, y, mask = batch
    centered = (z[mask] - z[mask].mean(0) for z in (x, y))
    first, second = (torch.cosine_similarity(z[:, None], z[None], dim=2) for z in centered)
    torch.testing.assert_close(subspace_overlap(x, y, mask), (first * second).mean())


def test_subspace_overlap_is_zero_if_uncorrelated_and_one_if_identical():
    x, y = torch.tensor([[1.0, 1, 0, 0], [1, 0, 1, 0]]).unsqueeze(2)
    mask = torch.ones(4, dtype=torch.bool)
    assert [subspace_overlap(x, other, mask).item() for other in (y, x)] == pytest.approx([0, 1])


def test_information_bound_equals_log_likelihood_plus_group_entropy(batch):
    (y, mean, mask), log_variance, noise = batch, torch.randn(20, 4), 0.05
    group_mask = (torch.arange(20)[:, None] % 2 == torch.arange(3)) & mask[:, None]
    scale = (log_variance / 2).exp()
    # The contribution of the noise to the expected squared error.
    penalty = noise / scale.square() / 2
    log_likelihood = (
        (stats.norm.logpdf(y, mean, scale) - penalty.numpy())[mask.numpy()].sum(1).mean()
    )
    covariances = [np.cov(y[group].T, bias=True) + noise * np.eye(4) for group in group_mask.T[:2]]
    entropies = [stats.multivariate_normal(cov=c).entropy() for c in covariances]
    expected = log_likelihood + np.average(entropies, weights=group_mask.sum(0)[:2])
    actual = information_bound(y, mean, log_variance, group_mask, noise)
    assert actual.item() == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("correlation", [0.0, 0.5, 0.9])
def test_information_bound_is_tight_lower_bound_for_gaussians(correlation):
    x, residual_variance, noise = torch.randn(20_000, 2), 1 - correlation**2, 0.1
    y, group_mask = (
        correlation * x + residual_variance**0.5 * torch.randn_like(x),
        torch.ones(len(x), 1).bool(),
    )
    information = np.log((1 + noise) / (residual_variance + noise))

    def compute_bound(slope, variance):
        return information_bound(
            y, slope * x, torch.full_like(x, variance).log(), group_mask, noise
        )

    assert compute_bound(correlation, residual_variance + noise).item() == pytest.approx(
        information, abs=0.02
    )
    assert compute_bound(correlation + 0.4, residual_variance + noise) < information - 0.1
    assert compute_bound(correlation, 3 * (residual_variance + noise)) < information - 0.1


@pytest.mark.parametrize("sample_count", [0, 1, 4])
def test_degenerate_batches_have_finite_gradients_and_zero_loss_if_empty(sample_count):
    x, mask = torch.full((4, 3), 0.5, requires_grad=True), torch.arange(4) < sample_count
    losses = [
        central_moment_discrepancy(x, x, mask),
        subspace_overlap(x, x, mask),
        information_bound(x, x, x, mask[:, None], 0.1),
    ]
    assert all(torch.autograd.grad(loss, x)[0].isfinite().all() for loss in losses)
    assert sample_count or not any(losses)
