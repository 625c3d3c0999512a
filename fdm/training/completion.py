"""Train on examples with gaps, by expectation-maximisation within each step.

The E step draws the missing cells from the model as it stands: first from its Gaussian, and then
by noising, denoising and conditioning at a few falling clocks. The finest detail of that draw is
still Gaussian, of the size that the known cells show, so the M step's loss counts only where the
example is known. Rozet et al., "Learning diffusion priors from observations by expectation
maximization", alternate whole trainings instead.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from fdm.diffusion.basis import block_means, corner, resize
from fdm.model.prior import Prior
from fdm.posterior.paths import denoised
from fdm.space.gaps import conditioned
from fdm.space.space import Given

LEVELS = (0.55, 0.38, 0.22)  # of the clock's range


@torch.no_grad()
def completed(
    model: Prior,
    fields: Tensor,
    given: Given,
    normal: Callable[..., Tensor],
    learned: bool,
    bf16: bool,
) -> Tensor:
    """The coefficients of whole fields. Without `learned`, the network has no part in them."""
    space, process, grid = model.space, model.process, fields.shape[2:]
    x, known, band = space.standard(fields), space.known(fields), corner(space.band)
    shape, axes = (len(x), *space.c.shape), tuple(range(2, x.ndim))

    def draw(centre: Tensor, variance: Tensor) -> Tensor:
        middle = space.basis.synthesize(centre, grid)
        scatter = space.basis.synthesize(variance.sqrt() * normal(shape), grid)
        if learned:  # as large as the centre's errors are where this example is known
            errors, usual = (
                (one * known).square().sum(axes, True) for one in (x - middle, scatter)
            )
            scatter *= (errors / usual).nan_to_num(1).sqrt()
        drawn = middle + scatter
        whole = conditioned(space.basis, drawn, x, known, resize(variance, grid))
        return space.basis.analyze(whole, space.modes)

    coefficients = draw(given.mean, space.c)
    for level in LEVELS if learned else ():
        tau = float(process.clock_at(torch.tensor(level)))
        y = space.whiten(coefficients, given)
        z = process.bridge(y, tau, normal(y.shape))
        estimate = denoised(process, z, model.steering.bind(given.context, bf16=bf16)(z, tau), tau)
        variance = space.c.clone()
        variance[band] *= process.unknown(tau).square()
        coefficients = draw(
            given.mean + resize(space.c[band].sqrt() * estimate, space.modes), variance
        )
    return coefficients


def where_known(model: Prior, fields: Tensor) -> Callable[[Tensor], Tensor]:
    """From errors in each mode to their sum of squares, were all cells like the known ones."""
    space = model.space
    weight = block_means(space.known(fields).float(), space.band)
    weight = weight * len(space.c) / weight.flatten(1).sum(1).mean().clamp(min=1)
    return lambda errors: (space.basis.synthesize(errors).square() * weight).flatten(1).sum(1)
