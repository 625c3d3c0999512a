"""A user's measurement, taken from their units to the model's whitened coefficients."""

import math
from dataclasses import dataclass, field
from functools import lru_cache

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from fdm.diffusion.basis import corner
from fdm.errors import FdmError, require
from fdm.model.prior import Prior
from fdm.posterior import particles
from fdm.posterior.measurement import Measurement
from fdm.posterior.operators import Map, Operator, Points, bind, require_linear
from fdm.posterior.solve import Posterior, choose_method
from fdm.sampling.noise import Noise
from fdm.sampling.sampler import Sampler
from fdm.space.layout import squeezed

SMALLEST_NOISE = 1e-5  # of the signal; the state has seven digits
REFERENCE_DRAWS = 24
IMPLAUSIBLE = 3.0


@dataclass
class Observation:
    """`observed` = operator(field) + `noise` N(0, I), where `observed` is not NaN."""

    model: Prior
    observed: ArrayLike
    noise: ArrayLike | None
    operator: Operator | None
    grid: tuple[int, ...]
    conditions: Tensor | None
    sampler: Sampler
    method: str
    batch_size: int
    misfits: list[float] = field(default_factory=list)
    _posteriors: dict[torch.device, Posterior] = field(default_factory=dict)

    def __post_init__(self) -> None:
        require(self.noise is not None, "give `noise`, the observed values' standard deviation")
        values, noise = np.array(self.observed, float), np.array(self.noise, float)
        require(not np.isinf(values).any(), "an observed value is infinite; NaN marks a gap")
        seen = ~np.isnan(values)
        require(seen.any(), "nothing is observed: every value is NaN")
        require(
            noise.size == 1 or squeezed(noise.shape) == squeezed(values.shape),
            f"the noise has shape {noise.shape}; give one number, or one for each of the observed "
            f"values, {values.shape}",
        )
        noise = np.resize(noise, values.shape)[seen]
        require(
            np.all((noise > 0) & (noise < math.inf)),
            f"the noise is {noise.min():g}; it must be a positive standard deviation, in the units "
            "of the observed values",
        )
        self.places = torch.from_numpy(np.flatnonzero(seen))
        self.values, self.deviations = torch.from_numpy(values[seen]), torch.from_numpy(noise)
        self.method = choose_method(self.method, len(noise))
        self.measured_grid, self.forward = self._bind(values.shape)
        self.posterior(self.model)

    @property
    def group_size(self) -> int | None:
        return particles.GROUP if self.method == "particles" else None

    def _bind(self, shape: tuple[int, ...]) -> tuple[tuple[int, ...], Map]:
        """The operator acts on the training grid, or else on the requested one."""
        layout, space = self.model.layout, self.model.space
        grids = [space.modes] if isinstance(self.operator, Points) else [layout.grid, self.grid]
        errors = []
        for grid in dict.fromkeys(grids):
            centre = space.offset.expand(layout.channels, *grid)
            try:
                forward = bind(self.operator, layout, grid)
                require_linear(forward, centre, space.scale)
                found = tuple(forward(centre[None]).shape[1:])
                require(
                    squeezed(found) == squeezed(shape),
                    f"the observed values have shape {shape}, and measuring a field on the grid "
                    f"{list(grid)} gives {found}; for another grid, set `grid`",
                )
                return grid, forward
            except FdmError as error:
                errors.append(error)
        raise errors[-1]

    def measure(self, fields: Tensor) -> Tensor:
        """The seen values of fields on the measured grid, in units of the noise."""
        values = self.forward(fields).reshape(len(fields), -1)
        return values[:, self.places.to(fields.device)] / self.deviations.to(fields)

    def posterior(self, model: Prior) -> Posterior:
        """One for each device."""
        if model.device not in self._posteriors:
            space, given = model.space, model.given(self.conditions)
            root = space.c.double().sqrt()

            def forward(x: Tensor) -> Tensor:
                fields = space.basis.synthesize(root * unflatten(model, x), self.measured_grid)
                return self.measure(space.scale * fields)

            centre = space.decode(torch.zeros_like(root), given, self.measured_grid)
            values = (self.values / self.deviations).to(root) - self.measure(centre)[0]
            signal = forward(Noise([[0]], rows=8, device=model.device).normal([root.numel()]))
            require(
                signal.square().mean(0).max().sqrt() * SMALLEST_NOISE < 1,
                f"the noise must be at least {SMALLEST_NOISE:g} of the measured signal's spread",
            )
            whole = model.steering.bind(given.context, bf16=self.sampler.bf16)
            self._posteriors[model.device] = Posterior(
                model.process,
                lambda z, tau: torch.cat([whole(part, tau) for part in z.split(self.batch_size)]),
                model.start,
                model.statistics.factors,
                Measurement(forward, root.numel(), values),
                self.sampler,
                self.method,
            )
        return self._posteriors[model.device]

    @torch.no_grad()
    def draw(self, model: Prior, seed: int, members: range) -> Tensor:
        posterior = self.posterior(model)
        x, measurement = posterior.draw(seed, members), posterior.tilt.measurement
        self.misfits += (measurement.values - measurement(x)).square().mean(1).tolist()
        return model.space.decode(unflatten(model, x), model.given(self.conditions), self.grid)

    @property
    def misfit(self) -> float:
        """The root mean square residual of the members so far, in units of the noise."""
        return math.sqrt(np.mean(self.misfits))

    @torch.no_grad()
    def doubt(self) -> str | None:
        """A sentence if the prior cannot explain the values.

        Their Mahalanobis distance is set against that of measurements of the prior's own samples.
        """
        model, tilt = self.model, self.posterior(self.model).tilt
        measurement, keys = tilt.measurement, [(0, 1, k) for k in range(REFERENCE_DRAWS)]
        fields = model.draw(keys, model.sampler, self.measured_grid, self.conditions)
        simulated = self.measure(fields) + measurement.probes(len(keys))
        own = (self.values / self.deviations).to(simulated)
        centre = own - measurement.values + measurement(tilt.extend(tilt.process.mean.view(1, -1)))
        residuals = torch.cat([own[None], simulated]) - centre
        solve = measurement.solver(tilt.extend(tilt.rest, 1), tilt.extend(tilt.factors))
        energies = (residuals * solve(residuals)).sum(1)
        ratio = float(energies[0] / energies[1:].max())
        if ratio > IMPLAUSIBLE:
            return (
                f"the observation is implausible under the prior: its squared distance is "
                f"{ratio:.3g} times the largest among {len(keys)} simulated ones; check its units "
                "and `noise`"
            )
        if np.mean(self.misfits or [0]) > 2.25 + 12 / len(own):
            return (
                f"the members miss the values by {self.misfit:.3g} times the noise; either the "
                "values are implausible at this noise level, or it takes more `steps`"
            )
        return None


def unflatten(model: Prior, x: Tensor) -> Tensor:
    """(n, band and then tail) to (n, channel, *modes)."""
    space = model.space
    if space.band != space.modes:
        x = x[:, _places(space.c.shape, space.band, x.device)]
    return x.view(len(x), *space.c.shape)


@lru_cache(maxsize=16)
def _places(shape: tuple[int, ...], band: tuple[int, ...], device: torch.device) -> Tensor:
    """Where each mode stands in the flat vector. Every iteration of a solve needs this."""
    with torch.inference_mode(False):
        tail = torch.ones(shape, dtype=torch.bool, device=device)
        tail[corner(band)] = False
        size, flat = shape[0] * math.prod(band), tail.flatten()
        return torch.where(flat, size + flat.cumsum(0), (~flat).cumsum(0)) - 1
