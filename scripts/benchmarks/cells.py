"""Gaps, zeros, categories and stations on real fields, each beside its baselines."""

from functools import partial
from pathlib import Path

import numpy as np
import torch
from scipy.interpolate import griddata
from scipy.ndimage import gaussian_filter

import fdm
from benchmarks.timing import clock
from fdm.evaluation.ensembles import Calibration
from fdm.plotting import ensemble_figures, figures
from fdm.plotting.report import with_error
from fdm.plotting.sample_report import sample_report, subset

SETS = {
    "aemet": ("fields/aemet.csv", {}),
    "darcy": ("fields/darcy_train_16.npz", {"key": "y"}),
    "burgers": ("fields/burgers_train_16.npz", {"key": "y", "periodic": [2]}),
    "f3": ("seismic/f3_sections.npz", {"key": "crossline_*", "patch": [32, 32]}),
    "era5": ("fields/era5_t2m_uk_2019-03.nc", {}),
    "sst": ("fields/HadISST_sst_5x5.nc", {}),
    "clouds": ("fields/alboranSST_small.nc", {"key": "SST", "patch": [16, 16]}),
    "rain": ("fields/bom_rain_20201031.nc", {"patch": [32, 32]}),
    "facies": ("fields/facies.npz", {"key": "strebelle", "patch": [32, 32]}),
    "facies3": ("fields/facies.npz", {"key": "wca1", "patch": [8, 8, 8]}),
}
QUIET = {"preview": {"num": 0}, "enable_progress_bar": False}


def trained(name: str, data: Path, out: Path) -> fdm.Model:
    file, options = SETS[name]
    return fdm.fit(data / file, run=out / name, **options, **QUIET)


def row(*cells: object) -> None:
    print(
        "|",
        " | ".join(f"{x:.3g}" if isinstance(x, float) else str(x) for x in cells),
        "|",
        flush=True,
    )


def shares(name: str, model: fdm.Model, count: int) -> None:
    """Of the training patches and of samples, with standard errors over patches."""
    sets = {"data": subset(model.data.examples.train.fields, 8000), "fdm": model.sample(count)}
    values = [0] if name == "rain" else np.unique(sets["data"])
    for label, fields in sets.items():
        fields = fields.reshape(len(fields), -1)
        each = [(fields == value).mean(1) for value in values]
        cells = [f"{one.mean():.1%} +- {one.std() / len(one) ** 0.5:.1%}" for one in each]
        row(
            name,
            label,
            *cells,
            "least",
            float(fields.min()),
            "99.9%",
            float(np.quantile(fields, 0.999)),
        )


def stations(model: fdm.Model) -> None:
    rng = np.random.default_rng(1)
    points = fdm.Points(np.c_[rng.uniform(50, 58, 25), rng.uniform(-10, 2, 25)])
    report = fdm.evaluate(model, noise=0.1, operator=points, num=8)
    for label, scores in ("fdm", report), ("Gaussian", report["gaussian"]):
        row(
            "stations",
            label,
            *(with_error(scores, key) for key in ("crps", "coverage_90", "spread_over_error")),
        )


def blobs(shape: tuple[int, ...], share: float) -> np.ndarray:
    field = gaussian_filter(
        np.random.default_rng(0).standard_normal(shape), shape[-1] / 10, axes=(1, 2)
    )
    return field > np.quantile(field, 1 - share, (1, 2), keepdims=True)


def hidden(data: Path) -> None:
    """Darcy pressures with 30% of each hidden, and whole. Both are judged on whole fields."""
    fields = np.load(data / SETS["darcy"][0])["y"]
    for label, gaps in ("whole", False), ("30% hidden", blobs((800, 16, 16), 0.3)):
        began = clock()
        model = fdm.fit(np.where(gaps, np.nan, fields[:800]), **QUIET)
        taken, samples, whole = clock() - began, model.sample(560)[:, None], fields[:, None]
        report = sample_report(model, samples, whole[:800], whole[800:], None)
        scores = [
            with_error(report[name], key)
            for key in ("sliced_wasserstein", "energy")
            for name in ("fdm", "Gaussian fit", "floor")
        ]
        row(label, *scores, f"{taken:.0f} s")


def interpolated(patch: np.ndarray) -> np.ndarray:
    known, cells = np.isfinite(patch), tuple(np.indices(patch.shape))
    linear, nearest = (
        griddata(np.argwhere(known), patch[known], cells, kind) for kind in ("linear", "nearest")
    )
    return np.where(np.isnan(linear), nearest, linear)


def eofs(train: np.ndarray, rank: int = 64) -> tuple[np.ndarray, np.ndarray]:
    """As in DINEOF (Beckers and Rixen): fill the gaps from a growing number of modes, in turn."""
    known = np.isfinite(train).reshape(len(train), -1)
    x = torch.from_numpy(np.stack([*map(interpolated, train)]).reshape(known.shape))
    for count in np.repeat(np.geomspace(4, rank, 5).astype(int), 4):
        variances, modes = (one[..., -count:] for one in torch.linalg.eigh(x.T.cov()))
        x = torch.where(torch.from_numpy(known), x, x.mean(0) + (x - x.mean(0)) @ modes @ modes.T)
    return x.mean(0).numpy(), (modes * variances.sqrt()).numpy()


def reconstructed(
    mean: np.ndarray, modes: np.ndarray, rank: int, noise: float, patch: np.ndarray
) -> np.ndarray:
    known, modes = np.isfinite(patch).ravel(), modes[:, -rank:]
    gram = modes[known].T @ modes[known] + noise**2 * np.eye(rank)
    weights = np.linalg.solve(gram, modes[known].T @ (patch.ravel() - mean)[known])
    return (mean + modes @ weights).reshape(patch.shape)


def clouds(model: fdm.Model, out: Path) -> None:
    """Clear held-out patches get the gaps of cloudy ones. Only those cells are scored."""
    examples = model.data.examples
    train = subset(examples.train.fields, 3000)[:, 0]
    covers = [one for one in np.isnan(train) if 0.3 < one.mean() < 0.6]

    def cases(split: object) -> list[tuple[np.ndarray, np.ndarray]]:
        clear = [one for one in subset(split.fields, 999)[:, 0] if np.isfinite(one).mean() > 0.9]
        pairs = zip(clear[:48], covers, strict=False)
        return [(np.where(gap, np.nan, one), np.where(gap, one, np.nan)) for one, gap in pairs]

    def errors(fill: object, pairs: list) -> np.ndarray:
        return np.array([np.nanmean((fill(seen) - truth) ** 2) ** 0.5 for seen, truth in pairs])

    fitted, tuning, test = eofs(train), cases(examples.validation), cases(examples.test)
    tried = [
        partial(reconstructed, *fitted, rank, noise)
        for rank in (16, 32, 64)
        for noise in (0.01, 0.03, 0.1, 0.3)
    ]
    fills = {"linear": interpolated, "EOF": min(tried, key=lambda one: errors(one, tuning).mean())}
    found, ours = Calibration(), []
    for seed, (seen, truth) in enumerate(test):
        members = model.sample(64, observed=seen, noise=0.01, seed=seed, steps=32)
        found.add(truth[None], [members[:, None]], seen[None])
        ours.append(np.nanmean((members.mean(0) - truth) ** 2) ** 0.5)
    row("clouds", len(test), "fdm", float(np.mean(ours)), with_error(found.scores(), "coverage_90"))
    for label, fill in fills.items():
        gap = errors(fill, test) - ours
        row(
            "clouds",
            label,
            float(np.mean(ours + gap)),
            f"{gap.mean():.2g} +- {gap.std() / len(gap) ** 0.5:.2g} above fdm",
        )
    figures.save(
        ensemble_figures.cases(found.cases, model.layout, "seen", True), out / "clouds.png"
    )


def cells(name: str, data: Path, out: Path = Path("runs/fields")) -> None:
    """One experiment, with the defaults. Models are trained once and kept in `out`.

    Args:
        name: rain, facies, facies3, era5 (stations), clouds, or hidden (Darcy with gaps).
        data: The folder with fields/ and seismic/.
    """
    if name == "hidden":
        return hidden(data)
    model = trained(name, data, out)
    if name == "era5":
        stations(model)
    elif name == "clouds":
        clouds(model, out)
    else:
        shares(name, model, 2000 if name == "rain" else 300)
