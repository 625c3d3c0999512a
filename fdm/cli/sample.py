"""fdm sample."""

import glob
import hashlib
import os
import sys
import warnings
from pathlib import Path
from typing import Any, Literal

import torch

from fdm.api.writing import write
from fdm.cli.measuring import Measured, read_all
from fdm.cli.parsing import call, chosen, flags
from fdm.io.readers import Input, Reading
from fdm.io.segy_writer import paths_of
from fdm.io.spool import Spool, local_rank
from fdm.model.model import Model, load
from fdm.posterior.solve import Method
from fdm.sampling.integrators import Name


def request_key(request: dict, model: Model, inputs: list) -> str:
    """It changes with any option that changes the members, with the weights, and with a file."""
    names = [os.path.expanduser(one) for one in inputs if isinstance(one, str | Path)]
    found = [path for name in names for path in (name, *sorted(glob.glob(name)))]
    files = [path for one in map(Path, found) for path in (one, *sorted(one.rglob("*")))]
    stamps = [(one.stat().st_size, one.stat().st_mtime_ns) for one in files if os.path.isfile(one)]
    digest = hashlib.sha256(repr([request | {"summary": None}, stamps]).encode())
    for tensor in *model.parameters(), model.space.c:
        digest.update(tensor.numpy(force=True).tobytes())
    return digest.hexdigest()[:12]


def sample(
    run: Path,
    *,
    out: Path,
    num: int = 64,
    grid: list[int] | None = None,
    extent: list[int] | None = None,
    summary: list[str] | None = None,
    seed: int = 0,
    steps: int | None = None,
    integrator: Name | None = None,
    spacing: Literal["power", "uniform"] | None = None,
    start: Literal["fitted", "reference"] | None = None,
    langevin: int | None = None,
    bf16: bool | None = None,
    batch_size: int | None = None,
    devices: int = 1,
    condition: float | list[float | str] | dict[str, float | str] | str | None = None,
    condition_key: str | list[str] | None = None,
    observed: Path | None = None,
    key: str | list[str] | None = None,
    stations: Path | None = None,
    station_columns: dict[str, str | list[str]] | None = None,
    units: str | None = None,
    noise: float | Path | None = None,
    noise_key: str | None = None,
    noise_covariance: Path | None = None,
    blur: float | list[float] | None = None,
    downsample: int | list[int] | None = None,
    points: Path | None = None,
    matrix: Path | None = None,
    operator: str | None = None,
    method: Method = "auto",
    also: list[Measured] | None = None,
    refine: bool = False,
    trust: str | list[str] | None = None,
    **reading: Any,
) -> None:
    """Draw samples or a posterior ensemble, in the training file's units and axis order.

    Args:
        run: A run folder, or one checkpoint.
        out: A .npy, .h5, .nc, .zarr, .csv, .sgy or .png file.
        num: Samples, for each condition if there are several.
        grid: One size for each axis, as in --grid 128 128. By default the training grid.
        extent: A larger domain, in training cells. For a model of patches it is by default that
            of a larger --observed or --condition, unless --grid is given.
        summary: Write any of mean, std, min, median, max, q05, q95, ... in place of the members.
        seed: Sample i of a seed is the same for any --num, --batch_size and --devices.
        steps: Network evaluations for a sample. By default the run's, or 64 with --observed.
        integrator: By default the run's.
        spacing: Steps nearly geometric in the clock, or uniform in t. By default the run's.
        start: Where the process starts. By default the run's.
        langevin: Langevin steps before the integrator. By default the run's.
        bf16: Run the network in bfloat16, which is faster and less reproducible.
        batch_size: Samples drawn at a time on each device.
        devices: GPUs to use, or threads without one.
        condition: For a model trained on pairs: a number, a list, a label, {NAME: VALUE}, or a
            file with one condition or a stack.
        condition_key: The array in it. By default the name that training used, if it is there.
        observed: A file of measured values. NaN marks what was not measured.
        key: The array in it.
        stations: Or a CSV file with columns of position, value, and perhaps error and time.
        station_columns: Their names, if they are not found: '{value: NAME, time: NAME}'.
        units: Those of the measured values, if their file does not say: degC.
        noise: Their standard deviation in their units: a number, or a file with one for each.
        noise_key: The array in that file.
        noise_covariance: A file with the covariance of the noise between the flattened values.
        blur: They are blurred by a Gaussian of this standard deviation, in training cells.
        downsample: They are means over blocks of this size.
        points: They are values at the positions in this file, (point, axis).
        matrix: They are this file's matrix times the flattened field.
        operator: They come from your own function, named as module.function.
        method: The posterior's sampler.
        also: Further measurements, each with options like these: --also+='{noise: 1, blur: 2}'.
        refine: For a model trained on simulations: make the members fit, through --operator.
        trust: Modules outside fdm that the run may import its network or drift from.
    """
    request = dict(locals())
    model = load(run, trust=trust or ())
    how = Reading(**reading)
    options = chosen(
        steps=steps,
        integrator=integrator,
        spacing=spacing,
        start=start,
        langevin=langevin,
        bf16=bf16,
    )
    is_file = isinstance(condition, str) and Path(condition).exists()
    given = Input(condition, condition_key, how, "condition_key") if is_file else condition
    options |= chosen(condition=given)
    first = Measured(
        observed=observed,
        key=key,
        stations=stations,
        station_columns=station_columns,
        units=units,
        noise=noise,
        noise_key=noise_key,
        noise_covariance=noise_covariance,
        blur=blur,
        downsample=downsample,
        points=points,
        matrix=matrix,
        operator=operator,
    )
    kinds = [first, *(also or [])]
    files = [one for kind in kinds for one in vars(kind).values() if isinstance(one, Path)]
    measured = read_all(kinds, how, "mask")
    modules = [sys.modules[one.operator.rpartition(".")[0]] for one in kinds if one.operator]
    code = [getattr(module, "__file__", None) for module in modules]
    spool = Spool(out.expanduser(), request_key(request, model, [condition, *files, *code]))
    if spool.ranks > 1 and model.device.type == "cuda":
        model.to(f"cuda:{local_rank() % torch.cuda.device_count()}")
    ensemble = model.stream(
        num,
        grid=grid,
        extent=extent,
        spool=spool,
        seed=seed,
        batch_size=batch_size,
        devices=devices,
        refine=refine,
        **measured,
        method=method,
        **options,
    )
    members, ensemble = ensemble, ensemble if summary is None else ensemble.summarized(summary)
    if not spool.leads:
        next(members.batches, None)  # it draws its share, and yields nothing
        return
    if spool.ranks == 1 and spool.count():
        print(f"Resuming with {spool.count()} finished batches")
    write(out, model, ensemble, [run, condition, *files])
    spool.clear()
    paths = paths_of(out, ensemble.output)
    print(f"Wrote {paths[0]}{f' to {paths[-1]}' * (len(paths) > 1)}: shape {ensemble.output.shape}")
    if ensemble.observation:
        print(f"Misfit: {ensemble.observation.misfit:.2f} times the noise (about 1 is right)")
        if doubt := ensemble.observation.doubt():
            warnings.warn(doubt, stacklevel=1)


FLAGS = flags(sample) | flags(Reading)


def main(arguments: list[str]) -> None:
    call(sample, "sample", arguments, lists=("grid", "extent", "blur", "downsample", "summary"))
