"""rejax on gymnax, which compiles the environments and the learner together with JAX.

Its evaluation is left out, and its normalisers stay off. XLA has a thread for each core that the process may
use, so `cores` limits those: one environment and minibatches of 64 rows are too small to share. `generator`
is JAX's kind of random numbers, and "rbg" trains about a tenth faster than its default.
"""

import gymnax
import jax
import psutil
from rejax import PPO, SAC

from benchmarks.stopwatch import Stopwatch
from benchmarks.workloads import HIDDEN, SAC_RANDOM_STEPS, Workload

_SAC_REPLAY_SIZE = 4096  # Its time for a step grows with its buffer, so it gets a small one.


class _OneFlag:
    """rejax expects one flag for the end of an episode, and gymnax 1.1 gives two."""

    def __init__(self, env) -> None:
        self._env, self.default_params, self.reset = env, env.default_params, env.reset
        self.observation_space, self.action_space = env.observation_space, env.action_space

    def step(self, key, state, action, params):
        observation, state, reward, terminated, truncated, info = self._env.step(key, state, action, params)
        return observation, state, reward, terminated | truncated, info


def _ppo(workload: Workload, env: _OneFlag, params: object) -> tuple:
    ppo = PPO.create(
        env=env,
        env_params=params,
        num_envs=workload.num_envs,
        num_steps=workload.rollout_steps,
        num_minibatches=workload.steps_per_update // workload.minibatch_size,
        num_epochs=workload.epochs,
        agent_kwargs={"hidden_layer_sizes": HIDDEN, "activation": "tanh"},
    )
    # As a closure, its hyperparameters are constants that XLA can fold.
    return ppo, lambda state: ppo.train_iteration(state)


def _sac(workload: Workload, env: _OneFlag, params: object) -> tuple:
    sac = SAC.create(
        env=env,
        env_params=params,
        num_envs=workload.num_envs,
        batch_size=workload.minibatch_size,
        fill_buffer=SAC_RANDOM_STEPS,
        buffer_size=_SAC_REPLAY_SIZE,
        hidden_layer_sizes=workload.sac_hidden,
    )

    def iterations(state):
        return jax.lax.fori_loop(
            0, workload.rollout_steps, lambda _, state: sac.train_iteration(state), state
        )

    return sac, iterations


def train(workload: Workload, stopwatch: Stopwatch, *, cores: int, generator: str) -> None:
    process = psutil.Process()
    if hasattr(process, "cpu_affinity"):
        process.cpu_affinity(process.cpu_affinity()[:cores])
    env, params = gymnax.make(workload.env_id)
    algorithm, iteration = (_sac if workload.sac_hidden else _ppo)(workload, _OneFlag(env), params)
    update = jax.jit(iteration)
    # The first update changes the types in the state, so the second, before the first lap, compiles again.
    state = update(update(algorithm.init_state(jax.random.key(0, impl=generator))))
    steps = 0
    while not stopwatch.done:
        following = update(state)  # queued before the wait, so that XLA never waits for Python
        jax.block_until_ready(state)
        steps += workload.steps_per_update
        stopwatch.lap(steps)
        state = following
