"""A value of any supported space as one row of float32 numbers, in the environment's own units."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from gymnasium import spaces

from paceline.errors import InputError
from paceline.machine import require_memory

Array = np.ndarray[Any, Any]
Space = spaces.Space[Any]
Path = tuple[str | int, ...]

_LEAVES = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)
FLOAT32_MAX = float(np.finfo(np.float32).max)
_LARGEST_EXACT_INTEGER = 2**24
_BYTES_PER_COLUMN = 80  # For its bounds, choices and statistics, before any data is stored.


@dataclass(frozen=True)
class Part:
    """One leaf of a space, and the columns of the row that hold it."""

    path: Path
    space: Any
    columns: slice
    image: bool
    """An image's bytes are packed four to a column, so that they take no more room than as uint8."""

    @cached_property
    def shape(self) -> tuple[int, ...]:
        return self.space.shape

    @cached_property
    def is_box(self) -> bool:
        return isinstance(self.space, spaces.Box)

    def view(self, rows: Array) -> Array:
        """This part of `rows` [n, width] as [n, *shape], without a copy."""
        if not self.shape:
            return rows[:, self.columns.start]
        block = rows[:, self.columns]
        if self.image:
            block = block.view(np.uint8)[:, : math.prod(self.shape)]
        return block if len(self.shape) == 1 else block.reshape(len(rows), *self.shape)


def leaves(space: Space, role: str, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    """The leaves of a space in order. Raises InputError for an unsupported space."""
    if isinstance(space, spaces.Dict) and all(isinstance(key, str) for key in space.spaces):
        for key, child in space.spaces.items():
            yield from leaves(child, role, (*path, key))
    elif isinstance(space, spaces.Tuple):
        for index, child in enumerate(space.spaces):
            yield from leaves(child, role, (*path, index))
    elif isinstance(space, _LEAVES):
        yield path, space
    else:
        raise InputError(
            f"{field_name(role, path)} has the space {type(space).__name__}, which is not supported. Use "
            "Box, Discrete, MultiDiscrete or MultiBinary, or a Tuple or a Dict (with text keys) of them."
        )


def field_name(role: str, path: Path) -> str:
    return role + "".join(f"[{key!r}]" for key in path)


def assemble(space: Space, leaf: Callable[[Path], Any], path: Path = ()) -> Any:
    """Build a value with the nesting of `space` from its leaves. A leaf of None is left out of a dict."""
    if isinstance(space, spaces.Dict):
        children = {key: assemble(child, leaf, (*path, key)) for key, child in space.spaces.items()}
        return {key: child for key, child in children.items() if child is not None}
    if isinstance(space, spaces.Tuple):
        return tuple(assemble(child, leaf, (*path, index)) for index, child in enumerate(space.spaces))
    return leaf(path)


class Codec:
    """Writes values of a space into rows and reads them back.

    Per column, `categories` is the number of choices (0 for a Box) and `starts` is the first choice.
    The first `numbers` columns hold numbers, and the rest hold images.
    """

    def __init__(self, space: Space, role: str, parts: Sequence[tuple[Path, Any, bool]]) -> None:
        self.space = space
        self.role = role
        self.parts: list[Part] = []
        self.width = 0
        for path, leaf, image in sorted(parts, key=lambda part: part[2]):
            size = math.ceil(math.prod(leaf.shape) / (4 if image else 1))
            self.parts.append(Part(path, leaf, slice(self.width, self.width + size), image))
            self.width += size
        if not self.width:
            raise InputError(f"The {role} space {space} holds no numbers.")
        require_memory(_BYTES_PER_COLUMN * self.width, f"The {role} space, with its {self.width:,} numbers,")
        self.images = [part for part in self.parts if part.image]
        self.numbers = self.images[0].columns.start if self.images else self.width
        self.categories = np.zeros(self.numbers, np.int64)
        self.starts = np.zeros(self.numbers, np.int64)
        for part in self.parts:
            if not part.is_box:
                choices = getattr(part.space, "nvec", part.space.n if not part.shape else 2)
                self.categories[part.columns] = np.ravel(choices)
                self.starts[part.columns] = np.ravel(getattr(part.space, "start", 0))
        if (abs(self.starts) + self.categories > _LARGEST_EXACT_INTEGER).any():
            raise InputError(f"The {role} space {space} has choices beyond ±{_LARGEST_EXACT_INTEGER}.")
        discrete = self.categories > 0
        self._has_choices = bool(discrete.any())
        self.valid_range = np.array(
            [
                np.where(discrete, self.starts, -FLOAT32_MAX),
                np.where(discrete, self.starts + self.categories - 1, FLOAT32_MAX),
            ],
            np.float32,
        )
        self.nested = isinstance(space, spaces.Dict | spaces.Tuple)
        self._box_shape = space.shape if isinstance(space, spaces.Box) and not self.images else None

    def write(self, value: Any, row: Array) -> None:
        """Write one value into the start of `row`. Checks the shape, but leaves the range to `check`."""
        if type(value) is np.ndarray and value.shape == self._box_shape and value.dtype == np.float32:
            row[: self.width] = value.ravel()  # The fast path: nothing to convert or check.
        else:
            self._write(value, row[np.newaxis], ())

    def write_batch(self, values: Any, rows: Array) -> None:
        """Write values that are stacked leaf by leaf, as a vector environment returns them."""
        self._write(values, rows, (len(rows),))

    def encode(self, value: Any) -> Array:
        """One value as a checked row."""
        rows = np.zeros((1, self.width), np.float32)
        self._write(value, rows, ())
        return self.check(rows)[0]

    def encode_many(self, values: Any, count: int) -> Array:
        """Checked rows [count, width] from a list of values, or from values stacked leaf by leaf.

        For a Tuple space a tuple means stacked leaves, and a list means one value per row.
        """
        rows = np.zeros((count, self.width), np.float32)
        if self.nested and isinstance(values, list | np.ndarray):
            if len(values) != count:
                raise InputError(f"{self.role} has {len(values)} entries, but {count} are needed.")
            for value, row in zip(values, rows, strict=True):
                self.write(value, row)
        elif count:
            self.write_batch(values, rows)
        return self.check(rows)

    def check(self, rows: Array) -> Array:
        """Return the rows if every number is finite and every choice exists."""
        raise_if_fault(self.find_fault(rows), len(rows))
        return rows

    def find_fault(self, rows: Array) -> tuple[int, str] | None:
        """The index of the first invalid row and what is wrong with it, or None."""
        numbers, (low, high) = rows[:, : self.numbers], self.valid_range
        valid = (numbers >= low) & (numbers <= high)
        if self._has_choices:
            valid &= (self.categories == 0) | (numbers == np.floor(numbers))
        if valid.all():
            return None
        row, column = np.argwhere(~valid)[0]
        part = next(part for part in self.parts if column < part.columns.stop)
        place = f" at index {column - part.columns.start}" if part.shape else ""
        choices = f"a whole number from {low[column]:.0f} to {high[column]:.0f}"
        wanted = choices if self.categories[column] else "finite as a float32"
        name = field_name(self.role, part.path)
        return int(row), f"{name} is {numbers[row, column]:g}{place}, but must be {wanted}"

    def read_batch(self, rows: Array) -> Any:
        """The values in `rows` as an environment takes or gives them, stacked leaf by leaf."""
        if not self.nested:
            return self._read(self.parts[0], rows)
        return assemble(self.space, {part.path: self._read(part, rows) for part in self.parts}.get)

    def read_raw(self, rows: Array, writable: bool = False) -> Any:
        """Like `read_batch`, but a Box is a view of what is stored: float32 or an image, and unclipped."""
        values = {}
        for part in self.parts:
            values[part.path] = part.view(rows) if part.is_box else self._read(part, rows)
            values[part.path].flags.writeable = writable and part.is_box
        return assemble(self.space, values.get)

    def unstack(self, batch: Any) -> Any:
        """Stacked values as a sequence of values, each as a single environment would hold it."""
        if not self.nested:
            return _unstack_leaf(self.parts[0], batch)
        paths = [part.path for part in self.parts]
        columns = [_unstack_leaf(part, self.find(batch, part.path)) for part in self.parts]
        return [
            assemble(self.space, dict(zip(paths, values, strict=True)).get)
            for values in zip(*columns, strict=True)
        ]

    def _read(self, part: Part, rows: Array) -> Array:
        return part.view(rows).astype(part.space.dtype, copy=False)

    def _write(self, value: Any, rows: Array, batch: tuple[int, ...]) -> None:
        for part in self.parts:
            array = self.as_numbers(self.find(value, part.path), field_name(self.role, part.path))
            if array.shape != batch + part.shape:
                # A scalar may come with or without its axis of length 1.
                if math.prod(part.shape) != 1 or array.shape not in (batch, (*batch, 1)):
                    raise InputError(
                        f"{field_name(self.role, part.path)} has the shape {array.shape}, "
                        f"but its space needs {batch + part.shape}."
                    )
                array = array.reshape(batch + part.shape)
            self._check_castable(array, part)
            with np.errstate(over="ignore"):  # Too large for float32 becomes infinity, which `check` reports.
                part.view(rows)[...] = array

    def _check_castable(self, array: Array, part: Part) -> None:
        if part.image and array.dtype != np.uint8:
            valid, wanted = (array >= 0) & (array <= 255) & (array == array.round()), "a byte, 0 to 255"
        elif array.dtype.kind == "f" and not part.is_box:
            valid, wanted = array == array.round(), "a whole number"
        else:
            return
        if not valid.all():
            raise InputError(f"{field_name(self.role, part.path)} is {array[~valid][0]}, not {wanted}.")

    def find(self, value: Any, path: Path) -> Any:
        """The leaf of a nested value."""
        space: Any = self.space
        for depth, key in enumerate(path):
            if isinstance(key, str):
                fits, wanted = isinstance(value, Mapping) and key in value, f"a dict with the key {key!r}"
            else:
                sized = isinstance(value, list | tuple) or np.ndim(value) > 0
                fits, wanted = sized and len(value) == len(space), f"a sequence of {len(space)} parts"
            if not fits:
                raise InputError(f"{field_name(self.role, path[:depth])} must be {wanted}.")
            value, space = value[key], space[key]
        return value

    @staticmethod
    def as_numbers(value: Any, name: str) -> Array:
        """`value` as an array of booleans, integers or floats."""
        try:
            array = np.asarray(value)
            if array.dtype == object:  # pandas gives this for a table that also holds text.
                array = np.array(array.tolist())
        except (TypeError, ValueError):
            raise InputError(f"{name} must be numbers in rows of equal length.") from None
        if array.dtype.kind not in "biuf":
            dtype = f" of the dtype {value.dtype}" if hasattr(value, "dtype") else ""
            raise InputError(f"{name} must be numbers, not {value!r:.60}{dtype}.")
        return array


def raise_if_fault(fault: tuple[int, str] | None, rows: int) -> None:
    """Raise InputError for a (row, problem) pair. The row is named only if there are several."""
    if fault:
        raise InputError(fault[1] + (f" (row {fault[0]})." if rows > 1 else "."))


def _unstack_leaf(part: Part, batch: Array) -> Any:
    if part.shape:
        return batch
    return [np.asarray(value) for value in batch] if part.is_box else batch.tolist()
