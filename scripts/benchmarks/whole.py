"""Models of patches on whole domains: a training image's texture, cost by area, and dead traces."""

import shutil
import tempfile
from pathlib import Path

import numpy as np
import segyio
from matplotlib.figure import Figure
from numpy.lib.stride_tricks import sliding_window_view
from scipy import ndimage

import fdm
from benchmarks.cells import QUIET, SETS, row, trained
from benchmarks.timing import command
from fdm.evaluation.ensembles import Calibration
from fdm.plotting import figures
from fdm.plotting.report import with_error

LAGS = (1, 2, 4, 8, 16)
TAPS, NEIGHBOURS = 7, 4


def variogram(field: np.ndarray) -> np.ndarray:
    return np.array([np.mean((x[k:] - x[:-k]) ** 2) / 2 for x in (field, field.T) for k in LAGS])


def connectivity(field: np.ndarray, lag: int = 64) -> float:
    """Of the pairs of channel cells that lie `lag` apart along the channels, the share joined."""
    bodies = ndimage.label(field > 0)[0]
    left, right = bodies[:, :-lag], bodies[:, lag:]
    return float(np.mean((left == right)[(left > 0) & (right > 0)]))


def texture(data: Path, out: Path = Path("runs/fields"), count: int = 6) -> None:
    """256 x 256 facies beside the training image, and the part of it that was trained on."""
    image = np.load(data / SETS["facies"][0])["strebelle"].astype(float)
    samples = trained("facies", data, out).sample(count, extent=(256, 256))
    for label, fields in ("image", [image]), ("trained on", [image[:, :176]]), ("fdm", samples):
        scores = np.array([[one.mean(), connectivity(one)] for one in fields])
        ratios = np.mean([*map(variogram, fields)], 0) / variogram(image)
        errors = scores.std(0) / max(1, len(scores) - 1) ** 0.5
        cells = [f"{a:.3f} +- {b:.3f}" for a, b in zip(scores.mean(0), errors, strict=True)]
        row(label, *cells, "variogram", float(ratios.min()), float(ratios.max()))
    figure, (panels,) = figures.panels(1, 3, 3.2, 3.2)
    for axes, field, title in zip(panels, (image, *samples), ("image", "fdm", "fdm"), strict=False):
        axes.imshow(field)
        axes.set(title=title, xticks=[], yticks=[])
    figures.save(figure, out / "extent.png")


def area(run: Path, extents: list[list[int]], steps: int = 32) -> None:
    """Seconds and peak memory of `fdm sample --extent`, for one sample."""
    with tempfile.TemporaryDirectory() as folder:
        for extent in extents:
            options = "--num=1", f"--steps={steps}", f"--out={folder}/x.npy"
            taken, peak = command("sample", run, "--extent", *extent, *options)
            row(extent, f"{taken:.0f} s", f"{1e6 * taken / np.prod(extent):.0f} us a cell", peak)


def read(path: Path) -> np.ndarray:
    with segyio.open(path, ignore_geometry=True) as file:
        return file.trace.raw[:].T.astype(float)


def damage(source: Path, path: Path) -> np.ndarray:
    """A copy with 30% of its traces dead, and six more side by side."""
    shutil.copyfile(source, path)
    with segyio.open(path, "r+", ignore_geometry=True) as file:
        dead = np.random.default_rng(0).random(file.tracecount) < 0.3
        dead[len(dead) // 2 :][:6] = True
        for k in np.flatnonzero(dead):
            file.trace[k], file.header[k] = 0 * file.trace[k], {29: 2}
    return dead


def interpolated(line: np.ndarray, dead: np.ndarray) -> np.ndarray:
    return np.stack([np.interp(range(len(dead)), np.flatnonzero(~dead), x[~dead]) for x in line])


def filtered(line: np.ndarray, dead: np.ndarray) -> np.ndarray:
    """Least-squares filters on the nearest live traces, fitted wherever the same ones are live."""
    live, found = np.flatnonzero(~dead), line.copy()
    taps = sliding_window_view(np.pad(line, [(TAPS // 2,) * 2, (0, 0)]), TAPS, 0)
    for trace in np.flatnonzero(dead):
        offsets = live[np.argsort(abs(live - trace), kind="stable")[:NEIGHBOURS]] - trace
        known = live[np.isin(live[:, None] + offsets, live).all(1)]
        x = taps[:, known[:, None] + offsets].reshape(-1, NEIGHBOURS * TAPS)
        weights = np.linalg.lstsq(x.T @ x, x.T @ line[:, known].ravel())[0]
        found[:, trace] = taps[:, trace + offsets].reshape(len(line), -1) @ weights
    return found


def decibels(estimate: np.ndarray, truth: np.ndarray) -> float:
    return float(10 * np.log10(np.sum(truth**2) / np.sum((estimate - truth) ** 2)))


def picture(truth: np.ndarray, dead: np.ndarray, members: np.ndarray) -> Figure:
    figure, (panels,) = figures.panels(1, 5, 2.4, 3.6)
    shown, middle, limit = slice(150, 350), len(dead) // 2, 3 * truth.std()
    fields = {"truth": truth, "observed": truth * ~dead, "a member": members[0]}
    fields |= {"5 x the mean's error": 5 * (members.mean(0) - truth), "5 x std": 5 * members.std(0)}
    for axes, (title, field) in zip(panels, fields.items(), strict=True):
        axes.imshow(field[shown, middle - 60 : middle + 60], "gray", vmin=-limit, vmax=limit)
        axes.set(title=title, xticks=[], yticks=[])
    return figure


def traces(line: Path, out: Path = Path("runs/traces"), members: int = 16, steps: int = 32) -> None:
    """Damage a SEG-Y line, train on it, and fill it. Only the dead traces are scored."""
    out.mkdir(parents=True, exist_ok=True)
    truth, dead = read(line), damage(line, damaged := out / "line.sgy")
    fdm.fit(damaged, patch=[48, 32], run=out / "run", **QUIET)
    options = f"--observed={damaged}", f"--noise={0.05 * truth.std()}", f"--num={members}"
    taken, peak = command(
        "sample", out / "run", *options, f"--steps={steps}", f"--out={out}/members.npy"
    )
    drawn, found = np.load(out / "members.npy"), Calibration()
    for part in np.array_split(np.flatnonzero(dead), 16):
        found.add(truth[None, :, part], [drawn[:, None, :, part]])
    fills = {"linear": interpolated(truth * ~dead, dead), "filters": filtered(truth * ~dead, dead)}
    for label, fill in (fills | {"fdm": drawn.mean(0)}).items():
        row(label, f"{decibels(fill[:, dead], truth[:, dead]):.2f} dB")
    scores = [with_error(found.scores(), key) for key in ("coverage_90", "spread_over_error")]
    row("fdm", *scores, f"{taken / members:.0f} s a member", f"{peak:.2f} GB")
    figures.save(picture(truth, dead, drawn), out / "traces.png")
