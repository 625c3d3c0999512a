"""fdm sample."""

import warnings
from pathlib import Path
from typing import Any, Literal

from fdm.api.writing import write
from fdm.cli.measuring import Measured, read_all
from fdm.cli.parsing import call, chosen, flags
from fdm.io.readers import read_values
from fdm.model.model import load
from fdm.posterior.solve import Method
from fdm.sampling.integrators import Name


def sample(
    run: Path,
    *,
    out: Path,
    num: int = 64,
    grid: list[int] | None = None,
    seed: int = 0,
    steps: int | None = None,
    integrator: Name | None = None,
    spacing: Literal["power", "uniform"] | None = None,
    start: Literal["fitted", "reference"] | None = None,
    langevin: int | None = None,
    bf16: bool | None = None,
    batch_size: int | None = None,
    devices: int = 1,
    condition: Path | None = None,
    condition_key: str | list[str] | None = None,
    observed: Path | None = None,
    key: str | list[str] | None = None,
    noise: float | Path | None = None,
    noise_covariance: Path | None = None,
    blur: float | list[float] | None = None,
    downsample: int | list[int] | None = None,
    points: Path | None = None,
    matrix: Path | None = None,
    operator: str | None = None,
    method: Method = "auto",
    also: list[Measured] | None = None,
    refine: bool = False,
    header: bool | None = None,
    index_column: bool | None = None,
    trust: str | list[str] | None = None,
) -> None:
    """Draw samples or a posterior ensemble, in the training file's units and axis order.

    Args:
        run: A run folder, or one checkpoint.
        out: A .npy, .h5, .nc, .csv or .png file.
        num: Samples, for each condition if there are several.
        grid: One size for each axis, as in --grid 128 128. By default the training grid.
        seed: Sample i of a seed is the same for any --num, --batch_size and --devices.
        steps: Network evaluations for a sample. By default the run's, or 64 with --observed.
        integrator: By default the run's.
        spacing: Steps nearly geometric in the clock, or uniform in t. By default the run's.
        start: Where the process starts. By default the run's.
        langevin: Langevin steps before the integrator. By default the run's.
        bf16: Run the network in bfloat16, which is faster and less reproducible.
        batch_size: Samples drawn at a time on each device.
        devices: GPUs to use, or threads without one.
        condition: A file with one condition or a stack, for a model trained on pairs.
        condition_key: The array in it. By default the name that training used, if it is there.
        observed: A file of measured values. NaN marks what was not measured.
        key: The array in it.
        noise: Their standard deviation in their units: a number, or a file with one for each.
        noise_covariance: A file with the covariance of the noise between the flattened values.
        blur: They are blurred by a Gaussian of this standard deviation, in training cells.
        downsample: They are means over blocks of this size.
        points: They are values at the positions in this file, (point, axis).
        matrix: They are this file's matrix times the flattened field.
        operator: They come from your own function, named as module.function.
        method: The posterior's sampler.
        also: Further measurements, each with options like these: --also+='{noise: 1, blur: 2}'.
        refine: For a model trained on simulations: make the members fit, through --operator.
        header: Whether the first row of a CSV file is labels.
        index_column: Whether its first column is.
        trust: Modules outside fdm that the run may import its network from.
    """
    model = load(run, trust=trust or ())
    labels: dict[str, Any] = {"header": header, "index_column": index_column}
    options = chosen(
        steps=steps,
        integrator=integrator,
        spacing=spacing,
        start=start,
        langevin=langevin,
        bf16=bf16,
    )
    if condition and model.condition_layout:
        like = model.condition_layout
        options["condition"] = read_values(
            condition, condition_key, like, option="condition_key", **labels
        )
    elif condition:
        options["condition"] = condition  # which the model refuses
    first = Measured(
        observed=observed,
        key=key,
        noise=noise,
        noise_covariance=noise_covariance,
        blur=blur,
        downsample=downsample,
        points=points,
        matrix=matrix,
        operator=operator,
    )
    kinds = [first, *(also or [])]
    ensemble = model.stream(
        num,
        grid=grid,
        seed=seed,
        batch_size=batch_size,
        devices=devices,
        refine=refine,
        **read_all(kinds, model.layout, "mask", **labels),
        method=method,
        **options,
    )
    write(
        out,
        model,
        ensemble,
        [
            run,
            condition,
            *(one for kind in kinds for one in vars(kind).values() if isinstance(one, Path)),
        ],
    )
    print(f"Wrote {out}: shape {(*ensemble.leading, *model.layout.shape(ensemble.grid))}")
    if ensemble.observation:
        print(f"Misfit: {ensemble.observation.misfit:.2f} times the noise (about 1 is right)")
        if doubt := ensemble.observation.doubt():
            warnings.warn(doubt, stacklevel=1)


FLAGS = flags(sample)


def main(arguments: list[str]) -> None:
    call(sample, "sample", arguments, lists=("grid", "blur", "downsample"))
