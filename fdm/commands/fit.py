"""fdm fit: LightningCLI builds the parts, and one call starts or resumes the run."""

import itertools
import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

import torch
import yaml
from filelock import FileLock, Timeout
from jsonargparse import set_parsing_settings
from lightning import Trainer
from lightning.pytorch.cli import LightningArgumentParser, LightningCLI

from fdm.commands.parsing import shipped_configs
from fdm.data.base import FieldData
from fdm.errors import FdmError, require
from fdm.model.checkpoint import step_paths
from fdm.resources import write_text
from fdm.sampling.sampler import Sampler
from fdm.training import resume
from fdm.training.loggers import StepCsv, Wandb
from fdm.training.module import ForcedDiffusion
from fdm.training.preview import Preview
from fdm.training.progress import Progress
from fdm.training.saving import Handover, Saver

TRAINER = {
    "accelerator": "cuda" if torch.cuda.is_available() else "cpu",  # Apple's GPUs lack float64
    "devices": 1,
    "max_steps": 2000,
    "val_check_interval": 100,
    "log_every_n_steps": 50,
    "default_root_dir": "runs/model",
    "logger": False,
    "benchmark": True,
}
# These settings would break the endless stream of batches, or duplicate what fdm does.
FIXED = {
    "max_epochs": -1,
    "check_val_every_n_epoch": None,
    "limit_train_batches": None,
    "limit_val_batches": None,
    "overfit_batches": 0.0,
    "fast_dev_run": False,
    "reload_dataloaders_every_n_epochs": 0,
    "precision": "32-true",
    "num_sanity_val_steps": 0,
    "enable_checkpointing": False,
    "enable_model_summary": False,
    "use_distributed_sampler": False,
    "inference_mode": False,
}
IRRELEVANT = (
    ".*does not have many workers",
    ".*module\\(s\\) in eval mode",
    ".*LeafSpec",
    "Grad strides do not match",
)


class Command(LightningCLI):
    def add_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        parser.add_class_arguments(Sampler, "sampler")
        parser.add_class_arguments(Preview, "preview")
        parser.add_class_arguments(Saver, "saving")
        parser.add_class_arguments(Wandb, "wandb")
        parser.set_defaults({f"trainer.{k}": v for k, v in (TRAINER | FIXED).items()})

    def instantiate_trainer(self, **kwargs: Any) -> Trainer:
        parts, options = self.config_init, self.config_init.trainer
        for name, value in FIXED.items():
            require(
                options[name] == value,
                f"trainer.{name} is {options[name]} and fdm needs {value}; a run is sized by "
                "trainer.max_steps, and its precision is model.bf16",
            )
        for name in (
            "max_steps",
            "val_check_interval",
            "log_every_n_steps",
            "accumulate_grad_batches",
        ):
            require(
                isinstance(options[name], int) and options[name] >= 1,
                f"trainer.{name} is {options[name]}; it must be a positive whole number",
            )
        bar = Progress(bar=options.enable_progress_bar is not False)
        return super().instantiate_trainer(
            callbacks=[bar, parts.saving, parts.preview, *_listed(options.callbacks)],
            plugins=[Handover(), *_listed(options.plugins)],
            val_check_interval=options.val_check_interval * options.accumulate_grad_batches,
            enable_progress_bar=False,
        )


def _listed(value: Any) -> list:
    return value if isinstance(value, list) else [] if value is None else [value]


def in_place(arguments: list[str]) -> list[str]:
    """A run folder's own config continues that folder, wherever it was copied from."""
    found = []
    for before, argument in itertools.pairwise(["", *arguments]):
        found.append(argument)
        path = Path(argument.removeprefix("--config="))
        is_config = before == "--config" or argument.startswith("--config=")
        if is_config and path.name == "config.yaml" and step_paths(path.parent):
            found.append(f"--trainer.default_root_dir={path.parent}")
    return found


def parse(arguments: list[str]) -> Command:
    logging.getLogger("lightning.pytorch").setLevel(logging.WARNING)
    logging.getLogger("lightning.fabric").setLevel(logging.WARNING)
    logging.getLogger("lightning.pytorch.utilities.rank_zero").setLevel(logging.WARNING)
    for message in (*IRRELEVANT, "LightningCLI's args parameter"):
        warnings.filterwarnings("ignore", message)
    set_parsing_settings(omegaconf_absolute_to_relative_paths=True)
    options = {"prog": "fdm fit", "parser_mode": "omegaconf+", "exit_on_error": False}
    return Command(
        ForcedDiffusion,
        FieldData,
        subclass_mode_data=True,
        args=shipped_configs(in_place(arguments or ["--help"])),
        run=False,
        seed_everything_default=0,
        save_config_callback=None,
        auto_configure_optimizers=False,
        load_from_checkpoint_support=False,
        parser_kwargs={**options, "description": "Train a model. Run it again to resume."},
    )


@contextmanager
def only_writer(run: Path) -> Iterator[None]:
    try:
        run.mkdir(parents=True, exist_ok=True)
        lock = FileLock(run / ".lock", timeout=5).acquire()
    except Timeout as error:
        raise FdmError(f"another fdm fit is writing to {run}") from error
    except OSError as error:
        raise FdmError(f"cannot write to {run}: {error.strerror}") from error
    with lock:
        yield


def data_source(command: Command, config: dict) -> dict:
    """How `fdm evaluate` finds the data again, from any working directory."""
    paths = {
        k: str(v.absolute())
        for k, v in command.config.data.init_args.items()
        if isinstance(v, Path)
    }
    arguments = config["data"].get("init_args", {}) | paths
    arguments.pop("mirror", None)
    return {"class_path": config["data"]["class_path"], "init_args": arguments}


def main(arguments: list[str]) -> None:
    require(
        not any(one.startswith("--data.") and "help" not in one for one in arguments)
        or any(one.partition("=")[0] in ("--config", "-c", "--data") for one in arguments),
        "start from a config, such as --config configs/fields.yaml for your own arrays",
    )
    command = parse(arguments)
    trainer, module, data = command.trainer, command.model, command.datamodule
    run, first = Path(trainer.default_root_dir), trainer.is_global_zero
    say = print if first else lambda *_, **__: None
    text = command.parser.dump(command.config, skip_none=False)
    config, recipe = yaml.safe_load(text), resume.recipe(module, data)
    source = data_source(command, config)
    config["data"].setdefault("init_args", {}).update(source["init_args"])
    module.sampler = command.config_init.sampler
    module.provenance = {"recipe": recipe, "data": source}
    with only_writer(run) if first else nullcontext():
        path, step = None, 0
        if found := resume.find(run, recipe):
            path, checkpoint = found
            step, module.statistics = checkpoint["global_step"], checkpoint["fdm"]["statistics"]
            if trainer.max_steps <= max(step, checkpoint["callbacks"]["Saver"]["gave_up_at"]):
                say(f"{run} is finished, at step {step}; raise --trainer.max_steps to extend it")
                return
            say(f"Resuming from step {step}", flush=True)
        trainer.loggers = [StepCsv(run, step), *trainer.loggers]
        if first:
            write_text(run / "config.yaml", yaml.safe_dump(config, sort_keys=False))
            if command.config_init.wandb.project:
                trainer.loggers.append(command.config_init.wandb.start(run, config))
        trainer.fit(module, datamodule=data, ckpt_path=path, weights_only=True)
    reason = ", where validation had stopped improving" * bool(
        command.config_init.saving.gave_up_at
    )
    say(f"Trained to step {trainer.global_step}{reason}. Next: fdm evaluate {run}")
