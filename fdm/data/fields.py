"""A DataModule for the arrays in a user's own file."""

import itertools
import math
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal, get_args

import numpy as np

from fdm.data.base import Examples, FieldData
from fdm.data.batches import Split
from fdm.data.coarse import with_coarse
from fdm.data.held_out import open_like, require_no_marks, require_unseen
from fdm.data.layouts import gaps_of, read_conditions, read_fields
from fdm.data.patches import fitting, require_other_ground, split_patches, tiles
from fdm.data.sections import Sections, open_sections, with_conditions
from fdm.data.sources import Choice, describe
from fdm.data.splits import MIN_EXAMPLES, Kind, choose_splitting, split_rows
from fdm.errors import require
from fdm.io.array import IN_MEMORY, Array, Rows
from fdm.io.readers import SEGY, Columns, Input, Keys, Reading
from fdm.io.scan import require_no_mark
from fdm.io.unpack import unpacked
from fdm.space.gaps import Gaps


class Fields(FieldData):
    """Gridded functions from NumPy, HDF5, NetCDF, Zarr, MATLAB, CSV or SEG-Y files.

    Args:
        path: The file, or a wildcard for several.
        key: The array to read. Several keys make one channel each, or with `patch` more sections.
        condition_key: The array or arrays that each example is conditioned on.
        condition_path: The file that holds them, if it is another.
        example_axis: The name or number of the axis that counts examples, or "file" if each file
            is one. By default the first, unless the names say otherwise.
        channel_axis: The axis of the array that holds channels, or 0 if none does. With `patch`,
            "key" makes each key a channel.
        condition_channel_axis: The same for the condition.
        periodic: The axes of the array that are periodic. A whole circle of longitude is found.
        patch: Cut examples of this size from large sections or volumes.
        test_path: A file of test examples with the same keys, in place of a share of `path`.
        coarse_path: More training examples, on coarser grids of the same domain.
        split: Hold out "random" examples, or "blocks" at the end with a gap before them. By
            default blocks if neighbouring examples are alike.
        header: Whether the first row of a CSV file is labels.
        index_column: Whether its first column is.
        columns: Its columns of values: names, wildcards, numbers from 1, or a range FIRST:LAST.
        decimal: Its decimal mark.
        line_bytes: The header bytes of a SEG-Y file's inline and crossline, or [] for one line.
        missing: Values that mark a gap, such as -999, or [] if every value is real.
        valid_range: Whether values outside a file's valid range are missing.
        sparse: The absent chunks of a Zarr store are zeros.
        as_is: Match the cells of several arrays by position, whatever their axes and units say.
    """

    def __init__(
        self,
        *,
        path: Path | None = None,
        key: Keys = None,
        condition_key: Keys = None,
        condition_path: Path | None = None,
        example_axis: Choice = None,
        channel_axis: Choice = None,
        condition_channel_axis: Choice = None,
        periodic: list[int | str] | None = None,
        patch: list[int] | None = None,
        test_path: Path | None = None,
        coarse_path: Path | None = None,
        split: Kind = "auto",
        header: bool | None = None,
        index_column: bool | None = None,
        columns: Columns = None,
        decimal: Literal[".", ","] | None = None,
        line_bytes: list[int] | None = None,
        missing: float | list[float] | None = None,
        valid_range: bool | None = None,
        sparse: bool = False,
        as_is: bool = False,
        **loading: Any,
    ) -> None:
        super().__init__(**loading)
        self.given: tuple[Any, Any] = path, condition_path
        self.path, self.test_path = Path(path or IN_MEMORY), test_path and Path(test_path)
        self.coarse: Any = coarse_path
        self.key, self.condition_key, self.patch = key, condition_key, patch
        self.channel_axis, self.condition_channel_axis = channel_axis, condition_channel_axis
        self.example_axis, self.periodic, self.split = example_axis, periodic, split
        require(split in get_args(Kind), f"`split` is {split!r}, not one of {get_args(Kind)}")
        self.how = Reading(
            header=header,
            index_column=index_column,
            columns=columns,
            decimal=decimal,
            line_bytes=line_bytes,
            missing=missing,
            valid_range=valid_range,
            sparse=sparse,
            as_is=as_is,
        )

    def inputs(self, fields: Any, condition: Any) -> tuple[Input, Input]:
        own = replace(self.how, header=None, index_column=None, columns=None)  # of another table
        return Input(fields, self.key, self.how), Input(
            condition, self.condition_key, own, "condition_key"
        )

    def open(self) -> Examples:
        require(self.given[0] is not None, "name your file with `path`")
        if self.patch:
            require(self.coarse is None, "patches share one resolution; leave out `coarse_path`")
            return self._open_patches(list(self.patch))
        whole, examples = self._open(*self.inputs(*self.given))
        count = len(whole)
        require(
            count >= MIN_EXAMPLES,
            f"{self.path} holds {count} example{'s' * (count > 1)} and training needs "
            f"{MIN_EXAMPLES}; set `example_axis`, or to cut many from one section `patch`",
        )
        if self.how.missing is None and self.earlier is None:
            require_no_marks(whole)
        self.splitting = choose_splitting(whole, self.split, not self.test_path, self.earlier)
        rows = self.partition(whole)
        parts, gap = [self._select(whole, one) for one in rows], (self.splitting or {}).get("gap")
        if self.test_path:
            parts[2] = self.open_test(self.test_path, examples)
            require_unseen(parts[2], parts[:2], strictly=self.splitting is not None)
        notes = [f"Neighbours are alike, so the last examples are held out, {gap} apart"]
        notes = notes if gap else []
        if unused := count - len({*np.concatenate(rows)}):
            notes.append(f"{unused:,} examples lie between those or are empty, and are left out")
        examples = replace(
            examples,
            train=parts[0],
            validation=parts[1],
            test=parts[2],
            identity=examples.identity | ({"splitting": self.splitting} if self.splitting else {}),
            notes=examples.notes + notes,
            gaps=gaps_of(whole.fields),
            memory=gap or 0,
        )
        if self.coarse is None:
            return examples
        source = Input(self.coarse, self.key, self.how)
        return with_coarse(examples, source, self.example_axis, self.how.missing is None)

    def open_test(self, path: Path, examples: Examples) -> Split:
        if self.patch:
            sections = fitting(self._sections(path, None, examples)[0].sections, self.patch)[0]
            require_other_ground(sections, self.sections)
            return tiles(sections, list(self.patch), bool(examples.gaps)).split(examples.layout)
        layouts = examples.layout, examples.condition_layout
        test = open_like(*layouts, *self.inputs(path, None), self.example_axis)
        if self.how.missing is None and self.splitting:
            require_no_marks(test)
        return self._select(test, self.test_rows(path, len(test)))

    def partition(self, whole: Any) -> list[np.ndarray]:
        """Training, validation and test rows."""
        return split_rows(whole.fields, self.splitting)

    def test_rows(self, path: Path, count: int) -> np.ndarray:
        return np.arange(count)

    def _select(self, whole: Split, indices: np.ndarray) -> Split:
        stacks: list[Any] = [whole.fields, whole.conditions]
        return Split(*(replace(rows, indices=indices) for rows in stacks if rows is not None))

    def _open(self, source: Input, condition: Input) -> tuple[Any, Examples]:
        require(
            self.path.suffix.lower() not in SEGY,
            f"{self.path} holds seismic sections; cut examples from them with `patch=[64,64]`",
        )
        arrays, layout = read_fields(source, self.example_axis, self.channel_axis, self.periodic)
        given, condition_layout = list[Array](), None
        if condition.key is not None or condition.source is not None:
            if condition.source is None:
                condition = replace(condition, source=source.source)
            axes = self.example_axis, self.condition_channel_axis
            given, condition_layout = read_conditions(condition, arrays[0], layout, *axes)
        everything, count = np.arange(arrays[0].shape[0]), len(arrays)
        arrays = unpacked(arrays + given)
        whole = Split(Rows(arrays[:count], layout, everything))
        if condition_layout:
            whole.conditions = Rows(arrays[count:], condition_layout, everything)
        for array in arrays[count:]:
            array.require_whole("a condition must be whole")
        return whole, Examples(
            layout=layout,
            condition_layout=condition_layout,
            train=whole,
            validation=whole,
            test=whole,
            identity={"checksum": [array.scan.checksum for array in arrays]},
            notes=describe(arrays),
        )

    def _sections(
        self, fields: Any, condition: Any, like: Examples | None = None
    ) -> list[Sections]:
        """Those of the fields, and of their condition if they have one."""
        source, given = self.inputs(fields, condition)
        layouts = (like.layout, like.condition_layout) if like else (None, None)
        axes = self.example_axis, self.channel_axis
        found = [open_sections(source, list(self.patch or ()), *axes, layouts[0])]
        if condition is not None or self.condition_key is not None or layouts[1]:
            if condition is None:
                given = replace(given, source=fields)
                require(
                    given.key is not None,
                    "held-out sections need their condition, by `condition_key`",
                )
            found.append(
                with_conditions(
                    found[0], given, self.example_axis, self.condition_channel_axis, layouts[1]
                )
            )
        for array in itertools.chain(*(one.arrays for one in found)):
            if self.how.missing is None and (self.earlier is None or like):
                require_no_mark(array)
        return found

    def _open_patches(self, patch: list[int]) -> Examples:
        require(not self.periodic, "a patch is not periodic; leave out `periodic`")
        found, *given = self._sections(*self.given)
        self.sections, notes = fitting(found.sections, patch)
        kind = "regions and no test" if self.test_path else "regions"
        kind = kind if self.earlier is None else self.earlier.get("splitting", "")
        train, *held_out = split_patches(
            self.sections, patch, released=not kind, test=kind in ("", "regions")
        )
        used = {id(one.array) for section in self.sections for one in (section, *section.beside)}
        arrays = [one for one in found.arrays if id(one) in used]
        arrays += given[0].arrays if given else []
        cells = sum(math.prod(section.shape) for section in self.sections)
        examples = Examples(
            layout=found.layout,
            condition_layout=given[0].layout if given else None,
            train=train.split(found.layout),
            validation=held_out[0].split(found.layout),
            test=held_out[-1].split(found.layout),
            identity={"checksum": [array.scan.checksum for array in arrays]}
            | ({"splitting": kind} if kind else {}),
            gaps=Gaps(None, train.missing) if train.missing else None,
            notes=[
                *describe(arrays),
                *notes,
                *train.notes,
                f"{len(self.sections)} sections of {cells:,} cells in all; training patches "
                "overlap each other, but no held-out patch",
            ],
        )
        if self.test_path:
            examples.test = self.open_test(self.test_path, examples)
        return examples
