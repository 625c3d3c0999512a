"""fdm.evaluate: find the held-out examples, draw, and assemble the report."""

import glob
import os
from collections.abc import Collection
from pathlib import Path
from typing import Any, Literal

import numpy as np

from fdm.classes import import_class, plain
from fdm.data.arrays import Arrays
from fdm.data.base import FieldData
from fdm.data.batches import Split
from fdm.data.fields import Fields
from fdm.data.held_out import open_like, require_unseen
from fdm.errors import FdmError, first_line, require
from fdm.evaluation.features import Name
from fdm.evaluation.posteriors import calibrate
from fdm.io.readers import Input
from fdm.model.model import Model, load
from fdm.plotting.ensemble_report import ensemble_report
from fdm.plotting.feature_report import FeatureScore
from fdm.plotting.report import Report, Table, claim_folder
from fdm.plotting.sample_report import MAX_VALUES, sample_report
from fdm.resources import require_memory
from fdm.space.layout import spread_out


def evaluate(
    model: Any,
    held_out: Any = None,
    *,
    condition: Any = None,
    train: Any = None,
    data: dict | None = None,
    out: str | Path | None = None,
    num: int | None = None,
    cases: int = 32,
    split: Literal["test", "validation"] = "test",
    features: Name | None = None,
    weights: str | Path | None = None,
    noise: Any = None,
    operator: Any = None,
    mask: Any = None,
    seed: int = 0,
    trust: Collection[str] = (),
    **options: Any,
) -> Report:
    """Judge a model on held-out data. The report is a mapping of scores, and shows in a notebook.

    Args:
        model: A model, a `ForcedDiffusion`, or the path of a run.
        held_out: Fields that training never saw. By default the `split` of the training data.
        condition: Their conditions, for a model trained on pairs.
        train: The training data, or a tuple (fields, conditions), if the model was loaded and
            its data has moved or was in memory.
        data: Changes to the arguments of the run's DataModule.
        out: A folder for metrics.json, the figures and report.html.
        num: Samples (by default 1,000, fewer for large fields) or members of an ensemble (128).
        cases: Held-out cases, for a model trained on pairs or with `noise`.
        split: The held-out split. Tune on "validation".
        features: For MNIST-SDF, also measure the Frechet distance of this network's features.
        weights: That network's weights. By default they are downloaded.
        noise: Measure held-out fields with this noise, and judge their posteriors.
        operator: What measures them. By default the identity.
        mask: NaN or 0 where nothing is measured.
        seed: The seed of the samples.
        trust: Modules outside fdm that a run may import its network or data class from.
        options: Those of `model.sample`, such as steps or batch_size.
    """
    require(cases >= 2 and (num is None or num >= 2), "`num` and `cases` must be at least 2")
    require(seed >= 0, f"`seed` is {seed}; it cannot be negative")
    require(split in ("test", "validation"), f"`split` is {split!r}, not test or validation")
    model = load(model, trust=trust) if isinstance(model, str | Path) else model
    model = model if isinstance(model, Model) else model.trained()
    if model.instrument:
        operator = operator or getattr(model.data, "operator", None)
        require(
            operator,
            f"judging this model needs its simulator, {model.instrument.name}, as `operator`",
        )
        noise = model.instrument.noise if noise is None else noise
    require(
        noise is not None or (operator is None and mask is None),
        "give `noise`, the measurement's noise level",
    )
    require(not features or model.layout.picture == "mask", "`features` is for MNIST-SDF only")
    require(condition is None or held_out is not None, "`condition` belongs to `held_out` fields")
    source = _training_data(model, train, data or {}, trust, needed=held_out is None)
    examples = source and source.examples
    if held_out is None:
        assert examples
        unseen = getattr(examples, split)
    elif isinstance(source, Fields) and isinstance(held_out, str | Path) and condition is None:
        unseen = source.open_test(Path(held_out), source.examples)
    else:
        given = None if model.instrument else model.condition_layout
        unseen = open_like(model.layout, given, Input.of(held_out), Input.of(condition))
    if examples and held_out is not None:
        require_unseen(unseen, [examples.train, examples.validation])
    require(len(unseen) >= 2, "there is one held-out example; judging needs at least two")
    if out:
        claim_folder(Path(out))

    sampler = {k: v for k, v in options.items() if k not in ("batch_size", "devices")}
    if noise is not None or model.condition_layout:
        options |= {"noise": noise, "operator": operator, "mask": mask, "seed": seed}
        known = (examples.train.fields, examples.train.conditions) if examples else None
        if known is None and not model.condition_layout:
            count = min(256, max(32, MAX_VALUES // model.layout.size))
            known = model.layout.from_file(model.sample(count, seed=seed)), None
        pairs, indices = (unseen.fields, unseen.conditions), spread_out(len(unseen), cases)
        report = ensemble_report(
            model,
            calibrate(
                model,
                pairs,
                known,
                indices,
                num or 128,
                memory=examples.memory if examples else 0,
                **options,
            ),
        )
    else:
        usual = source.judged_samples if source else FieldData.judged_samples
        num = num or min(usual, max(64, MAX_VALUES // model.layout.size))
        require_memory(80 * num * model.layout.size, f"judging {num:,} samples", "lower `num`")
        drawn = model.stream(num, seed=seed, **options).with_progress()
        require(examples or not features, "`features` needs the training data, as `train`")
        score = features and examples and FeatureScore(features, weights, examples.train.fields)
        samples = model.layout.from_file(np.concatenate([*drawn]))
        # Beside a test set far from the training set, any sample would look like a copy.
        foreign = held_out is not None or getattr(source, "test_path", None)
        report = _judge_samples(model, samples, source, unseen, bool(foreign))
        if score:
            score.add(report, samples, unseen.fields)
    report.metrics |= {"step": model.step, "split": split, "seed": seed, "sampler": plain(sampler)}
    report.title = f"{model.name}, step {model.step:,}"
    if out:
        report.write(Path(out))
    return report


def _training_data(
    model: Model, train: Any, changes: dict, trust: Collection[str], needed: bool
) -> FieldData | None:
    """The model's own data set, or nothing would be held out. None if it is not at hand."""
    saved, recipe = model.origin["data"], model.origin["recipe"]["data"]
    own_loader = "split" not in recipe
    require(
        not (own_loader and needed), "this model was trained on your own loader; pass `held_out`"
    )
    if model.data and train is None and not changes:
        return None if own_loader else getattr(model.data, "data", model.data)
    arguments = saved["init_args"] | changes
    arguments.pop("mirror", None)  # a checkpoint may not name a download address
    if isinstance(train, str | os.PathLike):
        arguments["path"], train = train, None
    path, in_memory = (
        arguments.get("path"),
        recipe["class"] in ("Arrays", "Gathered") or saved["class_path"][0] == "<",
    )
    if train is None and not (
        Path(path).exists() or glob.glob(str(path)) if path else not in_memory
    ):
        where = f"{path} has moved" if path else "was in memory"
        require(not needed and not changes, f"the training data {where}; pass it as `train`")
        return None
    try:
        if train is not None:
            pair = train if isinstance(train, tuple) else (train,)
            data = train if isinstance(train, FieldData) else Arrays(*pair, **arguments)
        else:
            kind = Fields if in_memory else import_class(saved["class_path"], FieldData, trust)
            data = kind(**arguments)
    except TypeError as error:
        raise FdmError(f"`data` does not fit this run: {first_line(error)}") from error
    require(
        own_loader or data.continuing(recipe).examples.identity.items() <= recipe.items(),
        "this is not the data that the run was trained on; to test on other data, pass `held_out`",
    )
    return data


def _judge_samples(
    model: Model, samples: np.ndarray, source: FieldData | None, unseen: Split, foreign: bool
) -> Report:
    if source is None:
        require(len(unseen) >= 4, "without `train`, judging needs at least 4 held-out examples")
        fields = unseen.fields[spread_out(len(unseen), 2 * len(samples))]
        halves = np.array_split(np.random.default_rng(0).permutation(fields), 2)
        return sample_report(model, samples, halves[0], halves[1], None)
    examples = source.examples
    alike = examples.validation if foreign else unseen
    report = sample_report(
        model, samples, examples.train.fields, unseen.fields, alike.fields, examples.memory
    )
    if own := source.scores(samples):
        exact = source.scores(unseen.fields[spread_out(len(unseen), len(samples))])
        report.metrics |= {"data_scores": own, "data_scores_floor": exact}
        rows = [[name.replace("_", " "), f"{own[name]:.4g}", f"{exact[name]:.4g}"] for name in own]
        header = ["", "fdm", "held-out fields"]
        report.tables.append(Table("Scores of this data set", "", header, rows))
    return report
