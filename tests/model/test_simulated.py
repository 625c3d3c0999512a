"""Posteriors that are learned from a simulator."""

import os

import numpy as np
import pytest
from helpers import QUICK, fit_arguments, gaussian_misfit, succeed

import fdm
from fdm.io.simulations import results

CELLS = np.arange(6)
PRIOR = np.exp(-abs(CELLS[:, None] - CELLS) / 2)
MATRIX = np.random.default_rng(1).standard_normal((4, 6))
FIELDS = np.random.default_rng(0).multivariate_normal(np.zeros(6), PRIOR, 6000)
MLP = QUICK | {"network": fdm.networks.MLP, "network_args": {"width": 48, "depth": 2}}


def linear(field):
    return (MATRIX @ np.asarray(field)).reshape(2, 2)


def bent(field):
    return field[::2] + 0.5 * field[::2] ** 3


def test_the_exact_posterior_of_a_linear_black_box(tmp_path):
    fdm.fit(FIELDS, operator=linear, noise=0.5, **MLP | {"max_steps": 500, "batch_size": 512}).save(
        tmp_path / "model"
    )
    model, values = fdm.load(tmp_path / "model"), linear(FIELDS[0])
    gain = PRIOR @ MATRIX.T @ np.linalg.inv(MATRIX @ PRIOR @ MATRIX.T + 0.25 * np.eye(4))
    exact = gain @ values.ravel(), PRIOR - gain @ MATRIX @ PRIOR
    right, wrong = model.sample(500, observed=[values, values + 0.5])
    assert gaussian_misfit(right, *exact) < 4.5 < gaussian_misfit(wrong, *exact)
    report = fdm.evaluate(model, operator=linear, train=FIELDS, num=32)
    assert report["flags"] == [] and report["misfit"] == pytest.approx(1, abs=0.15)
    assert report["crps"] == pytest.approx(report["gaussian"]["crps"], rel=0.1)
    for options, message in [
        ({}, "give `observed`"),
        ({"observed": [1, 2, 3]}, "those of linear"),
        ({"observed": values * [np.nan, 1]}, "every value"),
        ({"observed": values, "noise": 0.1}, "another `noise`"),
        ({"observed": values, "refine": True}, "`operator`"),
    ]:
        with pytest.raises(fdm.FdmError, match=message):
            model.sample(**options)


@pytest.mark.parametrize("operator", [bent, lambda field: bent(np.asarray(field))])
def test_refinement_makes_the_members_fit(operator):
    model, misfits = fdm.fit(FIELDS[:500], operator=operator, noise=0.05, **MLP), []
    for refine in False, True:
        stream = model.stream(16, observed=bent(FIELDS[-1]), operator=operator, refine=refine)
        stream.gather()
        misfits.append(stream.observation.misfit)
    assert misfits[1] < 1.6 and misfits[0] > 5


def test_the_command_resumes_its_simulations(tmp_path, monkeypatch, capsys, refused):
    (tmp_path / "solver.py").write_text(
        "calls = []\n"
        "def run(x):\n    calls.append(0)\n    assert len(calls) != 30, 'no licence'\n"
        "    return x[:3] ** 2\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    np.save(tmp_path / "x.npy", FIELDS[:100])
    np.save(tmp_path / "y.npy", np.ones(3))
    command = fit_arguments(
        tmp_path / "run", tmp_path / "x.npy", "--operator=solver.run", "--noise=0.1"
    )
    assert "run failed: no licence" in refused(*command)
    succeed(*command)
    assert "Resuming from pair 26" in capsys.readouterr().out
    succeed("fit", "--config", tmp_path / "run/config.yaml", "--trainer.max_steps=6")
    assert len(__import__("solver").calls) < 115
    assert "another run" in refused(*command, "--noise=0.2")
    succeed(
        "sample", tmp_path / "run", "--observed", tmp_path / "y.npy", "--out", tmp_path / "s.npy"
    )
    assert "as --operator" in refused("evaluate", tmp_path / "run")
    succeed("evaluate", tmp_path / "run", "--operator=solver.run", "--num=4", "--cases=2")


def test_workers_give_the_results_in_order():
    found = [*results(lambda k, x: (k + x, os.getpid()), lambda k: 10 * k, range(3, 12), 2)]
    assert [(k, total) for k, (total, _) in found] == [(k, 11 * k) for k in range(3, 12)]
    assert found[-1][1][1] != os.getpid()
