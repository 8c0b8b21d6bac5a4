"""Tiny environments whose observations hold a list of entities, and text that no policy can read."""

import gymnasium
import numpy as np
from gymnasium import spaces
from pettingzoo import ParallelEnv

import paceline

ENTITY = spaces.Box(0, 99, (2,))


def space_of(stack=False):
    return spaces.Dict(foes=spaces.Sequence(ENTITY, stack=stack), name=spaces.Text(9), own=spaces.Box(0, 99))


def foes_at(step):
    """As many entities as the step's number, modulo 4."""
    return np.float32([[step, index] for index in range(step % 4)]).reshape(-1, 2)


def seen_at(step, stack=False):
    return {
        "foes": foes_at(step) if stack else tuple(foes_at(step)),
        "name": "orc",
        "own": np.float32([step]),
    }


class Foes(gymnasium.Env):
    """Five steps, which each pay the action."""

    def __init__(self, stack=False):
        self.observation_space, self.action_space, self.stack = space_of(stack), spaces.Discrete(2), stack

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        return seen_at(0, self.stack), {}

    def step(self, action):
        self.steps += 1
        return seen_at(self.steps, self.stack), float(action), False, self.steps == 5, {}


class FoesSource(paceline.Source):
    def __init__(self):
        super().__init__(2, space_of(), spaces.Discrete(2))
        self.steps, self.ready = np.zeros(2, int), set()

    def reset(self, envs, seeds, options):
        self.steps[envs] = 0
        self.ready |= set(envs.tolist())

    def send(self, envs, actions):
        self.steps[envs] += 1
        self.ready |= set(envs.tolist())

    def receive(self):
        envs, self.ready = sorted(self.ready), set()
        steps = self.steps[envs]
        return self.report(envs, {"foes": list(map(foes_at, steps)), "own": steps}, truncated=steps == 5)


class FoesTeam(ParallelEnv):
    possible_agents = ("bot_0", "bot_1")

    def observation_space(self, agent):
        return space_of()

    def action_space(self, agent):
        return spaces.Discrete(2)

    def reset(self, seed=None, options=None):
        self.agents, self.steps = list(self.possible_agents), 0
        return dict.fromkeys(self.agents, seen_at(0)), {}

    def step(self, actions):
        self.steps += 1
        over = self.steps == 5
        self.agents = [] if over else self.agents
        return dict.fromkeys(actions, seen_at(self.steps)), actions, {}, dict.fromkeys(actions, over), {}
