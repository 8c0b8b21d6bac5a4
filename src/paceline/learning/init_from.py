"""A new run's first weights, taken from an earlier run or a policy."""

import dataclasses
import os
from collections.abc import Mapping

import numpy as np

from paceline.config import Config
from paceline.config.settings import was_given
from paceline.errors import InputError, logger, suggest
from paceline.learning.networks import check_same_network
from paceline.learning.state import PolicyState
from paceline.policy import Architecture, Policy, Snapshot
from paceline.runs.format import read_checkpoint


def inherited_policies(
    parent: str | os.PathLike[str] | Policy, wanted: Mapping[str, Architecture], config: Config
) -> dict[str, PolicyState]:
    """Give each policy the weights and statistics of the parent's policy of that name, or of its only one."""
    if isinstance(parent, Policy):
        inherited, parent_config = {"": parent.snapshot}, Config()
    elif isinstance(parent, str | os.PathLike):
        checkpoint = read_checkpoint(parent)
        inherited, parent_config = checkpoint.snapshots, checkpoint.config
    else:
        raise InputError(f"init_from must be a run folder or a Policy, not {parent!r:.60}.")
    states = {}
    for name, own in wanted.items():
        if name not in inherited and len(inherited) > 1:
            raise InputError(f"{parent} has no policy {name!r}.{suggest(name, inherited)}")
        snapshot = inherited.get(name) or next(iter(inherited.values()))
        check_same_network(name, snapshot.architecture, own)
        if not snapshot.architecture.scales_images:  # Else the network depends on the bounds that it had.
            architecture = dataclasses.replace(snapshot.architecture, layout=own.layout)
            snapshot = snapshot.replace(architecture=architecture)
        snapshot = _with_settings(snapshot, config, parent_config)
        if not config.normalize_observations and _standardises(snapshot):
            logger.warning(
                f"normalize_observations is off, but the policy {name!r} still standardises its inputs with "
                "the statistics from init_from, which its weights need. They are no longer updated."
            )
        states[name] = PolicyState(snapshot.replace(version=0, masked=False))
    return states


def _standardises(snapshot: Snapshot) -> bool:
    has_box = not snapshot.architecture.layout.observation.categories.all()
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
