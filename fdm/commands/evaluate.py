"""fdm evaluate."""

import glob
from pathlib import Path
from typing import Any, Literal

import numpy as np

from fdm.classes import import_class
from fdm.commands.drawing import chosen, with_progress
from fdm.commands.measuring import choose_operator, read_noise, read_values
from fdm.commands.parsing import call
from fdm.data.base import FieldData, Split
from fdm.errors import FdmError, first_line, require
from fdm.evaluation.ensemble_report import calibrate, ensemble_report
from fdm.evaluation.feature_report import FeatureScore
from fdm.evaluation.features import Name
from fdm.evaluation.report import Report, Table
from fdm.evaluation.sample_report import MAX_VALUES, sample_report
from fdm.layout import spread_out
from fdm.model.checkpoint import open_run, restore
from fdm.model.model import Model
from fdm.resources import require_memory
from fdm.sampling.integrators import Integrator


def open_data(saved: dict, changes: dict, trust: list[str]) -> FieldData:
    """The run's data set. It must be the one it was trained on, or nothing would be held out."""
    arguments = saved["data"]["init_args"] | changes
    for name in "path", "root", "test_path":
        if arguments.get(name):
            arguments[name] = Path(arguments[name])
    require("mirror" not in saved["data"]["init_args"], "a run may not name a download address")
    try:
        data = import_class(saved["data"]["class_path"], FieldData, trust)(**arguments)
    except TypeError as error:
        raise FdmError(f"--data does not fit this run: {first_line(error)}") from error
    path = arguments.get("path")
    require(
        not path or path.exists() or glob.glob(str(path)),
        f"the training data {path} has moved; pass its place as --data.path",
    )
    identity = data.examples.identity
    require(
        identity.items() <= saved["recipe"]["data"].items(),
        "this is not the data that the run was trained on; to test on other data, pass "
        "--data.test_path",
    )
    return data


def judge_samples(model: Model, samples: np.ndarray, source: FieldData, held_out: Split) -> Report:
    train = source.examples.train.fields
    # Beside a test file far from the training set, any sample would look like a copy.
    alike = source.examples.validation if getattr(source, "test_path", None) else held_out
    report = sample_report(model, samples, train, held_out.fields, alike.fields)
    if own := source.scores(samples):
        exact = source.scores(held_out.fields[spread_out(len(held_out), len(samples))])
        report.metrics |= {"data_scores": own, "data_scores_floor": exact}
        rows = [[name.replace("_", " "), f"{own[name]:.4g}", f"{exact[name]:.4g}"] for name in own]
        header = ["", "fdm", "held-out fields"]
        report.tables.append(Table("Scores of this data set", "", header, rows))
    return report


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
    blur: float | list[float] | None = None,
    downsample: int | list[int] | None = None,
    points: Path | None = None,
    matrix: Path | None = None,
    operator: str | None = None,
    header: bool | None = None,
    index_column: bool | None = None,
    seed: int = 0,
    steps: int | None = None,
    integrator: Integrator | None = None,
    spacing: Literal["power", "uniform"] | None = None,
    start: Literal["fitted", "reference"] | None = None,
    langevin: int | None = None,
    bf16: bool | None = None,
    batch_size: int | None = None,
    devices: int = 1,
    trust: str | list[str] | None = None,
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
        blur: Measure through a Gaussian blur of this standard deviation, in cells.
        downsample: Measure means over blocks of this size.
        points: Measure at the positions in this file, (point, axis).
        matrix: Measure through this file's matrix.
        operator: Measure through your own linear function, named as module.function.
        header: Whether the first row of a CSV file is labels.
        index_column: Whether its first column is.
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
    require(cases >= 2 and (num is None or num >= 2), "--num and --cases must be at least 2")
    require(seed >= 0, f"seed is {seed}; it cannot be negative")
    trusted, checkpoint = [trust] if isinstance(trust, str) else trust or [], open_run(run)
    model = restore(checkpoint, trusted)
    labels: dict[str, Any] = {"header": header, "index_column": index_column}
    require(not features or model.layout.picture == "mask", "--features is for MNIST-SDF only")
    forward = choose_operator(blur, downsample, points, matrix, operator, **labels)
    require(
        noise is not None or not (forward or mask), "give --noise, the measurement's noise level"
    )
    source = open_data(checkpoint["fdm"], data or {}, trusted)
    held_out = getattr(source.examples, split)
    require(len(held_out) >= 2, f"the {split} split has one example; judging needs at least two")
    sampler = chosen(
        steps=steps,
        integrator=integrator,
        spacing=spacing,
        start=start,
        langevin=langevin,
        bf16=bf16,
    )
    options = {"seed": seed, "batch_size": batch_size, "devices": devices, **sampler}
    if noise is not None:
        options["noise"] = read_noise(noise, model.layout, **labels)
        options |= {
            "operator": forward,
            "mask": read_values(mask, like=model.layout, gaps=True, **labels)[...] if mask else 1,
        }
    if noise is not None or model.condition_layout:
        indices = spread_out(len(held_out), cases)
        found = calibrate(
            model, held_out.fields, held_out.conditions, indices, num or 128, **options
        )
        report = ensemble_report(model, found)
    else:
        num = num or min(source.judged_samples, max(64, MAX_VALUES // model.layout.size))
        require_memory(80 * num * model.layout.size, f"judging {num:,} samples", "lower --num")
        drawn = with_progress(model.stream(num, **options))
        score = features and FeatureScore(features, weights, source.examples.train.fields)
        samples = model.layout.from_file(np.concatenate([*drawn]))
        report = judge_samples(model, samples, source, held_out)
        if score:
            score.add(report, samples, held_out.fields)
    report.metrics |= {
        "step": checkpoint["global_step"],
        "split": split,
        "seed": seed,
        "sampler": sampler,
    }
    out = out or (run if run.is_dir() else run.parent) / "evaluation"
    report.write(out, f"{run.resolve().name}, step {checkpoint['global_step']:,}")
    print(*report.tables, *report.findings, f"Report: {out / 'report.html'}", sep="\n")


def main(arguments: list[str]) -> None:
    call(evaluate, "evaluate", arguments, lists=("blur", "downsample"))
