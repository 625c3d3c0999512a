"""Every job through Python and through the command, beside the least time that it could take."""

import itertools
import subprocess
import sys
import tempfile
import traceback
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout
from functools import partial
from pathlib import Path
from unittest import mock

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import fdm
from benchmarks.cells import QUIET, row
from benchmarks.timing import command, seconds
from fdm.cli import main
from fdm.networks import UNet
from fdm.seismic.born import Born, Survey

GRIDS = {1: (128,), 2: (32, 32), 3: (16, 16, 16)}
JOBS = "fit", "sample", "posterior", "extent", "evaluate", "simulate"


def fields(count: int, grid: tuple[int, ...]) -> np.ndarray:
    x = np.random.default_rng(0).standard_normal((count, *grid), np.float32)
    for axis, size in enumerate(grid, start=1):
        x = x.cumsum(axis) / size**0.5
    return x


def arguments(job: str, grid: tuple[int, ...], times: int, steps: int, folder: Path) -> list:
    """Of the command. `times` multiplies the examples, samples, members, cells or pairs."""
    run, out = folder / f"run{len(grid)}", Path(tempfile.mkdtemp(dir=folder))
    sample = ["sample", run, f"--out={out}/samples.npy"]
    if job == "fit":
        np.save(path := folder / f"{len(grid)}-{times}.npy", fields(1000 * times, grid))
        options = [f"--data.path={path}", f"--trainer.max_steps={steps}", "--preview.num=0"]
        where = f"--trainer.default_root_dir={out / 'run' if run.exists() else run}"
        return ["fit", "--config=configs/fields.yaml", *options, where]
    if job == "posterior":
        half = fields(1, grid)[0]
        half[grid[0] // 2 :] = np.nan
        np.save(out / "half.npy", half)
        return [*sample, f"--num={16 * times}", f"--observed={out}/half.npy", "--noise=0.1"]
    if job == "extent":
        longer = [round(size * (16 * times) ** (1 / len(grid))) for size in grid]
        return [*sample, "--num=1", "--extent", *longer]
    if job == "simulate":
        np.save(out / "line.npy", np.diff(fields(1, (400, 1000))[0], 2, 0))
        options = [f"--pairs={16 * times}", "--held_out=2", "--workers=1"]
        return ["simulate", out / "line.npy", f"--out={out}/pairs.h5", *options]
    evaluate = ["evaluate", run, f"--out={out}", f"--num={100 * times}"]
    return evaluate if job == "evaluate" else [*sample, f"--num={64 * times}"]


@contextmanager
def bare_time() -> Iterator[list[float]]:
    """Afterwards: the seconds of the same passes through the network or the solver, bare."""
    passes, forward, found = Counter(), UNet.forward, []

    def counted(network: UNet, x: torch.Tensor, level: torch.Tensor) -> torch.Tensor:
        precision = torch.is_autocast_enabled(x.device.type)
        passes[network, x.shape, x.device, torch.is_grad_enabled(), x.requires_grad, precision] += 1
        return forward(network, x, level)

    def again(network: UNet, x: torch.Tensor, backward: bool, bf16: bool) -> None:
        with torch.set_grad_enabled(backward), torch.autocast(x.device.type, torch.bfloat16, bf16):
            total = network(x, x.new_ones(len(x))).sum()
        if total.requires_grad:
            total.backward()

    with (
        mock.patch.object(UNet, "forward", counted),
        mock.patch.object(Born, "image", autospec=True, side_effect=Born.image) as images,
    ):
        yield found
    for (network, shape, device, backward, guided, bf16), count in passes.items():
        x = torch.randn(shape, device=device, requires_grad=guided)
        found.append(count * seconds(partial(again, network, x, backward, bf16)))
    if images.call_count:
        found.append(images.call_count * seconds(partial(Born.image, *images.call_args.args)))


def interfaces(
    jobs: tuple[str, ...] = JOBS,
    dimensions: tuple[int, ...] = (1, 2, 3),
    sizes: tuple[int, ...] = (1, 10),
    steps: int = 200,
) -> None:
    """Seconds, ratios to the floor, and peak memory. A command's floor adds torch's import.

    In Python the command's own function is called, after its imports. `steps` are those of a fit.
    """
    start = seconds(lambda: subprocess.run([sys.executable, "-c", "import torch"], check=True))
    fdm.evaluate(fdm.fit(fields(64, (8,)), max_steps=2, **QUIET), num=8)  # which imports
    Born(Survey(), (8, 8))
    row("job", "grid", "size", "floor", "Python", "ratio", "command", "ratio", "GB")
    with tempfile.TemporaryDirectory() as name:
        for grid, job, times in itertools.product(map(GRIDS.get, dimensions), jobs, sizes):
            if job == "simulate" and len(grid) != 2:
                continue
            if job not in ("fit", "simulate") and not Path(name, f"run{len(grid)}").exists():
                command(*arguments("fit", grid, 1, 20, Path(name)))
            words = partial(arguments, job, grid, times, steps, Path(name))
            work = partial(main, [*map(str, words())])
            with bare_time() as parts, redirect_stdout(sys.stderr):
                taken = seconds(work, 1)
            floor, (whole, peak) = sum(parts), command(*words())
            row(job, grid, times, floor, taken, taken / floor, whole, whole / (floor + start), peak)


class Counting(TorchDispatchMode):
    """Operations but for views, and those that read a value or make a tensor on the host."""

    WAITS = "_local_scalar_dense", "nonzero", "_linalg_check_errors", "_linalg_svd", "lift_fresh"

    def __init__(self) -> None:
        super().__init__()
        self.operations, self.waits = 0, Counter[str]()

    def __torch_dispatch__(self, function: Callable, types: tuple, args=(), kwargs=None) -> object:
        self.operations += not function.is_view
        if function.overloadpacket.__name__ in self.WAITS:
            ours = [one for one in traceback.extract_stack() if "/fdm/" in one.filename]
            self.waits[f"{Path(ours[-1].filename).name}:{ours[-1].lineno}" if ours else ""] += 1
        return function(*args, **kwargs or {})


def counts() -> None:
    """What would starve a GPU, counted on the CPU: for each step, and where the waits are."""
    data = fields(200, GRIDS[2])
    model = fdm.fit(data, max_steps=2, **QUIET)
    measured = {"observed": data[0], "noise": 0.1, "operator": fdm.Blur(2)}
    jobs = {
        "training": lambda steps: fdm.fit(data, max_steps=steps, limit_val_batches=0, **QUIET),
        "sampling": lambda steps: model.sample(2, steps=steps),
        "extent": lambda steps: model.sample(1, steps=steps, extent=(64, 64)),
        "blur posterior": lambda steps: model.sample(2, steps=steps, method="chains", **measured),
    }
    for name, job in jobs.items():
        job(24)  # which fills the caches
        found = [Counting(), Counting()]
        for counting, steps in zip(found, (25, 45), strict=True):
            with counting:
                job(steps)
        waits = {place: n / 20 for place, n in (found[1].waits - found[0].waits).most_common(4)}
        row(name, f"{(found[1].operations - found[0].operations) / 20:.0f} operations", waits)
