"""Share a job's batches out among devices and ranks, and hand them back in order."""

import copy
import math
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from operator import mul

import numpy as np
import torch
from torch import Tensor

from fdm.errors import require
from fdm.io.spool import Drawn, Spool
from fdm.model.prior import Prior
from fdm.resources import require_memory
from fdm.space.layout import Layout

# The most modes on the band, and values on the output grid, that a default batch holds.
CPU_BATCH, GPU_BATCH = (2**16, 2**22), (2**20, 2**25)
WINDOW_BYTES = 100  # of the windows' states, for each value of a wide field

Job = Callable[[Prior, int, int], tuple[Tensor, Tensor]]
"""From a model and a range of samples to their fields, and their misfits if they have any."""


def default_batch(model: Prior, grid: Sequence[int]) -> int:
    values = model.layout.channels * math.prod(grid)
    modes, room = CPU_BATCH if model.device.type == "cpu" else GPU_BATCH
    return max(1, min(modes // math.prod(model.space.band), room // values, 1024))


def checked_batch(
    model: Prior, asked: int | None, num: int, grid: tuple[int, ...], wide: Layout | None
) -> int:
    """The samples in a batch, if memory holds them. A `wide` field batches its windows itself."""
    usual, values = default_batch(model, grid), 24 * model.layout.channels * math.prod(grid)
    matrices, remedy = math.fsum(map(mul, grid, model.space.modes)), "lower `grid` or `batch_size`"
    if wide:
        usual = max(1, usual * model.layout.size // wide.size)
        values, remedy = values + WINDOW_BYTES * wide.size, "lower `extent` or `grid`"
        matrices = 2 * math.fsum(map(mul, grid, wide.grid)) if grid != wide.grid else 0
    batch = min(asked or usual, 2**20)
    need = values * min(batch, num) + 32 * matrices
    require_memory(need, f"a batch on the grid {list(grid)}", remedy)
    return batch


def batches(
    model: Prior, job: Job, total: int, size: int, devices: int, spool: Spool | None
) -> Iterator[Drawn]:
    """Fields in the file's order and precision, and misfits. Of ranks, only the leader yields."""
    models, layout = [model] * devices, model.layout
    if model.device.type == "cuda" and devices > 1:
        count = torch.cuda.device_count()
        require(devices <= count, f"`devices` is {devices}, and this machine has {count} GPUs")
        torch.linalg.cholesky(torch.eye(1, device=model.device))  # load it before the threads do
        models = [copy.deepcopy(model).to(f"cuda:{index}") for index in range(devices)]
    size = min(size, math.ceil(total / spool.ranks)) if spool else size

    def draw(model: Prior, start: int) -> Drawn:
        fields, misfits = job(model, start, min(start + size, total))
        values = fields.to(getattr(torch, layout.dtype)).cpu().numpy()
        return layout.to_file(values), np.asarray(misfits.cpu())

    def run(model: Prior, start: int) -> Drawn:
        work = partial(draw, model, start)
        return spool.kept(f"{start}+{size}", work) if spool else work()

    def generate(starts: range) -> Iterator[Drawn]:
        with ThreadPoolExecutor(devices) as pool:
            for first in range(0, len(starts), devices):
                yield from (pool.map if devices > 1 else map)(run, models, starts[first:][:devices])

    def shared() -> Iterator[Drawn]:
        starts = range(0, total, size)
        if spool and spool.ranks > 1:
            for _ in generate(starts[spool.rank :: spool.ranks]):
                pass
        if spool is None or spool.leads:
            yield from generate(starts)

    return shared()
