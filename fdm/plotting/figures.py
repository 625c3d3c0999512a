"""Figures of fields with axes (example, channel, *grid). A volume is shown by its middle slice."""

import io
import math
from pathlib import Path

import numpy as np
import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.image import AxesImage
from matplotlib.ticker import MaxNLocator

from fdm.diffusion.basis import Basis
from fdm.io.files import replacing
from fdm.space.axis import Axis
from fdm.space.gaps import filled
from fdm.space.layout import Layout

MAX_CHANNELS = 4
MAX_SHEET = 256
COLOURS = {"data": "black", "fdm": "tab:blue", "Gaussian fit": "tab:orange"}


def panels(rows: int, columns: int, width: float, height: float) -> tuple[Figure, np.ndarray]:
    figure = Figure(figsize=(columns * width, rows * height), layout="constrained")
    return figure, figure.subplots(rows, columns, squeeze=False)


def png(figure: Figure) -> bytes:
    content = io.BytesIO()
    figure.savefig(content, format="png", dpi=100)
    return content.getvalue()


def save(figure: Figure, path: Path) -> None:
    with replacing(path) as temporary:
        temporary.write_bytes(png(figure))


def literal(text: str) -> str:
    """Users' labels must not be read as mathtext."""
    return text.replace("$", r"\$")


def quantity(layout: Layout, channel: int) -> str:
    name, units = layout.variables[min(channel, len(layout.variables) - 1)]
    name = layout.channel_name(channel) if layout.channels > 1 else name.replace("samples", "value")
    return literal(f"{name} ({units})" if units else name)


def channels(layout: Layout) -> range:
    return range(min(layout.channels, MAX_CHANNELS))


def upright(layout: Layout) -> list[tuple[int, bool]]:
    """The axes down and across a picture, and whether each is reversed: north up, depth down."""
    roles, count = [axis.role for axis in layout.axes], len(layout.axes)
    shown = [0, count - 1] if layout.depth_axis == 0 else [1, 0]
    if "X" in roles and "Y" in roles and layout.axes[roles.index("Y")].coordinates:
        shown = [roles.index("Y"), roles.index("X")]
    elif roles[shown[1]] == "Z":
        shown.reverse()

    def against(axis: Axis, down: bool) -> bool:
        rises = (
            axis.role == "Y"
            or axis.attrs.get("positive") == "up"
            or axis.stem in ("height", "altitude")
        )
        return bool(axis.role and axis.coordinates) and (axis.known[-1] < axis.known[0]) != (
            down and rises
        )

    return [(k, against(layout.axes[k], k == shown[0])) for k in shown]


def plane(fields: np.ndarray, layout: Layout) -> np.ndarray:
    """(..., *grid) to (..., row, column)."""
    shown, count = upright(layout), len(layout.axes)
    fields = np.moveaxis(fields, [k - count for k, _ in shown], [-2, -1])
    fields = fields[..., fields.shape[-3] // 2, :, :] if count == 3 else fields
    return np.flip(fields, tuple(side - 2 for side, (_, reverse) in enumerate(shown) if reverse))


def pixel(fractions: np.ndarray, axis: Axis, size: int, reverse: bool) -> np.ndarray:
    """Where fractions of the domain lie in a picture of `size` cells."""
    first, last = axis.fractions(size)[[0, -1]]
    places = (fractions - first) / ((last - first) or 1) * (size - 1)
    return size - 1 - places if reverse else places


def mark(axes: Axes, layout: Layout) -> None:
    """Give the picture of one field its coordinates."""
    sides = zip((axes.yaxis, axes.xaxis), upright(layout), axes.images[0].get_size(), strict=True)
    for side, (k, reverse), size in sides:
        if (axis := layout.axes[k]).coordinates and axis.is_ordered:
            low, high = axis.edges
            ticks = np.array([x for x in MaxNLocator(4).tick_values(low, high) if low <= x <= high])
            side.set_ticks(
                pixel(axis.locate(ticks), axis, size, reverse),
                [f"{x:.6g}" for x in ticks],
                size="small",
            )
            side.set_label_text(literal(axis.title), size="small")


def colours(fields: np.ndarray, layout: Layout) -> dict:
    low, high = np.nanquantile(fields, [0.005, 0.995])
    if layout.picture == "seismic":
        return {"cmap": "gray", "vmin": -max(-low, high), "vmax": max(-low, high)}
    return {"cmap": "viridis", "vmin": low, "vmax": high}


def show(axes: Axes, image: np.ndarray, title: str = "", **style: object) -> AxesImage:
    axes.set(xticks=[], yticks=[], title=title, facecolor="#c9b6d9")
    shape = np.clip(image.shape[0] / image.shape[1], 0.25, 4)
    aspect = shape * image.shape[1] / image.shape[0]
    return axes.imshow(image, aspect=aspect, interpolation="nearest", **style)  # type: ignore[arg-type]


def mosaic(images: np.ndarray, columns: int, gap: int = 1) -> np.ndarray:
    rows = math.ceil(len(images) / columns)
    margins = [(0, rows * columns - len(images)), (0, gap), (0, gap)]
    tiles = np.pad(images.astype(float), margins, constant_values=np.nan)
    tiles = tiles.reshape(rows, columns, *tiles.shape[1:]).swapaxes(1, 2)
    whole = tiles.reshape(rows * tiles.shape[1], -1)
    return whole[: len(whole) - gap, : whole.shape[1] - gap]


def ink(fields: np.ndarray, size: int = 96) -> np.ndarray:
    """Masks of signed distances, on a grid fine enough to show their outline."""
    basis = Basis(("cosine", "cosine"))
    grid = [max(size, cells) for cells in fields.shape[-2:]]
    return (basis.synthesize(basis.analyze(torch.tensor(fields)), grid) < 0).numpy()


def draw_many(
    axes: Axes, fields: np.ndarray, layout: Layout, channel: int, scale: np.ndarray
) -> None:
    """Curves on top of each other, or images side by side. `scale` sets the range."""
    fields, scale = fields[:, channel], scale[:, channel]
    if len(layout.axes) == 1:
        axis = layout.axes[0]
        axes.plot(axis.positions(fields.shape[1]), fields.T, linewidth=0.6, alpha=0.8)
        axes.update_datalim(
            [(axis.positions(1)[0], np.nanmin(scale)), (axis.positions(1)[0], np.nanmax(scale))]
        )
        axes.set(xlabel=literal(axis.title), ylabel=quantity(layout, channel))
        return
    images = plane(fields, layout)
    columns = max(
        1, min(len(images), round((len(images) * images.shape[1] / images.shape[2]) ** 0.5))
    )
    if layout.picture == "mask":
        show(axes, mosaic(ink(images), columns, 0), cmap="gray_r").set_interpolation("auto")
    else:
        image = show(axes, mosaic(images, columns), **colours(scale, layout))
        axes.figure.colorbar(image, ax=axes, label=quantity(layout, channel), shrink=0.7)
        for side, (k, reverse) in zip((axes.yaxis, axes.xaxis), upright(layout), strict=True):
            if (axis := layout.axes[k]).coordinates:
                ends = axis.known[[0, -1]][:: -1 if reverse != (side is axes.yaxis) else 1]
                side.set_label_text(
                    literal(f"{axis.title}, {ends[0]:.6g} to {ends[1]:.6g} in each"), size="small"
                )
    axes.set_facecolor("white")


def sheet(fields: np.ndarray, layout: Layout) -> Figure:
    size = max(6.0, math.sqrt(len(fields)) * 0.8) if len(layout.axes) > 1 else 6
    figure, grid = panels(1, len(channels(layout)), size, size if len(layout.axes) > 1 else 4)
    for channel in channels(layout):
        draw_many(grid[0, channel], fields, layout, channel, fields)
    return figure


def side_by_side(sets: dict[str, np.ndarray], layout: Layout) -> Figure:
    """The first set fixes the range of all."""
    figure, grid = panels(len(channels(layout)), len(sets), 4.4, 3.7)
    count, scale = 24 if len(layout.axes) == 1 else 16, next(iter(sets.values()))
    for channel, row in enumerate(grid):
        for axes, (name, fields) in zip(row, sets.items(), strict=True):
            draw_many(axes, fields[:count], layout, channel, scale)
            axes.set_title(name)
    return figure


def spectra(sets: dict[str, np.ndarray], layout: Layout) -> Figure:
    """Mean power against |k|, about the first set's mean field."""
    figure, grid = panels(1, len(channels(layout)), 5.5, 3.6)
    basis, centre = Basis(layout.kinds), torch.tensor(next(iter(sets.values()))).nanmean(0)
    shells = basis.wavenumber(centre.shape[1:]).round().long().flatten().numpy()
    counts = np.bincount(shells)
    used = np.flatnonzero(counts)
    for name, fields in sets.items():
        x = torch.tensor(fields) - centre
        power = basis.analyze(filled(x)).square().mean(0).flatten(1).numpy()
        for channel, axes in enumerate(grid[0]):
            mean = np.bincount(shells, power[channel])[used] / counts[used]
            axes.plot(used + 1, mean, label=name, color=COLOURS.get(name))
            axes.set(xscale="log", yscale="log" if mean.any() else "linear", ylabel="power")
            axes.set(
                xlabel="1 + |k|, in half-periods across the domain", title=quantity(layout, channel)
            )
    grid[0, 0].legend()
    return figure


def moments(sets: dict[str, np.ndarray], layout: Layout) -> Figure:
    """The pointwise mean and standard deviation."""
    curves = len(layout.axes) == 1
    figure, grid = panels(
        len(channels(layout)),
        2 if curves else 2 * len(sets),
        5.5 if curves else 2.2,
        3 if curves else 2.3,
    )
    for channel, row in enumerate(grid):
        for half, (label, method) in zip(
            np.split(row, 2), [("mean", "mean"), ("spread", "std")], strict=True
        ):
            maps = {
                name: getattr(np.ma.masked_invalid(fields[:, channel]), method)(0).filled(np.nan)
                for name, fields in sets.items()
            }
            if curves:
                for name, curve in maps.items():
                    half[0].plot(
                        layout.axes[0].positions(len(curve)),
                        curve,
                        label=name,
                        color=COLOURS.get(name),
                    )
                half[0].set(title=label, ylabel=quantity(layout, channel))
                half[0].legend()
                continue
            limits = {"vmin": np.nanmin([*maps.values()]), "vmax": np.nanmax([*maps.values()])}
            for axes, (name, values) in zip(half, maps.items(), strict=True):
                image = show(axes, plane(values, layout), f"{name}: {label}", **limits)
                mark(axes, layout)
                axes.label_outer()
            figure.colorbar(image, ax=half, shrink=0.7, label=quantity(layout, channel))
    return figure
