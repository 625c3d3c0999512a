"""Pairs from a simulator: each field, given the best linear estimate from its noisy values."""

import itertools
import tempfile
import zlib
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import h5py
import numpy as np
import torch
from filelock import FileLock

from fdm.data.base import Examples, FieldData
from fdm.data.batches import Split
from fdm.errors import require
from fdm.io import simulations
from fdm.io.array import reading
from fdm.io.files import writing
from fdm.model.instrument import Instrument
from fdm.model.observation import Errors
from fdm.posterior.forward import Forward, bind
from fdm.resources import require_memory
from fdm.space.layout import spread_out
from fdm.space.ridge import fit_ridge

SIMULATIONS, HELD_OUT = 10000, 256


def _simulate(forward: Forward, number: int, field: np.ndarray) -> dict[str, np.ndarray]:
    with torch.no_grad():
        return {"values": forward(torch.from_numpy(field).double())[0].numpy()}


class Simulated(FieldData):
    """What `fdm.fit(fields, operator=..., noise=...)` trains on.

    Args:
        data: The fields.
        operator: The simulator, a function of one field.
        noise: Its noise, as for `model.sample`.
        simulations: The most training fields to simulate.
        workers: Processes. By default every core, if the job is long enough to gain.
        folder: Where to keep the values, so that a second call resumes.
    """

    def __init__(
        self,
        data: FieldData,
        operator: Any,
        noise: Any,
        simulations: int = SIMULATIONS,
        workers: int | None = None,
        folder: Path | None = None,
    ) -> None:
        super().__init__(batch_size=data.batch_size, num_workers=data.num_workers)
        require(operator is not None, "`noise` needs the `operator` that it is added to")
        require(simulations >= 16, f"`simulations` is {simulations}; it must be at least 16")
        self.data, self.operator, self.noise = data, operator, noise
        self.count, self.workers, self.folder = simulations, workers, folder
        self.source, self.files = data.source, data.files  # type: ignore[method-assign]

    def continuing(self, recipe: dict | None) -> FieldData:
        self.data.continuing(recipe)
        return self

    def open(self) -> Examples:
        examples, layout = self.data.examples, self.data.examples.layout
        require(not examples.condition_layout, "give either a condition or an `operator`")
        require(not examples.train.coarse, "a simulator needs examples on one grid")
        require(
            not (examples.gaps and examples.gaps.share), "a simulator needs examples without gaps"
        )
        splits = examples.train, examples.validation, examples.test
        counts = self.count, HELD_OUT, HELD_OUT
        first = torch.from_numpy(examples.train.fields[np.arange(2)]).double()
        forward = bind(self.operator, layout, first[0])
        probed = forward(first).detach().numpy()
        errors = Errors(self.noise, np.ones(probed.shape[1:], bool))
        size = min(self.count, len(examples.train)) * (layout.size + probed[0].size)
        require_memory(48 * size, "simulating these pairs", "lower `simulations`")
        parts = [one.fields[spread_out(len(one), n)] for one, n in zip(splits, counts, strict=True)]
        fields = np.concatenate(parts)
        values = errors.whiten(torch.from_numpy(self._values(forward, fields, probed)))
        values += torch.from_numpy(np.random.default_rng(0).standard_normal(values.shape))

        x, trained = torch.from_numpy(fields).nan_to_num(), len(parts[0])
        cells = np.moveaxis(fields[:trained], 1, 0).reshape(layout.channels, -1)
        scale = torch.from_numpy(np.nanstd(cells, 1, ddof=1)).clamp(min=1e-300)
        scale = scale.double().repeat_interleave(layout.size // layout.channels)
        ridge, left_out = fit_ridge(values[:trained], x[:trained].flatten(1) / scale)
        estimates = scale * torch.cat([left_out, ridge(values[trained:])])
        edges = list(itertools.accumulate(map(len, parts)))[:-1]
        given = np.split(estimates.view(x.shape).numpy() + 0 * fields, edges)
        train, validation, test = map(Split, parts, given)
        return replace(
            examples,
            train=train,
            validation=validation,
            test=test,
            condition_layout=layout,
            instrument=Instrument(forward.name, probed.shape[1:], errors.root, ridge, scale),
            identity=examples.identity | {"values": _checksum(probed, errors.root.numpy())},
            notes=[
                *examples.notes,
                f"{forward.name} gives {probed[0].size:,} values of each field",
            ],
        )

    def _values(self, forward: Forward, fields: np.ndarray, probed: np.ndarray) -> np.ndarray:
        """The file is named by the fields and by what the simulator makes of two of them."""
        with tempfile.TemporaryDirectory() as scratch:
            path = Path(self.folder or scratch, f"simulations-{_checksum(fields, probed):08x}.h5")
            with writing(path):
                path.parent.mkdir(parents=True, exist_ok=True)
                lock = FileLock(path.with_name(".simulating")).acquire()  # other ranks wait here
            with lock:
                if not path.exists():
                    shape = len(fields), *probed.shape[1:]
                    simulations.allocate(path, {"values": shape}, "float64", {})
                work = partial(_simulate, forward)
                simulations.fill(path, work, lambda k: fields[k : k + 1], len(fields), self.workers)
                with reading(path), h5py.File(path, "r") as file:
                    return file["values"][...]


def _checksum(fields: np.ndarray, values: np.ndarray) -> int:
    """Of about three digits of the values, so that another machine's rounding rarely shows."""
    rounded = (values / abs(values).max().clip(1e-300)).round(3) + 0.0
    size = f"{abs(values).max():.3g}".encode()
    return zlib.crc32(np.ascontiguousarray(fields).data, zlib.crc32(rounded.tobytes() + size))
