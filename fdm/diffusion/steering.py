"""The learned steering: a network between fixed, clock-dependent filters."""

import copy
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from fdm.diffusion.basis import Basis
from fdm.diffusion.correlations import Gaussians
from fdm.diffusion.instant import Instant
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
    Gaussian has independent modes, unless fitted `gaussians` take its place.
    """

    centre: Tensor
    root: Tensor
    deviation: Tensor
    colour: Tensor
    crops = 1  # that each bridge gives in training

    def __init__(
        self,
        process: Process,
        basis: Basis,
        network: Callable[..., nn.Module],
        *,
        centre: Tensor,
        context_channels: int = 0,
        gaussians: Gaussians | None = None,
        **init_args: object,
    ) -> None:
        super().__init__()
        self.process, self.basis, self.gaussians = process, basis, gaussians
        amplitude = (process.c * process.variance).sqrt()
        buffers = {"centre": centre, "root": process.c.sqrt(), "deviation": process.variance.sqrt()}
        for name, value in (buffers | {"colour": (amplitude / amplitude.max()).sqrt()}).items():
            self.register_buffer(name, value, persistent=False)
        self.spectral = getattr(getattr(network, "func", network), "spectral", False)
        channels, self.band = len(process.c), tuple(process.c.shape[1:])
        self.grid = self.band if self.spectral else tuple(map(working_size, self.band))
        self.axes = tuple(range(2, 2 + len(self.band)))
        shape = self.shape(channels * (1 if self.spectral else VIEWS) + context_channels)
        ready = isinstance(network, nn.Module)
        self.network: Any = copy.deepcopy(network) if ready else network(shape, **init_args)

    def shape(self, inputs: int) -> Shape:
        periodic = tuple(kind == "fourier" for kind in self.basis.kinds)
        return Shape(inputs=inputs, outputs=len(self.process.c), grid=self.grid, periodic=periodic)

    @property
    def stages(self) -> list["LearnedSteering"]:
        return [self]

    def inputs(self, z: Tensor, now: Instant, context: Tensor | None) -> tuple[Tensor, Tensor]:
        """The coefficients of the network's inputs, and the Gaussian's steering."""
        process = self.process
        x = torch.addcmul(z, now.u, process.mean, value=-1) / now.spread
        if self.gaussians is None:
            gaussian, estimate = now.gaussian(z), None
        else:
            gaussian, estimate = self.gaussians(z, now)
        views = [x]
        if not self.spectral:
            # The part of each mode that is signal: halfway to the data's colour, and white.
            signal = now.u * self.deviation / now.spread
            views = [
                x * (f / (f.square().sum(self.axes, keepdim=True).sqrt() + 1e-6))
                for f in (signal * self.colour, signal)
            ]
            # And the field itself, as a Gaussian would denoise it: thresholds act on its values.
            if estimate is None:
                estimate = torch.addcmul(process.mean, signal * self.deviation, x)
            views.insert(0, torch.addcmul(self.centre, self.root, estimate))
        if context is not None:
            views.append(context.expand(len(x), *context.shape[1:]))
        return torch.cat(views, 1), gaussian

    def run(self, x: Tensor, now: Instant, bf16: bool) -> Tensor:
        level = self.process.level(torch.as_tensor(now.tau))
        with torch.autocast(x.device.type, torch.bfloat16, enabled=bf16):
            out = self.network(x, level.repeat(len(x) // len(level)))
        wanted = (len(x), len(self.process.c), *x.shape[2:])
        require(
            out.shape == wanted, f"the network returned {tuple(out.shape)}; it must return {wanted}"
        )
        return out.to(x.dtype, memory_format=torch.contiguous_format)

    def gain(self, now: Instant) -> Tensor:
        """A field of size 1 must give size 1 to each of the modes that count at this clock."""
        w = now.weights + 1e-12
        total, squares = (one.sum(self.axes, keepdim=True) for one in (w, w.square()))
        return now.scale * (total / squares.sqrt())

    def on_grid(self, x: Tensor, now: Instant, bf16: bool) -> Tensor:
        """The network's field, from the coefficients of its inputs."""
        return self.run(self.basis.synthesize(x, self.grid), now, bf16)

    def forward(
        self, z: Tensor, tau: Tensor, context: Tensor | None = None, *, bf16: bool = False
    ) -> Tensor:
        """`tau` holds one clock for each example, or one for all."""
        return self.force(z, Instant(self.process, tau), context, bf16)

    def force(self, z: Tensor, now: Instant, context: Tensor | None, bf16: bool) -> Tensor:
        x, gaussian = self.inputs(z, now, context)
        if self.spectral:
            return torch.addcmul(gaussian, now.scale, self.run(x, now, bf16))
        out = self.basis.analyze(self.on_grid(x, now, bf16), self.band)
        return torch.addcmul(gaussian, self.gain(now), out)

    def loss(
        self,
        y: Tensor,
        tau: Tensor,
        eps: Tensor,
        context: Tensor | None,
        total: Callable | None,
        bf16: bool,
    ) -> Tensor:
        z, target = (now := Instant(self.process, tau)).bridge(y, eps)
        return now.loss(self.force(z, now, context, bf16) - target, total)

    def bind(self, context: Tensor | None = None, *, bf16: bool = False) -> Steering:
        return lambda z, tau: self(z, z.new_full((1,), tau), context, bf16=bf16)
