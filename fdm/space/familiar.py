"""Whether a condition is like those that were trained on, by its spectrum along each axis."""

import torch
from torch import Tensor

from fdm.diffusion.basis import Basis

OCTAVES = 5
EXAMPLES_PER_TRAIT = 8
FAR = 2.0  # times the squared distance that 99 of 100 training conditions stay within


def _traits(basis: Basis, x: Tensor) -> Tensor:
    """The log power of each channel in each octave of each axis."""
    power, found = basis.analyze(x).double().square(), []
    for axis in range(2, x.ndim):
        along, size = power.movedim(axis, 2).reshape(*x.shape[:2], x.shape[axis], -1), x.shape[axis]
        edges = sorted({size >> k for k in range(1, OCTAVES)} - {0})
        found += [part.sum((2, 3)) for part in along.tensor_split(edges, 2)]
    return (torch.cat(found, 1) + 1e-4).log()  # of unit variance; a smaller share is no trait


def fit_familiar(basis: Basis, x: Tensor) -> dict | None:
    """From normalised conditions (example, channel, *grid), if there are enough."""
    traits = _traits(basis, x)
    if len(traits) < EXAMPLES_PER_TRAIT * traits.shape[1]:
        return None
    values, vectors = torch.linalg.eigh(torch.atleast_2d(traits.T.cov()))
    found = {"mean": traits.mean(0), "whitening": vectors / (values + 0.01).sqrt()}
    limit = FAR * strangeness(found, basis, x).quantile(0.99).clamp(min=traits.shape[1])
    return found | {"whitening": (found["whitening"] / limit.sqrt()).contiguous()}


def strangeness(familiar: dict, basis: Basis, x: Tensor) -> Tensor:
    """Above 1, a condition is unlike training's."""
    return ((_traits(basis, x.cpu()) - familiar["mean"]) @ familiar["whitening"]).square().sum(1)
