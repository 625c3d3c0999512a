"""Noise that depends on a sample's place in the ensemble and on nothing else."""

from collections.abc import Iterable, Sequence

import numpy as np
import torch
from torch import Tensor


class Noise:
    """One generator for each key. Each gives `rows` rows of every draw."""

    def __init__(
        self,
        keys: Iterable[Sequence[int]],
        *,
        rows: int = 1,
        device: torch.device | str = "cpu",
        dtype: torch.dtype = torch.float32,
    ) -> None:
        self.generators = [np.random.default_rng(key) for key in keys]
        self.rows, self.device, self.dtype = rows, device, dtype

    def __len__(self) -> int:
        return len(self.generators) * self.rows

    def normal(self, shape: Sequence[int]) -> Tensor:
        values = np.empty((len(self.generators), self.rows, *shape), np.float32)
        for generator, block in zip(self.generators, values, strict=True):
            generator.standard_normal(dtype=np.float32, out=block)
        return torch.from_numpy(values).flatten(0, 1).to(self.device, self.dtype)

    def uniform(self) -> Tensor:
        values = np.concatenate([generator.random(self.rows) for generator in self.generators])
        return torch.from_numpy(values).to(self.device)
