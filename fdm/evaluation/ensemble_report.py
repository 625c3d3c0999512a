"""The report on posteriors, from conditions or from simulated measurements of held-out fields."""

from typing import Any

import numpy as np
import torch
from tqdm import tqdm

from fdm.errors import require
from fdm.evaluation import ensemble_figures
from fdm.evaluation.ensembles import Calibration
from fdm.evaluation.report import Report, Table, with_error
from fdm.layout import Stack, squeezed
from fdm.model.model import Model
from fdm.posterior.operators import Operator, Points, bind, require_linear

ROWS = {
    "relative_error": ("relative error of the mean", ""),
    "mean_absolute_error": ("mean absolute error", ""),
    "mean_deviation": ("mean posterior deviation", ""),
    "crps": ("CRPS", ""),
    "spread_over_error": ("spread over error", "1"),
    "coverage_50": ("coverage of 50% intervals", "0.5"),
    "coverage_90": ("coverage of 90% intervals", "0.9"),
    "misfit": ("misfit, in units of the noise", "1"),
}
FLAGS = {
    "biased": "The ensembles are biased: their mean is offset from the truth.",
    "narrow": "The ensembles are too narrow: the error exceeds their spread.",
    "wide": "The ensembles are too wide: their spread exceeds the error.",
}


def simulate_measurement(
    model: Model, field: np.ndarray, operator: Operator | None, noise: Any, mask: Any, seed: int
) -> np.ndarray:
    """Noisy values of one (channel, *grid) field. `mask` has NaN or 0 where nothing is seen."""
    forward = bind(operator, model.layout, model.layout.grid)
    x = torch.tensor(field).to(model.device, torch.float64)
    require_linear(forward, x, model.space.scale)
    values = forward(x[None])[0].detach().cpu().numpy()
    for name, array in ("noise", noise), ("mask", mask):
        require(
            np.size(array) == 1 or squeezed(np.shape(array)) == squeezed(values.shape),
            f"the {name} has shape {np.shape(array)} and the measured values have {values.shape}",
        )
    normal = np.random.default_rng([seed, 2, 2, 2]).standard_normal(values.shape)
    values = values + np.resize(noise, values.shape) * normal
    return np.where(np.resize(np.nan_to_num(mask), values.shape) != 0, values, np.nan)


def calibrate(
    model: Model,
    fields: Stack,
    conditions: Stack | None,
    cases: np.ndarray,
    members: int,
    *,
    seed: int = 0,
    noise: Any = None,
    operator: Operator | None = None,
    mask: Any = 1,
    **options: Any,
) -> Calibration:
    """One ensemble for each case. With a `noise` level, the field is measured first."""
    layout = model.layout
    calibration = Calibration(model.space.scale.cpu().numpy(), layout.depth_axis)
    for number, case in enumerate(tqdm(cases, "Ensembles", unit="case", delay=1)):
        truth, given, key = fields[np.array([case])][0], None, seed * len(cases) + number
        if conditions is not None and model.condition_layout:
            stack = conditions[np.array([case])]
            options["condition"] = model.condition_layout.to_file(stack)[0]
            given = model.space.normalized(torch.from_numpy(stack)[0])
        if noise is not None:
            values = simulate_measurement(model, truth, operator, noise, mask, key)
            options |= {"observed": values, "noise": noise, "operator": operator}
            picture = values.ndim == len(layout.shape()) and not isinstance(operator, Points)
            given = layout.from_file(values[None])[0] if picture else None
        ensemble = model.stream(members, seed=key, **options)
        calibration.add(truth, map(layout.from_file, ensemble.batches), given)
        if ensemble.observation:
            calibration.rows["misfit"].append(ensemble.observation.misfit)
    return calibration


def ensemble_report(model: Model, calibration: Calibration) -> Report:
    scores, layout = calibration.scores(), model.layout
    report = Report(scores, [FLAGS[flag] for flag in scores["flags"]])
    report.findings = report.findings or ["No bias, and no wrong spread, was found."]
    units = "the data's units" if layout.channels == 1 else "each channel's standard deviation"
    report.tables.append(
        Table(
            f"{scores['cases']} held-out cases, {scores['members']} members each",
            f"Means over cases with standard errors, in {units}. CRPS, spread and coverage are "
            "corrected for the ensemble's size.",
            ["", "fdm", "ideal"],
            [
                [label, with_error(scores, key), ideal]
                for key, (label, ideal) in ROWS.items()
                if key in scores
            ],
        )
    )
    measured = "misfit" in scores
    if len(layout.axes) > 1:
        panels = ensemble_figures.cases(
            calibration.cases, layout, "observed" if measured else "condition", measured
        )
        caption = (
            "One case in a row. Truth, mean and draws share a scale, as do error and deviation."
        )
        report.figures.append(("cases", caption, panels))
    report.figures += [
        (
            "profiles",
            "Credible bands through the middle of each case.",
            ensemble_figures.profiles(calibration.cases, layout),
        ),
        (
            "ranks",
            "A U shape is too narrow, a dome too wide, a slope biased.",
            ensemble_figures.ranks(scores["rank_histogram"]),
        ),
    ]
    return report
