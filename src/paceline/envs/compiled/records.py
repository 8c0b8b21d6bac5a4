"""The records that the user's functions get, in which `record["field"] = value` means what it does in NumPy.

For a field that is an array, Numba's own records take no number or tuple, and copy an array without a look at
its shape. They cannot hold an array of booleans.
"""

from typing import Any

import numpy as np
from numba import from_dtype, types
from numba.core.typing import templates
from numba.extending import intrinsic, lower_setattr_generic, models, register_model
from numba.np.arrayobj import record_setattr

from paceline.jit.structs import Array


class _Record(types.Record):
    pass


class _FlagArray(types.NestedArray):
    """Numba asks for the width of a field's items, which its boolean lacks."""

    size = 1

    def __init__(self, shape: tuple[int, ...]) -> None:
        self._shape = shape
        types.Array.__init__(self, types.boolean, len(shape), "C", name=f"nestedarray(bool, {shape})")


register_model(_Record)(models.RecordModel)
register_model(_FlagArray)(models.NestedArrayModel)


def record_at(dtype: np.dtype[Any]) -> Any:
    """A function for kernels, from an address to the record that is there."""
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
    assign, assigned = _broadcast, values[1]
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
    """The usual case, as in `state["stock"] += order`. It compiles seconds sooner, and allocates nothing."""
    if value.shape != field.shape:
        raise ValueError("an array was assigned to a field of another shape")
    for index in range(field.size):
        field.flat[index] = value.flat[index]
