"""The module under Lightning's own Trainer, callbacks and loggers."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import Tiny, smooth_fields
from lightning import Callback, Trainer
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from torch.utils.data import DataLoader, TensorDataset

import fdm
from fdm.data import Arrays

FIELDS = smooth_fields(100, (6, 8))
SILENT = {"accelerator": "cpu", "enable_progress_bar": False, "enable_model_summary": False}
BARE = SILENT | {"logger": False, "enable_checkpointing": False}


def small(**settings):
    return fdm.ForcedDiffusion(**{"network_args": {"width": 16}, "bf16": False} | settings)


def same(first, second):
    np.testing.assert_array_equal(first.sample(2), second.sample(2))


def test_fit_validate_and_load_with_stock_parts(tmp_path):
    best, data, module = ModelCheckpoint(monitor="val/loss"), Arrays(FIELDS), small(gamma=0.5)
    options = {"logger": CSVLogger(tmp_path), "log_every_n_steps": 3, **SILENT}
    trainer = Trainer(max_epochs=3, callbacks=[best, EarlyStopping("val/loss")], **options)
    trainer.fit(module, data)
    table, trained = pd.read_csv(Path(trainer.log_dir, "metrics.csv")), module.sample(2)
    assert trainer.global_step == 9 and table[["train/loss", "val/loss"]].count().tolist() == [3, 3]

    (scores,) = trainer.validate(module, data, verbose=False)
    assert scores["val/loss"] == pytest.approx(table["val/loss"].dropna().iloc[-1])
    assert trainer.test(module, data, verbose=False)[0]["test/loss"] != scores["val/loss"]
    np.testing.assert_array_equal(module.sample(2), trained)

    loaded = fdm.ForcedDiffusion.load_from_checkpoint(best.best_model_path)
    same(loaded, fdm.load(best.best_model_path))
    for one, path in (loaded, None), (fdm.ForcedDiffusion(bf16=False), best.best_model_path):
        (scores,) = Trainer(**BARE).validate(one, data, ckpt_path=path, verbose=False)
        assert scores["val/loss"] == pytest.approx(float(best.best_model_score))
    with pytest.raises(fdm.FdmError, match=r"gamma was 0\.5"):
        Trainer(max_epochs=4, **BARE).fit(small(), data, ckpt_path=best.best_model_path)


@pytest.mark.parametrize("when", [{"every_n_epochs": 1}, {"every_n_train_steps": 4}])
def test_a_stock_checkpoint_resumes_bit_for_bit(when, tmp_path):
    saving = ModelCheckpoint(tmp_path, save_top_k=-1, **when)
    whole, resumed = small(network=Tiny), small(network=Tiny)
    Trainer(max_epochs=3, callbacks=[saving], logger=False, **SILENT).fit(whole, Arrays(FIELDS))
    trainer = Trainer(max_epochs=3, **BARE)
    trainer.fit(resumed, Arrays(FIELDS), ckpt_path=min(tmp_path.iterdir()))
    assert trainer.global_step == 9
    same(whole, resumed)


def test_a_saved_model_trains_on_and_a_foreign_class_is_not_imported(tmp_path):
    Trainer(max_steps=3, **BARE).fit(first := small(network=Tiny), Arrays(FIELDS))
    first.model.save(path := tmp_path / "model")
    with pytest.raises(fdm.FdmError, match="as `network`"):
        fdm.ForcedDiffusion.load_from_checkpoint(path)
    with pytest.raises(fdm.FdmError, match="`gamma` is fixed"):
        fdm.ForcedDiffusion.load_from_checkpoint(path, network=Tiny, gamma=0)
    same(first, loaded := fdm.ForcedDiffusion.load_from_checkpoint(path, network=Tiny))
    Trainer(fast_dev_run=True, **BARE).fit(loaded, Arrays(FIELDS + 5))
    assert 0 < abs(loaded.sample(2) - first.sample(2)).max() < 0.1  # the units are kept


@pytest.mark.parametrize("form", ["tensor", "tuple", "pair", "dictionary"])
def test_your_own_loader(form):
    x = torch.from_numpy(np.stack([FIELDS, 1000 + 10 * FIELDS[::-1]], -1))
    dataset = {
        "tensor": x,
        "tuple": TensorDataset(x),
        "pair": TensorDataset(x, x),
        "dictionary": [{"fields": one, "name": "a"} for one in x],
    }[form]
    loader, module = DataLoader(dataset, 20, shuffle=True), small(channel_axis=3)
    trainer = Trainer(max_epochs=1, **BARE)
    trainer.fit(module, loader, DataLoader(dataset, 50))
    loss = float(trainer.callback_metrics["val/loss"])
    with pytest.raises(fdm.FdmError, match="examples of shape"):
        trainer.validate(module, DataLoader(x.movedim(3, 1), 50))
    if form == "pair":
        error = module.sample(4, condition=x[0]) - x[0].numpy()
        assert abs(error / [1, 10]).mean() < 0.2
        return
    samples = module.sample(200)
    np.testing.assert_allclose(samples.mean((0, 1, 2)), x.mean((0, 1, 2)), atol=1)
    np.testing.assert_allclose(samples.std((0, 1, 2)), x.std((0, 1, 2)), rtol=0.15)
    assert loss == pytest.approx(1, abs=0.15)


def test_a_sorted_loader_gives_statistics_from_all_along_it(monkeypatch):
    monkeypatch.setattr("fdm.model.fitting.MAX_EXAMPLES", 20)
    x, module = torch.from_numpy(FIELDS) + torch.arange(100.0)[:, None, None], small(bounds=[])
    Trainer(max_steps=1, **BARE).fit(module, DataLoader(x, 2))
    assert float(module.model.space.offset) == pytest.approx(45.5, abs=1)


def test_the_average_follows_its_recursion():
    class Recorder(Callback):
        def on_train_start(self, trainer, module):
            self.average = module.steering.network.layers[0].weight.detach().double()

        def on_train_batch_end(self, trainer, module, *_):
            self.raw = module.steering.network.layers[0].weight.detach().double()
            decay = min(0.5, trainer.global_step / (9 + trainer.global_step))
            self.average = decay * self.average + (1 - decay) * self.raw

    module, recorder = small(network=Tiny, average=0.5, warmup=1, decay=False), Recorder()
    Trainer(max_steps=14, callbacks=[recorder], **BARE).fit(module, Arrays(FIELDS))
    network = module.model.steering.network
    torch.testing.assert_close(
        network.layers[0].weight.double(), recorder.average, atol=1e-6, rtol=0
    )
    assert (recorder.raw - recorder.average).abs().max() > 1e-3
    assert network.layers[1].num_batches_tracked == 14


def test_the_preview_runs_langevin_before_euler(tmp_path):
    """At a short clock the reference is far from this data, and only Langevin closes the gap."""
    fields = 3 + 0.5 * np.random.default_rng(0).standard_normal((2000, 4))
    settings = {"schedule": {"T": 0.1}, "center": False, "covariance": {"kind": "white"}}
    fields[:, 1::2] *= -1
    distances = []
    for langevin in 300, 0:
        euler = {"integrator": "euler", "spacing": "uniform", "steps": 50}
        sampler = fdm.Sampler(start="reference", langevin=langevin, **euler)
        preview = fdm.Preview(num=400, sampler=sampler, folder=tmp_path)
        trainer = Trainer(max_steps=1, callbacks=[preview], **BARE)
        trainer.fit(small(network=fdm.networks.MLP, **settings), Arrays(fields))
        distances.append(float(trainer.callback_metrics["sample/sliced_wasserstein"]))
    assert distances[0] < 0.025 and distances[1] > 0.07
    assert (tmp_path / "samples-00000001.png").exists()


RANKS = """
import sys, numpy as np, torch, fdm, lightning
from torch.utils.data import DataLoader
if __name__ == "__main__":
    x = np.random.default_rng(0).standard_normal((100, 8)).cumsum(1)
    for data in fdm.data.Arrays(x, batch_size=8), DataLoader(torch.tensor(x), 8):
        module = fdm.ForcedDiffusion(network=fdm.networks.MLP)
        best = lightning.pytorch.callbacks.ModelCheckpoint()
        trainer = lightning.Trainer(
            accelerator="cpu", devices=2, strategy=sys.argv[1], max_epochs=2, callbacks=[best]
        )
        trainer.fit(module, data)
        assert np.array_equal(module.sample(2), fdm.load(best.best_model_path).sample(2))
        if trainer.is_global_zero:
            print("steps", fdm.load(best.best_model_path).step)
    model = fdm.fit(x, devices=2, strategy=sys.argv[1], accelerator="cpu", max_steps=3)
    print("steps", model.step)
"""


@pytest.mark.parametrize("strategy", ["ddp", "ddp_notebook"])
def test_two_ranks_in_a_script_or_a_notebook(strategy, tmp_path):
    (tmp_path / "train.py").write_text(RANKS)
    command = [sys.executable, "train.py", strategy]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=200)
    assert done.returncode == 0, done.stderr
    assert all(f"steps {count}\n" in done.stdout for count in (10, 14, 3))
