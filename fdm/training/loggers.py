"""Where a run's metrics go: the run folder, and W&B on request. Neither can end training.

Both log at the number of steps that are done. Lightning's own count is one less.
"""

import itertools
import os
import uuid
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd
from lightning import Callback, Trainer
from lightning.pytorch.loggers import Logger, WandbLogger
from lightning.pytorch.utilities import rank_zero_only

from fdm.errors import FdmError, first_line
from fdm.io.files import write_text, writing


class StepCsv(Logger, Callback):
    """metrics.csv, with one row for each step. It is written at validations and checkpoints.

    Lightning's CSVLogger starts a new file on a resume, and writes several rows for one step.
    """

    name = version = ""

    def __init__(self, run: Path, first_step: int) -> None:
        self.path, self.first_step, self.behind = run / "metrics.csv", first_step, False
        self.rows: dict[int, dict] = {}

    @rank_zero_only
    def setup(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        self.trainer = trainer
        if not (self.first_step and self.path.exists()):
            return
        try:  # a spreadsheet may have saved it, with its own separator and decimal mark
            table = pd.read_csv(
                self.path, sep=None, engine="python", dtype=str, encoding="utf-8-sig"
            ).dropna(how="all")
            table.update(table.filter(like="/").replace(",", ".", regex=True))
            rows = {int(row["step"]): row for row in table.to_dict("records")}
            self.rows = {step: row for step, row in rows.items() if step <= self.first_step}
        except Exception:  # whatever it has become, it is kept
            with writing(self.path):
                kept = self.path.rename(self._spare())
            warnings.warn(f"cannot read {self.path}; it is now {kept}", stacklevel=1)

    def _spare(self) -> Path:
        names = (self.path.with_stem(f"metrics-{number}") for number in itertools.count(1))
        return next(path for path in names if not path.exists())

    def log_hyperparams(self, *args: Any, **kwargs: Any) -> None:
        """config.yaml holds them."""

    @rank_zero_only
    def log_metrics(self, metrics: Any, step: int | None = None) -> None:
        row = self.rows.setdefault(step := self.trainer.global_step, {"step": step})
        row.update({name: f"{value:.6g}" for name, value in metrics.items() if name != "epoch"})

    def flush(self, path: Path) -> bool:
        try:
            if self.rows:
                write_text(path, pd.DataFrame(self.rows.values()).to_csv(index=False))
        except FdmError as error:  # Windows locks a file that is open in a spreadsheet
            warnings.warn(f"{error}; training goes on, and the rows are kept", stacklevel=1)
            return False
        return True

    def on_validation_end(self, *_: Any) -> None:
        self.flush(self.path)

    def on_save_checkpoint(self, *_: Any) -> None:
        self.behind = True  # Lightning logs a step after its callbacks have run

    def on_train_batch_start(self, *_: Any) -> None:
        if self.behind:
            self.flush(self.path)
        self.behind = False

    def finalize(self, status: str) -> None:
        if not self.flush(self.path) and self.flush(spare := self._spare()):
            warnings.warn(f"the metrics are in {spare}", stacklevel=1)


class StepWandb(WandbLogger, Callback):
    """A signal to the whole job also ends W&B's process, and the checkpoint is still to come."""

    lost = False

    def setup(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        self.trainer = trainer

    @contextmanager
    def _surviving(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # wandb raises its own errors and those of its transport
            self.lost = True
            warnings.warn(f"W&B is gone ({first_line(error)}); metrics.csv goes on", stacklevel=1)

    def log_metrics(self, metrics: Any, step: int | None = None) -> None:
        if not self.lost:
            with self._surviving():
                super().log_metrics(metrics, self.trainer.global_step)

    def log_image(self, *args: Any, **kwargs: Any) -> None:
        if not self.lost:
            with self._surviving():
                super().log_image(*args, **kwargs)

    @rank_zero_only
    def close(self, kind: type | None, *_: Any) -> None:
        """So that the next fit in this process gets a W&B run of its own."""
        if not self.lost:
            with self._surviving():
                self.experiment.finish(exit_code=int(kind is not None))
        if self.lost:
            import wandb

            with suppress(Exception):  # or the same error is raised again when Python exits
                wandb.teardown()


def sweep_trial() -> str | None:
    """The id that a sweep's agent gave this trial."""
    return os.environ.get("WANDB_RUN_ID") if os.environ.get("WANDB_SWEEP_ID") else None


@dataclass(frozen=True, kw_only=True)
class Wandb:
    """Weights & Biases. Without a project, or a sweep's agent, nothing is logged there.

    Args:
        project: The W&B project.
        entity: The user or team.
        name: The run's name. By default that of the run folder.
        offline: Write into the run folder, for `wandb sync` to send later.
    """

    project: str | None = None
    entity: str | None = None
    name: str | None = None
    offline: bool = False

    def logger(self, run: Path | None, config: dict) -> StepWandb:
        """The run folder remembers the W&B run, so that a resume continues it."""
        name = sweep_trial() or uuid.uuid4().hex[:12]
        if run:
            if not (marker := run / "wandb-id.txt").exists():
                write_text(marker, name)
            name = marker.read_text(encoding="utf-8").strip()
        try:
            logger = StepWandb(
                project=self.project,
                entity=self.entity,
                name=self.name or (run.resolve().name if run else None),
                id=name,
                save_dir=run or ".",
                mode="offline" if self.offline else None,
            )
            logger.experiment.config.update(config, allow_val_change=True)
        except Exception as error:
            raise FdmError(
                f"W&B did not start ({first_line(error)}); run `wandb login`, or set "
                "`wandb.offline`"
            ) from error
        return logger
