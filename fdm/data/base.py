"""What all DataModules share: splits, and batches that depend only on the place in the run."""

import math
import signal
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property, lru_cache

import numpy as np
import torch
from lightning import LightningDataModule
from torch.utils.data import DataLoader, Dataset

from fdm.errors import require
from fdm.layout import Layout, Stack
from fdm.resources import STOP_SIGNALS

VALIDATION_BATCHES = 16


@dataclass
class Split(Dataset):
    fields: Stack
    conditions: Stack | None = None

    def __len__(self) -> int:
        return len(self.fields)

    def __getitem__(self, key: tuple[int, np.ndarray]) -> dict:
        number, indices = key
        batch = {"number": number, "fields": self.fields[indices]}
        if self.conditions is not None:
            batch["conditions"] = self.conditions[indices]
        return batch


@dataclass(kw_only=True)
class Examples:
    """An opened data set.

    A run resumes only if `identity` is unchanged. `scale` fixes the units, for data whose
    reference covariance is given in absolute terms.
    """

    layout: Layout
    train: Split
    validation: Split
    test: Split
    condition_layout: Layout | None = None
    identity: dict = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    scale: float | None = None


@dataclass
class Order:
    """Endless shuffled batches. Batch `number` is the same whenever and wherever it is drawn."""

    size: int
    batch_size: int
    seed: int
    numbers: range

    def __iter__(self) -> Iterator[tuple[int, np.ndarray]]:
        @lru_cache(maxsize=2)
        def shuffle(epoch: int) -> np.ndarray:
            return np.random.default_rng([self.seed, epoch]).permutation(self.size)

        for number in self.numbers:
            places = range(number * self.batch_size, (number + 1) * self.batch_size)
            yield number, np.array([shuffle(p // self.size)[p % self.size] for p in places])


def _ignore_signals(worker: int) -> None:
    """Schedulers signal every process. Workers must live until the trainer has saved."""
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)


class FieldData(LightningDataModule):
    """A data set of fields. Subclasses implement `open`.

    Args:
        batch_size: Examples in a batch, on each device.
        num_workers: Processes that read batches ahead.
    """

    judged_samples = 1000  # what `fdm evaluate` draws by default

    def __init__(self, *, batch_size: int = 32, num_workers: int = 0) -> None:
        super().__init__()
        require(batch_size >= 1, f"data.batch_size is {batch_size}; it must be at least 1")
        require(num_workers >= 0, f"data.num_workers is {num_workers}; it cannot be negative")
        self.batch_size, self.num_workers = batch_size, num_workers
        self.seed, self.first_step = torch.initial_seed(), 0
        self.validation_batch = batch_size  # a run keeps its first, so that losses stay comparable

    def open(self) -> Examples:
        raise NotImplementedError

    @cached_property
    def examples(self) -> Examples:
        return self.open()

    def scores(self, samples: np.ndarray) -> dict[str, float]:
        """Figures that only this data set can compute, from (sample, channel, *grid)."""
        return {}

    def state_dict(self) -> dict:
        step = self.trainer.global_step if self.trainer else 0
        return {"step": step, "validation_batch": self.validation_batch}

    def load_state_dict(self, state_dict: dict) -> None:
        self.first_step, self.validation_batch = state_dict["step"], state_dict["validation_batch"]

    def train_dataloader(self) -> DataLoader:
        assert self.trainer
        ranks, split = self.trainer.world_size, self.examples.train
        done = self.first_step * self.trainer.accumulate_grad_batches * ranks
        numbers = range(done + self.trainer.global_rank, 2**48, ranks)
        order = Order(len(split), self.batch_size, self.seed, numbers)
        return self._loader(split, order, self.num_workers)

    def val_dataloader(self) -> DataLoader:
        """The same batches each time. A small split is repeated, with other noise."""
        assert self.trainer
        ranks, split = self.trainer.world_size, self.examples.validation
        numbers = range(
            self.trainer.global_rank, ranks * math.ceil(VALIDATION_BATCHES / ranks), ranks
        )
        return self._loader(split, list(Order(len(split), self.validation_batch, 0, numbers)), 0)

    def _loader(self, split: Split, order: Iterable, workers: int) -> DataLoader:
        return DataLoader(
            split,
            batch_size=None,
            sampler=order,
            num_workers=workers,
            worker_init_fn=_ignore_signals,
            pin_memory=torch.cuda.is_available(),
            generator=torch.Generator(),  # leaves the global stream alone
        )
