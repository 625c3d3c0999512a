"""Members of a posterior in the user's units, and how well they fit."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from fdm.model.observation import Observation
from fdm.model.prior import Prior
from fdm.model.problem import Problem, flatten, unflatten
from fdm.posterior.linear import LinearPosterior
from fdm.posterior.operators import Map, Points
from fdm.posterior.refit import refine
from fdm.posterior.solve import IMPLAUSIBLE, Method
from fdm.posterior.surrogate import with_surrogate
from fdm.sampling.noise import Noise
from fdm.sampling.sampler import Sampler

# From a seed and members to their coefficients and their mean squared misfits.
Solver = Callable[[int, Sequence[int]], tuple[Tensor, Tensor]]


def case_seed(seed: int, case: int) -> int:
    """The ensembles of two times must not share their noise."""
    return int(np.random.SeedSequence([seed, case]).generate_state(1)[0]) if case else seed


@dataclass(kw_only=True)
class Members:
    """Draws the members of each case, and says how well they fit."""

    model: Prior
    cases: list[list[Observation]]
    grid: tuple[int, ...]
    conditions: Tensor | None
    sampler: Sampler
    method: Method
    batch_size: int
    misfits: list[float] = field(default_factory=list)
    surprise: float = 0.0

    def draw(
        self, model: Prior, seed: int, case: int, members: Sequence[int]
    ) -> tuple[Tensor, Tensor]:
        """Their fields, and their mean squared misfits."""
        raise NotImplementedError

    @property
    def misfit(self) -> float:
        """The root mean square residual of the members so far, in units of the noise."""
        return math.sqrt(np.mean(self.misfits))

    def points(self) -> list[np.ndarray]:
        """For each case, where values were measured off the grid: (point, axis)."""
        layout = self.model.layout
        found = [
            [one.operator.located(layout) for one in case if isinstance(one.operator, Points)]
            for case in self.cases
        ]
        return [np.concatenate([np.empty((0, len(layout.axes))), *one]) for one in found]

    def implausible(self) -> str | None:
        size = f"its squared distance is {self.surprise:.3g} times the largest among simulated ones"
        return size if self.surprise > IMPLAUSIBLE else None

    def doubt(self) -> str | None:
        """A sentence if the prior cannot explain the values, or the members do not."""
        if how := self.implausible():
            return (
                f"the observation is implausible under the prior: {how}; check its units and "
                "`noise`"
            )
        count = np.mean([sum(len(one.values) for one in case) for case in self.cases])
        if np.mean(self.misfits or [0]) > 2.25 + 12 / count:
            return (
                f"the members miss the values by {self.misfit:.3g} times the noise; either the "
                "values are implausible at this noise level, or it takes more `steps`"
            )
        return None


@dataclass(kw_only=True)
class Inversion(Members):
    """On the model's own domain, through any operators."""

    def __post_init__(self) -> None:
        self._solvers: dict[torch.device, tuple[int, Solver]] = {}
        self.solver(self.model, 0)  # so that bad input is refused at once

    @torch.inference_mode(False)
    @torch.no_grad()
    def solver(self, model: Prior, case: int) -> Solver:
        """Each device keeps that of its last case."""
        found = self._solvers.get(model.device)
        if found is None or found[0] != case:
            conditions = None if self.conditions is None else self.conditions.clone()
            problem = Problem(model, self.cases[case], self.grid, conditions, self.sampler)
            found = self._solvers[model.device] = case, self.prepare(problem)
        return found[1]

    def prepare(self, problem: Problem) -> Solver:
        posterior, values = problem.posterior(self.method, self.batch_size)
        self.surprise = max(self.surprise, posterior.surprise(values))
        cases = problem.model.space.cases if isinstance(posterior, LinearPosterior) else None
        size = posterior.size(values, cases) if cases else 1

        def solve(seed: int, members: Sequence[int]) -> tuple[Tensor, Tensor]:
            x, misfits = posterior.draw(values / size, seed, members)
            if size > 1:
                return (x := posterior.polished(size * x, values)), problem.misfits(x)
            return x, problem.misfits(x) if any(problem.model.space.marginals) else misfits

        return solve

    @torch.inference_mode(False)
    @torch.no_grad()
    def draw(
        self, model: Prior, seed: int, case: int, members: Sequence[int]
    ) -> tuple[Tensor, Tensor]:
        x, misfits = self.solver(model, case)(case_seed(seed, case), members)
        given = model.given(self.conditions)
        return model.space.decode(unflatten(model, x), given, self.grid), misfits


@dataclass(kw_only=True)
class Refinement(Inversion):
    """Members of a model that has learned this posterior. They are measured, or refined too."""

    refine: bool

    def prepare(self, problem: Problem) -> Solver:
        model, source = problem.model, problem.source(self.batch_size, tail=True)
        forward: Map = problem.forward
        if self.refine and not problem.differentiable:
            x = source.paths.ends[:, None]  # near the answer, so the Jacobian is a local one
            forward = with_surrogate(forward, x, forward(x)[:, None], source.process.c.sqrt())

        def solve(seed: int, members: Sequence[int]) -> tuple[Tensor, Tensor]:
            keys = [(seed, 0, one) for one in members]
            x = flatten(model, model.draw_whitened(keys, self.sampler, problem.given))
            x = x.view(len(x), *source.process.c.shape)
            if self.refine:
                noise = Noise([(*key, 3) for key in keys], device=model.device)
                x = refine(source, forward, x, problem.values, noise)
            return x.flatten(1), problem.misfits(x)

        return solve

    def doubt(self) -> str | None:
        return super().doubt() if self.refine else None
