"""The sampling callback: pictures and scores as training goes."""

import warnings
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from lightning import Callback, Trainer
from lightning.pytorch.loggers import TensorBoardLogger, WandbLogger
from torch import Tensor
from torchmetrics import Metric
from torchmetrics.utilities import dim_zero_cat

from fdm.errors import FdmError, require
from fdm.evaluation.distances import sliced_wasserstein
from fdm.model.model import Model
from fdm.model.settings import built
from fdm.plotting import figures
from fdm.sampling.sampler import Sampler
from fdm.space.layout import spread_out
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
        if self.fields.isfinite().any():
            scores |= self.data.scores(self.fields.cpu().numpy())
        return {name: torch.tensor(value) for name, value in scores.items()}


class Preview(Callback):
    """Draws from the averaged weights, and logs scores as sample/... and pictures.

    Args:
        num: Samples in a preview. 0 turns previews off.
        every: Steps between previews. By default a quarter of the run, and at least 500.
        steps: Steps of the integrator, if not the sampler's.
        sampler: Another start, Langevin or integrator than the model's.
        folder: For the pictures. By default previews/ in the trainer's log_dir.
    """

    def __init__(
        self,
        *,
        num: int = 36,
        every: int | None = None,
        steps: int | None = None,
        sampler: Sampler | None = None,
        folder: str | Path | None = None,
    ) -> None:
        require(
            num >= 0 and (every or 1) >= 1, "`preview.num` and `preview.every` must be positive"
        )
        self.num, self.every, self.steps = num, every, steps
        self.sampler, self.folder = built(Sampler, sampler), folder

    def on_train_start(self, trainer: Trainer, module: Any) -> None:
        self.last, self.end = trainer.global_step, trainer.estimated_stepping_batches
        self.place = Path(
            self.folder or Path(trainer.log_dir or trainer.default_root_dir, "previews")
        )

    def on_train_batch_end(self, trainer: Trainer, module: Any, *_: Any) -> None:
        every = self.every or max(500, min(self.end, 10**6) // PREVIEWS)
        if trainer.global_step % every == 0 or trainer.global_step == self.end:
            self.show(trainer, module)

    def on_train_end(self, trainer: Trainer, module: Any) -> None:
        self.show(trainer, module)

    def show(self, trainer: Trainer, module: Any) -> None:
        if not self.num or trainer.global_step == self.last:
            return
        self.last, data, model = trainer.global_step, module.data, module.model
        held_out, layout = data.examples.validation, model.layout
        num = min(self.num, max(4, MAX_VALUES // layout.size))
        paired = held_out.conditions is not None
        cases = (
            np.resize(spread_out(len(held_out), num), num)
            if paired
            else spread_out(len(held_out), 4 * num)
        )
        sampler = self.sampler or model.sampler
        sampler = replace(sampler, steps=self.steps) if self.steps else sampler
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
        # As Lightning's own monitors do: self.log would hold them back until a logging step.
        scores = {f"sample/{name}": value for name, value in metric.compute().items()}
        trainer.callback_metrics.update(scores)
        for logger in trainer.loggers:
            logger.log_metrics({name: float(one) for name, one in scores.items()}, self.last)
        samples, real = metric.fields.cpu().numpy(), metric.real.numpy()

        def publish() -> None:
            if not np.isfinite(samples).any((1, *range(2, samples.ndim))).all():
                warnings.warn(f"no preview at step {self.last}: the samples diverged", stacklevel=1)
                return
            spectra = figures.spectra({"data": real, "fdm": samples}, layout)
            for name, figure in ("samples", figures.sheet(samples, layout)), ("spectra", spectra):
                path = self.place / f"{name}-{trainer.global_step:08d}.png"
                figures.save(figure, path)
                for logger in trainer.loggers:
                    if isinstance(logger, WandbLogger):
                        logger.log_image(name, [str(path)], step=trainer.global_step)
                    elif isinstance(logger, TensorBoardLogger):
                        logger.experiment.add_figure(name, figure, self.last, close=False)

        on_first_rank(trainer, publish)
