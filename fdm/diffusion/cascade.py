"""A wide band in stages, each with a network of its own.

At a high clock the fine modes are forgotten, so a coarse grid holds all that is known. At a low one
the coarse modes are known, so what is left is local: a convolutional network learns it on crops,
and then runs on the whole grid.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from fdm.diffusion.basis import block_means, centres, corner, functions, resize
from fdm.diffusion.instant import Instant
from fdm.diffusion.process import Process, Steering
from fdm.diffusion.steering import LearnedSteering, Shape

CROP = {2: 32, 3: 16}  # cells on an axis, by the number of axes; one axis never needs stages
MARGIN = 4  # cells past each edge, where the series wraps around or is mirrored
UNIT = 8  # cells; the network halves a crop at most three times


class Detail(LearnedSteering):
    """A stage that trains on crops. Its network must take any grid of whole units."""

    crops = 4  # filtering a whole field costs more than a crop's pass through the network

    def shape(self, inputs: int) -> Shape:
        self.padded = [UNIT * math.ceil((size + 2 * MARGIN) / UNIT) for size in self.grid]
        self.crop = tuple(min(size, CROP[len(self.grid)]) for size in self.padded)
        axes = zip(self.basis.kinds, self.band, self.grid, self.padded, strict=True)
        for axis, (kind, modes, size, cells) in enumerate(axes):
            points = (centres(cells) * cells - MARGIN) / size
            outside = ((points < 0) | (points > 1)) & (kind != "fourier")
            rows = torch.cat([functions(kind, modes, points), outside[:, None]], 1)
            self.register_buffer(f"rows{axis}", rows.float(), persistent=False)
        return replace(
            super().shape(inputs + 1), grid=self.crop, periodic=(False,) * len(self.crop)
        )

    def _cells(self, x: Tensor, places: Tensor | None = None) -> Tensor:
        """Coefficients to the padded grid, or to one crop for each of the `places` in [0, 1).

        A first channel is added, which marks the cells past an edge.
        """
        outside = x.new_zeros(len(x), 1)
        for axis, size in enumerate(self.crop):
            rows = self.get_buffer(f"rows{axis}")[None]
            if places is not None:
                first = (places[:, axis, None] * (rows.shape[1] - size + 1)).long()
                rows = rows[0, first + torch.arange(size, device=x.device)]
            x = x.movedim(2, -1)
            x = (x.flatten(1, -2) @ rows[..., :-1].mT).unflatten(1, x.shape[1:-1])
            outside = torch.maximum(outside[..., None], rows[:, None, :, -1]).flatten(1)
        return torch.cat([outside.view_as(x[:, :1]), x], 1)

    def on_grid(self, x: Tensor, now: Instant, bf16: bool) -> Tensor:
        inner: tuple = (..., *(slice(MARGIN, MARGIN + size) for size in self.grid))
        return self.run(self._cells(x), now, bf16)[inner]

    def loss(
        self,
        y: Tensor,
        tau: Tensor,
        eps: Tensor,
        context: Tensor | None,
        total: Callable | None,
        bf16: bool,
    ) -> Tensor:
        """The process's loss, with each mode's weight moved to the nearest mode of a crop."""
        z, target = (now := Instant(self.process, tau)).bridge(y, eps)
        (x, gaussian), gain = self.inputs(z, now, context), self.gain(now)
        both, axes = torch.cat([x, (target - gaussian) / gain], 1), len(self.crop)
        places = torch.rand(self.crops, len(y), axes, device=y.device)
        x, target = torch.cat([self._cells(both, one) for one in places]).tensor_split(
            [-y.shape[1]], 1
        )
        error = self.basis.analyze(self.run(x, now, bf16) - target).unflatten(0, (self.crops, -1))
        weight = block_means(resize(now.loss_weights * gain**2, self.grid), self.crop)
        return (weight * error**2).flatten(2).sum(2).flatten()


class Cascade(nn.Module):
    """Each clock goes to the coarsest stage whose band holds all that is not forgotten."""

    stages: Any
    gaussians = None  # only the first stage has them

    def __init__(self, process: Process, stages: list[LearnedSteering]) -> None:
        super().__init__()
        self.process, self.stages = process, nn.ModuleList(stages)

    def bind(self, context: Tensor | None = None, *, bf16: bool = False) -> Steering:
        def steering(z: Tensor, tau: float) -> Tensor:
            stage = next(
                (one for one in self.stages if tau >= one.process.tau_min), self.stages[-1]
            )
            low = corner(stage.band)
            force = Instant(self.process, tau).gaussian(z)
            force[low] = stage.bind(context if context is None else context[low], bf16=bf16)(
                z[low], tau
            )
            return force

        return steering
