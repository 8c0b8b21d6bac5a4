"""The commands that write a file from saved runs: report and export."""

import argparse
import glob
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from paceline.cli.output import say, show
from paceline.cli.parsing import add_acting_arguments, add_checkpoint_argument, add_overwrite_argument
from paceline.errors import InputError


def add_report_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "runs", metavar="RUN", nargs="+", help="Run folders, folders of seeds, or one search."
    )
    parser.add_argument(
        "--out",
        metavar="FILE.html|FILE.csv",
        help="The page, or its table. Default: report.html, in RUN if only one is given, else here.",
    )
    add_overwrite_argument(parser)


def run_report(arguments: argparse.Namespace) -> None:
    from paceline import reporting

    runs = _without_searches([run for pattern in arguments.runs for run in _matching_runs(pattern)])
    home = runs[0] if len(runs) == 1 else "."
    out = Path(arguments.out or Path(home, "report.html")).expanduser()
    if out.suffix.lower() not in (".html", ".htm", ".csv"):
        raise InputError(f"--out must name a file that ends in .html or .csv, not {arguments.out!r}.")
    if search := reporting.lone_search(runs):
        count, noun = len(search.trials), "trial"
        _write_report(
            out,
            arguments.overwrite,
            partial(reporting.search_page, search),
            partial(reporting.trial_rows, search),
        )
    else:
        groups = reporting.read_groups(runs)
        count, noun = sum(len(group.runs) for group in groups), "run"
        _write_report(
            out,
            arguments.overwrite,
            partial(reporting.runs_page, groups),
            partial(reporting.score_rows, groups),
        )
    plural = "s" if count > 1 else ""
    show(f"Wrote {out}, with {count} {noun}{plural}.")


def _write_report(
    out: Path, overwrite: bool, page: Callable[[], str], rows: Callable[[], list[dict[str, Any]]]
) -> None:
    """Write the page, or its table if `out` ends in .csv."""
    from paceline.provenance import OutputKind, output_file
    from paceline.reporting import is_report
    from paceline.runs.csv_file import csv_file

    if out.suffix.lower() == ".csv":
        with csv_file(out, overwrite) as add:
            for row in rows():
                add(row)
        return
    with output_file(out, overwrite, OutputKind(is_report)) as file:
        file.write(page().encode(errors="replace"))


def _without_searches(paths: list[str]) -> list[str]:
    """Drop the searches from several paths, so that `runs/*` works. A search has a report of its own."""
    from paceline.runs.search import is_search

    searches = [path for path in paths if is_search(path)]
    if not searches or len(paths) == 1:
        return paths
    if len(searches) == len(paths):
        raise InputError(f"A report shows one search. Name one of {', '.join(searches)}.")
    say(f"Skipping {', '.join(searches)}: name a search alone for its report.")
    return [path for path in paths if path not in searches]


def _matching_runs(pattern: str) -> list[str]:
    """Expand a glob pattern. The shell does not if it is quoted, and never does on Windows."""
    from paceline.runs.folder import RunFolder

    path = Path(pattern).expanduser()
    if path.exists():
        return [pattern]
    folders = sorted(folder for folder in glob.glob(str(path)) if Path(folder).is_dir())  # noqa: PTH207
    runs = [folder for folder in folders if RunFolder(folder).exists or RunFolder(folder).seed_runs()]
    if not runs:
        return folders or [pattern]  # Reading them says what is wrong.
    if skipped := [folder for folder in folders if folder not in runs]:
        say(f"Skipping {', '.join(skipped)}: no run is there.")
    return runs


def add_export_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", metavar="RUN", help="A run or RUN@CHECKPOINT.")
    parser.add_argument(
        "--out",
        metavar="FILE",
        required=True,
        help="The file to write: .onnx, .h (C), .js or .mjs (JavaScript), .cs (C#) or .gd (GDScript).",
    )
    parser.add_argument(
        "--target",
        choices=("onnx", "godot-rl", "godot-rl-logits"),
        help="Write ONNX, also under an unknown suffix: the usual graph, or one for Godot RL Agents. "
        "The last says that the plugin is from April 2024 or later.",
    )
    parser.add_argument("--policy", metavar="NAME", help="Which policy, if the run has several.")
    parser.add_argument("--critic", action="store_true", help="Add the critic to ONNX, as the output value.")
    add_checkpoint_argument(parser)
    add_acting_arguments(parser)
    add_overwrite_argument(parser)


def run_export(arguments: argparse.Namespace) -> None:
    from paceline.exporting import write_policy
    from paceline.runs.format import read_checkpoint
    from paceline.runs.loading import policy_in, run_and_checkpoint

    saved = read_checkpoint(*run_and_checkpoint(arguments.run, arguments.checkpoint))
    policy = policy_in(saved, arguments.policy, arguments.run)
    title = write_policy(
        policy,
        Path(arguments.out),
        arguments.target,
        arguments.deterministic,
        critic=arguments.critic,
        overwrite=arguments.overwrite,
    )
    if title == "ONNX":
        note = "Its outputs in onnxruntime match the policy."
    else:
        note = f"The comment at its top says how to call it from {title}."
    samples = not (policy.deterministic if arguments.deterministic is None else arguments.deterministic)
    way = " It samples its actions." if samples else ""
    show(f"Wrote {arguments.out}, {saved.description}.{way} {note}")
