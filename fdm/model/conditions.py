"""Conditions at sampling time: fields, numbers or labels, and one case or a stack."""

import math
import warnings
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fdm.errors import FdmError, require
from fdm.io.array import Array, Rows
from fdm.io.conform import conform
from fdm.io.readers import Input
from fdm.io.unpack import unpacked
from fdm.model.prior import Prior
from fdm.space import numbers
from fdm.space.axis import Axis
from fdm.space.layout import Layout

ODD_SIZE = 20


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


def read_conditions(
    model: Prior, condition: Any
) -> tuple[Axis | None, Callable[[np.ndarray], Tensor | None]]:
    """The axis of cases if there is a stack of conditions, and a reader of given cases."""
    layout = model.condition_layout
    if layout is None:
        require(condition is None, "this model was not trained on pairs; leave out `condition`")
        return None, lambda cases: None
    require(
        condition is not None,
        f"this model was trained on pairs and needs `condition`, of shape {layout.shape()}",
    )
    # A condition's axis that has no name is the field's.
    pairs = zip(layout.axes, model.layout.axes, strict=True)
    layout = replace(
        layout,
        axes=[
            own if own.name else replace(own, name=of.name * (own.size > 1)) for own, of in pairs
        ],
    )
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
        needed = (model.space.condition_scale > 0).cpu()
        require(values.isfinite()[:, needed].all(), "the condition has missing or infinite values")
        if model.space.columns:
            numbers.check(model.space.columns, values)
            return values
        size = math.sqrt(np.mean(model.space.normalized(values) ** 2))
        if not 1 / ODD_SIZE < size < ODD_SIZE:
            warnings.warn(
                f"the condition is {size:.2g} times the usual size; check its units",
                stacklevel=2,
            )
        return values

    return arrays[0].axes[0] if stacked else None, read
