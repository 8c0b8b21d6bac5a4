"""A value of any supported space as one row of float32 numbers, in the environment's own units."""

import math
import shlex
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from numbers import Integral
from typing import Any

import numpy as np
from gymnasium import spaces

from paceline.errors import InputError
from paceline.machine import require_memory

DEFAULT_MAX_ENTITIES = 32

Array = np.ndarray[Any, Any]
Space = spaces.Space[Any]
Path = tuple[str | int, ...]

_LEAVES = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)
FLOAT32_MAX = float(np.finfo(np.float32).max)
_LARGEST_EXACT_INTEGER = 2**24
_BYTES_PER_COLUMN = 80  # For its bounds, choices and statistics, before any data is stored.


class BoundedSequence(spaces.Sequence):
    """A Sequence of at most `max_entities` entries. A policy's observation space holds these."""

    def __init__(self, space: spaces.Space[Any], max_entities: int, stack: bool = False) -> None:
        super().__init__(space, stack=stack)
        self.max_entities = max_entities

    def __repr__(self) -> str:
        return f"Sequence({self.feature_space}, stack={self.stack}, max_entities={self.max_entities})"


def capacity_of(space: spaces.Space[Any]) -> int:
    """The maximum number of entities in a leaf: 0 unless it is a Sequence."""
    if not isinstance(space, spaces.Sequence):
        return 0
    return own_capacity(space) or DEFAULT_MAX_ENTITIES


def own_capacity(space: spaces.Sequence) -> int | None:
    """A Sequence's attribute `max_entities`, or None. A user may set it, and it overrides the setting."""
    most = getattr(space, "max_entities", None)
    if most is None:
        return None
    if not isinstance(most, Integral) or int(most) < 1:
        raise InputError(f"A Sequence's max_entities must be a whole number of at least 1, not {most!r}.")
    return int(most)


def names_of(leaf: Any) -> tuple[str, ...]:
    """A leaf's attribute `names`, which a user may set to one name for each number. Empty without it."""
    names = getattr(leaf, "names", None)
    if names is None or not isinstance(leaf, spaces.Box | spaces.MultiDiscrete | spaces.MultiBinary):
        return ()
    found, count = tuple(names) if is_list(names) else (), math.prod(leaf.shape)
    if (
        not all(isinstance(name, str) and name for name in found)
        or not len(set(found)) == len(found) == count
    ):
        raise InputError(
            f"The names of {leaf} must be a list of {count} different texts, not {names!r:.200}."
        )
    return tuple(map(str, found))


@dataclass(frozen=True)
class Part:
    """One leaf of a space, and the columns of the row that hold it.

    A Sequence's columns are `capacity` presence flags, then its entities in order, with zeros for the absent.
    """

    path: Path
    space: Any
    columns: slice
    image: bool
    """Whether it is an image, whose bytes are packed four to a column to take no more room than as uint8."""

    @cached_property
    def shape(self) -> tuple[int, ...]:
        """The leaf's shape. For a Sequence, the number of its columns."""
        return _stored_shape(self.space)

    @cached_property
    def capacity(self) -> int:
        """The maximum number of entities in a Sequence, and 0 for any other part."""
        return capacity_of(self.space)

    @cached_property
    def entity_shape(self) -> tuple[int, ...]:
        """The shape of a Sequence's Box."""
        return self.space.feature_space.shape

    @cached_property
    def is_box(self) -> bool:
        return isinstance(self.space, spaces.Box)

    @cached_property
    def names(self) -> tuple[str, ...]:
        return names_of(self.space)

    def view(self, rows: Array) -> Array:
        """This part of `rows` [n, width] as [n, *shape], without a copy."""
        if not self.shape:
            return rows[:, self.columns.start]
        block = rows[:, self.columns]
        if self.image:
            block = block.view(np.uint8)[:, : math.prod(self.shape)]
        return block if len(self.shape) == 1 else block.reshape(len(rows), *self.shape)

    def entities(self, rows: Array) -> tuple[Array, Array]:
        """A Sequence in `rows` as views: values [n, capacity, *entity_shape], and present [n, capacity]."""
        block = rows[:, self.columns]
        values = block[:, self.capacity :].reshape(len(rows), self.capacity, *self.entity_shape)
        return values, block[:, : self.capacity]


def _stored_shape(leaf: Any) -> tuple[int, ...]:
    if capacity := capacity_of(leaf):
        return (capacity * (1 + math.prod(leaf.feature_space.shape)),)
    return leaf.shape


def leaves(space: Space, role: str, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    """The leaves of a space in order. Raises InputError for an unsupported space."""
    if isinstance(space, spaces.Dict) and all(isinstance(key, str) for key in space.spaces):
        for key, child in space.spaces.items():
            yield from leaves(child, role, (*path, key))
    elif isinstance(space, spaces.Tuple):
        for index, child in enumerate(space.spaces):
            yield from leaves(child, role, (*path, index))
    elif isinstance(space, _LEAVES) or (role == "observation" and _is_sequence_of_boxes(space)):
        yield path, space
    else:
        raise InputError(_unsupported(space, role, path))


def _is_sequence_of_boxes(space: Space) -> bool:
    return isinstance(space, spaces.Sequence) and isinstance(space.feature_space, spaces.Box)


def _unsupported(space: Space, role: str, path: Path) -> str:
    kind = type(space).__name__
    lists = ""
    if isinstance(space, spaces.Sequence):
        kind = f"Sequence of {type(space.feature_space).__name__}"
        lists = " Only an observation may hold a Sequence, and only of a Box."
    message = (
        f"{field_name(role, path)} has the space {kind}, which is not supported. Use Box, Discrete, "
        f"MultiDiscrete or MultiBinary, or a Tuple or a Dict (with text keys) of them.{lists}"
    )
    if role == "observation" and path and isinstance(path[-1], str):
        message += (
            f" To train without it, add --drop-keys {shlex.quote(dotted(path))} (the setting drop_keys)."
        )
    return message


def dotted(path: Path) -> str:
    """A path as `drop_keys` spells it."""
    return ".".join(map(str, path))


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
            size = math.ceil(math.prod(_stored_shape(leaf)) / (4 if image else 1))
            self.parts.append(Part(path, leaf, slice(self.width, self.width + size), image))
            self.width += size
        if not self.width:
            raise InputError(f"The {role} space {space} holds no numbers.")
        require_memory(_BYTES_PER_COLUMN * self.width, f"The {role} space, with its {self.width:,} numbers,")
        self.images = [part for part in self.parts if part.image]
        self.sequences = [part for part in self.parts if part.capacity]
        self.numbers = self.images[0].columns.start if self.images else self.width
        self.categories = np.zeros(self.numbers, np.int64)
        self.starts = np.zeros(self.numbers, np.int64)
        for part in self.parts:
            if not part.is_box and not part.capacity:
                choices = getattr(part.space, "nvec", part.space.n if not part.shape else 2)
                self.categories[part.columns] = np.ravel(choices)
                self.starts[part.columns] = np.ravel(getattr(part.space, "start", 0))
        if (abs(self.starts) + self.categories > _LARGEST_EXACT_INTEGER).any():
            raise InputError(f"The {role} space {space} has choices beyond ±{_LARGEST_EXACT_INTEGER}.")
        discrete = self.categories > 0
        self.whole = discrete.astype(np.int64)
        """1 for each column that must hold a whole number."""
        self._has_whole = bool(discrete.any())
        self.valid_range = np.array(
            [
                np.where(discrete, self.starts, -FLOAT32_MAX),
                np.where(discrete, self.starts + self.categories - 1, FLOAT32_MAX),
            ],
            np.float32,
        )
        self.nested = isinstance(space, spaces.Dict | spaces.Tuple)
        self._box_shape = space.shape if isinstance(space, spaces.Box) and not self.images else None
        is_flat = isinstance(space, spaces.Dict) and all(len(part.path) == 1 for part in self.parts)
        self._flat_boxes = is_flat and all(part.is_box and not part.image for part in self.parts)

    def write(self, value: Any, row: Array) -> None:
        """Write one value into the start of `row`. Checks the shape, but leaves the range to `check`."""
        if type(value) is np.ndarray and value.shape == self._box_shape and value.dtype == np.float32:
            row[: self.width] = value.ravel()  # The fast path: nothing to convert or check.
        elif not (self._flat_boxes and type(value) is dict and self._write_boxes(value, row)):
            self._write(value, row[np.newaxis], ())

    def _write_boxes(self, value: dict[Any, Any], row: Array) -> bool:
        """Write the usual value of a Dict of Boxes quickly. False if it needs a closer look."""
        for part in self.parts:
            leaf = value.get(part.path[0])
            if type(leaf) is not np.ndarray or leaf.shape != part.shape or leaf.dtype.kind not in "biuf":
                return False
            row[part.columns] = leaf.ravel()
        return True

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
        numbers = rows[:, : self.numbers]
        low, high = self.valid_range
        valid = (numbers >= low) & (numbers <= high)
        if self._has_whole:
            valid &= (self.whole == 0) | (numbers == np.floor(numbers))
        if valid.all():
            return None
        row, column = np.argwhere(~valid)[0]
        part = next(part for part in self.parts if column < part.columns.stop)
        position = position_in(part, column - part.columns.start)
        wanted = (
            whole_numbers(part, low[column], high[column]) if self.whole[column] else "finite as a float32"
        )
        name = field_name(self.role, part.path)
        return int(row), f"{name} is {numbers[row, column]:g}{position}, but must be {wanted}"

    def read_batch(self, rows: Array) -> Any:
        """The values in `rows` as an environment takes or gives them, stacked leaf by leaf.

        Sequences differ in length, so they are stacked as an array of objects, one for each row.
        """
        if not self.nested:
            return self._read(self.parts[0], rows)
        return assemble(self.space, {part.path: self._read(part, rows) for part in self.parts}.get)

    def read_raw(self, rows: Array, writable: bool = False) -> Any:
        """Like `read_batch`, but a Box is a view of what is stored: float32 or an image, and unclipped.

        So is each Sequence, as an array [length, *entity_shape].
        """
        values = {}
        for part in self.parts:
            if part.capacity:
                values[part.path] = _entity_views(part, rows, writable)
                continue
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
        if not part.capacity:
            return part.view(rows).astype(part.space.dtype, copy=False)
        lists = _entity_views(part, rows, writable=False)
        for index, view in enumerate(lists):
            entities = view.astype(part.space.feature_space.dtype)
            lists[index] = entities if part.space.stack else tuple(map(np.asarray, entities))
        return lists

    def _write(self, value: Any, rows: Array, batch: tuple[int, ...]) -> None:
        for part in self.parts:
            if part.capacity:
                leaf = self.find(value, part.path)
                self._write_sequences(leaf if batch else [leaf], part, rows)
                continue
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

    def _write_sequences(self, lists: Any, part: Part, rows: Array) -> None:
        name = field_name(self.role, part.path)
        if not is_list(lists) or len(lists) != len(rows):
            raise InputError(f"{name} must be {len(rows)} lists of entities, one for each row.")
        values, present = part.entities(rows)
        rows[:, part.columns] = 0
        with np.errstate(over="ignore"):
            for row, entities in enumerate(lists):
                array = self._as_entities(entities, part, name)
                values[row, : len(array)] = array
                present[row, : len(array)] = 1

    def _as_entities(self, entities: Any, part: Part, name: str) -> Array:
        """One value of a Sequence as an array [length, *entity_shape]."""
        if not is_list(entities):
            raise InputError(f"{name} must be a list of entities, not {entities!r:.60}.")
        count = len(entities)
        shape = part.entity_shape
        if count > part.capacity:
            raise InputError(
                f"{name} has {count} entities, but max_entities is {part.capacity}. "
                "Train with a larger max_entities (--max-entities), or send fewer."
            )
        array = self.as_numbers(entities, name)
        scalars = math.prod(shape) == 1 and array.shape[1:] in ((), (1,))
        if count and array.shape[1:] != shape and not scalars:
            raise InputError(
                f"{name} has entities of the shape {array.shape[1:]}, but its space needs {shape}."
            )
        return array.reshape(count, *shape)

    def _check_castable(self, array: Array, part: Part) -> None:
        if part.image and array.dtype != np.uint8:
            valid = (array >= 0) & (array <= 255) & (array == array.round())
            wanted = "a byte, 0 to 255"
        elif array.dtype.kind == "f" and not part.is_box:
            valid = array == array.round()
            wanted = "a whole number"
        else:
            return
        if not valid.all():
            raise InputError(f"{field_name(self.role, part.path)} is {array[~valid][0]}, not {wanted}.")

    def find(self, value: Any, path: Path) -> Any:
        """The leaf of a nested value."""
        space: Any = self.space
        for depth, key in enumerate(path):
            if isinstance(key, str):
                fits = isinstance(value, Mapping) and key in value
                wanted = f"a dict with the key {key!r}"
            else:
                sized = isinstance(value, list | tuple) or np.ndim(value) > 0
                fits = sized and len(value) == len(space)
                wanted = f"a sequence of {len(space)} parts"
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
        except (TypeError, ValueError, RuntimeError) as error:
            raise InputError(f"{name} {_why_unreadable(value, error)}") from None
        if array.dtype.kind not in "biuf":
            dtype = f" of the dtype {value.dtype}" if hasattr(value, "dtype") else ""
            raise InputError(f"{name} must be numbers, not {value!r:.60}{dtype}.")
        return array


def whole_numbers(part: Part, low: float, high: float) -> str:
    """The valid range of a choice or a grid's category code, as words for an error message."""
    why = ", since the policy reads this grid as categories within its Box's bounds" if part.is_box else ""
    return f"a whole number from {low:.0f} to {high:.0f}{why}"


def _why_unreadable(value: Any, error: Exception) -> str:
    """The end of a sentence on why NumPy could not convert `value`."""
    while isinstance(value, list | tuple) and value:
        value = value[0]
    device = str(getattr(value, "device", "cpu"))
    if "cpu" not in device.lower():
        return f"is on the device {device}. Move it to the CPU, as with tensor.cpu()."
    if isinstance(error, ValueError):
        return "must be numbers in rows of equal length."
    return f"is a {type(value).__name__} that NumPy cannot read: {str(error).removesuffix('.')}."


def raise_if_fault(fault: tuple[int, str] | None, rows: int) -> None:
    """Raise InputError for a (row, problem) pair. The row is named only if there are several."""
    if fault:
        raise InputError(fault[1] + (f" (row {fault[0]})." if rows > 1 else "."))


def is_list(value: Any) -> bool:
    """Whether it is a list, a tuple or an array with an axis."""
    return isinstance(value, list | tuple) or getattr(value, "ndim", 0) > 0


def position_in(part: Part, index: int) -> str:
    """A column's position in its part, as words for an error message."""
    if 0 < part.capacity <= index:
        entity, index = divmod(index - part.capacity, math.prod(part.entity_shape))
        return f" at index {index} of entity {entity}"
    if part.names:
        return f" at index {index} ({part.names[index]!r})"
    return f" at index {index}" if part.shape else ""


def _entity_views(part: Part, rows: Array, writable: bool) -> Array:
    """An array of objects [n]: each row's entities, as a view [length, *entity_shape]."""
    values, present = part.entities(rows)
    if not writable:
        values.flags.writeable = False
    lists = np.empty(len(rows), object)
    for row, length in enumerate(np.count_nonzero(present, axis=1)):
        lists[row] = values[row, :length]
    return lists


def _unstack_leaf(part: Part, batch: Array) -> Any:
    if part.shape:
        return batch
    return [np.asarray(value) for value in batch] if part.is_box else batch.tolist()
