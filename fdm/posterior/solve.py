"""What all posteriors share: particles, then chains, and a check of every member.

An object here belongs to one forward model, and keeps what it measured from case to case.
"""

from collections.abc import Callable, Sequence
from functools import cached_property, lru_cache
from typing import Literal, get_args

import torch
from torch import Tensor

from fdm.errors import require
from fdm.posterior import particles
from fdm.posterior.guidance import guided
from fdm.posterior.lookahead import Lookahead, best_share, shrunk
from fdm.posterior.operators import Map
from fdm.posterior.paths import Source
from fdm.posterior.refit import polish
from fdm.sampling.integrators import integrate
from fdm.sampling.noise import Noise

Method = Literal["auto", "particles", "chains", "langevin", "refit"]

STEPS = 64
IMPLAUSIBLE = 3.0  # times the largest squared distance among simulated values
POLISHED = 26  # the paths' clock whose errors say how far a finished member may still move
CHANCE = 25.0  # a squared misfit that an exact member of one value stays below
LARGEST = 3.0  # times the prior's size; larger values are more likely a mistake
FAR = 3.0  # times the largest distance of a path's end from the prior's mean


class Posterior:
    """Subclasses give the forward model, the look-ahead and a way from a state to a member."""

    forward: Map  # of states
    ahead: Callable[[float], Lookahead]
    weighed: list[float]  # the paths' clocks at which particles are weighed

    def __init__(self, source: Source, steps: int, method: Method) -> None:
        require(
            method in get_args(Method), f"`method` is {method!r}, not one of {get_args(Method)}"
        )
        self.source, self.process, self.steps, self.method = source, source.process, steps, method
        self.pool = lru_cache(maxsize=2)(self._pool)

    def sample(self, values: Tensor, seed: int, members: Sequence[int], retry: bool) -> Tensor:
        raise NotImplementedError

    def predicted(self, tau: float) -> Tensor:
        """The look-ahead's mean on the prior's paths."""
        paths = self.source.paths
        k = paths.clocks.index(tau)
        return self.weighing(tau).predicted(paths.states[k], paths.denoised(k))

    def weighing(self, tau: float) -> Lookahead:
        return self.ahead(tau)

    @cached_property
    def simulated(self) -> Tensor:
        return self.forward(self.source.paths.ends)

    def observe(self, x: Tensor) -> Tensor:
        """The values of members, as `draw` returns them."""
        return self.forward(x.view(len(x), *self.process.c.shape).float())

    @torch.no_grad()
    def draw(self, values: Tensor, seed: int, members: Sequence[int]) -> tuple[Tensor, Tensor]:
        """Coefficients (member, band and tail), and each member's mean squared misfit."""
        x = self.sample(values, seed, members, retry=False)
        failed = self.failed(values, x)
        if failed.any():
            again = [member for member, bad in zip(members, failed, strict=True) if bad]
            x[failed] = self.sample(values, seed, again, retry=True)
            failed = self.failed(values, x)
        require(
            not failed.any(),
            f"the sampler diverged for {int(failed.sum())} of {len(x)} members, twice, so there is "
            "no result; check `noise`, raise `steps`, or train on simulations of this operator",
        )
        x = self.polished(x, values)
        return x, (values - self.observe(x)).square().mean(1)

    def polished(self, x: Tensor, values: Tensor) -> Tensor:
        reach = self.source.paths.reach(POLISHED).flatten()
        reach = torch.nn.functional.pad(reach, (0, x.shape[1] - len(reach)))
        return polish(self.observe, x, values, reach)

    def failed(self, values: Tensor, x: Tensor) -> Tensor:
        """A member has failed if it left the prior's range, or fits worse than a prior sample.

        Values that are implausible may demand the first.
        """
        broken, ends = ~x.isfinite().all(1), self.source.paths.ends.flatten(1)
        if self.surprise(values) <= IMPLAUSIBLE:
            centre = ends.mean(0)
            for scale in 1, self.process.c.sqrt().flatten():
                ours = ((x[:, : len(centre)] - centre) * scale).norm(dim=1)
                broken |= ours > FAR * ((ends - centre) * scale).norm(dim=1).max()
        misfits = (values - self.observe(torch.where(broken[:, None], 0, x))).square().mean(1)
        blind = (values - self.simulated).square().mean(1).median()
        return broken | (misfits > 1.2 * blind + CHANCE)

    @cached_property
    def _distance(self) -> tuple[Callable[[Tensor], Tensor], Tensor]:
        fitted, held_out = self.simulated.tensor_split([3 * len(self.simulated) // 4])
        centre = fitted.mean(0)
        solve = shrunk(fitted - centre, best_share(fitted - centre, shrunk))[0]
        held_out = held_out + Noise([[0]], rows=len(held_out)).normal(centre.shape).to(centre)

        def distance(values: Tensor) -> Tensor:
            return ((values - centre) * solve(values - centre)).sum(1)

        return distance, distance(held_out)

    def surprise(self, values: Tensor) -> float:
        """The values' squared Mahalanobis distance, over the largest among simulated ones."""
        distance, usual = self._distance
        return float(distance(values[None]) / usual.max())

    def size(self, values: Tensor, cases: float) -> float:
        """How much larger than the prior's the field is, if that rests on few independent `cases`.

        Such a prior is Student's t, whose posterior has (cases + d^2) / (cases + n) times the
        Gaussian's variance, for n values at the squared distance d^2.
        """
        (distance, usual), count = self._distance, len(values)
        ratio = min(float(distance(values[None]) / usual.mean()), LARGEST**2)
        return max(1, (cases + count * ratio) / (cases + count)) ** 0.5

    @cached_property
    def effort(self) -> particles.Effort:
        if self.method == "particles":
            return particles.THOROUGH
        return particles.PARTED if particles.is_parted(self.source.paths) else particles.LIGHT

    def _pool(self, values: Tensor, seed: int, group: int) -> tuple[float, Tensor]:
        """The clock at which a group's chains start, and their states."""
        size, effort = self.source.count, self.effort
        noise = Noise([(seed, group, 1)], rows=size * effort.size, device=values.device)
        known = None if group or effort.size > 1 else self.predicted
        pool = particles.weigh(
            self.source, self.weighing, values, self.weighed, noise, effort, known
        )
        return pool.tau, pool.states[pool.choose(size // particles.PER_MEMBER, noise)]

    def chains(
        self, values: Tensor, seed: int, members: Sequence[int], clocks: list[float]
    ) -> Tensor:
        """Guided states at the last of `clocks`. Members that start at one clock share a batch."""
        starts, group = [], self.source.count // particles.PER_MEMBER
        for member in members:
            if self.method == "chains":
                starts.append((clocks[0], self.source.begin(self.noise(seed, [member], 1))[0]))
            else:
                tau, states = self.pool(values, seed, member // group)
                starts.append((tau, states[member % group]))
        z = torch.stack([state for _, state in starts])
        for tau in {tau for tau, _ in starts}:
            rows = [row for row, start in enumerate(starts) if start[0] == tau]
            noise = self.noise(seed, [members[row] for row in rows], 2)
            # A first step much shorter than the second would be extrapolated too far.
            later = [one for one in clocks if one < tau]
            short = len(later) > 1 and later[1] and (tau / later[0]) ** 2 < later[0] / later[1]
            z[rows] = self.guide(values, z[rows], [tau, *later[bool(short) :]], noise)
        return z

    def guide(self, values: Tensor, z: Tensor, clocks: list[float], noise: Noise) -> Tensor:
        steering = guided(self.process, self.source.steering, self.ahead, values, clocks)
        return integrate(self.process, steering, z, clocks, noise)

    def noise(self, seed: int, members: Sequence[int], use: int) -> Noise:
        return Noise([(seed, 0, one, use) for one in members], device=self.process.c.device)
