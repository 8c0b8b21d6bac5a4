"""The pair of spaces that an agent or a policy has."""

import json
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

from paceline.spaces.actions import ActionCodec
from paceline.spaces.codec import Space
from paceline.spaces.description import describe_space, parse_space
from paceline.spaces.observations import ObservationCodec


@dataclass(frozen=True, repr=False)
class Layout:
    """An observation space and an action space, with their codecs. Equal spaces give equal layouts."""

    description: str
    observation: ObservationCodec = field(compare=False)
    action: ActionCodec = field(compare=False)

    @staticmethod
    def of(observation_space: Space, action_space: Space) -> "Layout":
        observation, action = ObservationCodec(observation_space), ActionCodec(action_space)
        data = {"observation": describe_space(observation_space), "action": describe_space(action_space)}
        return Layout(json.dumps(data), observation, action)

    @staticmethod
    @lru_cache(maxsize=64)
    def parse(description: str) -> "Layout":
        data = json.loads(description)
        return Layout.of(
            parse_space(data["observation"], "observation"), parse_space(data["action"], "action")
        )

    def fits(self, other: "Layout") -> bool:
        """Whether a policy of one layout can act in the other: only observations' bounds may differ."""
        return self._signature() == other._signature()

    def _signature(self) -> Any:
        codec = self.observation
        parts = [(part.path, part.shape, part.image) for part in codec.parts]
        return parts, codec.categories.tolist(), codec.starts.tolist(), json.loads(self.description)["action"]

    def __reduce__(self) -> Any:
        # A layout is pickled with every rollout, and its description is much cheaper than its spaces.
        return Layout.parse, (self.description,)

    def __repr__(self) -> str:
        return f"observations {self.observation.space} and actions {self.action.space}"
