"""A DataModule for the arrays in a user's own file."""

import math
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

import numpy as np

from fdm.data.base import Examples, FieldData
from fdm.data.batches import Split
from fdm.data.patches import HELD_OUT, open_sections, split_patches
from fdm.data.sources import (
    EACH_FILE,
    Choice,
    axis_number,
    conditions_of,
    describe,
    layout_of,
    paired,
    precision,
    stacks,
)
from fdm.errors import require
from fdm.io.align import conform
from fdm.io.array import IN_MEMORY, Array, Rows
from fdm.io.readers import SEGY, Columns, Input, Keys, Reading
from fdm.io.unpack import unpacked
from fdm.space.layout import MAX_AXIS, Layout, squeezed

MIN_EXAMPLES = 4
MAX_HELD_OUT = 2000


def open_like(
    layout: Layout,
    condition_layout: Layout | None,
    fields: Input,
    condition: Input,
    example_axis: Choice = None,
) -> Split:
    """More examples of a known layout. Their conditions may be in the same file."""

    def aligned(source: Input, like: Layout) -> list[Array]:
        arrays = source.open([name for name, _ in like.variables])
        if example_axis is not None or len(source.paths()) > 1:
            arrays = stacks(arrays, example_axis)[0]
        arrays = conform(arrays, like)
        shape = like.shape() if len(arrays) == 1 else like.grid
        require(
            squeezed(arrays[0].shape[1:]) == squeezed(shape),
            f"{arrays[0]} has shape {arrays[0].shape}, and training's examples had {shape}",
        )
        return arrays

    def rows(arrays: list[Array], like: Layout) -> Rows:
        arrays = unpacked([paired(one, first[0], one.axes[1:]) for one in arrays])
        for array in arrays:
            _ = array.scan  # which refuses missing values
        return Rows(arrays, like, np.arange(arrays[0].shape[0]))

    found = Split(rows(first := aligned(fields, layout), layout))
    if condition_layout is None:
        require(
            condition.source is None, "this model was not trained on pairs; leave out `condition`"
        )
        return found
    if condition.source is None:
        named = isinstance(fields.source, str | Path) or hasattr(fields.source, "data_vars")
        in_same = named and (condition.key or condition_layout.variables[0][0] != "samples")
        require(in_same, "held-out fields need their `condition`")
        condition = replace(condition, source=fields.source)
    found.conditions = rows(aligned(condition, condition_layout), condition_layout)
    return found


def _moved(
    stored: Array, along: int | None, choice: Choice, option: str, none: bool = True
) -> int | None:
    """An axis of `stored` by number, once the examples come first. With `none`, 0 is no axis."""
    if choice is None or (none and choice == 0):
        return choice  # type: ignore[return-value]
    number = axis_number(stored, choice, option)
    return 0 if number == along else number + (along is None or number < along)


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
        header: Whether the first row of a CSV file is labels.
        index_column: Whether its first column is.
        columns: Its columns of values: names, wildcards, numbers from 1, or a range FIRST:LAST.
        decimal: Its decimal mark.
        line_bytes: The header bytes of a SEG-Y file's inline and crossline, or [] for one line.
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
        header: bool | None = None,
        index_column: bool | None = None,
        columns: Columns = None,
        decimal: Literal[".", ","] | None = None,
        line_bytes: list[int] | None = None,
        sparse: bool = False,
        as_is: bool = False,
        **loading: Any,
    ) -> None:
        super().__init__(**loading)
        self.given: tuple[Any, Any] = path, condition_path
        self.path, self.test_path = Path(path or IN_MEMORY), test_path and Path(test_path)
        self.key, self.condition_key, self.patch = key, condition_key, patch
        self.channel_axis, self.condition_channel_axis = channel_axis, condition_channel_axis
        self.example_axis, self.periodic = example_axis, periodic
        self.how = Reading(
            header=header,
            index_column=index_column,
            columns=columns,
            decimal=decimal,
            line_bytes=line_bytes,
            sparse=sparse,
            as_is=as_is,
        )

    def inputs(self, fields: Any, condition: Any) -> tuple[Input, Input]:
        own = Reading(sparse=self.how.sparse, as_is=self.how.as_is)  # the rest is of another table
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
        parts = [self._select(whole, indices) for indices in self.partition(count)]
        if self.test_path:
            parts[2] = self.open_test(self.test_path, examples)
        return replace(examples, train=parts[0], validation=parts[1], test=parts[2])

    def open_test(self, path: Path, examples: Examples) -> Split:
        require(not self.patch, "a test file does not work with `patch`")
        layouts = examples.layout, examples.condition_layout
        test = open_like(*layouts, *self.inputs(path, None), self.example_axis)
        return self._select(test, self.test_rows(path, len(test)))

    def partition(self, count: int) -> list[np.ndarray]:
        """Training, validation and test rows: a fixed random split."""
        held_out = min(MAX_HELD_OUT, max(1, round(HELD_OUT * count)))
        test, validation, train = np.split(
            np.random.default_rng(0).permutation(count), [held_out, 2 * held_out]
        )
        return [np.sort(train), np.sort(validation), np.sort(test)]

    def test_rows(self, path: Path, count: int) -> np.ndarray:
        return np.arange(count)

    def _select(self, whole: Split, indices: np.ndarray) -> Split:
        stacks: list[Any] = [whole.fields, whole.conditions]
        return Split(*(replace(rows, indices=indices) for rows in stacks if rows is not None))

    def _open(self, source: Input, condition: Input) -> tuple[Split, Examples]:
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
        train, validation, test = split_patches(sections, patch)
        arrays = list({id(section.array): section.array for section in sections}.values())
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
            identity={"checksum": [array.scan.checksum for array in arrays]},
            notes=[
                *describe(arrays),
                *notes,
                f"{len(sections)} sections of {cells:,} cells in all; training patches overlap "
                "each other, but no held-out patch",
            ],
        )
