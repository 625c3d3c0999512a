"""Guards for disk, memory and signals."""

import os
import shutil
import signal
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path

import psutil

from fdm.errors import FdmError, require

STOP_SIGNALS = [
    getattr(signal, name) for name in ("SIGTERM", "SIGINT", "SIGUSR1") if hasattr(signal, name)
]


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a temporary path that becomes `path` only once it is whole and on the disk."""
    temporary = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.tmp")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        temporary.touch()
        try:
            yield temporary
            with temporary.open("rb+") as file:
                os.fsync(file.fileno())
            temporary.replace(path)
        finally:
            temporary.unlink(missing_ok=True)
    except OSError as error:
        raise FdmError(f"cannot write {path}: {error.strerror or error}") from error


def write_text(path: Path, text: str) -> None:
    with replacing(path) as temporary:
        temporary.write_text(text, encoding="utf-8")


@cache
def memory_limit() -> int:
    """The machine's memory, or the lower limit that a scheduler or a container sets by cgroup."""
    limits, own = [psutil.virtual_memory().total], Path("/proc/self/cgroup")
    for line in own.read_text().splitlines() if own.exists() else []:
        group = Path("/sys/fs/cgroup" + line.rpartition(":")[2])
        files = [folder / "memory.max" for folder in (group, *group.parents)]
        values = [file.read_text().strip() for file in files if file.is_file()]
        limits += [int(value) for value in values if value.isdigit()]
    return min(limits)


def require_memory(size: float, what: str, remedy: str) -> None:
    """Refuse a request of `size` bytes that this machine cannot hold."""
    total = memory_limit()
    require(
        size < total,
        f"{what} needs about {size / 1e9:,.0f} GB of memory and this machine has "
        f"{total / 1e9:,.0f} GB; {remedy}",
    )


def require_disk(size: float, path: Path) -> None:
    free = shutil.disk_usage(path.parent).free
    require(
        size < free,
        f"{path} needs {size / 1e9:,.1f} GB and its disk has {free / 1e9:,.1f} GB free",
    )
