"""The environments alone, on random actions drawn beforehand: the limit for any library that steps them.

Each process steps its share of the workload's environments and never waits for another, so nothing is spent
on passing observations. A workload with one environment has only the one-core figure. A trained policy
visits other states than random play does, and some simulators take longer in some states.
"""

import itertools
import multiprocessing
import time
from collections.abc import Iterator

import gymnasium

from benchmarks.environments import make_parallel
from benchmarks.stopwatch import Stopwatch
from benchmarks.workloads import Workload

_ACTIONS = 251  # drawn for each environment, and then used in a cycle
_LAP_S = 0.2


def train(workload: Workload, stopwatch: Stopwatch, *, processes: int) -> None:
    counts = multiprocessing.RawArray("q", processes)
    workers = [
        multiprocessing.Process(target=_work, args=(workload, counts, index), daemon=True)
        for index in range(processes)
    ]
    for worker in workers:
        worker.start()
    while not stopwatch.done:
        time.sleep(_LAP_S)
        if not all(worker.is_alive() for worker in workers):
            raise RuntimeError("A process that steps environments died.")
        if all(counts):
            stopwatch.lap(sum(counts))
    for worker in workers:
        worker.kill()


def _work(workload: Workload, counts, index: int) -> None:
    share = max(workload.num_envs // len(counts), 1)
    if workload.native_vector:
        players = [_play_vector(gymnasium.make_vec(workload.env_id, share, "vector_entry_point"))]
    elif workload.multi_agent:
        players = [_play_parallel(make_parallel(workload.env_id)) for _ in range(share)]
    else:
        players = [_play_single(gymnasium.make(workload.env_id)) for _ in range(share)]
    for _ in zip(*players, strict=True):
        counts[index] += share


def _random_actions(space: gymnasium.Space) -> Iterator:
    return itertools.cycle([space.sample() for _ in range(_ACTIONS)])


def _play_single(env: gymnasium.Env) -> Iterator[None]:
    env.reset()
    for action in _random_actions(env.action_space):
        _, _, terminated, truncated, _ = env.step(action)
        if terminated or truncated:
            env.reset()
        yield


def _play_vector(envs: gymnasium.vector.VectorEnv) -> Iterator[None]:
    envs.reset()
    for actions in _random_actions(envs.action_space):
        envs.step(actions)
        yield


def _play_parallel(env) -> Iterator[None]:
    env.reset()
    space = gymnasium.spaces.Dict({agent: env.action_space(agent) for agent in env.agents})
    for actions in _random_actions(space):
        env.step(actions)
        if not env.agents:
            env.reset()
        yield
