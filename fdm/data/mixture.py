"""The two-component Gaussian mixture of the paper's section 7.1."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fdm.data.base import Examples, FieldData
from fdm.data.batches import Split
from fdm.diffusion.basis import Basis, centres
from fdm.diffusion.covariance import Covariance
from fdm.errors import require
from fdm.space.axis import Axis
from fdm.space.layout import Layout

BASIS = Basis(("sine",))
SCALE = math.pi**-0.5  # makes coefficients on [0, 1] equal the paper's on [0, pi]
NORMAL_IQR = 1.34898
STRAY = 6.0  # deviations from the nearer centre, along the line between the centres


class Mixture(FieldData):
    """weight N(m, C) + (1 - weight) N(-m, C) with m = 2 (xi (pi - xi))^1.5 and the Matern C.

    Args:
        dimension: Modes, and grid points.
        weight: The weight of the upper component.
        size: Training examples.
    """

    judged_samples = 5000

    def __init__(
        self, *, dimension: int = 500, weight: float = 0.1, size: int = 50000, **loading: Any
    ) -> None:
        super().__init__(**loading)
        require(0 < weight < 1, f"`weight` is {weight}; it must lie between 0 and 1")
        require(min(dimension, size) >= 2, "`dimension` and `size` must be at least 2")
        self.dimension, self.weight, self.size = dimension, weight, size
        xi = math.pi * centres(8192)
        self.centre = BASIS.analyze(2 * (xi * (math.pi - xi)) ** 1.5 / SCALE, [dimension])
        modes = [dimension]
        self.c = Covariance(kind="matern").spectrum(BASIS, torch.ones(1), modes, modes)[0]

    def draw(self, count: int, seed: int) -> np.ndarray:
        """Exact samples, (count, 1, dimension)."""
        rng = np.random.default_rng(seed)
        sign = torch.from_numpy(np.where(rng.random((count, 1)) < self.weight, 1, -1))
        normal = torch.from_numpy(rng.standard_normal((count, self.dimension), np.float32))
        coefficients = sign * self.centre.float() + self.c.sqrt().float() * normal
        return (SCALE * BASIS.synthesize(coefficients))[:, None].numpy()

    def open(self) -> Examples:
        xi = (math.pi * centres(self.dimension)).tolist()
        return Examples(
            layout=Layout(
                axes=[Axis(size=self.dimension, basis="sine", name="xi", coordinates=xi)]
            ),
            train=Split(self.draw(self.size, 1)),
            validation=Split(self.draw(1024, 2)),
            test=Split(self.draw(5000, 3)),
            identity={"weight": self.weight},
            scale=SCALE,
        )

    def coefficients(self, samples: np.ndarray) -> Tensor:
        return BASIS.analyze(torch.from_numpy(samples[:, 0]).double()) / SCALE

    def scores(self, samples: np.ndarray) -> dict[str, float]:
        """The weight, and the width of the components, which a sliced distance cannot see."""
        z, centre = self.coefficients(samples) / self.c.sqrt(), self.centre / self.c.sqrt()
        upper = z @ centre > 0
        residual = z - torch.where(upper[:, None], centre, -centre)
        for members in upper, ~upper:
            if members.any():  # a component's offset is no part of its width
                z[members] -= z[members].median(0).values
        quartiles = np.quantile(z.numpy(), [0.25, 0.75], axis=0)
        spread = (quartiles[1] - quartiles[0]) / NORMAL_IQR
        along = (residual @ centre / centre.norm()).abs()
        return {
            "weight": float(upper.double().mean()),
            "spread_of_mode_1": float(spread[0]),
            "spread_lowest": float(spread.min()),
            "spread_highest": float(spread.max()),
            "stray": float((along > STRAY).double().mean()),
        }
