"""The pair of spaces that an agent or a policy has."""

import json
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from typing import Any

from paceline.errors import InputError
from paceline.spaces.actions import ActionCodec
from paceline.spaces.codec import Part, Space
from paceline.spaces.description import describe_space, parse_space
from paceline.spaces.observations import (
    DEFAULT_OPTIONS,
    CriticCodec,
    ObservationCodec,
    ObservationOptions,
    key_typo,
    keys_of,
)

_ROLES = ("observation", "action")
LARGEST_STATE = 2**16


@dataclass(frozen=True, repr=False)
class Layout:
    """An observation space and an action space, with their codecs. Equal spaces give equal layouts."""

    description: str
    observation: ObservationCodec = field(compare=False)
    action: ActionCodec = field(compare=False)
    dropped: tuple[str, ...] = field(default=(), compare=False)
    """The keys of the environment's observations that `observation` leaves out."""
    critic: CriticCodec | None = field(default=None, compare=False)
    """The codec of the dropped keys that the critic reads. A recorded row has them after the observation."""

    @property
    def goals(self) -> list[Part]:
        """The observation's achieved and desired goal, if it has both in one shape."""
        parts = {part.path: part for part in self.observation.parts if not part.capacity}
        found = [parts[key,] for key in ("achieved_goal", "desired_goal") if (key,) in parts]
        return found if len(found) == 2 and found[0].shape == found[1].shape else []

    @staticmethod
    def of(
        observation_space: Space, action_space: Space, options: ObservationOptions = DEFAULT_OPTIONS
    ) -> "Layout":
        keys = list(keys_of(observation_space))
        dropped = tuple(key for key in keys if key in options.drop_keys)
        try:
            return Layout.of_reduced(options.apply(observation_space), action_space, dropped)
        except InputError as error:
            if typo := key_typo("drop_keys", options.drop_keys, keys):
                raise InputError(f"{typo} {error}") from None
            if dropped:
                raise InputError(f"{error} drop_keys leaves out {', '.join(map(repr, dropped))}.") from None
            raise

    @staticmethod
    def of_reduced(
        observation_space: Space,
        action_space: Space,
        dropped: tuple[str, ...],
        critic: CriticCodec | None = None,
    ) -> "Layout":
        """Like `of`, for an observation space that the options have already been applied to."""
        observation, action = ObservationCodec(observation_space), ActionCodec(action_space)
        data: dict[str, Any] = {
            "observation": describe_space(observation_space),
            "action": describe_space(action_space),
        }
        if dropped:
            data["dropped"] = dropped
        if critic:
            data["critic"] = {"observation": describe_space(critic.space), "keys": critic.keys}
        return Layout(json.dumps(data), observation, action, dropped, critic)

    @staticmethod
    @lru_cache(maxsize=64)
    def parse(description: str) -> "Layout":
        data = json.loads(description)
        observation, action = (parse_space(data[role], role) for role in _ROLES)
        critic = None
        if "critic" in data:
            whole = parse_space(data["critic"]["observation"], "observation")
            critic = CriticCodec(whole, tuple(data["critic"]["keys"]))
        return Layout.of_reduced(observation, action, tuple(data.get("dropped", ())), critic)

    def with_codes(self, coded: tuple[int, ...]) -> "Layout":
        """An equal layout that requires these parts of the observation to be whole and within bounds."""
        if coded == self.observation.coded:
            return self
        return replace(self, observation=ObservationCodec(self.observation.space, coded))

    @property
    def row_width(self) -> int:
        """The width of a recorded observation, including the critic's keys."""
        return self.observation.width + (self.critic.width if self.critic else 0)

    @property
    def critic_features(self) -> int:
        return self.critic.features if self.critic else 0

    def described_spaces(self) -> dict[str, Any]:
        """The two spaces, as the spaces file and the protocol give them."""
        data = json.loads(self.description)
        return {role: data[role] for role in _ROLES}

    def fits(self, other: "Layout") -> bool:
        """Whether a policy of one layout can act in the other: observations' bounds and names may differ."""
        return self == other or (self._signature() == other._signature() and not self.reordering(other))

    @cached_property
    def unnamed(self) -> str:
        """The description without the numbers' names. It is equal for agents of one kind."""
        return json.dumps(json.loads(self.description, object_hook=_without_names))

    def reordering(self, other: "Layout") -> str:
        """A sentence for an error, if the other layout has this policy's named numbers in another order."""
        for own_codec, codec in ((self.observation, other.observation), (self.action, other.action)):
            others = {part.path: part.names for part in codec.parts}
            for part in own_codec.parts:
                count = min(len(part.names), len(others.get(part.path, ())))  # One may have more frames.
                own, given = part.names[-count:], others.get(part.path, ())[-count:]
                if count and own != given and set(own) == set(given):
                    return f" The policy needs the order {', '.join(own):.200}, not {', '.join(given):.200}."
        return ""

    def mismatch_hint(self, other: "Layout") -> str:
        """A sentence for an error, if this policy has another limit on lists, or another order of names."""
        for own, given in zip(self.observation.sequences, other.observation.sequences, strict=False):
            if own.capacity != given.capacity:
                return f" The policy needs max_entities {own.capacity}, not {given.capacity}."
        return self.reordering(other)

    def _signature(self) -> Any:
        codec = self.observation
        parts: list[Any] = [(part.path, part.shape, part.image) for part in codec.parts]
        parts += [(part.path, part.entity_shape, part.capacity) for part in codec.sequences]
        action = json.loads(self.unnamed)["action"]
        return parts, codec.categories.tolist(), codec.starts.tolist(), action

    def __reduce__(self) -> Any:
        # A layout is pickled with every rollout, and its description is much cheaper than its spaces.
        return _unpickled, (self.description, self.observation.coded)

    def __repr__(self) -> str:
        return f"observations {self.observation.space} and actions {self.action.space}"


def _without_names(data: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in data.items() if key != "names" or not isinstance(value, list)}


@lru_cache(maxsize=64)
def _unpickled(description: str, coded: tuple[int, ...]) -> Layout:
    return Layout.parse(description).with_codes(coded)


@lru_cache(maxsize=64)
def with_critic_keys(layout: Layout, keys: tuple[str, ...]) -> Layout:
    """The layout with these keys moved to the critic. A key that the observation lacks is ignored."""
    whole = layout.observation.space
    found = tuple(key for key in keys_of(whole) if key in keys)
    if not found:
        return layout
    critic = CriticCodec(whole, found)
    shown = ObservationOptions(found).apply(whole)
    if critic.features > LARGEST_STATE:
        raise InputError(
            f"critic_keys holds {critic.features:,} numbers, and the critic takes at most {LARGEST_STATE:,}."
        )
    if len(critic.parts) >= len(layout.observation.parts):
        raise InputError("critic_keys names the whole observation, and leaves the actor nothing to see.")
    return Layout.of_reduced(shown, layout.action.space, (*layout.dropped, *found), critic)


def options_of(layouts: Iterable[Layout]) -> ObservationOptions:
    """The options under which an environment has these layouts, such as those of trained policies."""
    keys: list[str] = []
    capacities: list[int] = []
    for layout in layouts:
        keys += layout.dropped
        capacities += [part.capacity for part in layout.observation.sequences]
    return ObservationOptions(
        tuple(dict.fromkeys(keys)), max(capacities, default=DEFAULT_OPTIONS.max_entities)
    )


def unknown_key(config: Any, layouts: Iterable[Layout]) -> str | None:
    """A message about a key in `drop_keys` or `critic_keys` that none of the observations had, or None."""
    known = [key for layout in layouts for key in (*layout.dropped, *keys_of(layout.observation.space))]
    return key_typo("drop_keys", config.drop_keys, known) or key_typo(
        "critic_keys", config.critic_keys, known
    )
