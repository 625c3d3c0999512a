"""The posterior of any other forward model, with or without a gradient."""

import contextlib
from collections.abc import Sequence
from dataclasses import replace
from functools import cache, cached_property

import torch
from torch import Tensor

from fdm.errors import FdmError, require
from fdm.posterior.lookahead import Lookahead, measured
from fdm.posterior.operators import Map
from fdm.posterior.paths import Source, denoised, nearest, progress
from fdm.posterior.refit import Stage, refit
from fdm.posterior.secant import fit_by_differences
from fdm.posterior.solve import STEPS, Method, Posterior
from fdm.posterior.surrogate import with_surrogate
from fdm.sampling.noise import Noise
from fdm.sampling.sampler import Sampler
from fdm.space.ridge import Ridge, fit_ridge


class Simulations:
    """A forward model on the prior's paths: at their ends, and at every second clock."""

    def __init__(self, source: Source, forward: Map) -> None:
        paths = source.paths
        self.clocks = paths.clocks[::2]
        self.states = [*(paths.denoised(k) for k in range(0, len(paths.clocks), 2)), paths.ends]
        self.values = [
            forward(states) for states in progress(self.states, "Measuring the operator")
        ]


class GeneralPosterior(Posterior):
    """Guided chains where they work on simulated cases, and else a linear estimate, refitted.

    `values` are the `simulations`' in units of the noise.
    """

    TRIALS, TRIAL_STEPS = 4, 32
    # Of the paths' clocks. Earlier ones would forget the estimate's largest scales, and a waveform
    # that is a cycle off does not bring them back.
    REFIT = range(14, 27, 2)
    SHAPED = 22  # the clock of the denoiser that shapes a black box's last moves
    AHEAD = 6  # a refit weighs the values by the look-ahead this many clocks later

    def __init__(
        self,
        source: Source,
        forward: Map,
        differentiable: bool,
        simulations: Simulations,
        values: list[Tensor],
        steps: int = STEPS,
        method: Method = "auto",
    ) -> None:
        super().__init__(source, steps, method)
        require(method != "langevin", "`method` langevin needs a linear operator")
        self.forward, self.weighed, self.values = forward, simulations.clocks, values
        self.simulated, self._measured = values[-1], cache(self._measure)
        self.differentiable = differentiable
        if not differentiable:
            known = torch.stack(simulations.states, 1), torch.stack(values, 1)
            self.forward = with_surrogate(forward, *known, self.process.c.sqrt())

    def _measure(self, k: int) -> Lookahead:
        return measured(self.forward, self.simulated - self.values[k])

    def ahead(self, tau: float) -> Lookahead:  # type: ignore[override]
        return self._measured(nearest(self.weighed, tau))

    def predicted(self, tau: float) -> Tensor:
        found = self.values[self.weighed.index(tau)]
        return found + (self.simulated - found).mean(0)

    def clocks(self, steps: int) -> list[float]:
        return Sampler(steps=steps).clocks(self.process)

    @cached_property
    def linear(self) -> tuple[Ridge, Tensor, Tensor]:
        """The ridge estimate of x, its errors on the paths, and their noisy values."""
        errors = Noise([[0, 5]], rows=self.source.count).normal(self.simulated.shape[1:])
        noisy = self.simulated + errors.to(self.simulated)
        x = (self.source.paths.ends * self.process.c.sqrt()).flatten(1)
        ridge, estimates = fit_ridge(noisy, x)
        return ridge, x - estimates, noisy

    def estimate(self, values: Tensor, noise: Noise) -> Tensor:
        """The ridge estimate plus one of its errors: a draw from the Gaussian posterior."""
        ridge, errors, _ = self.linear
        x = ridge(values) + errors[(noise.uniform() * len(errors)).long()]
        return x.view(-1, *self.process.c.shape).float() / self.process.c.sqrt()

    @cached_property
    def chains_work(self) -> bool:
        """Whether, on simulated cases, they fit the values better than the ridge estimate does."""
        values, noise = self.linear[2][: self.TRIALS], self.noise(0, range(self.TRIALS), 4)
        with contextlib.suppress(FdmError):  # a solver may refuse the fields of a diverging chain
            x = self.guide(values, self.source.begin(noise), self.clocks(self.TRIAL_STEPS), noise)
            ours, theirs = (
                (values - self.forward(one)).square().mean()
                for one in (x, self.estimate(values, noise))
            )
            return bool(ours < theirs + 3)
        return False

    def polished(self, x: Tensor, values: Tensor) -> Tensor:
        """A black box's members move as the denoiser does with z: x + xhat(z + dz) - xhat(z).

        So an edge is moved, and not blurred.
        """
        if self.differentiable or not self.chains_work:
            return super().polished(x, values)
        process, tau, size = self.process, self.source.paths.clocks[self.SHAPED], x.shape[1]

        def estimate(z: Tensor) -> Tensor:
            z = z.view(-1, *process.c.shape).float()
            return denoised(process, z, self.source.steering(z, tau), tau).flatten(1).double()

        def member(parts: Tensor) -> Tensor:
            return parts[:, :size] + estimate(parts[:, size:])

        u, sig = (scale.flatten() for scale in process.scales(tau))
        z = u * x + sig * self.noise(0, [0], 6).normal([size])
        parts, reach = torch.cat([x - estimate(z), z], 1), torch.cat([0 * sig, sig])
        return member(fit_by_differences(lambda w: self.observe(member(w)), parts, values, reach))

    def stage(self, k: int) -> Stage:
        paths = self.source.paths
        stage = Stage(paths.clocks[k], paths.reach(k))
        later = paths.clocks[k + self.AHEAD :]
        return replace(stage, solve=self.ahead(later[0]).solve) if later else stage

    def sample(self, values: Tensor, seed: int, members: Sequence[int], retry: bool) -> Tensor:
        chains = self.method in ("chains", "particles") or (
            self.method == "auto" and self.chains_work
        )
        if chains and not retry:
            with contextlib.suppress(FdmError):  # if the fault is the solver's, it comes again
                return (
                    self.chains(values, seed, members, self.clocks(self.steps)).flatten(1).double()
                )
        noise, stages = self.noise(seed, members, 7 if retry else 3), [*map(self.stage, self.REFIT)]
        first = self.estimate(values, noise)
        x = refit(self.source, self.forward, first, values, stages, noise)
        before, after = ((values - self.forward(one)).square().mean(1) for one in (first, x))
        lost = after > 2 * before + 3  # it did not find its way back after the noise
        x[lost] = first[lost]
        return x.flatten(1).double()
