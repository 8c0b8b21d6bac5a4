"""`CompiledEnv`, the form for one agent."""

from typing import Any

import gymnasium
import numpy as np

from paceline.envs.compiled.declaration import Declaration, Form
from paceline.envs.compiled.outputs import SWAPPED, as_terminated, is_swapped
from paceline.envs.compiled.simulation import Simulation
from paceline.envs.steps import SOLO_AGENT
from paceline.errors import EnvError
from paceline.spaces import Array


class CompiledEnv(Simulation, gymnasium.Env[Any, Any]):
    """A Gymnasium environment made of plain functions, which Paceline compiles to run whole rollouts.

    Set `observation_space` (a Box, or a Dict of Boxes), `action_space` and `state_dtype`, and write three
    static methods. They may use numbers, NumPy arrays, `math` and your own helper functions.

    - `start(state, params, rng)` sets up the state, which is all zeros before.
    - `advance(state, params, action, rng)` changes the state and returns `reward, terminated`. The action is
      an integer for Discrete, and otherwise a flat array within the space's bounds.
    - `observe(state, params, out)` writes the observation into `out`, which is all zeros before.

    Three more are optional, and fill `out` in the same way: `action_mask` (True where a choice is legal),
    `global_state` (for mappo's critic, with a Box as `state_space`) and `info` (a number for each of
    `info_names`). `rng` has `random()`, `uniform(low, high)`, `normal(mean, std)` and `integers(n)`.

    Args:
        render_mode: For your own `render` method, which can read `current_state` and `params`.
        **params: Numbers and arrays, which the functions read as `params.name`. A reset's `options` replace
            those that they name, for one episode.

    Attributes:
        state_dtype: The state's fields as a NumPy record, such as `[("day", "i4"), ("stock", "f8", 3)]`.
        time_limit: The number of steps after which an episode is truncated, or None.
        info_names: The names of the numbers that `info` writes.
    """

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, Any]:
        """Begin an episode, and return its first observation and info.

        Args:
            seed: The seed of the episode's random numbers.
            options: Parameters to replace for this episode.
        """
        super().reset(seed=seed)
        self._start(seed, options)
        return self._observation(), self._info()

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        """Run `advance` in Python, and return the observation, reward, terminated, truncated and info.

        Args:
            action: A value of the action space. Box actions are clipped to their bounds.
        """
        reward, terminated = self._advance(self._flat_actions([action])[0])
        if terminated is not None and is_swapped(np.asarray(reward).dtype, np.asarray(terminated).dtype):
            raise EnvError(f"{SWAPPED}. It returned {reward}, {terminated}.")
        terminated = bool(as_terminated(terminated or False))
        return self._observation(), float(reward), terminated, self._out_of_time(), self._info()

    def state(self) -> Array:
        """Return what `global_state` writes."""
        return self._global_state()

    def _declare(self) -> Declaration:
        spaces: Any = (getattr(self, name, None) for name in ("observation_space", "action_space"))
        return Declaration.of(self, Form.SINGLE, [SOLO_AGENT], *spaces)
