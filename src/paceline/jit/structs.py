"""Named arrays and numbers that a kernel takes as one argument.

Numba looks at each argument of a call from Python, and copies each array's description in every call between
kernels. A struct is laid out in memory once, and is then passed as an address.
"""

import typing
from typing import Annotated, Any, ClassVar, Self

import numpy as np
from llvmlite import ir
from numba import from_dtype, types
from numba.core import cgutils, imputils
from numba.core.typing import templates
from numba.extending import NativeValue, intrinsic, lower_getattr_generic, models, register_model, unbox

Array = np.ndarray[Any, Any]
_WORD = ir.IntType(64)
_NUMBERS = {int: types.int64, float: types.float64, bool: types.boolean}


def array_type(dtype: Any, dimensions: int = 1, readonly: bool = False) -> Any:
    """The Numba type of a contiguous array, for annotating a field."""
    return types.Array(from_dtype(np.dtype(dtype)), dimensions, "C", readonly=readonly)


Floats = Annotated[Array, array_type(np.float32)]
FloatRows = Annotated[Array, array_type(np.float32, 2)]
Doubles = Annotated[Array, array_type(np.float64)]
DoubleRows = Annotated[Array, array_type(np.float64, 2)]
Integers = Annotated[Array, array_type(np.int64)]
IntegerRows = Annotated[Array, array_type(np.int64, 2)]
Flags = Annotated[Array, array_type(bool)]
FlagRows = Annotated[Array, array_type(bool, 2)]
Keys = Annotated[Array, array_type(np.uint64)]


class StructType(types.Type):
    """The address of 64-bit words: one for a number or a struct, and for an array its address and shape."""

    def __init__(self, name: str, fields: dict[str, Any]) -> None:
        self.fields = fields
        self.first_words = {}
        self.words = 0
        for field, kind in fields.items():
            self.first_words[field] = self.words
            self.words += 1 + getattr(kind, "ndim", 0)
        super().__init__(f"{name}({', '.join(f'{field}: {kind}' for field, kind in fields.items())})")


class Struct:
    """An immutable record for kernels. Subclass it with annotated fields, and pass a keyword for each."""

    _numba_type_: ClassVar[StructType]
    _dtypes: ClassVar[dict[str, Any]]

    def __init_subclass__(cls, kind: type[StructType] = StructType) -> None:
        hints = typing.get_type_hints(cls, include_extras=True)
        fields = {name: _field_type(hint) for name, hint in hints.items() if not name.startswith("_")}
        cls._numba_type_ = kind(cls.__name__, fields)
        arrays = {
            name: field_type for name, field_type in fields.items() if isinstance(field_type, types.Array)
        }
        cls._dtypes = {
            name: np.dtype(getattr(field_type.dtype, "dtype", field_type.dtype.name))
            for name, field_type in arrays.items()
        }

    def __init__(self, /, **values: Any) -> None:
        """Lay out the fields. Raises TypeError for an array of another type, which a kernel would misread."""
        words: list[int] = []
        for name, kind in self._numba_type_.fields.items():
            value = values[name]
            if name in self._dtypes:
                if (
                    value.dtype != self._dtypes[name]
                    or value.ndim != kind.ndim
                    or not value.flags.c_contiguous
                ):
                    raise TypeError(f"{name} must be {kind}, not {value.dtype} of the shape {value.shape}.")
                words += value.ctypes.data, *value.shape
            elif kind is types.float64:
                words.append(int(np.float64(value).view(np.uint64)))
            else:
                words.append(address_of(value) if isinstance(kind, StructType) else int(value) % 2**64)
        memory = np.array(words, np.uint64)
        vars(self).update(values, _memory=memory, _address=memory.ctypes.data)

    def replace(self, **changes: Any) -> Self:
        return type(self)(**{name: getattr(self, name) for name in self._numba_type_.fields} | changes)

    def __setattr__(self, name: str, value: Any) -> None:
        raise AttributeError(f"{name} cannot be changed.")

    def __reduce__(self) -> Any:
        """Rebuild from the fields, so that a copy does not keep the addresses of the original's arrays."""
        return _rebuilt, (type(self), {name: getattr(self, name) for name in self._numba_type_.fields})


def address_of(struct: Struct) -> int:
    """The struct's address, which is valid while the struct lives."""
    return vars(struct)["_address"]


def type_of(kind: type[Struct]) -> StructType:
    return kind._numba_type_


def reader_of(kind: type[Struct]) -> Any:
    """An intrinsic that returns the struct of this class at an address."""
    struct_type = type_of(kind)

    def read(context: Any, address: Any) -> Any:
        return struct_type(types.int64), lambda _, builder, __, values: builder.inttoptr(
            values[0], cgutils.voidptr_t
        )

    return intrinsic(read)


def _rebuilt(kind: type[Struct], values: dict[str, Any]) -> Struct:
    return kind(**values)


def _field_type(hint: Any) -> Any:
    if typing.get_origin(hint) is Annotated:
        return hint.__metadata__[0]
    return _NUMBERS.get(hint) or type_of(hint)


class AnyStruct(Struct):
    """Stands for a struct that a kernel only hands on. All structs are passed alike, as an address."""


any_struct_at = reader_of(AnyStruct)


def register_struct_type(kind: type[StructType]) -> type[StructType]:
    register_model(kind)(models.OpaqueModel)
    return kind


register_struct_type(StructType)


def _unbox(kind: StructType, struct: Any, context: Any) -> Any:
    number = context.pyapi.object_getattr_string(struct, "_address")
    address = context.pyapi.long_as_voidptr(number)
    context.pyapi.decref(number)
    return NativeValue(address)


@templates.infer_getattr
class _Fields(templates.AttributeTemplate):
    key = StructType

    def generic_resolve(self, struct: StructType, name: str) -> Any:  # type: ignore[override]
        return struct.fields.get(name)


def _read_field(context: Any, builder: Any, struct: StructType, address: Any, name: str) -> Any:
    def word(index: int) -> Any:
        words = builder.bitcast(address, _WORD.as_pointer())
        value = builder.load(builder.gep(words, [_WORD(struct.first_words[name] + index)]))
        value.set_metadata("invariant.load", builder.module.add_metadata([]))  # So that loops read it once.
        return value

    kind = struct.fields[name]
    if isinstance(kind, StructType):
        return builder.inttoptr(word(0), cgutils.voidptr_t)
    if kind is types.float64:
        return builder.bitcast(word(0), ir.DoubleType())
    if not isinstance(kind, types.Array):
        return context.cast(builder, word(0), types.int64, kind)
    array = array_at(context, builder, kind, word(0), [word(1 + axis) for axis in range(kind.ndim)])
    return imputils.impl_ret_untracked(context, builder, kind, array)


unbox(StructType)(_unbox)
lower_getattr_generic(StructType)(_read_field)


def array_at(context: Any, builder: Any, kind: Any, address: Any, shape: list[Any]) -> Any:
    """In an intrinsic: the contiguous array of this type and shape at an address. It owns no memory."""
    array = context.make_array(kind)(context, builder)
    sizes = [_WORD(context.get_abi_sizeof(context.get_data_type(kind.dtype)))]
    for length in reversed(shape):
        sizes.insert(0, builder.mul(sizes[0], length))
    data = builder.inttoptr(address, array.data.type)
    context.populate_array(array, data=data, shape=shape, strides=sizes[1:], itemsize=sizes[-1], meminfo=None)
    return array._getvalue()


def view_at(dtype: np.dtype[Any], shape: tuple[int, ...], offset: int = 0) -> Any:
    """An intrinsic that returns the array that begins `offset` bytes after an address."""
    kind = array_type(dtype, len(shape))

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        address = builder.add(values[0], _WORD(offset))
        return array_at(context, builder, kind, address, [_WORD(length) for length in shape])

    def view(context: Any, address: Any) -> Any:
        return kind(types.int64), generate

    return intrinsic(view)
