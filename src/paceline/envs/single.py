"""Gymnasium environments, stepped one after the other."""

import copy
from collections.abc import Callable, Iterable, Sequence
from itertools import chain
from typing import Any

import gymnasium
import numpy as np

from paceline.envs.adapter import Adapter, EnvInfo, StepError
from paceline.envs.introspection import FOREIGN_BATCH, outermost_method, registered_time_limit, state_method
from paceline.envs.leases import note_second_copy
from paceline.envs.results import (
    TRAINING_KEY,
    SoloStates,
    as_reward,
    as_status,
    read_info,
    states_in_infos,
    unpack,
)
from paceline.envs.steps import ACT, SUCCESS_KEY, Steps
from paceline.errors import InputError
from paceline.spaces import MASK_KEY, Array, Layout, ObservationOptions

STEP_RESULT = "observation, reward, terminated, truncated, info"
_NUMPY_FALSE = np.False_


class GymnasiumAdapter(Adapter):
    """Steps separate single-agent environments in a Python loop."""

    def __init__(self, envs: Sequence[Any], options: ObservationOptions) -> None:
        self._set_spaces(len(envs), envs[0].observation_space, envs[0].action_space, options)
        for env in envs[1:]:
            layout = Layout.of(env.observation_space, env.action_space, options)
            if not layout.fits(self.layout):
                raise InputError(f"The environments' spaces differ: one has {self.layout}, another {layout}.")
        self._envs = list(envs)
        self._mask_methods = [outermost_method(env, "action_masks") for env in envs]
        # Only for the defaults: a wrapper may make episodes longer, so the environment's flags end them.
        limits = {registered_time_limit(getattr(env, "spec", None)) for env in envs}
        time_limit = None if None in limits else max(limit or 0 for limit in limits)
        self.info = EnvInfo(time_limit=time_limit, restartable=True)
        self._states = SoloStates()
        self._state_methods: dict[int, Callable[[], Any] | None] = {}
        self._resets: dict[int, tuple[int, dict[str, Any] | None]] = {}
        self._sent: Iterable[tuple[int, Any]] = ()
        # A Discrete action stays a NumPy integer, as from `sample`, which `Discrete.contains` checks faster.
        self._discrete = isinstance(envs[0].action_space, gymnasium.spaces.Discrete)

        # The usual step is a plain array, which is copied straight to its row.
        codec = self.layout.observation
        plain = isinstance(codec.space, gymnasium.spaces.Box) and not any(self._mask_methods)
        self._plain_shape = codec.space.shape if plain and codec.space.shape else None
        self._plain_dtypes = {np.dtype(np.uint8)} if codec.images else {np.dtype(t) for t in "?bBhHiIlLqQefd"}
        self._targets = list(codec.parts[0].view(self._steps.observations))
        # A memoryview stores one number in a third of the time that an array takes.
        self._columns = [column.data for column in (self._steps.env, self._steps.reward, self._steps.status)]

    def reset(self, envs: Array, seeds: Array, options: dict[str, Any] | None) -> None:
        self._sent = ()  # Actions are left over only after an error, which abandoned their episodes.
        for env, seed in zip(envs.tolist(), seeds.tolist(), strict=True):
            self._resets[env] = seed, options

    def send(self, envs: Array, actions: Any) -> None:
        actions = actions if self._discrete else self.layout.action.unstack(actions)
        sent = zip(envs.tolist(), actions)  # noqa: B905 - a hot path
        self._sent = chain(self._sent, sent) if self._sent else sent  # Each policy sends its own.

    def receive(self) -> Steps:
        steps = self._steps
        envs = self._envs
        targets = self._targets
        shape = self._plain_shape
        env_column, rewards, statuses = self._columns
        dtypes = self._plain_dtypes
        steps.clear()
        sent = self._sent
        self._sent = ()
        event = 0
        for index, action in sent:
            result = envs[index].step(action)
            self.progress += 1
            env_column[event] = index
            try:
                observation, rewards[event], terminated, truncated, info = result
                if (terminated is False or terminated is _NUMPY_FALSE) and (
                    truncated is False or truncated is _NUMPY_FALSE
                ):
                    statuses[event] = ACT
                else:
                    statuses[event] = as_status(terminated, truncated)
                plain = observation.shape == shape and observation.dtype in dtypes
                if (
                    plain
                    and info
                    and (steps.keeps_infos or MASK_KEY in info or TRAINING_KEY in info or SUCCESS_KEY in info)
                ):
                    read_info(steps, event, self.layout, None, info)
            except Exception:  # `_read` handles anything unusual, or raises a clear error.
                plain = False
            if plain:
                targets[event][...] = observation
            else:
                self._read(event, index, result, "step")
            event += 1
        while self._resets:
            index = next(iter(self._resets))
            seed, options = self._resets.pop(index)
            try:
                result = envs[index].reset(seed=self._reset_seed(index, seed), **reset_keywords(options))
            except Exception as error:
                if isinstance(error, TypeError) and "reset() got an unexpected keyword" in str(error):
                    problem = f"reset() must take the keywords seed and options ({error})"
                    raise self._fault(problem, index) from None
                if 0 < index == self.progress:  # A first reset, which may connect to a simulator.
                    note_second_copy(error)
                raise
            self.progress += 1
            env_column[event] = index
            self._read(event, index, result, "reset")
            event += 1
        steps.count = event
        if self.options.state:
            self._states.write(steps, map(self._state, env_column[:event], states_in_infos(steps)))
        return steps

    def _state(self, index: int, in_info: Any) -> Any:
        if index not in self._state_methods:  # Only after a reset can it be called.
            self._state_methods[index] = state_method(self._envs[index])
        method = self._state_methods[index]
        return method() if method else in_info

    def _read(self, event: int, index: int, result: Any, method: str) -> None:
        steps = self._steps
        codec = self.layout.observation
        try:
            if method == "reset":
                observation, info = unpack(result, method, "observation, info")
                reward = terminated = truncated = False
            else:
                observation, reward, terminated, truncated, info = unpack(result, method, STEP_RESULT)
            steps.reward[event] = reward if isinstance(reward, int | float) else as_reward(reward)
            steps.status[event] = (
                ACT if terminated is truncated is False else as_status(terminated, truncated)
            )
            codec.write(observation, steps.observations[event])
            mask = codec.mask_in(observation)
            ask = self._mask_methods[index]
            if mask is None and ask and steps.status[event] == ACT:
                mask = ask()
            if type(info) is not dict or info or mask is not None or steps.keeps_infos:
                read_info(self._steps, event, self.layout, mask, info)
        except InputError as error:
            raise self._fault(str(error), index) from None

    def _fault(self, problem: str, index: int) -> StepError:
        env = self._envs[index]
        if hasattr(getattr(env, "unwrapped", env), "num_envs"):  # Isaac Lab's batches look like single envs.
            problem = f"{problem.removesuffix('.')}. It has num_envs, as a batch has. {FOREIGN_BATCH}"
        return StepError(problem, index)


def reset_keywords(options: dict[str, Any] | None) -> dict[str, Any]:
    """The keywords for `reset`, with a copy of the options, since some environments change them."""
    return {} if options is None else {"options": copy.deepcopy(options)}
