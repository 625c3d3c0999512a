"""Where a run's metrics and pictures go: the run folder, and W&B on request."""

import csv
import io
import uuid
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lightning.pytorch.loggers import Logger, WandbLogger
from lightning.pytorch.utilities import rank_zero_only

from fdm.errors import FdmError, first_line
from fdm.resources import write_text


class StepCsv(Logger):
    """metrics.csv, with one row for each step.

    Lightning's CSVLogger starts a new file on a resume, and writes several rows for one step.
    """

    def __init__(self, run: Path, first_step: int) -> None:
        self.path, self.rows = run / "metrics.csv", {}
        if first_step and self.path.exists():
            with self.path.open(encoding="utf-8", newline="") as file:
                rows = {int(row["step"]): row for row in csv.DictReader(file)}
            self.rows = {step: row for step, row in rows.items() if step <= first_step}

    @property
    def name(self) -> str:
        return ""

    @property
    def version(self) -> str:
        return ""

    def log_hyperparams(self, *args: Any, **kwargs: Any) -> None:
        """config.yaml holds them."""

    def log_metrics(self, metrics: Any, step: int | None = None) -> None:
        row = self.rows.setdefault(step or 0, {"step": step})
        row.update({name: f"{value:.6g}" for name, value in metrics.items()})

    @rank_zero_only
    def flush(self) -> None:
        text = io.StringIO()
        columns = dict.fromkeys(name for row in self.rows.values() for name in row)
        writer = csv.DictWriter(text, list(columns), lineterminator="\n")
        writer.writeheader()
        writer.writerows(self.rows.values())
        write_text(self.path, text.getvalue())


@dataclass(frozen=True, kw_only=True)
class Wandb:
    """Weights & Biases. Without a project nothing is logged there.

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

    def start(self, run: Path, config: dict) -> WandbLogger:
        """The run folder remembers the W&B run, so that a resume continues it."""
        marker = run / "wandb-id.txt"
        if not marker.exists():
            write_text(marker, uuid.uuid4().hex[:12])
        try:
            logger = WandbLogger(
                project=self.project,
                entity=self.entity,
                name=self.name or run.resolve().name,
                id=marker.read_text(encoding="utf-8").strip(),
                save_dir=run,
                offline=self.offline,
            )
            logger.experiment.config.update(config, allow_val_change=True)
        except Exception as error:  # wandb raises its own errors and those of its transport
            raise FdmError(
                f"W&B did not start ({first_line(error)}); run `wandb login`, or pass "
                "--wandb.offline true"
            ) from error
        return logger
