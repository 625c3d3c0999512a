"""DataModules for what is in memory: arrays, and the batches of a user's own loader."""

import itertools
import math
import os
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from lightning.fabric.utilities.data import sized_len

from fdm.data.batches import Split
from fdm.data.fields import Fields
from fdm.errors import require
from fdm.model.fitting import examples_needed


class Arrays(Fields):
    """Fields in memory. The first axis counts examples. It takes the options of `Fields` too.

    Args:
        fields: A NumPy array, a tensor, a DataArray, or a Dataset with `key`.
        condition: What each example is conditioned on, in any of these forms.
        coarse: More examples, on a coarser grid of the same domain.
    """

    def __init__(
        self, fields: Any = None, condition: Any = None, coarse: Any = None, **options: Any
    ) -> None:
        require(fields is not None, "this run's data were arrays in memory; use it from Python")
        super().__init__(**options)
        self.given = fields, condition
        self.coarse = self.coarse if coarse is None else coarse

    def files(self) -> list[str]:
        """A path, a memory map or a DataArray may stand for a file."""
        names = [
            getattr(one, "filename", None) or getattr(one, "encoding", {}).get("source") or one
            for part in (*self.given, self.coarse)
            for one in (part if isinstance(part, list | tuple) else [part])
        ]
        return [
            *super().files(),
            *(os.path.abspath(one) for one in names if isinstance(one, str | os.PathLike)),
        ]


def parts(batch: Any) -> tuple[torch.Tensor, torch.Tensor | None]:
    """The fields and the conditions in a batch of a user's loader."""
    if isinstance(batch, Mapping):
        batch = batch.get("fields"), batch.get("conditions", batch.get("condition"))
    fields, *rest = batch if isinstance(batch, list | tuple) else [batch]
    require(
        isinstance(fields, torch.Tensor) and len(rest) <= 1,
        "a batch must be a tensor of fields, a pair (fields, conditions), or a dictionary with "
        "those keys",
    )
    return fields, rest[0] if rest else None


class Gathered(Arrays):
    """Batches from all along a user's loader, as many as the statistics need."""

    def __init__(self, loader: Any, channel_axis: int | None = None) -> None:
        batches = map(parts, loader)
        first = next(batches, None)
        require(first, "the training loader has no batches")
        assert first
        wanted = math.ceil(examples_needed(first[0][0].numel()) / len(first[0]))
        stride = math.ceil((sized_len(loader) or wanted) / wanted)
        kept = itertools.islice(itertools.chain([first], batches), 0, wanted * stride, stride)
        fields, conditions = (
            None if part[0] is None else torch.cat(part) for part in zip(*kept, strict=True)
        )
        super().__init__(fields, conditions, channel_axis=channel_axis, batch_size=len(first[0]))

    def partition(self, whole: Split) -> list[np.ndarray]:
        """The user has made the split."""
        return [np.arange(len(whole))] * 3

    def recipe(self) -> dict:
        """A loader may shuffle or augment, so only the shapes identify it."""
        return {
            k: v for k, v in super().recipe().items() if k not in ("checksum", "split", "splitting")
        }
