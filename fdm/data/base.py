"""What all DataModules share: an opened data set, and its loaders."""

import math
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from lightning import LightningDataModule

from fdm.classes import defaults, plain
from fdm.data.batches import Batches, Split
from fdm.errors import require
from fdm.model.instrument import Instrument
from fdm.space.gaps import Gaps
from fdm.space.layout import Layout

HELD_OUT_BATCHES = 16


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
    instrument: Instrument | None = None
    gaps: Gaps | None = None
    memory: int = 0  # examples that are this near each other are alike


class Remembering(type):
    """Instances keep the keywords that they were made with, so that a checkpoint can name them."""

    def __call__(cls, *values: Any, **arguments: Any) -> Any:
        made = super().__call__(*values, **arguments)
        made.arguments = defaults(cls) | arguments
        return made


class FieldData(LightningDataModule, metaclass=Remembering):
    """A data set of fields. Subclasses implement `open`.

    Args:
        batch_size: Examples in a batch, on each device.
        num_workers: Processes that read batches ahead.
    """

    judged_samples = 1000  # what an evaluation draws by default
    arguments: dict[str, Any]
    earlier: dict | None = None  # the recipe of the run that this data is opened for

    def __init__(self, *, batch_size: int = 32, num_workers: int = 0) -> None:
        super().__init__()
        require(batch_size >= 1, f"`batch_size` is {batch_size}; it must be at least 1")
        require(num_workers >= 0, f"`num_workers` is {num_workers}; it cannot be negative")
        self.batch_size, self.num_workers = batch_size, num_workers
        self.validation_batch = batch_size  # a run keeps its first, so that losses stay comparable

    def open(self) -> Examples:
        raise NotImplementedError

    @cached_property
    def examples(self) -> Examples:
        return self.open()

    def continuing(self, recipe: dict | None) -> "FieldData":
        """Split the examples as that run did, whatever the defaults are today."""
        if recipe is not None and "examples" in vars(self) and self.recipe() != recipe:
            del self.examples
        self.earlier = recipe
        return self

    def scores(self, samples: np.ndarray) -> dict[str, float]:
        """Figures that only this data set can compute, from (sample, channel, *grid)."""
        return {}

    def source(self) -> dict:
        """How to open this data again, from any working directory."""
        kind = type(self)
        name = f"fdm.data.{kind.__name__}" if kind.__module__.startswith("fdm.") else plain(kind)
        arguments = {
            key: Path(value) if value and key.endswith(("path", "root")) else value
            for key, value in self.arguments.items()
            if key not in ("fields", "condition", "coarse")  # the arrays themselves
        }
        return {"class_path": name, "init_args": plain(arguments)}

    def files(self) -> list[str]:
        """The inputs, which no output may replace."""
        arguments = self.source()["init_args"]
        return [value for name, value in arguments.items() if name.endswith("path") and value]

    def recipe(self) -> dict:
        """What must stay the same for a resumed run to be the same run."""
        examples = self.examples
        return {
            "class": type(self).__name__,
            "shape": list(examples.layout.shape()),
            "bases": list(examples.layout.kinds),
            "condition": examples.condition_layout and list(examples.condition_layout.shape()),
            "split": [len(examples.train), len(examples.validation)],
            **examples.identity,
        }

    def state_dict(self) -> dict:
        return {"validation_batch": self.validation_batch}

    def load_state_dict(self, state_dict: dict) -> None:
        self.validation_batch = state_dict["validation_batch"]

    def train_dataloader(self) -> Batches:
        """An epoch is one pass, rounded up to whole steps. A run that needs none has no end."""
        trainer: Any = self.trainer
        split = self.examples.train
        if trainer is None:
            return self._batches(split, self.batch_size, len(split) / self.batch_size)
        accumulate = trainer.accumulate_grad_batches
        steps = math.ceil(len(split) / (self.batch_size * trainer.world_size * accumulate))
        counts_epochs = (
            trainer.max_epochs != -1
            or trainer.min_epochs
            or trainer.check_val_every_n_epoch
            or trainer.limit_train_batches != 1.0
            or trainer.reload_dataloaders_every_n_epochs
        )
        return Batches(
            split=split,
            batch_size=self.batch_size,
            length=steps * accumulate if counts_epochs else None,
            rank=trainer.global_rank,
            ranks=trainer.world_size,
            seed=getattr(trainer.lightning_module, "seed", 0),
            workers=self.num_workers,
            device=None if (device := trainer.strategy.root_device).type == "cpu" else device,
            done=lambda: 0 if trainer.overfit_batches else trainer.global_step * accumulate,
        )

    def val_dataloader(self) -> Batches:
        """The same batches each time. A small split is repeated, with other noise."""
        return self._batches(self.examples.validation, self.validation_batch, HELD_OUT_BATCHES)

    def test_dataloader(self) -> Batches:
        return self._batches(self.examples.test, self.validation_batch, HELD_OUT_BATCHES)

    def _batches(self, split: Split, size: int, count: float) -> Batches:
        trainer = self.trainer
        rank, ranks = (trainer.global_rank, trainer.world_size) if trainer else (0, 1)
        length = math.ceil(count / ranks)
        return Batches(
            split=split, batch_size=size, length=length, rank=rank, ranks=ranks, counted=count
        )
