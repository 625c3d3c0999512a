"""Judge samples against held-out fields, beside a floor and a Gaussian fit."""

import math
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from fdm.diffusion.basis import Basis
from fdm.evaluation.distances import energy_terms, energy_test, nearest, project, wasserstein
from fdm.evaluation.uncertainty import standard_error
from fdm.model.laws import principal_factors
from fdm.space.gaps import filled
from fdm.space.layout import Layout, Stack, spread_out
from fdm.space.space import Space, normalize

RESAMPLES = 40
COMPONENTS = 4
CONSTANT = 1e-3  # a summary that varies less than this beside the others holds only rounding
MAX_TEST = 2000  # rows in a two-sample test, whose memory is quadratic
MAX_NEIGHBOUR_VALUES = 2**27
COPY = 0.25  # of the typical distance from a held-out field to the training set


def gaussian_fit(train: np.ndarray, num: int) -> np.ndarray:
    """Draws with the examples' mean and their full covariance."""
    x, rng = torch.from_numpy(train), np.random.default_rng(0)
    mean = x.nanmean(0, dtype=torch.float64)
    weights = rng.standard_normal((num, len(train))) / math.sqrt(len(train) - 1)
    return mean.numpy() + np.tensordot(weights, filled(x - mean).numpy(), 1)


class Summaries:
    """A few numbers for each field, whitened on the training set.

    They are its leading principal components and, in each octave of wavenumbers, its energy, its
    skewness and its flatness. Random projections look Gaussian whatever the data; these do not.
    """

    def __init__(self, basis: Basis, train: Tensor) -> None:
        self.basis, self.mean = basis, train.mean(0)
        self.factors = principal_factors((train - self.mean).flatten(1), COMPONENTS)
        k = self.basis.wavenumber(train.shape[2:])
        octave = torch.log2(k.max() / k.clamp(min=1)).floor().clamp(0, 3)
        self.filters = [octave == number for number in octave.unique()] + [k >= 0]
        raw = self._raw(train).double()
        self.centre, scale = raw.mean(0), raw.std(0)
        scale = torch.where(scale > CONSTANT * scale.max(), 1 / scale, 0)
        standard = (raw - self.centre) * scale
        values, vectors = torch.linalg.eigh(standard.T @ standard / len(raw))
        ridge = 0.01 + len(values) / len(raw)
        self.whitening = scale[:, None] * vectors / (values + ridge).sqrt()

    def _raw(self, coefficients: Tensor) -> Tensor:
        x = coefficients - self.mean
        columns = [x.flatten(1) @ self.factors.T / self.factors.norm().clamp(min=1e-12)]
        for chosen in self.filters:
            part = self.basis.synthesize(x * chosen).flatten(2)
            size = (part.square().mean(2, keepdim=True) + 1e-8).sqrt()
            part = part / size
            columns += [size[..., 0].log(), (part**3).mean(2), part.abs().mean(2)]
        return torch.cat(columns, 1)

    def __call__(self, coefficients: Tensor) -> Tensor:
        return (self._raw(coefficients).double() - self.centre) @ self.whitening


class Encoder:
    """Coefficients in which the user's units, weighted by area, decide a distance.

    A cell without a value is continued smoothly about the mean, and so adds nothing of its own.
    """

    def __init__(self, space: Space, layout: Layout, train: np.ndarray) -> None:
        self.basis, self.modes, self.areas = (
            space.basis,
            space.modes,
            torch.tensor(layout.areas()).sqrt(),
        )
        self.mean = torch.from_numpy(train).nanmean(0, dtype=torch.float64)
        self.unit = (space.unit if any(space.marginals) else space.scale).cpu()

    def __call__(self, fields: np.ndarray) -> Tensor:
        x = filled(normalize(torch.from_numpy(fields), self.mean, self.unit))
        return self.basis.analyze(x * (self.areas * self.mean.isfinite()).float(), self.modes)


def compare(
    encode: Encoder,
    sets: dict[str, np.ndarray],
    test: np.ndarray,
    train: np.ndarray,
    stride: int = 1,
) -> dict:
    """Each of the equally large `sets` against `test`, with standard errors.

    `advantage` is the Gaussian fit's distance minus fdm's, with the error of that difference. The
    summaries are fitted to `train`, so the floor has only its fields that are not in there. Every
    `stride`-th field of `test` is independent of the last.
    """
    real = encode(test)
    summaries, projected = Summaries(encode.basis, encode(train)), project(real.flatten(1))
    described, runs = summaries(real[:MAX_TEST]), math.ceil(len(real) / stride)
    scores, resampled, terms = {}, {}, {}
    for name, fields in sets.items():
        x, rng = encode(fields), np.random.default_rng(0)
        along, again = project(x.flatten(1)), []
        for _ in range(RESAMPLES):
            rows = (rng.integers(len(real), size=(runs, 1)) + np.arange(stride)).ravel() % len(real)
            again.append(wasserstein(along[rng.integers(len(x), size=len(x))], projected[rows]))
        resampled[name] = np.array(again)
        x = x[: MAX_TEST if name != "floor" else min(MAX_TEST, max(2, len(x) // 2))]
        terms[name] = energy_terms(summaries(x), described)
        scores[name] = {
            "sliced_wasserstein": wasserstein(along, projected),
            "sliced_wasserstein_error": float(resampled[name].std()),
            "energy": float(sum(term.mean() for term in terms[name])),
            "energy_error": math.hypot(
                standard_error(terms[name][0]), standard_error(terms[name][1], stride)
            ),
            "p_value": _p_value(
                encode.basis,
                x[: len(x) // (stride if name == "floor" else 1) + 1],
                real[::stride][:MAX_TEST],
            ),
        }
    ours, theirs = terms["fdm"], terms["Gaussian fit"]
    errors = (
        standard_error(ours[0]),
        standard_error(theirs[0]),
        standard_error(ours[1] - theirs[1], stride),
    )
    scores["advantage"] = {
        "sliced_wasserstein_error": float((resampled["Gaussian fit"] - resampled["fdm"]).std()),
        "energy_error": math.hypot(*errors),
    }
    for key in "sliced_wasserstein", "energy":
        scores["advantage"][key] = scores["Gaussian fit"][key] - scores["fdm"][key]
    return scores


def _p_value(basis: Basis, a: Tensor, b: Tensor) -> float:
    """With summaries that are fitted to both sets alike. Any others would favour one of them."""
    summaries = Summaries(basis, torch.cat([a, b]))
    return energy_test(summaries(a), summaries(b))


def memorisation(encoder: Encoder, samples: np.ndarray, test: np.ndarray, train: Stack) -> dict:
    """Distances to the nearest training example: the samples' against those of held-out fields."""

    def encode(fields: np.ndarray) -> Tensor:
        return encoder(fields).flatten(1).double()

    size, samples = samples[0].size, samples[:MAX_TEST]
    indices = spread_out(len(train), max(1024, MAX_NEIGHBOUR_VALUES // size))

    def chunks() -> Iterator[Tensor]:
        step = max(1, min(2048, 2**22 // size))
        return (encode(train[indices[k : k + step]]) for k in range(0, len(indices), step))

    distances = nearest(torch.cat([encode(samples), encode(test[:MAX_TEST])]), chunks())
    drawn, unseen = distances[: len(samples)], distances[len(samples) :]
    # A held-out field that repeats a training example says nothing of how far apart fields are.
    apart = unseen[unseen > 1e-3 * encode(test[:MAX_TEST]).norm(dim=1).mean()]
    typical = (
        float(apart.quantile(0.5)) if len(apart) else float(encode(test).norm(dim=1).mean()) + 1e-12
    )
    return {
        "distance_ratio": float(drawn.quantile(0.5)) / typical,
        "copies": float((drawn < COPY * typical).double().mean()),
        "copies_among_held_out": float((unseen < COPY * typical).double().mean()),
        "training_examples": len(indices),
    }
