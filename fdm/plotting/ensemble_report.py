"""The report on posteriors, from conditions or from simulated measurements of held-out fields."""

import numpy as np

from fdm.evaluation.ensembles import Calibration
from fdm.evaluation.uncertainty import against, standard_error
from fdm.model.model import Model
from fdm.plotting import ensemble_figures
from fdm.plotting.report import Report, Table, with_error

ROWS = {
    "relative_error": ("error of the mean, relative to the anomaly", ""),
    "mean_absolute_error": ("mean absolute error", ""),
    "mean_deviation": ("mean posterior deviation", ""),
    "crps": ("CRPS", ""),
    "spread_over_error": ("spread over error", "1"),
    "coverage_50": ("coverage of 50% intervals", "0.5"),
    "coverage_90": ("coverage of 90% intervals", "0.9"),
    "joint_coverage_90": ("90% coverage of projections, at the worst scale", "0.9"),
    "misfit": ("misfit, in units of the noise", "1"),
}
FLAGS = {
    "biased": "The ensembles are biased: their mean is offset from the truth.",
    "narrow": "The ensembles are too narrow: the error exceeds their spread.",
    "wide": "The ensembles are too wide: their spread exceeds the error.",
    "joint": "The ensembles' correlations are wrong: at some scale, their spread is off.",
}


def ensemble_report(model: Model, found: dict[str, Calibration]) -> Report:
    calibration, layout = found["fdm"], model.layout
    columns = {name: one.scores() for name, one in found.items()}
    scores = columns["fdm"]
    baselines = {name.lower(): one for name, one in columns.items() if name != "fdm"}
    report = Report(scores | baselines, [FLAGS[flag] for flag in scores["flags"]])
    if scores["undecided"]:
        names = " and ".join(scores["undecided"])
        report.findings.append(f"These cases do not settle the ensembles' {names}; more may.")
    report.findings = report.findings or ["No bias, wrong spread or wrong correlation was found."]
    if "gaussian" in baselines:
        gaps = np.subtract(found["Gaussian"].rows["crps"], calibration.rows["crps"])
        verdict = against(gaps.mean(), standard_error(gaps, calibration.stride))
        report.findings.append(f"By CRPS they are {verdict} the Gaussian posterior.")
    units = "the data's units" if layout.channels == 1 else "each channel's standard deviation"
    report.tables.append(
        Table(
            f"{scores['cases']} held-out cases, {scores['members']} members each",
            f"Means over cases with standard errors, in {units}. CRPS, spread and coverage are "
            "corrected for the ensemble's size. The Gaussian posterior is the best linear estimate "
            "with the covariance of its errors; the prior ignores what was measured.",
            ["", *columns, "ideal"],
            [
                [
                    label,
                    *(with_error(one, key) if key in one else "" for one in columns.values()),
                    ideal,
                ]
                for key, (label, ideal) in ROWS.items()
                if key in scores
            ],
        )
    )
    measured = "misfit" in scores
    if len(layout.axes) > 1:
        panels = ensemble_figures.cases(
            calibration.cases, layout, "observed" if measured else "condition", measured
        )
        caption = (
            "One case in a row. Truth, mean and draws share a scale, as do error and deviation."
        )
        report.figures.append(("cases", caption, panels))
    report.figures += [
        (
            "profiles",
            "Credible bands through the middle of each case.",
            ensemble_figures.profiles(calibration.cases, layout),
        ),
        (
            "ranks",
            "A U shape is too narrow, a dome too wide, a slope biased.",
            ensemble_figures.ranks(scores["rank_histogram"]),
        ),
    ]
    return report
