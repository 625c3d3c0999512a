"""Conditioning on the noise level."""

import math
from typing import TypeVar

import torch
from torch import Tensor, nn

Layer = TypeVar("Layer", bound=nn.Module)


def zeroed(layer: Layer) -> Layer:
    for parameter in layer.parameters():
        nn.init.zeros_(parameter)
    return layer


class LevelEmbedding(nn.Module):
    """Gaussian Fourier features of the level, and one hidden layer."""

    frequencies: Tensor

    def __init__(self, width: int) -> None:
        super().__init__()
        self.register_buffer("frequencies", 2 * math.pi * torch.randn(16))
        self.linear = nn.Linear(32, width)

    def forward(self, level: Tensor) -> Tensor:
        angle = level[:, None] * self.frequencies
        return nn.functional.silu(self.linear(torch.cat([angle.sin(), angle.cos()], 1)))


class FiLM(nn.Module):
    """Scale and shift each channel by a linear function of the embedding."""

    def __init__(self, embedding: int, channels: int) -> None:
        super().__init__()
        self.linear = zeroed(nn.Linear(embedding, 2 * channels))

    def forward(self, x: Tensor, embedding: Tensor) -> Tensor:
        scale, shift = self.linear(embedding).view(len(x), -1, *[1] * (x.ndim - 2)).chunk(2, 1)
        return torch.addcmul(shift, x, 1 + scale)
