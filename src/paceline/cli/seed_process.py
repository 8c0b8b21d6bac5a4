"""The process that trains one of several seeds.

It reads its job from standard input, reports its metrics on standard output, and saves and exits when its
input ends, which also happens if the command is killed.
"""

import json
import os
import signal
import sys
import threading
from contextlib import suppress
from typing import Any, TextIO

from paceline.cli.output import say
from paceline.errors import PacelineError

_SECONDS_BETWEEN_REPORTS = 0.25


def main() -> int:
    orders, reports = os.dup(0), os.fdopen(os.dup(1), "w")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    with os.fdopen(orders, closefd=False) as lines:
        job = json.loads(lines.readline())
    signal.signal(signal.SIGTERM, _exit_once)
    if hasattr(os, "sched_setaffinity"):  # Workers and threads are counted by the cores that they may use.
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[job["lane"] :: job["lanes"]])
    threading.Thread(target=_stop_at_end_of, args=(orders,), daemon=True).start()

    from paceline.training.trainer import Trainer
    from paceline.workers.process import lead_group

    lead_group()
    try:
        with Trainer.resume(job["run"], job["env"], **job["changes"]) as trainer:
            # A callback would do, but the run would then ask for it at every resume.
            done = threading.Event()
            reporter = threading.Thread(target=_report, args=(trainer, reports, done))
            reporter.start()
            try:
                trainer.train()
            finally:
                done.set()
                reporter.join()
    except PacelineError as error:
        say(error)
        return 1
    return 0


def _exit_once(*_: object) -> None:
    """A job scheduler signals every process, and the command's own word must not then cut the save short."""
    signal.signal(signal.SIGTERM, lambda *_: None)
    raise SystemExit(128 + signal.SIGTERM)


def _stop_at_end_of(orders: int) -> None:
    os.read(orders, 1)
    if sys.platform == "win32":
        signal.raise_signal(signal.SIGTERM)
    else:
        os.kill(os.getpid(), signal.SIGTERM)


def _report(trainer: Any, reports: TextIO, done: threading.Event) -> None:
    reported, last = None, False
    with suppress(OSError):
        while not last:
            last, metrics = done.wait(_SECONDS_BETWEEN_REPORTS), trainer.metrics
            if metrics and metrics is not reported:
                print(
                    json.dumps({"steps": trainer.config.steps, "metrics": metrics}), file=reports, flush=True
                )
                reported = metrics


if __name__ == "__main__":
    sys.exit(main())
