"""Find, read, migrate and write checkpoints. docs/runs.md describes the format."""

import io
import warnings
import zipfile
from pathlib import Path
from pickle import UnpicklingError

import torch

from fdm.diffusion.basis import corner
from fdm.errors import FdmError, require
from fdm.io.files import replacing

FORMAT, OLDEST = 3, 2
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


def belongs_to_run(path: Path) -> bool:
    ours = path.parent.name == "checkpoints" or path.name in ("config.yaml", "metrics.csv")
    return ours and any(map(step_paths, path.resolve().parents[:2]))


def write(checkpoint: dict, path: Path) -> None:
    content = io.BytesIO()  # torch would report a full disk as a bare RuntimeError
    torch.save(checkpoint, content)
    with replacing(path) as temporary:
        temporary.write_bytes(content.getbuffer())


def read(path: Path) -> dict:
    try:
        with zipfile.ZipFile(path) as archive:  # torch.load does not check the checksums
            # Nor does it read an entry that a damaged attribute marks as a folder.
            if archive.testzip() or any(entry.external_attr & 16 for entry in archive.filelist):
                raise zipfile.BadZipFile
        checkpoint = torch.load(path, map_location="cpu", weights_only=True)
    except UnpicklingError as error:
        raise FdmError(f"{path} holds more than tensors and plain settings; not opened") from error
    except PermissionError as error:
        raise FdmError(f"cannot read {path}: {error.strerror}") from error
    except Exception as error:  # each damaged byte of a zip file fails in its own way
        raise DamagedCheckpoint(f"{path} is damaged or is not a checkpoint") from error
    return migrate(checkpoint, path)


def migrate(checkpoint: dict, source: object) -> dict:
    """Bring a checkpoint of any released format up to date, in place."""
    require(isinstance(checkpoint, dict) and "fdm" in checkpoint, f"{source} is not from fdm")
    found = checkpoint["fdm"]["format"]
    remedy = "upgrade fdm" if found > FORMAT else "train again in another folder"
    require(
        OLDEST <= found <= FORMAT,
        f"{source} has format {found} and this fdm reads {OLDEST} to {FORMAT}; {remedy}",
    )
    if found == 2 and "loops" in checkpoint:  # it counted a batch that was only fetched
        progress = checkpoint["loops"]["fit_loop"]["epoch_loop.batch_progress"]
        for counts in progress["total"], progress["current"]:
            counts["ready"] = counts["completed"]
    if found == 2:
        arguments = checkpoint["fdm"]["data"]["init_args"]
        if checkpoint["fdm"]["data"]["class_path"] == "fdm.data.Fields":  # as it was read then
            table = str(arguments.get("path")).lower().endswith((".csv", ".tsv"))
            arguments |= {"example_axis": 0, "columns": "*" if table else None}
        statistics = checkpoint["fdm"]["statistics"]  # each channel had its own rates
        statistics["pace"] = statistics["c"][corner(statistics["data_mean"].shape)].clone()
        checkpoint["fdm"]["instrument"] = None
        checkpoint["fdm"]["files"] = [arguments.get("path"), arguments.get("test_path")]
    checkpoint["fdm"]["format"] = FORMAT
    return checkpoint


def first_whole(paths: list[Path]) -> tuple[Path, dict]:
    for path in paths[:-1]:
        try:
            return path, read(path)
        except DamagedCheckpoint as error:
            warnings.warn(f"{error}; trying the next one", stacklevel=2)
    return paths[-1], read(paths[-1])


def open_run(run: str | Path) -> dict:
    """A checkpoint file, or the checkpoint of a run folder that validated best."""
    run = Path(run)
    require(run.exists(), f"there is no run {run}; give the folder that training wrote")
    paths = [path for path in (run, best_path(run), *step_paths(run)) if path.is_file()]
    require(paths, f"{run} holds no checkpoint; give the folder that training wrote")
    return first_whole(paths)[1]
