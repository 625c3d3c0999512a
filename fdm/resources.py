"""Guards for disk, memory and signals."""

import shutil
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path

from fdm.errors import require

STOP_SIGNALS = [
    getattr(signal, name) for name in ("SIGTERM", "SIGINT", "SIGUSR1") if hasattr(signal, name)
]


@contextmanager
def handling_stops(handler: Callable[[int, object], None]) -> Iterator[None]:
    """Python runs handlers in the main thread only, so in another this does nothing."""
    numbers = STOP_SIGNALS if threading.current_thread() is threading.main_thread() else []
    before = {number: signal.signal(number, handler) for number in numbers}
    try:
        yield
    finally:
        for number, earlier in before.items():
            signal.signal(number, earlier)


@cache
def memory_limit() -> int:
    """The machine's memory, or the lower limit that a scheduler or a container sets by cgroup."""
    import psutil  # here, so that the command's help need not wait for it

    limits, own = [psutil.virtual_memory().total], Path("/proc/self/cgroup")
    for line in own.read_text().splitlines() if own.exists() else []:
        _, controller, name = line.split(":", 2)  # version 2 names no controller
        group = Path(f"/sys/fs/cgroup/{controller}{name}")
        limit = "memory.limit_in_bytes" if controller else "memory.max"
        files = [folder / limit for folder in (group, *group.parents)]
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
