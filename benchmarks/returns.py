"""Train a suite of tasks from several seeds, and report each task's regret against plain PPO, worst first.

Every run is `paceline train` on one thread with no workers and no final evaluation. It has no other flags but
the steps, the seed, those of --flags or of the baseline, and the task's own, which win. Its last checkpoint
is evaluated with deterministic actions, unless the task's published figures are of sampled ones.
benchmarks/tasks.py has the tasks, their families and the flags of plain PPO.

Regret is (baseline's mean − own mean) / (the better of the two − random play), so below 0 is good. A task is
worse or better beyond noise if Welch's 95% interval leaves out 0. A run that raises counts as random play.
benchmarks/regret.py has the scale of returns that are all costs, and the mean over tasks.

The quick tier has the compiled environments, and takes minutes. The full tier adds other authors' tasks, and
takes hours. Near-duplicates and negative controls are in neither, but in the tier "variants". The tier
"off-policy" has SAC and DQN on fewer steps, and is meant for --no-baseline. Tuning uses the
seeds 0, 1, 2… and leaves out whole families. --final uses the seeds 100, 101… and adds those families. Do not
tune on what it shows.

With --runs, a stopped command continues: finished results are kept by task, flags and seed, unfinished runs
resume, and those that raised are tried again. After a change to the code, use a new folder.
"""

import argparse
import shlex
import sys
import tempfile
from contextlib import closing
from pathlib import Path

from benchmarks import machine, options, returns_report
from benchmarks.process import RunError
from benchmarks.runner import Job, run_jobs
from benchmarks.tasks import FAMILIES, QUICK, TASKS, TIERS

_FIRST_FINAL_SEED = 100
_QUICK_SEEDS, _OTHER_SEEDS = 10, 3


def add_arguments(parser: argparse.ArgumentParser) -> None:
    which = parser.add_mutually_exclusive_group()
    which.add_argument("--tier", choices=TIERS, default="full", help="the tasks to run (%(default)s)")
    which.add_argument("--families", nargs="+", choices=FAMILIES, metavar="NAME", help=", ".join(FAMILIES))
    which.add_argument("--tasks", nargs="+", choices=TASKS, metavar="NAME", help=", ".join(TASKS))
    count = options.positive(int)
    parser.add_argument(
        "--seeds",
        type=count,
        metavar="N",
        help=f"seeds a task ({_QUICK_SEEDS} for those of the quick tier, and {_OTHER_SEEDS} for others)",
    )
    parser.add_argument("--final", action="store_true", help="use the final seeds and the held-out families")
    parser.add_argument(
        "--flags",
        type=shlex.split,
        default=[],
        help='the flags to measure, as "--gamma 0.98" or, for one word, --flags=--layer-norm (none)',
    )
    baseline = parser.add_mutually_exclusive_group()
    baseline.add_argument(
        "--versus",
        type=shlex.split,
        metavar="FLAGS",
        help='a baseline in place of plain PPO; "" for no flags',
    )
    baseline.add_argument("--no-baseline", action="store_true", help="train no baseline, and print returns")
    parser.add_argument("--jobs", type=count, default=machine.CORES, help="runs side by side (%(default)s)")
    parser.add_argument("--runs", type=Path, metavar="DIR", help="keep the runs here, and continue from them")


def run(args: argparse.Namespace) -> list[dict]:
    jobs, results = plan(args), {}
    with tempfile.TemporaryDirectory() as scratch:
        root = (args.runs or Path(scratch)).resolve()
        try:
            with closing(run_jobs(jobs, root, args.jobs)) as finished:
                for job, result in finished:
                    results[job] = result | {"baseline": job.flags != tuple(args.flags)}
                    line = returns_report.describe(results[job])
                    print(f"[{len(results)}/{len(jobs)}] {line}", file=sys.stderr, flush=True)
        except KeyboardInterrupt:
            advice = "The same command continues." if args.runs else "Without --runs, nothing is kept."
            raise RunError(f"Stopped. {advice}") from None
    runs = [results[job] for job in jobs]
    if args.no_baseline:
        returns_report.print_returns(runs, _label(args.flags))
    else:
        baseline = "plain PPO" if args.versus is None else _label(args.versus)
        returns_report.print_regrets(runs, _label(args.flags), baseline)
    return runs


def plan(args: argparse.Namespace) -> list[Job]:
    """List the runs seed by seed, so that the first results cover every task."""
    if args.seeds and args.seeds > _FIRST_FINAL_SEED and not args.final:
        raise RunError(f"Seeds from {_FIRST_FINAL_SEED} on are held out, and run only with --final.")
    first = _FIRST_FINAL_SEED if args.final else 0
    jobs = []
    for name in _task_names(args):
        seeds = args.seeds or (_QUICK_SEEDS if name in QUICK else _OTHER_SEEDS)
        for flags in _flag_sets(args, name):
            jobs += [Job(name, TASKS[name], flags, first + index) for index in range(seeds)]
    return sorted(jobs, key=lambda job: job.seed)


def _task_names(args: argparse.Namespace) -> list[str]:
    asked_for = args.tasks or [name for family in args.families or () for name in FAMILIES[family]]
    names = list(dict.fromkeys(asked_for or TIERS[args.tier]))
    held_out = [name for name in names if TASKS[name].held_out and not args.final]
    if held_out and asked_for:
        raise RunError(f"Held-out tasks run only with --final: {', '.join(held_out)}.")
    return [name for name in names if name not in held_out]


def _flag_sets(args: argparse.Namespace, name: str) -> list[tuple[str, ...]]:
    measured = tuple(args.flags)
    if args.no_baseline:
        return [measured]
    baseline = TASKS[name].plain_flags if args.versus is None else tuple(args.versus)
    if baseline == measured:
        raise RunError("--flags are the same as the baseline's. To train them alone, add --no-baseline.")
    return [measured, baseline]


def _label(flags: list[str]) -> str:
    return f"`{shlex.join(flags)}`" if flags else "the defaults"
