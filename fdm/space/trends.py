"""How patches change along an axis of their sections, as amplitude and frequency do with depth.

A network gets the trend at a patch's place as constant channels. They are zero where the place
is not known, which is so for a share of the training patches.
"""

import numpy as np
import torch
from torch import Tensor

from fdm.space.marginal import interpolate

UNKNOWN = 0.15  # the share of training patches whose place is hidden
EXPLAINED = 0.4  # of the variance in one trait, beyond chance
INDEPENDENT = 8  # patches side by side at each place; fewer would make a trend of any section


def _traits(x: Tensor) -> np.ndarray:
    """Each patch's level, log size and log roughness."""
    level = x.mean(tuple(range(2, x.ndim)), keepdim=True)
    changes = [x - level, *(x.diff(dim=axis) for axis in range(2, x.ndim))]
    size, *along = (one.square().flatten(1).mean(1) for one in changes)
    steps = torch.stack(along).mean(0)
    least = 0.01 * size.mean()
    traits = [
        level.flatten(1)[:, 0],
        (size + least).log(),
        ((steps + least) / (size + least)).log(),
    ]
    return torch.stack(traits, 1).double().numpy()


def fit_trends(x: Tensor, corners: np.ndarray) -> list[dict] | None:
    """From scores (patch, channel, *grid), and each one's section and first cell."""
    traits, patch, found = _traits(x), np.array(x.shape[2:]), []
    traits = (traits - traits.mean(0)) / traits.std(0).clip(1e-9)
    tiles = np.unique(corners // [1, *patch], axis=0)
    for axis, places in enumerate(corners[:, 1:].T):
        count = len(tiles) / len(np.unique(tiles[:, axis + 1]))
        if count < INDEPENDENT or np.ptp(places) < patch[axis]:
            continue
        knots = np.linspace(places.min(), places.max(), 2 * np.ptp(places) // patch[axis] + 1)
        step = knots[1] - knots[0]
        weights = (1 - abs(places - knots[:, None]) / step).clip(1e-6)
        table = weights @ traits / weights.sum(1, keepdims=True)
        left = (traits - weights.T @ table).var(0) * count / (count - 1)
        if (1 - left[traits.any(0)]).max(initial=0) > EXPLAINED:
            table = np.c_[np.ones(len(knots)), np.linspace(-1, 1, len(knots)), table]
            found.append({"axis": axis, "knots": torch.tensor(knots), "table": torch.tensor(table)})
    return found or None


def features(trends: list[dict], corners: Tensor) -> Tensor:
    """(patch, feature) from (patch, axis), which may be NaN. Past its ends a trend stays level."""
    found = []
    for trend in trends:
        knots, table = (trend[name].to(corners.device) for name in ("knots", "table"))
        places = corners[:, trend["axis"]].double().clamp(knots[0], knots[-1])
        found += [interpolate(places, knots, column) for column in table.T]
    return torch.stack(found, 1).nan_to_num().float()
