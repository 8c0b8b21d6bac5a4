"""Kernels are compiled again exactly when their cache cannot be trusted."""

import os
import signal
import subprocess
import sys
import threading

import numba
import numpy as np
import pytest
from numba.core.compiler_lock import global_compiler_lock

from paceline.jit import compile_seconds, kernel, subroutine, working_clock
from paceline.jit.cache import fingerprint

PROGRAM = """
import numpy as np
import constants
from paceline.jit import kernel

@kernel
def scaled(values, index):
    return constants.helper(values[index]) * constants.FACTOR

print(scaled(np.ones(4)[:2], int(input())))
"""
CONSTANTS = "from paceline.jit import subroutine\nFACTOR = {}\nhelper = subroutine(lambda x: x + {})\n"


@pytest.fixture
def run(tmp_path):
    """Gives what the program printed, and whether it had to compile."""
    (tmp_path / "program.py").write_text(PROGRAM)
    (tmp_path / "constants.py").write_text(CONSTANTS.format(2, 0))

    def run(index=0, before="", **variables):
        count = "; print(len(scaled.stats.cache_misses))"
        code = f"{before}\nfrom program import scaled{count}"
        variables = {"NUMBA_CACHE_DIR": str(tmp_path / "cache"), "NUMBA_BOUNDSCHECK": "0"} | variables
        done = subprocess.run(
            [sys.executable, "-B", "-c", code],
            input=str(index),
            cwd=tmp_path,
            env=os.environ | variables,
            capture_output=True,
            text=True,
        )
        if done.returncode:
            return done.stderr
        run.log = done.stderr
        value, compiled = done.stdout.split()
        return float(value), compiled == "1"

    return run


def test_only_a_change_of_content_makes_a_kernel_stale(run, tmp_path):
    assert run() == (2, True)
    for file in tmp_path.glob("*.py"):
        os.utime(file, (1, 1))
    assert run() == (2, False)
    (tmp_path / "constants.py").write_text(CONSTANTS.format(3, 0))
    assert run() == (3, True)
    (tmp_path / "constants.py").write_text(CONSTANTS.format(3, 1))
    assert run() == (6, True)


def test_a_kernel_that_has_moved_from_a_deleted_module_is_compiled_again(run, tmp_path):
    (tmp_path / "program.py").rename(tmp_path / "earlier.py")
    (tmp_path / "program.py").write_text("from earlier import scaled")
    assert run() == (2, True)
    (tmp_path / "earlier.py").replace(tmp_path / "program.py")
    assert run() == (2, True)
    assert run() == (2, False)


def test_a_damaged_file_is_replaced(run, tmp_path):
    run()
    (file,) = tmp_path.rglob("*.kernel")
    sound = file.read_bytes()
    third = len(sound) // 3
    for content in (b"", sound[:third], sound[:third] + bytes(third) + sound[2 * third :]):
        file.write_bytes(content)
        assert run() == (2, True)
    assert run() == (2, False)


@pytest.mark.skipif(sys.platform == "win32", reason="It limits the size of files.")
def test_a_full_disk_costs_only_the_cache(run, tmp_path):
    full = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))"
    assert run(before=full) == (2, True)
    assert not [path for path in (tmp_path / "cache").rglob("*") if path.is_file()]
    assert run.log.count("Set NUMBA_CACHE_DIR") == 1


def test_without_a_folder_for_the_cache_the_message_says_what_to_set(run, tmp_path):
    run()
    assert "NUMBA_CACHE_DIR" not in run.log
    blocked = tmp_path / "__pycache__"
    blocked.write_text("A file, where each of Numba's folders would be.")
    folders = dict.fromkeys(("NUMBA_CACHE_DIR", "XDG_CACHE_HOME", "HOME"), str(blocked))
    assert run(**folders) == (2, True)
    assert "every run compiles them. Set NUMBA_CACHE_DIR" in run.log
    assert "later" not in run.log.lower()


def test_bounds_checks_are_not_defeated_by_a_kernel_that_was_cached_without_them(run):
    assert run(index=3) == (2, True)
    assert "IndexError" in run(index=3, NUMBA_BOUNDSCHECK="1")


def test_ctrl_c_while_llvm_works_arrives_once_the_kernel_is_whole():
    class Interrupter(numba.core.event.Listener):
        def on_start(self, event):
            signal.raise_signal(signal.SIGINT)

        def on_end(self, event):
            pass

    doubled = kernel(lambda number: 2 * number)
    with (
        numba.core.event.install_listener("numba:llvm_lock", Interrupter()),
        pytest.raises(KeyboardInterrupt),
    ):
        doubled(2)
    assert doubled.signatures
    assert doubled(2) == 4


def test_a_fingerprint_follows_arrays_closures_and_options():
    def made(table, **options):
        return fingerprint(subroutine(lambda index: table[index], **options))

    assert made(np.arange(3000)) == made(np.arange(3000))
    changed = np.arange(3000)
    changed[1500] = 0
    assert len({made(np.arange(3000)), made(changed), made(changed, fastmath=True)}) == 3


def test_the_compile_clock_runs_while_a_kernel_compiles_and_not_while_it_runs():
    tripled, before = kernel(lambda number: 3 * number), compile_seconds()
    tripled(2)
    after = compile_seconds()
    tripled(3)
    assert before < after == compile_seconds()


def test_nested_and_concurrent_compiling_counts_once(monkeypatch):
    now, waits = [0.0], threading.Event()
    monkeypatch.setattr("paceline.jit.perf_counter", lambda: now[0])

    class Waiting(numba.core.event.Listener):
        def on_start(self, event):
            waits.set()

        def on_end(self, event):
            pass

    def compile_too():
        with global_compiler_lock:
            pass

    other, before, started = threading.Thread(target=compile_too), compile_seconds(), working_clock()
    with global_compiler_lock, global_compiler_lock:
        now[0] += 1
        with numba.core.event.install_listener("numba:compiler_lock", Waiting()):
            other.start()
            waits.wait()
        now[0] += 2
        assert compile_seconds() - before == pytest.approx(3)
    other.join()
    now[0] += 4
    assert working_clock() - started == pytest.approx(4)
    assert compile_seconds() - before == pytest.approx(3)
