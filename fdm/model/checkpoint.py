"""Find, read and check the checkpoints of a run folder. docs/runs.md describes the format."""

import sys
import zipfile
from collections.abc import Collection
from pathlib import Path
from pickle import UnpicklingError

import torch

from fdm.errors import FdmError, require
from fdm.layout import Layout
from fdm.model.model import Model
from fdm.model.settings import Settings
from fdm.sampling.sampler import Sampler

FORMAT = 2
AVERAGE = "model."  # the prefix of the averaged weights in the state dict


class DamagedCheckpoint(FdmError):
    pass


def step_path(run: Path, step: int) -> Path:
    return run / "checkpoints" / f"step-{step:08d}.ckpt"


def best_path(run: Path) -> Path:
    return run / "checkpoints" / "best.ckpt"


def step_paths(run: Path) -> list[Path]:
    """The checkpoints that training can resume from, newest first."""
    return sorted((run / "checkpoints").glob("step-" + "[0-9]" * 8 + ".ckpt"), reverse=True)


def read(path: Path) -> dict:
    try:
        with zipfile.ZipFile(path) as archive:  # torch.load does not check the checksums
            if archive.testzip():
                raise zipfile.BadZipFile
        checkpoint = torch.load(path, map_location="cpu", weights_only=True)
    except UnpicklingError as error:
        raise FdmError(f"{path} holds more than tensors and plain settings; not opened") from error
    except (zipfile.BadZipFile, RuntimeError, EOFError) as error:
        raise DamagedCheckpoint(f"{path} is damaged or is not a checkpoint") from error
    require(isinstance(checkpoint, dict) and "fdm" in checkpoint, f"{path} is not from fdm")
    found = checkpoint["fdm"]["format"]
    remedy = "upgrade fdm" if found > FORMAT else "train again in another folder"
    require(found == FORMAT, f"{path} has format {found} and this fdm reads {FORMAT}; {remedy}")
    return checkpoint


def first_whole(paths: list[Path]) -> tuple[Path, dict]:
    for path in paths[:-1]:
        try:
            return path, read(path)
        except DamagedCheckpoint as error:
            print(f"{error}; trying the next one", file=sys.stderr)
    return paths[-1], read(paths[-1])


def open_run(run: str | Path) -> dict:
    """A checkpoint file, or the checkpoint of a run folder that validated best."""
    run = Path(run)
    require(run.exists(), f"there is no run {run}; give the folder that fdm fit wrote")
    paths = [path for path in (run, best_path(run), *step_paths(run)) if path.is_file()]
    require(paths, f"{run} holds no checkpoint; give the folder that fdm fit wrote")
    return first_whole(paths)[1]


def restore(checkpoint: dict, trust: Collection[str] = ()) -> Model:
    saved = checkpoint["fdm"]
    with torch.random.fork_rng(devices=[]):  # initial weights must not use up the caller's stream
        model = Model(
            Settings.from_dict(saved["settings"]),
            Layout.from_dict(saved["layout"]),
            saved["condition_layout"] and Layout.from_dict(saved["condition_layout"]),
            saved["statistics"],
            sampler=Sampler(**saved["sampler"]),
            trust=[trust] if isinstance(trust, str) else list(trust or ()),
        )
    weights = checkpoint["state_dict"].items()
    model.load_state_dict({k.removeprefix(AVERAGE): v for k, v in weights if k.startswith(AVERAGE)})
    device = "cuda" if torch.cuda.is_available() else "cpu"
    return model.requires_grad_(False).eval().to(device)


def load(run: str | Path, *, trust: Collection[str] = ()) -> Model:
    """Open a run folder or a checkpoint for sampling, on a GPU if there is one.

    Args:
        trust: Modules outside fdm that the run may import its network from.
    """
    return restore(open_run(run), trust)
