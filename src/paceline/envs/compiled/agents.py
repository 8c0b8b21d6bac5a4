"""Compiled environments with several agents. They are PettingZoo environments, and need that package."""

import copy
from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
from gymnasium import spaces

from paceline.envs.compiled.declaration import Declaration, Form, as_terminated
from paceline.envs.compiled.single import Simulation
from paceline.errors import InputError, import_extra
from paceline.spaces import MASK_KEY, Array, Space

if TYPE_CHECKING:
    from builtins import object as AECEnv
    from builtins import object as ParallelEnv
else:
    _pettingzoo = import_extra("pettingzoo", "multiagent", "A compiled environment with several agents")
    AECEnv, ParallelEnv = _pettingzoo.AECEnv, _pettingzoo.ParallelEnv


class _Agents(Simulation):
    metadata: Any = {"render_modes": []}  # noqa: RUF012 - PettingZoo's attribute
    possible_agents: list[str]
    single_observation_space: Space
    single_action_space: Space
    _form: Form

    def observation_space(self, agent: str) -> Space:
        """Return an agent's observation space.

        Args:
            agent: Its name.
        """
        return self._spaces[agent][0]

    def action_space(self, agent: str) -> Space:
        """Return an agent's action space.

        Args:
            agent: Its name.
        """
        return self._spaces[agent][1]

    def state(self) -> Array:
        """Return what `global_state` writes."""
        return self._global_state()

    def close(self) -> None:
        """Release what your `render` method opened."""

    @cached_property
    def _spaces(self) -> dict[str, tuple[Space, Space]]:
        """Each agent's own copies of the two spaces, so that they can be seeded separately."""
        pair = self.single_observation_space, self.single_action_space
        return {agent: copy.deepcopy(pair) for agent in self.possible_agents}

    def _declare(self) -> Declaration:
        names = "possible_agents", "single_observation_space", "single_action_space"
        values: Any = (getattr(self, name, None) for name in names)
        declaration = Declaration.of(self, self._form, *values)
        for name in ("observation_space", "action_space"):
            method = getattr(self, name)
            shared = getattr(self, f"single_{name}")
            if getattr(method, "__func__", None) is getattr(_Agents, name):
                continue
            if not callable(method) or any(method(agent) != shared for agent in declaration.agents):
                raise InputError(
                    f"{declaration.name} has its own {name}, which does not return single_{name} for every "
                    "agent. All agents of a compiled environment have the same spaces, so remove it."
                )
        return declaration

    def _start(self, seed: int | None, options: Mapping[str, Any] | None) -> None:
        # PettingZoo's API tests require that this one meaningless option is accepted.
        super()._start(seed, None if options == {"options": 1} else options)

    def _play(self, actions: Any) -> tuple[dict[str, float], dict[str, bool], dict[str, bool]]:
        """Advance, and return the rewards, terminations and truncations."""
        agents = self.possible_agents
        rewards = np.zeros(len(self.possible_agents))
        terminated = bool(as_terminated(self._advance(actions, rewards) or False))
        by_agent = dict(zip(agents, rewards.tolist(), strict=True))
        return by_agent, dict.fromkeys(agents, terminated), dict.fromkeys(agents, self._out_of_time())

    def _infos(self) -> dict[str, Any]:
        infos = {agent: self._info(index) for index, agent in enumerate(self.possible_agents)}
        for info in infos.values():
            if MASK_KEY in info:
                pieces = np.split(info[MASK_KEY], self._declaration.layout.action.first_logits[1:])
                info[MASK_KEY] = _mask_by_part(self.single_action_space, iter(pieces))
        return infos


def _mask_by_part(space: Space, pieces: Iterator[Array]) -> Any:
    """A mask in the form that `space.sample` takes, from a piece for each of its discrete columns."""
    if isinstance(space, spaces.Dict):
        return {key: _mask_by_part(part, pieces) for key, part in space.items()}
    if isinstance(space, spaces.Tuple | spaces.MultiDiscrete):
        count = len(space) if isinstance(space, spaces.Tuple) else len(space.nvec)
        return tuple(_mask_by_part(space[index], pieces) for index in range(count))
    if isinstance(space, spaces.MultiBinary):  # Paceline reads two entries for each bit.
        return np.concatenate([next(pieces) for _ in np.ndindex(space.shape)])
    return next(pieces) if isinstance(space, spaces.Discrete) else None


class CompiledParallelEnv(_Agents, ParallelEnv):
    """A `CompiledEnv` for agents that act together. It is a PettingZoo Parallel environment.

    Set `possible_agents`, and the `single_observation_space` and `single_action_space` that they all have.
    In the functions an agent is its index in `possible_agents`. All agents play until the episode ends.

    - `advance(state, params, actions, rewards, rng)` reads `actions[agent]`, writes `rewards[agent]`, and
      returns whether the episode has terminated.
    - `observe_agent` and the optional `action_mask` take `(state, params, agent, out)`.

    Args:
        render_mode: For your own `render` method.
        **params: Numbers and arrays, as for `CompiledEnv`.
    """

    _form = Form.PARALLEL

    def reset(self, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, Any]:
        """Begin an episode, and return each agent's observation and info.

        Args:
            seed: The seed of the episode's random numbers.
            options: Parameters to replace for this episode.
        """
        self._start(seed, options)
        self.agents = list(self.possible_agents)
        return self._observations(), self._infos()

    def step(self, actions: Mapping[str, Any]) -> tuple[Any, ...]:
        """Run `advance` in Python, and return observations, rewards, terminations, truncations and infos.

        Args:
            actions: An action for each agent.
        """
        if missing := [agent for agent in self.possible_agents if agent not in actions]:
            raise InputError(f"There is no action for the agent {missing[0]!r}.")
        rewards, *endings = self._play(self._flat_actions([actions[agent] for agent in self.possible_agents]))
        if any(any(flags.values()) for flags in endings):
            self.agents = []
        return self._observations(), rewards, *endings, self._infos()

    def _observations(self) -> dict[str, Any]:
        return {agent: self._observation(index) for index, agent in enumerate(self.possible_agents)}


class CompiledAECEnv(_Agents, AECEnv):
    """A `CompiledEnv` for agents that act in turn. It is a PettingZoo AEC environment.

    It is declared as a `CompiledParallelEnv` is, and `time_limit` counts moves. Two functions differ:

    - `turn(state, params)` returns the index of the agent that moves next.
    - `advance(state, params, action, rewards, rng)` plays that agent's action, writes `rewards[agent]` for
      any agents, and returns whether the episode has terminated.

    Args:
        render_mode: For your own `render` method.
        **params: Numbers and arrays, as for `CompiledEnv`.
    """

    _form = Form.TURNS

    def reset(self, seed: int | None = None, options: dict[str, Any] | None = None) -> None:
        """Begin an episode.

        Args:
            seed: The seed of the episode's random numbers.
            options: Parameters to replace for this episode.
        """
        self._start(seed, options)
        self.agents = list(self.possible_agents)
        self.rewards, self._cumulative_rewards = (dict.fromkeys(self.agents, 0.0) for _ in range(2))
        self.terminations, self.truncations = (dict.fromkeys(self.agents, False) for _ in range(2))
        self.infos = self._infos()
        self._select()

    def step(self, action: Any) -> None:
        """Run `advance` in Python for the selected agent.

        Args:
            action: Its action, or None once the episode has ended.
        """
        mover = self.agent_selection
        if self.terminations[mover] or self.truncations[mover]:
            self._was_dead_step(action)  # type: ignore[attr-defined]
            return
        self.rewards, self.terminations, self.truncations = self._play(self._flat_actions([action])[0])
        self._cumulative_rewards[mover] = 0.0
        for agent, reward in self.rewards.items():
            self._cumulative_rewards[agent] += reward
        self.infos = self._infos()
        self._select()

    def observe(self, agent: str) -> Any:
        """Return what `observe_agent` writes.

        Args:
            agent: The agent's name.
        """
        return self._observation(self.possible_agents.index(agent))

    def _select(self) -> None:
        index = self._declaration.functions["turn"](self.current_state, self.params)
        if 0 <= index < len(self.possible_agents):
            self.agent_selection = self.possible_agents[index]
        elif not any([*self.terminations.values(), *self.truncations.values()]):
            raise InputError(f"turn returned {index}, which is not the index of an agent.")
