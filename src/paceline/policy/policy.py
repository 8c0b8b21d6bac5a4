"""A trained policy, as the program that ships it uses it."""

import math
import os
from typing import Any

import numpy as np

from paceline.errors import InputError, suggest
from paceline.experience.exchange import Request, Response
from paceline.policy.backend import Network
from paceline.policy.requests import RequestForm
from paceline.policy.snapshot import Snapshot
from paceline.spaces import MASK_KEY, Array, Codec, ObservationCodec
from paceline.spaces.codec import Space, assemble


class Policy:
    """Raw observations in, the environment's actions out. It never changes, and threads can share it."""

    def __init__(self, network: Network) -> None:
        self._network = network
        self._architecture = network.snapshot.architecture
        self._layout = self._architecture.layout
        self._form = RequestForm(self._architecture)
        self.memory_size = network.memory_size

    @property
    def snapshot(self) -> Snapshot:
        return self._network.snapshot

    @property
    def version(self) -> int:
        return self.snapshot.version

    @property
    def observation_space(self) -> Space:
        return self._layout.observation.space

    @property
    def action_space(self) -> Space:
        return self._layout.action.space

    def act(
        self,
        observation: Any,
        deterministic: bool = True,
        *,
        action_mask: Any = None,
        agent: str | None = None,
    ) -> Any:
        """The action for one observation. `agent` is needed if the policy was trained with identities."""
        self._refuse_memory("act")
        return self.step(observation, None, deterministic, action_mask=action_mask, agent=agent)[0]

    def step(
        self,
        observation: Any,
        memory: Array | None,
        deterministic: bool = True,
        *,
        action_mask: Any = None,
        agent: str | None = None,
    ) -> tuple[Any, Array | None]:
        """The action and the next recurrent state. Pass None as `memory` at the start of an episode."""
        request = self.request(observation, memory, deterministic, action_mask=action_mask, agent=agent)
        response, codec = self._network.decide(request), self._layout.action
        action = codec.unstack(codec.read_batch(response.actions))[0]
        return action, None if response.memory is None else response.memory[0]

    def value(self, observation: Any, *, state: Any = None, agent: str | None = None) -> float:
        """The expected return in reward units. A MAPPO critic also needs `state` and `agent`."""
        self._refuse_memory("value")
        return self._value(observation, None, state, agent)[0]

    def episode(self, agent: str | None = None) -> "PolicyEpisode":
        """An object that acts for one agent in one episode, and carries its memory and earlier frames."""
        return PolicyEpisode(self, agent)

    def request(
        self,
        observation: Any,
        memory: Array | None = None,
        deterministic: bool = True,
        *,
        action_mask: Any = None,
        agent: str | None = None,
    ) -> Request:
        """One observation as a checked request, for `decide` or for an inference server's client."""
        request = self._unmasked(observation, memory, agent, self._architecture.actor_identity)
        mask = self._layout.observation.mask_in(observation) if action_mask is None else action_mask
        if mask is not None:
            request.masks = self._layout.action.check_masks(
                self._layout.action.encode_masks(mask)[np.newaxis]
            )
        elif self.snapshot.masked:
            raise InputError("This policy was trained with action masks. Pass action_mask, True where legal.")
        request.deterministic[0] = deterministic
        return request

    def decide(self, request: Request) -> Response:
        """Act on many rows at once: a policy is an Actor."""
        return self._network.decide(self._form.checked(request))

    def _value(
        self, observation: Any, memory: Array | None, state: Any, agent: str | None
    ) -> tuple[float, Any]:
        size = self._architecture.state_size
        states = _vector(() if state is None or not size else state, size, "The global state (state=)")
        request = self._unmasked(observation, memory, agent, bool(self._architecture.roster))
        predictions, memory = self._network.predictions(request, states)
        return float(self.snapshot._reward_units(predictions)[0]), memory

    def _unmasked(
        self, observation: Any, memory: Array | None, agent: str | None, identified: bool
    ) -> Request:
        roster = self._architecture.roster
        if identified and agent not in roster:
            raise InputError(
                f"This policy needs agent= from its roster, not {agent!r}.{suggest(agent, roster)}"
            )
        try:
            row = self._layout.observation.encode(observation)
        except InputError as error:
            if (frames := self._architecture.frame_stack) == 1:
                raise
            raise InputError(
                f"{error} The policy sees {frames} frames, which policy.episode() stacks."
            ) from None
        return Request(
            observations=row[np.newaxis],
            masks=np.ones((1, self._layout.action.logits), bool),
            memory=_vector(
                np.zeros(self.memory_size) if memory is None else memory, self.memory_size, "memory"
            ),
            keys=np.frombuffer(bytearray(os.urandom(8)), np.uint64),
            deterministic=np.ones(1, bool),
            identities=np.array([roster.index(agent) if identified else 0], np.int64),
        )

    def _refuse_memory(self, method: str) -> None:
        if self.memory_size:
            raise InputError(
                f"This policy is recurrent. Call policy.episode() at each reset, and {method}() on that."
            )

    def __repr__(self) -> str:
        return f"<Policy version {self.version} for {self._layout}>"


class PolicyEpisode:
    """One agent's way through one episode. Make a new one at each reset."""

    def __init__(self, policy: Policy, agent: str | None) -> None:
        self._policy, self._agent = policy, agent
        self._actor_memory: Array | None = None
        self._critic_memory: Array | None = None
        self._actor_frames: list[Any] = []
        self._critic_frames: list[Any] = []

    def act(self, observation: Any, deterministic: bool = True, *, action_mask: Any = None) -> Any:
        """The action for the episode's next observation."""
        observation, frames = self._stacked(observation, self._actor_frames)
        action, self._actor_memory = self._policy.step(
            observation, self._actor_memory, deterministic, action_mask=action_mask, agent=self._agent
        )
        self._actor_frames = frames
        return action

    def value(self, observation: Any, *, state: Any = None) -> float:
        """The value of the episode's next observation. The critic has its own memory: call it every step."""
        observation, frames = self._stacked(observation, self._critic_frames)
        value, self._critic_memory = self._policy._value(observation, self._critic_memory, state, self._agent)
        self._critic_frames = frames
        return value

    def _stacked(self, observation: Any, earlier: list[Any]) -> tuple[Any, list[Any]]:
        policy = self._policy
        return stack_frames(
            policy._layout.observation, policy._architecture.frame_stack, observation, earlier
        )


def stack_frames(
    codec: ObservationCodec, count: int, observation: Any, earlier: list[Any]
) -> tuple[Any, list[Any]]:
    """What the policy sees, and the frames to keep if it accepts that."""
    if count == 1:
        return observation, []
    frame = {}
    for part in codec.parts:
        leaf = codec.as_numbers(codec.find(observation, part.path), "observation").copy()
        lone = leaf.size == 1 == math.prod(part.shape[1:])
        frame[part.path] = leaf.reshape(part.shape[1:]) if lone else leaf
    frames = [*earlier[1:], frame] if earlier else [frame] * count
    stacked = assemble(codec.space, {path: [each[path] for each in frames] for path in frame}.get)
    return stacked | {MASK_KEY: codec.mask_in(observation)} if codec.has_mask else stacked, frames


def _vector(values: Any, size: int, name: str) -> Array:
    vector = np.array(Codec.as_numbers(values, name), np.float32).reshape(1, -1)
    if vector.size != size or not np.isfinite(vector).all():
        raise InputError(f"{name} must be {size} finite numbers, but has {np.isfinite(vector).sum()}.")
    return vector
