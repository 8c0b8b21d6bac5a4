"""Time recurrent training beside the torch backend and sb3-contrib's RecurrentPPO, by the method of `speed`.

Actor and critic each have 64 units of memory in front of their 64x64 layers. sb3-contrib has only the LSTM,
so Paceline's GRU is compared with that too. sb3-contrib unrolls all that a minibatch holds of an episode,
and Paceline chunks of 16 steps, its default. Both pass every row through the networks once an epoch.
The torch backend is timed inline and with a worker for each core, on one thread, which suits it best.
"""

import argparse

from benchmarks import machine, options, race, report

_SB3 = race.Entry("lstm", "sb3", {"threads": 1})


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_seconds(parser)
    options.add_repeats(parser, default=3)


def run(args: argparse.Namespace) -> list[dict]:
    fields = {memory: _field(memory) for memory in ("lstm", "gru")}
    entries = [entry for field in fields.values() for entry in field.values()]
    runs = race.race([*entries, _SB3], args.repeats, args.seconds)
    for memory, field in fields.items():
        title = f"{memory.upper()}, median of {args.repeats}."
        report.print_comparison(title, runs, field | {"sb3-contrib, LSTM": _SB3}, "compiled")
    return runs


def _field(memory: str) -> dict[str, race.Entry]:
    def entry(**settings: object) -> race.Entry:
        return race.Entry(memory, "paceline", {"algo": "ppo"} | settings)

    on_torch = {
        f"torch, workers {count}": entry(backend="torch", workers=count) for count in (0, machine.CORES)
    }
    return {"compiled": entry()} | on_torch
