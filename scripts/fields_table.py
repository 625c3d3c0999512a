"""Train and judge public data sets with the same defaults. docs/results.md names the files."""

import math
from pathlib import Path

import numpy as np
import torch
from benchmarks.cells import SETS, trained
from jsonargparse import auto_cli

import fdm
from fdm.diffusion.basis import Basis
from fdm.evaluation.distances import sliced_wasserstein
from fdm.evaluation.samples import gaussian_fit
from fdm.plotting import figures
from fdm.plotting.report import with_error
from fdm.plotting.sample_report import subset


def darcy_at_32(samples: np.ndarray, train: np.ndarray, test: np.ndarray) -> None:
    """The 16 grid is every second point of the 32 grid, which puts point k at (k + 1) / 32."""
    basis, line = Basis(("cosine", "cosine")), torch.arange(1, 33) / 32
    real, count = torch.tensor(test).double().flatten(1) / 32, len(train)
    sets = {"fdm": samples[:count], "Gaussian fit": gaussian_fit(train, count), "floor": train}
    for name, fields in sets.items():
        x = (
            basis.evaluate(
                basis.analyze(torch.tensor(fields[:, 0]).double()), torch.cartesian_prod(line, line)
            )
            / 32
        )
        rng = np.random.default_rng(0)
        again = [
            sliced_wasserstein(x, real[rng.integers(len(real), size=len(real))]) for _ in range(20)
        ]
        print(
            f"| Darcy at 32 | {name} | {sliced_wasserstein(x, real):.5f} +- {np.std(again):.5f} |"
        )


def main(data: Path, out: Path = Path("runs/fields"), names: tuple[str, ...] = (*SETS,)) -> None:
    figure, grid = figures.panels(4, math.ceil(len(names) / 2), 3.3, 2.8)
    for column, name in zip([*grid[:2].T, *grid[2:].T], names, strict=False):
        model = trained(name, data, out)
        scores = fdm.evaluate(model, num=500, out=out / name / "evaluation")
        print(f"| {name} | {scores['held_out']} held out | {scores['memorisation']} |")
        for key in "sliced_wasserstein", "energy":
            cells = [
                with_error(scores[row], key)
                for row in ("fdm", "Gaussian fit", "floor", "advantage")
            ]
            print("|", " | ".join([name, key, *cells]), "|")
        examples = model.data.examples
        real, samples = (
            subset(examples.test.fields, 9),
            model.sample(700 if name == "darcy" else 9)[:, None],
        )
        for axes, label, fields in zip(
            column, ("held out", "fdm"), (real, samples[:9]), strict=True
        ):
            figures.draw_many(axes, fields, model.layout, 0, real)
            axes.set_title(f"{name}: {label}")
        if name == "darcy":
            test = np.load(data / "fields/darcy_test_32.npz")["y"]
            darcy_at_32(samples, subset(examples.train.fields, 700), test)
    figures.save(figure, out / "fields.png")


if __name__ == "__main__":
    auto_cli(main)
