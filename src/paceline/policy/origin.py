"""Where a policy was trained, and with which settings."""

from collections.abc import Collection
from dataclasses import dataclass

from paceline.config import Config
from paceline.errors import InputError
from paceline.policy.snapshot import Snapshot
from paceline.provenance import is_registered_id, untrusted
from paceline.spaces import options_of


@dataclass(frozen=True)
class Origin:
    config: Config
    env: str | None = None
    """The environment's name, if it has one and this policy played all of its agents."""
    is_own: bool = False
    """Whether this user named the environment and the wrappers, or has said to trust them."""
    withheld: tuple[str, ...] = ()
    """The environment's arguments whose values a policy file has masked."""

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

    def check_arguments(self, file: object, env: object, given: Collection[str]) -> None:
        """Raise InputError unless `env` can get the arguments that are not `given` anew."""
        if missing := [name for name in self.withheld if name not in given]:
            raise InputError(
                f"{file} is made for sharing, so it has no value for {missing[0]}, a secret or a path. "
                f"Give it, as in --env-arg {missing[0]}=VALUE."
            )
        taken = [name for name in (*self.config.env_args, *self.config.eval_env_args) if name not in given]
        if taken and str(env).startswith("godot/") and not self.is_own:  # Such as --script, which Godot runs.
            raise untrusted(file, f"{taken[0]} for the game's command line", "--env-arg")

    @staticmethod
    def inferred(snapshot: Snapshot) -> "Origin":
        """For a snapshot whose run is unknown: the settings that its network shows."""
        network, statistics = snapshot.architecture, snapshot.observation_statistics
        options = options_of([network.layout])
        critic_keys = network.layout.critic.keys if network.layout.critic else ()
        learned_on_raw_inputs = snapshot.version and network.feature_map.standardizes and not statistics.count
        config = Config(
            algo="mappo" if network.state_size > network.layout.critic_features else None,
            drop_keys=tuple(key for key in options.drop_keys if key not in critic_keys),
            critic_keys=critic_keys,
            max_entities=options.max_entities,
            frame_stack=network.frame_stack,
            normalize_observations=not learned_on_raw_inputs,
            hidden=network.hidden,
            critic_hidden=network.critic_hidden,
            activation=network.activation,
            layer_norm=network.layer_norm,
            recurrent=network.recurrent,
            recurrent_size=network.recurrent_size,
            share_encoder=network.share_encoder,
            agent_identity=network.actor_identity,
        )
        return Origin(config)
