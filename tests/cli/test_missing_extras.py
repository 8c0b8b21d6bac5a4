"""Without an extra, its features say how to install it, and all else works."""

import subprocess
import sys

import pytest


def without(package, code, cwd):
    hidden = f"import sys; sys.modules[{package!r}] = None\n"
    return subprocess.run([sys.executable, "-c", hidden + code], cwd=cwd, capture_output=True, text=True)


def test_the_package_can_be_listed_without_the_server(tmp_path):
    code = "import paceline; help(paceline); from paceline import *; Client('http://127.0.0.1:1')"
    done = without("msgspec", code, tmp_path)
    assert "class Trainer" in done.stdout
    assert done.stderr.strip().endswith('pip install ".[serve]"')


@pytest.mark.parametrize(
    ("package", "extra", "command"),
    [
        ("ray", "ray", "train CartPole-v1 --ray local --workers 1"),
        ("torch", "torch", "train CartPole-v1 --backend torch"),
        ("msgspec", "serve", "serve --spaces spaces.json"),
        ("msgspec", "serve", "serve run"),
        ("optuna", "tune", "tune CartPole-v1 --out search"),
    ],
)
def test_a_missing_extra_leaves_no_folder_in_the_way(package, extra, command, tmp_path):
    arguments = command.split()
    done = without(package, f"from paceline.cli import main; sys.exit(main({arguments}))", tmp_path)
    assert done.returncode == 2
    assert f'pip install ".[{extra}]"' in done.stderr
    assert not list(tmp_path.iterdir())
