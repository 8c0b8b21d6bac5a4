"""RLtools on its own C++ Pendulum, so that no Python runs within an update.

Its Python interface compiles the training loop on first use, which needs a C++ compiler. Its evaluation is
left out. `mkl` does the matrix products with MKL on that many `threads`, instead of RLtools' own loops.
`fast_tanh` is its rational approximation, which is up to 0.024 off and so less work than the others do.
It gains about a tenth by that, and is several times slower without MKL.
"""

import os
from pathlib import Path

from rltools import PPO

from benchmarks.stopwatch import Stopwatch
from benchmarks.workloads import HIDDEN, Workload


def train(workload: Workload, stopwatch: Stopwatch, *, mkl: bool, threads: int, fast_tanh: bool) -> None:
    os.environ["MKL_NUM_THREADS"] = str(threads)
    activation = "FAST_TANH" if fast_tanh else "TANH"
    (width,) = set(HIDDEN)
    network = {"HIDDEN_DIM": width, "NUM_LAYERS": len(HIDDEN) + 1, "ACTIVATION_FUNCTION": activation}
    module = PPO(
        {"path": str(Path(__file__).with_name("rltools_pendulum"))},
        interface_name=f"pendulum_{activation}_{mkl}",  # Each name keeps its compiled code.
        enable_evaluation=False,
        enable_blas=mkl,
        force_blas=mkl,
        TOTAL_STEP_LIMIT=10**9,
        N_ENVIRONMENTS=workload.num_envs,
        ON_POLICY_RUNNER_STEPS_PER_ENV=workload.rollout_steps,
        BATCH_SIZE=workload.minibatch_size,
        N_EPOCHS=workload.epochs,
        **{f"{role}_{name}": value for role in ("ACTOR", "CRITIC") for name, value in network.items()},
    )
    state, steps = module.State(0), 0
    while not stopwatch.done:
        state.step()
        steps += workload.steps_per_update
        stopwatch.lap(steps)
