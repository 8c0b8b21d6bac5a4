"""Time a short training run from process start to exit, as a new user meets it.

`paceline train CartPole-v1 --steps 100k` runs beside a script that trains SB3's default PPO for as many
steps. Each keeps its own defaults, except that SB3 gets one PyTorch thread, as on the classic workload.
Each repeat runs Paceline twice on a new, empty kernel cache: the first run compiles and the second does not,
and the difference between them is the compilation time.

The part "compiling" times what a user's own compiled environment adds to that. With Paceline's kernels in
the cache, it trains for one update on a new copy of the file of paceline/Spread-v0, and then does so again.
"""

import argparse
import shutil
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
_ONE_UPDATE = ("--algo", "mappo", "--num-envs", "16", "--rollout-steps", "100", "--steps", "1600")
_NEW_ENV, _CACHED_ENV = "a new environment", "the same again"
_COLD, _WARM, _SB3 = "Paceline, first run", "Paceline", "SB3"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_parts(parser, "training", "compiling")
    options.add_repeats(parser, default=3)


def run(args: argparse.Namespace) -> list[dict]:
    script = Path(sysconfig.get_path("scripts"), "paceline.exe" if sys.platform == "win32" else "paceline")
    if not script.exists():
        raise process.RunError(f"There is no {script}. Install Paceline in this Python first.")
    runs = _time_training(script, args.repeats) if "training" in args.parts else []
    return runs + (_time_compiling(script, args.repeats) if "compiling" in args.parts else [])


def _time_training(script: Path, repeats: int) -> list[dict]:
    paceline = [script, *_PACELINE_ARGUMENTS]
    commands = {_COLD: paceline, _WARM: paceline, _SB3: [peers.interpreter("sb3"), "-c", _SB3_SCRIPT]}
    runs = []
    for repeat in range(1, repeats + 1):
        with tempfile.TemporaryDirectory() as cache:
            for name, command in commands.items():
                with tempfile.TemporaryDirectory() as folder:
                    usage = process.measure(command, cwd=Path(folder), env={"NUMBA_CACHE_DIR": cache})
                print(f"[{repeat}/{repeats}] {name}: {usage.wall_s:.1f} s", file=sys.stderr)
                runs.append({"contestant": name} | asdict(usage))
    _print_results({name: report.select(runs, contestant=name) for name in commands})
    return runs


def _time_compiling(script: Path, repeats: int) -> list[dict]:
    from paceline.envs.builtin import spread

    def train(env: str, cache: str) -> process.Usage:
        with tempfile.TemporaryDirectory() as folder:
            command = [script, "train", env, *_ONE_UPDATE]
            return process.measure(command, cwd=Path(folder), env={"NUMBA_CACHE_DIR": cache})

    runs = []
    with tempfile.TemporaryDirectory() as cache, tempfile.TemporaryDirectory() as sources:
        train("paceline/Spread-v0", cache)
        for repeat in range(1, repeats + 1):
            copy = shutil.copy(spread.__file__, Path(sources, f"spread_{repeat}.py"))
            for name in (_NEW_ENV, _CACHED_ENV):
                kernels = len(list(Path(cache).rglob("*.kernel")))
                usage = train(f"{copy}:Spread", cache)
                compiled = len(list(Path(cache).rglob("*.kernel"))) - kernels
                print(f"[{repeat}/{repeats}] {name}: {usage.wall_s:.1f} s", file=sys.stderr)
                runs.append({"contestant": name, "compiled": compiled} | asdict(usage))
    own = {name: report.select(runs, contestant=name) for name in (_NEW_ENV, _CACHED_ENV)}
    rows = [
        [name, report.cell(each, "wall_s", ".1f"), report.cell(each, "compiled")]
        for name, each in own.items()
    ]
    header = ["run", "seconds", "kernels compiled"]
    report.print_table("From process start to one update on a copy of paceline/Spread-v0.", header, rows)
    seconds = report.median(own[_NEW_ENV], "wall_s") - report.median(own[_CACHED_ENV], "wall_s")
    print(f"\nCompilation of the environment: {seconds:.1f} s.")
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
