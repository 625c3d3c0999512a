"""Posteriors of held-out fields, from their conditions or from simulated measurements."""

import math
import warnings
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from tqdm.auto import tqdm

from fdm.errors import require
from fdm.evaluation.ensembles import Calibration
from fdm.io.readers import Input, Reading
from fdm.io.simulations import results
from fdm.model.measured import Placing
from fdm.model.model import Model
from fdm.model.observation import Correlated, Errors, several
from fdm.posterior.forward import bind
from fdm.posterior.operators import Points, supported
from fdm.space import numbers
from fdm.space.gaps import filled
from fdm.space.layout import Stack, spread_out, squeezed
from fdm.space.ridge import fit_ridge

FITTED, ROOM = 2000, 2**24  # the most fields that the baselines are fitted to, and their values


class Measuring:
    """Measures fields as the user's instruments would. A mask has NaN or 0 where none is seen."""

    def __init__(
        self, model: Model, like: np.ndarray, operator: Any, noise: Any, mask: Any
    ) -> None:
        self.operator, self.layout, self.noises, self.parts = operator, model.layout, [], []
        self.space, field = model.space, torch.ones(like.shape).double()
        field = self.whole(like)[0].masked_fill(
            ~self.space.known(field.to(model.device)).cpu(), torch.nan
        )
        for one in several(operator, noise=noise, mask=mask):
            forward = bind(one["operator"], model.layout, field, self.space)
            placing = Placing(model.layout, model.layout.grid, one["operator"])
            shape, seen = forward(self.whole(like)).shape[1:], np.ones(1, bool)
            if one["mask"] is not None:
                marks = [replace(array, units="") for array in placing.open(one["mask"])]
                seen = np.nan_to_num(placing(marks)[1]) != 0
            if not (np.isscalar(one["noise"]) or isinstance(one["noise"], Correlated | None)):
                given = placing.open(one["noise"])
                one["noise"] = placing.deviations(given) if given[0].shape != (1,) else given[0][0]
            self.noises.append(one["noise"])
            require(
                seen.size == 1 or squeezed(seen.shape) == squeezed(shape),
                f"the mask has shape {seen.shape} and the measured values have {tuple(shape)}",
            )
            self.parts.append((forward, Errors(one["noise"], np.resize(seen, shape))))

    @staticmethod
    def whole(field: np.ndarray) -> torch.Tensor:
        x = torch.tensor(field).double()[None]
        return filled(x)

    @torch.no_grad()
    def __call__(self, key: int, field: np.ndarray) -> list[np.ndarray]:
        """Each instrument's noisy values of one (channel, *grid) field."""
        rng, x = np.random.default_rng([key, 2, 2, 2]), self.whole(field)
        return [errors.added(forward(x)[0].numpy(), rng) for forward, errors in self.parts]

    def where_known(self, values: list[np.ndarray], field: np.ndarray) -> list[np.ndarray]:
        known, found = torch.tensor(np.isfinite(field)), []
        for one, kind in zip(values, several(self.operator), strict=True):
            seen = supported(kind["operator"], self.layout, known)
            found.append(one if seen is None else np.where(seen, one, np.nan))
        return found

    def whitened(self, values: list[np.ndarray]) -> torch.Tensor:
        pairs = zip(self.parts, values, strict=True)
        return torch.cat([errors.whiten(torch.tensor(one)[None]) for (_, errors), one in pairs], 1)

    def arguments(self, values: list[np.ndarray]) -> dict[str, Any]:
        kinds = slice(None) if isinstance(self.operator, list | tuple) else 0
        return {"observed": values[kinds], "noise": self.noises[kinds], "operator": self.operator}


def gaussian_baseline(
    model: Model, fields: np.ndarray, conditions: np.ndarray | None, measuring: Measuring | None
) -> tuple[Callable[[Any], np.ndarray], np.ndarray]:
    """The best linear estimate from a case's values or condition, and its errors on `fields`."""
    space, grid = model.space, model.layout.grid
    if measuring is None:

        def linear(given: np.ndarray) -> np.ndarray:
            mean = model.given(torch.from_numpy(given))
            return space.decode(torch.zeros(()), mean, grid).cpu().numpy()

        assert conditions is not None
        return linear, np.nan_to_num(fields - linear(conditions))
    first = 2**30  # keys of their own
    found = results(measuring, lambda k: fields[k - first], range(first, first + len(fields)), None)
    values = torch.cat([measuring.whitened(one) for _, one in found])
    fields = torch.cat([*map(measuring.whole, fields)]).numpy()
    unit = np.where((scale := space.unit.cpu().numpy()) > 0, scale, 1)
    ridge, left_out = fit_ridge(values, torch.from_numpy(fields / unit).flatten(1))

    def estimate(measured: list[np.ndarray]) -> np.ndarray:
        return unit * ridge(measuring.whitened(measured)).view(1, *fields.shape[1:]).numpy()

    return estimate, fields - unit * left_out.view(fields.shape).numpy()


def calibrate(
    model: Model,
    held_out: tuple[Stack, Stack | None],
    train: tuple[Stack, Stack | None] | None,
    cases: np.ndarray,
    members: int,
    *,
    memory: int = 0,
    seed: int = 0,
    noise: Any = None,
    operator: Any = None,
    mask: Any = None,
    **options: Any,
) -> dict[str, Calibration]:
    """Ensembles for each case: fdm's, and from `train` the Gaussian posterior's and the prior's.

    With a `noise` level, the field is measured first.
    """
    (fields, conditions), layout, measuring = held_out, model.layout, None
    if noise is not None:
        measuring = Measuring(model, fields[cases[:1]][0], operator, noise, mask)
    names = ["fdm", "Gaussian", "prior"] if train else ["fdm"]
    zero = model.space.given(None)
    centre = model.space.decode(torch.zeros(()), zero, layout.grid)[0].cpu().numpy()
    if train:
        chosen = spread_out(len(train[0]), min(FITTED, max(64, ROOM // layout.size)))
        centre = torch.from_numpy(known := train[0][chosen]).nanmean(0).numpy()
        estimate, errors = gaussian_baseline(
            model, known, None if train[1] is None else train[1][chosen], measuring
        )
    stride = max(1, math.ceil(memory * len(cases) / len(fields)))
    unit = model.space.unit.cpu().numpy()
    found = {
        name: Calibration(unit, layout.depth_axis, layout.areas(), centre, stride) for name in names
    }
    for number, case in enumerate(tqdm(cases, "Ensembles", unit="case", delay=1)):
        truth, given, key = fields[np.array([case])][0], None, seed * len(cases) + number
        evidence: Any = None
        columns = model.space.columns
        new = (
            columns
            and conditions
            and numbers.unknown(columns, torch.tensor(conditions[np.array([case])]))[0]
        )
        if new or np.isnan(truth).all():
            continue
        if (
            conditions is not None
            and model.condition_layout
            and not (measuring and model.instrument)
        ):
            evidence = conditions[np.array([case])]
            options["condition"] = Input(
                model.condition_layout.to_file(evidence)[0], how=Reading(as_is=True)
            )
            if not model.space.columns:
                given = model.space.normalized(torch.from_numpy(evidence)[0])
        if measuring:
            options |= measuring.arguments(evidence := measuring(key, truth))
            picture = evidence[0].ndim == len(layout.shape()) and not isinstance(operator, Points)
            given = layout.from_file(evidence[0][None])[0] if picture else None
            if not np.isfinite(truth).all():  # nothing is measured where the truth has a gap
                seen = measuring.where_known(evidence, truth)
                if any(np.isnan(one).all() for one in seen):
                    continue
                options |= measuring.arguments(seen)
        ensemble = model.stream(members, seed=key, **options)
        found["fdm"].add(truth, map(layout.from_file, ensemble.batches), given)
        if ensemble.observation:
            found["fdm"].rows["misfit"].append(ensemble.observation.misfit)
        if train:
            rng, count = np.random.default_rng([key, 3]), min(members, 32)
            mixed = rng.standard_normal((count, len(errors))) / len(errors) ** 0.5
            found["Gaussian"].add(truth, [estimate(evidence) + np.tensordot(mixed, errors, 1)])
            found["prior"].add(
                truth,
                [
                    np.stack(
                        [Measuring.whole(known[k])[0] for k in rng.integers(len(known), size=count)]
                    )
                ],
            )
    why = "have no measured value, or a label that training had not"
    require((count := len(found["fdm"].joint)) >= 2, f"nearly all held-out cases {why}")
    if count < len(cases):
        warnings.warn(f"{len(cases) - count} cases {why}, and are left out", stacklevel=2)
    return found
