"""Values at the cells of windows, each of which has gaps of its own."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from fdm.diffusion.basis import Basis
from fdm.sampling.windows import Windows
from fdm.space.gaps import conjugate_gradients

STIFFNESS, ITERATIONS = 300.0, 24  # the condition number that so many iterations can take


@dataclass
class Cells:
    """`values` (window, channel, *patch), with the `precision` of each: 0 where none is seen."""

    values: Tensor
    precision: Tensor

    def of(self, windows: Windows) -> "Cells":
        return Cells(windows.crop(self.values), windows.crop(self.precision))

    def weights(self, basis: Basis, x: Tensor, variance: Tensor, effort: int = 1) -> Tensor:
        """The coefficients of B^T (N + B K B^T)^-1 (b - B x), for K of this variance in each mode.

        A part of K's size is added to the noise N. That bounds the system's condition number, and
        vanishes with K as the clock runs out.
        """
        axes, gain = tuple(range(2, x.ndim)), variance * math.prod(x.shape[2:])
        share = (self.precision > 0).float().mean(axes, keepdim=True)
        size = share * gain[None].amax(axes, True) + gain[None].mean(axes, True)
        root = (1 / self.precision + size / (STIFFNESS * effort**2)).rsqrt()

        def system(v: Tensor) -> Tensor:
            return torch.addcmul(v, root, basis.synthesize(gain * basis.analyze(root * v)))

        right = root * (self.values - basis.synthesize(x))
        p = conjugate_gradients(system, lambda r: r, right, ITERATIONS * effort)
        return basis.analyze(root * p) * math.prod(x.shape[2:])
