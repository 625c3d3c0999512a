"""Members of a posterior in the user's units, and how well they fit."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from fdm.model.observation import Observation
from fdm.model.prior import Prior
from fdm.model.problem import Problem, flatten, unflatten
from fdm.posterior.operators import Map
from fdm.posterior.paths import Source
from fdm.posterior.refit import refine
from fdm.posterior.solve import (
    IMPLAUSIBLE,
    Method,
    Posterior,
)
from fdm.posterior.surrogate import with_surrogate
from fdm.sampling.noise import Noise
from fdm.sampling.sampler import Sampler


@dataclass
class Inversion:
    """Draws members, and says how well they fit."""

    model: Prior
    observations: list[Observation]
    grid: tuple[int, ...]
    conditions: Tensor | None
    sampler: Sampler
    method: Method
    batch_size: int
    misfits: list[float] = field(default_factory=list)
    _solvers: dict[torch.device, tuple[Posterior, Tensor]] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.solver(self.model)

    @torch.inference_mode(False)
    @torch.no_grad()
    def solver(self, model: Prior) -> tuple[Posterior, Tensor]:
        """One for each device."""
        if model.device not in self._solvers:
            conditions = None if self.conditions is None else self.conditions.clone()
            problem = Problem(model, self.observations, self.grid, conditions, self.sampler)
            self._solvers[model.device] = problem.posterior(self.method, self.batch_size)
        return self._solvers[model.device]

    @torch.inference_mode(False)
    def draw(self, model: Prior, seed: int, members: Sequence[int]) -> Tensor:
        posterior, values = self.solver(model)
        x, misfits = posterior.draw(values, seed, members)
        self.misfits += misfits.tolist()
        return model.space.decode(unflatten(model, x), model.given(self.conditions), self.grid)

    @property
    def misfit(self) -> float:
        """The root mean square residual of the members so far, in units of the noise."""
        return math.sqrt(np.mean(self.misfits))

    @torch.inference_mode(False)
    @torch.no_grad()
    def doubt(self) -> str | None:
        """A sentence if the prior cannot explain the values, or the members do not."""
        posterior, values = self.solver(self.model)
        if (ratio := posterior.surprise(values)) > IMPLAUSIBLE:
            return (
                f"the observation is implausible under the prior: its squared distance is "
                f"{ratio:.3g} times the largest among simulated ones; check its units and `noise`"
            )
        return self.missed()

    def missed(self) -> str | None:
        count = sum(len(one.values) for one in self.observations)
        if np.mean(self.misfits or [0]) > 2.25 + 12 / count:
            return (
                f"the members miss the values by {self.misfit:.3g} times the noise; either the "
                "values are implausible at this noise level, or it takes more `steps`"
            )
        return None


@dataclass
class Refinement(Inversion):
    """Members of a model that has learned this posterior. They are measured, or refined too."""

    refine: bool = False

    def __post_init__(self) -> None:
        self._problems: dict[torch.device, tuple[Problem, Source, Map]] = {}
        self.problem(self.model)

    @torch.inference_mode(False)
    @torch.no_grad()
    def problem(self, model: Prior) -> tuple[Problem, Source, Map]:
        if model.device not in self._problems:
            conditions = None if self.conditions is None else self.conditions.clone()
            problem = Problem(model, self.observations, self.grid, conditions, self.sampler)
            source = problem.source(self.batch_size, tail=True)
            forward: Map = problem.forward
            if self.refine and not all(one.differentiable for one in problem.forwards):
                x = source.paths.ends[:, None]  # near the answer, so the Jacobian is a local one
                forward = with_surrogate(forward, x, forward(x)[:, None], source.process.c.sqrt())
            self._problems[model.device] = problem, source, forward
        return self._problems[model.device]

    @torch.inference_mode(False)
    @torch.no_grad()
    def draw(self, model: Prior, seed: int, members: Sequence[int]) -> Tensor:
        (problem, source, forward), space = self.problem(model), model.space
        z = model.draw_whitened([(seed, 0, one) for one in members], self.sampler, problem.given)
        x = flatten(model, z).view(len(z), *source.process.c.shape)
        if self.refine:
            noise = Noise([(seed, 0, one, 3) for one in members], device=model.device)
            x = refine(source, forward, x, problem.values, noise)
        self.misfits += (problem.values - forward(x)).square().mean(1).tolist()
        return space.decode(unflatten(model, x.flatten(1)), problem.given, self.grid)

    def doubt(self) -> str | None:
        return self.missed() if self.refine else None
