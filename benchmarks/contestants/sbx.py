"""SBX, the JAX counterpart of Stable-Baselines3.

It uses SB3's vector environments and loses as much by subprocesses, so it runs without them. XLA chooses its
own threads, and compiles during the warm-up update.
"""

import jax
from sbx import PPO

from benchmarks.contestants import baselines
from benchmarks.stopwatch import Stopwatch
from benchmarks.workloads import Workload


def train(workload: Workload, stopwatch: Stopwatch, *, subprocesses: bool = False) -> None:
    baselines.learn(PPO, jax.nn.tanh, workload, stopwatch, subprocesses)
