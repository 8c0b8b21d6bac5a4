"""The examples of the first release, which `examples/` here holds unchanged, still run."""

import re
import runpy
import secrets
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from paceline.workers.ray.cluster import loopback_only
from tests.conftest import SEED

RELEASED, CURRENT = Path(__file__).parent / "examples", Path(__file__).parents[2] / "examples"
# The pattern of each one's score, and the least that it may be.
SCORES = {
    "export_onnx.py": (r"got the return (\d+)", 200),
    "external_client.py": (r"played itself, it gets (\d+)", 75),
    "external_game.mjs": (r"after training: (\d+)%", 75),
    "learner.py": (r"Return: (\d+)", 100),
    "own_network.py": (r"mean_return=(\d+)", 100),
    "ray_tune.py": (r"0.000?1} did best, with the return (\d+)", 150),  # Both of these rates learn.
}
# These miss their task on some seeds, so only the form of their output is checked.
OUTPUTS = {
    "many_agents.py": r"(Door [012]: the scout signals [012], and a runner takes door [012]\.\n){3}",
    "recurrent.py": r"(The cue was [01], and the policy said [01]\.\n){4}",
    "self_play.py": r"Before: \d+ wins.*\nAfter: \d+ wins",
    "tracker_callback.py": r"16384 steps: return [\d.]+\n\Z",
}


def test_those_that_are_not_run_here_are_run_as_current_examples():
    files = [path for path in RELEASED.glob("*.*") if path.name not in SCORES | OUTPUTS]
    assert len(files) == 6
    assert [path.name for path in files if path.read_bytes() != (CURRENT / path.name).read_bytes()] == []


def run_with_ray(path, monkeypatch):
    # Ray's folder must be short, since sockets go in it. Its processes inherit the variables.
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder, loopback_only():
        monkeypatch.setenv("RAY_TMPDIR", folder)
        monkeypatch.setenv("RAY_AUTH_TOKEN", secrets.token_hex())
        subprocess.run([sys.executable, path], check=True)


def run_with_node(path, monkeypatch):
    if not shutil.which("node"):
        pytest.skip("The example needs Node.")
    # With a lag, what the server learns from would depend on timing.
    command = Path("paceline").absolute()
    command.write_text(f'#!/bin/sh\nexec "{sys.executable}" -m paceline "$@" --max-lag 0\n')
    command.chmod(0o755)
    monkeypatch.setenv("PACELINE", str(command))
    subprocess.run(["node", f"--random-seed={SEED + 1}", path], check=True)  # 0 would mean no seed.


@pytest.mark.learns
@pytest.mark.parametrize("name", SCORES)
def test_one_that_has_changed_since_still_learns(name, tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    if name == "ray_tune.py":
        run_with_ray(RELEASED / name, monkeypatch)
    elif name.endswith(".mjs"):
        run_with_node(RELEASED / name, monkeypatch)
    else:  # In this process, where conftest.py seeds what the example does not.
        runpy.run_path(RELEASED / name, run_name="__main__")
    pattern, least = SCORES[name]
    assert int(re.search(pattern, capfd.readouterr().out)[1]) >= least


@pytest.mark.parametrize("name", OUTPUTS)
def test_one_that_has_changed_since_still_trains_and_plays(name, capsys):
    runpy.run_path(RELEASED / name, run_name="__main__")
    assert re.search(OUTPUTS[name], capsys.readouterr().out)
