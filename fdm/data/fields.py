"""A DataModule for the arrays in a user's own file."""

import math
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal, get_args

import numpy as np

from fdm.data.base import Examples, FieldData
from fdm.data.batches import Split
from fdm.data.held_out import open_like, require_no_marks, require_unseen
from fdm.data.layouts import gaps_of, read_conditions, read_fields
from fdm.data.patches import open_sections, split_patches
from fdm.data.sources import Choice, describe, precision
from fdm.data.splits import MIN_EXAMPLES, Kind, choose_splitting, split_rows
from fdm.errors import require
from fdm.io.array import IN_MEMORY, Array, Rows
from fdm.io.readers import SEGY, Columns, Input, Keys, Reading
from fdm.io.scan import require_no_mark
from fdm.io.unpack import unpacked
from fdm.space.gaps import Gaps
from fdm.space.layout import MAX_AXIS, Layout


class Fields(FieldData):
    """Gridded functions from NumPy, HDF5, NetCDF, Zarr, MATLAB, CSV or SEG-Y files.

    Args:
        path: The file, or a wildcard for several.
        key: The array to read. Several keys make one channel each, or with `patch` more sections.
        condition_key: The array or arrays that each example is conditioned on.
        condition_path: The file that holds them, if it is another.
        example_axis: The name or number of the axis that counts examples, or "file" if each file
            is one. By default the first, unless the names say otherwise.
        channel_axis: The axis of the array that holds channels, or 0 if none does.
        condition_channel_axis: The same for the condition.
        periodic: The axes of the array that are periodic. A whole circle of longitude is found.
        patch: Cut examples of this size from large sections or volumes.
        test_path: A file of test examples with the same keys, in place of a share of `path`.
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
        return replace(
            examples,
            train=parts[0],
            validation=parts[1],
            test=parts[2],
            identity=examples.identity | ({"splitting": self.splitting} if self.splitting else {}),
            notes=examples.notes + notes,
            gaps=gaps_of(whole.fields),
            memory=gap or 0,
        )

    def open_test(self, path: Path, examples: Examples) -> Split:
        require(not self.patch, "a test file does not work with `patch`")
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

    def _open_patches(self, patch: list[int]) -> Examples:
        require(self.given[1] is None, "a condition does not work with `patch`")
        for name in "condition_key", "channel_axis", "periodic", "test_path":
            require(not getattr(self, name), f"`{name}` does not work with `patch`")
        require(max(patch) <= MAX_AXIS, f"a patch can have at most {MAX_AXIS} cells on an axis")
        source = self.inputs(*self.given)[0]
        sections, notes = open_sections(source, patch, self.example_axis)
        released = self.earlier is not None and "splitting" not in self.earlier
        train, validation, test = split_patches(sections, patch, released)
        arrays = list({id(section.array): section.array for section in sections}.values())
        for array in arrays if self.how.missing is None and self.earlier is None else ():
            require_no_mark(array)
        name = arrays[0].name if len(arrays) == 1 else ""
        layout = Layout(
            axes=train.axes(),
            variables=[[name or "samples", arrays[0].units]],
            attrs={name: arrays[0].attrs} if name else {},
            dtype=precision(arrays),
            picture="seismic" if arrays[0].path.suffix.lower() in SEGY else "",
        )
        cells = sum(math.prod(section.shape) for section in sections)
        return Examples(
            layout=layout,
            train=Split(train),
            validation=Split(validation),
            test=Split(test),
            identity={"checksum": [array.scan.checksum for array in arrays]}
            | ({} if released else {"splitting": "regions"}),
            gaps=Gaps(None, train.missing) if train.missing else None,
            notes=[
                *describe(arrays),
                *notes,
                *train.notes,
                f"{len(sections)} sections of {cells:,} cells in all; training patches overlap "
                "each other, but no held-out patch",
            ],
        )
