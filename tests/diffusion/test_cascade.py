"""Wide bands in stages, and examples of several resolutions."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
import xarray as xr
from helpers import QUICK, fit, fit_arguments, smooth_fields
from hypothesis import given
from hypothesis import strategies as st
from scipy.fft import dctn, idctn

import fdm
from fdm.diffusion.basis import Basis, corner
from fdm.diffusion.cascade import CROP, MARGIN, Detail
from fdm.diffusion.process import FAINT, Process
from fdm.diffusion.steering import LearnedSteering, working_size
from fdm.model import bands, fitting
from fdm.sampling.noise import seeded
from fdm.training.bridges import Bridges


def falling(kinds, grid, power=3):
    return Basis(kinds).wavenumber(grid).clamp(min=1).float()[None] ** -power


def gaussian_fields(count, size, seed=0):
    white = np.random.default_rng(seed).standard_normal((count, size, size))
    root = falling(("cosine",) * 2, (size, size)).numpy() ** 0.5
    return size * idctn(root * white, axes=(1, 2), norm="ortho")


class Pointwise(torch.nn.Module):
    def __init__(self, shape):
        super().__init__()
        self.grid = shape.grid

    def forward(self, x, level):
        return 0.8 * x[:, -1:]


def detail(kinds, grid):
    process = Process(falling(kinds, grid), gamma=1, schedule=fdm.Schedule())
    return Detail(process, Basis(kinds), Pointwise, centre=0 * process.c)


@given(st.lists(st.integers(20, 300), min_size=2, max_size=2), st.floats(1, 5), st.booleans())
def test_stages_share_out_the_clock_and_each_holds_what_counts(grid, power, periodic):
    kinds = "cosine", "fourier" if periodic else "cosine"
    c = falling(kinds, grid, power)
    stages = bands.choose_stages(c, kinds, 1)
    assert bool(stages) == (np.prod([*map(working_size, grid)]) > bands.STAGE)
    process = Process(c, gamma=1, schedule=fdm.Schedule(), tau_min=bands.last_clock(c, 1))
    parts = process.parts(stages)
    assert [one.tau_max for one in parts] == [process.tau_max, *(one.tau_min for one in parts[:-1])]
    for part in parts[:-1]:
        signal = process.scales(part.tau_min)[0]
        signal[corner(part.c.shape[1:])] = 0
        assert signal.max() <= 1.001 * np.exp(-FAINT / 2)
    assert not bands.choose_stages(c**0, kinds, 1) and not bands.choose_stages(c, kinds, 0.05)


def test_past_an_edge_the_network_sees_the_field_mirrored_or_wrapped():
    stage = detail(("cosine", "fourier"), (24, 40))
    field = torch.from_numpy(smooth_fields(2, (1, 24, 40)))
    flag, found = stage._cells(stage.basis.analyze(field)).unbind(1)
    expected = np.pad(field[:, 0], [(0, 0), (MARGIN, MARGIN), (0, 0)], "symmetric")
    expected = np.pad(expected, [(0, 0), (0, 0), (MARGIN, MARGIN)], "wrap")
    np.testing.assert_allclose(found, expected, atol=1e-4)
    assert flag[0].mean(1).tolist() == [1] * MARGIN + [0] * 24 + [1] * MARGIN


def test_the_loss_on_crops_is_that_of_whole_fields():
    stage, count = detail(("cosine", "cosine"), (96, 80)), 48
    with seeded(0):
        bridges = *torch.randn(1, count, 1, 96, 80), torch.full([count], 3e-5)
        arguments = *bridges, torch.randn(count, 1, 96, 80), None, None, False
        whole, cropped = LearnedSteering.loss(stage, *arguments), stage.loss(*arguments)
    assert stage.network.grid == (32, 32) and whole.mean() > 1.4  # without a network it is 1
    assert float(cropped.mean()) == pytest.approx(float(whole.mean()), rel=0.03)


def test_a_cascade_learns_fine_edges_that_a_gaussian_tail_lacks(monkeypatch, tmp_path):
    for module in bands, fitting:
        monkeypatch.setattr(module, "STAGE", 256)
    monkeypatch.setitem(CROP, 2, 16)
    fields = np.maximum(gaussian_fields(300, 32) - 1, 0)
    options = {
        "max_steps": 150,
        "learning_rate": 0.01,
        "warmup": 5,
        "val_check_interval": 150,
        "limit_val_batches": 1,
        "bounds": [],
    }
    fdm.fit(fields, **QUICK | options).save(tmp_path / "model")
    model = fdm.load(tmp_path / "model").cpu()
    assert [one.band for one in model.steering.stages] == [(16, 16), (32, 32)]

    def flatness(x):
        coefficients = dctn(x, axes=(1, 2))
        coefficients[:, :16, :16] = 0
        fine = idctn(coefficients, axes=(1, 2))
        return np.mean(fine**4) / np.mean(fine**2) ** 2

    half = np.where(np.arange(32) < 16, fields[0], np.nan)
    members = model.sample(2, observed=half, noise=0.1, steps=16, method="chains")
    assert np.nanstd(members - half) < 0.15 and members[..., 16:].std(0).mean() > 0.1
    assert flatness(model.sample(16)) > 4.5 and flatness(fields) > 4.5
    for parameter in model.steering.stages[1].network.last.parameters():
        parameter.zero_()
    assert flatness(model.sample(16)) < 3.5


def coarsened(fields, size):
    low = dctn(fields, axes=(1, 2), norm="ortho")[:, :size, :size] * size / fields.shape[1]
    return idctn(low, axes=(1, 2), norm="ortho")


def test_coarse_examples_give_the_low_modes_and_train_only_where_they_resolve_all():
    fine, coarse = gaussian_fields(10, 16), coarsened(gaussian_fields(1000, 16, 1), 8)
    mixed, alone = (fdm.fit(fine, coarse=one, **QUICK | {"max_steps": 1}) for one in (coarse, None))

    def error(model):
        c = model.space.c * model.space.scale**2 / falling(("cosine",) * 2, (16, 16))
        return float(c[0, :4, :4].log().abs().max())

    assert error(mixed) < 4 * (2 / 1000) ** 0.5 < error(alone) / 3
    bridges = Bridges(mixed, "log", False, mixed.data.examples.train)
    (clock, _), fields = bridges.coarse[0], torch.tensor(coarse[:200, None])
    tau, y = clock * torch.tensor([0.9, 1.1]).repeat(100), torch.zeros(200, 1, 16, 16)
    found = bridges.with_coarse(y, tau, [fields], lambda count: torch.linspace(0, 1, count))
    assert not found[::2].any() and not found[..., 8:].any()
    upsampled = idctn(2 * dctn(coarse[1], norm="ortho"), s=(16, 16), norm="ortho")
    expected = mixed.space.encode(torch.tensor(upsampled)[None, None])
    expected = mixed.space.whiten(expected, SimpleNamespace(mean=mixed.space.mean))
    torch.testing.assert_close(found[1, :, :8, :8], expected[0, :, :8, :8], atol=1e-3, rtol=1e-3)


def test_coarse_files_are_aligned_and_lose_their_held_out_twins(tmp_path, refused, capsys):
    def save(name, fields, north=False, width=8):
        cells = (np.arange(fields.shape[1]) + 0.5) / fields.shape[1] * width
        array = xr.DataArray(fields, {"y": cells, "x": cells}, ("sample", "y", "x"), "a")
        (array[:, ::-1].transpose("sample", "x", "y") if north else array).to_netcdf(
            tmp_path / name
        )
        return tmp_path / name

    fields = gaussian_fields(100, 16)
    path = save("fine.nc", fields[:20])
    save("c8.nc", coarsened(fields, 8), north=True)
    save("c12.nc", coarsened(gaussian_fields(30, 16, 1), 12))
    run = fit(tmp_path / "run", path, f"--data.coarse_path={tmp_path}/c*.nc")
    assert "94 coarse examples train too; 6 like held-out ones" in capsys.readouterr().out
    data = fdm.data.Fields(**fdm.load(run).origin["data"]["init_args"]).examples.train
    assert [len(one) for one in data.coarse] == pytest.approx([30, 94], abs=1)
    np.testing.assert_allclose(data.coarse[1][np.array([93])][0], coarsened(fields[-1:], 8))
    for other, says in (path, "not coarser"), (save("w.nc", fields[:, ::2, ::2], width=4), "cells"):
        assert says in refused(*fit_arguments(tmp_path / "no", path, f"--data.coarse_path={other}"))


def test_twins_are_found_beside_a_coast_and_unfit_coarse_examples_are_refused():
    fields = gaussian_fields(200, 16)

    def means(x):
        return np.ma.masked_invalid(x).reshape(-1, 4, 4, 4, 4).mean((2, 4)).filled(np.nan)

    sea = 290 + np.where(np.indices((16, 16)).sum(0) < 9, np.nan, fields)
    coarse = fdm.data.Arrays(sea[:40], coarse=means(sea)).examples.train.coarse[0]
    assert 180 <= len(coarse) <= 200 - 12
    wet = np.maximum(fields, 0)
    fdm.fit(wet[:60], coarse=wet[60:, 2::4, 2::4], **QUICK | {"max_steps": 1})
    for fine, other, says in (wet, means(wet), "means over"), (fields, means(sea), "lacks cells"):
        with pytest.raises(fdm.FdmError, match=says):
            fdm.fit(fine[:60], coarse=other[60:], **QUICK)
