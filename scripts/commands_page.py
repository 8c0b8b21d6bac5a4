"""Write docs/commands.md from the command's own parser: python scripts/commands_page.py"""

import argparse
from pathlib import Path

from paceline import Config
from paceline.cli import build_parser

PAGE = Path(__file__).parent.parent / "docs" / "commands.md"

INTRODUCTION = """\
# Commands

`paceline COMMAND --help` shows the same text. Every command takes `--debug`, which shows the
traceback of an error. `paceline --version` prints the release.

The exit status is 0 for success, 2 for bad input, 1 for a failed run, and 130 or 143 after Ctrl-C
or SIGTERM. Results go to standard output, and progress and warnings to standard error.
"""


def usage(action: argparse.Action) -> str:
    choices = "|".join(action.choices or ())
    value = "" if action.nargs == 0 else f"{action.metavar or choices}{'...' * (action.nargs == '+')}"
    return f"{', '.join(action.option_strings)} {value}".strip().replace("|", "\\|")


def section(name: str, command: argparse.ArgumentParser) -> str:
    actions = [action for action in command._actions if action.dest not in ("help", "debug")]
    settings = [
        action
        for action in actions
        if action.dest in Config.__dataclass_fields__ and action.default is argparse.SUPPRESS
    ]
    rows = "".join(f"| `{usage(action)}` | {action.help} |\n" for action in actions if action not in settings)
    introduction = f"{command.description} {command.epilog or ''}".strip()
    text = f"\n## paceline {name}\n\n{introduction}\n\n| argument | meaning |\n| --- | --- |\n{rows}"
    if len(settings) > len(Config.__dataclass_fields__) - 5:
        return f"{text}\nIt also takes the [settings](settings.md) as flags.\n"
    if settings:
        flags = ", ".join(f"`{action.option_strings[0]}`" for action in settings)
        return f"{text}\nIt also takes these [settings](settings.md): {flags}.\n"
    return text


def page() -> str:
    commands = build_parser()._subparsers._group_actions[0].choices
    return INTRODUCTION + "".join(section(name, command) for name, command in commands.items())


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
