"""Progress on a terminal, in a pipe and in a notebook."""

import io
import re
import sys
import types

import pytest

import paceline
from paceline.training.callbacks import Display
from tests.probes import Probe, small


class Terminal(io.StringIO):
    def isatty(self):
        return True


def train():
    with paceline.Trainer(Probe, small(), progress=True) as trainer:
        trainer.train()


@pytest.fixture
def terminal(monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLUMNS", "80")
    return Terminal()


def test_a_pipe_gets_the_first_and_the_last_update_as_plain_lines(capsys):
    train()
    printed = capsys.readouterr()
    assert printed.out == ""
    assert re.fullmatch(r"(\d\d/64 steps  return 3  \S+ steps/s\n){2}", printed.err)


def test_a_notebook_gets_one_line_that_is_rewritten(capsys, monkeypatch):
    monkeypatch.setitem(sys.modules, "ipykernel", types.ModuleType("ipykernel"))
    train()
    printed = capsys.readouterr()
    assert printed.err == ""
    assert re.fullmatch(r"\r32/64 steps.*\r64/64 steps.*\n", printed.out)


def test_a_long_run_fits_a_terminal_of_80_columns(terminal, monkeypatch):
    monkeypatch.setattr(sys, "stderr", terminal)
    display = Display()
    display.add("seed-10", "waiting")
    metrics = {"env_steps": 123_456_789, "episode_return": -12345.6, "steps_per_s": 234_567.0}
    display.update("seed-10", metrics, 2_500_000_000)
    display.close()
    last = re.sub(r"\x1b\[[\d;?]*\w", "", terminal.getvalue()).splitlines()[-1]
    assert re.fullmatch(r"seed-10 .{16} 123M/2.5G steps  return -12346  235k steps/s \S+", last)


def test_a_terminal_that_cannot_redraw_gets_plain_lines(terminal, monkeypatch):
    monkeypatch.setenv("TERM", "dumb")
    monkeypatch.setattr(sys, "stderr", terminal)
    train()
    assert [line[:5] for line in terminal.getvalue().splitlines()] == ["32/64", "64/64"]


def test_a_zero_sum_game_shows_its_latest_evaluation(capsys):
    display, line = Display(), {"episode_return": 0.0, "steps_per_s": 1.0}
    display.update("", line | {"env_steps": 1, "eval_return": 0.7}, 2)
    display.update("", line | {"env_steps": 2}, 2)
    assert capsys.readouterr().err.splitlines()[-1] == "2/2 steps  eval 0.7  1 steps/s"
