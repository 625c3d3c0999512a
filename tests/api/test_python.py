"""fdm.fit, fdm.evaluate and fdm.load, as a notebook uses them."""

import copy
import re
import runpy
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
import xarray as xr
from helpers import QUICK, Tiny, smooth_fields, succeed
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint, TQDMProgressBar

import fdm
from fdm.model.checkpoint import read, step_paths

FIELDS = smooth_fields(60, (6, 8))
fit = partial(fdm.fit, **QUICK)


def test_every_form_of_the_data_gives_one_model_and_leaves_nothing_behind(tmp_path, monkeypatch):
    np.save(path := tmp_path / "x.npy", FIELDS)
    monkeypatch.chdir(tmp_path)
    labelled = xr.DataArray(FIELDS, dims=("time", "y", "x"), name="u", attrs={"units": "K"})
    forms = FIELDS, torch.tensor(FIELDS, requires_grad=True), path, "x.npy", list(FIELDS), labelled
    models = [fit(form) for form in forms]
    for model in models:
        np.testing.assert_array_equal(model.sample(2), models[0].sample(2))
    assert models[-1].layout.variables == [["u", "K"]] and [*tmp_path.iterdir()] == [path]
    assert abs(fit(FIELDS, seed=1).sample(2) - models[0].sample(2)).max() > 1e-4


def test_the_callers_random_stream_is_neither_used_nor_changed():
    found = []
    for seed in 1, 2:
        state = torch.manual_seed(seed).get_state()
        found.append(fit(FIELDS, network=Tiny).sample(2))
        assert torch.equal(torch.get_rng_state(), state)
    np.testing.assert_array_equal(*found)


def test_a_saved_model_is_one_file_that_is_judged_with_or_without_its_data(tmp_path):
    model, later = fit(FIELDS), smooth_fields(30, (6, 8), 1)
    model.save(tmp_path / "model.fdm")
    loaded = fdm.load(tmp_path / "model.fdm")
    np.testing.assert_array_equal(loaded.sample(3), model.sample(3))
    succeed("sample", tmp_path / "model.fdm", "--num=3", "--out", tmp_path / "x.npy")
    np.testing.assert_array_equal(np.load(tmp_path / "x.npy"), model.sample(3))

    report = fdm.evaluate(model, later, num=40)
    assert dict(fdm.evaluate(loaded, later, num=40, train=FIELDS)) == dict(report)
    assert report["held_out"] == 30 and report["step"] == QUICK["max_steps"]
    shifted = fdm.evaluate(model, later + 3, num=40)["fdm"]["sliced_wasserstein"]
    assert shifted > 3 * report["fdm"]["sliced_wasserstein"]
    assert report._repr_html_().count("data:image/png") == 3 and "<html" not in report._repr_html_()
    alone = fdm.evaluate(loaded, later, num=40)
    assert "memorisation" not in alone and "not looked for" in str(alone)
    with pytest.raises(fdm.FdmError, match="not the data"):
        fdm.evaluate(loaded, train=later)


def test_pairs_from_arrays():
    fields, errors = smooth_fields(400, (6, 8)), smooth_fields(400, (6, 8), 1)
    model = fit(fields[:380], condition=(fields + 0.1 * errors)[:380])
    right, wrong = (
        fdm.evaluate(model, fields[380:], condition=given[380:], num=8, cases=8)["relative_error"]
        for given in (fields + 0.1 * errors, errors)
    )
    assert right < 0.3 < 1 < wrong
    with pytest.raises(fdm.FdmError, match="`condition`"):
        fdm.evaluate(model, fields[380:])


def test_objects_are_used_and_their_code_is_never_stored(tmp_path):
    class Net(Tiny):
        pass

    class Flat:
        def spectrum(self, basis, power, band, modes):
            return torch.full((1, *modes), 0.25)

    @dataclass
    class Still:
        process: object

        def step(self, z, force, tau0, tau1, noise):
            return z

    def start(process, noise):
        return 0 * noise.normal(process.c.shape)

    objects = {"network": Net, "start": start, "integrator": Still}
    model = fit(FIELDS, covariance=Flat(), langevin=0, run=tmp_path, **objects)
    assert isinstance(model.steering.network, Net) and (model.space.c == 0.25).all()
    mean = FIELDS[model.data.examples.train.fields.indices].mean(0)
    np.testing.assert_allclose(model.sample(1)[0], mean, atol=1e-5)  # z stayed at zero
    assert model.sample(2, sampler=fdm.Sampler()).std(0).mean() > 0.1
    for name in objects:
        with pytest.raises(fdm.FdmError, match=f"pass it again as `{name}`"):
            fdm.load(tmp_path, **{k: v for k, v in objects.items() if k != name})
    np.testing.assert_array_equal(fdm.load(tmp_path, **objects).sample(2), model.sample(2))
    with pytest.raises(fdm.FdmError, match="do not fit"):
        fdm.load(tmp_path, **objects | {"network": fdm.networks.UNet})


def test_a_network_that_is_built_already_and_a_sampler_of_your_own(tmp_path):
    class Mirrored(fdm.Sampler):
        def draw(self, *arguments):
            return -super().draw(*arguments)

    network = Tiny(fdm.networks.Shape(inputs=3, outputs=1, grid=(6, 8), periodic=(False, False)))
    model = fit(FIELDS, network=network, network_args={}, sampler=Mirrored())
    both = model.sample(2) + model.sample(2, sampler=fdm.Sampler())
    np.testing.assert_allclose(both[0], both[1], atol=1e-5)  # twice the mean
    model.save(tmp_path / "model")
    with pytest.raises(fdm.FdmError, match="`sampler`"):
        fdm.load(tmp_path / "model", network=network)
    loaded = fdm.load(tmp_path / "model", network=network, sampler=Mirrored())
    np.testing.assert_array_equal(loaded.sample(2), model.sample(2))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: fit(FIELDS, gama=1), "is it `gamma`"),
        (lambda: fit(FIELDS, steps=600), "is it `max_steps`"),
        (lambda: fit(np.ones((9, 3, 16, 16))), "`channel_axis`"),
        (lambda: fit(FIELDS, condition=np.ma.masked_greater(FIELDS, 2)), "must be whole"),
        (lambda: fit([FIELDS[0], FIELDS[0, :2]]), "no array"),
        (lambda: fit(FIELDS, band=[9, 9]), "`band`"),
        (lambda: fit(FIELDS, covariance={"kind": "pink"}), "pink"),
        (lambda: fit(FIELDS, optimizer="sgd"), "`optimizer`"),
        (lambda: fit(FIELDS).sample(condition=1), "`condition`"),
        (lambda: fit(FIELDS).sample(stepz=1), "is it `steps`"),
        (lambda: fit(FIELDS, band=4), "`band`"),
        (lambda: fdm.evaluate(fdm.ForcedDiffusion(), FIELDS), "not trained"),
    ],
)
def test_errors_name_pythons_arguments(call, message):
    with pytest.raises(fdm.FdmError, match=message):
        call()


def test_no_message_below_the_command_line_names_a_flag():
    for path in Path(fdm.__file__).parent.rglob("*.py"):
        if "cli" not in path.parts and path.name not in ("__init__.py", "devices.py"):
            assert not re.search(r"--[a-z]", path.read_text(encoding="utf-8")), path


@pytest.mark.parametrize(
    ("options", "step"),
    [
        ({"max_steps": -1, "max_epochs": 2}, 12),  # 42 examples make 6 batches
        ({"max_steps": -1, "max_epochs": 2, "accumulate_grad_batches": 4}, 4),
        ({"max_steps": -1, "max_epochs": 3, "limit_train_batches": 2}, 6),
        ({"check_val_every_n_epoch": 1, "reload_dataloaders_every_n_epochs": 1}, 4),
        ({"limit_val_batches": 0}, 4),
        ({"val_check_interval": 0.5, "callbacks": [TQDMProgressBar()]}, 4),
        ({"val_check_interval": 1, "callbacks": [EarlyStopping("val/loss", 9, 1)]}, 2),
        ({"overfit_batches": 1, "limit_val_batches": 2}, 4),
        ({"num_sanity_val_steps": 2, "inference_mode": True, "precision": "bf16-mixed"}, 4),
        ({"enable_checkpointing": True, "enable_model_summary": True}, 4),
        ({"use_distributed_sampler": True, "callbacks": [ModelCheckpoint(monitor="val/loss")]}, 4),
    ],
)
def test_lightnings_options_work(options, step, tmp_path, capsys):
    again = copy.deepcopy(options)
    assert fit(FIELDS, run=tmp_path, preview={"num": 0}, **options).step == step
    assert read(step_paths(tmp_path)[0])["global_step"] == step
    assert fit(FIELDS, run=tmp_path, preview={"num": 0}, **again).step == step
    assert "is finished" in capsys.readouterr().out


def test_a_dry_run_leaves_no_run(tmp_path):
    assert fit(FIELDS, run=tmp_path / "run", fast_dev_run=True).step == 1
    assert not (tmp_path / "run").exists()


def test_the_command_resumes_what_python_began(tmp_path):
    np.save(tmp_path / "x.npy", FIELDS)
    fit(tmp_path / "x.npy", run=tmp_path / "run", preview={"num": 0}, gamma=0.5)
    succeed("fit", "--config", tmp_path / "run/config.yaml", "--trainer.max_steps=6")
    model = fdm.load(step_paths(tmp_path / "run")[0])
    assert (model.step, model.settings.gamma) == (6, 0.5)


def test_the_example_goes_from_arrays_to_a_posterior(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    made = runpy.run_path(str(Path(__file__).parents[2] / "examples/curves.py"))
    assert made["report"]["advantage"]["energy"] > 3 * made["report"]["advantage"]["energy_error"]
    error, spread = made["ensemble"].mean(0) - made["truth"], made["held_out"].std()
    assert np.sqrt(np.mean(error**2)) < 0.3 * spread
    assert 0.75 < made["checked"]["coverage_90"] < 0.98 and (tmp_path / "posterior.png").exists()


def test_an_object_with_other_numbers_makes_another_run(tmp_path):
    def network(width):
        return lambda shape: Tiny(shape, width)

    train = partial(fit, FIELDS, run=tmp_path, network_args={}, preview={"num": 0})
    assert train(network=network(4)).step == train(network=network(4)).step
    with pytest.raises(fdm.FdmError, match="another run"):
        train(network=network(5))


def test_python_loses_no_file_either(tmp_path):
    np.save(path := tmp_path / "x.npy", FIELDS)
    for fields, condition in (path, FIELDS), (FIELDS, path), (np.load(path, "r"), None):
        model = fit(fields, condition=condition)
        with pytest.raises(fdm.FdmError, match="the input"):
            model.save(path)
    fit(FIELDS, run=tmp_path / "run", preview={"num": 0})
    with pytest.raises(fdm.FdmError, match="part of a run"):
        model.save(tmp_path / "run/checkpoints/best.ckpt")
    fdm.write(tmp_path / "s.npy", copy.deepcopy(model), stream := model.stream(3))
    with pytest.raises(fdm.FdmError, match="read already"):
        fdm.write(tmp_path / "s.npy", model, stream)
    np.testing.assert_array_equal(np.load(tmp_path / "s.npy"), model.sample(3))


def test_a_resume_imports_nothing_that_only_the_checkpoint_names(tmp_path):
    fit(FIELDS, run=tmp_path, preview={"num": 0})
    checkpoint = read(path := step_paths(tmp_path)[0])
    checkpoint["fdm"]["settings"]["network"] = "stranger.Thing"
    torch.save(checkpoint, path)
    with pytest.raises(fdm.FdmError, match="another model"):
        fit(FIELDS, run=tmp_path, preview={"num": 0}, max_steps=6)
