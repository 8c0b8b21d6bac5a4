"""One timing of `policy.act` in a fresh process: `python -m benchmarks.acting RUN RESULT_FILE SECONDS`."""

import json
import sys
import time
from pathlib import Path

import numpy as np

import paceline

_OBSERVATIONS = 1000


def main() -> None:
    run, result_file, seconds = sys.argv[1], Path(sys.argv[2]), float(sys.argv[3])
    observations = list(np.random.default_rng(0).uniform(-0.2, 0.2, (_OBSERVATIONS, 4)).astype(np.float32))
    start = time.perf_counter()
    policy = paceline.load(run)
    loaded = time.perf_counter()
    policy.act(observations[0])
    acted = time.perf_counter()
    result = {
        "load_us": 1e6 * (loaded - start),
        "first_call_us": 1e6 * (acted - loaded),
        "deterministic_us": _microseconds(policy, observations, True, seconds / 2),
        "sampled_us": _microseconds(policy, observations, False, seconds / 2),
    }
    result_file.write_text(json.dumps(result))


def _microseconds(policy, observations: list, deterministic: bool, seconds: float) -> float:
    policy.act(observations[0], deterministic)
    calls, start = 0, time.perf_counter()
    while not calls or time.perf_counter() - start < seconds:
        for observation in observations:
            policy.act(observation, deterministic)
        calls += len(observations)
    return 1e6 * (time.perf_counter() - start) / calls


if __name__ == "__main__":
    main()
