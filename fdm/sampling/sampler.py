"""Draw from the forced process: a start, Langevin, and an integrator."""

import copy
import math
from dataclasses import dataclass, replace
from typing import Literal, Protocol

import torch
from torch import Tensor

from fdm.classes import require_stored
from fdm.diffusion.correlations import Gaussians
from fdm.diffusion.drift import Drift
from fdm.diffusion.mixture import GaussianMixture
from fdm.diffusion.process import Process, Steering
from fdm.errors import require
from fdm.sampling.integrators import (
    NAMED,
    Drifting,
    Integrator,
    Name,
    Stepper,
    integrate,
    power_grid,
    uniform_grid,
)
from fdm.sampling.noise import Noise

FEW_STEPS, FEW_LATE_STEPS = 24, 16
GIVEN_MODES = 12  # a hurried sampler starts once these have emerged
LATEST = 0.05  # or sooner, so that the network shapes all but the largest of a smooth field's modes
EARLIER = 4.0  # it ends at this many tau_min
LANGEVIN_STEPS = 50
REMEMBERED = 0.05  # with less signal than this at the clock's end, the start needs no Langevin


class Start(Protocol):
    def __call__(self, process: Process, noise: Noise) -> Tensor:
        """Whitened states at the clock's end, one for each row of `noise`."""


@dataclass(frozen=True, kw_only=True)
class Sampler:
    """How to sample. None of this affects training.

    Args:
        integrator: "multistep" (exponential, second order), "flow" (its deterministic version),
            "exponential" (first order) or "euler" (the paper's). By default multistep, or flow for
            fewer than 24 steps, where the noise of long steps does more harm than good. So
            few steps start later if the model has clusters, and are multistep from 16.
        steps: Steps of the integrator; each evaluates the network once.
        spacing: "power" is nearly geometric in the clock. "uniform" is the paper's, uniform in t.
        start: Start from a mixture "fitted" to the training data, or from the "reference".
        langevin: Langevin steps before the integrator. By default 50 if the clock is too short
            to forget the data, and none otherwise.
        bf16: Run the network in bfloat16: faster, but samples then vary with the batch size in
            the second or third digit.
    """

    integrator: Name | Integrator | None = None
    steps: int = 32
    spacing: Literal["power", "uniform"] = "power"
    start: Literal["fitted", "reference"] | Start = "fitted"
    langevin: int | None = None
    bf16: bool = False

    def __post_init__(self) -> None:
        require(self.steps >= 1, f"`steps` is {self.steps}; it must be at least 1")
        require((self.langevin or 0) >= 0, f"`langevin` is {self.langevin}; it cannot be negative")
        require(self.spacing in ("power", "uniform"), f"`spacing` cannot be {self.spacing!r}")
        for name, known in ("integrator", (None, *NAMED)), ("start", ("fitted", "reference")):
            value = getattr(self, name)
            require_stored(value, name)
            require(callable(value) or value in known, f"`{name}` is {value!r}, not one of {known}")

    def draw(
        self, process: Process, steering: Steering, fitted: GaussianMixture | None, noise: Noise
    ) -> Tensor:
        """Whitened samples on the band, one for each row of `noise`."""
        z = self.begin(process, steering, fitted, noise)
        clocks = self.clocks(process)
        return require_finite(integrate(process, steering, z, clocks, noise, self.stepper))

    def stepper(self, process: Process) -> Stepper:
        chosen = self.integrator or ("flow" if self.steps < FEW_STEPS else "multistep")
        return (NAMED[chosen] if isinstance(chosen, str) else chosen)(process)

    def hurried(self, process: Process, clusters: Gaussians) -> tuple["Sampler", Process]:
        """Few steps are not spent on the first modes, which these clusters already give."""
        if self.steps >= FEW_STEPS or self != Sampler(steps=self.steps, bf16=self.bf16):
            return self, process
        late, rates = copy.copy(process), process.lam.flatten()
        emerged = 1 / float(rates.kthvalue(min(GIVEN_MODES, len(rates))).values)
        late.tau_max = min(max(emerged, LATEST), process.tau_max)
        late.tau_min = min(EARLIER * process.tau_min, late.tau_max / 2)

        def start(process: Process, noise: Noise) -> Tensor:
            y = clusters.draw(noise.uniform(), noise.normal)
            return process.bridge(y, process.tau_max, noise.normal(y.shape[1:]))

        integrator: Name = "flow" if self.steps < FEW_LATE_STEPS else "multistep"
        return replace(self, start=start, langevin=0, integrator=integrator), late

    def drifting(self, drift: Drift | None) -> "Sampler":
        """This sampler, for a reference that has the drift."""
        if drift is None:
            return self
        require(self.integrator != "flow", "a model with a `drift` has no flow; use multistep")
        plain = replace(self, integrator=self.integrator or "multistep")
        return replace(self, integrator=lambda process: Drifting(plain.stepper(process), drift))

    def begin(
        self, process: Process, steering: Steering, fitted: GaussianMixture | None, noise: Noise
    ) -> Tensor:
        """A draw from the data noised to the end of the clock."""
        z = self.start(process, noise) if callable(self.start) else noise.normal(process.c.shape)
        fitted = fitted if self.start == "fitted" else None
        if fitted:
            z = fitted.noised(process, process.tau_max).draw(noise.uniform(), z)
        steps = self.langevin_steps(process, fitted)
        return langevin(process, steering, z, process.tau_max, steps, noise)

    def clocks(self, process: Process) -> list[float]:
        if self.spacing == "uniform":
            return uniform_grid(process, self.steps)
        return [*power_grid(process, process.tau_max, process.tau_min, self.steps - 1), 0.0]

    def langevin_steps(self, process: Process, fitted: GaussianMixture | None) -> int:
        """They only add error if the noise hides all that the start leaves out."""
        if self.langevin is not None:
            return self.langevin
        unknown = fitted.variances.amax(0) if fitted else process.variance + process.mean**2
        u = process.scales(process.tau_max)[0]
        return LANGEVIN_STEPS if (u * unknown.to(u).sqrt()).max() > REMEMBERED else 0


def langevin_step(process: Process, tau: float) -> float:
    """A stable step: the noised data is nowhere narrower than sig."""
    return min(0.2, float(process.scales(tau)[1].min()) ** 2 / 2)


def langevin(
    process: Process,
    steering: Steering,
    z: Tensor,
    tau: float,
    steps: int,
    noise: Noise,
    step: float | None = None,
) -> Tensor:
    """Preconditioned Crank-Nicolson Langevin: z <- a z + (1 - a) r + sqrt(1 - a^2) xi."""
    u, sig = process.scales(tau)
    a = math.exp(-(step or langevin_step(process, tau)))
    for _ in range(steps):
        r = u / sig * steering(z, tau)
        z = a * z + (1 - a) * r + math.sqrt(1 - a**2) * noise.normal(z.shape[1:])
    return z


def require_finite(z: Tensor) -> Tensor:
    require(
        torch.isfinite(z).all(),
        "the sampler's state became non-finite, so there is no result; try more `steps`, and "
        "check that training converged",
    )
    return z
