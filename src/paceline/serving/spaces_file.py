"""The spaces file: what a simulator's agents see and do."""

import json
import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import gymnasium

from paceline.config import Config
from paceline.config.files import read_text
from paceline.envs.agents import joint_state
from paceline.envs.facts import Facts
from paceline.envs.stacking import stacked_layout
from paceline.errors import InputError, suggest
from paceline.experience.recorder import SOLO_AGENT
from paceline.sampling.mapping import look_up
from paceline.spaces import Codec, Layout, describe_space, parse_space
from paceline.spaces.codec import Space, leaves

_PAIR = ("observation", "action")
_EXAMPLE = '{"observation": {"type": "Box", "shape": [4]}, "action": {"type": "Discrete", "n": 2}}'


@dataclass(frozen=True)
class Spaces:
    layouts: dict[str, Layout]
    """By agent key."""
    keyed: bool
    """False if one pair of spaces is every agent's."""
    state: Codec | None

    @staticmethod
    def of(source: str | os.PathLike[str] | Mapping[str, Any]) -> "Spaces":
        """From a file, or from what it would hold. There, a Gymnasium space may stand for a description."""
        if not isinstance(source, str | os.PathLike):
            return _parse(source)
        text = read_text(source)
        try:
            return _parse(json.loads(text, object_pairs_hook=_without_repeats))
        except json.JSONDecodeError as error:
            raise InputError(
                f"{source} is not JSON. {error.msg}: line {error.lineno}, column {error.colno}."
            ) from None
        except (ValueError, RecursionError) as error:
            raise InputError(f"{source}: {error}") from None

    def to_data(self) -> dict[str, Any]:
        pairs = {key: json.loads(layout.description) for key, layout in self.layouts.items()}
        state = {"state": describe_space(self.state.space)} if self.state else {}
        return ({"agents": pairs} if self.keyed else pairs[SOLO_AGENT]) | state

    def layout_of(self, agent: str) -> Layout:
        layout = look_up(self.layouts, agent if self.keyed else SOLO_AGENT)
        if layout is None:
            raise InputError(
                f"The spaces file has no key for the agent {agent!r}.{suggest(agent, self.layouts)}"
            )
        return layout

    def facts(self, config: Config) -> Facts:
        """The agents of the roster, else the keys and those that the policy map names."""
        several = self.keyed or bool(config.roster)
        agents = config.roster or (*self.layouts, *(config.policy_map if several else ()))
        layouts = {agent: self.layout_of(agent) for agent in agents}
        if config.frame_stack > 1:
            layouts = {agent: stacked_layout(each, config.frame_stack) for agent, each in layouts.items()}
        if config.agent_identity and not config.roster:
            raise InputError("agent_identity needs the setting roster, a list of all agents.")
        return Facts(layouts, several, config.roster, self._state_size(config, layouts))

    def _state_size(self, config: Config, layouts: Mapping[str, Layout]) -> int:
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
    for key in (key for key in keys if keys.count(key) > 1):
        raise InputError(f"The key {key!r} is given twice.")
    return dict(pairs)


def _parse(data: Any) -> Spaces:
    if not isinstance(data, Mapping) or not data.keys() - {"state"}:
        raise InputError(f"The spaces must be an object such as {_EXAMPLE}.")
    data, state = dict(data), None
    if "state" in data:
        space = _space(data.pop("state"), "state")
        state = Codec(space, "state", [(path, leaf, False) for path, leaf in leaves(space, "state")])
    if any(key in _PAIR or _is_space(each) for key, each in data.items()):
        return Spaces({SOLO_AGENT: _layout(data, "")}, False, state)
    agents = data["agents"] if data.keys() == {"agents"} else data
    if not isinstance(agents, Mapping) or not agents or not all(isinstance(key, str) for key in agents):
        raise InputError(f'agents must be an object such as {{"bot": {_EXAMPLE}}}.')
    return Spaces({key: _layout(each, f"{key}.") for key, each in agents.items()}, True, state)


def _layout(data: Any, prefix: str) -> Layout:
    if not isinstance(data, Mapping):
        raise InputError(f"{prefix[:-1]} must be an object such as {_EXAMPLE}.")
    for key in data.keys() - set(_PAIR):
        raise InputError(f"There is no key {prefix + str(key)!r}.{suggest(key, _PAIR)}")
    for key in (key for key in _PAIR if key not in data):
        raise InputError(f"{prefix}{key} is missing.")
    return Layout.of(*(_space(data[key], prefix + key) for key in _PAIR))


def _is_space(data: Any) -> bool:
    return isinstance(data, gymnasium.Space) or (isinstance(data, Mapping) and "type" in data)


def _space(data: Any, where: str) -> Space:
    return data if isinstance(data, gymnasium.Space) else parse_space(data, where)
