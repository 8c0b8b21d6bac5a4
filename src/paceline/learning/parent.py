"""What `init_from` names, and the settings that a new run takes from it."""

import hashlib
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from paceline.config import Config
from paceline.config.settings import was_given
from paceline.errors import InputError, logger
from paceline.policy import Origin, Policy, Snapshot, network_of, origin_of
from paceline.policy.format import snapshot_entries
from paceline.policy.origin import ENV_SETTINGS
from paceline.runs.folder import Which
from paceline.runs.format import read_checkpoint
from paceline.runs.loading import run_and_checkpoint
from paceline.sampling import SOLO_POLICY
from paceline.serialization import checksum_of
from paceline.sharing import masked
from paceline.spaces import Layout

SHAPE_SETTINGS = (
    *("hidden", "critic_hidden", "activation", "layer_norm", "recurrent", "recurrent_size"),
    *("grid", "share_encoder", "agent_identity", "frame_stack", "drop_keys"),
)
"""The settings that shape a network, so that its weights fit no other value."""
_INPUT_SETTINGS = ("critic_keys", "max_entities", "normalize_observations", "scale_by_nonzero")
TASK_SETTINGS = (*ENV_SETTINGS, "horizon", "cost_limit", "teams")
"""The settings that a new run inherits on its parent's environment."""
_DEFAULTS = Config()


@dataclass(frozen=True)
class Parent:
    path: str | None
    """None for a Policy."""
    version: int
    snapshots: Mapping[str, Snapshot]
    configs: Mapping[str, Config]
    """The settings that each policy was trained with."""
    modules: Mapping[str, Any] = field(default_factory=dict)
    """The user's own modules, which only a Policy has."""
    origin: Origin | None = None

    @staticmethod
    def of(source: Any, which: Which = None, trust: bool = False) -> "Parent | None":
        """From the arguments `init_from` and `init_checkpoint`."""
        if isinstance(source, str | os.PathLike):
            saved = read_checkpoint(*run_and_checkpoint(source, which), trust)
            configs = {name: saved.origin(name).config for name in saved.snapshots}
            return Parent(
                Path(source).as_posix(), saved.version, saved.snapshots, configs, origin=saved.run_origin
            )
        if not isinstance(source, Policy | Parent | None):
            raise InputError(f"init_from must be a run folder, a file or a Policy, not {source!r:.60}.")
        if which not in (None, "latest"):
            raise InputError("init_checkpoint chooses a checkpoint of the run folder in init_from. Give one.")
        if not isinstance(source, Policy):
            return source
        snapshots, configs = {SOLO_POLICY: source.snapshot}, {SOLO_POLICY: origin_of(source).config}
        return Parent(
            None,
            source.version,
            snapshots,
            configs,
            dict(network_of(source).backend.modules),
            origin_of(source),
        )

    @property
    def name(self) -> str:
        return self.path or "The policy in init_from"

    @property
    def entry(self) -> dict[str, Any]:
        """What a run records of its parent. The hash is the same wherever the weights were read from."""
        sums = sorted(checksum_of(snapshot_entries(each)) for each in self.snapshots.values())
        digest = hashlib.sha256("".join(sums).encode()).hexdigest()
        return {"path": self.path, "version": self.version, "sha256": digest}

    def fill_in(self, config: Config) -> Config:
        """Each network setting that the user left out gets the value that the parent's policies agree on."""
        learning = [name for name in self.snapshots if name not in config.frozen] or list(self.snapshots)
        networks = [_network_settings(self.snapshots[name], self.configs[name]) for name in learning]
        taken = {
            name: value
            for name, value in networks[0].items()
            if _is_left_out(config, name)
            and value != getattr(config, name)
            and all(each[name] == value for each in networks)
        }
        for name, other in (("drop_keys", config.critic_keys), ("critic_keys", config.drop_keys)):
            if name in taken:  # The actor sees neither kind, so a key may move from one to the other.
                taken[name] = tuple(key for key in taken[name] if key not in other)
        if shown := [f"{name}={value}" for name, value in taken.items() if name != "grid"]:
            logger.info(f"Taken from init_from: {', '.join(shown)}.")
        return config.replace(**taken)

    def with_task(self, config: Config, env: Any) -> Config:
        """On the parent's environment, fill in the settings of its task. Tables of arguments are merged."""
        origin = self.origin
        if origin is None:
            return config
        left_out = [name for name in TASK_SETTINGS if _is_left_out(config, name)]
        if not origin.is_env(env):
            origin.warn_of_left_out(self.name, env, left_out)
            return config
        taken = origin.changed_settings(left_out)
        arguments = origin.arguments_for(env)
        if "env_args" in taken or (config.env_args and arguments.keys() - config.env_args.keys()):
            taken["env_args"] = {**arguments, **config.env_args}
        if "wrapper" in taken:
            origin.check_wrappers(self.name)
        if taken.keys() & {"env_args", "eval_env_args"}:
            origin.check_arguments(self.name, env, {*config.env_args, *config.eval_env_args})
        if "eval_reset_options" in taken:
            origin.check_reset_options(self.name, (), "--eval-reset-option")
        if taken:
            shown = ", ".join(f"{name}={masked(value, keep_paths=True)}" for name, value in taken.items())
            logger.info(f"Taken from init_from, for the same environment: {shown}.")
        return config.replace(**taken)

    def with_modules(self, arguments: Mapping[str, Any]) -> dict[str, Any]:
        """A Policy's own modules take the place of those that the arguments leave out."""
        inherited = {role: each for role, each in self.modules.items() if arguments.get(role) is None}
        return {**arguments, **inherited}

    def without_absent_keys(self, config: Config, layouts: Iterable[Layout]) -> Config:
        """A key that the parent's actor did not see need not be in the new observations."""
        inherited = {key for each in self.configs.values() for key in (*each.drop_keys, *each.critic_keys)}
        absent = inherited - {key for layout in layouts for key in layout.dropped}
        return config.replace(
            drop_keys=[key for key in config.drop_keys if key not in absent],
            critic_keys=[key for key in config.critic_keys if key not in absent],
        )

    @property
    def is_clone(self) -> bool:
        return any(has_new_critic(each, self.configs[name]) for name, each in self.snapshots.items())


def has_new_critic(snapshot: Snapshot, config: Config) -> bool:
    """Whether the actor has been trained, as by imitation, and the critic has never seen a return."""
    return bool(snapshot.version and config.normalize_returns and not snapshot.return_statistics.count)


def _network_settings(snapshot: Snapshot, config: Config) -> dict[str, Any]:
    network = snapshot.architecture
    has_state = network.state_size > network.layout.critic_features
    return {name: getattr(config, name) for name in (*SHAPE_SETTINGS, *_INPUT_SETTINGS)} | {
        # A flat parent makes `auto` flat, so that the other defaults suit the network.
        "grid": config.grid if network.grids else "flat",
        "algo": "mappo" if config.algo == "mappo" and has_state else None,
        "roster": config.roster if network.roster else (),
    }


def _is_left_out(config: Config, name: str) -> bool:
    """`grid="auto"` and `algo=None` leave the choice open even when they are given."""
    is_default = getattr(config, name) == getattr(_DEFAULTS, name)
    return is_default and (name in ("grid", "algo") or not was_given(config, name))
