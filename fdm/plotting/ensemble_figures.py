"""Figures of posterior ensembles."""

import numpy as np
from matplotlib.figure import Figure

from fdm.evaluation.ensembles import Case, profile
from fdm.plotting.figures import colours, literal, mark, panels, plane, quantity, show
from fdm.space.layout import Layout


def cases(found: list[Case], layout: Layout, given_title: str, shared: bool) -> Figure:
    """The panels of the paper's Figure 2, for the first channel.

    `shared` says that what was given has the truth's units, and so gets its colour scale.
    """
    titles = ["truth", given_title, "mean", "draw 1", "draw 2", "|error|", "deviation"]
    figure, grid = panels(len(found), len(titles), 1.95, 1.8)
    for row, case in zip(grid, found, strict=True):
        style, error = colours(case.truth[0], layout), abs(case.mean - case.truth)
        if layout.picture == "mask":
            style = {"cmap": "RdGy", "vmin": -0.1, "vmax": 0.1}
        top = max(np.nanquantile(error[0], 0.995), np.nanmax(case.deviation[0]))
        sizes = {"cmap": "magma", "vmin": 0, "vmax": top}
        fields = [case.truth, case.given, case.mean, *case.draws[:2], error, case.deviation]
        for column, (axes, title, field) in enumerate(zip(row, titles, fields, strict=True)):
            if field is None:
                axes.set_axis_off()
                continue
            own = colours(field[0], layout) if column == 1 and not shared else style
            title = title if case is found[0] else ""
            image = show(axes, plane(field[0], layout), title, **(sizes if column > 4 else own))
            mark(axes, layout)
            axes.label_outer()
            if column in (4, 6):
                figure.colorbar(image, ax=axes, shrink=0.85)
    return figure


def profiles(found: list[Case], layout: Layout) -> Figure:
    """Credible bands along the depth axis, through the middle of the field."""
    upright, axis = len(layout.axes) > 1, layout.axes[layout.depth_axis]
    figure, grid = panels(1, len(found), 3.2, 4.5) if upright else panels(len(found), 1, 10, 2.2)
    for axes, case in zip(grid.flat, found, strict=True):
        size = case.profiles.shape[1]
        place = axis.positions(size) if axis.coordinates else np.arange(size)
        fill = axes.fill_betweenx if upright else axes.fill_between
        for level, alpha in (0.9, 0.25), (0.5, 0.4):
            ends = np.quantile(
                case.profiles, [(1 - level) / 2, (1 + level) / 2], 0, method="weibull"
            )
            fill(place, *ends, color="tab:blue", alpha=alpha, linewidth=0, label=f"{level:.0%}")
        truth = profile(case.truth[None], layout.depth_axis)[0]
        for line, name, colour in (
            (truth, "truth", "black"),
            (case.profiles.mean(0), "mean", "tab:blue"),
        ):
            axes.plot(
                *((line, place) if upright else (place, line)),
                color=colour,
                linewidth=1,
                label=name,
            )
        labels = [literal(f"{axis.name} ({axis.units or 'cells'})"), quantity(layout, 0)]
        axes.set(xlabel=labels[upright], ylabel=labels[not upright])
        axes.yaxis.set_inverted(upright)
    grid[0, 0].legend(fontsize="small")
    return figure


def ranks(histogram: list[float]) -> Figure:
    figure, grid = panels(1, 1, 5.5, 3)
    edges = np.linspace(0, 1, len(histogram) + 1)
    grid[0, 0].stairs(np.multiply(histogram, len(histogram)), edges, fill=True)
    grid[0, 0].axhline(1, color="black", linestyle="--", label="calibrated")
    grid[0, 0].set(xlabel="rank of the truth among the members", ylabel="density")
    grid[0, 0].legend()
    return figure
