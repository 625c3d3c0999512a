"""The best linear estimate of a field from values that need not lie on its domain."""

from dataclasses import dataclass

import torch
from torch import Tensor

RIDGES = torch.logspace(-3, 3, 13, dtype=torch.float64)  # times the number of examples
MAX_RANK = 1024


@dataclass(frozen=True)
class Ridge:
    """estimate = mean + (values - centre) directions weights. Vectors are rows."""

    centre: Tensor
    directions: Tensor
    weights: Tensor
    mean: Tensor

    def __call__(self, values: Tensor) -> Tensor:
        scores = (values.to(self.centre) - self.centre).to(self.directions) @ self.directions
        return self.mean + scores @ self.weights


def fit_ridge(values: Tensor, x: Tensor) -> tuple[Ridge, Tensor]:
    """Regress x on noisy values in units of their noise; leave-one-out chooses the ridge.

    It also returns each example's estimate as it is without that example, so that the errors are
    those of new cases.
    """
    centre, mean, count = values.double().mean(0), x.double().mean(0), len(x)
    values, x = values - centre, x - mean
    wide = values.shape[1] > count  # the smaller Gram matrix is far cheaper than an SVD
    power, vectors = torch.linalg.eigh(values @ values.T if wide else values.T @ values)
    kept = (power > 1e-12 * power[-1]).nonzero()[-MAX_RANK:, 0]
    power, vectors = power[kept], vectors[:, kept]
    directions = values.T @ vectors / power.sqrt() if wide else vectors
    unit = values @ directions / power.sqrt()
    projected = unit.T @ x

    def left_out(ridge: Tensor) -> Tensor:
        gain = power / (power + count * ridge)
        leverage = 1 / count + unit.square() @ gain
        return (x - unit * gain @ projected) / (1 - leverage)[:, None].clamp(min=1e-9)

    ridge = min(RIDGES.to(x), key=lambda ridge: float(left_out(ridge).norm()))
    weights = (power.sqrt() / (power + count * ridge))[:, None] * projected
    return Ridge(centre, directions.float(), weights.float(), mean), mean + x - left_out(ridge)
