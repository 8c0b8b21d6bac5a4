"""A compiled environment's functions, run by Python. All three forms are built on this."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
from gymnasium.utils import seeding

from paceline.envs.compiled.declaration import Declaration
from paceline.envs.compiled.params import Params, as_params, with_options
from paceline.envs.compiled.rng import Rng
from paceline.errors import InputError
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
        """Read at the first use, since a subclass may set its spaces after it calls `__init__`."""
        return declaration_of(self)

    def _start(self, seed: int | None, options: Mapping[str, Any] | None) -> None:
        declaration = self._declaration
        self.params = with_options(self._own_params, options)
        if seed is not None or "_seeds" not in vars(self):
            self._seeds = seeding.np_random(seed)[0]
        key = self._seeds.integers(2**63) if seed is None else seed % 2**64
        self._rng, self._tick = Rng(position=np.array([key, 0], np.uint64)), 0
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
        declaration, info = self._declaration, dict[str, Any]()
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
