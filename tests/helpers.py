import atexit
import json
import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil
import segyio
import torch
from lightning import Callback

from fdm.cli import main
from fdm.diffusion.mixture import GaussianMixture
from fdm.diffusion.process import Process
from fdm.diffusion.schedule import Schedule
from fdm.sampling.noise import Noise

STEPS = 30  # 140 training examples in batches of 8: the interruptions fall inside an epoch
QUICK = {"max_steps": 4, "batch_size": 8, "network_args": {"width": 16}, "accelerator": "cpu"}
QUICK |= {"bf16": False, "enable_progress_bar": False}


def smooth_fields(count, grid, seed=0):
    fields = np.random.default_rng(seed).standard_normal((count, *grid))
    for axis in range(1, fields.ndim):
        fields = fields.cumsum(axis) / np.sqrt(fields.shape[axis])
    return fields.astype(np.float32)


def write_segy(path, traces, headers):
    spec = segyio.spec()
    spec.format, spec.samples, spec.tracecount = 5, 4.0 * np.arange(traces.shape[1]), len(traces)
    with segyio.create(path, spec) as file:
        for k, trace in enumerate(traces):
            file.trace[k] = trace.astype("f4")
            file.header[k] = {byte: int(values[k]) for byte, values in headers.items()}
    return path


def fit_arguments(run, path, *options, steps=4):
    return [
        "fit",
        "--config=configs/fields.yaml",
        f"--data.path={path}",
        f"--trainer.default_root_dir={run}",
        f"--trainer.max_steps={steps}",
        "--trainer.accelerator=cpu",
        "--trainer.enable_progress_bar=false",
        "--model.network_args={width: 16}",
        "--model.bf16=false",
        "--data.batch_size=8",
        "--preview.num=0",
        *map(str, options),
    ]


def fit(run, path, *options, steps=4):
    assert main(fit_arguments(run, path, *options, steps=steps)) == 0
    return run


def succeed(*arguments):
    assert main([*map(str, arguments)]) == 0


def callback(name, **arguments):
    return "--trainer.callbacks+=" + json.dumps(
        {"class_path": f"helpers.{name}", "init_args": arguments}
    )


def start(run, path, *options, launcher=(), **variables):
    arguments = [
        sys.executable,
        *launcher,
        "-m",
        "fdm",
        *fit_arguments(run, path, *options, steps=STEPS),
    ]
    environment = {**os.environ, "PYTHONPATH": str(Path(__file__).parent), **variables}
    with (run.parent / f"{run.name}{variables.get('SLURM_PROCID', '')}.log").open("w") as log:
        process = subprocess.Popen(
            arguments, env=environment, stdout=log, stderr=log, start_new_session=True
        )
    process.log = Path(log.name)
    return process


def finish(process):
    try:
        return process.wait(180), process.log.read_text()
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return str(probe.getsockname()[1])


def tensor(values):
    return torch.tensor(values, dtype=torch.float64)


def make_process(c, gamma=0.5, clock=10.0, **options):
    return Process(
        tensor([c]), gamma=gamma, schedule=Schedule(kind="constant", beta=clock), **options
    )


def make_mixture(weights, means, variances):
    return GaussianMixture(tensor(weights), tensor(means)[:, None], tensor(variances)[:, None])


def noise(count, seed=0):
    return Noise([[seed]], rows=count, dtype=torch.float64)


def gaussian_misfit(samples, mean, covariance):
    """The largest error of the whitened mean and covariance, in Monte Carlo standard errors."""
    samples, mean, covariance = (torch.as_tensor(x).double() for x in (samples, mean, covariance))
    white = (samples.flatten(1) - mean) @ torch.linalg.cholesky(covariance).inverse().T
    identity = torch.eye(len(mean))
    spread = (white.T.cov() - identity) / (1 + identity).sqrt()
    return float(max(white.mean(0).abs().max(), spread.abs().max())) * len(samples) ** 0.5


class Kill(Callback):
    """Signals its own process, on the last rank, in the middle of a step."""

    def __init__(self, batch: int, signal: int):
        self.batch, self.signal = batch, signal

    def on_before_backward(self, trainer, module, loss):
        last = trainer.global_rank == trainer.world_size - 1
        if last and trainer.fit_loop.epoch_loop.batch_idx == self.batch:
            os.kill(os.getpid(), self.signal)


class KillJob(Callback):
    """Signals every process of the job, as a scheduler does."""

    def __init__(self, step: int):
        self.step = step

    def on_before_backward(self, trainer, module, loss):
        if trainer.global_step == self.step and trainer.is_global_zero:
            own = psutil.Process()
            for process in *own.children(recursive=True), own:
                with suppress(psutil.NoSuchProcess):  # W&B takes its own helpers along
                    process.terminate()
            time.sleep(1)
            atexit.register(time.sleep, 7)


class Fail(Callback):
    def __init__(self, rank: int):
        self.rank = rank

    def on_train_batch_start(self, trainer, *_):
        if trainer.global_rank == self.rank:
            raise RuntimeError("this rank broke")
        time.sleep(1000)


class Poison(Callback):
    def on_after_backward(self, trainer, module):
        if trainer.global_step == 3:
            next(module.steering.parameters()).grad.fill_(torch.nan)


class Witness(Callback):
    """Saves each rank's weights, and its loss on one batch that all ranks share."""

    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        if batch_idx == 0:
            same = batch._replace(fields=torch.ones_like(batch.fields))
            self.seen = {"fields": batch.fields, "loss": module.training_step(same, 0).item()}

    def on_train_end(self, trainer, module):
        path = Path(trainer.default_root_dir) / f"rank{trainer.global_rank}.pt"
        torch.save({**getattr(self, "seen", {}), "weights": dict(module.named_parameters())}, path)


class Tiny(torch.nn.Module):
    """A user's own network, with dropout and a buffer."""

    def __init__(self, shape, width=4):
        super().__init__()
        self.layers = torch.nn.Sequential(
            torch.nn.Conv2d(shape.inputs, width, 1),
            torch.nn.BatchNorm2d(width),
            torch.nn.Dropout(0.1),
            torch.nn.Conv2d(width, shape.outputs, 1),
        )

    def forward(self, x, level):
        return 0.01 * self.layers(x)
