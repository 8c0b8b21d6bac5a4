"""Measure the return of random play, which `tasks.py` records for each task."""

from functools import partial

import gymnasium

import paceline
from benchmarks.tasks import Task


def random_play(task: Task, episodes: int) -> paceline.Evaluation:
    env = partial(_without_mission, task.env) if task.env.startswith("MiniGrid") else task.env
    return paceline.evaluate(
        "random", env, episodes, env_args=task.env_args, horizon=task.horizon, opponent=task.opponent
    )


def _without_mission(name: str) -> gymnasium.Env:
    return gymnasium.wrappers.FilterObservation(gymnasium.make(f"minigrid:{name}"), ["direction", "image"])
