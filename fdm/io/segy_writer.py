"""Write fields as SEG-Y, with the headers of the file that they answer."""

import math
import shutil
from collections.abc import Iterable
from contextlib import ExitStack
from pathlib import Path

import numpy as np

from fdm.errors import require
from fdm.io.files import replacing
from fdm.io.output import Output, by_case
from fdm.io.readers import SEGY
from fdm.io.segy import CODE, DEAD, FORMAT, HEADER, LIVE, Headers, opened
from fdm.resources import require_disk

FLOATS, IEEE = (1, 5), 5  # sample formats. Whole numbers would round a deviation away
UNITS = {"s": 1000, "ms": 1, "km": 1000, "m": 1, "ft": 1}  # in the headers' own
USUAL_STEP = 4.0  # ms, for fields that do not say


def paths_of(path: Path, output: Output) -> list[Path]:
    """One SEG-Y file holds one member or summary of all cases. Several are numbered or named."""
    members = output.leading[-1]
    if path.suffix.lower() not in SEGY:
        return [path]
    names = members.labels or [f"{k:0{len(str(members.size - 1))}}" for k in range(members.size)]
    return [path.with_stem(f"{path.stem}-{name}") for name in names] if names[1:] else [path]


def write(path: Path, batches: Iterable[np.ndarray], output: Output) -> None:
    layout, paths = output.layout, paths_of(path, output)
    require(
        layout.channels == 1 and len(output.grid) > 1,
        f"SEG-Y holds sections or volumes of one channel, and these have shape {layout.shape()}",
    )
    down = next(
        (k for k, one in enumerate(layout.axes) if one.role in ("Z", "T")), layout.depth_axis
    )
    others = [k for k in range(len(output.grid)) if k != down]
    order = [*(output.like.order if output.like else [*others, down])]
    with ExitStack() as stack:
        temporaries = [stack.enter_context(replacing(one)) for one in paths]
        require_disk(1.1 * output.bytes, path)
        if output.like:
            _copy_headers(output.like.path, temporaries[0])
        else:
            _new_headers(temporaries[0], output, order)
        for one in temporaries[1:]:
            shutil.copyfile(temporaries[0], one)
        for case, member, part in by_case(batches, len(paths)):
            for one, field in zip(temporaries[member:], layout.from_file(part)[:, 0], strict=False):
                traces = field.transpose(order).reshape(-1, field.shape[order[-1]])
                traces = np.nan_to_num(traces).astype(np.float32, order="C")
                with opened(one, "r+") as file:
                    file.trace[case * len(traces) : (case + 1) * len(traces)] = traces


def _copy_headers(source: Path, path: Path) -> None:
    """Byte for byte, but for the marks of dead traces. The samples are left zero."""
    with opened(source) as file:
        headers, traces = Headers(file, source), file.trace.raw[:]
        code, endian = int(file.format), file.endian
    with source.open("rb") as raw:
        head = bytearray(raw.read(headers.start))
    if code not in FLOATS:
        head[FORMAT - 1 : FORMAT + 1] = IEEE.to_bytes(2, endian)
    dead = (headers.field(CODE, 2) == DEAD) | ~traces.any(1)
    headers.content[dead, CODE - 1 : CODE + 1] = [*LIVE.to_bytes(2, endian)]
    records = np.zeros((len(traces), HEADER + 4 * traces.shape[1]), np.uint8)
    records[:, :HEADER] = headers.content
    with path.open("wb") as raw:
        raw.writelines([head, records.data])


def _new_headers(path: Path, output: Output, order: list[int]) -> None:
    """Lines and traces are numbered from 1. Cases are further lines."""
    import segyio

    *traces, samples = (output.grid[k] for k in order)
    axis = output.layout.axes[order[-1]].resized(samples)
    times = UNITS.get(axis.units, 0) * axis.known * bool(axis.coordinates)
    step = abs(times[-1] - times[0]) / max(1, samples - 1) or USUAL_STEP
    require(samples < 2**16, f"a SEG-Y trace holds at most 65,535 samples, and not {samples:,}")
    lines = math.prod(one.size for one in output.leading[:-1]) * math.prod(traces[:-1])
    blank = np.zeros((lines, traces[-1], samples), np.float32)
    segyio.tools.from_array(
        str(path), blank, format=IEEE, dt=round(1000 * step), delrt=round(times[0])
    )
