"""What a model that was trained on simulations knows of its values."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fdm.errors import require
from fdm.io.stations import Stations
from fdm.model.measured import Placing
from fdm.model.observation import Correlated, Errors
from fdm.space.layout import Layout, squeezed
from fdm.space.ridge import Ridge


@dataclass(frozen=True)
class Instrument:
    """Values of this shape, with noise of this root, to the condition: scale times the ridge."""

    name: str
    shape: tuple[int, ...]
    root: Tensor
    ridge: Ridge
    scale: Tensor

    @classmethod
    def from_dict(cls, stored: dict) -> "Instrument":
        return replace(cls(**stored), ridge=Ridge(**stored["ridge"]))

    @property
    def noise(self) -> Any:
        root = self.root.numpy()
        return root.reshape(self.shape) if root.ndim == 1 else Correlated(root @ root.T)

    def condition(self, observed: Any, noise: Any, layout: Layout) -> np.ndarray:
        """For one set of values, or for a stack of them."""
        require(not isinstance(observed, Stations), f"this model takes the values of {self.name}")
        placing, seen = Placing(layout, layout.grid, self), np.ones(self.shape, bool)
        values = placing(placing.open(observed))[1]
        if noise is not None and not isinstance(noise, Correlated):
            noise = placing(placing.open(noise))[1]
        one = squeezed(values.shape) == squeezed(self.shape) and values.ndim <= max(
            1, len(self.shape)
        )
        require(
            one or squeezed(values.shape[1:]) == squeezed(self.shape),
            f"the observed values have shape {values.shape}; this model was trained on those of "
            f"{self.name}, {self.shape}",
        )
        require(
            np.isfinite(values).all(),
            "this model needs every value that it was trained on; for gaps, train a prior without "
            "`operator`, and give that at sampling",
        )
        errors = Errors(self.noise if noise is None else noise, seen)
        require(
            errors.root.shape == self.root.shape
            and torch.allclose(errors.root, self.root, 1e-3, 0),
            "this model was trained for another `noise`; leave it out",
        )
        whitened = errors.whiten(torch.from_numpy(values).reshape(-1, *self.shape))
        fields = (self.scale * self.ridge(whitened)).view(-1, layout.channels, *layout.grid)
        return layout.to_file(fields.numpy())[0 if one else ...]
