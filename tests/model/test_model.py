import numpy as np
import pytest
import torch
from helpers import fit, smooth_fields

import fdm
from fdm.diffusion.basis import Basis
from fdm.networks import FNO, UNO, Shape
from fdm.networks.operators import Frame, Spectral, padded
from fdm.training.optimizer import orthogonalize


def test_a_sample_is_one_function_on_any_grid_in_any_batch(run):
    model, basis = fdm.load(run), Basis(("cosine", "cosine"))
    first = model.sample(3, seed=5)
    for size, options in (
        (32, {"batch_size": 2}),
        (64, {"devices": 2, "batch_size": 1}),
        (96, {}),
        (256, {}),
    ):
        fine = torch.from_numpy(model.sample(3 + size // 32, grid=(size, size), seed=5, **options))
        np.testing.assert_allclose(
            basis.synthesize(basis.analyze(fine[:3], (13, 18))), first, atol=1e-4
        )
    assert abs(model.sample(3, seed=6) - first).max() > 0.3


def test_units_drop_out_and_a_constant_channel_stays_constant(tmp_path):
    fields = np.stack(
        [
            smooth_fields(60, (7, 11)),
            np.full((60, 7, 11), 0.1),
            smooth_fields(60, (7, 1), 1).repeat(11, 2),
        ],
        -1,
    )
    samples = []
    for name, values in ("plain", fields), ("scaled", 1000 * fields + 3000):
        np.save(tmp_path / f"{name}.npy", values)
        samples.append(
            fdm.load(
                fit(tmp_path / name, tmp_path / f"{name}.npy", "--data.channel_axis=3")
            ).sample(200)
        )
    np.testing.assert_allclose((samples[1] - 3000) / 1000, samples[0], atol=2e-3)
    np.testing.assert_allclose(samples[0][..., 1], 0.1)
    assert samples[0][..., 2].std(2).max() < 1e-3
    assert samples[0][..., 0].std() == pytest.approx(fields[..., 0].std(), rel=0.2)


@pytest.mark.parametrize(
    ("grid", "options"),
    [
        ((37,), ["--model.gamma=0"]),
        ((5, 7, 11), ["--data.periodic=[3]", "--model.schedule.kind=cosine", "--model.gamma=0.5"]),
        ((17, 9), ["--model.network=fdm.networks.FNO", "--data.periodic=[1]"]),
    ],
)
def test_a_new_model_of_any_shape_has_the_spread_of_its_data(tmp_path, grid, options):
    np.save(tmp_path / "x.npy", fields := smooth_fields(400, grid))
    samples = fdm.load(
        fit(tmp_path / "run", tmp_path / "x.npy", *options, "--model.learning_rate=1e-9", steps=2)
    ).sample(150)
    basis = Basis(("cosine",) * len(grid))
    ours, theirs = (
        basis.analyze(torch.from_numpy(x)).flatten(1).var(0).sum() for x in (samples, fields)
    )
    assert float(ours / theirs) == pytest.approx(1, abs=0.3)


def test_spectral_layers_commute_with_shifts_on_an_odd_periodic_grid():
    torch.manual_seed(0)
    shape = Shape(inputs=1, outputs=1, grid=(15, 9), periodic=(True, True))
    frame = Frame(shape, padded(shape, 0.125, 2))
    assert all(size % 2 == 0 for size in frame.grid)
    layer, x = Spectral(1, 1, 3, frame.grid), torch.randn(1, 1, 15, 9)
    found = [frame.leave(layer(frame.enter(one)[:, :1])) for one in (x, x.roll(1, 2))]
    torch.testing.assert_close(found[0].roll(1, 2), found[1], atol=1e-5, rtol=0)


@pytest.mark.parametrize("grid", [(8,), (2, 6), (8, 6), (4, 2, 6)])
def test_spectral_layers_invert_only_hermitian_spectra_and_keep_the_cpus_result(grid):
    class Strict(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            result = func(*args, **(kwargs or {}))
            if func in (torch.fft.irfft, torch.fft.irfftn):
                forward = torch.fft.rfft if func is torch.fft.irfft else torch.fft.rfftn
                axes = {key: kwargs[key] for key in ("dim", "norm") if key in kwargs}
                errors.append(float((forward(result, **axes) - args[0]).abs().max()))
            return result

    torch.manual_seed(0)
    layer, x, errors = Spectral(2, 3, 3, grid), torch.randn(1, 2, *grid), []
    with torch.no_grad(), Strict():
        ours, plain = layer(x), layer.conv(x)
    torch.testing.assert_close(ours, plain)
    assert errors[0] < 1e-6 and errors[1] > 1e-3


def test_the_fno_does_not_wrap_an_open_axis():
    assert FNO(Shape(inputs=1, outputs=1, grid=(33, 16), periodic=(False, True))).frame.grid == (
        38,
        16,
    )


def test_the_published_operator_has_the_published_size():
    with torch.device("meta"):
        network = UNO(Shape(inputs=3, outputs=1, grid=(64, 64), periodic=(False, False)))
    count = sum(p.numel() * (1 + p.is_complex()) for p in network.parameters())
    assert count == pytest.approx(257.7e6, rel=0.01)


def test_newton_schulz_approaches_the_polar_factor():
    matrix = torch.randn(1, 16, 40, generator=torch.Generator().manual_seed(0))
    u, _, v = torch.linalg.svd(matrix[0], full_matrices=False)
    turned = u.T @ orthogonalize(matrix / matrix.norm())[0] @ v.T
    assert (turned - torch.eye(16)).abs().max() < 0.35
