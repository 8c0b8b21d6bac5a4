"""Time `policy.act` alone, and 64 threads that act directly and through the inference server.

The part "act" loads a 64x64 CartPole policy in a fresh process, with its kernels in the cache. It times
`paceline.load` with the imports that it causes, the first call after it, and later calls.

In the part "server", each thread asks a 4x1024 torch MLP for one sampled action after another, on 64 numbers
of observation. The server has its default settings. Both ways are timed with PyTorch on one thread and on
every core, and the best of each is compared.
"""

import argparse
import json
import os
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from gymnasium import spaces

from benchmarks import options, process, report
from paceline.policy.snapshot import initial_snapshot

_THREADS = 64
_HIDDEN = (1024,) * 4
_OBSERVATIONS = 64
_WAYS = ("direct", "server")
_ACT_FIGURES = {
    "load_us": "paceline.load",
    "first_call_us": "the first policy.act",
    "deterministic_us": "policy.act",
    "sampled_us": "policy.act, sampling",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_parts(parser, "act", "server")
    options.add_seconds(parser)
    options.add_repeats(parser, default=3)


def run(args: argparse.Namespace) -> list[dict]:
    runs = _time_act(args) if "act" in args.parts else []
    return runs + (_time_server(args) if "server" in args.parts else [])


def _time_act(args: argparse.Namespace) -> list[dict]:
    runs = []
    with tempfile.TemporaryDirectory() as folder:
        out, result_file = Path(folder, "run"), Path(folder, "result.json")
        train = ["train", "CartPole-v1", "--steps", "4k", "--workers", "0", "--out", out]
        process.measure([sys.executable, "-m", "paceline", *train])
        timing = [sys.executable, "-m", "benchmarks.acting", out, result_file]
        process.measure([*timing, "0"])  # This fills the cache of kernels.
        for _ in range(args.repeats):
            process.measure([*timing, str(args.seconds)], timeout_s=300 + args.seconds)
            runs.append(json.loads(result_file.read_text()))
    rows = [[label, report.cell(runs, field, ",.1f")] for field, label in _ACT_FIGURES.items()]
    report.print_table(f"Median of {args.repeats}.", ["call", "microseconds"], rows)
    return runs


def _time_server(args: argparse.Namespace) -> list[dict]:
    import torch

    policy, thread_counts = _policy(), sorted({1, os.cpu_count() or 1})
    runs = []
    for _ in range(args.repeats):
        for threads in thread_counts:
            torch.set_num_threads(threads)
            runs += [{"way": way, "threads": threads} | _measure(policy, way, args.seconds) for way in _WAYS]

    groups = {(way, n): report.select(runs, way=way, threads=n) for way in _WAYS for n in thread_counts}
    direct = max(
        (groups["direct", n] for n in thread_counts), key=lambda own: report.median(own, "actions_per_s")
    )
    rows = [
        [
            way,
            str(n),
            report.cell(own, "actions_per_s"),
            report.cell(own, "mean_batch"),
            report.ratio(own, direct, "actions_per_s"),
        ]
        for (way, n), own in groups.items()
    ]
    header = ["way", "PyTorch threads", "actions a second", "mean batch", "speed over the best direct"]
    report.print_table(f"Median of {args.repeats}.", header, rows)
    return runs


def _policy():
    from paceline.backends import BackendChoice
    from paceline.policy.architecture import Architecture
    from paceline.spaces import Layout

    architecture = Architecture(Layout.of(spaces.Box(-1, 1, (_OBSERVATIONS,)), spaces.Discrete(8)), _HIDDEN)
    weights = architecture.initial_weights(seed=0, initial_std=1.0)
    return BackendChoice("torch", "cpu").policy(initial_snapshot(architecture, weights))


def _measure(policy, way: str, seconds: float) -> dict:
    if way == "direct":
        return {"actions_per_s": _race(policy, [policy] * _THREADS, seconds), "mean_batch": 1}
    from paceline.inference.server import InferenceServer

    with InferenceServer(policy) as server:
        speed = _race(policy, [server.client() for _ in range(_THREADS)], seconds)
        return {"actions_per_s": speed, "mean_batch": server.stats().mean_batch}


def _race(policy, actors: list, seconds: float) -> float:
    """Actions a second, from the moment when every thread has acted once until the last one stops."""
    started = []
    warm = threading.Barrier(len(actors), lambda: started.append(time.perf_counter()), timeout=120)

    def act(actor, observation: np.ndarray) -> int:
        request, actions = policy.request(observation, deterministic=False), 0
        actor.decide(request)
        warm.wait()
        while time.perf_counter() - started[0] < seconds:
            actor.decide(request)
            actions += 1
        return actions

    observations = np.random.default_rng(0).uniform(-1, 1, (len(actors), _OBSERVATIONS))
    with ThreadPoolExecutor(len(actors)) as pool:
        actions = sum(pool.map(act, actors, observations))
        return actions / (time.perf_counter() - started[0])
