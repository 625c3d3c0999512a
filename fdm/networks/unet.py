"""A small convolutional U-Net for 1, 2 and 3 dimensions."""

import math

import torch
from torch import Tensor, nn
from torch.nn.functional import conv2d, silu

from fdm.diffusion.steering import Shape
from fdm.networks.layers import FiLM, LevelEmbedding, zeroed

EMBEDDING = 64
LARGE = 2048  # cells


class Conv1d(nn.Conv1d):
    """As an image of one row, because torch's own copies channels-last inputs and is slower."""

    def forward(self, x: Tensor) -> Tensor:
        x, weight = (one.movedim(1, -1)[:, None].movedim(-1, 1) for one in (x, self.weight))
        return conv2d(x, weight, self.bias, (1, *self.stride), (0, *self.padding)).squeeze(2)


CONVOLUTIONS: dict[int, type[nn.Module]] = {1: Conv1d, 2: nn.Conv2d, 3: nn.Conv3d}


class Conv(nn.Module):
    """A convolution that wraps around periodic axes and pads the others with zeros."""

    def __init__(
        self, inputs: int, outputs: int, shape: Shape, stride: tuple[int, ...] | None = None
    ) -> None:
        super().__init__()
        stride = stride or (1,) * len(shape.grid)
        kernel = tuple(step + 2 for step in stride)
        padding = tuple(int(not periodic) for periodic in shape.periodic)
        self.wrapped = [1 + axis for axis, periodic in enumerate(shape.periodic) if periodic]
        self.conv = CONVOLUTIONS[len(stride)](inputs, outputs, kernel, stride, padding)

    def forward(self, x: Tensor) -> Tensor:
        for axis in self.wrapped:  # circular padding would lose the memory order, and is slower
            size = x.shape[1 + axis]
            cells = torch.arange(-1, size + 1, device=x.device) % size
            x = x.movedim(1, -1).index_select(axis, cells).movedim(-1, 1)
        return self.conv(x)


class Block(nn.Module):
    """A residual block. It has no normalisation, so amplitudes pass through it."""

    def __init__(self, width: int, shape: Shape) -> None:
        super().__init__()
        self.first = Conv(width, width, shape)
        self.film = FiLM(EMBEDDING, width)
        self.second = zeroed(Conv(width, width, shape))

    def forward(self, x: Tensor, embedding: Tensor) -> Tensor:
        return x + self.second(silu(self.film(self.first(silu(x)), embedding)))


def channels_last(x: Tensor) -> Tensor:
    return x.movedim(1, -1).contiguous().movedim(-1, 1)


def unfold_cells(x: Tensor, factors: tuple[int, ...]) -> Tensor:
    """Turn channels into finer cells: (batch, c * prod(factors), *grid) to (batch, c, *finer)."""
    batch, _, *grid = x.shape
    count = len(grid)
    x = x.movedim(1, -1).reshape(batch, *grid, *factors, -1)
    order = [1 + axis + shift for axis in range(count) for shift in (0, count)]
    finer = [size * factor for size, factor in zip(grid, factors, strict=True)]
    return x.permute(0, *order, -1).reshape(batch, *finer, -1).movedim(-1, 1)


def halving(grid: tuple[int, ...], smallest: int) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The stride that halves each axis that is long enough, and the grid that is left."""
    stride = tuple(2 if size >= 2 * smallest and size % 2 == 0 else 1 for size in grid)
    return stride, tuple(size // step for size, step in zip(grid, stride, strict=True))


class UNet(nn.Module):
    """Halves each axis until 4 to 7 cells are left.

    Args:
        width: Channels at the finest level, and half of those at the others. By default 24 for
            grids of 513 to 2,048 cells and 32 otherwise, or more if there are many channels.
        blocks: Residual blocks at each level, down and again up.
        local: Learn nothing of where a cell lies, and so take larger grids too.
    """

    def __init__(
        self, shape: Shape, *, width: int | None = None, blocks: int = 1, local: bool = False
    ) -> None:
        super().__init__()
        # Starting at half the resolution saves most of the work, and costs sharpness.
        size = math.prod(shape.grid)
        self.patch, grid = halving(shape.grid, 8 if size > LARGE else size)
        cells, usual = math.prod(self.patch), 24 if 512 < size <= LARGE else 32
        width = width or max(usual, 16 * math.ceil(shape.inputs * cells / 16))
        self.embed = LevelEmbedding(EMBEDDING)
        self.first = Conv(shape.inputs, width, shape, self.patch)
        self.first_film = FiLM(EMBEDDING, width)
        # On a periodic axis no edge tells the convolutions where they are.
        places = [1] * len(grid) if local else grid
        self.position = nn.Parameter(channels_last(torch.zeros(1, width, *places)))
        self.strides, widths = [], [width]
        while (halved := halving(grid, 4))[1] != grid:
            stride, grid = halved
            self.strides.append(stride)
            widths.append(2 * width)

        def stage(channels: int) -> nn.ModuleList:
            return nn.ModuleList(Block(channels, shape) for _ in range(blocks))

        levels = list(zip(widths, widths[1:], self.strides, strict=False))
        convolution = CONVOLUTIONS[len(grid)]
        self.encoder = nn.ModuleList(map(stage, widths))
        self.decoder = nn.ModuleList(map(stage, widths))
        self.down = nn.ModuleList(convolution(a, b, step, step) for a, b, step in levels)
        self.up = nn.ModuleList(convolution(b, a * math.prod(step), 1) for a, b, step in levels)
        self.last_film = FiLM(EMBEDDING, width)
        self.last = zeroed(Conv(width, shape.outputs * cells, shape))
        for parameter in self.parameters():
            if parameter.ndim > 2:
                parameter.data = channels_last(parameter.data)

    def forward(self, x: Tensor, level: Tensor) -> Tensor:
        embedding = self.embed(level)

        def run(stage: nn.Module, x: Tensor) -> Tensor:
            for block in stage.children():
                x = block(x, embedding)
            return x

        x = self.first(channels_last(x))
        x = self.first_film(x + self.position.to(x.dtype), embedding)
        skips = []
        for stage, down in zip(self.encoder, self.down, strict=False):
            skips.append(run(stage, x))
            x = down(skips[-1])
        x = run(self.decoder[-1], run(self.encoder[-1], x))
        for index in reversed(range(len(skips))):
            x = skips[index] + unfold_cells(self.up[index](x), self.strides[index])
            x = run(self.decoder[index], x)
        return unfold_cells(self.last(self.last_film(x, embedding)), self.patch)
