"""The VP-SPDE, one whitened mode at a time: its clock and its bridge.

Equations are those of Pieper-Sethmacher and Paulin, "Infinite-dimensional generative diffusions via
Doob's h-transform". States z have shape (batch, channel, *band).
"""

import copy
import math
from collections.abc import Callable, Sequence
from typing import Literal

import torch
from torch import Tensor, nn

from fdm.diffusion.basis import corner
from fdm.diffusion.covariance import FLOOR
from fdm.diffusion.schedule import Schedule
from fdm.errors import require

Steering = Callable[[Tensor, float], Tensor]
"""(z, tau) to F = E[sig y - u eps | z]. The paper's steering is s = u F / (sig sqrt(c))."""

FORGOTTEN = 40.0  # lam tau is capped here, where u = 2e-9: smaller numbers only slow the CPU down
FAINT = 5.0  # lam tau above which a mode has under 1% of its signal, and no weight in the loss
EMERGED = 0.02  # and below which its noise is a small part of its signal
MIN_VARIANCE = 1e-4
MAX_TYPICAL_RATE = 1e5
WIDE = 4.0  # a mode is far wider than the reference if its whitened second moment exceeds this
STRETCH = 5.0
KNOTS = 8192


class Process(nn.Module):
    """The process with reference spectrum `c`, for whitened data of this mean and variance.

    The rates follow the spectrum `pace`. By default that is each mode's largest c among channels: a
    smooth one's fine modes would otherwise emerge after the last clock, and be left Gaussian.
    """

    c: Tensor
    pace: Tensor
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
        pace: Tensor | None = None,
    ) -> None:
        super().__init__()
        require(0 <= gamma <= 1, f"gamma is {gamma}; it must lie in [0, 1]")
        self.gamma, self.schedule, self.tau_max = gamma, schedule, schedule.end
        pace = c.amax(0).expand_as(c).contiguous() if pace is None else pace
        buffers = {
            "c": c,
            "pace": pace,
            "lam": (pace / pace.max()) ** -gamma,
            "mean": torch.zeros_like(c) if mean is None else mean,
            "variance": torch.ones_like(c) if variance is None else variance.clamp(MIN_VARIANCE),
        }
        for name, value in buffers.items():
            self.register_buffer(name, value, persistent=False)
        # Where the typical mode's noise has fallen to a small part of its signal.
        rates = (self.lam / self.variance.clamp(max=1))[c > 2 * FLOOR * c.max()]
        typical = min(float(rates.median()), MAX_TYPICAL_RATE)
        self.tau_min = tau_min or min(EMERGED / typical, 0.002, self.tau_max / 100)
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

    def forgets(self, band: Sequence[int]) -> float:
        """The clock above which only the modes of this band count."""
        rates = self.lam.clone()
        rates[corner(band)] = math.inf
        return max(self.tau_min, FAINT / float(rates.min()))

    def parts(self, bands: Sequence[Sequence[int]]) -> list["Process"]:
        """Each of these growing bands, and the whole one, at the clocks at which it is enough."""
        found: list[Process] = []
        for band in (*bands, self.c.shape[1:]) if bands else ():
            part = copy.deepcopy(self)
            for name, value in self.named_buffers():
                setattr(part, name, value[corner(band)].contiguous())
            top = found[-1].tau_min if found else self.tau_max
            part.tau_min, part.tau_max = min(self.forgets(band), top / 2), top
            ends = torch.tensor([part.tau_min, top], dtype=torch.float64)
            part.lowest, part.highest = self.stretch(ends).tolist()
            found.append(part)
        return found or [self]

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

    def quantile(self, tau: float, times: Literal["log", "uniform"]) -> float:
        """The inverse of `training_clock`."""
        q = torch.linspace(0, 1, KNOTS + 1, dtype=torch.float64)
        return float((self.training_clock(q, times) < tau).double().mean())

    def clock_at(self, level: Tensor) -> Tensor:
        """The inverse of `level`."""
        return self.unstretch(self.lowest + level * (self.highest - self.lowest))

    def level(self, tau: Tensor) -> Tensor:
        """The stretched clock, mapped from its range to [0, 1]."""
        return ((self.stretch(tau) - self.lowest) / (self.highest - self.lowest)).clamp(min=0)
