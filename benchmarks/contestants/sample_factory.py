"""Sample Factory, on wide only: it is built for many environments, and its old Gymnasium lacks most others.

Its asynchronous mode, which samples while it learns, is about a third faster than its serial mode
(`workers=0`). On two cores one rollout worker is as fast as two, since the learner and the inference worker
need the rest. Its normalisers are off, which saves it time. It has one early stop that no setting turns off,
when an epoch moves the loss by less than 1e-6; that can only favour it.
"""

import gymnasium
from sample_factory.algo.runners.runner import AlgoObserver, Runner
from sample_factory.cfg.arguments import parse_full_cfg, parse_sf_args
from sample_factory.envs.env_utils import register_env
from sample_factory.train import make_runner

from benchmarks.stopwatch import Stopwatch
from benchmarks.workloads import HIDDEN, Workload


class _Laps(AlgoObserver):
    def __init__(self, stopwatch: Stopwatch, steps_per_update: int) -> None:
        self._stopwatch = stopwatch
        self._steps_per_update = steps_per_update

    def on_training_step(self, runner: Runner, training_iteration_since_resume: int) -> None:
        self._stopwatch.lap(training_iteration_since_resume * self._steps_per_update)
        if self._stopwatch.done:
            runner.cfg.train_for_seconds = -1  # the runner checks this limit next, and shuts down


def train(
    workload: Workload, stopwatch: Stopwatch, *, workers: int, asynchronous: bool, batched: bool
) -> None:
    flags = {
        "env": workload.env_id,
        "device": "cpu",
        "seed": 0,
        "serial_mode": workers == 0,
        "async_rl": asynchronous and workers > 0,
        "batched_sampling": batched,
        "num_workers": max(workers, 1),
        "num_envs_per_worker": workload.envs_each(workers),
        "worker_num_splits": 1,
        "rollout": workload.rollout_steps,
        "batch_size": workload.minibatch_size,
        "num_batches_per_epoch": workload.steps_per_update // workload.minibatch_size,
        "num_epochs": workload.epochs,
        "shuffle_minibatches": True,
        "use_rnn": False,
        "actor_critic_share_weights": False,
        "nonlinearity": "tanh",
        "normalize_input": False,
        "normalize_returns": False,
        "decorrelate_envs_on_one_worker": False,
    }
    argv = [f"--{name}={value}" for name, value in flags.items()] + [
        "--encoder_mlp_layers",
        *map(str, HIDDEN),
    ]
    register_env(workload.env_id, _make_env)
    parser, _ = parse_sf_args(argv)
    _, runner = make_runner(parse_full_cfg(parser, argv))
    runner.register_observer(_Laps(stopwatch, workload.steps_per_update))
    runner.init()
    runner.run()


def _make_env(env_id: str, cfg=None, env_config=None, render_mode=None) -> gymnasium.Env:
    return gymnasium.make(env_id)
