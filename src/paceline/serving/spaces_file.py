"""The spaces file: the observation and action spaces of a simulator's agents."""

import json
import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import gymnasium

from paceline.config import Config
from paceline.config.files import read_text
from paceline.envs import EnvInfo, joint_state
from paceline.envs.steps import SOLO_AGENT
from paceline.errors import InputError, suggest
from paceline.rollout.policy_set import look_up
from paceline.spaces import (
    Codec,
    Layout,
    ObservationOptions,
    Space,
    describe_space,
    leaves,
    parse_space,
    stacked_layout,
    with_critic_keys,
)
from paceline.training.memory import check_spaces_fit

_PAIR = ("observation", "action")
_EXAMPLE = '{"observation": {"type": "Box", "shape": [4]}, "action": {"type": "Discrete", "n": 2}}'


@dataclass(frozen=True)
class Spaces:
    layouts: dict[str, Layout]
    """By agent key."""
    keyed: bool
    """False if all agents share one pair of spaces."""
    state: Codec | None

    @staticmethod
    def of(spaces: str | os.PathLike[str] | Mapping[str, Any], config: Config) -> "Spaces":
        """Read a file, or its content as a dict, in which a Gymnasium space may replace a description."""
        if not isinstance(spaces, str | os.PathLike):
            return _parse(spaces, config)
        text = read_text(spaces)
        try:
            return _parse(json.loads(text, object_pairs_hook=_without_repeats), config)
        except json.JSONDecodeError as error:
            raise InputError(
                f"{spaces} is not JSON. {error.msg}: line {error.lineno}, column {error.colno}."
            ) from None
        except (ValueError, RecursionError) as error:
            raise InputError(f"{spaces}: {error}") from None

    def to_data(self) -> dict[str, Any]:
        pairs = {key: layout.described_spaces() for key, layout in self.layouts.items()}
        for key, layout in self.layouts.items():
            if layout.critic:
                pairs[key]["observation"] = describe_space(layout.critic.space)
        state = {"state": describe_space(self.state.space)} if self.state else {}
        return ({"agents": pairs} if self.keyed else pairs[SOLO_AGENT]) | state

    def layout_of(self, agent: str) -> Layout:
        layout = look_up(self.layouts, agent if self.keyed else SOLO_AGENT)
        if layout is None:
            raise InputError(
                f"The spaces file has no key for the agent {agent!r}.{suggest(agent, self.layouts)}"
            )
        return layout

    def env_info(self, config: Config) -> EnvInfo:
        """Describe the simulator. Its agents are the roster, else the file's keys and `policy_map`'s."""
        several = self.keyed or bool(config.roster)
        agents = config.roster or (*self.layouts, *(config.policy_map if several else ()))
        layouts = {agent: self.layout_of(agent) for agent in agents}
        if config.frame_stack > 1:
            layouts = {agent: stacked_layout(layout, config.frame_stack) for agent, layout in layouts.items()}
        return EnvInfo(layouts, several, config.roster, self._state_size(config, layouts), batched=True)

    def _state_size(self, config: Config, layouts: Mapping[str, Layout]) -> int:
        """Return the width of the global state that the critic gets, or 0 without MAPPO."""
        if config.algo != "mappo":
            return 0
        if self.state:
            return self.state.width
        codecs = {agent: layouts[agent].observation for agent in config.roster}
        if not codecs or any(codec.images for codec in codecs.values()):
            raise InputError(
                'mappo needs a global state. Describe it under "state" in the spaces file. Or, unless they '
                "are images, set roster to all agents, so that their observations are joined."
            )
        return len(joint_state(codecs, {}))


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    keys = [key for key, _ in pairs]
    if repeated := [key for key in keys if keys.count(key) > 1]:
        raise InputError(f"The key {repeated[0]!r} is given twice.")
    return dict(pairs)


def _parse(data: Any, config: Config) -> Spaces:
    if not isinstance(data, Mapping) or not data.keys() - {"state"}:
        raise InputError(f"The spaces must be an object such as {_EXAMPLE}.")
    data = dict(data)
    state = None
    if "state" in data:
        space = _space(data.pop("state"), "state")
        state = Codec(space, "state", [(path, leaf, False) for path, leaf in leaves(space, "state")])
    if any(key in _PAIR or _is_space(entry) for key, entry in data.items()):
        return Spaces({SOLO_AGENT: _layout(data, "", config)}, False, state)
    agents = data["agents"] if data.keys() == {"agents"} else data
    if not isinstance(agents, Mapping) or not agents or not all(isinstance(key, str) for key in agents):
        raise InputError(f'agents must be an object such as {{"bot": {_EXAMPLE}}}.')
    return Spaces({key: _layout(entry, f"{key}.", config) for key, entry in agents.items()}, True, state)


def _layout(data: Any, prefix: str, config: Config) -> Layout:
    if not isinstance(data, Mapping):
        raise InputError(f"{prefix[:-1]} must be an object such as {_EXAMPLE}.")
    if unknown := [key for key in data if key not in _PAIR]:
        raise InputError(f"There is no key {prefix + str(unknown[0])!r}.{suggest(unknown[0], _PAIR)}")
    if missing := [key for key in _PAIR if key not in data]:
        raise InputError(f"{prefix}{missing[0]} is missing.")
    observation, action = (_space(data[key], prefix + key) for key in _PAIR)
    check_spaces_fit(config, observation, action)
    options = ObservationOptions(config.drop_keys, config.max_entities)
    return with_critic_keys(Layout.of(observation, action, options), config.critic_keys)


def _is_space(data: Any) -> bool:
    return isinstance(data, gymnasium.Space) or (isinstance(data, Mapping) and "type" in data)


def _space(data: Any, where: str) -> Space:
    return data if isinstance(data, gymnasium.Space) else parse_space(data, where)
