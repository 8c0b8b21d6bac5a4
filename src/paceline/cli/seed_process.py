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
from paceline.cli.training import require_cost_limit
from paceline.errors import PacelineError

_SECONDS_BETWEEN_REPORTS = 0.25


def main() -> int:
    job_pipe, reports = os.dup(0), os.fdopen(os.dup(1), "w", encoding="utf-8")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    with os.fdopen(job_pipe, encoding="utf-8", closefd=False) as lines:
        job = json.loads(lines.readline())
    signal.signal(signal.SIGTERM, _exit_once)
    if hasattr(os, "sched_setaffinity"):  # The numbers of workers and threads follow the usable cores.
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[job["core_group"] :: job["core_groups"]])
    threading.Thread(target=_stop_at_end_of, args=(job_pipe,), daemon=True).start()

    from paceline.training.trainer import Trainer
    from paceline.workers.process import lead_group

    lead_group()
    try:
        with Trainer.resume(job["run"], job["env"], trust=job["trust"], **job["changes"]) as trainer:
            # A thread, because a run that was trained with a callback requires one at every resume.
            done = threading.Event()
            reporter = threading.Thread(target=_report, args=(trainer, reports, done))
            reporter.start()
            try:
                trainer.train()
            finally:
                done.set()
                reporter.join()
            if final := trainer.final_evaluation:
                say(f"The final evaluation took {final['env_steps']:,} steps.")
            require_cost_limit(trainer)
    except PacelineError as error:
        say(error)
        return 1
    return 0


def _exit_once(*_: object) -> None:
    """Ignore a second SIGTERM during the save: a job scheduler and the parent command may each cause one."""
    signal.signal(signal.SIGTERM, lambda *_: None)
    raise SystemExit(128 + signal.SIGTERM)


def _stop_at_end_of(job_pipe: int) -> None:
    os.read(job_pipe, 1)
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
