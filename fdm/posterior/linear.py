"""The posterior of a linear forward model, by tilted transport."""

from collections.abc import Sequence
from functools import cache, cached_property

import torch
from torch import Tensor

from fdm.errors import require
from fdm.posterior.lookahead import Lookahead, measured
from fdm.posterior.measurement import Measurement
from fdm.posterior.paths import Source, nearest
from fdm.posterior.solve import STEPS, Method, Posterior
from fdm.posterior.tilt import Tilt, borne_out, tilted_langevin, transport
from fdm.sampling.integrators import integrate
from fdm.sampling.noise import Noise
from fdm.sampling.sampler import langevin_step

LANGEVIN_STEPS = 300


class LinearPosterior(Posterior):
    """Reach the boosted posterior, transport it, and add the modes above the band."""

    def __init__(
        self, source: Source, measurement: Measurement, steps: int = STEPS, method: Method = "auto"
    ) -> None:
        super().__init__(source, steps, method)
        require(method != "refit", "`method` refit is for operators that are not linear")
        fraction = 0.9 if method == "langevin" else 0.5
        self.measurement = measurement
        factors = borne_out(source.process, source.factors, source.paths.ends)
        self.tilt = Tilt(source.process, factors, measurement, fraction)
        self.forward = lambda x: measurement(self.tilt.extend(x.flatten(1).double()))
        self.weighed = [tau for tau in source.paths.clocks if tau >= self.tilt.tau]
        self.ahead, self._shares = cache(self._ahead), dict[int, float]()
        if measurement.matrix is None:  # an iterative solve for each particle would be too dear
            self.weighing = cache(self._measured)  # type: ignore[method-assign]

    def _ahead(self, tau: float) -> Lookahead:
        """The Gaussian fit's covariance, and as much of the measured one as is borne out."""
        if self.measurement.matrix is None:
            return self.tilt.lookahead(tau)
        paths = self.source.paths
        k = nearest(paths.clocks, tau)
        # One factor for all modes: a smooth error rests on cancellations between them.
        sizes = [
            (self.process.unknown(one) ** 2 * self.process.c).sum()
            for one in (tau, paths.clocks[k])
        ]
        errors = (paths.errors(k) * (sizes[0] / sizes[1]).sqrt()).flatten(1).double()
        if k not in self._shares:
            self._shares[k] = self.tilt.share(tau, errors)
        return self.tilt.lookahead(tau, errors, self._shares[k])

    def _measured(self, tau: float) -> Lookahead:
        paths = self.source.paths
        return measured(
            self.forward, self.simulated - self.forward(paths.denoised(paths.clocks.index(tau)))
        )

    @cached_property
    def simulated(self) -> Tensor:
        ends, noise = self.source.paths.ends, Noise([[0, 4]], rows=self.source.count)
        tail = noise.normal([len(self.measurement.blank) - self.tilt.size]).to(ends)
        return self.observe(torch.cat([ends.flatten(1), tail], 1).double())

    def observe(self, x: Tensor) -> Tensor:
        return self.measurement(x)

    def sample(self, values: Tensor, seed: int, members: Sequence[int], retry: bool) -> Tensor:
        process, steering, tilt = self.process, self.source.steering, self.tilt
        before, after = tilt.clocks(self.steps * (3 if retry else 1))
        noise = self.noise(seed, members, 3)
        if self.method == "langevin":
            z = integrate(process, steering, self.source.begin(noise), before, noise)
            step = langevin_step(process, tilt.tau)
            z = tilted_langevin(process, tilt, steering, values, z, LANGEVIN_STEPS, noise, step)
        else:
            z = self.chains(values, seed, members, before)
        return tilt.draw_tail(transport(process, steering, z, after, noise), values, noise)
