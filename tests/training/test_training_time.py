"""Only training counts as training time."""

import time

import pytest
from numba.core.compiler_lock import global_compiler_lock

import paceline.jit
from tests.games import tiny, trained
from tests.probes import Probe

HOUR = 3600


def clock_of(file):
    """A clock for several processes, which is an hour ahead once the file exists."""
    return lambda: time.perf_counter() + HOUR * file.exists()


class Compiling(Probe):
    """After the file `training` appears, one of its steps seems to compile for an hour."""

    def __init__(self, folder):
        super().__init__()
        self.folder = folder

    def step(self, action):
        if (self.folder / "training").exists():
            paceline.jit.perf_counter = clock_of(self.folder / "late")
            with global_compiler_lock:
                (self.folder / "late").touch()
        return super().step(action)


@pytest.mark.parametrize("workers", [{}, {"workers": 2, "worker_kind": "thread"}, {"workers": 1}])
def test_compiling_uses_up_no_seconds_and_lowers_no_speed(workers, tmp_path, monkeypatch):
    lines = []

    class Watching(paceline.Callback):
        def on_start(self, trainer):
            (tmp_path / "training").touch()

        def on_update(self, trainer, metrics):
            lines.append(metrics)

    monkeypatch.setattr("paceline.jit.perf_counter", clock_of(tmp_path / "late"))
    trained(lambda: Compiling(tmp_path), tiny(3, max_seconds=HOUR / 2, **workers), callbacks=[Watching()])
    assert (tmp_path / "late").exists()
    assert len(lines) == 3
    assert 0 < lines[0]["elapsed_s"] < lines[-1]["elapsed_s"] < HOUR / 2
    assert lines[0]["env_steps"] / lines[0]["steps_per_s"] <= lines[0]["elapsed_s"] + 1e-3
