"""Writes loops, branches and arithmetic in any `Language`. An expression is a string."""

import json
import textwrap
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from string import Template

import numpy as np

from paceline.exporting.source.languages import Language
from paceline.spaces import FLOAT32_MAX, Array

_INDICES = "ijklmnpq"
_NUMBERS_IN_A_LINE = 8


class Code:
    """The body of one function, and the tables and functions that it uses."""

    def __init__(self, language: Language, name: str) -> None:
        self.language = language
        self._name = name
        self.array_numbers = 0
        """The total size of the arrays that the body declares."""
        self._lines: list[str] = []
        self._definitions: dict[str, str] = {}
        self._stems = Counter[str]()
        self._depth = self._loops = 0

    @property
    def body(self) -> str:
        return textwrap.indent("\n".join(self._lines), self.language.indent * (self.language.depth + 1))

    @property
    def definitions(self) -> str:
        text = "\n\n".join(self._definitions.values())
        return textwrap.indent(text, self.language.indent * self.language.depth)

    def number(self, value: float) -> str:
        single = np.float32(min(max(value, -FLOAT32_MAX), FLOAT32_MAX))
        digits = repr(float(f"{single:.9g}")) if self.language.doubles else str(single)
        return digits + self.language.number_suffix

    def call(self, function: str, *arguments: str) -> str:
        symbol = self.language.functions.get(function) or self._define(function, len(arguments))
        return f"{symbol}({', '.join(map(_bare, arguments))})"

    def choose(self, condition: str, yes: str, no: str) -> str:
        return fill(self.language.choice, condition=condition, yes=yes, no=no)

    def random(self) -> str:
        return fill(self.language.random, name=self._name)

    def all_of(self, *conditions: str) -> str:
        return f" {self.language.both} ".join(conditions)

    def any_of(self, *conditions: str) -> str:
        return f" {self.language.either} ".join(conditions)

    def negated(self, condition: str) -> str:
        return f"{self.language.negation}({condition})"

    def table(self, stem: str, values: Array) -> str:
        """Define an array of constants, flat, and return its name."""
        symbol = self._symbol(self._fresh(stem))
        is_integer = values.dtype.kind == "i"
        entries = list(map(str if is_integer else self.number, values.ravel().tolist()))
        rows = [
            self.language.indent + ", ".join(entries[first : first + _NUMBERS_IN_A_LINE])
            for first in range(0, len(entries), _NUMBERS_IN_A_LINE)
        ]
        real_type, integer_type = self.language.table_types
        kind = integer_type if is_integer else real_type
        self._definitions[symbol] = fill(
            self.language.table, symbol=symbol, type=kind, size=values.size, values=",\n".join(rows)
        )
        return symbol

    def array(self, size: int) -> str:
        """Declare an array to compute in, and return its name."""
        variable = self._fresh("x")
        self.array_numbers += size
        if definition := self.language.array_definition:
            self._definitions[variable] = fill(definition, variable=variable, size=size)
        for line in fill(self.language.array, variable=variable, size=size).splitlines():
            self.statement(line)
        return variable

    def let(self, stem: str, value: str, integer: bool = False) -> str:
        """Declare a variable, and return its name."""
        variable = self._fresh(stem)
        kind = self.language.integer if integer else self.language.real
        self.statement(fill(self.language.variable, type=kind, variable=variable, value=_bare(value)))
        return variable

    def assign(self, target: str, value: str, operator: str = "=") -> None:
        self.statement(f"{target} {operator} {_bare(value)}")

    def statement(self, text: str) -> None:
        self._line(fill(self.language.statement, text=text))

    def section(self, title: str) -> None:
        if self._lines:
            self._lines.append("")
        self._line(f"{self.language.comment} {title}")

    def fail_if(self, condition: str, message: str) -> None:
        with self.when(condition):
            for line in fill(self.language.fail, message=quoted(message)).splitlines():
                self.statement(line)

    @contextmanager
    def when(self, condition: str) -> Iterator[None]:
        with self._block(fill(self.language.branch, condition=condition)):
            yield

    @contextmanager
    def loop(self, count: int) -> Iterator[str]:
        """Open a loop, and yield its index. If `count` is 1 there is no loop, and the index is "0"."""
        if count == 1:
            yield "0"
            return
        index = _INDICES[self._loops]
        self._loops += 1
        with self._block(fill(self.language.loop, index=index, count=count)):
            yield index
        self._loops -= 1

    @contextmanager
    def loops(self, shape: Sequence[int]) -> Iterator[list[str]]:
        with ExitStack() as stack:
            yield [stack.enter_context(self.loop(count)) for count in shape]

    @contextmanager
    def _block(self, opening: str) -> Iterator[None]:
        self._line(opening)
        self._depth += 1
        yield
        self._depth -= 1
        if self.language.end:
            self._line(self.language.end)

    def _line(self, text: str) -> None:
        self._lines.append(self.language.indent * self._depth + text)

    def _define(self, function: str, arity: int) -> str:
        symbol = self._symbol(function)
        variables = "ab"[:arity]
        if symbol not in self._definitions:
            value = _bare(_FUNCTIONS[function](self, *variables))  # This defines what it calls, before it.
            parameters = ", ".join(fill(self.language.parameter, variable=variable) for variable in variables)
            self._definitions[symbol] = fill(
                self.language.function, symbol=symbol, parameters=parameters, value=value
            )
        return symbol

    def _symbol(self, stem: str) -> str:
        return fill(self.language.symbol, name=self._name, stem=stem)

    def _fresh(self, stem: str) -> str:
        self._stems[stem] += 1
        return f"{stem}{self._stems[stem]}"


def fill(template: str, /, **values: object) -> str:
    return Template(template).substitute(values)


def quoted(text: object) -> str:
    """Text in quotes and in ASCII, which can end neither a line, a comment nor an HTML script element."""
    return json.dumps(text, default=str).replace("<", "\\u003c")


def _bare(expression: str) -> str:
    """The expression without parentheses that enclose all of it."""
    if not expression.startswith("("):
        return expression
    depth = 0
    for character in expression[:-1]:
        if character == "(":
            depth += 1
        elif character == ")":
            depth -= 1
        if depth == 0:
            return expression
    return expression[1:-1]


# Functions that a language may lack, in terms of the few that every language has.


def _max(code: Code, a: str, b: str) -> str:
    """The larger number. NaN as `a` gives `b`, so a clipped number is a safe index."""
    return code.choose(f"{a} > {b}", a, b)


def _min(code: Code, a: str, b: str) -> str:
    return code.choose(f"{a} < {b}", a, b)


def _relu(code: Code, a: str) -> str:
    return code.call("max", a, code.number(0))


def _elu(code: Code, a: str) -> str:
    return code.choose(f"{a} > {code.number(0)}", a, f"{code.call('exp', a)} - {code.number(1)}")


def _sigmoid(code: Code, a: str) -> str:
    """1 / (1 + exp(−a)), whose exponent is limited so that it cannot overflow."""
    power = code.call("exp", code.call("min", f"-{a}", code.number(80)))
    return f"{code.number(1)} / ({code.number(1)} + {power})"


def _tanh(code: Code, a: str) -> str:
    """2 sigmoid(2a) − 1. It is several times as fast as the C library's tanhf."""
    return f"{code.number(2)} * {code.call('sigmoid', f'{code.number(2)} * {a}')} - {code.number(1)}"


def _round(code: Code, a: str) -> str:
    """Round to the nearest whole number, and a half to the even one, as NumPy does."""
    half = code.number(0.5)
    below = code.call("floor", a)
    even = f"{code.number(2)} * {code.call('floor', f'{half} * {a} + {half}')}"
    nearest = code.choose(f"{a} - {below} < {half}", below, f"{below} + {code.number(1)}")
    return code.choose(f"{a} - {below} == {half}", even, nearest)


_FUNCTIONS: dict[str, Callable[..., str]] = {
    "max": _max,
    "min": _min,
    "relu": _relu,
    "elu": _elu,
    "sigmoid": _sigmoid,
    "tanh": _tanh,
    "round": _round,
}
