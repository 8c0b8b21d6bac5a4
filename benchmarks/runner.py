"""Train and evaluate tasks in a pool of long-lived processes, and keep each result in a folder."""

import hashlib
import io
import json
import multiprocessing
import os
import signal
import threading
import traceback
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor, as_completed
from concurrent.futures.process import BrokenProcessPool
from contextlib import redirect_stderr, redirect_stdout
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path

import threadpoolctl

from benchmarks.process import ROOT, RunError
from benchmarks.tasks import Task

_ONE_CORE = ("--workers", "0", "--threads", "1")
_TERMINATED = 128 + signal.SIGTERM


@dataclass(frozen=True)
class Job:
    name: str
    task: Task
    flags: tuple[str, ...]
    seed: int

    @property
    def train_arguments(self) -> list[str]:
        """The task's own flags come last, so that they win."""
        task = self.task
        arguments = [task.env, "--steps", task.steps, "--no-final-eval", *self.flags, *task.flags]
        for name, value in task.env_args.items():
            arguments += ["--env-arg", f"{name}={json.dumps(value)}"]
        if task.horizon:
            arguments += ["--horizon", str(task.horizon)]
        if task.opponent:
            arguments.append("--self-play")
        return arguments

    @property
    def eval_arguments(self) -> list[str]:
        opponent = ["--opponent", self.task.opponent] if self.task.opponent else []
        env = ["--env", self.task.eval_env] if self.task.eval_env else []
        acting = "--stochastic" if self.task.stochastic else "--deterministic"
        return ["--episodes", str(self.task.episodes), "--checkpoint", "latest", acting, *env, *opponent]

    def folder(self, root: Path) -> Path:
        """It holds `run`, `log.txt` and at the end `result.json`."""
        key = hashlib.sha256(json.dumps([self.train_arguments, self.eval_arguments]).encode()).hexdigest()
        return root / self.name / key[:10] / f"seed-{self.seed}"


def run_jobs(jobs: list[Job], root: Path, processes: int) -> Iterator[tuple[Job, dict]]:
    """Yield each job with its result: first those that `root` holds, and then the others as they finish."""
    unfinished = []
    for job in jobs:
        if result := _kept_result(job.folder(root)):
            yield job, result
        else:
            unfinished.append(job)
    context = multiprocessing.get_context("spawn")
    reader, writer = context.Pipe(duplex=False)
    pool = ProcessPoolExecutor(processes, context, _start_process, (reader,))
    try:
        futures = {pool.submit(_run_in_pool, job, root): job for job in unfinished}
        for future in as_completed(futures):
            yield futures[future], future.result()
        pool.shutdown()
    except BrokenProcessPool as error:
        raise RunError("A training process died. With --runs, the same command continues.") from error
    finally:
        writer.close()
        pool.shutdown(cancel_futures=True)
        reader.close()


def run_job(job: Job, root: Path) -> dict:
    """Train or resume, evaluate, and keep the result. That of a run that raised has an "error"."""
    folder = job.folder(root)
    folder.mkdir(parents=True, exist_ok=True)
    result = {"task": job.name, "flags": list(job.flags), "seed": job.seed}
    with (folder / "log.txt").open("a", buffering=1, encoding="utf-8") as log:
        try:
            result |= _train_and_evaluate(job, folder / "run", log)
        except Exception as error:
            traceback.print_exc(file=log)
            result["error"] = f"{type(error).__name__}: {error}"
    partial = folder / "result.partial"
    partial.write_text(json.dumps(result) + "\n")
    partial.replace(folder / "result.json")
    return result


def _kept_result(folder: Path) -> dict | None:
    """A run that raised is tried again, since its cause may be gone."""
    file = folder / "result.json"
    if not file.exists():
        return None
    result = json.loads(file.read_text())
    return None if "error" in result else result


def _train_and_evaluate(job: Job, out: Path, log: io.TextIOBase) -> dict:
    from paceline.runs.folder import RunFolder

    run = RunFolder(out)
    if job.task.resumable and run.versions():
        _paceline(["resume", out, *_ONE_CORE], log)
    else:
        place = ["--seed", job.seed, "--out", out, "--overwrite"]
        _paceline(["train", *job.train_arguments, *place, *_ONE_CORE], log)
    evaluation = _paceline(["eval", out, *job.eval_arguments], log)
    metrics = run.metrics()[-1]
    return evaluation | {"env_steps": metrics["env_steps"], "seconds": metrics["elapsed_s"]}


def _paceline(arguments: list[object], log: io.TextIOBase) -> dict:
    from paceline.cli import main

    output, messages = io.StringIO(), io.StringIO()
    try:
        with redirect_stdout(output), redirect_stderr(messages):
            status = main([*map(str, arguments), "--json"])
    finally:
        log.write(messages.getvalue())
    if status:
        raise RunError(messages.getvalue().rpartition("paceline: ")[2].strip())
    return json.loads(output.getvalue())


def _start_process(parent: Connection) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=_stop_at_end_of, args=(parent,), daemon=True).start()
    os.chdir(ROOT)
    os.environ["OMP_NUM_THREADS"] = "1"
    threadpoolctl.threadpool_limits(1)


def _stop_at_end_of(parent: Connection) -> None:
    """The pipe ends when the parent stops, even by kill -9. On SIGTERM, a run saves a checkpoint."""
    parent.poll(None)
    os.kill(os.getpid(), signal.SIGTERM)


def _run_in_pool(job: Job, root: Path) -> dict:
    try:
        return run_job(job, root)
    except SystemExit:
        os._exit(_TERMINATED)  # The pool would catch the exception, and begin the next job.
