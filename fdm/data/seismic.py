"""Seismic pairs in the layout of Baldassari et al.'s training-pairs.h5."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from fdm.data.base import Examples
from fdm.data.batches import Split
from fdm.data.fields import Fields
from fdm.errors import require


def stored_split(path: Path) -> np.ndarray | None:
    """0, 1 or 2 for each pair, if `fdm simulate` wrote the file."""
    with h5py.File(path, "r") as file:
        return file["split"][...] if "split" in file else None


class Seismic(Fields):
    """Reflectivity `dm` given the migrated image `rtm`, each (pair, 1, horizontal, depth).

    Args:
        path: The HDF5 file. It is read lazily.
        test_path: Another such file to test on.
        batch_size: Examples in a batch, on each device.
        num_workers: Processes that read batches ahead.
    """

    def __init__(
        self,
        *,
        path: Path | None = None,
        test_path: Path | None = None,
        batch_size: int = 16,
        num_workers: int = 0,
    ) -> None:
        pairs: dict[str, Any] = {"key": "dm", "condition_key": "rtm", "channel_axis": 1}
        loading: dict[str, Any] = {"batch_size": batch_size, "num_workers": num_workers}
        super().__init__(path=path, test_path=test_path, **(pairs | loading))

    def open(self) -> Examples:
        examples = super().open()
        layout = examples.layout
        require(len(layout.axes) == 2, f"dm in {self.path} must be (pair, 1, horizontal, depth)")
        axes = [
            replace(axis, name=n)
            for axis, n in zip(layout.axes, ("horizontal", "depth"), strict=True)
        ]
        return replace(examples, layout=replace(layout, axes=axes, picture="seismic", depth_axis=1))

    def partition(self, whole: Split) -> list[np.ndarray]:
        split = stored_split(self.path)
        if split is None:
            return super().partition(whole)
        parts = [np.flatnonzero(split == part) for part in range(3)]
        require(len(parts[0]), f"{self.path} holds only test pairs; pass it as the test_path")
        return parts

    def test_rows(self, path: Path, count: int) -> np.ndarray:
        split = stored_split(path)
        return np.arange(count) if split is None else np.flatnonzero(split == 2)
