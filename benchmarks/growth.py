"""Check that time and memory per step stay flat as a run grows.

The first table trains with ten times the environments, the rollout length or the agents. Its environments
cost next to nothing or are compiled, so the figures are Paceline's own. Memory is what Python and NumPy hold
at their peak beyond what they held before training, per row of a batch. The second table follows the
resident memory of the trainer and its workers through a long run of CartPole-v1.
"""

import argparse
import tracemalloc
from functools import partial

import gymnasium
import numpy as np
import psutil

from benchmarks import options, report

_SHAPES = {
    "one agent": (16, 128, 0),
    "10x environments": (160, 128, 0),
    "10x rollout": (16, 1280, 0),
    "4 agents": (4, 128, 4),
    "10x agents": (4, 128, 40),
    "paceline/CartPole-v1": (64, 128, 0, "paceline/CartPole-v1"),
    "paceline/CartPole-v1, 10x environments": (640, 128, 0, "paceline/CartPole-v1"),
}
_UPDATES = 6
_OBSERVATION_SPACE, _ACTION_SPACE = gymnasium.spaces.Box(-1, 1, (16,)), gymnasium.spaces.Discrete(4)
_OBSERVATION = np.linspace(-1, 1, 16, dtype=np.float32)


class _Idle(gymnasium.Env):
    observation_space, action_space = _OBSERVATION_SPACE, _ACTION_SPACE

    def reset(self, *, seed=None, options=None):
        self.left = 100
        return _OBSERVATION, {}

    def step(self, action):
        self.left -= 1
        return _OBSERVATION, action, False, not self.left, {}


class _IdleAgents:
    def __init__(self, agents: int) -> None:
        self.agents = self.possible_agents = [f"agent_{index}" for index in range(agents)]
        self.observation_space, self.action_space = lambda _: _OBSERVATION_SPACE, lambda _: _ACTION_SPACE
        self._observations = dict.fromkeys(self.agents, _OBSERVATION)

    def reset(self, seed=None, options=None):
        self.left = 100
        return self._observations, {}

    def step(self, actions):
        self.left -= 1
        return self._observations, actions, {}, dict.fromkeys(actions, not self.left), {}

    def close(self) -> None:
        pass


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_parts(parser, "shapes", "long-run")
    parser.add_argument("--steps", default="10M", help="length of the long run (%(default)s)")


def run(args: argparse.Namespace) -> list[dict]:
    shapes = _compare_shapes() if "shapes" in args.parts else []
    return shapes + (_follow_memory(args.steps) if "long-run" in args.parts else [])


def _compare_shapes() -> list[dict]:
    shapes = [{"shape": name} | _cost_per_row(*shape) for name, shape in _SHAPES.items()]
    rows = [
        [each["shape"], f"{each['rows']:,}", f"{each['us']:.2f}", f"{each['bytes']:,.0f}"] for each in shapes
    ]
    report.print_table("Cost per row.", ["shape", "rows a batch", "microseconds", "bytes"], rows)
    return shapes


def _follow_memory(steps: str) -> list[dict]:
    samples = _long_run(steps)
    rows = [[f"{each['env_steps']:,}", f"{each['resident_mb']:.0f}"] for each in samples]
    report.print_table("A long run with two process workers.", ["steps", "resident MB"], rows)
    return samples


def _train(env: object, on_update, **settings: object) -> None:
    import paceline

    watcher = type("Watcher", (paceline.Callback,), {"on_update": lambda _, __, metrics: on_update(metrics)})
    with paceline.Trainer(env, paceline.Config(**settings), callbacks=[watcher()]) as trainer:
        trainer.train()


def _cost_per_row(num_envs: int, rollout_steps: int, agents: int, env: object = _Idle) -> dict:
    env, steps = partial(_IdleAgents, agents) if agents else env, num_envs * rollout_steps
    settings = {"num_envs": num_envs, "rollout_steps": rollout_steps, "steps": _UPDATES * steps}
    train = partial(_train, env, workers=0, minibatch_size=256, epochs=4, **settings)
    lines, rows = [], steps * max(agents, 1)
    train(lines.append)
    tracemalloc.start()
    train(lambda _: None)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return {
        "rows": rows,
        "us": 1e6 * steps / rows / report.median(lines[1:], "steps_per_s"),
        "bytes": peak / rows,
    }


def _long_run(steps: str) -> list[dict]:
    samples, trainer = [], psutil.Process()

    def sample(metrics: dict) -> None:
        if metrics["env_steps"] >= 1_000_000 * (len(samples) + 1):
            resident = sum(each.memory_info().rss for each in (trainer, *trainer.children(recursive=True)))
            samples.append({"env_steps": metrics["env_steps"], "resident_mb": resident / 1e6})

    _train("CartPole-v1", sample, steps=steps, workers=2, num_envs=64, minibatch_size=2048, epochs=4)
    return samples
