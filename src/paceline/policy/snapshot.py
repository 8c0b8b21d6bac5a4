"""One immutable version of a policy."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from types import MappingProxyType
from typing import Any

import numpy as np

from paceline.errors import InputError
from paceline.policy.architecture import Architecture
from paceline.policy.kernels import encode_features
from paceline.policy.normalizer import Statistics
from paceline.spaces import Array


@dataclass(frozen=True, eq=False, repr=False)
class Snapshot:
    """A policy's weights and the normalisation statistics that they were trained with.

    It is immutable, so it acts the same in every worker, after a reload and in an exported file.

    Args:
        architecture: The spaces and the shape of the networks.
        weights: The actor's and the critic's weights by name, as read-only arrays.
        observation_statistics: The mean and variance that standardise observations.
        state_statistics: The mean and variance that standardise MAPPO's global state.
        return_statistics: The mean and variance that standardise the returns that the critic predicts.
        version: The number of updates that the weights have had.
        masked: Whether the policy was trained with action masks, and so needs one to act.
        godot_logits: Whether the Godot RL Agents plugin of the game that trained it reads logits from an
            exported model. None if that is not known.
        stochastic: Whether the policy samples its actions by default, instead of taking the most likely.
    """

    architecture: Architecture
    weights: Mapping[str, Array]
    observation_statistics: Statistics
    state_statistics: Statistics
    return_statistics: Statistics
    version: int = 0
    masked: bool = False
    godot_logits: bool | None = None
    stochastic: bool = False

    def __post_init__(self) -> None:
        if isinstance(self.weights, MappingProxyType):  # They are another snapshot's, and read-only already.
            return
        views = {name: np.asarray(weight).view() for name, weight in self.weights.items()}
        for view in views.values():
            view.flags.writeable = False
        object.__setattr__(self, "weights", MappingProxyType(views))

    @cached_property
    def _sources(self) -> Array:
        return self.architecture.feature_map.sources(self.observation_statistics)

    def replace(self, **changes: Any) -> "Snapshot":
        """Return a copy with some fields changed.

        Args:
            **changes: New values by field name.
        """
        return dataclasses.replace(self, **changes)

    def __reduce__(self) -> Any:
        statistics = self.observation_statistics, self.state_statistics, self.return_statistics
        facts = self.version, self.masked, self.godot_logits, self.stochastic
        return Snapshot, (self.architecture, dict(self.weights), *statistics, *facts)

    def __repr__(self) -> str:
        return f"<Snapshot version {self.version} for {self.architecture.layout}>"


def initial_snapshot(
    architecture: Architecture, weights: Mapping[str, Array], clip: float = 10.0
) -> Snapshot:
    return Snapshot(
        architecture,
        weights,
        Statistics.initial(architecture.layout.observation.numbers, clip),
        Statistics.initial(architecture.state_size, clip),
        Statistics.initial((), np.inf),
    )


def check_snapshot(snapshot: Snapshot, shapes: Mapping[str, tuple[int, ...]]) -> None:
    """Raise InputError unless the weights have these shapes, the statistics fit, and all are finite."""
    architecture = snapshot.architecture
    for role, statistics, shape in (
        ("observation", snapshot.observation_statistics, (architecture.layout.observation.numbers,)),
        ("state", snapshot.state_statistics, (architecture.state_size,)),
    ):
        moments = [
            each for each in (statistics.mean, statistics.variance, statistics.nonzero) if each is not None
        ]
        if any(each.shape != shape for each in moments):
            raise InputError(f"The {role} statistics need the shape {shape}, not {statistics.mean.shape}.")
        if not np.isfinite(moments).all():
            raise InputError(f"The {role} statistics hold NaN or infinity.")
    for name in sorted(shapes.keys() | snapshot.weights.keys()):
        found = snapshot.weights[name].shape if name in snapshot.weights else "none"
        if found != shapes.get(name, "none"):
            raise InputError(
                f"The weight {name!r} needs the shape {shapes.get(name, 'none')}, but has {found}."
            )
        if not np.isfinite(snapshot.weights[name]).all():
            raise InputError(f"The weight {name!r} holds NaN or infinity.")


def critic_part(weights: Mapping[str, Array]) -> dict[str, Array]:
    """Return the weights that the actor does not use."""
    return {name: weight for name, weight in weights.items() if name.startswith("critic")}


def feature_sources(snapshot: Snapshot) -> Array:
    """Return the table for `encode_features`."""
    return snapshot._sources


def features_of(snapshot: Snapshot, observations: Array, identities: Array) -> Array:
    """Return the networks' input [rows, architecture.features] for observations, without their images."""
    features = np.empty((len(observations), snapshot.architecture.features), np.float32)
    encode_features(observations, identities, feature_sources(snapshot), features.shape[1], features)
    return features
