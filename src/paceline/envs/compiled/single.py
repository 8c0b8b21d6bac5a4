"""`CompiledEnv`, and its base class, which runs the functions in Python for the multi-agent forms too."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import gymnasium
import numpy as np
from gymnasium.utils import seeding

from paceline.envs.compiled.arguments import Params, Rng, as_params, with_options
from paceline.envs.compiled.declaration import SWAPPED, Declaration, Form, as_terminated, is_swapped
from paceline.envs.steps import SOLO_AGENT
from paceline.errors import EnvError, InputError
from paceline.spaces import MASK_KEY, Array


class Simulation:
    state_dtype: Any = None
    time_limit: int | None = None
    info_names: Sequence[str] = ()
    params: Params
    """The parameters, with the options of the latest reset."""

    def __init__(self, render_mode: str | None = None, **params: Any) -> None:
        self.render_mode = render_mode
        self.params = self._own_params = as_params(params)

    def _declare(self) -> Declaration:
        raise NotImplementedError

    @cached_property
    def _declaration(self) -> Declaration:
        """The declaration, read at its first use, since a subclass may set its spaces after `__init__`."""
        return declaration_of(self)

    def _start(self, seed: int | None, options: Mapping[str, Any] | None) -> None:
        declaration = self._declaration
        self.params = with_options(self._own_params, options)
        if seed is not None or "_seeds" not in vars(self):
            self._seeds = seeding.np_random(seed)[0]
        key = self._seeds.integers(2**63) if seed is None else seed % 2**64
        self._rng = Rng(position=np.array([key, 0], np.uint64))
        self._tick = 0
        self._states = np.zeros(1, declaration.state_dtype).view(np.recarray)
        declaration.functions["start"](self.current_state, self.params, self._rng)

    @property
    def current_state(self) -> Any:
        """The record that the functions get as `state`, for rendering and debugging."""
        if "_states" not in vars(self):
            raise InputError(f"Call reset() before you use {type(self).__name__}.")
        return self._states[0]

    def _advance(self, *arguments: Any) -> Any:
        result = self._declaration.functions["advance"](
            self.current_state, self.params, *arguments, self._rng
        )
        self._tick += 1
        return result

    def _out_of_time(self) -> bool:
        return self.time_limit is not None and self._tick >= self.time_limit

    def _flat_actions(self, actions: Sequence[Any]) -> Array:
        """One row for each action, as `advance` takes them."""
        rows = np.array([self._declaration.layout.action.encode(action) for action in actions])
        return self._declaration.as_actions(rows)

    def _filled(self, role: str, dtype: Any, shape: Any, *agent: int) -> Array:
        out = np.zeros(shape, dtype)
        target = out.view(np.recarray)[()] if out.dtype.names else out
        self._declaration.functions[role](self.current_state, self.params, *agent, target)
        return out

    def _observation(self, *agent: int) -> Any:
        out = self._filled("observe", *self._declaration.observation_form, *agent)
        return {key: out[key] for key in out.dtype.names} if out.dtype.names else out

    def _info(self, *agent: int) -> dict[str, Any]:
        declaration = self._declaration
        info: dict[str, Any] = {}
        if declaration.info_names and self._tick:
            numbers = self._filled("info", np.float64, len(declaration.info_names))
            info |= zip(declaration.info_names, numbers.tolist(), strict=True)
        if "action_mask" in declaration.functions:
            mask = self._filled("action_mask", bool, declaration.layout.action.logits, *agent)
            info[MASK_KEY] = mask.astype(np.int8)
        return info

    def _global_state(self) -> Array:
        if "global_state" not in self._declaration.functions:
            raise NotImplementedError(f"{type(self).__name__} has no function global_state.")
        return self._filled("global_state", np.float32, self._declaration.state_shape)


def is_compiled(env: Any) -> bool:
    """Whether it is a compiled environment, with or without wrappers."""
    return isinstance(getattr(env, "unwrapped", env), Simulation)


def declaration_of(env: Simulation) -> Declaration:
    if "_own_params" not in vars(env):
        raise InputError(f"{type(env).__name__}.__init__ must call super().__init__(**parameters).")
    return env._declare()


def own_params(env: Simulation) -> Params:
    """The parameters that the environment was made with."""
    return env._own_params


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
