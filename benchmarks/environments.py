"""Environments that a contestant cannot make from an id."""

import time

import gymnasium


def make_sleepy(env_id: str, seconds: float) -> gymnasium.Env:
    """An environment that waits in every step, like a simulator that runs elsewhere."""
    return gymnasium.wrappers.TransformReward(
        gymnasium.make(env_id), lambda reward: time.sleep(seconds) or reward
    )


def make_parallel(env_id: str):
    """Make a PettingZoo parallel environment. PettingZoo is imported here since most peers lack it."""
    import mpe2  # noqa: F401 (registers the particle environments)
    import pettingzoo

    return pettingzoo.make("parallel", env_id)
