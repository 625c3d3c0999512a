"""Clocks for functions and for commands."""

import sys
import time
from collections.abc import Callable
from contextlib import suppress

import psutil
import torch

GPU = torch.cuda.is_available()


def clock() -> float:
    if GPU:
        torch.cuda.synchronize()
    return time.perf_counter()


def seconds(work: Callable[[], object], repeats: int = 3) -> float:
    times = []
    for _ in range(repeats):
        began = clock()
        work()
        times.append(clock() - began)
    return min(times)


def command(*arguments: object) -> tuple[float, float]:
    """Seconds and peak gigabytes of one fdm command."""
    began, peak = time.perf_counter(), 0
    process = psutil.Popen([sys.executable, "-m", "fdm", *map(str, arguments)], stdout=sys.stderr)
    while process.poll() is None:  # the kernel's own peak would include this process's memory
        with suppress(psutil.Error):
            peak = max(peak, process.memory_info().rss)
        time.sleep(0.05)
    if process.returncode:
        sys.exit(f"fdm {arguments[0]} failed")
    return time.perf_counter() - began, peak / 1e9
