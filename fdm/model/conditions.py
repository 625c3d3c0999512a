"""Conditions at sampling time: fields, numbers or labels, and one case or a stack."""

import math
import warnings
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fdm.errors import FdmError, require
from fdm.io.array import Array, Rows
from fdm.io.conform import conform
from fdm.io.readers import Input
from fdm.io.scan import CHUNK
from fdm.io.unpack import unpacked
from fdm.model.extent import Extent
from fdm.model.prior import Prior
from fdm.model.whole import normalized_conditions
from fdm.sampling.windows import Windows
from fdm.space import numbers
from fdm.space.axis import Axis
from fdm.space.familiar import strangeness
from fdm.space.layout import Layout

ODD_SIZE = 20
STRANGE = 0.05  # a share of the cases or windows that chance does not reach


def open_conditions(condition: Any, layout: Layout) -> list[Array]:
    """A word is a label if the model has labels and no file has that name."""
    names = [name for name, _ in layout.variables]
    is_file = isinstance(condition, str | Path) and Path(condition).exists()
    literal = isinstance(condition, str | int | float | list | tuple | np.ndarray) and not is_file
    if literal and any(map(layout.labels, names)):
        cells = np.array(condition, object)
        cells = cells[..., None] if len(names) == 1 else cells
        require(cells.shape[-1:] == (len(names),), f"give a value for each of {', '.join(names)}")
        condition = dict(zip(names, np.moveaxis(cells, -1, 0), strict=True))
    if not isinstance(condition, dict):
        return Input.of(condition).open(names)
    require(set(condition) == set(names), f"the condition must name {', '.join(names)}")
    parts = np.broadcast_arrays(*(np.array(condition[name], object) for name in names))
    return [_column(name, part, layout) for name, part in zip(names, parts, strict=True)]


def _column(name: str, cells: np.ndarray, layout: Layout) -> Array:
    text = [f"{one:g}" if isinstance(one, float) else str(one) for one in cells.flat]
    try:
        values = np.reshape(text, cells.shape) if layout.labels(name) else cells.astype(float)
    except ValueError as error:
        raise FdmError(f"the condition {name} must be a number, and not {text[0]}") from error
    return replace(Input(values).open()[0], name=name)


@dataclass
class Conditions:
    """`axis` counts the cases if they are a stack. `read` gives those of some cases."""

    axis: Axis | None = None
    read: Callable[[np.ndarray], Tensor | None] = lambda cases: None
    warning: str = ""


def _warning(model: Prior, normalized: Iterable[Tensor]) -> str:
    """For normalised conditions, or their windows, that the model has no experience of."""
    familiar, squares, strange = model.statistics.familiar, list[float](), list[bool]()
    for x in normalized:
        squares += x.square().flatten(1).mean(1).tolist()
        if familiar:
            strange += (strangeness(familiar, model.space.basis, x) > 1).tolist()
    if not 1 / ODD_SIZE < (size := math.sqrt(np.mean(squares or [1]))) < ODD_SIZE:
        return f"the condition is {size:.2g} times the usual size; check its units"
    if (share := np.mean(strange or [False])) <= STRANGE:
        return ""
    part = f"{share:.0%} of " * bool(share < 1)
    return (
        f"{part}the condition is unlike any in training, by its amplitude or its spectrum, so the "
        "ensemble may be wrong and too narrow; train on pairs like it"
    )


def read_conditions(model: Prior, condition: Any, extent: Extent | None = None) -> Conditions:
    layout = (extent or model).condition_layout
    if layout is None:
        require(condition is None, "this model was not trained on pairs; leave out `condition`")
        return Conditions()
    require(
        condition is not None,
        f"this model was trained on pairs and needs `condition`, of shape {layout.shape()}",
    )
    layout = layout.named_as((extent or model).layout)
    arrays = conform(open_conditions(condition, layout), layout)
    shape = layout.shape() if len(arrays) == 1 else layout.grid
    stacked = len(arrays[0].shape) > len(shape)
    require(
        arrays[0].shape[stacked:] == shape,
        f"the condition has shape {arrays[0].shape}; give {shape}, or a stack of those",
    )
    arrays = unpacked(
        [one if stacked else one.arranged([None, *range(len(shape))]) for one in arrays]
    )
    rows = Rows(arrays, layout, np.arange(arrays[0].shape[0]))

    def read(cases: np.ndarray) -> Tensor:
        values = torch.from_numpy(rows[cases if stacked else np.zeros(1, int)])
        needed = ... if extent else (model.space.condition_scale > 0).cpu()
        require(values.isfinite()[:, needed].all(), "the condition has missing or infinite values")
        return values

    def normalized() -> Iterator[Tensor]:
        for case in torch.arange(len(rows)).split(max(1, CHUNK // layout.size)):
            values = read(case.numpy())
            if model.space.columns:
                numbers.check(model.space.columns, values)
            elif extent:
                x, patch = normalized_conditions(model, values), model.layout.grid
                sizes = tuple(map(max, x.shape[2:], patch))
                yield from (one.crop(x) for one in Windows.batches(len(x), sizes, patch, 256))
            else:
                yield torch.from_numpy(model.space.normalized(values))

    if warning := _warning(model, normalized()):
        warnings.warn(warning, stacklevel=2)
    return Conditions(arrays[0].axes[0] if stacked else None, read, warning)
