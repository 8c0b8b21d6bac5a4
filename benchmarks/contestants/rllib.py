"""RLlib's PPO on its current API stack, with the learner in the main process. With many agents it is IPPO.

Remote environment runners pay where a step is dear (spread, and barely on lander). On CartPole, shipping the
episodes costs more than they save, so the main process samples, as it does when there is one environment.
The KL penalty, which the other contestants do not compute, is off. RLlib adds a row to each episode for
bootstrapping and so takes a few more gradient steps than the others: 42 for their 40 on spread.

Ray listens and connects on the loopback interface only.
"""

import os

# Ray reads these on import. Without cluster support its address is the loopback one; with it, Ray finds its
# address by opening a socket towards a public host, and listens on every interface.
os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
os.environ["RAY_USAGE_STATS_ENABLED"] = "0"

from unittest import mock

import ray
import torch
from ray.rllib.algorithms.ppo import PPOConfig
from ray.rllib.core.rl_module.default_model_config import DefaultModelConfig
from ray.rllib.env.wrappers.pettingzoo_env import ParallelPettingZooEnv
from ray.tune import register_env

from benchmarks.environments import make_parallel, make_sleepy
from benchmarks.stopwatch import Stopwatch
from benchmarks.workloads import HIDDEN, Workload


def train(
    workload: Workload, stopwatch: Stopwatch, *, threads: int, runners: int = 0, sleep: float = 0
) -> None:
    _start_private_ray(runners)
    try:
        config = _configure(workload, runners)
        if sleep:
            register_env("sleepy", lambda _: make_sleepy(workload.env_id, sleep))
            config.environment("sleepy")
        algorithm = config.build_algo()
        torch.set_num_threads(threads)
        while not stopwatch.done:
            stopwatch.lap(algorithm.train()["num_env_steps_sampled_lifetime"])
        algorithm.stop()
    finally:
        ray.shutdown()


def _start_private_ray(runners: int) -> None:
    # Even with the dashboard and usage statistics off, Ray starts an API server whose usage module asks the
    # cloud providers' metadata addresses where it runs. No setting stops that, and training needs no server.
    with mock.patch("ray._private.node.Node.start_api_server"):
        ray.init(address="local", num_cpus=runners, num_gpus=0, resources={"TPU": 0}, include_dashboard=False)


def _configure(workload: Workload, runners: int) -> PPOConfig:
    config = (
        PPOConfig()
        .environment(workload.env_id)
        .env_runners(
            num_env_runners=runners,
            num_envs_per_env_runner=workload.envs_each(runners),
            gym_env_vectorize_mode="vector_entry_point" if workload.native_vector else "sync",
        )
        .training(
            train_batch_size_per_learner=workload.steps_per_update,
            minibatch_size=workload.minibatch_size,
            num_epochs=workload.epochs,
            use_kl_loss=False,
            lambda_=0.95,
            grad_clip=0.5,
        )
        .rl_module(
            model_config=DefaultModelConfig(
                fcnet_hiddens=list(HIDDEN), fcnet_activation="tanh", vf_share_layers=False
            )
        )
        .debugging(seed=0)
    )
    if workload.multi_agent:
        register_env("particles", lambda _: ParallelPettingZooEnv(make_parallel(workload.env_id)))
        config.environment("particles")
        config.multi_agent(policies={"shared"}, policy_mapping_fn=lambda *_, **__: "shared")
    return config
