"""A non-linear reference, against quadrature of its transition kernels in one and two modes."""

import copy
import itertools
import sys
from functools import cache

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import QUICK, fit, make_mixture, make_process, noise, smooth_fields, succeed, tensor
from lightning import Trainer
from scipy.interpolate import RegularGridInterpolator

import fdm
from fdm.diffusion.basis import Basis
from fdm.diffusion.drift import Drift
from fdm.sampling.sampler import Sampler

CELLS = np.linspace(-4.5, 4.5, 61)
CLOCKS = np.r_[np.linspace(0, 1, 41), 1.25, 1.5, 2, 3, 4, 6, 10]
WEIGHTS, MEANS, VARIANCE = [0.25, 0.75], [[-1.2, 0.5], [0.6, -0.3]], 0.2


def reaction(x):
    return 1.2 * torch.tanh(2 * x) + 0.4


class Exact:
    """h(tau, z) = E[the data's density over the reference's, at the end | z], on a grid."""

    def __init__(self, modes):
        self.modes, self.process = modes, make_process([1.0, 0.6][:modes], gamma=1)
        self.data = make_mixture(WEIGHTS, np.array(MEANS)[:, :modes], [[VARIANCE] * modes] * 2)
        self.drift = Drift(reaction, self.process, Basis(("cosine",)), (modes,), tensor([[[0.0]]]))
        self.z = z = np.stack(np.meshgrid(*[CELLS] * modes, indexing="ij"), -1).reshape(-1, modes)
        c, cells = np.array([1, 0.6])[:modes], np.array([[1, 1], [1, -1]])[:modes, :modes]
        f = reaction(tensor(z * np.sqrt(c) @ cells)).numpy() @ cells / modes * np.sqrt(c)
        kernels = []  # for each step and mode, (from, to)
        for low, high in itertools.pairwise(CLOCKS):
            rho, a = np.exp((low - high) / c / 2), np.sqrt(3) * max(0, 1 - (low + high) / 2)
            middle, variance = (rho * z + 2 * (1 - rho) * a * f).T, 1 - rho**2
            bells = np.exp(-((CELLS - middle[..., None]) ** 2) / (2 * variance[:, None, None]))
            kernels.append([*bells / bells.sum(2, keepdims=True), np.ones((len(z), 1))][:2])
        laws = [np.exp(-(z**2).sum(1) / 2)]
        for first, second in reversed(kernels):
            laws.insert(0, (first.T @ (laws[0][:, None] * second)).ravel())
        squares = ((z[:, None] - np.array(MEANS)[:, :modes]) ** 2).sum(2)
        self.h = [np.exp(-squares / (2 * VARIANCE)) @ WEIGHTS / laws[0]]
        for first, second in kernels:
            self.h.append((first @ self.h[-1].reshape(len(CELLS), -1) * second).sum(1))
        self.laws = [law * h / (law @ h) for law, h in zip(laws, self.h, strict=True)]
        logs = np.log(self.h).reshape(-1, *[len(CELLS)] * modes)
        slopes = np.stack([np.gradient(logs, CELLS, axis=k + 1) for k in range(modes)], -1)
        grid = CLOCKS, *[CELLS] * modes
        self.slope = RegularGridInterpolator(grid, slopes, bounds_error=False, fill_value=None)

    def steering(self, z, tau):
        u, sig = self.process.scales(tau)
        return sig / u * tensor(self.slope(np.c_[np.full(len(z), tau), z[:, 0]]))[:, None]

    def errors(self, tau, count=4000):
        """Of the state's mean, and of the target's mean and slope, in standard errors."""
        source, generator = noise(count), torch.Generator().manual_seed(0)
        y = self.data.draw(source.uniform(), source.normal([1, self.modes]))

        def normal(shape):
            return torch.randn(shape, generator=generator, dtype=torch.float64)

        y, eps, _ = self.drift.bridges(y, torch.full([count], tau).double(), 32, normal)
        u, sig = self.process.scales(tau)
        z = u * y + sig * eps
        miss, law = sig * y - u * eps - self.steering(z, tau), self.laws[CLOCKS.searchsorted(tau)]
        rows = torch.cat([z - tensor(law @ self.z), miss, miss * z.tanh()], 1).flatten(1)
        return float((rows.mean(0) / rows.std(0)).abs().max()) * count**0.5


exact = cache(Exact)


@pytest.mark.parametrize("modes", [1, 2])
@pytest.mark.parametrize("tau", [0.25, 0.75, 1.5])
def test_weighted_bridges_have_the_exact_law_and_steering(modes, tau):
    assert exact(modes).errors(tau) < 4


@pytest.mark.parametrize("modes", [1, 2])
@pytest.mark.parametrize("dropped", ["path term", "weights"])
def test_they_fail_without_the_path_term_or_the_weights(modes, dropped, monkeypatch):
    proposals = Drift._proposals

    def unweighted(*arguments):
        states, weights = proposals(*arguments)
        return states, torch.full_like(weights, 1 / len(weights))

    if dropped == "weights":
        monkeypatch.setattr(Drift, "_proposals", unweighted)
    else:
        monkeypatch.setattr(Drift, "_path_term", lambda *_: 0)
    assert exact(modes).errors(0.75) > 10


@pytest.mark.parametrize("modes", [1, 2])
def test_drift_and_steering_together_end_on_the_data(modes):
    known, count = exact(modes), 6000
    source = noise(200000, 1)
    data = known.data.draw(source.uniform(), source.normal([1, modes]))

    def error(drift):
        sampler = Sampler(start="reference").drifting(drift)
        z = sampler.draw(known.process, known.steering, None, noise(count))
        ours, theirs = (torch.cat([x, x**2, (x < -0.3).double()], 1).flatten(1) for x in (z, data))
        return float(((ours.mean(0) - theirs.mean(0)) / theirs.std(0)).abs().max()) * count**0.5

    assert error(known.drift) < 4 and error(None) > 20


def test_a_trained_model_has_the_mode_weights_and_spread_of_its_data():
    rng = np.random.default_rng(0)
    data = np.where(rng.random((1000, 1)) < 0.25, -3.0, 3.0) + 0.8 * rng.standard_normal((1000, 2))
    options = {"learning_rate": 0.01, "batch_size": 64}
    options |= {"max_steps": 250, "val_check_interval": 250, "limit_val_batches": 1}
    model = fdm.fit(data, drift=reaction, **QUICK | options)
    undrifted = copy.copy(model)
    undrifted.reaction = None
    level, wrong = (one.sample(4000).mean(1) for one in (model, undrifted))
    share = np.mean(data.mean(1) < 0)
    assert np.mean(level < 0) == pytest.approx(share, abs=0.03)
    assert level[level > 0].std() == pytest.approx(0.8 / 2**0.5, rel=0.2)
    assert abs(np.mean(wrong < 0) - share) > 0.04


@pytest.mark.parametrize(
    ("drift", "says"),
    [
        (lambda x: x - x**3, "not bounded"),
        (lambda x: x.abs().log1p(), "not bounded"),
        (lambda x: x.sqrt().tanh(), "not finite"),
        (lambda x: x.tanh()[1:], "of the shape"),
        (lambda x: x.sign(), "does not match"),
        (lambda x: np.tanh(x.numpy()), "write it in torch"),
        (lambda x: 8 * x.tanh(), "collapsed"),
    ],
)
def test_an_unsound_drift_is_refused_before_training(drift, says):
    with pytest.raises(fdm.FdmError, match=says):
        fdm.fit(smooth_fields(40, (8,)), drift=drift, **QUICK | {"max_steps": 10**6})


def test_a_run_names_its_drift_and_needs_trust(tmp_path, fields_file, refused, monkeypatch):
    (tmp_path / "physics.py").write_text("def reaction(x):\n    return (x - x**3).tanh()\n")
    monkeypatch.setattr(sys, "path", [*sys.path, str(tmp_path)])
    run, out = fit(tmp_path / "run", fields_file, "--model.drift=physics.reaction"), "--out=x.npy"
    monkeypatch.chdir(tmp_path)
    assert 4 < pd.read_csv(run / "metrics.csv")["train/effective_paths"].max() < 16
    assert "--trust physics" in refused("sample", run, out)
    succeed("sample", run, out, "--trust=physics", "--num=2")
    again = fdm.load(run, drift=lambda x: (x - x**3).tanh())
    np.testing.assert_array_equal(again.sample(2), np.load("x.npy"))
    with pytest.raises(fdm.FdmError, match="other values"):
        fdm.load(run, drift=torch.tanh)
    module = fdm.ForcedDiffusion.load_from_checkpoint(
        run / "checkpoints/best.ckpt", drift=again.settings.drift
    )
    trainer = Trainer(logger=False, accelerator="cpu", limit_val_batches=1)
    assert 0.5 < trainer.validate(module, fdm.data.Fields(path=fields_file))[0]["val/loss"] < 2
    for options in {"observed": np.zeros((13, 18)), "noise": 1}, {"extent": (20, 20)}:
        with pytest.raises(fdm.FdmError, match="neither posteriors"):
            again.sample(2, **options)
    with pytest.raises(fdm.FdmError, match="no flow"):
        again.sample(2, integrator="flow")


def test_a_finished_run_cannot_smuggle_a_drift_in(tmp_path, fields_file):
    fdm.fit(fields_file, run=tmp_path, preview={"num": 0}, **QUICK)
    checkpoint = torch.load(path := tmp_path / "checkpoints/best.ckpt")
    checkpoint["fdm"]["settings"]["drift"] = "torch.tanh"
    torch.save(checkpoint, path)
    with pytest.raises(fdm.FdmError, match="trust"):
        fdm.fit(fields_file, run=tmp_path, preview={"num": 0}, **QUICK)
