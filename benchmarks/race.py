"""Time contestants in turn, each run in a fresh process."""

import json
import os
import sys
import tempfile
from dataclasses import asdict
from pathlib import Path
from typing import NamedTuple

from benchmarks import peers, process
from benchmarks.roster import CONTESTANTS


class Entry(NamedTuple):
    workload: str
    contestant: str
    setting: dict


def entries(workloads: list[str], contestants: list[str]) -> list[Entry]:
    """Pair each workload with the contestants that run it, at their best settings."""
    return [
        Entry(workload, name, CONTESTANTS[name].settings[workload])
        for workload in dict.fromkeys(workloads)
        for name in dict.fromkeys(contestants)
        if workload in CONTESTANTS[name].settings
    ]


def race(field: list[Entry], repeats: int, seconds: float) -> list[dict]:
    """Run every entry once before any runs again, so that a slow spell of the machine is shared out."""
    if not field:
        raise process.RunError("None of these contestants runs any of these workloads.")
    pythons = {entry.contestant: peers.interpreter(entry.contestant) for entry in field}
    runs = []
    for repeat in range(1, repeats + 1):
        for entry in field:
            try:
                result = _time(entry, pythons[entry.contestant], seconds)
                outcome = "{steps_per_s:,.0f} steps/s in a run of {wall_s:.0f} s".format(**result)
            except process.RunError as error:
                result, outcome = {"error": str(error)}, str(error)
            print(f"[{repeat}/{repeats}]", *entry, outcome, file=sys.stderr)
            runs.append(entry._asdict() | result)
    return runs


def _time(entry: Entry, python: Path, seconds: float) -> dict:
    contestant = CONTESTANTS[entry.contestant]
    paths = filter(None, [str(process.ROOT), os.environ.get("PYTHONPATH")])
    with tempfile.TemporaryDirectory() as folder:
        result_file = Path(folder, "result.json")
        job = {
            "module": contestant.module,
            "workload": entry.workload,
            "setting": entry.setting,
            "seconds": seconds * contestant.time_share,
        }
        usage = process.measure(
            [python, "-m", "benchmarks.contestants", json.dumps(job), result_file],
            cwd=Path(folder),
            env={"PYTHONPATH": os.pathsep.join(paths)},
            timeout_s=300 + seconds,
        )
        return json.loads(result_file.read_text()) | asdict(usage)
