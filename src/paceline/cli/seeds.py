"""Several seeds' runs at once, each in a process of its own. `seed_process.py` is that process."""

import json
import os
import queue
import signal
import subprocess
import sys
import threading
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from time import monotonic
from typing import IO, Any

from paceline.cli.output import others_to_stderr, quoted, say, show, show_json
from paceline.config import Config, read_settings
from paceline.errors import InputError, PacelineError
from paceline.machine import usable_cores
from paceline.runs.folder import RunFolder
from paceline.runs.writer import RunWriter
from paceline.signals import sigterm_raises
from paceline.training.progress import Display
from paceline.training.trainer import Trainer
from paceline.workers.host import CLOSE_SECONDS
from paceline.workers.process import SINGLE_THREADED, kill_group

_SECONDS_TO_SAVE = 60.0


def create_seeds(
    env: str, config: Config, seeds: Sequence[int], out: Path, **options: Any
) -> list[RunFolder]:
    """Every seed gets its folder at once, so that `resume` also finds those that never had their turn."""
    if RunFolder(out).exists:
        raise InputError(f"{out} holds a single run. Choose another folder for the seeds.")
    folders = [RunFolder(out / f"seed-{seed}") for seed in seeds]
    for folder in folders:
        RunWriter.check_free(folder.path, options["overwrite"])
    with others_to_stderr():
        for seed, folder in zip(seeds, folders, strict=True):
            Trainer(env, config.replace(seed=seed), folder.path, **options).close()
    return folders


def _save_changes(folders: Sequence[RunFolder], env: str | None, changes: Mapping[str, Any]) -> None:
    """Now, so that they also hold for seeds that are stopped before their turn."""
    errors = []
    with others_to_stderr():
        for folder in folders:
            try:
                Trainer.resume(folder.path, env, **changes).close()
            except InputError as error:  # Its own process meets it again, and reports it.
                errors.append(error)
    if len(errors) == len(folders):
        raise errors[0]


def train_seeds(
    folders: Sequence[RunFolder], env: str | None, changes: Mapping[str, Any], as_json: bool
) -> None:
    """Resume each run with `changes`, as many at a time as the cores hold with their workers."""
    if env or changes:
        _save_changes(folders, env, changes)
    out, settings = folders[0].path.parent, dict(changes)
    with suppress(InputError):  # A damaged run is its own process's to report.
        settings = read_settings(folders[0].config_file) | settings
    lanes = min(len(folders), max(1, usable_cores() // (settings.get("workers") or 1)))
    seeds = [_Seed(folder, {"env": env, "changes": changes}) for folder in folders]
    display = Display()
    try:
        with sigterm_raises():
            try:
                _run_all(seeds, lanes, display)
            finally:
                _stop_all(seeds)
                display.close()
    except (KeyboardInterrupt, SystemExit):
        say(f"Stopped and saved. To go on: paceline resume {quoted(out)}")
        raise
    if as_json:
        results = {
            seed.name: {"run": str(seed.folder.path), "failed": seed.failed} | seed.metrics for seed in seeds
        }
        show_json({"run": str(out), "runs": results})
    if failed := [seed.name for seed in seeds if seed.failed]:
        raise PacelineError(
            f"{', '.join(failed)} failed, and {len(seeds) - len(failed)} of {len(seeds)} seeds finished. "
            f"To go on from the last checkpoints: paceline resume {quoted(out)}"
        )
    if not as_json:
        saved = f"Saved {len(seeds)} seed{'s' * (len(seeds) > 1)} to {out}."
        show(f"{saved} To compare: paceline report {quoted(out)}")


class _Seed:
    def __init__(self, folder: RunFolder, job: Mapping[str, Any]) -> None:
        self.folder, self.name, self._job = folder, folder.path.name, {"run": str(folder.path), **job}
        self.metrics: dict[str, Any] = {}
        self.process: subprocess.Popen[str] | None = None
        self.lane = 0

    @property
    def failed(self) -> bool:
        return self.process is None or self.process.returncode != 0

    def start(self, lane: int, lanes: int, news: "_News") -> None:
        threads = dict.fromkeys(SINGLE_THREADED, str(max(1, usable_cores() // lanes)))
        # In its own group it does not get the terminal's Ctrl-C, and so is told to stop only once.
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
        self.lane = lane
        assert process.stdin
        with suppress(OSError):  # It died at once, and its standard error says why.
            print(json.dumps(self._job | {"lane": lane, "lanes": lanes}), file=process.stdin, flush=True)

        threading.Thread(target=self._follow, args=(process, news), daemon=True).start()

    def _follow(self, process: "subprocess.Popen[str]", news: "_News") -> None:
        def pass_on_messages(pipe: IO[str]) -> None:
            with pipe:
                for line in pipe:
                    say(f"{self.name}: {line.rstrip()}")

        def pass_on_reports(pipe: IO[str]) -> None:
            with pipe:
                for line in pipe:
                    with suppress(ValueError):
                        news.put((self, dict(json.loads(line))))

        readers = [
            threading.Thread(target=pass_on_messages, args=(process.stderr,), daemon=True),
            threading.Thread(target=pass_on_reports, args=(process.stdout,), daemon=True),
        ]
        for reader in readers:
            reader.start()
        process.wait()
        kill_group(process.pid)  # What its environments left running goes too.
        for reader in readers:
            reader.join(CLOSE_SECONDS)
        news.put((self, None))


_News = queue.Queue[tuple[_Seed, dict[str, Any] | None]]
"""A seed's reports, and then None once it has ended."""


def _run_all(seeds: Sequence[_Seed], lanes: int, display: Display) -> None:
    news: _News = queue.Queue(1000)
    waiting, free = list(seeds), list(range(lanes))
    for seed in seeds:
        display.add(seed.name, "waiting")
    while waiting or len(free) < lanes:
        while waiting and free:
            waiting.pop(0).start(free.pop(0), lanes, news)
        with suppress(queue.Empty):
            seed, report = news.get(timeout=0.5)  # Windows cannot interrupt a wait that has no end.
            if report:
                seed.metrics = report["metrics"]
                display.update(seed.name, seed.metrics, report["steps"])
                continue
            free.append(seed.lane)
            if seed.process and seed.process.returncode < 0:
                say(f"{seed.name}: killed by {signal.Signals(-seed.process.returncode).name}")


def _stop_all(seeds: Sequence[_Seed]) -> None:
    """The end of its input tells a process to save and exit. A second Ctrl-C does not wait for that."""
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
