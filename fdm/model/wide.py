"""One field on a domain larger than the model's, from overlapping windows that agree.

Each window is a state of the model's own process, and all take their noise from one white field.
At each clock their estimates xhat are blended into one field, and each window steps towards its
part of that: F <- (part - u z) / sig. For pixels this is Bar-Tal et al., "MultiDiffusion".

Values at cells enter each estimate as for a Gaussian with the covariance K of x given z:
xhat <- xhat + K B^T (N + B K B^T)^-1 (b - B xhat).
"""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from fdm.diffusion.basis import corner, resize
from fdm.errors import require
from fdm.model.batching import default_batch
from fdm.model.prior import Prior
from fdm.posterior.cells import Cells
from fdm.posterior.paths import denoised, progress
from fdm.sampling.noise import Noise
from fdm.sampling.sampler import Sampler, require_finite
from fdm.sampling.windows import Shared, Windows, markov_levels
from fdm.space.space import Given

SLOW = 0.5  # windows; a field with a longer correlation outlasts one
EMERGED = 1.0  # lam tau of the slowest slope, below which windows feel their neighbours
LAST_EFFORT = 2  # the last estimate is the result, and no later step mends its fit


@dataclass(kw_only=True)
class Wide:
    """Fields are normalised, and so are `conditions` unless they are numbers."""

    model: Prior
    sampler: Sampler
    extent: tuple[int, ...]
    origin: Tensor
    conditions: Tensor | None = None
    cells: Cells | None = None

    def __post_init__(self) -> None:
        self.space, self.process = self.model.space, self.model.process
        self.patch, self.band = self.model.layout.grid, corner(self.space.band)
        self.c = self.space.c[corner(self.patch)]
        self.root = self.c[self.band].sqrt()
        # In windows, for the exponential covariance that has the model's first two modes.
        power, axes = self.c.sum(0), torch.eye(len(self.patch), dtype=torch.long)
        slopes = [float(power[*(one * (power.shape[k] > 1))]) for k, one in enumerate(axes)]
        self.lengths = [2 / math.pi**2 * float(power.flatten()[0]) / one for one in slopes]
        self.slowest = float(self.c.max()) / max(slopes)
        require(
            not (callable(self.sampler.start) or self.sampler.langevin),
            "a larger extent starts from the reference, so it takes no `start` and no `langevin`",
        )
        require(
            not Sampler().langevin_steps(self.process, None),
            "a larger extent needs a model whose clock is long enough to forget the data",
        )

    @torch.no_grad()
    def draw(self, keys: Sequence[Sequence[int]]) -> Tensor:
        model, basis, process = self.model, self.space.basis, self.process
        noise, clocks = Noise(keys, device=model.device), self.sampler.clocks(process)
        size, shape = default_batch(model, self.patch), (len(self.c), *self.extent)
        parts = Windows.batches(len(keys), self.extent, self.patch, size, model.device)
        first = self._noise(noise, clocks[0])
        states = [first(part).normal(self.root.shape) for part in parts]
        steppers = [self.sampler.stepper(process) for _ in parts]
        for tau, following in progress([*itertools.pairwise(clocks)], "Steps"):
            shared, cells = self._noise(noise, following), self.cells
            field, means = self.c.new_zeros(len(keys), *shape), []
            if cells and not following:  # so that the last correction is a draw, and not a mean
                errors = noise.normal(shape) * cells.precision.rsqrt().nan_to_num(posinf=0)
                cells = replace(cells, values=cells.values + errors)
            for part, z in zip(parts, states, strict=True):
                given, last = self._given(part), None if following else shared(part)
                x = self._estimate(z, tau, given, cells and cells.of(part), last)
                part.blend(basis.synthesize(x), field)
                means.append(given.mean[self.band])
            u, sig = process.scales(tau)
            for k, part in enumerate(parts if following else ()):
                xhat = (basis.analyze(part.crop(field), self.space.band) - means[k]) / self.root
                force = (xhat - u * states[k]) / sig
                states[k] = steppers[k].step(states[k], force, tau, following, shared(part))
        return require_finite(field)

    def _noise(self, noise: Noise, tau: float) -> Callable[[Windows], Noise]:
        """One step's noise. While a window knows only its mean, those share a Markov field.

        With white noise alone, blending would average away what varies more slowly than a window.
        """
        white, levels = noise.normal((len(self.c), *self.extent)), None
        if max(self.lengths) > SLOW and tau * self.slowest > EMERGED:
            levels = markov_levels(noise, len(self.c), self.extent, self.patch, self.lengths)
        return lambda part: Shared(white, levels, part, self.space.basis)

    def _given(self, part: Windows) -> Given:
        space = self.space
        conditions = None if self.conditions is None else part.crop(self.conditions)
        if conditions is not None and not space.columns:
            conditions = space.condition_offset + space.condition_scale * conditions
        return space.told(space.conditioned(conditions), self.origin + torch.stack(part.corners, 1))

    def _estimate(
        self, z: Tensor, tau: float, given: Given, cells: Cells | None, last: Noise | None
    ) -> Tensor:
        """Each window's coefficients. The `last` estimate gets the modes above the band."""
        force = self.model.steering.bind(given.context, bf16=self.sampler.bf16)(z, tau)
        xhat = self.root * denoised(self.process, z, force, tau)
        x, variance = given.mean[corner(self.patch)] + resize(xhat, self.patch), self.c.clone()
        variance[self.band] *= self.process.unknown(tau).square() * bool(cells)
        if last is not None:
            x = x + variance.sqrt() * last.normal(self.c.shape)
        if cells is None:
            return x
        effort = 1 if last is None else LAST_EFFORT
        return x + variance * cells.weights(self.space.basis, x, variance, effort)
