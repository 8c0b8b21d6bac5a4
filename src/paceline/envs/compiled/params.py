"""An environment's parameters: numbers and arrays that its functions read and cannot change."""

import functools
from collections.abc import Mapping
from types import SimpleNamespace
from typing import Annotated, Any, NoReturn

import numpy as np

from paceline.errors import InputError, suggest
from paceline.jit.structs import Struct, array_type
from paceline.spaces import Codec


class Params(SimpleNamespace):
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
