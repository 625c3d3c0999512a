"""Speed, memory and MNIST quality. Each subcommand prints what one run measured.

It uses a GPU if there is one. `--root` is a folder with MNIST's idx files.
"""

import gc
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from unittest import mock

import h5py
import numpy as np
import psutil
import torch
from jsonargparse import auto_cli
from lightning import Callback
from torch.utils.flop_counter import FlopCounterMode

import fdm
from fdm.commands.fit import parse
from fdm.data.mnist import MD5, MnistSdf, cached_distances, read_idx
from fdm.evaluation.features import FeatureDistance
from fdm.evaluation.sample_report import subset
from fdm.sampling import integrators
from fdm.sampling.noise import Noise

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
        time.sleep(0.01)
    if process.returncode:
        sys.exit(f"fdm {arguments[0]} failed")
    return time.perf_counter() - began, peak / 1e9


def judge(root: Path | None) -> FeatureDistance:
    """ResNet-18 distance to the first 10,000 training digits."""
    train, test = (cached_distances(read_idx(MnistSdf(root=root).find(name))) for name in MD5)
    distance = FeatureDistance("resnet18", [train[:10000]])
    print(f"Floor, 1,000 test digits: {distance(subset(test, 1000)):.2f}")
    return distance


def quality(runs: list[Path], root: Path | None = None) -> None:
    """The ResNet-18 distance of 1,000 samples of each run."""
    distance = judge(root)
    for run in runs:
        print(f"{run}: {distance(fdm.load(run).sample(1000)[:, None]):.2f}", flush=True)


def evaluations(
    run: Path,
    root: Path | None = None,
    counts: tuple[int, ...] = (4, 8, 16, 32, 250),
    samplers: tuple[str, ...] = (
        "multistep",
        "flow",
        "exponential",
        "euler",
        "DDIM",
        "DDPM",
        "Heun",
    ),
) -> None:
    """Quality against network evaluations, beside those azula samplers that allow gamma > 0."""
    import azula.sample
    from peers import AzulaDenoiser

    distance, model = judge(root), fdm.load(run)
    denoiser = AzulaDenoiser(model.process, model.steering.bind(bf16=True))

    def peer(name: str, count: int) -> np.ndarray:
        steps = count // 2 if name == "Heun" else count - 1
        sampler = getattr(azula.sample, f"{name}Sampler")(denoiser, steps=steps, silent=True)
        torch.manual_seed(0)
        parts = Noise([[0]], rows=1000, device=model.device).normal(model.process.c.shape).split(64)
        z = [sampler(part) for part in parts]
        if name != "Heun":
            z = [denoiser(part, torch.zeros(())).mean for part in z]
        return model.space.decode(torch.cat(z), model.given(None), model.layout.grid).cpu().numpy()

    for name in samplers:
        for count in counts:
            options = {"integrator": name, "steps": count, "bf16": True}
            options |= {"spacing": "uniform"} if name == "euler" else {}
            samples = (
                model.sample(1000, **options)[:, None] if name.islower() else peer(name, count)
            )
            print(f"{name}, {count} evaluations: {distance(samples):.2f}", flush=True)


def race(steps: int, root: Path | None = None, out: Path = Path("runs/race")) -> None:
    """The demo for `steps`, against the paper's process and sampler for ten times as many."""
    paper = "--model.gamma=0.05 --model.schedule.kind=cosine --model.times=uniform"
    paper += " --sampler.integrator=euler --sampler.spacing=uniform --sampler.steps=250"
    distance = judge(root)
    for name, count, options in ("fdm", steps, []), ("paper", 10 * steps, paper.split()):
        options += [f"--trainer.max_steps={count}", f"--trainer.default_root_dir={out / name}"]
        taken = command("fit", "--config=configs/demo.yaml", "--preview.num=0", *options)[0]
        score = distance(fdm.load(out / name).sample(1000, bf16=True)[:, None])
        print(f"{name}: {count} steps in {taken:.0f} s with start-up, distance {score:.2f}")


def sweep(steps: int, root: Path | None = None, out: Path = Path("runs/race")) -> None:
    """One change at a time from the demo's defaults."""
    distance = judge(root)
    for change in "", "gamma=0.5", "gamma=0.05", "times=uniform":
        run = out / (change or "fdm")
        options = [f"--trainer.max_steps={steps}", f"--trainer.default_root_dir={run}"]
        command(
            "fit",
            "--config=configs/demo.yaml",
            "--preview.num=0",
            *options,
            *[f"--model.{change}"] * bool(change),
        )
        for power in [integrators.POWER] if change else [7, integrators.POWER, 50]:
            with mock.patch.object(integrators, "POWER", power):
                score = distance(fdm.load(run).sample(1000, bf16=True)[:, None])
            print(
                f"{change or 'defaults'}, steps uniform in tau^(1/{power}): {score:.2f}", flush=True
            )


class Stopwatch(Callback):
    def __init__(self) -> None:
        self.times: list[float] = []

    def on_train_batch_end(self, *_: object) -> None:
        self.times.append(clock())


def time_steps(config: str, steps: int, *options: str) -> tuple[float, object, object]:
    """Seconds for a step of the real trainer, and its module and data."""
    parts = parse([f"--config={config}", *options, f"--trainer.max_steps={steps}"])
    planned, watch = parts.trainer, Stopwatch()
    kept = [one for one in planned.callbacks if type(one).__name__ == "Progress"]
    planned.callbacks, planned.limit_val_batches = [*kept, watch], 0
    planned.fit(parts.model, datamodule=parts.datamodule)
    module = parts.model.to(planned.strategy.root_device)
    return float(np.median(np.diff(watch.times)[steps // 4 :])), module, parts.datamodule


def speed(recipe: str = "configs/demo.yaml", root: Path | None = None) -> None:
    """The trainer against a bare loop, a fine grid against a coarse one, and --help."""
    step, module, data = time_steps(recipe, 200, *[f"--data.root={root}"] * bool(root))
    network, optimizer = module.steering.network, module.configure_optimizers()
    x = torch.randn(data.batch_size, 4, *module.steering.grid, device=module.device)
    level = torch.rand(len(x), device=module.device)

    def bare() -> None:
        optimizer.zero_grad()
        with torch.autocast(x.device.type, torch.bfloat16, enabled=module.bf16):
            out = network(x, level)
        (out.float() - x[:, 1:]).square().mean().backward()
        optimizer.step()

    loop = float(np.median([seconds(bare, 1) for _ in range(100)]))
    with FlopCounterMode(display=False) as counter:
        bare()
    print(f"Step: {1e3 * step:.1f} ms, bare loop {1e3 * loop:.1f} ms, ratio {step / loop:.2f}")
    size, precision = 8192 if GPU else 1024, torch.bfloat16 if module.bf16 else torch.float32
    square = torch.randn(size, size, device=module.device, dtype=precision)
    rate, peak = counter.get_total_flops() / step, 2 * size**3 / seconds(lambda: square @ square)
    print(f"Arithmetic: {rate / 1e12:.3f} TFLOP/s, {rate / peak:.0%} of a large matrix product's")
    coarse, fine = (seconds(lambda n=n: module.model.sample(64, grid=(n, n))) for n in (64, 256))
    print(f"64 samples: {coarse:.2f} s at 64, {fine:.2f} s at 256, ratio {fine / coarse:.2f}")
    print(f"fdm --help: {min(command('--help')[0] for _ in range(3)):.2f} s")


def paper(ours: str = "configs/mnist.yaml", root: Path | None = None, batch_size: int = 32) -> None:
    """Training time and sampling speed against the paper's network, from a few steps of each.

    The paper's batch is 32. A smaller one fits on a CPU, and understates its training time.
    """
    found = []
    for config, steps in (ours, 40), ("configs/paper/mnist.yaml", 12 if GPU else 4):
        options = [f"--data.root={root}"] * bool(root) + [f"--data.batch_size={batch_size}"] * bool(
            found
        )
        planned = parse([f"--config={config}"])
        step, module, data = time_steps(config, steps, *options)
        count, sampler = 256 if GPU else data.batch_size, planned.config_init.sampler
        keys, short = (
            [[k] for k in range(count)],
            replace(sampler, steps=2, langevin=0, bf16=module.bf16),
        )
        two = seconds(partial(module.model.draw, keys, short, (64, 64)), 2)
        found.append((step * planned.trainer.max_steps, count / (two / 2 * sampler.steps)))
        print(
            f"{config}: {step:.3f} s a step, {found[-1][0] / 60:,.1f} minutes, "
            f"{found[-1][1]:.4g} samples/s"
        )
        del module, planned
        gc.collect()
    print(
        f"Training: 1/{found[1][0] / found[0][0]:,.0f}. "
        f"Sampling: {found[0][1] / found[1][1]:,.0f} times."
    )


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
    auto_cli([quality, evaluations, race, sweep, speed, paper, memory])
