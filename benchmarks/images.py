"""Time training on images beside SB3, by the method of `speed`, and measure a rollout's memory.

Both train one shared Nature CNN in front of 64x64 layers, on four frames of 84x84 bytes. Rollout memory is
how much the peak memory of the process tree grows with a longer rollout, over the bytes of the added frames.
So it counts every copy that is held at the peak, in the trainer or in a worker.

Both use a PyTorch thread for every core, and stall if another program is busy. Run this on an idle machine.
Another program that loads PyTorch also changes the memory figures, since shared pages are split among users.
"""

import argparse
import math

from benchmarks import options, race, report
from benchmarks.machine import CORES
from benchmarks.roster import CONTESTANTS
from benchmarks.workloads import FRAME_SHAPE, NETWORK_WORKLOADS

_FIELD = {
    "Paceline": ("paceline", {"algo": "ppo"}),
    "Paceline, two process workers": ("paceline", {"algo": "ppo", "workers": 2}),
    CONTESTANTS["sb3"].label: ("sb3", {"threads": CORES}),
}
_SHORT, _LONG = "images", "images-long"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_seconds(parser)
    options.add_repeats(parser, default=3)


def run(args: argparse.Namespace) -> list[dict]:
    runs = []
    for workload, repeats in ((_SHORT, args.repeats), (_LONG, 1)):
        runs += race.race([race.Entry(workload, *each) for each in _FIELD.values()], repeats, args.seconds)
    peer, rows = report.select(runs, contestant="sb3", workload=_SHORT), []
    for label, (name, setting) in _FIELD.items():
        own = report.select(runs, contestant=name, setting=setting)
        short, long = (report.select(own, workload=each) for each in (_SHORT, _LONG))
        speed = report.cell(short, "steps_per_s"), report.ratio(short, peer, "steps_per_s")
        rows.append([label, *speed, report.cell(short, "peak_mb"), _growth(short, long)])
    header = ["contestant", "steps a second", "speed", "peak MB", "rollout memory over raw frames"]
    report.print_table(f"Median of {args.repeats}; rollout memory from one longer run.", header, rows)
    return runs


def _growth(short: list[dict], long: list[dict]) -> str:
    low, high = (report.median(runs, "peak_mb") for runs in (short, long))
    if low is None or high is None:
        return "failed"
    added_rows = NETWORK_WORKLOADS[_LONG].steps_per_update - NETWORK_WORKLOADS[_SHORT].steps_per_update
    return f"{(high - low) * 1e6 / (added_rows * math.prod(FRAME_SHAPE)):.2f}x"
