"""Spectra c_j of the reference covariance C."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, Protocol

import torch
from torch import Tensor

from fdm.diffusion.basis import Basis, corner
from fdm.errors import require

FLOOR = 1e-10  # of the largest eigenvalue; a mode without variance must not be divided by zero


class Spectrum(Protocol):
    """What fdm asks of a covariance, once, before training. The model then keeps the values."""

    def spectrum(
        self, basis: Basis, power: Tensor, band: Sequence[int], modes: Sequence[int]
    ) -> Tensor:
        """c on (channel, *modes), given the data's `power` on the modes of its own grid."""


@dataclass(frozen=True, kw_only=True)
class Covariance:
    """The reference covariance.

    Args:
        kind: "empirical" is the data's variance in each mode. "matern" is
            variance * (length^-2 + (2 pi |k|)^2)^-(d/2 + smoothness). "white" is white noise of the
            data's variance on the band, and zero above it.
        variance: The factor of the Matern spectrum.
        length: The Matern length scale.
        smoothness: The Matern smoothness nu.
    """

    kind: Literal["empirical", "matern", "white"] = "empirical"
    variance: float = 1e3
    length: float = 5e-3
    smoothness: float = 1.0

    def __post_init__(self) -> None:
        require(
            self.kind in ("empirical", "matern", "white"), f"no covariance is called {self.kind!r}"
        )
        for name in "variance", "length", "smoothness":
            value = getattr(self, name)
            require(0 < value < math.inf, f"covariance.{name} is {value}; it must be positive")

    def spectrum(
        self, basis: Basis, power: Tensor, band: Sequence[int], modes: Sequence[int]
    ) -> Tensor:
        k = basis.wavenumber(modes)
        c = torch.zeros(len(power), *modes, dtype=torch.float64)
        if self.kind == "matern":
            decay = len(modes) / 2 + self.smoothness
            c += self.variance * (self.length**-2 + (2 * math.pi * k) ** 2) ** -decay
        elif self.kind == "white":
            c[corner(band)] = 1 / math.prod(band)
        else:
            c = _with_tail(power.double(), k)
        c[corner(band)] = c[corner(band)].clamp(min=FLOOR * float(c.max()))
        return c


def _with_tail(power: Tensor, k: Tensor) -> Tensor:
    """Continue a measured spectrum as |k|^-(d + 1), which is summable in d dimensions."""
    measured = corner(power.shape[1:])
    decay = k.clamp(min=1) ** -(k.ndim + 1)
    outer = k[measured] >= 0.75 * k[measured].max()
    level = (power / decay[measured])[:, outer].mean(1)
    c = level.view(-1, *[1] * k.ndim) * decay
    c[measured] = power
    return c
