"""Noise that depends on a sample's place in the ensemble and on nothing else."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager

import numpy as np
import torch
from torch import Tensor


@contextmanager
def lending(generator: torch.Generator) -> Iterator[None]:
    """Serve code that takes no generator, such as dropout. The caller's stream stays as it was."""
    device = generator.device
    cuda = device.type == "cuda"
    shared = torch.cuda.default_generators[device.index] if cuda else torch.default_generator
    state = shared.get_state()
    shared.set_state(generator.get_state())
    try:
        yield
    finally:
        shared.set_state(state)


def seeded(seed: int) -> AbstractContextManager:
    return lending(torch.Generator().manual_seed(seed))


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
