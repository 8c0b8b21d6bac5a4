"""Where a policy was trained, and with which settings."""

from dataclasses import dataclass

from paceline.config import Config
from paceline.policy.snapshot import Snapshot
from paceline.spaces import options_of


@dataclass(frozen=True)
class Origin:
    config: Config
    env: str | None = None
    """The environment's name, if it has one and this policy played all of its agents."""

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
