"""The 25-component benchmark of Cardoso et al., "Monte Carlo guided diffusion for Bayesian linear
inverse problems", with the exact steering. Writes one JSON file and one table for each dimension.
"""

import itertools
import json
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import torch
from azula.guidance.mmps import MMPSDenoiser
from azula.linalg.covariance import IsotropicCovariance
from azula.sample import DDPMSampler
from jsonargparse import auto_cli
from peers import AzulaDenoiser, Counted, dps
from torch import Tensor

from fdm.diffusion.mixture import GaussianMixture
from fdm.diffusion.process import Process
from fdm.diffusion.schedule import Schedule
from fdm.evaluation.distances import sliced_wasserstein
from fdm.plotting import figures
from fdm.posterior.linear import LinearPosterior
from fdm.posterior.measurement import Measurement
from fdm.posterior.paths import Source
from fdm.posterior.solve import STEPS
from fdm.posterior.tilt import Tilt, tilted_langevin, transport
from fdm.sampling.integrators import integrate
from fdm.sampling.noise import Noise
from fdm.sampling.sampler import Sampler

ROWS, NOISES = (1, 2, 4), (0.1, 1.0, 3.0)
PEER_STEPS = 128
TUNING = 1000  # the first seed of the problems that peers are tuned on


class Problem:
    def __init__(self, d: int, rows: int, sigma: float, seed: int) -> None:
        rng = np.random.default_rng([d, rows, round(100 * sigma), seed])
        means = np.tile(8.0 * np.array([*itertools.product(range(-2, 3), repeat=2)]), d // 2)
        weights = rng.standard_normal(25) ** 2
        weights /= weights.sum()
        left, _, right = np.linalg.svd(rng.standard_normal((rows, d)), full_matrices=False)
        matrix = left * rng.random(rows) @ right / sigma
        values = matrix @ (rng.choice(means, p=weights) + rng.standard_normal(d))
        values += rng.standard_normal(rows)
        self.means, self.weights, self.matrix, self.values = map(
            torch.tensor, (means, weights, matrix, values)
        )
        self.seed, self.rng, self.d = seed, rng, d

        centre = self.weights @ self.means
        scatter = self.weights.sqrt()[:, None] * (self.means - centre)
        self.factors = scatter.svd().U[:, :2].T @ scatter
        self.process = Process(
            torch.ones(1, d),
            gamma=0,
            schedule=Schedule(kind="constant", beta=20),
            mean=centre.float()[None],
            variance=1 + scatter.square().sum(0).float()[None],
        )
        prior = GaussianMixture(self.weights, self.means.float()[:, None], torch.ones(25, 1, d))
        self.steering = Counted(prior.steering(self.process))
        self.measurement = Measurement(lambda x: x @ self.matrix.T, d, self.values)

    def exact(self, count: int) -> Tensor:
        """Pick a component by its evidence, then condition a draw from it."""
        precision = (torch.eye(len(self.values)) + self.matrix @ self.matrix.T).inverse()
        residual = self.values - self.means @ self.matrix.T
        weights = (self.weights.log() - (residual @ precision * residual).sum(1) / 2).softmax(0)
        x = self.means[self.rng.choice(25, count, p=weights.numpy())]
        x = x + torch.from_numpy(self.rng.standard_normal(x.shape))
        errors = torch.from_numpy(self.rng.standard_normal((count, len(self.values))))
        return x + (self.values - x @ self.matrix.T - errors) @ precision @ self.matrix

    def noise(self, count: int) -> Noise:
        return Noise([[self.seed]], rows=count)

    def fdm(self, count: int, _: float, method: str = "auto") -> Tensor:
        source = Source(
            self.process, self.steering, lambda noise: noise.normal((1, self.d)), self.factors
        )
        posterior = LinearPosterior(source, self.measurement, STEPS, method)
        return posterior.draw(self.values, self.seed, range(count))[0]

    def langevin(self, count: int, step: float, fraction: float) -> Tensor:
        """It starts from prior samples. A tiny `fraction` of tau* is Langevin with no tilt."""
        process, noise = self.process, self.noise(count)
        tilt = Tilt(process, self.factors, self.measurement, fraction)
        before, after = tilt.clocks(32)
        z = integrate(process, self.steering, noise.normal((1, self.d)), before, noise)
        z = tilted_langevin(
            process, tilt, self.steering, self.values, z, 2 * PEER_STEPS - 32, noise, step
        )
        return transport(process, self.steering, z, after, noise)

    def dps(self, count: int, weight: float) -> Tensor:
        def residual(x: Tensor) -> Tensor:
            return (self.values - self.measurement(x[:, 0].double())) / self.matrix.norm()

        clocks = Sampler(steps=PEER_STEPS).clocks(self.process)
        return dps(self.process, self.steering, residual, clocks, self.noise(count), weight)

    def mmps(self, count: int, iterations: float) -> Tensor:
        torch.manual_seed(self.seed)
        matrix, unit = self.matrix.float(), IsotropicCovariance(torch.tensor(1.0))
        denoiser = AzulaDenoiser(self.process, self.steering)
        guided = MMPSDenoiser(
            denoiser,
            self.values.float(),
            lambda x: x @ matrix.T,
            unit,
            iterations=min(int(iterations), len(matrix)),
        )
        return DDPMSampler(guided, steps=STEPS, silent=True)(torch.randn(count, self.d))

    def score(self, sampler: Callable, count: int, setting: float) -> tuple[float, float]:
        """The distance to exact samples, and the passes through the steering for each sample."""
        self.steering.passes = 0
        samples = sampler(self, count, setting).flatten(1).double().nan_to_num(1e3).clamp(-1e3, 1e3)
        distances = [sliced_wasserstein(samples, self.exact(count), k) for k in range(2)]
        return float(np.mean(distances)), self.steering.passes / count


METHODS: dict[str, tuple[Callable, tuple[float, ...]]] = {
    "fdm": (Problem.fdm, (0,)),
    "fdm, chains": (partial(Problem.fdm, method="chains"), (0,)),
    "tilted Langevin": (partial(Problem.langevin, fraction=0.9), (0.05, 0.2, 0.8)),
    "Langevin": (partial(Problem.langevin, fraction=1e-4), (0.05, 0.2, 0.8)),
    "DPS": (Problem.dps, (0.01, 0.03, 0.1, 0.3, 1)),
    "MMPS": (Problem.mmps, (1, 4)),
}


def tune(d: int, sampler: Callable, settings: tuple[float, ...]) -> dict[float, float]:
    """The best setting for each noise level, on other problems than those reported."""
    best = {}
    for sigma in NOISES:
        problems = [Problem(d, rows, sigma, TUNING) for rows in ROWS] if len(settings) > 1 else []
        best[sigma] = min(settings, key=lambda s: sum(p.score(sampler, 64, s)[0] for p in problems))
    return best


def run(d: int, problems: int, peer_problems: int, samples: int, methods: list[str]) -> list[dict]:
    tuned, results = {name: tune(d, *METHODS[name]) for name in methods}, []
    for rows, sigma, seed in itertools.product(ROWS, NOISES, range(problems)):
        problem = Problem(d, rows, sigma, seed)
        floors = [
            sliced_wasserstein(problem.exact(samples), problem.exact(samples), k) for k in range(6)
        ]
        snr = float(torch.linalg.matrix_norm(problem.matrix, 2)) ** 2
        result = {"rows": rows, "noise": sigma, "snr": snr, "floor": [np.mean(floors), 0]}
        for name in methods if seed < peer_problems else methods[:1]:
            result[name] = problem.score(METHODS[name][0], samples, tuned[name][sigma])
        results.append(result)
    print("Tuned settings:", tuned)
    return results


def tabulate(d: int, results: list[dict]) -> None:
    for name in "floor", *METHODS:
        if found := np.array([result[name] for result in results if name in result]).T.tolist():
            mean, error = np.mean(found[0]), np.std(found[0], ddof=1) / len(found[0]) ** 0.5
            print(f"d = {d}, {name}: {mean:.2f} +- {error:.2f}, {np.mean(found[1]):.0f} passes")
    for (rows, sigma), name in itertools.product(
        itertools.product(ROWS, NOISES), list(METHODS)[2:]
    ):
        cell = [r for r in results if (r["rows"], r["noise"]) == (rows, sigma) and name in r]
        gaps = np.array([result["fdm"][0] - result[name][0] for result in cell])
        if len(gaps) > 1 and gaps.mean() > (error := gaps.std(ddof=1) / len(gaps) ** 0.5):
            print(
                f"  {name} leads at {rows} rows, noise {sigma}: by {gaps.mean():.3f} +- {error:.3f}"
            )


def plot(folder: Path) -> None:
    files = sorted(folder.glob("d*.json"), key=lambda path: int(path.stem[1:]))
    figure, grid = figures.panels(1, len(files), 4, 3.4)
    for axes, file in zip(grid[0], files, strict=True):
        results = sorted(json.loads(file.read_text()), key=lambda result: result["snr"])
        for name in "floor", *METHODS:
            found = np.array([(np.log(r["snr"]), r[name][0]) for r in results if name in r])
            if len(found):
                x, y = np.transpose([part.mean(0) for part in np.array_split(found, 6)])
                axes.loglog(np.exp(x), y, "k--" if name == "floor" else "o-", label=name)
        axes.set(title=f"d = {file.stem[1:]}", xlabel="signal-to-noise ratio |A|² / σ²")
    grid[0, 0].set_ylabel("sliced Wasserstein distance")
    figure.legend(*grid[0, 0].get_legend_handles_labels(), loc="outside right")
    figures.save(figure, folder / "posterior-mixture.png")


def main(
    dimensions: tuple[int, ...] = (8, 80, 800),
    problems: int = 10,
    peer_problems: int = 10,
    samples: int = 512,
    methods: tuple[str, ...] = tuple(METHODS),
    out: Path = Path("runs/posterior-mixture"),
) -> None:
    out.mkdir(parents=True, exist_ok=True)
    for d in dimensions:
        results = run(d, problems, peer_problems, samples, list(methods))
        (out / f"d{d}.json").write_text(json.dumps(results))
        tabulate(d, results)
    plot(out)


if __name__ == "__main__":
    auto_cli(main)
