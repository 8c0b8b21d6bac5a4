import json
import logging
import re
import socket
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest


class Build:
    """The scripted game as an executable file, beside which each of its processes writes a log."""

    def __init__(self, folder):
        folder.mkdir()
        self.path = folder / "game.x86_64"
        script = Path(__file__).with_name("scripted_game.py").read_text("utf-8")
        self.path.write_text(f"#!{sys.executable} -IS\n{script}", "utf-8")
        self.path.chmod(0o755)
        self.name = f"godot/{self.path}"

    def logs(self):
        """For each process, its arguments and then the messages that it got."""
        logs = self.path.parent.glob("*.log")
        return sorted(
            (list(map(json.loads, log.read_text().splitlines())) for log in logs), key=lambda log: log[0]
        )

    def kinds(self):
        (log,) = self.logs()
        return [message["type"] for message in log[1:]]


@pytest.fixture
def build(tmp_path):
    return Build(tmp_path / "my game")


@pytest.fixture
def port():
    """A free port, as are the next three."""
    while True:
        with ExitStack() as stack:
            first = stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1]
            try:
                for offset in (1, 2, 3):
                    stack.enter_context(socket.create_server(("127.0.0.1", first + offset)))
            except (OSError, OverflowError):
                continue
            return first


class Person(logging.Handler):
    """Presses Play, which runs `command`, whenever Paceline asks for that."""

    def __init__(self, command):
        super().__init__()
        self.command, self.games = command, []

    def emit(self, record):
        if asked := re.match(r"Waiting for Godot on port (\d+)\. Press Play", record.getMessage()):
            self.games.append(subprocess.Popen([*self.command, f"--port={asked[1]}"]))


@pytest.fixture
def person(build):
    handler, logger = Person([build.path]), logging.getLogger("paceline")
    logger.addHandler(handler)
    yield handler
    logger.removeHandler(handler)
    for game in handler.games:
        game.kill()
        game.wait()
