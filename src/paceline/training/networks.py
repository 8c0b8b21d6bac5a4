"""A policy's networks, from the settings and the user's own modules."""

import math
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

from paceline.backends import BackendChoice
from paceline.config import Config
from paceline.config.defaults import batch_shape
from paceline.config.settings import is_off_policy
from paceline.errors import InputError, suggest
from paceline.policy import Architecture, Backend, Snapshot, choose_grids
from paceline.spaces import Layout

_ROLES = ("encoder", "actor", "critic")


@dataclass(frozen=True)
class UserNetworks:
    """The user's torch modules and loss. Each module is one for all policies, or a dict by policy."""

    encoder: Any = None
    actor: Any = None
    critic: Any = None
    loss: Callable[..., Any] | None = None

    @property
    def has_modules(self) -> bool:
        return any(getattr(self, role) is not None for role in _ROLES)

    def modules(self, policy: str) -> dict[str, Any]:
        given = {role: getattr(self, role) for role in _ROLES}
        chosen = {role: each.get(policy) if isinstance(each, dict) else each for role, each in given.items()}
        return {role: module for role, module in chosen.items() if module is not None}

    def check_names(self, policies: Collection[str]) -> None:
        for role in _ROLES:
            modules = getattr(self, role)
            if isinstance(modules, dict) and (unknown := [name for name in modules if name not in policies]):
                hint = suggest(unknown[0], policies)
                raise InputError(f"{role} names the policy {unknown[0]!r}, which is not trained.{hint}")

    def architecture(
        self, policy: str, layout: Layout, config: Config, roster: tuple[str, ...], state_size: int
    ) -> Architecture:
        if config.agent_identity and not roster:
            raise InputError(
                "agent_identity needs a list of all agents: possible_agents, or the setting roster."
            )
        if is_off_policy(config):
            self._check_off_policy(policy, layout, config)
        return Architecture(
            layout=layout,
            hidden=config.hidden,
            activation=config.activation,
            recurrent=config.recurrent,
            recurrent_size=config.recurrent_size,
            share_encoder=config.share_encoder,
            custom=tuple(self.modules(policy)),
            roster=roster if config.agent_identity or state_size else (),
            actor_identity=config.agent_identity,
            state_size=state_size + layout.critic_features,
            frame_stack=config.frame_stack,
            critic_hidden=None if config.critic_hidden == config.hidden else config.critic_hidden,
            layer_norm=config.layer_norm,
            grids=self.grids(layout, config),
            value_bins=(config.value_bins or 0) if is_off_policy(config) else 0,
            squashes=config.algo == "sac",
        )

    def _check_off_policy(self, policy: str, layout: Layout, config: Config) -> None:
        action, algo = layout.action, config.algo
        if action.logits if algo == "sac" else action.num_continuous:
            kind, other = ("Box", "dqn") if algo == "sac" else ("discrete", "sac")
            instead = "ppo, which takes mixed actions" if action.logits and action.num_continuous else other
            raise InputError(f"{algo} needs {kind} actions, but they are {action.space}. Use algo {instead}.")
        if config.replay_size and config.replay_size < (least := 2 * math.prod(batch_shape(config))):
            raise InputError(
                f"replay_size is {config.replay_size:,}, but a batch needs {least:,} rows. Raise it."
            )
        if self.loss is not None:
            raise InputError(f"Your own loss changes PPO's, and does not work with algo {algo}.")
        if algo == "dqn" and (layout.critic or "critic" in self.modules(policy)):
            given = "critic_keys" if layout.critic else "your own critic"
            raise InputError(f"dqn cannot use {given}: its one network both acts and gives the values.")

    def grids(self, layout: Layout, config: Config) -> tuple[int, ...]:
        """Return the parts that get convolutions. With the user's own modules that is none, unless asked."""
        if config.grid == "conv" and self.encoder is not None:
            raise InputError(
                "grid conv cannot be combined with your own encoder, which reads the grids itself."
            )
        if config.grid == "auto" and self.has_modules:
            return ()
        return choose_grids(layout.observation, config.grid, config.frame_stack)

    def backend(self, policy: str, architecture: Architecture, config: Config) -> Backend:
        """Return a policy's backend. Raises InputError if the modules or the chosen backend do not fit."""
        return BackendChoice(
            config.backend,
            config.device,
            self.modules(policy),
            self.loss,
            config.threads,
            config.bfloat16,
            trains=True,
        ).build(architecture)

    def backend_for(self, policy: str, snapshot: Snapshot, config: Config) -> Backend:
        """Return the backend of a policy that has weights already, if they fit the user's modules."""
        backend = self.backend(policy, snapshot.architecture, config)
        backend.network(snapshot)
        return backend
