"""Inverse problems with a simulator: Darcy flow, waveform inversion and Kolmogorov flow."""

import math
from collections import Counter
from pathlib import Path

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view
from scipy.fft import idctn
from scipy.linalg import cho_solve_banded, cholesky_banded
from torch import Tensor

SIZE = 32
CALLS = Counter[str]()
SENSORS = np.sort(np.random.default_rng(0).choice(SIZE**2, 100, replace=False))
PUBLISHED_SENSORS = np.sort(np.random.default_rng(0).choice(128**2, 500, replace=False))
LEAST_PERMEABILITY = 0.1  # a sampler's trial fields can be negative, where there is no solution


def permeabilities(count: int, seed: int, size: int = SIZE) -> np.ndarray:
    """The two-phase medium of Huang et al., "DiffusionPDE"."""
    k = np.arange(size) ** 2
    amplitude = 1 / (np.pi**2 * (k[:, None] + k) + 9)
    amplitude[0, 0] = 0
    rng = np.random.default_rng(seed)
    fields = (
        idctn(amplitude * rng.standard_normal((size, size)), norm="ortho") for _ in range(count)
    )
    return np.stack([np.where(one >= 0, 12.0, 3.0) for one in fields])


def _faces(a: Tensor) -> tuple[Tensor, Tensor]:
    """Conductances across rows and across columns. The boundary is half a cell away."""

    def between_rows(a: Tensor) -> Tensor:
        return torch.cat([2 * a[:1], (a[1:] + a[:-1]) / 2, 2 * a[-1:]])

    return between_rows(a), between_rows(a.T).T


class _Pressure(torch.autograd.Function):
    """Five-point differences for -div(a grad u) = 1 with u = 0 outside, and their adjoint."""

    @staticmethod
    def forward(ctx, down: Tensor, right: Tensor) -> Tensor:
        down, right, size = down.numpy(), right.numpy(), len(right)
        bands = np.zeros((size + 1, size, size))
        bands[0] = down[1:] + down[:-1] + right[:, 1:] + right[:, :-1]
        bands[1, :, :-1], bands[size, :-1] = -right[:, 1:-1], -down[1:-1]
        ctx.root = cholesky_banded(bands.reshape(size + 1, -1), lower=True), True
        ctx.u = cho_solve_banded(ctx.root, np.full(size**2, size**-2)).reshape(size, size)
        return torch.from_numpy(ctx.u)

    @staticmethod
    def backward(ctx, gradient: Tensor) -> tuple[Tensor, ...]:
        adjoint = cho_solve_banded(ctx.root, gradient.numpy().ravel()).reshape(ctx.u.shape)
        jumps = [[np.diff(x, 1, axis, 0, 0) for x in (ctx.u, adjoint)] for axis in (0, 1)]
        return tuple(torch.from_numpy(-a * b) for a, b in jumps)


def pressure(a: Tensor) -> Tensor:
    return _Pressure.apply(*_faces(a.cpu().clamp(min=LEAST_PERMEABILITY))).to(a)


def darcy(a: Tensor) -> Tensor:
    """The pressure at 100 sensors."""
    return pressure(a).flatten()[SENSORS]


def darcy_published(a: Tensor) -> Tensor:
    """The pressure at 500 of 128 x 128 cells."""
    return pressure(a).flatten()[PUBLISHED_SENSORS]


def darcy_pairs(count: int, seed: int, size: int = SIZE) -> dict[str, np.ndarray]:
    a = permeabilities(count, seed, size)
    u = np.stack([pressure(torch.from_numpy(one)).numpy() for one in a])
    return {"a": a.astype("f4"), "u": u.astype("f4")}


def darcy_black_box(a: np.ndarray) -> np.ndarray:
    return darcy(torch.from_numpy(np.asarray(a, float))).numpy()


def marmousi(path: Path) -> np.ndarray:
    """Patches of speeds in m/s below the water, (row, column, 32, 32), two cells apart."""
    speeds = 1000 * np.load(path)[29:, :1600].astype(float)
    coarse = speeds.reshape(-1, 3, 800, 2).mean((1, 3))
    return sliding_window_view(coarse, (SIZE, SIZE))[::2, ::2]


def waveforms(speeds: Tensor) -> Tensor:
    """Three surface shots at 7 Hz, at 32 receivers and 50 times."""
    import deepwave

    dt, sources = 0.002, torch.zeros(3, 1, 2, dtype=torch.long)
    receivers = torch.zeros(3, SIZE, 2, dtype=torch.long)
    sources[:, 0, 1], receivers[..., 1] = torch.tensor([4, 16, 27]), torch.arange(SIZE)
    records = deepwave.scalar(
        speeds.float().clamp(1000, 5500),
        22.0,
        dt,
        source_amplitudes=deepwave.wavelets.ricker(7, 500, dt, 0.2).expand(3, 1, -1),
        source_locations=sources,
        receiver_locations=receivers,
        pml_width=10,
        pml_freq=7,
        max_vel=5500,
    )[-1]
    return records[..., ::10].double()


def advance(vorticity: np.ndarray, time: float, dt: float = 0.025) -> np.ndarray:
    """Kolmogorov flow at Reynolds number 40: pseudo-spectral, with Runge-Kutta steps of order 4."""
    ky, kx = np.fft.fftfreq(SIZE, 1 / SIZE)[:, None], np.fft.rfftfreq(SIZE, 1 / SIZE)
    square, kept = kx**2 + ky**2, (abs(kx) < SIZE / 3) & (abs(ky) < SIZE / 3)
    inverse = 1 / np.maximum(square, 1)
    slopes = 1j * kept * np.stack(np.broadcast_arrays(ky * inverse, -kx * inverse, kx, ky))
    y = 2 * math.pi * np.arange(SIZE)[:, None] / SIZE
    forcing = np.fft.rfft2(-4 * np.cos(4 * y) * np.ones(SIZE))

    def rate(w: np.ndarray) -> np.ndarray:
        u, v, wx, wy = np.moveaxis(np.fft.irfft2(slopes * w[..., None, :, :]), -3, 0)
        return forcing - square / 40 * w - kept * np.fft.rfft2(u * wx + v * wy)

    w = np.fft.rfft2(vorticity)
    for _ in range(round(time / dt)):
        a = rate(w)
        b = rate(w + dt / 2 * a)
        c = rate(w + dt / 2 * b)
        w = w + dt / 6 * (a + 2 * b + 2 * c + rate(w + dt * c))
    return np.fft.irfft2(w)


def vorticities(count: int, seed: int) -> np.ndarray:
    """Spun-up states: 20 from each path, five units of time apart."""
    start = np.random.default_rng(seed).standard_normal((math.ceil(count / 20), SIZE, SIZE))
    states = [advance(start - start.mean((1, 2), keepdims=True), 40)]
    while len(states) < 20:
        states.append(advance(states[-1], 5))
    return np.concatenate(states)[:count]


def kolmogorov(vorticity: np.ndarray) -> np.ndarray:
    """Every fourth point, one unit of time later."""
    vorticity = np.asarray(vorticity)
    CALLS["flow"] += vorticity.size // SIZE**2
    return advance(vorticity, 1)[..., ::4, ::4]
