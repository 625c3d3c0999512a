"""Decide whether a run folder can be continued by the present command."""

from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any

from fdm.data.base import FieldData
from fdm.errors import require
from fdm.model.checkpoint import best_path, first_whole, read, step_paths
from fdm.training.module import ForcedDiffusion


def recipe(module: ForcedDiffusion, data: FieldData) -> dict:
    """What must stay the same for a resumed run to be the same run."""
    examples = data.examples
    return {
        "model": {**asdict(module.settings), "optimizer": module.optimizer, "times": module.times},
        "data": {
            "class": type(data).__name__,
            "shape": list(examples.layout.shape()),
            "bases": list(examples.layout.kinds),
            "condition": examples.condition_layout and list(examples.condition_layout.shape()),
            "split": [len(examples.train), len(examples.validation)],
            **examples.identity,
        },
        "seed_everything": module.seed,
    }


def differences(old: Any, new: Any, name: str = "") -> Iterator[str]:
    if isinstance(old, dict) and isinstance(new, dict):
        for key in {**old, **new}:
            yield from differences(old.get(key), new.get(key), f"{name}.{key}".lstrip("."))
    elif old != new:
        yield f"{name} was {old} and is now {new}"


def find(run: Path, wanted: dict) -> tuple[Path, dict] | None:
    """The newest whole checkpoint. A run of another recipe is refused."""
    found = first_whole(paths) if (paths := step_paths(run)) else None
    earlier = found[1] if found else read(best_path(run)) if best_path(run).exists() else None
    if earlier:
        changes = "; ".join(differences(earlier["fdm"]["recipe"], wanted))
        require(
            not changes,
            f"{run} holds another run: {changes}. Choose another --trainer.default_root_dir",
        )
        require(
            found,
            f"{run} holds a trained model but no step checkpoint to resume from; choose another "
            "--trainer.default_root_dir",
        )
    return found
