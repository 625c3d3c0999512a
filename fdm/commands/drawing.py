"""What the commands that draw samples share."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from tqdm import tqdm

from fdm.model.model import Ensemble


def chosen(**options: Any) -> dict[str, Any]:
    """The options that the user gave. The run's own settings stand for the rest."""
    return {name: value for name, value in options.items() if value is not None}


def with_progress(ensemble: Ensemble) -> Iterator[np.ndarray]:
    with tqdm(desc="Sampling", total=math.prod(ensemble.leading), unit="sample", delay=1) as bar:
        for batch in ensemble.batches:
            bar.update(len(batch))
            yield batch
