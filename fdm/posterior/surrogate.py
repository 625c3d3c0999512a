"""A Jacobian for a forward model that has none, or whose own is too rough to follow."""

import itertools

import torch
from torch import Tensor

from fdm.posterior.operators import Map

WIDTHS, RIDGES = (0.5, 1.0, 2.0, 4.0), (1e-4, 1e-3, 1e-2, 0.1)  # widths in median distances
MAX_POINTS = 2048


def regress(x: Tensor, y: Tensor) -> Map:
    """Kernel ridge regression. The last eighth of the rows chooses its width and ridge."""
    stride = -(-len(x) // MAX_POINTS)
    x, y = x[::stride].double(), y[::stride] - y.mean(0)
    squares, fitted = torch.cdist(x, x).square(), 7 * len(x) // 8
    unit, identity = 2 * squares.median(), torch.eye(len(x)).to(x)
    sketch = y @ torch.randn(y.shape[1], 32, generator=torch.Generator().manual_seed(0)).to(y)

    def solve(width: float, ridge: float, targets: Tensor) -> tuple[Tensor, Tensor]:
        kernel, n = torch.exp(-squares[:, : len(targets)] / (unit * width**2)), len(targets)
        root = torch.linalg.cholesky(kernel[:n] + ridge * identity[:n, :n])
        return kernel[n:], torch.cholesky_solve(targets, root)

    def error(setting: tuple[float, float]) -> float:
        kernel, weights = solve(*setting, sketch[:fitted])
        return float((kernel @ weights - sketch[fitted:]).norm())

    width, ridge = min(itertools.product(WIDTHS, RIDGES), key=error)
    weights, norms = solve(width, ridge, y)[1], x.square().sum(1)

    def predict(points: Tensor) -> Tensor:
        points = points.double()
        distances = points.square().sum(1, True) - 2 * points @ x.T + norms
        return torch.exp(-distances / (unit * width**2)) @ weights

    return predict


def with_surrogate(forward: Map, states: Tensor, values: Tensor, scale: Tensor) -> Map:
    """The values of `forward`, with the gradient of a regression on `values` = forward(states).

    Both are (path, clock, ...). Distances are those of the fields, `scale` times the states.
    """
    predict = regress((scale * states).flatten(0, 1).flatten(1), values.flatten(0, 1))

    def combined(x: Tensor) -> Tensor:
        with torch.no_grad():
            exact = forward(x)
        if not (x.requires_grad and torch.is_grad_enabled()):
            return exact
        smooth = predict((scale * x).flatten(1))
        return exact + (smooth - smooth.detach())

    return combined
