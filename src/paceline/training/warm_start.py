"""`init_from`: the weights and the settings that a new run takes from an earlier run or a policy."""

import dataclasses
import hashlib
import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from paceline.config import Config, Settings
from paceline.config.settings import Tag, changed, declared_default, is_off_policy, tagged, with_chosen
from paceline.errors import InputError, logger, suggest
from paceline.policy import (
    Architecture,
    Backend,
    Policy,
    PolicyMetadata,
    Snapshot,
    critic_part,
    initial_snapshot,
    metadata_of,
    network_of,
)
from paceline.policy.distribution import LOG_STD_LIMIT
from paceline.policy.layers import bin_values
from paceline.rollout.policy_set import SOLO_POLICY
from paceline.runs.folder import Which
from paceline.runs.format import read_checkpoint
from paceline.runs.loading import run_and_checkpoint
from paceline.serialization import checksum_of
from paceline.sharing import masked
from paceline.spaces import Array, Layout, field_name, with_room
from paceline.training.networks import UserNetworks


@dataclass(frozen=True)
class WarmStart:
    path: str | None
    """None for a Policy."""
    version: int
    snapshots: Mapping[str, Snapshot]
    configs: Mapping[str, Settings]
    """The settings that each policy was trained with."""
    modules: Mapping[str, Any] = field(default_factory=dict)
    """The user's own modules, which only a Policy has."""
    metadata: PolicyMetadata | None = None

    @staticmethod
    def of(source: Any, which: Which = None, trust: bool = False) -> "WarmStart | None":
        """Read what the arguments `init_from` and `init_checkpoint` name."""
        if isinstance(source, str | os.PathLike):
            saved = read_checkpoint(*run_and_checkpoint(source, which), trust)
            configs = {name: saved.metadata(name).config for name in saved.snapshots}
            return WarmStart(
                Path(source).as_posix(), saved.version, saved.snapshots, configs, metadata=saved.run_metadata
            )
        if not isinstance(source, Policy | WarmStart | None):
            raise InputError(f"init_from must be a run folder, a file or a Policy, not {source!r:.60}.")
        if which not in (None, "latest"):
            raise InputError("init_checkpoint chooses a checkpoint of the run folder in init_from. Give one.")
        if not isinstance(source, Policy):
            return source
        snapshots, configs = {SOLO_POLICY: source.snapshot}, {SOLO_POLICY: metadata_of(source).config}
        return WarmStart(
            None,
            source.version,
            snapshots,
            configs,
            dict(network_of(source).backend.modules),
            metadata_of(source),
        )

    @property
    def name(self) -> str:
        return self.path or "The policy in init_from"

    @property
    def entry(self) -> dict[str, Any]:
        """What a run records of its parent. The hash is the same wherever the weights were read from."""
        sums = sorted(map(_checksum, self.snapshots.values()))
        digest = hashlib.sha256("".join(sums).encode()).hexdigest()
        return {"path": self.path, "version": self.version, "sha256": digest}

    def fill_in(self, config: Config) -> Config:
        """Give each network setting that the user left out the value that the parent's policies agree on."""
        learning = [name for name in self.snapshots if name not in config.frozen] or list(self.snapshots)
        networks = [_network_settings(self.snapshots[name], self.configs[name]) for name in learning]
        taken = {
            name: value
            for name, value in networks[0].items()
            if _is_left_out(config, name)
            and value != getattr(config, name)
            and all(each[name] == value for each in networks)
        }
        if config.algo == "dqn" and "critic_keys" in taken:  # It has no critic to read them.
            taken["drop_keys"] = (*taken.get("drop_keys", config.drop_keys), *taken.pop("critic_keys"))
        for name, other in (("drop_keys", config.critic_keys), ("critic_keys", config.drop_keys)):
            if name in taken:  # The actor sees neither kind, so a key may move from one to the other.
                taken[name] = tuple(key for key in taken[name] if key not in other)
        if shown := [f"{name}={value}" for name, value in taken.items() if name != "grid"]:
            logger.info(f"Taken from init_from: {', '.join(shown)}.")
        return with_chosen(config, **taken)

    def with_task(self, config: Config, env: Any, source: str = "init_from") -> Config:
        """On the parent's environment, fill in the settings of its task. Tables of arguments are merged."""
        metadata = self.metadata
        if metadata is None:
            return config
        left_out = [name for name in tagged(Tag.TASK) if _is_left_out(config, name)]
        if not metadata.is_env(env):
            metadata.warn_of_left_out(self.name, env, left_out)
            return config
        taken = metadata.changed_settings(left_out)
        arguments = metadata.arguments_for(env)
        if "env_args" in taken or (config.env_args and arguments.keys() - config.env_args.keys()):
            taken["env_args"] = {**arguments, **config.env_args}
        if "wrapper" in taken:
            metadata.check_wrappers(self.name)
        if taken.keys() & {"env_args", "eval_env_args"}:
            metadata.check_arguments(self.name, env, {*config.env_args, *config.eval_env_args})
        if "eval_reset_options" in taken:
            metadata.check_reset_options(self.name, (), "--eval-reset-option")
        if taken:
            shown = ", ".join(f"{name}={masked(value, keep_paths=True)}" for name, value in taken.items())
            logger.info(f"Taken from {source}, for the same environment: {shown}.")
        return with_chosen(config, **taken)

    def with_modules(self, arguments: Mapping[str, Any]) -> dict[str, Any]:
        """Return the arguments, with a Policy's own modules in place of those that they leave out."""
        inherited = {role: each for role, each in self.modules.items() if arguments.get(role) is None}
        return {**arguments, **inherited}

    def without_absent_keys(self, config: Config, layouts: Iterable[Layout]) -> Config:
        """Remove the inherited `drop_keys` and `critic_keys` that the new observations lack."""
        inherited = {key for each in self.configs.values() for key in (*each.drop_keys, *each.critic_keys)}
        absent = inherited - {key for layout in layouts for key in layout.dropped}
        return with_chosen(
            config,
            drop_keys=[key for key in config.drop_keys if key not in absent],
            critic_keys=[key for key in config.critic_keys if key not in absent],
        )

    def as_baseline(self, started: Mapping[str, Snapshot]) -> dict[str, Snapshot]:
        """Return a new run's first snapshots with the parent's own noise and clipping of observations.

        Empty if the parent cannot play in the new run's spaces, as when its lists are shorter.
        """
        baseline = {}
        for name, snapshot in started.items():
            own = self.snapshots.get(name) or next(iter(self.snapshots.values()))
            if not own.architecture.layout.fits(snapshot.architecture.layout):
                return {}
            weights = dict(snapshot.weights)
            if "log_std" in weights:
                weights["log_std"] = own.weights["log_std"]
            baseline[name] = snapshot.replace(
                weights=weights, observation_statistics=own.observation_statistics, version=own.version
            )
        return baseline


def _checksum(snapshot: Snapshot) -> str:
    """Return a hash of the numbers that a snapshot acts with, which no change of format alters."""
    statistics = snapshot.observation_statistics
    return checksum_of(
        {**dict(sorted(snapshot.weights.items())), "statistics": [statistics.mean, statistics.std]}
    )


def has_new_critic(snapshot: Snapshot, config: Settings) -> bool:
    """Return whether the actor has been trained, as by imitation, and the critic has never seen a return."""
    return bool(snapshot.version and config.normalize_returns and not snapshot.return_statistics.count)


def _is_left_out(config: Config, name: str) -> bool:
    """Return whether a setting may be inherited. `grid="auto"` leaves the choice open even if it is given."""
    return name not in changed(config) and (name == "grid" or name not in config.overrides)


def _network_settings(snapshot: Snapshot, config: Settings) -> dict[str, Any]:
    network = snapshot.architecture
    has_state = network.state_size > network.layout.critic_features
    return {name: getattr(config, name) for name in tagged(Tag.INHERITED)} | {
        # A flat parent makes `auto` flat, so that the other defaults suit the network.
        "grid": config.grid if network.grids else "flat",
        "algo": config.algo if is_off_policy(config) or (config.algo == "mappo" and has_state) else None,
        "roster": config.roster if network.roster else (),
    }


def inherited_snapshot(
    parent: WarmStart, name: str, wanted: Architecture, config: Settings, networks: UserNetworks
) -> tuple[Snapshot, bool]:
    """Return the parent's policy of this name, or its only one, and whether its critic has been trained."""
    if name not in parent.snapshots and len(parent.snapshots) > 1:
        raise InputError(
            f"{parent.name} has no policy {name!r}.{suggest(name, parent.snapshots)} "
            "The settings sharing and policy_map name this run's policies."
        )
    source = name if name in parent.snapshots else next(iter(parent.snapshots))
    snapshot = parent.snapshots[source]
    if not snapshot.architecture.layout.fits(wanted.layout):
        snapshot = _with_longer_lists(snapshot, config.max_entities)
    if snapshot.architecture.value_bins and not wanted.value_bins:
        raise InputError(
            f"{parent.name} was trained with {parent.configs[source].algo}, whose networks {config.algo} "
            "cannot go on with. Start anew, or from a run of that algorithm."
        )
    if (
        wanted.value_bins
        and not snapshot.architecture.value_bins
        and snapshot.architecture.layout.fits(wanted.layout)
    ):
        snapshot = _for_off_policy(snapshot, wanted, config, partial(networks.backend, name, config=config))
    snapshot = _with_fitting_critic(snapshot, wanted, config)
    check_same_network(name, snapshot.architecture, wanted, config)
    _warn_of_new_codes(name, snapshot.architecture, wanted.layout)
    snapshot = snapshot.replace(architecture=_with_layout(snapshot.architecture, wanted.layout))
    snapshot = _with_settings(snapshot, config, parent.configs[source])
    if not config.normalize_observations and _standardises(snapshot):
        logger.warning(
            f"normalize_observations is off, but the policy {name!r} still standardises its inputs with "
            "the statistics from init_from, which its weights need. They are no longer updated."
        )
    return snapshot.replace(version=0, masked=False), not has_new_critic(snapshot, parent.configs[source])


def _for_off_policy(
    snapshot: Snapshot, wanted: Architecture, config: Settings, backend_of: Callable[[Architecture], Backend]
) -> Snapshot:
    """Return a policy of PPO or of imitation in the networks of SAC or DQN. It acts as it did."""
    old = snapshot.architecture
    if "actor" in old.custom:
        raise InputError(f"{config.algo} cannot start from your own actor for PPO, which has other outputs.")
    network = dataclasses.replace(
        old,
        value_bins=wanted.value_bins,
        critic_hidden=wanted.critic_hidden,
        critic_layers=("relu", True),
        custom=(
            *(role for role in old.custom if role == "encoder"),
            *(role for role in wanted.custom if role == "critic"),
        ),
    )
    weights = backend_of(network).initial_weights(config.seed, config.initial_std)
    weights |= {
        name: each for name, each in snapshot.weights.items() if not name.startswith(("critic", "log_std"))
    }
    weights |= _converted_outputs(
        snapshot.weights, network, f"actor.{len(old.hidden)}", weights["log_temperature"]
    )
    new = initial_snapshot(network, weights, snapshot.observation_statistics.clip)
    return snapshot.replace(architecture=network, weights=weights, return_statistics=new.return_statistics)


def _converted_outputs(
    weights: Mapping[str, Array], network: Architecture, layer: str, log_temperature: Array
) -> dict[str, Array]:
    """Return an actor's last layer with outputs for its standard deviations, or with bins for its logits."""
    weight, bias = weights[f"{layer}.weight"], weights[f"{layer}.bias"]
    if network.has_q_critics:
        unbounded = LOG_STD_LIMIT * np.arctanh(np.clip(weights["log_std"] / LOG_STD_LIMIT, -0.99, 0.99))
        weight, bias = np.vstack([weight, np.zeros_like(weight)]), np.append(bias, unbounded)
    else:  # Adding t × its value to each bin's logit moves a flat distribution's mean by t × its variance.
        values = bin_values(network.value_bins)
        tilt = np.exp(log_temperature) * (values / values.var() if len(values) > 1 else 1)
        weight, bias = np.kron(weight, tilt[:, np.newaxis]), np.kron(bias, tilt)
    return {f"{layer}.weight": weight.astype(np.float32), f"{layer}.bias": bias.astype(np.float32)}


def _with_fitting_critic(snapshot: Snapshot, wanted: Architecture, config: Settings) -> Snapshot:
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
    """Return the snapshot for lists of up to `max_entities`.

    No weight depends on a list's limit. The added places were always empty, so their moments are 0.
    """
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
    """Return the network for new spaces. Grids depend on their bounds, so those observations stay."""
    if parent.grids:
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


def _with_settings(snapshot: Snapshot, config: Settings, parent_config: Settings) -> Snapshot:
    """Override the snapshot's `initial_std` and `observation_clip` if the user set them."""

    def asked_for(name: str) -> bool:
        usual = getattr(parent_config, name), declared_default(name)
        return name in config.overrides or getattr(config, name) not in usual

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


def check_same_network(name: str, saved: Architecture, wanted: Architecture, config: Config) -> None:
    """Raise InputError unless the saved network is the one wanted.

    A saved network keeps its scaling and, under grid auto, its way of reading grids.
    """
    if config.grid != "auto" and saved.grids != wanted.grids and saved.layout.fits(wanted.layout):
        raise InputError(
            f"The saved policy {name!r} was not trained with grid {config.grid}. Leave grid at auto."
        )
    if missing := [role for role in saved.custom if role not in wanted.custom]:
        raise InputError(
            f"The saved policy {name!r} has your own {missing[0]} module. "
            f"From Python, pass one of the same shape as {missing[0]}=."
        )
    if key := saved.first_difference(wanted, ignoring=["grids", "pools_grids", "squashes", "critic_layers"]):
        found, value = getattr(saved, key), getattr(wanted, key)
        raise InputError(
            f"The saved policy {name!r} has the {key} {found!r}, but this run has {value!r}."
            + saved.layout.mismatch_hint(wanted.layout)
        )
