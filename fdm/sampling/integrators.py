"""Integrate the forced process over a falling list of clocks."""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal, Protocol

import torch
from torch import Tensor

from fdm.diffusion.drift import Drift
from fdm.diffusion.process import Process, Steering
from fdm.sampling.noise import Noise

Name = Literal["multistep", "flow", "exponential", "euler"]

POWER = 14


def roots(process: Process, *clocks: float) -> list[float]:
    """tau^(1/14), of the stretched clock."""
    return (process.stretch(torch.tensor(clocks, dtype=torch.float64)) / POWER).exp().tolist()


def power_grid(process: Process, start: float, stop: float, steps: int) -> list[float]:
    """`steps` steps that are uniform in the roots: nearly geometric, and finer at high noise."""
    first, last = roots(process, start, stop)
    inner = torch.linspace(first, last, steps + 1, dtype=torch.float64)[1:-1]
    return [start, *process.unstretch(POWER * inner.log()).tolist(), stop][: steps + 1]


def uniform_grid(process: Process, steps: int) -> list[float]:
    """The paper's grid: `steps` equal steps in t."""
    clocks = process.schedule.clock(torch.linspace(1, 0, steps + 1, dtype=torch.float64))
    return list(dict.fromkeys([*clocks[:-1].tolist(), 0.0]))  # the cosine cap repeats a clock


class Extrapolating:
    """The deterministic part of each step of an exponential integrator.

    The reference is integrated exactly. The rest is sig^p G with G extrapolated in log tau from
    the last two evaluations: p = 1 on modes far wider than the reference, and p = 0 on the others.
    """

    def __init__(self, process: Process) -> None:
        self.process = process
        self.wide = process.wide
        self.previous: tuple[float, Tensor] | None = None

    def select(self, rows: Tensor) -> None:
        """Follow a resampling of the paths."""
        self.previous = self.previous and (self.previous[0], self.previous[1][rows])

    def __call__(self, z: Tensor, force: Tensor, tau0: float, tau1: float, *, flow: bool) -> Tensor:
        (u0, sig0), (u1, sig1) = self.process.scales(tau0), self.process.scales(tau1)
        g = middle = force / torch.where(self.wide, sig0, 1)
        if self.previous and tau1 > 0:
            tau, before = self.previous
            middle = g + (g - before) * (math.log(tau1 / tau0) / (2 * math.log(tau0 / tau)))
        self.previous = tau0, g
        rho, spread = self.process.scales(tau0 - tau1)
        if flow:
            turn = torch.atan2(sig0, u0) - torch.atan2(sig1, u1)
            return z + torch.where(self.wide, u1 * spread**2 / (1 + rho), turn) * middle
        return rho * z + spread**2 * u1 * torch.where(self.wide, 1, 2 / (sig0 + sig1)) * middle


class Stepper(Protocol):
    def step(self, z: Tensor, force: Tensor, tau0: float, tau1: float, noise: Noise) -> Tensor:
        """The state at tau1 < tau0, from the state and its steering F at tau0."""


Integrator = Callable[[Process], Stepper]
"""It is called once for each batch of paths, so a stepper may remember earlier steps."""


@dataclass
class Euler:
    """The paper's: z <- (z + h u F / sig + sqrt(h) xi) / (1 + h / 2), h = lam (tau0 - tau1)."""

    process: Process

    def step(self, z: Tensor, force: Tensor, tau0: float, tau1: float, noise: Noise) -> Tensor:
        (u, sig), h = self.process.scales(tau0), self.process.lam * (tau0 - tau1)
        return (z + h * u / sig * force + h.sqrt() * noise.normal(z.shape[1:])) / (1 + h / 2)


@dataclass
class Exponential:
    """z <- rho z + v u1 F / sig0 + sqrt(v) xi, with rho = u0 / u1 and v = 1 - rho^2."""

    process: Process

    def step(self, z: Tensor, force: Tensor, tau0: float, tau1: float, noise: Noise) -> Tensor:
        rho, spread = self.process.scales(tau0 - tau1)
        pull = spread**2 * self.process.scales(tau1)[0] / self.process.scales(tau0)[1]
        return rho * z + pull * force + spread * noise.normal(z.shape[1:])


class Flow(Extrapolating):
    """The probability flow: z <- z + (phi0 - phi1) F, with phi = atan2(sig, u)."""

    def step(self, z: Tensor, force: Tensor, tau0: float, tau1: float, noise: Noise) -> Tensor:
        return self(z, force, tau0, tau1, flow=True)


class Multistep(Extrapolating):
    """z <- rho z + 2 v u1 F / (sig0 + sig1) + sqrt(v) xi. A step to 0 follows the flow."""

    def step(self, z: Tensor, force: Tensor, tau0: float, tau1: float, noise: Noise) -> Tensor:
        z = self(z, force, tau0, tau1, flow=tau1 == 0)
        return z + self.process.scales(tau0 - tau1)[1] * noise.normal(z.shape[1:]) if tau1 else z


@dataclass
class Drifting:
    """Any stochastic stepper, for a reference with a drift. That is extrapolated to mid-step."""

    stepper: Stepper
    drift: Drift
    previous: tuple[float, Tensor] | None = None

    def step(self, z: Tensor, force: Tensor, tau0: float, tau1: float, noise: Noise) -> Tensor:
        shape = middle = self.drift.shape(z)
        if self.previous:
            tau, before = self.previous
            middle = shape + (shape - before) * (tau0 - tau1) / (2 * (tau - tau0))
        self.previous = tau0, shape
        push = self.drift.push(middle, z.new_full((1,), tau0), z.new_full((1,), tau1))
        return self.stepper.step(z, force, tau0, tau1, noise) + push


NAMED: dict[str, Integrator] = {
    "multistep": Multistep,
    "flow": Flow,
    "exponential": Exponential,
    "euler": Euler,
}


def integrate(
    process: Process,
    steering: Steering,
    z: Tensor,
    clocks: Sequence[float],
    noise: Noise,
    integrator: Name | Integrator = "multistep",
) -> Tensor:
    """One evaluation of the steering for each step."""
    stepper = (NAMED[integrator] if isinstance(integrator, str) else integrator)(process)
    if type(stepper) is Multistep:
        noise.reserve(sum(tau > 0 for tau in clocks[1:]), z.shape[1:])
    for tau0, tau1 in itertools.pairwise(clocks):
        z = stepper.step(z, steering(z, tau0), tau0, tau1, noise)
    return z
