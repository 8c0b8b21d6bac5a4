"""Numba's compiler for the user's functions, which raises where machine code would differ from Python.

Each check is a comparison and a branch that is never taken. Messages name no line, since a cached kernel
outlives an edit that only moves lines.
"""

import math
import operator
from collections.abc import Sequence
from itertools import zip_longest
from typing import Any

import numba
import numpy as np
from numba.core import cgutils, compiler, config, errors, ir, ir_utils, lowering, typed_passes
from numba.core.compiler_machinery import FunctionPass, register_pass
from numba.cpython.listobj import ListInstance
from numba.extending import intrinsic
from numba.np.numpy_support import as_dtype

from paceline.envs.compiled.declaration import SWAPPED, is_swapped
from paceline.jit import subroutine
from paceline.jit.cache import fingerprint
from paceline.jit.structs import Array, StructType

types: Any = numba.types  # Its declared classes lack attributes that they have.

DIGEST = fingerprint(__spec__.loader.get_code(__name__))  # type: ignore[union-attr]
"""The fingerprint of this module, so that kernels compiled with other checks are stale."""

_OVERFLOWING = {operator.add: "sadd", operator.sub: "ssub", operator.mul: "smul"}
_SYMBOLS = {operator.add: "+", operator.sub: "-", operator.mul: "*", operator.pow: "**"}
_COMPARISONS = {
    operator.lt: "<",
    operator.le: "<=",
    operator.eq: "==",
    operator.gt: ">",
    operator.ge: ">=",
    operator.ne: "!=",
}
_FOR_AN_ARRAY = "a number for an array"
_TO_INTEGER = (int, round, math.floor, math.ceil, math.trunc)
_WITH_A_DOMAIN = (
    *(math.sqrt, math.pow, math.exp, math.log, math.log2, math.log10, math.log1p),
    *(math.asin, math.acos, math.acosh, math.atanh),
)


class CheckingCompiler(compiler.CompilerBase):
    def define_pipelines(self) -> list[Any]:
        pipeline = compiler.DefaultPassBuilder.define_nopython_pipeline(self.state)
        replacements: dict[Any, list[Any]] = {
            typed_passes.NopythonTypeInference: [_WidenIntegers, typed_passes.NopythonTypeInference],
            typed_passes.NativeLowering: [_LowerWithChecks],
        }
        pipeline.passes = [
            (step, text) for stage, text in pipeline.passes for step in replacements.get(stage, [stage])
        ]
        pipeline.finalize()
        return [pipeline]

    def compile_extra(self, function: Any) -> Any:
        """Check indices in Numba's own NumPy functions too, which the option `boundscheck` does not reach.

        The setting is global, and Numba's compiler lock keeps other threads from seeing it.
        """
        before, config.BOUNDSCHECK = config.BOUNDSCHECK, 1  # type: ignore[attr-defined]
        try:
            return super().compile_extra(function)
        finally:
            config.BOUNDSCHECK = before  # type: ignore[attr-defined]


def _is_among(function: Any, functions: Sequence[Any]) -> bool:
    return any(function is candidate for candidate in functions)


def _is_narrow(kind: Any) -> bool:
    return isinstance(kind, types.Integer) and kind.bitwidth < 64


def _widen(context: Any, number: Any) -> Any:
    wide = types.int64 if _is_narrow(number) else number

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        context.nrt.incref(builder, number, values[0])
        return context.cast(builder, values[0], number, wide)

    return wide(number), generate


_widened = intrinsic(_widen)


@register_pass(mutates_CFG=False, analysis_only=False)
class _WidenIntegers(FunctionPass):
    """Makes `int`, `round` and `range` give 64 bits. In Numba they keep their argument's small type."""

    _name = "paceline_widen_integers"

    def __init__(self) -> None:
        super().__init__()

    def run_pass(self, state: Any) -> bool:
        for block in state.func_ir.blocks.values():
            for call in list(block.find_exprs("call")):
                callee = ir_utils.guard(ir_utils.get_definition, state.func_ir, call.func)
                if isinstance(callee, ir.Global) and _is_among(callee.value, (int, round, range)):
                    call.args = [self._widened(block, call, argument) for argument in call.args]
        state.func_ir._definitions = ir_utils.build_definitions(state.func_ir.blocks)
        return True

    @staticmethod
    def _widened(block: Any, call: Any, argument: Any) -> Any:
        function, result = (block.scope.redefine("$widen", call.loc) for _ in range(2))
        index = next(index for index, line in enumerate(block.body) if getattr(line, "value", None) is call)
        block.body[index:index] = [
            ir.Assign(ir.Global("widened", _widened, call.loc), function, call.loc),
            ir.Assign(ir.Expr.call(function, [argument], (), call.loc), result, call.loc),
        ]
        return result


@subroutine
def _extent(array: Array) -> tuple[Any, Any]:
    """The addresses of the lowest item and of the highest."""
    low = high = np.int64(array.ctypes.data)
    for axis in range(array.ndim):
        reach = array.strides[axis] * (array.shape[axis] - 1)
        low, high = low + min(reach, 0), high + max(reach, 0)
    return low, high


def _apart_from(target: Array, operand: Array) -> Array:
    """`operand`, or a copy of it if writing to `target` could change it."""
    (target_low, target_high), (low, high) = _extent(target), _extent(operand)
    return operand.copy() if low <= target_high and target_low <= high else operand


class _CheckedLowering(lowering.Lower):
    def lower_inst(self, inst: Any) -> Any:
        if isinstance(inst, ir.SetItem):
            self._check_masks(inst.target, inst.index)
            self._check_store(inst.target, None, inst.value)
        elif isinstance(inst, ir.StaticSetItem):
            self._check_store(inst.target, inst.index, inst.value)
        elif isinstance(inst, ir.SetAttr):
            self._check_store(inst.target, inst.attr, inst.value)
        return super().lower_inst(inst)

    def lower_expr(self, resty: Any, expr: Any) -> Any:
        if expr.op == "getitem":
            self._check_masks(expr.value, expr.index)
        elif expr.op == "unary" and expr.fn is operator.neg:
            self._check_negation(expr.value)
        elif expr.op == "cast" and self.func_ir.func_id.func.returns_reward:  # A `return`.
            self._check_order(expr.value)
        return super().lower_expr(resty, expr)

    def lower_binop(self, resty: Any, expr: Any, op: Any) -> Any:
        target, operand = self._type(expr.lhs), self._type(expr.rhs)
        in_place = expr.op == "inplace_binop"
        if in_place and op is expr.fn and all(isinstance(kind, types.Array) for kind in (target, operand)):
            self._check_broadcast(expr.rhs, expr.lhs)
            if operand.mutable and operand.dtype == target.dtype and not self._is_computed(expr.rhs):
                return self._in_place_without_overlap(resty, expr)
        plain = expr.immutable_fn if in_place else op
        if plain in _COMPARISONS and self._numpy_type(expr.lhs, expr.rhs) == types.float32:
            # A float32 that was set to 0.7 equals 0.7 in NumPy. Numba would find it smaller.
            numbers = [self._load(side, types.float32) for side in (expr.lhs, expr.rhs)]
            compare = self.builder.fcmp_unordered if plain is operator.ne else self.builder.fcmp_ordered
            return self._cast(compare(_COMPARISONS[plain], *numbers), types.boolean, resty)
        if plain is operator.add and target == operand == types.boolean and self._has_numpy_operand(expr):
            both = self.builder.and_(*(self._load(side, types.boolean) for side in (expr.lhs, expr.rhs)))
            self._raise_if(both, TypeError, "True + True is True in NumPy, and not 2. Apply int() to each")
        self._check_integers(plain, expr.lhs, expr.rhs)
        result = super().lower_binop(resty, expr, op)
        if plain is operator.lshift and (narrow := self._numpy_type(expr.lhs, expr.rhs)):
            # NumPy drops the bits that leave a small type, and does not count that as an overflow.
            return self._cast(self._cast(result, resty, narrow), narrow, resty)
        return result

    def lower_call(self, resty: Any, expr: Any) -> Any:
        callee = self.typeof(expr.func.name)
        arguments = expr.args
        function = getattr(callee, "typing_key", None)
        if len(arguments) == 2 and _is_among(function, (pow, np.power, divmod)):
            self._check_integers(operator.floordiv if function is divmod else operator.pow, *arguments)
        elif len(arguments) > 1 and function is np.full:
            self._check_numbers(arguments[1], resty.dtype, _FOR_AN_ARRAY)
        elif arguments and isinstance(function, tuple) and function == (types.Array, "fill"):
            self._check_numbers(arguments[0], callee.this.dtype, _FOR_AN_ARRAY)
        elif isinstance(function, np.ufunc) and len(arguments) > function.nin:
            for argument in arguments[: function.nin]:
                self._check_broadcast(argument, arguments[function.nin])
        elif arguments and (isinstance(callee, types.NumberClass) or _is_among(function, _TO_INTEGER)):
            self._check_conversion(arguments[0], self.fndesc.calltypes[expr].return_type)
        result = super().lower_call(resty, expr)
        if _is_among(function, _WITH_A_DOMAIN) and isinstance(resty, types.Float):
            self._check_domain(function, arguments, result)
        return result

    def _check_store(self, target: Any, field: Any, value: Any) -> None:
        """Raise if a stored number does not fit its integer type. Machine code would keep its lowest bits."""
        held = self._type(target)
        what = _FOR_AN_ARRAY
        if isinstance(held, types.Record) and isinstance(field, str):
            held = held.typeof(field)
            what = f"a number for the field {field!r}"
        self._check_numbers(value, held.dtype if isinstance(held, types.Array) else held, what)

    def _check_numbers(self, value: Any, integer: Any, what: str) -> None:
        """Check a number, or each of a tuple or a list. The items of an array wrap in NumPy too."""

        def check(number: Any, kind: Any) -> None:
            # Numba gives a signed type to `bits | 1`, so a bit pattern for uint64 may look negative.
            if integer != types.uint64 or isinstance(kind, types.Float):
                self._check_fits(number, types.unliteral(kind), integer, what)

        given = self.loadvar(value.name)
        kind = self.typeof(value.name)
        if isinstance(kind, types.BaseTuple):
            for number, item_kind in zip(cgutils.unpack_tuple(self.builder, given), kind, strict=True):
                check(number, item_kind)
        elif isinstance(kind, types.List) and isinstance(integer, types.Integer):
            items = ListInstance(self.context, self.builder, kind, given)
            with cgutils.for_range(self.builder, items.size) as loop:
                check(items.getitem(loop.index), kind.dtype)
        else:
            check(given, kind)

    def _check_conversion(self, value: Any, integer: Any) -> None:
        """Raise if a float or Python number does not fit `integer`. NumPy's integers wrap, as in NumPy."""
        if isinstance(self._type(value), types.Float) or self._is_python_number(value):
            self._check_numbers(value, integer, "a converted number")

    def _check_fits(self, number: Any, kind: Any, integer: Any, what: str) -> None:
        if not isinstance(integer, types.Integer) or not isinstance(kind, types.Integer | types.Float):
            return
        builder = self.builder
        low = integer.minval
        high = integer.maxval
        if isinstance(kind, types.Float):
            number = self._cast(number, kind, types.float64)
            below = min(float(low - 1), math.nextafter(low - 0.5, -math.inf))
            too_low = builder.fcmp_unordered("<=", number, number.type(below))
            too_high = builder.fcmp_unordered(">=", number, number.type(float(high + 1)))
        else:
            compare = builder.icmp_signed if kind.signed else builder.icmp_unsigned
            too_low = compare("<", number, number.type(max(low, kind.minval)))
            too_high = compare(">", number, number.type(min(high, kind.maxval)))
        message = f"{what} does not fit {integer}, which holds {low} to {high}"
        self._raise_if(builder.or_(too_low, too_high), OverflowError, message)

    def _check_integers(self, op: Any, lhs: Any, rhs: Any) -> None:
        kinds = self._type(lhs), self._type(rhs)
        if not all(isinstance(kind, types.Integer | types.Boolean) for kind in kinds):
            return
        builder = self.builder
        right = self._load(rhs, types.int64)
        if op in (operator.floordiv, operator.mod):
            self._raise_if(cgutils.is_null(builder, right), ZeroDivisionError, "an integer was divided by 0")
        elif op in (operator.lshift, operator.rshift):
            outside = builder.icmp_unsigned(">", right, right.type(63))
            self._raise_if(outside, ValueError, "a shift must be by 0 to 63 bits")
            if op is operator.lshift and self._is_python_number(lhs):  # NumPy's own integers drop bits.
                left = self._load(lhs, types.int64)
                shifted = builder.shl(left, right)
                lost = [
                    builder.icmp_signed("!=", back(shifted, right), left)
                    for back in (builder.lshr, builder.ashr)
                ]
                self._raise_if(builder.and_(*lost), OverflowError, "the result of << does not fit 64 bits")
        elif op is operator.pow:
            message = "an integer has a negative power, which would be 0. Write a float, as in 10.0 ** -n"
            self._raise_if(builder.icmp_signed("<", right, right.type(0)), ValueError, message)
        if op in _SYMBOLS and types.uint64 not in kinds:  # uint64 wraps, as hashes and bit patterns need.
            self._check_overflow(op, lhs, rhs)

    def _check_overflow(self, op: Any, lhs: Any, rhs: Any) -> None:
        builder = self.builder
        what = f"the result of {_SYMBOLS[op]}"
        integer = self._numpy_type(lhs, rhs) or types.int64
        if _is_narrow(integer):
            what = f"NumPy keeps small integers small, unless you apply int() first, and {what}"
        if op is operator.pow:
            numbers = [self._load(operand, types.float64) for operand in (lhs, rhs)]
            power = builder.call(builder.module.declare_intrinsic("llvm.pow", [numbers[0].type]), numbers)
            self._check_fits(power, types.float64, integer, what)
            return
        numbers = [self._load(operand, types.int64) for operand in (lhs, rhs)]
        result = getattr(builder, f"{_OVERFLOWING[op]}_with_overflow")(*numbers)
        self._raise_if(builder.extract_value(result, 1), OverflowError, f"{what} does not fit {integer}")
        self._check_fits(builder.extract_value(result, 0), types.int64, integer, what)

    def _check_negation(self, value: Any) -> None:
        if _is_narrow(kind := self._type(value)):
            negated = self.builder.neg(self._load(value, types.int64))
            self._check_fits(negated, types.int64, kind, "a negated number")

    def _check_domain(self, function: Any, arguments: Sequence[Any], result: Any) -> None:
        """As Python's `math` does, refuse a result that is not finite if the arguments are."""
        with cgutils.if_unlikely(self.builder, self.builder.not_(self._is_finite(result))):
            finite = cgutils.true_bit
            for argument in arguments:
                finite = self.builder.and_(finite, self._is_finite(self._load(argument, types.float64)))
            self._raise_if(finite, ValueError, f"math.{function.__name__} has no finite result")

    def _check_broadcast(self, operand: Any, target: Any) -> None:
        """Raise if `operand` cannot be broadcast to `target`. Numba skips that for an existing array."""
        if not all(isinstance(self._type(variable), types.Array) for variable in (operand, target)):
            return
        builder = self.builder
        one = cgutils.intp_t(1)
        for given, wanted in zip_longest(
            self._shape(operand)[::-1], self._shape(target)[::-1], fillvalue=one
        ):
            differs = builder.icmp_signed("!=", given, wanted)
            misfit = builder.and_(differs, builder.icmp_signed("!=", given, one))
            self._raise_if(misfit, ValueError, "an array cannot be broadcast to the shape of the result")

    def _check_masks(self, array: Any, index: Any) -> None:
        kind = self._type(index)
        is_mask = isinstance(kind, types.Array) and kind.dtype == types.boolean
        if is_mask and isinstance(self._type(array), types.Array):
            for given, wanted in zip(self._shape(index), self._shape(array), strict=False):
                differs = self.builder.icmp_signed("!=", given, wanted)
                self._raise_if(differs, IndexError, "a boolean index has another shape than its array")

    def _check_order(self, result: Any) -> None:
        kinds = self._type(result)
        if isinstance(kinds, types.BaseTuple) and len(kinds) == 2:
            numbers = [kind for kind in kinds if isinstance(kind, types.Number | types.Boolean)]
            if len(numbers) == 2 and is_swapped(*map(as_dtype, numbers)):
                raise errors.TypingError(SWAPPED, loc=result.loc)

    def _in_place_without_overlap(self, resty: Any, expr: Any) -> Any:
        """Apply an in-place operator, copying an operand that overlaps the target, as in `x -= x[0]`."""
        target, operand = (_plain(self._type(variable)) for variable in (expr.lhs, expr.rhs))
        apart = operand if operand.layout == "C" else operand.copy(layout="A")
        values = [self._load(variable, self._type(variable)) for variable in (expr.lhs, expr.rhs)]
        values[1] = self.context.compile_internal(self.builder, _apart_from, apart(target, operand), values)
        function = self.context.typing_context.resolve_value_type(expr.fn)
        signature = function.get_call_type(self.context.typing_context, (self._type(expr.lhs), apart), {})
        result = self.context.get_function(function, signature)(self.builder, values)
        self.decref(apart, values[1])
        return self._cast(result, signature.return_type, resty)

    def _numpy_type(self, lhs: Any, rhs: Any) -> Any:
        """The type in which NumPy computes with these, if it is known to have less than 64 bits."""
        examples: list[Any] = []
        for operand in (lhs, rhs):
            kind = self._type(operand)
            if _is_narrow(kind) or kind == types.float32:
                examples.append(as_dtype(kind).type(1))
            elif kind in (types.int64, types.float64) and self._is_python_number(operand):
                examples.append(as_dtype(kind).type(1).item())
            else:
                return None
        total = examples[0] + examples[1]
        return numba.typeof(total) if isinstance(total, np.generic) and total.itemsize < 8 else None

    def _is_python_number(self, variable: Any) -> bool:
        """Whether it is made of constants and parameters. NumPy gives those the other operand's type."""
        origin = self._origin(variable)
        if isinstance(origin, ir.Const | ir.Global | ir.FreeVar):
            return type(origin.value) in (int, float)
        if isinstance(origin, ir.Expr) and origin.op == "getattr":
            owner = self._type(origin.value)
            if isinstance(owner, types.Module):
                return type(getattr(owner.pymod, origin.attr)) in (int, float)
            return isinstance(owner, StructType)
        is_arithmetic = isinstance(origin, ir.Expr) and origin.op in ("binop", "unary")
        return is_arithmetic and all(map(self._is_python_number, origin.list_vars()))

    def _has_numpy_operand(self, expr: Any) -> bool:
        """Whether it is known to compute with a field of the state or an item of an array."""
        if not isinstance(expr, ir.Expr):
            return False
        if expr.op in ("getitem", "static_getitem", "getattr"):
            owner = self._type(expr.value)
            return isinstance(owner, types.Record) or (
                isinstance(owner, types.Array) and expr.op != "getattr"
            )
        operands = expr.list_vars() if expr.op in ("binop", "inplace_binop") else []
        return any(self._has_numpy_operand(self._origin(operand)) for operand in operands)

    def _is_computed(self, variable: Any) -> bool:
        """Whether it is the new array that an operator gave."""
        return getattr(self._origin(variable), "op", None) in ("arrayexpr", "binop", "unary")

    def _origin(self, variable: Any) -> Any:
        return ir_utils.guard(ir_utils.get_definition, self.func_ir, variable)

    def _type(self, variable: Any) -> Any:
        return types.unliteral(self.typeof(variable.name))

    def _load(self, variable: Any, kind: Any) -> Any:
        return self._cast(self.loadvar(variable.name), self.typeof(variable.name), kind)

    def _cast(self, value: Any, kind: Any, wanted: Any) -> Any:
        return self.context.cast(self.builder, value, kind, wanted)

    def _shape(self, variable: Any) -> list[Any]:
        make = self.context.make_array(self._type(variable))
        return cgutils.unpack_tuple(
            self.builder, make(self.context, self.builder, self.loadvar(variable.name)).shape
        )

    def _is_finite(self, number: Any) -> Any:
        return self.builder.fcmp_ordered("ord", *[self.builder.fsub(number, number)] * 2)

    def _raise_if(self, condition: Any, error: type[Exception], message: str) -> None:
        with cgutils.if_unlikely(self.builder, condition):
            where = f"in {self.func_ir.func_id.func.__name__}"
            self.call_conv.return_user_exc(self.builder, error, (f"{message} ({where})",))


def _plain(array: Any) -> Any:
    """The array's type without the fixed shape of a record's field."""
    return types.Array(array.dtype, array.ndim, array.layout, aligned=array.aligned)


@register_pass(mutates_CFG=True, analysis_only=False)
class _LowerWithChecks(typed_passes.NativeLowering):
    _name = "paceline_lower_with_checks"
    lowering_class = _CheckedLowering
