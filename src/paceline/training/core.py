"""The policies that learn, each with its back end and its buffer, under one version."""

import dataclasses
import threading
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from paceline.backends import BackendChoice
from paceline.config import Config
from paceline.errors import InputError, suggest
from paceline.experience.buffer import Buffer
from paceline.experience.experience import Experience
from paceline.experience.rollout import Rollout
from paceline.policy.architecture import SCALINGS, Architecture
from paceline.policy.backend import Backend
from paceline.policy.policy import Policy
from paceline.policy.snapshot import Snapshot
from paceline.spaces import Layout
from paceline.training.ppo import PolicyState, update_policy


@dataclass(frozen=True)
class UserNetworks:
    """The user's torch modules and loss. Each module is one for all policies, or a dict by policy."""

    encoder: Any = None
    actor: Any = None
    critic: Any = None
    loss: Callable[..., Any] | None = None

    def modules(self, policy: str) -> dict[str, Any]:
        given = {role: getattr(self, role) for role in ("encoder", "actor", "critic")}
        chosen = {role: each.get(policy) if isinstance(each, dict) else each for role, each in given.items()}
        return {role: module for role, module in chosen.items() if module is not None}

    def check_names(self, policies: Mapping[str, Any]) -> None:
        for role, each in vars(self).items():
            for name in each.keys() - policies.keys() if isinstance(each, dict) else ():
                raise InputError(
                    f"{role} names the policy {name!r}, which is not trained.{suggest(name, policies)}"
                )


@dataclass(frozen=True)
class UpdateResult:
    """A finished update that has not taken effect yet."""

    version: int
    """The version that applying it gives."""
    metrics: dict[str, dict[str, float]]
    """By policy."""
    _states: dict[str, PolicyState] = field(repr=False)


class LearnerCore:
    """What the trainer, the server and `Learner` share. `learn` changes nothing, so it can run anywhere."""

    def __init__(self, config: Config, networks: UserNetworks, capacity: int = 2**62) -> None:
        """`config` has its defaults filled in. `capacity` is each buffer's."""
        self.config, self.networks, self._capacity = config, networks, capacity
        self.version = 0
        self.states: dict[str, PolicyState] = {}
        self.buffers: dict[str, Buffer] = {}
        self.backends: dict[str, Backend] = {}
        self._lock = threading.Lock()

    @property
    def snapshots(self) -> dict[str, Snapshot]:
        return {name: state.snapshot for name, state in self.states.items()}

    def choice(self, name: str) -> BackendChoice:
        return BackendChoice(
            self.config.backend, self.config.device, self.networks.modules(name), self.networks.loss
        )

    def policy(self, name: str) -> Policy:
        return Policy(self.backends[name].network(self.states[name].snapshot))

    def architecture(
        self, name: str, layout: Layout, roster: tuple[str, ...], state_size: int
    ) -> Architecture:
        config = self.config
        return Architecture(
            layout=layout,
            hidden=config.hidden,
            activation=config.activation,
            recurrent=config.recurrent,
            recurrent_size=config.recurrent_size,
            share_encoder=config.share_encoder,
            custom=tuple(self.networks.modules(name)),
            roster=roster if config.agent_identity or state_size else (),
            actor_identity=config.agent_identity and bool(roster),
            state_size=state_size,
            frame_stack=config.frame_stack,
        ).with_scaling()

    def add_policy(self, name: str, architecture: Architecture) -> None:
        """Raises InputError if the user's networks or the chosen back end do not fit."""
        backend, layout = self.choice(name).build(architecture), architecture.layout
        seed = int(np.random.SeedSequence([self.config.seed, len(self.states)]).generate_state(1)[0])
        weights = backend.initial_weights(seed, self.config.initial_std)
        snapshot = Snapshot._initial(architecture, weights, self.config.observation_clip)
        with self._lock:
            self.backends[name], self.buffers[name] = backend, self._new_buffer(layout)
            self.states = self.states | {name: PolicyState(snapshot.replace(version=self.version))}

    def restore(self, version: int, states: Mapping[str, PolicyState]) -> None:
        """Go to a saved point, with empty buffers."""
        if states.keys() != self.states.keys():
            raise InputError(f"The saved policies are {sorted(states)}, but these are {sorted(self.states)}.")
        for name, state in states.items():
            check_same_network(name, state.snapshot.architecture, self.states[name].snapshot.architecture)
            if state.snapshot.architecture != self.states[name].snapshot.architecture:
                self.backends[name] = self.choice(name).build(state.snapshot.architecture)
            self.backends[name].network(state.snapshot)
        with self._lock:
            self.version, self.states = version, {name: states[name] for name in self.states}
            self.buffers = {
                name: self._new_buffer(each.architecture.layout) for name, each in self.snapshots.items()
            }

    def add(self, rollout: Rollout) -> None:
        for name, buffer in self.buffers.items():
            if name in rollout._experiences:
                buffer._put(rollout._experiences[name], timeout=0)

    def take(self) -> dict[str, Experience]:
        """Everything fresh, by policy."""
        taken = {name: buffer._take() for name, buffer in self.buffers.items()}
        return {name: Experience.concatenate(pieces) for name, pieces in taken.items() if pieces}

    def learn(self, batches: Mapping[str, Experience], steps_done: int) -> UpdateResult:
        """Update each policy that has rows. `steps_done` places the update on the learning rate's line."""
        config = self.config
        assert config.learning_rate is not None
        remaining = max(0.0, 1 - steps_done / config.steps) if config.schedule == "linear" else 1.0
        with self._lock:
            version, states, metrics = self.version, dict(self.states), {}
        for index, (name, state) in enumerate(states.items()):
            metrics[name] = {"rows": 0.0}
            if name in batches:
                rate, generator = (
                    config.learning_rate * remaining,
                    np.random.default_rng([config.seed, version, index]),
                )
                states[name], metrics[name] = update_policy(
                    state, batches[name], self.backends[name], config, rate, generator
                )
                metrics[name]["learning_rate"] = rate
        return UpdateResult(version + 1, metrics, states)

    def apply(self, result: UpdateResult) -> None:
        """Swap in all policies' new weights at once, and raise the version."""
        with self._lock:
            if result.version != self.version + 1:
                raise InputError(
                    f"This update gives version {result.version}, but the learner is at {self.version}."
                )
            states = self.states | result._states
            for buffer in self.buffers.values():
                buffer.version = result.version
            self.states = {name: _at_version(state, result.version) for name, state in states.items()}
            self.version = result.version

    def _new_buffer(self, layout: Layout) -> Buffer:
        spaces = layout.observation.space, layout.action.space
        buffer = Buffer(*spaces, capacity=self._capacity, max_lag=self.config.max_lag or 0)
        buffer.version = self.version
        return buffer


def check_same_network(name: str, saved: Architecture, wanted: Architecture) -> None:
    """A saved network keeps the scaling that it was trained with, so that is not compared."""
    for key in [each.name for each in dataclasses.fields(wanted) if each.name not in SCALINGS]:
        found, value = getattr(saved, key), getattr(wanted, key)
        if found != value and not (key == "layout" and found.fits(value)):
            raise InputError(
                f"The saved policy {name!r} has the {key} {found!r}, but this run has {value!r}."
            )


def _at_version(state: PolicyState, version: int) -> PolicyState:
    return PolicyState(state.snapshot.replace(version=version), state.optimizer, state.critic_memory)
