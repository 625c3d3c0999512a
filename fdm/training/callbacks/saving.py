"""Checkpoints by time, at signals and at the end; the best weights; stopping early."""

import math
import time
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import torch
from lightning import Callback, Trainer
from lightning.pytorch.plugins.io import TorchCheckpointIO

from fdm.errors import Interrupted, require
from fdm.model.checkpoint import DamagedCheckpoint, best_path, read, step_path, step_paths, write
from fdm.resources import handling_stops
from fdm.training.module import require_finite_loss
from fdm.training.ranks import on_first_rank

KEPT = 2
TIME_SHARE = 0.02
TIE = 1.002  # validation cannot tell losses this close apart, and later weights sample better


class WholeFiles(TorchCheckpointIO):
    """Lightning's own save is not atomic across file systems, and swallows a PermissionError."""

    def save_checkpoint(self, checkpoint: dict, path: Any, storage_options: Any = None) -> None:
        write(checkpoint, Path(path))


class Saver(Callback):
    """When to save, and when to stop.

    Args:
        seconds: Time between checkpoints. It grows if saving would take over 2% of the time.
        patience: Stop after this many validations without a better loss. 0 never stops early.
    """

    run: Path
    config: dict  # the run's settings, which a later command is compared with

    def __init__(self, *, seconds: float = 45.0, patience: int = 10) -> None:
        require(seconds >= 0 and patience >= 0, "`seconds` and `patience` cannot be negative")
        self.seconds, self.patience, self.signals = seconds, patience, ExitStack()
        self.best, self.stale, self.gave_up_at = math.inf, 0, 0.0
        self.signalled = self.leaving = self.pending = False

    def state_dict(self) -> dict:
        return {name: getattr(self, name) for name in ("best", "stale", "gave_up_at", "config")}

    def load_state_dict(self, state_dict: dict) -> None:
        self.best = state_dict["best"]
        self.stale = 0 if state_dict["gave_up_at"] else state_dict["stale"]

    def on_train_start(self, trainer: Trainer, module: Any) -> None:
        self.signals.enter_context(handling_stops(self._note))
        self.step = self.saved_step = trainer.global_step
        self.due = time.monotonic() + self.seconds * bool(self.step)  # or at step 1
        self.last = trainer.estimated_stepping_batches
        # On the CPU, so that agreeing on a signal does not wait for the GPU.
        self.group: Any = trainer.world_size > 1 and torch.distributed.new_group(backend="gloo")

        def refresh() -> bool:
            """The best weights may never change again, and a new sampler must reach them."""
            with suppress(DamagedCheckpoint):
                best = read(best_path(self.run)) | {"fdm": module.model.blueprint()}
                write(best, best_path(self.run))
                return True
            return False

        if self.step and not on_first_rank(trainer, refresh):
            self.best = math.inf

    def _note(self, number: int, frame: object) -> None:
        self.signalled = True

    def on_train_batch_start(self, trainer: Trainer, *_: Any) -> None:
        if self.leaving and not self.pending:
            raise Interrupted(f"stopped at step {trainer.global_step}")

    def on_train_batch_end(self, trainer: Trainer, module: Any, *_: Any) -> None:
        """Lightning resumes from the end of a step, or from the end of that step's validation."""
        if trainer.global_step == self.step:
            return
        self.step = trainer.global_step
        flags = torch.tensor([self.signalled, time.monotonic() > self.due], dtype=torch.int32)
        if self.group:
            torch.distributed.all_reduce(flags, group=self.group)
        self.leaving, self.pending = bool(flags[0]), self.pending or bool(flags.any())
        if self.step >= self.last:
            trainer.should_stop = True  # which makes Lightning validate once more
        elif self.pending and not _validates_here(trainer):
            self.save(trainer, module)

    def on_validation_end(self, trainer: Trainer, module: Any) -> None:
        if trainer.sanity_checking:
            return
        loss = float(trainer.callback_metrics["val/loss"])
        require_finite_loss(loss, self.step)
        self.stale = 0 if loss <= TIE * self.best else self.stale + 1
        self.best = min(self.best, loss)
        if not self.stale:
            self.save_best(trainer, module)
        if self.patience and self.stale >= self.patience:
            trainer.should_stop, self.gave_up_at = True, self.last
        due = _validates_here(trainer) and (self.pending or trainer.should_stop)
        if due or self.saved_step == self.step:
            self.save(trainer, module)

    def on_train_end(self, trainer: Trainer, module: Any) -> None:
        if not trainer.enable_validation or self.best == math.inf:
            self.save_best(trainer, module)
        early = trainer.should_stop and self.step < self.last
        if stopped := early and any(
            one.wait_count >= one.patience for one in trainer.early_stopping_callbacks
        ):
            self.gave_up_at = self.last
        if stopped or self.saved_step != self.step or trainer.max_epochs != -1:
            self.save(trainer, module)
        self.signals.close()

    def on_exception(self, *_: Any) -> None:
        self.signals.close()

    def save_best(self, trainer: Trainer, module: Any) -> None:
        module.model.step = self.step
        on_first_rank(trainer, lambda: write(module.model.checkpoint(), best_path(self.run)))

    def save(self, trainer: Trainer, module: Any) -> None:
        began, path = time.monotonic(), step_path(self.run, self.step)
        largest = sum(float(p.detach().abs().max()) for p in module.parameters())
        require_finite_loss(largest, self.step)
        trainer.save_checkpoint(path, weights_only=False)
        if trainer.is_global_zero:  # any later file is one that the resume found damaged
            kept = [one for one in step_paths(self.run) if one <= path][:KEPT]
            for old in {*step_paths(self.run), *path.parent.glob(".step-*.tmp")} - set(kept):
                old.unlink(missing_ok=True)
        now, self.saved_step, self.pending = time.monotonic(), self.step, False
        self.due = now + (self.seconds and max(self.seconds, (now - began) / TIME_SHARE))


def _validates_here(trainer: Trainer) -> bool:
    """Whether a schedule in steps has a validation at the end of this batch."""
    every = trainer.check_val_every_n_epoch is None and trainer.val_check_batch
    batches = trainer.fit_loop.total_batch_idx + 1
    return bool(trainer.enable_validation and every and batches % every == 0)
