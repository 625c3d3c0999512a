"""Observations of one model: from its coefficients to their values, and to a sampler."""

import math
from dataclasses import replace
from functools import lru_cache, partial

import torch
from torch import Tensor

from fdm.diffusion.basis import corner
from fdm.errors import FdmError, require
from fdm.model.observation import Observation
from fdm.model.prior import Prior
from fdm.posterior.forward import Forward, bind, examine
from fdm.posterior.general import GeneralPosterior, Simulations
from fdm.posterior.linear import LinearPosterior
from fdm.posterior.measurement import Measurement
from fdm.posterior.operators import Points
from fdm.posterior.paths import Source, with_tail
from fdm.posterior.solve import Method, Posterior
from fdm.sampling.noise import Noise
from fdm.sampling.sampler import Sampler
from fdm.space.layout import squeezed

SMALLEST_NOISE = 1e-5  # of the signal; the state has seven digits
PROBE = Sampler(steps=12)  # for two samples that operators are tried on


def fingerprint(*tensors: Tensor | None) -> list[bytes | None]:
    return [None if one is None else one.numpy(force=True).tobytes() for one in tensors]


class Problem:
    """Observations bound to a model on one device. `grid` is the grid that was asked for."""

    def __init__(
        self,
        model: Prior,
        observations: list[Observation],
        grid: tuple[int, ...],
        conditions: Tensor | None,
        sampler: Sampler,
    ) -> None:
        self.model, self.observations, self.sampler = model, observations, sampler
        self.given = model.given(conditions)
        weights = torch.stack([one.sum().real for one in model.parameters()] or [torch.zeros(())])
        # What is measured is known again by what it does: a function's globals may have changed.
        self.key = [model.device, replace(sampler, steps=1), *fingerprint(weights, conditions)]
        drawn = model.remember(
            "probes",
            self.key,
            lambda: model.draw([(0, 1, 0), (0, 1, 1)], PROBE, model.space.modes, conditions),
        )
        self.probes = model.space.basis.analyze(drawn)
        bound = [self._bind(number, grid) for number in range(len(observations))]
        self.forwards, self.grids, self.probed = zip(*bound, strict=True)
        self.values = torch.cat([one.values for one in observations]).to(model.device)

    def _bind(self, number: int, asked: tuple[int, ...]) -> tuple[Forward, tuple | None, Tensor]:
        """An operator acts on the training grid, or else on the one that was asked for."""
        model, errors = self.model, []
        operator, shape = self.observations[number].operator, self.observations[number].errors.shape
        grids = [None] if isinstance(operator, Points) else [model.layout.grid, asked]
        for grid in dict.fromkeys(grids):
            fields = model.space.basis.synthesize(self.probes, grid)
            try:
                forward = bind(operator, model.layout, fields[0])
                found = tuple((probed := forward(fields)).shape[1:])
                require(
                    squeezed(found) == squeezed(shape),
                    f"the observed values have shape {shape}, and measuring a field on the grid "
                    f"{list(fields.shape[2:])} gives {found}; for another grid, set `grid`",
                )
            except FdmError as error:
                errors.append(error)
                continue
            key = [self.key, grid, forward.differentiable, forward.linear, fingerprint(probed)]
            examined = partial(examine, forward, *fields)
            return model.remember(f"operator {number}", key, examined), grid, probed
        raise errors[-1]

    def measure(self, x: Tensor) -> Tensor:
        """Whitened coefficients (n, band and tail) to all values in the user's units."""
        space, z = self.model.space, unflatten(self.model, x.flatten(1).double())
        pairs = zip(self.forwards, self.grids, strict=True)
        return torch.cat(
            [one(space.decode(z, self.given, grid)).reshape(len(x), -1) for one, grid in pairs], 1
        )

    def whiten(self, values: Tensor) -> Tensor:
        parts = values.split([math.prod(one.errors.shape) for one in self.observations], 1)
        pairs = zip(self.observations, parts, strict=True)
        return torch.cat([one.errors.whiten(part) for one, part in pairs], 1)

    def forward(self, x: Tensor) -> Tensor:
        return self.whiten(self.measure(x))

    def source(self, batch_size: int, tail: bool) -> Source:
        """With `tail`, its states hold the modes above the band too."""
        model, space = self.model, self.model.space
        whole = model.steering.bind(self.given.context, bf16=self.sampler.bf16)

        def steering(z: Tensor, tau: float) -> Tensor:
            return torch.cat([whole(part, tau) for part in z.split(batch_size)])

        def begin(noise: Noise) -> Tensor:
            return self.sampler.begin(model.process, steering, model.start, noise)

        source = Source(model.process, steering, begin, model.statistics.factors)
        if tail := tail and space.band != space.modes:
            source = with_tail(source, flatten(model, space.c[None])[0, model.process.c.numel() :])
        return model.remember("source", [self.key, tail], lambda: source)

    def posterior(self, method: Method, batch_size: int) -> tuple[Posterior, Tensor]:
        """The sampler, and the values in its terms."""
        model, steps = self.model, self.sampler.steps
        linear = all(one.linear for one in self.forwards)
        source, probed = (
            self.source(batch_size, not linear),
            torch.cat([one.reshape(2, -1) for one in self.probed], 1),
        )
        whitened = self.whiten(probed)
        require(
            whitened.diff(dim=0).abs().max() * SMALLEST_NOISE < 2,
            f"the noise must be at least {SMALLEST_NOISE:g} of the measured signal's spread",
        )
        kinds = [(one.linear, one.differentiable) for one in self.forwards]
        key = [self.key, kinds, self.grids, fingerprint(probed)]
        centre = self.forward(model.space.c.new_zeros(1, model.space.c.numel()))[0] if linear else 0

        def make() -> Posterior:
            if linear:
                size = model.space.c.numel()
                measurement = Measurement(lambda x: self.forward(x) - centre, size, self.values)
                return LinearPosterior(source, measurement, steps, method)
            made = model.remember("simulations", key, lambda: Simulations(source, self.measure))
            values, smooth = [*map(self.whiten, made.values)], all(kind[1] for kind in kinds)
            return GeneralPosterior(source, self.forward, smooth, made, values, steps, method)

        whole = [key, steps, method, fingerprint(whitened)]
        return model.remember("posterior", whole, make), self.values - centre


def flatten(model: Prior, z: Tensor) -> Tensor:
    """(n, channel, *modes) to (n, band and then tail)."""
    return z.flatten(1)[:, _places(model.space.c.shape, model.space.band, z.device).argsort()]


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
