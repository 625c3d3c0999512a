"""fdm evaluate."""

from pathlib import Path
from typing import Any, Literal

import fdm
from fdm.api import judging
from fdm.cli.measuring import Measured, read_all
from fdm.cli.parsing import call, chosen, flags
from fdm.evaluation.features import Name
from fdm.io.readers import Reading
from fdm.sampling import integrators


def evaluate(
    run: Path,
    *,
    out: Path | None = None,
    num: int | None = None,
    cases: int = 32,
    split: Literal["test", "validation"] = "test",
    data: dict | None = None,
    features: Name | None = None,
    weights: Path | None = None,
    noise: float | Path | None = None,
    mask: Path | None = None,
    noise_covariance: Path | None = None,
    blur: float | list[float] | None = None,
    downsample: int | list[int] | None = None,
    points: Path | None = None,
    matrix: Path | None = None,
    operator: str | None = None,
    also: list[Measured] | None = None,
    refine: bool = False,
    seed: int = 0,
    steps: int | None = None,
    integrator: integrators.Name | None = None,
    spacing: Literal["power", "uniform"] | None = None,
    start: Literal["fitted", "reference"] | None = None,
    langevin: int | None = None,
    bf16: bool | None = None,
    batch_size: int | None = None,
    devices: int = 1,
    trust: str | list[str] | None = None,
    **reading: Any,
) -> None:
    """Judge a run on held-out data. Writes metrics.json, figures and report.html.

    Args:
        run: A run folder, or one checkpoint.
        out: The folder to write. By default RUN/evaluation.
        num: Samples (by default 1,000, fewer for large fields) or members of an ensemble (128).
        cases: Held-out cases, for a model trained on pairs or with --noise.
        split: The held-out split. Tune on "validation".
        data: Changes to the run's data, such as --data.path or --data.test_path.
        features: For MNIST-SDF, also measure the Frechet distance of this network's features.
        weights: That network's weights. By default they are downloaded.
        noise: Measure held-out fields with this noise, and judge their posteriors.
        mask: A file that has NaN or 0 where nothing is measured.
        noise_covariance: A file with the covariance of the noise between the flattened values.
        blur: Measure through a Gaussian blur of this standard deviation, in cells.
        downsample: Measure means over blocks of this size.
        points: Measure at the positions in this file, (point, axis).
        matrix: Measure through this file's matrix.
        operator: Measure through your own function, named as module.function.
        also: Further measurements, each with options like these: --also+='{noise: 1, blur: 2}'.
        refine: For a model trained on simulations: make the members fit, through --operator.
        seed: The seed of the samples.
        steps: Network evaluations for a sample. By default the run's, or 64 with --noise.
        integrator: By default the run's.
        spacing: Steps nearly geometric in the clock, or uniform in t. By default the run's.
        start: Where the process starts. By default the run's.
        langevin: Langevin steps before the integrator. By default the run's.
        bf16: Run the network in bfloat16.
        batch_size: Samples drawn at a time on each device.
        devices: GPUs to use, or threads without one.
        trust: Modules outside fdm that the run may import its network or data class from.
    """
    model = fdm.load(run, trust=trust or ())
    how = Reading(**reading)
    out = out or (run if run.is_dir() else run.parent) / "evaluation"
    first = Measured(
        mask=mask,
        noise=noise,
        noise_covariance=noise_covariance,
        blur=blur,
        downsample=downsample,
        points=points,
        matrix=matrix,
        operator=operator,
    )
    kinds = [first, *(also or [])]
    report = judging.evaluate(
        model,
        data=data,
        out=out,
        num=num,
        cases=cases,
        split=split,
        features=features,
        weights=weights,
        **read_all(kinds, how, "observed"),
        **chosen(refine=refine or None),
        seed=seed,
        trust=trust or (),
        batch_size=batch_size,
        devices=devices,
        **chosen(steps=steps, integrator=integrator, spacing=spacing, start=start),
        **chosen(langevin=langevin, bf16=bf16),
    )
    print(report, f"Report: {out / 'report.html'}", sep="\n")


FLAGS = flags(evaluate) | flags(Reading) | {"train": "data.path", "held_out": "data.test_path"}


def main(arguments: list[str]) -> None:
    call(evaluate, "evaluate", arguments, lists=("blur", "downsample"))
