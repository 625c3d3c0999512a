"""The fast paths give the plain path's results, and a step reads no value back."""

import copy
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from helpers import make_process, smooth_fields, tensor
from hypothesis import given
from hypothesis import strategies as st
from torch._subclasses import FakeTensorMode

import fdm
from fdm.data.batches import Batches, Split
from fdm.diffusion.instant import Instant
from fdm.training.module import ForcedDiffusion


@given(st.floats(-25, 3))
def test_single_precision_keeps_the_noise_exact_at_tiny_clocks(log_tau):
    process, tau = make_process([1.0], gamma=0).float(), float(np.exp(log_tau))
    assert float(process.scales(tau)[1]) == pytest.approx(np.sqrt(-np.expm1(-tau)), rel=1e-6, abs=0)
    assert float(Instant(process, tau).weights) == pytest.approx(
        tau / np.expm1(tau), rel=1e-5, abs=0
    )


@given(st.floats(-12, 2.99))
def test_unstretch_inverts_stretch(log_tau):
    process = make_process([1.0, 0.5], clock=20.0, variance=tensor([[7e5, 1.0]]))
    tau = tensor([log_tau]).exp()
    torch.testing.assert_close(process.unstretch(process.stretch(tau)), tau, rtol=1e-4, atol=0)


def test_bf16_changes_samples_far_less_than_the_network_does(run):
    model = fdm.load(run).cpu()
    plain, fast = model.sample(8), model.sample(8, bf16=True)
    for parameter in model.steering.network.last.parameters():
        parameter.zero_()
    assert 0 < np.std(fast - plain) < 0.03 * np.std(model.sample(8) - plain)


def test_the_network_compiles_to_one_graph_with_the_same_gradients(run):
    plain = fdm.load(run).cpu().steering.requires_grad_()
    compiled = copy.deepcopy(plain)
    compiled.network.compile(backend="aot_eager", fullgraph=True)
    z = torch.randn(4, *plain.process.c.shape, generator=torch.Generator().manual_seed(0))
    gradients = [
        torch.autograd.grad(one(z, torch.logspace(-3, 0, 4)).square().sum(), [*one.parameters()])
        for one in (plain, compiled)
    ]
    torch.testing.assert_close(*gradients)


@pytest.mark.parametrize("widest", [None, (1.0, 7e5)])
def test_a_training_step_reads_no_value_back(run, widest):
    """Fake tensors have no values, so .item() and NumPy, which would wait for a GPU, fail."""
    model = fdm.load(run).cpu()
    model.process.widest = widest
    batch = torch.from_numpy(smooth_fields(4, (13, 18)))
    module = ForcedDiffusion(bf16=True)
    module.trainer = SimpleNamespace(
        global_step=0, global_rank=0, world_size=1, accumulate_grad_batches=1
    )
    module.model, module.steering = model, copy.deepcopy(model.steering).requires_grad_()
    module.steps, module.seen = 10, 0
    optimizer = module.configure_optimizers()
    module.training_step(batch, 0)  # fills the cache of transforms with real tensors
    with FakeTensorMode(allow_non_fake_inputs=True):
        loss = module.training_step(batch, 0)
        module.optimizer_step(0, 0, optimizer, loss.backward)
        with pytest.raises(RuntimeError, match="local_scalar_dense"):
            loss.item()


def test_a_split_that_stays_on_the_device_gives_the_same_batches():
    split = Split(smooth_fields(20, (1, 5)), smooth_fields(20, (2, 5), 1))
    read, kept = (
        Batches(split=split, batch_size=8, length=4, rank=1, ranks=2, device=device)
        for device in (None, torch.device("cpu"))
    )
    assert kept.resident and not read.resident
    torch.testing.assert_close([one[:2] for one in read], [one[:2] for one in kept], rtol=0, atol=0)
