"""Time every feature through every interface, each beside the plain path or the bare simulator.

The task (benchmarks/drift.py) costs next to nothing, so the figures are Paceline's own. The small input has 6
sensors, 8 environments, layers of 64 and 2 agents. The large one has 160, 64, 192 and 8. Other settings have
their defaults. benchmarks/interfaces.py has each measurement.

A cell is the microseconds of one step, call or file, and then the plain path's time over that. A feature
that adds inputs or a network does more work, so 100% is not always within reach.
"""

import argparse
import dataclasses
import logging
import re
import sys
from functools import partial

from benchmarks import options, report
from benchmarks.process import RunError

_STACK, _GRU, _SAC, _DQN = {"frame_stack": 2}, {"recurrent": "gru"}, {"algo": "sac"}, {"algo": "dqn"}
_USES_OF_A_RUN = ("resume", "report", ".onnx", ".h", ".js")


def _cases() -> dict[str, tuple[str | None, object]]:
    """Return each case's plain path and its measurement."""
    from benchmarks import interfaces as via

    def beside(plain: str, measure: object, variants: dict[str, dict]) -> dict:
        return {f"{plain}, {name}": (plain, partial(measure, **own)) for name, own in variants.items()}

    python_trainer, python_sampler = (partial(each, kind="python") for each in (via.trainer, via.sampler))
    sac, dqn, agents = partial(python_trainer, **_SAC), partial(python_trainer, **_DQN), {"kind": "agents"}
    compiled_features = {
        "frame_stack": _STACK,
        "critic_keys": {"critic_keys": ["wind"]},
        "drop_keys": {"drop_keys": ["wind"]},
    }
    off_policy_features = {
        "frame_stack": _STACK,
        "run folder": {"saves": True},
        "dataset": {"dataset": True},
        "goals": {"kind": "goals"},
    }
    return {
        "Trainer": (None, via.trainer),
        **beside("Trainer", via.trainer, compiled_features | {
            "RecordEpisodeStatistics": {"kind": "counted"},
            "run folder": {"saves": True},
            "log_info": {"log_info": ["cost"]},
            "cost_limit": {"cost_limit": 100},
            "eval_every": {"eval_every": 50_000},
            "max_lag": {"max_lag": 1},
            "processes": {"workers": 2, "worker_kind": "process"},
            "GRU": _GRU,
            "torch": {"backend": "torch"},
        }),
        "Sampler and Learner": ("Trainer", via.learner),
        "agents": (None, partial(via.trainer, **agents)),
        **beside("agents", partial(via.trainer, **agents), {
            "frame_stack": _STACK,
            "MAPPO": {"algo": "mappo"},
            "a policy each": {"sharing": "none"},
            "self-play": {"self_play": True},
        }),
        "bare Python": (None, via.bare),
        "Python": ("bare Python", python_trainer),
        **beside("Python", python_trainer, {
            "frame_stack": {"frame_stack": 4},
            "Dict": {"kind": "keys"},
            "critic_keys": {"kind": "keys", "critic_keys": ["wind"]},
            "cost_limit": {"cost_limit": 100},
        }),
        "Server": ("Python", via.served),
        "Server, local episodes": ("Python", partial(via.served, is_local=True)),
        "imitate a teacher": ("Python", via.imitation),
        "imitate a dataset": ("Python", partial(via.imitation, from_dataset=True)),
        "SAC": (None, sac),
        **beside("SAC", sac, off_policy_features | {"torch": {"backend": "torch"}}),
        "SAC, Learner": ("SAC", partial(via.learner, kind="python", **_SAC)),
        "SAC, Server": ("SAC", partial(via.served, **_SAC)),
        "DQN": (None, dqn),
        **beside("DQN", dqn, off_policy_features),
        "DQN, Learner": ("DQN", partial(via.learner, kind="python", **_DQN)),
        "Sampler": (None, via.sampler),
        **beside("Sampler", via.sampler, compiled_features | {"GRU": _GRU, "SAC": _SAC, "DQN": _DQN}),
        "AsyncSampler": ("Sampler", via.async_sampler),
        "evaluate": ("Sampler", via.evaluation),
        **beside("evaluate", via.evaluation, compiled_features | {"GRU": _GRU}),
        "Python Sampler": ("bare Python", python_sampler),
        "Python evaluate": ("Python Sampler", partial(via.evaluation, kind="python")),
        "act": (None, via.acting),
        **beside("act", via.acting, {
            "Dict": {"kind": "keys"},
            "GRU": _GRU | {"in_episode": True},
            "frame_stack": _STACK | {"in_episode": True},
            "SAC": _SAC,
            "DQN": _DQN,
        }),
        "act_batch": ("act", via.batch_acting),
        "whole run": (None, via.whole_run),
        **beside("whole run", via.whole_run, {"train": {"command": "train"}, "tune": {"command": "tune"}}),
        "load": (None, via.stored),
        **beside("load", via.stored, {name: {"action": name} for name in _USES_OF_A_RUN}),
    }  # fmt: skip


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--cases", default="", metavar="REGEX", help="only these, and their plain paths")
    parser.add_argument(
        "--seconds", type=options.positive(float), default=1.0, help="least time of each (%(default)s)"
    )
    options.add_parts(parser, "small", "large")


def run(args: argparse.Namespace) -> list[dict]:
    from benchmarks.interfaces import SIZES

    cases, runs = _cases(), []
    wanted = [name for name in cases if re.search(args.cases, name)]
    if not wanted:
        raise RunError(f"No case matches {args.cases!r}.")
    names = [name for name in cases if name in wanted or any(cases[each][0] == name for each in wanted)]
    logging.getLogger("paceline").setLevel(logging.ERROR)
    for name in names:
        for part in args.parts:
            print(f"{name}, {part}", file=sys.stderr)
            runs.append({"case": name, "size": part})
            try:
                runs[-1]["us"] = 1e6 / cases[name][1](dataclasses.replace(SIZES[part], seconds=args.seconds))
            except Exception as error:
                runs[-1]["error"] = repr(error)
                print(repr(error), file=sys.stderr)
    rows = [
        [name, cases[name][0] or "", *(_cell(runs, name, cases[name][0], part) for part in args.parts)]
        for name in names
    ]
    report.print_table(
        "Microseconds each, and the speed as a share of the plain path's.",
        ["case", "plain path", *args.parts],
        rows,
    )
    return runs


def _cell(runs: list[dict], name: str, plain: str | None, size: str) -> str:
    own, other = (report.median(report.select(runs, case=each, size=size), "us") for each in (name, plain))
    if own is None:
        return "failed"
    text = f"{own:.3g}" if own < 1000 else f"{own:,.0f}"
    return f"{text} ({other / own:.0%})" if other else text
