"""Make arrays quick to read at random: in memory if they are small, and else in a plain copy.

One shuffled batch of a compressed file would decompress a good part of it. The copy is made in
one pass along the file's own chunks, and lasts as long as its arrays.
"""

import math
import os
import shutil
import tempfile
import weakref
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import h5py
import numpy as np
from filelock import FileLock, Timeout
from tqdm.auto import tqdm

from fdm.io.array import Array, reading
from fdm.io.files import writing
from fdm.io.lazy import Mapped, blocks, is_quick

EAGER_BYTES = 2**26
BLOCK = 2**24  # values; a small block of a chunked file would be written as many short runs
PREFIX = "fdm-unpacked-"


class Scratch:
    """A temporary folder. Its lock tells it from one whose process was killed."""

    def __init__(self) -> None:
        for left in Path(tempfile.gettempdir()).glob(f"{PREFIX}*/arrays.h5"):
            with suppress(Timeout, OSError), FileLock(left.with_name("lock"), timeout=0):
                shutil.rmtree(left.parent)
        self.path = Path(tempfile.mkdtemp(prefix=PREFIX), "arrays.h5")
        (lock := FileLock(self.path.with_name("lock"), thread_local=False)).acquire()
        weakref.finalize(self, _remove, self.path.parent, lock, os.getpid())


def _remove(folder: Path, lock: FileLock, owner: int) -> None:
    if os.getpid() == owner:  # and not a loader's forked worker
        lock.release()
        shutil.rmtree(folder, ignore_errors=True)


class Copy(Mapped):
    scratch: Scratch


def _kind(array: Array) -> np.dtype:
    return np.result_type(array.values.dtype, np.float32)  # which has room for NaN


def _bytes(arrays: list[Array]) -> int:
    return sum(math.prod(array.shape) * _kind(array).itemsize for array in arrays)


def _fill(target: np.ndarray | h5py.Dataset, array: Array) -> None:
    for block in tqdm(blocks(array.values, BLOCK), f"Reading {array}", leave=False, delay=2):
        with reading(array.path):
            values = array.values[block]
        target[block] = np.ascontiguousarray(values, target.dtype)


def unpacked(arrays: list[Array]) -> list[Array]:
    small = _bytes(arrays) <= EAGER_BYTES
    slow = {
        k: one
        for k, one in enumerate(arrays)
        if not (isinstance(one.values, np.ndarray) if small else is_quick(one.values))
    }
    size, folder = _bytes([*slow.values()]), tempfile.gettempdir()
    if size <= EAGER_BYTES:
        for k, array in slow.items():
            _fill(values := np.empty(array.shape, _kind(array)), array)
            slow[k] = replace(array, values=values)
    elif size > 0.9 * shutil.disk_usage(folder).free:
        note = (
            f"Reading in place, which is slow: set TMPDIR to a disk with {size / 1e9:.1f} GB free"
        )
        slow = {k: replace(array, notes=(*array.notes, note)) for k, array in slow.items()}
    else:
        scratch, note = Scratch(), f"Unpacked {size / 1e9:.1f} GB into {folder}, until fdm ends"
        # Through a Python file, a full disk is an OSError.
        with writing(scratch.path), scratch.path.open("wb+") as raw, h5py.File(raw, "w") as file:
            for k, array in slow.items():
                _fill(target := file.create_dataset(str(k), array.shape, _kind(array)), array)
                copy = Copy(scratch.path, target.dtype, array.shape, target.id.get_offset())
                copy.scratch = scratch
                slow[k] = replace(array, values=copy, notes=(*array.notes, note))
    return [slow.get(k, array) for k, array in enumerate(arrays)]
