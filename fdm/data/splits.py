"""Hold examples out honestly: not beside their neighbours in a series, nor beside their copies."""

from typing import Literal

import numpy as np

from fdm.data.batches import Split
from fdm.errors import require
from fdm.io.array import Rows
from fdm.space.layout import Stack

Kind = Literal["auto", "random", "blocks"]

MIN_EXAMPLES = 4
HELD_OUT, MAX_HELD_OUT = 0.15, 2000  # for validation, and again for testing
PAIRS, MAX_VALUES = 256, 2**21  # that are compared at each lag
LONGEST = 0.05  # of the examples: a season or a trend is never forgotten, so the gap stops here
ALIKE, FORGOTTEN = 0.6, 0.8  # squared distances, as shares of that at the longest lag


def memory(fields: Stack, size: int) -> int:
    """After how many examples a series has forgotten itself, and 0 if neighbours are not alike.

    Examples that are merely sorted by class are no nearer to their neighbours than to the class.
    """
    longest = max(2, int(LONGEST * len(fields)))
    if len(fields) < 20:
        return 0
    count = min(PAIRS, max(16, MAX_VALUES // size), len(fields) - longest)
    starts = np.linspace(0, len(fields) - longest - 1, count).astype(int)
    first = fields[starts]
    centred = first - np.ma.masked_invalid(first).mean(0).filled(0)
    unit = np.ma.masked_invalid(centred).swapaxes(0, 1).reshape(first.shape[1], -1).std(1).filled(1)
    unit = np.where(unit > 0, unit, 1).reshape(-1, *[1] * (first.ndim - 2))

    def distance(others: np.ndarray) -> float:
        squares = np.ma.masked_invalid(((first - others) / unit) ** 2).reshape(count, -1)
        return float(np.ma.median(squares.mean(1)) or 0)

    lags = np.unique(np.geomspace(1, longest, 12).round().astype(int))
    near, far = distance(fields[starts + 1]), distance(fields[starts + longest])
    anywhere = distance(np.roll(first, count // 3, 0))
    if near >= (ALIKE * far if longest > 4 else ALIKE**2 * anywhere):
        return 0
    # The last lag at which it is still alike, since a daily cycle comes back.
    alike = [distance(fields[starts + lag]) < FORGOTTEN * anywhere for lag in lags]
    return int(lags[min(len(lags) - 1, np.flatnonzero(alike).max(initial=0) + 1)])


def _is_sweep(whole: Split) -> bool:
    """In the order of a parameter, a block at the end would be a range never trained on."""
    if whole.conditions is None or max(whole.conditions[np.arange(1)].shape[2:]) > 1:
        return False
    steps = np.diff(whole.conditions[np.arange(len(whole))], axis=0)
    dated = any(
        "." in one.name or one.axes[0].role == "T"
        for one in getattr(whole.conditions, "arrays", ())
    )
    return not dated and bool(((steps > 0).all(0) | (steps < 0).all(0)).any())


def choose_splitting(whole: Split, kind: Kind, test: bool, earlier: dict | None) -> dict | None:
    """The arguments of `partition`. A run keeps its own; format 2 has none, and split at random."""
    kept = (earlier or {}).get("splitting")
    kept = kept if isinstance(kept, dict) else None
    if earlier is not None and kind == "auto":
        return kept
    gap = None if kind == "random" else memory(whole.fields, whole.fields[np.arange(1)].size)
    if kind == "auto" and (not gap or _is_sweep(whole)):
        gap = None
    return {"gap": gap, "test": kept["test"] if kept else test}


def split_rows(fields: Rows, splitting: dict | None) -> list[np.ndarray]:
    if splitting is None:
        return partition(np.arange(len(fields)), None, True)
    marks, rows = fingerprints(fields), np.flatnonzero(fields.valued())
    groups = np.where(marks == 0, np.arange(len(marks)), marks)[rows]
    require(
        (count := len(np.unique(groups))) >= MIN_EXAMPLES,
        f"{fields.arrays[0]} has {count} distinct examples, and training needs {MIN_EXAMPLES}",
    )
    return [rows[one] for one in partition(groups, **splitting)]


def fingerprints(rows: Rows) -> np.ndarray:
    """A number for each example that only its copies share, or 0 if it is constant."""
    hashes = [(2 * k + 1) * array.scan.hashes for k, array in enumerate(rows.arrays)]
    return np.sum(hashes, 0)[rows.indices]


def partition(groups: np.ndarray, gap: int | None, test: bool) -> list[np.ndarray]:
    """Training, validation and test rows. Rows of one of the `groups` stay on one side.

    With a `gap` the held-out rows are the last ones, and that many lie before each part. Without a
    `test` share every row is used: those of the gap validate.
    """
    _, first, group = np.unique(groups, return_index=True, return_inverse=True)
    group, count = first.argsort().argsort()[group], len(first)
    held_out = min(MAX_HELD_OUT, max(1, round(HELD_OUT * count)))
    order = np.random.default_rng(0).permutation(count) if gap is None else np.arange(count)[::-1]
    gap = min(gap or 0, (count - 2 * held_out) // 4)
    sizes = [held_out, gap, held_out, gap] if test else [0, 0, held_out + gap, 0]
    parts = np.split(order, np.cumsum(sizes))
    return [np.flatnonzero(np.isin(group, parts[k])) for k in (4, 2, 0)]
