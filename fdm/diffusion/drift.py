"""A reference with a bounded, non-linear drift f (the paper's Remark 4.2 and Corollary 5.5).

    dz = lam (-z / 2 + g + u F / sig) |dtau| + sqrt(lam |dtau|) xi,    g = a(tau) f_j(x) / sqrt(lam)

f_j are the coefficients of f at the normalised field x, and a = sqrt(3) (1 - tau) below tau = 1.
So f is in units of the noise, and the log of Girsanov's weight W for a whole path has the variance
of f's mean square, whatever the data. Bridges to y are linear ones, drawn by their W. With
kappa(s) = sinh(lam s / 2) / sinh(lam tau / 2), the steering u F / sig then has the target

    the linear bridge's own + the sum over clocks s <= tau of kappa(s) dlog W / dz_s
"""

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from fdm.diffusion.basis import Basis
from fdm.diffusion.process import Process
from fdm.errors import FdmError, first_line, require

STEPS = 16  # of a bridge below the clock 1
PATHS = (8, 16, 32, 64)  # for each example: the fewest that give enough effective ones
ENOUGH, COLLAPSED = 6.0, 3.0  # effective paths; the target's bias falls as their inverse
LEAST_SIGNAL = 0.03  # F cannot carry a steering for modes that are forgotten, where none is needed
PROBES = 2**14  # values

Normal = Callable[..., Tensor]


def _clocks(y: Tensor) -> Tensor:
    """(clock, example), closer together where the drift is strongest."""
    even = torch.linspace(0, 1, STEPS + 1, dtype=y.dtype, device=y.device)
    return (even**1.5)[:, None].expand(-1, len(y))


def _effective(weights: Tensor) -> Tensor:
    return weights.square().sum(0).reciprocal().mean()


@dataclass(frozen=True)
class Drift:
    """`function` maps (n, channel, *grid) to the same. `mean` holds coefficients on the band."""

    function: Callable[[Tensor], Tensor]
    process: Process
    basis: Basis
    grid: tuple[int, ...]
    mean: Tensor

    def shape(self, z: Tensor) -> Tensor:
        """g / a."""
        x = self.basis.synthesize(self.mean + self.process.c.sqrt() * z, self.grid)
        return self.basis.analyze(self.function(x).to(z), z.shape[2:]) / self.process.lam.sqrt()

    def push(self, shape: Tensor, tau0: Tensor, tau1: Tensor) -> Tensor:
        """What the drift adds to z in one step, for which it keeps this `shape`."""
        first, last = tau0.clamp(max=1), tau1.clamp(max=1)
        inside = (first - last) / (tau0 - tau1).clamp(min=1e-30)
        size = math.sqrt(3) * (1 - (first + last) / 2) * inside  # the mean of a
        share = -2 * torch.expm1(-self.process.elapsed(tau0 - tau1) / 2)
        return size.view(-1, *[1] * self.process.c.ndim) * share * shape

    def _log_weight(self, later: Tensor, z: Tensor, tau1: Tensor, tau0: Tensor) -> Tensor:
        """Of the step from z at tau0 to `later`, with the drift over without it."""
        rho, spread = self.process.scales(tau0 - tau1)
        push = self.push(self.shape(z), tau0, tau1)
        terms = push * (later - rho * z - push / 2) / spread.square().clamp(min=1e-30)
        return terms.flatten(1).sum(1)

    def _proposals(
        self, y: Tensor, clocks: Tensor, paths: int, normal: Normal
    ) -> tuple[Tensor, Tensor]:
        """Linear paths back from y, (clock, path, example, ...), and their weights."""
        many = replace(self, mean=torch.cat([self.mean.expand_as(y)] * paths))
        clocks, states = clocks.repeat(1, paths), [torch.cat([y] * paths)]
        logs = y.new_zeros(clocks.shape[1])
        for tau1, tau0 in itertools.pairwise(clocks):
            states.append(self.process.bridge(states[-1], tau0 - tau1, normal(states[0].shape)))
            logs += many._log_weight(states[-2], states[-1], tau1, tau0)
        return torch.stack(states).unflatten(1, (paths, -1)), logs.view(paths, -1).softmax(0)

    @torch.inference_mode(False)  # in which Lightning validates
    @torch.enable_grad()
    def _path_term(self, path: Tensor, clocks: Tensor, sig: Tensor) -> Tensor:
        """The gradient of log W as the state at the last clock moves, and its bridge along."""
        path, clocks, sig = (one.clone() for one in (path, clocks, sig))
        shift, scales = torch.zeros_like(path[0], requires_grad=True), self.process.scales
        moved = [
            z + scales(clocks[-1] - tau)[0] * (scales(tau)[1] / sig) ** 2 * shift
            for z, tau in zip(path, clocks, strict=True)
        ]
        steps = zip(itertools.pairwise(moved), itertools.pairwise(clocks), strict=True)
        total = torch.stack([self._log_weight(*states, *ends) for states, ends in steps]).sum()
        return torch.autograd.grad(total, shift)[0]

    def bridges(
        self, y: Tensor, tau: Tensor, paths: int, normal: Normal
    ) -> tuple[Tensor, Tensor, Tensor]:
        """A y and an eps whose linear bridge has this one's state and target, and the mean
        effective number of paths."""
        clocks = torch.cat([_clocks(y), tau[None]]).sort(0).values
        with torch.no_grad():
            states, weights = self._proposals(y, clocks, paths, normal)
        chosen = (weights.cumsum(0) < torch.special.ndtr(normal((len(y),)))).sum(0)
        rows, place = torch.arange(len(y), device=y.device), (clocks < tau).sum(0)
        path = states[:, chosen.clamp(max=paths - 1), rows]
        z, (u, sig) = path[place, rows], self.process.scales(tau)
        slope = self._path_term(path, clocks.minimum(tau), sig)  # earlier steps have no length
        target = (y - u * z) / sig + sig * u / (u**2 + LEAST_SIGNAL**2) * slope
        return u * z + sig * target, sig * z - u * target, _effective(weights)

    def enough_paths(self, y: Tensor, normal: Normal) -> int:
        """The fewest paths for each of these examples whose weights do not collapse."""
        for paths in PATHS:
            effective = float(_effective(self._proposals(y, _clocks(y), paths, normal)[1]))
            if effective >= ENOUGH:
                return paths
        raise collapse(effective, paths)


def collapse(effective: float, paths: int) -> FdmError:
    return FdmError(
        f"the weights of the drift's bridges have collapsed: {effective:.1f} of {paths} paths "
        "count, so the loss would be biased. Scale `drift` down to a root mean square near 1"
    )


def require_sound(function: Callable[[Tensor], Tensor], shape: tuple[int, ...]) -> None:
    """On fields of this shape: finite, bounded, and with a gradient that agrees with its values."""
    generator, count = torch.Generator().manual_seed(0), max(2, PROBES // math.prod(shape))
    x, direction = torch.randn(2, count, *shape, generator=generator)
    try:
        values = [function(size * x) for size in (0, 1, 1e3, 1e6)]
        slope = torch.autograd.functional.vjp(function, x, direction)[1]
    except FdmError:
        raise
    except Exception as error:  # it is the user's code
        raise FdmError(
            f"`drift` failed on a field of shape {shape} ({first_line(error)}); write it in torch, "
            "for one field, and without branching on its values"
        ) from error
    require(
        all(one.isfinite().all() for one in (*values, slope)),
        "`drift` or its gradient is not finite for some fields; saturate it, as with tanh",
    )
    large, huge = (float(one.abs().max()) for one in values[2:])
    require(
        huge <= 1.5 * large,
        f"`drift` is not bounded: it reaches {huge:.3g} on large fields; saturate it, as with tanh",
    )
    moved = (function(x + 0.02 * direction) - function(x - 0.02 * direction)) * direction / 0.04
    require(
        (moved - slope * direction).mean().abs() <= 0.05 * moved.abs().mean() + 1e-3,
        "`drift` has a gradient that does not match its values; smooth its jumps, as with tanh",
    )
