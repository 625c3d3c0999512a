"""Vary the examples of a short series, which holds few independent cases however many it has.

Each example is turned a little towards another, which keeps the covariance. The network is told by
how much, so this slows its memorising and does not reach the samples (Karras et al., "Elucidating
the design space of diffusion-based generative models"). Its detail is also scaled, as Student's t
is for so few cases. That does reach them: later periods differ more than the known ones do.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor

UNTURNED = 0.25  # the share of the examples
LEADING = 0.01  # of the largest variance: such modes hold the days and seasons, which do repeat


def turned(
    y: Tensor, c: Tensor, independent: float, normal: Callable[..., Tensor]
) -> tuple[Tensor, Tensor]:
    """Whitened examples, and from 0 to 1 how far each was turned."""
    draws = normal(3, len(y)).view(3, -1, *[1] * c.ndim)
    turn = ((torch.special.ndtr(draws[0]) - UNTURNED) / (1 - UNTURNED)).clamp(min=0)
    angle = math.pi / 4 * turn * draws[1].sign()
    size = draws[2] / math.sqrt(2 * independent) + 1 / independent
    detail = 1 / (1 + c / (LEADING * c.max()))
    return (angle.cos() * y + angle.sin() * y.roll(1, 0)) * (size * detail).exp(), turn.flatten()
