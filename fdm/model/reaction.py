"""A user's drift, which takes one field in their axis order, as a function of batches in ours."""

from collections.abc import Callable, Collection
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from fdm.classes import import_named, require_stored
from fdm.diffusion.drift import require_sound
from fdm.diffusion.process import Process
from fdm.errors import require
from fdm.sampling.noise import Noise
from fdm.sampling.sampler import Sampler
from fdm.space.layout import Layout

PROBED = 256


def _on_batch(function: Callable, layout: Layout, fields: Tensor) -> Tensor:
    function = function.to(fields.device) if isinstance(function, nn.Module) else function
    found, wanted = torch.vmap(function)(layout.to_file(fields)), layout.shape()
    require(
        isinstance(found, Tensor) and found.shape[1:] == wanted and found.is_floating_point(),
        f"`drift` must return a field of real numbers, of the shape {wanted} that it is given",
    )
    return layout.from_file(found)


def reaction(
    drift: Any, trust: Collection[str] | None, layout: Layout, process: Process
) -> Callable[[Tensor], Tensor]:
    if isinstance(drift, str):
        require_stored(drift, "drift")
        require(not drift.startswith("fdm."), f"{drift} is not a drift")
        drift = import_named(drift, trust)
    require(
        not Sampler().langevin_steps(process, None),
        "a `drift` needs a clock that is long enough to forget the data",
    )
    batched = partial(_on_batch, drift, layout)
    require_sound(batched, (layout.channels, *layout.grid))
    return batched


def probe(batched: Callable[[Tensor], Tensor], layout: Layout) -> Tensor:
    """A few of its values, by which a checkpoint knows the function again."""
    values = batched(2 * Noise([[0]], rows=8).normal((layout.channels, *layout.grid))).flatten()
    return values.detach()[:: 1 + len(values) // PROBED].clone()
