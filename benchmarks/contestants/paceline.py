"""Paceline, which chooses its number of workers itself."""

from collections.abc import Sequence
from functools import partial

import paceline
from benchmarks import frames  # noqa: F401 (registers its environment)
from benchmarks.environments import make_sleepy
from benchmarks.stopwatch import Stopwatch
from benchmarks.workloads import COMPILED_IDS, HIDDEN, RECURRENT_SIZE, Workload


class _Laps(paceline.Callback):
    def __init__(self, stopwatch: Stopwatch) -> None:
        self._stopwatch = stopwatch

    def on_update(self, trainer: paceline.Trainer, metrics: dict) -> None:
        self._stopwatch.lap(metrics["env_steps"])
        if self._stopwatch.done:
            trainer.stop()


def train(
    workload: Workload,
    stopwatch: Stopwatch,
    *,
    sleeps: Sequence[float] = (),
    compiled: bool = False,
    **settings: object,
) -> None:
    """`settings` go on top of the workload's.

    `sleeps` makes each environment pause in every step. `compiled` takes Paceline's own version of it.
    """
    config = paceline.Config(
        steps=10**9,
        seed=0,
        num_envs=workload.num_envs,
        rollout_steps=workload.rollout_steps,
        minibatch_size=workload.minibatch_size,
        epochs=workload.epochs,
        hidden=HIDDEN,
        recurrent=workload.recurrent,
        recurrent_size=RECURRENT_SIZE,
        target_kl=0,
        entropy_coef=0,
        final_eval=False,
        outlier_clip=0,
        scale_by_nonzero=False,
        desired_kl=0,
        recompute_advantages=False,
        novelty_coef=0,
        center_values=False,
        adapt_discount=False,
        stagger_episodes=False,
        vector=workload.native_vector,
    )
    env_id = COMPILED_IDS[workload.env_id] if compiled else workload.env_id
    env = [partial(make_sleepy, env_id, seconds) for seconds in sleeps] or env_id
    with paceline.Trainer(env, config.replace(**settings), callbacks=[_Laps(stopwatch)]) as trainer:
        trainer.train()
