"""A DataModule for the arrays in a user's own file."""

import math
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal, get_args

import numpy as np

from fdm.data.base import Examples, FieldData
from fdm.data.batches import Split
from fdm.data.held_out import open_like, require_unseen
from fdm.data.patches import open_sections, split_patches
from fdm.data.sources import (
    EACH_FILE,
    Choice,
    axis_number,
    conditions_of,
    describe,
    layout_of,
    precision,
    stacks,
)
from fdm.data.splits import Kind, fingerprints, memory, partition
from fdm.errors import require
from fdm.io.array import IN_MEMORY, Array, Rows
from fdm.io.readers import SEGY, Columns, Input, Keys, Reading
from fdm.io.scan import require_no_mark
from fdm.io.unpack import unpacked
from fdm.space.gaps import Gaps
from fdm.space.layout import MAX_AXIS, Layout

MIN_EXAMPLES = 4


def _moved(
    stored: Array, along: int | None, choice: Choice, option: str, none: bool = True
) -> int | None:
    """An axis of `stored` by number, once the examples come first. With `none`, 0 is no axis."""
    if choice is None or (none and choice == 0):
        return choice  # type: ignore[return-value]
    number = axis_number(stored, choice, option)
    return 0 if number == along else number + (along is None or number < along)


def _gaps(rows: Rows) -> Gaps | None:
    if not any(array.scan.missing for array in rows.arrays):
        return None
    for array in rows.arrays:
        require(
            array.scan.seen.any(),
            f"{array} has no value that is not missing. {' '.join(array.notes)}",
        )
    seen = np.stack([array.scan.seen for array in rows.arrays]).reshape(1, *rows.layout.shape())
    seen = rows.layout.from_file(seen)[0]
    count = np.any([~np.isnan(one.scan.lows) for one in rows.arrays], 0).sum()
    return Gaps(None if seen.all() else seen > 0, float(1 - seen[seen > 0].mean() / count))


def _is_sweep(whole: Split) -> bool:
    """In the order of a parameter, a block at the end would be a range never trained on."""
    if whole.conditions is None or max(whole.conditions[np.arange(1)].shape[2:]) > 1:
        return False
    steps = np.diff(whole.conditions[np.arange(len(whole))], axis=0)
    return bool((((steps >= 0).all(0) | (steps <= 0).all(0)) & steps.any(0)).any())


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
            for array in whole.fields.arrays:
                require_no_mark(array)
        self.splitting = self._splitting(whole)
        rows = self.partition(whole)
        parts, gap = [self._select(whole, one) for one in rows], (self.splitting or {}).get("gap")
        if self.test_path:
            parts[2] = self.open_test(self.test_path, examples)
            require_unseen(parts[2], parts[0])
        notes = [f"Neighbours are alike, so the last examples are held out, {gap} apart"] * bool(
            gap
        )
        if unused := count - len({*np.concatenate(rows)}):
            notes.append(
                f"{unused:,} examples lie in those gaps or have no value, and are left out"
            )
        return replace(
            examples,
            train=parts[0],
            validation=parts[1],
            test=parts[2],
            identity=examples.identity | ({"splitting": self.splitting} if self.splitting else {}),
            notes=examples.notes + notes,
            gaps=_gaps(whole.fields),
            memory=gap or 0,
        )

    def _splitting(self, whole: Split) -> dict | None:
        """None for a run of format 2, which split its rows at random."""
        if self.earlier is not None and self.split == "auto":
            return self.earlier.get("splitting")
        gap = None
        if self.split != "random":
            gap = memory(whole.fields, whole.fields[np.arange(1)].size)
        if self.split == "auto" and (not gap or _is_sweep(whole)):
            gap = None
        test = (self.earlier or {}).get("splitting", {}).get("test", not self.test_path)
        return {"gap": gap, "test": test}

    def open_test(self, path: Path, examples: Examples) -> Split:
        require(not self.patch, "a test file does not work with `patch`")
        layouts = examples.layout, examples.condition_layout
        test = open_like(*layouts, *self.inputs(path, None), self.example_axis)
        return self._select(test, self.test_rows(path, len(test)))

    def partition(self, whole: Any) -> list[np.ndarray]:
        """Training, validation and test rows."""
        if self.splitting is None:
            return partition(np.arange(len(whole)), None, True)
        valued = np.any([~np.isnan(one.scan.lows) for one in whole.fields.arrays], 0)
        marks, rows = fingerprints(whole.fields), np.flatnonzero(valued)
        groups = np.where(marks == 0, np.arange(len(marks)), marks)[rows]
        require(
            (count := len(np.unique(groups))) >= MIN_EXAMPLES,
            f"{self.path} has {count} distinct examples, and training needs {MIN_EXAMPLES}",
        )
        return [rows[one] for one in partition(groups, **self.splitting)]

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
        stored = source.open()
        arrays, along = stacks(stored, self.example_axis, self.channel_axis)
        channels = _moved(stored[0], along, self.channel_axis, "channel_axis")
        layout = self._with_periodic(layout_of(arrays, channels, "channel_axis"), stored[0], along)
        require(
            1 <= len(layout.axes) <= 3 and max(layout.grid) <= MAX_AXIS,
            f"{arrays[0]} has shape {arrays[0].shape}; after the axis that counts examples, fdm "
            f"needs 1 to 3 axes of at most {MAX_AXIS} cells, or `patch`",
        )
        given, condition_layout = list[Array](), None
        if condition.key is not None or condition.source is not None:
            holder = (
                replace(condition, source=source.source) if condition.source is None else condition
            )
            stored = holder.open()
            given, along = stacks(
                stored, self._condition_examples(stored[0], arrays[0]), self.condition_channel_axis
            )
            channels = _moved(
                stored[0], along, self.condition_channel_axis, "condition_channel_axis"
            )
            given, condition_layout = conditions_of(given, arrays[0], layout, channels)
        everything, count, arrays = (
            np.arange(arrays[0].shape[0]),
            len(arrays),
            unpacked(arrays + given),
        )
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

    def _condition_examples(self, condition: Array, fields: Array) -> Choice:
        """Along the axis of the same name. Else as for the fields, if that is by number."""
        if (name := fields.axes[0].name) in [axis.name for axis in condition.axes if axis.stem]:
            return name
        named = isinstance(self.example_axis, str) and self.example_axis != EACH_FILE
        return None if named else self.example_axis

    def _with_periodic(self, layout: Layout, stored: Array, along: int | None) -> Layout:
        if self.periodic is None:
            return layout
        require(np.ndim(self.periodic), "`periodic` must be a list of axes")
        channels = layout.channel_axis if len(layout.variables) == 1 else None
        numbers = [axis for axis in range(1, len(layout.variable_axes()) + 1) if axis != channels]
        chosen = {_moved(stored, along, axis, "periodic", none=False) for axis in self.periodic}
        require(
            chosen <= set(numbers),
            f"`periodic` is {self.periodic}, and not all of those are axes of the grid in {stored}",
        )
        axes = [
            replace(axis, basis="fourier" if number in chosen else "cosine")
            for axis, number in zip(layout.axes, numbers, strict=True)
        ]
        return replace(layout, axes=axes)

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
