"""SBX, the JAX counterpart of Stable-Baselines3.

It uses SB3's vector environments and loses as much by subprocesses, so it runs without them. XLA chooses its
own threads, and compiles during the warm-up update. Its SAC takes `train_freq` gradient steps in one call.
"""

import jax
from sbx import PPO, SAC

from benchmarks.contestants import baselines
from benchmarks.stopwatch import Stopwatch
from benchmarks.workloads import Workload


def train(
    workload: Workload, stopwatch: Stopwatch, *, subprocesses: bool = False, train_freq: int = 1
) -> None:
    if workload.sac_hidden:
        baselines.learn_sac(SAC, workload, stopwatch, train_freq)
    else:
        baselines.learn(PPO, jax.nn.tanh, workload, stopwatch, subprocesses)
