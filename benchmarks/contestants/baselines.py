"""What Stable-Baselines3 and SBX share: the environments, the constructor and the training loop."""

from functools import partial

import gymnasium
import numpy as np
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecEnv

from benchmarks.stopwatch import Stopwatch
from benchmarks.workloads import HIDDEN, SAC_RANDOM_STEPS, SAC_REPLAY_SIZE, Workload


def learn(
    ppo: type,
    activation: object,
    workload: Workload,
    stopwatch: Stopwatch,
    subprocesses: bool,
    policy: str = "MlpPolicy",
    **network: object,
) -> None:
    envs = _make_envs(workload, subprocesses)
    model = ppo(
        policy,
        envs,
        n_steps=workload.rollout_steps,
        batch_size=workload.minibatch_size,
        n_epochs=workload.epochs,
        policy_kwargs={
            "net_arch": {"pi": list(HIDDEN), "vf": list(HIDDEN)},
            "activation_fn": activation,
            **network,
        },
        device="cpu",
        seed=0,
    )
    _time(model, workload, stopwatch)
    envs.close()


def learn_sac(sac: type, workload: Workload, stopwatch: Stopwatch, train_freq: int = 1) -> None:
    """It takes `train_freq` gradient steps after each `train_freq` steps."""
    model = sac(
        "MlpPolicy",
        _make_envs(workload, subprocesses=False),
        batch_size=workload.minibatch_size,
        learning_starts=SAC_RANDOM_STEPS,
        buffer_size=SAC_REPLAY_SIZE,
        train_freq=train_freq,
        gradient_steps=train_freq,
        policy_kwargs={"net_arch": list(workload.sac_hidden)},
        device="cpu",
        seed=0,
    )
    _time(model, workload, stopwatch)


def _time(model: BaseAlgorithm, workload: Workload, stopwatch: Stopwatch) -> None:
    model.set_logger(Logger(folder=None, output_formats=[]))
    while not stopwatch.done:
        model.learn(workload.steps_per_update, reset_num_timesteps=False)
        stopwatch.lap(model.num_timesteps)


def _make_envs(workload: Workload, subprocesses: bool) -> VecEnv:
    if workload.native_vector:
        return _NativeVecEnv(workload)
    makers = [partial(gymnasium.make, workload.env_id)] * workload.num_envs
    return SubprocVecEnv(makers, start_method="fork") if subprocesses else DummyVecEnv(makers)


class _NativeVecEnv(VecEnv):
    """The thinnest adapter from a Gymnasium vector environment, which these libraries do not accept.

    It is good for timing only: it passes on the step that resets an environment as an ordinary step, and
    does not report truncation. Both save the peer time.
    """

    def __init__(self, workload: Workload) -> None:
        envs = gymnasium.make_vec(workload.env_id, workload.num_envs, "vector_entry_point")
        self._envs = envs
        self._infos = [{} for _ in range(envs.num_envs)]
        super().__init__(envs.num_envs, envs.single_observation_space, envs.single_action_space)

    def reset(self) -> np.ndarray:
        return self._envs.reset(seed=0)[0]

    def step_async(self, actions: np.ndarray) -> None:
        self._actions = actions

    def step_wait(self) -> tuple:
        observations, rewards, terminated, truncated, _ = self._envs.step(self._actions)
        return observations, rewards, terminated | truncated, self._infos

    def close(self) -> None:
        self._envs.close()

    def get_attr(self, attr_name: str, indices: object = None) -> list:
        return [getattr(self._envs, attr_name)] * self.num_envs

    def _unsupported(self, *args: object, **kwargs: object) -> None:
        raise NotImplementedError

    set_attr = env_method = env_is_wrapped = _unsupported
