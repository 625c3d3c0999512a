import numpy as np
import pytest
import torch
from helpers import noise, smooth_fields, succeed
from hypothesis import given
from hypothesis import strategies as st
from scipy import linalg, stats
from scipy.spatial.distance import cdist, pdist

import fdm
from fdm.diffusion.basis import Basis
from fdm.evaluation import features
from fdm.evaluation.distances import energy_terms, energy_test, sliced_wasserstein, wasserstein
from fdm.evaluation.ensembles import Calibration
from fdm.evaluation.samples import Encoder, Summaries, compare, gaussian_fit, memorisation
from fdm.evaluation.uncertainty import standard_error
from fdm.plotting.feature_report import FeatureScore
from fdm.plotting.report import Report
from fdm.space.axis import Axis
from fdm.space.layout import Layout


@given(st.integers(1, 9), st.integers(1, 9))
def test_wasserstein_for_unequal_counts(first, second):
    a, b = noise(first).normal([1]), noise(second, 1).normal([1])
    gaps = np.sort(a[:, 0].numpy().repeat(second)) - np.sort(b[:, 0].numpy().repeat(first))
    assert wasserstein(a, b) == pytest.approx(np.sqrt(np.mean(gaps**2)))


def test_a_shift_has_sliced_distance_of_its_length_over_root_dimension():
    a = noise(50).normal([16])
    assert sliced_wasserstein(a, a + 3) == pytest.approx(3, rel=0.15)


def test_the_energy_distance_its_error_and_its_test():
    values, errors, rejections = [], [], 0
    for seed in range(150):
        a, b = noise(60, seed).normal([3]), noise(40, 1000 + seed).normal([3])
        rejections += energy_test(a, b) <= 0.1
        terms = energy_terms(a, b := b + 0.7)
        values.append(float(terms[0].mean() + terms[1].mean()))
        errors.append(float(sum(term.var() / len(term) for term in terms)) ** 0.5)
    assert values[-1] == pytest.approx(2 * cdist(a, b).mean() - pdist(a).mean() - pdist(b).mean())
    assert np.mean(errors) == pytest.approx(np.std(values), rel=0.25)
    assert 5 <= rejections <= 27 and energy_test(a, b) < 0.05


def test_a_gaussian_fit_loses_only_on_data_that_is_not_gaussian(run):
    model = fdm.load(run)
    for power, beaten in (1, False), (3, True):
        train, test, fresh = (
            smooth_fields(300, (13, 18), seed)[:, None] ** power for seed in range(3)
        )
        scores = compare(
            Encoder(model.space, model.layout, train),
            {"fdm": fresh, "Gaussian fit": gaussian_fit(train, 300)},
            test,
            train,
        )
        assert (scores["advantage"]["energy"] > 3 * scores["advantage"]["energy_error"]) == beaten


def test_copies_are_noticed(run):
    model = fdm.load(run)
    train, test, fresh = (smooth_fields(200, (13, 18), seed)[:, None] for seed in range(3))
    space = Encoder(model.space, model.layout, train)
    honest, copied = (memorisation(space, x, test, train) for x in (fresh, train + 0.05 * fresh))
    assert honest["distance_ratio"] == pytest.approx(1, abs=0.1) and honest["copies"] == 0
    assert copied["distance_ratio"] < 0.2 and copied["copies"] > 0.9


def calibrated(shift=0.0, width=1.0, members=16, parts=3):
    rng, calibration = np.random.default_rng(0), Calibration()
    for _ in range(40):
        ensemble = shift + width * rng.standard_normal((members, 1, 200))
        calibration.add(rng.standard_normal((1, 200)), np.array_split(ensemble, parts))
    return calibration.scores()


def test_exact_ensembles_get_the_exact_scores_whatever_their_size():
    scores = calibrated()
    for name, exact in {
        "crps": np.pi**-0.5,
        "spread_over_error": 1,
        "coverage_50": 0.5,
        "coverage_90": 0.9,
    }.items():
        assert abs(scores[name] - exact) < 4 * scores[f"{name}_error"] < 0.04
    assert scores["flags"] == [] and scores["crps"] == pytest.approx(calibrated(parts=1)["crps"])


def test_biased_narrow_and_wide_ensembles_are_flagged():
    assert calibrated(shift=0.4)["flags"] == ["biased"]
    assert calibrated(width=1.5)["flags"] == ["wide", "joint"]
    narrow = calibrated(width=0.7, members=200)
    assert narrow["flags"] == ["narrow", "joint"]
    assert narrow["coverage_90"] == pytest.approx(2 * stats.norm.cdf(0.7 * 1.645) - 1, abs=0.02)


def test_right_marginals_with_wrong_correlations_are_flagged():
    """Shuffling the members in each cell, or each channel, changes no pointwise score."""
    rng, found = np.random.default_rng(0), [Calibration() for _ in range(3)]
    for case in range(32):
        truth, *members = smooth_fields(17, (12, 12), case)[:, None] + 0.1 * rng.standard_normal(
            (17, 2, 12, 12)
        )
        members = np.array(members)
        apart = np.stack([members[:, 0], members[::-1, 1]], 1)
        for calibration, one in zip(
            found, (members, rng.permuted(members, axis=0), apart), strict=True
        ):
            calibration.add(truth, [one])
    right, *wrong = (calibration.scores() for calibration in found)
    assert right["flags"] == []
    for scores in wrong:
        assert scores["flags"] == ["joint"] and scores["coverage_90"] == right["coverage_90"]


@pytest.fixture
def weights(tmp_path):
    import timm

    torch.manual_seed(0)
    untrained = timm.create_model("resnet18", zero_init_last=False)
    torch.save(untrained.state_dict(), tmp_path / "weights.pth")
    return tmp_path / "weights.pth"


def test_the_floor_of_a_feature_distance_is_set_against_as_many_samples(weights):
    """200 fields seem far better than the first 20 of them."""
    samples, train = (smooth_fields(n, (8, 8), n)[:, None] for n in (200, 300))
    report = Report({})
    FeatureScore("resnet18", weights, train).add(report, samples, samples[:20])
    scores = report.metrics["resnet18_distance"]
    assert (scores["samples"], scores["floor_samples"]) == (200, 20)
    assert scores["distance"] < 0.5 * scores["floor"]
    assert scores["distance_at_floor_samples"] == pytest.approx(scores["floor"], rel=1e-3)


def test_the_feature_distance_is_the_frechet_formula(weights):
    a, b = smooth_fields(300, (8, 8))[:, None], smooth_fields(300, (8, 8), 1)[:, None] + 0.2
    distance = features.FeatureDistance("resnet18", [a], weights)
    x, y = (
        distance.metric.inception(features.masks(one)).detach().double().numpy() for one in (a, b)
    )
    first, second = np.cov(x.T), np.cov(y.T)
    root = np.sqrt(linalg.eigvals(first @ second)).real.sum()
    expected = np.sum((x.mean(0) - y.mean(0)) ** 2) + np.trace(first + second) - 2 * root
    assert distance(b) == pytest.approx(expected, rel=1e-2)


def test_weights_of_another_network_are_refused(weights):
    import timm

    whole = torch.load(weights)
    deeper, prefixed = (
        timm.create_model("resnet34").state_dict(),
        {"net." + k: whole[k] for k in whole},
    )
    for other in deeper, prefixed, dict([*whole.items()][:20]):
        torch.save(other, weights)
        with pytest.raises(fdm.FdmError, match=r"weights\.pth \(it lacks"):
            features.FeatureDistance("resnet18", [], weights)


def test_fid_takes_its_weights_from_a_file(tmp_path):
    from torch_fidelity.feature_extractor_inceptionv3 import FeatureExtractorInceptionV3

    with pytest.MonkeyPatch.context() as patch:  # to get an untrained network of the right shape
        patch.setattr(torch, "load", lambda *_, **__: {})
        patch.setattr(FeatureExtractorInceptionV3, "load_state_dict", lambda *_: None)
        blank = FeatureExtractorInceptionV3(
            "inception", ["2048"], feature_extractor_weights_path="none"
        )
    torch.save(blank.state_dict(), tmp_path / "weights.pth")
    fields = smooth_fields(2, (8, 8))[:, None]
    metric = features.FeatureDistance("fid", [fields], tmp_path / "weights.pth").metric
    torch.testing.assert_close(
        metric.real_features_sum,
        blank(features.masks(fields))[0].double().sum(0),
        rtol=1e-3,
        atol=0,
    )
    with pytest.raises(fdm.FdmError, match="`weights`"):
        features.FeatureDistance("fid", [], tmp_path / "missing.pth")


def test_a_shifted_test_file_is_not_mistaken_for_memorisation(run, fields_file, tmp_path, capsys):
    np.save(tmp_path / "later.npy", np.load(fields_file)[:40] + 10)
    succeed(
        "evaluate", run, f"--data.test_path={tmp_path / 'later.npy'}", "--num=40", "--out", tmp_path
    )
    printed = capsys.readouterr().out
    assert "not copies" in printed and "differ from the training set" in printed


def test_the_two_sample_test_raises_false_alarms_at_its_rate(run):
    """Few examples of many summaries, which whitening on one side alone would tell apart."""
    model, found = fdm.load(run), []
    for seed in range(40):
        train, test = np.split(smooth_fields(51, (13, 18), seed)[:, None], [42])
        sets, encode = (
            dict.fromkeys(["fdm", "Gaussian fit", "floor"], train),
            Encoder(model.space, model.layout, train),
        )
        scores = compare(encode, sets, test, train[21:])
        found.append(scores["floor"]["p_value"])
    assert stats.kstest(found, "uniform").pvalue > 0.01


def test_more_cases_settle_a_verdict_and_never_reverse_it():
    rng, calibration, said = np.random.default_rng(0), Calibration(), []
    for case in range(200):
        shared = rng.standard_normal((9, 1, 1)) + 0.3 * rng.standard_normal((9, 1, 20))
        calibration.add(shared[0], [0.6 * shared[1:]])
        if case > 2:
            scores = calibration.scores()
            said.append("open" if "spread" in scores["undecided"] else "narrow" in scores["flags"])
    assert said[0] == "open" and said[-1] is True and False not in said


def test_a_series_has_the_error_of_its_blocks():
    series = np.random.default_rng(0).standard_normal((400, 40)).repeat(5, 1)
    found = [np.mean([standard_error(one, stride) for one in series]) for stride in (1, 15)]
    assert found[1] == pytest.approx(40**-0.5, rel=0.12) and found[0] < found[1] / 2


def test_scores_go_by_area_and_errors_by_the_anomaly():
    layout = Layout(axes=[Axis(size=6, name="lat", coordinates=[*range(-75, 90, 30)])])
    calibration, truth = Calibration(areas=layout.areas(), centre=280), np.full((1, 6), 282.0)
    for _ in range(2):
        calibration.add(truth, [np.tile(truth + (np.arange(6) == 5), (2, 1, 1))])
    cap = (1 - np.sin(np.pi / 3)) / 2
    assert calibration.scores()["mean_absolute_error"] == pytest.approx(cap)
    assert calibration.scores()["relative_error"] == pytest.approx(cap**0.5 / 2)


def test_a_negligible_error_does_not_condemn_samples_of_dealiased_fields():
    """Their finest octave has no skewness at all, so any would be a huge number of deviations."""
    torch.manual_seed(0)
    basis, kept = Basis(("fourier", "fourier")), torch.fft.fftfreq(32).abs() < 1 / 3
    x = torch.fft.ifft2(torch.fft.fft2(torch.randn(600, 1, 32, 32)) * kept * kept[:, None]).real
    x += 1e-5 * torch.randn_like(x)
    summaries = Summaries(basis, basis.analyze(x[:200]))

    def distance(error):
        sets = x[200:400] + error * torch.randn_like(x[:200]), x[400:]
        terms = energy_terms(*(summaries(basis.analyze(one)) for one in sets))
        return float(sum(term.mean() for term in terms))

    assert distance(1e-3) < 0.1 and distance(0.3) > 1
