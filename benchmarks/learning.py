"""Measure the wall-clock time to a fixed return, beside SB3 with its RL Zoo settings, and plot it.

The return is the mean of the last 20 training episodes. The clock starts after the imports, and so includes
making environments and starting workers. Paceline's runs go one after the other. SB3's use one core each, and
go side by side. `curves.py` has the settings.
"""

import argparse
import json
import math
import statistics
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks import machine, options, peers, process, report
from benchmarks.curves import GOALS

_CONTESTANTS = {"paceline": ("Paceline, defaults", "#0b6bcb"), "sb3": ("SB3, RL Zoo settings", "#d9730d")}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--envs", nargs="+", choices=GOALS, default=list(GOALS))
    options.add_repeats(parser, default=3)
    parser.add_argument("--plot", type=Path, metavar="FILE.svg", help="draw the curves here")


def run(args: argparse.Namespace) -> list[dict]:
    jobs = [(env, seed) for env in args.envs for seed in range(args.repeats)]
    peers.interpreter("sb3")
    runs = [_curve("paceline", *job) for job in jobs]
    with ThreadPoolExecutor(machine.CORES) as pool:
        runs += pool.map(lambda job: _curve("sb3", *job), reversed(jobs))  # The longest first.
    rows = []
    for env in args.envs:
        ours, theirs = (_seconds(runs, name, env) for name in _CONTESTANTS)
        speed = f"{theirs / ours:.3g}x" if math.isfinite(ours + theirs) else "-"
        rows.append([env, f"{GOALS[env]:,}", f"{ours:.1f}", f"{theirs:.1f}", speed])
    title = f"Seconds to the return, median of {args.repeats} seeds. inf: not within the budget of steps."
    report.print_table(title, ["environment", "return", "Paceline", "SB3", "speed"], rows)
    if args.plot:
        plot(runs, args.plot)
    return runs


def _curve(name: str, env: str, seed: int) -> dict:
    with tempfile.TemporaryDirectory() as folder:
        result_file = Path(folder, "result.json")
        command = [peers.interpreter(name), "-m", "benchmarks.curves", name, env, str(seed), result_file]
        process.measure(command, cwd=Path(folder), env={"PYTHONPATH": str(process.ROOT)}, timeout_s=7200)
        result = json.loads(result_file.read_text())
    print(name, env, f"seed {seed}: {result['seconds']} s", file=sys.stderr)
    return {"contestant": name, "env": env, "seed": seed} | result


def _seconds(runs: list[dict], name: str, env: str) -> float:
    return statistics.median(
        each["seconds"] or math.inf for each in report.select(runs, contestant=name, env=env)
    )


def plot(runs: list[dict], path: Path) -> None:
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    envs = list(dict.fromkeys(each["env"] for each in runs))
    figure = Figure(figsize=(3.4 * len(envs), 3), layout="constrained")
    for axes, env in zip(figure.subplots(1, len(envs), squeeze=False)[0], envs, strict=True):
        axes.axhline(GOALS[env], color="#999999", linestyle=":", linewidth=1)
        for name, (label, color) in _CONTESTANTS.items():
            median = _seconds(runs, name, env)
            outcome = f"{median:.3g} s" if math.isfinite(median) else "not reached"
            for each in report.select(runs, contestant=name, env=env):
                seconds, _, returns = zip(*each["points"], strict=True)
                legend = f"{label}: {outcome}" if each["seed"] == 0 else None
                axes.plot(seconds, returns, color=color, linewidth=1.3, label=legend)
        axes.set(title=f"{env} to {GOALS[env]:,}", xlabel="seconds", xlim=(0, None))
        axes.spines[["top", "right"]].set_visible(False)
        axes.legend(loc="lower right", fontsize=8, frameon=False)
    figure.axes[0].set_ylabel("training return")
    with rc_context({"svg.fonttype": "none"}):
        figure.savefig(path, metadata={"Date": None})
