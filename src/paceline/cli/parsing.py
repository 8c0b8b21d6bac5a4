"""Flags generated from the fields of `Config`, and errors that suggest the nearest valid flag."""

import argparse
import ast
import dataclasses
import json
import re
from collections.abc import Collection, Sequence
from contextlib import suppress
from typing import Any, NoReturn

from paceline.config import Config
from paceline.config.other_libraries import advice_for
from paceline.config.values import DATA, Kind, checked, number
from paceline.errors import InputError, suggest


class Parser(argparse.ArgumentParser):
    def __init__(self, **options: Any) -> None:
        # An abbreviation that works today would stop working when a later release adds a flag.
        super().__init__(allow_abbrev=False, **options)
        self._negative_number_matcher = re.compile(r"-\.?\d")  # Also -1e3.

    def parse_known_args(self, args: Sequence[str] | None = None, namespace: Any = None) -> Any:  # type: ignore[override]
        if self._subparsers is None:  # Only a command's own parser knows its flags.
            self._check_flags(args or ())
        return super().parse_known_args(args, namespace)

    def _check_flags(self, arguments: Sequence[str]) -> None:
        for argument in arguments:
            flag = argument.partition("=")[0]
            if flag.startswith("--") and len(flag) > 2 and flag not in self._option_string_actions:
                flags = {field.name: flag_of(field) for field in dataclasses.fields(Config)}
                if flag in flags.values():
                    raise InputError(f"{flag} is a setting of paceline train that {self.prog} cannot change.")
                hint = advice_for(flag[2:], flags) or suggest(flag, self._option_string_actions)
                raise InputError(f"There is no flag {flag}.{hint}")

    def _check_value(self, action: argparse.Action, value: Any) -> None:
        if action.choices is not None and value not in action.choices:
            name = action.option_strings[0] if action.option_strings else "The command"
            raise InputError(f"{name} cannot be {value!r}.{suggest(value, map(str, action.choices))}")

    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message[0].upper()}{message[1:]}. See {self.prog} --help.")


def flag_of(field: dataclasses.Field[Any]) -> str:
    """Return a setting's flag. That of a table is singular, because each use adds one entry."""
    return "--" + re.sub(r"(_arg|_option)s$", r"\1", field.name).replace("_", "-")


def add_checkpoint_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--checkpoint",
        metavar="latest|best|N",
        help="Default: the one that ships, usually latest. Self-play has easy, medium and hard.",
    )


def add_trust_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--trust", action="store_true", help="Import, start and contact what a run from someone else names."
    )


def add_overwrite_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--overwrite", action="store_true", help="Replace a file that Paceline did not write."
    )


def add_acting_arguments(parser: argparse.ArgumentParser, temperature: str | None = None) -> None:
    """Add the flags that set `deterministic`, and `--temperature` with that help text."""
    add = parser.add_mutually_exclusive_group().add_argument
    options: dict[str, Any] = {"dest": "deterministic", "default": None}
    add("--deterministic", action="store_true", help="Take the most likely actions.", **options)
    add("--stochastic", action="store_false", help="Sample actions. Default: as training chose.", **options)
    if temperature:
        add("--temperature", metavar="X", help=temperature)


def given_temperature(arguments: argparse.Namespace) -> float | None:
    given = arguments.temperature
    return None if given is None else checked("--temperature", number(0), given)


def add_settings(
    parser: argparse.ArgumentParser,
    names: Collection[str] | None = None,
    of: Any = Config,
    in_help: bool = True,
) -> None:
    """Add a flag for each setting, or for those in `names`. A flag that is not given sets no attribute."""
    groups: dict[str, Any] = {}
    for field in dataclasses.fields(of):
        if names is not None and field.name not in names:
            continue
        kind = field.metadata["kind"]
        title = field.metadata["group"]
        options: dict[str, Any] = {
            "switch": {"action": argparse.BooleanOptionalAction},
            # Repeating the flag extends a list of names, but replaces a list of layer sizes.
            "list": {
                "nargs": "*" if field.name == "wrapper" else "+",
                "metavar": kind.metavar,
                "action": "store" if kind.metavar == "N" else "extend",
            },
            "table": {"action": "append", "metavar": kind.metavar},
            "one": {"metavar": kind.metavar},
        }[kind.shape]
        text = f"{field.metadata['help']} {default_of(field) if names is None else ''}".strip()
        groups[title] = groups.get(title) or parser.add_argument_group(title)
        groups[title].add_argument(
            flag_of(field),
            dest=field.name,
            default=argparse.SUPPRESS,
            help=text.replace("%", "%%") if in_help else argparse.SUPPRESS,
            **options,
        )


def default_of(field: dataclasses.Field[Any]) -> str:
    """Return a sentence that names a setting's default, or "" if it has none."""
    default = field.default
    if default in (None, (), dataclasses.MISSING):
        return ""
    if isinstance(default, bool):
        return f"Default: {'on' if default else 'off'}."
    return f"Default: {' '.join(map(str, default)) if isinstance(default, tuple) else default}."


def given_settings(arguments: argparse.Namespace, of: Any = Config) -> dict[str, Any]:
    """Return the settings that were given as flags."""
    settings = {}
    for field in dataclasses.fields(of):
        if field.name in arguments:
            kind = field.metadata["kind"]
            value = getattr(arguments, field.name)
            if kind.shape == "table":
                value = table_entries(flag_of(field), value, kind)
            is_off = value == "none" and field.default is None and kind.metavar in ("N", "X")
            settings[field.name] = None if is_off else checked(flag_of(field), kind, value)
    return settings


def given_config(arguments: argparse.Namespace) -> Config:
    """Return the settings of the `--config` file, overridden by the flags."""
    flags = given_settings(arguments)
    if not arguments.config:
        return Config(**flags)
    from paceline.runs.settings_file import read_config

    return read_config(arguments.config, flags)


def table_entries(flag: str, pairs: Sequence[str], kind: Kind) -> dict[str, Any]:
    """Parse the KEY=VALUE pairs of a repeated flag."""
    entries = {}
    for pair in pairs:
        key, equals, text = pair.partition("=")
        if not key or not equals:
            raise InputError(f"{flag} takes {kind.metavar}, not {pair!r}.")
        entries[key] = literal(text) if kind.metavar.endswith(DATA.metavar) else text
    return entries


def literal(text: str) -> Any:
    """Parse a JSON or Python literal. Anything else stays a string."""
    for parse in (json.loads, ast.literal_eval):
        with suppress(ValueError, SyntaxError, TypeError, RecursionError):
            return parse(text)
    return text
