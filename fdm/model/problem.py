"""Observations of one model: from its coefficients to their values, and to a sampler."""

import inspect
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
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
from fdm.posterior.operators import BuiltIn, Points
from fdm.posterior.paths import Source, with_tail
from fdm.posterior.solve import Method, Posterior
from fdm.sampling.noise import Noise
from fdm.sampling.sampler import Sampler
from fdm.space.layout import squeezed
from fdm.space.space import Space, by_channel

SMALLEST_NOISE = 1e-5  # of the signal; the state has seven digits
PROBE = Sampler(steps=12)  # for two samples that operators are tried on


def fingerprint(*tensors: Tensor | None) -> list[bytes | None]:
    return [None if one is None else one.numpy(force=True).tobytes() for one in tensors]


@dataclass
class Part:
    """One observation, bound. `key` tells its operator from others.

    Bounds and categories make every measurement non-linear. One of single cells or points is
    `solved` as a measurement of the scores instead.
    """

    space: Space
    forward: Forward
    grid: tuple[int, ...] | None
    given: Observation
    like: Tensor
    key: list

    def __post_init__(self) -> None:
        marginals, self.solved = self.space.marginals, self.given
        self.in_scores = any(marginals) and self.given.is_pointwise
        affine = all(one is None or one.is_affine for one in marginals)
        self.linear = self.forward.linear and (self.in_scores or affine)
        if self.in_scores:
            numbers = torch.arange(len(marginals))
            if self.given.operator is None:
                numbers = self.forward(
                    self.like * 0 + numbers.view(-1, *[1] * (self.like.ndim - 2)).to(self.like)
                )
            self.channels = numbers.flatten().long().cpu()
            self.channels = self.channels.repeat(
                math.prod(self.given.errors.shape) // len(self.channels)
            )
            self.solved = self.given.as_scores(marginals, self.channels)

    def smooth(self, scores: Tensor) -> Tensor:
        return self.forward(
            scores if self.in_scores else by_channel(self.space.marginals, "soft", scores)
        )

    def exact(self, scores: Tensor) -> Tensor:
        if not self.in_scores:
            return self.forward(by_channel(self.space.marginals, "decode", scores))
        values = self.forward(scores).reshape(len(scores), -1).clone()
        for channel, marginal in enumerate(self.space.marginals):
            if marginal:
                values[:, self.channels == channel] = marginal.decode(
                    values[:, self.channels == channel]
                )
        return values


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
        self.model, self.sampler = model, sampler
        self.given = model.given(conditions)
        weights = torch.stack([one.sum().real for one in model.parameters()] or [torch.zeros(())])
        # What is measured is known again by what it does: a function's globals may have changed.
        self.key = [model.device, replace(sampler, steps=1), *fingerprint(weights, conditions)]
        keys = [(0, 1, 0), (0, 1, 1)]
        self.probes = model.remember(
            "probes", self.key, lambda: model.draw_whitened(keys, PROBE, self.given)
        )
        self.parts = [self._bind(number, one, grid) for number, one in enumerate(observations)]
        self.differentiable = all(part.forward.differentiable for part in self.parts)
        self.values = torch.cat([part.solved.values for part in self.parts]).to(model.device)

    def _bind(self, number: int, observation: Observation, asked: tuple[int, ...]) -> Part:
        """An operator acts on the training grid, or else on the one that was asked for."""
        model, space, errors = self.model, self.model.space, []
        operator, shape = observation.operator, observation.errors.shape
        grids = [None] if isinstance(operator, Points) else [model.layout.grid, asked]
        for grid in dict.fromkeys(grids):
            fields = by_channel(
                space.marginals, "soft", space.scores(self.probes, self.given, grid)
            )
            try:
                like = space.decode(self.probes[:1], self.given, grid)[0]
                forward = bind(operator, model.layout, like, space)
                found = tuple((probed := forward(fields)).shape[1:])
                require(
                    squeezed(found) == squeezed(shape),
                    f"a case's observed values have shape {shape}, and measuring a field on the "
                    f"grid {list(fields.shape[2:])} gives {found}; for a finer grid set `grid`, "
                    "and for a larger domain `extent`",
                )
            except FdmError as error:
                errors.append(error)
                continue
            # Two functions may agree on the probes. An object's own == could be anything.
            own: object = operator if inspect.isroutine(operator) else (id(operator), operator)
            own = None if isinstance(operator, BuiltIn) else own
            key = [self.key, grid, own, forward.differentiable, forward.linear, fingerprint(probed)]
            forward = model.remember(f"operator {number}", key, partial(examine, forward, *fields))
            return Part(space, forward, grid, observation, fields[:1], key)
        raise errors[-1]

    def _values(self, x: Tensor, method: Callable[[Part, Tensor], Tensor]) -> list[Tensor]:
        space, z = self.model.space, unflatten(self.model, x.flatten(1).double())
        return [
            method(part, space.scores(z, self.given, part.grid)).reshape(len(x), -1)
            for part in self.parts
        ]

    def measure(self, x: Tensor) -> Tensor:
        """Whitened coefficients (n, band and tail) to all values, as the samplers fit them."""
        return torch.cat(self._values(x, Part.smooth), 1)

    def whiten(self, values: Tensor) -> Tensor:
        errors = [part.solved.errors for part in self.parts]
        pairs = zip(errors, values.split([math.prod(one.shape) for one in errors], 1), strict=True)
        return torch.cat([one.whiten(part) for one, part in pairs], 1)

    def forward(self, x: Tensor) -> Tensor:
        return self.whiten(self.measure(x))

    def misfits(self, x: Tensor) -> Tensor:
        """Of the fields that the user gets, in units of the noise that the user gave."""
        pairs = zip(self.parts, self._values(x, Part.exact), strict=True)
        misses = [one.given.values.to(y) - one.given.errors.whiten(y) for one, y in pairs]
        return torch.cat(misses, 1).square().mean(1)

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
        return model.remember("source", [self.key, tail, batch_size], lambda: source)

    def posterior(self, method: Method, batch_size: int) -> tuple[Posterior, Tensor]:
        """The sampler, and the values in its terms."""
        model, steps = self.model, self.sampler.steps
        linear = all(part.linear for part in self.parts)
        source = self.source(batch_size, not linear)
        whitened = self.forward(flatten(model, self.probes))
        require(
            whitened.diff(dim=0).abs().max() * SMALLEST_NOISE < 2,
            f"the noise must be at least {SMALLEST_NOISE:g} of the measured signal's spread",
        )
        key = [
            [part.key for part in self.parts],
            [part.in_scores for part in self.parts],
            batch_size,
        ]
        centre = self.forward(model.space.c.new_zeros(1, model.space.c.numel()))[0] if linear else 0

        def make() -> Posterior:
            if linear:
                size = model.space.c.numel()
                measurement = Measurement(lambda x: self.forward(x) - centre, size, self.values)
                return LinearPosterior(source, measurement, steps, method)
            made = model.remember("simulations", key, lambda: Simulations(source, self.measure))
            values = [*map(self.whiten, made.values)]
            return GeneralPosterior(
                source, self.forward, self.differentiable, made, values, steps, method
            )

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
