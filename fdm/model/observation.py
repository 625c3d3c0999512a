"""Measured values and their noise, checked and brought to units of that noise."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fdm.errors import require
from fdm.posterior.operators import Points
from fdm.space.layout import squeezed
from fdm.space.marginal import Marginal


@dataclass(frozen=True)
class Correlated:
    """Noise with this covariance matrix between the flattened values, in their units squared."""

    covariance: Any


def numbers(values: Any) -> np.ndarray:
    """A masked value is NaN, and never a number."""
    values = values.numpy(force=True) if isinstance(values, Tensor) else values
    return np.ma.filled(np.ma.array(values, float), np.nan)


class Errors:
    """The noise on those values that are `seen`. Its root L is a vector, or a triangular matrix."""

    def __init__(self, noise: Any, seen: np.ndarray) -> None:
        require(noise is not None, "give `noise`, the observed values' standard deviation")
        self.shape, self.places = seen.shape, torch.from_numpy(np.flatnonzero(seen))
        if isinstance(noise, Correlated):
            self.root = self._factor(numbers(noise.covariance), seen.ravel())
            return
        noise = numbers(noise)
        require(
            noise.size == 1 or squeezed(noise.shape) == squeezed(seen.shape),
            f"the noise has shape {noise.shape}; give one number, or one for each of the observed "
            f"values, {seen.shape}",
        )
        noise = np.resize(noise, seen.shape)[seen]
        require(
            np.all((noise > 0) & (noise < math.inf)),
            f"the noise is {noise.min():g}; it must be a positive standard deviation, in the units "
            "of the observed values",
        )
        self.root = torch.from_numpy(noise)

    @staticmethod
    def _factor(covariance: np.ndarray, seen: np.ndarray) -> Tensor:
        """It is that of all values, or of those that are seen."""
        require(
            covariance.shape in ((len(seen),) * 2, (seen.sum(),) * 2),
            f"the noise's covariance has shape {covariance.shape}, for {len(seen)} values",
        )
        whole = len(covariance) == len(seen)
        block = torch.from_numpy(covariance[np.ix_(seen, seen)] if whole else covariance)
        root, failed = torch.linalg.cholesky_ex(block)
        require(
            not failed and (block - block.T).abs().max() <= 1e-6 * block.abs().max(),
            "the noise's covariance must be symmetric and positive definite",
        )
        return root

    def whiten(self, values: Tensor) -> Tensor:
        """(n, *shape) to L^-1 times the seen values, (n, seen)."""
        seen = values.reshape(len(values), -1)[:, self.places.to(values.device)]
        if self.root.ndim == 1:
            return seen / self.root.to(seen)
        return torch.linalg.solve_triangular(self.root.to(seen), seen.T, upper=False).T

    def added(self, values: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """One case's values as they would be measured: noisy, and NaN where they are not seen."""
        normal, noisy = rng.standard_normal(len(self.places)), np.full(values.size, np.nan)
        root, places = self.root.numpy(), self.places.numpy()
        noisy[places] = values.ravel()[places] + (
            root * normal if root.ndim == 1 else root @ normal
        )
        return noisy.reshape(self.shape)


class Observation:
    """`observed` = operator(field) + noise, wherever `observed` is not NaN."""

    def __init__(self, observed: Any, noise: Any, operator: Any) -> None:
        values = numbers(observed)
        require(not np.isinf(values).any(), "an observed value is infinite; NaN marks a gap")
        require(not np.isnan(values).all(), "nothing is observed: every value is NaN or dead")
        self.operator, self.errors = operator, Errors(noise, ~np.isnan(values))
        self.values = self.errors.whiten(torch.from_numpy(values)[None])[0]

    @property
    def is_pointwise(self) -> bool:
        """Each value is one channel at one place, with noise of its own."""
        return isinstance(self.operator, Points | None) and self.errors.root.ndim == 1

    def as_scores(self, marginals: list[Marginal | None], channels: Tensor) -> "Observation":
        """The same of the scores, in which it is linear. `channels` has that of each value."""
        errors, found = (
            self.errors,
            torch.full((2, math.prod(self.errors.shape)), torch.nan).double(),
        )
        values, noise = self.values * errors.root, errors.root.clone()
        for channel, marginal in enumerate(marginals):
            if marginal and (chosen := channels[errors.places] == channel).any():
                for rows in chosen.nonzero()[:, 0].split(2**14):
                    pair = (one[rows].to(marginal.values) for one in (values, noise))
                    values[rows], noise[rows] = (one.cpu() for one in marginal.measured(*pair))
        found[:, errors.places] = torch.stack([values, noise])
        values, noise = found.view(2, *errors.shape)
        return Observation(values, noise, self.operator)


def several(operator: Any, **arguments: Any) -> list[dict[str, Any]]:
    """A list of operators takes a list of each other argument, or one number for all."""
    if not isinstance(operator, list | tuple):
        return [{"operator": operator, **arguments}]
    for name, value in arguments.items():
        listed = isinstance(value, list | tuple)
        require(
            len(value) == len(operator) > 0 if listed else np.ndim(value) == 0,
            f"there are {len(operator)} operators, so `{name}` must be a list of as many",
        )
        arguments[name] = value if listed else [value] * len(operator)
    rows = zip(operator, *arguments.values(), strict=True)
    return [dict(zip(["operator", *arguments], row, strict=True)) for row in rows]
