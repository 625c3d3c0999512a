"""Inputs and strangers' files stay, and a full disk or a damaged file gives one line."""

import shutil
import signal
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import fit, fit_arguments, succeed
from hypothesis import given, settings
from hypothesis import strategies as st

import fdm
from fdm.cli import TRY_AGAIN, main
from fdm.model.checkpoint import best_path, read


def test_no_output_replaces_an_input(fields_file, tmp_path, refused):
    for name in "train.npy", "test.npy", "seen.npy":
        shutil.copy(fields_file, tmp_path / name)
    np.save(tmp_path / "test.npy", -np.load(fields_file))
    run = fit(tmp_path / "run", tmp_path / "train.npy", f"--data.test_path={tmp_path}/test.npy")
    (tmp_path / "link.npy").hardlink_to(tmp_path / "train.npy")
    shutil.copytree(tmp_path, moved := tmp_path / "moved")
    for out in "train.npy", "test.npy", "link.npy", "moved/train.npy":
        before = (tmp_path / out).read_bytes()
        assert "replace the input" in refused("sample", run, "--out", tmp_path / out)
        assert (tmp_path / out).read_bytes() == before
    np.save(seen := moved / "seen.npy", np.zeros((13, 18)))
    assert "the input" in refused("sample", run, "--observed", seen, "--noise=1", "--out", seen)
    assert "part of a run" in refused("sample", run, "--out", run / "metrics.csv")
    with pytest.raises(fdm.FdmError, match="the input"):
        fdm.load(run).save(tmp_path / "train.npy")


@pytest.mark.parametrize(
    "name", ["config.yaml", "metrics.csv", "wandb-id.txt", "previews/samples-00000004.png"]
)
def test_a_first_fit_leaves_a_strangers_file(name, fields_file, tmp_path, refused):
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_text("mine")
    assert name in refused(*fit_arguments(tmp_path, fields_file))
    assert [one.read_text() for one in tmp_path.rglob("*") if one.is_file()] == ["mine"]


def test_in_its_folders_fdm_replaces_only_its_own_files(fields_file, tmp_path, refused):
    run = fit(tmp_path / "run", fields_file)
    (tmp_path / "study").mkdir()
    for path in run / "mine.npy", tmp_path / "study/metrics.json":
        path.write_text("mine")
    assert "did not write" in refused("sample", run, "--out", run / "mine.npy")
    assert "did not write" in refused("evaluate", run, "--out", tmp_path / "study")
    assert (run / "mine.npy").read_text() == path.read_text() == "mine"
    for count in 2, 3:
        succeed("sample", run, f"--num={count}", "--out", run / "ours.npy")
    succeed("evaluate", run, "--num=4")
    for ledger in run.rglob(".fdm-files"):  # as 0.1.0 left it
        ledger.unlink()
    succeed("evaluate", run, "--num=4")
    assert len(np.load(run / "ours.npy")) == 3


@pytest.mark.parametrize("name", ["x.npy", "x.h5", "x.nc", "x.png"])
def test_a_full_disk_is_one_line_and_keeps_the_old_file(name, run, tmp_path, refused):
    resource = pytest.importorskip("resource", reason="there is no limit on a file's size here")
    (tmp_path / name).write_text("old")
    handler, limits = signal.signal(signal.SIGXFSZ, signal.SIG_IGN), resource.getrlimit(1)
    resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, limits[1]))
    try:
        line = refused("sample", run, "--steps=2", "--grid", 64, 64, "--out", tmp_path / name)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    assert "cannot write" in line and [one.read_text() for one in tmp_path.iterdir()] == ["old"]


def test_a_stopped_or_killed_writer_leaves_nothing(run, tmp_path, monkeypatch):
    (tmp_path / ".x.npy.0123abcd.tmp").write_text("of a writer that was killed")
    monkeypatch.setattr(fdm.Model, "draw", lambda *_: signal.raise_signal(signal.SIGTERM))
    assert main(["sample", str(run), f"--out={tmp_path}/x.npy"]) == TRY_AGAIN
    assert not [*tmp_path.iterdir()]


@settings(max_examples=300)
@given(st.integers(1, 1500), st.sampled_from([1, 16, 255]), st.booleans())
def test_a_damaged_byte_is_harmless_or_named(run, place, bits, in_directory):
    content = bytearray(best_path(run).read_bytes())
    content[-place if in_directory else place - 1] ^= bits
    (path := run.parent / "damaged.ckpt").write_bytes(content)
    try:
        found = read(path)
    except fdm.FdmError as error:
        assert "damaged" in str(error)
        return
    whole = read(best_path(run))
    for part in lambda one: one["state_dict"], lambda one: one["fdm"]["statistics"]:
        torch.testing.assert_close(part(found), part(whole), atol=0, rtol=0)


@pytest.mark.parametrize(
    "saved", [{"encoding": "utf-8-sig", "lineterminator": "\r\n"}, {"sep": ";", "decimal": ","}]
)
def test_metrics_that_a_spreadsheet_saved_go_on(saved, fields_file, tmp_path):
    path = fit(tmp_path, fields_file) / "metrics.csv"
    before = pd.read_csv(path).assign(note="good, so far")
    before.to_csv(path, index=False, **saved)
    after = pd.read_csv(fit(tmp_path, fields_file, steps=6) / "metrics.csv")
    pd.testing.assert_frame_equal(after[before.columns][:1], before)
    assert after["step"].tolist() == [4, 6]


def test_metrics_that_are_unreadable_or_locked_end_nothing(fields_file, tmp_path, monkeypatch):
    (fit(tmp_path, fields_file) / "metrics.csv").write_bytes(b"PK\x03\x04\xff")
    replace = Path.replace

    def locked(path, target):
        if target.name == "metrics.csv":
            raise PermissionError(13, "in use")
        return replace(path, target)

    monkeypatch.setattr(Path, "replace", locked)
    with pytest.warns(UserWarning, match="metrics"):
        fit(tmp_path, fields_file, steps=6)
    assert (tmp_path / "metrics-1.csv").read_bytes() == b"PK\x03\x04\xff"
    assert pd.read_csv(tmp_path / "metrics-2.csv")["step"].tolist() == [6]


def test_an_option_takes_effect_or_is_refused(fields_file, tmp_path, refused):
    fit(tmp_path, fields_file)
    for option in "sampler.steps=8", "model.learning_rate=0.1", "wandb.project=x", "preview.num=2":
        line = refused(*fit_arguments(tmp_path, fields_file, f"--{option}"))
        assert "no effect" in line and option.partition("=")[0] in line
    config = tmp_path / "config.yaml"
    config.write_text(config.read_text().replace("  steps: 32", "  steps: 8"))
    assert "sampler.steps was 32" in refused("fit", "--config", config)
    worse = ["--model.learning_rate=0.5", "--model.warmup=1"]
    succeed("fit", "--config", config, "--trainer.max_steps=6", *worse)
    assert (fdm.load(tmp_path).step, fdm.load(tmp_path).sampler.steps) == (4, 8)
