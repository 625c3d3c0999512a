"""The report on a model's samples."""

import math

import numpy as np

from fdm.evaluation.samples import Encoder, compare, gaussian_fit, memorisation
from fdm.evaluation.uncertainty import against
from fdm.model.prior import Prior
from fdm.plotting import figures
from fdm.plotting.report import Report, Table, with_error
from fdm.space.layout import Stack, spread_out

MAX_VALUES = 2**24


def subset(stack: Stack, count: int) -> np.ndarray:
    """Up to `count` examples, in random order."""
    indices = spread_out(len(stack), count)
    return stack[indices][np.random.default_rng(0).permutation(len(indices))]


def sample_report(
    model: Prior,
    samples: np.ndarray,
    train: Stack,
    held_out: Stack,
    alike: Stack | None,
    memory: int = 0,
) -> Report:
    """Memorisation is judged against `alike`: unseen fields of the training set's own kind.

    Without them it is not judged, and `train` is only another share of the held-out fields.
    Examples less than `memory` apart are not independent.
    """
    room = max(64, MAX_VALUES // model.layout.size)
    seen = subset(train, max(len(samples), min(4096, room)))
    test = held_out[spread_out(len(held_out), max(len(samples), min(2000, room)))]
    test = test if memory else test[np.random.default_rng(0).permutation(len(test))]
    encode, gaussian = Encoder(model.space, model.layout, seen), gaussian_fit(seen, len(samples))
    count = min(len(samples), len(seen))  # distances depend on it, so all sets get the same
    gaps = np.resize(test * 0, samples.shape)  # and the same gaps
    sets = {
        "fdm": (samples + gaps)[:count],
        "Gaussian fit": (gaussian + gaps)[:count],
        "floor": seen[:count],
    }
    stride = max(1, min(math.ceil(memory * len(test) / len(held_out)), len(test) // 2))
    scores = compare(encode, sets, test, seen[min(count // 2, len(seen) - 2) :], stride)
    report = Report({"samples": len(samples), "compared": count, "held_out": len(test), **scores})

    verdict = against(scores["advantage"]["energy"], scores["advantage"]["energy_error"])
    p_value, floor = scores["fdm"]["p_value"], scores["floor"]["p_value"]
    real = "other held-out fields" if alike is None else "training examples"
    report.findings = [
        f"By energy distance the samples are {verdict} a Gaussian fit.",
        f"A two-sample test {'can' if p_value < 0.01 else 'cannot'} tell them from held-out fields "
        f"at the 1% level (p = {p_value:.3f}; for {real} p = {floor:.3f}).",
    ]
    if stride > 1:
        report.findings.append(
            f"The held-out fields are a series, worth about {len(test) // stride} independent ones."
        )
    if floor < 0.01 and alike is not None:
        report.findings.append("The held-out fields differ from the training set itself.")
    labels = {"fdm": "fdm", "Gaussian fit": "Gaussian fit", "floor": f"floor ({real})"}
    report.tables = [
        Table(
            f"{count:,} samples against {len(test):,} held-out fields",
            "Lower is better; errors are standard errors. The sliced Wasserstein distance sees the "
            "mean and covariance. The energy distance and its permutation test also see texture.",
            ["", "sliced Wasserstein", "energy distance", "p-value"],
            [
                [
                    label,
                    with_error(scores[name], "sliced_wasserstein"),
                    with_error(scores[name], "energy"),
                    f"{scores[name]['p_value']:.3f}" if name in sets else "",
                ]
                for name, label in (labels | {"advantage": "Gaussian fit minus fdm"}).items()
            ],
        ),
    ]
    if alike is None:
        report.findings.append(
            "Copies were not looked for, because the training data was not given."
        )
    else:
        _add_copies(report, memorisation(encode, samples + gaps, subset(alike, len(test)), train))
    shown, layout = {"data": test, "fdm": samples, "Gaussian fit": gaussian}, model.layout
    report.figures = [
        ("samples", "Held-out fields beside samples.", figures.side_by_side(shown, layout)),
        ("spectra", "Power spectra about the held-out mean.", figures.spectra(shown, layout)),
        ("moments", "Pointwise mean and standard deviation.", figures.moments(shown, layout)),
    ]
    return report


def _add_copies(report: Report, copied: dict) -> None:
    excess = copied["copies"] - copied["copies_among_held_out"]
    verdict = "too close to" if copied["distance_ratio"] < 0.5 or excess > 0.05 else "not copies of"
    report.metrics["memorisation"] = copied
    report.findings.append(f"They are {verdict} training examples.")
    report.tables.append(
        Table(
            "Memorisation",
            f"Distance to the nearest of {copied['training_examples']:,} training examples. A copy "
            "is nearer than a quarter of the held-out fields' median. Samples are too close if "
            "their median is under a half, or their copies exceed the held-out share by 5 points.",
            ["", "median distance", "copies"],
            [
                ["fdm", f"{copied['distance_ratio']:.2f}", f"{copied['copies']:.1%}"],
                ["held-out fields", "1", f"{copied['copies_among_held_out']:.1%}"],
            ],
        )
    )
