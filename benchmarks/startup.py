"""Time a short training run from process start to exit, as a new user meets it.

`paceline train CartPole-v1 --steps 100k` runs beside a script that trains SB3's default PPO for as many
steps. Each keeps its own defaults, except that SB3 gets one PyTorch thread, as on the classic workload.
Each repeat runs Paceline twice on a new, empty kernel cache: the first run compiles and the second does not,
and the difference between them is the compilation time.
"""

import argparse
import sys
import sysconfig
import tempfile
from dataclasses import asdict
from pathlib import Path

from benchmarks import options, peers, process, report

_PACELINE_ARGUMENTS = ("train", "CartPole-v1", "--steps", "100k")
_SB3_SCRIPT = """
import torch
from stable_baselines3 import PPO

torch.set_num_threads(1)
PPO("MlpPolicy", "CartPole-v1", device="cpu").learn(100_000)
"""
_COLD, _WARM, _SB3 = "Paceline, first run", "Paceline", "SB3"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_repeats(parser, default=3)


def run(args: argparse.Namespace) -> list[dict]:
    script = Path(sysconfig.get_path("scripts"), "paceline.exe" if sys.platform == "win32" else "paceline")
    if not script.exists():
        raise process.RunError(f"There is no {script}. Install Paceline in this Python first.")
    paceline = [script, *_PACELINE_ARGUMENTS]
    commands = {_COLD: paceline, _WARM: paceline, _SB3: [peers.interpreter("sb3"), "-c", _SB3_SCRIPT]}
    runs = []
    for repeat in range(1, args.repeats + 1):
        with tempfile.TemporaryDirectory() as cache:
            for name, command in commands.items():
                with tempfile.TemporaryDirectory() as folder:
                    usage = process.measure(command, cwd=Path(folder), env={"NUMBA_CACHE_DIR": cache})
                print(f"[{repeat}/{args.repeats}] {name}: {usage.wall_s:.1f} s", file=sys.stderr)
                runs.append({"contestant": name} | asdict(usage))
    _print_results({name: report.select(runs, contestant=name) for name in commands})
    return runs


def _print_results(runs: dict[str, list[dict]]) -> None:
    seconds = {name: report.median(own, "wall_s") for name, own in runs.items()}
    rows = [
        [name, f"{seconds[name]:.1f}", f"{seconds[_SB3] / seconds[name]:.1f}x", report.cell(own, "peak_mb")]
        for name, own in runs.items()
    ]
    header = ["contestant", "seconds", "speed over SB3", "peak MB"]
    report.print_table("From process start to 100,000 steps of CartPole-v1.", header, rows)
    print(f"\nCompilation on the first run: {seconds[_COLD] - seconds[_WARM]:.1f} s.")
