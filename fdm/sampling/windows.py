"""Overlapping windows that cover a domain, and noise that they agree on."""

import math
from collections.abc import Sequence

import numpy as np
import scipy
import torch
from torch import Tensor

from fdm.diffusion.basis import Basis
from fdm.sampling.noise import Noise

OVERLAP = 1 / 3  # the least share of a window that its neighbour on an axis covers too


def starts(extent: int, size: int) -> np.ndarray:
    count = math.ceil((extent - size) / max(1, int(size * (1 - OVERLAP)))) + 1
    return np.linspace(0, extent - size, count).round().astype(int)


def _shares(first: np.ndarray, size: int) -> Tensor:
    """(window, cell): weights that sum to 1 at each cell, and fade to a window's inner edges."""
    cells = first[:, None] + np.arange(size)
    bells = np.sin(np.pi * (np.arange(size) + 0.5) / size) ** 2
    total = np.bincount(cells.ravel(), np.resize(bells, cells.size))
    return torch.from_numpy(bells / total[cells]).float()


class Windows:
    """Some of the windows on fields (member, channel, *extent).

    Each of the `rows` is a member, and then the window's number on each axis.
    """

    def __init__(self, rows: Tensor, tables: list[tuple[Tensor, Tensor]]) -> None:
        self.rows, self.members, self.corners, self.shares = rows, rows[:, 0], [], []
        self.patch = tuple(shares.shape[1] for _, shares in tables)
        for axis, (first, shares) in enumerate(tables):
            shape = [-1, 1, *(size if k == axis else 1 for k, size in enumerate(self.patch))]
            self.corners.append(first[rows[:, axis + 1]])
            self.shares.append(shares[rows[:, axis + 1]].view(shape))

    @classmethod
    def batches(
        cls,
        members: int,
        extent: Sequence[int],
        patch: Sequence[int],
        size: int,
        device: torch.device | str = "cpu",
    ) -> list["Windows"]:
        firsts = [*map(starts, extent, patch)]
        pairs = zip(map(torch.from_numpy, firsts), map(_shares, firsts, patch), strict=True)
        tables = [(first.to(device), shares.to(device)) for first, shares in pairs]
        counts = members, *map(len, firsts)
        rows = torch.cartesian_prod(*(torch.arange(count, device=device) for count in counts))
        return [cls(part, tables) for part in rows.split(size)]

    def __len__(self) -> int:
        return len(self.members)

    def _index(self, shape: Sequence[int]) -> tuple[Tensor, Tensor]:
        """Each window's first cell in the flat fields, and its cells from there."""
        first = self.members * (shape[0] > 1) * shape[1]
        cells = torch.arange(shape[1], device=first.device)
        for whole, size, corner in zip(shape[2:], self.patch, self.corners, strict=True):
            first = first * whole + corner * (whole > 1)
            cells = cells[..., None] * whole + torch.arange(min(size, whole), device=first.device)
        return first.view(-1, *[1] * cells.ndim), cells

    def crop(self, fields: Tensor) -> Tensor:
        """An axis of `fields` that has one cell, the members' too, serves all windows."""
        return fields.take(torch.add(*self._index(fields.shape)))

    def blend(self, parts: Tensor, fields: Tensor) -> None:
        """Add these windows' shares to the fields."""
        index = torch.add(*self._index(fields.shape)).flatten()
        fields.view(-1).index_add_(0, index, (parts * math.prod(self.shares)).flatten())


def markov_levels(
    noise: Noise, channels: int, extent: Sequence[int], patch: Sequence[int], lengths: list[float]
) -> Tensor:
    """(member, channel, *windows) of unit variance. `lengths` of correlation count in windows."""
    firsts = [*map(starts, extent, patch)]
    x = noise.normal([channels, *map(len, firsts)]).cpu().numpy()
    for axis, (first, size, length) in enumerate(zip(firsts, patch, lengths, strict=True), start=2):
        rho = math.exp(-first[-1] / max(1, len(first) - 1) / (size * (length + 0.5)))
        fresh = math.sqrt(1 - rho**2)
        x = scipy.signal.lfilter([fresh], [1, -rho], x, axis, (1 - fresh) * x.take([0], axis))[0]
    return torch.from_numpy(x).to(noise.device, noise.dtype)


class Shared(Noise):
    """Each window's coefficients of one `white` field, and perhaps `levels` for their means.

    Within a window they are independent, so each window alone follows the model's own process.
    """

    def __init__(
        self, white: Tensor, levels: Tensor | None, windows: Windows, basis: Basis
    ) -> None:
        super().__init__([], device=white.device)
        self.white, self.levels, self.windows, self.basis = white, levels, windows, basis

    def __len__(self) -> int:
        return len(self.windows)

    def normal(self, shape: Sequence[int]) -> Tensor:
        cells = self.windows.crop(self.white)
        found = self.basis.analyze(cells, shape[1:]) * math.sqrt(math.prod(self.windows.patch))
        if self.levels is not None:
            member, *numbers = self.windows.rows.T
            found.flatten(2)[..., 0] = self.levels.movedim(1, -1)[member, *numbers]
        return found
