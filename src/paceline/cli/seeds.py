"""Training several seeds in parallel, each in its own process, which runs `seed_process.py`."""

import json
import os
import queue
import signal
import subprocess
import sys
import threading
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from time import monotonic
from typing import IO, Any

from paceline.cli.output import quoted, say, show, stdout_to_stderr
from paceline.config import Config
from paceline.envs import EnvFactory
from paceline.errors import InputError, PacelineError
from paceline.machine import usable_cores
from paceline.runs.folder import RunFolder
from paceline.runs.settings_file import read_values
from paceline.runs.writer import RunWriter
from paceline.signals import sigterm_raises, uninterrupted
from paceline.training.callbacks import Display
from paceline.training.trainer import Trainer
from paceline.training.warm_start import WarmStart
from paceline.workers.host import CLOSE_SECONDS
from paceline.workers.process import SINGLE_THREADED, kill_group

_SECONDS_TO_SAVE = 60.0


def create_seeds(
    env: str, config: Config, seeds: Sequence[int], out: Path, **options: Any
) -> list[RunFolder]:
    """Create the run folders of all seeds or of none, so that `resume` finds those that never started."""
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
    """Save changed settings up front, so that they also apply to seeds that are stopped before they start."""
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
    out, settings = folders[0].path.parent, dict(changes)
    with suppress(InputError):  # A damaged run is reported by its own process.
        settings = read_values(folders[0].config_file) | settings
    core_groups = min(len(folders), max(1, usable_cores() // (settings.get("workers") or 1)))
    seeds = [_Seed(folder, {"env": env, "changes": changes, "trust": trust}) for folder in folders]
    display = Display()
    try:
        with sigterm_raises():
            try:
                _run_all(seeds, core_groups, display)
            finally:
                _stop_all(seeds)
                display.close()
    except (KeyboardInterrupt, SystemExit):
        say(f"Stopped and saved. To resume: paceline resume {quoted(out)}")
        raise
    if as_json:
        results = {
            seed.name: {"run": str(seed.folder.path), "failed": seed.failed} | seed.metrics for seed in seeds
        }
        show(json.dumps({"run": str(out), "runs": results}))
    if failed := [seed.name for seed in seeds if seed.failed]:
        raise PacelineError(
            f"{', '.join(failed)} failed, and {len(seeds) - len(failed)} of {len(seeds)} seeds finished. "
            f"To resume from the last checkpoints: paceline resume {quoted(out)}"
        )
    if not as_json:
        saved = f"Saved {len(seeds)} seed{'s' * (len(seeds) > 1)} to {out}."
        show(f"{saved} To compare: paceline report {quoted(out)}")


class _Seed:
    def __init__(self, folder: RunFolder, job: Mapping[str, Any]) -> None:
        self.folder, self.name, self._job = folder, folder.path.name, {"run": str(folder.path), **job}
        self.metrics: dict[str, Any] = {}
        self.process: subprocess.Popen[str] | None = None
        self.core_group = 0

    @property
    def failed(self) -> bool:
        return self.process is None or self.process.returncode != 0

    def start(self, core_group: int, core_groups: int, reports: "_Reports") -> None:
        threads = dict.fromkeys(SINGLE_THREADED, str(max(1, usable_cores() // core_groups)))
        # In its own process group it does not get the terminal's Ctrl-C, and so is told to stop only once.
        self.process = process = subprocess.Popen(
            [sys.executable, "-P", "-m", "paceline.cli.seed_process"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            encoding="utf-8",
            errors="replace",
            env=threads | os.environ | {"PYTHONIOENCODING": "utf-8"},
            start_new_session=True,
            creationflags=getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),
        )
        self.core_group = core_group
        assert process.stdin
        with suppress(OSError):  # It died at once, and its standard error says why.
            job = self._job | {"core_group": core_group, "core_groups": core_groups}
            print(json.dumps(job), file=process.stdin, flush=True)

        threading.Thread(target=self._follow, args=(process, reports), daemon=True).start()

    def _follow(self, process: "subprocess.Popen[str]", reports: "_Reports") -> None:
        def forward_messages(pipe: IO[str]) -> None:
            with pipe:
                for line in pipe:
                    say(f"{self.name}: {line.rstrip()}")

        def forward_reports(pipe: IO[str]) -> None:
            with pipe:
                for line in pipe:
                    with suppress(ValueError):
                        reports.put((self, dict(json.loads(line))))

        readers = [
            threading.Thread(target=forward_messages, args=(process.stderr,), daemon=True),
            threading.Thread(target=forward_reports, args=(process.stdout,), daemon=True),
        ]
        for reader in readers:
            reader.start()
        process.wait()
        kill_group(process.pid)  # Also ends any processes that its environments left running.
        for reader in readers:
            reader.join(CLOSE_SECONDS)
        reports.put((self, None))


_Reports = queue.Queue[tuple[_Seed, dict[str, Any] | None]]
"""A seed's reports, and then None once it has ended."""


def _run_all(seeds: Sequence[_Seed], core_groups: int, display: Display) -> None:
    reports: _Reports = queue.Queue(1000)
    waiting, free = list(seeds), list(range(core_groups))
    for seed in seeds:
        display.add(seed.name, "waiting")
    while waiting or len(free) < core_groups:
        while waiting and free:
            waiting.pop(0).start(free.pop(0), core_groups, reports)
        with suppress(queue.Empty):
            seed, report = reports.get(timeout=0.5)  # Windows cannot interrupt a wait without a timeout.
            if report:
                seed.metrics = report["metrics"]
                display.update(seed.name, seed.metrics, report["steps"])
            else:  # Its process has ended.
                free.append(seed.core_group)
                if seed.process and seed.process.returncode < 0:
                    say(f"{seed.name}: killed by {signal.Signals(-seed.process.returncode).name}")


def _stop_all(seeds: Sequence[_Seed]) -> None:
    """Closing its standard input tells a process to save and exit. A second Ctrl-C does not wait for that."""
    processes = [seed.process for seed in seeds if seed.process]
    deadline = monotonic() + _SECONDS_TO_SAVE
    try:
        for process in processes:
            assert process.stdin
            with suppress(OSError):
                process.stdin.close()
        for process in processes:
            with suppress(subprocess.TimeoutExpired):
                process.wait(max(0, deadline - monotonic()))
    finally:
        for process in processes:
            if process.poll() is None:
                kill_group(process.pid)
                process.wait()
