"""fdm.fit: route the settings to their parts, then start or resume the run."""

import copy
import itertools
import logging
import os
import tempfile
import warnings
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from lightning import Trainer
from lightning.pytorch.callbacks import Checkpoint, ProgressBar

from fdm.classes import defaults, plain
from fdm.data.arrays import Arrays
from fdm.data.base import FieldData
from fdm.data.fields import Fields
from fdm.data.simulated import SIMULATIONS, Simulated
from fdm.errors import FdmError, Interrupted, require
from fdm.model.checkpoint import open_run
from fdm.model.model import Model, restore
from fdm.model.settings import Settings, built, require_known
from fdm.sampling.sampler import Sampler
from fdm.training import run as folder
from fdm.training.callbacks.preview import Preview
from fdm.training.callbacks.progress import Progress
from fdm.training.callbacks.saving import Saver, WholeFiles
from fdm.training.devices import choose_accelerator
from fdm.training.loggers import StepCsv, Wandb, sweep_trial
from fdm.training.module import ForcedDiffusion
from fdm.training.ranks import EndTogether, on_first_rank

# Where fdm's defaults differ from Lightning's. Each can be changed.
TRAINER: dict[str, Any] = {
    "devices": 1,
    "max_steps": 2000,
    "max_epochs": -1,
    "check_val_every_n_epoch": None,
    "log_every_n_steps": 50,
    "logger": False,
    "benchmark": True,
    "precision": "32-true",
    "num_sanity_val_steps": 0,
    "enable_checkpointing": False,
    "enable_model_summary": False,
    "use_distributed_sampler": False,
    "inference_mode": False,
}
VALIDATE_EVERY = 100
GROUPS = {
    "data": [*defaults(Fields)],
    "model": [*defaults(ForcedDiffusion), *defaults(Settings)],
    "trainer": [*defaults(Trainer)],
    "saving": [*defaults(Saver)],
    "sampler": ["integrator", "spacing", "start", "langevin"],  # `steps` would mislead
}
IRRELEVANT = (".*LeafSpec", "Grad strides do not match", "GPU available but not used")


def fit(
    data: Any,
    *,
    condition: Any = None,
    coarse: Any = None,
    operator: Any = None,
    noise: Any = None,
    simulations: int = SIMULATIONS,
    workers: int | None = None,
    run: str | Path | None = None,
    sampler: Sampler | dict | None = None,
    preview: Preview | dict | None = None,
    wandb: Wandb | dict | None = None,
    config: dict | None = None,
    **settings: Any,
) -> Model:
    """Train a model, or resume `run`, and return the weights that validated best.

    Args:
        data: An array, a tensor, a DataArray or a path, whose first axis counts examples; or one
            of the DataModules in `fdm.data`.
        condition: What each example is conditioned on, in any of the first four forms.
        coarse: More examples in any of those forms, on coarser grids of the same domain.
        operator: A simulator, any function of one field. The model then learns the posterior of
            its values, and `model.sample(observed=values)` calls nothing but the network.
        noise: Their standard deviation, one for each value, or `fdm.Correlated`.
        simulations: The most training fields to simulate.
        workers: Processes that simulate. By default every core, if the job is long enough to gain.
        run: A folder for checkpoints, metrics and previews. Without it nothing is left on disk.
        sampler: How the model samples by default.
        preview: Samples during training. By default only with a `run` or with W&B.
        wandb: Where to log on W&B.
        config: The command line's spelling of the objects among these, for config.yaml.
        settings: Any argument of `ForcedDiffusion`, `fdm.data.Fields` or Lightning's Trainer,
            `patience` and `seconds`, or the sampler's `integrator`, `spacing`, `start`, `langevin`.
    """
    for name, group in ("sampler", sampler), ("preview", preview), ("wandb", wandb):
        require(not isinstance(group, bool | str), f"`{name}` must be a dictionary of settings")
    given = _routed(settings)
    data = _data(data, condition, coarse, given["data"])
    sampler = replace(built(Sampler, sampler or {}), **given["sampler"])
    module = ForcedDiffusion(**given["model"], sampler=sampler)
    options, saver = _trainer_options(given["trainer"]), Saver(**given["saving"])
    run = None if run is None or options["fast_dev_run"] else Path(run).expanduser()
    if run and sweep_trial() not in (None, run.name):
        run /= str(sweep_trial())
    wandb = built(Wandb, wandb or {})
    watched = wandb.project or sweep_trial()
    preview = copy.copy(built(Preview, preview or ({} if run or watched else {"num": 0})))
    if operator is not None or noise is not None:
        data = Simulated(data, operator, noise, simulations, workers, run)
    saver.config = config = _config(module, data, options, run, config or {}) | {
        "preview": {name: getattr(preview, name) for name in ("num", "every", "steps")},
        "saving": {"seconds": saver.seconds, "patience": saver.patience},
        "wandb": plain(wandb),
    }
    with _quiet(), ExitStack() as stack:
        saver.run = run or Path(stack.enter_context(tempfile.TemporaryDirectory()))
        # This opens the data, before the run is begun.
        found = folder.find(saver.run, lambda earlier: module.recipe(data.continuing(earlier)))
        if found and folder.is_finished(saver.run, found[1], config):
            step = found[1]["global_step"]
            print(f"{run} is finished, at step {step}; train for more steps to extend it")
            return _result(module, data, open_run(saver.run), options)
        step = found[1]["global_step"] if found else 0
        table = [StepCsv(saver.run, step)] if run else []
        preview.folder = preview.folder or saver.run / "previews"
        trainer: Any = _trainer(options, run, [preview, *table, saver])
        trainer.loggers = [*table, *trainer.loggers]
        if trainer.is_global_zero and run:
            stack.enter_context(folder.only_writer(run))
            folder.store_config(run, config)
        if trainer.is_global_zero and watched:
            stack.push((logger := wandb.logger(run, config)).close)
            trainer.loggers.append(logger)
            trainer.callbacks.append(logger)
        if found:
            module.continue_from(found[1]["fdm"])  # so that no statistics are fitted again
            if trainer.is_global_zero:
                print(f"Resuming from step {step}", flush=True)
        try:
            trainer.fit(module, datamodule=data, ckpt_path=found and found[0], weights_only=True)
        except Interrupted as error:
            remedy = "run it again to resume" if run else "with `run`, it could have been resumed"
            raise Interrupted(f"{error}; {remedy}") from None
        best = on_first_rank(trainer, lambda: open_run(saver.run))
    if trainer.is_global_zero:
        reason = ", where validation had stopped improving" * bool(saver.gave_up_at)
        print(f"Trained to step {trainer.global_step or best['global_step']}{reason}")
    return _result(module, data, best, options)


def _config(
    module: ForcedDiffusion, data: FieldData, options: dict, run: Path | None, spelled: dict
) -> dict:
    """The settings as the command reads them from config.yaml."""
    model, place = dict(module.hparams), {"default_root_dir": run and str(run)}
    config = {
        "seed_everything": model.pop("seed"),
        "trainer": plain(options) | spelled.get("trainer", {}) | place,
        "model": model,
        "data": data.source(),
        "sampler": plain(module.sampler),
    }
    if isinstance(data, Simulated):
        own = {"operator": data.operator, "noise": data.noise, "simulations": data.count}
        config |= spelled.get("simulator") or plain(own)
    return config


def _routed(settings: dict[str, Any]) -> dict[str, dict]:
    given: dict[str, dict] = defaultdict(dict)
    require_known(settings, [*itertools.chain(*GROUPS.values())])
    for name, value in settings.items():
        group = next(group for group, names in GROUPS.items() if name in names)
        given[group][name] = value.item() if isinstance(value, np.generic) else value
    return given


def _data(data: Any, condition: Any, coarse: Any, options: dict[str, Any]) -> FieldData:
    if isinstance(coarse, str | os.PathLike):
        options, coarse = options | {"coarse_path": Path(coarse)}, None
    if isinstance(data, FieldData):
        extra = [
            *options,
            *["condition"] * (condition is not None),
            *["coarse"] * (coarse is not None),
        ]
        require(not extra, f"give {', '.join(extra)} to the DataModule itself")
        return data
    files = isinstance(data, str | os.PathLike) and isinstance(condition, str | os.PathLike | None)
    if files and coarse is None:
        return Fields(
            path=Path(data), condition_path=Path(condition) if condition else None, **options
        )
    require(
        not isinstance(data, torch.utils.data.DataLoader),
        "for your own DataLoader, call Trainer.fit(fdm.ForcedDiffusion(), loader)",
    )
    return Arrays(data, condition, coarse, **options)


def _trainer_options(given: dict[str, Any]) -> dict[str, Any]:
    require("default_root_dir" not in given, "name the folder with `run`")
    by_epochs = {"max_steps": -1} if given.get("max_epochs") else {}
    options = defaults(Trainer) | TRAINER | by_epochs | given
    options["max_epochs"] = options["max_epochs"] or -1
    if isinstance(options["val_check_interval"], float):  # a share of an epoch
        options["check_val_every_n_epoch"] = options["check_val_every_n_epoch"] or 1
    if options["val_check_interval"] is None and options["check_val_every_n_epoch"] is None:
        options["val_check_interval"] = VALIDATE_EVERY
    bounded = options["max_steps"] == -1 and (options["max_epochs"] > 0 or options["max_time"])
    for name in ["log_every_n_steps", "accumulate_grad_batches"] + ["max_steps"] * (not bounded):
        require(
            isinstance(value := options[name], int) and value >= 1,
            f"`{name}` is {value}; it must be a positive whole number",
        )
    require(options["val_check_interval"] != 0, "`val_check_interval` must be positive")
    return options


def _trainer(options: dict[str, Any], run: Path | None, callbacks: list) -> Trainer:
    def listed(value: Any) -> list:
        return list(value) if isinstance(value, list | tuple) else [value] * (value is not None)

    theirs, interval = listed(options["callbacks"]), options["val_check_interval"]
    bar = any(isinstance(one, ProgressBar) for one in theirs)
    changes: dict[str, Any] = {
        "accelerator": choose_accelerator() if options["accelerator"] == "auto" else None,
        "callbacks": [
            Progress(bar=options["enable_progress_bar"] is not False and not bar),
            *theirs,
        ],
        "plugins": [WholeFiles(), *listed(options["plugins"])],
        "enable_checkpointing": any(isinstance(one, Checkpoint) for one in theirs),
        "default_root_dir": run,
    }
    changes["callbacks"] += [*callbacks, EndTogether()]
    if isinstance(interval, int):  # Lightning counts batches, and fdm optimiser steps
        changes["val_check_interval"] = interval * options["accumulate_grad_batches"]
    changes = {name: value for name, value in changes.items() if value}
    changes["enable_progress_bar"] = bar
    try:
        return Trainer(**options | changes)
    except ValueError as error:
        raise FdmError(str(error)) from error


@contextmanager
def _quiet() -> Iterator[None]:
    """Without Lightning's banners, and for this call only."""
    names = "pytorch", "fabric", "pytorch.utilities.rank_zero"
    with warnings.catch_warnings(), ExitStack() as stack:
        for message in IRRELEVANT:
            warnings.filterwarnings("ignore", message)
        for logger in (logging.getLogger(f"lightning.{name}") for name in names):
            stack.callback(logger.setLevel, logger.level)
            logger.setLevel(logging.WARNING)
        yield


def _result(module: ForcedDiffusion, data: FieldData, checkpoint: dict, options: dict) -> Model:
    objects = module.objects()
    named = [one.rpartition(".")[0] for one in objects.values() if isinstance(one, str)]
    model = restore(checkpoint, named, **objects)
    model.data = data
    if module._trainer:
        return model.to(module.trainer.strategy.root_device)
    return model.cuda() if torch.cuda.is_available() and options["accelerator"] != "cpu" else model
