"""The VP-SPDE, one whitened mode at a time: its clock, its bridge and the loss.

Equations are those of Pieper-Sethmacher and Paulin, "Infinite-dimensional generative diffusions via
Doob's h-transform". States z have shape (batch, channel, *band).
"""

import math
from collections.abc import Callable
from typing import Literal

import torch
from torch import Tensor, nn

from fdm.diffusion.covariance import FLOOR
from fdm.diffusion.schedule import Schedule
from fdm.errors import require

Steering = Callable[[Tensor, float], Tensor]
"""(z, tau) to F = E[sig y - u eps | z]. The paper's steering is s = u F / (sig sqrt(c))."""

FORGOTTEN = 40.0  # lam tau is capped here, where u = 2e-9: smaller numbers only slow the CPU down
MIN_VARIANCE = 1e-4
MAX_TYPICAL_RATE = 1e5
WIDE = 4.0  # a mode is far wider than the reference if its whitened second moment exceeds this
STRETCH = 5.0
KNOTS = 8192


class Process(nn.Module):
    """The process with reference spectrum `c`, for whitened data of this mean and variance."""

    c: Tensor
    lam: Tensor
    mean: Tensor
    variance: Tensor
    wide: Tensor

    def __init__(
        self,
        c: Tensor,
        *,
        gamma: float,
        schedule: Schedule,
        mean: Tensor | None = None,
        variance: Tensor | None = None,
        tau_min: float | None = None,
    ) -> None:
        super().__init__()
        require(0 <= gamma <= 1, f"gamma is {gamma}; it must lie in [0, 1]")
        self.gamma, self.schedule, self.tau_max = gamma, schedule, schedule.end
        buffers = {
            "c": c,
            "lam": (c / c.max()) ** -gamma,
            "mean": torch.zeros_like(c) if mean is None else mean,
            "variance": torch.ones_like(c) if variance is None else variance.clamp(MIN_VARIANCE),
        }
        for name, value in buffers.items():
            self.register_buffer(name, value, persistent=False)
        # Where the typical mode's noise has fallen to a small part of its signal.
        rates = (self.lam / self.variance.clamp(max=1))[c > 2 * FLOOR * c.max()]
        typical = min(float(rates.median()), MAX_TYPICAL_RATE)
        self.tau_min = tau_min or min(0.02 / typical, 0.002, self.tau_max / 100)
        require(
            0 < self.tau_min < self.tau_max,
            f"tau_min is {self.tau_min}; it must lie between 0 and the clock's end, {self.tau_max}",
        )
        moments = self.variance + self.mean**2
        self.register_buffer("wide", moments > WIDE, persistent=False)
        moment, mode = moments.flatten().max(0)
        self.widest = (float(self.lam.flatten()[mode]), float(moment)) if moment > WIDE else None
        ends = torch.tensor([self.tau_min, self.tau_max], dtype=torch.float64)
        self.lowest, self.highest = self.stretch(ends).tolist()

    def elapsed(self, tau: Tensor | float) -> Tensor:
        """lam tau, for one clock or one for each example."""
        if isinstance(tau, Tensor):
            tau = tau.view(-1, *[1] * self.lam.ndim)
        return (self.lam * tau).clamp(max=FORGOTTEN)

    def scales(self, tau: Tensor | float) -> tuple[Tensor, Tensor]:
        """u = exp(-lam tau / 2) and sig = sqrt(1 - u^2)."""
        half = self.elapsed(tau) / 2
        u = torch.exp(-half)
        # As exact near 0 as expm1, which is five times slower on a CPU.
        return u, torch.sqrt(torch.tanh(half) * (1 + u * u))

    def bridge(self, y: Tensor, tau: Tensor | float, eps: Tensor) -> Tensor:
        """The bridge to the data y at clock tau (Remark 5.4): z = u y + sig eps."""
        u, sig = self.scales(tau)
        return u * y + sig * eps

    def unknown(self, tau: float) -> Tensor:
        """The deviation of y given z, for Gaussian data with independent modes."""
        u, sig = self.scales(tau)
        return sig * torch.sqrt(self.variance / (u**2 * self.variance + sig**2))

    def weights(self, tau: Tensor | float) -> Tensor:
        """w of the loss (6), as a density in log tau."""
        u, sig = self.scales(tau)
        return self.elapsed(tau) * (u / sig) ** 2

    def gaussian(self, z: Tensor, tau: Tensor | float) -> tuple[Tensor, Tensor]:
        """A Gaussian's steering, and the size of what the true steering can add to it.

        A mode much wider than the reference counts as unit components about unknown centres.
        Their width then survives an error in the network.
        """
        u, sig = self.scales(tau)
        narrow = self.variance.clamp(max=1)
        total = u**2 * narrow + sig**2
        steering = sig * (self.mean + u * (narrow - 1) * z) / total
        return steering, torch.sqrt(sig**2 * self.variance + (u * narrow) ** 2) / total

    def loss(
        self, steering: Tensor, y: Tensor, tau: Tensor, eps: Tensor, total: Callable | None = None
    ) -> Tensor:
        """The loss (6) of each example. A Gaussian no wider than the reference scores 1.

        Each mode is weighted so that all send the network gradients of one size. `total` stands
        for the sum of the weighted errors' squares.
        """
        u, sig = self.scales(tau)
        scale = self.gaussian(y.new_zeros(()), tau)[1]
        unavoidable = torch.sqrt(self.variance / (u**2 * self.variance + sig**2))
        w = self.weights(tau)
        error, weight = steering - (sig * y - u * eps), w / (scale * unavoidable)
        squares = total(error * weight.sqrt()) if total else (error**2 * weight).flatten(1).sum(1)
        return squares / w.flatten(1).sum(1)

    def stretch(self, tau: Tensor) -> Tensor:
        """log tau, drawn out where data far wider than the reference sinks into the noise.

        That happens within a few units of the clock, which log tau alone would hardly resolve.
        """
        if not self.widest:
            return tau.log()
        rate, moment = self.widest
        sunk = torch.atan(torch.sqrt(torch.expm1((rate * tau).clamp(max=FORGOTTEN)) / moment))
        return tau.log() + STRETCH * sunk

    def unstretch(self, stretched: Tensor) -> Tensor:
        if not self.widest:
            return stretched.exp()
        # Interpolated where `stretched` lives, so that a training step never waits for a GPU.
        logs = torch.linspace(
            -40, math.log(self.tau_max), KNOTS, dtype=torch.float64, device=stretched.device
        )
        knots = self.stretch(logs.exp())
        right = torch.searchsorted(knots, stretched.double()).clamp(1, KNOTS - 1)
        share = (stretched - knots[right - 1]) / (knots[right] - knots[right - 1])
        return torch.lerp(logs[right - 1], logs[right], share.clamp(0, 1)).exp().to(stretched)

    def training_clock(self, q: Tensor, times: Literal["log", "uniform"]) -> Tensor:
        """The quantiles q of the training clocks: uniform in t, or bell-shaped in the level."""
        if times == "uniform":
            return self.schedule.clock(q).clamp(min=self.tau_min)
        return self.clock_at(q / 2 + torch.acos(1 - 2 * q) / (2 * math.pi))

    def clock_at(self, level: Tensor) -> Tensor:
        """The inverse of `level`."""
        return self.unstretch(self.lowest + level * (self.highest - self.lowest))

    def level(self, tau: Tensor) -> Tensor:
        """The stretched clock, mapped from its range to [0, 1]."""
        return ((self.stretch(tau) - self.lowest) / (self.highest - self.lowest)).clamp(min=0)
