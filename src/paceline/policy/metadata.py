"""`PolicyMetadata`, which says where and how a policy was trained, and the policy file that holds it."""

import os
import re
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from paceline import serialization
from paceline.config import Config, Settings
from paceline.config.defaults import resolve
from paceline.config.settings import Tag, changed, declared_default, tagged, with_chosen
from paceline.envs import EnvFactory, is_env
from paceline.errors import InputError, logger
from paceline.policy.format import Entries, settings_entries, snapshot_entries
from paceline.policy.snapshot import Snapshot
from paceline.provenance import OutputKind, claim, is_registered_id, output_file, untrusted
from paceline.sharing import masked
from paceline.spaces import options_of

SUFFIX = ".safetensors"


@dataclass(frozen=True)
class PolicyMetadata:
    config: Settings
    env: str | None = None
    """The environment's name, if it has one and this policy played all of its agents."""
    is_own: bool = False
    """Whether this user named the environment and the wrappers, or has said to trust them."""
    withheld: tuple[str, ...] = ()
    """The environment's arguments whose values a policy file has masked."""
    is_over_limit: bool = False
    """Whether no checkpoint of its run meets the cost limit, and the user did not choose this one."""
    run: str | None = None
    """The name of the folder or file that it was saved in, without the path."""

    def check_may_ship(self) -> None:
        if self.is_over_limit:
            raise InputError(
                f"No checkpoint of this run meets its cost limit of {self.config.cost_limit:g}. To use one "
                'anyway, name it, as in --checkpoint latest (in Python, load it with checkpoint="latest", or '
                "call trainer.policy(latest=True))."
            )

    def is_env(self, env: object) -> bool:
        """Return whether `env` is the environment of training, wherever its file lies now.

        If that came from Python, it has no name, so any that takes its arguments counts as the same.
        """
        if is_env(env):  # It has been made already.
            return False
        if self.env is None:
            return EnvFactory.of(env).takes(self.arguments_for(env))
        if isinstance(env, str):
            return _short_name(env) == _short_name(self.env)
        env = getattr(env, "func", env)
        name = f"{getattr(env, '__module__', '')}:{getattr(env, '__qualname__', '')}"
        return _short_name(name) == _short_name(self.env)

    def changed_settings(self, names: Collection[str]) -> dict[str, Any]:
        """Return those of these settings that do not have their default value."""
        return {name: value for name, value in changed(self.config).items() if name in names}

    def warn_of_left_out(self, file: object, env: object, names: Collection[str]) -> None:
        """Name those of these settings that have a value, and that another environment does not get."""
        left_out = [f"{name} {masked(value)}" for name, value in self.changed_settings(names).items()]
        if left_out:
            other = env if isinstance(env, str) else "This"
            logger.warning(
                f"{other} is not the environment of {file}, so it does not get its {', '.join(left_out)}."
            )

    def named_env(self, file: object) -> str:
        """Return the environment's name, if it is known and may be opened. `file` is for errors."""
        if self.env is None:
            raise InputError(f"{file} does not know its environment by name. Give one with --env.")
        if not (self.is_own or is_registered_id(self.env)):
            raise untrusted(file, f"the environment {self.env}", "--env")
        return self.env

    def check_wrappers(self, file: object) -> None:
        """Raise InputError unless the wrappers may be imported."""
        if self.config.wrapper and not self.is_own:
            raise untrusted(file, f"the wrappers {' '.join(self.config.wrapper)}", "--wrapper")

    def arguments_for(self, env: object) -> dict[str, Any]:
        """Return `env_args`, without those that a `functools.partial` has bound."""
        bound = getattr(env, "keywords", ())
        return {name: value for name, value in self.config.env_args.items() if name not in bound}

    def check_arguments(self, file: object, env: object, given: Collection[str]) -> None:
        """Raise InputError unless `env` can get the arguments that are not `given` anew."""
        taken = [name for name in (*self.arguments_for(env), *self.config.eval_env_args) if name not in given]
        self._check_not_withheld(file, taken, "--env-arg")
        if taken and str(env).startswith("godot/") and not self.is_own:  # Such as --script, which Godot runs.
            raise untrusted(file, f"{taken[0]} for the game's command line")

    def check_reset_options(self, file: object, given: Collection[str], flag: str) -> None:
        """Raise InputError unless each reset option has its value, or is `given` anew."""
        self._check_not_withheld(file, self.config.eval_reset_options.keys() - given, flag)

    def _check_not_withheld(self, file: object, names: Collection[str], flag: str) -> None:
        if missing := [name for name in self.withheld if name in names]:
            raise InputError(
                f"{file} is made for sharing, so it has no value for {missing[0]}, a secret or a path. "
                f"Give it, as in {flag} {missing[0]}=VALUE."
            )

    @staticmethod
    def inferred(snapshot: Snapshot) -> "PolicyMetadata":
        """Return the settings that a snapshot's network shows, for when its run is unknown."""
        network, statistics = snapshot.architecture, snapshot.observation_statistics
        options = options_of([network.layout])
        critic_keys = network.layout.critic.keys if network.layout.critic else ()
        learned_on_raw_inputs = snapshot.version and network.feature_map.standardizes and not statistics.count
        algo = "mappo" if network.state_size > network.layout.critic_features else None
        if network.value_bins:
            algo = "dqn" if network.has_q_actor else "sac"
        config = with_chosen(
            Config(),
            algo=algo,
            value_bins=network.value_bins or None,
            drop_keys=tuple(key for key in options.drop_keys if key not in critic_keys),
            critic_keys=critic_keys,
            max_entities=options.max_entities,
            frame_stack=network.frame_stack,
            normalize_observations=not learned_on_raw_inputs,
            hidden=network.hidden,
            critic_hidden=network.critic_hidden or (network.hidden if network.has_q_critics else None),
            activation=network.activation,
            layer_norm=network.layer_norm,
            recurrent=network.recurrent,
            recurrent_size=network.recurrent_size,
            share_encoder=network.share_encoder,
            agent_identity=network.actor_identity,
        )
        return PolicyMetadata(resolve(config))


def _short_name(env: str) -> str:
    """Return an environment's name without its place.

    The same for `folder/mine.py:make` and `package.mine:make`, and for an id with or without a module.
    """
    place, _, attribute = env.rpartition(":")
    if not attribute.isidentifier():
        return re.split(r"[/\\]", env)[-1].partition(".")[0] if env.startswith("godot/") else attribute
    return re.split(r"[./\\]", place.removesuffix(".py"))[-1] + ":" + attribute


def is_policy(entries: Entries) -> bool:
    """Whether these are the entries of a policy file or a server's download, and not of a checkpoint."""
    return "architecture" in entries


def write_policy_file(
    path: str | os.PathLike[str], snapshot: Snapshot, metadata: PolicyMetadata, overwrite: bool = False
) -> None:
    """Write a file that is fit for sharing. Its author gets the masked paths back from their own record."""
    if not isinstance(path, str | os.PathLike):
        raise InputError(f"A policy is saved to a path, not to {path!r:.60}.")
    file = Path(path).expanduser()
    if file.suffix.lower() != SUFFIX:
        raise InputError(
            f"A policy is saved to a file that ends in {SUFFIX}, not to {file}. "
            "For other formats, see paceline.export."
        )
    entries = snapshot_entries(snapshot) | _metadata_entries(metadata, keep_paths=False)
    if metadata.is_own:
        entries = claim(entries, private=_metadata_entries(metadata, keep_paths=True))
    with output_file(file, overwrite, OutputKind(_is_policy_file, "is not a policy file")) as stream:
        stream.write(serialization.encode(entries))


def _metadata_entries(metadata: PolicyMetadata, keep_paths: bool) -> dict[str, Any]:
    """Return a policy file's entries about its run.

    The settings that name the run's other policies are left out.
    """
    config = with_chosen(
        metadata.config, **{name: declared_default(name) for name in (*tagged(Tag.PLAYERS), "policy_map")}
    )
    arguments = {**config.env_args, **config.eval_env_args, **config.eval_reset_options}
    withheld = [
        name
        for name, value in arguments.items()
        if name in metadata.withheld or masked(value, name, keep_paths) != value
    ]
    entries = settings_entries(config) | {"env": metadata.env}
    return masked(entries, keep_paths=keep_paths) | {
        "withheld": withheld,
        "over_limit": metadata.is_over_limit,
    }


def _is_policy_file(file: Path) -> bool:
    """Return whether this is a policy file, and not a checkpoint or anything else."""
    with suppress(InputError):
        return serialization.has_mark(file) and is_policy(serialization.read(file))
    return False
