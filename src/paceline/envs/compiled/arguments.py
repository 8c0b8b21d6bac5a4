"""The arguments of a compiled environment's functions: `params`, `rng`, and records such as `state`."""

import functools
import math
from collections.abc import Mapping
from types import SimpleNamespace
from typing import Annotated, Any, NoReturn

import numpy as np
from numba import from_dtype, types
from numba.core.typing import templates
from numba.extending import intrinsic, lower_setattr_generic, models, overload_method, register_model
from numba.np.arrayobj import record_setattr

from paceline.errors import InputError, suggest
from paceline.jit import kernel, uniform
from paceline.jit.structs import Array, Keys, Struct, StructType, array_type, register_struct_type
from paceline.spaces import Codec


class Params(SimpleNamespace):
    """An environment's parameters: numbers and arrays that its functions read and cannot change."""

    def __setattr__(self, name: str, value: Any) -> NoReturn:
        raise AttributeError(f"params.{name} cannot be changed. Keep what changes in the state.")


def as_params(values: Mapping[str, Any]) -> Params:
    return Params(**{name: _as_parameter(name, value) for name, value in values.items()})


def with_options(params: Params, options: Mapping[str, Any] | None) -> Params:
    """The parameters for an episode that is reset with these options."""
    if not options:
        return params
    known = vars(params)
    for name in options:
        if name not in known:
            raise InputError(f"The reset option {name!r} is not a parameter.{suggest(name, known)}")
    changed = vars(as_params(options))
    for name, value in changed.items():
        if np.ndim(value) != np.ndim(known[name]):
            raise InputError(
                f"The reset option {name!r} has {np.ndim(value)} axes, but the parameter has "
                f"{np.ndim(known[name])}."
            )
        if type(known[name]) is float:  # So that 1 in place of 1.0 compiles nothing.
            changed[name] = float(value)
    return Params(**known | changed)


def same_params(first: Params, second: Params) -> bool:
    if first is second:
        return True
    return _field_kinds(first) == _field_kinds(second) and all(
        map(np.array_equal, vars(first).values(), vars(second).values())
    )


def as_struct(params: Params) -> Struct:
    """The parameters in the form that compiled functions take."""
    return _struct_class(_field_kinds(params))(**vars(params))


def _as_parameter(name: str, value: Any) -> Any:
    if name.startswith("_"):
        raise InputError(f"A parameter's name cannot begin with an underscore, as {name!r} does.")
    array = Codec.as_numbers(value, f"The parameter {name!r}")
    if not array.ndim:
        return array.item()
    # Numba has neither half-precision numbers nor another byte order.
    dtype = np.float32 if array.dtype == np.float16 else array.dtype.newbyteorder("=")
    array = np.ascontiguousarray(array, dtype).view()
    array.flags.writeable = False
    return array


def _field_kinds(params: Params) -> tuple[tuple[str, Any], ...]:
    return tuple(
        (name, (value.dtype, value.ndim) if isinstance(value, np.ndarray) else type(value))
        for name, value in vars(params).items()
    )


def _readonly_type(dtype: Any, dimensions: int) -> Any:
    return array_type(dtype, dimensions, readonly=True)


@functools.cache
def _struct_class(fields: tuple[tuple[str, Any], ...]) -> type[Struct]:
    hints = {
        name: kind if isinstance(kind, type) else Annotated[np.ndarray, _readonly_type(*kind)]
        for name, kind in fields
    }
    return type("params", (Struct,), {"__annotations__": hints})


@register_struct_type
class RngType(StructType):
    """The Numba type of `Rng`. It is a separate type so that it can have methods."""


@kernel
def _draw(position: Array) -> float:
    position[1] += np.uint64(1)
    return uniform(position[0], position[1])


class Rng(Struct, kind=RngType):
    """An episode's random numbers, which are the same in Python and in kernels."""

    position: Keys
    """The episode's seed, and how many numbers it has drawn."""

    def random(self) -> float:
        return _draw(self.position)

    def uniform(self, low: float = 0.0, high: float = 1.0) -> float:
        return low + (high - low) * self.random()

    def normal(self, mean: float = 0.0, std: float = 1.0) -> float:
        radius = math.sqrt(-2 * math.log(self.random()))  # Box and Muller's transform.
        return mean + std * radius * math.cos(2 * math.pi * self.random())

    def integers(self, low: int, high: int | None = None) -> int:
        """Draw an integer from [0, low), or from [low, high)."""
        first = 0 if high is None else low
        end = low if high is None else high
        if end <= first:
            raise ValueError("rng.integers needs a range that is not empty")
        return int(first) + int(self.random() * (end - first))


METHODS = Rng.random, Rng.uniform, Rng.normal, Rng.integers


def _compile_method(method: Any) -> None:
    """Make a method of `Rng` callable in kernels, so that they draw the same numbers as Python."""
    overload_method(RngType, method.__name__)(functools.wraps(method)(lambda *_, **__: method))


for _method in METHODS:
    _compile_method(_method)


class _Record(types.Record):
    """A record in which `record["field"] = value` means what it does in NumPy.

    For a field that is an array, Numba's own records take no number or tuple, and copy an array without
    checking its shape. They cannot hold an array of booleans.
    """


class _FlagArray(types.NestedArray):
    """A record's field that is an array of booleans. Numba needs an item size, which its boolean lacks."""

    size = 1

    def __init__(self, shape: tuple[int, ...]) -> None:
        self._shape = shape
        types.Array.__init__(self, types.boolean, len(shape), "C", name=f"nestedarray(bool, {shape})")


register_model(_Record)(models.RecordModel)
register_model(_FlagArray)(models.NestedArrayModel)


def record_at(dtype: np.dtype[Any]) -> Any:
    """An intrinsic that returns the record of this dtype at an address."""
    kind = _numba_type(dtype)

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.inttoptr(values[0], context.get_value_type(kind))

    def record(context: Any, address: Any) -> Any:
        return kind(types.int64), generate

    return intrinsic(record)


def _numba_type(dtype: np.dtype[Any]) -> Any:
    if dtype.shape:
        item = _numba_type(dtype.base)
        return _FlagArray(dtype.shape) if item == types.boolean else types.NestedArray(item, dtype.shape)
    if not dtype.fields:
        return from_dtype(dtype)
    fields: Any = [
        (name, {"type": _numba_type(field[0]), "offset": field[1]}) for name, field in dtype.fields.items()
    ]
    return _Record(fields, dtype.itemsize, dtype.isalignedstruct)


@templates.infer
class _SetArrayField(templates.AbstractTemplate):
    key = "static_setitem"

    def generic(self, arguments: Any, keywords: Any) -> Any:
        record, name, value = arguments
        if not isinstance(record, _Record) or name not in record.fields:
            return None
        numbers = types.Number | types.Boolean | types.Array | types.BaseTuple | types.List
        if isinstance(record.typeof(name), types.NestedArray) and isinstance(value, numbers):
            return types.void(record, types.literal(name), value)
        return None


@lower_setattr_generic(_Record)  # type: ignore[untyped-decorator]
def _set_field(context: Any, builder: Any, signature: Any, values: Any, name: str) -> Any:
    record, value = signature.args
    field = record.typeof(name)
    if not isinstance(field, types.NestedArray):
        return record_setattr(context, builder, signature, values, name)
    target = context.get_getattr(record, name)(context, builder, record, values[0], name)
    assign = _broadcast
    assigned = values[1]
    if isinstance(value, types.Tuple):  # Its numbers differ in type, as in (0, 1.5).
        uniform = types.UniTuple(field.dtype, len(value))
        value, assigned = uniform, context.cast(builder, assigned, value, uniform)
    if isinstance(value, types.Array):
        value = types.Array(value.dtype, value.ndim, value.layout, not value.mutable, aligned=value.aligned)
        if (value.ndim, value.layout) == (field.ndim, "C"):
            assign = _copy
    given = types.void(types.Array(field.dtype, field.ndim, "C"), value)
    return context.compile_internal(builder, assign, given, [target, assigned])


def _broadcast(field: Array, value: Any) -> None:
    field[...] = value


def _copy(field: Array, value: Any) -> None:
    """Copy an array of the same shape. It compiles seconds faster than `_broadcast`, with no allocation."""
    if value.shape != field.shape:
        raise ValueError("an array was assigned to a field of another shape")
    for index in range(field.size):
        field.flat[index] = value.flat[index]
