"""The global state that MAPPO's critic sees: the environment's own, or one made of observations."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from paceline.errors import InputError, logger
from paceline.spaces import Array, Codec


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
        if error.name not in (None, "state", "metadata"):
            logger.warning(f"state() raised {error!r}, so the critic sees the agents' observations instead.")
        return 0
    except TypeError:
        # Many environments, like PettingZoo's tutorial, hide the method behind an attribute of that name.
        if callable(getattr(getattr(env, "unwrapped", env), "state", None)):
            raise
        return 0
    return 0 if state is None else len(flattened(state))


def flattened(state: Any) -> Array:
    if isinstance(state, Mapping | tuple) and len(state):
        parts = state.values() if isinstance(state, Mapping) else state
        return np.concatenate([flattened(part) for part in parts])
    return Codec.as_numbers(state, "state()").astype(np.float32).ravel()
