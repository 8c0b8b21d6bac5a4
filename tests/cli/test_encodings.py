"""Windows gives pipes and files the encoding cp1252, which lacks most characters."""

import ast
import io
from pathlib import Path

import pytest

import paceline
from paceline.cli import COMMANDS, main


def piped(monkeypatch):
    pipe = io.TextIOWrapper(io.BytesIO(), "cp1252", write_through=True)
    monkeypatch.setattr("sys.stdout", pipe)
    return pipe.buffer


@pytest.mark.parametrize("command", COMMANDS)
def test_help_goes_into_a_pipe(command, monkeypatch):
    written = piped(monkeypatch)
    with pytest.raises(SystemExit, match="0"):
        main([command, "--help"])
    assert b"--debug" in written.getvalue()


def test_what_a_command_prints_is_escaped_where_the_pipe_lacks_it(monkeypatch):
    written = piped(monkeypatch)
    monkeypatch.setattr("paceline.cli.playing.run_play", lambda _: print("♞ é"))
    assert main(["play", "run"]) == 0
    assert written.getvalue().strip() == b"\\u265e \xe9"


def test_every_text_file_is_opened_with_an_encoding():
    positions = {"read_text": 0, "write_text": 1, "fdopen": 3, "TextIOWrapper": 1}
    calls, unspecified = 0, []
    for path in Path(paceline.__file__).parent.rglob("*.py"):
        for call in ast.walk(ast.parse(path.read_bytes())):
            if not isinstance(call, ast.Call) or not isinstance(call.func, ast.Attribute):
                continue
            modes = {each.value for each in call.args if isinstance(each, ast.Constant)}
            in_text_mode = call.func.attr in ("open", "TemporaryFile") and modes & {"r", "w", "a", "x", "w+"}
            if (call.func.attr in positions or in_text_mode) and not modes & {"rb", "wb"}:
                calls += 1
                named = any(keyword.arg == "encoding" for keyword in call.keywords)
                if not named and len(call.args) <= positions.get(call.func.attr, 2):
                    unspecified.append(f"{path.name}:{call.lineno}")
    assert calls
    assert unspecified == []
