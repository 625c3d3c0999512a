"""Batches that depend only on the place in the run, so that a resume needs no saved state."""

import itertools
import signal
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset

from fdm.resources import STOP_SIGNALS
from fdm.space.layout import Stack

RESIDENT = 2**30  # bytes of a split that a GPU keeps


class Batch(NamedTuple):
    """(example, channel, *grid). A batch that only evens out the ranks is not `counted`."""

    fields: Any
    conditions: Any = None
    counted: bool = True
    corners: Any = None
    coarse: Any = ()  # as many examples again, on each coarser grid


class Resident:
    def __init__(self, values: np.ndarray, device: torch.device) -> None:
        self.values = torch.tensor(values, device=device)

    def __len__(self) -> int:
        return len(self.values)

    def __getitem__(self, indices: np.ndarray) -> torch.Tensor:
        rows = torch.from_numpy(indices)
        rows = rows.pin_memory() if self.values.is_cuda else rows
        return self.values[rows.to(self.values.device, non_blocking=True)]


@dataclass
class Split(Dataset):
    fields: Stack
    conditions: Stack | None = None
    corners: np.ndarray | None = None  # of patches: each one's section, and its first cell there
    coarse: Sequence[Stack] = ()

    def __len__(self) -> int:
        return len(self.fields)

    def on(self, device: torch.device) -> "Split | None":
        """A copy that stays on the device, if it is small."""
        stacks, one = (self.fields, self.conditions), np.arange(1)
        size = len(self) * sum(stack[one].nbytes for stack in stacks if stack is not None)
        if self.coarse or size > RESIDENT:
            return None
        everything = np.arange(len(self))
        kept: list[Any] = [x if x is None else Resident(x[everything], device) for x in stacks]
        return Split(kept[0], kept[1], self.corners)

    def __getitem__(self, key: tuple[np.ndarray, bool, int]) -> Batch:
        indices, counted, number = key
        rng = np.random.default_rng([number, indices[0]])
        coarse = [one[rng.integers(len(one), size=len(indices))] for one in self.coarse]
        conditions = None if self.conditions is None else self.conditions[indices]
        corners = None if self.corners is None else self.corners[indices, 1:]
        return Batch(self.fields[indices], conditions, counted, corners, coarse)


def _ignore_signals(worker: int) -> None:
    """Schedulers signal every process. Workers must live until the trainer has saved."""
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)


@dataclass(kw_only=True)
class Batches:
    """This rank's share of an endless stream of shuffled batches.

    An epoch is the next `length` of them, after the `done()` that each rank has had.
    """

    split: Split
    batch_size: int
    length: int | None
    rank: int
    ranks: int
    seed: int = 0
    workers: int = 0
    done: Callable[[], int] = int
    counted: float = np.inf
    device: torch.device | None = None  # one that keeps a small split

    def __len__(self) -> int:
        if self.length is None:
            raise TypeError("the stream is endless")
        return self.length

    @cached_property
    def resident(self) -> Split | None:
        return self.split.on(self.device) if self.device else None

    def __iter__(self) -> Iterator[Batch]:
        loader = DataLoader(
            self.resident or self.split,
            batch_size=None,
            sampler=itertools.islice(self._keys(self.done()), self.length),
            num_workers=0 if self.resident else self.workers,
            worker_init_fn=_ignore_signals,
            pin_memory=torch.cuda.is_available() and not self.resident,
            generator=torch.Generator(),  # leaves the global stream alone
        )
        yield from loader

    def _keys(self, done: int) -> Iterator[tuple[np.ndarray, bool, int]]:
        size = len(self.split)

        @lru_cache(maxsize=2)
        def shuffle(cycle: int) -> np.ndarray:
            return np.random.default_rng([self.seed, cycle]).permutation(size)

        for number in itertools.count(done * self.ranks + self.rank, self.ranks):
            places = range(number * self.batch_size, (number + 1) * self.batch_size)
            indices = np.array([shuffle(p // size)[p % size] for p in places])
            yield indices, number < self.counted, number

    def state_dict(self) -> dict:
        """This pair tells Lightning that the loader resumes. The trainer's step is all it needs."""
        return {}

    def load_state_dict(self, state: dict) -> None:
        pass
