"""Posteriors on inverse problems with learned priors, beside tuned peers on the same cases."""

import itertools
import time
import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

import fdm
from benchmarks import problems
from fdm.data import MnistSdf
from fdm.evaluation.ensembles import Calibration
from fdm.evaluation.posteriors import Measuring
from fdm.model.observation import Observation
from fdm.model.problem import Problem
from fdm.plotting import ensemble_figures, figures
from fdm.plotting.report import with_error
from fdm.sampling.noise import Noise
from fdm.space.layout import spread_out

TUNING_CASES, TUNING_MEMBERS = 6, 3
SETTINGS = {
    # DPS's step, as a multiple of 1 / |Jacobian|, and whether each mode's noise scales it.
    "DPS": [(1, False), *itertools.product((10, 30, 100, 300, 1000, 3000, 10000), [True])],
    "MMPS": [(1, "cg"), (1, "gmres"), (2, "gmres")],
    "EKI": [(256, 8), (512, 4), (1024, 2)],  # members and iterations: 2,048 calls
}


@dataclass(kw_only=True)
class Task:
    """`fields` are (case, channel, *grid): those for tuning, and then the test cases."""

    model: fdm.Model
    fields: np.ndarray
    noise: Any
    operator: Any = None
    mask: Any = None
    cases: int = 32
    members: int = 8
    options: tuple = ()


def stored(path: Path, make: Callable[[], Any]) -> Path:
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        np.savez(path, **make()) if path.suffix == ".npz" else np.save(path, make().astype("f4"))
    return path


def darcy(route: str, out: Path) -> Task:
    pairs = problems.darcy_pairs
    path, unseen = stored(out / "darcy.npz", partial(pairs, 10000, 1)), pairs(100, 2)
    noise, fields = 0.01 * float(np.load(path)["u"].std()), np.stack([*unseen.values()], 1)
    if route == "joint":
        mask = np.zeros((2, problems.SIZE**2))
        mask[1, problems.SENSORS] = 1
        model = fdm.fit(path, key=["a", "u"], run=out / "darcy-joint")
        return Task(model=model, fields=fields, noise=noise, mask=mask.reshape(fields[0].shape))
    operator = problems.darcy_black_box if route == "box" else problems.darcy
    learned = {"operator": operator, "noise": noise} if route == "learned" else {}
    model = fdm.fit(path, key="a", run=out / ("darcy-learned" if learned else "darcy-a"), **learned)
    return Task(model=model, fields=fields[:, :1], noise=noise, operator=operator)


def waves(route: str, data: Path, out: Path) -> Task:
    """Patches of one section overlap, so the cases are the prior's own samples."""

    def patches() -> np.ndarray:
        found = problems.marmousi(data / "seismic/marmousi_vp.npy").reshape(-1, 32, 32)
        return found[np.random.default_rng(0).choice(len(found), 6000, replace=False)]

    prior = fdm.fit(path := stored(out / "marm.npy", patches), run=out / "marm")
    fields = prior.sample(64, seed=2)
    records = torch.stack([problems.waveforms(one) for one in torch.from_numpy(fields)])
    measured = {
        "operator": problems.waveforms,
        "noise": round(0.05 * float(records.var(0).mean().sqrt()), 3),
    }
    task = Task(model=prior, fields=fields[:, None], cases=12, members=4, **measured)
    if route == "prior":
        return task
    model = fdm.fit(path, run=out / "marm-learned", simulations=3000, **measured)
    return replace(task, model=model, options=(("refine", route == "refined"),))


def flow(out: Path) -> Task:
    path = stored(out / "kolm.npy", partial(problems.vorticities, 4000, 1))
    model, fields = fdm.fit(path, periodic=[1, 2], run=out / "kolm"), problems.vorticities(200, 2)
    return Task(model=model, fields=fields[:, None], noise=0.1, operator=problems.kolmogorov)


def digits(route: str, data: Path, out: Path) -> Task:
    cells, test = (
        np.arange(1024).reshape(32, 32),
        MnistSdf(root=data / "mnist").examples.test.fields,
    )
    tuning = MnistSdf(excerpt=True).examples.validation.fields[np.arange(TUNING_CASES)]
    measured = {
        "half": {"mask": cells < 512},
        "blur": {"operator": fdm.Blur(2)},
        "points": {"mask": np.random.default_rng(0).permutation(1024)[cells] < 20},
    }
    model = fdm.fit(
        MnistSdf(excerpt=True),
        band=[32, 32],
        max_steps=3000,
        val_check_interval=200,
        run=out / "demo",
    )
    fields = np.concatenate([tuning, test[spread_out(len(test), 32)]])
    return Task(model=model, fields=fields, noise=0.01, **measured[route])


def ours(task: Task, arguments: dict, members: int, key: int, options: dict) -> np.ndarray:
    found = task.model.sample(members, seed=key, **arguments, **dict(task.options), **options)
    return task.model.layout.from_file(found)


def peer(
    name: str, task: Task, arguments: dict, members: int, key: int, setting: tuple
) -> np.ndarray:
    """With fdm's prior, step grid and whitening. DPS and MMPS take 64 steps."""
    from peers import dps, ensemble_kalman, mmps  # azula is needed for nothing else

    model, sampler = task.model, fdm.Sampler(steps=64)
    problem = Problem(model, [Observation(**arguments)], model.layout.grid, None, sampler)
    forward, values, steering = problem.forward, problem.values, model.steering.bind()
    torch.manual_seed(key)
    if name == "EKI":  # for the flow, whose solver takes a stack; prior samples are free
        pool = model.remember(
            "pool",
            0,
            lambda: model.draw_whitened(
                [(9, 0, k) for k in range(1024)], model.sampler, problem.given
            ),
        )

        def together(z: torch.Tensor) -> torch.Tensor:
            fields = model.space.decode(z, problem.given, model.layout.grid)[:, 0]
            return problem.whiten(torch.tensor(task.operator(fields.numpy())).flatten(1))

        z = ensemble_kalman(pool[: setting[0]], together, values, setting[1])[:members]
    elif name == "MMPS":
        z = mmps(model.process, steering, forward, values, members, 64, *setting)
    else:
        size = model.remember("size", 0, lambda: jacobian_norm(forward, model.process.c.shape))
        clocks, noise = sampler.clocks(model.process), Noise([[key]], rows=members)
        z = dps(
            model.process,
            steering,
            lambda x: values - forward(x),
            clocks,
            noise,
            setting[0] / size,
            setting[1],
        )
    z = z.nan_to_num(1e3).clamp(-1e3, 1e3)
    return model.space.decode(z, problem.given, model.layout.grid).numpy()


def jacobian_norm(forward: Callable, shape: tuple[int, ...]) -> float:
    v = torch.randn(1, *shape)
    with torch.enable_grad():
        values = forward(zero := torch.zeros_like(v, requires_grad=True))
        for _ in range(10):
            image = (forward(1e-3 * v / v.norm()) - values).detach() * 1e3
            (v,) = torch.autograd.grad(values, zero, image, retain_graph=True)
    return float(v.norm()) ** 0.5


def judged(
    task: Task, draw: Callable, setting: Any, cases: range, members: int
) -> tuple[Calibration, list[float]]:
    """Scores of the first channel, and each case's seconds."""
    found, times = Calibration(), []
    measuring = Measuring(task.model, task.fields[0], task.operator, task.noise, task.mask)
    ((forward, errors),) = measuring.parts
    for case in cases:
        values, began = measuring(case, task.fields[case]), time.perf_counter()
        with torch.no_grad():
            fields = draw(task, measuring.arguments(values), members, case, setting)
            times.append(time.perf_counter() - began)
            misses = measuring.whitened(values) - errors.whiten(
                forward(torch.tensor(fields).double())
            )
        found.add(task.fields[case, :1], [fields[:, :1]])
        found.rows["misfit"].append(float(misses.square().mean().sqrt()))
    return found, times


def tuning_score(task: Task, draw: Callable, setting: tuple) -> float:
    try:
        found = judged(task, draw, setting, range(TUNING_CASES), TUNING_MEMBERS)[0]
    except (fdm.FdmError, torch.linalg.LinAlgError):  # it diverged, and the solver refused
        return np.inf
    return found.scores()["crps"]


def inverse(
    name: str,
    data: Path,
    peers: tuple[str, ...] = (),
    options: tuple[dict, ...] = ({},),
    out: Path = Path("runs/inverse"),
) -> None:
    """One problem and route. Models are trained once, with the defaults, and kept in `out`.

    Args:
        name: darcy-joint, -solver, -box or -learned; waves-prior, -learned or -refined;
            digits-half, -blur or -points; or flow.
        data: The folder with mnist/ and seismic/marmousi_vp.npy.
        peers: Any of DPS, MMPS and EKI. Each is tuned on cases of its own.
        options: Those of `model.sample`, for one row of fdm's each.
    """
    warnings.simplefilter("ignore")
    problem, _, route = name.partition("-")
    made = {
        "darcy": partial(darcy, route),
        "waves": partial(waves, route, data),
        "digits": partial(digits, route, data),
        "flow": flow,
    }
    task, rows = made[problem](out), [(f"fdm {one or ''}", ours, one) for one in options]
    for one in peers:
        tried = {
            setting: tuning_score(task, partial(peer, one), setting) for setting in SETTINGS[one]
        }
        print(f"{one} on the tuning cases: { ({k: float(f'{v:.3g}') for k, v in tried.items()}) }")
        rows.append((f"{one} {(best := min(tried, key=tried.get))}", partial(peer, one), best))
    cases, first = range(TUNING_CASES, TUNING_CASES + task.cases), None
    for label, draw, setting in rows:
        problems.CALLS.clear()
        task.model.memory.clear()  # so that each row pays for what it measures once
        found, times = judged(task, draw, setting, cases, task.members)
        first, scores = first or found, found.scores()
        gap = np.subtract(found.rows["crps"], first.rows["crps"])
        cells = [with_error(scores, key) for key in ("crps", "spread_over_error", "misfit")]
        cells += [
            f"{gap.mean():.3g} +- {gap.std(ddof=1) / len(gap) ** 0.5:.2g} above the first row"
        ]
        cells += [f"{problems.CALLS['flow'] / task.cases:.0f} calls a case"] * (problem == "flow")
        cells += [f"{sum(times):.0f} s, of which {times[0]:.0f} for the first case"]
        print("|", " | ".join([name, label, *cells]), "|", flush=True)
    train, prior = task.model.data.examples.train.fields, Calibration()
    for case in cases:
        prior.add(
            task.fields[case, :1],
            [train[np.random.default_rng(case).integers(len(train), size=64)][:, :1]],
        )
    print(f"| {name} | prior | {with_error(prior.scores(), 'crps')} |")
    layout = replace(task.model.layout, channels=1)
    figures.save(ensemble_figures.cases(first.cases, layout, "", False), out / f"{name}.png")
