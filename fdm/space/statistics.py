"""What a model takes from its training split. All of it is averages, and no single example."""

from dataclasses import dataclass

from torch import Tensor


@dataclass(frozen=True, kw_only=True)
class Statistics:
    offset: Tensor  # (channel, 1, ...), in the user's units
    scale: Tensor
    mean: Tensor  # (channel, *modes): the coefficients of the scaled mean
    c: Tensor  # (channel, *modes): the reference spectrum
    band_share: Tensor  # of the variance
    data_mean: Tensor  # (channel, *band), of the whitened data
    data_variance: Tensor
    factors: Tensor  # (rank, channel, *band): its leading principal directions
    start_weights: Tensor | None = None  # its fitted mixture, unless there is a condition
    start_means: Tensor | None = None
    start_variances: Tensor | None = None
    condition_offset: Tensor | None = None
    condition_scale: Tensor | None = None
    stencil: Tensor | None = None  # the linear estimate from the condition
