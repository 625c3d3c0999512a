"""fdm against azula's and diffusers' own models, in training and in sampling time."""

import json
import math
import sys
from collections.abc import Callable
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from matplotlib.ticker import LogLocator, NullLocator
from torch import Tensor

import fdm
from benchmarks import problems
from benchmarks.cells import QUIET, row
from benchmarks.inverse import stored
from benchmarks.legibility import frechet
from benchmarks.timing import GPU, clock
from fdm.data.mnist import MD5, MnistSdf, cached_distances, read_idx
from fdm.diffusion.basis import Basis
from fdm.evaluation.distances import energy_terms
from fdm.evaluation.features import SIZE, TimmFeatures, masks
from fdm.evaluation.samples import Summaries
from fdm.plotting import figures
from fdm.training.devices import has_fast_bf16

Name = Literal["digits", "darcy", "flow"]
Entry = tuple[Any, dict]  # a trained model, and its labels

SAMPLES = 500
SPLITS = [5000, 6500, 8000, 9500]  # where training, validation, test and the floor's examples end
RATES, WIDTHS = (1e-3, 3e-3, 1e-2), (8, 16, 24)
STEPS, TUNING_STEPS = (2, 4, 8, 16, 32), 16
TUNING_SEED = 100
PILOT = 1000 if GPU else 20  # steps that time a fit
MARGIN = 0.92  # the share of its time that it plans for


def examples(name: Name, root: Path | None, out: Path) -> np.ndarray:
    if name == "digits":
        return cached_distances(read_idx(MnistSdf(root=root).find(next(iter(MD5)))))[: SPLITS[-1]]
    if name == "darcy":
        return np.stack([*problems.darcy_pairs(SPLITS[-1], 3).values()], 1)
    path = stored(out / "flow.npy", partial(problems.vorticities, SPLITS[-1], 3))
    paths = np.stack(np.split(np.load(path).astype("f4"), 20), 1)  # none may straddle a split
    return paths.reshape(-1, 1, *paths.shape[2:])


class Judge:
    """The Frechet distance of pictures in ResNet-18, and the energy distance of `fdm evaluate`."""

    def __init__(self, name: Name, train: np.ndarray, reference: np.ndarray) -> None:
        self.name, self.network = name, TimmFeatures("resnet18", None).eval()
        self.scale, self.mean = torch.std_mean(torch.tensor(train), (0, 2, 3), keepdim=True)
        self.basis = Basis(("fourier" if name == "flow" else "cosine",) * 2)
        self.summaries = Summaries(self.basis, self.basis.analyze(self.standard(train)))
        self.reference = self.features(reference)

    def standard(self, fields: np.ndarray) -> Tensor:
        return (torch.tensor(fields).float() - self.mean) / self.scale

    def pictures(self, fields: np.ndarray) -> Tensor:
        """Digits are masks. Elsewhere a channel is a colour, which spans six deviations."""
        if self.name == "digits":
            return masks(fields)
        x = torch.nn.functional.interpolate(self.standard(fields), SIZE, mode="bilinear")
        return (127.5 + 42.5 * x).clamp(0, 255).repeat(1, 3, 1, 1)[:, :3]

    @torch.no_grad()
    def features(self, fields: np.ndarray) -> tuple[Tensor, Tensor]:
        seen = torch.cat([*map(self.network, self.pictures(fields).split(50))])
        return seen, self.summaries(self.basis.analyze(self.standard(fields)))

    def __call__(self, fields: np.ndarray) -> dict[str, float]:
        seen, summaries = self.features(fields.reshape(len(fields), -1, *fields.shape[-2:]))
        energy = sum(float(term.mean()) for term in energy_terms(summaries, self.reference[1]))
        return {"distance": frechet(seen, self.reference[0]), "energy": energy}


def timed(work: Callable[[], Any]) -> tuple[Any, float]:
    began = clock()
    return work(), clock() - began


class Fdm:
    """`fdm.fit`, for as many steps as two short fits say will take `seconds`."""

    def __init__(
        self, fields: np.ndarray, periodic: bool, seconds: float, rate: float = 0, width: int = 0
    ) -> None:
        options = QUIET | {"channel_axis": 1, "periodic": [2, 3] * periodic}
        tuned = {"learning_rate": rate, "network_args": {"width": width}} if rate else {}

        def fit(max_steps: int) -> fdm.Model:
            with redirect_stdout(sys.stderr):
                return fdm.fit(fields, max_steps=max_steps, **options, **tuned)

        start, longer = (timed(partial(fit, max_steps=steps))[1] for steps in (1, 1 + PILOT))
        assert start < min(longer, MARGIN * seconds), (
            "the fit cannot be timed; give it more seconds"
        )
        self.steps = math.ceil(PILOT * (MARGIN * seconds - start) / (longer - start))
        model, self.seconds = timed(partial(fit, max_steps=self.steps))
        self.sample = partial(model.sample, bf16=has_fast_bf16(model.device))


class Race:
    """Every tool gets the same tries, which are scored on validation data."""

    def __init__(self, name: Name, fields: np.ndarray, seconds: float, out: Path) -> None:
        self.train, validation, test, others, _ = np.split(np.array(fields), SPLITS)
        self.tuning, self.test = (Judge(name, self.train, one) for one in (validation, test))
        self.name, self.seconds, self.out, self.rows = name, seconds, out, []
        for part in np.split(others, len(others) // SAMPLES):
            self.record({"tool": "floor", "curve": None} | self.test(part))

    def record(self, found: dict) -> None:
        row(self.name, *found.values())
        self.rows.append(found)

    def trained(self, kind: Any, share: float, **settings: float) -> Entry:
        model = kind(self.train, self.name == "flow", share * self.seconds, **settings)
        tool = kind.__name__.lower() + ", untuned" * (not settings)
        return model, {"tool": tool, "training": model.seconds, "updates": model.steps} | settings

    def score(self, entry: Entry, steps: int = TUNING_STEPS, **options: str) -> float:
        samples = entry[0].sample(SAMPLES // 2, seed=TUNING_SEED, steps=steps, **options)
        found = self.tuning(samples)["distance"]
        row("try", *entry[1].values(), steps, *options.values(), found)
        return found

    def measure(self, entry: Entry, curve: str, steps: int = TUNING_STEPS, **options: str) -> None:
        model, labels = entry[0], entry[1] | {"curve": curve, "steps": steps} | options
        samples, taken = timed(partial(model.sample, SAMPLES, seed=0, steps=steps, **options))
        self.record(labels | {"sampling": taken} | self.test(samples))
        np.save(self.out / f"{self.name}-{labels['tool']}.npy", samples[:16])
        if (curve, steps) == ("sampling", TUNING_STEPS):
            self.rows.append(self.rows[-1] | {"curve": "training"})

    def tuned(self, kind: Any) -> tuple[Entry, Entry]:
        """Fits for an eighth of the time pick the rate, and fits for a quarter the width."""
        fit = partial(self.trained, kind)
        short = min((fit(1 / 8, rate=rate, width=WIDTHS[1]) for rate in RATES), key=self.score)
        rate = short[1]["rate"]
        return short, min((fit(1 / 4, rate=rate, width=width) for width in WIDTHS), key=self.score)

    def peer(self, kind: Any) -> None:
        short, middle = self.tuned(kind)
        final = self.trained(kind, 1, rate=middle[1]["rate"], width=middle[1]["width"])
        few, many = (
            min(kind.choices(), key=lambda one, n=n: self.score(final, n, **one))
            for n in (4, TUNING_STEPS)
        )
        for entry in short, middle:
            self.measure(entry, "training", **many)
        for steps in STEPS:
            self.measure(final, "sampling", steps, **(few if steps < 8 else many))

    def ours(self) -> None:
        """fdm stops at a quarter of the time, and keeps its own choice of sampler."""
        fdm.fit(self.train[:64], channel_axis=1, max_steps=1, **QUIET)  # which imports
        short, final = self.tuned(Fdm)
        self.measure(short, "training")
        for steps in STEPS:
            self.measure(final, "sampling", steps)


def plot(out: Path) -> None:
    found = {path.stem: json.loads(path.read_text()) for path in sorted(out.glob("*.json"))}
    figure, grid = figures.panels(2, len(found), 3.6, 2.8)
    for column, (name, rows) in zip(grid.T, found.items(), strict=True):
        floor = np.mean([one["distance"] for one in rows if one["tool"] == "floor"])
        for axes, curve in zip(column, ("training", "sampling"), strict=True):
            for tool in "fdm", "azula", "diffusers", "fdm, untuned":
                own = [one for one in rows if (one["tool"], one["curve"]) == (tool, curve)]
                axes.loglog(
                    [one[curve] for one in own],
                    [one["distance"] for one in own],
                    "o-",
                    label=tool,
                )
            axes.axhline(floor, color="black", linestyle=":", label="floor")
            axes.set(xlabel=f"seconds of {curve}", ylabel="ResNet-18 distance")
            for axis in axes.xaxis, axes.yaxis:
                axis.set(major_locator=LogLocator(subs=(1, 2, 5)), minor_locator=NullLocator())
                axis.set_major_formatter("{x:g}")
        column[0].set_title(name)
    figure.legend(*grid[0, 0].get_legend_handles_labels(), loc="outside lower center", ncols=5)
    figures.save(figure, out / "race.png")


def race(
    names: tuple[Name, ...] = ("digits", "darcy", "flow"),
    root: Path | None = None,
    seconds: float = 300,
    out: Path = Path("runs/race"),
) -> None:
    """Quality against time, beside peers that train for `seconds`. It plots all of `out`."""
    from benchmarks.entrants import Azula, Diffusers

    out.mkdir(parents=True, exist_ok=True)
    for name in names:
        contest = Race(name, examples(name, root, out), seconds, out)
        contest.peer(Azula)
        contest.peer(Diffusers)
        contest.ours()
        contest.measure(contest.trained(Fdm, 1 / 4), "training")
        (out / f"{name}.json").write_text(json.dumps(contest.rows))
    plot(out)
