"""A posterior from end to end: reach the boosted posterior, transport it, and add the tail."""

from functools import cached_property

import torch
from torch import Tensor

from fdm.diffusion.mixture import GaussianMixture
from fdm.diffusion.process import Process, Steering
from fdm.errors import require
from fdm.posterior import particles
from fdm.posterior.chains import guided, tilted_langevin
from fdm.posterior.measurement import Measurement
from fdm.posterior.tilt import Tilt, transport
from fdm.sampling.integrators import integrate
from fdm.sampling.noise import Noise
from fdm.sampling.sampler import Sampler, langevin_step, require_finite

STEPS = 64
LANGEVIN_STEPS = 300


def choose_method(method: str, values: int) -> str:
    methods = ("auto", "particles", "chains", "langevin")
    require(method in methods, f"the method {method!r} is not among {methods}")
    few = values <= particles.MAX_VALUES
    require(
        few or method != "particles",
        f"particles take at most {particles.MAX_VALUES} values and there are {values}; use chains",
    )
    return method if method != "auto" else "particles" if few else "chains"


class Posterior:
    """Draws whitened coefficients, (n, band and tail), given a measurement of them."""

    def __init__(
        self,
        process: Process,
        steering: Steering,
        fitted: GaussianMixture | None,
        factors: Tensor,
        measurement: Measurement,
        sampler: Sampler,
        method: str = "auto",
    ) -> None:
        self.process, self.steering, self.fitted, self.sampler = process, steering, fitted, sampler
        self.method = choose_method(method, len(measurement.values))
        self.tilt = Tilt(process, factors, measurement, 0.9 if method == "langevin" else 0.5)
        self.before, self.after = self.tilt.clocks(sampler.steps)

    @cached_property
    def plan(self) -> list[particles.Stage]:
        return particles.stages(self.tilt, self.before)

    @torch.no_grad()
    def draw(self, seed: int, members: range) -> Tensor:
        """With particles, `members` must lie within one group."""
        noise = Noise([(seed, 0, member) for member in members], device=self.process.c.device)
        z = self._boosted(seed, members, noise)
        band = transport(self.process, self.steering, z, self.after, noise)
        return self.tilt.draw_tail(require_finite(band), noise)

    def _boosted(self, seed: int, members: range, noise: Noise) -> Tensor:
        process, steering = self.process, self.steering

        def begin(noise: Noise) -> Tensor:
            return self.sampler.begin(process, steering, self.fitted, noise)

        if self.method == "particles":
            number, first = divmod(members[0], particles.GROUP)
            found = particles.group(process, self.plan, steering, begin, (seed, number))
            if found is not None:
                return found[first : first + len(members)]
        if self.method == "langevin":
            z = integrate(process, steering, begin(noise), self.before, noise)
            step = langevin_step(process, self.tilt.tau)
            return tilted_langevin(process, self.tilt, steering, z, LANGEVIN_STEPS, noise, step)
        steering = guided(self.tilt, steering)
        return integrate(process, steering, begin(noise), self.before, noise)
