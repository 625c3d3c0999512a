"""Pictures of an ensemble's summaries: a row for each case and channel."""

import itertools

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from fdm.io.output import Output
from fdm.plotting.figures import (
    channels,
    literal,
    mark,
    panels,
    pixel,
    plane,
    quantity,
    show,
    upright,
)
from fdm.space.layout import Layout


def summaries(fields: np.ndarray, output: Output, points: list[np.ndarray]) -> Figure:
    """`points` are each case's stations, as fractions of the domain."""
    layout, names, titles = output.layout, output.leading[-1].labels or [], _titles(output)
    fields = fields.reshape(-1, len(names), *fields.shape[1:])
    rows, curves = [*itertools.product(range(len(fields)), channels(layout))], len(layout.axes) == 1
    groups = [[k for k, name in enumerate(names) if (name == "std") == wanted] for wanted in (0, 1)]
    groups = [one for one in groups if one]
    figure, grid = panels(len(rows), len(groups if curves else names), 4.6, 3.2)
    for row, (case, channel) in zip(grid, rows, strict=True):
        label, shown = quantity(layout, channel), fields[case, :, channel]
        for number, group in enumerate(groups):
            if curves:
                axis = layout.axes[0]
                row[number].plot(axis.positions(shown.shape[1]), shown[group].T)
                row[number].legend([names[k] for k in group])
                row[number].set(xlabel=literal(axis.title), ylabel=label, title=titles[case])
                continue
            style = {"vmin": np.nanmin(shown[group]), "vmax": np.nanmax(shown[group])}
            style["cmap"] = "magma" if names[group[0]] == "std" else "viridis"
            for k in group:
                image = show(row[k], plane(shown[k], layout), f"{names[k]} {titles[case]}", **style)
                figure.colorbar(image, ax=row[k], label=label, shrink=0.8)
                mark(row[k], layout)
                if points:
                    _dots(row[k], points[case], layout)
    return figure


def _dots(axes: Axes, points: np.ndarray, layout: Layout) -> None:
    sides = zip(upright(layout), axes.images[0].get_size(), strict=True)
    y, x = (pixel(points[:, k], layout.axes[k], size, reverse) for (k, reverse), size in sides)
    axes.scatter(x, y, 14, "white", edgecolors="black", linewidths=0.6)


def _titles(output: Output) -> list[str]:
    if len(output.leading) == 1:
        return [""]
    import xarray

    found = xarray.decode_cf(output.coordinates())
    name = next(iter(output.axes))
    values = found.indexes[name] if name in found.indexes else range(output.shape[0])
    return [literal(f"at {name} {value}") for value in values]
