"""Draw an ensemble into a file."""

import math
from collections.abc import Iterable
from contextlib import closing
from pathlib import Path

import numpy as np

from fdm.errors import require
from fdm.io import writers
from fdm.io.segy_writer import paths_of
from fdm.model.ensemble import Ensemble
from fdm.model.model import Model


def write(path: str | Path, model: Model, ensemble: Ensemble, inputs: Iterable = ()) -> None:
    """Stream `model.stream(...)` to a .npy, .h5, .nc, .zarr, .csv, .sgy or .png file.

    Neither the model's own data nor any of the `inputs` is ever replaced.
    """
    require(isinstance(ensemble, Ensemble), "`ensemble` must come from model.stream")
    output = ensemble.output
    inputs = [*inputs, output.like and output.like.path]
    path = model.output(path, inputs)
    for one in paths_of(path, output):
        model.output(one, inputs)
    if path.suffix.lower() != ".png":
        with closing(ensemble.with_progress()) as batches:  # the bar ends before any error shows
            writers.write(path, batches, output)
        return
    from fdm.plotting import figures, maps  # matplotlib takes half a second

    require(
        math.prod(axis.size for axis in output.leading) <= figures.MAX_SHEET,
        f"a picture holds at most {figures.MAX_SHEET} fields; lower `num`, or write .nc",
    )
    fields = model.layout.from_file(np.concatenate([*ensemble.with_progress()]))
    if output.leading[-1].labels:
        stations = ensemble.observation.points() if ensemble.observation else []
        figures.save(maps.summaries(fields, output, stations), path)
    else:
        figures.save(figures.sheet(fields, output.layout), path)
