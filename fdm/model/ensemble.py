"""Samples that are drawn as they are read, and summaries in their place."""

import itertools
import math
import re
import tempfile
from collections.abc import Generator, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import IO

import numpy as np
from tqdm.auto import tqdm

from fdm.errors import require
from fdm.io.files import writing
from fdm.io.output import Output, by_case
from fdm.io.scan import CHUNK
from fdm.model.inversion import Members
from fdm.resources import require_disk
from fdm.space.axis import Axis

QUANTILES = {"min": 0.0, "median": 0.5, "max": 1.0}
IN_MEMORY = 2**26  # bytes of members that are kept for quantiles, before they go to the disk


@dataclass
class Ensemble:
    """`batches` together fill the leading axes of `output`."""

    output: Output
    batches: Iterator[np.ndarray]
    observation: Members | None = None
    quiet: bool = False

    def with_progress(self) -> Generator[np.ndarray]:
        total, count = math.prod(axis.size for axis in self.output.leading), 0
        silent = {"disable": True} if self.quiet else {}
        with tqdm(desc="Sampling", total=total, unit="sample", delay=1, **silent) as bar:
            for batch in self.batches:
                bar.update(len(batch))
                count += len(batch)
                yield batch
        require(count == total, "this stream has been read already; call model.stream again")

    def gather(self) -> np.ndarray:
        whole, done = np.empty(self.output.shape, self.output.layout.dtype), 0
        for batch in self.with_progress():
            whole.reshape(-1, *batch.shape[1:])[done : done + len(batch)] = batch
            done += len(batch)
        return whole

    def summarized(self, names: Sequence[str]) -> "Ensemble":
        """One field for each name, in place of each case's members."""
        names, (*cases, members) = list(dict.fromkeys(names)), self.output.leading
        levels = {name: _level(name) for name in names if name not in ("mean", "std")}
        require(names, "`summary` names nothing; give any of mean, std, q05, q95")
        require("std" not in names or members.size > 1, "std needs a `num` of 2 or more")
        one = replace(self.output, leading=[members])
        if levels and one.bytes > IN_MEMORY:
            require_disk(one.bytes, Path(tempfile.gettempdir(), "members"))

        def summaries() -> Iterator[np.ndarray]:
            parts = by_case(self.with_progress(), members.size)
            for _, case in itertools.groupby(parts, lambda part: part[0]):
                found = _summary((part for _, _, part in case), one, levels)
                yield np.stack([found[name] for name in names]).astype(one.layout.dtype)

        leading = [*cases, Axis(size=len(names), name="summary", labels=names)]
        return Ensemble(replace(self.output, leading=leading), summaries(), self.observation, True)


def _level(name: str) -> float:
    """q05 is 5%, and q2.5 is 2.5%."""
    percent = re.fullmatch(r"q(\d{1,2}(\.\d+)?|100)", name)
    require(
        percent or name in QUANTILES,
        f"`summary` has {name!r}; give any of mean, std, min, median, max, or a quantile in "
        "percent such as q05 or q97.5",
    )
    return float(percent[1]) / 100 if percent else QUANTILES[name]


def _summary(parts: Iterable[np.ndarray], one: Output, levels: dict[str, float]) -> dict:
    (count, *shape), first, sums = one.shape, None, np.zeros((2, *one.shape[1:]))
    with tempfile.SpooledTemporaryFile(IN_MEMORY) as kept:
        for part in parts:
            first = part[0].astype(float) if first is None else first  # so that no digits cancel
            sums += (part - first).sum(0), np.square(part - first).sum(0)
            if levels:
                with writing(Path(tempfile.gettempdir())):
                    kept.write(part.tobytes())
        found = _quantiles(kept, count, math.prod(shape), one.layout.dtype, [*levels.values()])
    variance = (sums[1] - sums[0] ** 2 / count).clip(0) / max(1, count - 1)
    moments = {"mean": first + sums[0] / count, "std": np.sqrt(variance)}
    return moments | dict(zip(levels, found.reshape(-1, *shape), strict=True))


def _quantiles(file: IO[bytes], count: int, cells: int, dtype: str, levels: list) -> np.ndarray:
    """Weibull's: one more member falls between them as often as they say."""
    found, width, size = (
        np.empty((len(levels), cells)),
        max(1, 4 * CHUNK // count),
        np.dtype(dtype).itemsize,
    )
    for start in range(0, cells if levels else 0, width):
        block = np.empty((count, min(width, cells - start)), dtype)
        for member, row in enumerate(block):
            file.seek((member * cells + start) * size)
            file.readinto(row)  # type: ignore[attr-defined]
        found[:, start : start + width] = np.quantile(
            block, levels, 0, method="weibull", overwrite_input=True
        )
    return found
