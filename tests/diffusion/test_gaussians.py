"""The Gaussians that a network starts from: their steering, and when clusters are taken."""

import numpy as np
import pytest
import torch
from helpers import QUICK, make_process, noise, smooth_fields, tensor
from hypothesis import given
from hypothesis import strategies as st
from torch.distributions import MultivariateNormal

import fdm
from fdm.diffusion.correlations import Gaussians
from fdm.diffusion.instant import Instant


@given(st.floats(0.01, 5), st.booleans(), st.sampled_from([1, 3]), st.sampled_from([3, 4]))
def test_the_steering_is_the_score_of_the_dense_mixture(tau, each, count, low):
    process, source = make_process([1, 0.5, 0.2, 0.1]), noise(3)
    shares, rest = tensor([0.2, 0.3, 0.5][:count]), tensor([[0.1, 0.5, 0.2, 1]])
    centres, z = source.normal((1, 4))[:count], source.normal((1, 4)).requires_grad_()
    factors = source.normal((2, low))[:count]
    clocks = tau * tensor([1, 0.5, 2] if each else [1])
    u, sig = process.scales(clocks)
    padded = torch.nn.functional.pad(factors, (0, 4 - low))
    covariances = u[..., None] * (rest[0].diag() + padded.mT @ padded) * u[:, None]
    laws = MultivariateNormal(u * centres[:, 0], covariances + (sig**2).diag_embed())
    (score,) = torch.autograd.grad((laws.log_prob(z) + shares.log()).logsumexp(1).sum(), z)
    gaussians = Gaussians(shares, centres, factors.view(-1, 1, low), rest)
    force, estimate = gaussians(z, Instant(process, clocks))
    torch.testing.assert_close((force, estimate), (sig / u * (score + z), (z + sig**2 * score) / u))


def test_clusters_are_taken_only_where_the_data_has_them():
    plain = smooth_fields(2000, (24,))
    assert fdm.fit(plain, **QUICK | {"max_steps": 1}).statistics.shares is None
    rng, kinds = np.random.default_rng(0), 4 * smooth_fields(6, (24,), 1)
    labels = rng.choice(6, 2000, p=[0.3, 0.25, 0.15, 0.1, 0.1, 0.1])
    fields = kinds[labels] + 0.3 * plain
    model = fdm.fit(fields, **QUICK | {"max_steps": 1})
    assert fdm.fit(fields, patch=[20], **QUICK | {"max_steps": 1}).statistics.shares is None
    assert float(model.statistics.shares.min()) * 1400 > 60

    def found(samples):
        distances = np.linalg.norm(samples[:, None] - kinds, axis=2)
        return np.bincount(distances.argmin(1)) / len(samples), np.median(distances.min(1))

    (shares, scatter), (true_shares, true_scatter) = found(model.sample(1000)), found(fields)
    assert shares == pytest.approx(true_shares, abs=0.06) and scatter < 2 * true_scatter
    assert found(model.sample(1000, steps=8))[0] == pytest.approx(true_shares, abs=0.06)
    model.steering.gaussians = None
    assert found(model.sample(200))[1] > 4 * true_scatter
