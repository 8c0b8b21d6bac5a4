"""Every test starts from the same random state and signal handlers, whatever ran before it or started pytest.

Generated cases are the same in every run, and are not timed: the first call may compile a kernel.
"""

import os
import random
import signal
import sys
import tempfile

import numpy as np
import pytest
import torch
from gymnasium.utils import seeding
from hypothesis import HealthCheck, settings

from paceline import jit

SEED = int(os.environ.get("TEST_SEED", 0))  # scripts/try-seeds sets it.
ENTROPY = random.Random()
_np_random, _urandom = seeding.np_random, os.urandom

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # Else onnxruntime reports to Microsoft once it is imported.
os.environ |= {"MLFLOW_DISABLE_TELEMETRY": "true", "WANDB_ERROR_REPORTING": "false", "WANDB_MODE": "offline"}

jit._notice._callbacks.clear()  # Else its notice lands in the log of whichever test compiles first.

settings.register_profile(
    "paceline", derandomize=True, database=None, deadline=None, suppress_health_check=[HealthCheck.too_slow]
)
settings.load_profile("paceline")


def pytest_configure(config):
    config.addinivalue_line("markers", "learns: asserts on an outcome of training, and must hold on any seed")

    # A shell's background job ignores SIGINT, and every process that a test starts would inherit that.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)

    home = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)  # Paceline records its runs there.
    config.add_cleanup(home.cleanup)
    os.environ["HOME"] = home.name

    seeding.np_random = np_random
    os.urandom = urandom


def np_random(seed=None):
    """Gymnasium's generator, seeded from ENTROPY for an environment or a space that is given no seed."""
    return _np_random(ENTROPY.getrandbits(63) if seed is None else seed)


def urandom(size):
    """Bytes from ENTROPY for Paceline's sampled actions, and the system's for others' ids and secrets."""
    caller = sys._getframe(1).f_globals.get("__name__", "")
    return ENTROPY.randbytes(size) if caller.startswith("paceline.") else _urandom(size)


def seed_generators():
    ENTROPY.seed(SEED)
    random.seed(SEED)
    np.random.seed(SEED)
    torch.default_generator.manual_seed(SEED)


@pytest.hookimpl(tryfirst=True)
def pytest_collectstart():
    """A module's parameters may hold networks, which are made when it is imported."""
    seed_generators()


@pytest.hookimpl(tryfirst=True)
def pytest_fixture_setup():
    seed_generators()


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_call():
    seed_generators()
