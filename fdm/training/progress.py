"""What a run prints and logs. Everything is logged at the number of steps that are done."""

import time
from typing import Any

import torch
from lightning import Callback, Trainer
from tqdm import tqdm

from fdm.training.loggers import StepCsv
from fdm.training.ranks import on_first_rank
from fdm.training.saving import require_finite_loss

LOW_SHARE = 0.95


def log(trainer: Trainer, metrics: dict[str, float]) -> None:
    for logger in trainer.loggers:
        logger.log_metrics(metrics, trainer.global_step)


def flush(trainer: Trainer) -> None:
    tables = [logger for logger in trainer.loggers if isinstance(logger, StepCsv)]
    on_first_rank(trainer, lambda: [table.flush() for table in tables])


def summary(examples: Any, model: Any) -> list[str]:
    layout, share = examples.layout, float(model.statistics["band_share"])
    weights = sum(p.numel() * (1 + p.is_complex()) for p in model.parameters())
    lines = [
        *examples.notes,
        f"Examples: {len(examples.train):,} for training, {len(examples.validation):,} for "
        f"validation and {len(examples.test):,} for testing",
        f"Grid: {list(layout.grid)} ({', '.join(layout.kinds)}); channels: {layout.channels}",
        f"Band: {list(model.space.band)} modes, which hold {share:.2%} of the variance",
        f"Network: {type(model.steering.network).__name__} with {weights:,} weights",
    ]
    if share < LOW_SHARE:
        lines.append(
            f"Warning: the other {1 - share:.0%} is sampled as Gaussian noise; raise --model.band, "
            "or cut smaller examples with --data.patch"
        )
    return lines


class Progress(Callback):
    """The summary, the progress bar and the curves. The loss leaves the GPU only to be logged."""

    def __init__(self, *, bar: bool = True) -> None:
        self.show = bar

    def on_train_start(self, trainer: Trainer, module: Any) -> None:
        data, step = trainer.datamodule, trainer.global_step  # type: ignore[attr-defined]
        if trainer.is_global_zero:
            print("\n".join(summary(data.examples, module.model)), flush=True)
        hidden = not (self.show and trainer.is_global_zero)
        self.bar = tqdm(
            desc="Training", total=trainer.max_steps, initial=step, disable=hidden, mininterval=1
        )
        self.losses: list[torch.Tensor] = []
        self.since, self.shown = time.monotonic(), dict[str, float]()

    def on_train_batch_end(
        self, trainer: Any, module: Any, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        accumulate, step = trainer.accumulate_grad_batches, trainer.global_step
        self.losses.append(outputs["loss"])  # Lightning has divided it by `accumulate`
        if (batch_idx + 1) % accumulate:
            return
        self.bar.update()
        if step % trainer.log_every_n_steps == 0 or step == trainer.max_steps:
            loss = float(trainer.strategy.reduce(accumulate * torch.stack(self.losses).mean()))
            require_finite_loss(loss, trainer)
            examples = len(self.losses) * len(batch["fields"]) * trainer.world_size
            speed, rate = examples / (time.monotonic() - self.since), module.rate(step - 1)
            log(
                trainer,
                {
                    "train/loss": loss,
                    "train/examples_per_second": speed,
                    "train/learning_rate": rate,
                },
            )
            self.losses, self.since = [], time.monotonic()
            self.shown["loss"] = loss
            self.bar.set_postfix(self.shown, refresh=False)

    def on_validation_end(self, trainer: Trainer, module: Any) -> None:
        log(trainer, module.validation)
        self.shown["validation"] = module.validation["val/loss"]
        flush(trainer)

    def on_save_checkpoint(self, trainer: Trainer, *_: Any) -> None:
        flush(trainer)  # first, so that no checkpoint is ahead of the table

    def on_train_end(self, *_: Any) -> None:
        self.bar.close()

    def on_exception(self, *_: Any) -> None:
        if hasattr(self, "bar"):
            self.bar.close()
