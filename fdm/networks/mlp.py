"""A residual MLP with FiLM, on coefficients."""

import math

from torch import Tensor, nn
from torch.nn.functional import silu

from fdm.diffusion.steering import Shape
from fdm.networks.layers import FiLM, LevelEmbedding, zeroed


class MLP(nn.Module):
    spectral = True

    def __init__(self, shape: Shape, *, width: int = 128, depth: int = 3) -> None:
        super().__init__()
        self.shape = shape
        self.embed = LevelEmbedding(width)
        self.first = nn.Linear(shape.inputs * math.prod(shape.grid), width)
        nn.init.zeros_(self.first.weight)  # most modes may be pure noise
        self.films = nn.ModuleList(FiLM(width, width) for _ in range(depth))
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.Linear(width, width), nn.SiLU(), zeroed(nn.Linear(width, width)))
            for _ in range(depth)
        )
        self.last_film = FiLM(width, width)
        self.last = zeroed(nn.Linear(width, shape.outputs * math.prod(shape.grid)))

    def forward(self, x: Tensor, level: Tensor) -> Tensor:
        embedding = self.embed(level)
        x = self.first(x.flatten(1))
        for film, block in zip(self.films, self.blocks, strict=True):
            x = x + block(silu(film(x, embedding)))
        x = x.tanh()  # saturates, so that separated components get exactly constant outputs
        return self.last(self.last_film(x, embedding)).view(len(x), -1, *self.shape.grid)
