"""The learned steering: a network between fixed, clock-dependent filters."""

import copy
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from fdm.diffusion.basis import Basis
from fdm.diffusion.correlations import correlated_steering
from fdm.diffusion.process import Process, Steering
from fdm.errors import require

VIEWS = 3  # of each channel, for a network on a grid


@dataclass(frozen=True, kw_only=True)
class Shape:
    """What a network must map: (batch, inputs, *grid) and a level to (batch, outputs, *grid)."""

    inputs: int
    outputs: int
    grid: tuple[int, ...]
    periodic: tuple[bool, ...]


def working_size(modes: int) -> int:
    """The next size that can be halved until 4 to 7 cells are left."""
    unit = 2 ** max(0, modes.bit_length() - 3)
    return unit * math.ceil(modes / unit)


class LearnedSteering(nn.Module):
    """F = a Gaussian's steering + a scale times the network.

    A network class with `spectral = True` gets whitened coefficients. Any other gets fields on a
    working grid, about the mean `centre`. `context` holds the coefficients of a condition. The
    Gaussian has independent modes, unless it is given `correlations`.
    """

    centre: Tensor
    correlations: Tensor | None
    rest: Tensor

    def __init__(
        self,
        process: Process,
        basis: Basis,
        network: Callable[..., nn.Module],
        *,
        centre: Tensor,
        context_channels: int = 0,
        correlations: Tensor | None = None,
        rest: Tensor | None = None,
        **init_args: object,
    ) -> None:
        super().__init__()
        self.process, self.basis = process, basis
        for name, value in {"centre": centre, "correlations": correlations, "rest": rest}.items():
            self.register_buffer(name, value, persistent=False)
        self.spectral = getattr(getattr(network, "func", network), "spectral", False)
        channels, *band = process.c.shape
        self.grid = tuple(band if self.spectral else map(working_size, band))
        periodic = tuple(kind == "fourier" for kind in basis.kinds)
        shape = Shape(
            inputs=channels * (1 if self.spectral else VIEWS) + context_channels,
            outputs=channels,
            grid=self.grid,
            periodic=periodic,
        )
        ready = isinstance(network, nn.Module)
        self.network: Any = copy.deepcopy(network) if ready else network(shape, **init_args)

    def forward(
        self, z: Tensor, tau: Tensor, context: Tensor | None = None, *, bf16: bool = False
    ) -> Tensor:
        """`tau` holds one clock for each example, or one for all."""
        process, axes = self.process, tuple(range(2, z.ndim))
        u, sig = process.scales(tau)
        spread = torch.sqrt(u**2 * process.variance + sig**2)
        x = (z - u * process.mean) / spread
        (gaussian, scale), estimate = process.gaussian(z, tau), None
        if self.correlations is not None:
            gaussian, estimate = correlated_steering(process, self.correlations, self.rest, z, tau)
        if not self.spectral:
            # The part of each mode that is signal: white, and halfway to the data's colour.
            signal = u * process.variance.sqrt() / spread
            amplitude = (process.c * process.variance).sqrt()
            colour = (amplitude / amplitude.max()).sqrt()
            filters = (signal * colour, signal)
            norms = [f.square().sum(axes, keepdim=True).sqrt() + 1e-6 for f in filters]
            # And the field itself, as a Gaussian would denoise it: thresholds act on its values.
            if estimate is None:
                estimate = process.mean + signal * process.variance.sqrt() * x
            estimate = self.centre + process.c.sqrt() * estimate
            x = torch.cat(
                [estimate, *(x * (f / norm) for f, norm in zip(filters, norms, strict=True))], 1
            )
        if context is not None:
            x = torch.cat([x, context.expand(len(x), *context.shape[1:])], 1)
        if not self.spectral:
            x = self.basis.synthesize(x, self.grid)
        with torch.autocast(z.device.type, torch.bfloat16, enabled=bf16):
            out = self.network(x, process.level(tau).expand(len(z)))
        require(
            out.shape[1:] == (z.shape[1], *self.grid),
            f"the network returned {tuple(out.shape)}; it must return {(*z.shape[:2], *self.grid)}",
        )
        out = out.to(z.dtype, memory_format=torch.contiguous_format)
        if not self.spectral:
            # A field of size 1 must give size 1 to each of the modes that count at this clock.
            w = process.weights(tau) + 1e-12
            count = w.sum(axes, keepdim=True) / w.square().sum(axes, keepdim=True).sqrt()
            out = count * self.basis.analyze(out, z.shape[2:])
        return gaussian + scale * out

    def bind(self, context: Tensor | None = None, *, bf16: bool = False) -> Steering:
        return lambda z, tau: self(z, z.new_full((1,), tau), context, bf16=bf16)
