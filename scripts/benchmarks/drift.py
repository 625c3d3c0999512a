"""Whether known physics in the reference helps: two-phase fields, and an Allen-Cahn reaction."""

import numpy as np
import torch
from torch import Tensor

import fdm
from benchmarks import problems
from benchmarks.cells import QUIET, row
from benchmarks.timing import clock
from fdm.plotting.report import with_error
from fdm.plotting.sample_report import sample_report

SIZE, TEST = 16, 500


def reaction(x: Tensor) -> Tensor:
    """x - x^3, saturated. It drives a normalised field towards the phases at -1 and 1."""
    return 1.5 * torch.tanh(2 * (x - x**3))


def drift(counts: tuple[int, ...] = (50, 200, 2000), steps: int = 300) -> None:
    """The linear reference gets as many seconds as the drift's `steps` take."""
    fields = problems.permeabilities(max(counts) + 2 * TEST, 4, SIZE)
    test, others, train = np.split(fields[:, None], [TEST, 2 * TEST])

    def trained(count: int, steps: int, **options: object) -> tuple[fdm.Model, float]:
        began, checks = clock(), {"val_check_interval": steps // 5 + 1, "limit_val_batches": 4}
        model = fdm.fit(train[:count, 0], max_steps=steps, **checks, **options, **QUIET)
        return model, clock() - began

    trained(counts[0], 5)  # which pays for the imports
    for count in counts:
        runs = {"drift": trained(count, steps, drift=reaction), "linear": trained(count, steps)}
        longer = round(steps * runs["drift"][1] / runs["linear"][1])
        runs[f"linear, {longer} steps"] = trained(count, longer)
        for label, (model, taken) in runs.items():
            report = sample_report(model, model.sample(TEST)[:, None], others, test, None)
            scores = (with_error(report["fdm"], one) for one in ("energy", "sliced_wasserstein"))
            row(count, label, f"{taken:.0f} s", *scores)
    row("floor", *(with_error(report["floor"], one) for one in ("energy", "sliced_wasserstein")))
