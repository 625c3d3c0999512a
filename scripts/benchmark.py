"""Speed, memory and MNIST quality. Each subcommand prints what one run measured.

It uses a GPU if there is one. `root` is a folder with MNIST's idx files, labels too.
"""

import tempfile
from functools import partial
from pathlib import Path

import h5py
import numpy as np
import torch
from benchmarks.cells import cells
from benchmarks.detail import detail, mixed, published
from benchmarks.drift import drift
from benchmarks.files import files, lazy
from benchmarks.interfaces import counts, interfaces
from benchmarks.inverse import inverse
from benchmarks.race import race
from benchmarks.timing import GPU, clock, command, seconds
from benchmarks.whole import area, texture, traces
from jsonargparse import auto_cli
from lightning import Callback, Trainer
from mnist_quality import evaluations, quality, sweep
from torch.utils.flop_counter import FlopCounterMode

import fdm
from fdm.cli.fit import parse
from fdm.diffusion.steering import VIEWS

STRIDE = 10 if GPU else 1  # steps between readings of the clock, which waits for a GPU
SAMPLES = 1024 if GPU else 64


class Stopwatch(Callback):
    def __init__(self) -> None:
        self.times: list[float] = []

    def on_train_batch_end(self, trainer: Trainer, module: object, *_: object) -> None:
        self.module = module
        if trainer.global_step % STRIDE == 0:
            self.times.append(clock())


def time_steps(config: str, steps: int, *options: str) -> tuple[float, object, object]:
    """Seconds for a step of the real trainer, and its module and data."""
    settings, watch = parse([f"--config={config}", *options]), Stopwatch()
    quiet = {"run": None, "preview": None, "limit_val_batches": 0, "enable_progress_bar": False}
    model = fdm.fit(**settings | quiet | {"max_steps": steps, "callbacks": [watch]})
    warm = np.diff(watch.times)[len(watch.times) // 4 :]
    return float(np.median(warm)) / STRIDE, watch.module.to(model.device), model.data


def speed(recipe: str = "configs/demo.yaml", root: Path | None = None, steps: int = 200) -> None:
    """The trainer against a bare loop and other paths, a fine grid against a coarse one, --help."""
    options = [f"--data.root={root}"] * bool(root)
    step, module, data = time_steps(recipe, steps, *options)
    network, optimizer = module.steering.network, module.configure_optimizers()
    x = torch.randn(data.batch_size, VIEWS, *module.steering.grid, device=module.device)
    level = torch.rand(len(x), device=module.device)

    def bare() -> None:
        optimizer.zero_grad()
        with torch.autocast(x.device.type, torch.bfloat16, enabled=module.bf16):
            out = network(x, level)
        (out.float() - x[:, :1]).square().mean().backward()
        optimizer.step()

    def stride() -> None:
        for _ in range(STRIDE):
            bare()

    loop = float(np.median([seconds(stride, 1) for _ in range(steps // 2 // STRIDE)])) / STRIDE
    with FlopCounterMode(display=False) as counter:
        bare()
    print(f"Step: {1e3 * step:.1f} ms, bare loop {1e3 * loop:.1f} ms, ratio {step / loop:.2f}")
    size, precision = 8192 if GPU else 1024, torch.bfloat16 if module.bf16 else torch.float32
    square = torch.randn(size, size, device=module.device, dtype=precision)
    rate, peak = counter.get_total_flops() / step, 2 * size**3 / seconds(lambda: square @ square)
    print(f"Arithmetic: {rate / 1e12:.3f} TFLOP/s, {rate / peak:.0%} of a large matrix product's")
    draw = partial(module.model.sample, SAMPLES, bf16=module.bf16)
    coarse, fine = (seconds(partial(draw, grid=(n, n))) for n in (64, 256))
    print(f"Samples: {coarse:.2f} s at 64, {fine:.2f} s at 256, ratio {fine / coarse:.2f}")
    print(f"fdm --help: {min(command('--help')[0] for _ in range(3)):.2f} s")
    for change in "bf16=false", "compile=true":
        began = clock()
        other = time_steps(recipe, steps // 2, *options, f"--model.{change}")[0]
        start = clock() - began - steps // 2 * other
        print(f"{change}: {other / step:.2f} times the step, after {start:.0f} s of start-up")


def paper(
    ours: str = "configs/mnist.yaml",
    root: Path | None = None,
    batch_size: int = 32,
    samples: int = SAMPLES,
) -> None:
    """Our training and sampler against the paper's network, both extrapolated from a few steps.

    The paper's batch is 32. A smaller one fits on a CPU, and understates its training time.
    """
    options, figures = [f"--data.root={root}"] * bool(root), []
    for config, changes in (
        (ours, []),
        ("configs/paper/mnist.yaml", [f"--data.batch_size={batch_size}"]),
    ):
        planned = parse([f"--config={config}"])
        step, module, _ = time_steps(config, 4 * STRIDE, *options, *changes)
        model, bf16 = module.model, module.bf16
        if config == ours:
            taken = seconds(partial(model.sample, samples, grid=(64, 64), bf16=bf16))
        else:  # only its network's passes count, in our precision and without its Langevin steps
            z = torch.randn(min(samples, 256), *model.process.c.shape, device=module.device)
            taken = seconds(partial(model.steering.bind(bf16=bf16), z, 1.0))
            taken *= planned["sampler"].steps * samples / len(z)
        figures.append(np.array([step * planned["max_steps"] / 60, taken]))
        print(
            f"{config}: {figures[-1][0]:,.1f} minutes, {samples / taken:.4g} samples/s", flush=True
        )
    print("Training: 1/{:,.0f}. Sampling: {:,.0f} times.".format(*figures[1] / figures[0]))


def memory() -> None:
    """Peak memory for ten times the examples, and for a half-observed field of 256 x 256."""
    rng = np.random.default_rng(0)

    def fields(count: int, size: int) -> np.ndarray:
        return rng.standard_normal((count, size, size), np.float32).cumsum(1).cumsum(2) / size

    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)

        def fit(path: Path, steps: int) -> float:
            options = [
                f"--data.path={path}",
                f"--trainer.default_root_dir={path}.run",
                "--preview.num=0",
            ]
            return command(
                "fit", "--config=configs/fields.yaml", f"--trainer.max_steps={steps}", *options
            )[1]

        for count in 10000, 100000:
            np.save(folder / f"{count}.npy", values := fields(count, 64))
            with h5py.File(folder / f"{count}.h5", "w") as file:
                file["x"] = values
            peaks = [fit(folder / f"{count}.{suffix}", 30) for suffix in ("npy", "h5")]
            print(
                f"{count:,} examples, {values.nbytes / 1e9:.2f} GB: "
                f".npy {peaks[0]:.2f} GB, HDF5 {peaks[1]:.2f} GB"
            )
        for size in 128, 256:
            np.save(path := folder / f"large{size}.npy", fields(200, size))
            fit(path, 2)
            half = fields(1, size)[0] + 0.05 * rng.standard_normal((size, size))
            half[size // 2 :] = np.nan
            np.save(folder / "half.npy", half)
            options = ["--observed", folder / "half.npy", "--noise=0.05", "--num=4", "--steps=16"]
            taken, peak = command("sample", f"{path}.run", *options, "--out", folder / "out.npy")
            print(f"{size} x {size}, half observed: {peak:.2f} GB, {taken:.0f} s")


if __name__ == "__main__":
    speeds = [interfaces, counts, speed, paper, memory, files, lazy, area]
    fields = [cells, texture, traces, detail, mixed, drift]
    auto_cli([quality, evaluations, race, sweep, inverse, published, *fields, *speeds])
