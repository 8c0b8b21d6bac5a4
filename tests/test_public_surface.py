"""What users may rely on: names, signatures, settings, flags and routes.

After adding to it, write the list again with: python -m tests.test_public_surface
A line that changes or goes needs a gain for users, and an upgrade step in the changelog.
"""

import argparse
import dataclasses
import inspect
import re
from pathlib import Path

import paceline
from paceline.backends import torch as torch_backend
from paceline.cli import build_parser
from paceline.evaluation.comparison import Difference
from paceline.inference.batching import InferenceStats
from paceline.inference.client import InferenceHandle, LocalClient
from paceline.policy.distribution import Distribution
from paceline.policy.policy import PolicyEpisode
from paceline.rollout.policy_set import EpisodeId
from paceline.serving.client.local import LocalEpisode
from paceline.serving.client.remote import RemoteEpisode
from paceline.serving.http.routes import describe_api
from paceline.toolkit.buffer import Receipt
from paceline.toolkit.learner import UpdateResult

LIST = Path(__file__).with_name("public_surface.txt")
NOT_CONSTRUCTED = {"Actor", "Policy", "Rollout", "Segment"}
# Users never import these, but are handed them.
HANDED_OUT = [
    Difference,
    Distribution,
    EpisodeId,
    InferenceHandle,
    InferenceStats,
    LocalClient,
    LocalEpisode,
    RemoteEpisode,
    UpdateResult,
    PolicyEpisode,
    Receipt,
    torch_backend.Minibatch,
    torch_backend.Outputs,
]


class _Optional:
    def __repr__(self):
        return "…"


def signature(function):
    whole = inspect.signature(function)
    bare = [each.replace(annotation=each.empty) for each in whole.parameters.values() if each.name != "self"]
    bare = [each if each.default is each.empty else each.replace(default=_Optional()) for each in bare]
    return str(whole.replace(parameters=bare, return_annotation=whole.empty))


def members(kind):
    if dataclasses.is_dataclass(kind):
        yield from (field.name for field in dataclasses.fields(kind))
    for owner in (each for each in kind.__mro__ if each.__module__.startswith("paceline")):
        for name in vars(owner).keys() - getattr(kind, "__dataclass_fields__", {}).keys():
            member = getattr(kind, name, None)
            if not name.startswith("_"):
                yield name + (signature(member) if inspect.isroutine(member) else "")
        if not issubclass(owner, tuple):
            yield from re.findall(r"self\.([a-z]\w*)(?:: [^=\n]+)? = ", inspect.getsource(owner))


def surface():
    for name in paceline.__all__:
        value = getattr(paceline, name)
        if inspect.isfunction(value):
            yield name + signature(value)
        elif issubclass(value, Exception):
            yield f"{name}({', '.join(base.__name__ for base in value.__bases__)})"
        else:
            plain = (
                name in NOT_CONSTRUCTED or dataclasses.is_dataclass(value) or "__init__" not in vars(value)
            )
            yield name + ("" if plain else signature(value.__init__))
            yield from (f"{name}.{member}" for member in members(value) if not member.startswith("_"))
    for kind in HANDED_OUT:
        yield from (f"<{kind.__name__}>.{member}" for member in members(kind) if not member.startswith("_"))
    (commands,) = (each for each in build_parser()._actions if isinstance(each, argparse._SubParsersAction))
    for name, command in commands.choices.items():
        for action in command._actions:
            yield from (f"paceline {name} {flag}" for flag in action.option_strings or [action.metavar])
    for path, methods in describe_api()["paths"].items():
        yield from (f"{method.upper()} {path}" for method in methods)


def test_the_public_surface_is_as_listed():
    assert sorted(set(surface())) == LIST.read_text("utf-8").splitlines()


if __name__ == "__main__":
    LIST.write_text("".join(f"{line}\n" for line in sorted(set(surface()))), "utf-8")
