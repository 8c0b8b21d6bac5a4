"""A policy's networks, from the settings and the user's own modules."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

import numpy as np

from paceline.algorithms.state import PolicyState
from paceline.backends import BackendChoice
from paceline.config import Config
from paceline.errors import InputError, suggest
from paceline.policy import SCALINGS, Architecture, Backend, choose_grids, initial_snapshot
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
    def any_given(self) -> bool:
        return any(each is not None for each in vars(self).values())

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
        ).with_scaling()

    def grids(self, layout: Layout, config: Config) -> tuple[int, ...]:
        """A run with the user's own modules or loss gets flat inputs, unless it asks for convolutions."""
        if config.grid == "conv" and self.encoder is not None:
            raise InputError(
                "grid conv cannot be combined with your own encoder, which reads the grids itself."
            )
        if config.grid == "auto" and self.any_given:
            return ()
        return choose_grids(layout.observation, config.grid, config.frame_stack)

    def backend(self, policy: str, architecture: Architecture, config: Config) -> Backend:
        """Raises InputError if the modules or the chosen backend do not fit."""
        return BackendChoice(
            config.backend, config.device, self.modules(policy), self.loss, config.threads
        ).build(architecture)


def new_policy(architecture: Architecture, backend: Backend, config: Config, index: int) -> PolicyState:
    """`index` is the number of policies that the run had before this one."""
    seed = int(np.random.SeedSequence([config.seed, index]).generate_state(1)[0])
    weights = backend.initial_weights(seed, config.initial_std)
    return PolicyState(
        initial_snapshot(architecture, weights, config.observation_clip), warmup=config.critic_warmup or 0
    )


def check_same_network(name: str, saved: Architecture, wanted: Architecture, config: Config) -> None:
    """A saved network keeps its scaling and, under grid auto, its way of reading grids."""
    if config.grid != "auto" and saved.grids != wanted.grids and saved.layout.fits(wanted.layout):
        raise InputError(
            f"The saved policy {name!r} was not trained with grid {config.grid}. Leave grid at auto."
        )
    if missing := [role for role in saved.custom if role not in wanted.custom]:
        raise InputError(
            f"The saved policy {name!r} has your own {missing[0]} module. "
            f"From Python, pass one of the same shape as {missing[0]}=."
        )
    if key := saved.first_difference(wanted, ignoring=(*SCALINGS, "grids")):
        found, value = getattr(saved, key), getattr(wanted, key)
        raise InputError(
            f"The saved policy {name!r} has the {key} {found!r}, but this run has {value!r}."
            + saved.layout.max_entities_hint(wanted.layout)
        )
