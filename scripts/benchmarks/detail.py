"""Fields at full size: the statistics of each octave, and examples of several resolutions."""

from functools import partial
from pathlib import Path

import numpy as np
import torch
from scipy.fft import dctn, idctn
from scipy.ndimage import laplace

import fdm
from benchmarks import problems
from benchmarks.cells import QUIET, SETS, row
from benchmarks.inverse import stored
from benchmarks.timing import clock
from fdm.evaluation.ensembles import Calibration
from fdm.plotting import ensemble_figures, figures
from fdm.plotting.report import with_error
from fdm.plotting.sample_report import sample_report, subset


def octaves(fields: np.ndarray) -> np.ndarray:
    """(moment, example, channel, octave): second and fourth, between |k| of 2, 4, 8 and so on."""
    size = fields.shape[-1]
    k = np.hypot(*np.indices(fields.shape[2:]))
    coefficients, found = dctn(fields.astype(float), axes=(2, 3), norm="ortho"), []
    for low in 2 ** np.arange(1, int(np.log2(size))):
        kept = (k >= low) & ((k < 2 * low) | (2 * low == size))
        square = idctn(coefficients * kept, axes=(2, 3), norm="ortho") ** 2
        found.append([square.mean((2, 3)), (square**2).mean((2, 3))])
    return np.stack(found, -1)


def compare(label: str, fields: np.ndarray, data: np.ndarray, model: fdm.Model) -> None:
    """Energy and flatness over the data's."""
    ours, theirs = octaves(fields).mean(1), data.mean(1)
    energy = ours[0] / theirs[0]
    for k, name in enumerate(map(model.layout.channel_name, range(len(energy)))):
        row(label, name, "energy", *energy[k].tolist())
        row(label, name, "flatness", *(ours[1] / theirs[1] / energy**2)[k].tolist())


def detail(name: str, data: Path, out: Path = Path("runs/detail"), count: int = 64) -> None:
    """`rain` or `darcy` at 256 x 256, beside its samples with a Gaussian past 128 x 128 modes."""
    path, options = data / SETS["rain"][0], {"patch": [256, 256]}
    if name == "darcy":
        path = stored(out / "darcy256.npz", partial(problems.darcy_pairs, 600, 1, 256))
        options = {"key": ["a", "u"]}
    began = clock()
    model = fdm.fit(path, run=out / name, val_check_interval=500, **options, **QUIET)
    trained, given, keys = clock(), model.given(None), [(0, 0, k) for k in range(count)]
    z = torch.cat([model.draw_whitened([key], model.sampler, given) for key in keys])
    row(f"{trained - began:.0f} s of training", f"{(clock() - trained) / count:.1f} s a sample")
    tailed = torch.randn(z.shape, generator=torch.Generator().manual_seed(0)).to(z)
    tailed[..., :128, :128] = z[..., :128, :128]
    train = subset(model.data.examples.train.fields, 256 + count)
    sets = {"other examples": train[256:], "fdm": z, "Gaussian tail": tailed}
    figure, panels = figures.panels(2, 3, 2.6, 2.6)
    reference = octaves(train[:256])
    for (label, fields), above, below in zip(sets.items(), *panels, strict=True):
        if isinstance(fields, torch.Tensor):
            fields = model.space.decode(fields, given, model.layout.grid).cpu().numpy()
        compare(label, fields, reference, model)
        above.imshow(fields[0, 0] ** 0.5)
        limit = 2 * laplace(train[0, -1])[1:-1, 1:-1].std()
        below.imshow(laplace(fields[0, -1])[1:-1, 1:-1], "RdBu", vmin=-limit, vmax=limit)
        above.set(title=label, xticks=[], yticks=[])
        below.set(title="Laplacian of the last channel", xticks=[], yticks=[])
    figures.save(figure, out / f"{name}.png")


def published(
    out: Path = Path("runs/detail"),
    steps: int = 3000,
    cases: int = 32,
    members: int = 9,
    refine: bool = False,
) -> None:
    """Darcy's inverse problem at 128 x 128, from 500 pressures with noise of 0.1%."""
    path = stored(out / "darcy128.npy", partial(problems.permeabilities, 8000, 1, 128))
    unseen, began = problems.darcy_pairs(cases, 2, 128), clock()
    noise = round(0.001 * float(problems.darcy_pairs(64, 1, 128)["u"].std()), 8)
    measured = {"operator": problems.darcy_published, "noise": noise}
    model = fdm.fit(
        path, run=out / "published", max_steps=steps, val_check_interval=500, **measured, **QUIET
    )
    trained, rng, wrong, found = clock(), np.random.default_rng(0), [], Calibration()
    for a, u in zip(*unseen.values(), strict=True):
        values = u.ravel()[problems.PUBLISHED_SENSORS] + noise * rng.standard_normal(500)
        drawn = model.sample(members, observed=values, refine=refine, **measured if refine else {})
        wrong.append([np.mean(drawn != a), np.mean(np.median(drawn, 0) != a)])
        found.add(a[None], [drawn[:, None]])
    pairs = zip(np.mean(wrong, 0), np.std(wrong, 0, ddof=1) / cases**0.5, strict=True)
    row("one draw, the vote", *(f"{mean:.2%} +- {error:.2%}" for mean, error in pairs))
    each = (clock() - trained) / cases / members
    spread = with_error(found.scores(), "spread_over_error")
    row(spread, f"{trained - began:.0f} s of training", f"{each:.1f} s a member")
    figures.save(
        ensemble_figures.cases(found.cases, model.layout, "", False), out / "published.png"
    )


def mixed(steps: int = 1000, fine: int = 16, count: int = 200) -> None:
    """Two-phase fields of 64 x 64, with and without 2,000 others of 32 x 32."""
    fields = problems.permeabilities(2000 + fine + 2 * count, 3, 64)
    coarse, few, test, others = np.split(fields, np.cumsum([2000, fine, count]))
    data, coarse = octaves(test[:, None]), coarse[:, ::2, ::2]
    for label, options in ("fine alone", {}), ("mixed", {"coarse": coarse}):
        model = fdm.fit(few, max_steps=steps, **options, **QUIET)
        samples = model.sample(count)[:, None]
        report = sample_report(model, samples, others[:, None], test[:, None], None)
        row(label, *(with_error(report["fdm"], one) for one in ("energy", "sliced_wasserstein")))
        compare(label, samples, data, model)
    row("floor", *(with_error(report["floor"], one) for one in ("energy", "sliced_wasserstein")))
