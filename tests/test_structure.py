"""Rules of the source that no linter holds."""

import ast
import dataclasses
import inspect
import re
from pathlib import Path

import pytest

import paceline
from tests.test_public_surface import HANDED_OUT, NOT_CONSTRUCTED

MODULES = sorted(Path(paceline.__file__).parent.rglob("*.py"))
# Of Numba, behind an upper bound on its version.
FOREIGN_PRIVATE = {"_cache", "_rebuild", "_reduce", "_getvalue", "_definitions", "_data_layout"}


def nodes(path, *kinds):
    return [node for node in ast.walk(ast.parse(path.read_text("utf-8"))) if isinstance(node, kinds)]


def is_own(node):
    return ast.unparse(node.value) in ("self", "cls", "super()")


def test_no_object_reads_a_private_member_of_another_modules():
    faults = []
    for path in MODULES:
        attributes = nodes(path, ast.Attribute)
        defined = {node.attr for node in attributes if is_own(node) and isinstance(node.ctx, ast.Store)}
        defined |= {node.name for node in nodes(path, ast.FunctionDef)}
        defined |= {ast.unparse(node.target) for node in nodes(path, ast.AnnAssign)}
        used = {node.attr for node in attributes if re.match("_[a-z]", node.attr) and not is_own(node)}
        faults += [f"{path.name}: {name}" for name in used - defined - FOREIGN_PRIVATE]
    assert faults == []


def test_no_loop_stands_in_for_an_if():
    faults = [
        f"{path.name}:{loop.lineno}"
        for path in MODULES
        for loop in nodes(path, ast.For)
        if isinstance(loop.body[-1], ast.Raise) or isinstance(loop.iter, ast.IfExp)
    ]
    assert faults == []


def callables():
    """Each public function, constructor and method, with the text that documents it."""
    for value in [*(getattr(paceline, name) for name in paceline.__all__), *HANDED_OUT]:
        if inspect.isfunction(value):
            yield value.__name__, value, inspect.getdoc(value)
            continue
        if issubclass(value, Exception):
            continue
        constructed = value not in HANDED_OUT and value.__name__ not in NOT_CONSTRUCTED
        if dataclasses.is_dataclass(value) or (constructed and "__init__" in vars(value)):
            yield value.__name__, value.__init__, inspect.getdoc(value)
        for name, member in inspect.getmembers(
            value, lambda each: inspect.isfunction(each) or inspect.ismethod(each)
        ):
            if not name.startswith("_") and member.__module__.startswith("paceline"):
                yield f"{value.__name__}.{name}", member, inspect.getdoc(member)


@pytest.mark.parametrize(("function", "text"), [pytest.param(*rest, id=name) for name, *rest in callables()])
def test_every_public_parameter_is_documented(function, text):
    parameters = [name for name in inspect.signature(function).parameters if not re.match("self$|_", name)]
    assert text
    assert [name for name in parameters if not re.search(rf"^    \**{name}: \S", text, re.MULTILINE)] == []


def test_config_shows_its_fields_in_its_signature():
    assert list(inspect.signature(paceline.Config).parameters) == list(paceline.Config.__dataclass_fields__)
