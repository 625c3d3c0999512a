import json

import h5py
import numpy as np
import pytest
import torch
from helpers import fit, fit_arguments, gaussian_misfit, succeed

import fdm
from fdm.data.patches import split_patches
from fdm.data.sections import Section
from fdm.data.seismic import Seismic
from fdm.io.array import Array
from fdm.seismic.born import Born, Survey
from fdm.seismic.variety import varied

CELLS = np.arange(6)
PRIOR = np.exp(-abs(CELLS[:, None] - CELLS) / 2) * np.sqrt(np.outer(1 + CELLS, 1 + CELLS))
FORWARD = np.eye(6) + 0.5 * np.eye(6, k=1) - np.diag([0, 0, 1, 1, 0, 0])
GAIN = PRIOR @ FORWARD.T @ np.linalg.inv(FORWARD @ PRIOR @ FORWARD.T + np.eye(6))
CONDITION = np.array([1.5, 2.0, 0.0, -1.0, -2.0, -1.0])


@pytest.fixture(scope="module")
def pairs(tmp_path_factory):
    rng, path = np.random.default_rng(0), tmp_path_factory.mktemp("pairs") / "pairs.npz"
    x = rng.multivariate_normal(np.zeros(6), PRIOR, 30000)
    np.savez(path, x=x, y=x @ FORWARD.T + rng.standard_normal(x.shape), short=x[:99])
    return path


def train(folder, pairs, *options, steps):
    network = ["--model.network=fdm.networks.MLP", "--model.network_args={width: 48, depth: 2}"]
    return fit(
        folder,
        pairs,
        "--data.key=x",
        "--data.condition_key=y",
        "--data.batch_size=512",
        *network,
        *options,
        steps=steps,
    )


@pytest.fixture(scope="module")
def paired(tmp_path_factory, pairs):
    return train(tmp_path_factory.mktemp("paired"), pairs, steps=700)


def test_training_recovers_a_linear_gaussian_posterior(paired, pairs, tmp_path):
    exact = GAIN @ CONDITION, PRIOR - GAIN @ FORWARD @ PRIOR
    without_linear = train(tmp_path / "network", pairs, "--model.linear=false", steps=1000)
    untrained = train(tmp_path / "untrained", pairs, steps=1)
    misfits = [
        gaussian_misfit(fdm.load(one).sample(1000, condition=CONDITION), *exact)
        for one in (paired, without_linear, untrained)
    ]
    assert max(misfits[:2]) < 4.5 < misfits[2]


def test_the_start_is_right_given_the_condition_at_a_short_clock(pairs, tmp_path):
    model = fdm.load(train(tmp_path, pairs, "--model.schedule.T=0.2", steps=700))
    samples = model.sample(1000, condition=CONDITION)
    assert gaussian_misfit(samples, GAIN @ CONDITION, PRIOR - GAIN @ FORWARD @ PRIOR) < 4.5


def test_a_stack_of_conditions_and_the_report(paired, tmp_path):
    np.save(tmp_path / "y.npy", [CONDITION, -CONDITION])
    succeed(
        "sample",
        paired,
        "--condition",
        tmp_path / "y.npy",
        "--num=300",
        "--batch_size=128",
        "--out",
        tmp_path / "x.h5",
    )
    with h5py.File(tmp_path / "x.h5") as file:
        np.testing.assert_allclose(
            file["x"][...].mean(1), [GAIN @ CONDITION, -GAIN @ CONDITION], atol=0.4
        )
    succeed("evaluate", paired, "--cases=100", "--num=32", "--out", tmp_path)
    scores = json.loads((tmp_path / "metrics.json").read_text())
    assert (
        scores["flags"] == [] and abs(scores["coverage_90"] - 0.9) < 4 * scores["coverage_90_error"]
    )


def test_bad_conditions(paired, pairs, tmp_path, refused):
    np.save(tmp_path / "y.npy", np.zeros(7))
    with pytest.warns(UserWarning, match="check its units"):
        fdm.load(paired).sample(condition=1000 * CONDITION)
    assert "needs --condition" in refused("sample", paired, "--out", tmp_path / "x.npy")
    assert "shape (7,)" in refused(
        "sample", paired, "--condition", tmp_path / "y.npy", "--out", tmp_path / "x.npy"
    )
    assert "equal counts" in refused(
        *fit_arguments(tmp_path, pairs, "--data.key=x", "--data.condition_key=short")
    )


def test_the_published_layout_is_read_lazily_at_full_size(tmp_path):
    with h5py.File(tmp_path / "training-pairs.h5", "w") as file:
        for name in "dm", "rtm":  # chunks that were never written take no room
            file.create_dataset(name, (5282, 1, 256, 256), "float32", chunks=(1, 1, 256, 256))[
                5281, 0, 3, 200
            ] = 7
    examples = Seismic(path=tmp_path / "training-pairs.h5").examples
    splits = examples.train, examples.validation, examples.test
    assert sum(map(len, splits)) == 5282 and examples.layout.depth_axis == 1
    assert not isinstance(examples.train.fields.arrays[0].values, np.ndarray)
    assert sum(split.conditions[np.array([len(split) - 1])][0, 0, 3, 200] for split in splits) == 7


def test_born_passes_the_dot_test_and_focuses_a_scatterer():
    pytest.importorskip("deepwave", reason="the seismic extra is not installed")
    born, generator = Born(Survey(shots=3), (24, 20)), torch.Generator().manual_seed(0)
    x = torch.randn(24, 20, generator=generator)
    records = born(x)
    y = born.noise(generator) * records.std() + records
    transposed = 3 * born.image(0 * x, y)
    assert float((records * y).sum() / (x * transposed).sum()) == pytest.approx(1, abs=1e-3)
    point = torch.zeros(24, 20)
    point[12, 7] = 1
    assert divmod(int(born.image(point, 0 * y).argmax()), 20) == (12, 7)


def test_varied_patches_take_nothing_from_held_out_ground():
    section = np.random.default_rng(0).standard_normal((40, 200))
    section[:, 140:] += 1000
    train = split_patches([Section(Array(section, "x.npy"), ())], [16, 16])[0]
    rng, rows = np.random.default_rng(0), np.flatnonzero(train.corners[:, 2] > 115)
    changed = np.stack([varied(train, row, rng) for row in rows])
    assert abs(changed).max() < 30 and np.log(changed.std((1, 2))).std() > 0.2


def test_simulate_resumes_and_keeps_regions_apart(tmp_path, monkeypatch, capsys):
    pytest.importorskip("deepwave", reason="the seismic extra is not installed")
    np.save(tmp_path / "line.npy", np.random.default_rng(0).standard_normal((40, 120)))
    command = [
        "simulate",
        tmp_path / "line.npy",
        "--patch",
        16,
        12,
        "--pairs=6",
        "--held_out=2",
        "--survey.shots=2",
        "--out",
    ]
    succeed(*command, tmp_path / "whole.h5")
    image, budget = Born.image, [None] * 4
    with monkeypatch.context() as patch:
        patch.setattr(Born, "image", lambda *arguments: (budget.pop(), image(*arguments))[1])
        with pytest.raises(IndexError):
            succeed(*command, tmp_path / "resumed.h5")
    succeed(*command, tmp_path / "resumed.h5")
    assert "Resuming from pair 4" in capsys.readouterr().out
    with h5py.File(tmp_path / "whole.h5") as whole, h5py.File(tmp_path / "resumed.h5") as resumed:
        assert whole["dm"].shape == (10, 1, 12, 16)
        np.testing.assert_array_equal(whole["rtm"], resumed["rtm"])
        cells = [set(whole["dm"][whole["split"][...] == part].ravel()) for part in range(3)]
    assert len(cells[0] & (cells[1] | cells[2])) == 0
