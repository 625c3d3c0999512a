"""What a model takes from its training split. All of it is averages, and no single example."""

from dataclasses import dataclass

from torch import Tensor


@dataclass(frozen=True, kw_only=True)
class Statistics:
    offset: Tensor  # of the scores: (channel, 1, ...), or (channel, *grid) if their size fades
    scale: Tensor
    mean: Tensor  # (channel, *modes): the coefficients of the scaled mean
    c: Tensor  # (channel, *modes): the reference spectrum
    band_share: Tensor  # of the variance
    data_mean: Tensor  # (channel, *band), of the whitened data
    data_variance: Tensor
    factors: Tensor  # (rank, channel, *band): its leading principal directions
    unit: Tensor | None = None  # each channel's deviation in the user's units, if it is not `scale`
    domain: Tensor | None = None  # (channel, *grid), unless every cell has values
    gaps: float | None = None  # the share of the domain's cells that the examples lack
    marginals: list[dict] | None = None  # each channel's arguments of a `Marginal`, or none
    cases: float | None = None  # how many independent ones a short series holds
    trends: list[dict] | None = None  # along the sections that patches were cut from
    pace: Tensor | None = None  # (channel, *band): the spectrum of the rates, if not the usual one
    stages: list[list[int]] | None = None  # the bands of a cascade, but for the whole one
    tau_min: float | None = None  # and its last clock
    correlations: Tensor | None = None  # factors of the Gaussian that the first network corrects
    rest: Tensor | None = None  # and its variance beside them
    shares: Tensor | None = None  # if it is a mixture of such Gaussians
    centres: Tensor | None = None
    start_weights: Tensor | None = None  # its fitted mixture, unless there is a condition
    start_means: Tensor | None = None
    start_variances: Tensor | None = None
    condition_offset: Tensor | None = None
    condition_scale: Tensor | None = None
    familiar: dict | None = None  # what conditions that are fields are like
    stencil: Tensor | None = None  # the linear estimate from the condition
    columns: list[dict] | None = None  # of a condition that is numbers or labels
    regression: Tensor | None = None  # (feature, channel, *grid): the estimate from those
