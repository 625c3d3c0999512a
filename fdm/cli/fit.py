"""fdm fit."""

import itertools
from pathlib import Path
from typing import Any

import yaml
from jsonargparse import ArgumentParser, set_parsing_settings
from lightning import Trainer

import fdm
from fdm.api.fitting import GROUPS, TRAINER
from fdm.classes import defaults, import_named, plain
from fdm.cli.measuring import read_noise
from fdm.cli.parsing import shipped_configs
from fdm.data import Mixture, MnistSdf, Seismic
from fdm.data.base import FieldData
from fdm.data.simulated import SIMULATIONS
from fdm.errors import require
from fdm.io.readers import Input, Reading
from fdm.model.checkpoint import step_paths
from fdm.training.callbacks.saving import Saver

SIMULATOR = ("operator", "noise", "noise_covariance", "simulations")
FLAGS = {
    **{name: f"{group}.{name}" for group in reversed(GROUPS) for name in GROUPS[group]},
    **{name: f"data.{name}" for name in defaults(Mixture) | defaults(MnistSdf) | defaults(Seismic)},
    **{
        name: name
        for name in (*SIMULATOR, "workers", "wandb.offline", "preview.num", "preview.every")
    },
    "steps": "sampler.steps",
    "run": "trainer.default_root_dir",
    "seed": "seed_everything",
}
# What only Python can be given: objects, and what belongs to a user's own loader.
PYTHON_ONLY = {"sampler", "seed", "channel_axis", "covariance", "network", "drift", "folder"}


def make_parser() -> ArgumentParser:
    set_parsing_settings(omegaconf_absolute_to_relative_paths=True)
    parser = ArgumentParser(
        prog="fdm fit",
        description="Train a model. Run it again to resume.",
        parser_mode="omegaconf+",
        exit_on_error=False,
    )
    parser.add_argument("-c", "--config", action="config", help="A YAML file. Give any number.")
    parser.add_argument("--seed_everything", type=int, default=0, help="The seed of the run.")
    parser.add_argument(
        "--operator",
        type=str | None,
        help="Learn the posterior of this simulator's values: module.function.",
    )
    parser.add_argument(
        "--noise", type=float | Path | None, help="Their deviation, or a file of them."
    )
    parser.add_argument(
        "--noise_covariance", type=Path | None, help="A file with their covariance."
    )
    parser.add_argument("--simulations", type=int, default=SIMULATIONS, help="At most this many.")
    parser.add_argument("--workers", type=int | None, help="Processes that simulate.")
    parser.add_subclass_arguments(FieldData, "data", required=True)
    groups: dict[str, Any] = {"instantiate": False, "skip": PYTHON_ONLY}
    parser.add_class_arguments(fdm.ForcedDiffusion, "model", **groups)
    parser.add_argument("--model.network", default="fdm.networks.UNet", help="module.Class")
    parser.add_argument(
        "--model.drift", type=str | None, help="A bounded drift of the reference: module.function"
    )
    parser.add_class_arguments(fdm.Covariance, "model.covariance")
    parser.add_class_arguments(Trainer, "trainer", instantiate=False, fail_untyped=False)
    parser.add_class_arguments(fdm.Sampler, "sampler")
    for name, kind in ("preview", fdm.Preview), ("saving", Saver), ("wandb", fdm.Wandb):
        parser.add_class_arguments(kind, name, **groups)
    trainer = TRAINER | {"default_root_dir": "runs/model"}
    parser.set_defaults({f"trainer.{name}": value for name, value in trainer.items()})
    return parser


def in_place(arguments: list[str]) -> list[str]:
    """A run folder's own config continues that folder, wherever it was copied from."""
    found = []
    for before, argument in itertools.pairwise(["", *arguments]):
        found.append(argument)
        path = Path(argument.removeprefix("--config="))
        is_config = before in ("--config", "-c") or argument.startswith("--config=")
        if is_config and path.name == "config.yaml" and step_paths(path.parent):
            found.append(f"--trainer.default_root_dir={path.parent}")
    return found


def parse(arguments: list[str]) -> dict[str, Any]:
    """The arguments of `fdm.fit`."""
    require(
        not any(one.startswith("--data.") and "help" not in one for one in arguments)
        or any(one.partition("=")[0] in ("--config", "-c", "--data") for one in arguments),
        "start from a config, such as --config configs/fields.yaml for your own arrays",
    )
    parser = make_parser()
    config = parser.parse_args(shipped_configs(in_place(arguments or ["--help"])))
    spelled = yaml.safe_load(parser.dump(config, skip_unset=False))
    parts = parser.instantiate(config)
    trainer = vars(parts.trainer).copy()
    noise = read_noise(parts.noise, parts.noise_covariance, Reading())
    return {
        "data": parts.data,
        "run": trainer.pop("default_root_dir"),
        "seed": parts.seed_everything,
        "sampler": parts.sampler,
        "preview": vars(parts.preview),
        "wandb": vars(parts.wandb),
        "operator": parts.operator and import_named(parts.operator, None),
        "noise": noise.values() if isinstance(noise, Input) else noise,
        "simulations": parts.simulations,
        "workers": parts.workers,
        "config": {
            "trainer": {k: v for k, v in spelled["trainer"].items() if isinstance(v, dict | list)},
            "simulator": parts.operator and plain({name: parts[name] for name in SIMULATOR}),
        },
        **vars(parts.model),
        **vars(parts.saving),
        **trainer,
    }


def main(arguments: list[str]) -> None:
    fdm.fit(**parse(arguments))
