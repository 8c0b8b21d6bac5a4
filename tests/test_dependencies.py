"""pyproject.toml declares what the source imports, and bounds what it relies on without a promise."""

import ast
import sys
import tomllib
from importlib.metadata import packages_distributions
from itertools import chain
from pathlib import Path

import gymnasium
import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

import paceline
from paceline.cli import main

ROOT = Path(__file__).parent.parent
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]
DECLARED = {
    canonicalize_name(each.name): each.specifier
    for each in map(Requirement, chain(PROJECT["dependencies"], *PROJECT["optional-dependencies"].values()))
}
ENVIRONMENT_PACKAGES = {"envpool"}  # Imported only for a user who names one of their environments.


def imported_names():
    """The dotted names that the source imports from other projects."""
    names = set()
    for path in ROOT.glob("src/**/*.py"):
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Import):
                names |= {alias.name for alias in node.names}
            elif isinstance(node, ast.ImportFrom):
                names |= {f"{node.module}.{alias.name}" for alias in node.names}
    return {name for name in names if name.split(".")[0] not in {"paceline", *sys.stdlib_module_names}}


def providers(names):
    installed, packages = packages_distributions(), {name.split(".")[0] for name in names}
    return {canonicalize_name(installed.get(package, [package])[0]) for package in packages}


def bounded(operator):
    return {name for name, versions in DECLARED.items() if operator in {each.operator for each in versions}}


def test_what_is_imported_is_declared():
    assert {"numpy", "pillow"} <= providers(imported_names()) <= DECLARED.keys() | ENVIRONMENT_PACKAGES


def test_every_requirement_has_a_lower_bound_to_try():
    assert bounded(">=") == DECLARED.keys()


def test_what_is_used_without_a_promise_has_an_upper_bound():
    private = {name for name in imported_names() if "._" in name or name.startswith("numba.core.")}
    assert providers(private) | {"torch"} <= bounded("<")  # Export uses torch's deprecated exporter.


def test_the_bounds_admit_the_versions_that_ci_uses():
    pins = (line.split("==") for line in (ROOT / "constraints.txt").read_text("utf-8").split())
    pinned = {canonicalize_name(name): version for name, version in pins}
    assert [name for name, versions in DECLARED.items() if pinned[name] not in versions] == []


@pytest.mark.parametrize(("platform", "admitted"), [("win32", False), ("linux", True), ("darwin", True)])
def test_numpy_1_is_admitted_only_where_its_default_integer_has_64_bits(platform, admitted):
    requirements = [each for each in map(Requirement, PROJECT["dependencies"]) if each.name == "numpy"]
    (numpy,) = [each for each in requirements if each.marker.evaluate({"sys_platform": platform})]
    assert ("1.26.4" in numpy.specifier) == admitted


# The tests below use only what the lowest versions have, for scripts/try-lowest-versions.
@pytest.mark.parametrize("mode", ["sync", "vector_entry_point"])
def test_no_step_of_a_vector_environment_is_a_reset(mode):
    with paceline.Sampler(gymnasium.make_vec("CartPole-v1", 2, mode), "random") as sampler:
        segments = list(sampler.collect(episodes=3))
    assert len(segments) >= 3
    for segment in segments:
        assert set(segment.rewards) == {1}
        assert abs(segment.observations[0]).max() <= 0.05


@pytest.mark.parametrize("name", ["CartPole-v1", "mpe/simple_spread-v4", "classic/tictactoe-v3"])
def test_a_published_environment_passes_the_check(name):
    assert main(["check", name]) == 0
