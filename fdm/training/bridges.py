"""From a batch to its losses: examples, clocks and noise for each stage of the steering."""

import itertools
import math
from collections.abc import Callable
from functools import partial
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from fdm.data.batches import Batch, Split
from fdm.diffusion.basis import corner
from fdm.diffusion.drift import COLLAPSED, PATHS, collapse
from fdm.errors import require
from fdm.model.prior import Prior
from fdm.sampling.noise import lending
from fdm.space.coarse import coarse_coefficients
from fdm.space.layout import spread_out
from fdm.space.space import Given
from fdm.space.trends import UNKNOWN
from fdm.training.completion import completed, where_known
from fdm.training.variation import turned

PILOT = 64  # examples on which the weights of a drift are tried

Random = Callable[..., Tensor]


def _draws(generator: torch.Generator) -> list[Random]:
    """Normal and uniform numbers."""
    draws = torch.randn, torch.rand
    return [partial(draw, generator=generator, device=generator.device) for draw in draws]


def _cycled(x: Tensor, first: int, count: int) -> Tensor:
    return (x.roll(-first, 0) if first else x)[:count]


class Bridges:
    """A stage's share of a batch is the root of its share of the clocks, so that none starves."""

    def __init__(
        self, model: Prior, times: Literal["log", "uniform"], bf16: bool, train: Split | None
    ) -> None:
        self.model, self.times, self.bf16, process = model, times, bf16, model.process
        inner = [process.quantile(one.process.tau_min, times) for one in model.steering.stages]
        self.ranges = [*itertools.pairwise([1.0, *inner[:-1], 0.0])]
        self.coarse, total = [], len(train) if train else 0
        for stack in train.coarse if train else ():
            grid, total = stack[np.arange(1)].shape[2:], total + len(stack)
            self.coarse.append((clock := process.forgets(grid), len(stack) / total))
            require(
                clock < process.tau_max,
                f"modes that the grid {list(grid)} lacks count at every clock, so its examples "
                "would teach nothing; leave them out",
            )

        self.paths, self.effective = PATHS[1] if model.reaction else 0, list[Tensor]()
        if model.reaction and train:
            self.paths = self._enough_paths(train[spread_out(len(train), PILOT), True, 0])

    @torch.no_grad()
    def _enough_paths(self, batch: Batch) -> int:
        device = self.model.device
        fields, conditions = (x if x is None else torch.tensor(x, device=device) for x in batch[:2])
        normal, uniform = _draws(torch.Generator(device).manual_seed(0))
        y, given = self.examples(Batch(fields, conditions), False, normal, uniform)
        drift = self.model.drift(given)
        assert drift
        return drift.enough_paths(y, normal)

    def checked_paths(self) -> float:
        """The effective number of a drift's paths for each example, since the last call."""
        effective, self.effective = float(torch.stack(self.effective).mean()), []
        if not effective >= COLLAPSED:
            raise collapse(effective, self.paths)
        return effective

    def examples(
        self, batch: Batch, training: bool, normal: Random, uniform: Random
    ) -> tuple[Tensor, Given]:
        """Whitened, and what the network is told of them."""
        model, space = self.model, self.model.space
        given, corners, turn = space.conditioned(batch.conditions), None, None
        if space.trends and batch.corners is not None:
            hidden = uniform(len(batch.corners), 1) < UNKNOWN
            corners = batch.corners.float().masked_fill(hidden, torch.nan)
        if space.gaps:  # validation must mean the same at every step
            told = space.told(given, corners)
            x = completed(model, batch.fields, told, normal, training, self.bf16)
        y = space.whiten(x if space.gaps else space.encode(batch.fields), given)
        if space.cases and training:
            y, turn = turned(y, model.process.c, space.cases, normal)
        return y, space.told(given, corners, turn)

    def with_coarse(self, y: Tensor, tau: Tensor, coarse: list[Tensor], uniform: Random) -> Tensor:
        """At a clock, all examples are equally likely whose grid holds the modes that count."""
        space, y = self.model.space, y.clone()
        for fields, (clock, share) in zip(coarse, self.coarse, strict=False):
            x = coarse_coefficients(space.basis, space.standard, fields, self.model.layout.grid)
            own = corner([*map(min, fields.shape[2:], y.shape[2:])])
            whitened = (x[own] - space.mean[own]) / space.c[own].sqrt()
            chosen = (tau >= clock) & (uniform(len(y)) < share)
            y[own] = torch.where(chosen.view(-1, *[1] * (y.ndim - 1)), whitened, y[own])
        return y

    def losses(self, steering: Any, batch: Batch, seed: int) -> tuple[Tensor, Tensor]:
        """Each bridge's loss and clock. Any steering but the model's own is in training."""
        model, device = self.model, self.model.device
        generator = torch.Generator(device).manual_seed(seed)
        normal, uniform = _draws(generator)
        training = steering is not model.steering
        whole, given = self.examples(batch, training, normal, uniform)
        total = where_known(model, batch.fields) if model.space.gaps else None
        losses, clocks, used = [], list[Tensor](), 0
        for stage, (high, low) in zip(steering.stages, self.ranges, strict=True):
            count = max(1, math.ceil(len(whole) * (high - low) ** 0.5 / stage.crops))
            band = corner(stage.band)
            rows = partial(_cycled, first=used, count=count)
            strata = torch.arange(count, device=device) + uniform(count)
            tau = model.process.training_clock(low + (high - low) * strata / count, self.times)
            y = rows(whole[band])
            if batch.coarse:
                y = self.with_coarse(y, tau, [*map(rows, batch.coarse)], uniform)
            context = None if given.context is None else rows(given.context[band])
            if drift := model.drift(given):
                y, eps, effective = drift.bridges(y, tau, self.paths, normal)
                self.effective += [effective] * training
            else:
                eps = normal(y.shape)
            with lending(generator):
                losses.append(stage.loss(y, tau, eps, context, total, self.bf16))
            clocks, used = [*clocks, tau.repeat(stage.crops)], used + count
        return torch.cat(losses), torch.cat(clocks)
