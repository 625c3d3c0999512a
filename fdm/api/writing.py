"""Draw an ensemble into a file."""

import math
from collections.abc import Iterable
from contextlib import closing
from pathlib import Path

import numpy as np

from fdm.errors import require
from fdm.io import writers
from fdm.model.model import Ensemble, Model


def write(path: str | Path, model: Model, ensemble: Ensemble, inputs: Iterable = ()) -> None:
    """Stream `model.stream(...)` to a .npy, .h5, .nc, .csv or .png file.

    Neither the model's own data nor any of the `inputs` is ever replaced.
    """
    require(isinstance(ensemble, Ensemble), "`ensemble` must come from model.stream")
    path, layout = model.output(path, inputs), model.layout
    if path.suffix.lower() != ".png":
        with closing(ensemble.with_progress()) as batches:  # the bar ends before any error shows
            writers.write(path, batches, ensemble.leading, ensemble.grid, layout)
        return
    from fdm.plotting import figures  # matplotlib takes half a second

    require(
        math.prod(ensemble.leading) <= figures.MAX_SHEET,
        f"a sheet holds at most {figures.MAX_SHEET} samples; lower `num`, or write .npy",
    )
    fields = layout.from_file(np.concatenate([*ensemble.with_progress()]))
    figures.save(figures.sheet(fields, layout), path)
