"""Prints a hash of what each kind of small run learns: `python scripts/weight_hashes.py [KIND...]`.

Run it before and after a change that should not alter training. Hashes compare only on one processor model
and one set of libraries. It uses only the public interface, so `PYTHONPATH` can point it at another checkout.
"""

import hashlib
import sys

import gymnasium
import numpy as np
from gymnasium import spaces

import paceline

HEATER = "examples/water_heater.py:WaterHeater"
SPREAD, FOUR = "paceline/Spread-v0", "paceline/ConnectFour-v0"


class Scene(gymnasium.Env):
    """Random observations of a space, with a reward that depends on the action."""

    def __init__(self, observation_space, action_space):
        self.observation_space, self.action_space = observation_space, action_space

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.observation_space.seed(int(self.np_random.integers(2**31)))
        self.time = 0
        return self.observation_space.sample(), {}

    def step(self, action):
        self.time += 1
        reward = float(spaces.flatten(self.action_space, action)[0])
        return self.observation_space.sample(), reward, False, self.time == 30, {}


def board():
    parts = {"tiles": spaces.Box(0, 3, (4, 4), np.int8), "secret": spaces.Box(-1, 1, (2,))}
    return Scene(spaces.Dict(parts), spaces.Dict(gear=spaces.Discrete(3), steer=spaces.Box(-1, 1, (2,))))


def lists():
    return Scene(spaces.Dict(foes=spaces.Sequence(spaces.Box(-1, 1, (2,)))), spaces.MultiDiscrete([2, 3]))


def camera():
    return Scene(spaces.Box(0, 255, (36, 36, 1), np.uint8), spaces.Discrete(2))


def trained(env, *policies, init_from=None, **settings):
    config = paceline.Config(**{"steps": 4096, "workers": 0, "threads": 1} | settings)
    with paceline.Trainer(env, config, init_from=init_from) as trainer:
        trainer.train()
    return [trainer.policy(name) for name in policies or [None]]


def clone():
    config = paceline.Config(steps=2048, threads=1)
    return paceline.imitate("CartPole-v1", config, teacher=lambda seen: int(seen[3] > 0)).policy


def learner():
    env = gymnasium.make("CartPole-v1")
    config = paceline.Config(steps=2048, threads=1)
    with (
        paceline.Learner(env.observation_space, env.action_space, config, update_steps=512) as learning,
        paceline.Sampler("CartPole-v1", learning.policy(), num_envs=4, seed=0) as sampler,
    ):
        for _ in range(4):
            for segment in sampler.collect(steps=128):
                learning.receive(segment)
            learning.apply(learning.update())
            sampler.set_policy(learning.policy())
        return [learning.policy()]


KINDS = {
    "discrete": lambda: trained("CartPole-v1"),
    "continuous": lambda: trained("Pendulum-v1", frame_stack=2, schedules={"clip_range": "0:0.3,4k:0.1"}),
    "sparse": lambda: trained("MountainCarContinuous-v0", steps=8192),
    "workers": lambda: trained("paceline/CartPole-v1", workers=2, worker_kind="thread", threads=2),
    "gru": lambda: trained("paceline/CartPole-v1", recurrent="gru"),
    "lstm": lambda: trained("paceline/Pendulum-v1", recurrent="lstm", layer_norm=True, activation="elu"),
    "board": lambda: trained(board, grid="conv", critic_keys="secret"),
    "lists": lambda: trained(lists, max_entities=64),
    "mappo": lambda: trained(SPREAD, algo="mappo", agent_identity=True),
    "league": lambda: trained(FOUR, self_play=True, pool_every=2),
    "cost limit": lambda: trained(HEATER, cost_limit=200),
    "clone": lambda: [clone()],
    "from a clone": lambda: trained("CartPole-v1", init_from=clone()),
    "learner": learner,
    "torch": lambda: trained("Pendulum-v1", backend="torch", device="cpu", steps=1024),
    "images": lambda: trained(camera, device="cpu", steps=512),
}


def digest(policies):
    result = hashlib.sha256()
    for snapshot in (policy.snapshot for policy in policies):
        statistics = snapshot.observation_statistics, snapshot.state_statistics, snapshot.return_statistics
        moments = [moment for each in statistics for moment in (each.mean, each.variance)]
        for array in [*(weight for _, weight in sorted(snapshot.weights.items())), *moments]:
            result.update(np.asarray(array).tobytes())
    return result.hexdigest()[:16]


if __name__ == "__main__":
    for kind in sys.argv[1:] or KINDS:
        print(f"{digest(KINDS[kind]())}  {kind}", flush=True)
