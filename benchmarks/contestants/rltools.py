"""RLtools on its own C++ Pendulum, so that no Python runs within an update.

Its Python interface compiles the training loop on first use, which needs a C++ compiler. Its evaluation is
left out. `mkl` does the matrix products with MKL on that many `threads`, instead of RLtools' own loops.
`fast_tanh` is its rational approximation, which is up to 0.024 off and so less work than the others do.
It gains about a tenth by that, and is several times slower without MKL.
"""

import os
from pathlib import Path

from rltools import PPO, SAC

from benchmarks.stopwatch import Stopwatch
from benchmarks.workloads import HIDDEN, SAC_RANDOM_STEPS, SAC_REPLAY_SIZE, Workload

_PENDULUM = {"path": str(Path(__file__).with_name("rltools_pendulum")), "action_dim": 1}


def train(
    workload: Workload, stopwatch: Stopwatch, *, mkl: bool, threads: int, fast_tanh: bool = False
) -> None:
    os.environ["MKL_NUM_THREADS"] = str(threads)
    options = {"enable_evaluation": False, "enable_blas": mkl, "force_blas": mkl}
    module = _sac(workload, mkl, options) if workload.sac_hidden else _ppo(workload, mkl, fast_tanh, options)
    state, steps = module.State(0), 0
    while not stopwatch.done:
        for _ in range(workload.rollout_steps if workload.sac_hidden else 1):
            state.step()
        steps += workload.steps_per_update
        stopwatch.lap(steps)


def _sac(workload: Workload, mkl: bool, options: dict) -> object:
    (width,) = set(workload.sac_hidden)
    network = {
        "HIDDEN_DIM": width,
        "NUM_LAYERS": len(workload.sac_hidden) + 1,
        "BATCH_SIZE": workload.minibatch_size,
    }
    return SAC(
        _PENDULUM,
        interface_name=f"pendulum_{width}_{mkl}",
        STEP_LIMIT=10**9,
        REPLAY_BUFFER_CAP=SAC_REPLAY_SIZE,
        N_WARMUP_STEPS=max(SAC_RANDOM_STEPS, workload.minibatch_size),  # It needs a whole minibatch.
        **options,
        **{f"{role}_{name}": value for role in ("ACTOR", "CRITIC") for name, value in network.items()},
    )


def _ppo(workload: Workload, mkl: bool, fast_tanh: bool, options: dict) -> object:
    activation = "FAST_TANH" if fast_tanh else "TANH"
    (width,) = set(HIDDEN)
    network = {"HIDDEN_DIM": width, "NUM_LAYERS": len(HIDDEN) + 1, "ACTIVATION_FUNCTION": activation}
    return PPO(
        _PENDULUM,
        interface_name=f"pendulum_{activation}_{mkl}",  # Each name keeps its compiled code.
        TOTAL_STEP_LIMIT=10**9,
        N_ENVIRONMENTS=workload.num_envs,
        ON_POLICY_RUNNER_STEPS_PER_ENV=workload.rollout_steps,
        BATCH_SIZE=workload.minibatch_size,
        N_EPOCHS=workload.epochs,
        **options,
        **{f"{role}_{name}": value for role in ("ACTOR", "CRITIC") for name, value in network.items()},
    )
