"""Calibration of ensembles against the truth. Memory does not grow with members or cases."""

import math
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import scipy

from fdm.evaluation.uncertainty import UNDECIDED, standard_error, verdict

LEVELS = (0.5, 0.9)
KEPT = 4  # members kept for pictures, and cases
BINS = 20
OCTAVES = 4  # of wavenumbers; the lowest takes all that are left
FAINT = 1e-3  # an octave with less of the error than this is not judged


@dataclass
class Case:
    """What the pictures of one case need. Fields are (channel, *grid)."""

    truth: np.ndarray
    given: np.ndarray | None
    mean: np.ndarray
    deviation: np.ndarray
    draws: np.ndarray
    profiles: np.ndarray  # every member along the depth axis, through the middle


def profile(fields: np.ndarray, depth_axis: int) -> np.ndarray:
    """(member, channel, *grid) to (member, depth), in the first channel."""
    lines = np.moveaxis(fields[:, 0], 1 + depth_axis, -1)
    return lines[(slice(None), *(size // 2 for size in lines.shape[1:-1]))].copy()


def octaves(shape: tuple[int, ...]) -> np.ndarray:
    """A group for each cosine of a (channel, *grid) field: its octave, and its mix of channels."""
    mix, *axes = np.indices(shape)
    k = np.linalg.norm(axes, axis=0)
    octave = np.log2(max(k.max(), 1) / k.clip(min=1)).astype(int)
    return OCTAVES * mix + octave.clip(max=OCTAVES - 1)


def coverage(
    below: np.ndarray, ties: np.ndarray, count: int, low: float, high: float
) -> np.ndarray:
    """The truth's rank among exact members is uniform. Spread it over its share of [0, 1]."""
    edges = [np.clip((edge * (count + 1) - below) / (ties + 1), 0, 1) for edge in (low, high)]
    return edges[1] - edges[0]


class Calibration:
    """Scores over cases, on the cells that the truth has.

    With several channels, each is divided by its `scale` first. Cells count by their `areas`.
    Errors are relative to the truth's distance from the `centre`. Cases less than `stride` apart
    may be correlated.
    """

    def __init__(
        self,
        scale: np.ndarray | None = None,
        depth_axis: int = 0,
        areas: np.ndarray | float = 1.0,
        centre: np.ndarray | float = 0.0,
        stride: int = 1,
    ) -> None:
        self.scale = scale if scale is not None and len(scale) > 1 else None
        self.depth_axis, self.members = depth_axis, 0
        self.areas, self.centre, self.stride = areas, centre, stride
        self.rows: dict[str, list[float]] = defaultdict(list)
        self.histogram, self.cases = np.zeros(BINS), list[Case]()
        self.joint: list[np.ndarray] = []  # of each case: each octave's coverage and error

    def add(
        self, truth: np.ndarray, batches: Iterable[np.ndarray], given: np.ndarray | None = None
    ) -> None:
        """One case. `batches` yields its members, (member, channel, *grid)."""
        truth = truth.astype(float)
        total, square, absolute, pairs, below, ties, under, power = np.zeros((8, *truth.shape))
        live, unit = np.isfinite(truth), np.ones((len(truth),) + (1,) * (truth.ndim - 1))
        if self.scale is not None:
            live, unit = live & (self.scale > 0), np.where(self.scale > 0, self.scale, 1)
        count, pair_count, draws, lines = 0, 0, list[np.ndarray](), []
        held = np.empty((0, *truth.shape))
        for batch in batches:
            live &= np.isfinite(batch[0])
            error = np.where(live, batch - truth, 0)
            total, square = total + error.sum(0), square + (error**2).sum(0)
            absolute += abs(error).sum(0)
            below, ties = below + (error < 0).sum(0), ties + (error == 0).sum(0)
            # Cosines across cells and channels: their ranks see correlations, as no cell's does.
            projected = scipy.fft.dctn(error / unit, axes=range(1, error.ndim), norm="ortho")
            under, power = under + (projected < 0).sum(0), power + (projected**2).sum(0)
            # E|x - x'| from successive members: unbiased, and it needs no earlier batch.
            chain = np.concatenate([held, error])
            pairs += abs(np.diff(chain, axis=0)).sum(0)
            held, pair_count, count = error[-1:], pair_count + len(chain) - 1, count + len(batch)
            draws += list(batch[: KEPT - len(draws)].copy())
            lines.append(profile(batch, self.depth_axis))
        bias = total / count
        variance = np.maximum(square - count * bias**2, 0) / (count - 1)
        if len(self.cases) < KEPT:
            pictures = (
                truth + bias,
                np.sqrt(variance) + 0 * truth,
                np.array(draws),
                np.concatenate(lines),
            )
            self.cases.append(Case(truth, given, *pictures))
        self.members = count

        def mean(values: np.ndarray, power: int = 1) -> float:
            return float(
                np.average((values / unit**power)[live], weights=(self.areas * live)[live])
            )

        row = {
            "relative_error": math.sqrt(
                mean(bias**2, 2) / max(mean(np.nan_to_num(truth - self.centre) ** 2, 2), 1e-300)
            ),
            "mean_absolute_error": mean(abs(bias)),
            "mean_deviation": mean(np.sqrt(variance)),
            "crps": mean(absolute / count - pairs / pair_count / 2),
            "bias": mean(bias),
            "variance": mean(variance, 2) * (1 + 1 / count),
            "squared_error": mean(bias**2, 2),
        }

        def share(low: float, high: float) -> float:
            return mean(coverage(below, ties, count, low, high), 0)

        for level in LEVELS:
            row[f"coverage_{level:.0%}"[:-1]] = share((1 - level) / 2, (1 + level) / 2)
        self.histogram += [share(k / BINS, (k + 1) / BINS) for k in range(BINS)]
        groups, covered = (
            octaves(truth.shape).ravel(),
            coverage(under, 0 * under, count, 0.05, 0.95),
        )
        sizes, inside, energy = (
            np.bincount(groups, one.ravel()) for one in (1 + 0 * under, covered, power)
        )
        self.joint.append(np.stack([inside / sizes.clip(min=1), energy]))
        for name, value in row.items():
            self.rows[name].append(value)

    def scores(self) -> dict:
        """Means over cases with standard errors, and what is wrong with the ensembles."""
        rows = {name: np.array(values) for name, values in self.rows.items()}
        variance, error = rows.pop("variance"), rows.pop("squared_error")
        rms = max(math.sqrt(error.mean()), 1e-150)
        ratio = math.sqrt(variance.mean()) / rms
        linearised = variance / max(variance.mean(), 1e-300) - error / rms**2
        rows["spread_over_error"] = ratio * (1 + linearised / 2)
        covered, energy = np.swapaxes(self.joint, 0, 1)
        judged = energy.sum(0) >= FAINT * energy.sum()
        rows["joint_coverage_90"] = covered[:, np.argmax(judged * abs(covered.mean(0) - 0.9))]
        found: dict = {"cases": len(error), "members": self.members}
        for name, values in rows.items():
            found[name] = float(values.mean())
            found[f"{name}_error"] = standard_error(values, self.stride)
        ranges = {
            "bias": (-0.2 * rms, 0.2 * rms),
            "spread_over_error": (0.85, 1.15),
            "joint_coverage_90": (0.85, 0.95),
        }
        bias, spread, joint = (
            verdict(found[name], found[f"{name}_error"], len(error) // self.stride, *limits)
            for name, limits in ranges.items()
        )
        checks = {
            "biased": bias in ("low", "high"),
            "narrow": spread == "low",
            "wide": spread == "high",
            "joint": joint in ("low", "high"),
        }
        found["flags"] = [name for name, failed in checks.items() if failed]
        open_ = zip(("bias", "spread", "correlations"), (bias, spread, joint), strict=True)
        found["undecided"] = [name for name, one in open_ if one == UNDECIDED]
        return found | {"rank_histogram": (self.histogram / len(error)).tolist()}
