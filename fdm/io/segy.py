"""The lines of a SEG-Y file."""

import itertools
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from fdm.errors import FdmError, require
from fdm.io.array import Array
from fdm.resources import require_memory
from fdm.space.axis import Axis

STANDARD = (189, 193)  # the bytes of the inline and crossline numbers
CODE, LIVE, DEAD = 29, 1, 2  # the byte of the trace identification code, and two values
DELAY, FORMAT = 109, 3225  # the bytes of a trace's first time, and of the sample format
HEADER = 240  # bytes before each trace


def opened(path: Path, mode: str = "r") -> Any:
    import segyio

    with path.open("rb") as raw:
        code = raw.read(FORMAT + 1)[FORMAT - 1 :]
    # The sample format is a small number, so its first byte is zero in a big-endian file.
    endian = "big" if code[:1] == b"\0" else "little"
    require(
        int.from_bytes(code, endian) in (1, 2, 3, 5, 6, 8, 9, 10, 11, 12, 16),  # type: ignore[arg-type]
        f"cannot read {path}: it is truncated, or its SEG-Y sample format is not supported",
    )
    try:
        return segyio.open(path, mode, ignore_geometry=True, endian=endian)
    except IndexError as error:
        raise FdmError(f"{path} holds no traces") from error


def read_lines(path: Path, line_bytes: Sequence[int] | None, gaps: bool) -> list[Array]:
    """Each line as (time, trace). A dead trace is zero, or with `gaps` missing."""
    require_memory(4 * path.stat().st_size, str(path), "save the lines as .npy or HDF5")
    with opened(path) as file:
        traces, times, headers = file.trace.raw[:], file.samples, Headers(file, path)
    traces[headers.field(CODE, 2) == DEAD] = 0
    delays = np.unique(headers.field(DELAY, 2)[traces.any(1)])
    require(
        len(delays) < 2,
        f"the traces of {path} start at different times, such as {delays[:2].tolist()}; shift them "
        f"to one, or clear header byte {DELAY} if it means something else",
    )
    if len(delays) and not headers.field(DELAY, 2)[0]:  # a dead first trace may have a blank header
        times = times + delays[0]
    if gaps:
        traces = np.where(traces.any(1, keepdims=True), traces, np.float32("nan"))
    ends, how = headers.line_ends(path, line_bytes)
    lines, places = np.split(traces, ends), np.split(headers.places(), ends)
    down = {"axis": "Z", "positive": "down"}
    time = Axis(size=len(times), name="time", units="ms", coordinates=times.tolist(), attrs=down)
    notes = (f"{path}: {len(lines):,} lines, by {how}",) * (len(lines) > 1)
    steps = [np.diff(np.split(headers.field(byte), ends)[0]) for byte in line_bytes or STANDARD]
    counted = {"long_name": "inline"} if steps and steps[0].any() and not steps[1].any() else {}
    if gaps and (skips := headers.skips(line_bytes or STANDARD, ends)):
        text = f"the trace numbers of {path} skip in {skips:,} places, and fdm closes those gaps"
        warnings.warn(f"{text}; to have them filled, put dead traces there", stacklevel=2)
    return [
        Array(
            line.T,
            path,
            axes=[time, Axis(size=len(line), name="trace", attrs=counted)],
            notes=notes,
            places=where,
        )
        for line, where in zip(lines, places, strict=True)
    ]


class Headers:
    """The bytes before each trace of an open file. `start` bytes lie before the first."""

    def __init__(self, file: Any, path: Path) -> None:
        self.start, self.endian = 3600 + 3200 * file.ext_headers, file.endian
        records = np.memmap(path, np.uint8, "r", self.start).reshape(file.tracecount, -1)
        self.content = np.array(records[:, :HEADER])

    def field(self, byte: int, length: int = 4) -> np.ndarray:
        cells = np.ascontiguousarray(self.content[:, byte - 1 : byte - 1 + length])
        return cells.view(np.dtype(f"i{length}").newbyteorder(self.endian))[:, 0].astype(np.int64)

    def places(self) -> np.ndarray:
        """(trace, 2): the midpoint, or else the source, or else inline and crossline."""
        scalar = self.field(71, 2)[:, None]
        factor = np.where(scalar < 0, 1 / abs(scalar).clip(1), scalar.clip(1))
        found = [np.stack([self.field(byte), self.field(byte + 4)], 1) for byte in (181, 73, 189)]
        return next((one for one in (factor * found[0], factor * found[1]) if one.any()), found[2])

    def skips(self, numbers: Sequence[int], ends: list[int]) -> int:
        """How often the numbers at these bytes step twice as far as usual, within a line."""
        steps = np.max([abs(np.diff(self.field(byte))) for byte in numbers], 0)
        steps = np.delete(steps, np.array(ends, int) - 1)
        return int(np.sum(steps >= 2 * np.median(steps[steps > 0]))) if steps.any() else 0

    def line_ends(self, path: Path, given: Sequence[int] | None) -> tuple[list[int], str]:
        """The traces at which a new line starts, and what shows it.

        A survey has one number that holds along a line and one that counts along it. Where the
        standard bytes are unused, any two fields that behave so are taken.
        """
        require(
            not given or (len(given) == 2 and all(1 <= byte <= HEADER - 3 for byte in given)),
            f"`line_bytes` is {given}; give those of inline and crossline, such as [9,21], or []",
        )
        if given is not None and not given:
            return [], ""
        steps = {byte: np.diff(self.field(byte)) for byte in given or STANDARD}
        lines, traces = sorted(steps.values(), key=np.count_nonzero)
        if given and lines.any():
            return (np.flatnonzero(lines) + 1).tolist(), f"bytes {given}"
        if (ends := _ends(lines, traces)) or lines.any() or given:
            return ends, f"bytes {[*steps]}"
        steps = {byte: np.diff(self.field(byte)) for byte in range(1, HEADER, 4)}
        holding = [  # a flag, as of dead traces, comes back to a value; a line's number does not
            k
            for k, one in steps.items()
            if 0 < np.count_nonzero(one) == len(np.unique(self.field(k))) - 1 < len(one) / 2
            and k != CODE
        ]
        counting = [k for k, one in steps.items() if _is_steady(one)]
        found: dict[tuple, list[int]] = {}
        for slow, fast in itertools.product(holding, counting):
            if len(ends := _ends(steps[slow], steps[fast])) > np.count_nonzero(steps[slow]) / 2:
                found.setdefault(tuple(ends), [slow, fast])
        for fast in counting if not found else ():  # a count or a position that starts again
            if ends := _restarts(steps[fast]):
                found.setdefault(tuple(ends), [fast, fast])
        require(
            len(found) <= 1,
            f"the headers of {path} show lines in several ways; set `line_bytes` to one of "
            f"{', '.join(map(str, found.values()))}, or to [] for a single line",
        )
        return next(((list(ends), f"bytes {pair}") for ends, pair in found.items()), ([], ""))


def _is_steady(steps: np.ndarray) -> bool:
    usual = np.median(abs(steps)) if len(steps) else 0
    return bool(usual and np.mean(abs(abs(steps) - usual) <= usual / 4) > 0.6)


def _restarts(steps: np.ndarray) -> list[int]:
    usual = np.median(steps) if len(steps) else 0
    return (np.flatnonzero(steps * usual < -2 * usual**2) + 1).tolist()


def _ends(slow: np.ndarray, fast: np.ndarray) -> list[int]:
    """Where `slow` steps and `fast` jumps or turns. On an oblique line it just goes on."""
    if not slow.any():  # one number alone: it counts traces, or if it seldom steps, lines
        changes = np.flatnonzero(fast)
        return (changes + 1).tolist() if len(changes) < len(fast) / 3 else _restarts(fast)
    moves = np.flatnonzero(slow | fast)  # a gather has many traces at one place
    slow, fast = slow[moves], fast[moves]
    changes, usual = np.flatnonzero(slow), np.median(abs(fast[fast != 0]))
    before, at, after = (fast[(changes + side).clip(0, len(fast) - 1)] for side in (-1, 0, 1))
    turns = (before * at < 0) | (before * after < 0)
    return (
        moves[changes[turns | (abs(at) > 2 * usual) | (abs(slow[changes]) > 20 * usual)]] + 1
    ).tolist()
