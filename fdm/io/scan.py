"""One pass over all values: their range, their gaps, a checksum, and which examples are equal."""

import math
import re
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from fdm.errors import require

CHUNK = 2**21  # values read at a time
MARKS = r"-?9{2,}(\.9*)?|-?(32767|32768|65535|2147483647|2147483648|[\d.]+e\+[2-3]\d)"
FAR_MARK, FAR = 1.0, 30.0  # from the other values, in their range


@dataclass
class Scan:
    """`seen` counts the examples that have each cell. `hashes` are 0 for constant examples."""

    checksum: int
    seen: np.ndarray
    lows: np.ndarray
    highs: np.ndarray
    hashes: np.ndarray

    def __post_init__(self) -> None:
        self.low, self.high = float(np.fmin.reduce(self.lows)), float(np.fmax.reduce(self.highs))
        self.missing = int(len(self.lows) * self.seen.size - self.seen.sum())


def _parts(array: Any) -> Iterator[np.ndarray]:
    step = max(1, CHUNK // math.prod(array.shape[1:]))
    for start in range(0, array.shape[0], step):
        values = array[start : start + step]
        yield values.reshape(len(values), -1)


def scan(array: Any) -> Scan:
    checksum, seen, ends, hashes = 0, np.zeros(math.prod(array.shape[1:]), int), [], list[int]()
    for values in _parts(array):
        low, high = values.min(1), values.max(1)
        seen += len(values)
        if np.isnan(low).any():
            values[gaps := np.isnan(values)] = np.nan  # of one bit pattern
            low, high = np.fmin.reduce(values, 1), np.fmax.reduce(values, 1)
            seen -= gaps.sum(0)
        require(not np.isinf([low, high]).any(), f"{array} has infinite values; NaN marks a gap")
        checksum = zlib.crc32(values.data, checksum)
        ends.append([low, high])
        # In float32, so that a copy in another precision is found, unless that loses the signal.
        kinds = np.where(high - low > 1e-3 * abs(high), "f4", "f8")
        rows = zip(values, kinds, high > low, strict=True)
        hashes += [hash(row.astype(kind).tobytes()) * bool(varies) for row, kind, varies in rows]
    lows, highs = np.concatenate(ends, 1)
    return Scan(checksum, seen.reshape(array.shape[1:]), lows, highs, np.array(hashes))


def require_no_mark(array: Any, channel_axis: int | None = None) -> None:
    """Refuse an extreme like -999 that stands far from all other values of its channel."""
    found = array.scan
    for extreme, others in (found.low, found.lows), (found.high, found.highs):
        mark = re.fullmatch(
            MARKS, f"{extreme:.7g}" if abs(extreme) > 1e10 or extreme % 1 else f"{extreme:.0f}"
        )
        rest = others[(others != extreme) & ~np.isnan(others)]
        alone = (
            len(rest) > 0.9 * len(others)
            and abs(rest - extreme).min() > (found.high - found.low) / 2
        )
        if not (mark or alone):
            continue
        lows, highs, counts = [], [], []
        for values in _parts(array):
            values = values.reshape(len(values), *array.shape[1:])
            values = np.moveaxis(values, channel_axis, 0) if channel_axis else values[None]
            values = values.reshape(len(values), -1)
            kept = (values != extreme) & ~np.isnan(values)
            counts.append((values == extreme).sum(1))
            lows.append(values.min(1, initial=math.inf, where=kept))
            highs.append(values.max(1, initial=-math.inf, where=kept))
        k = np.sum(counts, 0).argmax()
        low, high, count = np.min(lows, 0)[k], np.max(highs, 0)[k], int(np.sum(counts))
        require(
            not high > low
            or max(low - extreme, extreme - high) <= (FAR_MARK if mark else FAR) * (high - low),
            f"{array} has {extreme:.8g} in {count:,} cell{'s' * (count > 1)}, and otherwise "
            f"runs from {low:.6g} to {high:.6g}; set `missing={extreme:.8g}` if that marks a gap, "
            "or `missing=[]`",
        )
