"""Posteriors of held-out fields, from their conditions or from simulated measurements."""

from typing import Any

import numpy as np
import torch
from tqdm.auto import tqdm

from fdm.errors import require
from fdm.evaluation.ensembles import Calibration
from fdm.model.model import Model
from fdm.posterior.operators import Operator, Points, bind, require_linear
from fdm.space.layout import Stack, squeezed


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
