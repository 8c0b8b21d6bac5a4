"""`--seeds`: training several seeds in parallel, each in a process of its own."""

import json
import math
import os
import signal
import sys
import threading
import traceback
from collections.abc import Mapping, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from time import monotonic
from typing import Any

from paceline.cli.output import quoted, require_cost_limit, say, show, stdout_to_stderr
from paceline.config import Config
from paceline.envs import EnvFactory
from paceline.errors import InputError, PacelineError
from paceline.machine import usable_cores
from paceline.runs.folder import RunFolder
from paceline.runs.settings_file import read_values
from paceline.runs.writer import RunWriter
from paceline.signals import sigterm_raises, uninterrupted
from paceline.spending import spend_all, take_spent
from paceline.training.callbacks import Display
from paceline.training.trainer import Trainer
from paceline.training.warm_start import WarmStart
from paceline.workers.host import CLOSE_SECONDS, WorkerLostError, pickled
from paceline.workers.process import ProcessHost

_SECONDS_TO_SAVE = 60.0
_SECONDS_BETWEEN_REPORTS = 0.25


def create_seeds(
    env: str, config: Config, seeds: Sequence[int], out: Path, **options: Any
) -> list[RunFolder]:
    """Create the run folders of all seeds, or of none. `resume` then finds those that never started too."""
    if RunFolder(out).exists:
        raise InputError(f"{out} holds a single run. Choose another folder for the seeds.")
    EnvFactory.of(env).refuse_editor("--seeds")
    folders = [RunFolder(out / f"seed-{seed}") for seed in seeds]
    for folder in folders:
        RunWriter.check_free(folder.path, options["overwrite"])
    # Read once, so that all seeds start alike, even if the parent is still training or is one of them.
    parent = WarmStart.of(
        options.pop("init_from", None), options.pop("init_checkpoint", None), options["trust"]
    )
    options["init_from"] = parent
    with stdout_to_stderr(), sigterm_raises(), uninterrupted(_SECONDS_TO_SAVE), ExitStack() as on_failure:
        for seed, folder in zip(seeds, folders, strict=True):
            Trainer(env, config.replace(seed=seed), folder.path, **options).close()
            on_failure.callback(_remove_untrained, folder)
        on_failure.pop_all()
    return folders


def _remove_untrained(folder: RunFolder) -> None:
    with closing(RunWriter(folder.path)) as writer:
        writer.clear()


def _save_changes(
    folders: Sequence[RunFolder], env: str | None, changes: Mapping[str, Any], trust: bool
) -> None:
    """Save changed settings in every run now, so that they also hold for seeds that never get to start."""
    errors = []
    with stdout_to_stderr(), sigterm_raises(), uninterrupted(_SECONDS_TO_SAVE):
        for folder in folders:
            try:
                Trainer.resume(folder.path, env, trust=trust, **changes).close()
            except InputError as error:  # The seed's process will hit this error again, and report it.
                errors.append(error)
    if len(errors) == len(folders):
        raise errors[0]


def train_seeds(
    folders: Sequence[RunFolder], env: str | None, changes: Mapping[str, Any], as_json: bool, trust: bool
) -> None:
    """Resume each run with `changes`, as many at a time as there are cores for their workers."""
    if env or changes:
        _save_changes(folders, env, changes, trust)
    out = folders[0].path.parent
    values = dict(changes)
    with suppress(InputError):  # A damaged run is reported by its own process.
        values = read_values(folders[0].config_file) | values
    core_groups = min(len(folders), max(1, usable_cores() // (values.get("workers") or 1)))
    seeds = [_SeedRun(_SeedSpec(folder.path, env, changes, trust, core_groups)) for folder in folders]
    try:
        with sigterm_raises(), closing(Display()) as display, ThreadPoolExecutor(core_groups) as threads:
            try:
                _run_all(seeds, core_groups, threads, display)
            finally:
                _stop_all(seeds)
    except (KeyboardInterrupt, SystemExit):
        say(f"Stopped and saved. To resume: paceline resume {quoted(out)}")
        raise
    if as_json:
        results = {
            seed.name: {"run": str(seed.spec.run), "failed": seed.failed} | seed.metrics for seed in seeds
        }
        show(json.dumps({"run": str(out), "runs": results}))
    if failed := [seed.name for seed in seeds if seed.failed]:
        raise PacelineError(
            f"{', '.join(failed)} failed, and {len(seeds) - len(failed)} of {len(seeds)} seeds finished. "
            f"To resume from the last checkpoints: paceline resume {quoted(out)}"
        )
    if not as_json:
        noun = "seed" if len(seeds) == 1 else "seeds"
        show(f"Saved {len(seeds)} {noun} to {out}. To compare: paceline report {quoted(out)}")


@dataclass(frozen=True)
class _SeedSpec:
    """What a seed's process is sent."""

    run: Path
    env: str | None
    changes: Mapping[str, Any]
    trust: bool
    core_groups: int
    core_group: int = 0
    """The process uses every `core_groups`-th core, beginning with this one."""

    def build(self) -> "_SeedRunner":
        signal.signal(signal.SIGTERM, _exit_once)
        if hasattr(os, "sched_setaffinity"):  # The numbers of workers and threads follow the usable cores.
            os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[self.core_group :: self.core_groups])
        return _SeedRunner(self)


@dataclass(frozen=True)
class _Progress:
    metrics: dict[str, Any]
    steps: int


class _SeedRunner:
    """Trains one seed, in the process of a `ProcessHost`."""

    def __init__(self, spec: _SeedSpec) -> None:
        self._spec = spec
        self._trainer: Trainer | None = None
        self._is_cancelled = False
        self._ended = threading.Event()

    @property
    def progress(self) -> _Progress | None:
        """The host polls this. A callback will not do: a run that had one requires one at every resume."""
        if self._trainer and (metrics := self._trainer.metrics):
            return _Progress(metrics, self._trainer.config.steps)
        return None

    def train(self) -> tuple[bool, _Progress | None, dict[str, int]]:
        """Return whether the run succeeded, its last progress and its steps. An error is only printed."""
        spec = self._spec
        try:
            with Trainer.resume(spec.run, spec.env, trust=spec.trust, **spec.changes) as trainer:
                self._trainer = trainer
                trainer.train()
                require_cost_limit(trainer)
            return True, self.progress, take_spent()
        except PacelineError as error:
            say(error)
        except SystemExit as exit_:
            if not self._is_cancelled:
                say(f"It was stopped, with the exit status {exit_.code}.")
        except Exception:
            traceback.print_exc()
        finally:
            _ignore_sigterm()
            self._ended.set()
        return False, self.progress, take_spent()

    def cancel(self) -> None:
        """Interrupt training, and wait until it has saved: the process is killed soon after this returns."""
        if self._ended.is_set():
            return
        self._is_cancelled = True
        if sys.platform == "win32":
            signal.raise_signal(signal.SIGTERM)
        else:
            os.kill(os.getpid(), signal.SIGTERM)
        self._ended.wait(_SECONDS_TO_SAVE)

    def close(self) -> None:
        """Exit normally, where a worker would be killed, so that exit handlers run and files are flushed."""
        sys.exit()


def _exit_once(*_: object) -> None:
    """Ignore a second SIGTERM during the save: a job scheduler and the parent command may each cause one."""
    _ignore_sigterm()
    raise SystemExit(128 + signal.SIGTERM)


def _ignore_sigterm() -> None:
    signal.signal(signal.SIGTERM, lambda *_: None)  # New processes would inherit SIG_IGN.


class _SeedRun:
    """One seed as the command sees it."""

    def __init__(self, spec: _SeedSpec) -> None:
        self.spec = spec
        self.name = spec.run.name
        self.failed = True
        self.host: ProcessHost | None = None
        self.call: Future[None] | None = None
        self._is_cancelled = False
        self._last_progress: _Progress | None = None
        self._shown: _Progress | None = None

    @property
    def metrics(self) -> dict[str, Any]:
        return self._shown.metrics if self._shown else {}

    def start(self, core_group: int, threads: ThreadPoolExecutor) -> Future[None]:
        """Start the seed's process. The future is done once that has ended."""
        self.spec = replace(self.spec, core_group=core_group)
        reading, writing = os.pipe()
        forwarder = threading.Thread(target=self._forward_output, args=(reading,), daemon=True)
        forwarder.start()
        try:
            cores = max(1, usable_cores() // self.spec.core_groups)
            self.host = ProcessHost(pickled(self.spec), threads=cores, output=writing)
        finally:
            os.close(writing)
        self.call = threads.submit(self._train, self.host, forwarder)
        return self.call

    def cancel(self) -> None:
        """Tell the seed to save and exit, if it has started."""
        self._is_cancelled = True
        if self.host:
            self.host.cancel()

    def show_progress(self, display: Display) -> None:
        progress = self._last_progress or (self.host and self.host.progress)
        if progress and progress != self._shown:
            self._shown = progress
            display.update(self.name, progress.metrics, progress.steps)

    def _train(self, host: ProcessHost, forwarder: threading.Thread) -> None:
        try:
            succeeded, self._last_progress, spent = host.call("train", timeout=math.inf)
            spend_all(spent)
            self.failed = not succeeded
        except WorkerLostError as error:
            if not self._is_cancelled:
                say(f"{self.name}: Its process {error}.")
        finally:
            host.close(busy=False)
            forwarder.join(CLOSE_SECONDS)

    def _forward_output(self, pipe: int) -> None:
        with os.fdopen(pipe, encoding="utf-8", errors="replace") as lines:
            for line in lines:
                say(f"{self.name}: {line.rstrip()}")


def _run_all(
    seeds: Sequence[_SeedRun], core_groups: int, threads: ThreadPoolExecutor, display: Display
) -> None:
    waiting = list(seeds)
    free = list(range(core_groups))
    running: dict[Future[None], _SeedRun] = {}
    for seed in seeds:
        display.add(seed.name, "waiting")
    while waiting or running:
        while waiting and free:
            seed = waiting.pop(0)
            running[seed.start(free.pop(0), threads)] = seed
        done, _ = wait(running, _SECONDS_BETWEEN_REPORTS, FIRST_COMPLETED)
        for seed in running.values():
            seed.show_progress(display)
        for call in done:
            call.result()
            free.append(running.pop(call).spec.core_group)


def _stop_all(seeds: Sequence[_SeedRun]) -> None:
    """Tell the running seeds to save, and wait for them. A second Ctrl-C kills them at once."""
    running = {seed.call: seed.host for seed in seeds if seed.host and seed.call and not seed.call.done()}
    try:
        for seed in seeds:
            seed.cancel()
        deadline = monotonic() + _SECONDS_TO_SAVE
        # In short waits, which Windows can interrupt.
        while wait(running, _SECONDS_BETWEEN_REPORTS).not_done and monotonic() < deadline:
            pass
    finally:
        for call, host in running.items():
            if not call.done():
                host.kill()
