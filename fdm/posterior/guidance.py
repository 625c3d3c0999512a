"""Guidance: a steering that wraps the prior's, and ends on the posterior."""

import itertools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from fdm.diffusion.process import Process, Steering
from fdm.posterior.lookahead import Lookahead
from fdm.posterior.paths import denoised

FAINT = 0.03  # of a mode's signal; below it the network's gradient is only its error


def guided(
    process: Process,
    steering: Steering,
    ahead: Callable[[float], Lookahead],
    values: Tensor,
    clocks: Sequence[float],
) -> Steering:
    """Doob's h-transform once more, with the look-ahead as h, for steps along `clocks`.

        r = b - predicted(z)      p = (I + V)^-1 r      g = grad_z log h = J^T p
        F <- F + length sig g / u

    J is the Jacobian of `predicted`, through the network. A step moves z by v g, which takes
    q = sum(v g^2) off the squared misfit f = r . p. So length = f / sqrt(f^2 + q^2) cannot
    overshoot, and tends to 1 as the steps shrink. With a Gaussian prior's own V this is exact.
    """
    following, faint = (
        dict(itertools.pairwise(clocks)),
        FAINT / process.variance.clamp(min=1).sqrt(),
    )

    def force(z: Tensor, tau: float) -> Tensor:
        look, (u, sig) = ahead(tau), process.scales(tau)
        with torch.enable_grad():
            z = z.detach().requires_grad_()
            prior = steering(z, tau)
            predicted = look.predicted(z, denoised(process, z, prior, tau))
            r = values - predicted.detach()
            p = look.solve(r)
            (g,) = torch.autograd.grad(predicted, z, p)
        u, u_next = torch.maximum(u, faint), process.scales(following[tau])[0]
        v = process.scales(tau - following[tau])[1] ** 2 * u_next / u
        f, q = (r * p).sum(1), (v * g.double() ** 2).flatten(1).sum(1)
        length = (f / torch.hypot(f, q)).nan_to_num(0).view(-1, *[1] * (z.ndim - 1))
        return prior.detach() + (length * sig / u * g).to(z)

    return force
