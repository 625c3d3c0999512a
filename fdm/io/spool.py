"""Batches of a long job, kept in a folder: so that it resumes, and so that ranks can share it."""

import glob
import os
import shutil
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import numpy as np
import psutil
from filelock import FileLock, Timeout

from fdm.io.files import replacing, writing
from fdm.io.readers import SEGY

LONG = 1.0  # seconds, and as many for each megabyte: a quicker batch is as soon drawn again

Drawn = tuple[np.ndarray, ...]


def _variable(*names: str, default: int = 0) -> int:
    """As torchrun sets it, or else srun."""
    return next((int(os.environ[name]) for name in names if name in os.environ), default)


def local_rank() -> int:
    return _variable("LOCAL_RANK", "SLURM_LOCALID")


@dataclass
class Spool:
    """For the file `out`. `key` stands for all that decides its content.

    Each rank draws its share. The first to come `leads`: it then gathers all, and draws what no
    live rank has taken. So tasks that only look like ranks, with other keys, each do their own job.
    """

    out: Path
    key: str
    rank: int = field(default_factory=lambda: _variable("RANK", "SLURM_PROCID"))
    ranks: int = field(default_factory=lambda: _variable("WORLD_SIZE", "SLURM_NTASKS", default=1))

    def __post_init__(self) -> None:
        self.began = psutil.Process().create_time()
        self.folder = self.out.parent / f".{self.out.name}.{self.key}.partial"

    def _is_written(self) -> bool:
        """Whether the leader has finished without this rank."""
        parts = f"{glob.escape(self.out.stem)}-*{self.out.suffix}"
        found = [*self.out.parent.glob(parts)] if self.out.suffix.lower() in SEGY else []
        return any(one.exists() and one.stat().st_mtime > self.began for one in (self.out, *found))

    @cached_property
    def leads(self) -> bool:
        if self.ranks == 1 or self._is_written():
            return self.ranks == 1
        self.lead = FileLock(self.folder / "lead.lock", blocking=False)
        with writing(self.folder), suppress(Timeout):
            self.lead.acquire()
        return self.lead.is_locked

    def count(self) -> int:
        return len([*self.folder.glob("*.npz")])

    def kept(self, name: str, draw: Callable[[], Drawn]) -> Drawn:
        path = self.folder / f"{name}.npz"
        if self.ranks == 1:
            return self._read_or_draw(path, draw)
        if not self.leads and self._is_written():
            return ()
        with writing(self.folder):
            lock = FileLock(path.with_suffix(".lock")).acquire()
        with lock:
            return self._read_or_draw(path, draw)

    def _read_or_draw(self, path: Path, draw: Callable[[], Drawn]) -> Drawn:
        if path.exists():
            with np.load(path) as stored:
                return tuple(stored.values())
        began, batch = time.monotonic(), draw()
        taken = time.monotonic() - began
        if self.ranks > 1 or taken > LONG * max(1, batch[0].nbytes / 1e6):
            with replacing(path) as temporary, temporary.open("wb") as file:
                np.savez(file, *batch)
        return batch

    def clear(self) -> None:
        """Also what other jobs left for this file, which is now replaced."""
        for folder in self.out.parent.glob(f".{glob.escape(self.out.name)}.*.partial"):
            shutil.rmtree(folder, ignore_errors=True)
