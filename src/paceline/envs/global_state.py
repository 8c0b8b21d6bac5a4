"""The global state that MAPPO's critic sees: the environment's own, or one made of observations."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from paceline.envs.adapter import StepError
from paceline.envs.steps import RETIRED, Steps
from paceline.envs.values import layers_of, outermost_method
from paceline.errors import InputError
from paceline.spaces import Array, Codec

STATE_KEY = "state"


def joint_state(codecs: Mapping[str, Codec], seen: Mapping[str, Array]) -> Array:
    """A global state made of the agents' observations: for each its numbers and a 1, or zeros if absent."""
    if not codecs or any(codec.images for codec in codecs.values()):
        raise InputError(
            "mappo needs the environment's state(), or else observations that are not images "
            "and a list of all agents: possible_agents, or the setting roster."
        )
    blocks = [
        np.append(seen[agent], 1) if agent in seen else np.zeros(each.numbers + 1)
        for agent, each in codecs.items()
    ]
    return np.concatenate(blocks, dtype=np.float32)


def state_size(env: Any) -> int:
    """The size of the environment's `state()`, or 0 if it has none."""
    try:
        state = env.state()
    except NotImplementedError:
        return 0
    except AttributeError as error:
        # PettingZoo's own `state` reads `metadata` for the message of its NotImplementedError.
        if error.name in ("state", "metadata") and any(error.obj is each for each in layers_of(env)):
            return 0
        raise InputError(f"state() raised {error!r}.") from error
    except TypeError:
        # Many environments, like PettingZoo's tutorial, hide the method behind an attribute of that name.
        if callable(getattr(getattr(env, "unwrapped", env), "state", None)):
            raise
        return 0
    return 0 if state is None else len(flattened(state))


def state_method(env: Any) -> Callable[[], Any] | None:
    """A single-agent environment's `state`, if that is a method. In classic control it is an array."""
    method = outermost_method(env, "state")
    try:
        return method if method and method() is not None else None
    except NotImplementedError:
        return None


class SoloStates:
    """Flattens single-agent environments' states. The first decides if there are any, and their size."""

    def __init__(self) -> None:
        self._size: int | None = None

    def read(self, value: Any, env: int) -> Array | None:
        if self._size is None:
            try:
                self._size = len(flattened(value))
            except InputError:  # There is none, or `state` means something else there, such as "running".
                self._size = 0
        if not self._size:
            return None
        if value is None:
            raise StepError(
                f"The state is missing, which the first reset gave in state() or info[{STATE_KEY!r}]", env
            )
        try:
            state = flattened(value)
        except InputError as error:
            raise StepError(error, env) from None
        if len(state) != self._size:
            raise StepError(f"The state has {len(state)} numbers, but had {self._size} before", env)
        return state

    def write(self, steps: Steps, values: Iterable[Any]) -> None:
        """`values` has a state for each event."""
        for event, value in zip(steps.events[: steps.count], values, strict=True):
            env = int(event["env"])
            if event["status"] != RETIRED and (state := self.read(value, env)) is not None:
                steps.set_state(env, state)


def states_in_infos(steps: Steps) -> list[Any]:
    return [steps.infos.get(event, {}).get(STATE_KEY) for event in range(steps.count)]


def flattened(state: Any) -> Array:
    if isinstance(state, Mapping | tuple) and len(state):
        parts = state.values() if isinstance(state, Mapping) else state
        return np.concatenate([flattened(part) for part in parts])
    return Codec.as_numbers(state, "state()").astype(np.float32).ravel()
