"""Posteriors under a learned MNIST-SDF prior, against DPS with as many network passes.

Each step of either method takes one pass forward and one back.
"""

import itertools
from pathlib import Path

import numpy as np
import torch
from jsonargparse import auto_cli
from peers import dps

import fdm
from fdm.data.mnist import MnistSdf
from fdm.evaluation.ensembles import Calibration
from fdm.evaluation.posteriors import calibrate, simulate_measurement
from fdm.model.model import Model
from fdm.plotting import figures
from fdm.plotting.report import with_error
from fdm.sampling.noise import Noise
from fdm.sampling.sampler import Sampler
from fdm.space.layout import spread_out

NOISE = 0.01  # a third of a cell; the fields' standard deviation is 0.128
TASKS = {
    "lower half missing": {"operator": None, "mask": np.arange(1024).reshape(32, 32) < 512},
    "blur of 2 cells": {"operator": fdm.Blur(2), "mask": 1},
    "2% of the points": {
        "operator": None,
        "mask": np.random.default_rng(0).permutation(1024).reshape(32, 32) < 20,
    },
}
# The step, as a multiple of 1 / |B|, and whether it is scaled by each mode's noise.
SETTINGS = [(1, False), *itertools.product((10, 30, 100, 300, 1000, 3000, 10000), [True])]


def run_dps(
    model: Model, fields: np.ndarray, task: dict, setting: tuple, members: int, steps: int
) -> Calibration:
    calibration = Calibration()
    for number, truth in enumerate(fields):
        values = simulate_measurement(model, truth, task["operator"], NOISE, task["mask"], number)
        seen = model.stream(
            1, observed=values, noise=NOISE, operator=task["operator"], steps=steps
        ).observation
        posterior = seen.posterior(model)
        measurement, taken = posterior.tilt.measurement, len(posterior.before + posterior.after) - 1

        def residual(z: torch.Tensor, m=measurement) -> torch.Tensor:
            return m.values - m(z.flatten(1).double())

        weight = setting[0] / measurement.largest_eigenvalue(torch.ones(())) ** 0.5
        noise, clocks = (
            Noise([[number]], rows=members, device=model.device),
            Sampler(steps=taken).clocks(model.process),
        )
        z = dps(model.process, model.steering.bind(), residual, clocks, noise, weight, setting[1])
        z = z.nan_to_num(1e3).clamp(-1e3, 1e3)
        calibration.add(truth, [model.space.decode(z, model.given(None), (32, 32)).cpu().numpy()])
        calibration.rows["misfit"].append(float(residual(z).square().mean().sqrt()))
    return calibration


def main(
    run: Path,
    root: Path | None = None,
    cases: int = 32,
    members: int = 8,
    steps: int = 64,
    out: Path = Path("runs/posterior-mnist.png"),
) -> None:
    model, test = fdm.load(run), MnistSdf(root=root).examples.test.fields
    fields = test[spread_out(len(test), cases)]
    tuning = MnistSdf(excerpt=True).examples.validation.fields[np.arange(4)]
    figure, grid = figures.panels(2 * len(TASKS), 4, 2.9, 1.05)
    for rows, (name, task) in zip(np.split(grid, len(TASKS)), TASKS.items(), strict=True):
        tried = {
            one: run_dps(model, tuning, task, one, 4, steps).scores()["crps"] for one in SETTINGS
        }
        best = min(tried, key=tried.get)
        print(f"{name}: DPS on validation digits { ({k: round(v, 4) for k, v in tried.items()}) }")
        ours = calibrate(
            model, fields, None, np.arange(cases), members, noise=NOISE, steps=steps, **task
        )
        theirs = run_dps(model, fields, task, best, members, steps)
        for label, found in ("fdm", ours), ("DPS", theirs):
            cells = [
                with_error(found.scores(), key)
                for key in ("crps", "misfit", "coverage_90", "spread_over_error")
            ]
            print("|", " | ".join([name, label, *cells]), "|", flush=True)
        gap = np.subtract(theirs.rows["crps"], ours.rows["crps"])
        print(f"CRPS of DPS minus fdm: {gap.mean():.5f} +- {gap.std(ddof=1) / cases**0.5:.5f}")
        for row, case, other in zip(rows, ours.cases, theirs.cases, strict=False):
            figures.show(row[0], figures.ink(case.truth)[0], "truth", cmap="gray_r")
            figures.show(row[1], case.given[0], name, cmap="RdGy", vmin=-0.2, vmax=0.2)
            for axes, draws, title in (row[2], case.draws, "fdm"), (row[3], other.draws, "DPS"):
                figures.show(
                    axes, figures.mosaic(figures.ink(draws[:, 0]), 4, 0), title, cmap="gray_r"
                )
    figures.save(figure, out)


if __name__ == "__main__":
    auto_cli(main)
