"""A trained policy, for use in the user's own program."""

import os
import threading
from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np

from paceline.errors import InputError, suggest
from paceline.policy.actor import Request, RequestForm, Response
from paceline.policy.backend import Network
from paceline.policy.metadata import PolicyMetadata, write_policy_file
from paceline.policy.quick_actor import QuickActor
from paceline.policy.snapshot import Snapshot
from paceline.policy.temperature import as_temperature, decide_at
from paceline.spaces import Array, Codec, ObservationCodec, Space, is_list, stack_frames


class Policy:
    """Maps raw observations to the environment's actions. It is immutable and thread-safe.

    Get one from `paceline.load`, or from the `policy` method of a trainer, learner or server. It can be
    pickled and copied.

    Attributes:
        memory_size: The width of the recurrent state, or 0 if the policy is not recurrent.
        deterministic: Whether it takes its most likely actions by default, as training's last measurement
            chose. Otherwise it samples them.
    """

    def __init__(self, network: Network, metadata: PolicyMetadata | None = None) -> None:
        self._network, self._metadata = network, metadata
        self._architecture = network.snapshot.architecture
        self._layout = self._architecture.layout
        self._form = RequestForm(self._architecture)
        self.memory_size = network.memory_size
        self.deterministic = not network.snapshot.stochastic
        codec = self._layout.observation
        is_quick = hasattr(network, "bind") and not (codec.images or codec.sequences)
        self._local = threading.local() if is_quick else None

    @property
    def snapshot(self) -> Snapshot:
        """The weights and the normalisation statistics."""
        return self._network.snapshot

    @property
    def version(self) -> int:
        """The number of updates that the weights have had."""
        return self.snapshot.version

    @property
    def observation_space(self) -> Space:
        """The observation space. With frame stacking, that of the stacked frames."""
        return self._layout.observation.space

    @property
    def action_space(self) -> Space:
        """The action space."""
        return self._layout.action.space

    def act(
        self,
        observation: Any,
        deterministic: bool | None = None,
        *,
        action_mask: Any = None,
        agent: str | None = None,
        temperature: float | None = None,
    ) -> Any:
        """Return the action for one observation.

        Args:
            observation: A value of the observation space.
            deterministic: Take the most likely action. If False, sample one. Default: `Policy.deterministic`.
            action_mask: True for each legal choice. Defaults to the observation's `action_mask` entry.
                Required if the policy was trained with masks.
            agent: The agent's name in the roster. Required if the actor was trained with agent identities.
            temperature: If given, it overrides `deterministic`: 0 takes the most likely action, 1 samples as
                in training, and more plays worse.

        Raises:
            InputError: An argument is invalid, or the policy is recurrent and so needs `episode` or `step`.
        """
        deterministic = self.deterministic if deterministic is None else deterministic
        if temperature is None and not self.memory_size and (quick := self._quick_actor()):
            action = quick.act(observation, deterministic, action_mask, agent)
            if action is not None:
                return action
        self._refuse_recurrent("act")
        return self._step(observation, None, deterministic, action_mask, agent, temperature)[0]

    def act_batch(
        self,
        observations: Any,
        deterministic: bool | None = None,
        action_masks: Any = None,
        *,
        agent: str | None = None,
        temperature: float | None = None,
    ) -> Any:
        """Return the actions for many observations, stacked as a vector environment takes them.

        Args:
            observations: Values of the observation space, stacked along a first axis. For a Dict or a Tuple,
                each entry is stacked. For a Sequence, that is a list with one value for each observation.
            deterministic: Take the most likely actions. If False, sample. Default: `Policy.deterministic`.
            action_masks: A mask for each observation, True for each legal choice. Defaults to the
                observations' `action_mask` entry. Required if the policy was trained with masks.
            agent: The name in the roster of the agent that the whole batch belongs to, as in `act`.
            temperature: As in `act`.

        Raises:
            InputError: An argument is invalid, or the policy is recurrent and so needs `episode` or `step`.
        """
        self._refuse_recurrent("act")
        _refuse_mask_as_deterministic(deterministic, "action_masks")
        deterministic = self.deterministic if deterministic is None else deterministic
        identity = self._identity(agent, self._architecture.actor_identity)
        rows, codec = self._encode_batch(observations), self._layout.action
        if not len(rows):
            return codec.read_batch(np.zeros((0, codec.width), np.float32))
        request = self._form.blank(len(rows))
        request.observations, request.identities[:], request.deterministic[:] = rows, identity, deterministic
        masks = _masks_in(self._layout.observation, observations) if action_masks is None else action_masks
        if masks is not None:
            request.masks[:] = codec.check_masks(codec.encode_masks(masks, (len(rows),)))
        elif self.snapshot.masked:
            raise InputError(
                "This policy was trained with action masks. Pass action_masks, True where legal."
            )
        if temperature or not deterministic:
            request.keys = _random_keys(len(rows))
        return codec.read_batch(self._decide(request, temperature).actions)

    def step(
        self,
        observation: Any,
        memory: Array | None,
        deterministic: bool | None = None,
        *,
        action_mask: Any = None,
        agent: str | None = None,
        temperature: float | None = None,
    ) -> tuple[Any, Array | None]:
        """Act on one observation, with the recurrent state passed explicitly.

        Args:
            observation: A value of the observation space.
            memory: The recurrent state from the previous step, or None at the start of an episode.
            deterministic: Take the most likely action. If False, sample one. Default: `Policy.deterministic`.
            action_mask: True for each legal choice, as in `act`.
            agent: The agent's name in the roster, as in `act`.
            temperature: As in `act`.

        Returns:
            The action and the next recurrent state, which is None if the policy is not recurrent.
        """
        deterministic = self.deterministic if deterministic is None else deterministic
        if temperature is None and (quick := self._quick_actor()) and quick.takes_memory(memory):
            action = quick.act(observation, deterministic, action_mask, agent)
            if action is not None:
                return action, quick.memory.copy() if self.memory_size else None
        return self._step(observation, memory, deterministic, action_mask, agent, temperature)

    def value(
        self, observation: Any, *, state: Any = None, agent: str | None = None, action_mask: Any = None
    ) -> float:
        """Return the critic's estimate of the discounted return, in reward units.

        With SAC and DQN, it is that of the most likely action.

        Args:
            observation: A value of the observation space, with the `critic_keys` that it was trained with.
            state: The global state as a flat array. Required by a MAPPO critic, and otherwise ignored.
            agent: The agent's name. Required if the policy was trained with a roster of identities.
            action_mask: As for `act`. Only DQN reads it.

        Raises:
            InputError: An argument is invalid, or the policy is recurrent and so needs `episode`.
        """
        self._refuse_recurrent("value")
        return self._value(observation, observation, None, state, agent, action_mask)[0]

    def episode(self, agent: str | None = None) -> "PolicyEpisode":
        """Return an object that acts in one episode, and keeps the recurrent state and the frame stack.

        Args:
            agent: The name of the agent that it acts for. Required if the policy uses agent identities.
        """
        return PolicyEpisode(self, agent)

    def request(
        self,
        observation: Any,
        memory: Array | None = None,
        deterministic: bool | None = None,
        *,
        action_mask: Any = None,
        agent: str | None = None,
    ) -> Request:
        """Return a validated request for one observation, for `decide` or an inference server's client.

        Args:
            observation: A value of the observation space.
            memory: The recurrent state, or None at the start of an episode.
            deterministic: Ask for the most likely action, or else a sample. Default: `Policy.deterministic`.
            action_mask: True for each legal choice, as in `act`.
            agent: The agent's name in the roster, as in `act`.
        """
        _refuse_mask_as_deterministic(deterministic, "action_mask")
        request = self._unmasked_request(observation, memory, agent, self._architecture.actor_identity)
        mask = self._layout.observation.mask_in(observation) if action_mask is None else action_mask
        if mask is not None:
            request.masks = self._layout.action.check_masks(self._layout.action.encode_masks(mask)[None])
        elif self.snapshot.masked:
            raise InputError("This policy was trained with action masks. Pass action_mask, True where legal.")
        request.deterministic[0] = self.deterministic if deterministic is None else deterministic
        return request

    def decide(self, request: Request) -> Response:
        """Choose actions for a batch of observations. This makes a policy an `Actor`.

        Args:
            request: The batch. Its shapes and values are validated.

        Returns:
            The flat, unclipped actions, with their log-probabilities and the next recurrent states.
        """
        request = self._form.conform(request)
        if fault := self._form.fault(request):
            raise fault
        return self._network.decide(request)

    def save(self, path: str | os.PathLike[str], *, overwrite: bool = False) -> None:
        """Write the policy to one file, which `paceline.load` and the commands take in place of a run folder.

        The file holds the actor, the critic, their statistics, and the run's settings and environment name.
        Secrets and the folders of absolute paths are masked in it.

        Args:
            path: A file name that ends in `.safetensors`. An earlier policy file there is replaced.
            overwrite: Also replace another kind of file.

        Raises:
            InputError: The path cannot be written, or another kind of file is there.
        """
        write_policy_file(path, self.snapshot, metadata_of(self), overwrite)

    def _quick_actor(self) -> QuickActor | None:
        """Return this thread's quick actor, if the network allows one."""
        if self._local is None:
            return None
        try:
            return self._local.actor
        except AttributeError:
            self._local.actor = QuickActor(self._network)
            return self._local.actor

    def _step(
        self,
        observation: Any,
        memory: Array | None,
        deterministic: bool,
        action_mask: Any,
        agent: str | None,
        temperature: float | None,
    ) -> tuple[Any, Array | None]:
        request = self.request(observation, memory, deterministic, action_mask=action_mask, agent=agent)
        response, codec = self._decide(request, temperature), self._layout.action
        action = codec.unstack(codec.read_batch(response.actions))[0]
        return action, None if response.memory is None else response.memory[0]

    def _decide(self, request: Request, temperature: float | None) -> Response:
        if temperature is None:
            return self._network.decide(request)
        return decide_at(self._network, request, as_temperature(temperature))

    def _value(
        self,
        observation: Any,
        frame: Any,
        memory: Array | None,
        state: Any,
        agent: str | None,
        action_mask: Any,
    ) -> tuple[float, Any]:
        """Return the value and the critic's next state.

        `frame` is the observation before stacking, which has the critic's keys.
        """
        size = self._architecture.state_size - self._layout.critic_features
        states = _vector(() if state is None or not size else state, size, "The global state (state=)")
        if critic := self._layout.critic:
            states = np.hstack([states, critic.features_of(critic.encode(frame)[np.newaxis])])
        if self._architecture.has_q_actor:
            request = self.request(observation, action_mask=action_mask, agent=agent)
        else:
            request = self._unmasked_request(observation, memory, agent, bool(self._architecture.roster))
        predictions, memory = self._network.predictions(request, states)
        return float(self.snapshot.return_statistics.unstandardize(predictions)[0]), memory

    def _unmasked_request(
        self, observation: Any, memory: Array | None, agent: str | None, needs_identity: bool
    ) -> Request:
        identity = self._identity(agent, needs_identity)
        try:
            row = self._layout.observation.encode(observation)
        except InputError as error:
            raise InputError(f"{error}{self._frames_hint()}") from None
        size = self.memory_size
        return Request(
            observations=row[np.newaxis],
            masks=np.ones((1, self._layout.action.logits), bool),
            memory=_vector(np.zeros(size) if memory is None else memory, size, "memory"),
            keys=_random_keys(1),
            deterministic=np.ones(1, bool),
            identities=np.array([identity], np.int64),
        )

    def _identity(self, agent: str | None, needed: bool) -> int:
        roster = self._architecture.roster
        if needed and agent not in roster:
            raise InputError(
                f"This policy needs agent= from its roster, not {agent!r}.{suggest(agent, roster)}"
            )
        return roster.index(agent) if needed else 0

    def _encode_batch(self, observations: Any) -> Array:
        codec = self._layout.observation
        try:
            if codec.nested and isinstance(observations, list):
                return codec.encode_many(observations, len(observations))
            part = codec.parts[0]
            found = codec.find(observations, part.path)
            if part.capacity:
                return codec.encode_many(observations, len(found) if is_list(found) else 1)
            leaf = codec.as_numbers(found, "observations")
            if leaf.shape != part.shape or part.shape == (1,):
                return codec.encode_many(observations, len(leaf) if leaf.ndim else 1)
        except InputError as error:
            raise InputError(f"{error}{self._frames_hint()}") from None
        raise InputError("act_batch takes observations stacked along a first axis. For one, call act().")

    def _frames_hint(self) -> str:
        frames = self._architecture.frame_stack
        return f" The policy sees {frames} frames, which policy.episode() stacks." if frames > 1 else ""

    def _refuse_recurrent(self, method: str) -> None:
        if self.memory_size:
            raise InputError(
                f"This policy is recurrent. Call policy.episode() at each reset, and {method}() on that."
            )

    def __reduce__(self) -> Any:
        return Policy, (self._network, self._metadata)

    def __repr__(self) -> str:
        return f"<Policy version {self.version} for {self._layout}>"


class PolicyEpisode:
    """Acts for one agent in one episode, keeping its recurrent state and frame stack.

    Get a new one from `Policy.episode` at each reset.
    """

    def __init__(self, policy: Policy, agent: str | None) -> None:
        self._policy, self._agent = policy, agent
        self._stacked = partial(stack_frames, policy._layout.observation, policy._architecture.frame_stack)
        self._actor_memory: Array | None = None
        self._critic_memory: Array | None = None
        self._actor_frames: list[Any] = []
        self._critic_frames: list[Any] = []

    def act(
        self,
        observation: Any,
        deterministic: bool | None = None,
        *,
        action_mask: Any = None,
        temperature: float | None = None,
    ) -> Any:
        """Return the action for the episode's next observation.

        Args:
            observation: The observation as the environment gave it. Frames are stacked here.
            deterministic: Take the most likely action. If False, sample one. Default: `Policy.deterministic`.
            action_mask: True for each legal choice, as in `Policy.act`.
            temperature: As in `Policy.act`.
        """
        observation, frames = self._stacked(observation, self._actor_frames)
        action, self._actor_memory = self._policy.step(
            observation,
            self._actor_memory,
            deterministic,
            action_mask=action_mask,
            agent=self._agent,
            temperature=temperature,
        )
        self._actor_frames = frames
        return action

    def value(self, observation: Any, *, state: Any = None, action_mask: Any = None) -> float:
        """Return the value of the episode's next observation, in reward units.

        The critic has its own recurrent state and frame stack, so call this at every step.

        Args:
            observation: The observation as the environment gave it. Frames are stacked here.
            state: The global state as a flat array. Required by a MAPPO critic, and otherwise ignored.
            action_mask: As for `act`. Only DQN reads it.
        """
        stacked, frames = self._stacked(observation, self._critic_frames)
        value, self._critic_memory = self._policy._value(
            stacked, observation, self._critic_memory, state, self._agent, action_mask
        )
        self._critic_frames = frames
        return value


def network_of(policy: Policy) -> Network:
    """Return the policy's network, which does not validate its input."""
    return policy._network


def acting(policy: Policy, deterministic: bool | None) -> Policy:
    """Return the policy with this way of acting as its default. None keeps its own."""
    if deterministic in (None, policy.deterministic):
        return policy
    snapshot = policy.snapshot.replace(stochastic=not deterministic)
    return Policy(policy._network.backend.network(snapshot), policy._metadata)


def metadata_of(policy: Policy) -> PolicyMetadata:
    return policy._metadata or PolicyMetadata.inferred(policy.snapshot)


def load_kernels(policy: Policy) -> None:
    """Load the kernels that `act` needs, so that its first call is quick. Never runs a user's module."""
    if not policy._quick_actor() and not policy.snapshot.architecture.custom:
        policy._network.decide(policy._form.blank(1))


def _masks_in(codec: ObservationCodec, observations: Any) -> Any:
    """Return the masks that a batch carries, stacked or in a list of observations, or None."""
    if not codec.has_mask or not isinstance(observations, list):
        return codec.mask_in(observations)
    masks = [codec.mask_in(each) for each in observations]
    return None if all(mask is None for mask in masks) else masks


def _random_keys(count: int) -> Array:
    return np.frombuffer(bytearray(os.urandom(8 * count)), np.uint64)


def _refuse_mask_as_deterministic(deterministic: Any, keyword: str) -> None:
    if isinstance(deterministic, list | tuple | Mapping) or getattr(deterministic, "ndim", 0) > 0:
        raise InputError(
            f"deterministic must be True or False, not {deterministic!r:.60}. Pass a mask as {keyword}=."
        )


def _vector(values: Any, size: int, name: str) -> Array:
    vector = np.array(Codec.as_numbers(values, name), np.float32).reshape(1, -1)
    if vector.size != size or not np.isfinite(vector).all():
        raise InputError(f"{name} must be {size} finite numbers, but has {np.isfinite(vector).sum()}.")
    return vector
