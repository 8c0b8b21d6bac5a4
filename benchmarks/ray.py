"""Time workers on Ray, and estimate how many of them one learner can feed.

Ray's workers run beside process workers on the lander workload. Then 1 and 16 workers share 16 CartPole-v1
that sleep 10 ms a step, with RLlib on the same work. Sleeping keeps that independent of the number of cores.

The estimate is for lagged training, where workers act while the learner learns. The learner keeps up with
(a step's time + the worker's own time per row) / (the learner's time per row) workers. Both times come from
the lander workload, and the learner's includes unpickling. The network between nodes is left out.
"""

import argparse
import pickle
import statistics
import time

from benchmarks import options, race, report
from benchmarks.machine import CORES
from benchmarks.workloads import HIDDEN, WORKLOADS
from paceline.training.sources import EnvRollouts

_SLEEP_S = 0.01
_LANDER = WORKLOADS["lander"]
_UPDATES = 4


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_seconds(parser)
    options.add_repeats(parser, default=3)
    parser.add_argument(
        "--parts", nargs="+", choices=list(_PARTS), default=list(_PARTS), help="all unless given"
    )


def run(args: argparse.Namespace) -> list[dict]:
    return [run for part in args.parts for run in _PARTS[part](args)]


def _overhead(args: argparse.Namespace) -> list[dict]:
    setting = {"workers": min(CORES, _LANDER.num_envs)}
    field = {
        "processes": race.Entry("lander", "paceline", setting),
        "Ray": race.Entry("lander", "paceline", setting | {"ray": "local"}),
    }
    runs = race.race(list(field.values()), args.repeats, args.seconds)
    report.print_comparison(f"Lander, {setting['workers']} workers.", runs, field, subject="Ray")
    return runs


def _scaling(args: argparse.Namespace) -> list[dict]:
    own, peer = {"ray": "local", "sleeps": [_SLEEP_S]}, {"threads": 1, "sleep": _SLEEP_S}
    field = {f"Paceline on {n}": race.Entry("sleepy", "paceline", own | {"workers": n}) for n in (1, 16)}
    field |= {f"RLlib on {n}": race.Entry("sleepy", "rllib", peer | {"runners": n}) for n in (1, 16)}
    runs = race.race(list(field.values()), args.repeats, args.seconds)
    report.print_comparison("10 ms a step, on 1 and 16 workers.", runs, field, subject="Paceline on 16")
    return runs


def _capacity(args: argparse.Namespace) -> list[dict]:
    runs = [_costs_of_a_row() for _ in range(args.repeats)]
    size, learner_s, worker_s = (report.median(runs, key) for key in ("bytes", "learner_s", "worker_s"))
    report.print_table(
        "A row of the lander workload.",
        ["bytes sent", "learner's µs", "worker's own µs"],
        [[f"{size:.0f}", f"{1e6 * learner_s:.2f}", f"{1e6 * worker_s:.2f}"]],
    )
    traffic = f"{size / learner_s / 1e6:.0f}"
    rows = [[f"{ms} ms", f"{(ms / 1e3 + worker_s) / learner_s:,.0f}", traffic] for ms in (1, 10)]
    report.print_table("An estimate from those.", ["a step takes", "workers", "MB/s into the learner"], rows)
    return runs


def _costs_of_a_row() -> dict:
    """Train inline, and then pickle one more rollout as a worker would."""
    import paceline

    lines = []

    class Lines(paceline.Callback):
        def on_update(self, trainer: paceline.Trainer, metrics: dict) -> None:
            lines.append(metrics)

    rows = _LANDER.steps_per_update
    work = {
        name: getattr(_LANDER, name) for name in ("num_envs", "rollout_steps", "minibatch_size", "epochs")
    }
    config = paceline.Config(steps=_UPDATES * rows, hidden=HIDDEN, target_kl=0, workers=0, **work)
    with paceline.Trainer(_LANDER.env_id, config, callbacks=[Lines()]) as trainer:
        trainer.train()
        with EnvRollouts(trainer._request, trainer._envs, trainer._run, trainer._state) as source:
            message = pickle.dumps(source.collect(trainer._state), pickle.HIGHEST_PROTOCOL)
    started = time.perf_counter()
    pickle.loads(message)
    unpickling_s = time.perf_counter() - started
    learning_s, acting_s = (  # The first update loads the kernels.
        statistics.median(line[share] / line["steps_per_s"] for line in lines[1:])
        for share in ("time_learn", "time_act")
    )
    return {"bytes": len(message) / rows, "learner_s": learning_s + unpickling_s / rows, "worker_s": acting_s}


_PARTS = {"overhead": _overhead, "scaling": _scaling, "capacity": _capacity}
