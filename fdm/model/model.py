"""The model as users see it: arrays in their own units and axis order."""

import math
import warnings
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import asdict
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fdm.classes import plain, require_stored
from fdm.errors import FdmError, require
from fdm.io.files import require_no_input
from fdm.io.output import Output
from fdm.io.spool import Drawn, Spool
from fdm.io.stations import Stations
from fdm.model import checkpoint as checkpoints
from fdm.model.batching import batches, checked_batch, default_batch
from fdm.model.checkpoint import AVERAGE, FORMAT
from fdm.model.conditions import read_conditions
from fdm.model.ensemble import Ensemble
from fdm.model.extent import extent_of, headers_of
from fdm.model.instrument import Instrument
from fdm.model.inversion import Inversion, Refinement
from fdm.model.measured import observations
from fdm.model.prior import Prior
from fdm.model.reaction import probe
from fdm.model.settings import Settings, built
from fdm.model.whole import WholeInversion, decoded, draw_whole
from fdm.posterior.operators import Operator
from fdm.posterior.solve import STEPS as POSTERIOR_STEPS
from fdm.posterior.solve import Method
from fdm.resources import require_memory
from fdm.sampling.noise import seeded
from fdm.sampling.sampler import Sampler
from fdm.space.axis import Axis
from fdm.space.layout import Layout
from fdm.space.statistics import Statistics


class Model(Prior):
    """A trained model, as `fdm.fit` and `fdm.load` return it."""

    name, step = "fdm", 0  # of the run, and of its training
    origin: dict  # the run's recipe, and how to open its data again
    instrument: Instrument | None = None  # if it was trained on simulations
    data: Any = None  # the DataModule, if this process trained the model

    def sample(self, num: int = 1, *, labelled: bool = False, **options: Any) -> Any:
        """`num` samples as one array, (num, *shape) or (cases, num, *shape).

        With `labelled` it is a DataArray, or a Dataset of several variables. It takes the options
        of `stream`.
        """
        ensemble = self.stream(num, **options)
        require_memory(
            ensemble.output.bytes, "this ensemble", "read it in batches from model.stream"
        )
        samples = ensemble.gather()
        if ensemble.observation and (doubt := ensemble.observation.doubt()):
            warnings.warn(doubt, stacklevel=2)
        return ensemble.output.labelled(samples) if labelled else samples

    @torch.inference_mode(False)  # posteriors take gradients
    def stream(
        self,
        num: int,
        *,
        grid: Sequence[int] | None = None,
        extent: Sequence[int] | None = None,
        seed: int = 0,
        condition: Any = None,
        observed: Any = None,
        stations: Any = None,
        noise: Any = None,
        operator: Operator | list | None = None,
        method: Method = "auto",
        refine: bool = False,
        summary: str | Sequence[str] | None = None,
        batch_size: int | None = None,
        devices: int = 1,
        sampler: Sampler | None = None,
        spool: Spool | None = None,
        **changes: Any,
    ) -> Ensemble:
        """Samples in batches. Sample i depends on the seed, and not on num, batch_size or devices.

        Args:
            grid: One size for each axis. By default the training grid.
            extent: A larger domain, in training cells. For a model of patches it is by default
                that of a larger `observed` or `condition`, unless a `grid` is given.
            condition: One condition or a stack of them, for a model trained on pairs.
            observed: Measured values, or a stack of cases; NaN marks what was not measured.
            stations: Or a table of them: a DataFrame, a CSV file or `Stations`.
            noise: Their standard deviation: one number, one for each value, or `Correlated`.
            operator: Any function from one field to the values. By default the identity. With a
                list of operators, `observed` and `noise` are lists too.
            method: The posterior's sampler: "auto", "particles", "chains", "refit" or "langevin".
            refine: For a model trained on simulations: make the members fit the values, through
                `operator`. Without it an operator only measures their misfit.
            summary: Any of mean, std, min, median, max and quantiles such as q05, in place of
                the members.
            sampler: Another `Sampler` than the model's.
            spool: Where the command keeps finished batches.
            changes: Changes to the sampler, such as steps=16.
        """
        for name, value in ("num", num), ("batch_size", batch_size), ("devices", devices):
            require(value is None or value >= 1, f"`{name}` is {value}; it must be at least 1")
        require(seed is not None and seed >= 0, f"`seed` is {seed}; it must be 0 or more")
        sampler = built(Sampler, sampler)
        if stations is not None:
            require(observed is None, "give `observed` or `stations`, and not both")
            observed = stations if isinstance(stations, Stations) else Stations(stations)
        measured = noise is not None or operator is not None
        require(
            observed is not None or not measured, "`noise` and `operator` need `observed` values"
        )
        require(
            not refine or (self.instrument and measured),
            "`refine` needs a model trained on simulations, and their `operator`",
        )
        if learned := self.instrument and condition is None:
            assert self.instrument
            require(observed is not None, f"give `observed`, the values of {self.instrument.name}")
            condition = self.instrument.condition(observed, noise, self.layout)
            observed, noise = None if operator is None else observed, self.instrument.noise
        found = self.is_patch and grid is None and operator is None
        require(extent is None or not self.instrument, "a simulator fixes this model's extent")
        wide = extent_of(self, extent, observed, condition, found and not self.instrument)
        require(
            not self.reaction or (observed is None and not wide),
            "a model with a `drift` draws neither posteriors nor a larger `extent`",
        )
        if observed is not None and not learned:
            require(not self.instrument, "give `observed` or `condition`, and not both")
            require(
                not {"integrator", "spacing"} & set(changes),
                "a posterior has its own integrator and spacing; leave those options out",
            )
            changes = changes if sampler or wide else {"steps": POSTERIOR_STEPS, **changes}
        settings = built(type(sampler or self.sampler), vars(sampler or self.sampler) | changes)
        layout = wide.layout if wide else self.layout
        sizes = layout.check_grid(grid)
        batch = checked_batch(self, batch_size, num, sizes, wide.layout if wide else None)
        conditions = read_conditions(self, condition, wide)
        case_axis, observation = conditions.axis, None
        if observed is not None:
            require(not case_axis, "with `observed` values, give one condition and not a stack")
            case_axis, cases = observations(
                layout, layout.grid if wide else sizes, observed, noise, operator, self.space.inside
            )
            kind: Any = partial(Refinement, refine=refine) if self.instrument else Inversion
            observation = (partial(WholeInversion, extent=wide) if wide else kind)(
                model=self,
                cases=cases,
                grid=sizes,
                conditions=conditions.read(np.zeros(1, int)),
                sampler=settings,
                method=method,
                batch_size=batch,
            )

        def job(model: Prior, start: int, stop: int) -> tuple[Tensor, Tensor]:
            cases, members = np.divmod(np.arange(start, stop), num)
            if observation:
                parts = [(int(case), members[cases == case].tolist()) for case in np.unique(cases)]
                drawn = [observation.draw(model, seed, *part) for part in parts]
                return torch.cat([one[0] for one in drawn]), torch.cat([one[1] for one in drawn])
            keys = [(seed, case, member) for case, member in zip(cases, members, strict=True)]
            given = conditions.read(cases)
            if not wide:
                return model.draw(keys, settings, sizes, given), torch.empty(0)
            scores = draw_whole(model, keys, settings, wide, given)
            return decoded(model, scores, wide, sizes), torch.empty(0)

        def fields(drawn: Iterator[Drawn]) -> Iterator[np.ndarray]:
            for values, misfits in drawn:
                if observation:
                    observation.misfits += misfits.tolist()
                yield values

        leading = [Axis(size=num, name="sample")]
        if case_axis:
            known = case_axis.name and (case_axis.coordinates or case_axis.labels)
            leading.insert(0, case_axis if known else Axis(size=case_axis.size, name="condition"))
        total = math.prod(axis.size for axis in leading)
        like = headers_of(
            [observed if operator is None else None, condition], layout, (total // num, *sizes)
        )
        ensemble = Ensemble(
            Output(leading, layout, sizes, like, conditions.warning),
            fields(batches(self, job, total, batch, devices, spool)),
            observation,
        )
        return ensemble if summary is None else ensemble.summarized(np.ravel(summary).tolist())

    def save(self, path: str | Path) -> None:
        """Write one file, which `fdm.load` and the commands open."""
        if not (torch.distributed.is_initialized() and torch.distributed.get_rank()):
            checkpoints.write(self.checkpoint(), self.output(path))

    def output(self, path: str | Path, inputs: Iterable = ()) -> Path:
        """A place to write that is no input, and none of a run's own files."""
        path = Path(path).expanduser()
        require_no_input(path, [*self.origin["files"], *inputs])
        require(not checkpoints.belongs_to_run(path), f"{path} is part of a run; write elsewhere")
        return path

    def checkpoint(self) -> dict:
        return {
            "global_step": self.step,
            "pytorch-lightning_version": version("lightning"),  # load_from_checkpoint reads it
            "state_dict": self.state_dict(prefix=AVERAGE),
            "fdm": self.blueprint(),
        }

    def blueprint(self) -> dict:
        """Tensors and plain values from which the model is rebuilt."""
        return {
            "format": FORMAT,
            "settings": plain(self.settings),
            "layout": asdict(self.layout),
            "condition_layout": self.condition_layout and asdict(self.condition_layout),
            "statistics": {k: v for k, v in vars(self.statistics).items() if v is not None},
            "sampler": plain(self.sampler),
            "instrument": self.instrument and asdict(self.instrument),
            "drift": self.reaction and probe(self.reaction, self.layout),
            **self.origin,
        }

    def __getstate__(self) -> dict:
        """A copy for another device needs neither the data nor its trainer."""
        return {**vars(self), "data": None, "memory": {}}

    def batch_size(self, grid: Sequence[int]) -> int:
        return default_batch(self, grid)

    @property
    def is_patch(self) -> bool:
        """Whether its examples were cut from larger sections."""
        data = self.origin["data"]
        return bool(data["init_args"].get("patch")) or data["class_path"] == "fdm.data.Seismic"


def rebuild(
    saved: dict,
    trust: Collection[str] | None,
    network: Any = None,
    sampler: Sampler | None = None,
    drift: Any = None,
    **changes: Any,
) -> Model:
    """An untrained model from a blueprint. `trust` None imports whatever it names."""
    objects = {"network": network, "drift": drift}
    require(drift is None or saved["settings"].get("drift"), "this model has no `drift`")
    settings = Settings(**saved["settings"] | {k: v for k, v in objects.items() if v is not None})
    if sampler is None:
        require_stored(saved["sampler"], "sampler")
    sampler = built(Sampler, sampler or saved["sampler"] | changes)
    with seeded(0):
        model = Model(
            settings,
            Layout.from_dict(saved["layout"]),
            saved["condition_layout"] and Layout.from_dict(saved["condition_layout"]),
            Statistics(**saved["statistics"]),
            sampler=built(type(sampler), vars(sampler) | changes),
            trust=trust,
        )
    require(
        not model.reaction
        or probe(model.reaction, model.layout).allclose(saved["drift"], atol=1e-3),
        "this `drift` gives other values than the one that the model was trained with",
    )
    model.origin = {name: saved[name] for name in ("recipe", "data", "files")}
    model.instrument = saved["instrument"] and Instrument.from_dict(saved["instrument"])
    return model.requires_grad_(False).eval()


def restore(checkpoint: dict, trust: Collection[str] | None, **objects: Any) -> Model:
    model, weights = rebuild(checkpoint["fdm"], trust, **objects), checkpoint["state_dict"].items()
    try:
        model.load_state_dict(
            {name.removeprefix(AVERAGE): one for name, one in weights if name.startswith(AVERAGE)}
        )
    except RuntimeError as error:
        raise FdmError("the weights do not fit this `network`; pass the one trained") from error
    model.step = checkpoint["global_step"]
    return model


@torch.inference_mode(False)  # posteriors take gradients through the weights
def load(run: str | Path, *, trust: Collection[str] = (), **objects: Any) -> Model:
    """Open a run folder, a checkpoint or a saved model, on a GPU if there is one.

    Args:
        trust: Modules outside fdm that the run may import its network or drift from.
        objects: The `network`, `drift`, `sampler`, `start` or `integrator`, if training was
            given an object of your own. Code is never stored.
    """
    model = restore(checkpoints.open_run(Path(run).expanduser()), trust or (), **objects)
    model.name = Path(run).resolve().name
    return model.to("cuda" if torch.cuda.is_available() else "cpu")
