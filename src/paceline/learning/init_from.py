"""A new run's first weights, taken from an earlier run or a policy."""

import dataclasses
from collections.abc import Mapping

import numpy as np

from paceline.config import Config
from paceline.config.settings import was_given
from paceline.errors import InputError, logger, suggest
from paceline.learning.networks import check_same_network
from paceline.learning.novelty import ENOUGH_FINDS
from paceline.learning.parent import Parent, has_new_critic
from paceline.learning.state import PolicyState
from paceline.policy import Architecture, Snapshot, critic_part, initial_snapshot
from paceline.spaces import Layout, field_name
from paceline.spaces.entities import with_room

LONGEST_WARMUP = 10


def inherited_policies(
    parent: Parent, wanted: Mapping[str, Architecture], config: Config
) -> dict[str, PolicyState]:
    """Give each policy the weights and statistics of the parent's policy of that name, or of its only one."""
    inherited = parent.snapshots
    states = {}
    for name, own in wanted.items():
        if name not in inherited and len(inherited) > 1:
            raise InputError(
                f"{parent.name} has no policy {name!r}.{suggest(name, inherited)} "
                "The settings sharing and policy_map name this run's policies."
            )
        source = name if name in inherited else next(iter(inherited))
        snapshot = inherited[source]
        if not snapshot.architecture.layout.fits(own.layout):
            snapshot = _with_longer_lists(snapshot, config.max_entities)
        snapshot = _with_fitting_critic(snapshot, own, config)
        check_same_network(name, snapshot.architecture, own, config)
        _warn_of_new_codes(name, snapshot.architecture, own.layout)
        snapshot = snapshot.replace(architecture=_with_layout(snapshot.architecture, own.layout))
        snapshot = _with_settings(snapshot, config, parent.configs[source])
        if not config.normalize_observations and _standardises(snapshot):
            logger.warning(
                f"normalize_observations is off, but the policy {name!r} still standardises its inputs with "
                "the statistics from init_from, which its weights need. They are no longer updated."
            )
        # A policy that has mastered its task may see the same reward at every step, and needs no novelty.
        states[name] = PolicyState(
            snapshot.replace(version=0, masked=False),
            finds=ENOUGH_FINDS,
            warmup=critic_warmup(config, has_new_critic(snapshot, parent.configs[source])),
        )
    return states


def critic_warmup(config: Config, is_new: bool) -> int:
    """A new critic's advantages would pull a trained actor anywhere. A short run spends a fifth on it."""
    if config.critic_warmup is not None or not is_new:
        return config.critic_warmup or 0
    assert config.num_envs and config.rollout_steps  # noqa: PT018
    updates = config.steps // (config.num_envs * config.rollout_steps)
    return LONGEST_WARMUP if config.schedule == "constant" else min(updates // 5, LONGEST_WARMUP)


def _with_fitting_critic(snapshot: Snapshot, wanted: Architecture, config: Config) -> Snapshot:
    """Replace a critic that reads another state or other keys. The actor needs neither."""
    old = snapshot.architecture
    roster = old.roster if old.actor_identity else wanted.roster
    inputs = [(each.state_size, each.layout.critic and each.layout.critic.keys) for each in (old, wanted)]
    if old.custom or (inputs[0] == inputs[1] and roster == old.roster):
        return snapshot
    logger.info("The critic has other inputs than that of init_from, so it starts anew.")
    network = dataclasses.replace(old, state_size=wanted.state_size, roster=roster)
    weights = {**snapshot.weights, **critic_part(network.initial_weights(config.seed, config.initial_std))}
    new = initial_snapshot(network, weights, snapshot.observation_statistics.clip)
    return new.replace(
        observation_statistics=snapshot.observation_statistics,
        version=snapshot.version,
        godot_logits=snapshot.godot_logits,
    )


def _with_longer_lists(snapshot: Snapshot, max_entities: int) -> Snapshot:
    """No weight depends on a list's limit. The added places were always empty, so their moments are 0."""
    old, statistics = snapshot.architecture.layout, snapshot.observation_statistics
    new = Layout.of_reduced(
        with_room(old.observation.space, max_entities), old.action.space, old.dropped, old.critic
    )
    names = [name for name in ("mean", "variance", "nonzero") if getattr(statistics, name) is not None]
    known = np.array([getattr(statistics, name) for name in names])
    moments = np.zeros((len(names), new.observation.numbers))
    for before, after in zip(old.observation.parts, new.observation.parts, strict=True):
        if before.capacity:
            for source, target in zip(before.entities(known), after.entities(moments), strict=True):
                target[:, : before.capacity] = source
        elif not before.image:
            moments[:, after.columns] = known[:, before.columns]
    return snapshot.replace(
        architecture=dataclasses.replace(snapshot.architecture, layout=new),
        observation_statistics=dataclasses.replace(statistics, **dict(zip(names, moments, strict=True))),
    )


def _with_layout(parent: Architecture, layout: Layout) -> Architecture:
    """Scaled images and grids depend on the observations' bounds, so a network with those keeps its own."""
    if parent.scales_images or parent.grids:
        layout = Layout.of_reduced(
            parent.layout.observation.space, layout.action.space, layout.dropped, layout.critic
        )
    return dataclasses.replace(parent, layout=layout)


def _warn_of_new_codes(name: str, parent: Architecture, layout: Layout) -> None:
    for index in parent.grids:
        old, new = parent.layout.observation.parts[index], layout.observation.parts[index]
        if not (old.is_box and parent.feature_map.blocks[old.path].codes):
            continue
        if (new.space.low < old.space.low).any() or (new.space.high > old.space.high).any():
            logger.warning(
                f"{field_name('observation', old.path)} has wider bounds than in init_from. The policy "
                f"{name!r} knows only the category codes of {old.space}, and stops at any other."
            )


def _standardises(snapshot: Snapshot) -> bool:
    has_box = snapshot.architecture.feature_map.standardizes
    return bool((has_box and snapshot.observation_statistics.count) or snapshot.state_statistics.count)


def _with_settings(snapshot: Snapshot, config: Config, parent_config: Config) -> Snapshot:
    """Override the snapshot's `initial_std` and `observation_clip` if the user set them."""

    def asked_for(name: str) -> bool:
        usual = getattr(parent_config, name), getattr(Config(), name)
        return was_given(config, name) or getattr(config, name) not in usual

    if asked_for("initial_std") and "log_std" in snapshot.weights:
        log_std = np.full_like(snapshot.weights["log_std"], np.log(config.initial_std))
        snapshot = snapshot.replace(weights={**snapshot.weights, "log_std": log_std})
        logger.info("initial_std replaces the standard deviation that the policy had learned.")
    if asked_for("observation_clip"):
        snapshot = snapshot.replace(
            **{
                name: dataclasses.replace(getattr(snapshot, name), clip=config.observation_clip)
                for name in ("observation_statistics", "state_statistics")
            }
        )
    return snapshot
