"""What is held out is unseen."""

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from helpers import QUICK, smooth_fields, write_segy
from hypothesis import given
from hypothesis import strategies as st
from scipy.fft import idctn
from scipy.signal import lfilter

import fdm
from fdm.data import Arrays, Fields
from fdm.data.splits import partition
from fdm.model import fitting

FIELDS = smooth_fields(400, (16,))
SERIES = lfilter([1], [1, -0.85], FIELDS, 0)


def rows(data):
    examples = data.examples
    return [one.fields.indices for one in (examples.train, examples.validation, examples.test)]


@given(
    st.lists(st.integers(0, 30), min_size=40, unique=False),
    st.none() | st.integers(0, 9),
    st.booleans(),
)
def test_no_group_is_on_two_sides(groups, gap, test):
    groups = np.r_[groups, 40:44]
    parts = partition(groups, gap, test)
    used = [set(groups[part]) for part in parts]
    assert used[0] and used[1] and sum(map(len, used)) == len(set.union(*used))
    assert sum(map(len, parts)) == len(groups) or (gap and test)


def test_a_series_is_split_in_blocks_and_sorted_classes_are_not():
    train, validation, test = rows(Arrays(SERIES))
    assert 0.85 ** (validation.min() - train.max()) < 0.3 and test.min() - validation.max() > 7
    sorted_by_class = FIELDS + 3 * (np.arange(400) // 100)[:, None]
    for data in Arrays(FIELDS), Arrays(sorted_by_class), Arrays(SERIES, split="random"):
        assert rows(data)[2].min() < 50
    assert rows(Arrays(SERIES, np.arange(400.0)))[2].min() < 50


def test_a_run_keeps_its_split(tmp_path):
    np.save(path := tmp_path / "x.npy", SERIES)
    np.save(tmp_path / "later.npy", -SERIES[:30])
    model = fdm.fit(path, run=tmp_path / "run", preview={"num": 0}, **QUICK)
    recipe, later = model.origin["recipe"]["data"], {"test_path": tmp_path / "later.npy"}
    assert sum(map(len, rows(Fields(path=path, **later))[:2])) == 400
    np.testing.assert_array_equal(
        rows(Fields(path=path, **later).continuing(recipe))[0], rows(model.data)[0]
    )
    del recipe["splitting"]  # as in format 2
    released = np.sort(np.random.default_rng(0).permutation(400)[120:])
    np.testing.assert_array_equal(rows(Fields(path=path).continuing(recipe))[0], released)
    with pytest.raises(fdm.FdmError, match="10 of the 10 examples of the array were trained on"):
        fdm.evaluate(model, SERIES[:10].astype("f4"))


@pytest.mark.parametrize(("mark", "cells"), [(-999, 1), (-999, 2000), (9999.9, 5), (-4321, 1)])
def test_an_undeclared_mark_is_named(mark, cells):
    fields = 10 + FIELDS
    fields.flat[np.random.default_rng(0).choice(fields.size, cells, replace=False)] = mark
    with pytest.raises(fdm.FdmError, match=rf"in {cells:,} cell.*`missing={mark}"):
        Arrays(fields).open()
    assert Arrays(fields, missing=mark).examples.gaps.share == pytest.approx(cells / fields.size)
    assert Arrays(fields, missing=[]).examples.gaps is None


def test_the_month_of_a_date_is_a_condition():
    times = pd.date_range("1990-01-01", periods=400, freq="MS")
    data = xr.Dataset({"u": (("time", "x"), FIELDS)}, {"time": times})
    train = Arrays(data, key="u", condition_key="time.month").examples.train
    np.testing.assert_array_equal(
        train.conditions[np.arange(9)].ravel(), times.month[train.fields.indices[:9]]
    )


def test_crossing_lines_share_no_ground(tmp_path):
    along, fixed = np.arange(100), np.full(100, 90)
    for name, (x, y) in {
        "a": (along, fixed),
        "b": (fixed, 20 + along),
        "c": (along, fixed - 80),
    }.items():
        ground = np.broadcast_to((1 + x + 1000 * y)[:, None], (100, 12))
        write_segy(tmp_path / f"{name}.sgy", ground, {181: 25 * x, 185: 25 * y})
    examples = Fields(path=tmp_path / "*.sgy", patch=[8, 6]).examples
    parts = examples.train, examples.validation, examples.test
    used = [set(one.fields[np.arange(len(one))].ravel()) for one in parts]
    assert all(used) and sum(map(len, used)) == len(set.union(*used))


def test_a_line_with_many_dead_traces_trains_and_zero_rain_is_no_dead_trace(tmp_path):
    traces = smooth_fields(1, (200, 40))[0]
    traces[np.random.default_rng(0).random(200) < 0.3] = 0
    model = fdm.fit(write_segy(tmp_path / "x.sgy", traces, {}), patch=[16, 16], **QUICK)
    assert model.statistics.gaps == pytest.approx(0.3, abs=0.07)
    samples = model.sample(16)
    assert np.diff(samples).std() < 1.3 * np.diff(traces[traces.any(1)], axis=0).std()
    rain = np.maximum(smooth_fields(1, (30, 200), 3)[0], 0)
    assert not rain.any(0).all() and "left out" not in str(
        Arrays(rain, patch=[8, 8]).examples.notes
    )


def test_after_a_short_series_large_values_widen_the_posterior_as_students_t_does():
    rng, quick = np.random.default_rng(0), QUICK | {"max_steps": 1, "learning_rate": 1e-9}
    series = lfilter([0.44], [1, -0.9], rng.standard_normal((500, 48)), axis=0)
    values = np.where(np.arange(48) % 2, np.nan, rng.choice([-2.5, 2.5], 48))
    spreads = []
    for split in "auto", "random":
        model = fdm.fit(series, split=split, **quick)
        ensemble = model.stream(48, observed=values, noise=0.1, steps=24)
        spreads.append(ensemble.gather()[:, 1::2].std(0).mean())
        assert ensemble.observation.misfit < 1.5
        if split == "auto":
            exact = np.sqrt((model.space.cases + 24 * 2.5**2) / (model.space.cases + 24))
    assert spreads == pytest.approx([exact, 1], rel=0.2)


def test_dead_traces_add_no_detail_to_the_spectrum(monkeypatch):
    """Layers: smooth across the traces, and with a thousandfold range of power down them."""
    rng, k = np.random.default_rng(0), np.arange(16)
    power = np.exp(-((k[:, None] - 4) ** 2) / 12) / (1 + k**2) ** 1.5
    fields = idctn(np.sqrt(power) * rng.standard_normal((400, 16, 16)), axes=(1, 2), norm="ortho")
    damaged = np.where(rng.random((400, 1, 16)) < 0.3, np.nan, fields)

    def excess():
        space = fdm.fit(damaged, **QUICK | {"max_steps": 1, "limit_val_batches": 1}).space
        return np.mean((256 * space.scale**2 * space.c)[0, :, 10:].numpy() / power[:, 10:])

    assert excess() == pytest.approx(1, abs=0.15)
    monkeypatch.setattr(fitting, "GAUSSIAN_ITERATIONS", 8)
    assert excess() > 1.5
