"""Checkpoints by time, at signals and at the end; the best weights; stopping early."""

import io
import math
import signal
import time
from pathlib import Path
from typing import Any

import torch
from lightning import Callback, Trainer
from lightning.pytorch.plugins.io import TorchCheckpointIO

from fdm.errors import FdmError, Interrupted, require
from fdm.model.checkpoint import AVERAGE, best_path, step_path, step_paths
from fdm.resources import STOP_SIGNALS, replacing
from fdm.training.ranks import on_first_rank

KEPT = 2
TIME_SHARE = 0.02
TIE = 1.002  # validation cannot tell losses this close apart, and later weights sample better


def write(checkpoint: dict, path: Path) -> None:
    content = io.BytesIO()  # torch would report a full disk as a bare RuntimeError
    torch.save(checkpoint, content)
    with replacing(path) as temporary:
        temporary.write_bytes(content.getbuffer())


class Handover(TorchCheckpointIO):
    """Takes Lightning's checkpoint and leaves the writing to `Saver`.

    Lightning's own save is not atomic across file systems, and swallows a PermissionError.
    """

    checkpoint: dict

    def save_checkpoint(self, checkpoint: dict, path: Any, storage_options: Any = None) -> None:
        self.checkpoint = checkpoint


class Saver(Callback):
    """When to save, and when to stop.

    Args:
        seconds: Time between checkpoints. It grows if saving would take over 2% of the time.
        patience: Stop after this many validations without a better loss. 0 never stops early.
    """

    def __init__(self, *, seconds: float = 45.0, patience: int = 10) -> None:
        require(seconds >= 0 and patience >= 0, "saving.seconds and patience cannot be negative")
        self.seconds, self.patience = seconds, patience
        self.best, self.stale, self.signalled, self.gave_up_at = math.inf, 0, False, 0

    def state_dict(self) -> dict:
        return {"best": self.best, "stale": self.stale, "gave_up_at": self.gave_up_at}

    def load_state_dict(self, state_dict: dict) -> None:
        self.best = state_dict["best"]
        self.stale = 0 if state_dict["gave_up_at"] else state_dict["stale"]

    def on_train_start(self, trainer: Trainer, module: Any) -> None:
        self.run, self.saved_step = Path(trainer.default_root_dir), trainer.global_step
        self.due = time.monotonic() + self.seconds * bool(self.saved_step)  # or at step 1
        # On the CPU, so that agreeing on a signal does not wait for the GPU.
        self.group: Any = (
            torch.distributed.new_group(backend="gloo") if trainer.world_size > 1 else None
        )
        self.handlers = {number: signal.signal(number, self._note) for number in STOP_SIGNALS}

    def _note(self, number: int, frame: object) -> None:
        self.signalled = True

    def on_train_batch_start(
        self, trainer: Trainer, module: Any, batch: Any, batch_idx: int
    ) -> None:
        """Between two optimiser steps, and after any validation of the last one."""
        if batch_idx % trainer.accumulate_grad_batches:
            return
        flags = torch.tensor([self.signalled, time.monotonic() > self.due], dtype=torch.int32)
        if self.group:
            torch.distributed.all_reduce(flags, group=self.group)
        if flags.any():
            self.save(trainer, module)
        if flags[0]:
            raise Interrupted(f"stopped at step {trainer.global_step}; run it again to resume")

    def on_train_batch_end(self, trainer: Trainer, *_: Any) -> None:
        if trainer.global_step >= trainer.max_steps:
            trainer.should_stop = True  # which makes Lightning validate once more

    def on_validation_end(self, trainer: Trainer, module: Any) -> None:
        loss = module.validation["val/loss"]
        require_finite_loss(loss, trainer)
        self.stale = 0 if loss <= TIE * self.best else self.stale + 1
        self.best = min(self.best, loss)
        if not self.stale:
            weights = {AVERAGE + name: value for name, value in module.model.state_dict().items()}
            checkpoint = {"global_step": trainer.global_step, "state_dict": weights}
            module.on_save_checkpoint(checkpoint)
            on_first_rank(trainer, lambda: write(checkpoint, best_path(self.run)))
        if self.patience and self.stale >= self.patience:
            trainer.should_stop, self.gave_up_at = True, trainer.max_steps

    def on_train_end(self, trainer: Trainer, module: Any) -> None:
        self.save(trainer, module)
        self.on_exception()

    def on_exception(self, *_: Any, **__: Any) -> None:
        for number, handler in getattr(self, "handlers", {}).items():
            signal.signal(number, handler)

    def save(self, trainer: Trainer, module: Any) -> None:
        if trainer.global_step == self.saved_step:
            return
        began, path = time.monotonic(), step_path(self.run, trainer.global_step)
        require_finite_loss(
            sum(float(p.detach().abs().max()) for p in module.parameters()), trainer
        )
        trainer.save_checkpoint(path, weights_only=False)

        def store() -> None:
            write(trainer.strategy.checkpoint_io.checkpoint, path)  # type: ignore[attr-defined]
            # Any later file is one that the resume found damaged.
            kept = [one for one in step_paths(self.run) if one <= path][:KEPT]
            for old in {*step_paths(self.run), *path.parent.glob(".*.tmp")} - set(kept):
                old.unlink(missing_ok=True)

        on_first_rank(trainer, store)
        now, self.saved_step = time.monotonic(), trainer.global_step
        self.due = now + (self.seconds and max(self.seconds, (now - began) / TIME_SHARE))


def require_finite_loss(value: float, trainer: Trainer) -> None:
    if not math.isfinite(value):
        raise FdmError(
            f"the loss is not finite by step {trainer.global_step}; the last good checkpoint is "
            "kept. Lower --model.learning_rate and run it again"
        )
