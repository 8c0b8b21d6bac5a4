"""Time `paceline tune`, and see what it finds.

pendulum: 50 trials of 200k steps on paceline/Pendulum-v1, and then the finalists.
swimmer: 15 minutes on Swimmer-v5, from gamma 0.99 without adaptation. The aim is 300.
A score is the mean return on fresh seeds and test episodes. A time includes start-up, but not compiling.
"""

import argparse
import sys
import tempfile
from pathlib import Path

from benchmarks import options, report
from benchmarks.process import RunError, measure

_SEARCHES = {
    "pendulum": ("paceline/Pendulum-v1", ["--steps", "200k", "--trials", "50"]),
    "swimmer": ("Swimmer-v5", ["--steps", "300k", "--max-seconds", "900", "--no-adapt-discount"]),
}
_PACELINE = [sys.executable, "-m", "paceline"]
_TIMEOUT_S = 3600


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_parts(parser, *_SEARCHES)
    parser.add_argument(
        "--seeds", nargs="+", type=int, default=[0], metavar="N", help="a search for each (0)"
    )
    parser.add_argument("--runs", type=Path, metavar="DIR", help="keep the searches here, for their reports")
    for flag in ("--steps", "--trials", "--max-seconds"):
        parser.add_argument(flag, metavar="N", help="replaces that of each search, for a smaller one")


def run(args: argparse.Namespace) -> list[dict]:
    overrides = {"--steps": args.steps, "--trials": args.trials, "--max-seconds": args.max_seconds}
    flags = [word for flag, value in overrides.items() if value for word in (flag, value)]
    with tempfile.TemporaryDirectory() as scratch:
        home = (args.runs or Path(scratch)).resolve()
        runs = [_search(part, seed, flags, home) for part in args.parts for seed in args.seeds]
    columns = {
        "search": "{search}",
        "seed": "{seed}",
        "trials": "{trials}",
        "pruned": "{pruned}",
        "seconds": "{wall_s:.0f}",
        "start's score": "{start_score}",
        "winner's score": "{winner_score}",
        "beats the start": "{improved}",
    }
    rows = [[form.format(**each) for form in columns.values()] for each in runs]
    report.print_table("Searches, finalists included.", list(columns), rows)
    return runs


def _search(part: str, seed: int, flags: list[str], home: Path) -> dict:
    from paceline.reporting import load_scores
    from paceline.runs.search import read_search

    env, own_flags = _SEARCHES[part]
    out = home / f"{part}-{seed}"
    if out.exists():
        raise RunError(f"{out} exists. A continued search cannot be timed, so choose another --runs.")
    with tempfile.TemporaryDirectory() as scratch:
        measure([*_PACELINE, "train", env, "--steps", "512", "--eval-every", "512", "--out", scratch])
    command = [*_PACELINE, "tune", env, "--out", out, "--seed", str(seed), *own_flags, *flags]
    usage = measure(command, timeout_s=_TIMEOUT_S)
    search, trials = read_search(out), {row["trial"]: row for row in load_scores(out)}
    start, winner = (trials[number]["final_score"] for number in (0, search.verdict.winner))
    return {
        "search": part,
        "seed": seed,
        "trials": len(trials),
        "pruned": sum(row["state"] == "pruned" for row in trials.values()),
        "wall_s": usage.wall_s,
        "peak_mb": usage.peak_mb,
        "start_score": start and round(start, 1),
        "winner_score": winner and round(winner, 1),
        "improved": search.verdict.improved,
        "winner": search.trials[search.verdict.winner].values,
    }
