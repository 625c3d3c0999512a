"""A DataModule for the arrays in a user's own file."""

import math
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from fdm.data.base import Examples, FieldData
from fdm.data.batches import Split
from fdm.data.patches import HELD_OUT, open_sections, split_patches
from fdm.errors import require
from fdm.io.readers import IN_MEMORY, SEGY, Array, Keys, open_arrays
from fdm.space.layout import MAX_AXIS, Axis, Layout, squeezed

MIN_EXAMPLES = 4
MAX_HELD_OUT = 2000


@dataclass
class Rows:
    """Some examples of one array, or of several that each make one channel."""

    arrays: list[Array]
    layout: Layout
    indices: np.ndarray

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, indices: np.ndarray) -> np.ndarray:
        rows = np.stack([array.rows(self.indices[indices]) for array in self.arrays], 1)
        return self.layout.from_file(rows.reshape(len(rows), *self.layout.shape()))


def precision(arrays: list[Array]) -> str:
    """Samples are float32 unless the data has more digits than that."""
    wide = any(
        array.values.dtype.itemsize > (4 if array.values.dtype.kind == "f" else 2)
        for array in arrays
    )
    return "float64" if wide else "float32"


def describe(arrays: list[Array]) -> list[str]:
    if len(arrays) > 4:
        low, high = min(one.scan.low for one in arrays), max(one.scan.high for one in arrays)
        return [f"{len(arrays)} arrays of {arrays[0].path}: values {low:.6g} to {high:.6g}"]
    return [
        f"{one}: shape {one.shape}, values {one.scan.low:.6g} to {one.scan.high:.6g} {one.units}"
        for one in arrays
    ]


def _layout(arrays: list[Array], channel_axis: int | None, option: str) -> Layout:
    """`channel_axis` 0 means that there is none, and None that the shape must show it."""
    first, shape = arrays[0], arrays[0].shape
    for other in arrays:
        require(other.shape == shape, f"{first} has shape {shape} and {other} has {other.shape}")
    variables = [[array.name or "samples", array.units] for array in arrays]
    if len(arrays) > 1:
        require(not channel_axis, f"each key makes one channel, so leave out `{option}`")
        layout = Layout(axes=first.axes[1:], channels=len(arrays), channel_axis=1)
        return replace(layout, variables=variables, dtype=precision(arrays))
    if channel_axis is None and len(shape) > 2:
        short = [
            axis
            for axis, size in enumerate(shape)
            if axis and (size <= 4 or (size <= 12 and 4 * size <= sorted(shape[1:])[1]))
        ]
        ones = [axis for axis in short if shape[axis] == 1]
        require(
            short == ones and (ones or len(shape) < 5),
            f"axis {min(set(short) - set(ones), default=1)} of {first}, shape {shape}, could hold "
            f"channels or be part of the grid; set `{option}` to their axis, or to 0 for none",
        )
        channel_axis = ones[0] if ones else 0
    require(
        -len(shape) < (channel_axis or 0) < len(shape),
        f"`{option}` is {channel_axis}, and {first} has shape {shape}",
    )
    axis = (channel_axis or 0) % len(shape)
    return Layout(
        axes=[one for index, one in enumerate(first.axes) if index not in (0, axis)],
        channels=shape[axis] if axis else 1,
        channel_axis=axis or None,
        channel_labels=first.axes[axis] if axis else None,
        variables=variables,
        dtype=precision(arrays),
    )


def _condition_layout(arrays: list[Array], target: Layout, channel_axis: int | None) -> Layout:
    """A condition has the target's axes or its last ones; it is constant along the others."""
    count, extra = len(target.axes), len(arrays[0].shape) - 1 - len(target.axes)
    if channel_axis is None:
        channel_axis = 0 if extra <= 0 else target.channel_axis
    layout = _layout(arrays, channel_axis, "condition_channel_axis")
    missing = count - len(layout.axes)
    require(missing >= 0, f"the condition {arrays[0]} has more axes than the target")
    if layout.channel_axis and layout.channel_axis > 1:
        layout = replace(layout, channel_axis=layout.channel_axis + missing)
    return replace(layout, axes=[Axis(size=1)] * missing + layout.axes)


def open_like(
    layout: Layout,
    condition_layout: Layout | None,
    fields: Any,
    condition: Any,
    keys: tuple[Keys, Keys] = (None, None),
    **labels: Any,
) -> Split:
    """More examples of a known layout. Their conditions may be in the same file."""

    def rows(source: Any, like: Layout, key: Keys) -> Rows:
        arrays = open_arrays(source, key, preferred=[name for name, _ in like.variables], **labels)
        for array in arrays:
            shape = like.shape() if len(arrays) == 1 else like.grid
            require(
                squeezed(array.shape[1:]) == squeezed(shape) and array.scan,
                f"the examples of {array} have shape {array.shape[1:]}, and training's had {shape}",
            )
            like.check_axes(array.axes[1:], array.path)
        return Rows(arrays, like, np.arange(arrays[0].shape[0]))

    found = Split(rows(fields, layout, keys[0]))
    if condition_layout is None:
        require(condition is None, "this model was not trained on pairs; leave out `condition`")
        return found
    named = isinstance(fields, str | Path) or hasattr(fields, "data_vars")
    in_same = named and (keys[1] or condition_layout.variables[0][0] != "samples")
    require(condition is not None or in_same, "held-out fields need their `condition`")
    found.conditions = rows(fields if condition is None else condition, condition_layout, keys[1])
    require(len(found.conditions) == len(found), "held-out fields and conditions differ in count")
    return found


class Fields(FieldData):
    """Gridded functions from a .npy, .npz, HDF5, NetCDF, CSV or SEG-Y file.

    Args:
        path: The file. Its first axis counts examples. With `patch`, a wildcard may name several.
        key: The array to read. Several keys make one channel each, or with `patch` more sections.
        condition_key: The array or arrays that each example is conditioned on.
        condition_path: The file that holds them, if it is another.
        channel_axis: The axis of the array that holds channels, or 0 if none does.
        condition_channel_axis: The same for the condition.
        periodic: The axes of the array that are periodic. A whole circle of longitude is found.
        patch: Cut examples of this size from large sections or volumes.
        test_path: A file of test examples with the same keys, in place of a share of `path`.
        header: Whether the first row of a CSV file is labels.
        index_column: Whether its first column is.
    """

    def __init__(
        self,
        *,
        path: Path | None = None,
        key: Keys = None,
        condition_key: Keys = None,
        condition_path: Path | None = None,
        channel_axis: int | None = None,
        condition_channel_axis: int | None = None,
        periodic: list[int] | None = None,
        patch: list[int] | None = None,
        test_path: Path | None = None,
        header: bool | None = None,
        index_column: bool | None = None,
        **loading: Any,
    ) -> None:
        super().__init__(**loading)
        self.given: tuple[Any, Any] = path, condition_path
        self.path, self.test_path = Path(path or IN_MEMORY), test_path and Path(test_path)
        self.key, self.condition_key, self.patch = key, condition_key, patch
        self.channel_axis, self.condition_channel_axis = channel_axis, condition_channel_axis
        self.periodic, self.header, self.index_column = periodic, header, index_column

    def open(self) -> Examples:
        require(self.given[0] is not None, "name your file with `path`")
        if self.patch:
            return self._open_patches(list(self.patch))
        whole, examples = self._open(*self.given)
        count = len(whole)
        require(
            count >= MIN_EXAMPLES,
            f"{self.path} holds {count} example{'s' * (count > 1)} along its first axis and "
            f"training needs {MIN_EXAMPLES}; to cut many from one section, set `patch`",
        )
        parts = [self._select(whole, indices) for indices in self.partition(count)]
        if self.test_path:
            parts[2] = self.open_test(self.test_path, examples)
        return replace(examples, train=parts[0], validation=parts[1], test=parts[2])

    def open_test(self, path: Path, examples: Examples) -> Split:
        require(not self.patch, "a test file does not work with `patch`")
        keys = self.key, self.condition_key
        labels: dict[str, Any] = {"header": self.header, "index_column": self.index_column}
        test = open_like(examples.layout, examples.condition_layout, path, None, keys, **labels)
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

    def _open(self, source: Any, condition: Any) -> tuple[Split, Examples]:
        require(
            self.path.suffix.lower() not in SEGY,
            f"{self.path} holds seismic sections; cut examples from them with `patch=[64,64]`",
        )
        arrays = open_arrays(source, self.key, header=self.header, index_column=self.index_column)
        layout = self._with_periodic(_layout(arrays, self.channel_axis, "channel_axis"), arrays)
        require(
            1 <= len(layout.axes) <= 3 and max(layout.grid) <= MAX_AXIS,
            f"{arrays[0]} has shape {arrays[0].shape}; after the first axis, which counts "
            f"examples, fdm needs 1 to 3 axes of at most {MAX_AXIS} cells, or `patch`",
        )
        everything = np.arange(arrays[0].shape[0])
        whole, condition_layout = Split(Rows(arrays, layout, everything)), None
        if self.condition_key is not None or condition is not None:
            holder = source if condition is None else condition
            given = open_arrays(holder, self.condition_key, option="condition_key")
            require(
                given[0].shape[0] == len(whole),
                f"{arrays[0]} holds {len(whole):,} examples and the condition, {given[0]}, "
                f"{given[0].shape[0]:,}; pairs need equal counts",
            )
            Layout(axes=arrays[0].axes).check_axes(given[0].axes, "the condition")
            condition_layout = _condition_layout(given, layout, self.condition_channel_axis)
            whole.conditions = Rows(given, condition_layout, everything)
            arrays = arrays + given
        return whole, Examples(
            layout=layout,
            condition_layout=condition_layout,
            train=whole,
            validation=whole,
            test=whole,
            identity={"checksum": [array.scan.checksum for array in arrays]},
            notes=describe(arrays),
        )

    def _with_periodic(self, layout: Layout, arrays: list[Array]) -> Layout:
        if self.periodic is None:
            return layout
        require(np.ndim(self.periodic), "`periodic` must be a list of axes")
        count = len(arrays[0].shape)
        channels = layout.channel_axis if len(arrays) == 1 else None
        numbers = [axis for axis in range(1, count) if axis != channels]
        chosen = {axis + count if axis < 0 else axis for axis in self.periodic}
        require(
            chosen <= set(numbers),
            f"`periodic` is {self.periodic}; the grid's axes in {arrays[0]} are {numbers}",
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
        sections = open_sections(
            self.given[0],
            self.key,
            patch,
            header=self.header,
            index_column=self.index_column,
        )
        train, validation, test = split_patches(sections, patch)
        arrays = list({id(section.array): section.array for section in sections}.values())
        units = sorted({array.units for array in arrays})
        require(
            len(units) == 1, f"patches pool all keys into one channel, and these have units {units}"
        )
        name = arrays[0].name if len(arrays) == 1 else ""
        layout = Layout(
            axes=train.axes(),
            variables=[[name or "samples", arrays[0].units]],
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
                f"{len(sections)} sections of {cells:,} cells in all; training patches overlap "
                "each other, but no held-out patch",
            ],
        )
