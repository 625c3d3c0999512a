"""A GPU against the CPU."""

import numpy as np
import pytest
import torch
from helpers import fit, smooth_fields

import fdm

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")


@pytest.mark.parametrize("network", ["UNet", "FNO"])
def test_a_model_trained_through_nccl_samples_alike_on_both(network, fields_file, tmp_path):
    options = ["--trainer.accelerator=cuda", "--trainer.strategy=ddp", "--model.bf16=true"]
    fit(
        tmp_path,
        fields_file,
        *options,
        f"--model.network=fdm.networks.{network}",
        "--preview.num=4",
        steps=50,
    )
    torch.distributed.destroy_process_group()
    model, observed = fdm.load(tmp_path), np.load(fields_file)[0]
    observed[7:] = np.nan
    plain, fast = model.sample(8), model.sample(8, bf16=True)
    posterior = model.sample(2, observed=observed, noise=0.1)
    wide = model.sample(2, extent=(30, 40))
    model = fdm.load(tmp_path).cpu()
    np.testing.assert_allclose(posterior, model.sample(2, observed=observed, noise=0.1), atol=0.05)
    np.testing.assert_allclose(wide, model.sample(2, extent=(30, 40)), atol=0.02)
    on_cpu = model.sample(8)
    np.testing.assert_allclose(plain, on_cpu, atol=0.01)
    np.testing.assert_allclose(fast, plain, atol=0.1)
    for parameter in model.steering.network.last.parameters():
        parameter.zero_()
    effect = np.std(model.sample(8) - on_cpu)  # all that the network adds to a Gaussian
    assert np.std(plain - on_cpu) < 0.02 * effect
    assert np.std(fast - on_cpu) < 0.1 * effect


@pytest.mark.parametrize(
    ("count", "grid", "options"),
    [(64, (96, 96), {"band": [96, 96]}), (2000, (24,), {}), (64, (8, 8), {"drift": torch.tanh})],
    ids=["stages", "clusters", "drift"],
)
def test_every_kind_of_steering_trains_there_and_samples_alike(count, grid, options):
    fields = smooth_fields(count, grid) + 4 * smooth_fields(4, grid, 1).repeat(count // 4, 0)
    model = fdm.fit(fields, split="random", max_steps=20, **options)
    assert model.device.type == "cuda"
    there = model.sample(4, steps=16)
    np.testing.assert_allclose(there, model.cpu().sample(4, steps=16), atol=0.05)
