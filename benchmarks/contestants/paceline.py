"""Paceline, which chooses its number of workers itself."""

from collections.abc import Sequence
from functools import partial

import paceline
from benchmarks import frames  # noqa: F401 (registers its environment)
from benchmarks.environments import make_sleepy
from benchmarks.stopwatch import Stopwatch
from benchmarks.workloads import (
    COMPILED_IDS,
    HIDDEN,
    RECURRENT_SIZE,
    SAC_RANDOM_STEPS,
    SAC_REPLAY_SIZE,
    Workload,
)


class Laps(paceline.Callback):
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
        final_eval=False,
        outlier_clip=0,
        scale_by_nonzero=False,
        stagger_episodes=False,
        vector=workload.native_vector,
        **(_plain_sac(workload) if workload.sac_hidden else _plain_ppo(workload)),
    )
    env_id = COMPILED_IDS[workload.env_id] if compiled else workload.env_id
    env = [partial(make_sleepy, env_id, seconds) for seconds in sleeps] or env_id
    with paceline.Trainer(env, config.replace(**settings), callbacks=[Laps(stopwatch)]) as trainer:
        trainer.train()


def _plain_ppo(workload: Workload) -> dict:
    return {
        "epochs": workload.epochs,
        "hidden": HIDDEN,
        "recurrent": workload.recurrent,
        "recurrent_size": RECURRENT_SIZE,
        "target_kl": 0,
        "entropy_coef": 0,
        "desired_kl": 0,
        "recompute_advantages": False,
        "novelty_coef": 0,
        "center_values": False,
        "adapt_discount": False,
    }


def _plain_sac(workload: Workload) -> dict:
    return {
        "hidden": workload.sac_hidden,
        "critic_hidden": workload.sac_hidden,
        "layer_norm": False,
        "value_bins": 1,
        "n_step": 1,
        "updates_per_step": 1,
        "actor_every": 1,
        "learning_starts": SAC_RANDOM_STEPS,
        "replay_size": SAC_REPLAY_SIZE,
    }
