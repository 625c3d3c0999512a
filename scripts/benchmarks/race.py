"""fdm's defaults against azula's and diffusers' tuned models, in training and in sampling time."""

import json
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

import fdm
from benchmarks import problems
from benchmarks.cells import QUIET, row
from benchmarks.inverse import stored
from benchmarks.legibility import frechet
from benchmarks.timing import clock
from fdm.data.mnist import MD5, MnistSdf, cached_distances, read_idx
from fdm.diffusion.basis import Basis
from fdm.evaluation.distances import energy_terms
from fdm.evaluation.features import SIZE, TimmFeatures, masks
from fdm.evaluation.samples import Summaries
from fdm.plotting import figures
from fdm.training.devices import has_fast_bf16

Name = Literal["digits", "darcy", "flow"]

SAMPLES = 500
SPLITS = [5000, 6500, 8000, 9500]  # where training, validation, test and the floor's examples end
RATES, WIDTHS = (1e-3, 3e-3, 1e-2), (8, 16, 24)
STEPS, TUNING_STEPS = (2, 4, 8, 16, 32), 16
TUNING_SEED = 100
MARGIN = 0.95  # of its time that a fit is planned to take


def examples(name: Name, root: Path | None, out: Path) -> np.ndarray:
    if name == "digits":
        return cached_distances(read_idx(MnistSdf(root=root).find(next(iter(MD5)))))[: SPLITS[-1]]
    if name == "darcy":
        return np.stack([*problems.darcy_pairs(SPLITS[-1], 3).values()], 1)
    path = stored(out / "flow.npy", partial(problems.vorticities, SPLITS[-1], 3))
    return np.load(path)[:, None].astype("f4")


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


class Race:
    def __init__(self, name: Name, fields: np.ndarray, seconds: float, out: Path) -> None:
        self.train, validation, test, others, _ = np.split(np.array(fields), SPLITS)
        self.tuning, self.test = (Judge(name, self.train, one) for one in (validation, test))
        self.name, self.seconds, self.out, self.rows = name, seconds, out, []
        for part in np.split(others, len(others) // SAMPLES):
            self.record({"tool": "floor", "curve": None} | self.test(part))

    def record(self, found: dict) -> None:
        row(self.name, *found.values())
        self.rows.append(found)

    def measure(self, model: Any, labels: dict, **options: Any) -> np.ndarray:
        samples, taken = timed(partial(model.sample, SAMPLES, seed=0, **options))
        self.record(labels | options | {"sampling": taken} | self.test(samples))
        return samples

    def sampling_curve(self, model: Any, labels: dict, choices: dict[int, dict]) -> None:
        for steps, options in choices.items():
            samples = self.measure(model, labels | {"curve": "sampling"}, steps=steps, **options)
            if steps == TUNING_STEPS:
                self.rows.append(self.rows[-1] | {"curve": "training"})
        np.save(self.out / f"{self.name}-{labels['tool']}.npy", samples[:16])

    def ours(self) -> None:
        """Fits for a quarter of the peers' time, for less, and for more until they are beaten."""
        best = min(one["distance"] for one in self.rows if one["tool"] != "floor")
        options = QUIET | {"channel_axis": 1, "periodic": [2, 3] if self.name == "flow" else []}
        fit = partial(fdm.fit, self.train, **options)
        start, longer = [timed(partial(fit, max_steps=n))[1] for n in (1, 1, 41)][1:]  # one imports
        for share in 1 / 16, 1 / 8, 1 / 4, 1 / 2, 1:
            if share > 1 / 4 and any(
                x["distance"] <= best for x in self.rows if x["tool"] == "fdm"
            ):
                break
            steps = max(1, int(40 * (MARGIN * share * self.seconds - start) / (longer - start)))
            model, taken = timed(partial(fit, max_steps=steps))
            labels = {"tool": "fdm", "training": taken, "updates": steps}
            fast = {"bf16": has_fast_bf16(model.device)}
            if share == 1 / 4:
                self.sampling_curve(model, labels, dict.fromkeys(STEPS, fast))
            else:
                self.measure(model, labels | {"curve": "training"}, steps=TUNING_STEPS, **fast)

    def peer(self, kind: Any) -> None:
        """An eighth of the time picks the rate, a quarter the width, and all of it the sampler."""
        tool, sampler = kind.__name__.lower(), {"integrator": "multistep"}

        def trained(share: float, rate: float, width: int) -> tuple[Any, dict]:
            model = kind(self.train, self.name == "flow", share * self.seconds, rate, width)
            labels = {"tool": tool, "training": share * self.seconds, "updates": model.steps}
            return model, labels | {"rate": rate, "width": width}

        def score(entry: tuple[Any, dict], steps: int = TUNING_STEPS, **options: str) -> float:
            options = sampler | options
            samples = entry[0].sample(SAMPLES // 2, seed=TUNING_SEED, steps=steps, **options)
            found = self.tuning(samples)["distance"]
            row("try", *entry[1].values(), steps, *options.values(), found)
            return found

        def best_sampler(entry: tuple[Any, dict], steps: int) -> dict:
            chosen = min(kind.SAMPLERS, key=lambda one: score(entry, steps, integrator=one))
            return {"integrator": chosen}

        short = min((trained(1 / 8, rate, WIDTHS[1]) for rate in RATES), key=score)
        middle = min((trained(1 / 4, short[1]["rate"], width) for width in WIDTHS), key=score)
        final = trained(1, middle[1]["rate"], middle[1]["width"])
        few, many = best_sampler(final, 4), best_sampler(final, TUNING_STEPS)
        for model, labels in short, middle:
            self.measure(model, labels | {"curve": "training"}, steps=TUNING_STEPS, **sampler)
        self.sampling_curve(*final, {n: few if n < 8 else many for n in STEPS})


def plot(out: Path) -> None:
    found = {path.stem: json.loads(path.read_text()) for path in sorted(out.glob("*.json"))}
    figure, grid = figures.panels(2, len(found), 3.6, 2.8)
    for column, (name, rows) in zip(grid.T, found.items(), strict=True):
        floor = np.mean([one["distance"] for one in rows if one["tool"] == "floor"])
        for axes, curve in zip(column, ("training", "sampling"), strict=True):
            for tool in "fdm", "azula", "diffusers":
                own = [one for one in rows if (one["tool"], one["curve"]) == (tool, curve)]
                axes.loglog(
                    *zip(*[(one[curve], one["distance"]) for one in own], strict=True),
                    "o-",
                    label=tool,
                )
            axes.axhline(floor, color="black", linestyle=":", label="floor")
            axes.set(xlabel=f"seconds of {curve}", ylabel="ResNet-18 distance")
        column[0].set_title(name)
    grid[0, 0].legend()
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
        (out / f"{name}.json").write_text(json.dumps(contest.rows))
    plot(out)
