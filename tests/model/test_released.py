"""Runs that released versions wrote.

released/format2.zip is from commit 4667f04: two runs that were stopped at step 18 of 30, their
data, and that version's samples from them before and after it resumed them. It also has a
checkpoint with two channels, and its samples.
"""

import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from helpers import succeed

import fdm
from fdm.model.checkpoint import read
from fdm.model.model import restore

ARCHIVE = Path(__file__).parents[1] / "released/format2.zip"


@pytest.mark.parametrize("name", ["plain", "paired"])
def test_format_2_opens_samples_alike_and_resumes(name, tmp_path, monkeypatch, capsys):
    shutil.unpack_archive(ARCHIVE, tmp_path)
    monkeypatch.chdir(tmp_path)
    given = {"condition": np.load("fields.npz")["y"][0]} if name == "paired" else {}

    def check(model, key, **options):
        found = model.sample(3, seed=7, **given, **options)
        np.testing.assert_allclose(found, np.load("samples.npz")[f"{name}_{key}"], atol=1e-3)

    check(fdm.load(name), "best")
    check(fdm.load(stopped := f"{name}/checkpoints/step-00000018.ckpt"), "step", grid=(9, 12))
    check(fdm.ForcedDiffusion.load_from_checkpoint(stopped), "step", grid=(9, 12))
    succeed("evaluate", name, "--data.path=fields.npz", "--num=4")
    finished = shutil.copytree(name, "finished") / Path("config.yaml")
    finished.write_text(finished.read_text().replace("max_steps: 30", "max_steps: 18"))
    succeed("fit", f"--config={finished}", "--data.path=fields.npz")
    assert "is finished" in capsys.readouterr().out
    for _ in range(2):
        succeed("fit", f"--config={name}/config.yaml", "--data.path=fields.npz")
    assert "is finished" in capsys.readouterr().out
    check(fdm.load(f"{name}/checkpoints/step-00000030.ckpt"), "resumed")
    table = pd.read_csv(f"{name}/metrics.csv", index_col="step")
    assert table["val/loss"].dropna().index.tolist() == [8, 16, 24, 30]
    assert table.index.tolist() == [*range(4, 30, 4), 30]


def test_format_2_keeps_each_channels_own_rates(tmp_path):
    shutil.unpack_archive(ARCHIVE, tmp_path)
    saved, expected = read(tmp_path / "channels.ckpt"), np.load(tmp_path / "channels.npy")
    np.testing.assert_allclose(restore(saved, ()).sample(3, seed=7), expected, atol=1e-3)
    del saved["fdm"]["statistics"]["pace"]
    assert abs(restore(saved, ()).sample(3, seed=7) - expected).max() > 0.1
