"""The report on a model's samples."""

import numpy as np

from fdm.evaluation import figures
from fdm.evaluation.report import Report, Table, with_error
from fdm.evaluation.samples import compare, gaussian_fit, memorisation
from fdm.layout import Stack, spread_out
from fdm.model.prior import Prior

MAX_VALUES = 2**24


def subset(stack: Stack, count: int) -> np.ndarray:
    """Up to `count` examples, in random order."""
    indices = spread_out(len(stack), count)
    return stack[indices][np.random.default_rng(0).permutation(len(indices))]


def sample_report(
    model: Prior, samples: np.ndarray, train: Stack, held_out: Stack, alike: Stack
) -> Report:
    """Memorisation is judged against `alike`: unseen fields of the training set's own kind."""
    room = max(64, MAX_VALUES // model.layout.size)
    seen = subset(train, max(len(samples), min(4096, room)))
    test, gaussian = (
        subset(held_out, max(len(samples), min(2000, room))),
        gaussian_fit(seen, len(samples)),
    )
    count = min(len(samples), len(seen))  # distances depend on it, so all sets get the same
    sets = {"fdm": samples[:count], "Gaussian fit": gaussian[:count], "floor": seen[:count]}
    scores, copied = (
        compare(model.space, sets, test, seen),
        memorisation(model.space, samples, subset(alike, len(test)), train),
    )
    report = Report(
        {
            "samples": len(samples),
            "compared": count,
            "held_out": len(test),
            **scores,
            "memorisation": copied,
        }
    )

    gain, error = scores["advantage"]["energy"], scores["advantage"]["energy_error"]
    verdict = (
        "better than" if gain > 2 * error else "worse than" if gain < -2 * error else "level with"
    )
    p_value, floor = scores["fdm"]["p_value"], scores["floor"]["p_value"]
    copying = (
        copied["distance_ratio"] < 0.5 or copied["copies"] > copied["copies_among_held_out"] + 0.05
    )
    report.findings = [
        f"By energy distance the samples are {verdict} a Gaussian fit.",
        f"A two-sample test {'can' if p_value < 0.01 else 'cannot'} tell them from held-out fields "
        f"(p = {p_value:.3f}; for training examples p = {floor:.3f}).",
        "They are too close to training examples."
        if copying
        else "They are not copies of training examples.",
    ]
    if floor < 0.01:
        report.findings.append("The held-out fields differ from the training set itself.")
    labels = {"fdm": "fdm", "Gaussian fit": "Gaussian fit", "floor": "floor (training examples)"}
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
        Table(
            "Memorisation",
            f"Distance to the nearest of {copied['training_examples']:,} training examples. A copy "
            "is nearer than a quarter of the held-out fields' median.",
            ["", "median distance", "copies"],
            [
                ["fdm", f"{copied['distance_ratio']:.2f}", f"{copied['copies']:.1%}"],
                ["held-out fields", "1", f"{copied['copies_among_held_out']:.1%}"],
            ],
        ),
    ]
    shown, layout = {"data": test, "fdm": samples, "Gaussian fit": gaussian}, model.layout
    report.figures = [
        ("samples", "Held-out fields beside samples.", figures.side_by_side(shown, layout)),
        ("spectra", "Power spectra about the held-out mean.", figures.spectra(shown, layout)),
        ("moments", "Pointwise mean and standard deviation.", figures.moments(shown, layout)),
    ]
    return report
