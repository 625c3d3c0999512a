"""Run a simulator over many inputs: in parallel, with progress, into a file that resumes."""

import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import h5py
import joblib
import numpy as np
from tqdm.auto import tqdm

from fdm.errors import require
from fdm.io.files import replacing, writing

WORTH_WORKERS = 30.0  # seconds of work; each worker takes several to start


def results(
    simulate: Callable[[int, np.ndarray], Any],
    read: Callable[[int], np.ndarray],
    numbers: range,
    workers: int | None,
) -> Iterator[tuple[int, Any]]:
    """`simulate(number, read(number))` in order. By default a long job uses every core."""
    require(workers is None or workers >= 1, f"`workers` is {workers}; it must be at least 1")
    with tqdm(desc="Simulating", total=len(numbers), delay=1) as bar:
        began = 0.0
        for number in numbers[:2]:  # the first pays for imports, and the second sets the pace
            began = time.monotonic()
            yield number, simulate(number, read(number))
            bar.update()
        long = (time.monotonic() - began) * len(numbers[2:]) > WORTH_WORKERS
        parallel = joblib.Parallel(workers or (-1 if long else 1), return_as="generator")
        found = parallel(joblib.delayed(simulate)(number, read(number)) for number in numbers[2:])
        for number, result in zip(numbers[2:], found, strict=True):
            yield number, result
            bar.update()


def allocate(path: Path, shapes: dict[str, tuple], dtype: str, fixed: dict, **attrs: str) -> None:
    """Everything at once: later writes then change no metadata, and a kill breaks nothing."""
    with replacing(path) as temporary, temporary.open("wb+") as raw, h5py.File(raw, "w") as file:
        file.attrs.update(attrs)
        file.update(fixed | {"done": 0})
        for name, shape in shapes.items():
            file.create_dataset(name, shape, dtype)[-1] = 0


def fill(
    path: Path,
    simulate: Callable[[int, np.ndarray], dict[str, np.ndarray]],
    read: Callable[[int], np.ndarray],
    count: int,
    workers: int | None,
) -> None:
    """Write the rows that an allocated file still lacks."""
    with writing(path), path.open("rb+") as raw, h5py.File(raw, "r+") as file:
        if 0 < (done := int(file["done"][()])) < count:
            print(f"Resuming from pair {done}")
        for number, rows in results(simulate, read, range(done, count), workers):
            for name, row in rows.items():
                file[name][number] = row
            file.flush()
            file["done"][()] = number + 1
