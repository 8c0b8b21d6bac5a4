"""Time recurrent training beside sb3-contrib's RecurrentPPO, by the method of `speed`.

Actor and critic each have 64 units of memory in front of their 64x64 layers. sb3-contrib has only the LSTM,
so Paceline's GRU is compared with that too. sb3-contrib unrolls all that a minibatch holds of an episode,
and Paceline chunks of 16 steps, its default. Both pass every row through the networks once an epoch.
"""

import argparse

from benchmarks import options, race, report

_SB3 = race.Entry("lstm", "sb3", {"threads": 1})
_PACELINE = [race.Entry(memory, "paceline", {"algo": "ppo"}) for memory in ("lstm", "gru")]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_seconds(parser)
    options.add_repeats(parser, default=3)


def run(args: argparse.Namespace) -> list[dict]:
    runs = race.race([*_PACELINE, _SB3], args.repeats, args.seconds)
    peer = report.select(runs, contestant="sb3")
    rows = [["sb3-contrib, lstm", report.cell(peer, "steps_per_s"), "1x"]]
    for entry in _PACELINE:
        own = report.select(runs, contestant="paceline", workload=entry.workload)
        speed = report.cell(own, "steps_per_s")
        rows.append([f"Paceline, {entry.workload}", speed, report.ratio(own, peer, "steps_per_s")])
    report.print_table(f"Median of {args.repeats}.", ["contestant", "steps a second", "speed"], rows)
    return runs
