"""The run folder: who may write to it, and whether the present call can continue it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import yaml
from filelock import FileLock, Timeout

from fdm.classes import differences
from fdm.errors import FdmError, require
from fdm.io.files import claim, write_text, writing
from fdm.model.checkpoint import best_path, first_whole, read, step_paths

FILES = ("config.yaml", "metrics.csv", "wandb-id.txt", "checkpoints/best.ckpt")
FILES_BY_STEP = ("checkpoints/step-*.ckpt", "previews/samples-*.png", "previews/spectra-*.png")
# Where a run happens is no change to it.
PLACES = {
    *(f"trainer.{name}" for name in ("accelerator", "devices", "num_nodes", "strategy")),
    *(f"trainer.{name}" for name in ("default_root_dir", "enable_progress_bar")),
    *(f"data.init_args.{name}" for name in ("path", "root", "num_workers")),
}
EPOCH = {"data.init_args.batch_size"} | {
    f"trainer.{name}"
    for name in ("devices", "num_nodes", "accumulate_grad_batches", "limit_train_batches")
}


@contextmanager
def only_writer(run: Path) -> Iterator[None]:
    claim(run, (*FILES, *FILES_BY_STEP), earlier=bool(step_paths(run)))
    with writing(run):
        try:
            lock = FileLock(run / ".lock", timeout=5).acquire()
        except Timeout as error:
            raise FdmError(f"another fit is writing to {run}") from error
    with lock:
        yield


def find(run: Path, recipe_after: Callable[[dict | None], dict]) -> tuple[Path, dict] | None:
    """The newest whole checkpoint. A run of another recipe is refused."""
    found = first_whole(paths) if (paths := step_paths(run)) else None
    earlier = found[1] if found else read(best_path(run)) if best_path(run).exists() else None
    recipe = recipe_after(earlier and earlier["fdm"]["recipe"]["data"])
    if earlier:
        changes = "; ".join(how for _, how in differences(earlier["fdm"]["recipe"], recipe))
        require(not changes, f"{run} holds another run: {changes}. Choose another `run`")
        require(
            found,
            f"{run} holds a trained model but no step checkpoint to resume from; choose another "
            "`run`",
        )
    return found


def stored_config(run: Path) -> dict:
    with suppress(OSError, ValueError, yaml.YAMLError):
        return dict(yaml.safe_load((run / "config.yaml").read_bytes()) or {})
    return {}


def store_config(run: Path, config: dict) -> None:
    if stored_config(run) != config:  # otherwise its comments stay
        write_text(run / "config.yaml", yaml.safe_dump(config, sort_keys=False))


def is_finished(run: Path, checkpoint: dict, config: dict) -> bool:
    """A setting that a finished run would ignore is refused."""
    state, limits = checkpoint["callbacks"]["Saver"], config["trainer"]
    earlier = state.get("config") or stored_config(run)  # format 2 has only the file
    before = earlier.get("trainer", {})
    if limits["max_epochs"] != -1:  # the schedule of the learning rate rests on an epoch's steps
        changes = [how for name, how in differences(earlier, config) if name in EPOCH]
        require(not changes, f"a run with `max_epochs` keeps its epochs: {'; '.join(changes)}")
    extended = any(limits[name] != before.get(name) for name in ("max_steps", "max_epochs"))
    if not (
        0 <= limits["max_steps"] <= max(checkpoint["global_step"], state["gave_up_at"])
        or 0 <= limits["max_epochs"] <= checkpoint["epoch"]
        or (state["gave_up_at"] and not extended)
    ):
        return False
    changes = [how for name, how in differences(earlier or config, config) if name not in PLACES]
    require(
        not changes,
        f"{run} is finished, so this would have no effect: {'; '.join(changes)}. Raise "
        "`max_steps` to train on, or give a sampler's or a test's options when you use the run",
    )
    return True
