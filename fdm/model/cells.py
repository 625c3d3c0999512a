"""What the training data's cells show: a domain, gaps, bounds, categories and a fading size."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from fdm.diffusion.basis import corner
from fdm.errors import require
from fdm.model.settings import Settings
from fdm.space.gaps import smooth_fill
from fdm.space.layout import Layout
from fdm.space.marginal import Marginal, fit_marginal
from fdm.space.space import by_channel

FADING = (
    20.0  # between the deviations of loud cells and quiet ones, of which a boundary has too few
)


def moments(x: Tensor) -> tuple[Tensor, Tensor]:
    """Each channel's mean, and the mean square about it at each cell. NaN counts in neither."""
    axes, known = tuple(range(1, x.ndim - 1)), x.isfinite()
    first = x[0][corner([1] * len(axes))].double().nan_to_num()  # makes a constant's variance 0
    counts, parts = known.sum(0), x.split(max(1, 2**20 // x[0].numel()))
    shifted = torch.as_tensor(sum((part - first).nansum(0) for part in parts))
    offset = first + shifted.sum(axes, keepdim=True) / counts.sum(axes, keepdim=True)
    return offset, sum((part - offset).square().nansum(0) for part in parts) / counts


def channel_scale(square: Tensor) -> Tensor:
    return square.nanmean(tuple(range(1, square.ndim)), keepdim=True).sqrt()


def _for_channel(setting: Any, name: str) -> Any:
    return setting.get(name) if isinstance(setting, dict) else setting


def fit_cells(
    settings: Settings, layout: Layout, x: Tensor, domain: np.ndarray | None
) -> dict[str, Any]:
    """The fields of `Statistics` that say how (example, channel, *grid) becomes scores."""
    names = [layout.channel_name(k) for k in range(layout.channels)]
    for option in "bounds", "categories":
        unknown = (
            set(value) - set(names) if isinstance(value := getattr(settings, option), dict) else ()
        )
        require(
            not unknown,
            f"`{option}` names {', '.join(unknown)}, and the data has {', '.join(names)}",
        )
    require(x.isfinite().transpose(0, 1).flatten(1).any(1).all(), "a channel has no value at all")
    found: dict[str, Any] = {"unit": channel_scale(moments(x)[1])}
    found["domain"] = None if domain is None else torch.from_numpy(domain)
    tables = [
        fit_marginal(
            x[:, k].numpy(),
            name,
            _for_channel(settings.bounds, name),
            _for_channel(settings.categories, name),
        )
        for k, name in enumerate(names)
    ]
    if any(tables):
        found["marginals"] = [one or {} for one in tables]
        x = by_channel([one and Marginal(**one) for one in tables], "encode", x)  # type: ignore[misc]
    offset, square = moments(x)
    found |= {"offset": offset, "scale": channel_scale(square)}
    return found if settings.gain is False else found | _gain(x, found, tables, bool(settings.gain))


def _gain(x: Tensor, found: dict, tables: list, always: bool) -> dict[str, Tensor]:
    """An offset and a scale for each cell, in channels whose deviation fades along the grid."""
    mean = x.nanmean(0, dtype=torch.float64)
    deviation = torch.stack([(part - mean).square().nansum(0) for part in x.split(256)]).sum(0)
    deviation = (deviation / x.isfinite().sum(0)).sqrt()
    common = x.isfinite().sum(0) >= 8  # the mean of fewer would give them away
    moving = (deviation > 1e-6 * mean.abs()) & common
    offset, scale = (found[name].expand_as(mean).clone() for name in ("offset", "scale"))
    fading = False
    for k, table in enumerate(tables):
        if moving[k].sum() < 4 or (table and table["exact"].any()):
            continue
        low, high = np.quantile(deviation[k][moving[k]].numpy(), [0.2, 0.9])
        if always or high > FADING * low:
            fading, cell = True, (None, slice(k, k + 1))
            offset[k] = smooth_fill(mean[cell], common[cell])
            scale[k] = smooth_fill(deviation[cell].log(), moving[cell]).exp()
    return {"offset": offset, "scale": scale} if fading else {}
