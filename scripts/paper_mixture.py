"""The paper's section 7.1: Table 1 with Figure 5, Figure 4, and Proposition 6.1."""

import sys
from contextlib import redirect_stdout
from pathlib import Path

import numpy as np
import torch
from jsonargparse import auto_cli
from torch import Tensor

import fdm
from fdm.cli import fit
from fdm.data.mixture import Mixture
from fdm.diffusion.mixture import GaussianMixture
from fdm.diffusion.process import Steering
from fdm.evaluation.distances import sliced_wasserstein
from fdm.model.model import Model
from fdm.plotting import figures
from fdm.sampling.integrators import integrate, power_grid, uniform_grid
from fdm.sampling.noise import Noise

OUT = Path("runs/paper/mixture")
PAPER = {name: f"configs/paper/mixture-{name.lower()}.yaml" for name in ("ND", "HND", "FCN", "FNS")}
SHORT = "--model.schedule.T=0.2"
ROWS = {
    **{f"{name}, T = 1": [f"--config={config}"] for name, config in PAPER.items()},
    **{f"{name}, T = 0.2": [f"--config={config}", SHORT] for name, config in PAPER.items()},
    "fdm, T = 1": ["--config=configs/mixture.yaml", "--data.size=20000"],
    "fdm, T = 0.2": ["--config=configs/mixture.yaml", "--data.size=20000", SHORT],
}
ROWS["FNS, T = 0.2"].append("--model.schedule.beta=16.02")  # the printed beta(1 - t)


def train(name: str, options: list[str], seed: int, steps: int) -> Model:
    run = OUT / f"{''.join(filter(str.isalnum, name))}-{steps}-{seed}"
    options = [
        *options,
        f"--seed_everything={seed}",
        f"--trainer.max_steps={steps}",
        "--preview.num=0",
    ]
    with redirect_stdout(sys.stderr):
        fit.main(
            [*options, f"--trainer.default_root_dir={run}", "--trainer.enable_progress_bar=false"]
        )
    return fdm.load(run).cpu()


def truth(model: Model) -> GaussianMixture:
    """The data's law in the model's whitened coordinates."""
    data, c = Mixture(dimension=model.layout.size), model.process.c
    means = (torch.stack([data.centre, -data.centre])[:, None] - model.space.mean) / c.sqrt()
    return GaussianMixture(
        torch.tensor([0.1, 0.9]), means.float(), (data.c / c).float().expand(2, 1, -1)
    )


def fields(model: Model, z: Tensor) -> np.ndarray:
    return model.space.decode(z, model.given(None), model.layout.grid).numpy()


def score(samples: np.ndarray) -> list[float]:
    """The distance, averaged over eight exact samples, the weight, and the spread of two modes."""
    data = Mixture()
    x, own = data.coefficients(samples).float(), data.scores(samples)
    exact = (data.coefficients(data.draw(len(x), 100 + k)).float() for k in range(8))
    distance = np.mean([sliced_wasserstein(x, y, k) for k, y in enumerate(exact)])
    return [distance, own["weight"], own["spread_lowest"], own["spread_highest"], own["stray"]]


def show(name: str, scores: list[list[float]]) -> None:
    mean, error = np.mean(scores, 0), np.std(scores, 0)[0] / max(1, len(scores) - 1) ** 0.5
    cells = [name, f"{mean[0]:.3f}" + f" ± {error:.3f}" * (len(scores) > 1), f"{mean[1]:.3f}"]
    print(
        "|",
        " | ".join([*cells, f"{mean[2]:.2f} to {mean[3]:.2f}", f"{mean[4]:.1%}"]),
        "|",
        flush=True,
    )


def table(samples: int = 5000, seeds: int = 3, steps: int = 6000) -> None:
    """Rows: distance, weight, spread within components over all modes, strays."""
    figure, grid = figures.panels(2, 5, 2.6, 2.1)
    places = [*grid[:, :4].flat, *grid[:, 4]]
    show("floor", [score(Mixture().draw(samples, 200 + seed)) for seed in range(8)])
    for axes, (name, options) in zip(places, ROWS.items(), strict=True):
        models = [train(name, options, seed, steps) for seed in range(seeds)]
        drawn = [model.sample(samples, seed=seed)[:, None] for seed, model in enumerate(models)]
        model = models[0]
        show(f"{name}, clock {model.process.tau_max:.4g}", [*map(score, drawn)])
        exact, noise = truth(model).steering(model.process), Noise([[0]], rows=samples)
        show(
            "  with the exact steering",
            [score(fields(model, model.sampler.draw(model.process, exact, model.start, noise)))],
        )
        axes.plot(model.layout.axes[0].coordinates, drawn[0][:50, 0].T, linewidth=0.5)
        axes.set(title=name, ylim=(-11, 11))
    figures.save(figure, OUT / "paper-mixture.png")


def steering_error(model: Model, steering: Steering, clocks: list[float], weights: Tensor) -> float:
    """The mean over `clocks` of the weighted squared error of r = u F / sig."""
    process, law, noise, errors = model.process, truth(model), Noise([[1]], rows=128), []
    for tau in clocks:
        z = law.noised(process, tau).draw(noise.uniform(), noise.normal(process.c.shape))
        u, sig = process.scales(tau)
        error = u / sig * (steering(z, tau) - law.steering(process)(z, tau))
        errors.append(float((weights * error**2).sum() / len(z)))
    return float(np.mean(errors))


def dimension(sizes: tuple[int, ...] = (50, 150, 500), seeds: int = 3, steps: int = 6000) -> None:
    """Each model's error in its own norm: Euclidean for ND, and that of L2 for the others."""
    figure, grid = figures.panels(1, len(PAPER), 2.8, 2.6)
    for axes, (name, config) in zip(grid[0], PAPER.items(), strict=True):
        errors = np.empty((len(sizes), seeds))
        for index, seed in np.ndindex(errors.shape):
            size = sizes[index]
            label = f"{name}, T = 1" + f", D = {size}" * (size != 500)
            model = train(label, [f"--config={config}", f"--data.dimension={size}"], seed, steps)
            weights = torch.ones(()) if name == "ND" else model.process.c
            clocks = uniform_grid(model.process, 250)[:-1]
            errors[index, seed] = steering_error(model, model.steering.bind(), clocks, weights)
        cells = [f"{row.mean():.3g} ({row.min():.2g} to {row.max():.2g})" for row in errors]
        print("|", " | ".join([name, *cells]), "|", flush=True)
        axes.plot(sizes, errors, ".", color="gray")
        axes.plot(sizes, errors.mean(1))
        axes.set(title=name, xlabel="D", ylabel="steering error", ylim=(0, None))
    figures.save(figure, OUT / "paper-dimension.png")


def proposition(run: Path, samples: int = 2000) -> None:
    """Vary the start, the steering and the integrator alone. `run` has a clock of 20."""
    model = fdm.load(run).cpu()
    process, law, learned = model.process, truth(model), model.steering.bind()
    exact, top = law.steering(process), process.tau_max

    def sample(
        steering: Steering,
        clocks: list[float],
        reference: bool = False,
        integrator: str = "multistep",
    ) -> list:
        noise = Noise([[0]], rows=samples)
        z = noise.normal(process.c.shape)
        z = z if reference else law.noised(process, clocks[0]).draw(noise.uniform(), z)
        return [score(fields(model, integrate(process, steering, z, clocks, noise, integrator)))]

    def fine(start: float, steps: int = 96) -> list[float]:
        return [*power_grid(process, start, process.tau_min, steps - 1), 0.0]

    show("all exact", sample(exact, fine(top)))
    for tau in 16, 12, 8:
        means = law.noised(process, tau).means * process.c.sqrt()
        size = float(law.weights @ means.flatten(1).square().sum(1)) ** 0.5
        show(
            f"start: reference at clock {tau}, error at most {size:.2g}",
            sample(exact, fine(tau), True),
        )
    for factor in 1, 4, 16:

        def mixed(z: Tensor, tau: float, factor: float = factor) -> Tensor:
            return torch.lerp(exact(z, tau), learned(z, tau), factor)

        size = (
            top * steering_error(model, mixed, np.linspace(0.1, top, 100).tolist(), process.c)
        ) ** 0.5
        show(
            f"steering: {factor} times the network's error, root loss {size:.2g}",
            sample(mixed, fine(top)),
        )
    for steps in 8, 16, 32:
        show(f"integrator: multistep, {steps} steps", sample(exact, fine(top, steps)))
    for steps in 32, 250:
        show(
            f"integrator: Euler, {steps} steps",
            sample(exact, uniform_grid(process, steps), integrator="euler"),
        )


if __name__ == "__main__":
    auto_cli([table, dimension, proposition])
