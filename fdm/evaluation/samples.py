"""Judge samples against held-out fields, beside a floor and a Gaussian fit."""

import math
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from fdm.evaluation.distances import energy_terms, energy_test, nearest, project, wasserstein
from fdm.model.fitting import principal_factors
from fdm.space.layout import Stack, spread_out
from fdm.space.space import Space

RESAMPLES = 40
COMPONENTS = 4
MAX_TEST = 2000  # rows in a two-sample test, whose memory is quadratic
MAX_NEIGHBOUR_VALUES = 2**27
COPY = 0.25  # of the typical distance from a held-out field to the training set


def gaussian_fit(train: np.ndarray, num: int) -> np.ndarray:
    """Draws with the examples' mean and their full covariance."""
    mean, rng = train.mean(0, dtype=float), np.random.default_rng(0)
    weights = rng.standard_normal((num, len(train))) / math.sqrt(len(train) - 1)
    return mean + np.tensordot(weights, train - mean, 1)


class Summaries:
    """A few numbers for each field, whitened on the training set.

    They are its leading principal components and, in each octave of wavenumbers, its energy, its
    skewness and its flatness. Random projections look Gaussian whatever the data; these do not.
    """

    def __init__(self, space: Space, train: Tensor) -> None:
        self.basis, self.mean = space.basis, train.mean(0)
        self.factors = principal_factors((train - self.mean).flatten(1), COMPONENTS)
        k = self.basis.wavenumber(train.shape[2:])
        octave = torch.log2(k.max() / k.clamp(min=1)).floor().clamp(0, 3)
        self.filters = [octave == number for number in octave.unique()] + [k >= 0]
        raw = self._raw(train).double()
        self.centre, scale = raw.mean(0), raw.std(0)
        scale = torch.where(scale > 1e-6 * scale.max(), 1 / scale, 0)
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


def _encode(space: Space, fields: np.ndarray) -> Tensor:
    return space.encode(torch.from_numpy(fields).to(space.c.device))


def compare(space: Space, sets: dict[str, np.ndarray], test: np.ndarray, train: np.ndarray) -> dict:
    """Each of the equally large `sets` against `test`, with standard errors.

    `advantage` is the Gaussian fit's distance minus fdm's, with the error of that difference.
    """

    summaries, real = Summaries(space, _encode(space, train).cpu()), _encode(space, test).cpu()
    projected, described = project(real.flatten(1)), summaries(real[:MAX_TEST])
    scores, resampled, terms = {}, {}, {}
    for name, fields in sets.items():
        x, rng = _encode(space, fields).cpu(), np.random.default_rng(0)
        along, own = project(x.flatten(1)), summaries(x[:MAX_TEST])
        resampled[name] = np.array(
            [
                wasserstein(
                    *(one[rng.integers(len(one), size=len(one))] for one in (along, projected))
                )
                for _ in range(RESAMPLES)
            ]
        )
        terms[name] = energy_terms(own, described)
        scores[name] = {
            "sliced_wasserstein": wasserstein(along, projected),
            "sliced_wasserstein_error": float(resampled[name].std()),
            "energy": float(sum(term.mean() for term in terms[name])),
            "energy_error": _error(*terms[name]),
            "p_value": energy_test(own, described),
        }
    ours, theirs = terms["fdm"], terms["Gaussian fit"]
    scores["advantage"] = {
        "sliced_wasserstein_error": float((resampled["Gaussian fit"] - resampled["fdm"]).std()),
        "energy_error": _error(ours[0], theirs[0], ours[1] - theirs[1]),
    }
    for key in "sliced_wasserstein", "energy":
        scores["advantage"][key] = scores["Gaussian fit"][key] - scores["fdm"][key]
    return scores


def _error(*terms: Tensor) -> float:
    return math.sqrt(sum(float(term.var()) / len(term) for term in terms))


def memorisation(space: Space, samples: np.ndarray, test: np.ndarray, train: Stack) -> dict:
    """Distances to the nearest training example: the samples' against those of held-out fields."""

    def encode(fields: np.ndarray) -> Tensor:
        return _encode(space, fields).flatten(1).double()

    size, samples = samples[0].size, samples[:MAX_TEST]
    indices = spread_out(len(train), max(1024, MAX_NEIGHBOUR_VALUES // size))

    def chunks() -> Iterator[Tensor]:
        step = max(1, min(2048, 2**22 // size))
        return (encode(train[indices[k : k + step]]) for k in range(0, len(indices), step))

    distances = nearest(torch.cat([encode(samples), encode(test[:MAX_TEST])]), chunks())
    drawn, unseen = distances[: len(samples)], distances[len(samples) :]
    typical = max(float(unseen.quantile(0.5)), 1e-12)
    return {
        "distance_ratio": float(drawn.quantile(0.5)) / typical,
        "copies": float((drawn < COPY * typical).double().mean()),
        "copies_among_held_out": float((unseen < COPY * typical).double().mean()),
        "training_examples": len(indices),
    }
