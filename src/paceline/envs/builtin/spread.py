"""Cooperative navigation (Lowe et al., 2017), with the constants of MPE2's simple_spread."""

import math
from typing import Any

import numpy as np
from gymnasium.spaces import Box, Discrete

from paceline.envs.compiled.agents import CompiledParallelEnv

SECONDS = 0.1
DAMPING = 0.25
THRUST = 5.0
RADIUS = 0.15
CONTACT_FORCE, CONTACT_MARGIN = 100.0, 0.001
DIRECTIONS = np.array([[0, 0], [-1, 0], [1, 0], [0, -1], [0, 1]])


def distance(first: Any, second: Any) -> float:
    return math.sqrt((first[0] - second[0]) ** 2 + (first[1] - second[1]) ** 2)


def repulsion(apart: float) -> float:
    """The force between two agents: a softplus of their overlap."""
    overlap = (2 * RADIUS - apart) / CONTACT_MARGIN
    if overlap < -40:
        return 0.0
    return CONTACT_FORCE * CONTACT_MARGIN * (max(overlap, 0.0) + math.log1p(math.exp(-abs(overlap))))


def write_view(state: Any, agent: int, out: Any) -> None:
    """Own velocity and position, then the landmarks and the other agents, relative. Messages stay 0."""
    positions = state["positions"]
    agents = len(state["positions"])
    for axis in range(2):
        own = positions[agent, axis]
        out[axis] = state["velocities"][agent, axis]
        out[2 + axis] = own
        for landmark in range(agents):
            out[4 + 2 * landmark + axis] = state["landmarks"][landmark, axis] - own
        for slot in range(agents - 1):
            other = slot if slot < agent else slot + 1
            out[4 + 2 * (agents + slot) + axis] = positions[other, axis] - own


class Spread(CompiledParallelEnv):
    """N agents should cover N landmarks without colliding. Each stays, or pushes one of four ways."""

    def __init__(
        self, N: int = 3, local_ratio: float = 0.5, max_cycles: int = 25, render_mode: str | None = None
    ) -> None:
        super().__init__(render_mode, local_ratio=local_ratio)
        self.possible_agents = [f"agent_{index}" for index in range(N)]
        self.time_limit = max_cycles
        self.state_dtype = [(name, "f8", (N, 2)) for name in ("positions", "velocities", "landmarks")]
        self.single_observation_space = Box(-np.inf, np.inf, (6 * N,))
        self.single_action_space = Discrete(5)
        self.state_space = Box(-np.inf, np.inf, (6 * N * N,))

    @staticmethod
    def start(state: Any, params: Any, rng: Any) -> None:
        for index in range(len(state["positions"])):
            for axis in range(2):
                state["positions"][index, axis] = rng.uniform(-1, 1)
                state["landmarks"][index, axis] = rng.uniform(-1, 1)

    @staticmethod
    def advance(state: Any, params: Any, actions: Any, rewards: Any, rng: Any) -> bool:
        positions = state["positions"]
        velocities = state["velocities"]
        agents = len(actions)
        forces = np.empty((agents, 2))
        for agent in range(agents):
            for axis in range(2):
                forces[agent, axis] = THRUST * DIRECTIONS[actions[agent], axis]
            for other in range(agent):
                apart = distance(positions[agent], positions[other])
                for axis in range(2):
                    force = repulsion(apart) * (positions[agent, axis] - positions[other, axis]) / apart
                    forces[agent, axis] += force
                    forces[other, axis] -= force
        for agent in range(agents):
            for axis in range(2):
                positions[agent, axis] += SECONDS * velocities[agent, axis]
                velocities[agent, axis] *= 1 - DAMPING
                velocities[agent, axis] += SECONDS * forces[agent, axis]

        uncovered = 0.0
        for landmark in range(agents):
            nearest = math.inf
            for agent in range(agents):
                nearest = min(nearest, distance(positions[agent], state["landmarks"][landmark]))
            uncovered += nearest
        for agent in range(agents):
            collisions = 0
            for other in range(agents):
                if other != agent and distance(positions[agent], positions[other]) < 2 * RADIUS:
                    collisions += 1
            rewards[agent] = -(1 - params.local_ratio) * uncovered - params.local_ratio * collisions
        return False

    @staticmethod
    def observe_agent(state: Any, params: Any, agent: int, out: Any) -> None:
        write_view(state, agent, out)

    @staticmethod
    def global_state(state: Any, params: Any, out: Any) -> None:
        agents = len(state["positions"])
        for agent in range(agents):
            write_view(state, agent, out[6 * agents * agent :])
