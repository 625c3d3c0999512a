import os

os.environ["TQDM_DISABLE"] = "1"  # tqdm reads it when it is imported

import numpy as np
import pytest
import torch
from helpers import fit, smooth_fields
from hypothesis import settings

from fdm.cli import main

settings.register_profile("quick", max_examples=25, deadline=None, derandomize=True, database=None)
settings.load_profile("quick")
torch.set_num_threads(1)


@pytest.fixture(scope="session", autouse=True)
def _sealed(tmp_path_factory):
    """No test reaches the network or the user's own folders."""
    home = str(tmp_path_factory.mktemp("home"))
    folders = ["XDG_CACHE_HOME", "WANDB_CACHE_DIR", "WANDB_CONFIG_DIR", "WANDB_DATA_DIR"]
    os.environ.update(dict.fromkeys(folders, home), WANDB_MODE="offline", HF_HUB_OFFLINE="1")
    os.environ.update(OMP_NUM_THREADS="1", WANDB_ERROR_REPORTING="false", no_proxy="127.0.0.1")


@pytest.fixture
def refused(capsys):
    """Run a command that must fail with one line, and return that line."""

    def run(*arguments):
        capsys.readouterr()
        assert main([*map(str, arguments)]) == 1
        lines = capsys.readouterr().err.strip().splitlines()
        assert len(lines) == 1, lines
        return lines[0]

    return run


@pytest.fixture(scope="session")
def fields_file(tmp_path_factory):
    path = tmp_path_factory.mktemp("data") / "fields.npy"
    np.save(path, smooth_fields(200, (13, 18)))
    return path


@pytest.fixture(scope="session")
def run(tmp_path_factory, fields_file):
    """A briefly trained model of Gaussian fields, with modes above its band."""
    return fit(tmp_path_factory.mktemp("run"), fields_file, "--model.band=[9,12]", steps=20)
