"""The MNIST-SDF experiments of benchmark.py, scored by their texture and by their legibility."""

import csv
import math
import sys
from collections.abc import Iterable
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path
from unittest import mock

import numpy as np
import torch
from benchmarks.legibility import Reader
from torch import Tensor

import fdm
from fdm.cli import fit
from fdm.data.mnist import MD5, MnistSdf, cached_distances, read_idx
from fdm.diffusion.process import Process
from fdm.evaluation.features import FeatureDistance
from fdm.model.model import Model
from fdm.networks import Shape, UNet
from fdm.plotting.sample_report import subset
from fdm.sampling import integrators
from fdm.sampling.noise import Noise
from fdm.training.devices import has_fast_bf16

SAMPLES = 1000
LABELS = "train-labels-idx1-ubyte", "a25bea736e30d166cdddb491f175f624"  # and its MD5
TUNING_SEED = 100  # so that no reported sample had a say in the defaults
SAMPLERS = "flow", "multistep", "exponential", "euler", "DDIM", "DDPM", "PC", "Ito", "Heun"
BLIND = f"--model.network={__name__}.Blind"
CHANGES = {
    "defaults": [],
    "gamma 0.5": ["--model.gamma=0.5"],
    "gamma 0.05": ["--model.gamma=0.05"],
    "times uniform": ["--model.times=uniform"],
    "times flat": [],
    "times narrow": [],
    "no estimate": [BLIND, "--model.network_args={channel: 0}"],
    "no coloured state": [BLIND, "--model.network_args={channel: 1}"],
    "no white state": [BLIND, "--model.network_args={channel: 2}"],
}
LEVELS = {  # quantile functions of the training level
    "times flat": lambda q: q,
    "times narrow": lambda q: torch.acos(1 - 2 * q) / math.pi,
}


class Blind(UNet):
    """The U-Net without one of its inputs."""

    def __init__(self, shape: Shape, *, channel: int) -> None:
        super().__init__(shape)
        self.register_buffer("seen", (torch.arange(shape.inputs) != channel).view(-1, 1, 1))

    def forward(self, x: Tensor, level: Tensor) -> Tensor:
        return super().forward(x * self.seen, level)


class Judge:
    """Distances to the first 10,000 training digits, or for tuning to the last 10,000."""

    def __init__(self, root: Path | None, tuning: bool = False) -> None:
        data = MnistSdf(root=root)
        train, test = (cached_distances(read_idx(data.find(name))) for name in MD5)
        reference = train[-10000:] if tuning else train[:10000]
        self.distance = FeatureDistance("resnet18", [reference])
        self.reader = Reader(train, data.find(*LABELS), reference)
        real = subset(train[:-10000] if tuning else test, 3 * SAMPLES)
        print(f"Floor, {SAMPLES:,} other digits: {self(np.split(real, 3))}", flush=True)

    def __call__(self, draws: Iterable[np.ndarray]) -> str:
        texture, shape, unsure = np.transpose([(self.distance(x), *self.reader(x)) for x in draws])
        return (
            f"ResNet-18 {summary(texture)}, classifier {summary(shape, 1)}, "
            f"unreadable {summary(100 * unsure, 1)}%"
        )


def digits(model: Model, seed: int, **options: object) -> np.ndarray:
    return model.sample(SAMPLES, seed=seed, bf16=has_fast_bf16(model.device), **options)[:, None]


def summary(values: np.ndarray | list[float], places: int = 2) -> str:
    """The mean, and its standard error if there are several."""
    error = np.std(values) / math.sqrt(max(1, len(values) - 1))
    return f"{np.mean(values):.{places}f}" + f" ± {error:.{places}f}" * (len(values) > 1)


def train(run: Path, steps: int, seed: int, options: list[str]) -> tuple[Model, float]:
    """The demo's model, and its validation loss."""
    run = run.with_name(f"{run.name.replace(' ', '-')}-{steps}-{seed}")
    settings = {
        "config": "configs/demo.yaml",
        "seed_everything": seed,
        "preview.num": 0,
        "trainer.max_steps": steps,
        "trainer.val_check_interval": steps,
        "trainer.log_every_n_steps": steps,
        "trainer.default_root_dir": run,
    }
    with redirect_stdout(sys.stderr):
        fit.main([*(f"--{key}={value}" for key, value in settings.items()), *options])
    with (run / "metrics.csv").open() as file:
        (row,) = csv.DictReader(file)
    return fdm.load(run, trust=[__name__]), float(row["val/loss"])


def quality(
    runs: list[Path], root: Path | None = None, seeds: int = 3, steps: tuple[int, ...] = ()
) -> None:
    """The scores of each run's samples, with its own steps or with each number of `steps`."""
    judge = Judge(root)
    for run in runs:
        model = fdm.load(run)
        for count in steps or [model.sampler.steps]:
            scores = judge(digits(model, seed, steps=count) for seed in range(seeds))
            print(f"{run}, {count} steps: {scores}", flush=True)


def peer_digits(model: Model, seed: int, *, name: str, count: int) -> np.ndarray:
    """From a sampler of azula, on fdm's step grid, with at most `count` evaluations."""
    import azula.sample
    from peers import AzulaDenoiser

    denoiser = AzulaDenoiser(model.process, model.steering.bind(bf16=has_fast_bf16(model.device)))
    steps = (count - 1) // (2 if name in ("Heun", "PC") else 1)
    sampler = getattr(azula.sample, f"{name}Sampler")(denoiser, steps=steps, silent=True)
    torch.manual_seed(seed)
    start = Noise([[seed]], rows=SAMPLES, device=model.device).normal(model.process.c.shape)
    z = [denoiser(sampler(part), torch.zeros(())).mean for part in start.split(64)]
    return model.space.decode(torch.cat(z), model.given(None), model.layout.grid).cpu().numpy()


def evaluations(
    run: Path,
    root: Path | None = None,
    counts: tuple[int, ...] = (4, 8, 16, 32, 250),
    samplers: tuple[str, ...] = SAMPLERS,
    seeds: int = 3,
) -> None:
    """Quality against network evaluations, beside those azula samplers that allow gamma > 0."""
    judge, model = Judge(root), fdm.load(run)
    for name in samplers:
        for count in counts:
            draw = partial(peer_digits, name=name, count=count)
            if name.islower():
                draw = partial(digits, integrator=name, steps=count)
            scores = judge(draw(model, seed) for seed in range(seeds))
            print(f"{name}, {count} evaluations: {scores}", flush=True)


def sweep(
    steps: int,
    root: Path | None = None,
    seeds: int = 2,
    changes: tuple[str, ...] = tuple(CHANGES),
    out: Path = Path("runs/sweep"),
) -> None:
    """One change at a time from the demo's defaults, on digits that no other score uses."""
    judge, usual = Judge(root, tuning=True), Process.training_clock
    for name in changes:

        def clock(process: Process, q: Tensor, _: str, name: str = name) -> Tensor:
            return process.clock_at(LEVELS[name](q))

        with mock.patch.object(Process, "training_clock", clock if name in LEVELS else usual):
            runs = [train(out / name, steps, seed, CHANGES[name]) for seed in range(seeds)]
        # Losses compare only at the same rates and clocks.
        same = name == "defaults" or BLIND in CHANGES[name]
        loss = f", validation loss {summary([run[1] for run in runs], 4)}" * same
        for power in [integrators.POWER, *[7, 50] * (name == "defaults")]:
            with mock.patch.object(integrators, "POWER", power):
                scores = judge(digits(run[0], TUNING_SEED + k) for k, run in enumerate(runs))
            print(f"{name}, steps uniform in tau^(1/{power}): {scores}{loss}", flush=True)
