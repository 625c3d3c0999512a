"""The prior's own paths. They are cases with a known truth, and serve every observation."""

import itertools
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor
from tqdm.auto import tqdm

from fdm.diffusion.process import Process, Steering
from fdm.sampling.integrators import Multistep, power_grid
from fdm.sampling.noise import Noise
from fdm.sampling.sampler import require_finite

CLOCKS = 32
FEWEST, MOST, ROOM = 32, 256, 2**20  # paths, and the coefficients of all of them at one clock


def progress(items: list, name: str) -> Iterable:
    return tqdm(items, name, leave=False, delay=2)


def denoised(process: Process, z: Tensor, force: Tensor, tau: float) -> Tensor:
    """xhat = E[x | z] = u z + sig F."""
    u, sig = process.scales(tau)
    return u * z + sig * force


def land(process: Process, z: Tensor, force: Tensor, tau: float, noise: Noise) -> Tensor:
    """The last step of the SDE: xhat, plus what a Gaussian fit would leave unknown."""
    unknown = process.unknown(tau)
    return denoised(process, z, force, tau) + unknown * noise.normal(z.shape[1:])


@dataclass
class Paths:
    """The states and steerings at each clock, and the samples x that they end on."""

    process: Process
    clocks: list[float]
    states: list[Tensor]
    forces: list[Tensor]
    ends: Tensor

    def denoised(self, k: int) -> Tensor:
        return denoised(self.process, self.states[k], self.forces[k], self.clocks[k])

    def errors(self, k: int) -> Tensor:
        return self.ends - self.denoised(k)

    def reach(self, k: int) -> Tensor:
        return self.errors(k).square().mean(0).sqrt()


@dataclass
class Source:
    """What a posterior needs of the prior. `factors` are its leading principal directions."""

    process: Process
    steering: Steering
    begin: Callable[[Noise], Tensor]
    factors: Tensor

    @property
    def count(self) -> int:
        return min(MOST, max(FEWEST, ROOM // self.process.c.numel()))

    @cached_property
    def paths(self) -> Paths:
        process = self.process
        noise = Noise([[0, 3]], rows=self.count, device=process.c.device)
        clocks = power_grid(process, process.tau_max, process.tau_min, CLOCKS - 1)
        stepper, states = Multistep(process), [self.begin(noise)]
        forces = [self.steering(states[0], clocks[0])]
        for tau0, tau1 in progress([*itertools.pairwise(clocks)], "Measuring the prior"):
            states.append(stepper.step(states[-1], forces[-1], tau0, tau1, noise))
            forces.append(self.steering(states[-1], tau1))
        ends = land(process, states[-1], forces[-1], clocks[-1], noise)
        return Paths(process, clocks, states, forces, require_finite(ends))


def nearest(clocks: list[float], tau: float) -> int:
    return int(np.argmin(abs(np.log(clocks) - np.log(tau))))


def with_tail(source: Source, c: Tensor) -> Source:
    """Append modes of variance `c` that follow the reference, in states (n, 1, band and tail).

    They are independent of the rest, so any rate gives their law. This one lets the steps see it.
    """
    band, size = source.process, source.process.c.numel()

    def joined(part: Tensor, rest: Tensor) -> Tensor:
        return torch.cat([part.flatten(), rest])[None]

    whole = Process(
        joined(band.c, c.clamp(min=float(band.c.median()))),
        gamma=band.gamma,
        schedule=band.schedule,
        mean=joined(band.mean, torch.zeros_like(c)),
        variance=joined(band.variance, torch.ones_like(c)),
        tau_min=band.tau_min,
        pace=joined(band.pace, c.clamp(min=float(band.pace.median()))),
    )

    def steering(z: Tensor, tau: float) -> Tensor:
        force = source.steering(z[..., :size].reshape(len(z), *band.c.shape), tau)
        return torch.nn.functional.pad(force.flatten(1), (0, len(c)))[:, None]

    def begin(noise: Noise) -> Tensor:
        return torch.cat([source.begin(noise).flatten(1), noise.normal(c.shape)], 1)[:, None]

    return Source(whole, steering, begin, source.factors)
