"""The one place where a user's units become whitened coefficients, and back."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from fdm.diffusion.basis import Basis, corner, resize
from fdm.space.layout import Layout
from fdm.space.linear import apply_stencil
from fdm.space.statistics import Statistics


def normalize(fields: Tensor, offset: Tensor, scale: Tensor) -> Tensor:
    """In float64, so that a large offset costs no digits. A constant channel has scale 0."""
    return torch.where(scale > 0, (fields.double() - offset) / scale, 0).float()


@dataclass(frozen=True)
class Given:
    """What a condition contributes: the mean's coefficients, and the network's extra inputs."""

    mean: Tensor
    context: Tensor | None = None


class Space(nn.Module):
    """A field is offset + scale * synthesis(mean + sqrt(c) z)."""

    offset: Tensor
    scale: Tensor
    mean: Tensor
    c: Tensor
    condition_offset: Tensor
    condition_scale: Tensor
    stencil: Tensor

    def __init__(self, layout: Layout, statistics: Statistics) -> None:
        super().__init__()
        self.basis, self.axes = Basis(layout.kinds), layout.axes
        self.modes = tuple(statistics.c.shape[1:])
        self.band = tuple(statistics.data_variance.shape[1:])
        for name in (
            "offset",
            "scale",
            "mean",
            "c",
            "condition_offset",
            "condition_scale",
            "stencil",
        ):
            self.register_buffer(name, getattr(statistics, name), persistent=False)

    @property
    def context_channels(self) -> int:
        if self.condition_offset is None:
            return 0
        return len(self.condition_offset) + (0 if self.stencil is None else len(self.c))

    def given(self, conditions: Tensor | None) -> Given:
        if conditions is None:
            return Given(self.mean[None])
        normalized = normalize(conditions, self.condition_offset, self.condition_scale)
        coefficients = self.basis.analyze(normalized, self.modes)
        if self.stencil is None:
            return Given(self.mean[None], coefficients[corner(self.band)])
        mean = self.mean + resize(
            apply_stencil(self.stencil, resize(coefficients, self.stencil.shape[3:])), self.modes
        )
        return Given(mean, torch.cat([coefficients, mean], 1)[corner(self.band)])

    def normalized(self, condition: Tensor) -> np.ndarray:
        """A condition with the gain that the network sees it at."""
        moved = condition.to(self.c.device)
        return normalize(moved, self.condition_offset, self.condition_scale).cpu().numpy()

    def encode(self, fields: Tensor) -> Tensor:
        """Coefficients of the normalised fields."""
        return self.basis.analyze(normalize(fields, self.offset, self.scale), self.modes)

    def whiten(self, fields: Tensor, given: Given) -> Tensor:
        """The whitened state on the band."""
        band = corner(self.band)
        return (self.encode(fields) - given.mean)[band] / self.c[band].sqrt()

    def decode(self, z: Tensor, given: Given, grid: Sequence[int] | None = None) -> Tensor:
        """Whitened coefficients of all modes to fields in the user's units, in float64.

        Without a `grid`, on the cells from which the basis gets all modes back.
        """
        points = [axis.fractions(size) for axis, size in zip(self.axes, grid or (), strict=False)]
        ends = [(float(one[0]), float(one[-1])) for one in points]
        fields = self.basis.synthesize(given.mean + self.c.sqrt() * z, grid, ends)
        return torch.addcmul(self.offset, self.scale, fields.double())
