"""Values that stay on disk until they are sliced. None keeps a file open, so all can be pickled."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np

RUN = 1024  # neighbouring values that make a read of a contiguous file worth its while

Slices = tuple[slice, ...]


def chunks_of(values: Any) -> tuple[int, ...]:
    """The smallest block that is read without waste."""
    *leading, last = values.shape
    return tuple(getattr(values, "chunks", None) or (*[1] * len(leading), min(last, RUN)))


@dataclass
class Mapped:
    """Plain numbers in a file. It is mapped for each read, so that no pages stay in the process."""

    path: Path
    dtype: np.dtype
    shape: tuple[int, ...]
    offset: int
    order: Literal["C", "F"] = "C"

    @property
    def direct(self) -> bool:
        """Whether any few examples can be read quickly, by an array of indices."""
        return self.order == "C"

    @property
    def chunks(self) -> tuple[int, ...] | None:
        return None if self.direct else (min(self.shape[0], RUN), *[1] * len(self.shape[1:]))

    def __getitem__(self, index: Any) -> np.ndarray:
        mapped = np.memmap(self.path, self.dtype, "r", self.offset, self.shape, self.order)
        return np.array(mapped[index])


@dataclass
class Chunked:
    """What a library reads for us."""

    read: Callable[[Slices], np.ndarray]
    dtype: np.dtype
    shape: tuple[int, ...]
    chunks: tuple[int, ...] | None
    quick: bool = False  # to read one example from

    def __getitem__(self, index: Slices) -> np.ndarray:
        return np.asarray(self.read(index))


def is_direct(values: Any) -> bool:
    return isinstance(values, np.ndarray) or getattr(values, "direct", False)


def is_quick(values: Any) -> bool:
    return is_direct(values) or getattr(values, "quick", False)


@dataclass
class Converted:
    """A function of each value."""

    values: Any
    convert: Callable[[np.ndarray], np.ndarray]
    dtype: np.dtype

    def __post_init__(self) -> None:
        self.shape, self.direct = self.values.shape, is_direct(self.values)
        self.chunks, self.quick = getattr(self.values, "chunks", None), is_quick(self.values)

    def __getitem__(self, index: Any) -> np.ndarray:
        return self.convert(self.values[index])


@dataclass
class Arranged:
    """Axis k is the cells `picks[k]` of the axis `order[k]` of `values`.

    An order of None is a new axis, and a pick of -1 is a missing cell. Of an axis that is not in
    `order`, the first cell is kept.
    """

    values: Any
    order: Sequence[int | None]
    picks: Sequence[np.ndarray]

    def __post_init__(self) -> None:
        self.shape, self.dtype = tuple(map(len, self.picks)), self.values.dtype
        chunks = chunks_of(self.values)
        self.chunks = tuple(1 if axis is None else chunks[axis] for axis in self.order)

    def __getitem__(self, index: Slices) -> np.ndarray:
        picks = [cells[part] for cells, part in zip(self.picks, index, strict=True)]
        spans = [slice(1)] * len(self.values.shape)
        for axis, cells in zip(self.order, picks, strict=True):
            if not (cells >= 0).any():
                return np.full([*map(len, picks)], np.nan, np.float32)
            if axis is not None:
                spans[axis] = slice(int(cells[cells >= 0].min()), int(cells.max()) + 1)
        kept = [axis for axis in self.order if axis is not None]
        block = np.moveaxis(self.values[tuple(spans)], kept, range(len(kept)))
        block = block.reshape(
            [1 if k is None else spans[k].stop - spans[k].start for k in self.order]
        )
        for k, cells in enumerate(picks):
            if np.any(np.diff(cells) != 1) or cells[0] < 0:
                block = block.take((cells - cells[cells >= 0].min()).clip(0), k)
            if (cells < 0).any():
                block = block.astype(np.result_type(block, np.float32))
                block[(slice(None),) * k + (cells < 0,)] = np.nan
        return block


@dataclass
class Joined:
    """Parts, one after another along the first axis."""

    parts: list

    def __post_init__(self) -> None:
        self.starts = np.cumsum([0, *(part.shape[0] for part in self.parts)])
        self.shape = (int(self.starts[-1]), *self.parts[0].shape[1:])
        self.dtype = np.result_type(*{part.dtype for part in self.parts})
        self.chunks = chunks_of(self.parts[0])

    def __getitem__(self, index: Slices) -> np.ndarray:
        (start, stop, _), blocks = index[0].indices(self.shape[0]), []
        for k in range(
            self.starts.searchsorted(start, "right") - 1, self.starts.searchsorted(stop)
        ):
            first = int(self.starts[k])
            blocks.append(self.parts[k][slice(max(0, start - first), stop - first), *index[1:]])
        return np.concatenate(blocks)


def blocks(values: Any, size: int) -> list[Slices]:
    """Slices of about `size` values that cover them, each of whole chunks."""
    shape = values.shape
    block = np.minimum(chunks_of(values), shape).tolist()
    for axis in reversed(range(len(shape))):
        block[axis] = min(shape[axis], block[axis] * max(1, size // math.prod(block)))
    counts = [math.ceil(whole / part) for whole, part in zip(shape, block, strict=True)]
    return [
        tuple(slice(k * part, (k + 1) * part) for k, part in zip(place, block, strict=True))
        for place in np.ndindex(*counts)
    ]
