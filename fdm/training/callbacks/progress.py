"""What a run prints: a summary of the data and the model, and a progress bar."""

import math
import warnings
from typing import Any

import numpy as np
import torch
from lightning import Callback, Trainer
from tqdm.auto import tqdm

from fdm.space import numbers
from fdm.training.devices import describe

LOW_SHARE = 0.95


def findings(model: Any) -> list[str]:
    """What was inferred from the cells, and the option that changes it."""
    space, lines = model.space, []
    if space.domain is not None:
        lines.append(
            f"Domain: {1 - space.domain.float().mean():.0%} of the cells never have a value"
        )
    if (shares := model.statistics.shares) is not None:
        lines.append(
            f"Kinds: the examples fall into {len(shares)} clusters, which guide the network"
        )
    if space.gaps:
        lines.append(f"Gaps: {model.statistics.gaps:.2%} of the values are missing, and are drawn")
    for one in filter(None, space.marginals):
        lines.append(f"Values: {one.says} (see {'categories' if one.discrete else 'bounds'})")
    if space.scale[0].numel() > 1:
        lines.append("Values: their size fades along the grid, so each cell has its own (see gain)")
    for one in space.trends:
        name = model.layout.axes[one["axis"]].stem or f"their axis {one['axis']}"
        lines.append(f"Place: the sections change along {name}, so a patch is told where it lies")
    for one in space.columns or ():
        kind = f"one of {len(one['labels'])} labels" if "labels" in one else "a number"
        lines.append(f"Condition: {one['name']} is {kind} from {one['low']:g} to {one['high']:g}")
    return lines


def summarize(trainer: Trainer, module: Any) -> None:
    examples, model = module.data.examples, module.model
    layout, share = examples.layout, float(model.statistics.band_share)
    weights = sum(p.numel() * (1 + p.is_complex()) for p in model.parameters())
    ranks = f", on each of {trainer.world_size} ranks" * (trainer.world_size > 1)
    first, *finer = model.steering.stages
    bands = " and ".join(str(list(one.band)) for one in finer)
    cascade = f", in stages: {list(first.band)} whole, and {bands} on crops" * bool(finer)
    lines = [
        *examples.notes,
        f"Examples: {len(examples.train):,} for training, {len(examples.validation):,} for "
        f"validation and {len(examples.test):,} for testing",
        f"Grid: {list(layout.grid)} ({', '.join(layout.kinds)}); channels: {layout.channels}",
        *findings(model),
        f"Band: {list(model.space.band)} modes, which hold {share:.2%} of the variance",
        f"Network: {type(first.network).__name__} with {weights:,} weights{cascade}",
        f"Device: {describe(module.device)}, in {'bfloat16' if module.bf16 else 'float32'}{ranks}",
    ]
    print("\n".join(lines), flush=True)
    for split in (examples.validation, examples.test) if model.space.columns else ():
        held = torch.from_numpy(split.conditions[np.arange(len(split))])
        if len(new := held[numbers.unknown(model.space.columns, held)]):
            text = f"held-out examples have labels that training lacks: {new[0].flatten().tolist()}"
            warnings.warn(
                f"{len(new):,} {text}; to train on all labels, set `split=random`", stacklevel=1
            )
    if share < LOW_SHARE:
        warnings.warn(
            f"the other {1 - share:.0%} is sampled as Gaussian noise; raise `band`, or cut smaller "
            "examples with `patch`",
            stacklevel=1,
        )


class Progress(Callback):
    """One bar for the whole run, in steps. Lightning's has one for each epoch."""

    def __init__(self, *, bar: bool = True) -> None:
        self.show = bar

    def on_train_start(self, trainer: Trainer, module: Any) -> None:
        if trainer.is_global_zero:
            summarize(trainer, module)
        total = trainer.estimated_stepping_batches
        self.bar = tqdm(
            desc="Training",
            total=total if total < math.inf else None,
            initial=trainer.global_step,
            disable=not (self.show and trainer.is_global_zero),
            mininterval=1,
        )

    def on_train_batch_end(self, trainer: Trainer, *_: Any) -> None:
        self.bar.update(trainer.global_step - self.bar.n)

    def on_validation_end(self, trainer: Trainer, module: Any) -> None:
        if not trainer.sanity_checking:
            found = trainer.callback_metrics
            self.bar.set_postfix(
                loss=float(found.get("train/loss", math.nan)), validation=float(found["val/loss"])
            )

    def on_train_end(self, *_: Any, **__: Any) -> None:
        if hasattr(self, "bar"):
            self.bar.close()

    on_exception = on_train_end
