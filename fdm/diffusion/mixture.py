"""Gaussian mixtures with diagonal covariances: their exact steering, and a fit to data."""

import warnings
from dataclasses import dataclass

import numpy as np
import scipy
import torch
from torch import Tensor

from fdm.diffusion.process import Process, Steering

MAX_COMPONENTS = 8
MIN_MEMBERS = 32  # a component's mean must not give away a training example


@dataclass(frozen=True)
class GaussianMixture:
    """`weights` is (component,); `means` and `variances` are (component, channel, *band)."""

    weights: Tensor
    means: Tensor
    variances: Tensor

    def noised(self, process: Process, tau: float) -> "GaussianMixture":
        u, sig = process.scales(tau)
        means, variances = self.means.to(u.device), self.variances.to(u.device)
        return GaussianMixture(self.weights.to(u.device), u * means, u**2 * variances + sig**2)

    def draw(self, uniform: Tensor, normal: Tensor) -> Tensor:
        edges = (self.weights.cumsum(0) / self.weights.sum())[:-1]
        component = torch.bucketize(uniform.to(edges), edges)
        return (self.means[component] + self.variances[component].sqrt() * normal).to(normal)

    def responsibilities(self, z: Tensor) -> Tensor:
        """(batch, component), in float64: the expanded square cancels badly in float32."""
        z, means = z.flatten(1).double(), self.means.flatten(1).double()
        precision = 1 / self.variances.flatten(1).double()
        constant = self.weights.log() + (precision.log() - means**2 * precision).sum(1) / 2
        return torch.softmax(constant + z @ (means * precision).T - z**2 @ precision.T / 2, 1)

    def steering(self, process: Process) -> Steering:
        """F = sig sum_k p(k | z) (m_k + u (d_k - 1) z) / (u^2 d_k + sig^2)."""

        def exact(z: Tensor, tau: float) -> Tensor:
            u, sig = process.scales(tau)
            noised = self.noised(process, tau)
            p = noised.responsibilities(z).to(z)
            offset = (sig * self.means.to(z) / noised.variances).to(z)
            slope = (sig * u * (self.variances.to(z) - 1) / noised.variances).to(z)
            return torch.tensordot(p, offset, 1) + torch.tensordot(p, slope, 1) * z

        return exact


def fit_mixture(y: Tensor, features: Tensor) -> GaussianMixture:
    """Cluster the examples `y` by k-means on their `features`, in as many groups as stay large."""
    labels = np.zeros(len(y), int)
    for count in range(min(MAX_COMPONENTS, len(y) // MIN_MEMBERS), 1, -1):
        with warnings.catch_warnings(action="ignore"):  # an empty cluster fails the test below
            found = scipy.cluster.vq.kmeans2(
                features.double().numpy(), count, iter=20, minit="++", rng=0
            )[1]
        if np.bincount(found, minlength=count).min() >= MIN_MEMBERS:
            labels = found
            break
    groups = [y[labels == label] for label in range(labels.max() + 1)]
    return GaussianMixture(
        torch.tensor([len(group) / len(y) for group in groups]),
        torch.stack([group.mean(0) for group in groups]),
        torch.stack([group.var(0) for group in groups]),
    )
