"""Noise that depends on a sample's place in the ensemble and on nothing else."""

import math
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager

import numpy as np
import torch
from torch import Tensor

AHEAD, THREADS = 2**23, 8  # values in a block that is drawn ahead; NumPy lets threads run meanwhile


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


def _fill(generators: list[np.random.Generator], blocks: np.ndarray) -> None:
    for generator, block in zip(generators, blocks, strict=True):
        generator.standard_normal(dtype=np.float32, out=block)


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
        self.rows, self.device, self.dtype = rows, torch.device(device), dtype
        self.reserved: Iterator[Tensor] = iter(())

    def __len__(self) -> int:
        return len(self.generators) * self.rows

    def normal(self, shape: Sequence[int]) -> Tensor:
        if (found := next(self.reserved, None)) is not None:
            return found
        block, parts = self._block(1, shape, 1)
        _fill(*parts[0])
        return self._moved(block)[0]

    def reserve(self, count: int, shape: Sequence[int]) -> None:
        """The next `count` draws will be normal and of this shape, so threads can draw ahead."""
        self.reserved = self._ahead(count, shape)

    def _ahead(self, count: int, shape: Sequence[int]) -> Iterator[Tensor]:
        most, ready = max(1, AHEAD // (len(self) * math.prod(shape))), None
        with ThreadPoolExecutor(THREADS) as pool:
            for first in range(0, count, most):
                block, parts = self._block(min(most, count - first), shape, THREADS)
                drawing = [pool.submit(_fill, *part) for part in parts]
                yield from () if ready is None else self._moved(ready)
                for part in drawing:
                    part.result()
                ready = block
        yield from () if ready is None else self._moved(ready)

    def _block(self, count: int, shape: Sequence[int], parts: int) -> tuple[Tensor, list[tuple]]:
        """Room for `count` draws, from which a GPU copies without waiting, and shares of it."""
        size, pinned = (len(self.generators), count, self.rows, *shape), self.device.type == "cuda"
        block = torch.empty(size, dtype=torch.float32, device="cpu", pin_memory=pinned)
        return block, [(self.generators[k::parts], block.numpy()[k::parts]) for k in range(parts)]

    def _moved(self, block: Tensor) -> list[Tensor]:
        draws = block.to(self.device, non_blocking=True).unbind(1)
        return [one.flatten(0, 1).to(self.dtype) for one in draws]

    def uniform(self) -> Tensor:
        values = np.concatenate([generator.random(self.rows) for generator in self.generators])
        return torch.from_numpy(values).to(self.device)
