"""The papers' neural operators, on neuraloperator's SpectralConv."""

import math
import warnings
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn
from torch.nn.functional import gelu, silu
from torch.overrides import TorchFunctionMode

from fdm.diffusion.basis import Basis, centres, corner
from fdm.diffusion.steering import Shape
from fdm.networks.layers import FiLM, LevelEmbedding, zeroed
from fdm.networks.unet import CONVOLUTIONS


class PortableInverse(TorchFunctionMode):
    """SpectralConv inverts spectra that are not Hermitian, for which CUDA defines no result.

    This spells out what the CPU does, so that a checkpoint is one model on every device.
    """

    def __torch_function__(
        self, func: Callable, types: object, args: tuple = (), kwargs: dict | None = None
    ) -> object:
        if func is not torch.fft.irfftn or not kwargs:
            return func(*args, **(kwargs or {}))
        x, norm = args[0], kwargs["norm"]
        for axis in kwargs["dim"][:-1]:
            x = torch.fft.ifft(x, dim=axis, norm=norm)
        imaginary = nn.functional.pad(x.imag[..., 1:-1], (1, 1))  # the grid is even
        return torch.fft.irfft(torch.complex(x.real, imaginary), norm=norm)


class Spectral(nn.Module):
    """A spectral convolution. `grid` must be even: SpectralConv is wrong on an odd first axis."""

    def __init__(self, inputs: int, outputs: int, modes: int, grid: Sequence[int]) -> None:
        super().__init__()
        with warnings.catch_warnings():  # the import is slow, and changes the warning filters
            from neuralop.layers.spectral_convolution import SpectralConv

        kept = [min(2 * modes, size) for size in grid]  # it counts both signs together
        self.conv = SpectralConv(inputs, outputs, kept, factorization=None)

    def forward(self, x: Tensor) -> Tensor:
        with torch.autocast(x.device.type, enabled=False), PortableInverse():  # FFTs have no bf16
            return self.conv(x.float())


def padded(shape: Shape, padding: float, multiple: int) -> tuple[int, ...]:
    """The grid with a margin on each non-periodic axis, rounded up to a multiple."""
    return tuple(
        multiple * math.ceil(size * (1 if periodic else 1 + padding) / multiple)
        for size, periodic in zip(shape.grid, shape.periodic, strict=True)
    )


class Frame(nn.Module):
    """Moves fields to a larger grid and back: open axes get zeros, periodic ones resample."""

    coordinates: Tensor

    def __init__(self, shape: Shape, grid: tuple[int, ...]) -> None:
        super().__init__()
        self.shape, self.grid = shape, grid
        self.basis = Basis(tuple("fourier" if wraps else "cosine" for wraps in shape.periodic))
        sizes = zip(grid, shape.grid, shape.periodic, strict=True)
        self.inner = tuple(outer if wraps else size for outer, size, wraps in sizes)
        ramps = [
            torch.cos(2 * math.pi * centres(size)) if wraps else 2 * centres(size) - 1
            for size, wraps in zip(self.inner, shape.periodic, strict=True)
        ]
        mesh = torch.stack(torch.meshgrid(*ramps, indexing="ij"))
        self.register_buffer("coordinates", mesh.float(), persistent=False)

    def resample(self, x: Tensor, grid: Sequence[int]) -> Tensor:
        if x.shape[2:] == tuple(grid):
            return x
        with torch.autocast(x.device.type, enabled=False):
            modes = tuple(map(min, x.shape[2:], grid))
            return self.basis.synthesize(self.basis.analyze(x.float(), modes), grid)

    def enter(self, x: Tensor) -> Tensor:
        """Also appends one coordinate channel for each axis."""
        x = self.resample(x, self.inner)
        x = torch.cat([x, self.coordinates.expand(len(x), *self.coordinates.shape)], 1)
        margins = zip(reversed(self.grid), reversed(self.inner), strict=True)
        return nn.functional.pad(x, [n for outer, size in margins for n in (0, outer - size)])

    def leave(self, x: Tensor) -> Tensor:
        return self.resample(x[corner(self.inner)], self.shape.grid)


class FNO(nn.Module):
    """The Fourier neural operator of the seismic experiment.

    Args:
        modes: Fourier modes of each sign that are kept on each axis.
        padding: The margin on non-periodic axes, as a fraction of the domain.
        film: Condition each layer on the level. Otherwise the level is one more input channel, as
            in Baldassari et al.
    """

    def __init__(
        self,
        shape: Shape,
        *,
        width: int = 32,
        layers: int = 4,
        modes: int = 24,
        padding: float = 0.125,
        film: bool = True,
    ) -> None:
        super().__init__()
        self.frame = Frame(shape, padded(shape, padding, 2))
        linear, grid = CONVOLUTIONS[len(shape.grid)], self.frame.grid
        self.embed = LevelEmbedding(2 * width) if film else None
        self.films = nn.ModuleList(FiLM(2 * width, width) for _ in range(layers * film))
        self.first = linear(shape.inputs + len(grid) + (not film), width, 1)
        self.spectral = nn.ModuleList(Spectral(width, width, modes, grid) for _ in range(layers))
        self.local = nn.ModuleList(linear(width, width, 1) for _ in range(layers))
        self.last = nn.Sequential(
            linear(width, 4 * width, 1), nn.GELU(), zeroed(linear(4 * width, shape.outputs, 1))
        )

    def forward(self, x: Tensor, level: Tensor) -> Tensor:
        embedding = self.embed(level) if self.embed else None
        if embedding is None:
            x = torch.cat([x, level.view(-1, *[1] * (x.ndim - 1)).expand_as(x[:, :1])], 1)
        x = self.first(self.frame.enter(x))
        for index, (spectral, local) in enumerate(zip(self.spectral, self.local, strict=True)):
            x = spectral(x) + local(x)
            x = gelu(x if embedding is None else self.films[index](x, embedding))
        return self.last(self.frame.leave(x))


class SpectralNorm(nn.Module):
    """Group normalisation by the statistics of the kept modes, which no finer grid changes."""

    def __init__(self, channels: int, modes: int) -> None:
        super().__init__()
        self.groups, self.modes = math.gcd(32, channels), modes
        self.scale = nn.Parameter(torch.ones(channels))
        self.shift = nn.Parameter(torch.zeros(channels))

    def forward(self, x: Tensor) -> Tensor:
        grouped = x.float().unflatten(1, (self.groups, -1))
        axes = tuple(range(2, grouped.ndim))
        grouped = grouped - grouped.mean(axes, keepdim=True)
        kept = [min(2 * self.modes, size) for size in x.shape[2:]]
        with torch.autocast(x.device.type, enabled=False):
            low = Basis(("fourier",) * len(kept)).analyze(grouped, kept)
        variance = low.square().sum(axes, keepdim=True) / grouped.shape[2]
        x = (grouped * torch.rsqrt(variance + 1e-5)).flatten(1, 2)
        return (x.movedim(1, -1) * self.scale + self.shift).movedim(-1, 1)


class SpectralBlock(nn.Module):
    def __init__(
        self, inputs: int, outputs: int, modes: int, grid: Sequence[int], embedding: int
    ) -> None:
        super().__init__()
        linear = CONVOLUTIONS[len(grid)]
        self.norms = nn.ModuleList([SpectralNorm(inputs, modes), SpectralNorm(outputs, modes)])
        self.first, self.local = Spectral(inputs, outputs, modes, grid), linear(inputs, outputs, 1)
        self.film = FiLM(embedding, outputs)
        self.second = Spectral(outputs, outputs, modes, grid)
        self.skip = linear(inputs, outputs, 1) if inputs != outputs else nn.Identity()

    def forward(self, x: Tensor, embedding: Tensor) -> Tensor:
        h = silu(self.norms[0](x))
        h = self.norms[1](self.first(h) + self.local(h))
        return self.skip(x) + self.second(silu(self.film(h, embedding)))


class UNO(nn.Module):
    """The U-shaped operator of Lim et al., "Score-based diffusion models in function space".

    Args:
        widths: Channels at each level.
        modes: Fourier modes of each sign at the finest level; each further level keeps half.
        blocks: Residual blocks at each level on the way down. The way up has one more.
    """

    def __init__(
        self,
        shape: Shape,
        *,
        widths: Sequence[int] = (64, 128, 128),
        modes: int = 16,
        blocks: int = 4,
    ) -> None:
        super().__init__()
        self.frame = Frame(shape, padded(shape, 0, 2 ** len(widths)))
        self.grids = [[size >> level for size in self.frame.grid] for level in range(len(widths))]
        linear, embedding = CONVOLUTIONS[len(shape.grid)], 4 * widths[0]
        self.embed = LevelEmbedding(embedding)
        self.first = linear(shape.inputs + len(shape.grid), widths[0], 1)
        self.ends = nn.ModuleList(
            Spectral(widths[0], widths[0], modes, self.grids[0]) for _ in range(2)
        )

        def block(inputs: int, level: int) -> SpectralBlock:
            kept = max(1, modes >> level)
            return SpectralBlock(inputs, widths[level], kept, self.grids[level], embedding)

        self.down, self.up = nn.ModuleList(), nn.ModuleList()
        width, skips = widths[0], []
        for level in range(len(widths)):
            skips.append(width)
            self.down.append(nn.ModuleList())
            for _ in range(blocks):
                self.down[-1].add_module(str(len(skips)), block(width, level))
                width = widths[level]
                skips.append(width)
        self.middle = nn.ModuleList(block(width, len(widths) - 1) for _ in range(2))
        for level in reversed(range(len(widths))):
            self.up.append(nn.ModuleList())
            for _ in range(blocks + 1):
                self.up[-1].add_module(str(len(skips)), block(width + skips.pop(), level))
                width = widths[level]
        self.last = nn.Sequential(
            SpectralNorm(width, modes), nn.SiLU(), zeroed(linear(width, shape.outputs, 1))
        )

    def forward(self, x: Tensor, level: Tensor) -> Tensor:
        embedding, skips = self.embed(level), []
        x = self.first(self.frame.enter(x))
        x = x + self.ends[0](x)
        for stage, grid in zip(self.down, self.grids, strict=True):
            x = self.frame.resample(x, grid)
            skips.append(x)
            for block in stage.children():
                x = block(x, embedding)
                skips.append(x)
        for block in self.middle:
            x = block(x, embedding)
        for stage, grid in zip(self.up, reversed(self.grids), strict=True):
            x = self.frame.resample(x, grid)
            for block in stage.children():
                x = block(torch.cat([x, skips.pop()], 1), embedding)
        return self.frame.leave(self.last(x + self.ends[1](x)))
