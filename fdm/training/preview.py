"""The sampling callback: pictures and scores as training goes."""

import sys
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from lightning import Callback, Trainer
from lightning.pytorch.loggers import WandbLogger
from torch import Tensor
from torchmetrics import Metric
from torchmetrics.utilities import dim_zero_cat

from fdm.errors import FdmError, require
from fdm.evaluation import figures
from fdm.evaluation.distances import sliced_wasserstein
from fdm.layout import spread_out
from fdm.model.model import Model
from fdm.training.progress import flush, log
from fdm.training.ranks import on_first_rank

PREVIEWS = 4
MAX_VALUES = 2**23


class SampleScores(Metric):
    """Scores of numbered samples against real fields, whichever rank drew each."""

    numbers: list[Tensor]
    samples: list[Tensor]

    def __init__(self, model: Model, real: np.ndarray, data: Any) -> None:
        super().__init__()
        self.space, self.real, self.data = model.space, torch.from_numpy(real), data
        self.paired = model.condition_layout is not None
        self.add_state("numbers", [], dist_reduce_fx="cat")
        self.add_state("samples", [], dist_reduce_fx="cat")

    def update(self, numbers: Tensor, samples: Tensor) -> None:
        self.numbers.append(numbers)
        self.samples.append(samples)

    def compute(self) -> dict[str, Tensor]:
        # A rank with nothing to draw repeats sample 0, because an empty state cannot be gathered.
        first = np.unique(dim_zero_cat(self.numbers).cpu(), return_index=True)[1]
        self.fields = dim_zero_cat(self.samples)[first]
        drawn, real = (self.space.encode(x.to(self.fields)).cpu() for x in (self.fields, self.real))
        scores = {"sliced_wasserstein": sliced_wasserstein(drawn.flatten(1), real.flatten(1))}
        if self.paired:
            scores["error_of_a_draw"] = float((drawn - real).norm() / real.norm())
        if self.fields.isfinite().all():
            scores |= self.data.scores(self.fields.cpu().numpy())
        return {name: torch.tensor(value) for name, value in scores.items()}


class Preview(Callback):
    """Draws with the run's sampler (Langevin, then its integrator) and the averaged weights.

    Args:
        num: Samples in a preview. 0 turns previews off.
        every: Steps between previews. By default a quarter of the run.
        steps: Steps of the integrator, if not the sampler's.
    """

    def __init__(
        self, *, num: int = 36, every: int | None = None, steps: int | None = None
    ) -> None:
        require(num >= 0 and (every or 1) >= 1, "preview.num and preview.every cannot be negative")
        self.num, self.every, self.steps = num, every, steps

    def on_train_start(self, trainer: Trainer, module: Any) -> None:
        self.last = trainer.global_step

    def on_train_batch_end(self, trainer: Trainer, module: Any, *_: Any) -> None:
        every = self.every or max(500, trainer.max_steps // PREVIEWS)
        if trainer.global_step % every == 0:
            self.show(trainer, module.model)

    def on_train_end(self, trainer: Trainer, module: Any) -> None:
        self.show(trainer, module.model)

    def show(self, trainer: Trainer, model: Model) -> None:
        if not self.num or trainer.global_step == self.last:
            return
        self.last, data = trainer.global_step, trainer.datamodule  # type: ignore[attr-defined]
        held_out, layout = data.examples.validation, model.layout
        num = min(self.num, max(4, MAX_VALUES // layout.size))
        paired = held_out.conditions is not None
        cases = (
            np.resize(spread_out(len(held_out), num), num)
            if paired
            else spread_out(len(held_out), 4 * num)
        )
        sampler = replace(model.sampler, steps=self.steps or model.sampler.steps)
        metric = SampleScores(model, held_out.fields[cases], data).to(model.device)
        mine = list(range(trainer.global_rank, num, trainer.world_size)) or [0]
        batch = model.batch_size(layout.grid)
        for numbers in (mine[start : start + batch] for start in range(0, len(mine), batch)):
            conditions = torch.from_numpy(held_out.conditions[cases[numbers]]) if paired else None
            try:
                fields = model.draw([(0, 0, n) for n in numbers], sampler, layout.grid, conditions)
            except FdmError:  # a young network can diverge; the other ranks still wait for this one
                shape = len(numbers), layout.channels, *layout.grid
                fields = torch.full(shape, torch.nan, dtype=torch.float64, device=model.device)
            metric.update(torch.tensor(numbers, device=model.device), fields)
        log(trainer, {f"sample/{name}": float(value) for name, value in metric.compute().items()})
        samples, real = metric.fields.cpu().numpy(), metric.real.numpy()

        flush(trainer)

        def publish() -> None:
            if not np.isfinite(samples).all():
                print(f"No preview at step {self.last}: the samples diverged", file=sys.stderr)
                return
            folder = Path(trainer.default_root_dir) / "previews"
            spectra = figures.spectra({"data": real, "fdm": samples}, layout)
            for name, figure in ("samples", figures.sheet(samples, layout)), ("spectra", spectra):
                path = folder / f"{name}-{trainer.global_step:08d}.png"
                figures.save(figure, path)
                for logger in trainer.loggers:
                    if isinstance(logger, WandbLogger):
                        logger.log_image(name, [str(path)], step=trainer.global_step)

        on_first_rank(trainer, publish)
