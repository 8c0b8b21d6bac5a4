"""One timed run: `python -m benchmarks.contestants JOB_AS_JSON RESULT_FILE`."""

import importlib
import json
import sys
from pathlib import Path

from benchmarks import machine
from benchmarks.stopwatch import Stopwatch
from benchmarks.workloads import NETWORK_WORKLOADS, WORKLOADS


def main() -> None:
    job = json.loads(sys.argv[1])
    stopwatch = Stopwatch(job["seconds"])
    contestant = importlib.import_module(f"benchmarks.contestants.{job['module']}")
    contestant.train((WORKLOADS | NETWORK_WORKLOADS)[job["workload"]], stopwatch, **job["setting"])
    Path(sys.argv[2]).write_text(json.dumps(stopwatch.result() | machine.software()))


if __name__ == "__main__":
    main()
