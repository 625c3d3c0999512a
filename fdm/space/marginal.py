"""Bounds and categories: a monotone map between a channel's values and normal scores.

A value that many cells share, as zero rain or a facies, takes an interval of scores. It is encoded
as their mean, so a gap lies on each side of it, and what lands nearer to it decodes to it exactly.
"""

import math
from collections.abc import Sequence

import numpy as np
import scipy
import torch
from torch import Tensor, nn

from fdm.errors import require

MAX_CATEGORIES = 16
KNOTS, TAIL = 65, 30  # and the values that lie beyond the outermost knot
FAR = 8.0  # the score at which the tails end
ATOM = 0.01  # a share of the cells that sit on a bound
STRAYS = 1e-4  # a share that may lie past such a bound, as a radar's few negative values do
CROSSING = 0.005  # a share that Gaussians in each cell would put past a natural bound


def interpolate(x: Tensor, knots: Tensor, values: Tensor) -> Tensor:
    """Piecewise linear, and continued past the ends."""
    if len(knots) == 2:  # which is ten times faster
        return torch.lerp(values[0], values[1], (x - knots[0]) / (knots[1] - knots[0]))
    left = torch.searchsorted(knots[1:-1], x.detach().contiguous())
    share = (x - knots.take(left)) / knots.diff().take(left)
    return torch.lerp(values.take(left), values[1:].take(left), share)


def _density(z: Tensor) -> Tensor:
    return torch.exp(-z.square() / 2) / math.sqrt(2 * math.pi)


class Marginal(nn.Module):
    """Each of the `values` takes the scores from `lower` to `upper`. `exact` ones are atoms."""

    values: Tensor
    scores: Tensor
    edges: Tensor
    steps: Tensor
    levels: Tensor

    def __init__(
        self, values: Tensor, lower: Tensor, upper: Tensor, exact: Tensor, says: str
    ) -> None:
        super().__init__()
        self.says, self.discrete = says, bool(exact.all())
        mass = torch.special.ndtr(upper) - torch.special.ndtr(lower)
        scores = torch.where(exact, (_density(lower) - _density(upper)) / mass, (lower + upper) / 2)
        # The decoder jumps halfway between an atom and its neighbour.
        middle, jumps = (scores[1:] + scores[:-1]) / 2, exact[1:] | exact[:-1]
        steps, order = torch.cat([scores, middle[jumps] - 1e-9, middle[jumps] + 1e-9]).sort()
        buffers = {
            "values": values,
            "scores": scores,
            "edges": torch.stack([lower - 1e-12, upper + 1e-12], 1).flatten().sort().values,
            "steps": steps,
            "levels": torch.cat([values, values[:-1][jumps], values[1:][jumps]])[order],
        }
        for name, value in buffers.items():
            self.register_buffer(name, value, persistent=False)

    @property
    def is_affine(self) -> bool:
        """Of `soft`."""
        return self.discrete and len(self.values) == 2

    def encode(self, x: Tensor) -> Tensor:
        return interpolate(x.double().clamp(*self.values[[0, -1]]), self.values, self.scores)

    def decode(self, scores: Tensor) -> Tensor:
        return interpolate(scores.clamp(*self.steps[[0, -1]]), self.steps, self.levels)

    def soft(self, scores: Tensor) -> Tensor:
        """The inverse of `encode`, which has the gradient that `decode` lacks."""
        inside = scores if self.discrete else scores.clamp(*self.scores[[0, -1]])
        return interpolate(inside, self.scores, self.values)

    def measured(self, values: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
        """Noisy values as noisy scores: the Gaussian that has the same effect on this marginal.

        It is a site of Minka's expectation propagation, from scores within 4 deviations.
        """
        twice, ends = self.values.repeat_interleave(2), []
        for side in -4, 4:
            inside = (values + side * noise).clamp(*self.values[[0, -1]])
            k = torch.searchsorted(twice, inside, right=side > 0).clamp(1, len(twice) - 1)
            share = ((inside - twice[k - 1]) / (twice[k] - twice[k - 1])).nan_to_num(side > 0)
            ends.append(torch.lerp(self.edges[k - 1], self.edges[k], share))
        z = torch.lerp(ends[0][:, None], ends[1][:, None], torch.linspace(0, 1, 65).to(values))
        x = interpolate(z, self.edges, twice)
        x = self.decode(self.encode(x)) if self.discrete else x
        weights = (-(((x - values[:, None]) / noise[:, None]) ** 2 + z**2) / 2).softmax(1)
        scores = self.encode(x)
        mean = (weights * scores).sum(1)
        variance = (weights * (scores - mean[:, None]) ** 2).sum(1)
        grid = torch.linspace(-4, 4, 801).to(values)
        prior = self.encode(interpolate(grid, self.edges, twice)).square() @ _density(grid) / 100
        # A network does not put a cell exactly on an atom, but well within the gap around it.
        gaps = self.scores.diff()
        beside = torch.minimum(torch.cat([gaps[:1], gaps]), torch.cat([gaps, gaps[-1:]]))
        room = interpolate(mean.clamp(*self.scores[[0, -1]]), self.scores, beside) / 10
        on_atom = (weights * (scores == scores.gather(1, weights.argmax(1, True)))).sum(1) > 0.5
        variance = (variance + on_atom * room**2).clamp(1e-8, 0.99 * float(prior))
        site = 1 / (1 / variance - 1 / prior)
        return mean * site / variance, site.sqrt()


def fit_marginal(
    x: np.ndarray, name: str, bounds: Sequence[float | None] | None, categories: bool | None
) -> dict | None:
    """The arguments of a `Marginal` for one channel's (example, *grid), if it needs one.

    None for `bounds` or `categories` leaves them to the data.
    """
    values = np.sort(x[np.isfinite(x)][:: max(1, x.size // 2**22) | 1])
    distinct = values[np.r_[True, np.diff(values) > 0]]
    few = 1 < len(distinct) <= MAX_CATEGORIES and len(values) >= 50 * len(distinct)
    require(
        not categories or 1 < len(distinct) <= 256,
        f"{name} takes {len(distinct):,} values, and `categories` allows 2 to 256",
    )
    if few if categories is None else categories:
        listed = ", ".join(f"{one:g}" for one in distinct[:MAX_CATEGORIES])
        return _table(values, distinct, np.ones(len(distinct), bool), f"{name} is one of {listed}")
    require(
        bounds is None or len(bounds) in (0, 2),
        f"`bounds` is {bounds}; give two, such as [0,null], or [] for none",
    )
    low, high = _pressed(x, values) if bounds is None else bounds or (None, None)
    if (low is None and high is None) or len(distinct) < 3:
        return None
    low, high = -math.inf if low is None else low, math.inf if high is None else high
    require(
        bounds is None or (low <= values[0] and values[-1] <= high),
        f"{name} runs from {values[0]:g} to {values[-1]:g}, which is outside its `bounds`",
    )
    values = values.clip(low, high)
    distinct = np.unique(distinct.clip(low, high))
    reach = -scipy.special.ndtri(min(0.1, TAIL / len(values)))
    levels = np.linspace(-reach, reach, KNOTS)
    knots = values[(scipy.special.ndtr(levels) * len(values)).astype(int)]
    atoms = [end for end in (low, high) if np.mean(values == end) >= TAIL / len(values)]
    beside = [distinct[1] if end == low else distinct[-2] for end in atoms]
    knots = np.unique([*knots, *atoms, *beside])
    says = f"{name} stays within [{low:g}, {high:g}]"
    says += "".join(
        f", and is {end:g} in {np.mean(values == end):.0%} of the cells" for end in atoms
    )
    return _table(values, knots, np.isin(knots, atoms), says, low, high)


def _pressed(x: np.ndarray, values: np.ndarray) -> list[float | None]:
    """A bound is an extreme that many cells sit on, or a natural one that Gaussians would cross."""
    moving = np.fmax.reduce(x) > np.fmin.reduce(x)  # unlike a fixed boundary condition
    if not moving.any():
        return [None, None]
    cells = x[:, moving]
    mean, deviation, seen = np.nanmean(cells, 0), np.nanstd(cells, 0), np.isfinite(cells).sum()
    found: list[float | None] = []
    stray = int(STRAYS * len(values))
    for end, side, natural in (values[stray], -1, (0,)), (values[-1 - stray], 1, (0, 1, 100)):
        bound = next(
            (float(one) for one in natural if side * (one - values[-(side > 0)]) >= 0), None
        )
        crossed = (
            bound is not None
            and scipy.special.ndtr(side * (mean - bound) / deviation).mean() > CROSSING
        )
        sitting = (cells == end).sum() > max(ATOM * seen, TAIL)
        found.append(float(end) if sitting else bound if crossed else None)
    return found


def _table(
    values: np.ndarray,
    knots: np.ndarray,
    exact: np.ndarray,
    says: str,
    low: float = -math.inf,
    high: float = math.inf,
) -> dict:
    """Tails go on at their last slope, and towards a bound at their last ratio."""
    lower, upper = (
        scipy.special.ndtri(np.searchsorted(values, knots, side) / len(values)).clip(
            1 - FAR, FAR - 1
        )  # type: ignore[call-overload]
        for side in ("left", "right")
    )
    rows = [np.stack([knots, lower, upper, exact], 1)]
    centres = np.where(exact, np.clip(0, lower, upper), (lower + upper) / 2)
    for end, side, bound in (0, -1, low), (-1, 1, high):
        if not exact[end] and knots[end] != bound:
            start = abs((lower, upper)[end][end])
            z = np.linspace(0, FAR - start, 9)[1:]
            inner = np.interp(centres[end] - side, centres, knots)
            tail = knots[end] + z * (knots[end] - inner)
            if math.isfinite(bound):
                ratio = np.clip((knots[end] - bound) / (inner - bound), 0.05, 1 - 1e-9)
                tail = bound + (knots[end] - bound) * ratio**z
            rows.append(np.stack([tail, side * (start + z), side * (start + z), 0 * z], 1))
    whole = np.concatenate(rows)
    table = torch.from_numpy(whole[np.unique(whole[:, 0], return_index=True)[1]].T.copy())
    return {
        "values": table[0],
        "lower": table[1],
        "upper": table[2],
        "exact": table[3] > 0,
        "says": says,
    }
