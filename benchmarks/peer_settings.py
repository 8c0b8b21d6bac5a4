"""Check that each peer has its best setting on this machine.

Times the setting in benchmarks/roster.py beside every setting that differs from it in one part. If another
is clearly faster, put it in the roster and run this again.
"""

import argparse

from benchmarks import options, race, report
from benchmarks.roster import CONTESTANTS


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_selection(parser)
    options.add_repeats(parser, default=1)


def run(args: argparse.Namespace) -> list[dict]:
    chosen = [entry for entry in race.entries(args.workloads, args.contestants) if _neighbours(entry)]
    field = [variant for entry in chosen for variant in (entry, *_neighbours(entry))]
    runs = race.race(field, args.repeats, args.seconds)
    rows = [
        [
            entry.workload,
            CONTESTANTS[entry.contestant].label,
            ", ".join(f"{part}={value}" for part, value in entry.setting.items()),
            report.cell(report.select(runs, **entry._asdict()), "steps_per_s"),
            "yes" if entry in chosen else "",
        ]
        for entry in field
    ]
    report.print_table("Steps a second.", ["workload", "peer", "setting", "speed", "in the roster"], rows)
    return runs


def _neighbours(entry: race.Entry) -> list[race.Entry]:
    """Vary each part of the setting. A part that a workload's setting leaves out does not apply to it."""
    alternatives = CONTESTANTS[entry.contestant].alternatives
    return [
        entry._replace(setting=entry.setting | {part: value})
        for part, current in entry.setting.items()
        for value in dict.fromkeys(alternatives.get(part, ()))
        if value != current
    ]
