"""In a first run, another core compiles the learner's kernels while the trainer compiles those of acting.

That process makes one update on made-up steps. Kernels do not depend on a network's sizes, so it caches most
of what the real update needs. The trainer compiles whatever is then still missing.
"""

import json
import subprocess
import sys
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from numba.core.compiler_lock import global_compiler_lock

from paceline.config import Config
from paceline.config.settings import is_off_policy
from paceline.jit import on_cold_cache
from paceline.machine import usable_cores

_LONGEST_WAIT_SECONDS = 20
_PROGRAM = """
import json, os, sys
sys.path[:], settings = json.loads(sys.argv[1])
import numpy as np
from gymnasium import spaces
import paceline

board = spaces.Box(0, 1, (5, 5, 2), np.int8) if settings.pop("has_board") else spaces.Box(0, 1, (2,))
action = spaces.Box(-1, 1, (1,)) if settings["algo"] == "sac" else spaces.Discrete(2)
with paceline.Learner(board, action, paceline.Config(threads=1, **settings), update_steps=4) as learner:
    observations, actions = ([space.sample() for _ in range(4)] for space in (board, action))
    steps = {"rewards": [1, 0, 0, 1], "log_probs": [-1] * 4}
    learner.receive(paceline.Trajectory(observations=observations, actions=actions, **steps))
    learner.update().result()
os._exit(0)
"""


class LearnerCompiler:
    """Owns that process, if there is one."""

    def __init__(self, config: Config) -> None:
        self._config = config
        self._process: subprocess.Popen[bytes] | None = None

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Start the process if the block has to compile one of Paceline's own kernels."""
        has_core = min(usable_cores(), self._config.threads or 2) > 1
        with on_cold_cache(self._start if has_core and self._config.backend != "torch" else lambda: None):
            yield

    def wait(self) -> None:
        """Let the process finish. The time counts as compiling, and not as training."""
        if self._process:
            with global_compiler_lock, suppress(subprocess.TimeoutExpired):
                self._process.wait(_LONGEST_WAIT_SECONDS)
            self.close()

    def close(self) -> None:
        if self._process:
            _kill(self._process)
            self._process = None

    def _start(self) -> None:
        config = self._config
        settings: dict[str, object] = {
            "algo": "ppo",
            "recurrent": config.recurrent,
            "has_board": config.self_play,
        }
        if is_off_policy(config):
            settings |= {"algo": config.algo, "learning_starts": 0, "replay_size": 100}
        elif config.self_play or config.layer_norm:
            settings["layer_norm"] = True
        with suppress(OSError):
            command = [sys.executable, "-P", "-c", _PROGRAM, json.dumps([sys.path, settings], default=str)]
            nowhere = subprocess.DEVNULL
            self._process = subprocess.Popen(command, stdin=nowhere, stdout=nowhere, stderr=nowhere)
            weakref.finalize(self, _kill, self._process)


def _kill(process: subprocess.Popen[bytes]) -> None:
    process.kill()
    process.wait()
