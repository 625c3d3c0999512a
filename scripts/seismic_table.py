"""Score two classical estimates and any trained runs on the same held-out seismic pairs."""

from pathlib import Path

import numpy as np
import torch
from jsonargparse import auto_cli

import fdm
from fdm.data.seismic import Seismic
from fdm.evaluation.ensembles import Calibration
from fdm.evaluation.posteriors import calibrate
from fdm.model.fitting import fit_statistics
from fdm.model.settings import Settings
from fdm.plotting.report import with_error
from fdm.space.layout import spread_out
from fdm.space.space import Space

POINT = "relative_error", "mean_absolute_error", "crps"
ENSEMBLE = *POINT, "mean_deviation", "spread_over_error", "coverage_50", "coverage_90"


def show(name: str, calibration: Calibration, columns: tuple[str, ...]) -> None:
    scores = calibration.scores()
    print("|", " | ".join([name, *(with_error(scores, key) for key in columns)]), "|", flush=True)


def as_if_128(calibration: Calibration) -> None:
    """Take out of the mean's error what a smaller ensemble's Monte Carlo noise adds to it."""
    rows, count = calibration.rows, calibration.members
    excess = np.divide(rows["variance"], rows["squared_error"]) * (1 - count / 128) / (count + 1)
    for name in "relative_error", "mean_absolute_error":
        rows[name] = list(rows[name] * np.sqrt(1 - excess))


def main(
    pairs: Path,
    runs: tuple[Path, ...] = (),
    test_path: Path | None = None,
    cases: int = 32,
    members: int = 128,
    steps: int | None = None,
    langevin: int | None = None,
    bf16: bool = False,
) -> None:
    examples = Seismic(path=pairs, test_path=test_path).examples
    train, test = examples.train, examples.test
    chosen, fitted = spread_out(len(test), cases), spread_out(len(train), 1024)
    truth, image = test.fields[chosen], test.conditions[chosen]
    x, y = train.fields[fitted], train.conditions[fitted]
    gain = (x * y).sum((0, 2), keepdims=True) / (y * y).sum((0, 2), keepdims=True).clip(1e-300)
    space = Space(
        examples.layout, fit_statistics(Settings(), examples.layout, train.fields, train.conditions)
    )
    linear = space.decode(
        torch.zeros(()), space.given(torch.from_numpy(image)), examples.layout.grid
    )
    print("Columns:", ", ".join(ENSEMBLE))
    for name, estimates in (
        ("migrated image, best gain at each depth", gain * image),
        ("linear", linear.numpy()),
    ):
        calibration = Calibration()
        for case, estimate in zip(truth, estimates, strict=True):
            calibration.add(case, [np.stack([estimate] * 2)])
        show(name, calibration, POINT)
    options = {
        key: value
        for key, value in {"steps": steps, "langevin": langevin}.items()
        if value is not None
    }
    for run in runs:
        model, found = fdm.load(run), Calibration()
        if members >= 16:
            found = calibrate(
                model, (test.fields, test.conditions), None, chosen, members, bf16=bf16, **options
            )["fdm"]
        else:  # several cases must share a batch, or the FNO spends its time reading weights
            ensembles = model.sample(members, condition=image, batch_size=32, bf16=bf16, **options)
            for case, ensemble in zip(truth, ensembles, strict=True):
                found.add(case, [ensemble])
        as_if_128(found)
        show(run.name, found, ENSEMBLE)


if __name__ == "__main__":
    auto_cli(main)
