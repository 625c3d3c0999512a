"""Training finds what a Gaussian cannot, and the optimiser is what it says."""

import json
from functools import partial

import numpy as np
import pytest
import torch
from helpers import succeed

import fdm
from fdm.training.optimizer import Muon
from fdm.training.variation import turned


def test_the_unet_learns_that_a_field_has_two_phases(monkeypatch):
    """Discs of +1 on -1. A Gaussian fit has 40% of its values within 0.4 of either."""
    x, centres = (np.arange(16) + 0.5) / 16, np.random.default_rng(0).random((2, 2000, 1, 1))
    fields = np.tanh(
        9 - 30 * np.hypot(x[:, None] - 0.3 - 0.4 * centres[0], x - 0.3 - 0.4 * centres[1])
    )
    monkeypatch.setattr("fdm.diffusion.clusters.WORTH", 0)  # clusters would already know it
    shares = []
    for steps in 1, 250:
        model = fdm.fit(fields, max_steps=steps, network_args={"width": 16}, bf16=False, bounds=[])
        shares.append(np.mean(abs(abs(model.sample(100)) - 1) < 0.4))
    assert shares[0] < 0.45 and shares[1] > 0.8


def test_turned_examples_keep_their_covariance_and_only_their_detail_is_scaled():
    generator, c = torch.Generator().manual_seed(0), torch.tensor([[1.0, 1e-5]])
    y = torch.randint(2, (40_000, 1, 2), generator=generator) * 2.0 - 1
    x, turn = turned(y, c, 10, partial(torch.randn, generator=generator))
    assert x.var(0)[0].tolist() == pytest.approx([1, np.exp(3 / 10)], rel=0.03)
    assert torch.allclose(x[turn == 0, 0, 0], y[turn == 0, 0, 0], rtol=0.02)
    assert 0.2 < (turn == 0).float().mean() < 0.3 and x[turn > 0.95, 0, 0].abs().min() < 0.1


def test_a_trained_mixture_meets_its_bounds(tmp_path):
    options = ["--data.dimension=50", "--data.size=10000", "--trainer.max_steps=2500"]
    folder = f"--trainer.default_root_dir={tmp_path}"
    succeed("fit", "--config=configs/mixture.yaml", *options, "--preview.num=0", folder)
    succeed("evaluate", tmp_path, "--num=2000")
    scores = json.loads((tmp_path / "evaluation/metrics.json").read_text())["data_scores"]
    assert abs(scores["weight"] - 0.1) < 4 * np.sqrt(0.09 / 2000) and scores["stray"] < 0.01
    assert 0.75 < scores["spread_lowest"] < scores["spread_highest"] < 1.5


def test_muon_agrees_with_torchs_on_matrices_and_with_adam_on_the_rest():
    """torch's Muon takes only matrices, so it gets the convolution flattened."""
    generator = torch.Generator().manual_seed(0)
    shapes = {"wide.weight": (16, 40), "tall.weight": (48, 20), "conv.weight": (24, 8, 3, 3)}
    shapes |= {"bias": (24,), "narrow.weight": (3, 40)}
    ours = {name: torch.nn.Parameter(torch.zeros(shape)) for name, shape in shapes.items()}
    theirs = [torch.zeros(shape).flatten(min(1, len(shape) - 1)) for shape in shapes.values()]
    optimizers = [
        Muon(ours.items(), lr=0.1, muon=True, bf16=False),
        torch.optim.Muon(theirs[:3], lr=0.1, weight_decay=0, adjust_lr_fn="match_rms_adamw"),
        torch.optim.Adam(theirs[3:], lr=0.1, betas=(0.9, 0.99)),
    ]
    for _ in range(5):
        for one, other in zip(ours.values(), theirs, strict=True):
            one.grad = torch.randn(one.shape, generator=generator)
            other.grad = one.grad.clone().view_as(other)
        for optimizer in optimizers:
            optimizer.step()
    errors = [
        float((one.detach().view_as(other) - other).norm() / other.norm())
        for one, other in zip(ours.values(), theirs, strict=True)
    ]
    assert max(errors[:3]) < 0.03 and max(errors[3:]) < 1e-5  # torch iterates in bfloat16
